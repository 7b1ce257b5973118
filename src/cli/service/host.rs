//! The process that owns the ledger: its node, and its answers to requests.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use rhizo_actors::{Delegation, Node, ports::Clock};
use rhizo_schemas::{Approval, Error, ErrorCode, TaskId, fleet::Limits, text::clip};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::{
    io::AsyncReadExt,
    net::UnixStream,
    sync::{Notify, Semaphore},
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;

use super::{
    Hello, Launch, Order, Request, Role, Started, Wishes, Work,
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
const MAX_LISTED_DENIALS: usize = 1000;

pub(in crate::cli) struct Host {
    pub(in crate::cli) mesh: Mesh,
    state: Mutex<State>,
    unattended: Arc<Unattended>,
    /// Only a service has one.
    watch: Option<tokio::sync::Mutex<Watch>>,
    guests: TaskTracker,
    /// For connections that last. They get half of the socket's room, so that `cancel` and `approve` always get in.
    seats: Semaphore,
    network: Option<Network>,
}

struct State {
    hello: Hello,
    entry: Option<String>,
    limits: Limits,
    /// `None` once it takes no more guests.
    listening: Option<Listening>,
}

/// The trees for which nobody can be asked, and what each was denied. Any other's requests wait in the inbox.
#[derive(Default)]
struct Unattended {
    trees: Mutex<BTreeMap<TaskId, Vec<Approval>>>,
    changed: Notify,
}

impl Unattended {
    async fn deny(self: Arc<Self>, approval: Approval) {
        loop {
            let changed = self.changed.notified();
            if let Some(denied) = lock(&self.trees).get_mut(&approval.root) {
                return denied.extend((denied.len() < MAX_LISTED_DENIALS).then_some(approval));
            }
            changed.await;
        }
    }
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
        let watch = (role == Role::Service).then(|| Watch::new(project, wishes, &launch).into());
        let (Launch { mut builder, settings, terms, limits, network, .. }, unattended) =
            (launch, Arc::<Unattended>::default());
        let denying = unattended.clone();
        builder.approver = Some(Arc::new(move |approval| {
            Box::pin(futures_util::FutureExt::map(denying.clone().deny(approval), |()| None))
        }));
        (builder.project.lock, builder.project.on_request) = (Some(held), role != Role::Service);
        let mesh = builder.state_dir(&project.state).start().await?;
        let version = env!("CARGO_PKG_VERSION").into();
        let hello = Hello {
            pid: std::process::id(),
            version,
            role,
            since: SystemClock.now(),
            terms,
            problem: None,
            advice: settings.advice(),
        };
        let state = Mutex::new(State { hello, entry: settings.entry(), limits, listening: None });
        let seats = Semaphore::new(socket::max_connections() / 2);
        let host = Arc::new(Self { mesh, state, unattended, watch, guests: TaskTracker::new(), seats, network });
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
        lock(&self.state).hello.clone()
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
            Request::Unattended(root, is) => {
                let mut trees = lock(&self.unattended.trees);
                let denied = trees.remove(&root).unwrap_or_default();
                trees.extend(is.then_some((root, denied)));
                self.unattended.changed.notify_waiters();
                Ok(Value::Null)
            }
            Request::Denied(root) => {
                let describe = |Approval { id, chain, operation, input, review, .. }| {
                    let summary = node.mask(review.map_or_else(|| input.to_string(), |review| review.command));
                    json!({ "id": id, "chain": chain, "operation": operation, "summary": clip(&summary, 2000) })
                };
                Ok(lock(&self.unattended.trees).remove(&root).into_iter().flatten().map(describe).collect())
            }
            Request::Members => node.members().await.map(reply),
            Request::Spawn { name, template, request } => node.spawn(&name, &template, &request).await.map(reply),
            Request::Remove(name) => node.remove(&name).await.map(reply),
            Request::Down { grace } => {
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
        let Order { to, input, exec, key, continues, interrupts, schema, workspace, budget_usd, timeout, method } =
            order;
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
        let task = key.into_iter().fold(task, Delegation::key);
        let task = continues.into_iter().fold(task, Delegation::continuing);
        let task = interrupts.into_iter().fold(task, Delegation::interrupting);
        let task = schema.into_iter().fold(task, Delegation::schema);
        let task = method.into_iter().fold(task, Delegation::method);
        let task = workspace.into_iter().fold(task, Delegation::workspace_of);
        let task = budget_usd.into_iter().fold(task, Delegation::budget_usd);
        Ok(Started::Task(timeout.into_iter().fold(task, Delegation::timeout).start().await?.id()))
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
        Request::Prune { age, keep } => node.prune(age, keep).await.map(reply),
        _ => Err(Error::new(ErrorCode::Stopped, "nothing is running")),
    }
}
