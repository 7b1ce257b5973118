//! The supervision tree.
//!
//! ```text
//! Node ─┬─ Writer
//!       ├─ Router
//!       └─ Agent ─┬─ Mailbox
//!                 └─ Session ─┬─ Pass
//!                             └─ Processes
//! ```
//!
//! A message handler may wait for the ledger, and for nothing slower. Anything else runs in its actor's background.

mod agent;
mod catch_up;
mod inbound;
mod mailbox;
mod node;
mod notifier;
mod pass;
mod processes;
mod router;
mod session;
mod supervision;
mod writer;

pub(crate) use self::{inbound::refuse_frame, node::NodeActor, notifier::flush_notifications, supervision::spawn_root};
