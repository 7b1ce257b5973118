//! Drawing a tree of tasks. `run` shows it live, and `trace` afterwards.

use std::collections::BTreeMap;

use crate::{
    TaskId, Timestamp, Trace, TraceRow,
    text::{count, one_line},
};

/// A row of a trace, and the lines that lead to it.
pub(super) struct Twig<'a> {
    pub(super) lines: String,
    pub(super) row: &'a TraceRow,
}

/// The rows under `tops`, parents first. A row that is not kept is left out with its descendants.
pub(super) fn walk<'a>(trace: &'a Trace, tops: &[TaskId], keep: impl Fn(&TraceRow) -> bool) -> Vec<Twig<'a>> {
    let top_rows = tops.iter().rev().filter_map(|top| trace.row(*top));
    let mut stack: Vec<_> = top_rows.map(|row| Twig { lines: String::new(), row }).collect();
    let mut twigs = Vec::new();
    while let Some(twig) = stack.pop() {
        let indent = continued(&twig.lines);
        let children = twig.row.children.iter().rev().filter_map(|child| trace.row(*child)).filter(|child| keep(child));
        for (from_end, row) in children.enumerate() {
            let fork = if from_end == 0 { "└─ " } else { "├─ " };
            stack.push(Twig { lines: format!("{indent}{fork}"), row });
        }
        twigs.push(twig);
    }
    twigs
}

/// The lines beside what comes under a row.
pub(super) fn continued(lines: &str) -> String {
    lines.replace("├─ ", "│  ").replace("└─ ", "   ")
}

/// A row on one line, without its error and its logs.
pub(super) fn summary(row: &TraceRow, now: Timestamp) -> String {
    let seconds = row.ended.unwrap_or(now).since(row.opened).as_secs_f64();
    let tokens = row.usage.input_tokens.saturating_add(row.usage.output_tokens);
    let mut facts = vec![format!("{} {seconds:.1}s", row.state)];
    for (number, noun) in [(row.calls.into(), "call"), (tokens, "token"), (row.restarts.into(), "restart")] {
        if number > 0 {
            facts.push(count(number, noun));
        }
    }
    let kind = if row.note { " (note)" } else { "" };
    format!("{}{kind}  {}  {}", row.to, facts.join(", "), one_line(&row.preview))
}

/// `3 tasks: 2 completed, 1 running`.
pub(super) fn tally(trace: &Trace) -> String {
    let mut states = BTreeMap::<&str, u64>::new();
    for row in trace.rows().into_iter().filter(|row| !row.note) {
        *states.entry(row.state.as_str()).or_default() += 1;
    }
    let parts: Vec<String> = states.iter().map(|(state, number)| format!("{number} {state}")).collect();
    format!("{}: {}", count(states.values().sum::<u64>(), "task"), parts.join(", "))
}
