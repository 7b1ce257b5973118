//! Putting a [`Recording`] together, from a tree's mail, events, transcripts and recorded calls.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rhizo_schemas::{
    Error, ErrorCode, Event, EventKind, Message, ModelResponse, Options, Outcome, TaskId, Timestamp, ToolCall,
    recording::{RecordedTask, Recording, SteeredWait, ToolLabels},
};
use serde_json::Value;

use super::{TaskRef, tasks};
use crate::{
    rules::{
        json,
        transcript::{OUTSIDE_MEMENTO, STEERING, WAIT_ENDED},
    },
    tables::{Db, EndedCall, Recorded, Sql, mask_key},
};

/// What a tree's events say of one of its tasks.
struct Sent {
    task: TaskId,
    to: String,
    parent: Option<TaskId>,
    opened: Timestamp,
    end: Option<(Timestamp, Outcome, Option<ErrorCode>)>,
    /// When its model gave each response, and how long after that a note from the operator came.
    responded: Vec<(Timestamp, Option<Duration>)>,
}

/// What a task's model said, and which of its waits the operator ended.
#[derive(Default)]
struct Turns {
    responses: Vec<ModelResponse>,
    steered: Vec<SteeredWait>,
}

#[derive(Default)]
struct Record {
    calls: BTreeMap<TaskId, Vec<EndedCall>>,
    masks: BTreeMap<String, Value>,
    tools: BTreeMap<String, ToolLabels>,
}

pub(super) fn recording(db: Db<'_>, TaskRef { task, root }: TaskRef) -> Sql<Result<Recording, Error>> {
    let cannot =
        |why: &str| Ok(Err(Error::new(ErrorCode::InvalidInput, format!("task {task} cannot be recorded: {why}"))));
    if db.recorded_bytes(root)?.is_none() {
        return cannot("its calls took more than `limits.recording`, or an earlier release ran it; run it again");
    }
    let mut record = Record::read(db, root)?;
    let mut recorded = Vec::new();
    let mut senders = BTreeSet::new();
    for sent in sent_under(db.all_events(root)?) {
        if sent.task != task && !sent.parent.is_some_and(|parent| senders.contains(&parent)) {
            continue;
        }
        let Some(job) = db.job(sent.task)? else {
            return cannot(&format!("`{}` worked on it on another node, or never got it", sent.to));
        };
        if tasks::is_open(db, sent.task)? {
            return cannot(&format!("`{}` is still at work on it", sent.to));
        }
        let mail = tasks::verified_mail(db, Some(job.id.mail))?;
        let options: Options = mail.and_then(|mail| serde_json::from_str(&mail.options).ok()).unwrap_or_default();
        if options.exec || options.method.is_some() {
            return cannot("it is an `exec` or an extension's method, and no task of an agent");
        }
        senders.insert(sent.task);
        // The calls that undo a task are recorded as that task's own.
        if options.compensates.is_some() {
            continue;
        }
        let (input, result) = match tasks::input_and_result(db, sent.task)? {
            Ok(both) => both,
            Err(damage) => return Ok(Err(damage)),
        };
        let mut turns = turns(&sent, db.own_messages(job.session)?);
        // An outside agent's whole run is its last answer. What it called or delegated is not replayed.
        if turns.responses.last().is_some_and(|last| last.opaque.contains_key(OUTSIDE_MEMENTO)) {
            turns.responses.drain(..turns.responses.len() - 1);
            senders.remove(&sent.task);
            record.calls.remove(&sent.task);
        }
        recorded.push(record.task(sent, options, (input, result), turns));
    }
    let mut recorded = recorded.into_iter();
    match recorded.next() {
        Some(first) if first.was_cut_off() => {
            cannot("it was cancelled or ran out of time, which a replay cannot repeat")
        }
        Some(first) => Ok(Ok(Recording { task: first, delegated: recorded.collect(), tools: record.tools })),
        None => cannot("nothing is known of it"),
    }
}

