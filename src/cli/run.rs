//! `rhizo run`, `exec`, `resume` and `send`: what each asks for.

use std::{io, path::Path};

use serde_json::{Value, json};

use super::{
    args::{Exec, Going, Resume, Run, Send},
    follow::see_through,
    inspect::task_or_latest,
    output::{self, Status},
};
use crate::{
    Error, ErrorCode, Project, Records, TaskId,
    project::{self, LoadOptions, Needs},
    service::{self, NewTask, Started, Work, block_on},
    text::{clip, one_line},
};

const MAX_NAMED_TASKS: usize = 10;

/// The agent that the environment names in place of the fleet's entry.
pub(super) fn default_entry() -> Option<String> {
    std::env::var("RHIZO_ENTRY").ok().filter(|name| !name.is_empty())
}

/// The task that a run goes on with, and its agent.
fn continued(project: &Project, args: &mut Run) -> Result<Option<(TaskId, String)>, Error> {
    if args.continues.is_none() && !args.continues_latest {
        return Ok(None);
    }
    let records = project.records()?;
    let mut named = args.continues.take().filter(|typed| !typed.is_empty());
    // In `--continue "Now add a test"`, the flag has taken the text for its value.
    let is_text =
        |typed: &String| typed == "-" || (typed.contains(char::is_whitespace) && records.keyed(typed) == Ok(None));
    if args.text.is_none() && args.input_json.is_none() && named.as_ref().is_some_and(is_text) {
        args.text = named.take();
    }
    let task = task_or_latest(&records, named.as_deref())?.task;
    if named.is_none() && records.is_open(task)? {
        let advice = format!(
            "`rhizo resume` goes on with it, `rhizo send {task:.16} TEXT` steers it, and `--continue {task:.16}` interrupts it"
        );
        return Err(invalid("--continue", format!("the latest task is still open; {advice}")));
    }
    worked_on(&records, &task.to_string()).map(Some)
}

pub(super) fn run(project: &Project, mut args: Run, json: bool) -> Result<Status, Error> {
    let (earlier, worker) = continued(project, &mut args)?.unzip();
    let to = worker.or(args.to.clone()).or_else(default_entry);
    let options = args.bounds.over(LoadOptions {
        model: args.going.model.clone(),
        method: args.method.clone(),
        agent: to.clone(),
        ..args.going.authority.options(Needs::Agents)
    });
    let input = match (args.text.as_deref(), &args.input_json) {
        (_, Some(text)) => Some(serde_json::from_str(text).map_err(|error| invalid("--input-json", error))?),
        (text, _) => text.map(typed).transpose()?.map(Value::from),
    };
    let schema = args.schema.as_deref().map(read_json).transpose()?;
    // A key alone names its task, so that the input need not be typed again.
    if let (Some(key), None, None) = (&args.id, &input, &args.to)
        && let Ok(Some(task)) = project.records().and_then(|records| records.keyed(key))
    {
        return start(project, &options, Work::Resume(task), &args.going, json);
    }
    let usual_input = if earlier.is_some() { "Go on." } else { "" };
    let mut request = NewTask::new(to, input.unwrap_or(usual_input.into()));
    request.options.key = args.id;
    request.options.mail.session = args.session;
    request.options.mail.schema = schema;
    request.options.mail.method = args.method;
    if let Some(earlier) = earlier {
        request.interrupt(earlier);
    }
    start(project, &options, request.into(), &args.going, json)
}

pub(super) fn exec(project: &Project, args: Exec, json: bool) -> Result<Status, Error> {
    let options = args.bounds.over(LoadOptions { agent: args.agent.clone(), ..args.authority.options(Needs::Nothing) });
    let source = args.code.map_or_else(|| read(&args.file.unwrap_or_default()), Ok)?;
    see_through(project, &options, NewTask::exec(args.agent, source).into(), args.attendance.presence(), json)
}

pub(super) fn resume(project: &Project, args: Resume, json: bool) -> Result<Status, Error> {
    let nothing = || Error::new(ErrorCode::UnknownTask, "no task is unfinished, so there is nothing to resume");
    let root = match &args.task {
        Some(typed) => project.records()?.find(typed)?.root,
        None => project.records()?.latest_open()?.ok_or_else(nothing)?,
    };
    let options = LoadOptions { model: args.going.model.clone(), ..args.going.authority.options(Needs::Keys) };
    start(project, &options, Work::Resume(root), &args.going, json)
}

