//! Printing, and the exit status. Text from agents and files can never act on a terminal.

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
    sync::OnceLock,
};

use console::{Alignment, measure_text_width, pad_str, style};
use serde_json::Value;

use super::terminal::screen;
use crate::{
    Error,
    project::Console,
    text::{harmless, is_active, one_line},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    Completed = 0,
    Failed = 1,
    BadUsage = 2,
    Limit = 3,
    Interrupted = 130,
}

impl Status {
    /// For a task that ended with this error.
    pub(super) fn of_failure(error: &Error) -> Self {
        if error.code.is_limit() { Self::Limit } else { Self::Failed }
    }

    /// For a command that could not begin.
    pub(super) fn of_refusal(error: &Error) -> Self {
        if error.code.is_bad_request() { Self::BadUsage } else { Self::of_failure(error) }
    }
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(status as u8)
    }
}

/// Standard error, and the person at it if there is one.
pub(super) struct Terminal;

impl Console for Terminal {
    fn warn(&self, text: &str) {
        warn(text);
    }

    fn inform(&self, text: &str) {
        say(text);
    }

    fn confirm(&self, what: &str, question: &str) -> Option<bool> {
        if !has_terminal() {
            return None;
        }
        say(what);
        let mut answer = String::new();
        let _ = write!(io::stderr(), "{question} [y/N] ").and_then(|()| io::stdin().read_line(&mut answer));
        Some(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
    }
}

/// Whether a person can be asked.
pub(super) fn has_terminal() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Whether both outputs are a terminal, on which words can be streamed above live lines.
pub(super) fn is_interactive() -> bool {
    io::stdout().is_terminal() && screen::is_live()
}

/// Why standard output could not be written.
static UNWRITTEN: OnceLock<io::Error> = OnceLock::new();

/// Writes a line to standard output. A pipe gets the exact text.
pub(super) fn print(text: &str) {
    let text = if io::stdout().is_terminal() { harmless(text) } else { text.to_owned() };
    write(format!("{}\n", text.strip_suffix('\n').unwrap_or(&text)).as_bytes());
}

/// Writes lines that are harmless but for their styles.
pub(super) fn print_styled(lines: &[String]) {
    write(lines.iter().map(|line| format!("{line}\n")).collect::<String>().as_bytes());
}

/// Writes to a standard output that is no terminal, or what is harmless already.
pub(super) fn write(bytes: &[u8]) {
    screen::clear();
    let mut out = io::stdout().lock();
    if let Err(error) = out.write_all(bytes).and_then(|()| out.flush()) {
        let _ = UNWRITTEN.set(error);
    }
}

pub(super) fn is_closed() -> bool {
    UNWRITTEN.get().is_some()
}

pub(super) fn print_json(value: &Value) {
    // JSON escapes only some of what a terminal acts on. The rest can stand only inside strings.
    let escape = |c: char| if is_active(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    let text = value.to_string();
    print(&if text.contains(is_active) { text.chars().map(escape).collect() } else { text });
}

/// A command's outcome, as `--json` or a person wants it.
pub(super) fn print_either(json: bool, object: &Value, text: &str) {
    if json { print_json(object) } else { print(text) }
}

/// A string as itself, and anything else as indented JSON.
pub(super) fn print_value(value: &Value) {
    match value {
        Value::String(text) => print(text),
        other => print(&format!("{other:#}")),
    }
}

/// The status to exit with, given that the result may not have reached its reader.
pub(super) fn finish(status: Status) -> Status {
    // A reader that has seen enough, such as `head`, is no failure.
    let Some(error) = UNWRITTEN.get().filter(|error| error.kind() != io::ErrorKind::BrokenPipe) else { return status };
    say(&format!("error: the result could not be written: {error}"));
    Status::Failed
}

/// Writes a line to standard error.
pub(super) fn say(text: &str) {
    screen::clear();
    let _ = writeln!(io::stderr(), "{}", harmless(text));
}

pub(super) fn warn(text: &str) {
    screen::clear();
    let _ = writeln!(io::stderr(), "{} {}", style("warning:").for_stderr().yellow().bold(), harmless(text));
}

pub(super) fn print_error(error: &Error) {
    screen::clear();
    let origin = error.origin().code;
    let code = if origin == error.code { origin.to_string() } else { format!("{}, from {origin}", error.code) };
    let _ = writeln!(
        io::stderr(),
        "{} {}",
        style(format!("error ({code}):")).for_stderr().red().bold(),
        harmless(&error.message)
    );
}

/// Rows in columns, each cell on one line. The last column is not padded.
pub(super) fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<String>> = rows.into_iter().map(|row| row.iter().map(|cell| one_line(cell)).collect()).collect();
    let width =
        |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| measure_text_width(cell)).max();
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| pad_str(cell, *width, Alignment::Left, None));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A [table] under a row of headings.
pub(super) fn headed<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    table([headings.map(String::from).into()].into_iter().chain(rows))
}
