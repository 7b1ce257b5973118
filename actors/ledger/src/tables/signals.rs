//! The signals that jobs were sent, and those that this node has sent.

use rhizo_schemas::{Digest, MailId, TaskId};

use super::{Sql, Tx};

impl Tx<'_> {
    pub(crate) fn store_signal(&self, task: TaskId, mail: i64, name: &str) -> Sql<()> {
        self.run("INSERT INTO signals (task, mail, name) VALUES (?, ?, ?)", &[&task, &mail, &name]).map(drop)
    }

    pub(crate) fn count_signals(&self, task: TaskId) -> Sql<u32> {
        Ok(self.first("SELECT count(*) FROM signals WHERE task = ?", &[&task])?.unwrap_or(0))
    }

    /// The mail of the signal that this wait has taken, or else of the earliest of this name that no wait has.
    pub(crate) fn signal_for(&self, task: TaskId, name: &str, wait: &str) -> Sql<Option<i64>> {
        let sql = "SELECT mail FROM signals WHERE task = ?1 AND name = ?2 AND coalesce(taken_by, ?3) = ?3
                   ORDER BY taken_by IS NULL, mail LIMIT 1";
        self.first(sql, &[&task, &name, &wait])
    }

    pub(crate) fn take_signal(&self, task: TaskId, mail: i64, wait: &str) -> Sql<()> {
        self.run("UPDATE signals SET taken_by = ? WHERE task = ? AND mail = ?", &[&wait, &task, &mail]).map(drop)
    }

    /// Frees the signal that a wait has taken, and returns whether there was one.
    pub(crate) fn free_signal(&self, task: TaskId, wait: &str) -> Sql<bool> {
        Ok(self.run("UPDATE signals SET taken_by = NULL WHERE task = ? AND taken_by = ?", &[&task, &wait])? > 0)
    }

    /// The fingerprint of the signal that was sent to a task under this key.
    pub(crate) fn sent_signal(&self, task: TaskId, key: &str) -> Sql<Option<Digest>> {
        self.first("SELECT fingerprint FROM sent_signals WHERE task = ? AND key = ?", &[&task, &key])
    }

    /// How many signals this node has sent to a task, and the id of the last one.
    pub(crate) fn last_sent_signal(&self, task: TaskId) -> Sql<Option<(u32, MailId)>> {
        self.first("SELECT number, mail_id FROM sent_signals WHERE task = ? ORDER BY number DESC LIMIT 1", &[&task])
    }

    pub(crate) fn store_sent_signal(&self, task: TaskId, key: &str, mail: MailId, fingerprint: Digest) -> Sql<()> {
        let sql = "INSERT INTO sent_signals (task, key, number, mail_id, fingerprint)
                   SELECT ?1, ?2, count(*) + 1, ?3, ?4 FROM sent_signals WHERE task = ?1";
        self.run(sql, &[&task, &key, &mail, &fingerprint]).map(drop)
    }
}
