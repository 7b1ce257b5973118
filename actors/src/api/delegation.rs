//! Sending a task and getting its result, the same for the operator and for a handler.

use std::{sync::Arc, time::Duration};

use rhizo_schemas::{Error, ErrorCode, Kind, MailId, Options, TaskId, TaskReport, fleet::Dollars};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Context, Node, operator_key};
use crate::{
    actors::mailbox::MailboxMsg,
    calls::mesh::check_options,
    rules::{json, outcome},
    transitions::send::Letter,
};

const MAX_KEY_BYTES: usize = 256;

/// Who is sending.
#[derive(Clone)]
pub(super) enum Via {
    Operator(Node),
    Agent(Context),
}

/// A task that is yet to be sent.
#[must_use = "nothing is sent until `start` or `result` is awaited"]
pub struct Delegation {
    via: Via,
    to: String,
    input: Result<Value, Error>,
    options: Options,
    key: Option<String>,
    timeout: Option<Duration>,
    never_asks: bool,
}

impl Delegation {
    pub(super) fn new(via: Via, to: String, input: &impl Serialize, options: Options) -> Self {
        let input = json::to_value(input, ErrorCode::InvalidInput);
        Self { via, to, input, options, key: None, timeout: None, never_asks: false }
    }

    /// Makes it idempotent: the same key again joins that task, or gets its stored result.
    ///
    /// The same key with another input or recipient is a `KeyConflict`. A handler's keys last for its own task.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Sets its deadline, within the fleet's `timeout` and the deadline of the task that sends it.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Has the agent's model go on with the conversation of an earlier task from the same sender, which must have ended.
    pub fn continuing(mut self, earlier: TaskId) -> Self {
        self.options.continues = Some(earlier);
        self
    }

    /// The same, but cancels that task if it is still open.
    pub fn interrupting(mut self, earlier: TaskId) -> Self {
        self.options.interrupt = true;
        self.continuing(earlier)
    }

    /// Asks for a result that fits this JSON Schema. One that does not fails the task with `InvalidOutput`.
    pub fn schema(mut self, schema: Value) -> Self {
        self.options.schema = Some(schema);
        self
    }

    /// The most that it and its descendants may spend on models, within the limits of its root.
    ///
    /// On a root task it replaces the default of $10, and stays within a `cost_usd` that the fleet sets.
    pub fn budget_usd(mut self, dollars: f64) -> Self {
        self.options.nano_usd = Some(Dollars(dollars).nano());
        self
    }

    /// Has it work in the worktree or fresh folder of the sender's own task, or of one that the sender has sent.
    pub fn workspace_of(mut self, task: TaskId) -> Self {
        self.options.workspace = Some(task);
        self
    }

    /// Chooses its method. Only the operator can.
    #[doc(hidden)]
    pub fn method(mut self, name: String) -> Self {
        self.options.method = Some(name);
        self
    }

    /// Denies whatever its tree would put to a person, also after a restart. Only the operator can.
    #[doc(hidden)]
    pub fn never_asking(self, never_asks: bool) -> Self {
        Self { never_asks, ..self }
    }

    /// Sends it. When this returns, the task is on disk.
    pub async fn start(self) -> Result<Task, Error> {
        let via = self.via.clone();
        let started = self.send("mesh.start").await?;
        Ok(Task::new(via, json::plain(&started["task"]).parse()?))
    }

