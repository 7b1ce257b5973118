//! Every way in which a task ends.

use std::time::Duration;

use rhizo_schemas::{
    Address, ApprovalEnd, Budget, Envelope, Error, ErrorCode, EventKind, Identity, Kind, MAX_MAIL_BYTES, Outcome,
    Remarks, Spend, TaskId, Timestamp, Verified,
};
use serde_json::Value;

use super::{admit, envelope, lease, loans, seal, send::post};
use crate::{
    env::{Env, lock},
    ledger::{DelegationRow, Effect, JobRow, Settlement, Sql, Tx},
    rules::{json, outcome},
};

/// How long a reply or cancel outlives its task's deadline: room for skewed clocks, and for late usage.
const AFTERLIFE: Duration = Duration::from_secs(60 * 60);

/// A reply's envelope takes far less than the kibibyte that this leaves it.
const MAX_RESULT_BYTES: usize = MAX_MAIL_BYTES - 1024;

/// How a job ends.
#[derive(Clone)]
pub(crate) struct Ending {
    outcome: Outcome,
    body: String,
    error: Option<Error>,
    /// The reply, if the Mailbox has signed it ahead of the transaction.
    pub(crate) sealed: Option<Verified<Envelope>>,
}

impl Ending {
    /// An executor's result. It ran, whatever an error that it passes on may say.
    pub(crate) fn of(result: Result<Value, Error>) -> Self {
        let error = match result.map(|value| value.to_string()) {
            Ok(body) if body.len() <= MAX_RESULT_BYTES => {
                return Self { outcome: Outcome::Completed, body, error: None, sealed: None };
            }
            Ok(body) => {
                let message =
                    format!("the result is {} bytes and mail holds 1 MiB; return less, or use a file", body.len());
                Error::new(ErrorCode::ResultTooLarge, message)
            }
            Err(error) => outcome::bounded(error),
        };
        Self::error(Outcome::Failed, error.ran(true))
    }

    pub(crate) fn error(outcome: Outcome, error: Error) -> Self {
        Self { outcome, body: json::text(&error), error: Some(error), sealed: None }
    }

    /// The reply to a job. Only a node can say `undeliverable`.
    pub(crate) fn reply(&self, env: &Env, job: &JobRow, spend: Spend) -> Envelope {
        let key = if self.outcome == Outcome::Undeliverable { env.node } else { job.id.agent };
        self.mail(env, job.id.task, Identity { node: env.node, key }, job.sender, job.expires, spend)
    }

    fn mail(
        &self,
        env: &Env,
        task: TaskId,
        from: Identity,
        to: Address,
        deadline: Timestamp,
        spend: Spend,
    ) -> Envelope {
        let bare = envelope(env, Kind::Reply(self.outcome), task, from, to, deadline.max(env.clock.now()) + AFTERLIFE);
        Envelope { budget: Budget::Settled(spend), body: self.body.clone(), ..bare }
    }
}

/// Ends an open job: cancels its open children, then replies.
pub(crate) fn finish(tx: &mut Tx<'_>, job: &JobRow, mut ending: Ending) -> Sql<()> {
    let task = job.id.task;
    super::spend::charge_unanswered(tx, task, None)?;
    let mut spend = tx.job(task)?.map_or(job.spend, |job| job.spend);
    tx.close_job(job.id)?;
    lock(&tx.env.under_way).remove(&task);
    tx.take_approvals(task)?
        .into_iter()
        .try_for_each(|approval| super::approve::end(tx, approval, ApprovalEnd::Withdrawn, None))?;
    while let Some(child) = tx.first_open_child(task)? {
        withdraw(tx, &child, Outcome::Cancelled, Error::new(ErrorCode::Cancelled, "the task that sent it has ended"))?;
        spend = tx.job(task)?.map_or(spend, |job| job.spend);
    }
    if job.note || job.sender.member.node != tx.env.node {
        tx.log(job.root, task, EventKind::WorkEnded { outcome: ending.outcome, error: ending.error.clone() })?;
    }
    let mut remarks = Remarks { branch: lease::end(tx, task)?, kept: None };
    if !job.note && job.sender.member.node != tx.env.node {
        (spend, remarks.kept) = loans::close(tx, job)?;
    }
    match ending.sealed.take() {
        _ if job.note => Ok(()),
        Some(reply) if reply.budget == Budget::Settled(spend) && remarks == Remarks::default() => post(tx, &reply),
        _ => sign_and_post(tx, &Envelope { options: json::text(&remarks), ..ending.reply(tx.env, job, spend) }),
    }
}

/// Applies an admitted reply. The first outcome stands.
pub(crate) fn take_reply(tx: &mut Tx<'_>, reply: &Envelope, seq: i64, outcome: Outcome) -> Sql<()> {
    let Some(task) = tx.delegation(reply.task)? else { return Ok(()) };
    let spend = if let Budget::Settled(spend) = reply.budget { spend } else { Spend::default() };
    if task.spend.is_none() && spend != Spend::default() {
        tx.store_settled_spend(task.task, spend)?;
        task.parent.map(|parent| tx.charge_job(parent, spend)).transpose()?;
    }
    // This node's own word that it has given up says nothing of what the other has spent, unless the task never ran.
    let never_ran = || outcome::of_reply(reply).is_err_and(|error| error.may_have_run == Some(false));
    if task.recipient.node != tx.env.node && (reply.sender.node == task.recipient.node || never_ran()) {
        loans::settle(tx, task.root, task.task, spend, outcome::remarks(reply).kept.unwrap_or_default())?;
    }
    if task.outcome.is_none() && tx.now < task.deadline {
        let error = (outcome != Outcome::Completed).then(|| outcome::of_reply(reply).err()).flatten();
        tx.store_outcome(&task, outcome, Settlement::Reply(seq))?;
        return tx.log(task.root, task.task, EventKind::TaskEnded { outcome, error });
    }
    if task.outcome.is_none() {
        tx.mark_accepted(task.task)?;
        time_out(tx, &DelegationRow { accepted: true, ..task.clone() })?;
    }
    // `cancelled` only confirms what the sender asked for.
    if outcome == Outcome::Cancelled { Ok(()) } else { tx.log(task.root, task.task, EventKind::LateReply { outcome }) }
}

