//! What a node's tasks are doing at this moment. None of it is stored.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{TaskId, text::clip};

const MAX_SUMMARY_BYTES: usize = 300;

/// The fields that say most about a call, in the order in which they are shown.
const TELLING_FIELDS: [&str; 10] =
    ["command", "argv", "pattern", "path", "url", "query", "question", "task", "handle", "code"];

/// What a node's tasks are doing at one moment. Secrets are masked in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Live {
    /// Which moment it is.
    pub version: LiveVersion,
    /// The tasks that have a response or a call under way.
    pub tasks: Vec<Doing>,
}

/// Names a moment of a running node. It changes with the event log, and with anything in [`Live`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LiveVersion {
    /// The number of the latest event.
    pub last_event: u64,
    /// How often a response or a call has begun, grown or ended.
    pub changes: u64,
}

impl Live {
    /// Describes a moment.
    pub fn new(version: LiveVersion, tasks: Vec<Doing>) -> Self {
        Self { version, tasks }
    }

    /// What one task is doing, if anything.
    pub fn of(&self, task: TaskId) -> Option<&Doing> {
        self.tasks.iter().find(|doing| doing.task == task)
    }
}

/// What one task has under way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Doing {
    /// The root of the task's tree.
    pub root: TaskId,
    /// The task.
    pub task: TaskId,
    /// The response that the task's model is writing.
    pub response: Option<OpenResponse>,
    /// The task's running calls and background processes, oldest first. Waits for other agents are not among them.
    pub calls: Vec<OpenCall>,
}

/// A response that a model has been asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenResponse {
    /// Tells this try from an earlier one that broke off.
    pub id: u64,
    /// The place that the response will have in its transcript.
    pub turn: u32,
    /// The response's words so far.
    pub text: String,
    /// Whether the model's latest piece was reasoning.
    pub is_thinking: bool,
}

/// A call that is running, or a process that a call has left in the background.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct OpenCall {
    /// Tells the call from the node's others.
    pub id: u64,
    /// What was called, such as `shell.run`.
    pub operation: String,
    /// The call's input in a few words, such as its command or its file.
    pub summary: String,
    /// The `id` of the transcript's call that this is, or whose script made it.
    pub model_call: Option<String>,
    /// What the call has printed, without colour codes. Of more than 8 KiB, the middle is cut and marked.
    pub output: String,
}

/// A call's input in a few words: its command, its file, or whom it addresses.
pub fn summary_of_input(input: &Value) -> String {
    let Value::Object(fields) = input else { return words(input) };
    let mut parts = Vec::new();
    if let Some(Value::String(to)) = fields.get("to") {
        parts.push(format!("{}:", clip(to, MAX_SUMMARY_BYTES)));
        parts.extend(fields.get("input").or(fields.get("text")).map(words));
    } else {
        parts.extend(TELLING_FIELDS.iter().filter_map(|name| fields.get(*name)).map(words));
    }
    if parts.is_empty() {
        parts.extend(fields.iter().take(4).map(|(name, value)| format!("{name}={}", words(value))));
    }
    clip(parts.join(" ").trim(), MAX_SUMMARY_BYTES).into_owned()
}

/// The start of a value. Its cost does not grow with the value, since every call pays it.
fn words(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => clip(text, MAX_SUMMARY_BYTES).into_owned(),
        Value::Array(items) => items.iter().take(32).map(flat_words).collect::<Vec<_>>().join(" "),
        Value::Object(fields) => {
            let shown = fields.iter().take(4).map(|(name, value)| format!("{name}={}", flat_words(value)));
            shown.collect::<Vec<_>>().join(" ")
        }
        Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}

fn flat_words(value: &Value) -> String {
    if value.is_array() || value.is_object() { "…".into() } else { words(value) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_summary_names_the_command_the_file_or_the_recipient() {
        for (input, summary) in [
            (json!({ "timeout_ms": 5, "command": "npm test" }), "npm test"),
            (json!({ "argv": ["git", "status"] }), "git status"),
            (json!({ "path": "src", "pattern": "fn main" }), "fn main src"),
            (json!({ "path": "a.txt", "text": "long" }), "a.txt"),
            (json!({ "to": "coder", "input": "Fix it" }), "coder: Fix it"),
            (json!({ "order": 7, "lines": [{ "a": 1 }] }), "order=7 lines=…"),
            (json!({}), ""),
        ] {
            assert_eq!(summary_of_input(&input), summary);
        }
        assert!(summary_of_input(&json!({ "command": "é".repeat(9000) })).len() <= MAX_SUMMARY_BYTES);
    }
}
