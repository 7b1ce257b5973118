//! A task's transcript as a person reads it: words, calls with their results, edits as diffs, and commands.

use rhizo_schemas::{
    Error, Event, EventKind, Image, Message, ModelResponse, TaskId, ToolCall, fleet::BUILT_IN_MODULES, summary_of_input,
};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::{TaskRef, TaskState, tasks};
use crate::{
    rules::transcript::{EMPTY_RESPONSE, OUTSIDE_MEMENTO, call_key},
    tables::{Db, Sql, select_events},
};

/// One step of a task, as a person reads it. A task's entries only ever grow at their end.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Entry {
    /// A task or a note that the agent was given.
    Mail {
        /// Its sender.
        from: String,
        /// What it says. JSON is indented.
        text: String,
    },
    /// What Rhizo or an extension has told the model.
    Notice {
        /// What it says.
        text: String,
    },
    /// What the model has said.
    Words {
        /// The response's place in its conversation.
        turn: u32,
        /// What it says.
        text: String,
    },
    /// A call that the model has made.
    Call(CallEntry),
    /// A command that a script or a handler has run.
    Command(CommandEntry),
    /// What a script has logged, or an outside agent has said or done.
    Log {
        /// What it says.
        text: String,
    },
    /// The task's result, unless that is the model's last words.
    Result {
        /// The result. JSON is indented.
        text: String,
    },
    /// Why the task did not complete.
    Failure {
        /// The error.
        error: Error,
    },
}

/// A call that a model has made.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct CallEntry {
    /// Names the call within its conversation.
    pub id: String,
    /// The place of the response that made the call.
    pub turn: u32,
    /// What was called, such as `files.edit` or `execute`.
    pub operation: String,
    /// The call's input in a few words.
    pub summary: String,
    /// The whole input as indented JSON, or the script of an `execute`.
    pub input: String,
    /// What the model was shown, or null while the call has no result.
    pub result: Option<String>,
    /// Whether that result is an error.
    pub failed: bool,
    /// What an edit or a write has changed, as the lines of a unified diff.
    pub diff: Option<String>,
    /// The commands of the call that have ended.
    pub commands: Vec<CommandEntry>,
    /// The task that the call has delegated.
    pub task: Option<TaskId>,
    /// The images that the model was shown.
    pub images: Vec<Image>,
}

/// A command that has ended.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct CommandEntry {
    /// The start of the command, or the handle of a background process.
    pub command: String,
    /// The command's exit code, or null if it was stopped.
    pub exit_code: Option<i32>,
    /// What the command printed. Of more than 8 KiB, the middle is cut and marked.
    pub output: String,
}

/// A task's own entries.
pub(super) fn of_task(db: Db<'_>, found: TaskRef) -> Sql<Result<Vec<Entry>, Error>> {
    let Some(summary) = tasks::summary(db, found)? else { return Ok(Ok(Vec::new())) };
    let task = summary.task;
    let (input, result) = match tasks::input_and_result(db, task)? {
        Ok(both) => both,
        Err(damage) => return Ok(Err(damage)),
    };
    let sql = select_events!(
        "WHERE root = ? AND task = ? AND kind ->> 'event' IN ('process_output', 'pass_ended', 'outside_output') ORDER BY seq"
    );
    let events = db.read_events(sql, &[&found.root, &task])?;
    let messages = db.job(task)?.map_or(Ok(Vec::new()), |job| db.placed_messages(job.session))?;
    // The results that a follow-up gives to an interrupted conversation, and then the task itself, come first.
    let after_task = messages.iter().position(|(_, message)| matches!(message, Message::User { .. })).map(|at| at + 1);
    let messages = &messages[after_task.unwrap_or(messages.len())..];

    let mut entries = vec![Entry::Mail { from: summary.from, text: readable(&input) }];
    if messages.iter().any(|(_, message)| response_in(message).is_some_and(|it| !is_of_outside_agent(it))) {
        entries.extend(of_messages(messages));
        for entry in &mut entries {
            if let Entry::Call(call) = entry {
                // Keys are forgotten when the job ends.
                call.task = db.request(Some(task), &call.id)?.map(|(_, sent)| sent).or(call.replier());
                call.commands = events.iter().filter_map(|event| command_of(event, Some(&call.id))).collect();
            }
        }
    } else {
        entries.extend(events.iter().filter_map(of_event));
    }
    match summary.error {
        Some(error) => entries.push(Entry::Failure { error }),
        None if matches!(summary.state, TaskState::Ended(_)) && db.delegation(task)?.is_some() => {
            let text = readable(&result);
            let is_said = matches!(entries.last(), Some(Entry::Words { text: last, .. } | Entry::Log { text: last }) if last.trim() == text.trim());
            if !is_said {
                entries.push(Entry::Result { text });
            }
        }
        None => {}
    }
    Ok(Ok(entries))
}

/// The entries of the conversation that a follow-up, or a task of a keyed session, goes on with.
pub(super) fn before_task(db: Db<'_>, task: TaskId) -> Sql<Vec<Entry>> {
    let Some(job) = db.job(task)? else { return Ok(Vec::new()) };
    Ok(of_messages(&db.inherited_messages(job.session)?))
}

