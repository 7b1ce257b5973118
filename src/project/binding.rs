//! Which state folder under Rhizo's home is a project's.
//!
//! A project is its folder, not its path: a rename keeps a folder's inode and time of birth, and a copy gets new ones.
//! Nothing is written into the project, where a copy would take it along and an agent could change it.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use rhizo_schemas::{Digest, Error};
use serde::{Deserialize, Serialize};

use crate::disk::{read_json, write_json};

pub(super) const FILE: &str = "project.json";

/// What tells a folder from every other. An inode alone is used again as soon as it is free.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Birth {
    inode: u64,
    nanos: u64,
}

impl Birth {
    /// `None` if there is no such folder, or its file system does not keep the time.
    fn of(folder: &Path) -> Option<Self> {
        let metadata = folder.metadata().ok()?;
        let nanos = metadata.created().ok()?.duration_since(UNIX_EPOCH).ok()?.as_nanos().try_into().ok()?;
        (nanos > 0).then_some(Self { inode: metadata.ino(), nanos })
    }
}

/// A state folder's note of its project.
#[derive(PartialEq, Serialize, Deserialize)]
struct Binding {
    /// The state folder's own name. Under another it has been set aside.
    name: String,
    /// Where the project was last seen.
    path: String,
    project: Option<Birth>,
    state: Option<Birth>,
    /// The project has adopted another.
    is_given_up: bool,
}

impl Binding {
    fn new(state: &Path, root: &Path) -> Self {
        Self {
            name: name_of(state),
            path: root.to_string_lossy().into_owned(),
            project: Birth::of(root),
            state: Birth::of(state),
            is_given_up: false,
        }
    }

    fn read(state: &Path) -> Option<Self> {
        read_json::<Self>(&state.join(FILE), "").ok()?.filter(|binding| binding.name == name_of(state))
    }

    fn is_at(&self, root: &Path) -> bool {
        self.path == root.to_string_lossy()
    }

    fn project_is_in_place(&self) -> bool {
        self.project.is_some() && Birth::of(Path::new(&self.path)) == self.project
    }

    /// Whether `root` is the very folder that it was made for.
    fn is_of(&self, root: &Path, birth: Option<Birth>) -> bool {
        let Some((noted, found)) = self.project.zip(birth).filter(|_| !self.is_given_up) else { return false };
        if self.is_at(root) {
            // Some file systems number their inodes anew at each mount.
            return noted.nanos == found.nanos;
        }
        // A snapshot has the births of its original, which then is still there.
        noted == found && !self.project_is_in_place()
    }

    /// Whether only the path is left to go by: births are unknown, or the state was copied too, as to a new machine.
    fn goes_by_path(&self, state: &Path, birth: Option<Birth>) -> bool {
        !self.is_given_up && (self.project.is_none() || birth.is_none() || self.state != Birth::of(state))
    }
}

fn name_of(folder: &Path) -> String {
    folder.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The name that a project's first state folder gets from its path, and with `more` that of a later one.
fn folder_name(root: &Path, more: &[&[u8]]) -> String {
    let name: String = name_of(root).chars().filter(char::is_ascii_alphanumeric).take(32).collect();
    format!("{name}-{:.16}", Digest::of(&[&[root.as_os_str().as_encoded_bytes()], more].concat()))
}

fn all_in(states: &Path) -> Vec<(PathBuf, Binding)> {
    let mut folders: Vec<_> = fs::read_dir(states).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    folders.sort();
    folders.into_iter().filter_map(|state| Binding::read(&state).map(|binding| (state, binding))).collect()
}

/// The project's folder among `states`, which need not exist yet.
pub(super) fn state_of(states: &Path, root: &Path) -> PathBuf {
    let birth = Birth::of(root);
    let usual = states.join(folder_name(root, &[]));
    if Binding::read(&usual).is_some_and(|binding| binding.is_of(root, birth)) {
        return usual;
    }
    let all = all_in(states);
    let by_birth = all.iter().find(|(_, binding)| binding.is_of(root, birth));
    let by_path = || all.iter().find(|(state, binding)| binding.is_at(root) && binding.goes_by_path(state, birth));
    if let Some((state, _)) = by_birth.or_else(by_path) {
        return state.clone();
    }
    // One without a note is new, or is of the first release. Commands that start together must choose alike.
    let mut state = usual;
    let mut tries = 0_u32;
    while Binding::read(&state).is_some() {
        tries += 1;
        state = states.join(folder_name(root, &[&tries.to_le_bytes()]));
    }
    state
}

/// The state folders of projects that were at this path, or that had its name and are gone.
pub(super) fn left_behind(states: &Path, root: &Path) -> Vec<PathBuf> {
    let was_here = |binding: &Binding| {
        let path = Path::new(&binding.path);
        binding.is_at(root) || (path.file_name() == root.file_name() && !path.exists())
    };
    all_in(states).into_iter().filter(|(_, binding)| was_here(binding)).map(|(state, _)| state).collect()
}

/// Whether the state folder's note says just what is so.
pub(super) fn is_current(state: &Path, root: &Path) -> bool {
    Binding::read(state) == Some(Binding::new(state, root))
}

pub(super) fn bind(state: &Path, root: &Path) -> Result<(), Error> {
    // In a container, a folder of the image is born anew at its first change. Let that be now.
    let _ = File::open(root).and_then(|folder| folder.set_modified(folder.metadata()?.modified()?));
    write_json(&state.join(FILE), &Binding::new(state, root))
}

pub(super) fn give_up(state: &Path, root: &Path) -> Result<(), Error> {
    write_json(&state.join(FILE), &Binding { is_given_up: true, ..Binding::new(state, root) })
}

/// The project that still uses this state folder, if that is known.
pub(super) fn user_of(state: &Path) -> Option<PathBuf> {
    let binding = Binding::read(state).filter(|binding| !binding.is_given_up && binding.project.is_some())?;
    if binding.project_is_in_place() {
        return Some(binding.path.into());
    }
    // It may have been renamed, with no command run in it since.
    let beside = fs::read_dir(Path::new(&binding.path).parent()?).ok()?.flatten();
    beside.map(|entry| entry.path()).find(|folder| Birth::of(folder) == binding.project)
}
