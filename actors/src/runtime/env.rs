//! A running node, as its actors and sessions see it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, OnceLock, atomic::AtomicUsize},
};

use futures_util::future::Either;
use rhizo_ledger::{
    Command, Query, Reader, Request, Settings,
    commands::{CheckDecision, Decide, Log},
};
use rhizo_schemas::{Decision, Error, ErrorCode, EventKind, Frame, NodeId, TaskId, Timestamp, text::clip};
use tokio::sync::{broadcast, oneshot, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    ActiveFleet, Address, Delta, DeltaKind, MailboxMsg, NodeMsg, Providers, Registry, RouterMsg, SteadyClock, Turns,
    Writer, script_memory::Pool,
};
use crate::{
    catalog::{Library, Snapshot, Warn},
    fleet::Module,
    handles::CallRecord,
    live::Board,
    ports::{Approver, Engine, Probe, SaveRule, Transport, Workspaces},
    rules::redact::Redactor,
    sync::lock,
};

/// A hook for calls that have ended.
pub type OnCall = dyn Fn(CallRecord) + Send + Sync;

/// What stands behind a node's optional ports.
pub(crate) struct Ports {
    pub(crate) engine: Option<Arc<dyn Engine>>,
    pub(crate) transport: Option<Arc<dyn Transport>>,
    pub(crate) workspaces: Option<Arc<dyn Workspaces>>,
    pub(crate) probe: Option<Arc<dyn Probe>>,
    pub(crate) approver: Option<Arc<Approver>>,
    pub(crate) save_rule: Option<Arc<SaveRule>>,
    pub(crate) on_call: Option<Arc<OnCall>>,
}

pub(crate) struct Env {
    pub(crate) settings: Arc<Settings>,
    pub(crate) ports: Ports,
    pub(crate) clock: SteadyClock,
    fleet: Mutex<Arc<ActiveFleet>>,
    pub(crate) library: Library,
    redactor: Mutex<Arc<Redactor>>,

    pub(crate) writer: Writer,
    pub(crate) reader: Reader,
    pub(crate) root: Address<NodeMsg>,
    pub(crate) router: Address<RouterMsg>,
    pub(crate) operator_mailbox: Address<MailboxMsg>,

    pub(crate) providers: Providers,
    pub(crate) script_memory: Arc<Pool>,
    /// The channel for what models write, made for its first observer.
    pub(crate) deltas: OnceLock<broadcast::Sender<Delta>>,
    /// The responses and calls that are under way.
    pub(crate) board: Arc<Board>,
    /// What each running task's model has written.
    pub(crate) texts: Registry<TaskId, watch::Sender<Vec<DeltaKind>>>,
    /// The sessions of one task or one keyed session take turns, so that none begins while the calls of the last wind down.
    pub(crate) session_turns: Turns<TaskId>,
    /// How many sessions only wait, and are yet to be parked.
    pub(crate) idle_sessions: AtomicUsize,
    /// Each extension has one run at a time, so that none sees half of another's changes.
    pub(crate) extension_turns: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<()>>>>,
    /// Decisions take turns, so that nobody denies a request while its rule is being saved.
    deciding: tokio::sync::Mutex<()>,
    /// The span of each running session, for its children to follow.
    pub(crate) spans: Mutex<BTreeMap<TaskId, tracing::Span>>,
    /// The span in which each root was sent, until its session begins.
    pub(crate) callers_spans: Mutex<BTreeMap<TaskId, tracing::Span>>,

    /// Cancelled at shutdown: nothing new starts.
    pub(crate) draining: CancellationToken,
    /// When a shutdown stops waiting.
    pub(crate) grace_ends: OnceLock<Timestamp>,
    /// Held by running work that cannot be started again. A shutdown waits for these.
    pub(crate) shutdown_guards: TaskTracker,
    pub(crate) halted: CancellationToken,
    halt_reason: OnceLock<Error>,
}

impl Env {
    pub(crate) fn new(
        settings: Arc<Settings>,
        ports: Ports,
        clock: SteadyClock,
        fleet: ActiveFleet,
        writer: Writer,
        reader: Reader,
    ) -> Self {
        Self {
            settings,
            ports,
            clock,
            fleet: Mutex::new(Arc::new(fleet)),
            library: Library::new([]),
            redactor: Mutex::default(),
            writer,
            reader,
            root: Address::default(),
            router: Address::default(),
            operator_mailbox: Address::default(),
            providers: Providers::default(),
            script_memory: Arc::default(),
            deltas: OnceLock::new(),
            board: Arc::default(),
            texts: Registry::default(),
            session_turns: Turns::default(),
            idle_sessions: AtomicUsize::new(0),
            extension_turns: Mutex::default(),
            deciding: tokio::sync::Mutex::default(),
            spans: Mutex::default(),
            callers_spans: Mutex::default(),
            grace_ends: OnceLock::new(),
            draining: CancellationToken::new(),
            shutdown_guards: TaskTracker::new(),
            halted: CancellationToken::new(),
            halt_reason: OnceLock::new(),
        }
    }

    pub(crate) fn fleet(&self) -> Arc<ActiveFleet> {
        lock(&self.fleet).clone()
    }

    pub(crate) fn set_fleet(&self, fleet: ActiveFleet) {
        *lock(&self.fleet) = Arc::new(fleet);
    }

    pub(crate) fn redactor(&self) -> Arc<Redactor> {
        lock(&self.redactor).clone()
    }

