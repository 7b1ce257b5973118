//! A project's node in this process: its mesh, its socket, and its settings as they change.

use std::{
    fs::File,
    sync::{Arc, Mutex},
    time::Duration,
};

use rhizo_schemas::{
    Error, ErrorCode,
    fleet::{Dollars, Limits, Span},
};
use serde_json::{Value, json};
use tokio::time::sleep;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    USUAL_GRACE,
    anchor::Anchor,
    api_port::{ApiPort, ServeApi},
    reload::Watch,
};
use crate::{
    Mesh, Network, Project,
    control::{self, Hello, NewTask, Request, Role, Work},
    mesh::Answerer,
    project::{LoadOptions, Loaded},
    socket::Listening,
    system::lock,
};

/// Another node's agents are known only a moment after it has connected. An unknown name is tried so often, so far apart.
const TRIES_FOR_PEERS: u32 = 40;
const PAUSE_FOR_PEERS: Duration = Duration::from_millis(50);

pub(super) struct Server {
    pub(super) project: Project,
    pub(super) mesh: Mesh,
    current: Mutex<Current>,
    /// Only a service follows its settings.
    watch: Option<tokio::sync::Mutex<Watch>>,
    clients: TaskTracker,
    /// The work that is being started. A stop waits for it, so that its sender knows whether it was.
    starts: TaskTracker,
    network: Option<Network>,
    /// Only a service has an HTTP API.
    api_port: Option<tokio::sync::Mutex<ApiPort>>,
    pub(super) anchor: Arc<Anchor>,
    /// Set by `down` or Ctrl-C, after which a service does not follow its project.
    pub(super) told_to_stop: CancellationToken,
}

/// What changes while a server runs.
struct Current {
    hello: Hello,
    limits: Limits,
    /// `None` once it takes no more clients.
    listening: Option<Listening>,
}

impl Server {
    pub(super) async fn start(
        project: &Project,
        options: &LoadOptions,
        loaded: Loaded,
        role: Role,
        held: File,
        serve_api: Option<ServeApi>,
    ) -> Result<Arc<Self>, Error> {
        project.claim_state();
        let anchor = Arc::new(Anchor::new(project.root())?);
        let watch = if role == Role::Service { Some(Watch::new(project, options, &loaded).into()) } else { None };
        let Loaded { mut builder, settings, terms, limits, network, api, .. } = loaded;
        let mut api_port = serve_api.map(|serve| ApiPort::new(project, options, serve));
        let api = match &mut api_port {
            Some(port) => port.apply(api).await?,
            None => None,
        };
        builder.node.lock = Some(held);
        builder.node.on_request = role != Role::Service;
        let mesh = builder.with_inbox().state_dir(project.state_dir()).start().await?;
        project.warn_of_rollback();
        tokio::spawn(stop_if_displaced(project.clone(), mesh.node().clone(), anchor.clone()));
        let hello = Hello {
            advice: settings.advice(),
            entry: settings.entry(),
            allowances: settings.allowances(),
            api,
            terms,
            ..Hello::new(role, "")
        };
        let server = Arc::new(Self {
            project: project.clone(),
            mesh,
            current: Mutex::new(Current { hello, limits, listening: None }),
            watch,
            clients: TaskTracker::new(),
            starts: TaskTracker::new(),
            network,
            api_port: api_port.map(Into::into),
            anchor,
            told_to_stop: CancellationToken::new(),
        });
        let serving = server.clone();
        let answer = move |request| serving.clone().answer(request);
        let mut current = lock(&server.current);
        match control::listen(project.state_dir(), role, server.clients.clone(), answer) {
            Ok(listening) => current.listening = Some(listening),
            Err(error) if role == Role::Run => project.console().warn(&error.message),
            Err(error) => return Err(error),
        }
        drop(current);
        Ok(server)
    }

    pub(super) fn hello(&self) -> Hello {
        let is_moving = self.watch.is_some() && !self.anchor.is_in_place() && self.anchor.new_path().is_some();
        Hello { is_moving, ..lock(&self.current).hello.clone() }
    }

    pub(super) fn has_clients(&self) -> bool {
        !self.clients.is_empty()
    }

    /// Returns once no other command is using the node.
    pub(super) async fn clients_gone(&self) {
        self.clients.close();
        tokio::select! {
            () = self.clients.wait() => {}
            _ = self.mesh.stopped() => {}
        }
    }

    /// Stops the node. Open tasks stay in the ledger.
    pub(super) async fn stop(&self) -> Result<(), Error> {
        let listening = lock(&self.current).listening.take();
        drop(listening);
        if let Some(port) = &self.api_port {
            port.lock().await.close().await;
        }
        self.mesh.shutdown().await
    }

