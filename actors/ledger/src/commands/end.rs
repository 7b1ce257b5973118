//! Every way in which a task ends.

use std::{sync::Arc, time::Duration};

use rhizo_schemas::{
    Address, ApprovalEnd, Budget, Compensation, Envelope, Error, ErrorCode, EventKind, Identity, Kind, MAX_MAIL_BYTES,
    Outcome, PublicKey, Remarks, Spend, TaskId, TaskReport, Timestamp, Verified,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Resume, approve,
    compensate::{self, Undoing},
    keyed_sessions, lease, notifications, remote_shares, schedules,
    send::{post, sign_and_post},
    spend, waits,
};
use crate::{
    command::{Command, Query},
    effect::Effect,
    job::{JobRow, Rest},
    rules::{json, outcome},
    settings::{Heading, Settings},
    tables::{DelegationRow, Settlement, Sql, Tx},
};

/// How long a reply or cancel outlives its task's deadline: room for skewed clocks, and for late usage.
const AFTERLIFE: Duration = Duration::from_secs(60 * 60);

/// A reply's envelope takes far less than the kibibyte that this leaves it.
const MAX_RESULT_BYTES: usize = MAX_MAIL_BYTES - 1024;

/// How a job ends.
#[derive(Clone, Serialize, Deserialize)]
pub struct Ending {
    pub(super) outcome: Outcome,
    body: Arc<str>,
    error: Option<Error>,
}

