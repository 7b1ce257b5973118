//! Rhizo's actors, the rules that they apply, the ledger, and the ports through which they reach the world.
//!
//! Nothing here knows of wasmer, HTTP or the terminal. Programs should depend on `rhizo`, which
//! re-exports the stable part; the rest of this crate may change in any release.

mod actors;
mod api;
mod calls;
mod catalog;
mod clock;
pub mod defects;
mod env;
mod executors;
mod extensions;
mod fleet;
mod ledger;
pub mod ports;
mod rules;
mod transitions;

pub use actors::supervision::panic_message;
pub use api::{Context, Delegation, Delta, DeltaKind, Deltas, Events, Node, NodeConfig, OnCall, Task};
pub use calls::{CallContext, CallRecord, processes::shell_module};
pub use catalog::{Catalog, Item, ListInput, Page, SearchInput};
pub use executors::outside::Assignment;
pub use fleet::{
    Agent, AgentOutline, Clearance, Extension, Flaw, Fleet, Module, Outline, Tool, Workplace, is_free_global,
};
pub use ledger::{
    Activity, AgentStatus, Audit, ClockReport, Edge, ExtensionStatus, NodeStatus, Problem, Records, Rollback,
    SessionView, Store, TaskSummary, Tenancy,
};
pub use rules::{authority::relative_path, json::object_schema};
pub use transitions::{
    Member,
    approve::{Denial, Presence},
    rollback::InDoubt,
};
