//! Stored mail.

use rhizo_schemas::{Digest, Envelope, Error, ErrorCode, MailId, PublicKey, Refusal, Signed, TaskId, Verified};

use super::{Db, Sql, Tx, sql::Json};
use crate::rules::admission::{Membership, Seen};

/// The refusal of what the ledger's signatures do not bear out.
pub(crate) fn damaged(what: String) -> Error {
    Error::new(ErrorCode::MailRejected, format!("{what}. The ledger was changed: run `rhizo audit verify`"))
}

impl Db<'_> {
    pub(crate) fn signed_mail(&self, seq: i64) -> Sql<Option<(MailId, Signed<Envelope>)>> {
        let row = self.first("SELECT id, bytes, signature FROM mail WHERE seq = ? AND forget_at IS NULL", &[&seq])?;
        Ok(row.map(|(id, bytes, signature)| (id, Signed::from_parts(bytes, signature))))
    }

    /// Whether this sender's mail of this id has arrived, whatever became of it.
    pub(crate) fn has_arrived(&self, id: MailId, sender: PublicKey) -> Sql<bool> {
        Ok(self.first::<bool>("SELECT 1 FROM mail WHERE id = ? AND sender = ?", &[&id, &sender])?.is_some())
    }

    /// The number of the newest mail.
    pub(crate) fn last_mail(&self) -> Sql<i64> {
        Ok(self.first("SELECT coalesce(max(seq), 0) FROM mail", &[])?.unwrap_or(0))
    }
}

impl Tx<'_> {
    pub(super) fn stored_since_start(&self, seq: i64) -> bool {
        seq > self.memory.last_mail_at_start
    }

    pub(crate) fn seen(&self, mail: &Verified<Envelope>) -> Sql<Seen> {
        let sql =
            "SELECT bytes = ?, iif(forget_at IS NULL, NULL, bytes), refusal FROM mail WHERE id = ? AND sender = ?";
        type Columns = (bool, Option<Digest>, Option<Json<Refusal>>);
        let bytes = &mail.signed().bytes;
        Ok(match self.first::<Columns>(sql, &[bytes, &mail.id, &mail.sender.key])? {
            None => Seen::Never,
            Some((is_same, hash, refusal)) if is_same || hash == Some(Digest::of(&[bytes])) => {
                Seen::Same(refusal.map(|refusal| refusal.0))
            }
            Some(_) => Seen::Other,
        })
    }

    /// Drops all trace of a task that has been answered, so that a copy of it counts as new.
    #[cfg(feature = "planted-defects")]
    pub(crate) fn forget_mail(&self, mail: &Envelope) -> Sql<()> {
        if mail.kind == rhizo_schemas::Kind::Task
            && self.run("DELETE FROM jobs WHERE task = ? AND NOT open", &[&mail.task])? > 0
        {
            self.memory.memo.jobs.forget(&mail.task);
            self.run("UPDATE mail SET id = zeroblob(16), sender = randomblob(32) WHERE id = ?", &[&mail.id])?;
        }
        Ok(())
    }

    pub(crate) fn store_mail(&self, mail: &Verified<Envelope>, refusal: Option<Refusal>) -> Sql<i64> {
        let sql = "INSERT INTO mail (id, sender, bytes, signature, refusal) VALUES (?, ?, ?, ?, ?)";
        self.insert(
            sql,
            &[&mail.id, &mail.sender.key, &mail.signed().bytes, &mail.signed().signature, &refusal.map(Json)],
        )
    }

    /// Reads back the mail that a row of this task names. Another task's is refused.
    pub(crate) fn mail_of(&self, task: TaskId, seq: i64) -> Sql<Result<Envelope, Error>> {
        Ok(match self.mail(seq)? {
            Ok(mail) if mail.task != task => Err(damaged(format!("task {task} names the mail of another task"))),
            read => read,
        })
    }

    /// The mail that opened a job, unless there is no such job or its mail is damaged.
    pub(crate) fn mail_of_job(&self, task: TaskId) -> Sql<Option<Envelope>> {
        let Some(job) = self.job(task)? else { return Ok(None) };
        Ok(self.mail_of(task, job.id.mail)?.ok())
    }

    /// Reads mail back. What was stored before this node started is verified again: the file may have been edited.
    pub(crate) fn mail(&self, seq: i64) -> Sql<Result<Envelope, Error>> {
        let Some((id, signed)) = self.signed_mail(seq)? else {
            return Ok(Err(damaged("a stored mail is missing".into())));
        };
        let envelope = if self.stored_since_start(seq) {
            signed.claim()
        } else {
            self.settings.verifier.verify(signed).map(|verified| Envelope::clone(&verified))
        };
        Ok(match envelope {
            Ok(envelope) if self.membership(envelope.sender)? != Membership::Unknown => Ok(envelope),
            other => {
                Err(damaged(format!("stored mail {id} is refused: {}", other.err().unwrap_or(Refusal::UnknownSender))))
            }
        })
    }
}
