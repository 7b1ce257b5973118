//! What drives a session: a script, a Rust handler, a model or an outside agent.

mod brief;
mod compensations;
mod handler;
mod model;
mod outside;
mod pass;
mod shown;
mod surroundings;
mod transcript;

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt;
use rhizo_ledger::{
    Shutdown,
    rules::{json::plain, outcome},
};
use rhizo_schemas::{Error, ErrorCode};
use serde_json::{Value, json};

use self::pass::Script;
use crate::{
    fleet::Executor,
    ports::SessionSeen,
    schema::Schema,
    session::{Session, extension_hooks, recording, runs_once},
    sync::panic_message,
};

/// Runs a job to its result, from wherever the ledger says that it stood.
pub(crate) async fn run(session: &Arc<Session>) -> Result<Value, Error> {
    let job = &session.job;
    let agent = &session.profile;
    let is_handler = matches!(agent.template.executor, Executor::Handler(_)) && !job.options.exec;
    if job.row.started && runs_once(agent, job) {
        return Err(Error::new(ErrorCode::OutcomeUnknown, why_cut_off(session, is_handler)));
    }
    // The job can end before word of that reaches its session.
    if !session.env.writer.signals.is_running(job.task()) {
        return Err(outcome::task_has_ended());
    }
    if let Some(task) = job.options.compensates {
        return Box::pin(compensations::run(session, task)).await;
    }
    let mut running = checked(session.clone()).boxed();
    if let Some(probe) = &session.env.ports.probe {
        let task = job.task();
        let parent = job.parent();
        let note = job.row.note;
        let seen = SessionSeen {
            task,
            parent,
            note,
            agent: agent.name.to_string(),
            from: job.from.clone(),
            session: job.options.session.clone(),
            workspace: job.options.workspace,
            continues: job.options.continues,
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

/// Why a handler or an outside agent that cannot start again has no result.
fn why_cut_off(session: &Session, is_handler: bool) -> String {
    let name = &session.profile.name;
    let task = session.job.task();
    let check = "check what it did before sending the task again";
    match session.job.shutdown {
        _ if !is_handler => format!(
            "a stop or a crash cut off the run of `{name}`; check what it did, then go on with `rhizo run --continue {task}`"
        ),
        None => format!("a crash cut off the handler of `{name}`; {check}"),
        Some(Shutdown::AtWork) => {
            format!("the mesh was shut down, and the handler of `{name}` outlasted the grace; {check}")
        }
        Some(Shutdown::WhileWaiting) => format!(
            "the mesh was shut down while the handler of `{name}` was waiting; only a `replay_safe()` handler goes on at the next start"
        ),
    }
}

/// Holds a task to what its sender asked for.
async fn checked(session: Arc<Session>) -> Result<Value, Error> {
    let options = &session.job.options;
    let name = &session.profile.name;
    if options.continues.is_some() && !session.profile.template.converses() {
        return Err(Error::new(
            ErrorCode::InvalidInput,
            format!("`{name}` has no model, and so no conversation to continue"),
        ));
    }
    recording::mask(&session, || session.job.input.clone());
    let ended = drive(session.clone()).await;
    // A model's turn that ends well is settled in its loop, where a note can still prolong it.
    if ended.is_err() || !matches!(session.profile.template.executor, Executor::Model(_)) {
        extension_hooks::settle(&session, 0, ended.as_ref()).await;
    }
    let result = ended?;
    recording::mask(&session, || result.clone());
    match options.schema.clone().and_then(|schema| Schema::raw(schema).check(&result, "the result").err()) {
        Some(problem) => Err(Error::new(
            ErrorCode::InvalidOutput,
            format!("the result of `{name}` does not fit the schema: {problem}"),
        )),
        None => Ok(result),
    }
}

/// The larger executors are boxed, so that a waiting handler does not take their room.
async fn drive(session: Arc<Session>) -> Result<Value, Error> {
    let job = &session.job;
    let (source, task) = match &session.profile.template.executor {
        _ if job.options.exec => (plain(&job.input), None),
        Executor::Script(source) => {
            let kind = if job.row.note { "note" } else { "task" };
            (source.to_string(), Some(json!({ "id": job.task(), "from": job.from, "input": job.input, "kind": kind })))
        }
        Executor::Handler(handler) => {
            return handler::run(session.clone(), |context| handler(context, job.input.clone())).await;
        }
        Executor::Model(_) => return Box::pin(model::run(&session)).await,
        Executor::Outside(program, estimate) => {
            return Box::pin(outside::run(&session, program.as_ref(), *estimate)).await;
        }
        // A note to the operator is in the event log, and needs nothing more.
        Executor::Operator => return Ok(Value::Null),
    };
    pass::run(&session, Script { key: "script".into(), source, task, tool_call: None }).await.result
}
