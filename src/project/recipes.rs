//! Recognising a project by its files, and the `setup` that gives a worktree its dependencies.

use std::{collections::BTreeSet, fs, path::Path};

use serde_json::Value;

use crate::{typed_files::read_text, workspaces::is_manifest};

/// What the extra, group or file for a Python project's tests is called, the likeliest first.
const TEST_NAMES: [&str; 5] = ["test", "tests", "testing", "dev", "development"];

/// How one toolchain prepares a project and tests it.
#[derive(Debug, PartialEq)]
pub(crate) struct Recipe {
    /// The program that `setup` needs.
    pub(crate) tool: &'static str,
    /// Shell text.
    pub(crate) setup: String,
    pub(crate) test: String,
}

/// A recipe for each toolchain of the project or, if it has none, of the folders in it.
///
/// `committed` holds the paths that a worktree would have. Until a manifest is among them, all files count.
pub(crate) fn recipes(project: &Path, committed: &BTreeSet<String>) -> Vec<Recipe> {
    let committed = committed.iter().any(|path| is_manifest(Path::new(path))).then_some(committed);
    let mut recipes = Folder { project, prefix: String::new(), committed }.recipes();
    if !recipes.is_empty() {
        return recipes;
    }
    let entries = fs::read_dir(project).into_iter().flatten().flatten();
    let names: BTreeSet<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    for name in names.iter().filter(|name| !name.starts_with(['.', '-'])) {
        for Recipe { tool, setup, test } in (Folder { project, prefix: format!("{name}/"), committed }).recipes() {
            // Only the environment at the top of a workspace is put on the PATH.
            let test = if ["python3", "uv"].contains(&tool) { format!(".venv/bin/{test}") } else { test };
            let inside = |command: String| format!("(cd {} && {command})", quoted(name));
            recipes.push(Recipe { tool, setup: inside(setup), test: inside(test) });
        }
    }
    recipes
}

/// Names each manifest at the project's top that cannot be read, and so may have led to a wrong recipe.
pub(crate) fn unreadable_manifests(project: &Path) -> Vec<String> {
    let problem = |name: &str| {
        let parsed = read_text(&project.join(name)).and_then(|text| match name {
            "package.json" => serde_json::from_str::<Value>(&text).map_err(|error| error.to_string()),
            _ => toml::from_str(&text).map_err(|error| error.message().to_owned()),
        });
        Some(format!("{name} is not valid, so check the `setup` once it is: {}", parsed.err()?))
    };
    let present = ["package.json", "pyproject.toml"].into_iter().filter(|name| project.join(name).is_file());
    present.filter_map(problem).collect()
}

/// One line of shell text that runs a part of each recipe.
pub(crate) fn joined(recipes: &[Recipe], part: fn(&Recipe) -> &str) -> String {
    recipes.iter().map(part).collect::<Vec<_>>().join(" && ")
}

fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into_owned()
}

struct Folder<'a> {
    project: &'a Path,
    /// Its path in the project, with a slash.
    prefix: String,
    committed: Option<&'a BTreeSet<String>>,
}

