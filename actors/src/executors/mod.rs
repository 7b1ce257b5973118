//! What drives a session: a script, a Rust handler or a model.

mod model;
mod model_tools;
pub(crate) mod pass;

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt;
use rhizo_schemas::{Error, ErrorCode};
use serde_json::{Value, json};

use self::pass::Script;
use crate::{
    Agent, Context,
    actors::supervision::panic_message,
    calls::Work,
    fleet::{Executor, HandlerFn},
    rules::json::plain,
};

/// Whether a session of this agent is lost if it is cut off.
pub(crate) fn is_irreplaceable(agent: &Agent) -> bool {
    matches!(agent.executor, Executor::Handler(_)) && !agent.replay_safe
}

/// Runs a job to its result, from wherever the ledger says that it stood.
pub(crate) async fn run(work: &Arc<Work>) -> Result<Value, Error> {
    let job = &work.job;
    let (source, task) = match &work.profile.template.executor {
        _ if job.exec => (plain(&job.input), None),
        Executor::Script(source) => {
            let kind = if job.row.note { "note" } else { "task" };
            (source.to_string(), Some(json!({ "id": job.task(), "from": job.from, "input": job.input, "kind": kind })))
        }
        Executor::Handler(handler) => return run_handler(work, handler.as_ref()).await,
        Executor::Model(model) => return model::run(work, model.as_ref()).await,
        // A note to the operator is in the event log, and needs nothing more.
        Executor::Operator => return Ok(Value::Null),
    };
    work.run_pass(Script { key: "script".into(), source, task }).await.result
}

async fn run_handler(work: &Arc<Work>, handler: &HandlerFn) -> Result<Value, Error> {
    let name = &work.profile.name;
    if work.job.row.started && !work.profile.template.replay_safe {
        let message =
            format!("a crash cut off the handler of `{name}`; check what it did before sending the task again");
        return Err(Error::new(ErrorCode::OutcomeUnknown, message));
    }
    let running = async { handler(Context::new(work.clone()), work.job.input.clone()).await };
    let panicked =
        |panic: Box<_>| Err(Error::failed(format!("the handler of `{name}` panicked: {}", panic_message(&*panic))));
    AssertUnwindSafe(running).catch_unwind().await.unwrap_or_else(panicked)
}
