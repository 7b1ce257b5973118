//! What has been changed in a worktree.

use std::path::Path;

use rhizo_actors::ports::{ChangedFile, Changes, WorkspaceSpec};
use rhizo_schemas::Error;

use super::{
    REBASING, STASHED, WorkspaceStore,
    git::{Git, names},
    sandbox_git::Position,
};
use crate::tools::policy::has_secret_name;
use crate::tools::{policy::Runner, workspace::Workspace};

/// A worktree's base commit, and its files as they stand now, committed or not.
pub(crate) struct Comparison {
    pub(crate) branch: String,
    /// What no commit of it can hold.
    pub(crate) left_out: Option<String>,
    /// Why it cannot land yet.
    pub(crate) unfinished: Option<String>,
    git: Git,
    base: String,
    now: String,
}

impl WorkspaceStore {
    pub(crate) fn compare(&self, spec: &WorkspaceSpec) -> Result<Comparison, Error> {
        let worktree = self.worktree(spec)?;
        let git = Git::of(&self.project)?;
        let top = self.top(spec);
        let mut now = worktree.reference();
        let mut left_out = None;
        let mut unfinished = None;
        if top.exists() {
            let own = git.at(worktree.git_dir.clone(), top.clone())?;
            let sandbox_git = self.sandbox_git(spec, &worktree, &own);
            let snapshot = worktree.snapshot(&own)?;
            let problem = worktree.left_out(&own, &snapshot).or(sandbox_git.has_stash().then(|| STASHED.into()));
            left_out = problem.map(|problem| format!("{problem}; that stays in {}", top.display()));
            let Position { tip, head, merging } = worktree.position(&own)?;
            now = tip;
            unfinished = worktree.why_unsettled(&own, &snapshot.tree, &head, &merging)?;
            unfinished = unfinished.or(sandbox_git.is_rebasing().then(|| REBASING.into()));
            if worktree.is_unsaved(&own, &snapshot.tree, &git.resolve("HEAD")?)? {
                now = snapshot.tree;
            }
        }
        let squashed = worktree.squashed_into(&git, "HEAD").filter(|tip| git.contains(tip, &worktree.base));
        let base = squashed.unwrap_or(&worktree.base).to_owned();
        Ok(Comparison { branch: worktree.branch, left_out, unfinished, git, base, now })
    }

    /// The changes as an agent may read them: under a path of the project, and without what may be a secret.
    pub(super) fn changes_under(&self, spec: &WorkspaceSpec, under: &Path) -> Result<Changes, Error> {
        let comparison = self.compare(spec)?;
        let part = self.project.strip_prefix(&comparison.git.tree).unwrap_or(Path::new(""));
        let mut options = vec![format!("--relative={}", part.join("").display()), "--".into()];
        options.push(format!(":(literal){}", Path::new(".").join(part).join(under).display()));
        let files = comparison.list(&options)?;
        let secrets = files.iter().filter(|file| has_secret_name(Path::new(&file.path)));
        options.extend(secrets.map(|file| format!(":(exclude,literal){}", part.join(&file.path).display())));
        let patch = comparison.diff(&["--patch", "--find-renames"], &options)?;
        Ok(Changes { branch: comparison.branch, files, patch: String::from_utf8_lossy(&patch).into_owned() })
    }
}

impl Comparison {
    pub(crate) fn files(&self) -> Result<Vec<ChangedFile>, Error> {
        self.list(&[])
    }

    /// The changed files that would run unasked once they are in the user's folder, each with what would run it.
    pub(crate) fn running_later(&self, project: &Workspace) -> Result<Vec<(String, Runner)>, Error> {
        let runner_of =
            |file: ChangedFile| Some((file.path.clone(), project.runner_of(&self.git.tree.join(file.path))?));
        Ok(self.files()?.into_iter().filter_map(runner_of).collect())
    }

    /// A patch that `git apply` takes.
    pub(crate) fn patch(&self) -> Result<Vec<u8>, Error> {
        self.diff(&["--patch", "--binary", "--find-renames"], &[])
    }

    fn list(&self, paths: &[String]) -> Result<Vec<ChangedFile>, Error> {
        let listed = self.diff(&["--numstat", "-z", "--no-renames"], paths)?;
        let file = |line: &str| {
            let mut parts = line.splitn(3, '\t');
            let added = parts.next()?.parse().unwrap_or(0);
            let removed = parts.next()?.parse().unwrap_or(0);
            Some(ChangedFile { path: parts.next()?.into(), added, removed })
        };
        Ok(names(&String::from_utf8_lossy(&listed)).filter_map(file).collect())
    }

    fn diff(&self, form: &[&str], paths: &[String]) -> Result<Vec<u8>, Error> {
        let command = ["diff-tree", "-r", "--no-ext-diff", "--no-textconv"].iter().chain(form).copied();
        self.git.bytes(command.chain([self.base.as_str(), &self.now]).chain(paths.iter().map(String::as_str)), b"")
    }
}
