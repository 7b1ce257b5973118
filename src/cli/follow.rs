//! Starting the project's node, seeing one task through, and stopping.

use std::{io, time::Duration};

use rhizo_actors::{Delegation, Node, Records, Task};
use rhizo_schemas::{Error, ErrorCode, EventKind, TaskId, TaskReport, Usage};
use serde_json::{Value, json};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{
    args::Attendance,
    attend::Attendant,
    control,
    output::{self, Status},
    progress::Progress,
    project::Project,
};
use crate::MeshBuilder;

const REFRESH: Duration = Duration::from_millis(100);

/// What to see through.
pub(super) enum Request {
    Task { to: String, input: Value, key: Option<String>, continues: Option<TaskId>, schema: Option<Value> },
    Exec { agent: Option<String>, source: String },
    Resume(TaskId),
}

/// What `--json` prints when no task was sent.
pub(super) fn unsent(error: &Error) -> Value {
    unfinished(None, "failed", error, Usage::default())
}

fn unfinished(task: Option<TaskId>, outcome: &str, error: &Error, usage: Usage) -> Value {
    json!({ "task": task, "outcome": outcome, "result": null, "error": error, "usage": usage })
}

/// Ctrl-C, or a supervisor's `SIGTERM`.
struct Interrupts([Signal; 2]);

impl Interrupts {
    fn listen() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    async fn next(&mut self) {
        futures_util::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}

enum Ending {
    Report(TaskReport),
    Interrupted,
    Halted(Error),
}

pub(super) fn see_through(
    project: &Project,
    mut builder: MeshBuilder,
    request: Request,
    attendance: &Attendance,
    json: bool,
) -> Result<Status, Error> {
    block_on(async {
        let mut interrupts = Interrupts::listen().map_err(cannot_start)?;
        let (mut attendant, approver) = Attendant::new(attendance.approvals);
        builder.approver = Some(approver);
        let mesh = builder.state_dir(&project.state).start().await?;
        let listening = control::listen(&mesh, &project.state).inspect_err(|error| output::warn(&error.message));
        let (node, records) = mesh.parts();
        let is_exec = matches!(request, Request::Exec { .. });
        let mut progress = Progress::new(records.last_event()?, is_exec && json);
        let task = send(node, request).await?;
        let ending = follow(node, &records, &task, &mut progress, &mut attendant, &mut interrupts).await;
        drop(listening);
        let mut more = if is_exec { pass_report(&records, task.id()) } else { json!({}) };
        if !attendant.denied.is_empty() {
            more["denied"] = json!(attendant.denied);
        }
        let usage = progress.finish();
        let stopped = tokio::select! {
            biased;
            stopped = mesh.shutdown() => stopped,
            () = interrupts.next() => Ok(()),
        };
        if let (Ending::Report(_), Err(error)) = (&ending, stopped) {
            output::warn(&error.message);
        }
        Ok(conclude(task.id(), ending, usage, more, json))
    })
}

fn cannot_start(error: io::Error) -> Error {
    Error::new(ErrorCode::Stopped, format!("the runtime cannot start: {error}"))
}

pub(super) fn block_on<T>(command: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let runtime = tokio::runtime::Runtime::new().map_err(cannot_start)?;
    let status = runtime.block_on(command);
    // A tool that ignores its cancel signal must not keep the process alive.
    runtime.shutdown_background();
    status
}

async fn send(node: &Node, request: Request) -> Result<Task, Error> {
    match request {
        Request::Task { to, input, key, continues, schema } => {
            let task = key.into_iter().fold(node.delegate(to, input), Delegation::key);
            schema
                .into_iter()
                .fold(continues.into_iter().fold(task, Delegation::interrupting), Delegation::schema)
                .start()
                .await
        }
        Request::Exec { agent, source } => node.exec(agent.as_deref(), &source).start().await,
        Request::Resume(root) => node.resume(root).await.map(|()| node.task(root)),
    }
}

/// Waits for the task, and for the notes that it leaves behind.
async fn follow(
    node: &Node,
    records: &Records,
    task: &Task,
    progress: &mut Progress,
    attendant: &mut Attendant,
    interrupts: &mut Interrupts,
) -> Ending {
    let mut ended = std::pin::pin!(async {
        task.wait().await?;
        node.quiet(task.id()).await?;
        // The notes may have added to its usage.
        task.wait().await
    });
    loop {
        let ending = tokio::select! {
            biased;
            report = &mut ended => Some(report.map_or_else(Ending::Halted, Ending::Report)),
            () = interrupts.next() => Some(node.pause(task.id()).await.map_or_else(Ending::Halted, |()| Ending::Interrupted)),
            () = attendant.attend(node, progress) => None,
            () = tokio::time::sleep(REFRESH) => None,
        };
        if ending.is_some() || !attendant.is_prompting() {
            progress.update(records, task.id());
        }
        if let Some(ending) = ending {
            return ending;
        }
    }
}

fn pass_report(records: &Records, task: TaskId) -> Value {
    let events = records.events(Some(task), 0).unwrap_or_default();
    let report = events.into_iter().rev().find_map(|event| match event.kind {
        EventKind::PassEnded(report) if event.task == Some(task) => Some(report),
        _ => None,
    });
    let report = report.unwrap_or_default();
    json!({ "logs": report.logs, "calls": report.calls, "calls_omitted": report.calls_omitted })
}

/// Repeats the options that chose the project, the fleet and the grants. Without them the task could fail.
fn resume_command(task: TaskId) -> String {
    let mut words = vec!["rhizo".into(), "resume".into(), task.to_string()];
    let mut typed = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).take_while(|word| word != "--");
    while let Some(word) = typed.next() {
        match word.as_str() {
            "-C" | "--fleet" | "--allow" | "--approvals" | "--model" => {
                words.extend([word].into_iter().chain(typed.next()))
            }
            "--trust" | "--no-project-config" => words.push(word),
            _ if ["-C", "--fleet=", "--allow=", "--approvals=", "--model="]
                .iter()
                .any(|start| word.starts_with(start)) =>
            {
                words.push(word)
            }
            _ => {}
        }
    }
    shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default()
}

fn conclude(task: TaskId, ending: Ending, usage: Usage, more: Value, json: bool) -> Status {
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
        Some(error) => output::print_error(&error),
        None => output::print_value(&object["result"]),
    }
    status
}
