//! Somebody else's code that is told of events, or checks calls.

use std::sync::Arc;

use async_trait::async_trait;
use rhizo_schemas::fleet::{Access, HookEvent};
use serde_json::Value;

use crate::handles::CallContext;

/// One of a fleet's hooks.
#[derive(Clone)]
pub struct Hook {
    /// The same for as long as its settings are. Notifications wait under it.
    pub id: String,
    /// What messages call it.
    pub label: String,
    /// What it is run for.
    pub on: HookEvent,
    /// The calls that it is run for: names, or `module.*`.
    pub operations: Vec<String>,
    /// Its command or URL.
    pub target: Arc<dyn HookTarget>,
}

impl Hook {
    pub(crate) fn covers(&self, operation: &str) -> bool {
        let matches = |pattern: &String| match pattern.strip_suffix('*') {
            Some(start) => operation.starts_with(start),
            None => pattern == operation,
        };
        self.operations.iter().any(matches)
    }
}

/// The call that a hook is run for.
pub struct HookedCall {
    /// Its task, agent and workspace.
    pub context: CallContext,
    /// What the agent may do to its workspace.
    pub access: Access,
}

/// What a hook has answered.
pub struct HookAnswer {
    /// How it failed, such as "exit code 2", unless it succeeded.
    pub failure: Option<String>,
    /// What it printed, or the body of its response.
    pub text: String,
}

/// Runs a hook.
#[async_trait]
pub trait HookTarget: Send + Sync {
    /// Gives it the event, and waits no longer than its timeout. The error says why there is no answer.
    async fn run(&self, event: &Value, call: Option<HookedCall>) -> Result<HookAnswer, String>;
}
