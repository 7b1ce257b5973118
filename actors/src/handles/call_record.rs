//! How a call ended, as the host is told.

use rhizo_schemas::{CallVerdict, Error, TaskId};
use serde_json::Value;

/// How one call ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CallRecord {
    /// The task that it was made for.
    pub task: TaskId,
    /// Who made it.
    pub agent: String,
    /// What was called.
    pub operation: String,
    /// Its result, if it succeeded.
    pub value: Option<Value>,
    /// That result in words, if the tool [renders](crate::Tool::render) it.
    pub rendering: Option<String>,
    /// Why it failed.
    pub error: Option<Error>,
    /// Whether it ran.
    pub verdict: CallVerdict,
}
