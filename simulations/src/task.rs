//! The tasks of a simulation.

use std::time::Duration;

use rhizo_schemas::Outcome;
use serde_json::Value;

/// A task that the operator sends in a simulation.
#[derive(Clone, Debug)]
#[must_use]
pub struct SimTask {
    pub(crate) to: String,
    pub(crate) input: Value,
    pub(crate) at: Duration,
    pub(crate) timeout: Option<Duration>,
    pub(crate) count: u32,
    pub(crate) result: Option<Value>,
    pub(crate) outcomes: Option<Vec<Outcome>>,
}

impl SimTask {
    /// A task for the agent `to`. It must complete in a run without random faults, and may end in any way in others.
    pub fn new(to: impl Into<String>, input: impl Into<Value>) -> Self {
        Self {
            to: to.into(),
            input: input.into(),
            at: Duration::ZERO,
            timeout: None,
            count: 1,
            result: None,
            outcomes: None,
        }
    }

    /// Sends it at this time instead of at once.
    pub fn at(self, at: Duration) -> Self {
        Self { at, ..self }
    }

    /// Gives it a deadline.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sends this many such tasks.
    pub fn count(self, count: u32) -> Self {
        Self { count, ..self }
    }

    /// What it must give whenever it completes.
    pub fn result(self, result: impl Into<Value>) -> Self {
        Self { result: Some(result.into()), ..self }
    }

    /// The only outcomes that it may have, with or without faults.
    pub fn outcomes(self, outcomes: impl IntoIterator<Item = Outcome>) -> Self {
        Self { outcomes: Some(outcomes.into_iter().collect()), ..self }
    }
}
