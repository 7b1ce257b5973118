//! One worktree: making it, and committing what is in it.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use rhizo_schemas::Error;
use serde::{Deserialize, Serialize};
use tempfile::TempPath;

use super::git::Git;
use crate::disk::unusable;

/// What is noted of it, where no agent can write.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Worktree {
    pub(super) branch: String,
    /// The commit that it began from.
    pub(super) base: String,
    pub(super) git_dir: PathBuf,
    /// What its setup left, each with its [`stamp`]. That is no work of an agent's until it changes.
    pub(super) left: BTreeMap<String, Stamp>,
}

type Stamp = (u64, i64, i64);

/// In the git folder: the tree that the files had when they were last committed.
const SAVED: &str = "rhizo-saved";

fn stamp(path: &Path) -> Stamp {
    path.symlink_metadata().map(|it| (it.len(), it.ctime(), it.ctime_nsec())).unwrap_or_default()
}

fn names(listed: &str) -> impl Iterator<Item = &str> {
    listed.split('\0').filter(|name| !name.is_empty())
}

fn ignored(git: &Git) -> Result<String, Error> {
    git.run(["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory", "--no-empty-directory"])
}

/// Its files as they are now, but for those that git ignores.
pub(super) struct Snapshot {
    pub(super) tree: String,
    /// Submodules and other repositories with files in them, which no commit of this one keeps.
    pub(super) nested: Vec<String>,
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

    /// Notes what its setup has left.
    pub(super) fn note_setup(&mut self, git: &Git) -> Result<(), Error> {
        let (new, ignored) = (git.run(["ls-files", "-z", "--others", "--exclude-standard"])?, ignored(git)?);
        self.left = names(&new).chain(names(&ignored)).map(|name| (name.into(), stamp(&git.tree.join(name)))).collect();
        let nested = self.snapshot(git)?.nested;
        self.left.extend(nested.into_iter().map(|name| (name, Stamp::default())));
        Ok(())
    }

    /// The first thing in it that git ignores, and that its setup did not make.
    #[cfg(feature = "cli")]
    pub(super) fn first_ignored(&self, git: &Git) -> Result<Option<String>, Error> {
        Ok(names(&ignored(git)?).find(|name| !self.left.contains_key(*name)).map(String::from))
    }

    /// Says which repositories an agent has put in it, if any.
    pub(super) fn left_out(&self, Snapshot { nested, .. }: &Snapshot) -> Option<String> {
        let new: Vec<&str> = nested.iter().map(String::as_str).filter(|name| !self.left.contains_key(*name)).collect();
        let problem =
            || format!("a commit cannot hold a submodule's files or another repository, as in {}", new.join(", "));
        (!new.is_empty()).then(problem)
    }

    /// Whether these files hold anything that its branch has never had.
    pub(super) fn is_unsaved(&self, git: &Git, tree: &str) -> Result<bool, Error> {
        let is_checkout = git.contains(&self.reference(), "HEAD") && git.resolve("HEAD^{tree}")? == tree;
        Ok(!is_checkout && !fs::read_to_string(self.git_dir.join(SAVED)).is_ok_and(|saved| saved == tree))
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
        let (mut gone, mut present, mut nested) = (Vec::new(), Vec::new(), Vec::new());
        // `S` is a file that a sparse checkout leaves out, and `?` one that git does not know.
        for entry in listed.split(|byte| *byte == 0).filter(|entry| entry.len() > 2 && entry[0] != b'S') {
            let (name, is_new) = (&entry[2..], entry[0] == b'?');
            let (path, shown) = (Path::new(OsStr::from_bytes(name)), String::from_utf8_lossy(name));
            let kind = |path: &Path| git.tree.join(path).symlink_metadata().map(|it| it.file_type());
            let is_reached = path.ancestors().skip(1).all(|folder| kind(folder).is_ok_and(|kind| kind.is_dir()));
            let found = kind(path).ok().filter(|_| is_reached);
            let is_filled = || git.tree.join(path).read_dir().is_ok_and(|mut entries| entries.next().is_some());
            // A file that has become a folder is listed as such a folder is, but its files are listed too.
            let is_listed = || memchr::memmem::find(&listed, &[b"? ", name, b"/"].concat()).is_some();
            if found.is_some_and(|kind| kind.is_dir()) && is_filled() && !is_listed() {
                nested.push(shown.to_string());
            }
            let is_of_setup = is_new && self.left.get(&*shown).is_some_and(|left| *left == stamp(&git.tree.join(path)));
            if !name.ends_with(b"/") && !is_of_setup {
                let is_kept = found.is_some_and(|kind| kind.is_file() || kind.is_symlink() || kind.is_dir());
                (if is_kept { &mut present } else { &mut gone }).extend(name.iter().chain(&[0]));
            }
        }
        git.bytes(["update-index", "--force-remove", "-z", "--stdin"], &gone)?;
        git.bytes(["update-index", "--add", "--remove", "--replace", "-z", "--stdin"], &present)?;
        Ok(Snapshot { tree: git.run(["write-tree"])?, nested, index })
    }

    /// Puts its files on its branch, with whatever an outside agent has committed on another.
    ///
    /// Returns what had to be [left out](Self::left_out).
    pub(super) fn commit(&self, git: &Git, message: &str) -> Result<Option<String>, Error> {
        let (snapshot, reference, head) = (self.snapshot(git)?, self.reference(), git.resolve("HEAD")?);
        let left_out = self.left_out(&snapshot);
        // An outside agent may have renamed the branch.
        let tip =
            git.resolve(&reference).or_else(|_| git.run(["update-ref", &reference, &head]).map(|_| head.clone()))?;
        let Snapshot { tree, index, .. } = snapshot;
        let (own, saved) = (self.git_dir.join("index"), self.git_dir.join(SAVED));
        if self.is_unsaved(git, &tree)? {
            let is_behind = git.contains(&tip, &head);
            if is_behind && head != tip {
                let branch = &self.branch;
                return Err(Error::failed(format!(
                    "its files were changed on an old commit; check out {branch} there"
                )));
            }
            git.check_filters(&tip, &tree)?;
            let parents = if is_behind { &[tip.as_str()][..] } else { &[tip.as_str(), &head] };
            git.run(["update-ref", &reference, &git.commit(&tree, parents, message)?, &tip])?;
            git.run(["symbolic-ref", "HEAD", &reference])?;
            index.persist(&own).map_err(|error| unusable(&own, error))?;
        }
        fs::write(&saved, tree).map(|()| left_out).map_err(|error| unusable(&saved, error))
    }
}