    /// Puts changed settings in force. If they are wrong, the old ones stay.
    pub(super) async fn refresh(&self, insist: bool) {
        let Some(watch) = &self.watch else { return };
        if !self.anchor.is_in_place() {
            return;
        }
        let mut watch = watch.lock().await;
        let problem = match watch.changed(insist).await {
            None => return,
            Some(Ok(loaded)) => self.apply(loaded).await.err(),
            Some(Err(error)) => Some(error),
        };
        let console = self.project.console();
        let mut current = lock(&self.current);
        match &problem {
            None => console.inform("The changed settings are in force."),
            Some(_) if problem == current.hello.problem => {}
            Some(error) => console.warn(&format!("the old settings stay in force: {}", error.message)),
        }
        current.hello.problem = problem;
    }

    async fn apply(&self, Loaded { builder, settings, limits, network, api, .. }: Loaded) -> Result<(), Error> {
        if network != self.network {
            let message = "[node] has changed, which takes `rhizo down` and `rhizo up`";
            return Err(Error::new(ErrorCode::InvalidConfig, message));
        }
        if let Some(port) = &self.api_port {
            let address = port.lock().await.apply(api).await?;
            lock(&self.current).hello.api = address;
        }
        builder.state_dir(&settings.state).apply_to(&self.mesh).await?;
        let advice = settings.advice();
        let mut current = lock(&self.current);
        current.hello.entry = settings.entry();
        current.hello.allowances = settings.allowances();
        current.limits = limits;
        current.hello.advice = advice;
        Ok(())
    }

    pub(super) async fn answer(self: Arc<Self>, request: Request) -> Result<Value, Error> {
        match request {
            Request::Hello => {
                // On a task of its own, so that a client who leaves does not cut a change in half.
                let server = self.clone();
                let _ = tokio::spawn(async move { server.refresh(true).await }).await;
                Ok(json!(self.hello()))
            }
            Request::Start(work) => self.start_work(work).await,
            Request::Down { grace } => {
                self.told_to_stop.cancel();
                self.starts.close();
                tokio::spawn(async move {
                    self.starts.wait().await;
                    self.mesh.node().stop(grace).await
                });
                Ok(Value::Null)
            }
            other => self.pass_on(other).await,
        }
    }

    async fn pass_on(&self, request: Request) -> Result<Value, Error> {
        let hello = lock(&self.current).hello.clone();
        Answerer::of(&self.mesh).answer(request, hello).await
    }

    async fn start_work(&self, mut work: Work) -> Result<Value, Error> {
        let _starting = self.starts.token();
        if self.starts.is_closed() {
            return Err(Error::new(ErrorCode::Stopped, "the node is stopping, and takes no new work").ran(false));
        }
        if let Work::Task(request) = &mut work {
            self.apply_settings(request)?;
        }
        let mut tries_left = if self.network.is_some() { TRIES_FOR_PEERS } else { 0 };
        loop {
            match self.pass_on(Request::Start(work.clone())).await {
                Err(error) if error.code == ErrorCode::UnknownAgent && tries_left > 0 => tries_left -= 1,
                started => return started,
            }
            sleep(PAUSE_FOR_PEERS).await;
        }
    }

    /// Addresses a task that names no agent, and refuses one that asks for more than a service allows.
    fn apply_settings(&self, request: &mut NewTask) -> Result<(), Error> {
        let Current { hello, limits, .. } = &*lock(&self.current);
        let options = &request.options;
        let is_too_long = options.timeout.is_some_and(|timeout| timeout > limits.timeout);
        let is_too_dear =
            options.mail.nano_usd.zip(limits.cost_usd).is_some_and(|(asked, most)| asked > Dollars(most).nano());
        if self.watch.is_some() && (is_too_long || is_too_dear) {
            let limit = if is_too_long {
                format!("`timeout` of {}", Span(limits.timeout))
            } else {
                format!("`cost_usd` of {}", limits.dollars())
            };
            let message = format!("that is over the service's own {limit}; raise it under [limits] in the fleet file");
            return Err(Error::new(ErrorCode::InvalidConfig, message));
        }
        if request.to.is_none() && !options.mail.exec {
            request.to = Some(hello.entry.clone().unwrap_or_default());
        }
        Ok(())
    }
}

/// Agents work by the project's path, which must not lead them into whatever takes its place.
async fn stop_if_displaced(project: Project, node: rhizo_actors::Node, anchor: Arc<Anchor>) {
    tokio::select! {
        _ = node.stopped() => {}
        () = anchor.displaced() => {
            let warning = "the project's folder was moved or deleted, so its node stops. Open work stays in the ledger";
            project.console().warn(warning);
            let _ = node.stop(USUAL_GRACE).await;
        }
    }
}
