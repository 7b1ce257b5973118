//! Forgetting finished work, a batch at a time. A mail's id stays until it has expired, so no copy of it takes effect.

use std::{collections::BTreeSet, sync::Arc};

use rhizo_schemas::{Kind, TaskId, Timestamp};

use crate::{
    command::Command,
    defects::{Defect, planted},
    tables::{Sql, Tx, root_account, task_account},
};

/// Deletes the next trees in which nothing has happened since `before`.
///
/// Answers with how many tasks that was, and with the last root seen, if there was any.
pub struct PruneTrees {
    pub after: TaskId,
    pub before: Timestamp,
    pub keep: Arc<BTreeSet<TaskId>>,
}

impl Command for PruneTrees {
    type Answer = (u64, Option<TaskId>);

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        let roots = tx.roots_after(self.after)?;
        let mut pruned = 0;
        for &root in roots.iter().filter(|root| !self.keep.contains(root)) {
            if tx.last_heard_of(root)?.is_some_and(|at| at > self.before) || tx.first_open_job_under(root)?.is_some() {
                continue;
            }
            let tasks = tx.tasks_under(root)?;
            if is_any_live(tx, &tasks)? {
                continue;
            }
            for &task in &tasks {
                tx.delete_task(task, &task_account(task))?;
            }
            tx.delete_root(root, &root_account(root))?;
            pruned += tasks.len() as u64;
        }
        Ok((pruned, roots.last().copied()))
    }
}

fn is_any_live(tx: &Tx<'_>, tasks: &[TaskId]) -> Sql<bool> {
    for &task in tasks {
        let is_open = tx.delegation(task)?.is_some_and(|sent| sent.outcome.is_none());
        if is_open || tx.lease(task)?.is_some_and(|lease| lease.leased) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Prunes the next mails from before `before` whose tasks are gone. Answers with the last one seen, if there was any.
pub struct PruneMail {
    pub after: i64,
    pub before: Timestamp,
}

impl Command for PruneMail {
    type Answer = Option<i64>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Option<i64>> {
        let Self { after, before } = self;
        let numbers = tx.mail_after(after)?;
        for &seq in &numbers {
            let Some((hash, mail)) = tx.unpruned_mail(seq)? else { continue };
            let is_awaiting = mail.kind == Kind::Cancel && tx.has_early_cancel(mail.task)?;
            let is_kept = mail.id.made_at().min(mail.expires) > before || (is_awaiting && mail.expires > tx.now);
            if is_kept || tx.job(mail.task)?.is_some() || tx.delegation(mail.task)?.is_some() {
                continue;
            }
            if is_awaiting {
                tx.take_early_cancel(mail.task, mail.sender.key)?;
            }
            tx.prune_mail(seq, hash, if planted(Defect::ForgetPrunedMail) { tx.now } else { mail.expires })?;
        }
        let Some(&last) = numbers.last() else { return Ok(None) };
        tx.delete_expired_mail(after, last)?;
        Ok(Some(last))
    }
}

/// Deletes what belongs to no tree and is older than this.
pub struct PruneLeftovers(pub Timestamp);

impl Command for PruneLeftovers {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        tx.delete_leftovers(self.0)
    }
}