pub(super) fn send(
    project: &Project,
    Send { to, text, interrupt, authority }: Send,
    json: bool,
) -> Result<Status, Error> {
    let text = typed(&text.join(" "))?;
    let mut options = authority.options(Needs::Agents);
    let work = match project.records() {
        Ok(records) if names_a_task(&records, &to) => {
            let (task, agent) = worked_on(&records, &to)?;
            if interrupt {
                let mut request = NewTask::new(Some(agent), text);
                request.interrupt(task);
                request.into()
            } else {
                Work::Steer { task, agent, text }
            }
        }
        _ if interrupt => {
            return Err(invalid("--interrupt", format!("`{to}` is no task; `rhizo ps` lists those that are open")));
        }
        _ => {
            options.agent = Some(to.clone());
            Work::Note { to, text }
        }
    };
    detach(project, &options, work, json)
}

fn names_a_task(records: &Records, typed: &str) -> bool {
    let is_agent = records.agents().unwrap_or_default().iter().any(|agent| agent.name == typed);
    // Ids start with the time, so such a word is meant as one even if it finds no task.
    !is_agent && (typed.starts_with("01") || records.find(typed).is_ok())
}

/// The task that was typed, and the agent of this node that has worked on it.
fn worked_on(records: &Records, typed: &str) -> Result<(TaskId, String), Error> {
    let task = records.find(typed)?.task;
    let nobody = || Error::new(ErrorCode::UnknownTask, format!("no agent of this node has worked on task {task}"));
    Ok((task, records.worker_of(task)?.ok_or_else(nobody)?))
}

fn start(project: &Project, options: &LoadOptions, work: Work, going: &Going, json: bool) -> Result<Status, Error> {
    if going.detach {
        detach(project, options, work, json)
    } else {
        see_through(project, options, work, going.attendance.presence(), json)
    }
}

/// Starts work that nobody waits for.
fn detach(project: &Project, options: &LoadOptions, work: Work, json: bool) -> Result<Status, Error> {
    let busy_with = if let Work::Note { to, .. } = &work { open_tasks_of(project, to) } else { Vec::new() };
    let (task, sent, advice) = match block_on(service::detach(project, options, work, true))? {
        Started::Task(task) => (task, "task", format!("It is running; `rhizo wait {task}` gives its result.")),
        Started::Note(note) => (note, "note", advice_on_note(note, &busy_with)),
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

/// A line for each task that an agent has open.
fn open_tasks_of(project: &Project, agent: &str) -> Vec<String> {
    let Ok(records) = project.records() else { return Vec::new() };
    let own = records.activities().unwrap_or_default().into_iter().filter(|activity| activity.agent == agent);
    let summaries = own.take(MAX_NAMED_TASKS).filter_map(|activity| records.status(activity.task).ok());
    summaries.map(|task| format!("  {:.16}  {}", task.task, one_line(&clip(&task.preview, 60)))).collect()
}

fn advice_on_note(note: TaskId, open_tasks: &[String]) -> String {
    let advice = format!("The note starts new work; `rhizo transcript {note:.16}` shows what comes of it.");
    if open_tasks.is_empty() {
        return advice;
    }
    format!(
        "{advice}\nThe agent's open tasks do not see it. To tell one of them, use `rhizo send TASK TEXT`:\n{}",
        open_tasks.join("\n")
    )
}

fn invalid(what: &str, problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::InvalidInput, format!("{what}: {problem}"))
}

/// The text itself, or for `-` standard input.
pub(super) fn typed(text: &str) -> Result<String, Error> {
    Ok(if text == "-" { read(Path::new("-"))?.trim_end_matches('\n').into() } else { text.into() })
}

fn read_json(path: &Path) -> Result<Value, Error> {
    serde_json::from_str(&read(path)?).map_err(|error| invalid(&path.to_string_lossy(), error))
}

fn read(path: &Path) -> Result<String, Error> {
    if path == Path::new("-") {
        return project::decode(io::stdin()).map_err(|problem| invalid("standard input", problem));
    }
    // A pipe that the shell has handed over, as by `<(…)`, has its writer.
    let text = if ["/dev/fd", "/dev/stdin", "/proc/self/fd"].iter().any(|handed| path.starts_with(handed)) {
        std::fs::File::open(path).map_err(|error| error.to_string()).and_then(project::decode)
    } else {
        project::read_text(path)
    };
    text.map_err(|problem| invalid(&path.to_string_lossy(), problem))
}
