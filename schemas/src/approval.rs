//! Asking a person before a call runs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{TaskId, Timestamp, id::hex_id};

hex_id!(
    /// Names one approval, the same after a restart.
    ApprovalId,
    16
);

/// A call that waits for a person.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Approval {
    /// Its id.
    pub id: ApprovalId,
    /// When it was first asked.
    pub asked_at: Timestamp,
    /// The root of its tree of tasks.
    pub root: TaskId,
    /// The task that the call is made for.
    pub task: TaskId,
    /// The agents from the root down. The last one makes the call.
    pub chain: Vec<String>,
    /// What it calls.
    pub operation: String,
    /// Exactly what the operation will be given.
    pub input: Value,
}

impl Approval {
    /// Describes a call.
    #[doc(hidden)]
    pub fn new(
        id: ApprovalId,
        asked_at: Timestamp,
        (root, task): (TaskId, TaskId),
        chain: Vec<String>,
        operation: String,
        input: Value,
    ) -> Self {
        Self { id, asked_at, root, task, chain, operation, input }
    }
}

/// A person's answer to an [`Approval`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Decision {
    /// Run this one call.
    Allow,
    /// Do not run it.
    Deny,
}
