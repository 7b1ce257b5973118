//! A command's way to a project's node, whether that runs in this process or in another.

use std::{sync::Arc, time::Duration};

use rhizo_actors::Fleet;
use rhizo_schemas::{Error, ErrorCode, TaskId, fleet::Dollars};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::{
    Interrupts,
    client::{Client, Holder, RETRY, find_holder, greet},
    server::Server,
    terms,
};
use crate::{
    Mesh, MeshBuilder, Project, Records,
    control::{Hello, Request, Role, Started, Work},
    mesh::Answerer,
    project::{Cleanup, LoadOptions, Loaded},
    state,
};

pub(super) const RUN_EMBEDDED: &str =
    "run its agents. This command works while it runs with `MeshBuilder::control_socket`";

/// A node that takes requests.
pub(crate) struct Connection(Side);

enum Side {
    Here(Arc<Server>),
    There(Box<Client>),
}

impl Connection {
    /// The service, if one is running. It is an error if the service was not started as the options ask.
    pub(crate) async fn to_service(project: &Project, options: &LoadOptions) -> Result<Option<Self>, Error> {
        match greet(project).await? {
            Some(client) if client.hello.role.works_on_all() => Self::admitted(project, options, client).map(Some),
            _ => Ok(None),
        }
    }

    fn admitted(project: &Project, options: &LoadOptions, service: Client) -> Result<Self, Error> {
        let hello = &service.hello;
        if let Some(what) = terms::unmet(&project.terms(options)?, project.other_fleet().is_some(), &hello.terms) {
            let message =
                format!("the service was not started with {what}; leave it out, or stop the service with `rhizo down`");
            return Err(Error::new(ErrorCode::InvalidConfig, message));
        }
        project.warn_of(&hello.advice);
        if let Some(problem) = &hello.problem {
            project.console().warn(&format!("the service keeps its old settings: {}", problem.message));
        }
        Ok(Self(Side::There(Box::new(service))))
    }

    /// Uses the service, joins a command with the same settings, waits for one with others, or runs the node itself.
    pub(crate) async fn open(project: &Project, options: &LoadOptions, role: Role) -> Result<Self, Error> {
        if let Some(service) = Self::to_service(project, options).await? {
            return Ok(service);
        }
        project.refuse_embedded_state(RUN_EMBEDDED)?;
        crate::js::QuickJs::warm_up(state::cache());
        let loaded = project.load(options)?;
        match await_turn(project, options, &loaded).await? {
            Holder::Us(held) => Ok(Self(Side::Here(Server::start(project, options, loaded, role, held, None).await?))),
            Holder::Other(client) if client.hello.role.works_on_all() => Self::admitted(project, options, *client),
            Holder::Other(client) => Ok(Self(Side::There(client))),
        }
    }

    /// Goes on with a tree whose node has stopped under it.
    pub(crate) async fn take_over(
        project: &Project,
        options: &LoadOptions,
        root: TaskId,
        role: Role,
    ) -> Result<Self, Error> {
        sleep(4 * RETRY).await;
        let connection = Self::open(project, options, role).await?;
        match connection.ask::<Started>(Request::Start(Work::Resume(root))).await {
            Err(error) if error.code != ErrorCode::Stopped => Err(error),
            _ => Ok(connection),
        }
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        match &self.0 {
            Side::Here(server) => server.clone().answer(request).await.and_then(read),
            Side::There(client) => client.ask(&request).await,
        }
    }

    /// Starts work. Another process has limits of its own, so there the options bound only this task.
    pub(crate) async fn start(&self, mut work: Work, options: &LoadOptions) -> Result<Started, Error> {
        if let (Work::Task(request), Side::There(_)) = (&mut work, &self.0) {
            request.options.timeout = options.timeout;
            request.options.mail.nano_usd = options.budget_usd.map(|dollars| Dollars(dollars).nano());
        }
        self.ask(Request::Start(work)).await
    }

    /// The process that runs the node, unless it is this one.
    pub(crate) fn other_process(&self) -> Option<&Hello> {
        match &self.0 {
            Side::Here(_) => None,
            Side::There(client) => Some(&client.hello),
        }
    }

    pub(crate) fn is_service(&self) -> bool {
        self.other_process().is_some_and(|hello| hello.role.works_on_all())
    }

