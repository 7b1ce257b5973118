//! Reaching the process that owns the ledger, or becoming it. No process is ever signalled: the lock and the socket say who is there.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rhizo_actors::Records;
use rhizo_schemas::{Error, ErrorCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{
    net::UnixStream,
    time::{Instant, sleep, timeout},
};

use super::{
    Hello, Launch, Request, Role, Wishes,
    host::{self, Host},
    request::{ASK_AGAIN, SOCKET, receive, send},
};
use crate::{
    Fleet, Mesh,
    cli::{output, project::Project},
    disk::FileLock,
    socket, state,
};

/// One that is starting or stopping holds the lock and does not answer. This is how long that may take.
const PATIENCE: Duration = Duration::from_secs(30);
pub(super) const RETRY: Duration = Duration::from_millis(25);

pub(in crate::cli) enum Owner {
    Here(Arc<Host>),
    There(Box<Guest>),
}

/// Another process, which stays for as long as this is held.
pub(in crate::cli) struct Guest {
    pub(in crate::cli) hello: Hello,
    state: PathBuf,
    _stay: UnixStream,
}

async fn exchange<T: DeserializeOwned>(
    state: &Path,
    request: &Request,
) -> std::io::Result<(Result<T, Error>, UnixStream)> {
    let mut stream = socket::connect(&state.join(SOCKET)).await?;
    send(&mut stream, request).await?;
    Ok((receive(&mut stream).await?, stream))
}

/// The owner, if there is one that listens. A service that is following its project to a new path is waited for.
pub(in crate::cli) async fn greet(project: &Project) -> Result<Option<Guest>, Error> {
    let give_up = Instant::now() + PATIENCE;
    loop {
        let guest = greet_once(project).await?;
        let is_moving = guest.as_ref().map_or_else(|| Moving::is_under_way(&project.state), |it| it.hello.is_moving);
        if !is_moving || Instant::now() > give_up {
            return Ok(guest);
        }
        sleep(RETRY).await;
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

async fn greet_once(project: &Project) -> Result<Option<Guest>, Error> {
    match timeout(PATIENCE, exchange(&project.state, &Request::Hello)).await {
        Ok(Ok((hello, stay))) => Ok(Some(Guest { hello: hello?, state: project.state.clone(), _stay: stay })),
        Ok(Err(_)) => Ok(None),
        Err(_) => state::lock(&project.state).map(|_| None),
    }
}

impl Guest {
    pub(in crate::cli) async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Error> {
        let stopped = |error| {
            let message = format!(
                "process {}, which ran the project's node, has stopped ({error}); `rhizo tasks` shows what is open",
                self.hello.pid
            );
            Error::new(ErrorCode::Stopped, message)
        };
        loop {
            let (answer, _) = exchange(&self.state, request).await.map_err(stopped)?;
            let error = match answer {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            if error.code != ErrorCode::LedgerBusy || !request.is_wait() {
                return Err(error);
            }
            sleep(ASK_AGAIN).await;
        }
    }
}

pub(in crate::cli) enum Found {
    Owner(Box<Guest>),
    Lock(File),
}

/// Waits out an owner that is starting or stopping.
pub(super) async fn find(project: &Project) -> Result<Found, Error> {
    let give_up = Instant::now() + PATIENCE;
    loop {
        if let Some(guest) = greet(project).await? {
            return Ok(Found::Owner(Box::new(guest)));
        }
        match state::lock(&project.state) {
            Err(busy) if busy.code == ErrorCode::LedgerBusy && Instant::now() < give_up => sleep(RETRY).await,
            taken => return taken.map(Found::Lock),
        }
    }
}

impl Owner {
    /// The service, if one is running. It is an error if that cannot do as is wished.
    pub(in crate::cli) async fn service(project: &Project, wishes: &Wishes) -> Result<Option<Self>, Error> {
        greet(project)
            .await?
            .filter(|guest| guest.hello.role == Role::Service)
            .map(|guest| Self::admitted(project, wishes, guest))
            .transpose()
    }

    fn admitted(project: &Project, wishes: &Wishes, guest: Guest) -> Result<Self, Error> {
        if let Some(what) = wishes.terms(project)?.unmet_by(&guest.hello.terms, project.other_fleet.is_some()) {
            let message =
                format!("the service was not started with {what}; leave it out, or stop the service with `rhizo down`");
            return Err(Error::new(ErrorCode::InvalidConfig, message));
        }
        guest.hello.advice.iter().for_each(|advice| output::warn(advice));
        if let Some(problem) = &guest.hello.problem {
            output::warn(&format!("the service keeps its old settings: {}", problem.message));
        }
        Ok(Self::There(Box::new(guest)))
    }

    /// Uses the service, joins a command with the same settings, waits for one with others, or runs the node itself.
    pub(in crate::cli) async fn reach(project: &Project, wishes: &Wishes, role: Role) -> Result<Self, Error> {
        if let Some(service) = Self::service(project, wishes).await? {
            return Ok(service);
        }
        crate::js::QuickJs::warm_up(state::cache());
        let launch = Launch::new(project, wishes)?;
        match Self::await_turn(project, wishes, &launch).await? {
            Found::Lock(held) => Host::start(project, wishes, launch, role, held).await.map(Self::Here),
            Found::Owner(guest) if guest.hello.role == Role::Service => Self::admitted(project, wishes, *guest),
            Found::Owner(guest) => Ok(Self::There(guest)),
        }
    }

    /// Waits while a command with other settings owns the ledger.
    pub(in crate::cli) async fn await_turn(
        project: &Project,
        wishes: &Wishes,
        launch: &Launch,
    ) -> Result<Found, Error> {
        let mut awaited = None;
        loop {
            let pid = match find(project).await? {
                Found::Owner(guest)
                    if guest.hello.role != Role::Service && !launch.terms.can_join(&guest.hello.terms, wishes) =>
                {
                    guest.hello.pid
                }
                found => return Ok(found),
            };
            if awaited.replace(pid) != Some(pid) {
                output::say(&format!("Waiting for process {pid}, which runs this project with other settings."));
            }
            sleep(4 * RETRY).await;
        }
    }

    /// Makes a request that needs no agent, and so no trust. Also returns whether a node is running.
    pub(in crate::cli) async fn errand<T: DeserializeOwned>(
        project: &Project,
        request: Request,
    ) -> Result<(T, bool), Error> {
        let held = match find(project).await? {
            Found::Owner(guest) => return Ok((guest.ask(&request).await?, true)),
            Found::Lock(held) => held,
        };
        let mut builder = Mesh::builder(Fleet::new()).state_dir(&project.state).workspace(&project.root);
        (builder.project.fleet_name, builder.project.on_request, builder.project.lock) =
            ("no fleet".into(), true, Some(held));
        let mesh = builder.start().await?;
        let answer = host::errand(&mesh, request).await;
        mesh.shutdown().await.and(answer).and_then(read).map(|answer| (answer, false))
    }

    pub(in crate::cli) async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        match self {
            Self::Here(host) => host.serve(request).await.and_then(read),
            Self::There(guest) => guest.ask(&request).await,
        }
    }

    pub(in crate::cli) fn is_service(&self) -> bool {
        matches!(self, Self::There(guest) if guest.hello.role == Role::Service)
    }

    pub(in crate::cli) fn records(&self, project: &Project) -> Result<Records, Error> {
        match self {
            Self::Here(host) => Ok(host.mesh.parts().1),
            Self::There(_) => project.records(),
        }
    }

    /// Waits for the commands that have joined this one's node.
    pub(in crate::cli) async fn linger(&self) {
        if let Self::Here(host) = self
            && timeout(8 * RETRY, host.see_guests_out()).await.is_err()
            && host.has_guests()
        {
            output::say("Another rhizo command is using this one's node, so it stays until that ends.");
            host.see_guests_out().await;
        }
    }

    /// Stops the node, if it is this command's.
    pub(in crate::cli) async fn leave(&self) -> Result<(), Error> {
        if let Self::Here(host) = self { host.stop().await } else { Ok(()) }
    }
}

fn read<T: DeserializeOwned>(answer: Value) -> Result<T, Error> {
    serde_json::from_value(answer).map_err(|error| Error::new(ErrorCode::Stopped, error))
}
