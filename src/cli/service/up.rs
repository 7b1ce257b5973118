//! `rhizo up` and `down`.

use std::time::Duration;

use rhizo_schemas::{Error, ErrorCode};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Hello, Launch, Owner, Request, Role, Wishes,
    background::{self, Job},
    greet,
    host::Host,
    owner::{Found, Guest, Moving, RETRY, find},
};
use crate::{
    cli::{
        output::{self, Status},
        project::Project,
        runtime::{Interrupts, block_on},
    },
    state,
};

pub(in crate::cli) const USUAL_GRACE: Duration = Duration::from_secs(10);

/// What closing takes beyond the grace: MCP servers, and the last commit.
const CLOSING: Duration = Duration::from_secs(10);
const LOOK_AT_FILES: Duration = Duration::from_millis(500);

pub(in crate::cli) fn up(project: &Project, wishes: Wishes, detach: bool, json: bool) -> Result<Status, Error> {
    let announce = |hello: &Hello, more: &str| match json {
        true => output::print_json(&json!({ "pid": hello.pid, "fleet": hello.terms.fleet, "since": hello.since })),
        false => output::print(&format!("The service is running, as process {}. {more}", hello.pid)),
    };
    let service = || {
        block_on(async {
            let service = Owner::service(project, &wishes).await?;
            Ok(if let Some(Owner::There(guest)) = service { Some(guest.hello) } else { None })
        })
    };
    if let Some(hello) = detach.then(service).transpose()?.flatten() {
        announce(&hello, "It was already.");
        return Ok(Status::Completed);
    }
    // Here there may be a terminal to ask for trust.
    let launch = Launch::new(project, &wishes)?;
    block_on(relieve(project, &launch))?;
    if !detach {
        return serve(project, &wishes, launch, |hello| announce(hello, "Ctrl-C stops it."));
    }
    match background::spawn(project, &Job::Serve(wishes.clone())) {
        Ok(hello) => announce(&hello, "`rhizo down` stops it."),
        Err(error) => announce(&service()?.ok_or(error)?, "It was already."),
    }
    crate::cli::state::warn_of_rollback(project);
    Ok(Status::Completed)
}

/// Takes over from a detached task's process, unless that would change what its agents may do.
async fn relieve(project: &Project, launch: &Launch) -> Result<(), Error> {
    match greet(project).await? {
        Some(guest) if guest.hello.role == Role::Detached && launch.terms.has_grants_of(&guest.hello.terms) => {
            output::say(&format!("Taking over from process {}, once its running calls have ended.", guest.hello.pid));
            stop(project, guest, launch.limits.timeout).await
        }
        _ => Ok(()),
    }
}

/// Runs the service in this process, until it is told to stop.
pub(super) fn serve(
    project: &Project,
    wishes: &Wishes,
    launch: Launch,
    ready: impl FnOnce(&Hello),
) -> Result<Status, Error> {
    block_on(async {
        let held = match find(project).await? {
            Found::Lock(held) => held,
            Found::Owner(guest) => return Err(busy(&guest.hello)),
        };
        let mut interrupts = Interrupts::listen()?;
        let mut host = Host::start(project, wishes, launch, Role::Service, held).await?;
        ready(&host.hello());
        let mut project = project.clone();
        loop {
            work(&host, &mut interrupts).await;
            let moved =
                host.anchor.new_path().filter(|_| !host.told_to_stop.is_cancelled()).map(|root| project.moved_to(root));
            let moving = moved.as_ref().map(|moved| Moving::begin(&moved.state)).transpose()?;
            timeout(CLOSING, host.stop()).await.unwrap_or(Ok(()))?;
            let Some(moved) = moved else { return Ok(Status::Completed) };
            output::say(&format!("The service goes on in {}.", moved.root.display()));
            project = moved;
            let launch = tokio::task::block_in_place(|| Launch::new(&project, wishes))?;
            host = Host::start(&project, wishes, launch, Role::Service, state::lock(&project.state)?).await?;
            drop(moving);
        }
    })
}

/// Keeps the settings current until the node has stopped.
async fn work(host: &Host, interrupts: &mut Interrupts) {
    let watching = async {
        loop {
            sleep(LOOK_AT_FILES).await;
            host.refresh(false).await;
        }
    };
    let draining = async {
        interrupts.next().await;
        host.told_to_stop.cancel();
        output::say("Stopping. Open work goes on at the next `rhizo up`.");
        tokio::select! {
            _ = host.node().stop(USUAL_GRACE) => {}
            () = interrupts.next() => host.node().kill(),
        }
    };
    tokio::select! {
        () = watching => {}
        () = draining => {}
        _ = host.node().stopped() => {}
    }
}

fn busy(Hello { pid, role, .. }: &Hello) -> Error {
    let what = match role {
        Role::Service => "the service; `rhizo down` stops it",
        Role::Detached => "working on a detached task under other settings; let it end, or stop it with `rhizo down`",
        Role::Run => "a rhizo command in this project; let it end, or interrupt it",
    };
    Error::new(ErrorCode::LedgerBusy, format!("process {pid} is {what}"))
}

pub(in crate::cli) fn down(project: &Project, grace: Duration, json: bool) -> Result<Status, Error> {
    block_on(async {
        let found = if project.has_ledger() { Some(find(project).await?) } else { None };
        let pid = match found {
            Some(Found::Owner(guest)) if guest.hello.role == Role::Run => return Err(busy(&guest.hello)),
            Some(Found::Owner(guest)) => {
                Some(guest.hello.pid).zip(Some(stop(project, *guest, grace).await?)).map(|(pid, ())| pid)
            }
            _ => None,
        };
        match pid {
            _ if json => output::print_json(&json!({ "stopped": pid })),
            Some(pid) => {
                output::print(&format!("Process {pid} has stopped. Open work goes on at the next `rhizo up`."))
            }
            None => output::print("Nothing is running."),
        }
        Ok(Status::Completed)
    })
}

/// Returns once it has let go of the ledger.
async fn stop(project: &Project, guest: Guest, grace: Duration) -> Result<(), Error> {
    let (pid, give_up) = (guest.hello.pid, Instant::now() + grace + 2 * CLOSING);
    // It may be gone before it has answered.
    let _ = timeout(CLOSING, guest.ask::<()>(&Request::Down { grace })).await;
    drop(guest);
    while let Err(busy) = state::lock(&project.state) {
        if greet(project).await?.is_some_and(|next| next.hello.pid != pid) {
            break;
        }
        if Instant::now() > give_up {
            return Err(busy);
        }
        sleep(RETRY).await;
    }
    Ok(())
}
