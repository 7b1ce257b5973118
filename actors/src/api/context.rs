//! What a Rust handler can do.

use std::{path::Path, sync::Arc};

use rhizo_schemas::{Error, ErrorCode, Options, TaskId, Timestamp};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Delegation, Task, delegation::Via};
use crate::{calls::Work, executors::handler::Calls, rules::json};

/// A handler's view of its task, and its way to tools and other agents. Its agent's grants apply.
#[derive(Clone)]
pub struct Context {
    work: Arc<Work>,
    calls: Arc<Calls>,
}

impl Context {
    pub(crate) fn new(work: Arc<Work>, calls: Arc<Calls>) -> Self {
        Self { work, calls }
    }

    /// The task's id.
    pub fn task(&self) -> TaskId {
        self.work.job.task()
    }

    /// Who sent it: `operator`, an agent's name, or `name@node`. The runtime vouches for this.
    pub fn from(&self) -> &str {
        &self.work.job.from
    }

    /// The name of this agent.
    pub fn agent(&self) -> &str {
        self.work.profile.name.as_str()
    }

    /// Whether this is a note, whose result goes nowhere.
    pub fn is_note(&self) -> bool {
        self.work.job.row.note
    }

    /// When the task runs out of time.
    pub fn deadline(&self) -> Timestamp {
        self.work.job.row.deadline
    }

    /// Its worktree or fresh folder, unless it works in the mesh's own workspace.
    pub fn workspace(&self) -> Option<&Path> {
        self.work.leased.get().map(|leased| leased.folder.as_path())
    }

    /// Resolves when the task has ended elsewhere. The handler then has a second before it is dropped.
    pub async fn cancelled(&self) {
        self.work.cancelled.cancelled().await;
    }

    /// Prepares a task for another agent.
    pub fn delegate(&self, to: impl Into<String>, input: impl Serialize) -> Delegation {
        Delegation::new(Via::Agent(self.clone()), to.into(), &input, Options::default())
    }

    /// A handle on a task that this agent has sent.
    #[doc(hidden)]
    pub fn sent(&self, task: TaskId) -> Task {
        Task::new(Via::Agent(self.clone()), task)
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
        self.calls.make(key, operation, input).await
    }
}
