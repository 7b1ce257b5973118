//! A running session, as its executor and its calls see it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use ractor::ActorRef;
use rhizo_ledger::{
    Job,
    commands::{ImagesOf, Log, Reserve, Reserved, Wanted},
    rules::outcome,
};
use rhizo_schemas::{
    Error, EventKind, Image,
    fleet::{Access, PassLimits},
};
use tokio::sync::oneshot;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{SessionMsg, extension_hooks, processes::ProcessesLink, recording::CallCounts, waits::OpenWaits};
use crate::{
    catalog::Catalog,
    fleet::{Extension, Module, Profile},
    handles::TypeMap,
    ports::Leased,
    runtime::{ActiveFleet, Address, Env, MailboxMsg, Reply, Slot, TextSoFar, Turns},
};

/// How long a call may go on after its cancel signal.
pub(crate) const GRACE: Duration = Duration::from_secs(1);

/// Whether a job is lost if its session is cut off.
pub(crate) fn runs_once(profile: &Profile, job: &Job) -> bool {
    profile.template.runs_once() && !job.options.exec && job.options.compensates.is_none()
}

/// What ties a session to its actor and its agent.
#[derive(Clone)]
pub(crate) struct SessionLinks {
    pub(crate) mailbox: Address<MailboxMsg>,
    pub(crate) slot: Arc<Slot>,
    /// Cancelled when the job has ended.
    pub(crate) cancelled: CancellationToken,
    /// Cancelled when the session's actor has ended.
    pub(crate) gone: CancellationToken,
}

pub(crate) struct Session {
    pub(crate) env: Arc<Env>,
    pub(crate) profile: Arc<Profile>,
    pub(crate) job: Arc<Job>,
    pub(crate) extensions: Vec<Arc<Extension>>,
    /// The fleet that was in force when the session began.
    pub(crate) first_fleet: Arc<ActiveFleet>,
    pub(crate) span: tracing::Span,

    pub(crate) actor: ActorRef<SessionMsg>,
    mailbox: Address<MailboxMsg>,
    pub(crate) slot: Arc<Slot>,
    /// Cancelled when the job has ended.
    pub(crate) cancelled: CancellationToken,
    /// Cancelled when the session's actor has ended.
    pub(super) gone: CancellationToken,

    pub(crate) calls: TaskTracker,
    pub(super) call_counts: CallCounts,
    /// Resolves when the latest of the calls that run in order has ended.
    pub(super) last_in_order: Mutex<Option<oneshot::Receiver<()>>>,
    pub(super) hook_turn: tokio::sync::Mutex<()>,
    /// The uses of one step take turns.
    pub(super) step_turns: Turns<String>,
    pub(super) open_waits: OpenWaits,
    /// What the session's model has written, from its first request on.
    text: OnceLock<Arc<TextSoFar>>,
    pub(super) processes: ProcessesLink,
    /// The session's own workspace, once that is ready.
    pub(crate) leased: OnceLock<Leased>,
    /// What the session's calls have found that its model should read once, by heading.
    pub(crate) guidance: Mutex<BTreeMap<String, String>>,
    /// What tools keep for as long as the session lasts.
    pub(super) tool_state: Mutex<TypeMap>,
}

impl Session {
    pub(crate) fn new(
        env: Arc<Env>,
        mut profile: Arc<Profile>,
        job: Job,
        actor: ActorRef<SessionMsg>,
        links: SessionLinks,
        span: tracing::Span,
    ) -> Self {
        let fleet = env.fleet();
        if job.grants != profile.authority.grants {
            Arc::make_mut(&mut profile).authority.grants = job.grants.clone();
        }
        if let Some(method) = &job.options.method {
            extension_hooks::grant_only_method(Arc::make_mut(&mut profile), &fleet, method);
        }
        Self {
            extensions: extension_hooks::active_for(&fleet, &profile, &job),
            first_fleet: fleet,
            env,
            profile,
            job: Arc::new(job),
            span,
            actor,
            mailbox: links.mailbox,
            slot: links.slot,
            cancelled: links.cancelled,
            gone: links.gone,
            calls: TaskTracker::new(),
            call_counts: CallCounts::default(),
            last_in_order: Mutex::default(),
            hook_turn: tokio::sync::Mutex::default(),
            step_turns: Turns::default(),
            open_waits: OpenWaits::default(),
            text: OnceLock::new(),
            processes: ProcessesLink::default(),
            leased: OnceLock::new(),
            guidance: Mutex::default(),
            tool_state: Mutex::default(),
        }
    }

    pub(crate) fn limits(&self) -> PassLimits {
        self.env.fleet().settings.limits_of(&self.profile.template.name).pass
    }

