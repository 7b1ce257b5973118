//! Running extensions. Each run is a transaction: what it changes is committed with its result, or not at all.

pub(crate) mod alarms;
mod draft;
mod run;
mod session;

pub(crate) use self::{
    draft::require,
    run::{Site, invoke},
    session::{active_for, with_tools_of},
};
