//! Rhizo runs agents that hand work to each other by signed, durable mail.
//!
//! Describe a [`Fleet`] of [`Agent`]s and [`Tool`]s, start it as a [`Mesh`] on your own tokio runtime,
//! and [delegate](Mesh::delegate) to it:
//!
//! ```no_run
#![doc = include_str!("../examples/embed.rs")]
//! ```
//!
//! # Features
//!
//! | feature | adds |
//! |---|---|
//! | `js` | script agents and `execute`, on QuickJS under wasmer; building it needs npm |
//! | `models` | model APIs over HTTP |
//! | `mcp` | MCP servers as modules |
//! | `http` | the `http` module |
//! | `images` | the `images` module |
//! | `shell` | the `shell` module and its sandbox; worktrees and fresh folders |
//! | `quic` | a mesh of several nodes |
//! | `nats` | the same, through a NATS server |
//! | `sim` | deterministic simulation |
//! | `cli` | `Project`, which loads a folder's `rhizo.toml`, and the `rhizo` binary; with all of the above but `nats` |
//!
//! All are on by default. Without them, agents are Rust handlers or [models](model::Model) of your own.

#![warn(missing_debug_implementations)]

#[cfg(feature = "cli")]
mod acp;
mod approval_prompt;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod control;
mod disk;
#[cfg(feature = "cli")]
mod extensions;
#[cfg(feature = "cli")]
mod hooks;
#[cfg(feature = "js")]
mod js;
#[cfg(feature = "mcp")]
mod mcp;
mod mesh;
pub mod model;
#[cfg(any(feature = "http", feature = "mcp", feature = "models"))]
mod net;
#[cfg(feature = "quic")]
mod network;
#[cfg(any(feature = "mcp", feature = "shell"))]
mod process;
#[cfg(feature = "cli")]
pub mod project;
mod records;
#[cfg(feature = "cli")]
mod service;
#[cfg(feature = "cli")]
mod settings;
#[cfg(feature = "sim")]
pub mod sim;
#[cfg(feature = "cli")]
mod skills;
mod socket;
mod state;
mod system;
pub mod text;
pub mod tool;
mod tools;
#[cfg(feature = "cli")]
mod typed_files;
#[cfg(feature = "cli")]
mod web;
#[cfg(feature = "shell")]
mod workspaces;

#[cfg(feature = "shell")]
pub use rhizo_actors::ports::ChangedFile;
pub use rhizo_actors::{
    Agent, AgentRef, BoxError, CallContext, CallRecord, Context, Delegation, Events, Fleet, Module, Recipient,
    Schedule, SessionState, Signal, Step, Task, TaskText, Tool,
};
pub use rhizo_ledger::{
    Rollback,
    commands::{InDoubt, Member},
    queries::{
        Activity, AgentStatus, Audit, AuditProblem, CallEntry, CommandEntry, Costs, Entry, FailingHook, Gauge,
        KeyedSession, NodeStatus, ScheduleStatus, SessionFilter, TaskDetails, TaskFilter, TaskGroup, TaskRef,
        TaskState, TaskSummary, Totals, Trace, TraceRow, WaitsFor,
    },
};
pub use rhizo_schemas::{
    Approval, ApprovalEnd, ApprovalId, ApprovalKind, CallSummary, CallVerdict, Compensation, CompensationOutcome,
    Decision, Error, ErrorCode, Event, EventKind, MailId, Name, Outcome, PassReport, PassStatus, Refusal, Retry,
    Review, SessionId, TaskId, TaskReport, Timestamp, Usage,
    fleet::{Access, Allowance, Backend, Expose, Limits, PassLimits, Workspace},
    recording::Recording,
};
/// The release whose `JsonSchema` a typed input needs. Derive it with `#[schemars(crate = "rhizo::schemars")]`.
pub use schemars;
/// The release whose `Value` and `json!` Rhizo takes and gives.
pub use serde_json;

#[cfg(feature = "mcp")]
pub use crate::mcp::McpServer;
#[cfg(feature = "quic")]
pub use crate::network::Network;
#[cfg(feature = "cli")]
pub use crate::project::Project;
#[cfg(feature = "http")]
pub use crate::tools::http::HttpAccess;
pub use crate::{
    approval_prompt::ApprovalPrompt,
    mesh::{Mesh, MeshBuilder},
    records::Records,
};
#[cfg(feature = "shell")]
pub use crate::{
    tools::shell::sandbox::Sandbox,
    workspaces::{Branch, Diff, Merge, MergeOptions, MergeOutcome, WorktreeDiff},
};

/// Has `cargo test` compile the Rust in the manual.
#[cfg(all(doctest, feature = "cli"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/embedding.md")]
#[doc = include_str!("../docs/simulation.md")]
#[doc = include_str!("../docs/tools.md")]
struct Manual;
