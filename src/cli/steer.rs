//! `rhizo wait`, `cancel`, `signal` and `agent`.

use serde_json::json;

use super::{
    args::{AgentCommand, Authority, Signal},
    follow::{self, Besides, Ending},
    inspect::task_or_latest,
    output::{self, Status},
    progress::{Progress, REFRESH},
    run::typed,
    terminal::screen,
};
use crate::{
    Error, ErrorCode, Project, Records, TaskId, TaskRef, TaskReport, TaskState, WaitsFor,
    project::Needs,
    service::{Client, Connection, Interrupts, Presence, Request, Role, Started, Work, block_on, errand, greet},
};

/// How a watch has ended.
enum Watched {
    TaskEnded,
    Interrupted,
    /// No node runs the task, and none was meant to outlast its command.
    Abandoned,
}

/// Only watches, so that Ctrl-C changes nothing. If nothing is running, it does as `resume` would.
pub(super) fn wait(project: &Project, typed: Option<&str>, authority: Authority, json: bool) -> Result<Status, Error> {
    let records = project.records()?;
    let found = task_or_latest(&records, typed)?;
    let watched = block_on(async {
        let mut progress = Progress::new(project, found.root, records.last_event()?);
        let watched = watch(project, &records, found, &mut progress).await;
        if matches!(watched, Ok(Watched::TaskEnded)) {
            progress.finish(&records);
        }
        screen::clear();
        watched
    })?;
    match watched {
        Watched::TaskEnded => {
            let report = block_on(errand::<TaskReport>(project, Request::Outcome(found.task)))?.answer;
            Ok(follow::conclude(project, found.task, Ending::Report(report), Besides::default(), json))
        }
        Watched::Interrupted => Ok(Status::Interrupted),
        Watched::Abandoned => {
            // A task that was started with `--approvals deny` still denies.
            let options = authority.options(Needs::Keys);
            follow::see_through(project, &options, Work::Resume(found.root), Some(Presence::There), json)
        }
    }
}

async fn watch(
    project: &Project,
    records: &Records,
    found: TaskRef,
    progress: &mut Progress,
) -> Result<Watched, Error> {
    let TaskRef { task, root, .. } = found;
    let mut interrupts = Interrupts::listen()?;
    let mut was_paused = false;
    // Held on to, so that a command's node stays for this task.
    let mut known: Option<Client> = None;
    while records.is_open(task)? {
        let pause = why_paused(records, root)?;
        let Some(client) = greet(project).await? else {
            return without_node(records, found, pause, known.map(|client| client.hello.role));
        };
        let is_new_node = known.as_ref().is_none_or(|known| known.hello.pid != client.hello.pid);
        match &pause {
            Some(why) if !was_paused => output::warn(why),
            None if is_new_node => ask_to_run(&client, root).await?,
            _ => {
                progress.update(records);
                screen::draw(&progress.lines(0));
            }
        }
        was_paused = pause.is_some();
        known = Some(client);
        tokio::select! {
            () = interrupts.next() => return Ok(Watched::Interrupted),
            () = async { tokio::time::sleep(REFRESH).await; progress.news().await } => {}
        }
    }
    Ok(Watched::TaskEnded)
}

fn why_paused(records: &Records, root: TaskId) -> Result<Option<String>, Error> {
    if !records.status(root).is_ok_and(|root| root.state == TaskState::Paused) {
        return Ok(None);
    }
    Ok(Some(match records.rollback()? {
        Some(_) => "the task is held, since the state was restored from a backup; see `rhizo state`".into(),
        None => format!("the task is paused; go on with `rhizo resume {root}`"),
    }))
}

/// A command's own node works only on the trees that it is asked for.
async fn ask_to_run(client: &Client, root: TaskId) -> Result<(), Error> {
    match client.ask::<Started>(&Request::Start(Work::Resume(root))).await {
        Err(error) if error.code != ErrorCode::Stopped => Err(error),
        _ => Ok(()),
    }
}