/// What a task's model has said in one response.
pub(super) fn words(db: Db<'_>, task: TaskId, turn: u32) -> Sql<String> {
    let Some(job) = db.job(task)? else { return Ok(String::new()) };
    Ok(match db.message_at(job.session, turn)? {
        Some(Message::Assistant(response)) if response.text != EMPTY_RESPONSE => response.text,
        _ => String::new(),
    })
}

fn response_in(message: &Message) -> Option<&ModelResponse> {
    if let Message::Assistant(response) = message { Some(response) } else { None }
}

fn is_of_outside_agent(response: &ModelResponse) -> bool {
    response.opaque.contains_key(OUTSIDE_MEMENTO)
}

fn readable(value: &Value) -> String {
    value.as_str().map_or_else(|| format!("{value:#}"), str::to_owned)
}

fn of_messages(messages: &[(u32, Message)]) -> Vec<Entry> {
    let mut entries = Vec::new();
    for (at, (turn, message)) in messages.iter().enumerate() {
        match message {
            Message::User { text, .. } => entries.push(of_mail(text)),
            Message::Assistant(response) => {
                if !response.text.trim().is_empty() && response.text != EMPTY_RESPONSE {
                    entries.push(Entry::Words { turn: *turn, text: response.text.clone() });
                }
                let later = messages[at + 1..].iter().map(|(_, message)| message);
                let results: Vec<&Message> = later.take_while(|it| matches!(it, Message::Tool { .. })).collect();
                for (index, call) in response.calls.iter().enumerate() {
                    entries.push(Entry::Call(CallEntry::new(*turn, index, call, &results)));
                }
            }
            _ => {}
        }
    }
    entries
}

/// A message to a model begins with a line that names its sender.
fn of_mail(message: &str) -> Entry {
    if let Some((heading, text)) = message.split_once(":\n")
        && let Some(from) = heading.strip_prefix("Task from ").or(heading.strip_prefix("Note from "))
        && !from.contains(char::is_whitespace)
        && from != "Rhizo"
    {
        return Entry::Mail { from: from.into(), text: text.into() };
    }
    Entry::Notice { text: message.trim_start_matches("Note from Rhizo: ").into() }
}

fn of_event(event: &Event) -> Option<Entry> {
    match &event.kind {
        EventKind::PassEnded(report) if !report.logs.is_empty() => Some(Entry::Log { text: report.logs.join("\n") }),
        EventKind::OutsideOutput { text } => Some(Entry::Log { text: text.clone() }),
        _ => command_of(event, None).map(Entry::Command),
    }
}

/// The command that an event tells of, if it was made for this call of a model, or for none.
fn command_of(event: &Event, call: Option<&str>) -> Option<CommandEntry> {
    let EventKind::ProcessOutput { command, exit_code, stdout, stderr, output, stopped, model_call } = &event.kind
    else {
        return None;
    };
    if model_call.as_deref() != call {
        return None;
    }
    Some(CommandEntry {
        command: command.clone(),
        exit_code: if *stopped { None } else { Some(*exit_code) },
        // A tool that prints nothing while it runs has only the ends of its streams.
        output: if output.is_empty() { format!("{stdout}{stderr}") } else { output.clone() },
    })
}

impl CallEntry {
    fn new(turn: u32, index: usize, call: &ToolCall, results: &[&Message]) -> Self {
        let input: Value = serde_json::from_str(&call.arguments).unwrap_or_else(|_| call.arguments.as_str().into());
        let operation = match call.name.split_once('_') {
            Some((module, name)) if BUILT_IN_MODULES.contains(&module) => format!("{module}.{name}"),
            _ => call.name.clone(),
        };
        let mut entry = Self {
            id: call_key(turn, index),
            turn,
            summary: summary_of_input(&input),
            input: readable(if operation == "execute" { input.get("code").unwrap_or(&input) } else { &input }),
            operation,
            result: None,
            failed: false,
            diff: None,
            commands: Vec::new(),
            task: None,
            images: Vec::new(),
        };
        for result in results {
            if let Message::Tool { call: id, text, failed, images, .. } = result
                && *id == call.id
            {
                entry.result = Some(text.clone());
                entry.failed = *failed;
                entry.images.clone_from(images);
                entry.diff = if *failed { None } else { diff_of(&entry.operation, &input, text) };
            }
        }
        entry
    }

    /// The task that a reply's label names.
    fn replier(&self) -> Option<TaskId> {
        if !matches!(self.operation.as_str(), "mesh.delegate" | "mesh.wait") {
            return None;
        }
        let (_, rest) = self.result.as_ref()?.lines().next()?.split_once(" task ")?;
        rest.get(..32)?.parse().ok()
    }
}

fn diff_of(operation: &str, input: &Value, result: &str) -> Option<String> {
    match operation {
        "files.edit" => result.find("\n@@").map(|start| result[start + 1..].to_owned()),
        "files.write" => Some(input["text"].as_str()?.lines().map(|line| format!("+{line}\n")).collect()),
        _ => None,
    }
}
