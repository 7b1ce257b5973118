//! The project's folder, held open so that a node notices when its path comes to mean another.

use std::{
    fs::File,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use rhizo_schemas::Error;

use crate::disk::unusable;

const LOOK_AT_PATH: Duration = Duration::from_millis(100);

pub(super) struct Anchor {
    path: PathBuf,
    folder: File,
}

impl Anchor {
    pub(super) fn new(path: &Path) -> Result<Self, Error> {
        Ok(Self { path: path.into(), folder: File::open(path).map_err(|error| unusable(path, error))? })
    }

    fn is_at(&self, path: &Path) -> bool {
        match (self.folder.metadata(), path.metadata()) {
            (Ok(held), Ok(found)) => (held.dev(), held.ino()) == (found.dev(), found.ino()),
            _ => false,
        }
    }

    pub(super) fn is_in_place(&self) -> bool {
        self.is_at(&self.path)
    }

    /// Returns once the folder has been moved or deleted.
    pub(super) async fn displaced(&self) {
        while self.is_in_place() {
            tokio::time::sleep(LOOK_AT_PATH).await;
        }
    }

    /// Where the folder is now, if it was moved and the system can say where.
    pub(super) fn new_path(&self) -> Option<PathBuf> {
        let path = path_of(&self.folder)?;
        (path != self.path && self.is_at(&path)).then_some(path)
    }
}

#[cfg(target_os = "macos")]
fn path_of(folder: &File) -> Option<PathBuf> {
    use std::{ffi::OsString, os::unix::ffi::OsStringExt};
    Some(OsString::from_vec(rustix::fs::getpath(folder).ok()?.into_bytes()).into())
}

#[cfg(not(target_os = "macos"))]
fn path_of(folder: &File) -> Option<PathBuf> {
    use std::os::fd::AsRawFd;
    std::fs::read_link(format!("/proc/self/fd/{}", folder.as_raw_fd())).ok()
}
