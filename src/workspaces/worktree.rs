//! One worktree: what is in it, and committing that.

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

use super::{
    git::{Git, names},
    message::Occasion,
    sandbox_git::Position,
};
use crate::{
    disk::unusable,
    tools::{
        files::draft_pattern,
        walk::{Walk, blocks_git},
    },
};

/// In the git folder: the tree that the files had when they were last committed.
const SAVED: &str = "rhizo-saved";

/// Where a setup installs packages. Running them changes these folders, and none of that is an agent's work.
const PACKAGE_FOLDERS: [&str; 3] = [".venv", "node_modules", "venv"];

/// What is noted of it, where no agent can write.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Worktree {
    pub(super) branch: String,
    /// The commit that it began from, or the latest of the user's that it has merged since.
    pub(super) base: String,
    pub(super) git_dir: PathBuf,
    /// What its setup left, each with its [`stamp`]. That is no work of an agent's until it changes.
    pub(super) left: BTreeMap<String, Stamp>,
    /// Set if it was made for a merge that had conflicts.
    #[serde(default)]
    pub(super) conflicts: Option<Conflicts>,
    #[serde(default)]
    pub(super) squashed: Vec<Squashed>,
    /// Set by `mesh.discard`: it lands only if the user names it.
    #[serde(default)]
    pub(super) is_set_aside: bool,
    /// How often its files were put on its branch. If the repository counts more, the folder is from a backup.
    #[serde(default)]
    pub(super) saves: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Conflicts {
    pub(super) files: Vec<String>,
    /// The files before anyone had begun to settle them.
    pub(super) tree: String,
}

/// Git keeps no record of a squash, so Rhizo does.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Squashed {
    /// The last commit of the branch at the time.
    pub(super) tip: String,
    pub(super) into: String,
}

/// A size, and the time of the last change.
type Stamp = (u64, i64, i64);

fn stamp(path: &Path) -> Stamp {
    path.symlink_metadata().map(|it| (it.len(), it.ctime(), it.ctime_nsec())).unwrap_or_default()
}

/// One stamp for the files of a repository, without those that it ignores.
fn stamp_of_repository(folder: &Path) -> Stamp {
    let stamps: Vec<Stamp> = Walk::new(folder, &[]).map(|(path, _)| stamp(&path)).collect();
    let (seconds, nanos) = stamps.iter().map(|stamp| (stamp.1, stamp.2)).max().unwrap_or_default();
    (stamps.len() as u64, seconds, nanos)
}

/// A line of .gitignore that matches only this path.
pub(super) fn exact_pattern(path: &str) -> String {
    let escaped =
        |character: char| if "\\*?[ ".contains(character) { format!("\\{character}") } else { character.into() };
    format!("/{}", path.replace('\n', "").chars().map(escaped).collect::<String>())
}

fn is_package_folder(name: &str) -> bool {
    name.strip_suffix('/').is_some_and(|folder| PACKAGE_FOLDERS.iter().any(|known| Path::new(folder).ends_with(known)))
}

fn ignored(git: &Git) -> Result<String, Error> {
    git.run(["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory", "--no-empty-directory"])
}

/// Its files as they are now, but for those that git ignores.
pub(super) struct Snapshot {
    pub(super) tree: String,
    /// Submodules and other repositories with files in them, which no commit of this one keeps.
    nested: Vec<String>,
    index: TempPath,
}

/// What a commit could not take.
#[derive(Default)]
pub(super) struct Saved {
    /// Says what stays in the folder.
    pub(super) problem: Option<String>,
    /// The other sides of a merge that is still to be settled.
    pub(super) unsettled: Vec<String>,
}

impl Worktree {
    pub(super) fn new(branch: String, base: String, git_dir: PathBuf) -> Self {
        Self {
            branch,
            base,
            git_dir,
            left: BTreeMap::new(),
            conflicts: None,
            squashed: Vec::new(),
            is_set_aside: false,
            saves: 0,
        }
    }

    pub(super) fn reference(&self) -> String {
        format!("refs/heads/{}", self.branch)
    }

