//! `rhizo run`, `exec` and `resume`: start the project's node, see one task through, and stop.

use std::{io, path::Path, time::Duration};

use rhizo_actors::{Node, Records, Task};
use rhizo_schemas::{Error, ErrorCode, EventKind, TaskId, TaskReport, Usage, fleet::LimitsTable, text::suggest};
use serde_json::{Value, json};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{
    args::{Authority, Bounds, Exec, Run},
    output::{self, Status},
    progress::Progress,
    project::Project,
    trust,
};
use crate::{
    Mesh, MeshBuilder,
    mesh::ProjectOptions,
    settings::{self, Overrides, Settings},
};

const REFRESH: Duration = Duration::from_millis(100);

/// What to see through.
enum Request {
    Task { to: String, input: Value, key: Option<String> },
    Exec { agent: Option<String>, source: String },
    Resume(TaskId),
}

pub(super) fn run(project: &Project, args: Run, json: bool) -> Result<Status, Error> {
    let mut overrides = overrides(&args.bounds, &args.authority)?;
    overrides.entry = args.to.clone().or(overrides.entry);
    overrides.model = args.model.or(overrides.model);
    let settings = project.settings(args.authority.no_project_config, overrides)?;
    let to = settings.entry().ok_or_else(|| {
        let message = format!("{} has no agents; `rhizo init` writes a starter fleet", project.root.display());
        Error::new(ErrorCode::InvalidConfig, message)
    })?;
    let builder = prepare(project, &settings, &args.authority, Some(&to))?;
    settings.check_keys()?;
    let input = match (args.text.as_deref(), &args.input_json) {
        (_, Some(text)) => Some(serde_json::from_str(text).map_err(|error| invalid("--input-json", error))?),
        (Some("-"), _) => Some(read(Path::new("-"))?.trim_end_matches('\n').into()),
        (text, _) => text.map(Value::from),
    };
    // A key alone names its task, so that the input need not be typed again.
    let earlier = match (&args.id, &input, &args.to) {
        (Some(key), None, None) if project.has_ledger() => {
            project.records().and_then(|records| records.keyed(key)).unwrap_or(None)
        }
        _ => None,
    };
    let request =
        earlier.map_or(Request::Task { to, input: input.unwrap_or_else(|| "".into()), key: args.id }, Request::Resume);
    see_through(project, builder, request, json)
}

pub(super) fn exec(project: &Project, args: Exec, json: bool) -> Result<Status, Error> {
    let settings = project.settings(args.authority.no_project_config, overrides(&args.bounds, &args.authority)?)?;
    let builder = prepare(project, &settings, &args.authority, args.agent.as_deref())?;
    let source = args.code.map_or_else(|| read(&args.file.unwrap_or_default()), Ok)?;
    see_through(project, builder, Request::Exec { agent: args.agent, source }, json)
}

pub(super) fn resume(
    project: &Project,
    task: Option<&str>,
    authority: &Authority,
    json: bool,
) -> Result<Status, Error> {
    let settings = project.settings(authority.no_project_config, overrides(&Bounds::default(), authority)?)?;
    let builder = prepare(project, &settings, authority, None)?;
    settings.check_keys()?;
    let nothing = || Error::new(ErrorCode::UnknownTask, "no task is unfinished, so there is nothing to resume");
    let root = match task {
        Some(typed) => project.records()?.find(typed)?.1,
        None => project.records()?.latest(true)?.ok_or_else(nothing)?,
    };
    see_through(project, builder, Request::Resume(root), json)
}

/// What `--json` prints when no task was sent.
pub(super) fn unsent(error: &Error) -> Value {
    unfinished(None, "failed", error, Usage::default())
}

fn unfinished(task: Option<TaskId>, outcome: &str, error: &Error, usage: Usage) -> Value {
    json!({ "task": task, "outcome": outcome, "result": null, "error": error, "usage": usage })
}

fn invalid(what: &str, problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::InvalidInput, format!("{what}: {problem}"))
}

fn read(path: &Path) -> Result<String, Error> {
    if path == Path::new("-") {
        return settings::decode(io::stdin()).map_err(|problem| invalid("standard input", problem));
    }
    settings::read_text(path).map_err(|problem| invalid(&path.to_string_lossy(), problem))
}

pub(super) fn overrides(bounds: &Bounds, authority: &Authority) -> Result<Overrides, Error> {
    let mut overrides = Overrides::from_environment()?;
    overrides.limits.push(LimitsTable { timeout: bounds.timeout, cost_usd: bounds.budget, ..LimitsTable::default() });
    overrides.grants.extend(authority.allow.iter().cloned());
    Ok(overrides)
}

