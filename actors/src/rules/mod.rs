//! Decisions of a running session, as pure functions. Nothing here reads the ledger or the clock.

pub(crate) mod attempts;
pub(crate) mod output;
pub(crate) mod pending_calls;
pub(crate) mod redact;
pub(crate) mod retry;
pub(crate) mod shorten;
