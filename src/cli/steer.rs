//! `rhizo wait`, `cancel` and `agent`.

use rhizo_schemas::{Error, ErrorCode, TaskReport};
use serde_json::json;

use super::{
    args::{AgentCommand, Authority},
    follow::{self, Ending, Interrupts, REFRESH, block_on},
    output::{self, Status},
    progress::Progress,
    project::Project,
    service::{Owner, Request, Role, Wishes, Work, greet},
};

/// It only watches, so that Ctrl-C changes nothing. If nothing is running, it does as `resume` would.
pub(super) fn wait(project: &Project, typed: Option<&str>, authority: Authority, json: bool) -> Result<Status, Error> {
    let records = project.records()?;
    let (task, root) = project.task_or_latest(&records, typed)?;
    let watched = block_on(async {
        let (mut interrupts, mut progress) = (Interrupts::listen()?, Progress::new(records.last_event()?, false));
        let mut was_paused = false;
        while records.is_open(task)? {
            let is_paused = records.summary(root)?.is_some_and(|root| root.state == "paused");
            let paused = format!("the task is paused; go on with `rhizo resume {root}`");
            match greet(project).await? {
                None if is_paused => return Err(Error::new(ErrorCode::Stopped, paused)),
                None if task == root => return Ok(None),
                None => {
                    return Err(Error::new(
                        ErrorCode::Stopped,
                        format!("nothing is running; go on with `rhizo resume {root}`"),
                    ));
                }
                Some(_) if is_paused && !was_paused => output::warn(&paused),
                Some(_) => progress.update(&records, root),
            }
            was_paused = is_paused;
            if tokio::time::timeout(REFRESH, interrupts.next()).await.is_ok() {
                progress.finish();
                return Ok(Some(Status::Interrupted));
            }
        }
        progress.update(&records, root);
        let (usage, (report, _)) =
            (progress.finish(), Owner::errand::<TaskReport>(project, Request::Outcome(task)).await?);
        Ok(Some(follow::conclude(task, Ending::Report(report), usage, json!({}), json)))
    });
    let wishes = Wishes { needs_keys: true, ..Wishes::of(authority) };
    watched?.map_or_else(|| follow::see_through(project, &wishes, Work::Resume(root), &Default::default(), json), Ok)
}

pub(super) fn cancel(project: &Project, typed: &str, json: bool) -> Result<Status, Error> {
    let records = project.records()?;
    let (task, _) = records.find(typed)?;
    let was_open = records.is_open(task)?;
    block_on(Owner::errand::<()>(project, Request::Cancel(task)))?;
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
    if json {
        output::print_json(&json!({ done: name }))
    } else {
        output::print(&format!("`{name}` is {done}."))
    }
    Ok(Status::Completed)
}
