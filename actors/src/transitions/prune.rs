//! Forgetting finished work, a batch at a time. A mail's id stays until it has expired, so no copy of it takes effect.

use std::collections::BTreeSet;

use rhizo_schemas::{Kind, TaskId, Timestamp};

use super::spend::{root_account, task_account};
use crate::{
    defects::{Defect, planted},
    ledger::{Sql, Tx},
};

/// Deletes the next trees in which nothing has happened since `before`. Returns how many tasks, and the last root seen.
pub(crate) fn trees(
    tx: &Tx<'_>,
    after: TaskId,
    before: Timestamp,
    keep: &BTreeSet<TaskId>,
) -> Sql<(u64, Option<TaskId>)> {
    let (roots, mut pruned) = (tx.roots_after(after)?, 0);
    for &root in roots.iter().filter(|root| !keep.contains(root)) {
        if tx.last_heard_of(root)?.is_some_and(|at| at > before) || tx.first_open_job_under(root)?.is_some() {
            continue;
        }
        let tasks = tx.tasks_under(root)?;
        if tasks.iter().try_fold(false, |found, task| Sql::Ok(found || is_live(tx, *task)?))? {
            continue;
        }
        tasks.iter().try_for_each(|task| tx.delete_task(*task, &task_account(*task)))?;
        tx.delete_root(root, &root_account(root))?;
        pruned += tasks.len() as u64;
    }
    Ok((pruned, roots.last().copied()))
}

fn is_live(tx: &Tx<'_>, task: TaskId) -> Sql<bool> {
    Ok(tx.delegation(task)?.is_some_and(|sent| sent.outcome.is_none()) || tx.tenancy(task)?.is_some_and(|it| it.leased))
}

/// Prunes the next old mails whose tasks are gone. Returns the last one seen.
pub(crate) fn mail(tx: &Tx<'_>, after: i64, before: Timestamp) -> Sql<Option<i64>> {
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
    numbers.last().map(|&last| tx.delete_expired_mail(after, last).map(|()| last)).transpose()
}
