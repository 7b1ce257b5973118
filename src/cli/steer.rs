//! `rhizo wait`, `cancel` and `agent`.

use rhizo_schemas::{Error, ErrorCode, TaskReport};
use serde_json::json;

use super::{
    args::{AgentCommand, Approvals, Attendance, Authority},
    follow::{self, Ending, REFRESH},
    output::{self, Status},
    progress::Progress,
    project::Project,
    runtime::{Interrupts, block_on},
    service::{Guest, Owner, Request, Role, Started, Wishes, Work, greet},
};

/// It only watches, so that Ctrl-C changes nothing. If nothing is running, it does as `resume` would.
pub(super) fn wait(project: &Project, typed: Option<&str>, authority: Authority, json: bool) -> Result<Status, Error> {
    let records = project.records()?;
    let (task, root) = project.task_or_latest(&records, typed)?;
    let watched = block_on(async {
        let (mut interrupts, mut progress) = (Interrupts::listen()?, Progress::new(records.last_event()?, false));
        let (mut was_paused, mut owner) = (false, None::<Guest>);
        while records.is_open(task)? {
            let is_paused = records.summary(root)?.is_some_and(|root| root.state == "paused");
            let paused = match records.rollback()? {
                Some(_) => "the task is held, since the state was restored from a backup; see `rhizo state`".to_owned(),
                None => format!("the task is paused; go on with `rhizo resume {root}`"),
            };
            let stopped = |message| Error::new(ErrorCode::Stopped, message);
            // Held on to, so that an owner stays for this task.
            let (found, known) =
                (greet(project).await?, owner.as_ref().map(|guest| (guest.hello.pid, guest.hello.role)));
            match &found {
                None if !records.is_open(task)? => break,
                None if is_paused => return Err(stopped(paused)),
                None if task == root && known.is_none_or(|(_, role)| role == Role::Run) => return Ok(None),
                None => {
                    return Err(stopped(format!(
                        "nothing is running; go on with `rhizo up`, or `rhizo resume {root}`"
                    )));
                }
                Some(_) if is_paused && !was_paused => output::warn(&paused),
                Some(guest) if !is_paused && known.is_none_or(|(pid, _)| pid != guest.hello.pid) => {
                    match guest.ask::<Started>(&Request::Start(Work::Resume(root))).await {
                        Err(error) if error.code != ErrorCode::Stopped => return Err(error),
                        _ => {}
                    }
                }
                Some(_) => progress.update(&records, root),
            }
            (was_paused, owner) = (is_paused, found);
            if tokio::time::timeout(REFRESH, interrupts.next()).await.is_ok() {
                progress.finish();
                return Ok(Some(Status::Interrupted));
            }
        }
        drop(owner);
        progress.update(&records, root);
        let (usage, (report, _)) =
            (progress.finish(), Owner::errand::<TaskReport>(project, Request::Outcome(task)).await?);
        Ok(Some(follow::conclude(project, task, Ending::Report(report), usage, json!({}), json)))
    });
    let wishes = Wishes { needs_keys: true, ..Wishes::of(authority) };
    watched?.map_or_else(
        || {
            follow::see_through(
                project,
                &wishes,
                Work::Resume(root),
                &Attendance { approvals: Some(Approvals::AsStarted) },
                json,
            )
        },
        Ok,
    )
}

pub(super) fn cancel(project: &Project, typed: &str, json: bool) -> Result<Status, Error> {
    let records = project.records()?;
    let (task, _) = records.find(typed)?;
    let was_open = records.is_open(task)?;
    let ((), is_running) = block_on(Owner::errand(project, Request::Cancel(task)))?;
    if !is_running && records.unfinished()?.0 > 0 {
        output::warn("other nodes learn of it once this one runs: `rhizo up -d`");
    }
    match was_open {
        _ if json => output::print_json(&json!({ "task": task, "cancelled": was_open })),
        true => output::print(&format!("Cancelled {task}, and all that it delegated.")),
        false => output::print(&format!("{task} had ended already.")),
    }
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
    let is_of_file = |agent: &rhizo_actors::AgentStatus| agent.name == name && agent.template.is_none();
    let returns = block_on(async {
        let owner = Owner::reach(project, &Wishes::of(authority), Role::Run).await?;
        let returns = owner.records(project)?.agents(None)?.iter().any(is_of_file);
        let asked = owner.ask::<()>(request).await;
        follow::part(&owner, &mut Interrupts::listen()?, true).await.and(asked).map(|()| returns)
    });
    if returns? {
        output::warn(&format!(
            "`{name}` is in the fleet file, so it joins again when that is next read; delete it there too"
        ));
    }
    output::print_either(json, &json!({ done: name }), &format!("`{name}` is {done}."));
    Ok(Status::Completed)
}
