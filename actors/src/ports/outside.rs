//! A program that does a whole task by itself.

use async_trait::async_trait;
use rhizo_schemas::Error;

use crate::Assignment;

/// Starts a run for each task.
#[async_trait]
pub trait Outsider: Send + Sync {
    /// Returns its answer. Once the assignment is cancelled it has a second, and is then dropped with all that it started.
    async fn run(&self, assignment: &Assignment) -> Result<String, Error>;

    /// The keys that it is given, which are masked like the fleet's other secrets.
    fn secrets(&self) -> Vec<String> {
        Vec::new()
    }
}

/// What is known of a run so far.
#[derive(Clone, Debug, Default)]
pub struct Reported {
    /// Whether it was given its task. Before that it has spent nothing.
    pub began: bool,
    /// Tokens sent, less those read from a cache, and tokens generated.
    pub tokens: Option<(u64, u64)>,
    /// US dollars.
    pub cost_usd: Option<f64>,
    /// What the program needs to go on with this conversation.
    pub memento: serde_json::Value,
}
