//! What `run` shows while it waits: logs and warnings always, and on a terminal the live tree.

use std::collections::BTreeMap;

use console::{Term, style, truncate_str};
use indicatif::{ProgressBar, ProgressStyle};

use super::{
    output,
    time::{self, next_try, roughly},
    tree::{self, Twig},
};
use crate::{
    Compensation, ErrorCode, Event, EventKind, Outcome, Records, TaskId, TaskState, Timestamp, Trace, Usage,
    text::{count, one_line},
};

const MAX_ROWS: usize = 20;

pub(super) struct Progress {
    trace: Trace,
    /// Draws nothing unless standard error is a terminal.
    live: ProgressBar,
    seen: u64,
    /// Events up to here are from earlier runs: part of the tree, but no news.
    old: u64,
    /// The last event that was looked at for warnings of the whole node.
    warned: u64,
    /// The root's logs go into the JSON result instead.
    quiet_root: bool,
}

/// Prints what modules have reported since the event numbered `after`. Returns the number to go on from.
fn warn_of_modules(records: &Records, after: u64) -> u64 {
    let last = records.last_event().unwrap_or(after);
    for event in records.node_events(after, last).unwrap_or_default() {
        if let EventKind::ModuleWarning { module, message } = event.kind {
            output::warn(&one_line(&format!("the module `{module}`: {message}")));
        }
    }
    last
}

impl Progress {
    pub(super) fn new(old: u64, quiet_root: bool) -> Self {
        let style = ProgressStyle::with_template("{msg}").unwrap_or_else(|_| ProgressStyle::default_spinner());
        Self {
            trace: Trace::default(),
            live: ProgressBar::new_spinner().with_style(style),
            seen: 0,
            old,
            warned: old,
            quiet_root,
        }
    }

    pub(super) fn update(&mut self, records: &Records, root: TaskId) {
        self.warned = self.live.suspend(|| warn_of_modules(records, self.warned));
        // A ledger that cannot be read stops the node, which reports it.
        while let Ok(page) = records.page_of_events(Some(root), self.seen)
            && !page.is_empty()
        {
            for event in page {
                self.seen = event.seq;
                self.trace.add(&event);
                if event.seq > self.old {
                    self.announce(&event, records, root);
                }
            }
        }
        if !self.live.is_hidden() {
            self.live.set_message(self.draw(&records.provider_waits().unwrap_or_default()));
        }
    }

    /// Takes the tree off the screen until the next update.
    pub(super) fn hide(&mut self) {
        self.live.finish_and_clear();
        self.live = ProgressBar::new_spinner().with_style(self.live.style());
    }

    /// Clears the tree, and returns what it has spent.
    pub(super) fn finish(self) -> Usage {
        self.live.finish_and_clear();
        self.trace.usage()
    }

