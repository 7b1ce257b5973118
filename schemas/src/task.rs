//! How tasks are asked for, how they end, and what they cost.

use std::{
    fmt,
    ops::{Add, AddAssign},
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, Options, TaskId, text::clip};

/// All that a sender can ask for besides a task's input, whether in Rust, in a script or on the command line.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskOptions {
    /// The idempotency key that the sender has chosen.
    pub key: Option<String>,
    /// How long the task may take, within the deadline of whatever sends it.
    pub timeout: Option<Duration>,
    /// Whether to deny all that the task's tree would put to a person.
    pub never_asks: bool,
    /// The options that travel to the recipient, in the mail.
    pub mail: Options,
}

/// How a task ended. Every task gets exactly one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It has a result.
    Completed,
    /// It ended with an error, or ran past its deadline.
    Failed,
    /// Its sender or the operator withdrew it.
    Cancelled,
    /// Its recipient refused it, left, or could not be reached in time.
    Undeliverable,
}

impl Outcome {
    /// The word that JSON and the ledger use.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::Undeliverable => "undeliverable",
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// An ended task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TaskReport {
    /// The task.
    pub task: TaskId,
    /// How it ended.
    pub outcome: Outcome,
    /// Its result, or null unless it completed.
    pub result: Value,
    /// Why it did not complete.
    pub error: Option<Error>,
    /// What it and its descendants spent.
    pub usage: Usage,
    /// The git branch that holds its work, if it had a worktree.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<String>,
    /// How its compensations ended, in the order that they ran. A task that completes runs none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub compensations: Vec<Compensation>,
}

/// A call that was to undo a task's work, and how that call ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Compensation {
    /// What was to be called.
    pub operation: String,
    /// How the call ended.
    pub outcome: CompensationOutcome,
    /// Why the call did not complete.
    pub error: Option<Error>,
}

impl Compensation {
    /// Reports one compensation. Its error is shortened, since a reply may have to hold a thousand.
    pub fn new(operation: String, outcome: CompensationOutcome, error: Option<&Error>) -> Self {
        let shortened = |error: &Error| {
            let mut short = Error::new(error.code, clip(&error.message, 300).replace(char::is_control, " "));
            short.may_have_run = error.may_have_run;
            short
        };
        Self { operation, outcome, error: error.map(shortened) }
    }
}

/// How a compensation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CompensationOutcome {
    /// The call succeeded.
    Completed,
    /// The call failed at its last try, or ran out of time.
    Failed,
    /// The call was never made.
    Skipped,
}

impl TaskReport {
    /// Reports a result or an error.
    pub fn new(task: TaskId, outcome: Outcome, end: Result<Value, Error>, usage: Usage) -> Self {
        let (result, error) = match end {
            Ok(result) => (result, None),
            Err(error) => (Value::Null, Some(error)),
        };
        Self { task, outcome, result, error, usage, branch: None, compensations: Vec::new() }
    }

    /// The result, or the error.
    pub fn into_result(self) -> Result<Value, Error> {
        self.error.map_or(Ok(self.result), Err)
    }
}

/// Model use, as shown to users.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Usage {
    /// Tokens sent, less those read from a cache.
    pub input_tokens: u64,
    /// Tokens generated.
    pub output_tokens: u64,
    /// US dollars, or null where a price is unknown.
    pub cost_usd: Option<f64>,
    /// Where `cost_usd` is null: the dollars of the part whose prices are known, if there is such a part.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priced_usd: Option<f64>,
    /// Whether some of it is an outside agent's, or was never reported and counts as the most that it could have been.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub estimated: bool,
}

impl Default for Usage {
    fn default() -> Self {
        Spend::default().into()
    }
}

impl Usage {
    /// The dollars that are known to be spent: all of them, unless a price is unknown.
    pub fn known_usd(&self) -> f64 {
        self.cost_usd.or(self.priced_usd).unwrap_or(0.0)
    }

    fn set_dollars(&mut self, known_usd: f64, is_whole: bool) {
        self.cost_usd = if is_whole { Some(known_usd) } else { None };
        self.priced_usd = if !is_whole && known_usd > 0.0 { Some(known_usd) } else { None };
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
        self.set_dollars(self.known_usd() + more.known_usd(), self.cost_usd.is_some() && more.cost_usd.is_some());
        self.estimated = self.estimated || more.estimated;
    }
}

/// Model use, as counted: in integers, so that sums are exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spend {
    /// Model requests.
    pub requests: u64,
    /// Tokens sent, less those read from a cache.
    pub input_tokens: u64,
    /// Tokens generated.
    pub output_tokens: u64,
    /// Billionths of a US dollar.
    pub nano_usd: u64,
    /// Whether some of it had no price.
    pub unpriced: bool,
    /// Whether some of it is a reservation that no report replaced.
    pub estimated: bool,
}

impl Spend {
    /// Tokens that count against a limit.
    pub fn tokens(&self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }
}

impl AddAssign for Spend {
    fn add_assign(&mut self, other: Self) {
        self.requests = self.requests.saturating_add(other.requests);
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.nano_usd = self.nano_usd.saturating_add(other.nano_usd);
        self.unpriced = self.unpriced.max(other.unpriced);
        self.estimated = self.estimated.max(other.estimated);
    }
}

impl Add for Spend {
    type Output = Self;

    fn add(mut self, other: Self) -> Self {
        self += other;
        self
    }
}

impl From<Spend> for Usage {
    fn from(spend: Spend) -> Self {
        let Spend { input_tokens, output_tokens, estimated, .. } = spend;
        let mut usage = Self { input_tokens, output_tokens, cost_usd: None, priced_usd: None, estimated };
        usage.set_dollars(spend.nano_usd as f64 / 1e9, !spend.unpriced);
        usage
    }
}