impl Ending {
    /// An executor's result. It ran, whatever an error that it passes on may say.
    pub fn of(result: Result<Value, Error>) -> Self {
        let error = match result.map(|value| json::text(&value)) {
            Ok(body) if body.len() <= MAX_RESULT_BYTES => {
                return Self { outcome: Outcome::Completed, body: body.into(), error: None };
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

    pub fn error(outcome: Outcome, error: Error) -> Self {
        Self { outcome, body: json::text(&error).into(), error: Some(error) }
    }

    /// The reply to a job that has spent so much. Only a node can say `undeliverable`.
    pub fn reply(&self, settings: &Settings, now: Timestamp, job: &JobRow, spend: Spend) -> Envelope {
        let key = if self.outcome == Outcome::Undeliverable { settings.node } else { job.id.agent };
        let heading =
            self.heading(job.id.task, Identity { node: settings.node, key }, job.sender, job.expires.max(now));
        Envelope { budget: Budget::Settled(spend), body: self.body.to_string(), ..settings.envelope(now, heading) }
    }

    fn heading(&self, task: TaskId, sender: Identity, recipient: Address, deadline: Timestamp) -> Heading {
        Heading { kind: Kind::Reply(self.outcome), task, sender, recipient, expires: deadline + AFTERLIFE }
    }
}

/// Ends a job with what its executor gave, unless the job has ended already.
pub struct FinishJob {
    pub task: TaskId,
    pub ending: Ending,
    /// The reply, signed ahead. It is sent if it is still the right one.
    pub presigned: Option<Verified<Envelope>>,
}

impl Command for FinishJob {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        match tx.open_job(self.task)? {
            // Its sender would take no result now, so the job must not count as completed either.
            Some(job) if job.expires <= tx.now => expire(tx),
            Some(job) => finish_with(tx, &job, self.ending, self.presigned),
            None => Ok(()),
        }
    }
}

/// Ends an open job: cancels its open children, and replies once any compensations have run.
pub(super) fn finish(tx: &mut Tx<'_>, job: &JobRow, ending: Ending) -> Sql<()> {
    finish_with(tx, job, ending, None)
}

fn finish_with(tx: &mut Tx<'_>, job: &JobRow, ending: Ending, presigned: Option<Verified<Envelope>>) -> Sql<()> {
    let task = job.id.task;
    let is_remote = job.sender.member.node != tx.settings.node;
    spend::charge_unanswered(tx, task, None)?;
    let grants = if ending.outcome == Outcome::Completed { None } else { tx.first_grants(task)? };
    tx.close_job(job.id)?;
    if tx.has_progress(task)? {
        give_up_progress(tx, task)?;
    }
    if job.note || is_remote {
        tx.log(job.root, task, EventKind::WorkEnded { outcome: ending.outcome, error: ending.error.clone() })?;
    }
    lease::release_left(tx, task)?;
    if let Undoing::Over(compensations) = compensate::begin(tx, job, &ending, grants)? {
        reply(tx, job, &ending, compensations, presigned)?;
    }
    if job.compensates {
        compensate::conclude(tx, job, ending.error.as_ref())?;
    }
    job.keyed_session.map_or(Ok(()), |session| keyed_sessions::pass_turn(tx, session))
}

/// Drops what was kept only to resume a job, and withdraws what that has asked of people and of other agents.
fn give_up_progress(tx: &mut Tx<'_>, task: TaskId) -> Sql<()> {
    tx.drop_progress(task)?;
    for approval in tx.take_approvals(task)? {
        approve::close(tx, approval, ApprovalEnd::Withdrawn, None)?;
    }
    while let Some(child) = tx.first_open_child(task)? {
        withdraw(tx, &child, Outcome::Cancelled, Error::new(ErrorCode::Cancelled, "the task that sent it has ended"))?;
    }
    Ok(())
}

/// Sends the reply of a job that has ended, unless that was a note.
pub(super) fn reply(
    tx: &mut Tx<'_>,
    job: &JobRow,
    ending: &Ending,
    compensations: Vec<Compensation>,
    presigned: Option<Verified<Envelope>>,
) -> Sql<()> {
    if job.note {
        return Ok(());
    }
    let task = job.id.task;
    let mut remarks = Remarks { branch: tx.lease(task)?.and_then(|lease| lease.branch), kept: None, compensations };
    // Its last request and its cancelled children have been charged to it just now.
    let mut spend = tx.job(task)?.map_or(job.spend, |job| job.spend);
    if job.sender.member.node != tx.settings.node {
        (spend, remarks.kept) = remote_shares::close(tx, job)?;
    }
    match presigned {
        Some(reply) if reply.budget == Budget::Settled(spend) && remarks == Remarks::default() => {
            post(tx, &reply).map(drop)
        }
        _ => {
            let reply = ending.reply(tx.settings, tx.now, job, spend);
            sign_and_post(tx, &Envelope { options: json::text(&remarks), ..reply }).map(drop)
        }
    }
}

/// Makes the report of each task that the batch has ended, for its sender.
pub(crate) fn report_ended_tasks(tx: &mut Tx<'_>) -> Sql<()> {
    for task in std::mem::take(&mut tx.pending.ended_tasks) {
        let Some(sent) = tx.delegation(task)? else { continue };
        if let Some(report) = tx.report(sent.clone())? {
            notifications::of_ended_task(tx, &sent, &report)?;
            tx.emit(Effect::TaskEnded { sender: sent.sender, report: Box::new(report) });
        }
    }
    Ok(())
}

/// How a task that this node sent has ended, or `None` while it is open.
pub struct ReportOf {
    pub task: TaskId,
    /// The member that must have sent the task. Without one, any may have.
    pub sender: Option<PublicKey>,
}

impl Query for ReportOf {
    type Answer = Result<Option<TaskReport>, Error>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        match tx.delegation(self.task)? {
            Some(sent) if self.sender.is_none_or(|sender| sender == sent.sender) => tx.report(sent).map(Ok),
            _ => Ok(Err(outcome::unknown_task(self.task))),
        }
    }
}

/// Applies an admitted reply. The first outcome stands.
pub(super) fn take_reply(tx: &mut Tx<'_>, reply: &Envelope, seq: i64, outcome: Outcome) -> Sql<()> {
    let Some(task) = tx.delegation(reply.task)? else { return Ok(()) };
    let spend = if let Budget::Settled(spend) = reply.budget { spend } else { Spend::default() };
    if task.spend.is_none() && spend != Spend::default() {
        tx.store_settled_spend(task.task, spend)?;
        if let Some(parent) = task.parent {
            tx.charge_job(parent, spend)?;
        }
    }
    let remarks = outcome::remarks(reply);
    if !remarks.compensations.is_empty() {
        tx.store_compensations(task.task, &remarks.compensations)?;
    }
    // This node's own word that it has given up says nothing of what the other has spent, unless the task never ran.
    let never_ran = || outcome::of_reply(reply).is_err_and(|error| error.may_have_run == Some(false));
    if task.recipient.node != tx.settings.node && (reply.sender.node == task.recipient.node || never_ran()) {
        remote_shares::settle(tx, task.root, task.task, spend, remarks.kept.unwrap_or_default())?;
    }
    if task.outcome.is_none() && tx.now < task.deadline {
        let error = if outcome == Outcome::Completed { None } else { outcome::of_reply(reply).err() };
        tx.store_outcome(&task, outcome, Settlement::Reply(seq))?;
        return tx.log(task.root, task.task, EventKind::TaskEnded { outcome, error });
    }
    if task.outcome.is_none() {
        tx.mark_accepted(task.task)?;
        time_out(tx, &DelegationRow { accepted: true, ..task.clone() })?;
    }
    // `cancelled` only confirms what the sender asked for, and `withdraw` has reported a failure that was being undone.
    let was_reported = task.recipient.node == tx.settings.node && !remarks.compensations.is_empty();
    if outcome == Outcome::Cancelled || was_reported {
        return Ok(());
    }
    tx.log(task.root, task.task, EventKind::LateReply { outcome })
}

/// Ends an open task on its sender's word, and tells its recipient to stop.
fn withdraw(tx: &mut Tx<'_>, task: &DelegationRow, outcome: Outcome, error: Error) -> Sql<()> {
    // A task that has failed, and waits only for its compensations, keeps its own error.
    let (outcome, error) = match tx.undoing(task.task)? {
        Some(Ending { outcome: Outcome::Failed, error: Some(own), .. }) => (Outcome::Failed, own),
        _ => (outcome, error),
    };
    let error = error.ran(task.recipient.node != tx.settings.node || tx.job(task.task)?.is_some_and(|job| job.started));
    tx.store_outcome(task, outcome, Settlement::Sender(&error))?;
    tx.log(task.root, task.task, EventKind::TaskEnded { outcome, error: Some(error.clone()) })?;
    send_cancel(tx, task.task, task.reply_to(tx.settings.node).member, task.recipient, task.deadline)?;
    if task.parent.is_none() {
        stop_tree(tx, task.root, outcome, &error)?;
    }
    Ok(())
}

/// Notes have no sender to cancel them, so they end with their root.
fn stop_tree(tx: &mut Tx<'_>, root: TaskId, outcome: Outcome, error: &Error) -> Sql<()> {
    while let Some(job) = tx.first_stoppable_job_under(root)? {
        let outcome = if outcome == Outcome::Undeliverable { Outcome::Cancelled } else { outcome };
        finish(tx, &job, Ending::error(outcome, error.clone().ran(job.started)))?;
    }
    // Only compensations are left, and nobody would think of resuming a tree that has ended.
    if tx.is_paused(root)? && tx.first_open_job_under(root)?.is_some() {
        tx.set_paused(root, false)?;
        tx.hold(root)?;
        // It fails for a tree of another fleet, which then goes on at that fleet's next start.
        let _ = Resume(root).apply(tx)?;
    }
    Ok(())
}

pub(super) fn send_cancel(tx: &mut Tx<'_>, task: TaskId, from: Identity, to: Identity, deadline: Timestamp) -> Sql<()> {
    let expires = deadline.max(tx.now) + AFTERLIFE;
    let heading = Heading { kind: Kind::Cancel, task, sender: from, recipient: to.into(), expires };
    sign_and_post(tx, &tx.settings.envelope(tx.now, heading)).map(drop)
}

/// Cancels a task that `by` sent. The operator may cancel any task that this node sent or holds.
pub struct Cancel {
    pub by: Identity,
    pub task: TaskId,
}

impl Command for Cancel {
    type Answer = Result<(), Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        cancel(tx, self.by, self.task)
    }
}

