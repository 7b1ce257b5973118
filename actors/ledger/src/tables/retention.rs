//! Deleting finished work.

use rhizo_schemas::{Digest, Envelope, MailId, TaskId, Timestamp};

use super::{Sql, Tx};

/// Keeps one commit short, so that the node goes on working.
const BATCH: u32 = 256;

impl Tx<'_> {
    /// The next roots after this one.
    pub(crate) fn roots_after(&self, after: TaskId) -> Sql<Vec<TaskId>> {
        self.all("SELECT task FROM roots WHERE task > ? ORDER BY task LIMIT ?", &[&after, &BATCH])
    }

    pub(crate) fn last_heard_of(&self, root: TaskId) -> Sql<Option<Timestamp>> {
        self.first("SELECT at FROM events WHERE root = ? ORDER BY seq DESC LIMIT 1", &[&root])
    }

    pub(crate) fn tasks_under(&self, root: TaskId) -> Sql<Vec<TaskId>> {
        self.all("SELECT DISTINCT task FROM events WHERE root = ?", &[&root])
    }

    /// Deletes all of a task but its mail. `account` names what it could spend.
    pub(crate) fn delete_task(&self, task: TaskId, account: &str) -> Sql<()> {
        if let Some(job) = self.job(task)? {
            self.prune_transcript(job.session)?;
        }
        for sql in [
            "DELETE FROM jobs WHERE task = ?",
            "DELETE FROM delegations WHERE task = ?",
            "DELETE FROM allowances WHERE origin = ?",
            "DELETE FROM workspaces WHERE task = ?",
            "DELETE FROM loans WHERE task = ?",
            "DELETE FROM sent_signals WHERE task = ?",
            "DELETE FROM held_jobs WHERE task = ?",
        ] {
            self.run(sql, &[&task])?;
        }
        self.memory.memo.jobs.forget(&task);
        self.memory.memo.delegations.forget(&task);
        self.forget_conversations_files(task)?;
        self.run("DELETE FROM accounts WHERE name = ?", &[&account])?;
        self.run("DELETE FROM lent WHERE account = ?", &[&account]).map(drop)
    }

    pub(crate) fn delete_root(&self, root: TaskId, account: &str) -> Sql<()> {
        self.memory.memo.accounts.forget(&root);
        for sql in [
            "DELETE FROM events WHERE root = ?",
            "DELETE FROM unattended WHERE root = ?",
            "DELETE FROM denials WHERE root = ?",
            "DELETE FROM approvals WHERE task = x'' AND unhex(request ->> 'root') = ?",
            "DELETE FROM recorded WHERE root = ?",
            "DELETE FROM roots WHERE task = ?",
        ] {
            self.run(sql, &[&root])?;
        }
        self.run("DELETE FROM lent WHERE account = ?", &[&account]).map(drop)
    }

    /// The numbers of the next mails. The newest is left out, so that no number is used twice.
    pub(crate) fn mail_after(&self, after: i64) -> Sql<Vec<i64>> {
        let sql = "SELECT seq FROM mail WHERE seq > ? AND seq < (SELECT max(seq) FROM mail) ORDER BY seq LIMIT ?";
        self.all(sql, &[&after, &BATCH])
    }

    /// A mail's hash and what it claims, unless it is pruned or damaged.
    pub(crate) fn unpruned_mail(&self, seq: i64) -> Sql<Option<(Digest, Envelope)>> {
        Ok(self.signed_mail(seq)?.and_then(|(_, signed)| Some((Digest::of(&[&signed.bytes]), signed.claim().ok()?))))
    }

    pub(crate) fn has_early_cancel(&self, task: TaskId) -> Sql<bool> {
        Ok(self.first::<bool>("SELECT 1 FROM early_cancels WHERE task = ?", &[&task])?.is_some())
    }

    /// Keeps only what tells a copy of it from new mail.
    pub(crate) fn prune_mail(&self, seq: i64, hash: Digest, forget_at: Timestamp) -> Sql<()> {
        self.run("UPDATE mail SET bytes = ?, signature = x'', forget_at = ? WHERE seq = ?", &[&hash, &forget_at, &seq])
            .map(drop)
    }

    pub(crate) fn delete_expired_mail(&self, first: i64, last: i64) -> Sql<()> {
        let remember = "INSERT INTO forgotten (sender, id, expires) SELECT sender, max(id), max(forget_at) FROM mail
                        WHERE seq BETWEEN ? AND ? AND forget_at <= ? GROUP BY sender
                        ON CONFLICT DO UPDATE SET id = max(id, excluded.id), expires = max(expires, excluded.expires)";
        self.run(remember, &[&first, &last, &self.now])?;
        self.run("DELETE FROM mail WHERE seq BETWEEN ? AND ? AND forget_at <= ?", &[&first, &last, &self.now]).map(drop)
    }

    /// Deletes old events of no tree, the merged places of deleted tasks, and old keys that nobody chose.
    ///
    /// The operator's own keys stay for good.
    pub(crate) fn delete_leftovers(&self, before: Timestamp) -> Sql<()> {
        self.run("DELETE FROM events WHERE root IS NULL AND at <= ?", &[&before])?;
        let merged = "DELETE FROM workspaces WHERE place ->> 'merged_by' IS NOT NULL
                      AND NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.task = unhex(place ->> 'merged_by'))";
        self.run(merged, &[])?;
        let sql = "DELETE FROM requests WHERE scope = x'' AND key BETWEEN 'any:' AND ? AND task NOT IN (SELECT task FROM roots)";
        self.run(sql, &[&format!("any:{}", MailId::new(before, [0xff; 10]))]).map(drop)
    }
}
