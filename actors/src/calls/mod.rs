//! Calls: the catalogue of operations, the one pipeline that every call takes, and the `mesh` module.

mod catalog;
mod mesh;
mod pipeline;

use std::{sync::Arc, time::Duration};

use ractor::ActorRef;
use rhizo_schemas::{Digest, TaskId, Timestamp};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub(crate) use self::catalog::Catalog;
use crate::{
    actors::{address::Address, mailbox::MailboxMsg, session::SessionMsg, slot::Slot},
    env::Env,
    transitions::{directory::Profile, start::Job},
};

/// How long a call may go on after its cancel signal.
pub(crate) const GRACE: Duration = Duration::from_secs(1);

/// A running session, as its executor and its calls see it.
pub(crate) struct Work {
    pub(crate) env: Arc<Env>,
    pub(crate) profile: Arc<Profile>,
    pub(crate) job: Arc<Job>,
    pub(crate) mailbox: Address<MailboxMsg>,
    pub(crate) session: ActorRef<SessionMsg>,
    pub(crate) slot: Arc<Slot>,
    /// The job has ended.
    pub(crate) cancelled: CancellationToken,
    /// The session's actor has ended.
    pub(crate) gone: CancellationToken,
    pub(crate) calls: TaskTracker,
    pub(crate) span: tracing::Span,
}

impl Work {
    /// Never returns once the node is shutting down. Work that stops here is resumed from the ledger.
    pub(crate) async fn unless_draining(&self) {
        if self.env.draining.is_cancelled() {
            std::future::pending().await
        }
    }
}

/// What a [`Tool`](crate::Tool) knows of the call that it serves.
#[derive(Clone)]
pub struct CallContext {
    work: Arc<Work>,
    /// Names the call within its task, the same after a restart.
    key: String,
    cancelled: CancellationToken,
}

impl CallContext {
    /// The task that the call was made for.
    pub fn task(&self) -> TaskId {
        self.work.job.task()
    }

    /// The name of the calling agent.
    pub fn agent(&self) -> &str {
        self.work.profile.name.as_str()
    }

    /// The same for this call across restarts, and different for every other. Pass it to outside services.
    pub fn idempotency_key(&self) -> String {
        hex::encode(&Digest::of(&[self.task().as_bytes(), self.key.as_bytes()]).as_bytes()[..16])
    }

    /// When the task runs out of time.
    pub fn deadline(&self) -> Timestamp {
        self.work.job.row.deadline
    }

    /// Resolves when the result is no longer wanted. The call then has a second to end before it is dropped.
    pub async fn cancelled(&self) {
        self.cancelled.cancelled().await;
    }

    /// The folders that the agent must stay inside, relative to the workspace and widest first.
    #[doc(hidden)]
    pub fn folders(&self) -> &[std::path::PathBuf] {
        &self.work.profile.authority.folders
    }
}
