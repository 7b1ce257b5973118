//! What a model is writing, as its observers get it.

use rhizo_schemas::TaskId;
use tokio::sync::watch;

use super::registry::Entry;

/// What a task's model has written since its session began, without its reasoning.
pub(crate) type TextSoFar = Entry<TaskId, watch::Sender<Vec<DeltaKind>>>;

/// A piece of a response that a model is writing. It is never stored: the transcript gets the whole response.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Delta {
    /// The root of the task's tree.
    pub root: TaskId,
    /// The task that the response is for. A task has one response under way at a time.
    pub task: TaskId,
    /// The agent whose model writes it.
    pub agent: String,
    /// What has happened.
    pub kind: DeltaKind,
    /// How many deltas, of any task, the reader missed just before this one by falling behind.
    pub missed: u64,
}

/// What a [`Delta`] brings.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeltaKind {
    /// More of the response's text, with secrets masked.
    Text(String),
    /// More of the model's reasoning, with secrets masked.
    Reasoning(String),
    /// The response is whole, and is in the transcript.
    Ended,
    /// The response has broken off. What came of it counts for nothing, and it may begin again.
    Discarded,
}
