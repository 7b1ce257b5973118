//! `rhizo logs`. It reads the ledger a page at a time, so a reader that stalls holds nothing.

use std::{collections::BTreeMap, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::{Value, json};

use super::{
    args::Logs,
    output::{self, Status},
    progress::REFRESH,
};
use crate::{
    Error, Event, EventKind, Project, Records, TaskId,
    text::{clip, harmless, one_line},
};

const MAX_KNOWN_TASKS: usize = 10_000;

pub(super) fn logs(project: &Project, Logs { task, follow, lines }: Logs, json: bool) -> Result<Status, Error> {
    while follow && task.is_none() && !project.has_ledger() {
        if !pause() {
            return Ok(Status::Completed);
        }
    }
    let records = project.records_or_empty()?;
    let (task, root) =
        task.map(|typed| records.find(&typed)).transpose()?.map(|found| (found.task, found.root)).unzip();
    let mut after = lines.or(root.is_none().then_some(100)).map_or(Ok(0), |count| records.before_last(root, count))?;
    // Empty if the whole tree is shown.
    let mut below = if task == root { Vec::new() } else { Vec::from_iter(task) };
    let mut agents = BTreeMap::new();
    loop {
        let is_over = !follow || root.is_some_and(|root| !records.is_open(task.unwrap_or(root)).unwrap_or(true));
        let page = records.page_of_events(root, after)?;
        if page.is_empty() && (is_over || !pause()) {
            return Ok(Status::Completed);
        }
        for event in page {
            after = event.seq;
            if let EventKind::TaskOpened { parent: Some(parent), .. }
            | EventKind::NoteOpened { parent: Some(parent), .. } = &event.kind
                && below.contains(parent)
            {
                below.extend(event.task);
            }
            if below.is_empty() || event.task.is_some_and(|task| below.contains(&task)) {
                if json {
                    output::print_json(&json!(event))
                } else {
                    output::print(&describe(&event, &records, &mut agents))
                }
            }
        }
        if output::is_closed() {
            return Ok(Status::Completed);
        }
    }
}

/// Waits a moment, and returns whether standard output still has a reader.
pub(super) fn pause() -> bool {
    let stdout = io::stdout();
    let moment = Timespec { tv_sec: 0, tv_nsec: REFRESH.subsec_nanos().into() };
    poll(&mut [PollFd::new(&stdout, PollFlags::empty())], Some(&moment)) != Ok(1)
}

/// One line, and one more for each that the agent wrote.
fn describe(event: &Event, records: &Records, agents: &mut BTreeMap<TaskId, String>) -> String {
    if agents.len() > MAX_KNOWN_TASKS {
        agents.clear();
    }
    let place = event.task.map(|task| {
        let agent = agents.entry(task).or_insert_with(|| records.worker_of(task).ok().flatten().unwrap_or("-".into()));
        format!("{task:.16} {agent} ")
    });
    let mut line = format!("{} {}", event.at, place.unwrap_or_default());
    let mut written = Vec::new();
    // It holds both streams, and more of them.
    let has_output = matches!(&event.kind, EventKind::ProcessOutput { output, .. } if !output.is_empty());
    for (key, value) in json!(event.kind).as_object().into_iter().flatten() {
        match (key.as_str(), value) {
            ("event", Value::String(name)) => line += name,
            ("logs", Value::Array(logs)) => written.extend(logs.iter().filter_map(Value::as_str).map(String::from)),
            ("stdout" | "stderr", _) if has_output => {}
            ("stdout" | "stderr" | "output" | "text", Value::String(text)) => written.push(text.clone()),
            ("calls", Value::Array(calls)) => line += &format!(" calls={}", calls.len()),
            ("session" | "parent" | "calls_omitted" | "effects" | "model_call" | "turn", _)
            | (_, Value::Null | Value::Bool(false)) => {}
            (_, Value::String(text)) => line += &format!(" {key}={}", clip(text, 300)),
            _ => line += &format!(" {key}={}", clip(&value.to_string(), 300)),
        }
    }
    written
        .iter()
        .flat_map(|text| text.lines())
        .fold(one_line(&line), |all, line| format!("{all}\n    | {}", harmless(line)))
}
