//! `rhizo run`, `exec`, `resume` and `send`: what each asks for.

use std::{io, path::Path};

use rhizo_schemas::{Error, ErrorCode};
use serde_json::{Value, json};

use super::{
    args::{Attendance, Exec, Resume, Run, Send},
    follow::{self, see_through},
    output::{self, Status},
    project::Project,
    runtime::block_on,
    service::{Order, Started, Wishes, Work},
};
use crate::settings::{self, Overrides};

pub(super) fn run(project: &Project, args: Run, json: bool) -> Result<Status, Error> {
    let continued = args.continues.as_ref().map(|typed| project.records()?.worker_of(typed)).transpose()?;
    let (interrupts, worker) = continued.unzip();
    let to = worker.or(args.to.clone()).or(Overrides::from_environment()?.entry);
    let wishes = Wishes {
        model: args.going.model,
        method: args.method.clone(),
        agent: to.clone(),
        runs_agents: true,
        ..Wishes::of(args.going.authority)
    }
    .within(&args.bounds);
    let input = match (args.text.as_deref(), &args.input_json) {
        (_, Some(text)) => Some(serde_json::from_str(text).map_err(|error| invalid("--input-json", error))?),
        (text, _) => text.map(typed).transpose()?.map(Value::from),
    };
    // A key alone names its task, so that the input need not be typed again.
    let earlier = match (&args.id, &input, &args.to) {
        (Some(key), None, None) if project.has_ledger() => {
            project.records().and_then(|records| records.keyed(key)).unwrap_or(None)
        }
        _ => None,
    };
    let parse =
        |path: &Path| serde_json::from_str(&read(path)?).map_err(|error| invalid(&path.to_string_lossy(), error));
    let schema = args.schema.as_deref().map(parse).transpose()?;
    let input = input.unwrap_or_else(|| if interrupts.is_some() { "Go on." } else { "" }.into());
    let order = Order { to, input, key: args.id, interrupts, schema, method: args.method, ..Order::default() };
    start(
        project,
        &wishes,
        earlier.map_or(Work::Task(Box::new(order)), Work::Resume),
        (!args.going.detach).then_some(&args.going.attendance),
        json,
    )
}

pub(super) fn exec(project: &Project, args: Exec, json: bool) -> Result<Status, Error> {
    let wishes = Wishes { agent: args.agent.clone(), ..Wishes::of(args.authority) }.within(&args.bounds);
    let source = args.code.map_or_else(|| read(&args.file.unwrap_or_default()), Ok)?;
    let order = Order { to: args.agent, input: source.into(), exec: true, ..Order::default() };
    see_through(project, &wishes, Work::Task(Box::new(order)), &args.attendance, json)
}

pub(super) fn resume(project: &Project, args: Resume, json: bool) -> Result<Status, Error> {
    let nothing = || Error::new(ErrorCode::UnknownTask, "no task is unfinished, so there is nothing to resume");
    let root = match &args.task {
        Some(typed) => project.records()?.find(typed)?.1,
        None => project.records()?.latest(true)?.ok_or_else(nothing)?,
    };
    let wishes = Wishes { model: args.going.model, needs_keys: true, ..Wishes::of(args.going.authority) };
    start(project, &wishes, Work::Resume(root), (!args.going.detach).then_some(&args.going.attendance), json)
}

pub(super) fn send(
    project: &Project,
    Send { to, text, interrupt, authority }: Send,
    json: bool,
) -> Result<Status, Error> {
    let text = typed(&text.join(" "))?;
    let records = project.records().ok();
    let is_agent = records.iter().flat_map(|records| records.agents(None)).flatten().any(|agent| agent.name == to);
    // Ids start with the time, so such a word is meant as one even if it finds no task.
    let is_task =
        !is_agent && records.as_ref().is_some_and(|records| to.starts_with("01") || records.find(&to).is_ok());
    let work = match records.filter(|_| is_task).map(|records| records.worker_of(&to)).transpose()? {
        Some((task, agent)) if interrupt => Work::Task(Box::new(Order {
            to: Some(agent),
            input: text.into(),
            interrupts: Some(task),
            ..Order::default()
        })),
        Some((task, agent)) => Work::Steer { task, agent, text },
        None if interrupt => {
            return Err(invalid("--interrupt", format!("`{to}` is no task; `rhizo ps` lists those that are open")));
        }
        None => Work::Note { to: to.clone(), text },
    };
    let wishes = Wishes { agent: (!is_task).then_some(to), runs_agents: true, ..Wishes::of(authority) };
    start(project, &wishes, work, None, json)
}

/// Without `attendance`, nobody waits for it.
fn start(
    project: &Project,
    wishes: &Wishes,
    work: Work,
    attendance: Option<&Attendance>,
    json: bool,
) -> Result<Status, Error> {
    if let Some(attendance) = attendance {
        return see_through(project, wishes, work, attendance, json);
    }
    let (task, sent, advice) = match block_on(follow::detach(project, wishes, work, true))? {
        Started::Task(task) => (task, "task", format!("It is running; `rhizo wait {task}` gives its result.")),
        Started::Note(note) => {
            (note, "note", format!("The note is sent; `rhizo trace {note}` shows what comes of it."))
        }
        Started::Steered(task) => (task, "steer", "Its model reads that before its next step.".into()),
    };
    if json {
        output::print_json(&json!({ "task": task, "outcome": "open", "sent": sent }));
    } else {
        output::print(&task.to_string());
        output::say(&advice);
    }
    Ok(Status::Completed)
}

fn invalid(what: &str, problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::InvalidInput, format!("{what}: {problem}"))
}

/// The text itself, or for `-` standard input.
pub(super) fn typed(text: &str) -> Result<String, Error> {
    Ok(if text == "-" { read(Path::new("-"))?.trim_end_matches('\n').into() } else { text.into() })
}

fn read(path: &Path) -> Result<String, Error> {
    if path == Path::new("-") {
        return settings::decode(io::stdin()).map_err(|problem| invalid("standard input", problem));
    }
    // A pipe that the shell has handed over, as by `<(…)`, has its writer.
    let text = if ["/dev/fd", "/dev/stdin", "/proc/self/fd"].iter().any(|handed| path.starts_with(handed)) {
        std::fs::File::open(path).map_err(|error| error.to_string()).and_then(settings::decode)
    } else {
        settings::read_text(path)
    };
    text.map_err(|problem| invalid(&path.to_string_lossy(), problem))
}
