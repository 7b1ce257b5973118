//! What has been changed in a worktree.

use std::path::Path;

use rhizo_actors::ports::{ChangedFile, Changes, Place};
use rhizo_schemas::Error;

use super::{
    Places,
    git::{Git, names},
};
use crate::tools::workspace::has_secret_name;

/// A worktree's base commit, and its files as they stand now, committed or not.
pub(crate) struct Comparison {
    pub(crate) branch: String,
    /// What no commit of it can hold.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub(crate) left_out: Option<String>,
    git: Git,
    base: String,
    now: String,
}

impl Places {
    pub(crate) fn compare(&self, place: &Place) -> Result<Comparison, Error> {
        let worktree = self.worktree(place)?;
        let git = Git::of(&self.project)?;
        let top = self.top(place);
        let mut now = worktree.reference();
        let mut left_out = None;
        if top.exists() {
            let own = git.at(worktree.git_dir.clone(), top.clone())?;
            let snapshot = worktree.snapshot(&own)?;
            left_out =
                worktree.left_out(&own, &snapshot).map(|problem| format!("{problem}; that stays in {}", top.display()));
            if worktree.is_unsaved(&own, &snapshot.tree, &git.resolve("HEAD")?)? {
                now = snapshot.tree;
            }
        }
        Ok(Comparison { branch: worktree.branch, left_out, git, base: worktree.base, now })
    }

    /// The changes as an agent may read them: under a path of the project, and without what may be a secret.
    pub(super) fn changes_under(&self, place: &Place, under: &Path) -> Result<Changes, Error> {
        let comparison = self.compare(place)?;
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
    #[cfg(feature = "cli")]
    pub(crate) fn files(&self) -> Result<Vec<ChangedFile>, Error> {
        self.list(&[])
    }

    /// A patch that `git apply` takes.
    #[cfg(feature = "cli")]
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
