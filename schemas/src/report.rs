//! What the host is told of a pass and its calls.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorCode, text::clip};

/// What a pass did, besides its result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct PassReport {
    /// How it ended.
    pub status: PassStatus,
    /// Why it did not complete.
    pub error: Option<ErrorCode>,
    /// What it wrote to `console`, a line each.
    pub logs: Vec<String>,
    /// Its calls, in the order made. Of more than 200, those with effects and those that failed are kept.
    pub calls: Vec<CallSummary>,
    /// How many more calls it made.
    pub calls_omitted: u32,
}

/// How a pass ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PassStatus {
    /// It returned a result.
    #[default]
    Completed,
    /// It threw, or went over a limit other than time.
    Failed,
    /// It ran out of time, or its task ended.
    Interrupted,
    /// Rhizo failed it, through no fault of the script.
    Defect,
}

/// Whether a call was let through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CallVerdict {
    /// It ran, even if it then failed.
    Allow,
    /// It never ran.
    Deny,
}

/// One call, without its arguments.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct CallSummary {
    /// The operation.
    pub operation: String,
    /// Why it failed, or null if it succeeded.
    pub error: Option<ErrorCode>,
    /// Whether it ran.
    pub verdict: CallVerdict,
    /// Whether the operation may change something, unless its error says that it did not.
    pub effects: bool,
}

impl CallSummary {
    /// Summarises a call.
    pub fn new(operation: &str, error: Option<&Error>, verdict: CallVerdict, effects: bool) -> Self {
        let effects = effects && error.is_none_or(|error| error.may_have_run != Some(false));
        Self { operation: clip(operation, 200).into_owned(), error: error.map(|error| error.code), verdict, effects }
    }

    /// Whether it may have changed something.
    pub fn may_have_run(&self) -> bool {
        self.effects && self.verdict == CallVerdict::Allow
    }
}
