//! Finding tasks, and where each stands. No answer takes longer for the finished work that a ledger holds.

use std::{borrow::Cow, fmt};

use rhizo_schemas::{
    Envelope, Error, ErrorCode, Event, EventKind, Message, Outcome, PublicKey, Spend, TaskId, Timestamp, Usage,
    Verified, text::clip,
};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::tables::{Db, Sql, damaged, operator_key, select_events};

/// Where a task stands. In JSON it is `queued`, `running`, `paused`, or the outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TaskState {
    /// The task waits for its agent to have room, or for another node to accept it.
    Queued,
    /// The task has started.
    Running,
    /// The task starts nothing more until it is resumed.
    Paused,
    /// The task has its outcome.
    Ended(Outcome),
}

impl TaskState {
    pub(super) fn of(outcome: Option<Outcome>, is_paused: bool, has_started: bool) -> Self {
        match outcome {
            Some(outcome) => Self::Ended(outcome),
            None if is_paused => Self::Paused,
            None if has_started => Self::Running,
            None => Self::Queued,
        }
    }

    /// The word that JSON uses.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Ended(outcome) => outcome.as_str(),
        }
    }
}

impl fmt::Display for TaskState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl Serialize for TaskState {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl JsonSchema for TaskState {
    fn schema_name() -> Cow<'static, str> {
        "TaskState".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let words = ["queued", "running", "paused", "completed", "failed", "cancelled", "undeliverable"];
        json_schema!({ "type": "string", "enum": words })
    }
}

/// A task, and the root of its tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TaskRef {
    /// The task or note.
    pub task: TaskId,
    /// The task that the operator sent, and that led to this one.
    pub root: TaskId,
}

/// A task or note, and where it stands.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct TaskSummary {
    /// The task's id.
    pub task: TaskId,
    /// The task's sender.
    pub from: String,
    /// The task's recipient.
    pub to: String,
    /// The start of the task's input.
    pub preview: String,
    /// Where the task stands.
    pub state: TaskState,
    /// Whether the task is a root that has ended, while its notes or its compensations are still at work.
    pub at_work: bool,
    /// Why the task did not complete.
    pub error: Option<Error>,
    /// When the task was sent.
    pub opened: Timestamp,
    /// When the task ended.
    pub ended: Option<Timestamp>,
    /// What the task and its descendants have spent. Below a root, a descendant counts once it has ended.
    pub usage: Usage,
}

/// All that a node knows of one task.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TaskDetails {
    /// The task's input.
    pub input: Value,
    /// The task's result, or null unless it has completed.
    pub result: Value,
    /// The whole conversation of the task's model, with whatever a summary has since replaced.
    pub transcript: Vec<Message>,
    /// The task's own events.
    pub events: Vec<Event>,
}

/// The root of a tree that came from another node stands for the first of its tasks that is here.
pub(super) fn summary(db: Db<'_>, TaskRef { task, root }: TaskRef) -> Sql<Option<TaskSummary>> {
    let is_root = task == root;
    let sql = select_events!(
        "WHERE root = ?1 AND ?2 IN (task, ?1) AND kind ->> 'event' IN ('task_opened', 'note_opened') ORDER BY seq LIMIT 1"
    );
    let Some(Event {
        at: opened,
        task: Some(task),
        kind: EventKind::TaskOpened { from, to, preview, .. } | EventKind::NoteOpened { from, to, preview, .. },
        ..
    }) = db.read_events(sql, &[&root, &task])?.pop()
    else {
        return Ok(None);
    };
    let job = db.job(task)?;
    let sent = db.delegation(task)?;
    let end = if is_open(db, task)? { None } else { last_end(db, root, task)? };
    let ended = end.as_ref().map(|end| end.at);
    let (outcome, error) = match end.map(|end| end.kind) {
        Some(EventKind::TaskEnded { outcome, error } | EventKind::WorkEnded { outcome, error }) => {
            (Some(outcome), error)
        }
        _ => (None, None),
    };
    let has_started = match &job {
        Some(job) => job.started,
        None => sent.as_ref().is_some_and(|sent| sent.accepted),
    };
    let state = TaskState::of(outcome, db.is_paused(root)? || db.is_held_by_rollback(root)?, has_started);
    let spend = if is_root {
        db.account(root)?.map(|account| account.spend)
    } else {
        sent.and_then(|sent| sent.spend).or(job.map(|job| job.spend))
    };
    let usage = spend.unwrap_or(Spend::default()).into();
    let at_work = task == root && outcome.is_some() && db.first_open_job_under(root)?.is_some();
    Ok(Some(TaskSummary { task, from, to, preview, state, at_work, error, opened, ended, usage }))
}

fn last_end(db: Db<'_>, root: TaskId, task: TaskId) -> Sql<Option<Event>> {
    let sql = select_events!(
        "WHERE root = ? AND task = ? AND kind ->> 'event' IN ('task_ended', 'work_ended') ORDER BY seq DESC LIMIT 1"
    );
    Ok(db.read_events(sql, &[&root, &task])?.pop())
}

pub(super) fn is_open(db: Db<'_>, task: TaskId) -> Sql<bool> {
    let is_at_work = db.open_job(task)?.is_some() || db.runner_of(task)?.is_some();
    Ok(is_at_work || db.delegation(task)?.is_some_and(|sent| sent.outcome.is_none()))
}

