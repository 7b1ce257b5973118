//! The SQLite ledger: one file for each group of tables. Rules live elsewhere; this only stores.

mod accounts;
mod approvals;
mod audit;
mod cancels;
mod clock;
mod delegations;
mod events;
mod extensions;
mod files_seen;
mod jobs;
mod mail;
mod members;
mod memo;
mod nodes;
mod outbox;
mod overview;
mod processes;
mod progress;
mod records;
mod retention;
mod retries;
mod rollback;
mod roots;
mod sql;
mod store;
mod workspaces;

use std::ops::Deref;

use rhizo_schemas::{NodeId, PublicKey, TaskId, Timestamp};

pub(crate) use self::{
    accounts::{Loan, OwnBudget, Reservation},
    delegations::{DelegationRow, Request, Settlement},
    extensions::{Alarm, Origin},
    jobs::{JobRef, JobRow},
    members::{AgentRow, MemberRow},
    memo::Memo,
    progress::CallState,
    retries::{StoredRetries, Waiting},
    rollback::{Asked, RollbackRow},
    sql::{Db, Sql},
    store::storage_error,
};
pub use self::{
    audit::{Audit, Problem},
    clock::ClockReport,
    extensions::ExtensionStatus,
    overview::{Activity, AgentStatus, Edge, NodeStatus, SessionView, TaskSummary},
    records::Records,
    rollback::Rollback,
    store::Store,
    workspaces::Tenancy,
};
use crate::{actors::desk::Seat, env::Env};

/// A transaction. Its effects are released only once it has committed.
///
/// An `Err` from any of its methods stops the node, so refusals travel as values and come before writes.
pub(crate) struct Tx<'a> {
    db: Db<'a>,
    pub(crate) env: &'a Env,
    pub(crate) now: Timestamp,
    pub(crate) effects: Vec<Effect>,
    pub(crate) logged: bool,
}

impl<'a> Tx<'a> {
    pub(crate) fn new(db: Db<'a>, env: &'a Env) -> Self {
        Self { db, env, now: env.clock.now(), effects: Vec::new(), logged: false }
    }

    /// An error for what only a defect can cause. Like any other here, it undoes the batch and stops the node.
    pub(crate) fn impossible(&self, cause: impl std::error::Error + Send + Sync + 'static) -> rusqlite::Error {
        rusqlite::Error::ToSqlConversionFailure(Box::new(cause))
    }
}

impl<'a> Deref for Tx<'a> {
    type Target = Db<'a>;

    fn deref(&self) -> &Db<'a> {
        &self.db
    }
}

/// A wake-up. One that is lost to a crash loses no work: a restarted actor reads the ledger.
pub(crate) enum Effect {
    /// A job is new. Before the commit, this becomes one of the next two.
    Arrived(JobRef),
    /// A new job has started, in the commit that admitted it. If this is lost, it counts as cut off.
    Seated(JobRef, Box<Seat>),
    /// A job may run.
    Work(JobRef),
    /// A job has ended, so its session should stop.
    JobEnded(JobRef),
    /// A task that this agent sent has its outcome.
    Settled(PublicKey, TaskId),
    /// This entry of the outbox, with this encoded item, is for that node.
    Outbox(NodeId, i64, Vec<u8>),
    /// This job has ended, and still holds its workspace.
    Release(TaskId),
    /// Other settings are in force.
    FleetChanged,
    /// Something expires then.
    Deadline(Timestamp),
}
