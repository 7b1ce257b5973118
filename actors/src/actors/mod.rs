//! The supervision tree.
//!
//! ```text
//! Node ─┬─ Ledger
//!       ├─ Router
//!       └─ Agent ─┬─ Mailbox
//!                 └─ Session ── Pass
//! ```
//!
//! A message handler may wait for the ledger, and for nothing slower. Anything else runs in its actor's background.

pub(crate) mod address;
pub(crate) mod agent;
mod catch_up;
pub(crate) mod desk;
pub(crate) mod inbound;
pub(crate) mod ledger;
pub(crate) mod mailbox;
pub(crate) mod node;
pub(crate) mod pass;
pub(crate) mod processes;
pub(crate) mod router;
pub(crate) mod session;
pub(crate) mod slot;
pub(crate) mod supervision;
mod tenant;
