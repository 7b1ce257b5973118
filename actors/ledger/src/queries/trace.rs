//! A tree of tasks, folded from its events.

use std::collections::BTreeMap;

use rhizo_schemas::{Error, Event, EventKind, Outcome, TaskId, Timestamp, Usage};
use schemars::JsonSchema;
use serde::Serialize;

use super::TaskState;

/// One task or note of a [`Trace`].
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct TraceRow {
    /// The task's id.
    pub task: TaskId,
    /// The task whose session sent this one.
    pub parent: Option<TaskId>,
    /// Whether it is a note.
    pub note: bool,
    /// The task's sender.
    pub from: String,
    /// The task's recipient.
    pub to: String,
    /// The start of the task's input.
    pub preview: String,
    /// Where the task stands.
    pub state: TaskState,
    /// How the task ended.
    pub outcome: Option<Outcome>,
    /// Why the task did not complete.
    pub error: Option<Error>,
    /// When the task was sent.
    pub opened: Timestamp,
    /// When the task ended.
    pub ended: Option<Timestamp>,
    /// What the task itself has spent, without its descendants.
    pub usage: Usage,
    /// How many calls its scripts and its model have made.
    pub calls: u32,
    /// How often the task was resumed after a stop or a crash.
    pub restarts: u32,
    /// What its scripts have logged, and what an outside agent has said.
    pub logs: Vec<String>,
    /// The git branch that holds the task's work.
    pub branch: Option<String>,
    /// What the operator should know of its workspace: work that is on no branch, or changes that it did not get.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The tasks and notes that it has sent, in order.
    #[serde(skip)]
    pub children: Vec<TaskId>,
    #[serde(skip)]
    has_started: bool,
    #[serde(skip)]
    is_paused: bool,
}

/// Who delegated what to whom, and how far each task has come.
///
/// It is made from events, so it can also follow a running tree: [`add`](Self::add) each event as it comes.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    rows: BTreeMap<TaskId, TraceRow>,
    tops: Vec<TaskId>,
}

impl Trace {
    /// Takes in the next event of the tree.
    pub fn add(&mut self, event: &Event) {
        let Some(task) = event.task else { return };
        if let Some(row) = TraceRow::opened_by(task, event) {
            match row.parent.and_then(|parent| self.rows.get_mut(&parent)) {
                Some(parent) => parent.children.push(task),
                None => self.tops.push(task),
            }
            self.rows.insert(task, row);
        } else if let Some(row) = self.rows.get_mut(&task) {
            row.add(event);
        }
    }

    /// The row of one task.
    pub fn row(&self, task: TaskId) -> Option<&TraceRow> {
        self.rows.get(&task)
    }

    /// The root, or in a tree from another node the tasks whose parents are there.
    pub fn tops(&self) -> &[TaskId] {
        &self.tops
    }

    /// Every row, each before its children.
    pub fn rows(&self) -> Vec<&TraceRow> {
        self.tops.iter().flat_map(|top| self.rows_under(*top)).collect()
    }

    /// The rows of a task and of its descendants, each before its children.
    pub fn rows_under(&self, task: TaskId) -> Vec<&TraceRow> {
        let mut rows = Vec::new();
        let mut stack = vec![task];
        while let Some(task) = stack.pop() {
            if let Some(row) = self.row(task) {
                stack.extend(row.children.iter().rev());
                rows.push(row);
            }
        }
        rows
    }

    /// What the whole tree has spent on this node.
    pub fn usage(&self) -> Usage {
        let mut total = Usage::default();
        for row in self.rows.values() {
            total += row.usage;
        }
        total
    }
}

impl<'a> FromIterator<&'a Event> for Trace {
    fn from_iter<I: IntoIterator<Item = &'a Event>>(events: I) -> Self {
        let mut trace = Self::default();
        for event in events {
            trace.add(event);
        }
        trace
    }
}

impl TraceRow {
    fn opened_by(task: TaskId, event: &Event) -> Option<Self> {
        let (EventKind::TaskOpened { from, to, parent, preview } | EventKind::NoteOpened { from, to, parent, preview }) =
            &event.kind
        else {
            return None;
        };
        Some(Self {
            task,
            parent: *parent,
            note: matches!(event.kind, EventKind::NoteOpened { .. }),
            from: from.clone(),
            to: to.clone(),
            preview: preview.clone(),
            state: TaskState::Queued,
            outcome: None,
            error: None,
            opened: event.at,
            ended: None,
            usage: Usage::default(),
            calls: 0,
            restarts: 0,
            logs: Vec::new(),
            branch: None,
            warnings: Vec::new(),
            children: Vec::new(),
            has_started: false,
            is_paused: false,
        })
    }

    fn add(&mut self, event: &Event) {
        match &event.kind {
            EventKind::SessionStarted { resumed, .. } => {
                self.has_started = true;
                self.is_paused = false;
                self.restarts += u32::from(*resumed);
            }
            EventKind::TaskAccepted {} => self.has_started = true,
            EventKind::Paused {} => self.is_paused = true,
            EventKind::Resumed {} => self.is_paused = false,
            EventKind::TaskEnded { outcome, error } | EventKind::WorkEnded { outcome, error } => {
                self.outcome = Some(*outcome);
                self.error.clone_from(error);
                self.ended = Some(event.at);
            }
            EventKind::PassEnded(report) => {
                self.calls += report.calls.len() as u32 + report.calls_omitted;
                self.logs.extend(report.logs.iter().cloned());
            }
            EventKind::OutsideOutput { text } => self.logs.push(text.clone()),
            EventKind::WorkspaceLeased { branch, warning, .. } => {
                self.branch.clone_from(branch);
                self.warnings.extend(warning.clone());
            }
            EventKind::WorkspaceReleased { problem: Some(problem) } => {
                let agent = &self.to;
                self.warnings
                    .push(format!("some work of `{agent}` is only in its folder, and not on its branch: {problem}"));
            }
            EventKind::ModelCharged { usage } => self.usage += *usage,
            EventKind::ModelResponded { usage, calls, .. } => {
                // A script's own calls are counted when its pass ends.
                self.calls += calls.iter().filter(|name| *name != "execute").count() as u32;
                self.usage += *usage;
            }
            _ => {}
        }
        self.state = TaskState::of(self.outcome, self.is_paused, self.has_started);
    }
}
