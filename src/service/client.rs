//! Reaching the process that runs a project's node. No process is ever signalled: the lock and the socket say who is there.

use std::{
    fs::File,
    path::{Path, PathBuf},
    time::Duration,
};

use rhizo_schemas::{Error, ErrorCode};
use serde::de::DeserializeOwned;
use tokio::{
    net::UnixStream,
    time::{Instant, sleep, timeout},
};

use crate::{
    Project,
    control::{ASK_AGAIN, Hello, Request, SOCKET, receive, send},
    disk::FileLock,
    socket, state,
};

/// A process that is starting or stopping holds the lock and does not answer. This is how long that may take.
const PATIENCE: Duration = Duration::from_secs(30);
/// An embedded mesh may have no socket at all, so it is not waited for as long.
const EMBEDDED_PATIENCE: Duration = Duration::from_secs(3);
pub(super) const RETRY: Duration = Duration::from_millis(25);

/// The client of another process's node. That process stays for as long as this is held.
pub(crate) struct Client {
    pub(crate) hello: Hello,
    state: PathBuf,
    _stay: UnixStream,
}

impl Client {
    pub(crate) async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Error> {
        let stopped = |error| {
            let message = format!(
                "process {}, which ran the project's node, has stopped ({error}); `rhizo tasks` shows what is open",
                self.hello.pid
            );
            Error::new(ErrorCode::Stopped, message)
        };
        loop {
            match exchange(&self.state, request).await.map_err(stopped)?.0 {
                Err(error) if error.code == ErrorCode::LedgerBusy && request.is_wait() => sleep(ASK_AGAIN).await,
                answer => return answer,
            }
        }
    }
}

/// Returns the answer, and the connection.
pub(super) async fn exchange<T: DeserializeOwned>(
    state: &Path,
    request: &Request,
) -> std::io::Result<(Result<T, Error>, UnixStream)> {
    let mut stream = socket::connect(&state.join(SOCKET)).await?;
    send(&mut stream, request).await?;
    Ok((receive(&mut stream).await?, stream))
}

/// Connects to the process that runs the node, if one listens. A service that is following its project to a new path is
/// waited for.
pub(crate) async fn greet(project: &Project) -> Result<Option<Client>, Error> {
    let give_up = Instant::now() + PATIENCE;
    loop {
        let client = greet_once(project.state_dir()).await?;
        let is_moving = match &client {
            Some(client) => client.hello.is_moving,
            None => Moving::is_under_way(project.state_dir()),
        };
        if !is_moving || Instant::now() > give_up {
            return Ok(client);
        }
        sleep(RETRY).await;
    }
}

async fn greet_once(state: &Path) -> Result<Option<Client>, Error> {
    match timeout(PATIENCE, exchange(state, &Request::Hello)).await {
        Ok(Ok((hello, stay))) => Ok(Some(Client { hello: hello?, state: state.into(), _stay: stay })),
        Ok(Err(_)) => Ok(None),
        Err(_) => state::lock(state).map(|_| None),
    }
}

/// Held by a service from before it stops at its project's old path until it listens again.
pub(super) struct Moving(#[expect(dead_code, reason = "it is held for its lock")] FileLock);

impl Moving {
    const FILE: &str = "moving.lock";

    pub(super) fn begin(state: &Path) -> Result<Self, Error> {
        FileLock::take(&state.join(Self::FILE)).map(Self)
    }

    fn is_under_way(state: &Path) -> bool {
        File::open(state.join(Self::FILE)).is_ok_and(|file| file.try_lock_shared().is_err())
    }
}

/// Who has the ledger.
pub(super) enum Holder {
    Other(Box<Client>),
    /// Nobody had it, so this process has taken its lock.
    Us(File),
}

/// Reaches the process that has the ledger, or takes its lock. A process that is starting or stopping is waited out.
pub(super) async fn find_holder(project: &Project) -> Result<Holder, Error> {
    let began = Instant::now();
    let is_embedded = project.has_embedded_state();
    let patience = if is_embedded { EMBEDDED_PATIENCE } else { PATIENCE };
    loop {
        if let Some(client) = greet(project).await? {
            return Ok(Holder::Other(Box::new(client)));
        }
        match state::lock(project.state_dir()) {
            Ok(held) => return Ok(Holder::Us(held)),
            Err(error) if error.code != ErrorCode::LedgerBusy => return Err(error),
            Err(_) if began.elapsed() < patience => sleep(RETRY).await,
            Err(busy) if is_embedded => {
                let advice = "A program that embeds Rhizo takes this command only with `MeshBuilder::control_socket`";
                return Err(Error::new(busy.code, format!("{}. {advice}", busy.message)));
            }
            Err(busy) => return Err(busy),
        }
    }
}
