//! What an outside agent's adapter can do.

use std::{path::PathBuf, sync::Arc};

use async_trait::async_trait;
use rhizo_schemas::Error;
use serde_json::Value;

use super::Context;

/// The run of an outside agent, as its [`Assignment`] sees it.
#[async_trait]
pub(crate) trait AssignmentHost: Send + Sync {
    fn log(&self, text: &str);
    async fn confirm(&self, operation: &str, input: Value) -> Result<(), Error>;
    async fn execute(&self, source: String) -> (String, bool);
    fn keep(&self, memento: Value);
    fn report(&self, change: Box<dyn FnOnce(&mut Reported) + '_>);
}

/// One task, as an [`OutsideAgent`](crate::OutsideAgent) sees it. Clones are of the same run.
#[derive(Clone)]
pub struct Assignment {
    /// What the agent is told once in a conversation.
    pub instructions: String,
    /// The task, as its sender's words.
    pub task: String,
    /// The conversation that the task continues, as text.
    pub earlier: String,
    /// What the last run of that conversation left to go on with.
    pub memento: Value,
    /// The agent's `folder` within the workspace.
    pub folder: PathBuf,
    /// The agent's way to tools and other agents, under its own identity and grants.
    pub context: Context,
    pub(crate) host: Arc<dyn AssignmentHost>,
}

impl Assignment {
    /// Prepares a task from the agent, with options that are known already.
    pub fn delegate(&self, to: String, input: &Value, options: rhizo_schemas::TaskOptions) -> super::Delegation {
        super::Delegation::with_options(super::Sender::Handler(self.context.clone()), to, input, options)
    }

    /// Puts what the agent says or does into the log.
    pub fn log(&self, text: &str) {
        self.host.log(text);
    }

    /// Asks a person, through the one inbox. `Err` means no.
    pub async fn confirm(&self, operation: &str, input: Value) -> Result<(), Error> {
        self.host.confirm(operation, input).await
    }

    /// Runs a pass. Returns what a model would be shown of it, and whether it failed.
    pub async fn execute(&self, source: String) -> (String, bool) {
        self.host.execute(source).await
    }

    /// Stores the run's memento now, for a follow-up to a run that is cut off.
    pub fn keep(&self, memento: Value) {
        self.host.keep(memento);
    }

    /// Adds to what is known of the run. If it is cut off, it is charged the more of these dollars and its estimate.
    pub fn report(&self, change: impl FnOnce(&mut Reported)) {
        self.host.report(Box::new(change));
    }
}

/// What is known of a run so far.
#[derive(Clone, Debug, Default)]
pub struct Reported {
    /// Whether the program was given its task. Before that it has spent nothing.
    pub began: bool,
    /// Tokens sent, less those read from a cache, and tokens generated.
    pub tokens: Option<(u64, u64)>,
    /// US dollars.
    pub cost_usd: Option<f64>,
    /// What the program wanted to do, and was not permitted.
    pub denied: Vec<String>,
    /// What the program needs to go on with this conversation.
    pub memento: Value,
}