    /// A handler's goes through this operation. The operator's gives what `mesh.start` would.
    async fn send(self, operation: &str) -> Result<Value, Error> {
        let Self { via, to, input, options, key, timeout, never_asks } = self;
        let invalid = |message: &str| Err(Error::new(ErrorCode::InvalidInput, message).ran(false));
        if key.as_ref().is_some_and(|key| !(1..=MAX_KEY_BYTES).contains(&key.len())) {
            return invalid("an idempotency key must be 1 to 256 bytes long");
        }
        if timeout.is_some_and(|timeout| timeout < Duration::from_millis(1)) {
            return invalid("a timeout must be at least a millisecond");
        }
        check_options(&options)?;
        let (input, key) = (input?, key.as_deref().map(operator_key));
        match &via {
            Via::Operator(node) => {
                if node.0.draining.is_cancelled() {
                    return Err(
                        Error::new(ErrorCode::Stopped, "the mesh is shut down and takes no new tasks").ran(false)
                    );
                }
                let keyed = key.is_some();
                let key = key.unwrap_or_else(|| format!("any:{}", node.0.id(MailId::new)));
                let mut letter = Letter::new(None, key, Kind::Task, to, &input, options).within(timeout);
                letter.never_asks = never_asks;
                let letter = Arc::new(letter);
                let id = node.ask(|reply| MailboxMsg::Send(letter.clone(), reply)).await?;
                if keyed {
                    node.resume(id).await?;
                }
                Ok(json!({ "task": id }))
            }
            Via::Agent(context) => {
                let timeout_ms = timeout.map(|timeout| u64::try_from(timeout.as_millis()).unwrap_or(u64::MAX));
                let Options { continues, interrupt, schema, nano_usd, workspace, .. } = options;
                let mut asked = json!({ "to": to, "input": null, "timeout_ms": timeout_ms });
                asked["input"] = input;
                let budget = nano_usd.map(|nano| nano as f64 / 1e9);
                let more = [
                    ("continue", json!(continues)),
                    ("interrupt", json!(interrupt.then_some(true))),
                    ("schema", json!(schema)),
                    ("budget_usd", json!(budget)),
                    ("workspace", json!(workspace)),
                ];
                more.into_iter().filter(|(_, value)| !value.is_null()).for_each(|(key, value)| asked[key] = value);
                context.call_keyed(key, operation, asked).await
            }
        }
    }

    /// Sends it, and waits for its result. See [`Task::result`].
    pub async fn result<T: DeserializeOwned>(self) -> Result<T, Error> {
        match self.via {
            Via::Operator(_) => self.start().await?.result().await,
            Via::Agent(_) => typed(self.send("mesh.delegate").await?),
        }
    }
}

fn typed<T: DeserializeOwned>(result: Value) -> Result<T, Error> {
    json::from_value(result, ErrorCode::InvalidOutput, "the task's result").map_err(|error| error.ran(true))
}

/// A task that was sent. Dropping the handle does not cancel it.
#[derive(Clone)]
pub struct Task {
    via: Via,
    id: TaskId,
}

impl Task {
    pub(super) fn new(via: Via, id: TaskId) -> Self {
        Self { via, id }
    }

    /// Its id.
    pub fn id(&self) -> TaskId {
        self.id
    }

    /// Waits for its outcome. `Err` means that the waiting failed, not the task.
    pub async fn wait(&self) -> Result<TaskReport, Error> {
        self.report().await.map(|(report, _)| report)
    }

    /// Waits for its result.
    ///
    /// The operator gets a failed task's own error. A handler gets `TaskFailed` with that as the cause,
    /// except that a limit keeps its code.
    pub async fn result<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let value = match self.report().await? {
            (report, None) => report.into_result()?,
            (report, Some(from)) => outcome::for_delegator(report, &from)?,
        };
        typed(value)
    }

    /// Cancels it and all that it has delegated, unless it has ended.
    pub async fn cancel(&self) -> Result<(), Error> {
        match &self.via {
            Via::Operator(node) => node.ask(|reply| MailboxMsg::Cancel(self.id, reply)).await,
            Via::Agent(context) => context.call_keyed(None, "mesh.cancel", json!({ "task": self.id })).await.map(drop),
        }
    }

    /// The report and, for a handler, who gave it.
    async fn report(&self) -> Result<(TaskReport, Option<String>), Error> {
        match &self.via {
            Via::Operator(node) => Ok((node.ask(|reply| MailboxMsg::Wait(self.id, reply)).await?, None)),
            Via::Agent(context) => {
                let reply = context.call_keyed(None, "mesh.wait", json!({ "task": self.id })).await?;
                let from = json::plain(&reply["from"]);
                Ok((json::from_value(reply, ErrorCode::InvalidOutput, "the report")?, Some(from)))
            }
        }
    }
}

impl std::fmt::Debug for Task {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Task").field(&self.id).finish()
    }
}
