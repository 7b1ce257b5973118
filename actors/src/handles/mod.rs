//! What users' code is handed. Each handle stands on a trait, so a fleet can hold that code without knowing the runtime.

mod agent_ref;
mod assignment;
mod call;
mod call_record;
mod context;
mod delegation;
mod session_state;
mod signal;
mod state;
mod step;
mod task;

pub use self::{
    agent_ref::{AgentRef, Recipient},
    assignment::{Assignment, Reported},
    call::CallContext,
    call_record::CallRecord,
    context::Context,
    delegation::Delegation,
    session_state::SessionState,
    signal::Signal,
    step::Step,
    task::Task,
};
pub(crate) use self::{
    assignment::AssignmentHost,
    call::{CallHost, Starting},
    context::{Draw, HandlerHost, Naming},
    delegation::check_options,
    state::TypeMap,
    step::{Closure, StepOptions},
    task::{Operator, Sender},
};

/// Any error at all. `?` turns an error of any type into this, an [`Error`](rhizo_schemas::Error) too.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
