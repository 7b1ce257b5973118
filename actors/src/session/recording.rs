//! Recording a session's calls, so that its task can be replayed in a simulation.

use std::{
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use rhizo_ledger::{
    Unsynced,
    commands::{EndedCall, Record, Recorded},
};
use rhizo_schemas::{
    Error, Timestamp,
    fleet::Access,
    recording::{RecordedCall, ToolLabels, runs_live},
};
use serde_json::Value;

use super::Session;
use crate::{fleet::Tool, ports::CallRefused};

/// How many calls a session has begun, and how many are under way.
#[derive(Default)]
pub(super) struct CallCounts {
    begun: AtomicU32,
    open: AtomicU32,
}

/// Counts a call as under way.
pub(super) struct Open<'a>(&'a CallCounts);

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Ordering::Relaxed);
    }
}

/// What is known of a call at its start.
pub(super) struct Begun {
    began: (Timestamp, u32),
    overlaps: bool,
    /// A call that runs live keeps no copy, except for a simulation to show.
    input: Option<Value>,
}

pub(super) fn begin<'a>(session: &'a Session, operation: &str, input: Option<&Value>) -> (Begun, Open<'a>) {
    let counts = &session.call_counts;
    let is_kept = !runs_live(operation) || session.env.ports.probe.is_some();
    let begun = Begun {
        began: (session.env.clock.now(), counts.begun.fetch_add(1, Ordering::Relaxed)),
        overlaps: counts.open.fetch_add(1, Ordering::Relaxed) > 0,
        input: if is_kept { input.cloned() } else { None },
    };
    (begun, Open(counts))
}

/// Names a call, and the tool that it is of.
pub(super) struct Named<'a> {
    pub(super) key: &'a str,
    pub(super) operation: &'a str,
    pub(super) tool: Option<&'a Tool>,
}

impl Begun {
    /// Queues the call's answer for the ledger. `took` is the time of its tool alone.
    pub(super) fn record(&self, session: &Session, call: Named<'_>, answer: &Result<Value, Error>, took: Duration) {
        let is_live = runs_live(call.operation);
        if is_live && answer.is_ok() {
            return;
        }
        let redactor = session.env.redactor();
        let recorded = RecordedCall {
            operation: call.operation.into(),
            input: if is_live { None } else { self.input.clone().map(|input| redactor.value(input)) },
            result: answer.as_ref().map_or(Value::Null, |value| redactor.value(value.clone())),
            error: answer.as_ref().err().map(|error| redactor.error(error.clone())),
            ms: took.as_millis() as u64,
            overlaps: self.overlaps,
        };
        let labels = call.tool.map(|tool| ToolLabels {
            read_only: tool.access == Access::Read,
            replay_safe: tool.replay_safe,
            confirm: tool.confirm,
        });
        let ended = session.env.clock.now();
        let entry = EndedCall { call: recorded, labels, began: self.began, ended };
        let job = &session.job;
        let (task, key) = match job.options.compensates {
            Some(undone) => (undone, format!("undo:{}", call.key)),
            None => (job.task(), call.key.into()),
        };
        session.env.submit(Unsynced(Record::new(job.row.root, task, key, &Recorded::Call(Box::new(entry)))));
    }

    /// Shows a simulation a call that has ended without its tool.
    pub(super) fn show_refusal(&self, session: &Session, operation: &str, error: &Error) {
        if let Some(probe) = &session.env.ports.probe {
            probe.refused(CallRefused {
                task: session.job.options.compensates.unwrap_or(session.job.task()),
                agent: session.profile.name.to_string(),
                operation: operation.into(),
                input: self.input.clone().unwrap_or_default(),
                error: error.clone(),
            });
        }
    }
}

/// Records a model's call that never reached the pipeline, such as one of a tool that it was not offered.
pub(crate) fn record_refusal(session: &Session, key: &str, operation: &str, error: &Error) {
    let (begun, _open) = begin(session, operation, None);
    begun.record(session, Named { key, operation, tool: None }, &Err(error.clone()), Duration::ZERO);
    begun.show_refusal(session, operation, error);
}

/// If a value that mail or a transcript will hold has a secret in it, records what a recording shows in its place.
pub(crate) fn mask(session: &Session, value: impl FnOnce() -> Value) {
    let redactor = session.env.redactor();
    if redactor.is_idle() {
        return;
    }
    let original = value();
    let masked = redactor.value(original.clone());
    if masked != original {
        session.env.submit(Record::mask(session.job.row.root, &original, masked));
    }
}
