//! The git folder that sandboxed commands use in a worktree.
//!
//! It borrows the user's objects and has copies of their refs. An agent may write all of it, config and hooks too, so no
//! git outside the sandbox ever opens it. Rhizo reads a few plain files there, and fetches from a copy of the objects.

use std::{
    fs,
    io::{self, Read, Write},
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
};

use cap_std::{
    ambient_authority,
    fs::{Dir, OpenOptions, OpenOptionsExt},
};
use rhizo_schemas::Error;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{
    git::{Git, names},
    worktree::Worktree,
};
use crate::{
    disk::{create_private, read_json, unusable, write_json},
    tools::policy::{has_secret_name, is_among_fixtures},
};

/// In the worktree's real git folder: the [`Position`] that both folders last had in common.
const AGREED: &str = "rhizo-agreed";

/// The user's settings that decide what a checkout looks like.
const COPIED_SETTINGS: &str = "core.autocrlf core.eol core.filemode core.ignorecase core.sparsecheckout \
    core.sparsecheckoutcone core.symlinks";

/// What git leaves of an operation that a commit ends.
const UNDER_WAY: [&str; 6] = ["AUTO_MERGE", "CHERRY_PICK_HEAD", "MERGE_HEAD", "MERGE_MODE", "MERGE_MSG", "REVERT_HEAD"];

const MAX_REFS_BYTES: u64 = 256 << 20;

/// Where a worktree stands in git.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Position {
    /// The last commit of its branch.
    pub(super) tip: String,
    pub(super) head: String,
    /// The other parents of a merge that is under way.
    pub(super) merging: Vec<String>,
}

pub(super) struct SandboxGit<'a> {
    pub(super) path: PathBuf,
    pub(super) worktree: &'a Worktree,
    /// The host's git, in that worktree.
    pub(super) git: &'a Git,
}

