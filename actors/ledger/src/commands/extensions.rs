//! An extension's run: what it reads when it begins, and the one commit that applies what it asked for.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_schemas::{Approval, ApprovalId, ApprovalKind, Error, EventKind, TaskId, Timestamp, text::clip};
use serde_json::{Value, json};

use crate::{
    command::{Command, Query},
    rules::json,
    tables::{Alarm, CallState, Origin, Sql, Tx},
};

/// Why an extension is run.
#[derive(Clone)]
pub enum Occasion {
    /// For a session, under a key that names the run within its task.
    Session(Origin, String),
    /// For the alarm of this number.
    Alarm(i64),
    /// For a command of the operator's.
    Operator,
}

/// Reads what an extension's run is given.
pub struct OpenExtensionRun {
    pub extension: String,
    pub occasion: Occasion,
}

/// What [`OpenExtensionRun`] finds.
pub enum ExtensionRun {
    /// The run has been made already, or its alarm was cleared.
    Done(Result<Value, Error>),
    Due(Box<ExtensionState>),
}

/// An extension's data, at the start of a run.
pub struct ExtensionState {
    pub now: Timestamp,
    /// The name and the data of the timer that has fired.
    pub timer: Option<(String, Value)>,
    pub origin: Option<Origin>,
    /// Each value is JSON text.
    pub values: BTreeMap<String, String>,
    pub timer_names: BTreeSet<String>,
    /// How many notes the extension has sent its session's task. `None` if there is no open task.
    pub notes_sent: Option<usize>,
    /// How many of the extension's notices are in the inbox.
    pub notices_waiting: usize,
}

impl Query for OpenExtensionRun {
    type Answer = ExtensionRun;

    fn read(&self, tx: &Tx<'_>) -> Sql<ExtensionRun> {
        let extension = self.extension.as_str();
        let Alarm { timer, origin } = match &self.occasion {
            Occasion::Session(origin, key) => match tx.call_state(origin.task, key)? {
                CallState::Finished(result) => return Ok(ExtensionRun::Done(result)),
                CallState::New | CallState::Started => Alarm { timer: None, origin: Some(origin.clone()) },
            },
            Occasion::Alarm(seq) => match tx.alarm(*seq)? {
                Some(alarm) => alarm,
                None => return Ok(ExtensionRun::Done(Ok(Value::Null))),
            },
            Occasion::Operator => Alarm { timer: None, origin: None },
        };
        let notes_sent = match &origin {
            Some(origin) if tx.open_job(origin.task)?.is_some() => Some(tx.notes_from(extension, origin)?),
            _ => None,
        };
        let is_its_notice = |it: &&Approval| it.kind == ApprovalKind::Notice && it.chain == [extension];
        Ok(ExtensionRun::Due(Box::new(ExtensionState {
            now: tx.now,
            timer,
            origin,
            values: tx.extension_state(extension)?,
            timer_names: tx.timer_names(extension)?.into_iter().collect(),
            notes_sent,
            notices_waiting: tx.waiting_approvals()?.iter().filter(is_its_notice).count(),
        })))
    }
}

/// What a run has asked for. Secrets are masked in it already.
#[derive(Default)]
pub struct ExtensionWrites {
    /// By key. `None` deletes the value.
    pub values: BTreeMap<String, Option<String>>,
    /// When each timer is due, and its data, by name. `None` clears the timer.
    pub timers: BTreeMap<String, Option<(Timestamp, Value)>>,
    /// For the session's model.
    pub notes: Vec<String>,
    /// For the inbox.
    pub notices: Vec<String>,
    pub status: Option<String>,
}

/// Applies a run's writes, records its result, and uses up the alarm that it was for.
pub struct FinishExtensionRun {
    pub extension: String,
    pub occasion: Occasion,
    pub origin: Option<Origin>,
    /// The function that was called, such as `tools.search`.
    pub hook: String,
    pub logs: String,
    pub result: Result<Value, Error>,
    /// A run that failed has none.
    pub writes: ExtensionWrites,
}

