//! What the commands of one task share: a temporary folder, and a network that has only loopback.

use std::{
    env, fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::OnceLock,
    time::SystemTime,
};

use rhizo_schemas::Error;
use tempfile::TempPath;

use crate::disk::create_private;

/// Removed when it is dropped. What a crash leaves under the state folder, the next start clears.
pub(in super::super) struct Commons {
    folder: PathBuf,
    /// When it was made, by the clock that dates files.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    pub(super) began: SystemTime,
    short_temp: OnceLock<Option<TempPath>>,
    #[cfg(target_os = "linux")]
    pub(super) network: OnceLock<Result<super::network::Network, String>>,
}

impl Commons {
    /// Makes its folder, under a new name inside `parent`.
    pub(in super::super) fn make(parent: &Path) -> Result<Self, Error> {
        let make = || {
            create_private(parent)?;
            let folder = tempfile::Builder::new().prefix("task-").tempdir_in(parent)?.keep();
            let commons = Self {
                began: folder.metadata()?.modified()?,
                folder,
                short_temp: OnceLock::new(),
                #[cfg(target_os = "linux")]
                network: OnceLock::new(),
            };
            create_private(&commons.temp())?;
            create_private(&commons.supplies())?;
            io::Result::Ok(commons)
        };
        make().map_err(|error| Error::failed(format!("its temporary folder cannot be made: {error}")).ran(false))
    }

    /// The folder that commands get as `$TMPDIR`.
    pub(in super::super) fn temp(&self) -> PathBuf {
        self.folder.join("tmp")
    }

    /// The folder for files that Rhizo puts in a command's way. No command can write it.
    pub(in super::super) fn supplies(&self) -> PathBuf {
        self.folder.join("supplies")
    }

    /// A name for [`temp`](Self::temp) that leaves room for a socket, whose path may have only about 100 bytes.
    pub(super) fn short_temp(&self) -> PathBuf {
        let link =
            || tempfile::Builder::new().prefix("rhizo-").make_in(env::temp_dir(), |link| symlink(self.temp(), link));
        let link = self.short_temp.get_or_init(|| Some(link().ok()?.into_temp_path()));
        link.as_deref().map_or_else(|| self.temp(), Path::to_owned)
    }
}

impl Drop for Commons {
    fn drop(&mut self) {
        let folder = self.folder.clone();
        // A build may have left gigabytes there.
        let _ = std::thread::Builder::new().spawn(move || fs::remove_dir_all(folder));
    }
}