/// Makes every check that needs no ledger, so that a mistake leaves no state behind.
pub(super) fn prepare(
    project: &Project,
    settings: &Settings,
    authority: &Authority,
    agent: Option<&str>,
) -> Result<MeshBuilder, Error> {
    let fleet = settings.fleet(&project.root)?;
    // With a ledger, the name may be that of a spawned agent.
    if let Some(name) = agent.filter(|name| !project.has_ledger() && fleet.names().all(|known| known != *name)) {
        return Err(Error::new(
            ErrorCode::UnknownAgent,
            format!("no agent is named `{name}`; {}", suggest(name, fleet.names())),
        ));
    }
    if !authority.trust {
        trust::require(project, settings)?;
    }
    let mut builder = Mesh::builder(fleet).workspace(&project.root).http(settings.http()?);
    builder.project = ProjectOptions {
        fleet_name: project.fleet_name(authority.no_project_config),
        protected: project.fleet_file(false).into_iter().chain(settings.named_files(&project.root)).collect(),
        readable: settings.readable(),
        operator_grants: settings.overrides.grants.clone(),
        on_request: true,
    };
    Ok(builder)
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

fn see_through(project: &Project, builder: MeshBuilder, request: Request, json: bool) -> Result<Status, Error> {
    block_on(async {
        let mut interrupts = Interrupts::listen().map_err(cannot_start)?;
        let mesh = builder.state_dir(&project.state).start().await?;
        let (node, records) = mesh.parts();
        let is_exec = matches!(request, Request::Exec { .. });
        let mut progress = Progress::new(records.last_event()?, is_exec && json);
        let task = send(node, request).await?;
        let ending = follow(node, &records, &task, &mut progress, &mut interrupts).await;
        let pass = if is_exec { pass_report(&records, task.id()) } else { None };
        let usage = progress.finish();
        let stopped = tokio::select! {
            biased;
            stopped = mesh.shutdown() => stopped,
            () = interrupts.next() => Ok(()),
        };
        if let (Ending::Report(_), Err(error)) = (&ending, stopped) {
            output::warn(&error.message);
        }
        Ok(conclude(task.id(), ending, usage, pass, json))
    })
}

fn cannot_start(error: io::Error) -> Error {
    Error::new(ErrorCode::Stopped, format!("the runtime cannot start: {error}"))
}

pub(super) fn block_on(command: impl Future<Output = Result<Status, Error>>) -> Result<Status, Error> {
    let runtime = tokio::runtime::Runtime::new().map_err(cannot_start)?;
    let status = runtime.block_on(command);
    // A tool that ignores its cancel signal must not keep the process alive.
    runtime.shutdown_background();
    status
}

async fn send(node: &Node, request: Request) -> Result<Task, Error> {
    match request {
        Request::Task { to, input, key: Some(key) } => node.delegate(to, input).key(key).start().await,
        Request::Task { to, input, key: None } => node.delegate(to, input).start().await,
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
            () = tokio::time::sleep(REFRESH) => None,
        };
        progress.update(records, task.id());
        if let Some(ending) = ending {
            return ending;
        }
    }
}

fn pass_report(records: &Records, task: TaskId) -> Option<Value> {
    let events = records.events(Some(task), 0).unwrap_or_default();
    let report = events.into_iter().rev().find_map(|event| match event.kind {
        EventKind::PassEnded(report) if event.task == Some(task) => Some(report),
        _ => None,
    });
    let report = report.unwrap_or_default();
    Some(json!({ "logs": report.logs, "calls": report.calls, "calls_omitted": report.calls_omitted }))
}

/// Repeats the options that chose the project, the fleet and the grants. Without them the task could fail.
fn resume_command(task: TaskId) -> String {
    let mut words = vec!["rhizo".into(), "resume".into(), task.to_string()];
    let mut typed = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).take_while(|word| word != "--");
    while let Some(word) = typed.next() {
        match word.as_str() {
            "-C" | "--fleet" | "--allow" => words.extend([word].into_iter().chain(typed.next())),
            "--trust" | "--no-project-config" => words.push(word),
            _ if ["-C", "--fleet=", "--allow="].iter().any(|start| word.starts_with(start)) => words.push(word),
            _ => {}
        }
    }
    shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default()
}

fn conclude(task: TaskId, ending: Ending, usage: Usage, pass: Option<Value>, json: bool) -> Status {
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
    if let (Some(object), Some(Value::Object(pass))) = (object.as_object_mut(), pass) {
        object.extend(pass);
    }
    match error {
        _ if json => output::print_json(&object),
        Some(error) if status == Status::Interrupted => output::say(&format!("Interrupted: {}", error.message)),
        Some(error) => output::print_error(&error),
        None => output::print_value(&object["result"]),
    }
    status
}