impl Folder<'_> {
    fn has(&self, name: &str) -> bool {
        let path = format!("{}{name}", self.prefix);
        self.project.join(&path).is_file() && self.committed.is_none_or(|committed| committed.contains(&path))
    }

    fn text(&self, name: &str) -> String {
        if self.has(name) {
            read_text(&self.project.join(&self.prefix).join(name)).unwrap_or_default()
        } else {
            String::new()
        }
    }

    fn recipes(&self) -> Vec<Recipe> {
        let recipe = |tool, setup: &str, test: &str| Recipe { tool, setup: setup.into(), test: test.into() };
        let cargo = self.has("Cargo.toml").then(|| recipe("cargo", "cargo fetch", "cargo test --offline"));
        let go = self.has("go.mod").then(|| recipe("go", "go mod download", "go test ./..."));
        [self.node(), self.python(), cargo, go].into_iter().flatten().collect()
    }

    /// None of these changes a lock file, or makes one, which would count as the agent's work.
    fn node(&self) -> Option<Recipe> {
        if !self.has("package.json") {
            return None;
        }
        let package: Value = serde_json::from_str(&self.text("package.json")).unwrap_or_default();
        let manager = package["packageManager"].as_str().unwrap_or_default();
        let has_npm_lock = self.has("package-lock.json") || self.has("npm-shrinkwrap.json");
        let uses = |tool: &str, lock: &str| self.has(lock) && (manager.is_empty() || manager.starts_with(tool));
        let (tool, arguments) = if uses("pnpm", "pnpm-lock.yaml") {
            ("pnpm", "install --frozen-lockfile")
        } else if manager.starts_with("pnpm") {
            ("pnpm", "install --no-lockfile")
        } else if uses("yarn", "yarn.lock") && self.text("yarn.lock").contains("\n__metadata:") {
            ("yarn", "install --immutable")
        } else if uses("yarn", "yarn.lock") {
            ("yarn", "install --frozen-lockfile")
        } else if manager.starts_with("yarn") {
            ("yarn", "install")
        } else if uses("bun", "bun.lock") {
            ("bun", "install --frozen-lockfile")
        } else if has_npm_lock {
            ("npm", "ci")
        } else {
            ("npm", "install --no-package-lock")
        };
        let test = if tool == "bun" { "bun run test".into() } else { format!("{tool} test") };
        Some(Recipe { tool, setup: format!("{tool} {arguments}"), test })
    }

    fn python(&self) -> Option<Recipe> {
        let pyproject: Value = toml::from_str(&self.text("pyproject.toml")).unwrap_or_default();
        let for_tests = |table: &Value| TEST_NAMES.into_iter().find(|name| table.get(name).is_some());
        let extra = for_tests(&pyproject["project"]["optional-dependencies"]).or_else(|| self.setuptools_extra());
        let group = for_tests(&pyproject["dependency-groups"]);
        let test = "python -m pytest".to_owned();
        if self.has("uv.lock") {
            let extra = extra.map(|name| format!(" --extra {name}")).unwrap_or_default();
            let group = group.filter(|name| *name != "dev").map(|name| format!(" --group {name}")).unwrap_or_default();
            return Some(Recipe { tool: "uv", setup: format!("uv sync --frozen{extra}{group}"), test });
        }

        let mut wanted = Vec::new();
        let is_package =
            pyproject.get("build-system").is_some() || pyproject.get("project").is_some() || self.has("setup.py");
        if is_package {
            wanted.push(extra.map_or("-e .".into(), |name| format!("-e '.[{name}]'")));
        }
        wanted.extend(self.requirement_files().iter().map(|file| format!("-r {file}")));
        if wanted.is_empty() && group.is_none() {
            return None;
        }
        wanted.extend(group.map(|name| format!("--group {name}")));
        // Many projects name it only in their CI's settings.
        wanted.push("pytest".into());
        if ["pyproject.toml", "pytest.ini", "setup.cfg", "tox.ini"].iter().any(|name| self.text(name).contains("--cov"))
        {
            wanted.push("pytest-cov".into());
        }
        let pip = ".venv/bin/python -m pip install -q";
        // Groups need pip 25.1.
        let upgrade = if group.is_some() { format!("{pip} -U pip && ") } else { String::new() };
        Some(Recipe {
            tool: "python3",
            setup: format!("python3 -m venv .venv && {upgrade}{pip} {}", wanted.join(" ")),
            test,
        })
    }

    /// The extra for tests that setup.py or setup.cfg declares.
    fn setuptools_extra(&self) -> Option<&'static str> {
        let text = self.text("setup.cfg") + &self.text("setup.py");
        let (_, extras) = text.split_once("extras_require")?;
        let forms =
            |name: &str| [format!("\"{name}\":"), format!("'{name}':"), format!("\n{name} ="), format!("{name}=[")];
        TEST_NAMES.into_iter().find(|name| forms(name).iter().any(|form| extras.contains(form)))
    }

    /// The main one, and the likeliest one for tests.
    fn requirement_files(&self) -> Vec<String> {
        let forms = |name| {
            [
                format!("requirements-{name}.txt"),
                format!("requirements_{name}.txt"),
                format!("{name}-requirements.txt"),
                format!("{name}_requirements.txt"),
                format!("requirements/{name}.txt"),
                format!("{name}/requirements.txt"),
            ]
        };
        let main = self.has("requirements.txt").then(|| "requirements.txt".into());
        main.into_iter().chain(TEST_NAMES.into_iter().flat_map(forms).find(|file| self.has(file))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn setup_of(files: &[(&str, &str)], committed: &[&str]) -> String {
        let project = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = project.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let committed = committed.iter().map(|name| (*name).to_owned()).collect();
        joined(&recipes(project.path(), &committed), |recipe| &recipe.setup)
    }

    #[test]
    fn each_kind_of_project_has_its_setup() {
        let package = ("package.json", "{}");
        let pip = "python3 -m venv .venv && .venv/bin/python -m pip install -q";
        let extras = (
            "pyproject.toml",
            "\u{feff}[project]\r\nname = 'a'\r\n[project.optional-dependencies]\r\ndev = []\r\ntests = []",
        );
        for (files, setup) in [
            (&[package][..], "npm install --no-package-lock".to_owned()),
            (&[package, ("package-lock.json", "")], "npm ci".into()),
            (&[package, ("pnpm-lock.yaml", "")], "pnpm install --frozen-lockfile".into()),
            (&[package, ("yarn.lock", "")], "yarn install --frozen-lockfile".into()),
            (&[package, ("yarn.lock", "\n__metadata:\n")], "yarn install --immutable".into()),
            (
                &[("package.json", r#"{"packageManager": "npm@11"}"#), ("yarn.lock", "")],
                "npm install --no-package-lock".into(),
            ),
            (&[extras, ("uv.lock", "")], "uv sync --frozen --extra tests".into()),
            (&[extras], format!("{pip} -e '.[tests]' pytest")),
            (&[("setup.py", "setup(extras_require={'dev': []})")], format!("{pip} -e '.[dev]' pytest")),
            (
                &[("requirements.txt", ""), ("requirements-dev.txt", "")],
                format!("{pip} -r requirements.txt -r requirements-dev.txt pytest"),
            ),
            (&[("Cargo.toml", ""), ("go.mod", "")], "cargo fetch && go mod download".into()),
            (
                &[("my app/go.mod", ""), ("web/package.json", "{")],
                "(cd 'my app' && go mod download) && (cd web && npm install --no-package-lock)".into(),
            ),
            (&[("pyproject.toml", "[tool.ruff]"), ("README.md", "")], String::new()),
        ] {
            assert_eq!(setup_of(files, &[]), setup);
        }
    }

    #[test]
    fn a_lock_file_that_no_worktree_would_have_does_not_count() {
        assert_eq!(
            setup_of(&[("package.json", "{}"), ("package-lock.json", "")], &["package.json"]),
            "npm install --no-package-lock"
        );
    }
}