    pub(crate) fn count_open_waits(&self) -> usize {
        self.open_waits.borrow().len()
    }

    pub(crate) fn text(&self) -> Arc<TextSoFar> {
        self.text.get_or_init(|| Arc::new(self.env.texts.hold(self.job.task()))).clone()
    }

    /// Queues an event of the session's task.
    pub(crate) fn log(&self, event: EventKind) {
        self.env.submit(Log { about: Some((self.job.row.root, self.job.task())), event });
    }

    pub(crate) async fn ask_mailbox<T>(&self, request: impl Fn(Reply<T>) -> MailboxMsg) -> Result<T, Error> {
        self.mailbox.ask(&self.env, request).await
    }

    /// The agent's catalogue, with the sources of the granted modules that it `needs` brought up to date.
    pub(crate) async fn catalog(&self, needs: impl Fn(&Module) -> bool) -> Catalog {
        let wanted = |module: &Module| needs(module) && self.profile.access_to(module) > Access::None;
        let snapshot = tokio::select! {
            biased;
            snapshot = self.env.snapshot(wanted) => snapshot,
            () = self.cancelled.cancelled() => self.env.snapshot(|_| false).await,
        };
        Catalog::new(snapshot, Some(self.profile.clone()))
    }

    /// The catalogue for one direct call.
    pub(crate) async fn catalog_for(&self, path: &str) -> Catalog {
        self.catalog(|module| path.starts_with("catalog.") || module.holds(path).is_some()).await
    }

    /// What the calls of an execution have collected, also before a restart.
    pub(crate) async fn images_of(&self, execution: String) -> Result<Vec<Image>, Error> {
        if !self.profile.template.takes_images() {
            return Ok(Vec::new());
        }
        self.env.query(ImagesOf { task: self.job.task(), execution }).await
    }

    /// Waits, without a slot, while the session's tree is paused or its agent is absent. Returns whether it had to.
    async fn wait_out_hold(&self) -> bool {
        let signals = &self.env.writer.signals;
        let is_held = || signals.is_held(self.job.row.root, self.job.row.id.agent) && !self.cancelled.is_cancelled();
        let was_held = is_held();
        while is_held() {
            let resumed = signals.resumed.notified();
            self.slot.give_up();
            if is_held() {
                self.cancelled.run_until_cancelled(resumed).await;
            }
        }
        was_held
    }

    /// Waits while the session is held, and then for a slot. A handler goes on through a shutdown's grace.
    pub(crate) async fn while_held(&self) {
        if self.wait_out_hold().await {
            self.slot.hold().await;
        }
    }

    /// Waits while the session is held, and for ever once the node is shutting down.
    pub(crate) async fn unless_held(&self) {
        self.wait_out_hold().await;
        if self.env.draining.is_cancelled() {
            std::future::pending().await
        }
    }

    pub(crate) async fn unless_cancelled<T>(&self, step: impl Future<Output = T>) -> Result<T, Error> {
        self.cancelled.run_until_cancelled(step).await.ok_or_else(outcome::task_has_ended)
    }

    /// Waits until the limits leave room, and returns the output that a request may have.
    pub(crate) async fn reserve(&self, wanted: Wanted) -> Result<u32, Error> {
        let agent = &self.profile.template;
        loop {
            self.unless_held().await;
            let settled = self.env.writer.signals.settled.notified();
            let allowance = agent.limits.allowance();
            let reserve = Reserve { job: self.job.clone(), template: agent.name.clone(), allowance, wanted };
            match (self.env.commit(reserve).await?, wanted) {
                (Reserved::Output(output), _) => return Ok(output),
                (Reserved::Refused(error), _) => return Err(error),
                (Reserved::Wait, Wanted::Run(_)) => self.unless_cancelled(self.slot.away(settled)).await?,
                (Reserved::Wait, Wanted::Request(_)) => self.unless_cancelled(settled).await?,
            }
        }
    }

    /// Runs `pass` in a child actor. Gives `None` if that actor crashes and the session lives on.
    pub(crate) async fn in_pass_actor<T: Send + 'static>(
        &self,
        pass: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let (reply, ended) = oneshot::channel();
        let _ = self.actor.cast(SessionMsg::RunPass(Box::pin(async move { drop(reply.send(pass.await)) })));
        if let Ok(ended) = ended.await {
            return Some(ended);
        }
        let (reply, is_alive) = oneshot::channel();
        let _ = self.actor.cast(SessionMsg::Ping(reply));
        if is_alive.await.is_err() {
            // The pass has gone down with its session. So it will be resumed, and has no result yet.
            std::future::pending::<()>().await;
        }
        None
    }
}
