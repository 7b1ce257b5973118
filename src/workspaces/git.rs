//! The host's own calls of git. Agents write the files that it handles, so it runs no hook or program that they could reach.

use std::{
    env,
    ffi::{OsStr, OsString},
    io::{Seek, Write},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Output},
};

use rhizo_schemas::{Error, text::clip};

use crate::tools::git_environment::{as_environment, config_in_environment};
use crate::tools::shell::program;

const ALWAYS: [(&str, &str); 8] = [
    ("commit.gpgSign", "false"),
    ("core.fsmonitor", "false"),
    ("core.hooksPath", "/dev/null"),
    ("core.splitIndex", "false"),
    ("gc.auto", "0"),
    ("maintenance.auto", "false"),
    ("merge.verifySignatures", "false"),
    ("submodule.recurse", "false"),
];

/// Without these filters a commit would hold a large file whole, or a secret in the clear.
const NEEDED_FILTERS: [&str; 2] = ["git-crypt", "git-lfs"];

/// The parts of an output that `-z` has separated.
pub(super) fn names(listed: &str) -> impl Iterator<Item = &str> {
    listed.split('\0').filter(|name| !name.is_empty())
}

/// Git, held to one git folder and one tree, whatever a `.git` in that tree has come to say.
#[derive(Clone)]
pub(super) struct Git {
    program: PathBuf,
    path: OsString,
    dir: Option<PathBuf>,
    pub(super) tree: PathBuf,
    config: Vec<(String, String)>,
    /// The filters that are off, though the repository cannot do without them.
    missed: Vec<String>,
    env: Vec<(&'static str, OsString)>,
}

/// Whether a filter's command runs one of those, by its name or by a path outside the project.
fn is_needed_filter(command: &str, project: &Path) -> bool {
    let words = shlex::split(command).unwrap_or_default();
    let Some(program) = words.first().map(Path::new) else { return false };
    let is_safe = program.components().count() == 1 || program.is_absolute() && !program::is_inside(program, project);
    is_safe && NEEDED_FILTERS.iter().any(|needed| program.ends_with(needed))
}

impl Git {
    /// The repository that a project is part of.
    pub(super) fn of(project: &Path) -> Result<Self, Error> {
        let is_safe = |folder: &Path| !program::is_inside(folder, project);
        let mut git = Self {
            program: program::on_path("git", is_safe)
                .ok_or_else(|| Error::failed("a worktree needs git, which is not on the PATH"))?,
            path: env::join_paths(program::folders().into_iter().filter(|folder| is_safe(folder))).unwrap_or_default(),
            dir: None,
            tree: project.into(),
            config: Vec::new(),
            missed: Vec::new(),
            env: Vec::new(),
        };
        let none =
            |error: Error| Error::failed(format!("a worktree needs a git repository with a commit; {}", error.message));
        let [dir, tree] =
            ["--absolute-git-dir", "--show-toplevel"].map(|part| git.path_from(["rev-parse", part]).map_err(none));
        git = git.at(dir?, tree?)?;
        let Err(unresolved) = git.resolve("HEAD") else { return Ok(git) };
        // Git names a branch that has no commit yet, but not a damaged one, which `log` explains best.
        if git.run(["symbolic-ref", "HEAD"]).is_ok() {
            return Err(none(Error::failed("commit your files first")));
        }
        Err(none(git.run(["log", "--max-count=0"]).err().unwrap_or(unresolved)))
    }

    pub(super) fn at(&self, dir: PathBuf, tree: PathBuf) -> Result<Self, Error> {
        let mut git = Self { dir: Some(dir), tree, config: Vec::new(), env: Vec::new(), ..self.clone() };
        let mut config: Vec<(String, String)> = ALWAYS.map(|(key, value)| (key.into(), value.into())).into();
        let mut required = Vec::new();
        for (key, value) in git.settings()? {
            let Some((table, name)) = key.rsplit_once('.') else { continue };
            if name == "required" && value == "true" {
                required.extend(table.strip_prefix("filter.").map(String::from));
            }
            let is_needed = is_needed_filter(&value, &self.tree);
            let off: &[_] = match (table.split('.').next(), name) {
                (Some("filter"), "clean" | "smudge" | "process") if !is_needed => &[(name, ""), ("required", "false")],
                (Some("merge"), "driver") => &[(name, "false")],
                (Some("hook"), "command") => &[("enabled", "false")],
                _ => &[],
            };
            config.extend(off.iter().map(|(name, value)| (format!("{table}.{name}"), (*value).into())));
        }
        required.retain(|name| config.iter().any(|(key, _)| *key == format!("filter.{name}.required")));
        git.config = config;
        git.missed = required;
        Ok(git)
    }

    /// Git in no repository, as a clone needs it.
    pub(super) fn outside(&self) -> Self {
        Self { dir: None, env: Vec::new(), ..self.clone() }
    }

