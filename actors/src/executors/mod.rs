//! What drives a session: a script, a Rust handler, a model or an outside agent.

mod brief;
pub(crate) mod handler;
mod model;
pub(crate) mod outside;
pub(crate) mod pass;
mod surroundings;
mod transcript;

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt;
use rhizo_schemas::{Error, ErrorCode};
use serde_json::{Value, json};

pub(crate) use self::model::Providers;
use self::pass::Script;
use crate::{
    Agent,
    actors::supervision::panic_message,
    calls::Work,
    catalog::Schema,
    env::lock,
    fleet::Executor,
    ports::SessionSeen,
    rules::{json::plain, outcome},
};

/// Whether a session of this agent is lost if it is cut off.
pub(crate) fn is_irreplaceable(agent: &Agent) -> bool {
    matches!(agent.executor, Executor::Handler(_) | Executor::Outside(..)) && !agent.replay_safe
}

/// Runs a job to its result, from wherever the ledger says that it stood.
pub(crate) async fn run(work: &Arc<Work>) -> Result<Value, Error> {
    let (job, agent) = (&work.job, &work.profile);
    let is_handler = matches!(agent.template.executor, Executor::Handler(_)) && !job.options.exec;
    if job.row.started && !job.options.exec && is_irreplaceable(&agent.template) {
        let (name, task) = (&agent.name, job.task());
        let message = match is_handler {
            true => format!("a crash cut off the handler of `{name}`; check what it did before sending the task again"),
            false => format!(
                "a stop or a crash cut off the run of `{name}`; check what it did, then go on with `rhizo run --continue {task}`"
            ),
        };
        return Err(Error::new(ErrorCode::OutcomeUnknown, message));
    }
    if !lock(&work.env.under_way).contains(&job.task()) {
        return Err(outcome::task_has_ended());
    }
    let mut running = checked(work.clone()).boxed();
    if let Some(probe) = &work.env.probe {
        let (task, parent, note) = (job.task(), job.parent(), job.row.note);
        let seen = SessionSeen {
            task,
            parent,
            note,
            agent: agent.name.to_string(),
            from: job.from.clone(),
            input: job.input.clone(),
        };
        running = probe.session(seen, running);
    }
    if !is_handler {
        return running.await;
    }
    let panicked = |panic: Box<_>| {
        Err(Error::failed(format!("the handler of `{}` panicked: {}", agent.name, panic_message(&*panic))))
    };
    AssertUnwindSafe(running).catch_unwind().await.unwrap_or_else(panicked)
}

/// Holds a task to what its sender asked for.
async fn checked(work: Arc<Work>) -> Result<Value, Error> {
    let (options, name) = (&work.job.options, &work.profile.name);
    if options.continues.is_some() && !work.profile.template.converses() {
        return Err(Error::new(
            ErrorCode::InvalidInput,
            format!("`{name}` has no model, and so no conversation to continue"),
        ));
    }
    let ended = drive(work.clone()).await;
    // A model's turn that ends well is settled in its loop, where a note can still prolong it.
    if ended.is_err() || !matches!(work.profile.template.executor, Executor::Model(_)) {
        work.settle(0, ended.as_ref()).await;
    }
    let result = ended?;
    match options.schema.clone().and_then(|schema| Schema::raw(schema).check(&result, "the result").err()) {
        Some(problem) => Err(Error::new(
            ErrorCode::InvalidOutput,
            format!("the result of `{name}` does not fit the schema: {problem}"),
        )),
        None => Ok(result),
    }
}

/// The larger executors are boxed, so that a waiting handler does not take their room.
async fn drive(work: Arc<Work>) -> Result<Value, Error> {
    let job = &work.job;
    let (source, task) = match &work.profile.template.executor {
        _ if job.options.exec => (plain(&job.input), None),
        Executor::Script(source) => {
            let kind = if job.row.note { "note" } else { "task" };
            (source.to_string(), Some(json!({ "id": job.task(), "from": job.from, "input": job.input, "kind": kind })))
        }
        Executor::Handler(handler) => {
            return handler::run(work.clone(), |context| handler(context, job.input.clone())).await;
        }
        Executor::Model(_) => return Box::pin(model::run(&work)).await,
        Executor::Outside(program, estimate) => {
            return Box::pin(outside::run(&work, program.as_ref(), *estimate)).await;
        }
        // A note to the operator is in the event log, and needs nothing more.
        Executor::Operator => return Ok(Value::Null),
    };
    work.run_pass(Script { key: "script".into(), source, task, tool_call: None }).await.result
}