impl SandboxGit<'_> {
    fn agreed(&self) -> Option<Position> {
        read_json(&self.worktree.git_dir.join(AGREED), "").ok()?.filter(|_| self.path.exists())
    }

    fn open(&self) -> Result<Dir, Error> {
        Dir::open_ambient_dir(&self.path, ambient_authority()).map_err(|error| unusable(&self.path, error))
    }

    pub(super) fn is_rebasing(&self) -> bool {
        ["rebase-apply", "rebase-merge"].iter().any(|name| self.path.join(name).symlink_metadata().is_ok())
    }

    pub(super) fn has_stash(&self) -> bool {
        self.path.join("logs/refs/stash").symlink_metadata().is_ok_and(|log| log.len() > 0)
    }

    /// Makes the folder if need be, and brings it to where the worktree stands on the host.
    pub(super) fn lend(&self, agent: &str) -> Result<(), Error> {
        let agreed = self.agreed();
        if agreed.is_none() {
            self.create(agent)?;
        }
        let dir = self.open()?;
        let position = self.worktree.position(self.git)?;
        if agreed.as_ref() != Some(&position) {
            let index = self.index_without_secrets()?;
            self.write_position(&dir, &position, &index).map_err(|error| unusable(&self.path, error))?;
            write_json(&self.worktree.git_dir.join(AGREED), &position)?;
        }

        let head = read_file(&dir, "HEAD").unwrap_or_default();
        let branches = self.git.run(["for-each-ref", "--format=%(objectname) %(refname)", "refs/heads"])?;
        for (commit, name) in branches.lines().filter_map(|line| line.split_once(' ')) {
            let is_in_use = name == self.worktree.reference() || head.trim().strip_prefix("ref: ") == Some(name);
            if !is_in_use {
                // That fails only if a branch of the agent's own is in the way.
                let _ = write_file(&dir, name, format!("{commit}\n").as_bytes());
            }
        }
        Ok(())
    }

    /// Has it borrow from the user's git folder where that is now.
    pub(super) fn relink(&self, common: &Path) -> Result<(), Error> {
        if !self.path.exists() {
            return Ok(());
        }
        let dir = self.open()?;
        let write = || {
            write_file(
                &dir,
                "objects/info/alternates",
                &[common.join("objects").as_os_str().as_bytes(), b"\n"].concat(),
            )?;
            if dir.remove_file("git-crypt").is_ok() {
                symlink(common.join("git-crypt"), self.path.join("git-crypt"))?;
            }
            io::Result::Ok(())
        };
        write().map_err(|error| unusable(&self.path, error))
    }

    fn create(&self, agent: &str) -> Result<(), Error> {
        let git = self.git;
        let common = git.common_dir()?;
        let refs = git.run(["for-each-ref", "--format=%(objectname) %(refname)", "refs/remotes", "refs/tags"])?;
        let mut config = bare_config(git)?;
        config += "[core]\nbare = false\nlogAllRefUpdates = true\nfsmonitor = false\nsplitIndex = false\n";
        for (key, value) in git.settings()? {
            if COPIED_SETTINGS.split_whitespace().any(|copied| copied == key) {
                config += &format!("{} = {value:?}\n", key.trim_start_matches("core."));
            } else if let Some(name) = key.strip_prefix("filter.git-crypt.") {
                config += &format!("[filter \"git-crypt\"]\n{name} = {value:?}\n[core]\n");
            } else if let Some(name) = key.strip_prefix("filter.lfs.") {
                config += &format!("[filter \"lfs\"]\n{name} = {value:?}\n[core]\n");
            }
        }
        config += &format!("[user]\nname = \"{agent} (Rhizo)\"\nemail = {agent}@rhizo.invalid\n");
        config += "[commit]\ngpgSign = false\n[tag]\ngpgSign = false\n[gc]\nauto = 0\n[maintenance]\nauto = false\n";

        let mut excluded = fs::read_to_string(common.join("info/exclude")).unwrap_or_default();
        excluded.extend(self.worktree.left.keys().map(|name| format!("\n{}", super::worktree::exact_pattern(name))));
        let write = || {
            let _ = fs::remove_dir_all(&self.path);
            write_skeleton(&self.path, &common, &config)?;
            create_private(&self.path.join("info"))?;
            fs::write(self.path.join("info/exclude"), excluded + "\n")?;
            if !refs.is_empty() {
                fs::write(self.path.join("packed-refs"), refs + "\n")?;
            }
            let _ = fs::copy(common.join("info/attributes"), self.path.join("info/attributes"));
            let _ =
                fs::copy(self.worktree.git_dir.join("info/sparse-checkout"), self.path.join("info/sparse-checkout"));
            if common.join("git-crypt").exists() {
                symlink(common.join("git-crypt"), self.path.join("git-crypt"))?;
            }
            io::Result::Ok(())
        };
        write().map_err(|error| unusable(&self.path, error))
    }

    /// The sandbox hides a tracked `.env`, so git must not take its placeholder for a change.
    fn index_without_secrets(&self) -> Result<Vec<u8>, Error> {
        let copy = self.worktree.copy_index()?;
        let git = self.git.with("GIT_INDEX_FILE", copy.as_os_str());
        let tracked = git.run(["ls-files", "-z", "--", ":(glob,icase)**/.env*", ":(glob,icase)**/.env*/**"])?;
        let is_hidden = |name: &&str| has_secret_name(Path::new(name)) && !is_among_fixtures(Path::new(name));
        let hidden: String = names(&tracked).filter(is_hidden).map(|name| format!("{name}\0")).collect();
        if !hidden.is_empty() {
            // That fails for a file with a conflict, which no agent could settle anyway.
            let _ = git.bytes(["update-index", "--skip-worktree", "-z", "--stdin"], hidden.as_bytes());
        }
        fs::read(&copy).map_err(|error| unusable(&copy, error))
    }

    fn write_position(&self, dir: &Dir, position: &Position, index: &[u8]) -> io::Result<()> {
        let reference = self.worktree.reference();
        write_file(dir, &reference, format!("{}\n", position.tip).as_bytes())?;
        let head = if position.head == position.tip { format!("ref: {reference}") } else { position.head.clone() };
        write_file(dir, "HEAD", format!("{head}\n").as_bytes())?;
        // Git trusts the size and time of only those files that are older than its index.
        let written = self.worktree.git_dir.join("index").metadata()?.modified()?;
        write_file(dir, "index", index)?.set_modified(written)?;
        for name in UNDER_WAY {
            let _ = dir.remove_file(name);
        }
        if !position.merging.is_empty() {
            write_file(dir, "MERGE_HEAD", format!("{}\n", position.merging.join("\n")).as_bytes())?;
            write_file(dir, "MERGE_MSG", &fs::read(self.worktree.git_dir.join("MERGE_MSG")).unwrap_or_default())?;
        }
        Ok(())
    }

    /// Brings what commands have committed there into the user's repository, and moves the worktree's branch to it.
    ///
    /// After a failure, the next [`lend`](Self::lend) makes the folder anew.
    pub(super) fn take_back(&self) -> Result<(), Error> {
        let Some(agreed) = self.agreed() else { return Ok(()) };
        let record = self.worktree.git_dir.join(AGREED);
        let take = || {
            let dir = self.open()?;
            let theirs = self.read_position(&dir).ok_or_else(|| Error::failed("its HEAD names no commit"))?;
            if theirs == agreed {
                return Ok(());
            }
            self.fetch(&dir, &theirs)?;
            // A person may have committed in the folder meanwhile. The next commit then has both as parents.
            let ours = self.worktree.position(self.git)?;
            let merged = Position {
                tip: if ours.tip == agreed.tip { theirs.tip.clone() } else { ours.tip },
                head: if theirs.head == agreed.head { ours.head } else { theirs.head.clone() },
                merging: theirs.merging.clone(),
            };
            self.worktree.move_to(self.git, &merged)?;
            write_json(&record, &theirs)
        };
        take().map_err(|error| {
            let _ = fs::remove_file(&record);
            Error::failed(format!("the commits that it made itself could not be kept: {}", error.message))
        })
    }

    fn read_position(&self, dir: &Dir) -> Option<Position> {
        let commit_in = |text: &str| {
            let text = text.trim();
            ([40, 64].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit()))
                .then(|| text.to_owned())
        };
        let resolve = |name: &str| match read_file(dir, name) {
            Ok(text) => commit_in(&text),
            Err(_) => {
                let packed = read_file(dir, "packed-refs").ok()?;
                packed.lines().find_map(|line| commit_in(line.strip_suffix(name)?.strip_suffix(' ')?))
            }
        };
        let head = read_file(dir, "HEAD").ok()?;
        let head = head.trim().strip_prefix("ref: ").map_or_else(|| commit_in(&head), resolve)?;
        let merging = read_file(dir, "MERGE_HEAD").unwrap_or_default().lines().take(64).filter_map(commit_in).collect();
        // The agent may have renamed its branch.
        Some(Position { tip: resolve(&self.worktree.reference()).unwrap_or(head.clone()), head, merging })
    }

    /// Fetches from a copy that has Rhizo's own config, with git's checks of each object.
    fn fetch(&self, dir: &Dir, position: &Position) -> Result<(), Error> {
        let common = self.git.common_dir()?;
        let config = bare_config(self.git)?;
        let prepare = || {
            let copy = tempfile::Builder::new().prefix("rhizo-fetch").tempdir_in(&self.worktree.git_dir)?;
            write_skeleton(copy.path(), &common, &config)?;
            copy_objects(dir, &copy.path().join("objects"))?;
            for (spec, commit) in [&position.tip, &position.head].into_iter().chain(&position.merging).enumerate() {
                fs::write(copy.path().join(format!("refs/heads/{spec}")), format!("{commit}\n"))?;
            }
            copy_large_files(dir, &common)?;
            io::Result::Ok(copy)
        };
        let copy = prepare().map_err(Error::failed)?;
        let options = "-c fetch.fsckObjects=true -c protocol.file.allow=always fetch --quiet --no-tags --no-write-fetch-head \
            --no-recurse-submodules --no-auto-gc --no-write-commit-graph --no-prune";
        let mut arguments: Vec<std::ffi::OsString> = options.split_whitespace().map(Into::into).collect();
        arguments.push(copy.path().into());
        arguments.extend((0..2 + position.merging.len()).map(|spec| format!("refs/heads/{spec}").into()));
        self.git.run(arguments).map(drop)
    }
}

