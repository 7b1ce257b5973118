//! The `mesh` module. Its effects are all in the ledger, where the call's key makes each happen once.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use rhizo_schemas::{Error, ErrorCode, Kind, Options, TaskId, TaskReport};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::CallContext;
use crate::{
    Module, Tool,
    actors::mailbox::MailboxMsg,
    fleet::Nature,
    rules::{json::object_schema, outcome},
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

#[derive(Serialize, JsonSchema)]
struct Started {
    task: TaskId,
}

#[derive(Serialize, JsonSchema)]
struct Spawned {
    name: String,
}

pub(crate) fn module() -> Module {
    static MODULE: LazyLock<Module> = LazyLock::new(|| {
        let ledger = |tool: Tool| tool.of_nature(Nature::Ledger);
        let waiting = |tool: Tool| tool.of_nature(Nature::Wait);
        let (text, count) = (json!({ "type": "string" }), json!({ "type": "number" }));
        let record = |fields: Value| object_schema(&fields);
        let report = record(json!({
            "task": text,
            "from": text,
            "outcome": { "enum": ["completed", "failed", "cancelled", "undeliverable"] },
            "result": true,
            "error": { "anyOf": [record(json!({ "code": text, "message": text })), { "type": "null" }] },
            "usage": record(json!({ "input_tokens": count, "output_tokens": count, "cost_usd": { "type": ["number", "null"] } })),
        }));
        let listed = json!({ "items": record(json!({ "name": text, "description": text })) });
        let tools = [
            waiting(Tool::new("delegate", "Give an agent a task, wait, and get its result.", delegate)),
            ledger(Tool::new("start", "Give an agent a task without waiting.", start)).returns::<Started>(),
            waiting(Tool::new("wait", "Wait for a started task.", wait)).read_only().output_schema(report),
            ledger(Tool::new("cancel", "Cancel a started task.", cancel)),
            ledger(Tool::new("send", "Send an agent a note that needs no reply.", note)),
            ledger(Tool::new("members", "List the agents that you may address.", members))
                .read_only()
                .output_schema(listed),
            ledger(Tool::new("spawn", "Create an agent like an existing one.", spawn)).returns::<Spawned>(),
        ];
        tools.into_iter().fold(Module::new("mesh"), Module::tool)
    });
    MODULE.clone()
}

impl CallContext {
    async fn post(&self, kind: Kind, to: String, input: &Value, timeout_ms: Option<u64>) -> Result<TaskId, Error> {
        let letter = Letter::new(Some(self.work.job.clone()), self.key.clone(), kind, to, input, Options::default());
        let letter = Arc::new(letter.within(timeout_ms.map(Duration::from_millis)));
        self.work.mailbox.ask(&self.work.env, |reply| MailboxMsg::Send(letter.clone(), reply)).await
    }

    async fn report(&self, task: TaskId) -> Result<TaskReport, Error> {
        let waiting = self.work.slot.away(self.work.mailbox.ask(&self.work.env, |reply| MailboxMsg::Wait(task, reply)));
        tokio::select! {
            biased;
            report = waiting => report,
            () = self.cancelled() => Err(Error::new(ErrorCode::Cancelled, "the reply is no longer wanted").ran(true)),
        }
    }
}

async fn delegate(context: CallContext, Delegate { to, input, timeout_ms }: Delegate) -> Result<Value, Error> {
    let task = context.post(Kind::Task, to.clone(), &input, timeout_ms).await?;
    outcome::for_delegator(context.report(task).await?, &to)
}

async fn start(context: CallContext, Delegate { to, input, timeout_ms }: Delegate) -> Result<Started, Error> {
    Ok(Started { task: context.post(Kind::Task, to, &input, timeout_ms).await? })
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

async fn spawn(context: CallContext, NewAgent { name, template, request_id }: NewAgent) -> Result<Spawned, Error> {
    let spawn = Spawn { name: name.parse()?, template, request: request_id.unwrap_or_else(|| name.clone()) };
    let (creator, job) = (context.work.profile.id.key, context.work.job.clone());
    let spawning = context.work.env.transact(move |tx| match tx.open_job(job.task())? {
        Some(_) => agents::spawn(tx, creator, Some(&job), &spawn),
        None => Ok(Err(Error::new(ErrorCode::Cancelled, "the task has ended").ran(false))),
    });
    spawning.await.flatten().map(|()| Spawned { name })
}
