//! The handles through which programs and handlers use a node.

mod config;
mod context;
mod delegation;
mod deltas;
mod events;
mod node;
mod peers;
mod upkeep;

pub use self::{
    config::{NodeConfig, OnCall},
    context::Context,
    delegation::{Delegation, Task},
    deltas::{Delta, DeltaKind, Deltas},
    events::Events,
    node::Node,
};

/// Keeps the keys that the operator chooses apart from those that the runtime makes up.
pub(crate) fn operator_key(key: &str) -> String {
    format!("id:{key}")
}
