//! The `mesh` module. Its effects are all in the ledger, where the call's key makes each happen once.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use rhizo_ledger::{
    commands::{Member, MembersFor, RecipientOf, Sender, Spawn, TaskRequest},
    rules::{
        json::{self, object_schema},
        outcome,
    },
};
use rhizo_schemas::{Error, ErrorCode, Kind, TaskId, TaskOptions, TaskReport, fleet::Dollars};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Nothing, durable, session, worktrees};
use crate::{
    fleet::{Module, Nature, Tool},
    handles::{CallContext, check_options},
    runtime::{MailboxMsg, Reply},
    session::recording,
};

const PAGE_BYTES: usize = 16 * 1024;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Delegate {
    /// The agent's name
    to: String,
    /// What it should do. It sees nothing of your conversation
    #[serde(default)]
    input: Value,
    #[schemars(range(min = 1))]
    timeout_ms: Option<u64>,
    /// A JSON Schema that the result must fit
    schema: Option<Value>,
    /// An earlier task of yours for this agent. It goes on with that conversation, in that workspace
    #[serde(rename = "continue")]
    continues: Option<String>,
    /// Cancel that task if it is still open
    interrupt: Option<bool>,
    #[schemars(range(min = 0))]
    budget_usd: Option<f64>,
    /// Have it work in the worktree of a task that you sent, in one that you merged, or in yours with "own"
    workspace: Option<String>,
    /// A key of your choice. Your tasks for this agent under one key take turns, as one conversation
    session: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Read {
    task: String,
    /// The byte to start at
    offset: Option<usize>,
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
    /// An agent, or "operator" for the person
    to: String,
    text: String,
}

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

pub(super) fn module() -> Module {
    static MODULE: LazyLock<Module> = LazyLock::new(|| {
        let ledger = |tool: Tool| tool.of_nature(Nature::Ledger);
        let waiting = |tool: Tool| tool.of_nature(Nature::Wait);
        let text = json!({ "type": "string" });
        let count = json!({ "type": "number" });
        let record = |fields: Value| object_schema(&fields);
        let report = record(json!({
            "task": text,
            "from": text,
            "outcome": { "enum": ["completed", "failed", "cancelled", "undeliverable"] },
            "result": true,
            "branch": { "type": ["string", "null"] },
            "error": { "anyOf": [record(json!({ "code": text, "message": text })), { "type": "null" }] },
            "compensations?": { "items": record(json!({ "operation": text, "outcome": { "enum": ["completed", "failed", "skipped"] } })) },
            "usage": record(json!({ "input_tokens": count, "output_tokens": count, "cost_usd": { "type": ["number", "null"] } })),
        }));
        let listed = json!({ "items": record(json!({ "name": text, "description": text })) });
        let page = record(json!({ "text": text, "next_offset": { "type": ["integer", "null"] } }));
        let delegating = "Give an agent a task, wait, and get its result. Several calls at once run side by side.";
        let tools = [
            waiting(Tool::new("delegate", delegating, delegate)),
            ledger(Tool::new("start", "Give an agent a task without waiting.", start))
                .returns::<Started>()
                .plain(|_, started| format!("Started task {}.", json::plain(&started["task"]))),
            waiting(Tool::new("wait", "Wait for a started task.", wait)).read_only().output_schema(report),
            waiting(Tool::new("read", "Read a long reply, a page at a time.", read))
                .read_only()
                .output_schema(page)
                .plain(|_, page| show_page(page)),
            ledger(Tool::new("cancel", "Cancel a started task.", cancel)).plain(|_, _| "Cancelled.".into()),
            ledger(Tool::new("send", "Send a note that needs no reply.", note)).plain(|_, _| "Sent.".into()),
            ledger(Tool::new("members", "List the agents that you may address.", members))
                .read_only()
                .output_schema(listed)
                .plain(|_, members| show_members(members)),
            ledger(Tool::new("spawn", "Create an agent like an existing one.", spawn))
                .returns::<Spawned>()
                .plain(|_, spawned| format!("Created the agent `{}`.", json::plain(&spawned["name"]))),
        ];
        tools.into_iter().chain(durable::tools()).chain(worktrees::tools()).fold(Module::new("mesh"), Module::tool)
    });
    MODULE.clone()
}

fn show_page(page: &Value) -> String {
    let text = json::plain(&page["text"]);
    match page["next_offset"].as_u64() {
        Some(offset) => format!("{text}\n[There is more: go on with offset {offset}.]"),
        None => text,
    }
}

fn show_members(members: &Value) -> String {
    let mut lines = Vec::new();
    for member in members.as_array().into_iter().flatten() {
        lines.push(format!("{}: {}", json::plain(&member["name"]), json::plain(&member["description"])));
        if let Some(schema) = member.get("input") {
            lines.push(format!("  Its input must fit: {schema}"));
        }
    }
    lines.join("\n")
}

impl Delegate {
    fn options(&mut self, call: &CallContext) -> Result<TaskOptions, Error> {
        let mut options = TaskOptions { timeout: self.timeout_ms.map(Duration::from_millis), ..TaskOptions::default() };
        // Small models fill in what they mean to leave out.
        options.mail.schema = self.schema.take().filter(|schema| schema != "");
        if let Some(task) = self.workspace.as_ref().filter(|task| !task.is_empty()) {
            options.mail.workspace = Some(worktrees::named_task(call, task)?);
        }
        if let Some(task) = self.continues.as_ref().filter(|task| !task.is_empty()) {
            options.mail.continues = Some(task.parse().map_err(|error: Error| error.ran(false))?);
        }
        options.mail.session = self.session.take().filter(|key| !key.is_empty() || !call.is_direct());
        options.mail.interrupt = self.interrupt == Some(true);
        options.mail.nano_usd = self.budget_usd.map(|dollars| Dollars(dollars).nano());
        check_options(&options)?;
        Ok(options)
    }
}

fn request(
    call: &CallContext,
    kind: Kind,
    to: String,
    input: &Value,
    options: TaskOptions,
) -> Result<Arc<TaskRequest>, Error> {
    let session = session(call);
    session.env.fleet().check_input(&to, input)?;
    // Its recipient may never start.
    recording::mask(session, || input.clone());
    let sender = Sender::Session(session.job.clone(), call.key.clone());
    Ok(Arc::new(TaskRequest::new(sender, kind, to, input, options)))
}

fn task_request(call: &CallContext, mut task: Delegate) -> Result<Arc<TaskRequest>, Error> {
    let options = task.options(call)?;
    request(call, Kind::Task, task.to, &task.input, options)
}

async fn post(call: &CallContext, request: Arc<TaskRequest>) -> Result<TaskId, Error> {
    session(call).ask_mailbox(|reply| MailboxMsg::Send(request.clone(), tracing::Span::none(), reply)).await
}

/// Asks the mailbox for a report, and holds no slot meanwhile. Gives `None` if the call is cancelled first.
async fn await_report(
    call: &CallContext,
    message: impl Fn(Reply<TaskReport>) -> MailboxMsg,
) -> Result<Option<TaskReport>, Error> {
    let session = session(call);
    tokio::select! {
        biased;
        report = session.slot.away(session.ask_mailbox(message)) => report.map(Some),
        () = call.cancelled() => Ok(None),
    }
}

fn unwanted() -> Error {
    Error::new(ErrorCode::Cancelled, "the reply is no longer wanted").ran(true)
}

async fn report(call: &CallContext, task: TaskId) -> Result<TaskReport, Error> {
    await_report(call, |reply| MailboxMsg::Wait(task, reply)).await?.ok_or_else(unwanted)
}

async fn delegate(call: CallContext, task: Delegate) -> Result<Value, Error> {
    let request = task_request(&call, task)?;
    match await_report(&call, |reply| MailboxMsg::Delegate(request.clone(), reply)).await? {
        Some(report) => outcome::for_delegator(report, request.to()),
        None => {
            // The mail may still be on its way to the ledger, where the caller will look for it.
            post(&call, request).await?;
            Err(unwanted())
        }
    }
}

async fn start(call: CallContext, task: Delegate) -> Result<Started, Error> {
    Ok(Started { task: post(&call, task_request(&call, task)?).await? })
}

async fn read(call: CallContext, Read { task, offset }: Read) -> Result<Value, Error> {
    let text = json::plain(&outcome::for_delegator(report(&call, task.parse()?).await?, "its agent")?);
    let start = text.floor_char_boundary(offset.unwrap_or(0));
    // Escaping can make a byte six.
    let end = text.ceil_char_boundary(start + (call.max_result_bytes().saturating_sub(64) / 6).clamp(1, PAGE_BYTES));
    Ok(json!({ "text": text[start..end], "next_offset": (end < text.len()).then_some(end) }))
}

async fn wait(call: CallContext, About { task }: About) -> Result<Value, Error> {
    let task = task.parse()?;
    let TaskReport { outcome, result, error, usage, branch, compensations, .. } = report(&call, task).await?;
    let from = session(&call).env.query(RecipientOf(task)).await?;
    let mut report = json!({
        "task": task, "from": from, "outcome": outcome, "result": result, "error": error, "branch": branch, "usage": usage,
    });
    if !compensations.is_empty() {
        report["compensations"] = json!(compensations);
    }
    Ok(report)
}

async fn cancel(call: CallContext, About { task }: About) -> Result<Value, Error> {
    let task = task.parse()?;
    session(&call).ask_mailbox(|reply| MailboxMsg::Cancel(task, reply)).await?;
    Ok(json!({}))
}

async fn note(call: CallContext, Note { to, text }: Note) -> Result<Value, Error> {
    post(&call, request(&call, Kind::Note, to, &text.into(), TaskOptions::default())?).await?;
    Ok(json!({}))
}

async fn members(call: CallContext, Nothing {}: Nothing) -> Result<Vec<Member>, Error> {
    let session = session(&call);
    session.env.query(MembersFor(session.profile.id.key)).await
}

async fn spawn(call: CallContext, NewAgent { name, template, request_id }: NewAgent) -> Result<Spawned, Error> {
    let session = session(&call);
    let request = request_id.unwrap_or_else(|| name.clone());
    session.env.commit(Spawn { job: Some(session.job.clone()), name: name.parse()?, template, request }).await??;
    Ok(Spawned { name })
}
