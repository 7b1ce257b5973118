//! The Session actor: runs one job's executor, supervises its passes and processes, and stops within a bound when told to.

use std::sync::Arc;

use futures_util::TryFutureExt;
use ractor::{ActorId, ActorRef};
use rhizo_schemas::{Error, Outcome, TaskId};
use tokio::sync::oneshot;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};
use tracing::{Instrument, Span};

use super::{
    address::Address,
    mailbox::MailboxMsg,
    pass::{Begin, PassActor},
    processes::{Processes, ProcessesMsg},
    slot::Slot,
    supervision::{Cx, Role},
    tenant,
};
use crate::{
    calls::{GRACE, Work},
    env::{Env, lock},
    executors, extensions,
    ports::ActorKind,
    transitions::{
        directory::Profile,
        end::Ending,
        start::{self, Job},
    },
};

pub(crate) enum SessionMsg {
    RunPass(Begin),
    /// With the root of its tree.
    StartProcesses(TaskId, oneshot::Sender<ActorRef<ProcessesMsg>>),
    Ping(oneshot::Sender<()>),
    /// The job has ended in the ledger.
    Stop,
    Done,
}

/// A job whose start is committed, and what keeps a shutdown waiting for it.
pub(crate) type Begun = (Job, TaskTrackerToken);

pub(crate) struct Session {
    task: TaskId,
    begun: Option<Begun>,
    profile: Arc<Profile>,
    mailbox: Address<MailboxMsg>,
    slot: Arc<Slot>,
    cancelled: CancellationToken,
    gone: CancellationToken,
    processes: Option<ActorRef<ProcessesMsg>>,
}

impl Session {
    pub(crate) fn new(
        task: TaskId,
        profile: Arc<Profile>,
        mailbox: Address<MailboxMsg>,
        slot: Slot,
        begun: Option<Begun>,
    ) -> Self {
        Self {
            task,
            begun,
            profile,
            mailbox,
            slot: Arc::new(slot),
            cancelled: CancellationToken::new(),
            gone: CancellationToken::new(),
            processes: None,
        }
    }

    /// Commits the start, unless the commit that admitted the job has.
    async fn begin(&mut self, env: &Arc<Env>) -> Result<Option<Begun>, Error> {
        if self.begun.is_some() {
            return Ok(self.begun.take());
        }
        let task = self.task;
        let profile = self.profile.clone();
        let gone = self.gone.clone();
        // Taken before the start is committed, so that a shutdown cannot fall between the two.
        let token = env.irreplaceable.token();
        let beginning = env.transact(move |tx| {
            let job = start::begin(tx, task, &profile)?;
            if job.as_ref().is_some_and(|job| job.place.is_some()) {
                lock(&tx.env.tenants).insert(task, gone);
            }
            Ok(job)
        });
        Ok(beginning.await?.map(|job| (job, token)))
    }
}

/// However a session ends, its slot is freed and its calls do not run on.
///
/// A crash is not a cancel: an executor that saw one could commit `Cancelled` as the task's outcome.
impl Drop for Session {
    fn drop(&mut self) {
        self.slot.leave();
        self.gone.cancel();
    }
}

impl Role for Session {
    type Msg = SessionMsg;
    const KIND: ActorKind = ActorKind::Session;

