//! Keyed sessions: the tasks that one sender gives one agent under one key take turns, and share state.

use std::{collections::BTreeSet, sync::Arc};

use rhizo_schemas::{Envelope, Error, ErrorCode, EventKind, Identity, Refusal, TaskId};
use serde_json::{Value, json};

use super::{CallEnd, Resume};
use crate::{
    command::{Command, Query},
    defects::{Defect, planted},
    effect::Effect,
    job::{Job, JobRow, Rest},
    rules::{admission, json, outcome},
    tables::{CallState, Sql, Tx},
};

const MAX_VALUES: u32 = 1000;
const MAX_STATE_BYTES: usize = 4 << 20;

/// Where a new task will stand in its session.
pub(super) struct Seat {
    key: String,
    pub(super) session: TaskId,
    /// The task that the session was sent last.
    pub(super) previous: Option<TaskId>,
    /// The task whose turn it is.
    pub(super) behind: Option<TaskId>,
}

fn owner(tx: &Tx<'_>, mail: &Envelope) -> Identity {
    if planted(Defect::ShareSessionKeys) { tx.settings.operator } else { mail.sender }
}

/// Finds a task's seat, and changes nothing. A task whose turn would never come is refused.
pub(super) fn find_seat(tx: &Tx<'_>, mail: &Envelope, key: String) -> Sql<Result<Seat, Refusal>> {
    let Some((session, latest)) = tx.keyed_session(mail.recipient.member.key, owner(tx, mail), &key)? else {
        return Ok(Ok(Seat { key, session: mail.task, previous: None, behind: None }));
    };
    let mut behind = tx.front_of_session(session)?.map(|job| job.id.task);
    if planted(Defect::IgnoreSessionTurns) {
        behind = None;
    }
    if behind.is_some() && waits_for(tx, session, mail)? {
        return Ok(Err(Refusal::OwnSession));
    }
    Ok(Ok(Seat { key, session, previous: Some(latest), behind }))
}

/// Whether a session waits for this new task: as an ancestor does, or by way of the lines of other sessions.
fn waits_for(tx: &Tx<'_>, session: TaskId, mail: &Envelope) -> Sql<bool> {
    // Nobody waits for a note, so the ancestors before the latest one do not count.
    let start = mail.chain.iter().rposition(|link| link.note).unwrap_or(0);
    let mut waiters: Vec<TaskId> = mail.chain[start..].iter().map(|link| link.task).collect();
    let mut seen = BTreeSet::new();
    while let Some(waiter) = waiters.pop() {
        if !seen.insert(waiter) {
            continue;
        }
        waiters.extend(tx.delegation(waiter)?.and_then(|sent| sent.parent));
        let Some(JobRow { keyed_session: Some(held), rest, .. }) = tx.open_job(waiter)? else { continue };
        if held == session {
            return Ok(true);
        }
        if rest != Rest::InLine {
            // A root in that line has nobody above it to hold up.
            let line = tx.open_jobs_in_session(held)?.into_iter();
            waiters.extend(line.filter(|(task, root)| task != root).map(|(task, _)| task));
        }
    }
    Ok(false)
}

/// Gives a task that has been admitted its seat.
pub(super) fn take_seat(tx: &mut Tx<'_>, mail: &Envelope, seat: &Seat) -> Sql<()> {
    tx.join_session(mail.task, mail.recipient.member.key, owner(tx, mail), &seat.key)?;
    let Some(behind) = seat.behind else { return Ok(()) };
    tx.log(mail.root(), mail.task, EventKind::TaskInLine { behind })?;
    if tx.settings.works_on_all || tx.is_held(mail.root())? {
        return Ok(());
    }
    // A node that works only on request has now been asked for the tasks ahead too.
    for (_, root) in tx.open_jobs_in_session(seat.session)? {
        if tx.is_held(root)? && !tx.is_paused(root)? {
            // It fails only for a tree that a rollback holds, or of another fleet.
            let _ = Resume(root).apply(tx)?;
        }
    }
    Ok(())
}

/// Gives the turn to the first in line, unless a job has it.
pub(super) fn pass_turn(tx: &mut Tx<'_>, session: TaskId) -> Sql<()> {
    if let Some(JobRow { id, rest: Rest::InLine, .. }) = tx.front_of_session(session)? {
        tx.set_rest(id.task, Rest::Awake)?;
        tx.emit(Effect::QueueJob(id));
    }
    Ok(())
}

/// The keyed session of an open job. One that has ended may see none of its successor's state.
fn session_of(tx: &Tx<'_>, job: &Job) -> Sql<Result<TaskId, Error>> {
    let Some(session) = job.row.keyed_session else {
        let message = "this task is in no keyed session; its sender must give it a `session`";
        return Ok(Err(Error::new(ErrorCode::InvalidInput, message).ran(false)));
    };
    Ok(if tx.open_job(job.task())?.is_some() { Ok(session) } else { Err(outcome::task_has_ended()) })
}

/// A value of the state of a job's session, or null.
pub struct SessionValue {
    pub job: Arc<Job>,
    pub key: String,
}

impl Query for SessionValue {
    type Answer = Result<Value, Error>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        let stored = match session_of(tx, &self.job)? {
            Ok(session) => tx.session_value(session, &self.key)?,
            Err(error) => return Ok(Err(error)),
        };
        Ok(stored.map_or(Ok(Value::Null), |text| json::parse(&text, ErrorCode::InvalidOutput)))
    }
}

/// The keys of the state of a job's session, in order.
pub struct SessionKeys(pub Arc<Job>);

impl Query for SessionKeys {
    type Answer = Result<Vec<String>, Error>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        match session_of(tx, &self.0)? {
            Ok(session) => tx.session_keys(session).map(Ok),
            Err(error) => Ok(Err(error)),
        }
    }
}

/// Changes one value of the state of a job's session. Null deletes the key.
pub struct SetSessionValue {
    pub job: Arc<Job>,
    /// The key of the call. A call that is made again must not undo a later one.
    pub call: String,
    pub key: String,
    pub value: Value,
}

impl Command for SetSessionValue {
    type Answer = Result<(), Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        let Self { job, call, key, value } = self;
        let session = match admission::check_name("a key", &key).and(session_of(tx, &job)?) {
            Ok(session) => session,
            Err(error) => return Ok(Err(error)),
        };
        if matches!(tx.call_state::<CallEnd>(job.task(), &call)?, CallState::Finished(_)) {
            return Ok(Ok(()));
        }
        let text = if value.is_null() { None } else { Some(value.to_string()) };
        if let Some(text) = &text {
            let (values, bytes) = tx.session_size_without(session, &key)?;
            if values >= MAX_VALUES || bytes as usize + text.len() > MAX_STATE_BYTES {
                let message = "a session holds 1,000 values and 4 MiB; set some to null first";
                return Ok(Err(Error::new(ErrorCode::InvalidInput, message).ran(false)));
            }
        }
        tx.store_session_value(session, &key, text.as_deref())?;
        tx.finish_call(job.task(), &call, &json::text(&CallEnd::ran(Ok(json!({}))))).map(Ok)
    }
}

/// Deletes the keyed session with this id, if there is one and it has no open task.
pub struct DeleteSession(pub TaskId);

impl Command for DeleteSession {
    type Answer = Result<(), Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        if let Some(open) = tx.front_of_session(self.0)? {
            let message = format!("the session has the open task {}; wait for it, or cancel it", open.id.task);
            return Ok(Err(Error::new(ErrorCode::InvalidInput, message)));
        }
        tx.delete_session(self.0).map(Ok)
    }
}