pub(super) fn keyed(db: Db<'_>, key: &str) -> Sql<Option<TaskId>> {
    Ok(db.request(None, &operator_key(key))?.map(|(_, task)| task))
}

/// Finds a task by the operator's key, or else as [`find_by_id`] does.
pub(super) fn find(db: Db<'_>, typed: &str) -> Sql<Result<TaskRef, Error>> {
    let Some(task) = keyed(db, typed)? else { return find_by_id(db, typed) };
    let pruned = |_| unknown(typed, "its task has ended, and been pruned; use a new key");
    Ok(find_by_id(db, &task.to_string())?.map_err(pruned))
}

/// Finds a task by its id, or by a start of its id that no other task shares.
pub(super) fn find_by_id(db: Db<'_>, typed: &str) -> Sql<Result<TaskRef, Error>> {
    let low = format!("{typed:0<32}").parse::<TaskId>();
    let high = format!("{typed:f<32}").parse::<TaskId>();
    let sql = "SELECT task, root FROM delegations WHERE task BETWEEN ?1 AND ?2
               UNION SELECT task, root FROM jobs WHERE task BETWEEN ?1 AND ?2
               UNION SELECT task, task FROM roots WHERE task BETWEEN ?1 AND ?2 LIMIT 2";
    let found = match (low, high) {
        (Ok(low), Ok(high)) if !typed.is_empty() => db.all(sql, &[&low, &high])?,
        _ => Vec::new(),
    };
    Ok(match found[..] {
        [(task, root)] => Ok(TaskRef { task, root }),
        [] => Err(unknown(typed, "no task has this id or key; `rhizo tasks` lists them")),
        _ => Err(unknown(typed, "several tasks' ids start with this; type more of it")),
    })
}

fn unknown(typed: &str, problem: &str) -> Error {
    Error::new(ErrorCode::UnknownTask, format!("`{}`: {problem}", clip(typed, 80)))
}

/// The operator's latest task, or its latest that still has open work.
pub(super) fn latest(db: Db<'_>, only_open: bool) -> Sql<Option<TaskId>> {
    // Ids are in the order of time, except for those that were made while the clock was ahead.
    let sql = "WITH sent AS NOT MATERIALIZED (
                   SELECT task, mail FROM delegations d WHERE parent IS NULL
                   AND (NOT ?1 OR outcome IS NULL OR EXISTS (SELECT 1 FROM jobs WHERE open AND root = d.task)))
               SELECT task FROM (SELECT * FROM (SELECT * FROM sent WHERE task <= ?2 ORDER BY task DESC LIMIT 1)
                                 UNION ALL SELECT * FROM sent WHERE task > ?2) ORDER BY mail DESC LIMIT 1";
    let now = db.first("SELECT clock FROM node", &[])?.unwrap_or_default();
    db.first(sql, &[&only_open, &TaskId::new(now, [0xff; 10])])
}

pub(super) fn transcript(db: Db<'_>, task: TaskId) -> Sql<Vec<Message>> {
    db.job(task)?.map_or(Ok(Vec::new()), |job| db.whole_transcript(job.session))
}

pub(super) fn details(db: Db<'_>, TaskRef { task, root }: TaskRef) -> Sql<Result<TaskDetails, Error>> {
    let (input, result) = match input_and_result(db, task)? {
        Ok(both) => both,
        Err(damage) => return Ok(Err(damage)),
    };
    let events = db.read_events(select_events!("WHERE root = ? AND task = ? ORDER BY seq"), &[&root, &task])?;
    Ok(Ok(TaskDetails { input, result, transcript: transcript(db, task)?, events }))
}

/// A task's input and result, unless its rows disagree with its signed mail.
pub(super) fn input_and_result(db: Db<'_>, task: TaskId) -> Sql<Result<(Value, Value), Error>> {
    let body = |mail: &Envelope| serde_json::from_str(&mail.body).unwrap_or_default();
    let Some(sent) = db.delegation(task)? else {
        let Some(job) = db.job(task)? else { return Ok(Ok(Default::default())) };
        return Ok(match verified_mail(db, Some(job.id.mail))? {
            Some(request) if request.task == task => Ok((body(&request), Value::Null)),
            _ => Err(damaged(format!("the record of task {task} disagrees with its request"))),
        });
    };
    let Some(request) = verified_mail(db, Some(sent.mail))?.filter(|mail| sent.is_request(mail)) else {
        return Ok(Err(sent.disagrees_with("request")));
    };
    if sent.outcome != Some(Outcome::Completed) {
        return Ok(Ok((body(&request), Value::Null)));
    }
    Ok(match verified_mail(db, sent.reply)? {
        Some(reply) if sent.is_reply(&reply) => Ok((body(&request), body(&reply))),
        _ => Err(sent.disagrees_with("reply")),
    })
}

pub(super) fn verified_mail(db: Db<'_>, seq: Option<i64>) -> Sql<Option<Verified<Envelope>>> {
    let (Some(seq), Some(mesh)) = (seq, db.first::<PublicKey>("SELECT mesh FROM node", &[])?) else { return Ok(None) };
    Ok(db.signed_mail(seq)?.and_then(|(_, signed)| signed.verify(mesh).ok()))
}
