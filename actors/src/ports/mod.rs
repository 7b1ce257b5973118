//! What the actors ask of the world. Production and simulation differ only in what stands behind these.

mod engine;
mod model;
mod probe;
mod process;
mod workspaces;

use std::time::Duration;

use futures_util::future::BoxFuture;
pub use rhizo_ledger::{Entropy, WorkspaceSpec};
use rhizo_schemas::{Approval, Decision, NodeId, Timestamp};
pub use rhizo_schemas::{Image, Message, ModelResponse, TokenCount, ToolCall};

pub use self::{
    engine::{Engine, Input, Memory, Output, Sandbox, Start, Step, Stepped},
    model::{Model, ModelError, ModelInfo, ModelRequest, Piece, Progress, Tariff, ToolSpec},
    probe::{
        ActorKind, CallRefused, CallSeen, ExtensionSeen, HandlerCall, INJECTED, Probe, Running, SessionSeen, WaitSeen,
        WaitStage,
    },
    process::{Exit, Process, Tail},
    workspaces::{ChangedFile, Changes, Checkout, Combined, Leased, Workspaces},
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

/// Carries frames to other nodes. It hands those that arrive to [`Node::receive`](crate::Node::receive).
pub trait Transport: Send + Sync {
    /// Sends a frame without waiting. It may lose, delay, repeat or reorder it.
    fn send(&self, to: NodeId, frame: Vec<u8>);
}

/// Puts an approval to a person, or gives `None` if nobody can be asked. The future is dropped if the answer is no longer wanted.
pub type Approver = dyn Fn(Approval) -> BoxFuture<'static, Option<Decision>> + Send + Sync;

/// Saves the rule that an approval offers, once a person has answered it with "always".
pub type SaveRule = dyn Fn(&Approval) -> Result<(), rhizo_schemas::Error> + Send + Sync;
