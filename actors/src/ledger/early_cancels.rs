//! Cancels that have overtaken their tasks.

use rhizo_schemas::{Envelope, NodeId, PublicKey, TaskId};

use super::{Sql, Tx};

impl Tx<'_> {
    /// `seq` is the number of the cancel's mail.
    pub(crate) fn store_early_cancel(&self, cancel: &Envelope, seq: i64) -> Sql<()> {
        let sql = "INSERT OR IGNORE INTO early_cancels (task, sender, node, mail, expires) VALUES (?, ?, ?, ?, ?)";
        self.run(sql, &[&cancel.task, &cancel.sender.key, &cancel.sender.node, &seq, &cancel.expires]).map(drop)
    }

    pub(crate) fn take_early_cancel(&self, task: TaskId, sender: PublicKey) -> Sql<bool> {
        Ok(self.run("DELETE FROM early_cancels WHERE task = ? AND sender = ?", &[&task, &sender])? > 0)
    }

    pub(crate) fn has_live_early_cancel(&self, task: TaskId, sender: PublicKey) -> Sql<bool> {
        let sql = "SELECT 1 FROM early_cancels WHERE task = ? AND sender = ? AND coalesce(expires > ?, 1)";
        Ok(self.first::<bool>(sql, &[&task, &sender, &self.now])?.is_some())
    }

    pub(crate) fn count_live_early_cancels(&self, node: NodeId) -> Sql<u32> {
        let sql = "SELECT count(*) FROM early_cancels WHERE node = ? AND expires > ?";
        Ok(self.first(sql, &[&node, &self.now])?.unwrap_or(0))
    }

    /// Deletes a node's expired early cancels with their mail. Call it after storing a mail, so that no number is used twice.
    pub(crate) fn delete_expired_early_cancels(&self, node: NodeId) -> Sql<()> {
        let mail = "DELETE FROM mail WHERE seq IN (SELECT mail FROM early_cancels WHERE node = ? AND expires <= ?)";
        self.run(mail, &[&node, &self.now])?;
        self.run("DELETE FROM early_cancels WHERE node = ? AND expires <= ?", &[&node, &self.now]).map(drop)
    }
}