    /// Each key of its config with its value, in the order read.
    pub(super) fn settings(&self) -> Result<Vec<(String, String)>, Error> {
        let listed = self.run(["config", "--list", "-z"])?;
        Ok(names(&listed)
            .filter_map(|entry| entry.split_once('\n'))
            .map(|(key, value)| (key.into(), value.into()))
            .collect())
    }

    /// The git folder that all of the repository's worktrees share.
    pub(super) fn common_dir(&self) -> Result<PathBuf, Error> {
        self.path_from(["rev-parse", "--path-format=absolute", "--git-common-dir"])
    }

    /// The path and the commit of each submodule in its index.
    pub(super) fn submodules(&self) -> Result<Vec<(String, String)>, Error> {
        let submodule = |entry: &str| {
            let (commit, path) = entry.strip_prefix("160000 ")?.split_once(" 0\t")?;
            Some((path.into(), commit.into()))
        };
        Ok(names(&self.run(["ls-files", "-z", "--stage"])?).filter_map(submodule).collect())
    }

    /// Fails if a file that differs between these two needs a filter that is off. It may be one that encrypts.
    pub(super) fn check_filters(&self, from: &str, to: &str) -> Result<(), Error> {
        if self.missed.is_empty() {
            return Ok(());
        }
        let changed = self.bytes(["diff-tree", "-r", "-z", "--name-only", "--diff-filter=d", from, to], b"")?;
        let listed = self.bytes(["check-attr", "-z", "--stdin", "filter"], &changed)?;
        let parts: Vec<_> = listed.split(|byte| *byte == 0).map(String::from_utf8_lossy).collect();
        match parts.as_chunks().0.iter().find(|[_, _, filter]| self.missed.iter().any(|name| name == filter)) {
            Some([path, _, filter]) => Err(Error::failed(format!(
                "{path} needs the filter `{filter}`, which Rhizo does not run; look at the folder, and commit there yourself"
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn with(&self, name: &'static str, value: impl Into<OsString>) -> Self {
        let mut git = self.clone();
        git.env.push((name, value.into()));
        git
    }

    /// Commits under this name, and not the user's.
    pub(super) fn as_agent(&self, agent: &str) -> Self {
        let name = format!("{agent} (Rhizo)");
        let address = format!("{agent}@rhizo.invalid");
        let author = self.with("GIT_AUTHOR_NAME", &name).with("GIT_AUTHOR_EMAIL", &address);
        author.with("GIT_COMMITTER_NAME", name).with("GIT_COMMITTER_EMAIL", address)
    }

    pub(super) fn output(
        &self,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
        input: &[u8],
    ) -> Result<Output, Error> {
        let mut command = Command::new(&self.program);
        for name in
            ["GIT_COMMON_DIR", "GIT_CONFIG", "GIT_CONFIG_PARAMETERS", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"]
        {
            command.env_remove(name);
        }
        let mut config = config_in_environment();
        config.extend(self.config.iter().map(|(key, value)| (key.into(), value.into())));
        command.envs(as_environment(&config));
        if let Some(dir) = &self.dir {
            command.env("GIT_DIR", dir).env("GIT_WORK_TREE", &self.tree);
        }
        command.env("PATH", &self.path).envs(self.env.clone());
        // In a group of its own, so that Ctrl-C does not cut a commit in half.
        command.envs([("GIT_OPTIONAL_LOCKS", "0"), ("GIT_TERMINAL_PROMPT", "0")]).process_group(0);
        command.args(arguments).current_dir(&self.tree);
        let mut run = || {
            if !input.is_empty() {
                let mut file = tempfile::tempfile()?;
                file.write_all(input).and_then(|()| file.rewind())?;
                command.stdin(file);
            }
            command.output()
        };
        run().map_err(|error| Error::failed(format!("git cannot be run in {}: {error}", self.tree.display())))
    }

    pub(super) fn bytes(
        &self,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
        input: &[u8],
    ) -> Result<Vec<u8>, Error> {
        let Output { status, stdout, stderr } = self.output(arguments, input)?;
        let said = || Error::failed(format!("git said: {}", clip(String::from_utf8_lossy(&stderr).trim(), 2000)));
        if status.success() { Ok(stdout) } else { Err(said()) }
    }

    pub(super) fn run(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<String, Error> {
        Ok(String::from_utf8_lossy(&self.bytes(arguments, b"")?).trim_end().into())
    }

    pub(super) fn path_from(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<PathBuf, Error> {
        let line = self.bytes(arguments, b"")?;
        Ok(OsStr::from_bytes(line.strip_suffix(b"\n").unwrap_or(&line)).into())
    }

    pub(super) fn resolve(&self, name: &str) -> Result<String, Error> {
        self.run(["rev-parse", "--verify", name])
    }

    pub(super) fn contains(&self, commit: &str, ancestor: &str) -> bool {
        self.run(["merge-base", "--is-ancestor", ancestor, commit]).is_ok()
    }

    pub(super) fn commit(&self, tree: &str, parents: &[&str], message: &str) -> Result<String, Error> {
        self.run(
            ["commit-tree", tree, "-m", message].into_iter().chain(parents.iter().flat_map(|parent| ["-p", parent])),
        )
    }
}