    /// The last commit of its branch that has been squashed into the history of `head`.
    pub(super) fn squashed_into(&self, git: &Git, head: &str) -> Option<&str> {
        self.squashed
            .iter()
            .rev()
            .find(|squashed| git.contains(head, &squashed.into))
            .map(|squashed| squashed.tip.as_str())
    }

    /// If all of its work has landed as a squash, it goes on from that commit, with which it would otherwise conflict.
    pub(super) fn move_to_squash(&mut self, users: &Git, own: &Git) -> Result<bool, Error> {
        let Some(Squashed { tip, into }) = self.squashed.last().cloned() else { return Ok(false) };
        let at_rest = Position { tip: tip.clone(), head: tip, merging: Vec::new() };
        if !users.contains("HEAD", &into)
            || self.position(own)? != at_rest
            || self.snapshot(own)?.tree != own.resolve("HEAD^{tree}")?
        {
            return Ok(false);
        }
        own.run(["reset", "--quiet", "--hard", &into])?;
        self.base = into;
        self.squashed.clear();
        Ok(true)
    }

    /// Notes what its setup has left, and its submodules.
    pub(super) fn note_setup(&mut self, git: &Git) -> Result<(), Error> {
        let folders = git.run(["ls-files", "-z", "--others", "--exclude-standard", "--directory"])?;
        self.left
            .extend(names(&folders).filter(|name| is_package_folder(name)).map(|name| (name.into(), Stamp::default())));
        let new = String::from_utf8_lossy(&self.list_files(git, &["--others"])?).into_owned();
        let ignored = ignored(git)?;
        self.left.extend(names(&new).chain(names(&ignored)).map(|name| (name.into(), stamp(&git.tree.join(name)))));
        for name in self.snapshot(git)?.nested {
            let stamp = stamp_of_repository(&git.tree.join(&name));
            self.left.insert(name, stamp);
        }
        Ok(())
    }

    fn list_files(&self, git: &Git, options: &[&str]) -> Result<Vec<u8>, Error> {
        let packages = self.left.keys().filter(|name| is_package_folder(name));
        let patterns = packages.map(|name| exact_pattern(name)).chain([draft_pattern()]);
        let excluded = patterns.map(|pattern| format!("--exclude={pattern}"));
        let command = ["ls-files", "-z", "--exclude-standard"].iter().chain(options).map(|word| (*word).to_owned());
        git.bytes(command.chain(excluded), b"")
    }

    /// The first thing in it that git ignores, and that neither its setup nor a test run has made.
    pub(super) fn first_ignored(&self, git: &Git) -> Result<Option<String>, Error> {
        let is_of_setup =
            |name: &str| self.left.keys().any(|left| left == name || is_package_folder(left) && name.starts_with(left));
        let is_cache = |name: &str| Path::new(name).iter().any(|part| part == "__pycache__" || part == ".pytest_cache");
        Ok(names(&ignored(git)?).find(|name| !is_of_setup(name) && !is_cache(name)).map(String::from))
    }

    /// Says which repositories an agent has put in it or has changed, if any.
    pub(super) fn left_out(&self, git: &Git, Snapshot { nested, .. }: &Snapshot) -> Option<String> {
        let is_changed = |name: &&str| self.left.get(*name) != Some(&stamp_of_repository(&git.tree.join(name)));
        let changed: Vec<&str> = nested.iter().map(String::as_str).filter(is_changed).collect();
        let problem =
            || format!("a commit cannot hold a submodule's files or another repository, as in {}", changed.join(", "));
        (!changed.is_empty()).then(problem)
    }

    /// Whether these files hold anything that neither its branch nor the user's has ever had.
    pub(super) fn is_unsaved(&self, git: &Git, tree: &str, users_head: &str) -> Result<bool, Error> {
        let is_known = || git.contains(&self.reference(), "HEAD") || git.contains(users_head, "HEAD");
        let is_checkout = git.resolve("HEAD^{tree}")? == tree && is_known();
        Ok(!is_checkout && !fs::read_to_string(self.git_dir.join(SAVED)).is_ok_and(|saved| saved == tree))
    }

