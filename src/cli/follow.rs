//! Seeing one task through, on whichever process's node.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    chat::command_in,
    entries::{self, Detail},
    feed::{Feed, is_said},
    output::{self, Status},
    progress::warn_of_modules,
    sitting::{Followed, Happening, Sitting},
    summary,
    time::{self, roughly},
};
use crate::{
    Error, ErrorCode, EventKind, Project, Records, TaskId, TaskReport, Timestamp, Usage, WaitsFor,
    project::LoadOptions,
    service::{Presence, Request, Work, block_on},
};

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

/// What is told of a task besides how it has ended.
#[derive(Default)]
pub(super) struct Besides {
    /// What an unfinished task has spent.
    usage: Usage,
    /// More fields for `--json`.
    fields: serde_json::Map<String, Value>,
    /// The words that were printed last, which need not be repeated as the result.
    last_words: Option<String>,
    /// The last event that was looked at for warnings.
    warned: u64,
}

/// Starts work, shows it until it ends, and prints its result. `presence` is what `--approvals` says.
pub(super) fn see_through(
    project: &Project,
    options: &LoadOptions,
    work: Work,
    presence: Option<Presence>,
    json: bool,
) -> Result<Status, Error> {
    let is_exec = matches!(&work, Work::Task(request) if request.options.mail.exec);
    let began = time::now();
    block_on(async {
        let mut sitting = Sitting::open(project, options, presence).await?;
        let is_new = match &work {
            Work::Task(request) => {
                request.options.key.as_ref().is_none_or(|key| sitting.records.keyed(key) == Ok(None))
            }
            _ => false,
        };
        let mut followed = match sitting.start(work).await {
            Ok(followed) => followed,
            Err(error) => return sitting.finish().await.and(Err(error)),
        };
        let task = followed.task;
        followed.progress.is_root_quiet = is_exec && json;
        let mut feed = Feed::new(task, Detail::Brief);
        if !is_new {
            warn_of_absent_agents(&sitting.records, task);
            tell_of_stored_result(&sitting.records, task, began);
            feed.skip_known(&sitting.records);
        }
        if output::is_interactive() && !json {
            followed.progress = followed.progress.with_feed(feed);
        }
        let ending = follow(&mut sitting, &mut followed).await;
        let besides = wind_up(&mut sitting, followed, is_exec).await;
        let warned = besides.warned;
        let has_ended = matches!(ending, Ending::Report(_));
        let status = conclude(project, task, ending, besides, json);
        if !has_ended {
            sitting.leave().await;
        } else if let Err(error) = sitting.finish().await {
            output::warn(&error.message);
        }
        // Hooks hear of the task's end only now.
        if let Ok(records) = project.records() {
            warn_of_modules(&records, warned);
        }
        Ok(status)
    })
}

async fn follow(sitting: &mut Sitting<'_>, followed: &mut Followed) -> Ending {
    let task = followed.task;
    loop {
        match sitting.next(followed).await {
            Happening::Ended(report) => return Ending::Report(report),
            Happening::Halted(error) => return Ending::Halted(error),
            Happening::Left => {
                return sitting
                    .connection
                    .ask(Request::Pause(task))
                    .await
                    .map_or_else(Ending::Halted, |()| Ending::Interrupted);
            }
            Happening::Said(text) if command_in(&text).is_some() => {
                output::warn(&format!("only `rhizo chat` has commands, so this was not sent: {text}"));
            }
            Happening::Said(text) => match sitting.steer(task, &text).await {
                Ok(true) => output::print_styled(&entries::said_by("", &text)),
                Ok(false) => output::warn(&format!("the task had ended, so this was not sent: {text}")),
                Err(error) => output::warn(&format!("{}, so this was not sent: {text}", error.message)),
            },
            // Nobody is left to ask, so this approval and all that follow are denied.
            Happening::InputEnded if sitting.attendant.is_prompting() => {
                sitting.attendant.stop_prompting();
                sitting.attendant.presence = Presence::Away;
                let _ = sitting.connection.ask::<()>(Request::Attend(task, Presence::Away)).await;
            }
            Happening::InputEnded | Happening::Interrupted => {}
        }
    }
}

/// Gives the terminal back, and gathers what is told with the result.
async fn wind_up(sitting: &mut Sitting<'_>, mut followed: Followed, is_exec: bool) -> Besides {
    sitting.attendant.stop_prompting();
    sitting.attendant.stop_listening();
    let last_words = followed.progress.finish(&sitting.records);
    let mut besides = Besides {
        usage: followed.progress.usage(),
        last_words,
        warned: followed.progress.warned,
        ..Besides::default()
    };
    if !sitting.attendant.editor.is_empty() {
        output::warn(&format!("this was not sent: {}", sitting.attendant.editor.take()));
    }
    if is_exec && let Value::Object(fields) = pass_report(&sitting.records, followed.task) {
        besides.fields = fields;
    }
    let denied = sitting.denials(followed.task).await;
    if !denied.is_empty() {
        besides.fields.insert("denied".into(), json!(denied));
    }
    besides
}

fn tell_of_stored_result(records: &Records, task: TaskId, began: Timestamp) {
    if let Some(ended) = records.status(task).ok().and_then(|summary| summary.ended).filter(|ended| *ended < began) {
        output::say(&format!(
            "Nothing ran. This is the stored result from {ended}, {} ago.",
            roughly(began.since(ended))
        ));
    }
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
    Besides { usage, fields, last_words, .. }: Besides,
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
    if let Some(object) = object.as_object_mut() {
        object.extend(fields);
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
        None if is_said(&object["result"], last_words.as_deref()) => {}
        None => output::print_value(&object["result"]),
    }
    if !json && let Some(usage) = final_usage {
        summary::print(project, task, usage);
    }
    status
}