pub(super) fn cancel(tx: &mut Tx<'_>, by: Identity, task: TaskId) -> Sql<Result<(), Error>> {
    let is_operator = by == tx.settings.operator;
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
pub(super) fn give_up(tx: &mut Tx<'_>, task: &DelegationRow, error: Error) -> Sql<()> {
    let here = tx.settings.node;
    let ending = Ending::error(Outcome::Undeliverable, error);
    let heading = ending.heading(task.task, Identity::of_node(here), task.reply_to(here), task.deadline.max(tx.now));
    let bare = tx.settings.envelope(tx.now, heading);
    sign_and_post(tx, &Envelope { budget: Budget::Settled(Spend::default()), body: ending.body.to_string(), ..bare })
        .map(drop)
}

/// Ends whatever is past its deadline, wakes the waits and runs the schedules that are due, and sets the alarm for the next.
pub struct Expire;

impl Command for Expire {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        expire(tx)
    }
}

pub(super) fn expire(tx: &mut Tx<'_>) -> Sql<()> {
    while let Some(task) = tx.first_overdue_delegation()? {
        time_out(tx, &task)?;
    }
    while let Some(job) = tx.first_overdue_job()? {
        let agent = tx.label(Identity { node: tx.settings.node, key: job.id.agent })?;
        let message = format!("`{agent}` ran out of time for this work; raise its `limits.timeout`, or the fleet's");
        finish(
            tx,
            &job,
            Ending::error(Outcome::Failed, Error::new(ErrorCode::DeadlineExceeded, message).ran(job.started)),
        )?;
    }
    waits::wake_due(tx)?;
    schedules::run_due(tx)?;
    tx.expire_outbox()?;
    if let Some(next) = tx.next_deadline()? {
        tx.emit(Effect::Deadline(next));
    }
    Ok(())
}

fn time_out(tx: &mut Tx<'_>, task: &DelegationRow) -> Sql<()> {
    let to = tx.label(task.recipient)?;
    if task.accepted {
        let is_in_line = tx.open_job(task.task)?.is_some_and(|job| job.rest == Rest::InLine);
        let why = match tx.open_waits_of(task.task)?.into_iter().next().and_then(|wait| wait.signal) {
            Some(signal) => format!("it was waiting for the signal `{signal}`"),
            None if is_in_line => "it was waiting for its turn in its session".into(),
            None => "allow more time, or send a smaller task".into(),
        };
        let message = format!("`{to}` did not reply before the deadline; {why}");
        withdraw(tx, task, Outcome::Failed, Error::new(ErrorCode::DeadlineExceeded, message))
    } else {
        let message =
            format!("the node of `{to}` did not accept the task before its deadline; check that it is running");
        withdraw(tx, task, Outcome::Undeliverable, Error::new(ErrorCode::Undeliverable, message))
    }
}
