//! What the commands of one task share: a temporary folder, a network that has only loopback, and a survey.

use std::{
    env, fs, io,
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
    sync::{Mutex, OnceLock},
    time::SystemTime,
};

use rhizo_schemas::Error;
use tempfile::TempPath;

use super::survey::Survey;
use crate::{disk::create_private, system::lock};

/// Removed when it is dropped. What a crash leaves under the state folder, the next start clears.
pub(in super::super) struct Commons {
    folder: PathBuf,
    /// When it was made, by the clock that dates files.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    pub(super) began: SystemTime,
    short_temp: OnceLock<Option<TempPath>>,
    measured: Mutex<Measured>,
    pub(super) survey: Mutex<Survey>,
    #[cfg(target_os = "linux")]
    pub(super) network: OnceLock<Result<super::network::Network, String>>,
}

/// Measuring takes a walk, so it is done only once the disk has lost enough space for a limit to be passed.
#[derive(Default)]
struct Measured {
    used: u64,
    /// The most that the disk has had free since.
    free: u64,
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
                measured: Mutex::default(),
                survey: Mutex::default(),
                #[cfg(target_os = "linux")]
                network: OnceLock::new(),
            };
            create_private(&commons.temp())?;
            create_private(&commons.supplies())?;
            create_private(&commons.shared_memory())?;
            lock(&commons.measured).free = commons.free_space();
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

    /// The folder that commands get as `/dev/shm`.
    pub(super) fn shared_memory(&self) -> PathBuf {
        self.folder.join("shm")
    }

    pub(in super::super) fn free_space(&self) -> u64 {
        rustix::fs::statvfs(&self.folder).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    pub(in super::super) fn holds_over(&self, most: u64) -> bool {
        let free = self.free_space();
        let mut measured = lock(&self.measured);
        measured.free = measured.free.max(free);
        // Half, since other programs may have freed space meanwhile.
        if measured.free - free >= most.saturating_sub(measured.used) / 2 {
            *measured = Measured { used: [self.temp(), self.shared_memory()].map(size_of).iter().sum(), free };
        }
        measured.used > most
    }

    /// Deletes all that commands have put in it.
    pub(in super::super) fn empty(&self) {
        for entry in [self.temp(), self.shared_memory()].iter().flat_map(fs::read_dir).flatten().flatten() {
            let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
        }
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

/// The bytes of disk that a folder takes.
fn size_of(folder: PathBuf) -> u64 {
    let entries = ignore::WalkBuilder::new(folder).standard_filters(false).build().flatten();
    entries.filter_map(|entry| entry.metadata().ok()).map(|metadata| metadata.blocks() * 512).sum()
}
