//! A tree of tasks, folded from events. `run` shows it live, and `trace` afterwards.

use std::collections::BTreeMap;

use rhizo_schemas::{Error, Event, EventKind, Outcome, TaskId, Timestamp, Usage};
use serde::Serialize;

use super::output::{count, one_line};

/// One task or note.
#[derive(Serialize)]
pub(super) struct Row {
    pub(super) task: TaskId,
    pub(super) parent: Option<TaskId>,
    pub(super) note: bool,
    pub(super) from: String,
    pub(super) to: String,
    pub(super) preview: String,
    /// `queued`, `running`, `paused`, or the outcome.
    pub(super) state: &'static str,
    pub(super) outcome: Option<Outcome>,
    pub(super) error: Option<Error>,
    pub(super) opened: Timestamp,
    pub(super) ended: Option<Timestamp>,
    /// Its own, without its descendants'.
    pub(super) usage: Usage,
    pub(super) calls: u32,
    pub(super) restarts: u32,
    pub(super) logs: Vec<String>,
    pub(super) branch: Option<String>,
    #[serde(skip)]
    children: Vec<TaskId>,
}

impl Row {
    /// Everything but its error and its logs, on one line.
    pub(super) fn summary(&self, now: Timestamp) -> String {
        let seconds = self.ended.unwrap_or(now).since(self.opened).as_secs_f64();
        let mut facts = vec![format!("{} {seconds:.1}s", self.state)];
        facts.extend((self.calls > 0).then(|| count(self.calls, "call")));
        let tokens = self.usage.input_tokens.saturating_add(self.usage.output_tokens);
        facts.extend((tokens > 0).then(|| count(tokens, "token")));
        facts.extend((self.restarts > 0).then(|| count(self.restarts, "restart")));
        let kind = if self.note { " (note)" } else { "" };
        format!("{}{kind}  {}  {}", self.to, facts.join(", "), one_line(&self.preview))
    }
}

#[derive(Default)]
pub(super) struct Tree {
    rows: BTreeMap<TaskId, Row>,
    /// The rows whose parents are not on this node.
    tops: Vec<TaskId>,
}

impl Tree {
    pub(super) fn take(&mut self, event: &Event) {
        let Some(task) = event.task else { return };
        if let EventKind::TaskOpened { from, to, parent, preview }
        | EventKind::NoteOpened { from, to, parent, preview } = &event.kind
        {
            match parent.and_then(|parent| self.rows.get_mut(&parent)) {
                Some(parent) => parent.children.push(task),
                None => self.tops.push(task),
            }
            let row = Row {
                task,
                parent: *parent,
                note: matches!(event.kind, EventKind::NoteOpened { .. }),
                from: from.clone(),
                to: to.clone(),
                preview: preview.clone(),
                state: "queued",
                outcome: None,
                error: None,
                opened: event.at,
                ended: None,
                usage: Usage::default(),
                calls: 0,
                restarts: 0,
                logs: Vec::new(),
                branch: None,
                children: Vec::new(),
            };
            self.rows.insert(task, row);
        }
        let Some(row) = self.rows.get_mut(&task) else { return };
        match &event.kind {
            EventKind::SessionStarted { resumed, .. } => {
                (row.state, row.restarts) = ("running", row.restarts + u32::from(*resumed))
            }
            EventKind::TaskAccepted {} if row.ended.is_none() => row.state = "running",
            EventKind::Paused {} if row.ended.is_none() => row.state = "paused",
            EventKind::TaskEnded { outcome, error } | EventKind::WorkEnded { outcome, error } => {
                (row.state, row.outcome, row.error, row.ended) =
                    (outcome.as_str(), Some(*outcome), error.clone(), Some(event.at));
            }
            EventKind::PassEnded(report) => {
                row.calls += report.calls.len() as u32 + report.calls_omitted;
                row.logs.extend(report.logs.iter().cloned());
            }
            EventKind::OutsideOutput { text } => row.logs.push(text.clone()),
            EventKind::WorkspaceLeased { branch, .. } => row.branch.clone_from(branch),
            EventKind::ModelCharged { usage } => add(&mut row.usage, *usage),
            EventKind::ModelResponded { usage, calls, .. } => {
                row.calls += calls.iter().filter(|name| *name != "execute").count() as u32;
                add(&mut row.usage, *usage);
            }
            _ => {}
        }
    }

    pub(super) fn row(&self, task: TaskId) -> Option<&Row> {
        self.rows.get(&task)
    }

    pub(super) fn usage(&self) -> Usage {
        let mut total = Usage::default();
        self.rows.values().for_each(|row| add(&mut total, row.usage));
        total
    }

    /// `3 tasks: 2 completed, 1 running`.
    pub(super) fn tally(&self) -> String {
        let mut states = BTreeMap::<&str, u64>::new();
        self.rows.values().filter(|row| !row.note).for_each(|row| *states.entry(row.state).or_default() += 1);
        let parts: Vec<String> = states.iter().map(|(state, number)| format!("{number} {state}")).collect();
        format!("{}: {}", count(states.values().sum::<u64>(), "task"), parts.join(", "))
    }

    /// The rows under `top`, or all, parents first, each with the lines that lead to it.
    pub(super) fn walk(&self, top: Option<TaskId>, keep: &dyn Fn(&Row) -> bool) -> Vec<(String, &Row)> {
        let tops = top.map_or_else(|| self.tops.clone(), |top| vec![top]);
        let mut stack: Vec<_> =
            tops.iter().rev().filter_map(|top| self.row(*top)).map(|row| (String::new(), row)).collect();
        let mut rows = Vec::new();
        while let Some((lines, row)) = stack.pop() {
            let indent = continued(&lines);
            let children = row.children.iter().rev().filter_map(|child| self.row(*child)).filter(|child| keep(child));
            stack.extend(
                children
                    .enumerate()
                    .map(|(from_end, child)| (format!("{indent}{}", if from_end == 0 { "└─ " } else { "├─ " }), child)),
            );
            rows.push((lines, row));
        }
        rows
    }
}

/// The lines beside what comes under a row.
pub(super) fn continued(lines: &str) -> String {
    lines.replace("├─ ", "│  ").replace("└─ ", "   ")
}

pub(super) fn add(total: &mut Usage, more: Usage) {
    total.input_tokens = total.input_tokens.saturating_add(more.input_tokens);
    total.output_tokens = total.output_tokens.saturating_add(more.output_tokens);
    total.cost_usd = total.cost_usd.zip(more.cost_usd).map(|(total, more)| total + more);
    total.estimated |= more.estimated;
}
