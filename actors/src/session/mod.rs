//! A running session, and the one pipeline that each of its calls takes.

mod call_hooks;
mod execution;
pub(crate) mod extension_hooks;
mod messages;
mod person;
mod pipeline;
pub(crate) mod processes;
pub(crate) mod recording;
pub(crate) mod spans;
mod state;
pub(crate) mod steering;
pub(crate) mod steps;
mod stopwatch;
pub(crate) mod waits;
pub(crate) mod workspace;

pub(crate) use self::{
    execution::Execution,
    messages::SessionMsg,
    pipeline::{call, call_directly, confirm},
    state::{GRACE, Session, SessionLinks, runs_once},
    stopwatch::Stopwatch,
};
