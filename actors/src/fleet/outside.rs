//! A program that does a whole task by itself.

use async_trait::async_trait;
use rhizo_schemas::Error;

use crate::handles::Assignment;

/// Starts a run for each task.
#[async_trait]
pub trait OutsideAgent: Send + Sync {
    /// Returns its answer. Once the assignment is cancelled it has a second, and is then dropped with all that it started.
    async fn run(&self, assignment: &Assignment) -> Result<String, Error>;

    /// The keys that it is given, which are masked like the fleet's other secrets.
    fn secrets(&self) -> Vec<String> {
        Vec::new()
    }
}
