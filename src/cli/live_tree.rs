//! A tree of tasks while it runs: what each agent is doing now, and the dollars so far.

use console::style;

use super::{
    cost::short_dollars,
    terminal::screen,
    time::{self, next_try, roughly},
    tree::{self, Twig},
};
use crate::{
    Activity, Outcome, TaskState, Timestamp, Trace, TraceRow, Usage, WaitsFor,
    service::{Doing, Live},
    text::{clip, count, one_line},
};

const MAX_ROWS: usize = 40;

/// At most `height` lines: the whole tree if it fits, and otherwise what is running or went wrong.
pub(super) fn draw(trace: &Trace, live: Option<&Live>, waits: &[Activity], height: usize) -> Vec<String> {
    let room = MAX_ROWS.min(height.saturating_sub(1));
    let mut twigs = tree::walk(trace, trace.tops(), |_| true);
    if twigs.len() > room {
        let is_dull = |row: &TraceRow| matches!(row.state, TaskState::Ended(Outcome::Completed) | TaskState::Queued);
        twigs = tree::walk(trace, trace.tops(), |row| !is_dull(row) || row.parent.is_none());
    }
    if twigs.len() > room {
        twigs = tree::walk(trace, trace.tops(), |row| row.state == TaskState::Running);
    }
    let now = time::now();
    let line = |Twig { lines, row }: &Twig<'_>| {
        let doing = live.and_then(|live| live.of(row.task));
        format!("{lines}{}", describe(row, doing, waits.iter().find(|wait| wait.task == row.task), now))
    };
    let mut lines: Vec<String> = twigs.iter().take(room).map(line).collect();
    let mut tally = tree::tally(trace);
    if twigs.len() > room {
        tally = format!("… and {} more at work. {tally}", twigs.len() - room);
    }
    if trace.usage() != Usage::default() {
        tally += &format!("; {} so far", short_dollars(trace.usage()));
    }
    lines.push(dim(&tally));
    lines
}

fn dim(text: &str) -> String {
    style(text).for_stderr().dim().to_string()
}

fn describe(row: &TraceRow, doing: Option<&Doing>, wait: Option<&Activity>, now: Timestamp) -> String {
    let mark = match (row.state, wait.map(|wait| wait.waits_for)) {
        (TaskState::Running, Some(WaitsFor::Provider | WaitsFor::Approval)) => style("◌").yellow(),
        (TaskState::Running, _) => style("●").cyan(),
        (TaskState::Ended(Outcome::Completed), _) => style("✓").green(),
        (TaskState::Queued | TaskState::Paused, _) => style("○").dim(),
        _ => style("✗").red(),
    };
    let mut facts = roughly(row.ended.unwrap_or(now).since(row.opened));
    if row.usage != Usage::default() {
        facts += &format!(", {}", short_dollars(row.usage));
    }
    let under_way = doing.and_then(under_way);
    let waiting = wait.and_then(|wait| waiting(wait, now));
    let is_held_up = wait.is_some_and(|wait| matches!(wait.waits_for, WaitsFor::Provider | WaitsFor::Approval));
    let now_doing = if is_held_up { waiting } else { under_way.or(waiting) };
    let status = match now_doing {
        Some(words) if matches!(row.state, TaskState::Running | TaskState::Paused) => words,
        _ => row.state.to_string(),
    };
    let kind = if row.note { " (note)" } else { "" };
    format!("{} {}{kind}  {}  {status}  {}", mark.for_stderr(), row.to, dim(&facts), dim(&gist(&row.preview)))
}

/// A preview is the start of some JSON. Of a string, this is its words.
fn gist(preview: &str) -> String {
    let Some(text) = preview.strip_prefix('"') else { return one_line(preview.trim_start_matches("null")) };
    one_line(&text.trim_end_matches('"').replace("\\n", " ").replace("\\\"", "\""))
}

fn under_way(doing: &Doing) -> Option<String> {
    if let Some(response) = &doing.response {
        return Some(if response.text.is_empty() || response.is_thinking { "thinking" } else { "writing" }.into());
    }
    let call = doing.calls.last()?;
    let name = if call.operation == "shell.run" { "$" } else { &call.operation };
    // Output must have room too.
    let room = if call.output.is_empty() { 100 } else { screen::size().width / 3 };
    let mut words = one_line(&format!("{name} {}", clip(&call.summary, room)));
    if doing.calls.len() > 1 {
        words += &format!(" (and {})", count(doing.calls.len() as u64 - 1, "more call"));
    }
    if let Some(last) = call.output.trim_end().lines().next_back() {
        words += &format!(" ▸ {}", one_line(&clip(last, 200)));
    }
    Some(words)
}

fn waiting(Activity { waits_for, detail, until, .. }: &Activity, now: Timestamp) -> Option<String> {
    let whom = match waits_for {
        WaitsFor::Approval => "you".into(),
        WaitsFor::Reply | WaitsFor::Call => one_line(&clip(detail, 60)),
        WaitsFor::Resume => "`rhizo resume`".into(),
        WaitsFor::Model => "its model".into(),
        WaitsFor::Provider => format!("its model's provider, {}", next_try(until.unwrap_or(now), now)),
        WaitsFor::Signal => format!("the signal `{}`", one_line(&clip(detail, 60))),
        WaitsFor::Timer => format!("a timer, due in {}", roughly(until.unwrap_or(now).since(now))),
        _ => return None,
    };
    Some(format!("waits for {whom}"))
}
