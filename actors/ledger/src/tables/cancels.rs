//! Stray cancels: those that found no open task. One that has overtaken its task still cancels it.

use rhizo_schemas::{Envelope, NodeId, PublicKey, TaskId};

use super::{Sql, Tx};

impl Tx<'_> {
    /// Returns false, and stores nothing, if that sender has one for that task already.
    pub(crate) fn store_stray_cancel(&self, cancel: &Envelope) -> Sql<bool> {
        let sql = "INSERT OR IGNORE INTO early_cancels (task, sender, node, expires) VALUES (?, ?, ?, ?)";
        Ok(self.run(sql, &[&cancel.task, &cancel.sender.key, &cancel.sender.node, &cancel.expires])? > 0)
    }

    pub(crate) fn take_early_cancel(&self, task: TaskId, sender: PublicKey) -> Sql<bool> {
        Ok(self.run("DELETE FROM early_cancels WHERE task = ? AND sender = ?", &[&task, &sender])? > 0)
    }

    /// How many of a node's have yet to expire.
    pub(crate) fn count_stray_cancels(&self, node: NodeId) -> Sql<u32> {
        let sql = "SELECT count(*) FROM early_cancels WHERE node = ? AND expires > ?";
        Ok(self.first(sql, &[&node, &self.now])?.unwrap_or(0))
    }
}
