//! What a task knows of the folders that its commands can see, so that no command pays for a walk of all files.
//!
//! Only a few names can make a path need protection, so only those entries are kept. A folder is read again once its
//! stamp has changed, which any new, deleted or renamed entry makes it do.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    fs::{self, FileType},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use crate::tools::{policy::has_telling_name, workspace::Workspace};

/// Files are dated coarsely, so a folder that has changed so lately may change again and keep its date.
const UNSETTLED_SECONDS: i64 = 3;

/// A folder's inode and the time of its last change, which no command can set back.
pub(super) type Stamp = (u64, i64, i64);

/// Whether builds make this folder. Those are large, so only their top is searched for anything to protect.
fn is_built(folder: &Path) -> bool {
    [".venv", "__pycache__", "node_modules", "target", "venv"].iter().any(|name| folder.ends_with(name))
}

#[derive(Default)]
pub(super) struct Survey {
    /// The names of the paths that the workspace lists, such as an agent's script.
    listed: BTreeSet<OsString>,
    tops: BTreeMap<PathBuf, Folder>,
}

#[derive(Default)]
struct Folder {
    path: PathBuf,
    /// As it was when the folder was read.
    stamp: Stamp,
    is_settled: bool,
    is_closed: bool,
    telling: Vec<(PathBuf, FileType)>,
    folders: Vec<Folder>,
}

/// What may need a look.
pub(super) enum Found<'a> {
    /// An entry with a telling name, a symlink or a special file.
    Entry(&'a Path, FileType),
    /// A folder that cannot be searched.
    Closed(&'a Path, Stamp),
}

/// What one refresh goes by.
struct Reading<'a> {
    workspace: &'a Workspace,
    listed: &'a BTreeSet<OsString>,
    top: &'a Path,
    /// In seconds, from before any folder is read.
    now: i64,
}

impl Survey {
    /// Brings what is known under this folder up to date.
    pub(super) fn refresh(&mut self, workspace: &Workspace, top: &Path) {
        let listed = workspace.listed_paths().filter_map(Path::file_name).map(OsStr::to_owned).collect();
        if listed != self.listed {
            *self = Self { listed, tops: BTreeMap::new() };
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().cast_signed();
        let reading = Reading { workspace, listed: &self.listed, top, now };
        let mut open = vec![self.tops.entry(top.into()).or_insert_with(|| Folder::at(top.into()))];
        while let Some(folder) = open.pop() {
            folder.refresh(&reading);
            open.extend(&mut folder.folders);
        }
    }

    /// Shows what the last refresh has found under this folder. `see` says whether to go on inside an entry.
    pub(super) fn visit(&self, top: &Path, mut see: impl FnMut(Found<'_>) -> bool) {
        let mut open = Vec::from_iter(self.tops.get(top));
        while let Some(folder) = open.pop() {
            if folder.is_closed {
                see(Found::Closed(&folder.path, folder.stamp));
            }
            let mut skipped = BTreeSet::new();
            for (path, kind) in &folder.telling {
                if !see(Found::Entry(path, *kind)) {
                    skipped.insert(path);
                }
            }
            open.extend(folder.folders.iter().filter(|inner| !skipped.contains(&inner.path)));
        }
    }

    pub(super) fn knows(&self, top: &Path) -> bool {
        self.tops.contains_key(top)
    }
}

impl Folder {
    fn at(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    fn refresh(&mut self, reading: &Reading<'_>) {
        let Some(found) = self.path.symlink_metadata().ok().filter(fs::Metadata::is_dir) else {
            *self = Self::at(std::mem::take(&mut self.path));
            return;
        };
        let stamp = (found.ino(), found.ctime(), found.ctime_nsec());
        if !self.is_settled || stamp != self.stamp {
            self.stamp = stamp;
            self.is_settled = reading.now - found.ctime() >= UNSETTLED_SECONDS;
            self.read(reading);
        }
    }

    fn read(&mut self, Reading { workspace, listed, top, .. }: &Reading<'_>) {
        let mut known: BTreeMap<PathBuf, Self> = self.folders.drain(..).map(|it| (it.path.clone(), it)).collect();
        self.telling.clear();
        let entries = self.path.join(".").metadata().and_then(|_| fs::read_dir(&self.path));
        self.is_closed = entries.is_err();
        // The cause may pass, as a lack of descriptors does.
        self.is_settled &= !self.is_closed;
        let goes_deeper = !is_built(&self.path) || self.path == *top || workspace.root.starts_with(&self.path);
        for entry in entries.into_iter().flatten().flatten() {
            let Ok(kind) = entry.file_type() else { continue };
            let name = entry.file_name();
            let is_plain = kind.is_file() || kind.is_dir();
            if !is_plain || has_telling_name(&name) || listed.contains(&name) {
                self.telling.push((entry.path(), kind));
            }
            if kind.is_dir() && goes_deeper {
                let path = entry.path();
                if !path.ends_with(".git/objects") && !workspace.hidden.contains(&path) {
                    self.folders.push(known.remove(&path).unwrap_or_else(|| Self::at(path)));
                }
            }
        }
    }
}
