//! What the actors ask of the world. Production and simulation differ only in what stands behind these.

mod engine;
mod model;
mod outside;
mod probe;
mod process;
mod source;
mod workspaces;

use std::time::Duration;

use futures_util::future::BoxFuture;
use rhizo_schemas::{Approval, Decision, NodeId, Timestamp};

pub use self::{
    engine::{Engine, Input, Memory, Output, Sandbox, Start, Step, Stepped},
    model::{
        Image, Message, Model, ModelError, ModelInfo, ModelRequest, ModelResponse, Piece, Progress, Tariff, TokenCount,
        ToolCall, ToolSpec,
    },
    outside::{Outsider, Reported},
    probe::{ActorKind, CallSeen, ExtensionSeen, HandlerCall, INJECTED, Probe, Running, SessionSeen},
    process::{Exit, Process, Tail},
    source::{Listing, ToolSource},
    workspaces::{ChangedFile, Changes, Checkout, Combined, Leased, Place, Workspaces},
};

/// The wall clock. Waiting uses tokio's timers, which a simulation pauses.
pub trait Clock: Send + Sync {
    /// The time. It may step in either direction.
    fn now(&self) -> Timestamp;

    /// The time since some fixed moment, which no step changes. With it, a step back is seen however late the next look.
    fn uptime(&self) -> Duration {
        Duration::ZERO
    }
}

/// The source of ids, salts and seeds.
pub trait Entropy: Send + Sync {
    /// Fills `bytes`.
    fn fill(&self, bytes: &mut [u8]);
}

/// Carries frames to other nodes. It hands those that arrive to [`Node::receive`](crate::Node::receive).
pub trait Transport: Send + Sync {
    /// Sends a frame without waiting. It may lose, delay, repeat or reorder it.
    fn send(&self, to: NodeId, frame: Vec<u8>);
}

/// Puts an approval to a person, or gives `None` if nobody can be asked. The future is dropped if the answer is no longer wanted.
pub type Approver = dyn Fn(Approval) -> BoxFuture<'static, Option<Decision>> + Send + Sync;

/// Saves the rule that an approval offers, once a person has answered it with "always".
pub type SaveRule = dyn Fn(&Approval) -> Result<(), rhizo_schemas::Error> + Send + Sync;
