//! Rhizo's own files on disk: private, whole or absent, and changed under a lock.

use std::{
    fs::{DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use rhizo_schemas::{Error, ErrorCode};

pub(crate) fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Writes a file that only the user can read. It appears whole and on disk, or not at all.
pub(crate) fn write_private(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    create_private(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    write(draft.as_file_mut())?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    File::open(folder)?.sync_all()
}

pub(crate) fn unusable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::StorageFailed, format!("cannot use {}: {cause}", path.display()))
}

/// The path with its symlinks followed, as far as it exists.
pub(crate) fn real_path(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let real = path
        .ancestors()
        .find_map(|existing| Some(existing.canonicalize().ok()?.join(path.strip_prefix(existing).ok()?)));
    real.map_or(path, |real| real.components().collect())
}

/// `None` if there is no such file. `advice` says what to do about one that cannot be read.
#[cfg(feature = "shell")]
pub(crate) fn read_json<T: serde::de::DeserializeOwned>(path: &Path, advice: &str) -> Result<Option<T>, Error> {
    match std::fs::read(path) {
        Ok(bytes) => {
            serde_json::from_slice(&bytes).map(Some).map_err(|error| unusable(path, format!("{error}; {advice}")))
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(unusable(path, error)),
    }
}

#[cfg(feature = "shell")]
pub(crate) fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<(), Error> {
    write_private(path, |file| Ok(serde_json::to_writer_pretty(file, value)?)).map_err(|error| unusable(path, error))
}

/// Held by one thread of one process at a time.
#[cfg(feature = "shell")]
pub(crate) struct FileLock(File);

#[cfg(feature = "shell")]
impl FileLock {
    /// Waits for its turn.
    pub(crate) fn take(path: &Path) -> Result<Self, Error> {
        use std::os::unix::fs::MetadataExt;

        let take = || loop {
            path.parent().map_or(Ok(()), create_private)?;
            let lock = Self(File::create(path)?);
            lock.0.lock()?;
            // Whoever held it may have deleted the file.
            if path.metadata().is_ok_and(|now| lock.0.metadata().is_ok_and(|held| held.ino() == now.ino())) {
                return io::Result::Ok(lock);
            }
        };
        take().map_err(|error| unusable(path, error))
    }
}

#[cfg(feature = "shell")]
impl Drop for FileLock {
    fn drop(&mut self) {
        // A child process that is just being started holds a copy, so closing would not be enough.
        let _ = self.0.unlock();
    }
}
