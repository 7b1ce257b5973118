//! What one run of an extension asks for, checked as it asks and applied when it has returned.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rhizo_schemas::{
    Approval, ApprovalId, ApprovalKind, Capability, Digest, Error, ErrorCode, EventKind, TaskId, Timestamp, text::clip,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Extension,
    ledger::{Alarm, Origin, Sql, Tx},
    rules::json,
};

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

pub(super) struct Draft {
    extension: String,
    origin: Option<Origin>,
    now: Timestamp,
    state: BTreeMap<String, String>,
    changed: BTreeSet<String>,
    timer_names: BTreeSet<String>,
    /// `None` clears it.
    pub(super) timers: BTreeMap<String, Option<(Timestamp, Value)>>,
    notes: Vec<String>,
    /// `None` if the session has ended.
    room_for_notes: Option<usize>,
    notices: Vec<String>,
    room_for_notices: usize,
    status: Option<String>,
}

pub(crate) fn require(extension: &Extension, capability: Capability) -> Result<(), Error> {
    let message = || format!("the extension `{}` lacks the capability `{capability}`", extension.name);
    if extension.may(capability) { Ok(()) } else { Err(Error::new(ErrorCode::Denied, message()).ran(false)) }
}

fn within(is_within: bool, limit: &str) -> Result<(), Error> {
    if is_within {
        Ok(())
    } else {
        Err(Error::new(ErrorCode::InvalidInput, format!("an extension may have {limit}")).ran(false))
    }
}

impl Draft {
    pub(super) fn open(tx: &Tx<'_>, extension: &str, origin: Option<Origin>) -> Sql<Self> {
        let open =
            origin.as_ref().map(|origin| Sql::Ok(tx.open_job(origin.task)?.and(Some(origin)))).transpose()?.flatten();
        let is_its_notice = |it: &&Approval| it.kind == ApprovalKind::Notice && it.chain == [extension];
        Ok(Self {
            extension: extension.into(),
            now: tx.now,
            state: tx.extension_state(extension)?,
            changed: BTreeSet::new(),
            timer_names: tx.timer_names(extension)?.into_iter().collect(),
            timers: BTreeMap::new(),
            notes: Vec::new(),
            room_for_notes: open
                .map(|origin| tx.notes_from(extension, origin))
                .transpose()?
                .map(|sent| MAX_NOTES.saturating_sub(sent)),
            notices: Vec::new(),
            room_for_notices: MAX_NOTICES.saturating_sub(tx.waiting_approvals()?.iter().filter(is_its_notice).count()),
            status: None,
            origin,
        })
    }

    pub(super) fn state_digest(&self) -> Digest {
        Digest::of(&[json::text(&self.state).as_bytes()])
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
        require(extension, capability)?;
        let asked =
            json::from_value(json!({ "operation": operation, "input": input }), ErrorCode::InvalidInput, operation)?;
        if let Asked::Notify { text } | Asked::Send { text } = &asked {
            within(text.len() <= MAX_TEXT_BYTES, "8 KiB in a note or a notice")?;
        }
        match asked {
            Asked::Get { key } => {
                return self
                    .state
                    .get(&key)
                    .map_or(Ok(Value::Null), |text| json::parse(text, ErrorCode::InvalidOutput));
            }
            Asked::List { prefix } => {
                return Ok(self
                    .state
                    .keys()
                    .filter(|key| key.starts_with(prefix.as_deref().unwrap_or_default()))
                    .cloned()
                    .collect());
            }
            Asked::Set { key, value } => {
                let (value, others) = (value.to_string(), self.state.iter().filter(|(other, _)| **other != key));
                let (keys, bytes) = others.fold((1, key.len() + value.len()), |(keys, bytes), (key, value)| {
                    (keys + 1, bytes + key.len() + value.len())
                });
                within(keys <= MAX_KEYS && bytes <= MAX_STATE_BYTES, "10,000 keys and 4 MiB of state; delete some")?;
                self.state.insert(key.clone(), value);
                self.changed.insert(key);
            }
            Asked::Delete { key } => self.changed.extend(self.state.remove_entry(&key).map(|(key, _)| key)),
            Asked::SetTimer { name, after_ms, data } => {
                let has_room = self.timer_names.len() < MAX_TIMERS || self.timer_names.contains(&name);
                within(
                    has_room && name.len() + data.to_string().len() <= MAX_TEXT_BYTES,
                    "1,000 timers of 8 KiB each",
                )?;
                self.timer_names.insert(name.clone());
                self.timers.insert(name, Some((self.now + Duration::from_millis(after_ms).max(SHORTEST_TIMER), data)));
            }
            Asked::ClearTimer { name } => self.timers.extend(self.timer_names.take(&name).map(|name| (name, None))),
            Asked::Notify { text } => {
                within(self.notices.len() < self.room_for_notices, "100 notices in the inbox")?;
                self.notices.push(text);
            }
            Asked::Send { text } => {
                let Some(room) = self.room_for_notes else { return Ok(json!({ "sent": false })) };
                within(self.notes.len() < room, "16 notes for one task")?;
                self.notes.push(text);
                return Ok(json!({ "sent": true }));
            }
            Asked::Status { text } => {
                within(text.len() <= MAX_STATUS_BYTES, "a status of 200 bytes")?;
                self.status = Some(text);
            }
        }
        Ok(Value::Null)
    }

    pub(super) fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        let (extension, redactor) = (self.extension, tx.env.redactor());
        let place = self.origin.as_ref().map(|origin| (origin.root, origin.task));
        for key in &self.changed {
            tx.store_extension_value(&extension, key, self.state.get(key).map(String::as_str))?;
        }
        for (name, timer) in self.timers {
            match timer {
                Some((due, data)) => {
                    tx.store_alarm(&extension, due, &Alarm { timer: Some((name, data)), origin: self.origin.clone() })?
                }
                None => tx.clear_timer(&extension, &name)?,
            }
        }
        for (text, (root, task)) in
            self.notes.into_iter().map(|text| redactor.text(text)).zip(place.into_iter().cycle())
        {
            tx.insert_notice(task, &format!("Note from the extension {extension}:\n{text}"), true)?;
            tx.log(
                root,
                task,
                EventKind::ExtensionNoted { extension: extension.clone(), preview: clip(&text, 100).into() },
            )?;
        }
        for text in self.notices.into_iter().map(|text| redactor.text(text)) {
            // An id that is no task's, so that no task's end withdraws it.
            let (id, none) = (ApprovalId::from_bytes(tx.env.random()), tx.env.id(TaskId::new));
            let mut notice = Approval::new(
                id,
                tx.now,
                (none, none),
                vec![extension.clone()],
                "notice".into(),
                json!({ "text": text }),
            );
            notice.kind = ApprovalKind::Notice;
            tx.store_approval(&notice)?;
            log(tx, self.origin.as_ref(), EventKind::ExtensionSaid { extension: extension.clone(), text })?;
        }
        self.status.map_or(Ok(()), |text| tx.store_extension_status(&extension, &redactor.text(text)))
    }
}

/// Logs in a session's tree, unless that has been pruned.
pub(super) fn log(tx: &mut Tx<'_>, origin: Option<&Origin>, event: EventKind) -> Sql<()> {
    let job = origin.map(|origin| tx.job(origin.task)).transpose()?.flatten();
    tx.log_about(job.map(|job| (job.root, job.id.task)), event)
}