fn sent_under(events: Vec<Event>) -> Vec<Sent> {
    let mut sent: Vec<Sent> = Vec::new();
    let mut places = BTreeMap::new();
    for Event { at, task, kind, .. } in events {
        let Some(task) = task else { continue };
        match kind {
            EventKind::TaskOpened { to, parent, .. } | EventKind::NoteOpened { to, parent, .. } => {
                places.insert(task, sent.len());
                sent.push(Sent { task, to, parent, opened: at, end: None, responded: Vec::new() });
            }
            EventKind::TaskEnded { outcome, error } | EventKind::WorkEnded { outcome, error } => {
                if let Some(&place) = places.get(&task) {
                    sent[place].end = Some((at, outcome, error.map(|error| error.code)));
                }
            }
            EventKind::ModelResponded { turn: Some(_), .. } => {
                if let Some(&place) = places.get(&task) {
                    sent[place].responded.push((at, None));
                }
            }
            EventKind::Steered { .. } => {
                if let Some((responded, note)) = places.get(&task).and_then(|&place| sent[place].responded.last_mut()) {
                    note.get_or_insert(at.since(*responded));
                }
            }
            _ => {}
        }
    }
    sent
}

/// An answer that the operator's note overtook is left out, since a replay sends only the notes that ended a wait.
fn turns(sent: &Sent, messages: Vec<Message>) -> Turns {
    let mut turns = Turns::default();
    let mut notes = sent.responded.iter().map(|(_, note)| *note);
    let mut until_note = Duration::ZERO;
    // Any result may hold the words, as a file's text can, so they count only with the note that follows.
    let mut has_ended_wait = false;
    for message in messages {
        match message {
            Message::Assistant(response) => {
                turns.responses.push(response);
                // A note that came while the model was writing ends its wait at once.
                until_note = notes.next().flatten().unwrap_or_default();
                has_ended_wait = false;
            }
            Message::Tool { text, .. } => has_ended_wait |= text.contains(WAIT_ENDED),
            Message::User { text, .. } if text.starts_with(STEERING) && has_ended_wait => {
                let turn = turns.responses.len().saturating_sub(1);
                turns.steered.push(SteeredWait { turn, ms: until_note.as_millis() as u64 });
            }
            Message::User { text, .. } if text.starts_with(STEERING) => {
                _ = turns.responses.pop_if(|last| last.calls.is_empty())
            }
            _ => {}
        }
    }
    // The first note ends all the waits of a turn.
    turns.steered.dedup_by_key(|wait| wait.turn);
    turns
}

impl Record {
    fn read(db: Db<'_>, root: TaskId) -> Sql<Self> {
        let mut record = Self::default();
        for (task, key, entry) in db.recorded(root)? {
            match entry {
                Recorded::Call(ended) => record.calls.entry(task).or_default().push(*ended),
                Recorded::Masked(masked) => _ = record.masks.insert(key, masked),
            }
        }
        Ok(record)
    }

    fn masked(&self, value: Value) -> Value {
        self.masks.get(&mask_key(&value)).cloned().unwrap_or(value)
    }

    /// A response without its secrets, and without what only its provider can read.
    fn bare(&self, response: ModelResponse) -> ModelResponse {
        let masked = |text: String| json::plain(&self.masked(text.into()));
        let mut bare = ModelResponse::text(masked(response.text));
        bare.calls = response.calls.into_iter().map(|call| ToolCall::new(call.name, masked(call.arguments))).collect();
        bare.cut_at = response.cut_at;
        bare
    }

    fn task(
        &mut self,
        sent: Sent,
        options: Options,
        (input, result): (Value, Value),
        Turns { responses, steered }: Turns,
    ) -> RecordedTask {
        let since_sent = |at: Timestamp| at.since(sent.opened).as_millis() as u64;
        let (ended, outcome, error) = sent.end.unwrap_or((sent.opened, Outcome::Cancelled, None));
        let mut ended_calls = self.calls.remove(&sent.task).unwrap_or_default();
        ended_calls.sort_by_key(|ended| ended.began);
        let mut calls = Vec::new();
        for EndedCall { mut call, labels, ended, .. } in ended_calls {
            if call.operation == "mesh.receive" {
                call.ms = since_sent(ended);
            }
            self.tools.extend(labels.map(|labels| (call.operation.clone(), labels)));
            calls.push(call);
        }
        RecordedTask {
            id: sent.task,
            agent: sent.to,
            input: self.masked(input),
            workspace: options.workspace,
            continues: options.continues,
            schema: options.schema,
            outcome,
            result: self.masked(result),
            error,
            ms: since_sent(ended),
            responses: responses.into_iter().map(|response| self.bare(response)).collect(),
            steered,
            calls,
        }
    }
}
