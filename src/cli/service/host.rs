//! The process that owns the ledger: its node, and its answers to requests.

use std::{
    fs::File,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use rhizo_actors::{Delegation, Node, ports::Clock};
use rhizo_schemas::{Error, ErrorCode, fleet::Limits};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::{
    io::AsyncReadExt,
    net::UnixStream,
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Hello, Launch, Order, Request, Role, Started, Wishes, Work,
    anchor::Anchor,
    reload::Watch,
    request::{ASK_AGAIN, SOCKET, receive, send},
};
use crate::{
    Mesh, Network,
    cli::{output, project::Project},
    socket::{self, Listening},
    system::{SystemClock, lock},
};

/// How long a connection may take to say what it wants.
const PATIENCE: Duration = Duration::from_secs(30);

/// How long a wait without a seat is served, which is enough to tell of a task that has ended.
const GLANCE: Duration = Duration::from_millis(100);

pub(in crate::cli) struct Host {
    pub(in crate::cli) mesh: Mesh,
    state: Mutex<State>,
    /// Only a service has one.
    watch: Option<tokio::sync::Mutex<Watch>>,
    guests: TaskTracker,
    /// For connections that last. They get half of the socket's room, so that `cancel` and `approve` always get in.
    seats: Semaphore,
    network: Option<Network>,
    pub(super) anchor: Arc<Anchor>,
    /// Set by `down` or Ctrl-C, after which a service does not follow its project.
    pub(super) told_to_stop: CancellationToken,
}

struct State {
    hello: Hello,
    entry: Option<String>,
    limits: Limits,
    /// `None` once it takes no more guests.
    listening: Option<Listening>,
}

fn reply(value: impl Serialize) -> Value {
    json!(value)
}

impl Host {
    pub(super) async fn start(
        project: &Project,
        wishes: &Wishes,
        launch: Launch,
        role: Role,
        held: File,
    ) -> Result<Arc<Self>, Error> {
        project.claim_state();
        let anchor = Arc::new(Anchor::new(&project.root)?);
        let watch = (role == Role::Service).then(|| Watch::new(project, wishes, &launch).into());
        let Launch { mut builder, settings, terms, limits, network, .. } = launch;
        // A request waits in the inbox, unless its tree is unattended.
        builder.approver = Some(Arc::new(|_| Box::pin(std::future::pending())));
        (builder.project.lock, builder.project.on_request) = (Some(held), role != Role::Service);
        let mesh = builder.state_dir(&project.state).start().await?;
        crate::cli::state::warn_of_rollback(project);
        tokio::spawn(stop_if_displaced(mesh.parts().0.clone(), anchor.clone()));
        let version = env!("CARGO_PKG_VERSION").into();
        let hello = Hello {
            pid: std::process::id(),
            version,
            role,
            since: SystemClock.now(),
            terms,
            problem: None,
            advice: settings.advice(),
            is_moving: false,
        };
        let state = Mutex::new(State { hello, entry: settings.entry(), limits, listening: None });
        let host = Arc::new(Self {
            mesh,
            state,
            watch,
            guests: TaskTracker::new(),
            seats: Semaphore::new(socket::max_connections() / 2),
            network,
            anchor,
            told_to_stop: CancellationToken::new(),
        });
        let (serving, mut state) = (host.clone(), lock(&host.state));
        match socket::listen(project.state.join(SOCKET), move |stream| {
            serving.guests.track_future(serving.clone().answer(stream))
        }) {
            Ok(listening) => state.listening = Some(listening),
            Err(error) if role == Role::Run => output::warn(&error.message),
            Err(error) => return Err(error),
        }
        drop(state);
        Ok(host)
    }

    pub(in crate::cli) fn node(&self) -> &Node {
        self.mesh.parts().0
    }

    pub(super) fn hello(&self) -> Hello {
        let is_moving = self.watch.is_some() && !self.anchor.is_in_place() && self.anchor.new_path().is_some();
        Hello { is_moving, ..lock(&self.state).hello.clone() }
    }

    pub(super) fn has_guests(&self) -> bool {
        !self.guests.is_empty()
    }

    /// Returns once no other command is using it.
    pub(super) async fn see_guests_out(&self) {
        self.guests.close();
        tokio::select! {
            () = self.guests.wait() => {}
            _ = self.node().stopped() => {}
        }
    }

    /// Open tasks stay in the ledger.
    pub(super) async fn stop(&self) -> Result<(), Error> {
        let listening = lock(&self.state).listening.take();
        drop(listening);
        self.mesh.shutdown().await
    }

    async fn answer(self: Arc<Self>, mut stream: UnixStream) -> io::Result<()> {
        let request = match timeout(PATIENCE, receive::<Request>(&mut stream)).await? {
            Ok(request) => request,
            Err(error) => {
                let error = Error::new(ErrorCode::InvalidInput, format!("the request cannot be read: {error}"));
                return send(&mut stream, &Err::<(), _>(error)).await;
            }
        };
        // A service stays whether or not it has guests.
        let is_stay = matches!(request, Request::Hello) && self.watch.is_none();
        let is_wait = request.is_wait();
        let seat = if is_stay || is_wait { self.seats.try_acquire().ok() } else { None };
        let mut rest = [0];
        let answer = tokio::select! {
            answer = self.serve(request) => answer,
            () = sleep(GLANCE), if is_wait && seat.is_none() => {
                Err(Error::new(ErrorCode::LedgerBusy, "too many commands are waiting; ask again"))
            }
            _ = stream.read(&mut rest) => return Ok(()),
        };
        send(&mut stream, &answer).await?;
        if seat.is_some() {
            return stream.read(&mut rest).await.map(drop);
        }
        if is_stay || is_wait {
            // It counts as a guest until it is back, and holds no descriptor meanwhile.
            self.guests.spawn(sleep(2 * ASK_AGAIN));
        }
        Ok(())
    }

    /// Puts changed settings in force. If they are wrong, the old ones stay.
    pub(super) async fn refresh(&self, insist: bool) {
        let Some(watch) = &self.watch else { return };
        if !self.anchor.is_in_place() {
            return;
        }
        let mut watch = watch.lock().await;
        let Some(read) = watch.changed(insist).await else { return };
        let applied = async {
            let Launch { builder, settings, limits, network, .. } = read?;
            if network != self.network {
                return Err(Error::new(
                    ErrorCode::InvalidConfig,
                    "[node] has changed, which takes `rhizo down` and `rhizo up`",
                ));
            }
            builder
                .state_dir(&settings.state)
                .apply_to(&self.mesh)
                .await
                .map(|()| (settings.entry(), limits, settings.advice()))
        };
        let (applied, mut state) = (applied.await, lock(&self.state));
        match &applied {
            Ok(changed) => {
                (state.entry, state.limits, state.hello.advice) = changed.clone();
                output::say("The changed settings are in force.");
            }
            Err(error) if state.hello.problem.as_ref() == Some(error) => {}
            Err(error) => output::warn(&format!("the old settings stay in force: {}", error.message)),
        }
        state.hello.problem = applied.err();
    }

    pub(super) async fn serve(self: &Arc<Self>, request: Request) -> Result<Value, Error> {
        let node = self.node();
        match request {
            Request::Hello => {
                // On a task of its own, so that a guest who leaves does not cut a change in half.
                let host = self.clone();
                let _ = tokio::spawn(async move { host.refresh(true).await }).await;
                Ok(reply(self.hello()))
            }
            Request::Start(work) => {
                // Another node's agents are known only a moment after it has connected.
                let mut tries = 0..if self.network.is_some() { 40 } else { 0 };
                loop {
                    match self.begin(work.clone()).await {
                        Err(error) if error.code == ErrorCode::UnknownAgent && tries.next().is_some() => {
                            sleep(Duration::from_millis(50)).await
                        }
                        started => return started.map(reply),
                    }
                }
            }
            Request::Command { extension, command, args } => node.command(&extension, &command, args).await,
            Request::Invite(valid_for) => self.mesh.invite(valid_for).await.map(reply),
            Request::Attend(root, presence) => node.attend(root, presence).await.map(reply),
            Request::Denied(root) => node.take_denials(root).await.map(reply),
            Request::Members => node.members().await.map(reply),
            Request::Spawn { name, template, request } => node.spawn(&name, &template, &request).await.map(reply),
            Request::Remove(name) => node.remove(&name).await.map(reply),
            Request::Down { grace } => {
                self.told_to_stop.cancel();
                let node = node.clone();
                tokio::spawn(async move { node.stop(grace).await });
                Ok(Value::Null)
            }
            other => errand(&self.mesh, other).await,
        }
    }

    async fn begin(&self, work: Work) -> Result<Started, Error> {
        let node = self.node();
        let order = match work {
            Work::Task(order) => *order,
            Work::Resume(root) => return node.resume(root).await.map(|()| Started::Task(root)),
            Work::Note { to, text } => return node.note(&to, &text).await.map(Started::Note),
            Work::Steer { task, text, .. } if node.steer(task, &text).await? => return Ok(Started::Steered(task)),
            Work::Steer { task, agent, text } => {
                Order { to: Some(agent), input: text.into(), continues: Some(task), ..Order::default() }
            }
        };
        let Order {
            to,
            input,
            exec,
            key,
            continues,
            interrupts,
            schema,
            workspace,
            budget_usd,
            timeout,
            method,
            never_asks,
        } = order;
        let (entry, limits) = {
            let state = lock(&self.state);
            (state.entry.clone(), state.limits)
        };
        let is_over = timeout.is_some_and(|it| it > limits.timeout)
            || budget_usd.zip(limits.cost_usd).is_some_and(|(it, most)| it > most);
        if is_over && self.watch.is_some() {
            let message = "that timeout or budget is over the service's own; raise it under [limits] in the fleet file";
            return Err(Error::new(ErrorCode::InvalidConfig, message));
        }
        let task = match exec {
            true => node.exec(to.as_deref(), input.as_str().unwrap_or_default()),
            false => node.delegate(to.or(entry).unwrap_or_default(), input),
        };
        let task = key.into_iter().fold(task.never_asking(never_asks), Delegation::key);
        let task = continues.into_iter().fold(task, Delegation::continuing);
        let task = interrupts.into_iter().fold(task, Delegation::interrupting);
        let task = schema.into_iter().fold(task, Delegation::schema);
        let task = method.into_iter().fold(task, Delegation::method);
        let task = workspace.into_iter().fold(task, Delegation::workspace_of);
        let task = budget_usd.into_iter().fold(task, Delegation::budget_usd);
        Ok(Started::Task(timeout.into_iter().fold(task, Delegation::timeout).start().await?.id()))
    }
}

/// Agents work by the project's path, which must not lead them into whatever takes its place.
async fn stop_if_displaced(node: Node, anchor: Arc<Anchor>) {
    tokio::select! {
        _ = node.stopped() => {}
        () = anchor.displaced() => {
            output::warn("the project's folder was moved or deleted, so its node stops. Open work stays in the ledger");
            let _ = node.stop(super::up::USUAL_GRACE).await;
        }
    }
}

/// Serves a request that needs none of the fleet's agents.
pub(super) async fn errand(mesh: &Mesh, request: Request) -> Result<Value, Error> {
    let node = mesh.parts().0;
    match request {
        Request::Outcome(task) => node.outcome(task).await.map(reply),
        Request::Quiet(root) => node.quiet(root).await.map(reply),
        Request::Pause(root) => node.pause(root).await.map(reply),
        Request::Cancel(task) => node.task(task).cancel().await.map(reply),
        Request::Decide(id, decision) => mesh.decide(id, decision).await.map(reply),
        Request::Nodes => mesh.nodes().await.map(reply),
        Request::Revoke(name) => mesh.revoke(&name).await.map(reply),
        Request::AcceptRollback { in_doubt, force } => node.accept_rollback(in_doubt, force).await.map(reply),
        Request::Prune { age, keep } => node.prune(age, keep).await.map(reply),
        _ => Err(Error::new(ErrorCode::Stopped, "nothing is running")),
    }
}
