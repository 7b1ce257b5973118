//! What a session asks of its own actor.

use futures_util::future::BoxFuture;
use ractor::ActorRef;
use rhizo_schemas::TaskId;
use tokio::sync::oneshot;

use super::processes::ProcessesMsg;

pub(crate) enum SessionMsg {
    /// Runs this in a Pass actor, a child of the session's.
    RunPass(BoxFuture<'static, ()>),
    /// Starts the Processes actor, for the tree of this root.
    StartProcesses(TaskId, oneshot::Sender<ActorRef<ProcessesMsg>>),
    Ping(oneshot::Sender<()>),
    /// The job has ended in the ledger.
    Stop,
    Done,
}
