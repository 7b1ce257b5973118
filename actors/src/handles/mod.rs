//! What users' code is handed. Each handle stands on a trait, so a fleet can hold that code without knowing the runtime.

mod agent_ref;
mod assignment;
mod call;
mod call_record;
mod context;
mod delegation;
mod state;
mod task;

pub use self::{
    agent_ref::{AgentRef, Recipient},
    assignment::{Assignment, Reported},
    call::CallContext,
    call_record::CallRecord,
    context::Context,
    delegation::Delegation,
    task::Task,
};
pub(crate) use self::{
    assignment::AssignmentHost,
    call::CallHost,
    context::HandlerHost,
    delegation::check_options,
    state::TypeMap,
    task::{Operator, Sender},
};

/// Any error at all. `?` turns an error of any type into this, an [`Error`](rhizo_schemas::Error) too.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
