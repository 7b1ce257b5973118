//! The control socket, through which other terminals reach a running node. A line of JSON goes each way.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use rhizo_schemas::{ApprovalId, Decision, Error, ErrorCode};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    task::JoinSet,
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{Mesh, state::unusable};

const SOCKET: &str = "control.sock";
const MAX_LINE_BYTES: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(30);

/// The longest path that every system takes for a socket.
const MAX_PATH_BYTES: usize = 100;

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub(super) enum Request {
    Decide { id: ApprovalId, decision: Decision },
}

impl Request {
    pub(super) async fn serve(self, mesh: &Mesh) -> Result<Value, Error> {
        match self {
            Self::Decide { id, decision } => mesh.decide(id, decision).await.map(|()| json!({})),
        }
    }
}

/// Serves until it is dropped.
pub(super) struct Listening {
    path: PathBuf,
    _accepting: AbortOnDropHandle<()>,
}

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The socket's path, by way of the open folder if its own would be too long.
fn address(state: &Path) -> io::Result<(PathBuf, File)> {
    let (path, folder) = (state.join(SOCKET), File::open(state)?);
    let is_short = path.as_os_str().len() <= MAX_PATH_BYTES;
    Ok((if is_short { path } else { format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).into() }, folder))
}

/// Only the owner of the ledger's lock may call this, so a socket that is there already is stale.
pub(super) fn listen(mesh: &Mesh, state: &Path) -> Result<Listening, Error> {
    let (path, mesh) = (state.join(SOCKET), mesh.clone());
    let _ = fs::remove_file(&path);
    let bound = address(state).and_then(|(address, _folder)| UnixListener::bind(address));
    let private =
        bound.and_then(|listener| fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).map(|()| listener));
    let listener = private.map_err(|error| unusable(&path, error))?;
    let accepting = tokio::spawn(async move {
        let mut serving = JoinSet::new();
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(serving.spawn(timeout(PATIENCE, answer(stream, mesh.clone())))),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
            while serving.try_join_next().is_some() {}
        }
    });
    Ok(Listening { path, _accepting: AbortOnDropHandle::new(accepting) })
}

async fn answer(mut stream: UnixStream, mesh: Mesh) -> io::Result<()> {
    if stream.peer_cred()?.uid() != rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    let reply = match receive::<Request>(&mut stream).await {
        Ok(request) => request.serve(&mesh).await,
        Err(error) => Err(Error::new(ErrorCode::InvalidInput, format!("the request cannot be read: {error}"))),
    };
    send(&mut stream, &reply).await
}

/// `None` if no node is listening.
pub(super) async fn ask(state: &Path, request: &Request) -> Option<Result<Value, Error>> {
    let (address, _folder) = address(state).ok()?;
    let mut stream = UnixStream::connect(address).await.ok()?;
    let exchange = timeout(PATIENCE, async { send(&mut stream, request).await.and(receive(&mut stream).await) }).await;
    let silent = |error| Err(Error::new(ErrorCode::Stopped, format!("the running node did not answer: {error}")));
    Some(exchange.unwrap_or_else(|elapsed| Err(elapsed.into())).unwrap_or_else(silent))
}

async fn send(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(format!("{}\n", json!(message)).as_bytes()).await
}

async fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(stream).take(MAX_LINE_BYTES).read_line(&mut line).await?;
    Ok(serde_json::from_str(&line)?)
}
