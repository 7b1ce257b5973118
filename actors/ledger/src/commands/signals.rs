//! Sending a task a named value, and keeping that value until the task asks for it.

use rhizo_schemas::{
    After, Envelope, Error, ErrorCode, EventKind, Identity, Kind, MailId, Refusal, SignalOptions, TaskId, Timestamp,
    Verified, text::clip,
};
use serde_json::Value;

use super::{admit, send, waits};
use crate::{
    command::Command,
    defects::{Defect, planted},
    rules::{
        admission::{self, MAX_SIGNAL_BYTES},
        json, outcome,
    },
    settings::Heading,
    tables::{Sql, Tx},
};

/// How many signals one task may be sent in all.
const MAX_SIGNALS: u32 = 1000;

/// Signs and commits a signal for a task that `by` has sent. The operator may signal any task that this node sent or holds.
pub struct SendSignal {
    pub by: Identity,
    /// The job whose session sends the signal, or none for the operator.
    pub job: Option<TaskId>,
    /// The same key again sends nothing.
    pub key: String,
    pub task: TaskId,
    pub name: String,
    pub value: Value,
}

/// The way to an open task.
struct Route {
    from: Identity,
    to: Identity,
    deadline: Timestamp,
    /// The task's own mail, if that went to another node.
    request: Option<MailId>,
}

impl Command for SendSignal {
    type Answer = Result<(), Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        let Self { task, name, value, .. } = &self;
        let refuse = |code, message: String| Ok(Err(Error::new(code, message).ran(false)));
        let key = format!("{} {}", self.job.map(|job| job.to_string()).unwrap_or_default(), self.key);
        let fingerprint = json::fingerprint(name, value);
        match tx.sent_signal(*task, &key)? {
            Some(earlier) if earlier == fingerprint => return Ok(Ok(())),
            Some(_) => {
                return refuse(ErrorCode::KeyConflict, "the key already names another signal; use a new key".into());
            }
            None => {}
        }
        let body = value.to_string();
        if let Err(error) = admission::check_name("a signal's name", name) {
            return Ok(Err(error));
        }
        if body.len() > MAX_SIGNAL_BYTES {
            return refuse(
                ErrorCode::InvalidInput,
                format!("a signal holds 64 KiB, and its value is {} bytes", body.len()),
            );
        }
        let Route { from, to, deadline, request } = match self.route(tx)? {
            Ok(route) => route,
            Err(error) => return Ok(Err(error.ran(false))),
        };
        let last = tx.last_sent_signal(*task)?;
        let too_many = || refuse(ErrorCode::MailboxFull, format!("task {task} has had its {MAX_SIGNALS} signals"));
        if last.is_some_and(|(count, _)| count >= MAX_SIGNALS) {
            return too_many();
        }

        let after = request.map(|request| After { mail: last.map_or(request, |(_, id)| id), expires: deadline });
        let heading =
            Heading { kind: Kind::Signal, task: *task, sender: from, recipient: to.into(), expires: deadline };
        let options = json::text(&SignalOptions { name: name.clone(), after });
        let mail = Envelope { options, body, ..tx.settings.envelope(tx.now, heading) };
        match send::sign_and_post(tx, &mail)? {
            Ok(()) => tx.store_sent_signal(*task, &key, mail.id, fingerprint).map(Ok),
            Err(Refusal::TooManySignals) => too_many(),
            Err(refusal) => refuse(refusal.code(), format!("the signal `{}` was not sent: {refusal}", clip(name, 80))),
        }
    }
}

impl SendSignal {
    fn route(&self, tx: &Tx<'_>) -> Sql<Result<Route, Error>> {
        let Self { by, task, .. } = *self;
        if let Some(sender) = self.job
            && tx.open_job(sender)?.is_none()
        {
            return Ok(Err(outcome::task_has_ended()));
        }
        let here = tx.settings.node;
        let is_operator = by == tx.settings.operator;
        let sent = tx.delegation(task)?.filter(|sent| is_operator || sent.sender == by.key);
        let job = tx.job(task)?.filter(|_| is_operator || sent.is_some());
        Ok(match (job, sent) {
            (None, None) => Err(outcome::unknown_task(task)),
            (Some(job), _) if job.open => Ok(Route {
                from: by,
                to: Identity { node: here, key: job.id.agent },
                deadline: job.deadline,
                request: None,
            }),
            // The other node knows only the task's sender, so the operator signs as that.
            (None, Some(sent)) if sent.outcome.is_none() => Ok(Route {
                from: sent.reply_to(here).member,
                to: sent.recipient,
                deadline: sent.deadline,
                request: tx.signed_mail(sent.mail)?.map(|(id, _)| id),
            }),
            _ => Err(Error::new(ErrorCode::Undeliverable, format!("task {task} has ended, so it takes no signal"))),
        })
    }
}

/// Keeps an admitted signal for its task, and wakes the task if it is waiting for that name.
pub(super) fn take(tx: &mut Tx<'_>, mail: &Verified<Envelope>) -> Sql<Result<i64, Refusal>> {
    let Ok(SignalOptions { name, .. }) = admission::signal_options(mail) else { return Ok(Err(Refusal::Malformed)) };
    let Some(job) = tx.open_job(mail.task)? else {
        let seq = tx.store_mail(mail, None)?;
        return admit::keep_only_hash(tx, seq, mail).map(|()| Ok(seq));
    };
    if tx.count_signals(mail.task)? >= MAX_SIGNALS {
        return Ok(Err(Refusal::TooManySignals));
    }
    let seq = tx.store_mail(mail, None)?;
    let is_awaited = tx.open_waits_of(mail.task)?.iter().any(|wait| wait.signal.as_ref() == Some(&name));
    if is_awaited || !planted(Defect::DropEarlySignal) {
        tx.store_signal(mail.task, seq, &name)?;
    }
    tx.log(job.root, mail.task, EventKind::SignalArrived { name, from: tx.label(mail.sender)? })?;
    if is_awaited {
        waits::wake(tx, mail.task)?;
    }
    Ok(Ok(seq))
}
