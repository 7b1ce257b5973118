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
//! | `cli` | the `rhizo` binary, with all of the above but `nats` |
//!
//! All are on by default. Without them, agents are Rust handlers or [models](model::Model) of your own.

#[cfg(feature = "cli")]
mod acp;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod disk;
#[cfg(feature = "cli")]
mod extensions;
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
mod settings;
#[cfg(feature = "cli")]
mod setup;
#[cfg(feature = "sim")]
pub mod sim;
#[cfg(feature = "cli")]
mod skills;
#[cfg(feature = "cli")]
mod socket;
mod state;
mod system;
mod tools;
#[cfg(feature = "shell")]
mod workspaces;

pub use rhizo_actors::{
    Agent, CallContext, CallRecord, Context, Delegation, Events, Fleet, InDoubt, Member, Module, Rollback, Task, Tool,
};
pub use rhizo_schemas::{
    Approval, ApprovalEnd, ApprovalId, ApprovalKind, CallSummary, CallVerdict, Decision, Error, ErrorCode, Event,
    EventKind, MailId, Name, Outcome, PassReport, PassStatus, Refusal, Review, SessionId, TaskId, TaskReport,
    Timestamp, Usage,
    fleet::{Access, Allowance, Backend, Expose, Limits, PassLimits, Workspace},
};

#[cfg(feature = "mcp")]
pub use crate::mcp::McpServer;
pub use crate::mesh::{Mesh, MeshBuilder};
#[cfg(feature = "quic")]
pub use crate::network::Network;
#[cfg(feature = "http")]
pub use crate::tools::http::HttpAccess;
#[cfg(feature = "shell")]
pub use crate::tools::shell::sandbox::Sandbox;
#[cfg(feature = "quic")]
pub use rhizo_actors::NodeStatus;

/// Has `cargo test` compile the Rust in the manual.
#[cfg(all(doctest, feature = "cli"))]
#[doc = include_str!("../docs/embedding.md")]
#[doc = include_str!("../docs/simulation.md")]
#[doc = include_str!("../docs/tools.md")]
struct Manual;
