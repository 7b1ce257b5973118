//! What people and programs want to know of a ledger. It is read on a connection of its own, and changes nothing.

mod audit;
mod clock;
mod cost;
mod entries;
mod keyed_sessions;
mod listing;
mod overview;
mod reader;
mod recording;
mod tasks;
mod trace;
mod unattended;

pub use self::{
    audit::{Audit, AuditProblem},
    clock::ClockReport,
    cost::{Costs, Gauge},
    entries::{CallEntry, CommandEntry, Entry},
    keyed_sessions::{KeyedSession, SessionFilter},
    listing::{TaskFilter, TaskGroup, Totals},
    overview::{Activity, AgentStatus, Edge, ExtensionStatus, NodeStatus, WaitsFor},
    reader::Reader,
    tasks::{TaskDetails, TaskRef, TaskState, TaskSummary},
    trace::{Trace, TraceRow},
    unattended::{FailingHook, ScheduleStatus},
};