/// What a watch comes to when nothing is running. `last` is the role of the process that was.
fn without_node(
    records: &Records,
    found: TaskRef,
    pause: Option<String>,
    last: Option<Role>,
) -> Result<Watched, Error> {
    if !records.is_open(found.task)? {
        return Ok(Watched::TaskEnded);
    }
    if pause.is_none() && found.task == found.root && last.is_none_or(|role| role == Role::Run) {
        return Ok(Watched::Abandoned);
    }
    let idle = || format!("nothing is running; go on with `rhizo up`, or `rhizo resume {}`", found.root);
    Err(Error::new(ErrorCode::Stopped, pause.unwrap_or_else(idle)))
}

pub(super) fn cancel(project: &Project, typed: &str, json: bool) -> Result<Status, Error> {
    let records = project.records()?;
    let task = records.find(typed)?.task;
    let was_open = records.has_open_work(task)?;
    let asked = block_on(errand::<()>(project, Request::Cancel(task)))?;
    if !asked.is_running && records.has_unsent_mail()? {
        output::warn("other nodes learn of it once this one runs: `rhizo up -d`");
    }
    if was_open && records.is_open(task)? {
        output::warn(&if asked.is_running {
            format!("its compensations go on; `rhizo wait {task}` waits for them, and `rhizo ps` shows them")
        } else {
            format!("its compensations have yet to run: `rhizo up -d`, or `rhizo resume {task}`")
        });
    }
    match was_open {
        _ if json => output::print_json(&json!({ "task": task, "cancelled": was_open })),
        true => output::print(&format!("Cancelled {task}, and all that it delegated.")),
        false => output::print(&format!("{task} had ended already.")),
    }
    Ok(Status::Completed)
}

pub(super) fn signal(project: &Project, Signal { task, name, value, id }: Signal, json: bool) -> Result<Status, Error> {
    let text = typed(value.as_deref().unwrap_or("null"))?;
    let value = serde_json::from_str(&text).map_err(|error| {
        let message = format!("the value is not JSON ({error}); text needs double quotes, as in '\"shipped\"'");
        Error::new(ErrorCode::InvalidInput, message)
    })?;
    let records = project.records()?;
    let TaskRef { task, root, .. } = records.find(&task)?;
    let awaited = records.activities()?.into_iter().find(|it| it.task == task && it.waits_for == WaitsFor::Signal);
    let asked = block_on(errand::<()>(project, Request::Signal { task, name: name.clone(), value, key: id }))?;
    if let Some(other) = awaited.filter(|awaited| awaited.detail != name) {
        output::warn(&format!("the task waits for `{}`; `{name}` is kept until it asks for that", other.detail));
    }
    if !asked.is_running && records.is_open(task)? {
        output::warn(&format!("nothing is running; the task gets it after `rhizo up -d`, or `rhizo resume {root}`"));
    }
    output::print_either(json, &json!({ "task": task, "signal": name }), &format!("Sent `{name}` to {task}."));
    Ok(Status::Completed)
}

pub(super) fn agent(
    project: &Project,
    command: AgentCommand,
    authority: Authority,
    json: bool,
) -> Result<Status, Error> {
    let (name, done, request) = match command {
        AgentCommand::Add { name, template } => {
            (name.clone(), "added", Request::Spawn { request: name.clone(), name, template })
        }
        AgentCommand::Remove { name } => (name.clone(), "removed", Request::Remove(name)),
    };
    let is_of_file = block_on(async {
        let connection = Connection::open(project, &authority.options(Needs::Nothing), Role::Run).await?;
        let agents = connection.records(project)?.agents()?;
        connection.ask_and_finish::<()>(request).await?;
        Ok(agents.iter().any(|agent| agent.name == name && agent.template.is_none()))
    })?;
    if is_of_file {
        output::warn(&format!(
            "`{name}` is in the fleet file, so it joins again when that is next read; delete it there too"
        ));
    }
    output::print_either(json, &json!({ done: name }), &format!("`{name}` is {done}."));
    Ok(Status::Completed)
}