    /// A copy, so that a lock which a killed git has left cannot keep the work from being committed.
    pub(super) fn copy_index(&self) -> Result<TempPath, Error> {
        let own = self.git_dir.join("index");
        let copy = || {
            let copy = tempfile::NamedTempFile::new_in(&self.git_dir)?;
            fs::copy(&own, &copy)?;
            // Git trusts the size and time of only those files that are older than its index.
            copy.as_file().set_modified(own.metadata()?.modified()?).map(|()| copy.into_temp_path())
        };
        copy().map_err(|error| unusable(&own, error))
    }

    fn replace_index(&self, index: TempPath) -> Result<(), Error> {
        let own = self.git_dir.join("index");
        index.persist(&own).map_err(|error| unusable(&own, error))
    }

    /// It does without `git add` and `git status`, which run git in any repository that they find inside.
    pub(super) fn snapshot(&self, git: &Git) -> Result<Snapshot, Error> {
        for (pipe, _) in Walk::new(&git.tree, &[]).filter(|(path, kind)| blocks_git(path, *kind)) {
            fs::remove_file(&pipe).map_err(|error| unusable(&pipe, error))?;
        }
        let index = self.copy_index()?;
        let git = git.with("GIT_INDEX_FILE", index.as_os_str());
        let listed = self.list_files(&git, &["-t", "--cached", "--others"])?;
        let mut gone = Vec::new();
        let mut present = Vec::new();
        let mut nested = Vec::new();
        // `S` is a file that a sparse checkout leaves out, and `?` one that git does not know.
        for entry in listed.split(|byte| *byte == 0).filter(|entry| entry.len() > 2 && entry[0] != b'S') {
            let name = &entry[2..];
            let path = Path::new(OsStr::from_bytes(name));
            let shown = String::from_utf8_lossy(name);
            let kind = |path: &Path| git.tree.join(path).symlink_metadata().map(|it| it.file_type());
            let is_reached = path.ancestors().skip(1).all(|folder| kind(folder).is_ok_and(|kind| kind.is_dir()));
            let found = if is_reached { kind(path).ok() } else { None };
            let is_filled = || git.tree.join(path).read_dir().is_ok_and(|mut entries| entries.next().is_some());
            // A file that has become a folder is listed as such a folder is, but its files are listed too.
            let is_listed = || memchr::memmem::find(&listed, &[b"? ", name, b"/"].concat()).is_some();
            if found.is_some_and(|kind| kind.is_dir()) && is_filled() && !is_listed() {
                nested.push(shown.to_string());
            }
            let is_of_setup = entry[0] == b'?' && self.left.get(&*shown) == Some(&stamp(&git.tree.join(path)));
            if !name.ends_with(b"/") && !is_of_setup {
                let is_kept = found.is_some_and(|kind| kind.is_file() || kind.is_symlink() || kind.is_dir());
                (if is_kept { &mut present } else { &mut gone }).extend(name.iter().chain(&[0]));
            }
        }
        git.bytes(["update-index", "--force-remove", "-z", "--stdin"], &gone)?;
        git.bytes(["update-index", "--add", "--remove", "--replace", "-z", "--stdin"], &present)?;
        Ok(Snapshot { tree: git.run(["write-tree"])?, nested, index })
    }

    /// Where it stands on the host.
    pub(super) fn position(&self, git: &Git) -> Result<Position, Error> {
        let head = git.resolve("HEAD")?;
        let merging = fs::read_to_string(self.git_dir.join("MERGE_HEAD")).unwrap_or_default();
        // An outside agent may have renamed the branch.
        let tip = git.resolve(&self.reference()).unwrap_or(head.clone());
        Ok(Position { tip, head, merging: merging.lines().map(String::from).collect() })
    }

