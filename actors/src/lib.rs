//! Rhizo's actors, what their sessions run, and the ports through which they reach the world.
//!
//! Nothing here knows of SQL, wasmer, HTTP or the terminal. Programs should depend on `rhizo`, which re-exports the
//! stable part; the rest of this crate may change in any release.
//!
//! Each folder imports only from those before it: `ports`, `rules`, `schema`, `live`, `handles`, `fleet`, `catalog`, `runtime`,
//! `extensions`, `session`, `tools`, `executors`, `actors`, `node`.

mod actors;
mod catalog;
mod executors;
mod extensions;
mod fleet;
mod handles;
mod live;
mod node;
pub mod ports;
mod rules;
mod runtime;
mod schema;
mod session;
mod sync;
mod tools;

pub use self::{
    catalog::{Catalog, Item, ListInput, Page, SearchInput},
    fleet::{
        Agent, AgentOutline, ApprovalNeed, Extension, Flaw, Fleet, Hook, HookAnswer, HookTarget, HookedCall, Listing,
        Module, Outline, OutsideAgent, Schedule, Tool, ToolSource, Workplace, assembly, is_free_global,
    },
    handles::{
        AgentRef, Assignment, BoxError, CallContext, CallRecord, Context, Delegation, Recipient, Reported,
        SessionState, Signal, Step, Task,
    },
    node::{Deltas, Events, Node, NodeConfig, TaskText},
    runtime::{Delta, DeltaKind, OnCall},
    sync::panic_message,
    tools::{modules as own_modules, shell_module},
};
