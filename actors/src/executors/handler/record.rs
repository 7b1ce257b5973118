//! What a handler has asked and been told, in order, as the ledger keeps it.
//!
//! Each step is queued before the handler can act on it, so it is committed no later than any effect that rests on it.

use std::{collections::BTreeSet, time::Duration};

use rhizo_schemas::{Digest, Error, ErrorCode, TaskId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Answer,
    naming::{Call, bounds},
};
use crate::{
    calls::Work,
    ledger::{CallState, Sql, Tx},
    rules::{admission, json, outcome},
};

/// The record's name among its task's journals.
const JOURNAL: &str = "handler";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Step {
    Asked(Asked),
    /// The call of this name was answered. The answer is stored apart, and is read only when it is wanted.
    Told(String),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Asked {
    pub(super) name: String,
    pub(super) key: String,
    /// A plain read has none.
    pub(super) effect: Option<Effect>,
    /// How long the handler had been running.
    pub(super) after: Duration,
    /// Whether it came from a tokio task that the handler had spawned.
    pub(super) is_spawned: bool,
}

/// A call with effects, as an error names it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Effect {
    pub(super) operation: String,
    pub(super) input: String,
}

/// An effect that no step lists: the task was begun by the first release, or before its handler was `replay_safe`.
pub(super) struct Unlisted {
    pub(super) key: String,
    /// The [`letter`] of a task or note. A tool's call has none.
    pub(super) letter: Option<Digest>,
}

impl Unlisted {
    /// Whether this is that call, under other bounds or another number.
    pub(super) fn resembles(&self, call: &Call) -> bool {
        if bounds(&call.operation).is_empty() || !call.key.starts_with("call:") {
            return false;
        }
        let Call { input, .. } = call;
        match self.letter {
            Some(sent) => sent == letter(&json::plain(&input["to"]), &input["input"], &input["continue"]),
            None => self.key.split('.').next() == call.key.split('.').next(),
        }
    }
}

/// Identifies a delegation by its recipient's bare name, its input and the task that it continues.
fn letter(to: &str, input: &Value, continues: &Value) -> Digest {
    json::fingerprint(to.split('@').next().unwrap_or(to), &json!([input, continues]))
}

#[derive(Default)]
pub(super) struct Record {
    pub(super) steps: Vec<Step>,
    pub(super) unlisted: Vec<Unlisted>,
    /// Whether the unlisted calls of tools are all that the handler had asked for. A refused one leaves no row.
    pub(super) has_all_unlisted: bool,
    /// How long the handler took to get to the last of them.
    pub(super) unlisted_after: Duration,
}

impl Record {
    pub(super) async fn load(work: &Work) -> Result<Self, Error> {
        let root = work.job.row.root;
        let task = work.job.task();
        work.env.transact(move |tx| Self::read(tx, root, task)).await?
    }

    fn read(tx: &Tx<'_>, root: TaskId, task: TaskId) -> Sql<Result<Self, Error>> {
        let mut record = Self::default();
        for entry in tx.journal(task, JOURNAL)? {
            match serde_json::from_str(&entry) {
                Ok(step) => record.steps.push(step),
                Err(error) => {
                    let message = format!("the handler's record cannot be read: {error}");
                    return Ok(Err(Error::new(ErrorCode::ReplayDiverged, message)));
                }
            }
        }
        let listed: BTreeSet<&String> = record.calls().map(|asked| &asked.key).collect();
        let mut unlisted = Vec::new();
        for (key, sent) in tx.handler_keys(task)? {
            if listed.contains(&key) {
                continue;
            }
            match sent {
                Some(seq) => unlisted.extend(stored_letter(tx, seq)?.map(|it| Unlisted { key, letter: Some(it) })),
                None => unlisted.push(Unlisted { key, letter: None }),
            }
        }
        if !unlisted.is_empty() {
            let (was_refused, last_call) = tx.calls_logged(root, task)?;
            record.has_all_unlisted = !was_refused;
            record.unlisted_after = last_call.since(task.made_at());
            record.unlisted = unlisted;
        }
        Ok(Ok(record))
    }

    pub(super) fn calls(&self) -> impl Iterator<Item = &Asked> {
        self.steps.iter().filter_map(|step| match step {
            Step::Asked(asked) => Some(asked),
            Step::Told(_) => None,
        })
    }
}

fn stored_letter(tx: &Tx<'_>, seq: i64) -> Sql<Option<Digest>> {
    let Ok(mail) = tx.mail(seq)? else { return Ok(None) };
    let input = serde_json::from_str(&mail.body).unwrap_or_default();
    let continues = admission::options(&mail).unwrap_or_default().continues;
    Ok(Some(letter(&tx.label(mail.recipient.member)?, &input, &json!(continues))))
}

fn answer_key(name: &str) -> String {
    format!("told:{name}")
}

pub(super) fn append_call(work: &Work, asked: Asked) {
    let task = work.job.task();
    let entry = json::text(&Step::Asked(asked));
    work.env.submit(move |tx| tx.extend_journal(task, JOURNAL, &entry));
}

pub(super) fn append_answer(work: &Work, name: String, answer: Answer) {
    let task = work.job.task();
    work.env.submit(move |tx| {
        tx.finish_call(task, &answer_key(&name), &answer)?;
        tx.extend_journal(task, JOURNAL, &json::text(&Step::Told(name)))
    });
}

/// What the call of this name was told.
pub(super) async fn answer(work: &Work, name: &str) -> Answer {
    let task = work.job.task();
    let key = answer_key(name);
    match work.env.read(move |tx| tx.call_state(task, &key)).await? {
        CallState::Finished(answer) => answer,
        // The record is dropped when its task ends.
        CallState::New | CallState::Started => Err(outcome::task_has_ended().ran(true)),
    }
}
