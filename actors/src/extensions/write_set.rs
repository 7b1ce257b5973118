//! What one run of an extension asks for, checked as it asks and applied when it has returned.

use std::time::Duration;

use rhizo_ledger::{
    commands::{ExtensionState, ExtensionWrites},
    rules::json,
};
use rhizo_schemas::{Capability, Digest, Error, ErrorCode};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{fleet::Extension, rules::redact::Redactor};

const MAX_STATE_BYTES: usize = 4 << 20;
const MAX_KEYS: usize = 10_000;
const MAX_TIMERS: usize = 1000;
const MAX_TEXT_BYTES: usize = 8 * 1024;
const MAX_STATUS_BYTES: usize = 200;
const MAX_NOTICES: usize = 100;

/// Each note can cost a turn of the model, so an extension that answers every turn is stopped.
const MAX_NOTES: usize = 16;

/// A timer that sets itself again runs no more often than this.
const SHORTEST_TIMER: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
#[serde(tag = "operation", content = "input", deny_unknown_fields)]
enum Asked {
    #[serde(rename = "rhizo.state.get")]
    Get { key: String },
    #[serde(rename = "rhizo.state.set")]
    Set { key: String, value: Value },
    #[serde(rename = "rhizo.state.delete")]
    Delete { key: String },
    #[serde(rename = "rhizo.state.list")]
    List { prefix: Option<String> },
    #[serde(rename = "rhizo.timers.set")]
    SetTimer {
        name: String,
        after_ms: u64,
        #[serde(default)]
        data: Value,
    },
    #[serde(rename = "rhizo.timers.clear")]
    ClearTimer { name: String },
    #[serde(rename = "rhizo.notify")]
    Notify { text: String },
    #[serde(rename = "rhizo.send")]
    Send { text: String },
    #[serde(rename = "rhizo.status")]
    Status { text: String },
}

/// An extension's state as its run sees it, and the writes that lead there.
pub(super) struct WriteSet {
    state: ExtensionState,
    writes: ExtensionWrites,
}

fn within(is_within: bool, limit: &str) -> Result<(), Error> {
    if is_within {
        Ok(())
    } else {
        Err(Error::new(ErrorCode::InvalidInput, format!("an extension may have {limit}")).ran(false))
    }
}

impl WriteSet {
    pub(super) fn new(state: ExtensionState) -> Self {
        Self { state, writes: ExtensionWrites::default() }
    }

    pub(super) fn state_digest(&self) -> Digest {
        Digest::of(&[json::text(&self.state.values).as_bytes()])
    }

    /// Answers a call under `rhizo`.
    pub(super) fn take(&mut self, extension: &Extension, operation: &str, input: Value) -> Result<Value, Error> {
        let capability = match operation.split('.').nth(1).unwrap_or_default() {
            "state" => Capability::State,
            "timers" => Capability::Timers,
            "notify" => Capability::Attention,
            "send" => Capability::Send,
            "status" => Capability::Projection,
            _ => {
                return Err(Error::new(
                    ErrorCode::UnknownOperation,
                    "`rhizo` has state, timers, notify, send and status",
                ));
            }
        };
        extension.require(capability)?;
        let asked =
            json::from_value(json!({ "operation": operation, "input": input }), ErrorCode::InvalidInput, operation)?;
        if let Asked::Notify { text } | Asked::Send { text } = &asked {
            within(text.len() <= MAX_TEXT_BYTES, "8 KiB in a note or a notice")?;
        }
        let Self { state, writes } = self;
        match asked {
            Asked::Get { key } => {
                let Some(text) = state.values.get(&key) else { return Ok(Value::Null) };
                return json::parse(text, ErrorCode::InvalidOutput);
            }
            Asked::List { prefix } => {
                let prefix = prefix.unwrap_or_default();
                return Ok(state.values.keys().filter(|key| key.starts_with(&prefix)).cloned().collect());
            }
            Asked::Set { key, value } => {
                let value = value.to_string();
                let others = state.values.iter().filter(|(other, _)| **other != key);
                let bytes: usize = others.clone().map(|(key, value)| key.len() + value.len()).sum();
                let fits = others.count() < MAX_KEYS && bytes + key.len() + value.len() <= MAX_STATE_BYTES;
                within(fits, "10,000 keys and 4 MiB of state; delete some")?;
                state.values.insert(key.clone(), value.clone());
                writes.values.insert(key, Some(value));
            }
            Asked::Delete { key } => {
                state.values.remove(&key);
                writes.values.insert(key, None);
            }
            Asked::SetTimer { name, after_ms, data } => {
                let has_room = state.timer_names.len() < MAX_TIMERS || state.timer_names.contains(&name);
                within(
                    has_room && name.len() + data.to_string().len() <= MAX_TEXT_BYTES,
                    "1,000 timers of 8 KiB each",
                )?;
                let due = state.now + Duration::from_millis(after_ms).max(SHORTEST_TIMER);
                state.timer_names.insert(name.clone());
                writes.timers.insert(name, Some((due, data)));
            }
            Asked::ClearTimer { name } => {
                if let Some(name) = state.timer_names.take(&name) {
                    writes.timers.insert(name, None);
                }
            }
            Asked::Notify { text } => {
                within(state.notices_waiting + writes.notices.len() < MAX_NOTICES, "100 notices in the inbox")?;
                writes.notices.push(text);
            }
            Asked::Send { text } => {
                let Some(sent) = state.notes_sent else { return Ok(json!({ "sent": false })) };
                within(sent + writes.notes.len() < MAX_NOTES, "16 notes for one task")?;
                writes.notes.push(text);
                return Ok(json!({ "sent": true }));
            }
            Asked::Status { text } => {
                within(text.len() <= MAX_STATUS_BYTES, "a status of 200 bytes")?;
                writes.status = Some(text);
            }
        }
        Ok(Value::Null)
    }

    /// The writes, with secrets masked in whatever a model or a person will read.
    pub(super) fn into_writes(self, redactor: &Redactor) -> ExtensionWrites {
        let mut writes = self.writes;
        for text in writes.notes.iter_mut().chain(&mut writes.notices).chain(&mut writes.status) {
            *text = redactor.text(std::mem::take(text));
        }
        writes
    }
}
