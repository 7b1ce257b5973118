//! One worktree: making it, and committing what is in it.

use std::{
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use rhizo_schemas::Error;
use serde::{Deserialize, Serialize};
use tempfile::TempPath;

use super::git::Git;
use crate::state::unusable;

/// What is noted of it, where no agent can write.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Worktree {
    pub(super) branch: String,
    /// The commit that it began from.
    pub(super) base: String,
    pub(super) git_dir: PathBuf,
}

/// Its files as they are now, but for those that git ignores.
pub(super) struct Snapshot {
    pub(super) tree: String,
    /// It holds a repository of its own, which no commit of this one keeps.
    pub(super) has_nested: bool,
    index: TempPath,
}

/// Checks out a commit, also where the remains of a worktree were deleted. Returns its git folder.
pub(super) fn add(project: &Git, top: &Path, options: &[&str], commit: &str) -> Result<PathBuf, Error> {
    let options = ["worktree", "add", "--quiet", "--force", "--force"].iter().chain(options).map(OsStr::new);
    project.run(options.chain([top.as_os_str(), commit.as_ref()]))?;
    project.path_from([OsStr::new("rev-parse"), "--resolve-git-dir".as_ref(), top.join(".git").as_os_str()])
}

/// Deletes a worktree, or what there is of it, with all that is in it.
pub(super) fn destroy(project: &Git, top: &Path) {
    let _ = fs::remove_dir_all(top);
    let _ =
        project.run(["worktree", "remove", "--force", "--force"].map(OsStr::new).into_iter().chain([top.as_os_str()]));
}

impl Worktree {
    pub(super) fn reference(&self) -> String {
        format!("refs/heads/{}", self.branch)
    }

    /// It does without `git add` and `git status`, which run git in any repository that they find inside.
    pub(super) fn snapshot(&self, git: &Git) -> Result<Snapshot, Error> {
        // A copy, so that a lock which a killed git has left cannot keep the work from being committed.
        let own = self.git_dir.join("index");
        let copy = || {
            let copy = tempfile::NamedTempFile::new_in(&self.git_dir)?;
            fs::copy(&own, &copy)?;
            // Git trusts the size and time of only those files that are older than its index.
            copy.as_file().set_modified(own.metadata()?.modified()?).map(|()| copy.into_temp_path())
        };
        let index = copy().map_err(|error| unusable(&own, error))?;
        let git = git.with("GIT_INDEX_FILE", index.as_os_str());
        let listed = git.bytes(["ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard"], b"")?;
        let (mut gone, mut present, mut has_nested) = (Vec::new(), Vec::new(), false);
        // `S` is a file that a sparse checkout leaves out.
        for name in
            listed.split(|byte| *byte == 0).filter(|entry| !entry.starts_with(b"S")).filter_map(|entry| entry.get(2..))
        {
            let path = Path::new(OsStr::from_bytes(name));
            let kind = |path: &Path| git.tree.join(path).symlink_metadata().map(|it| it.file_type());
            let is_reached = path.ancestors().skip(1).all(|folder| kind(folder).is_ok_and(|kind| kind.is_dir()));
            let found = kind(path).ok().filter(|_| is_reached);
            has_nested |= found.is_some_and(|kind| kind.is_dir()) && kind(&path.join(".git")).is_ok();
            if !name.ends_with(b"/") {
                let is_kept = found.is_some_and(|kind| kind.is_file() || kind.is_symlink() || kind.is_dir());
                (if is_kept { &mut present } else { &mut gone }).extend(name.iter().chain(&[0]));
            }
        }
        git.bytes(["update-index", "--force-remove", "-z", "--stdin"], &gone)?;
        git.bytes(["update-index", "--add", "--remove", "--replace", "-z", "--stdin"], &present)?;
        Ok(Snapshot { tree: git.run(["write-tree"])?, has_nested, index })
    }

    /// Puts its files on its branch, with whatever an outside agent has committed on another.
    pub(super) fn commit(&self, git: &Git, message: &str) -> Result<(), Error> {
        let (Snapshot { tree, index, .. }, reference) = (self.snapshot(git)?, self.reference());
        let (tip, head) = (git.resolve(&reference)?, git.resolve("HEAD")?);
        let parents = if git.contains(&tip, &head) { &[tip.as_str()][..] } else { &[tip.as_str(), &head] };
        if parents.len() > 1 || git.resolve(&format!("{tip}^{{tree}}"))? != tree {
            git.run(["update-ref", &reference, &git.commit(&tree, parents, message)?, &tip])?;
        }
        let own = self.git_dir.join("index");
        index.persist(&own).map_err(|error| unusable(&own, error))
    }
}
