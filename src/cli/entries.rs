//! A transcript's entries as lines for a terminal: words as they were said, edits as diffs, and output folded.

use console::style;

use crate::{
    CallEntry, CommandEntry, Entry,
    text::{clip, count, harmless, one_line},
};

/// How much of each call is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Detail {
    /// Enough to follow live work.
    Brief,
    Folded,
    Full,
}

/// Under [`Detail::Full`] no line is cut.
const MAX_LINE_BYTES: usize = 300;

impl Detail {
    /// The most lines of a block, of which a folded transcript shows `folded`.
    fn most(self, folded: usize) -> usize {
        match self {
            Self::Brief => folded / 4,
            Self::Folded => folded,
            Self::Full => usize::MAX,
        }
    }
}

/// An entry's lines. They are harmless but for their styles, which are those of standard output.
pub(super) fn lines(entry: &Entry, detail: Detail) -> Vec<String> {
    match entry {
        Entry::Mail { from, text } => said_by(if from == "operator" { "" } else { from }, text),
        Entry::Notice { text } => titled("Note to the model", start_of(text, detail.most(12), detail)),
        Entry::Words { text, .. } | Entry::Result { text } => harmless(text.trim()).lines().map(String::from).collect(),
        Entry::Call(call) => of_call(call, detail),
        Entry::Command(command) => of_command(command, detail),
        Entry::Log { text } => end_of(text, detail.most(40), detail).into_iter().map(under).collect(),
        Entry::Failure { error } => {
            vec![format!("{} {}", style(format!("error ({}):", error.code)).red().bold(), harmless(&error.message))]
        }
        _ => Vec::new(),
    }
}

/// What a sender has said. The operator has no name.
pub(super) fn said_by(sender: &str, text: &str) -> Vec<String> {
    let mark = style(format!("{}>", one_line(sender))).cyan().bold();
    let text = if text.trim().is_empty() { "(no input)".into() } else { harmless(text.trim_end()) };
    text.lines().map(|line| format!("{mark} {}", style(line).bold())).collect()
}

fn of_call(call: &CallEntry, detail: Detail) -> Vec<String> {
    let mark = match &call.result {
        None => style("○").dim(),
        Some(_) if call.failed => style("✗").red(),
        Some(_) => style("●").green(),
    };
    let is_script = call.operation == "execute";
    let summary = if is_script { String::new() } else { one_line(&call.summary) };
    let mut lines = vec![format!("{mark} {} {summary}", style(one_line(&call.operation)).bold()).trim_end().to_owned()];
    if is_script || (detail == Detail::Full && call.diff.is_none()) {
        lines.extend(start_of(&call.input, detail.most(24), detail).into_iter().map(|line| under(style(line).dim())));
    }
    let result = call.result.as_deref().unwrap_or("no result yet");
    if let Some(diff) = &call.diff {
        lines.extend(start_of(diff, detail.most(80), detail).iter().map(|line| under(diff_line(line))));
    } else if !is_script && !call.commands.is_empty() && detail != Detail::Full {
        lines.extend(call.commands.iter().flat_map(|command| output_of(command, detail)));
    } else {
        if is_script {
            lines.extend(
                call.commands.iter().flat_map(|command| of_command(command, detail)).map(|line| format!("  {line}")),
            );
        }
        if detail != Detail::Brief || call.failed || result.starts_with("Reply from ") || is_script {
            lines.extend(start_of(result, detail.most(12), detail).into_iter().map(under));
        }
    }
    if let Some(task) = call.task
        && detail != Detail::Brief
    {
        lines.push(format!("  {}", style(format!("rhizo transcript {task:.16}")).dim()));
    }
    lines
}

fn of_command(command: &CommandEntry, detail: Detail) -> Vec<String> {
    let mut lines = vec![format!("{} {}", style("$").bold(), one_line(&command.command))];
    lines.extend(output_of(command, detail));
    lines
}

fn output_of(command: &CommandEntry, detail: Detail) -> Vec<String> {
    let end = match command.exit_code {
        Some(0) => style("exit 0".into()).dim(),
        Some(code) => style(format!("exit {code}")).red(),
        None => style("stopped".to_owned()).yellow(),
    };
    end_of(&command.output, detail.most(20), detail).into_iter().map(under).chain([under(end)]).collect()
}

/// One harmless line of a diff, in its colour.
pub(super) fn diff_line(line: &str) -> String {
    match line.chars().next() {
        _ if ["diff ", "+++ ", "--- "].iter().any(|start| line.starts_with(start)) => style(line).bold(),
        Some('+') => style(line).green(),
        Some('-') => style(line).red(),
        Some('@') => style(line).cyan(),
        _ => style(line),
    }
    .to_string()
}

fn titled(title: &str, lines: Vec<String>) -> Vec<String> {
    [style(title).dim().to_string()].into_iter().chain(lines.into_iter().map(under)).collect()
}

/// A line that belongs to the call above it.
fn under(line: impl std::fmt::Display) -> String {
    format!("  {} {line}", style("│").dim())
}

fn plain_lines(text: &str, detail: Detail) -> Vec<String> {
    let most = if detail == Detail::Full { usize::MAX } else { MAX_LINE_BYTES };
    text.trim_end().lines().map(|line| harmless(&clip(line, most))).collect()
}

fn start_of(text: &str, most: usize, detail: Detail) -> Vec<String> {
    let mut lines = plain_lines(text, detail);
    if lines.len().saturating_sub(most) > 1 {
        let cut = lines.split_off(most).len();
        lines.push(format!("… {}", count(cut as u64, "more line")));
    }
    lines
}

/// A build or a test run says how it went at its end.
fn end_of(text: &str, most: usize, detail: Detail) -> Vec<String> {
    let mut lines = plain_lines(text, detail);
    let cut = lines.len().saturating_sub(most);
    if cut > 1 {
        lines.splice(..cut, [format!("… {}", count(cut as u64, "earlier line"))]);
    }
    lines
}
