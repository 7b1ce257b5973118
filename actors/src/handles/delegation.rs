//! A task that is yet to be sent, the same for the operator and for a handler.

use std::{fmt, marker::PhantomData, time::Duration};

use futures_util::future::BoxFuture;
use rhizo_ledger::rules::{admission::check_name, json};
use rhizo_schemas::{Error, ErrorCode, Options, TaskId, TaskOptions, fleet::Dollars};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Context, Naming, Sender, StepOptions, Task, task::typed};
use crate::schema::Schema;

const MAX_SCHEMA_BYTES: u64 = 64 * 1024;

/// A task that is yet to be sent. Awaiting it sends it and gives its result, which is an `O`.
///
/// ```
/// # use std::time::Duration;
/// # async fn example(mesh: rhizo::Mesh) -> Result<(), rhizo::Error> {
/// let json = mesh.delegate("writer", "tides").await?;
/// let text: String = mesh.delegate("writer", "tides").key("essay-7").timeout(Duration::from_secs(60)).result().await?;
/// # Ok(()) }
/// ```
#[must_use = "nothing is sent until it is awaited"]
pub struct Delegation<O = Value> {
    sender: Sender,
    to: String,
    input: Result<Value, Error>,
    options: TaskOptions,
    step: Option<StepOptions>,
    output: PhantomData<fn() -> O>,
}

impl<O> Delegation<O> {
    pub(crate) fn new(sender: Sender, to: String, input: &impl Serialize) -> Self {
        Self::with_options(sender, to, input, TaskOptions::default())
    }

    pub(crate) fn with_options(sender: Sender, to: String, input: &impl Serialize, options: TaskOptions) -> Self {
        Self {
            sender,
            to,
            input: json::to_value(input, ErrorCode::InvalidInput),
            options,
            step: None,
            output: PhantomData,
        }
    }

    pub(super) fn in_step(self, step: StepOptions) -> Self {
        Self { step: Some(step), ..self }
    }

    /// Makes the task idempotent: the same key again joins that task, or gets its stored result.
    ///
    /// The same key with another input or recipient is a `KeyConflict`. A handler's keys last for its own task.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.options.key = Some(key.into());
        self
    }

    /// Puts the task into the keyed session of this key, such as a customer's id.
    ///
    /// The tasks that one sender gives one agent under one key run one at a time, in order, also while they wait. They
    /// share [state](crate::SessionState), and for a model they are one conversation.
    pub fn session(mut self, key: impl Into<String>) -> Self {
        self.options.mail.session = Some(key.into());
        self
    }

    /// Sets the task's deadline, within that of the task that sends it. More than the fleet's `timeout` is refused.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// Has the agent's model go on with the conversation of an earlier task from the same sender, which must have ended.
    pub fn continuing(mut self, earlier: TaskId) -> Self {
        self.options.mail.continues = Some(earlier);
        self
    }

    /// Goes on with the conversation of an earlier task, and cancels that task if it is still open.
    pub fn interrupting(mut self, earlier: TaskId) -> Self {
        self.options.mail.interrupt = true;
        self.continuing(earlier)
    }

    /// Asks for a result that fits this JSON Schema. One that does not fails the task with `InvalidOutput`.
    pub fn schema(mut self, schema: Value) -> Self {
        self.options.mail.schema = Some(schema);
        self
    }

    /// Sets the most that the task and its descendants may spend on models, within the limits of its root.
    ///
    /// On a root task it replaces the default of $10, and stays within a `cost_usd` that the fleet sets.
    pub fn budget_usd(mut self, dollars: f64) -> Self {
        self.options.mail.nano_usd = Some(Dollars(dollars).nano());
        self
    }

    /// Has the task work in the worktree or fresh folder of the sender's own task, or of one that the sender has sent.
    pub fn workspace_of(mut self, task: TaskId) -> Self {
        self.options.mail.workspace = Some(task);
        self
    }

    /// Has the task run under this method, an extension of the project, in place of its agent's. A handler cannot.
    pub fn method(mut self, name: impl Into<String>) -> Self {
        self.options.mail.method = Some(name.into());
        self
    }

    /// Denies whatever the task's tree would put to a person, also after a restart. A handler cannot.
    pub fn never_asking(mut self) -> Self {
        self.options.never_asks = true;
        self
    }

    /// Sends the task. When this returns, the task is on disk.
    pub async fn start(self) -> Result<Task, Error> {
        check_options(&self.options)?;
        let id = match &self.sender {
            Sender::Operator(node) => node.send(self.to, self.input?, self.options).await?,
            Sender::Handler(context) => {
                let started = call(context, "mesh.start", self.to, self.input?, self.options, self.step).await?;
                json::plain(&started["task"]).parse()?
            }
        };
        Ok(Task::new(self.sender, id))
    }

    /// Sends the task, and waits for its result as a `T`. See [`Task::result`].
    pub async fn result<T: DeserializeOwned>(self) -> Result<T, Error> {
        let Sender::Handler(context) = &self.sender else { return self.start().await?.result().await };
        check_options(&self.options)?;
        typed(call(context, "mesh.delegate", self.to, self.input?, self.options, self.step).await?)
    }
}

