//! Decisions, as pure functions. Nothing here reads the ledger or the clock.

pub(crate) mod admission;
pub(crate) mod attempts;
pub(crate) mod authority;
pub(crate) mod budget;
pub(crate) mod json;
pub(crate) mod outcome;
pub(crate) mod output;
pub(crate) mod redact;
pub(crate) mod retry;
pub(crate) mod shorten;
pub(crate) mod spending;
