//! A signal that is yet to be sent, the same for the operator and for a handler.

use std::fmt;

use futures_util::future::BoxFuture;
use rhizo_ledger::rules::admission::check_name;
use rhizo_schemas::{Error, TaskId};
use serde_json::{Value, json};

use super::{Naming, Sender};

/// A named value for an open task. Awaiting it sends it, and returns once it is on this node's disk.
///
/// A task that has ended gives `Undeliverable`.
///
/// ```
/// # async fn example(task: rhizo::Task) -> Result<(), rhizo::Error> {
/// task.signal("parcel", "arrived").key("event-5531").await?;
/// # Ok(()) }
/// ```
#[must_use = "nothing is sent until it is awaited"]
pub struct Signal {
    pub(super) sender: Sender,
    pub(super) task: TaskId,
    pub(super) name: String,
    pub(super) value: Result<Value, Error>,
    pub(super) key: Option<String>,
}

impl Signal {
    /// Makes the signal idempotent: the same key for the same task sends nothing more, also once the task has ended.
    ///
    /// The same key with another name or value is a `KeyConflict`.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    async fn send(self) -> Result<(), Error> {
        let Self { sender, task, name, value, key } = self;
        if let Some(key) = &key {
            check_name("an idempotency key", key)?;
        }
        match sender {
            Sender::Operator(node) => node.signal(task, name, value?, key).await,
            Sender::Handler(context) => {
                let naming = key.map_or(Naming::ByRequest, |key| Naming::Key(format!("signal:{task}:{key}")));
                let input = json!({ "task": task, "name": name, "value": value? });
                context.call_named(naming, "mesh.signal", input).await.map(drop)
            }
        }
    }
}

impl IntoFuture for Signal {
    type Output = Result<(), Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.send())
    }
}

impl fmt::Debug for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Signal").field("task", &self.task).field("name", &self.name).finish_non_exhaustive()
    }
}
