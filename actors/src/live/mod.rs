//! What a node's tasks are doing at this moment, for whoever watches. Nothing here is stored, and no work rests on it.

mod printed;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use rhizo_schemas::{Doing, OpenCall, OpenResponse, TaskId};
use tokio::sync::Notify;

use self::printed::Printed;
pub(crate) use self::printed::without_colours;
use crate::{rules::redact::Redactor, sync::lock};

/// The responses and calls that are under way on one node.
#[derive(Default)]
pub(crate) struct Board {
    items: Mutex<BTreeMap<u64, Item>>,
    changes: AtomicU64,
    pub(crate) changed: Notify,
}

struct Item {
    root: TaskId,
    task: TaskId,
    kind: Kind,
}

enum Kind {
    Response(OpenResponse),
    Call(Arc<RunningCall>),
}

/// A call, with what it has printed. It outlives its call if that leaves a process in the background.
pub(crate) struct RunningCall {
    board: Arc<Board>,
    operation: String,
    summary: String,
    pub(crate) model_call: Option<String>,
    printed: Mutex<Printed>,
}

/// Keeps a response or a call on the board until it is dropped.
pub(crate) struct Listed {
    board: Arc<Board>,
    id: u64,
}

impl Board {
    pub(crate) fn changes(&self) -> u64 {
        self.changes.load(Ordering::Relaxed)
    }

    /// Returns the new count of changes.
    fn announce_change(&self) -> u64 {
        let changes = self.changes.fetch_add(1, Ordering::Relaxed) + 1;
        self.changed.notify_waiters();
        changes
    }

    fn list(self: &Arc<Self>, root: TaskId, task: TaskId, kind: Kind) -> Listed {
        let mut items = lock(&self.items);
        let id = self.announce_change();
        items.insert(id, Item { root, task, kind });
        Listed { board: self.clone(), id }
    }

    /// Lists a response that will have this place in its transcript.
    pub(crate) fn list_response(self: &Arc<Self>, root: TaskId, task: TaskId, turn: u32) -> Listed {
        self.list(root, task, Kind::Response(OpenResponse { turn, ..OpenResponse::default() }))
    }

    pub(crate) fn list_call(self: &Arc<Self>, root: TaskId, task: TaskId, call: Arc<RunningCall>) -> Listed {
        self.list(root, task, Kind::Call(call))
    }

    /// What the tasks of one tree, or of all, are doing.
    pub(crate) fn tasks(&self, only_root: Option<TaskId>, redactor: &Redactor) -> Vec<Doing> {
        let mut tasks = BTreeMap::new();
        let mut calls = Vec::new();
        for (&id, &Item { root, task, ref kind }) in lock(&self.items).iter() {
            if only_root.is_some_and(|only| only != root) {
                continue;
            }
            let doing = tasks.entry(task).or_insert(Doing { root, task, response: None, calls: Vec::new() });
            match kind {
                Kind::Response(response) => doing.response = Some(OpenResponse { id, ..response.clone() }),
                Kind::Call(call) => calls.push((task, id, call.clone())),
            }
        }
        // Masking runs the user's hooks, so it is done without the lock that every call takes.
        for (task, id, call) in calls {
            if let Some(doing) = tasks.get_mut(&task) {
                doing.calls.push(call.describe(id, redactor));
            }
        }
        tasks.into_values().collect()
    }
}

impl Listed {
    /// Adds masked words to a response.
    pub(crate) fn add_words(&self, words: &str) {
        self.change_response(|response| {
            response.text += words;
            response.is_thinking = false;
        });
    }

    /// Notes that a response's model is reasoning.
    pub(crate) fn mark_thinking(&self) {
        self.change_response(|response| response.is_thinking = true);
    }

    fn change_response(&self, change: impl FnOnce(&mut OpenResponse)) {
        if let Some(Item { kind: Kind::Response(response), .. }) = lock(&self.board.items).get_mut(&self.id) {
            change(response);
            self.board.announce_change();
        }
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        lock(&self.board.items).remove(&self.id);
        self.board.announce_change();
    }
}

impl RunningCall {
    pub(crate) fn new(board: &Arc<Board>, operation: &str, summary: String, model_call: Option<String>) -> Arc<Self> {
        let printed = Mutex::default();
        Arc::new(Self { board: board.clone(), operation: operation.into(), summary, model_call, printed })
    }

    pub(crate) fn print(&self, bytes: &[u8]) {
        lock(&self.printed).push(bytes);
        self.board.announce_change();
    }

    /// The start and the end of what the call has printed, once no more will come.
    pub(crate) fn whole_output(&self, redactor: &Redactor) -> String {
        let printed = lock(&self.printed).clone();
        printed.text(|text| redactor.text(text))
    }

    fn describe(&self, id: u64, redactor: &Redactor) -> OpenCall {
        let printed = lock(&self.printed).clone();
        OpenCall {
            id,
            operation: self.operation.clone(),
            summary: redactor.text(self.summary.clone()),
            model_call: self.model_call.clone(),
            output: printed.text(|mut text| redactor.take_settled(&mut text)),
        }
    }
}
