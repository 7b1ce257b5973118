//! The messages of the actors that any part of a node may address.

use std::{collections::BTreeMap, sync::Arc};

use rhizo_ledger::{
    Effect, Job,
    commands::{Ending, TaskRequest},
};
use rhizo_schemas::{Error, Frame, Identity, NodeId, PublicKey, TaskId, TaskReport, Timestamp, Verdict};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{Reply, StartPermit};

pub(crate) enum NodeMsg {
    Committed(Committed),
    /// These agents have work from before the node started.
    Wake(Vec<PublicKey>),
    /// An agent has nothing to do, having been sent this many jobs.
    Idle(PublicKey, u64),
    /// A session is about to lease this job's workspace. The token is cancelled once that session is gone.
    Leasing(TaskId, CancellationToken),
    Alarm(Timestamp),
    Restart(Child),
}

/// What a commit asks of the actors.
pub(crate) struct Committed {
    pub(crate) effects: Vec<Effect>,
    /// The permit for each job that the commit has started.
    pub(crate) permits: BTreeMap<TaskId, StartPermit>,
}

/// A child of the Node actor.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Child {
    Writer,
    Router,
    Agent(PublicKey),
}

pub(crate) enum MailboxMsg {
    /// Sends a task or note. The session of a root nests under this span of its caller's.
    Send(Arc<TaskRequest>, tracing::Span, Reply<TaskId>),
    Wait(TaskId, Reply<TaskReport>),
    /// Sends a task, and waits for it.
    Delegate(Arc<TaskRequest>, Reply<TaskReport>),
    /// Waits for a task that is known to be open.
    Expect(TaskId, Reply<TaskReport>),
    Cancel(TaskId, Reply<()>),
    /// Ends a job of this agent's, and replies to its sender.
    Finish(Arc<Job>, Box<Ending>, Reply<()>),
    /// A task that this agent sent has ended, or is unknown.
    Settled(TaskId, Result<TaskReport, Error>),
    /// This name has found this agent of the same node.
    Found(String, Identity),
}

pub(crate) enum RouterMsg {
    /// New entries of the outbox, each with its encoded item.
    Queued(Vec<(NodeId, i64, Vec<u8>)>),
    /// A frame from the transport. The reply gives the verdicts, once they are committed.
    Arrived(Frame, Reply<Vec<Verdict>>),
    /// That node has acknowledged, and these entries have left the outbox.
    Heard(NodeId, Vec<i64>),
    /// The transport has a new connection to this node.
    Reached(NodeId),
    Due(Instant),
    Send,
}
