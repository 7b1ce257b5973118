//! Keeping what a replay of a tree needs, within `limits.recording`.

use rhizo_schemas::TaskId;
use serde_json::Value;

pub use crate::tables::{EndedCall, Recorded};
use crate::{
    command::Command,
    defects::{Defect, planted},
    rules::json,
    tables::{Sql, Tx, mask_key},
};

/// Adds an entry to a tree's record. The same key again replaces it. A record that would pass its limit is dropped whole.
pub struct Record {
    root: TaskId,
    task: TaskId,
    key: String,
    entry: String,
}

impl Record {
    pub fn new(root: TaskId, task: TaskId, key: String, entry: &Recorded) -> Self {
        Self { root, task, key, entry: json::text(entry) }
    }

    /// Says what stands for a value that the ledger holds elsewhere, secrets and all.
    pub fn mask(root: TaskId, original: &Value, masked: Value) -> Self {
        Self::new(root, root, mask_key(original), &Recorded::Masked(masked))
    }
}

impl Command for Record {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        let Self { root, task, key, entry } = self;
        let Some(bytes) = tx.recorded_bytes(root)? else { return Ok(()) };
        if bytes.cast_unsigned() + entry.len() as u64 > tx.fleet().limits.recording {
            return tx.drop_recorded(root);
        }
        let key = if planted(Defect::RecordOverEarlierCall) { "" } else { &key };
        tx.store_recorded(root, task, key, &entry)
    }
}
