//! The `mesh` module. Its effects are all in the ledger, where the call's key makes each happen once.

use std::{sync::Arc, time::Duration};

use rhizo_schemas::{Error, ErrorCode, Kind, Options, TaskId, TaskReport};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::CallContext;
use crate::{
    Tool,
    actors::mailbox::MailboxMsg,
    fleet::Nature,
    rules::outcome,
    transitions::{
        agents::{self, Spawn},
        directory,
        send::Letter,
    },
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Delegate {
    /// The agent's name
    to: String,
    /// What it should do
    #[serde(default)]
    input: Value,
    #[schemars(range(min = 1))]
    timeout_ms: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct About {
    /// An id from `mesh.start`
    task: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Note {
    to: String,
    text: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Nothing {}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewAgent {
    name: String,
    /// The agent to copy
    template: String,
    /// The same id again makes no second agent. Default: the name
    #[schemars(length(max = 256))]
    request_id: Option<String>,
}

pub(super) fn tools() -> [Tool; 7] {
    let ledger = |tool: Tool| tool.of_nature(Nature::Ledger);
    [
        Tool::new("mesh.delegate", "Give an agent a task, wait, and get its result.", delegate).of_nature(Nature::Wait),
        ledger(Tool::new("mesh.start", "Give an agent a task without waiting. Returns {task}.", start)),
        Tool::new("mesh.wait", "Wait for a started task. Returns {task, from, outcome, result, error, usage}.", wait)
            .of_nature(Nature::Wait)
            .read_only(),
        ledger(Tool::new("mesh.cancel", "Cancel a started task.", cancel)),
        ledger(Tool::new("mesh.send", "Send an agent a note that needs no reply.", note)),
        ledger(Tool::new(
            "mesh.members",
            "List the agents that you may address. Returns [{name, description}].",
            members,
        ))
        .read_only(),
        ledger(Tool::new("mesh.spawn", "Create an agent like an existing one. Returns {name}.", spawn)),
    ]
}

impl CallContext {
    async fn post(&self, kind: Kind, to: String, input: &Value, timeout_ms: Option<u64>) -> Result<TaskId, Error> {
        let letter = Letter::new(Some(self.work.job.clone()), self.key.clone(), kind, to, input, Options::default());
        let letter = Arc::new(letter.within(timeout_ms.map(Duration::from_millis)));
        self.work.mailbox.ask(&self.work.env, |reply| MailboxMsg::Send(letter.clone(), reply)).await
    }

    async fn report(&self, task: TaskId) -> Result<TaskReport, Error> {
        self.work.slot.away(self.work.mailbox.ask(&self.work.env, |reply| MailboxMsg::Wait(task, reply))).await
    }
}

async fn delegate(context: CallContext, Delegate { to, input, timeout_ms }: Delegate) -> Result<Value, Error> {
    let task = context.post(Kind::Task, to.clone(), &input, timeout_ms).await?;
    outcome::for_delegator(context.report(task).await?, &to)
}

async fn start(context: CallContext, Delegate { to, input, timeout_ms }: Delegate) -> Result<Value, Error> {
    Ok(json!({ "task": context.post(Kind::Task, to, &input, timeout_ms).await? }))
}

async fn wait(context: CallContext, About { task }: About) -> Result<Value, Error> {
    let task = task.parse()?;
    let report = context.report(task).await?;
    let from = context
        .work
        .env
        .transact(move |tx| tx.delegation(task)?.map(|sent| tx.label(sent.recipient)).transpose())
        .await?;
    let TaskReport { outcome, result, error, usage, .. } = report;
    Ok(json!({ "task": task, "from": from, "outcome": outcome, "result": result, "error": error, "usage": usage }))
}

async fn cancel(context: CallContext, About { task }: About) -> Result<Value, Error> {
    let task = task.parse()?;
    context.work.mailbox.ask(&context.work.env, |reply| MailboxMsg::Cancel(task, reply)).await?;
    Ok(json!({}))
}

async fn note(context: CallContext, Note { to, text }: Note) -> Result<Value, Error> {
    context.post(Kind::Note, to, &text.into(), None).await.map(|_| json!({}))
}

async fn members(context: CallContext, Nothing {}: Nothing) -> Result<Vec<directory::Member>, Error> {
    let asker = context.work.profile.id.key;
    context.work.env.transact(move |tx| directory::members(tx, asker)).await
}

async fn spawn(context: CallContext, NewAgent { name, template, request_id }: NewAgent) -> Result<Value, Error> {
    let spawn = Spawn { name: name.parse()?, template, request: request_id.unwrap_or_else(|| name.clone()) };
    let (creator, job) = (context.work.profile.id.key, context.work.job.clone());
    let spawning = context.work.env.transact(move |tx| match tx.open_job(job.task())? {
        Some(_) => agents::spawn(tx, creator, Some(&job), &spawn),
        None => Ok(Err(Error::new(ErrorCode::Cancelled, "the task has ended").ran(false))),
    });
    spawning.await.flatten().map(|()| json!({ "name": name }))
}
