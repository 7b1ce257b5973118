//! The recipient's side of a task or note.

use rhizo_schemas::{Address, Link, Options, PublicKey, Retry, SessionId, Spend, TaskId, Timestamp, fleet::Workspace};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::rules::authority::Grants;

/// Enough of a job to queue it.
#[derive(Clone, Copy, Debug)]
pub struct JobRef {
    pub task: TaskId,
    /// The number of the job's mail, which orders an agent's queue.
    pub mail: i64,
    pub agent: PublicKey,
}

/// A job as the ledger keeps it.
#[derive(Clone, Debug)]
pub struct JobRow {
    pub id: JobRef,
    pub session: SessionId,
    pub sender: Address,
    pub note: bool,
    pub root: TaskId,
    /// When the job runs out of time: by its mail's expiry or by its agent's timeout.
    pub deadline: Timestamp,
    /// When the job's mail expires.
    pub expires: Timestamp,
    pub started: bool,
    pub crashes: u32,
    pub spend: Spend,
    pub open: bool,
    pub rest: Rest,
    /// The id of the keyed session that the job takes its turn in.
    pub keyed_session: Option<TaskId>,
    /// Whether the job runs compensations, or was sent by one that does.
    pub compensates: bool,
}

/// Whether an open job is to have a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    Awake,
    /// Not until one of the job's waits has ended.
    Parked,
    /// Not until the job has the turn in its keyed session.
    InLine,
}

/// What a job was doing when its node was shut down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shutdown {
    /// It was waiting for a timer, a signal, a reply or a person.
    WhileWaiting,
    AtWork,
}

/// A call that would undo some of a job's work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UndoCall {
    pub operation: String,
    pub input: Value,
    pub retry: Option<Retry>,
}

/// A job that has started, as its session sees it.
#[derive(Debug)]
pub struct Job {
    /// The job's row from before this start, so `started` means that the job is being resumed.
    pub row: JobRow,
    /// The name of the sender.
    pub from: String,
    pub input: Value,
    pub options: Options,
    /// The first task of the job's conversation or keyed session.
    pub first: TaskId,
    /// The job's ancestors and the job itself: the chain of whatever it sends.
    pub chain: Vec<Link>,
    /// Where the job works, if not in the project's folder.
    pub workspace: Option<WorkspaceSpec>,
    /// The least of its agent's grants today, the grants that it first started with, and its tree's ceiling.
    pub grants: Grants,
    /// Set if the job's last session was ended by a graceful shutdown.
    pub shutdown: Option<Shutdown>,
}

impl Job {
    pub fn task(&self) -> TaskId {
        self.row.id.task
    }

    pub fn parent(&self) -> Option<TaskId> {
        self.chain.iter().rev().nth(1).map(|link| link.task)
    }
}

/// One fresh folder or worktree.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkspaceSpec {
    /// The task that the workspace was made for, or the id that `mesh.merge` gave it.
    pub id: TaskId,
    pub kind: Workspace,
    /// The agent of the fleet whose `setup` prepares the workspace.
    pub agent: String,
}