    fn announce(&self, event: &Event, records: &Records, root: TaskId) {
        let Some(row) = event.task.and_then(|task| self.trace.row(task)) else { return };
        // Each line carries its author's name, so that none can pass for Rhizo's own.
        let quote = |author: &str, text: &str| {
            self.live.suspend(|| text.lines().for_each(|line| output::say(&format!("[{author}] {line}"))))
        };
        let warn = |text: String| self.live.suspend(|| output::warn(&one_line(&text)));
        match &event.kind {
            EventKind::PassEnded(_) if self.quiet_root && row.task == root => {}
            EventKind::PassEnded(report) => {
                let author = if row.to == "operator" { "exec" } else { &row.to };
                report.logs.iter().for_each(|line| quote(author, line));
            }
            EventKind::NoteOpened { from, to, preview, .. } if to == "operator" => {
                quote(&format!("note from {from}"), preview)
            }
            EventKind::WorkEnded { outcome: Outcome::Failed, error: Some(error) } => {
                warn(format!("`{}` failed on a note: {error}", row.to))
            }
            EventKind::TaskEnded { error: Some(error), .. }
                if row.task != root && error.code == ErrorCode::ModelFailed =>
            {
                warn(format!("task {:.16} has failed: {}", row.task, error.message))
            }
            EventKind::EngineFault { engine, detail } => {
                warn(format!("the JavaScript engine ({engine}) failed: {detail}"))
            }
            EventKind::ExtensionSaid { extension, text } => quote(&format!("extension {extension}"), text),
            EventKind::ExtensionFailed { extension, hook, error } => {
                warn(format!("the extension `{extension}` failed in `{hook}`: {}", error.message))
            }
            EventKind::OutsideOutput { text } => quote(&row.to, text),
            EventKind::WorkspaceLeased { branch, folder, warning } => {
                warning.iter().for_each(|warning| warn(warning.clone()));
                let place = branch.as_ref().map_or(format!("in {folder}"), |branch| format!("on the branch {branch}"));
                self.live.suspend(|| output::say(&format!("`{}` works {place}, as task {:.16}", row.to, row.task)));
            }
            EventKind::WorkspaceReleased { problem: Some(problem) } => {
                warn(format!("some work of `{}` is only in its folder, and not on its branch: {problem}", row.to))
            }
            EventKind::WorkspaceFailed { error } if row.task != root => {
                warn(format!("`{}` could not start: {}", row.to, error.message))
            }
            EventKind::WorktreesMerged { branch, conflicts, .. } => {
                let how = if *conflicts == 0 {
                    String::new()
                } else {
                    format!(", with conflicts in {}", count(*conflicts, "file"))
                };
                self.live.suspend(|| output::say(&format!("`{}` has merged work on the branch {branch}{how}", row.to)));
            }
            EventKind::ModelRetried { reason, until } => {
                let wait = until.map(|until| format!(" in {}", roughly(until.since(event.at)))).unwrap_or_default();
                warn(format!("asking the model of `{}` again{wait}: {reason}", row.to));
            }
            EventKind::ModelChanged { model, reason } => {
                warn(format!("`{}` goes on with the model {model}: {reason}", row.to))
            }
            EventKind::TaskInLine { behind } if row.task == root => {
                let mut line = format!("It waits for task {behind:.16}, of the same session.");
                if records.status(*behind).is_ok_and(|ahead| ahead.state == TaskState::Paused) {
                    line +=
                        &format!(" That one is paused: `rhizo resume {behind:.16}`, or `rhizo cancel {behind:.16}`.");
                }
                self.live.suspend(|| output::say(&line));
            }
            EventKind::WaitBegan { signal: Some(name), .. } if row.task == root => {
                let line = format!("`{}` waits for the signal `{name}` to task {:.16}", row.to, row.task);
                self.live.suspend(|| output::say(&one_line(&line)));
            }
            EventKind::StepRetried { step, error } => {
                warn(format!("`{}` tries the step `{step}` again: {}", row.to, error.message))
            }
            EventKind::CompensationEnded(Compensation { operation, error, .. }) => match error {
                Some(error) => {
                    warn(format!("the compensation `{operation}` of `{}` did not complete: {error}", row.to))
                }
                None => self.live.suspend(|| output::say(&format!("`{}` has compensated with `{operation}`", row.to))),
            },
            EventKind::ModelCorrected { note } => warn(format!("the model of `{}` is told: {note}", row.to)),
            _ => {}
        }
    }

    /// The whole tree if it fits, and otherwise what is running or went wrong. `waits` has each next try at a provider.
    fn draw(&self, waits: &BTreeMap<TaskId, Timestamp>) -> String {
        let (height, width) = Term::stderr().size();
        let room = MAX_ROWS.min(usize::from(height).saturating_sub(3));
        let now = time::now();
        let mut twigs = tree::walk(&self.trace, self.trace.tops(), |_| true);
        if twigs.len() > room {
            let is_dull = |state| matches!(state, TaskState::Ended(Outcome::Completed) | TaskState::Queued);
            twigs = tree::walk(&self.trace, self.trace.tops(), |row| !is_dull(row.state));
        }
        let line = |Twig { lines, row }: &Twig<'_>| {
            if let Some(until) = waits.get(&row.task) {
                let mark = style("◌").yellow().for_stderr();
                return format!("{lines}{mark} {}  waits for its model's provider, {}", row.to, next_try(*until, now));
            }
            let mark = match row.state {
                TaskState::Ended(Outcome::Completed) => style("✓").green(),
                TaskState::Running => style("●").cyan(),
                TaskState::Queued | TaskState::Paused => style("○").dim(),
                _ => style("✗").red(),
            };
            format!("{lines}{} {}", mark.for_stderr(), tree::summary(row, now))
        };
        let tally = style(tree::tally(&self.trace)).for_stderr().dim().to_string();
        let lines = twigs.iter().take(room).map(line).chain([tally]);
        lines
            .map(|line| truncate_str(&line, usize::from(width).saturating_sub(1), "…").into_owned())
            .collect::<Vec<_>>()
            .join("\n")
    }
}
