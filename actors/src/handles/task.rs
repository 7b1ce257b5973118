//! A task that was sent, the same for the operator and for a handler.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use rhizo_ledger::rules::{json, outcome};
use rhizo_schemas::{Error, ErrorCode, TaskId, TaskOptions, TaskReport};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Context, Naming, Signal};

/// A node, as the operator's tasks see it.
#[async_trait]
pub(crate) trait Operator: Send + Sync {
    async fn send(&self, to: String, input: Value, options: TaskOptions) -> Result<TaskId, Error>;
    async fn wait(&self, task: TaskId) -> Result<TaskReport, Error>;
    async fn cancel(&self, task: TaskId) -> Result<(), Error>;
    async fn signal(&self, task: TaskId, name: String, value: Value, key: Option<String>) -> Result<(), Error>;
}

/// Who sends a task. A handler goes through the `mesh` module, and so under its agent's grants.
#[derive(Clone)]
pub(crate) enum Sender {
    Operator(Arc<dyn Operator>),
    Handler(Context),
}

/// A task that was sent. Dropping the handle does not cancel it.
///
/// ```
/// # async fn example(mesh: rhizo::Mesh) -> Result<(), rhizo::Error> {
/// let task = mesh.delegate("writer", "tides").start().await?;
/// println!("task {} is on disk", task.id());
/// let report = task.wait().await?;
/// println!("it is {}, and took {} tokens", report.outcome, report.usage.output_tokens);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Task {
    sender: Sender,
    id: TaskId,
}

impl Task {
    pub(crate) fn new(sender: Sender, id: TaskId) -> Self {
        Self { sender, id }
    }

    /// The task's id.
    pub fn id(&self) -> TaskId {
        self.id
    }

    /// Waits for the task's outcome. `Err` means that the waiting failed, not the task.
    pub async fn wait(&self) -> Result<TaskReport, Error> {
        match &self.sender {
            Sender::Operator(node) => node.wait(self.id).await,
            Sender::Handler(context) => Ok(self.reply(context).await?.1),
        }
    }

    /// Waits for the task's result.
    ///
    /// The operator gets a failed task's own error. A handler gets `TaskFailed` with that as the cause,
    /// except that a limit keeps its code.
    pub async fn result<T: DeserializeOwned>(&self) -> Result<T, Error> {
        match &self.sender {
            Sender::Operator(node) => typed(node.wait(self.id).await?.into_result()?),
            Sender::Handler(context) => {
                let (from, report) = self.reply(context).await?;
                typed(outcome::for_delegator(report, &from)?)
            }
        }
    }

    /// Cancels the task and all that it has delegated, unless it has ended.
    pub async fn cancel(&self) -> Result<(), Error> {
        match &self.sender {
            Sender::Operator(node) => node.cancel(self.id).await,
            Sender::Handler(context) => {
                context.call_named(Naming::ByRequest, "mesh.cancel", json!({ "task": self.id })).await.map(drop)
            }
        }
    }

    /// Prepares a named value for the task, which takes it with [`Context::receive`] or `mesh.receive`.
    pub fn signal(&self, name: impl Into<String>, value: impl Serialize) -> Signal {
        let value = json::to_value(&value, ErrorCode::InvalidInput);
        Signal { sender: self.sender.clone(), task: self.id, name: name.into(), value, key: None }
    }

    /// Who has replied to a handler, and the report.
    async fn reply(&self, context: &Context) -> Result<(String, TaskReport), Error> {
        let reply = context.call_named(Naming::ByRequest, "mesh.wait", json!({ "task": self.id })).await?;
        let from = json::plain(&reply["from"]);
        Ok((from, json::from_value(reply, ErrorCode::InvalidOutput, "the report")?))
    }
}

pub(super) fn typed<T: DeserializeOwned>(result: Value) -> Result<T, Error> {
    json::from_value(result, ErrorCode::InvalidOutput, "the task's result").map_err(|error| error.ran(true))
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Task").field(&self.id).finish()
    }
}
