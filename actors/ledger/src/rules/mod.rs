//! Decisions, as pure functions. Nothing here reads the tables or the clock.

pub mod admission;
pub mod authority;
pub(crate) mod budget;
pub mod json;
pub mod outcome;
pub mod spending;
pub mod timing;
pub mod transcript;
