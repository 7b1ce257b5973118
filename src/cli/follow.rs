//! Seeing one task through, on whichever process's node.

use std::{collections::BTreeSet, time::Duration};

use serde_json::{Value, json};

use super::{
    attend::Prompter,
    node::{warn_of_outdated, warning_of_outdated},
    output::{self, Status},
    progress::Progress,
    summary,
};
use crate::{
    Error, ErrorCode, EventKind, Project, Records, TaskId, TaskReport, Usage, WaitsFor,
    project::LoadOptions,
    service::{Connection, Denial, Interrupts, Presence, Request, Role, Work, block_on},
    text::{clip, one_line},
};

pub(super) const REFRESH: Duration = Duration::from_millis(100);

/// What `--json` prints when no task was sent.
pub(super) fn unsent(error: &Error) -> Value {
    unfinished(None, "failed", error, Usage::default())
}

fn unfinished(task: Option<TaskId>, outcome: &str, error: &Error, usage: Usage) -> Value {
    json!({ "task": task, "outcome": outcome, "result": null, "error": error, "usage": usage })
}

pub(super) enum Ending {
    Report(TaskReport),
    Interrupted,
    Halted(Error),
}

/// Starts work, shows it until it ends, and prints its result. `presence` is what `--approvals` says.
pub(super) fn see_through(
    project: &Project,
    options: &LoadOptions,
    mut work: Work,
    presence: Option<Presence>,
    json: bool,
) -> Result<Status, Error> {
    let mut is_new = false;
    let mut is_exec = false;
    if let Work::Task(request) = &mut work {
        request.options.never_asks = presence == Some(Presence::NeverAsk);
        is_new = request.options.key.is_none();
        is_exec = request.options.mail.exec;
    }
    block_on(async {
        let mut connection = Connection::open(project, options, Role::Run).await?;
        let mut interrupts = Interrupts::listen()?;
        let mut records = connection.records(project)?;
        let mut progress = Progress::new(records.last_event()?, is_exec && json);
        let task = match connection.start(work, options).await {
            Ok(started) => started.task(),
            Err(error) => {
                if error.code == ErrorCode::UnknownAgent {
                    warn_of_outdated(&connection).await;
                }
                return connection.finish(&mut interrupts).await.and(Err(error));
            }
        };
        // A task that is sent only now has an agent, so the open work need not be read for it.
        if !is_new {
            warn_of_absent_agents(&records, task);
        }
        let ending = loop {
            let mut prompter = Prompter::new(presence, connection.is_service(), task);
            let following = follow(&connection, &records, task, &mut progress, &mut prompter, &mut interrupts);
            let ending = warning_of_outdated(&connection, following).await;
            let had_joined_a_command = connection.other_process().is_some() && !connection.is_service();
            if !(matches!(ending, Ending::Halted(_)) && had_joined_a_command) {
                break ending;
            }
            connection = Connection::take_over(project, options, task, Role::Run).await?;
            records = connection.records(project)?;
        };
        let mut more = if is_exec { pass_report(&records, task) } else { json!({}) };
        let usage = progress.finish();
        let denied: Vec<Denial> = connection.ask(Request::Denied(task)).await.unwrap_or_default();
        denied.iter().for_each(warn_of_denial);
        if !denied.is_empty() {
            more["denied"] = json!(denied);
        }
        let has_ended = matches!(ending, Ending::Report(_));
        let status = conclude(project, task, ending, usage, more, json);
        if !has_ended {
            // Why it has not ended is told already.
            let _ = connection.leave(&mut interrupts).await;
        } else if let Err(error) = connection.finish(&mut interrupts).await {
            output::warn(&error.message);
        }
        Ok(status)
    })
}

fn warn_of_absent_agents(records: &Records, root: TaskId) {
    let waiting = records.activities().unwrap_or_default().into_iter();
    let absent: BTreeSet<_> =
        waiting.filter(|it| it.root == root && it.waits_for == WaitsFor::Agent).map(|it| it.agent).collect();
    for agent in absent {
        output::warn(&format!(
            "the task waits for `{agent}`, which is not in the fleet; put it back and resume, or `rhizo agent remove {agent}`"
        ));
    }
}

fn warn_of_denial(Denial { chain, operation, summary, .. }: &Denial) {
    let call = format!("{}: {operation} {}", chain.join(" → "), clip(summary, 300));
    output::warn(&format!("denied, since nobody can be asked (see --approvals): {}", one_line(&call)));
}