    async fn start(&mut self, cx: &mut Cx<SessionMsg>) -> Result<(), Error> {
        let Some((job, token)) = self.begin(&cx.env).await? else {
            cx.stop();
            return Ok(());
        };
        let (task, irreplaceable) = (self.task, executors::is_irreplaceable(&self.profile.template).then_some(token));
        let span = TaskSpan::open(&cx.env, &job, &self.profile);
        let fleet = cx.env.in_force();
        if job.grants != self.profile.authority.grants {
            Arc::make_mut(&mut self.profile).authority.grants = job.grants.clone();
        }
        let work = Arc::new(Work {
            env: cx.env.clone(),
            profile: extensions::with_tools_of(job.options.method.as_ref(), &fleet, &self.profile),
            extensions: extensions::active_for(&fleet, &self.profile, &job),
            job: Arc::new(job),
            mailbox: self.mailbox.clone(),
            session: cx.me.clone(),
            slot: self.slot.clone(),
            cancelled: self.cancelled.clone(),
            gone: self.gone.clone(),
            calls: TaskTracker::new(),
            last_in_order: Default::default(),
            processes: Default::default(),
            starting: Default::default(),
            leased: Default::default(),
            guidance: Default::default(),
            shared: Default::default(),
            span: span.span.clone(),
        });
        let instrument = span.span.clone();
        let running = async move {
            let ending = Box::new(match work.acquire().await {
                Ok(()) => Ending::of(work.activate_method().and_then(|()| executors::run(&work)).await),
                Err(error) => Ending::error(Outcome::Failed, error.ran(work.job.row.started)),
            });
            work.close_processes().await;
            if work.job.place.is_some() && !work.cancelled.is_cancelled() {
                let _ = tenant::release(&work.env, task).await;
            }
            let _ =
                work.mailbox.ask(&work.env, |reply| MailboxMsg::Finish(work.job.clone(), ending.clone(), reply)).await;
            drop(irreplaceable);
            work.calls.close();
            work.calls.wait().await;
            drop(span);
            SessionMsg::Done
        };
        cx.then(running.instrument(instrument));
        Ok(())
    }

    async fn handle(&mut self, cx: &mut Cx<SessionMsg>, message: SessionMsg) -> Result<(), Error> {
        match message {
            SessionMsg::RunPass(begin) => drop(cx.spawn(PassActor).await?.cast(begin)),
            SessionMsg::StartProcesses(root, reply) => {
                let processes = match self.processes.take() {
                    Some(started) => started,
                    None => cx.spawn(Processes::new(root, self.task)).await?,
                };
                let _ = reply.send(self.processes.insert(processes).clone());
            }
            SessionMsg::Ping(reply) => drop(reply.send(())),
            SessionMsg::Stop => {
                self.cancelled.cancel();
                self.processes.iter().for_each(|actor| drop(actor.cast(ProcessesMsg::Close(oneshot::channel().0))));
                // Calls get one grace, and their pass a little longer to write its report.
                cx.after(GRACE + GRACE / 4, SessionMsg::Done);
            }
            SessionMsg::Done => cx.stop(),
        }
        Ok(())
    }

    /// Its processes die with their actor. A resumed session is told of that, so this one goes down too.
    async fn child_ended(
        &mut self,
        _: &mut Cx<SessionMsg>,
        child: ActorId,
        crash: Option<String>,
    ) -> Result<(), Error> {
        let is_processes = self.processes.as_ref().is_some_and(|actor| actor.get_id() == child);
        crash.filter(|_| is_processes).map_or(Ok(()), |reason| Err(Error::failed(reason)))
    }
}

/// A session's tracing span, listed so that the sessions of its delegations can nest under it.
struct TaskSpan {
    env: Arc<Env>,
    task: TaskId,
    span: Span,
}

impl TaskSpan {
    fn open(env: &Arc<Env>, job: &Job, profile: &Profile) -> Self {
        let parent = job.parent().and_then(|parent| lock(&env.spans).get(&parent).cloned());
        let (task, root, agent) = (job.task(), job.row.root, &profile.name);
        let span = tracing::info_span!(parent: parent.as_ref().and_then(Span::id), "task", %agent, %task, %root);
        tracing::info!(parent: &span, from = %job.from, resumed = job.row.started, "session started");
        lock(&env.spans).insert(task, span.clone());
        Self { env: env.clone(), task, span }
    }
}

impl Drop for TaskSpan {
    fn drop(&mut self) {
        lock(&self.env.spans).remove(&self.task);
    }
}
