//! A real task, with all that its models, tools and person answered, in the form that a simulation replays.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, ErrorCode, ModelResponse, Outcome, TaskId};

/// A task that has ended, with all that it delegated and all that the world answered. Secrets are masked.
///
/// It is JSON through `serde`. `Records::recording` makes one, and `Sim::replay` plays it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recording {
    #[doc(hidden)]
    pub task: RecordedTask,
    /// The tasks and notes under it, in the order that they were sent.
    #[doc(hidden)]
    #[serde(default)]
    pub delegated: Vec<RecordedTask>,
    /// The labels of the tools that were called, by name.
    #[doc(hidden)]
    #[serde(default)]
    pub tools: BTreeMap<String, ToolLabels>,
}

/// One task or note of a [`Recording`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordedTask {
    /// The id that it had.
    pub id: TaskId,
    /// Who worked on it.
    pub agent: String,
    /// Its input.
    pub input: Value,
    /// The task in whose workspace it was asked to work.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workspace: Option<TaskId>,
    /// The task that it was asked to go on from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub continues: Option<TaskId>,
    /// What its result had to fit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema: Option<Value>,
    /// How it ended.
    pub outcome: Outcome,
    /// What it gave, if it completed.
    #[serde(default)]
    pub result: Value,
    /// Why it did not complete.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<ErrorCode>,
    /// The milliseconds from its sending to its end.
    pub ms: u64,
    /// What its model or its outside agent said, a turn each.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub responses: Vec<ModelResponse>,
    /// The waits of its model that a note from the operator ended.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steered: Vec<SteeredWait>,
    /// Its calls in the order that they began, without those that [run live](runs_live) and succeeded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<RecordedCall>,
}

impl RecordedTask {
    /// Whether something else ended the task, at whatever step it had got to.
    pub fn was_cut_off(&self) -> bool {
        matches!(self.outcome, Outcome::Cancelled | Outcome::Undeliverable)
            || self.error == Some(ErrorCode::DeadlineExceeded)
    }
}

/// When the operator's note came. Its text is not kept, since a recorded model says the same whatever it reads.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SteeredWait {
    /// The place of the response whose calls were waiting.
    pub turn: usize,
    /// The milliseconds from that response to the note.
    pub ms: u64,
}

/// One call, and its answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordedCall {
    /// Such as `files.read`.
    pub operation: String,
    /// A call without one matches any input.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input: Option<Value>,
    /// What it gave, unless it has an error.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub result: Value,
    /// Why it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
    /// The milliseconds that its tool took. For `mesh.receive` they count from the sending of its task.
    #[serde(default)]
    pub ms: u64,
    /// Whether it began beside another call of its task, so that its place among them says nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub overlaps: bool,
}

/// What a tool that exists only in a recording is labelled.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ToolLabels {
    /// Whether a `read` grant is enough.
    pub read_only: bool,
    /// Whether it may be started again after a crash.
    pub replay_safe: bool,
    /// Whether a person must allow each call.
    pub confirm: bool,
}

/// Whether a replay really makes this call. What such a call gives follows from the recording's other tasks.
pub fn runs_live(operation: &str) -> bool {
    let recorded = ["diff", "discard", "merge", "receive", "signal"];
    operation.strip_prefix("mesh.").is_some_and(|name| !recorded.contains(&name))
}