/// Waits for the task, and for the notes that it leaves behind.
async fn follow(
    connection: &Connection,
    records: &Records,
    task: TaskId,
    progress: &mut Progress,
    prompter: &mut Prompter,
    interrupts: &mut Interrupts,
) -> Ending {
    let presence = prompter.presence;
    let mut ended = std::pin::pin!(async {
        connection.ask::<()>(Request::Attend(task, presence)).await?;
        connection.ask::<TaskReport>(Request::Outcome(task)).await?;
        connection.ask::<()>(Request::Quiet(task)).await?;
        // The notes may have added to its usage.
        connection.ask(Request::Outcome(task)).await
    });
    loop {
        let ending = tokio::select! {
            biased;
            report = &mut ended => Some(report.map_or_else(Ending::Halted, Ending::Report)),
            () = interrupts.next() => Some(connection.ask(Request::Pause(task)).await.map_or_else(Ending::Halted, |()| Ending::Interrupted)),
            request = prompter.typed() => {
                // It may have been answered elsewhere in the same moment.
                let _ = connection.ask::<()>(request).await;
                None
            }
            () = tokio::time::sleep(REFRESH) => None,
        };
        if ending.is_some() || !prompter.is_prompting() {
            progress.update(records, task);
        }
        match ending {
            Some(ending) => return ending,
            None => prompter.look(records, progress),
        }
    }
}

fn pass_report(records: &Records, task: TaskId) -> Value {
    let events = records.events(task).unwrap_or_default();
    let report = events.into_iter().rev().find_map(|event| match event.kind {
        EventKind::PassEnded(report) if event.task == Some(task) => Some(report),
        _ => None,
    });
    let report = report.unwrap_or_default();
    json!({ "logs": report.logs, "calls": report.calls, "calls_omitted": report.calls_omitted })
}

/// The options that chose the project, its state, the fleet and the grants. Without them a task could fail.
const TO_GO_ON: [&str; 8] =
    ["-C", "--fleet", "--state", "--allow", "--approvals", "--model", "--trust", "--no-project-config"];

fn resume_command(task: TaskId) -> String {
    command_with("resume", &task.to_string(), &TO_GO_ON)
}

/// A command for the user to type, with those of `options` that this one was given.
pub(super) fn command_with(verb: &str, task: &str, options: &[&str]) -> String {
    let mut words = vec!["rhizo".into(), verb.into(), task.to_owned()];
    let mut typed = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).take_while(|word| word != "--");
    while let Some(word) = typed.next() {
        let name = if word.starts_with("-C") { "-C" } else { word.split('=').next().unwrap_or_default() };
        if options.contains(&name) {
            let value_follows = word == name && !["--trust", "--no-project-config"].contains(&name);
            words.push(word);
            if value_follows {
                words.extend(typed.next());
            }
        }
    }
    shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default()
}

pub(super) fn conclude(
    project: &Project,
    task: TaskId,
    ending: Ending,
    usage: Usage,
    more: Value,
    json: bool,
) -> Status {
    let final_usage = if let Ending::Report(report) = &ending { Some(report.usage) } else { None };
    let (mut object, error, status) = match ending {
        Ending::Report(report) => {
            let status = report.error.as_ref().map_or(Status::Completed, Status::of_failure);
            (json!(report), report.error, status)
        }
        Ending::Interrupted => {
            let error =
                Error::new(ErrorCode::Stopped, format!("the task is paused; go on with `{}`", resume_command(task)));
            (unfinished(Some(task), "paused", &error, usage), Some(error), Status::Interrupted)
        }
        Ending::Halted(error) => (unfinished(Some(task), "paused", &error, usage), Some(error), Status::Failed),
    };
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    match error {
        _ if json => output::print_json(&object),
        Some(error) if status == Status::Interrupted => output::say(&format!("Interrupted: {}", error.message)),
        Some(error) => {
            output::print_error(&error);
            if error.code == ErrorCode::BudgetExceeded && error.message.contains("`limits.cost_usd`") {
                let command = command_with("run", &format!("--continue={task}"), &TO_GO_ON);
                output::say(&format!("To go on with another budget: {command} --budget DOLLARS"));
            }
        }
        None => output::print_value(&object["result"]),
    }
    if !json && let Some(usage) = final_usage {
        summary::print(project, task, usage);
    }
    status
}