impl<O: DeserializeOwned + 'static> IntoFuture for Delegation<O> {
    type Output = Result<O, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.result())
    }
}

impl<O> fmt::Debug for Delegation<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delegation").field("to", &self.to).field("options", &self.options).finish_non_exhaustive()
    }
}

/// Sends a handler's task as a script would. The call's input names it in the handler's record, so its form must stay.
async fn call(
    context: &Context,
    operation: &str,
    to: String,
    input: Value,
    options: TaskOptions,
    step: Option<StepOptions>,
) -> Result<Value, Error> {
    let TaskOptions { key, timeout, never_asks, mail } = options;
    if never_asks || mail.method.is_some() {
        let message = "only the operator can choose a task's method, or have it never ask";
        return Err(Error::new(ErrorCode::Denied, message).ran(false));
    }
    let timeout_ms = timeout.map(millis);
    let mut asked = json!({ "to": to, "input": null, "timeout_ms": timeout_ms });
    asked["input"] = input;
    if let Some(earlier) = mail.continues {
        asked["continue"] = json!(earlier);
    }
    if mail.interrupt {
        asked["interrupt"] = true.into();
    }
    if let Some(schema) = mail.schema {
        asked["schema"] = schema;
    }
    if let Some(nano_usd) = mail.nano_usd {
        asked["budget_usd"] = json!(nano_usd as f64 / 1e9);
    }
    if let Some(task) = mail.workspace {
        asked["workspace"] = json!(task);
    }
    if let Some(session) = mail.session {
        asked["session"] = session.into();
    }
    let naming = match (step, key) {
        (None, None) => Naming::ByRequest,
        (None, Some(key)) => Naming::Key(format!("id:{key}")),
        (Some(step), None) => Naming::Step(step),
        (Some(_), Some(_)) => {
            return Err(
                Error::new(ErrorCode::InvalidInput, "a step's name is its key, so it takes no other").ran(false)
            );
        }
    };
    context.call_named(naming, operation, asked).await
}

pub(super) fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Refuses what the recipient would, before anything is sent.
pub(crate) fn check_options(options: &TaskOptions) -> Result<(), Error> {
    let invalid = |problem: &str| Err(Error::new(ErrorCode::InvalidInput, problem).ran(false));
    let Options { interrupt, continues, schema, session, .. } = &options.mail;
    if let Some(key) = &options.key {
        check_name("an idempotency key", key)?;
    }
    if let Some(key) = session {
        check_name("a session's key", key)?;
        if continues.is_some() {
            return invalid(
                "a task in a `session` goes on with that session's conversation, so it takes no `continue`",
            );
        }
    }
    if options.timeout.is_some_and(|timeout| timeout < Duration::from_millis(1)) {
        return invalid("a timeout must be at least a millisecond");
    }
    if *interrupt && continues.is_none() {
        return invalid("`interrupt` needs `continue`");
    }
    let Some(schema) = schema else { return Ok(()) };
    if json::size(schema) > MAX_SCHEMA_BYTES {
        return invalid("the schema is over 64 KiB");
    }
    match Schema::raw(schema.clone()).problem() {
        Some(problem) => invalid(&format!("the schema {problem}")),
        None => Ok(()),
    }
}
