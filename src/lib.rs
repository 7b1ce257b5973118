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
//! | `sim` | deterministic simulation |
//! | `cli` | the `rhizo` binary, with all of the above |
//!
//! All are on by default. Without them, agents are Rust handlers or [models](model::Model) of your own.

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "js")]
mod js;
mod mesh;
pub mod model;
#[cfg(feature = "cli")]
mod settings;
#[cfg(feature = "sim")]
pub mod sim;
mod state;
mod system;
mod tools;

pub use rhizo_actors::{Agent, CallContext, Context, Delegation, Events, Fleet, Member, Task, Tool};
pub use rhizo_schemas::{
    CallSummary, Error, ErrorCode, Event, EventKind, MailId, Name, Outcome, PassReport, Refusal, SessionId, TaskId,
    TaskReport, Timestamp, Usage,
    fleet::{Access, Expose, Limits, PassLimits},
};

pub use crate::mesh::{Mesh, MeshBuilder};
