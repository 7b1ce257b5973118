//! What is shown of a running tree: logs and warnings always, and on a terminal its words and what each agent does.

use std::{sync::Arc, time::Duration};

use super::{feed::Feed, live_tree, output, terminal::screen, time::roughly};
use crate::{
    Activity, Compensation, ErrorCode, Event, EventKind, Outcome, Project, Records, TaskId, TaskState, Trace, Usage,
    service::{Live, Watcher},
    text::{count, one_line},
};

/// The ledger is looked at no more often than this.
pub(super) const REFRESH: Duration = Duration::from_millis(100);

pub(super) struct Progress {
    root: TaskId,
    trace: Trace,
    seen: u64,
    /// Events up to here are from earlier runs: part of the tree, but no news.
    old: u64,
    /// The last event that was looked at for warnings of the whole node.
    pub(super) warned: u64,
    /// Whether the root's logs go into a JSON result instead.
    pub(super) is_root_quiet: bool,
    project: Project,
    /// A terminal shows what this sees. Elsewhere it only says when to look, and a quick task needs none.
    watcher: Option<Watcher>,
    live: Option<Arc<Live>>,
    waits: Vec<Activity>,
    feed: Option<Feed>,
}

/// Prints what modules have reported since the event numbered `after`. Returns the number to go on from.
pub(super) fn warn_of_modules(records: &Records, after: u64) -> u64 {
    let last = records.last_event().unwrap_or(after);
    for event in records.node_events(after, last).unwrap_or_default() {
        if let EventKind::ModuleWarning { module, message } = event.kind {
            output::warn(&one_line(&format!("the module `{module}`: {message}")));
        }
    }
    last
}

impl Progress {
    /// Events up to the one numbered `old` are not announced.
    pub(super) fn new(project: &Project, root: TaskId, old: u64) -> Self {
        Self {
            root,
            trace: Trace::default(),
            seen: 0,
            old,
            warned: old,
            is_root_quiet: false,
            watcher: if screen::is_live() { Some(Watcher::start(project, Some(root))) } else { None },
            project: project.clone(),
            live: None,
            waits: Vec::new(),
            feed: None,
        }
    }

    /// Also prints one task's transcript as it grows.
    pub(super) fn with_feed(self, feed: Feed) -> Self {
        Self { feed: Some(feed), ..self }
    }

    /// Resolves when there may be something new to show. On a terminal there always is: the times go on.
    pub(super) async fn news(&mut self) {
        if !screen::is_live() && !output::has_terminal() {
            self.watcher.get_or_insert_with(|| Watcher::start(&self.project, Some(self.root))).changed().await;
        }
    }

    /// Prints what is new. A ledger that cannot be read stops the node, which reports it.
    pub(super) fn update(&mut self, records: &Records) {
        self.live = self.watcher.as_ref().and_then(Watcher::latest);
        if let Some(feed) = &mut self.feed {
            let doing = self.live.as_ref().and_then(|live| live.of(feed.task));
            let _ = feed.update(records, doing, records.last_event().unwrap_or_default());
        }
        self.warned = warn_of_modules(records, self.warned).max(self.old);
        while let Ok(page) = records.page_of_events(Some(self.root), self.seen)
            && !page.is_empty()
        {
            for event in page {
                self.seen = event.seq;
                self.trace.add(&event);
                if event.seq > self.old {
                    self.announce(&event, records);
                }
            }
        }
        if screen::is_live() {
            self.waits = records.activities().unwrap_or_default();
        }
    }

    /// The root's agent, once its words are streamed and its model has been asked.
    pub(super) fn model_at_work(&self) -> Option<&str> {
        let row = self.trace.row(self.feed.as_ref()?.task)?;
        let is_asking = self.live.as_ref()?.of(row.task).is_some_and(|doing| doing.response.is_some());
        if is_asking || row.usage.output_tokens > 0 { Some(&row.to) } else { None }
    }

    pub(super) fn has_running_calls(&self) -> bool {
        self.live.iter().flat_map(|live| &live.tasks).any(|doing| !doing.calls.is_empty())
    }

    /// The live lines, with room left for `below` more: the line that the model is writing, and the tree.
    pub(super) fn lines(&self, below: usize) -> Vec<String> {
        if !screen::is_live() {
            return Vec::new();
        }
        let size = screen::size();
        let room = size.height.saturating_sub(below);
        let mut lines = Vec::new();
        if let Some(feed) = &self.feed {
            lines = feed.unfinished_line().lines().flat_map(|line| screen::wrap(line, size.width)).collect();
            lines.drain(..lines.len().saturating_sub(room / 2));
            lines.push(String::new());
        }
        lines.extend(live_tree::draw(&self.trace, self.live.as_deref(), &self.waits, room.saturating_sub(lines.len())));
        lines
    }

    /// Prints the rest, and clears the live lines. Returns the model's last words, if they were printed last.
    pub(super) fn finish(&mut self, records: &Records) -> Option<String> {
        self.update(records);
        screen::clear();
        let mut feed = self.feed.take()?;
        let _ = feed.finish(records);
        feed.last_words
    }

    /// What the tree has spent.
    pub(super) fn usage(&self) -> Usage {
        self.trace.usage()
    }

    fn announce(&self, event: &Event, records: &Records) {
        let root = self.root;
        let Some(row) = event.task.and_then(|task| self.trace.row(task)) else { return };
        // Each line carries its author's name, so that none can pass for Rhizo's own.
        let quote = |author: &str, text: &str| text.lines().for_each(|line| output::say(&format!("[{author}] {line}")));
        let warn = |text: String| output::warn(&one_line(&text));
        match &event.kind {
            EventKind::PassEnded(_) if self.is_root_quiet && row.task == root => {}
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
                output::say(&format!("`{}` works {place}, as task {:.16}", row.to, row.task));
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
                output::say(&format!("`{}` has merged work on the branch {branch}{how}", row.to));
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
                output::say(&line);
            }
            EventKind::WaitBegan { signal: Some(name), .. } if row.task == root => {
                let line = format!("`{}` waits for the signal `{name}` to task {:.16}", row.to, row.task);
                output::say(&one_line(&line));
            }
            EventKind::StepRetried { step, error } => {
                warn(format!("`{}` tries the step `{step}` again: {}", row.to, error.message))
            }
            EventKind::CompensationEnded(Compensation { operation, error, .. }) => match error {
                Some(error) => {
                    warn(format!("the compensation `{operation}` of `{}` did not complete: {error}", row.to))
                }
                None => output::say(&format!("`{}` has compensated with `{operation}`", row.to)),
            },
            EventKind::ModelCorrected { note } => warn(format!("the model of `{}` is told: {note}", row.to)),
            _ => {}
        }
    }
}
