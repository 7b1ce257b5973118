//! The SQL: one file for each group of tables. These store, and decide nothing.

mod accounts;
mod approvals;
mod cancels;
mod clock;
mod compensations;
mod delegations;
mod events;
mod extensions;
mod files_seen;
mod jobs;
mod keyed_sessions;
mod mail;
mod members;
mod memo;
mod nodes;
mod notifications;
mod outbox;
mod processes;
mod progress;
mod recorded;
mod retention;
mod retries;
mod rollback;
mod roots;
mod schedules;
mod signals;
mod sql;
mod transcripts;
mod tx;
mod waits;
mod workspaces;

pub(crate) use self::{
    accounts::{MESH_ACCOUNT, OwnBudget, RemoteShare, Reservation, agent_account, root_account, task_account},
    delegations::{DelegationRow, RequestKey, Settlement, operator_key, select_delegations},
    events::select_events,
    extensions::Alarm,
    jobs::{Placement, select_jobs},
    mail::damaged,
    members::{AgentRow, MemberRow, select_members},
    progress::CallState,
    recorded::mask_key,
    rollback::{Asked, RollbackRow},
    schedules::ScheduleRow,
    sql::{Db, Json, Sql},
    tx::{Memory, Pending, Tx},
    waits::WaitRow,
};
pub use self::{
    approvals::Denial,
    clock::MAX_STEP_BACK,
    extensions::Origin,
    notifications::Notification,
    recorded::{EndedCall, Recorded},
    retries::{StoredRetries, Waiting},
    rollback::Rollback,
    workspaces::WorkspaceLease,
};
