//! A running session, and the one pipeline that each of its calls takes.

mod execution;
pub(crate) mod hooks;
mod messages;
mod person;
mod pipeline;
pub(crate) mod processes;
mod state;
mod stopwatch;
pub(crate) mod workspace;

pub(crate) use self::{
    execution::Execution,
    messages::SessionMsg,
    pipeline::{call, call_directly, confirm},
    state::{GRACE, Session, SessionLinks},
    stopwatch::Stopwatch,
};
