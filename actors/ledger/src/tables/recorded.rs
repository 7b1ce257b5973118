//! What is kept of a tree so that it can be replayed.

use rhizo_schemas::{
    Digest, TaskId, Timestamp,
    recording::{RecordedCall, ToolLabels},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Db, Json, Sql, Tx};

/// One entry of a tree's record.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Recorded {
    Call(Box<EndedCall>),
    /// What stands for an input, a result or a model's words that hold a secret.
    Masked(Value),
}

/// A call that has ended, with its secrets masked.
#[derive(Serialize, Deserialize)]
pub struct EndedCall {
    pub call: RecordedCall,
    /// A call of no tool has none.
    pub labels: Option<ToolLabels>,
    /// When the call began, and its number among those of its session.
    pub began: (Timestamp, u32),
    pub ended: Timestamp,
}

/// The key of the entry that masks a value.
pub(crate) fn mask_key(original: &Value) -> String {
    format!("mask:{}", Digest::of(&[original.to_string().as_bytes()]))
}

impl Db<'_> {
    /// How many bytes a tree has recorded, unless its record is not whole.
    pub(crate) fn recorded_bytes(&self, root: TaskId) -> Sql<Option<i64>> {
        self.first("SELECT recorded FROM roots WHERE task = ? AND recorded IS NOT NULL", &[&root])
    }

    pub(crate) fn recorded(&self, root: TaskId) -> Sql<Vec<(TaskId, String, Recorded)>> {
        let rows = self.all("SELECT task, key, entry FROM recorded WHERE root = ?", &[&root])?;
        Ok(rows.into_iter().map(|(task, key, Json(entry))| (task, key, entry)).collect())
    }
}

impl Tx<'_> {
    pub(crate) fn store_recorded(&self, root: TaskId, task: TaskId, key: &str, entry: &str) -> Sql<()> {
        let sql = "INSERT OR REPLACE INTO recorded (root, task, key, entry) VALUES (?, ?, ?, ?)";
        self.run(sql, &[&root, &task, &key, &entry])?;
        self.run("UPDATE roots SET recorded = recorded + ? WHERE task = ?", &[&(entry.len() as i64), &root]).map(drop)
    }

    /// Deletes a tree's record, and keeps no more of it.
    pub(crate) fn drop_recorded(&self, root: TaskId) -> Sql<()> {
        self.run("DELETE FROM recorded WHERE root = ?", &[&root])?;
        self.run("UPDATE roots SET recorded = NULL WHERE task = ?", &[&root]).map(drop)
    }
}