    pub(crate) fn change_redactor(&self, change: impl FnOnce(&mut Redactor)) {
        change(Arc::make_mut(&mut lock(&self.redactor)));
    }

    /// A new id, as in `env.id(TaskId::new)`.
    pub(crate) fn id<T>(&self, new: fn(Timestamp, [u8; 10]) -> T) -> T {
        new(self.clock.now(), self.settings.random())
    }

    /// Sends a frame once, if there is a transport.
    pub(crate) fn send(&self, to: NodeId, frame: &Frame) {
        if let Some(transport) = &self.ports.transport {
            transport.send(to, frame.encode());
        }
    }

    /// Queues a command now. The future gives its answer once that is committed.
    pub(crate) fn commit<C: Command>(
        self: &Arc<Self>,
        command: C,
    ) -> impl Future<Output = Result<C::Answer, Error>> + Send + use<C> {
        self.commit_then(command, |answer| answer)
    }

    /// Commits a command, and runs `then` before any later command is answered or any actor hears of the commit.
    pub(crate) fn commit_then<C, T, F>(
        self: &Arc<Self>,
        command: C,
        then: F,
    ) -> impl Future<Output = Result<T, Error>> + Send + use<C, T, F>
    where
        C: Command,
        T: Send + 'static,
        F: FnOnce(C::Answer) -> T + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        self.commit_with(command, move |answer| drop(reply.send(then(answer))));
        let env = self.clone();
        async move {
            if let Ok(value) = answer.await {
                return Ok(value);
            }
            // A failing batch drops its answers a moment before the halt records why.
            env.halted.cancelled().await;
            Err(env.stopped())
        }
    }

    /// Commits a command at once, and gives its answer to `deliver`, which is dropped if the node halts first.
    pub(crate) fn commit_with<C: Command>(&self, command: C, deliver: impl FnOnce(C::Answer) + Send + 'static) {
        self.writer.push_awaited(Request::new(command, deliver));
    }

    /// Queues a command without waiting, for the next commit or at the latest after a moment.
    ///
    /// Whatever is queued after it commits only if it does.
    pub(crate) fn submit(&self, command: impl Command) {
        self.writer.push(Request::new(command, drop));
    }

    /// Answers a query as of all that has been queued. While the writer is idle it runs here, which saves two wake-ups.
    pub(crate) fn query<Q: Query>(
        self: &Arc<Self>,
        query: Q,
    ) -> impl Future<Output = Result<Q::Answer, Error>> + Send + use<Q> {
        match self.writer.read_if_idle(&self.clock, &query) {
            Some(answer) => Either::Left(std::future::ready(Ok(answer))),
            None => Either::Right(self.commit(query)),
        }
    }

    /// Reads what has been committed, on a connection for which the writer never waits.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Reader) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let answer = if self.reader.blocks() {
            let reader = self.reader.clone();
            #[expect(clippy::disallowed_methods, reason = "a simulation's ledger is in memory, and never comes here")]
            let reading = tokio::task::spawn_blocking(move || read(&reader));
            reading.await.map_err(|_| self.stopped())?
        } else {
            read(&self.reader)
        };
        if self.halted.is_cancelled() { Err(self.stopped()) } else { answer }
    }

    /// Looks again after each commit that logs something, until `look` finds something.
    pub(crate) async fn when_logged<T, F>(&self, look: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Option<T>, Error>>,
    {
        loop {
            let logged = self.writer.signals.logged.notified();
            if let Some(found) = look().await? {
                return Ok(found);
            }
            self.halted.run_until_cancelled(logged).await;
        }
    }

    /// Ends an approval with a person's decision. The rule of an "always" is saved first, or else nothing is decided.
    pub(crate) async fn decide(self: &Arc<Self>, decide: Decide) -> Result<(), Error> {
        let _turn = self.deciding.lock().await;
        if decide.decision == Decision::AllowAlways
            && let Some(save_rule) = &self.ports.save_rule
        {
            save_rule(&self.query(CheckDecision(decide.clone())).await??)?;
        }
        self.commit(decide).await?
    }

    /// Tells the operator of something that a module has met.
    pub(crate) fn warn(&self, module: &str, message: String) {
        tracing::warn!(module, message);
        self.submit(Log { about: None, event: EventKind::ModuleWarning { module: module.into(), message } });
    }

    /// The catalogue as it is, once the sources of the `wanted` modules are up to date.
    pub(crate) async fn snapshot(self: &Arc<Self>, wanted: impl Fn(&Module) -> bool) -> Snapshot {
        let warn = || -> Warn {
            let env = self.clone();
            Arc::new(move |module, message| {
                let message = clip(&env.redactor().text(message), 4096).into_owned();
                if let Some(module) = module {
                    env.warn(module, message.clone());
                }
                message
            })
        };
        self.library.snapshot(wanted, warn).await
    }

    /// Stops the node where it stands, as a crash would. The first reason is kept.
    pub(crate) fn halt(&self, reason: Error) {
        if self.halt_reason.set(reason).is_ok() {
            self.halted.cancel();
            self.root.kill();
            self.writer.close();
        }
    }

    /// What to tell a caller whose request the node will never answer.
    pub(crate) fn stopped(&self) -> Error {
        let unexplained = || Error::new(ErrorCode::Stopped, "the node has stopped; start it again to go on");
        self.halt_reason.get().cloned().unwrap_or_else(unexplained)
    }
}
