//! What the actors ask of the world. Production and simulation differ only in what stands behind these.

mod engine;
mod model;

use rhizo_schemas::{NodeId, Timestamp};

pub use self::{
    engine::{Engine, Input, Output, Sandbox, Start, Step, Stepped},
    model::{Message, Model, ModelError, ModelRequest, ModelResponse, TokenCount, ToolCall, ToolSpec},
};

/// The wall clock. Waiting uses tokio's timers, which a simulation pauses.
pub trait Clock: Send + Sync {
    /// The time. It may step in either direction.
    fn now(&self) -> Timestamp;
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

/// The points at which a simulation injects faults.
pub trait Probe: Send + Sync {
    /// Runs before a commit that changes something. An error fails that commit.
    fn before_commit(&self) -> Result<(), String>;

    /// Runs after that commit and before its effects. An error stops the node there.
    fn after_commit(&self) -> Result<(), String>;

    /// Whether this actor should panic instead of handling its next message.
    fn panics(&self, actor: ActorKind) -> bool;
}

/// The kinds of actor in a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ActorKind {
    /// The root of the tree.
    Node,
    /// The one SQLite writer.
    Ledger,
    /// The exchange with other nodes.
    Router,
    /// One member, while it has work.
    Agent,
    /// One member's outgoing mail and awaited replies.
    Mailbox,
    /// The work on one task.
    Session,
    /// One run of JavaScript.
    Pass,
}
