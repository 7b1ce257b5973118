//! Unix sockets in the state folder, which only the user can open.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use rhizo_schemas::Error;
use tempfile::TempPath;
use tokio::{
    net::{UnixListener, UnixStream},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use crate::disk::{create_private, unusable};

/// The longest path that every system takes for a socket.
const MAX_PATH_BYTES: usize = 100;

/// How many connections one socket serves at once. The rest wait to be accepted, and leave the tasks their descriptors.
pub(crate) fn max_connections() -> usize {
    let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptors / 4).clamp(8, 4096) as usize
}

/// Serves until it is dropped.
pub(crate) struct Listening {
    path: PathBuf,
    _accepting: AbortOnDropHandle<()>,
}

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// A name for a socket that is short enough to bind and to connect to, for as long as this is held.
struct Address {
    path: PathBuf,
    _folder: Option<File>,
    _link: Option<TempPath>,
}

impl Address {
    /// A long path goes by way of its open folder, or where there is no /proc, of a link to that.
    fn of(path: &Path) -> io::Result<Self> {
        let (Some(folder), Some(name), true) =
            (path.parent(), path.file_name(), path.as_os_str().len() > MAX_PATH_BYTES)
        else {
            return Ok(Self { path: path.into(), _folder: None, _link: None });
        };
        let opened = File::open(folder)?;
        let by_descriptor = PathBuf::from(format!("/proc/self/fd/{}", opened.as_raw_fd()));
        if by_descriptor.exists() {
            return Ok(Self { path: by_descriptor.join(name), _folder: Some(opened), _link: None });
        }
        let folder = std::path::absolute(folder)?;
        let link = tempfile::Builder::new().prefix("rhizo-").make_in("/tmp", |link| symlink(&folder, link))?;
        Ok(Self { path: link.path().join(name), _folder: None, _link: Some(link.into_temp_path()) })
    }
}

/// Only the owner of the ledger's lock may call this, so a socket that is there already is stale.
pub(crate) fn listen<F>(path: PathBuf, serve: impl Fn(UnixStream) -> F + Send + 'static) -> Result<Listening, Error>
where
    F: Future<Output: Send> + Send + 'static,
{
    let _ = fs::remove_file(&path);
    let bind = || {
        path.parent().map_or(Ok(()), create_private)?;
        let listener = UnixListener::bind(&Address::of(&path)?.path)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).map(|()| listener)
    };
    let listener = bind().map_err(|error| unusable(&path, error))?;
    let accepting = tokio::spawn(async move {
        let mut serving = JoinSet::new();
        let user = rustix::process::geteuid().as_raw();
        let most = max_connections();
        loop {
            if serving.len() >= most {
                serving.join_next().await;
            }
            match listener.accept().await {
                Ok((stream, _)) if stream.peer_cred().is_ok_and(|peer| peer.uid() == user) => {
                    drop(serving.spawn(serve(stream)))
                }
                Ok(_) => {}
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
            while serving.try_join_next().is_some() {}
        }
    });
    Ok(Listening { path, _accepting: AbortOnDropHandle::new(accepting) })
}

#[cfg(feature = "cli")]
pub(crate) async fn connect(path: &Path) -> io::Result<UnixStream> {
    let address = Address::of(path)?;
    loop {
        match UnixStream::connect(&address.path).await {
            // The queue of those that wait to be accepted is full.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                tokio::time::sleep(Duration::from_millis(100)).await
            }
            connected => return connected,
        }
    }
}
