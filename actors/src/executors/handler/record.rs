//! What a handler has asked and been told, in order, as the ledger keeps it.
//!
//! Each step is queued before the handler can act on it, so it is committed no later than any effect that rests on it.

use std::{collections::BTreeSet, time::Duration};

use rhizo_ledger::{
    commands::{AppendHandlerStep, CallsLogged, ReadHandlerRecord, ReadSentTask, StoredResult},
    rules::{json, outcome},
};
use rhizo_schemas::{Digest, Error, ErrorCode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Answer, naming::Call};
use crate::session::{Session, steps::bounds};

/// Stands for the operation of a step that runs a closure.
pub(super) const CLOSURE: &str = "closure";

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
    #[serde(default)]
    pub(super) step: Option<String>,
    /// What the call acts on.
    #[serde(default)]
    pub(super) target: String,
    /// Whether effects on other targets may come before it, or in its place.
    #[serde(default)]
    pub(super) is_movable: bool,
}

impl Effect {
    /// Whether a new effect has to wait until this one has been asked for again.
    pub(super) fn holds_back(&self, new: &Self) -> bool {
        !self.is_movable || self.target == new.target
    }

    pub(super) fn describe(&self) -> String {
        let Self { operation, input, step, .. } = self;
        match step {
            Some(step) if operation == CLOSURE => format!("the step `{step}`"),
            Some(step) => format!("the step `{step}`, `{operation}` with {input}"),
            None => format!("`{operation}` with {input}"),
        }
    }
}

/// An effect that no step lists: the task was begun by the first release, or before its handler was `replay_safe`.
pub(super) struct Unlisted {
    pub(super) key: String,
    /// The [`fingerprint`] of a task or note. A tool's call has none.
    pub(super) fingerprint: Option<Digest>,
}

impl Unlisted {
    /// Whether this is that call, under other bounds or another number.
    pub(super) fn resembles(&self, call: &Call) -> bool {
        if bounds(&call.operation).is_empty() || !call.key.starts_with("call:") {
            return false;
        }
        let Call { input, .. } = call;
        match self.fingerprint {
            Some(sent) => sent == fingerprint(&json::plain(&input["to"]), &input["input"], &input["continue"]),
            None => self.key.split('.').next() == call.key.split('.').next(),
        }
    }
}

/// Identifies a delegation by its recipient's bare name, its input and the task that it continues.
fn fingerprint(to: &str, input: &Value, continues: &Value) -> Digest {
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
    pub(super) async fn load(session: &Session) -> Result<Self, Error> {
        let Session { env, job, .. } = session;
        let task = job.task();
        let stored = env.query(ReadHandlerRecord(task)).await?;
        let mut record = Self::default();
        for step in &stored.steps {
            let unreadable =
                |error| Error::new(ErrorCode::ReplayDiverged, format!("the handler's record cannot be read: {error}"));
            record.steps.push(serde_json::from_str(step).map_err(unreadable)?);
        }
        let listed: BTreeSet<&String> = record.calls().map(|asked| &asked.key).collect();
        let mut unlisted = Vec::new();
        for (key, mail) in stored.effects {
            if listed.contains(&key) {
                continue;
            }
            let Some(mail) = mail else {
                unlisted.push(Unlisted { key, fingerprint: None });
                continue;
            };
            if let Some(sent) = env.query(ReadSentTask(mail)).await? {
                unlisted.push(Unlisted {
                    key,
                    fingerprint: Some(fingerprint(&sent.to, &sent.input, &json!(sent.continues))),
                });
            }
        }
        if !unlisted.is_empty() {
            let (was_refused, last_call) = env.query(CallsLogged { root: job.row.root, task }).await?;
            record.has_all_unlisted = !was_refused;
            record.unlisted_after = last_call.since(task.made_at());
            record.unlisted = unlisted;
        }
        Ok(record)
    }

    pub(super) fn calls(&self) -> impl Iterator<Item = &Asked> {
        self.steps.iter().filter_map(|step| match step {
            Step::Asked(asked) => Some(asked),
            Step::Told(_) => None,
        })
    }
}

fn answer_key(name: &str) -> String {
    format!("told:{name}")
}

pub(super) fn append_call(session: &Session, asked: Asked) {
    let step = json::text(&Step::Asked(asked));
    session.env.submit(AppendHandlerStep { task: session.job.task(), step, answer: None });
}

pub(super) fn append_answer(session: &Session, name: String, answer: &Answer) {
    let answer = Some((answer_key(&name), json::text(answer)));
    session.env.submit(AppendHandlerStep { task: session.job.task(), step: json::text(&Step::Told(name)), answer });
}

/// What the call of this name was told.
pub(super) async fn answer(session: &Session, name: &str) -> Answer {
    let stored = session.env.query(StoredResult::new(session.job.task(), answer_key(name))).await?;
    // The record is dropped when its task ends.
    stored.unwrap_or_else(|| Err(outcome::task_has_ended().ran(true)))
}