    pub(crate) fn records(&self, project: &Project) -> Result<Records, Error> {
        match &self.0 {
            Side::Here(server) => Ok(server.mesh.records().clone()),
            Side::There(_) => project.records(),
        }
    }

    /// Waits for the commands that have joined this process's node, and then [leaves](Self::leave).
    pub(crate) async fn finish(&self, interrupts: &mut Interrupts) -> Result<(), Error> {
        tokio::select! {
            () = self.wait_for_clients() => {}
            () = interrupts.next() => {}
        }
        self.leave(interrupts).await
    }

    async fn wait_for_clients(&self) {
        let Side::Here(server) = &self.0 else { return };
        if timeout(8 * RETRY, server.clients_gone()).await.is_err() && server.has_clients() {
            server
                .project
                .console()
                .inform("Another rhizo command is using this one's node, so it stays until that ends.");
            server.clients_gone().await;
        }
    }

    /// Stops the node, if it is this process's. Those who have joined it take over.
    pub(crate) async fn leave(&self, interrupts: &mut Interrupts) -> Result<(), Error> {
        let Side::Here(server) = &self.0 else { return Ok(()) };
        tokio::select! {
            biased;
            stopped = server.stop() => stopped,
            () = interrupts.next() => Ok(()),
        }
    }

    /// Makes one request, and finishes.
    pub(crate) async fn ask_and_finish<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        let answer = self.ask(request).await;
        self.finish(&mut Interrupts::listen()?).await.and(answer)
    }
}

/// Waits while a command with other settings has the ledger.
pub(super) async fn await_turn(project: &Project, options: &LoadOptions, loaded: &Loaded) -> Result<Holder, Error> {
    let is_usable = |hello: &Hello| hello.role.works_on_all() || terms::can_join(&loaded.terms, options, &hello.terms);
    let mut announced = None;
    loop {
        let pid = match find_holder(project).await? {
            Holder::Other(client) if !is_usable(&client.hello) => client.hello.pid,
            holder => return Ok(holder),
        };
        if announced != Some(pid) {
            project
                .console()
                .inform(&format!("Waiting for process {pid}, which runs this project with other settings."));
            announced = Some(pid);
        }
        sleep(4 * RETRY).await;
    }
}

/// The answer to a request that needs no agent.
pub(crate) struct Errand<T> {
    pub(crate) answer: T,
    /// Whether a node was running, or one was started only for this.
    pub(crate) is_running: bool,
}

/// Makes a request that needs no agent, and so no trust.
pub(crate) async fn errand<T: DeserializeOwned>(project: &Project, request: Request) -> Result<Errand<T>, Error> {
    let held = match find_holder(project).await? {
        Holder::Other(client) => return Ok(Errand { answer: client.ask(&request).await?, is_running: true }),
        Holder::Us(held) => held,
    };
    let mut builder = without_fleet(project).workspace(project.root());
    builder.node.lock = Some(held);
    let mesh = builder.start().await?;
    let answer = Answerer::of(&mesh).answer(request, Hello::new(Role::Run, NO_FLEET)).await;
    Ok(Errand { answer: read(mesh.shutdown().await.and(answer)?)?, is_running: false })
}

/// Removes the workspaces that hold no unmerged work, and prunes. Also returns how many tasks were pruned.
pub(crate) async fn gc(project: &Project, age: Duration) -> Result<(Cleanup, u64), Error> {
    if !project.has_ledger() {
        return Ok((Cleanup::default(), 0));
    }
    let cleanup = project.clean_workspaces()?;
    let keep = project.workspaces().roots_with_workspaces(&project.records()?.reader)?;
    Ok((cleanup, errand(project, Request::Prune { age, keep }).await?.answer))
}

const NO_FLEET: &str = "no fleet";

/// A mesh on the project's state that has no agents, and so wakes none of the project's.
pub(super) fn without_fleet(project: &Project) -> MeshBuilder {
    let mut builder = Mesh::builder(Fleet::new()).state_dir(project.state_dir());
    builder.node.fleet_name = NO_FLEET.into();
    builder.node.on_request = true;
    builder
}

fn read<T: DeserializeOwned>(answer: Value) -> Result<T, Error> {
    serde_json::from_value(answer).map_err(|error| Error::new(ErrorCode::Stopped, error))
}
