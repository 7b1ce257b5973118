//! Starting a node, and the operator's handles on it.

mod config;
mod deltas;
mod events;
mod handle;
mod operator;
mod text;

pub use self::{config::NodeConfig, deltas::Deltas, events::Events, handle::Node, text::TaskText};