fn bare_config(git: &Git) -> Result<String, Error> {
    Ok(match git.run(["rev-parse", "--show-object-format"])?.as_str() {
        "sha1" => "[core]\nrepositoryFormatVersion = 0\n".into(),
        format => format!("[core]\nrepositoryFormatVersion = 1\n[extensions]\nobjectFormat = {format}\n"),
    })
}

/// The least that git takes for a repository, with the objects of the one at `common`.
fn write_skeleton(path: &Path, common: &Path, config: &str) -> io::Result<()> {
    for folder in ["objects/info", "refs/heads"] {
        create_private(&path.join(folder))?;
    }
    fs::write(path.join("HEAD"), "ref: refs/heads/0\n")?;
    fs::write(path.join("config"), config)?;
    let _ = fs::copy(common.join("shallow"), path.join("shallow"));
    fs::write(path.join("objects/info/alternates"), [common.join("objects").as_os_str().as_bytes(), b"\n"].concat())
}

/// Opens a regular file. A pipe in its place would block for good.
fn open_file(dir: &Dir, path: impl AsRef<Path>) -> io::Result<fs::File> {
    let file = dir.open_with(path, OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK))?.into_std();
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

fn read_file(dir: &Dir, name: &str) -> io::Result<String> {
    io::read_to_string(open_file(dir, name)?.take(MAX_REFS_BYTES))
}