impl Command for FinishExtensionRun {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        let Self { extension, occasion, origin, hook, logs, result, writes } = self;
        if let Occasion::Alarm(seq) = occasion {
            tx.drop_alarm(seq)?;
        }
        // Those who wait for a method to be deactivated look again.
        tx.pending.has_logged = true;
        if !logs.is_empty() {
            log(tx, origin.as_ref(), EventKind::ExtensionSaid { extension: extension.clone(), text: logs })?;
        }
        if hook == "activate" && result.is_ok() {
            tx.store_alarm(&extension, tx.now, &Alarm { timer: None, origin: origin.clone() })?;
        }
        write(tx, &extension, origin.as_ref(), writes)?;
        if let Err(error) = &result {
            log(tx, origin.as_ref(), EventKind::ExtensionFailed { extension, hook, error: error.clone() })?;
        }
        if let Occasion::Session(origin, key) = occasion {
            tx.finish_call(origin.task, &key, &json::text(&result))?;
        }
        Ok(())
    }
}

fn write(tx: &mut Tx<'_>, extension: &str, origin: Option<&Origin>, writes: ExtensionWrites) -> Sql<()> {
    for (key, value) in &writes.values {
        tx.store_extension_value(extension, key, value.as_deref())?;
    }
    for (name, timer) in writes.timers {
        match timer {
            Some((due, data)) => {
                tx.store_alarm(extension, due, &Alarm { timer: Some((name, data)), origin: origin.cloned() })?;
            }
            None => tx.clear_timer(extension, &name)?,
        }
    }
    if let Some(&Origin { root, task, .. }) = origin {
        for text in writes.notes {
            tx.insert_notice(task, &format!("Note from the extension {extension}:\n{text}"), true)?;
            let preview = clip(&text, 100).into();
            tx.log(root, task, EventKind::ExtensionNoted { extension: extension.into(), preview })?;
        }
    }
    for text in writes.notices {
        let id = ApprovalId::from_bytes(tx.settings.random());
        // An id that is no task's, so that no task's end withdraws the notice.
        let none = tx.id(TaskId::new);
        let input = json!({ "text": text });
        let mut notice = Approval::new(id, tx.now, (none, none), vec![extension.into()], "notice".into(), input);
        notice.kind = ApprovalKind::Notice;
        tx.store_approval(&notice)?;
        super::notifications::of_approval(tx, &notice)?;
        log(tx, origin, EventKind::ExtensionSaid { extension: extension.into(), text })?;
    }
    match &writes.status {
        Some(text) => tx.store_extension_status(extension, text),
        None => Ok(()),
    }
}

/// Logs in a session's tree, unless that has been pruned.
fn log(tx: &mut Tx<'_>, origin: Option<&Origin>, event: EventKind) -> Sql<()> {
    let job = match origin {
        Some(origin) => tx.job(origin.task)?,
        None => None,
    };
    tx.log_about(job.map(|job| (job.root, job.id.task)), event)
}

/// The earliest alarm that waits for nothing but its time.
pub struct NextAlarm {
    /// The extensions that are loaded.
    pub active: Vec<String>,
    /// Those of them that may have timers.
    pub with_timers: Vec<String>,
}

/// What [`NextAlarm`] finds.
pub struct DueAlarm {
    pub seq: i64,
    pub extension: String,
    pub due: Timestamp,
}

impl Query for NextAlarm {
    type Answer = Option<DueAlarm>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Option<DueAlarm>> {
        // A timer may have fired since the backup.
        if tx.is_catching_up()? {
            return Ok(None);
        }
        let next = tx.next_alarm(&self.active, &self.with_timers)?;
        Ok(next.map(|(seq, extension, due)| DueAlarm { seq, extension, due }))
    }
}
