//! Leading a sandboxed command's toolchains to its own workspace, and to caches that it can write.

use std::{
    env,
    ffi::OsString,
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use super::sandbox::{Commons, Plan};
use crate::tools::git_environment;
use crate::{
    disk::{create_private, real_path},
    tools::workspace::Workspace,
};

/// Keeps package managers from asking a registry for what no task needs.
const QUIET: [(&str, &str); 5] = [
    ("GIT_EDITOR", "true"),
    ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
    ("npm_config_audit", "false"),
    ("npm_config_fund", "false"),
    ("npm_config_update_notifier", "false"),
];

/// Sets the variables that depend on `$TMPDIR`, since the user's own caches are read-only in the sandbox.
pub(super) fn in_temp(workspace: &Workspace, temp: &Path, may_write: bool) -> Vec<(OsString, OsString)> {
    let mut variables: Vec<(OsString, OsString)> = QUIET.map(|(name, value)| (name.into(), value.into())).into();
    variables.push(("XDG_CACHE_HOME".into(), temp.join(".cache").into()));
    variables.push(("npm_config_cache".into(), temp.join(".npm").into()));
    // Tox passes on these two, and not the folder above them.
    variables.push(("PIP_CACHE_DIR".into(), temp.join(".cache/pip").into()));
    variables.push(("UV_CACHE_DIR".into(), temp.join(".cache/uv").into()));
    if !may_write {
        // Tests and linters would write these beside the code.
        for name in ["CARGO_TARGET_DIR", "COVERAGE_FILE", "MYPY_CACHE_DIR", "RUFF_CACHE_DIR"] {
            variables.push((name.into(), temp.join(format!(".{}", name.to_lowercase())).into()));
        }
        variables.push(("PYTEST_ADDOPTS".into(), "-o cache_dir=$TMPDIR/.pytest_cache".into()));
    }
    // These hold programs that were downloaded, and would move with the cache.
    for (name, usual) in [("COREPACK_HOME", "node/corepack"), ("PLAYWRIGHT_BROWSERS_PATH", "ms-playwright")] {
        let installed = dirs::cache_dir().map(|cache| cache.join(usual)).filter(|folder| folder.is_dir());
        if let Some(folder) = env::var_os(name).or(installed.map(OsString::from)) {
            variables.push((name.into(), folder));
        }
    }

    // The user's other settings in the environment may be credentials.
    let mut config = git_environment::config_in_environment();
    config.retain(|(key, _)| key.eq_ignore_ascii_case("safe.directory"));
    if workspace.apart.is_none() && workspace.git.iter().any(|folder| folder.join("lfs").is_dir()) {
        // Git LFS writes a copy of each file that it compares.
        config.push(("lfs.storage".into(), temp.join(".lfs").into()));
    }
    if !config.is_empty() {
        variables.extend(git_environment::as_environment(&config));
    }
    variables
}

/// In a worktree or a fresh folder, has `PATH` and Python use that folder in place of the project's.
pub(super) fn follow_workspace(workspace: &Workspace, plan: &mut Plan) {
    let project = workspace.apart.as_ref().map_or(&workspace.root, |apart| &apart.project);
    let moved = |path: &Path| Some(workspace.root.join(real_path(path).strip_prefix(project).ok()?));
    let user_path: Vec<PathBuf> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    let mut path: Vec<PathBuf> = Vec::new();
    for folder in &user_path {
        path.push(moved(folder).filter(|moved| folder.is_absolute() && moved.is_dir()).unwrap_or(folder.clone()));
    }

    let is_environment = |folder: &PathBuf| folder.join("pyvenv.cfg").is_file();
    let active = user_path.iter().filter(|bin| bin.is_absolute()).filter_map(|bin| Some(real_path(bin.parent()?)));
    let projects = active.filter(is_environment).find(|folder| folder.starts_with(project));
    let usual = [".venv", "venv"].map(|name| workspace.root.join(name));
    if let Some(own) = projects.as_deref().and_then(moved).into_iter().chain(usual).find(is_environment) {
        path.insert(0, own.join("bin"));
        plan.set_variable("VIRTUAL_ENV", own);
    } else if let Some(borrowed) = projects {
        // The project is installed there by its path, so the workspace's code has to come first.
        let mut code: Vec<PathBuf> = installed_paths(&borrowed).iter().filter_map(|folder| moved(folder)).collect();
        code.push(workspace.root.clone());
        plan.set_variable("PYTHONPATH", env::join_paths(code).unwrap_or_default());
        plan.let_read(borrowed);
    }
    if let Ok(path) = env::join_paths(path) {
        plan.set_variable("PATH", path);
    }
}

/// The folders that editable installs have added to a virtual environment.
fn installed_paths(environment: &Path) -> Vec<PathBuf> {
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let files = entries(environment.join("lib")).flat_map(|python| entries(python.join("site-packages")));
    let mut folders = Vec::new();
    for file in files.filter(|file| file.extension().is_some_and(|ending| ending == "pth") && file.is_file()) {
        let text = fs::read_to_string(file).unwrap_or_default();
        folders.extend(text.lines().filter(|line| line.starts_with('/')).map(PathBuf::from));
    }
    folders
}

/// A toolchain that keeps its packages outside the project.
struct Store {
    /// The file that marks a project which uses it.
    manifest: &'static str,
    variable: &'static str,
    users: fn() -> Option<PathBuf>,
    /// The entries of the user's store that a task gets.
    parts: Option<&'static [&'static str]>,
    /// Whether a path in the store never changes, so that a link to it will do.
    is_fixed: fn(&Path) -> bool,
}

