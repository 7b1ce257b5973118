//! The Session actor: runs one job's executor, supervises its passes and processes, and stops within a bound when told to.

use std::sync::Arc;

use ractor::{ActorId, ActorRef};
use rhizo_ledger::{
    Job,
    commands::{Ending, JobStart, StartJob},
};
use rhizo_schemas::{Error, Outcome, TaskId};
use tokio::sync::oneshot;
use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};
use tracing::Instrument;

use super::{
    pass::PassActor,
    processes::Processes,
    supervision::{Cx, Role},
};
use crate::{
    executors,
    fleet::Profile,
    ports::ActorKind,
    runtime::{Address, Env, MailboxMsg, NodeMsg, Slot},
    session::{
        GRACE, Session, SessionLinks, SessionMsg, extension_hooks,
        processes::{self, ProcessesMsg},
        runs_once,
        spans::{self, TaskSpan},
        workspace,
    },
};

/// A job whose start is committed.
pub(super) struct StartedJob {
    pub(super) job: Box<Job>,
    /// Taken before that commit, so that a shutdown cannot fall between the two.
    pub(super) shutdown_guard: TaskTrackerToken,
}

pub(super) struct SessionActor {
    task: TaskId,
    /// The job, if it has started in the commit that admitted it.
    started: Option<StartedJob>,
    profile: Arc<Profile>,
    links: SessionLinks,
    processes: Option<ActorRef<ProcessesMsg>>,
}

impl SessionActor {
    pub(super) fn new(
        task: TaskId,
        profile: Arc<Profile>,
        mailbox: Address<MailboxMsg>,
        slot: Slot,
        started: Option<StartedJob>,
    ) -> Self {
        let slot = Arc::new(slot);
        let links = SessionLinks { mailbox, slot, cancelled: CancellationToken::new(), gone: CancellationToken::new() };
        Self { task, started, profile, links, processes: None }
    }

    /// Commits the job's start, unless the commit that admitted the job has.
    async fn start_job(&mut self, env: &Arc<Env>) -> Result<Option<StartedJob>, Error> {
        if self.started.is_some() {
            return Ok(self.started.take());
        }
        let shutdown_guard = env.shutdown_guards.token();
        let command = |may_lease| StartJob { task: self.task, worker: self.profile.worker(), may_lease };
        let mut start = env.commit(command(false)).await?;
        if matches!(start, JobStart::NeedsLease) {
            // The Node hears this before any commit can ask it to release the workspace.
            env.root.cast(NodeMsg::Leasing(self.task, self.links.gone.clone()));
            start = env.commit(command(true)).await?;
        }
        match start {
            JobStart::Started(job) => Ok(Some(StartedJob { job, shutdown_guard })),
            JobStart::NeedsLease | JobStart::Skipped => Ok(None),
        }
    }
}

/// However a session ends, its slot is freed and its calls do not run on.
///
/// A crash is not a cancel: an executor that saw one could commit `Cancelled` as the task's outcome.
impl Drop for SessionActor {
    fn drop(&mut self) {
        self.links.slot.leave();
        self.links.gone.cancel();
    }
}

impl Role for SessionActor {
    type Msg = SessionMsg;
    const KIND: ActorKind = ActorKind::Session;

    async fn start(&mut self, cx: &mut Cx<SessionMsg>) -> Result<(), Error> {
        let Some(StartedJob { job, shutdown_guard }) = self.start_job(&cx.env).await? else {
            cx.stop();
            return Ok(());
        };
        let shutdown_guard = if runs_once(&self.profile, &job) { Some(shutdown_guard) } else { None };
        let listed = TaskSpan::open(&cx.env, &job, &self.profile);
        let span = listed.span.clone();
        let session =
            Session::new(cx.env.clone(), self.profile.clone(), *job, cx.me.clone(), self.links.clone(), span.clone());
        let session = Arc::new(session);
        let running = async move {
            let job = &session.job;
            let line = job.row.keyed_session.or(job.options.compensates).unwrap_or(job.task());
            let _turn = session.env.session_turns.take(line).await;
            run(&session).await;
            drop(shutdown_guard);
            session.calls.close();
            session.calls.wait().await;
            drop(listed);
            SessionMsg::Done
        };
        cx.then(running.instrument(span));
        Ok(())
    }

    async fn handle(&mut self, cx: &mut Cx<SessionMsg>, message: SessionMsg) -> Result<(), Error> {
        match message {
            SessionMsg::RunPass(run) => drop(cx.spawn(PassActor).await?.cast(run)),
            SessionMsg::StartProcesses(root, reply) => {
                let processes = match self.processes.take() {
                    Some(started) => started,
                    None => cx.spawn(Processes::new(root, self.task)).await?,
                };
                let _ = reply.send(processes.clone());
                self.processes = Some(processes);
            }
            SessionMsg::Ping(reply) => drop(reply.send(())),
            SessionMsg::Stop => {
                self.links.cancelled.cancel();
                if let Some(processes) = &self.processes {
                    let _ = processes.cast(ProcessesMsg::Close(oneshot::channel().0));
                }
                // Calls get one grace, and their pass a little longer to write its report.
                cx.after(GRACE + GRACE / 4, SessionMsg::Done);
            }
            SessionMsg::Done => cx.stop(),
        }
        Ok(())
    }

    /// Processes die with their actor. A resumed session is told of that, so this one goes down too.
    async fn child_ended(
        &mut self,
        _: &mut Cx<SessionMsg>,
        child: ActorId,
        crash: Option<String>,
    ) -> Result<(), Error> {
        match (crash, &self.processes) {
            (Some(reason), Some(processes)) if processes.get_id() == child => Err(Error::failed(reason)),
            _ => Ok(()),
        }
    }
}

/// Takes a job from its workspace to its reply.
async fn run(session: &Arc<Session>) {
    let job = &session.job;
    let ending = Box::new(match workspace::acquire(session).await {
        Ok(()) => Ending::of(execute(session).await),
        Err(error) => Ending::error(Outcome::Failed, error.ran(job.row.started)),
    });
    processes::close(session).await;
    // These fail only if the node has stopped, and its next start takes the job up again.
    if job.workspace.is_some() && !session.cancelled.is_cancelled() {
        let _ = workspace::release(&session.env, job.task()).await;
    }
    let _ = session.ask_mailbox(|reply| MailboxMsg::Finish(job.clone(), ending.clone(), reply)).await;
}

async fn execute(session: &Arc<Session>) -> Result<serde_json::Value, Error> {
    extension_hooks::activate_method(session).await?;
    let result = executors::run(session).await;
    spans::record_end(&session.span, &result);
    result
}
