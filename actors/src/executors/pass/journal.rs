//! A pass's inputs. They are kept in memory until something depends on them, and only then committed.

use std::sync::Arc;

use rhizo_ledger::{
    Unsynced,
    commands::{AppendJournal, ReadJournal},
    rules::json,
};
use rhizo_schemas::{Digest, Error, ErrorCode, TaskId};
use serde::{Deserialize, Serialize};

use crate::{
    ports::{Output, Step},
    runtime::Env,
};

/// A pass that has been told more than this can go on reading, but can no longer be resumed.
const MAX_JOURNAL_BYTES: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) step: Step,
    /// What the step asked for. A replay must ask for the same.
    pub(super) asked: Digest,
    /// The calls that the step answers and that never ran.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) denied: Vec<u32>,
}

pub(super) fn asked(outputs: &[Output]) -> Digest {
    let mut parts = Vec::new();
    for output in outputs {
        match output {
            Output::Call { operation, input, step, .. } => {
                parts.push(Digest::of(&[operation.as_bytes(), input.as_bytes()]));
                parts.extend(step.as_ref().map(|step| Digest::of(&[step.as_bytes()])));
            }
            Output::SetTimer(_, delay) => parts.push(Digest::of(&[&delay.as_millis().to_le_bytes()])),
            _ => {}
        }
    }
    Digest::of(&parts.iter().map(|part| part.as_bytes().as_slice()).collect::<Vec<_>>())
}

pub(super) struct Journal {
    task: TaskId,
    pass: String,
    committed: u32,
    pending: Vec<String>,
    pending_bytes: usize,
    bytes: usize,
}

impl Journal {
    pub(super) fn new(task: TaskId, pass: String) -> Self {
        Self { task, pass, committed: 0, pending: Vec::new(), pending_bytes: 0, bytes: 0 }
    }

    /// Reads what has been committed, and goes on from there.
    pub(super) async fn load(&mut self, env: &Arc<Env>) -> Result<Vec<Entry>, Error> {
        let entries = env.query(ReadJournal { task: self.task, pass: self.pass.clone() }).await?;
        self.committed = entries.len() as u32;
        self.bytes = entries.iter().map(String::len).sum();
        let unreadable =
            |error| Error::new(ErrorCode::ReplayDiverged, format!("the pass's journal cannot be read: {error}"));
        entries.iter().map(|entry| serde_json::from_str(entry).map_err(unreadable)).collect()
    }

    pub(super) fn push(&mut self, entry: &Entry) {
        if self.bytes <= MAX_JOURNAL_BYTES {
            let text = json::text(entry);
            self.bytes += text.len();
            self.pending_bytes += text.len();
            self.pending.push(text);
        }
        if self.bytes > MAX_JOURNAL_BYTES {
            self.pending.clear();
            self.pending_bytes = 0;
        }
    }

    /// The size of the entries that are only in memory.
    pub(super) fn pending_bytes(&self) -> u64 {
        self.pending_bytes as u64
    }

    /// Whether it has every step, and so can rebuild its sandbox.
    pub(super) fn is_whole(&self) -> bool {
        self.bytes <= MAX_JOURNAL_BYTES
    }

    /// Queues the pending entries, ahead of whatever the next call writes.
    pub(super) fn commit(&mut self, env: &Env) -> Result<(), Error> {
        if !self.is_whole() {
            let message =
                "the pass has read over 64 MiB, too much to resume, so it may have no more effects; split the work";
            return Err(Error::new(ErrorCode::CallLimit, message));
        }
        if !self.pending.is_empty() {
            let entries = std::mem::take(&mut self.pending);
            let first_step = self.committed;
            self.pending_bytes = 0;
            self.committed += entries.len() as u32;
            env.submit(Unsynced(AppendJournal { task: self.task, pass: self.pass.clone(), first_step, entries }));
        }
        Ok(())
    }
}