const STORES: [Store; 2] = [
    Store {
        manifest: "Cargo.toml",
        variable: "CARGO_HOME",
        users: || env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(".cargo"))),
        parts: Some(&["bin", "config", "config.toml", "git", "registry"]),
        is_fixed: |path| {
            let is_package = path.iter().count() == 4 && !path.starts_with("registry/index");
            is_package && path.starts_with("registry")
                || path.iter().count() == 3 && path.starts_with("git")
                || path == "bin"
        },
    },
    Store {
        manifest: "go.mod",
        variable: "GOMODCACHE",
        users: || {
            let first = env::var_os("GOPATH").and_then(|paths| env::split_paths(&paths).next());
            let usual = first.or_else(|| Some(dirs::home_dir()?.join("go"))).map(|path| path.join("pkg/mod"));
            env::var_os("GOMODCACHE").map(PathBuf::from).or(usual)
        },
        parts: None,
        is_fixed: |path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.contains('@') && name != "@v" || name.ends_with(".zip") || path == "cache/vcs"
        },
    },
];

/// Gives a task that can download packages a store of its own for Cargo and Go, which begins with the user's packages.
pub(super) fn lend_stores(workspace: &Workspace, commons: &Commons, plan: &mut Plan) -> io::Result<()> {
    for store in STORES.iter().filter(|store| workspace.root.join(store.manifest).is_file()) {
        let Some(users) = (store.users)().map(|path| real_path(&path)).filter(|users| !plan.can_write_under(users))
        else {
            continue;
        };
        let own = commons.supplies().join(store.variable);
        if !own.exists() {
            // Filled before any command can write it. Of two calls at once, one rename fails.
            let draft = tempfile::tempdir_in(commons.supplies())?;
            store.mirror(plan, &users, draft.path(), Path::new(""))?;
            let _ = fs::rename(draft.path(), &own);
        }
        plan.set_variable(store.variable, &own);
        plan.let_write(own);
    }
    // Go would make its folders read-only, and then they could not be removed.
    plan.set_variable("GOFLAGS", "-modcacherw");
    Ok(())
}

impl Store {
    fn mirror(&self, plan: &Plan, from: &Path, to: &Path, folder: &Path) -> io::Result<()> {
        create_private(&to.join(folder))?;
        for entry in fs::read_dir(from.join(folder)).into_iter().flatten().flatten() {
            let path = folder.join(entry.file_name());
            if self.parts.is_some_and(|parts| !parts.iter().any(|part| path.starts_with(part))) {
                continue;
            }
            let kind = entry.file_type()?;
            if let Some(text) = plan.replacement(&entry.path()).filter(|_| folder == "" && entry.path().is_file()) {
                fs::write(to.join(&path), text)?;
            } else if (self.is_fixed)(&path) || kind.is_symlink() {
                symlink(entry.path(), to.join(&path))?;
            } else if kind.is_dir() {
                self.mirror(plan, from, to, &path)?;
            } else if kind.is_file() {
                fs::copy(entry.path(), to.join(&path))?;
            }
        }
        Ok(())
    }
}
