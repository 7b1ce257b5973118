//! What a commit asks of the running node.

use rhizo_schemas::{ApprovalId, NodeId, PublicKey, TaskId, TaskReport, Timestamp};

use crate::job::{Job, JobRef};

/// A wake-up. One that is lost to a crash loses no work, since a restarted actor reads the ledger.
#[derive(Debug)]
pub enum Effect {
    /// This job may run, so its agent should queue it.
    QueueJob(JobRef),
    /// This job has started in the commit that admitted it, so its agent should run it at once.
    RunJob(Box<Job>),
    /// This job has started, in either way.
    JobStarted(TaskId),
    /// This job has ended, so its session should stop.
    JobEnded(JobRef),
    /// A task that this agent sent has its outcome.
    TaskEnded { sender: PublicKey, report: Box<TaskReport> },
    /// This entry of the outbox, with its encoded item, should go to that node.
    Send { node: NodeId, entry: i64, item: Vec<u8> },
    /// This job has ended, and still holds its workspace.
    ReleaseWorkspace(TaskId),
    /// Something expires at this time.
    Deadline(Timestamp),
    /// The sessions under this root should start nothing more.
    Paused(TaskId),
    /// The sessions under this root may go on.
    Resumed(TaskId),
    /// The fleet no longer has this agent, so its sessions should start nothing more.
    AgentLeft(PublicKey),
    /// The fleet has this agent again.
    AgentReturned(PublicKey),
    /// The call that waits for this approval should ask again.
    ApprovalChanged(ApprovalId),
    /// A wait of this job may have ended, so its session should ask again.
    WaitsChanged(TaskId),
    /// A model request has been charged, which may leave room for another.
    ReservationSettled,
    /// Other settings are in force.
    FleetChanged,
    /// Another roster is in force.
    RosterChanged,
    /// A peer may have to be asked to help this node catch up.
    PeersToAsk,
    /// An extension may be due sooner.
    AlarmsChanged,
    /// What hooks have yet to be told has changed.
    NotificationsChanged,
    /// The event log has grown.
    Logged,
}
