//! What a Rust handler can do.

use std::{fmt, path::Path, sync::Arc};

use async_trait::async_trait;
use rhizo_ledger::{Job, rules::json};
use rhizo_schemas::{Error, ErrorCode, TaskId, Timestamp};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Delegation, Recipient, Sender, Task, TypeMap};
use crate::ports::Leased;

/// The run of a handler, as its [`Context`] sees it.
#[async_trait]
pub(crate) trait HandlerHost: Send + Sync {
    fn job(&self) -> &Job;
    fn agent(&self) -> &str;
    fn workspace(&self) -> Option<&Leased>;
    fn fleet_state(&self) -> &TypeMap;
    async fn cancelled(&self);
    /// Makes a call. `key` is the idempotency key that the handler has chosen for it.
    async fn call(self: Arc<Self>, key: Option<String>, operation: &str, input: Value) -> Result<Value, Error>;
}

/// A handler's view of its task, and its way to tools and other agents. Its agent's grants apply.
///
/// ```
/// use rhizo::{Agent, Context};
///
/// let editor = Agent::handler("editor", async |cx: Context, topic: String| {
///     let draft: String = cx.delegate("writer", topic).result().await?;
///     cx.send("operator", "The draft is in.").await?;
///     Ok(draft.trim().to_owned())
/// });
/// ```
#[derive(Clone)]
pub struct Context(Arc<dyn HandlerHost>);

impl Context {
    pub(crate) fn new(host: Arc<dyn HandlerHost>) -> Self {
        Self(host)
    }

    /// The task's id.
    pub fn task(&self) -> TaskId {
        self.0.job().task()
    }

    /// Who sent the task: `operator`, an agent's name, or `name@node`. The runtime vouches for this.
    pub fn from(&self) -> &str {
        &self.0.job().from
    }

    /// The name of this agent.
    pub fn agent(&self) -> &str {
        self.0.agent()
    }

    /// Whether this is a note, whose result goes nowhere.
    pub fn is_note(&self) -> bool {
        self.0.job().row.note
    }

    /// When the task runs out of time.
    pub fn deadline(&self) -> Timestamp {
        self.0.job().row.deadline
    }

    /// The task's worktree or fresh folder, unless it works in the mesh's own workspace.
    pub fn workspace(&self) -> Option<&Path> {
        self.0.workspace().map(|leased| leased.folder.as_path())
    }

    /// The application's value of this type, as given to [`Fleet::state`](crate::Fleet::state).
    pub fn state<T: Send + Sync + 'static>(&self) -> Result<Arc<T>, Error> {
        self.0.fleet_state().of_fleet()
    }

    /// Resolves when the task has ended elsewhere. The handler then has a second before it is dropped.
    pub async fn cancelled(&self) {
        self.0.cancelled().await;
    }

    /// Prepares a task for another agent.
    pub fn delegate<I: Serialize, R: Recipient<I>>(&self, to: R, input: I) -> Delegation<R::Output> {
        Delegation::new(Sender::Handler(self.clone()), to.into_name(), &input)
    }

    /// A handle on a task that this agent has sent.
    pub fn sent(&self, task: TaskId) -> Task {
        Task::new(Sender::Handler(self.clone()), task)
    }

    /// Sends a note, which gets no reply.
    pub async fn send(&self, to: &str, text: &str) -> Result<(), Error> {
        self.call_keyed(None, "mesh.send", json!({ "to": to, "text": text })).await.map(drop)
    }

    /// Calls an operation, such as `files.read` or one of the fleet's tools.
    pub async fn call<T: DeserializeOwned>(&self, operation: &str, input: impl Serialize) -> Result<T, Error> {
        let input = json::to_value(&input, ErrorCode::InvalidInput)?;
        json::from_value(self.call_keyed(None, operation, input).await?, ErrorCode::InvalidOutput, "the call's result")
    }

    pub(super) async fn call_keyed(&self, key: Option<String>, operation: &str, input: Value) -> Result<Value, Error> {
        self.0.clone().call(key, operation, input).await
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("agent", &self.agent()).field("task", &self.task()).finish_non_exhaustive()
    }
}
