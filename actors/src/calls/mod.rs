//! Calls: the one pipeline that every call takes, what a tool knows of its call, and the modules that need no adapter.

mod context;
mod execution;
pub(crate) mod mesh;
pub(crate) mod person;
mod pipeline;
pub(crate) mod processes;
mod record;
mod stopwatch;
mod worktrees;

use std::{
    any::Any,
    collections::BTreeMap,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use ractor::ActorRef;
use rhizo_schemas::Error;
use tokio::sync::{OnceCell, oneshot};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::{context::CallContext, record::CallRecord};
pub(crate) use self::{execution::Execution, record::Called, stopwatch::Stopwatch};
use crate::{
    Extension,
    actors::{address::Address, mailbox::MailboxMsg, processes::ProcessesMsg, session::SessionMsg, slot::Slot},
    env::{Env, lock},
    ports::Leased,
    rules::outcome,
    transitions::{
        directory::Profile,
        spend::{self, Wanted},
        start::Job,
    },
};

/// How long a call may go on after its cancel signal.
pub(crate) const GRACE: Duration = Duration::from_secs(1);

/// A running session, as its executor and its calls see it.
pub(crate) struct Work {
    pub(crate) env: Arc<Env>,
    pub(crate) profile: Arc<Profile>,
    pub(crate) job: Arc<Job>,
    pub(crate) extensions: Vec<Arc<Extension>>,
    pub(crate) mailbox: Address<MailboxMsg>,
    pub(crate) session: ActorRef<SessionMsg>,
    pub(crate) slot: Arc<Slot>,
    /// The job has ended.
    pub(crate) cancelled: CancellationToken,
    /// The session's actor has ended.
    pub(crate) gone: CancellationToken,
    pub(crate) calls: TaskTracker,
    /// Resolves when the latest of the calls that run in order has ended.
    pub(crate) last_in_order: Mutex<Option<oneshot::Receiver<()>>>,
    /// Started for the first background process.
    pub(crate) processes: OnceCell<ActorRef<ProcessesMsg>>,
    pub(crate) starting: tokio::sync::Mutex<()>,
    /// Its own workspace, once that is ready.
    pub(crate) leased: OnceLock<Leased>,
    /// What its calls have found that its model should read once, by heading.
    pub(crate) guidance: Mutex<BTreeMap<String, String>>,
    /// What tools keep for as long as it lasts, one value of each type.
    pub(crate) shared: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
    pub(crate) span: tracing::Span,
}

impl Work {
    /// Waits while its tree is paused or its agent is absent, and for ever once the node is shutting down.
    pub(crate) async fn unless_held(&self) {
        let is_paused = || {
            let row = &self.job.row;
            let waits = lock(&self.env.paused).contains(&row.root) || lock(&self.env.absent).contains(&row.id.agent);
            waits && !self.cancelled.is_cancelled()
        };
        while is_paused() {
            let resumed = self.env.resumed.notified();
            self.slot.give_up();
            if is_paused() {
                self.cancelled.run_until_cancelled(resumed).await;
            }
        }
        if self.env.draining.is_cancelled() {
            std::future::pending().await
        }
    }

    pub(crate) async fn unless_cancelled<T>(&self, step: impl Future<Output = T>) -> Result<T, Error> {
        self.cancelled.run_until_cancelled(step).await.ok_or_else(outcome::task_has_ended)
    }

    /// Waits until the limits leave room, and returns the output that a request may have.
    pub(crate) async fn reserve(&self, wanted: Wanted) -> Result<u32, Error> {
        loop {
            self.unless_held().await;
            let (settled, job, agent) = (self.env.settled.notified(), self.job.clone(), self.profile.template.clone());
            match self.env.transact(move |tx| spend::reserve(tx, &job, &agent, wanted)).await?? {
                Some(output) => return Ok(output),
                None if matches!(wanted, Wanted::Run(_)) => self.unless_cancelled(self.slot.away(settled)).await?,
                None => self.unless_cancelled(settled).await?,
            }
        }
    }
}
