//! Files that a simulation has written. They lie over the real folder, which is never changed.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
};

use crate::system::lock;

/// By real, absolute path.
#[derive(Debug, Default)]
pub(crate) struct Overlay(Mutex<BTreeMap<PathBuf, Arc<[u8]>>>);

impl Overlay {
    fn files(&self) -> MutexGuard<'_, BTreeMap<PathBuf, Arc<[u8]>>> {
        lock(&self.0)
    }

    pub(super) fn read(&self, path: &Path) -> Option<Arc<[u8]>> {
        self.files().get(path).cloned()
    }

    pub(super) fn write(&self, path: PathBuf, bytes: &[u8]) -> io::Result<()> {
        let mut files = self.files();
        if files.keys().any(|other| *other != path && (other.starts_with(&path) || path.starts_with(other))) {
            return Err(io::Error::other("a file and a folder cannot have one name"));
        }
        files.insert(path, bytes.into());
        Ok(())
    }

    /// The files at or under `path`, with their sizes.
    pub(super) fn under(&self, path: &Path) -> Vec<(PathBuf, u64)> {
        let files = self.files();
        let inside = files.range(path.to_owned()..).take_while(|(file, _)| file.starts_with(path));
        inside.map(|(file, bytes)| (file.clone(), bytes.len() as u64)).collect()
    }
}
