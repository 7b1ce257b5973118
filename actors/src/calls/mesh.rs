//! The `mesh` module. Its effects are all in the ledger, where the call's key makes each happen once.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use rhizo_schemas::{Error, ErrorCode, Kind, Options, TaskId, TaskReport, fleet::Dollars};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{CallContext, worktrees};
use crate::{
    Module, Tool,
    actors::mailbox::MailboxMsg,
    catalog::Schema,
    fleet::Nature,
    rules::{
        json::{self, object_schema},
        outcome,
    },
    transitions::{
        agents::{self, Spawn},
        directory,
        send::Letter,
    },
};

const MAX_SCHEMA_BYTES: u64 = 64 * 1024;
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
            "branch": { "type": ["string", "null"] },
            "error": { "anyOf": [record(json!({ "code": text, "message": text })), { "type": "null" }] },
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
        tools.into_iter().chain(worktrees::tools()).fold(Module::new("mesh"), Module::tool)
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
    let line = |member: &Value| format!("{}: {}", json::plain(&member["name"]), json::plain(&member["description"]));
    members.as_array().into_iter().flatten().map(line).collect::<Vec<_>>().join("\n")
}

impl CallContext {
    async fn post(
        &self,
        kind: Kind,
        to: String,
        input: &Value,
        options: Options,
        timeout_ms: Option<u64>,
    ) -> Result<TaskId, Error> {
        let letter = Letter::new(Some(self.work.job.clone()), self.key.clone(), kind, to, input, options);
        let letter = Arc::new(letter.within(timeout_ms.map(Duration::from_millis)));
        self.work.mailbox.ask(&self.work.env, |reply| MailboxMsg::Send(letter.clone(), reply)).await
    }

    async fn post_task(&self, task: Delegate) -> Result<TaskId, Error> {
        let Delegate { to, input, timeout_ms, schema, continues, interrupt, budget_usd, workspace } = task;
        // Small models fill in what they mean to leave out.
        let (schema, [continues, workspace]) =
            (schema.filter(|it| it != ""), [continues, workspace].map(|it| it.filter(|it| !it.is_empty())));
        let workspace = workspace.map(|task| self.named_task(&task)).transpose()?;
        let continues = continues.map(|task| task.parse()).transpose().map_err(|error: Error| error.ran(false))?;
        let nano_usd = budget_usd.map(|dollars| Dollars(dollars).nano());
        let options = Options {
            method: None,
            exec: false,
            continues,
            interrupt: interrupt == Some(true),
            schema,
            nano_usd,
            workspace,
        };
        check_options(&options)?;
        self.post(Kind::Task, to, &input, options, timeout_ms).await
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

/// Refuses what the recipient would, before anything is sent.
pub(crate) fn check_options(options: &Options) -> Result<(), Error> {
    let problem = match &options.schema {
        _ if options.interrupt && options.continues.is_none() => "`interrupt` needs `continue`".into(),
        Some(schema) if json::size(schema) > MAX_SCHEMA_BYTES => "the schema is over 64 KiB".into(),
        Some(schema) => match Schema::raw(schema.clone()).problem() {
            Some(problem) => format!("the schema {problem}"),
            None => return Ok(()),
        },
        None => return Ok(()),
    };
    Err(Error::new(ErrorCode::InvalidInput, problem).ran(false))
}

async fn delegate(context: CallContext, task: Delegate) -> Result<Value, Error> {
    let to = task.to.clone();
    outcome::for_delegator(context.report(context.post_task(task).await?).await?, &to)
}

async fn start(context: CallContext, task: Delegate) -> Result<Started, Error> {
    Ok(Started { task: context.post_task(task).await? })
}

async fn read(context: CallContext, Read { task, offset }: Read) -> Result<Value, Error> {
    let text = json::plain(&outcome::for_delegator(context.report(task.parse()?).await?, "its agent")?);
    let start = text.floor_char_boundary(offset.unwrap_or(0));
    // Escaping can make a byte six.
    let end = text.ceil_char_boundary(start + (context.room().saturating_sub(64) / 6).clamp(1, PAGE_BYTES));
    Ok(json!({ "text": text[start..end], "next_offset": (end < text.len()).then_some(end) }))
}

async fn wait(context: CallContext, About { task }: About) -> Result<Value, Error> {
    let task = task.parse()?;
    let report = context.report(task).await?;
    let from =
        context.work.env.read(move |tx| tx.delegation(task)?.map(|sent| tx.label(sent.recipient)).transpose()).await?;
    let TaskReport { outcome, result, error, usage, branch, .. } = report;
    Ok(
        json!({ "task": task, "from": from, "outcome": outcome, "result": result, "error": error, "branch": branch, "usage": usage }),
    )
}

async fn cancel(context: CallContext, About { task }: About) -> Result<Value, Error> {
    let task = task.parse()?;
    context.work.mailbox.ask(&context.work.env, |reply| MailboxMsg::Cancel(task, reply)).await?;
    Ok(json!({}))
}

async fn note(context: CallContext, Note { to, text }: Note) -> Result<Value, Error> {
    context.post(Kind::Note, to, &text.into(), Options::default(), None).await.map(|_| json!({}))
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
        None => Ok(Err(outcome::task_has_ended().ran(job.row.started))),
    });
    spawning.await.flatten().map(|()| Spawned { name })
}
