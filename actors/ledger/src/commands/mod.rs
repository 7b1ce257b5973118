//! Each change of state, by name, and the queries that have to see what was queued before them.
//!
//! A command gathers the facts, applies a rule, writes, and emits effects. Mail between two agents of one node is sent
//! and admitted in the same transaction, under the same rules as mail from outside. So cancelling a whole tree is one
//! commit.

mod admit;
mod agents;
mod approve;
mod calls;
mod catch_up;
mod compensate;
mod conversation;
mod directory;
mod end;
mod exchange;
mod extensions;
mod journal;
mod keyed_sessions;
mod lease;
mod nodes;
mod notifications;
mod processes;
mod prune;
mod record;
mod recover;
mod remote_shares;
mod rollback;
mod schedules;
mod send;
mod signals;
mod spend;
mod start;
mod steer;
mod steps;
mod waits;

pub use self::{
    agents::*, approve::*, calls::*, catch_up::*, compensate::*, conversation::*, directory::*, end::*, exchange::*,
    extensions::*, journal::*, keyed_sessions::*, lease::*, nodes::*, notifications::*, processes::*, prune::*,
    record::*, recover::*, rollback::*, send::*, signals::*, spend::*, start::*, steer::*, steps::*, waits::*,
};
pub(crate) use self::{end::report_ended_tasks, recover::follow_clock, start::start_new_jobs};
