//! Running extensions. Each run is a transaction: what it changes is committed with its result, or not at all.

pub(crate) mod alarms;
mod run;
mod script;
mod write_set;

pub(crate) use self::run::{Invocation, invoke};