/// Ends an open task on its sender's word, and tells its recipient to stop.
fn withdraw(tx: &mut Tx<'_>, task: &DelegationRow, outcome: Outcome, error: Error) -> Sql<()> {
    let error = error.ran(task.recipient.node != tx.env.node || tx.job(task.task)?.is_some_and(|job| job.started));
    tx.store_outcome(task, outcome, Settlement::Sender(&error))?;
    tx.log(task.root, task.task, EventKind::TaskEnded { outcome, error: Some(error.clone()) })?;
    send_cancel(tx, task.task, task.reply_to(tx.env.node).member, task.recipient, task.deadline)?;
    if task.parent.is_none() {
        stop_tree(tx, task.root, outcome, &error)?;
    }
    Ok(())
}

/// Notes have no sender to cancel them, so they end with their root.
fn stop_tree(tx: &mut Tx<'_>, root: TaskId, outcome: Outcome, error: &Error) -> Sql<()> {
    while let Some(job) = tx.first_open_job_under(root)? {
        let outcome = if outcome == Outcome::Undeliverable { Outcome::Cancelled } else { outcome };
        finish(tx, &job, Ending::error(outcome, error.clone().ran(job.started)))?;
    }
    Ok(())
}

pub(super) fn send_cancel(tx: &mut Tx<'_>, task: TaskId, from: Identity, to: Identity, deadline: Timestamp) -> Sql<()> {
    sign_and_post(tx, &envelope(tx.env, Kind::Cancel, task, from, to.into(), deadline.max(tx.now) + AFTERLIFE))
}

/// Cancels a task that `by` sent. The operator may cancel any that this node sent or holds.
pub(crate) fn cancel(tx: &mut Tx<'_>, by: Identity, task: TaskId) -> Sql<Result<(), Error>> {
    let is_operator = by == tx.env.operator;
    let error = Error::new(ErrorCode::Cancelled, format!("`{}` cancelled the task", tx.label(by)?));
    match (tx.delegation(task)?, tx.job(task)?) {
        (Some(sent), _) if is_operator || sent.sender == by.key => match (sent.outcome, sent.parent) {
            (None, _) => withdraw(tx, &sent, Outcome::Cancelled, error)?,
            (Some(_), None) => stop_tree(tx, sent.root, Outcome::Cancelled, &error)?,
            (Some(_), Some(_)) => {}
        },
        (None, Some(job)) if is_operator => {
            send_cancel(tx, task, by, Identity { key: job.id.agent, ..by }, job.deadline)?
        }
        _ => return Ok(Err(outcome::unknown_task(task))),
    }
    Ok(Ok(()))
}

/// Ends an open task that cannot reach its recipient, by this node's signed word (mail rule 7).
pub(crate) fn give_up(tx: &mut Tx<'_>, task: &DelegationRow, error: Error) -> Sql<()> {
    let (here, ending) = (tx.env.node, Ending::error(Outcome::Undeliverable, error));
    let reply =
        ending.mail(tx.env, task.task, Identity::of_node(here), task.reply_to(here), task.deadline, Spend::default());
    sign_and_post(tx, &reply)
}

/// Ends whatever is past its deadline, and sets the alarm for the next.
pub(crate) fn expire(tx: &mut Tx<'_>) -> Sql<()> {
    while let Some(task) = tx.first_overdue_delegation()? {
        time_out(tx, &task)?;
    }
    while let Some(job) = tx.first_overdue_job()? {
        let agent = tx.label(Identity { node: tx.env.node, key: job.id.agent })?;
        let message = format!("`{agent}` ran out of time for this work; raise its `limits.timeout`, or the fleet's");
        finish(
            tx,
            &job,
            Ending::error(Outcome::Failed, Error::new(ErrorCode::DeadlineExceeded, message).ran(job.started)),
        )?;
    }
    tx.expire_outbox()?;
    let next = tx.next_deadline()?;
    tx.effects.extend(next.map(Effect::Deadline));
    Ok(())
}

fn time_out(tx: &mut Tx<'_>, task: &DelegationRow) -> Sql<()> {
    let to = tx.label(task.recipient)?;
    if task.accepted {
        let message = format!("`{to}` did not reply before the deadline; allow more time, or send a smaller task");
        withdraw(tx, task, Outcome::Failed, Error::new(ErrorCode::DeadlineExceeded, message))
    } else {
        let message =
            format!("the node of `{to}` did not accept the task before its deadline; check that it is running");
        withdraw(tx, task, Outcome::Undeliverable, Error::new(ErrorCode::Undeliverable, message))
    }
}

/// Signs inside the transaction, for mail that could not be foreseen outside it.
fn sign_and_post(tx: &mut Tx<'_>, mail: &Envelope) -> Sql<()> {
    let key = if mail.sender.is_node() { tx.env.key.clone() } else { tx.env.key.derive(&tx.salt(mail.sender.key)?) };
    match seal(tx.env, mail, &key) {
        Ok(sealed) => post(tx, &sealed),
        Err(refusal) => admit::log_refusal(tx, Some(mail), refusal),
    }
}