    /// Moves its branch, its `HEAD` and its index, and leaves its files as they are.
    pub(super) fn move_to(&self, git: &Git, position: &Position) -> Result<(), Error> {
        let index = self.copy_index()?;
        let indexing = git.with("GIT_INDEX_FILE", index.as_os_str());
        indexing.run(["read-tree", "--reset", &position.head])?;
        if git.run(["config", "--bool", "core.sparseCheckout"]).is_ok_and(|value| value == "true") {
            indexing.run(["sparse-checkout", "reapply"])?;
        }
        // The user's git would run in a repository that the index lists, with whatever config an agent has given it.
        for (path, _) in indexing.submodules()? {
            let folder = git.tree.join(&path);
            if !self.left.contains_key(&path) && (folder.join(".git").exists() || !folder.is_dir()) {
                indexing.run(["update-index", "--force-remove", "--", &path])?;
            }
        }
        let _ = fs::remove_file(self.git_dir.join(SAVED));
        self.set_refs(git, position)?;
        self.replace_index(index)
    }

    fn set_refs(&self, git: &Git, Position { tip, head, merging }: &Position) -> Result<(), Error> {
        git.run(["update-ref", "--create-reflog", &self.reference(), tip])?;
        if head == tip {
            git.run(["symbolic-ref", "HEAD", &self.reference()])?;
        } else {
            git.run(["update-ref", "--no-deref", "HEAD", head])?;
        }
        let path = self.git_dir.join("MERGE_HEAD");
        if merging.is_empty() {
            let _ = (fs::remove_file(&path), fs::remove_file(self.git_dir.join("MERGE_MSG")));
            return Ok(());
        }
        fs::write(&path, merging.join("\n") + "\n").map_err(|error| unusable(&path, error))
    }

    /// Puts its files on its branch, with whatever an agent has committed on another, and ends a merge that is settled.
    pub(super) fn commit(&self, git: &Git, users_head: &str, occasion: &Occasion<'_>) -> Result<Saved, Error> {
        let snapshot = self.snapshot(git)?;
        let problem = self.left_out(git, &snapshot);
        let Snapshot { tree, index, .. } = snapshot;
        let Position { tip, head, merging } = self.position(git)?;
        git.run(["update-ref", &self.reference(), &tip])?;
        if let Some(problem) = self.why_unsettled(git, &tree, &head, &merging)? {
            return Ok(Saved { problem: Some(problem), unsettled: merging });
        }
        if !merging.is_empty() || self.is_unsaved(git, &tree, users_head)? {
            if head != tip && git.contains(&tip, &head) {
                let branch = &self.branch;
                return Err(Error::failed(format!(
                    "its files were changed on an old commit; check out {branch} there"
                )));
            }
            git.check_filters(&tip, &tree)?;
            let mut parents = if git.contains(&head, &tip) { vec![head.as_str()] } else { vec![tip.as_str(), &head] };
            parents.extend(merging.iter().map(String::as_str));
            let commit = if parents.len() == 1 && git.resolve("HEAD^{tree}")? == tree {
                head.clone()
            } else {
                git.commit(&tree, &parents, &occasion.message(git, &self.branch, parents[0], &tree, &merging)?)?
            };
            self.set_refs(git, &Position { tip: commit.clone(), head: commit, merging: Vec::new() })?;
            self.replace_index(index)?;
        }
        let saved = self.git_dir.join(SAVED);
        fs::write(&saved, tree).map_err(|error| unusable(&saved, error))?;
        Ok(Saved { problem, unsettled: Vec::new() })
    }

    /// Says where a merge that is under way still has conflicts.
    pub(super) fn why_unsettled(
        &self,
        git: &Git,
        tree: &str,
        head: &str,
        merging: &[String],
    ) -> Result<Option<String>, Error> {
        if merging.is_empty() {
            return Ok(None);
        }
        // A marker that one side has already is no conflict's.
        let with_new_markers = |side: &str| {
            git.run(["diff-tree", "-r", "-z", "--name-only", "--no-textconv", "-G", "^(<<<<<<<|>>>>>>>) ", side, tree])
        };
        let mut files: Vec<String> = names(&with_new_markers(head)?).map(String::from).collect();
        for side in merging {
            let marked = with_new_markers(side)?;
            files.retain(|file| names(&marked).any(|name| name == file));
        }
        if let Some(conflicts) = self.conflicts.as_ref().filter(|conflicts| conflicts.tree == tree) {
            files.clone_from(&conflicts.files);
        }
        Ok((!files.is_empty()).then(|| format!("its merge still has conflicts in {}", files.join(", "))))
    }
}
