//! Which calls count as changing the world.

use std::time::Duration;

use rhizo_actors::ports::CallSeen;
use rhizo_schemas::{TaskId, fleet::Access};
use serde_json::Value;

use crate::shell;

pub(crate) const HTTP_REQUEST: &str = "http.request";

/// A `read` grant is enough to call these, yet it is their input that says what they do.
const OPEN_ENDED: [&str; 3] = [shell::RUN, "shell.stdin", HTTP_REQUEST];

/// One execution of a tool that may change something. It happened, whatever its caller was told.
///
/// That is a tool that needs a `write` grant, any command or input to one, or a request that is no GET or HEAD.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Effect {
    /// The tool.
    pub operation: String,
    /// Its input.
    pub input: Value,
    /// Its idempotency key. A replay-safe tool can be executed twice under one.
    pub key: String,
    /// Who called it.
    pub agent: String,
    /// For which task.
    pub task: TaskId,
    /// When, from the start of the run.
    pub at: Duration,
}

impl Effect {
    pub(crate) fn new(call: &CallSeen, at: Duration) -> Self {
        let CallSeen { operation, input, key, agent, task, .. } = call.clone();
        Self { operation, input, key, agent, task, at }
    }
}

/// Whether any call of a tool that needs this grant can be an effect.
pub(crate) fn has_effects(operation: &str, access: Access) -> bool {
    access == Access::Write || OPEN_ENDED.contains(&operation)
}

pub(crate) fn is_effect(call: &CallSeen) -> bool {
    if call.operation == HTTP_REQUEST && call.access == Access::Read {
        let method = call.input["method"].as_str().unwrap_or("GET").to_uppercase();
        return method != "GET" && method != "HEAD";
    }
    has_effects(&call.operation, call.access)
}
