//! Starting, running and stopping the service.

use std::time::Duration;

use rhizo_schemas::{Error, ErrorCode};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Interrupts,
    api_port::ServeApi,
    client::{Client, Holder, Moving, RETRY, find_holder, greet},
    server::Server,
    terms,
};
use crate::{
    Project,
    control::{Hello, Request, Role},
    project::{LoadOptions, Loaded},
    state,
};

pub(crate) const USUAL_GRACE: Duration = Duration::from_secs(10);

/// What closing takes beyond the grace: MCP servers, and the last commit.
const CLOSING: Duration = Duration::from_secs(10);
const LOOK_AT_FILES: Duration = Duration::from_millis(500);

/// Loads the settings, asking for trust if need be, and takes over from a detached task's process, unless that would
/// change what its agents may do.
pub(crate) async fn prepare(project: &Project, options: &LoadOptions) -> Result<Loaded, Error> {
    project.refuse_embedded_state("run its agents")?;
    let loaded = project.load(options)?;
    if let Some(client) = greet(project).await?.filter(|client| may_take_over(&loaded, &client.hello)) {
        take_over(project, &loaded, client).await?;
    }
    Ok(loaded)
}

fn may_take_over(loaded: &Loaded, running: &Hello) -> bool {
    running.role == Role::Detached && terms::have_same_grants(&loaded.terms, &running.terms)
}

async fn take_over(project: &Project, loaded: &Loaded, client: Client) -> Result<(), Error> {
    let pid = client.hello.pid;
    project.console().inform(&format!("Taking over from process {pid}, once its running calls have ended."));
    stop(project, client, loaded.limits.timeout).await
}

/// Runs the service in this process, until it is told to stop. It follows the project if that moves.
pub(crate) async fn serve(
    project: &Project,
    options: &LoadOptions,
    loaded: Loaded,
    serve_api: ServeApi,
    ready: impl FnOnce(&Hello),
) -> Result<(), Error> {
    let held = loop {
        match find_holder(project).await? {
            Holder::Us(held) => break held,
            // A detached task may have begun since `prepare` looked.
            Holder::Other(client) if may_take_over(&loaded, &client.hello) => {
                take_over(project, &loaded, *client).await?
            }
            Holder::Other(client) => return Err(busy(&client.hello)),
        }
    };
    let mut interrupts = Interrupts::listen()?;
    let mut server = Server::start(project, options, loaded, Role::Service, held, Some(serve_api)).await?;
    ready(&server.hello());
    loop {
        work(&server, &mut interrupts).await;
        let new_root = if server.told_to_stop.is_cancelled() { None } else { server.anchor.new_path() };
        let Some(new_root) = new_root else { return close(&server).await };
        let project = server.project.moved_to(new_root);
        let _moving = Moving::begin(project.state_dir())?;
        close(&server).await?;
        project.console().inform(&format!("The service goes on in {}.", project.root().display()));
        let loaded = tokio::task::block_in_place(|| project.load(options))?;
        let held = state::lock(project.state_dir())?;
        server = Server::start(&project, options, loaded, Role::Service, held, Some(serve_api)).await?;
    }
}

async fn close(server: &Server) -> Result<(), Error> {
    timeout(CLOSING, server.stop()).await.unwrap_or(Ok(()))
}

/// Keeps the settings current until the node has stopped.
async fn work(server: &Server, interrupts: &mut Interrupts) {
    let node = server.mesh.node();
    let watching = async {
        loop {
            sleep(LOOK_AT_FILES).await;
            server.refresh(false).await;
        }
    };
    let draining = async {
        interrupts.next().await;
        server.told_to_stop.cancel();
        server.project.console().inform("Stopping. Open work goes on at the next `rhizo up`.");
        tokio::select! {
            _ = node.stop(USUAL_GRACE) => {}
            () = interrupts.next() => node.kill(),
        }
    };
    tokio::select! {
        () = watching => {}
        () = draining => {}
        _ = node.stopped() => {}
    }
}

fn busy(Hello { pid, role, .. }: &Hello) -> Error {
    let what = match role {
        Role::Service => "the service; `rhizo down` stops it",
        Role::Detached => "working on a detached task under other settings; let it end, or stop it with `rhizo down`",
        Role::Run => "a rhizo command in this project; let it end, or interrupt it",
        Role::Embedded => "a program that embeds Rhizo; only that program can stop its mesh",
    };
    Error::new(ErrorCode::LedgerBusy, format!("process {pid} is {what}"))
}

/// Stops the service, or a detached task's process. Returns its id, if there was one.
pub(crate) async fn down(project: &Project, grace: Duration) -> Result<Option<u32>, Error> {
    if !project.has_ledger() {
        return Ok(None);
    }
    let Holder::Other(client) = find_holder(project).await? else { return Ok(None) };
    if matches!(client.hello.role, Role::Run | Role::Embedded) {
        return Err(busy(&client.hello));
    }
    let pid = client.hello.pid;
    stop(project, *client, grace).await?;
    Ok(Some(pid))
}

/// Returns once the process has let go of the ledger.
async fn stop(project: &Project, client: Client, grace: Duration) -> Result<(), Error> {
    let pid = client.hello.pid;
    let give_up = Instant::now() + grace + 2 * CLOSING;
    // The process may be gone before it has answered.
    let _ = timeout(CLOSING, client.ask::<()>(&Request::Down { grace })).await;
    drop(client);
    while let Err(busy) = state::lock(project.state_dir()) {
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