fn write_file(dir: &Dir, name: &str, bytes: &[u8]) -> io::Result<fs::File> {
    if let Some((folder, _)) = name.rsplit_once('/') {
        dir.create_dir_all(folder)?;
    }
    let draft = "rhizo-draft";
    let _ = dir.remove_file(draft);
    let mut file = dir.open_with(draft, OpenOptions::new().write(true).create_new(true))?.into_std();
    file.write_all(bytes)?;
    dir.rename(draft, dir, name)?;
    Ok(file)
}

/// The paths of the entries of a folder, or none if it cannot be listed.
fn entries(dir: &Dir, folder: &Path) -> Vec<PathBuf> {
    dir.read_dir(folder).into_iter().flatten().flatten().map(|entry| folder.join(entry.file_name())).collect()
}

/// Copies loose objects and packs, and nothing that names another folder.
fn copy_objects(dir: &Dir, to: &Path) -> io::Result<()> {
    for folder in entries(dir, Path::new("objects")) {
        let name = folder.file_name().unwrap_or_default();
        let is_wanted = |file: &PathBuf| {
            name != "pack" || file.extension().is_some_and(|ending| ending == "pack" || ending == "idx")
        };
        if name.len() != 2 && name != "pack" {
            continue;
        }
        create_private(&to.join(name))?;
        for file in entries(dir, &folder).into_iter().filter(is_wanted) {
            let mut copy = fs::File::create(to.join(name).join(file.file_name().unwrap_or_default()))?;
            io::copy(&mut open_file(dir, &file)?, &mut copy)?;
        }
    }
    Ok(())
}

/// Copies the files that Git LFS has stored, each under the hash that it really has.
fn copy_large_files(dir: &Dir, common: &Path) -> io::Result<()> {
    let mut files = vec![PathBuf::from("lfs/objects")];
    for _level in 0..3 {
        files = files.iter().flat_map(|folder| entries(dir, folder)).collect();
    }
    for file in files.iter().filter(|file| !common.join(file).exists()) {
        create_private(&common.join("lfs/tmp"))?;
        let mut draft = tempfile::NamedTempFile::new_in(common.join("lfs/tmp"))?;
        let mut source = open_file(dir, file)?;
        let mut hasher = Sha256::new();
        let mut chunk = vec![0; 1 << 16];
        while let size @ 1.. = source.read(&mut chunk)? {
            hasher.update(&chunk[..size]);
            draft.write_all(&chunk[..size])?;
        }
        let hash = hex::encode(hasher.finalize());
        let folder = common.join("lfs/objects").join(&hash[..2]).join(&hash[2..4]);
        fs::create_dir_all(&folder)?;
        draft.persist(folder.join(&hash))?;
    }
    Ok(())
}
