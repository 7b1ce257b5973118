//! `rhizo ps`, `tasks` and `config`. They only read.

use serde_json::json;

use super::{
    args::Tasks,
    cost::dollars,
    output::{self, Status},
    time::{self, next_try, roughly},
};
use crate::{
    Activity, AgentStatus, Error, Outcome, Project, ScheduleStatus, TaskFilter, TaskSummary, WaitsFor,
    service::{NodeProcess, Overview, Role, block_on},
    text::{clip, count, one_line},
};

/// The terminal gets no more sessions than this.
const MAX_SESSIONS: usize = 100;

pub(super) fn ps(project: &Project, json: bool) -> Result<Status, Error> {
    let overview = block_on(Overview::read(project))?;
    if json {
        output::print_json(&json!(overview));
        return Ok(Status::Completed);
    }
    let Overview { running, agents, sessions, extensions, failing_hooks, .. } = &overview;
    if let Some(NodeProcess { problem: Some(problem), .. }) = running {
        output::warn(&format!("the service keeps its old settings: {}", problem.message));
    }
    for hook in failing_hooks {
        output::warn(&one_line(&format!(
            "{}. It has yet to take {}",
            hook.problem,
            count(hook.waiting, "notification")
        )));
    }
    let mut parts = vec![headline(project, &overview)];
    if !agents.is_empty() {
        let row = |it: &AgentStatus| vec![it.name.clone(), it.open.to_string(), clip(&it.description, 80).into()];
        parts.push(output::headed(["AGENT", "OPEN", "DESCRIPTION"], agents.iter().map(row)));
    }
    if !sessions.is_empty() {
        let row = |it: &Activity| {
            let waited = roughly(time::now().since(it.since));
            vec![format!("{:.16}", it.task), it.agent.clone(), waited, wait_of(it, running.is_some())]
        };
        parts.push(output::headed(["TASK", "AGENT", "FOR", "WAITS FOR"], sessions.iter().take(MAX_SESSIONS).map(row)));
    }
    let more = agents.iter().map(|agent| agent.open).sum::<u32>().saturating_sub(MAX_SESSIONS as u32);
    if more > 0 {
        parts.push(format!("… and {}.", count(more, "more open task")));
    }
    if !overview.schedules.is_empty() {
        parts.push(schedules(&overview));
    }
    if !extensions.is_empty() {
        let rows = extensions.iter().map(|status| vec![status.extension.clone(), status.text.clone()]);
        parts.push(output::headed(["EXTENSION", "STATUS"], rows));
    }
    output::print(&parts.join("\n\n"));
    Ok(Status::Completed)
}

fn headline(project: &Project, overview: &Overview) -> String {
    match &overview.running {
        Some(NodeProcess { pid, role, since, .. }) => {
            let what = match role {
                Role::Service => "The service",
                Role::Embedded => "An embedded mesh",
                Role::Run | Role::Detached => "A command's own node",
            };
            format!("{what} has been running for {}, as process {pid}.", roughly(time::now().since(*since)))
        }
        None if overview.sessions.is_empty() => "Nothing is running.".into(),
        None if project.has_embedded_state() => "Nothing is running. Open work goes on when its program starts.".into(),
        None => "Nothing is running. `rhizo up` goes on with all open work that is not paused.".into(),
    }
}

fn schedules(Overview { running, schedules, .. }: &Overview) -> String {
    let now = time::now();
    let row = |it: &ScheduleStatus| {
        let next = match it.next {
            Some(next) if next > now => format!("in {}", roughly(next.since(now))),
            Some(next) => format!("{} overdue", roughly(now.since(next))),
            None => "never".into(),
        };
        let state = it.last_outcome.map_or("open", Outcome::as_str);
        let last = it.last_task.map(|task| format!("{task:.16}, {state}")).unwrap_or_default();
        vec![it.name.clone(), it.to.clone(), it.timing.clone(), next, last]
    };
    let table = output::headed(["SCHEDULE", "TO", "WHEN", "NEXT", "LAST RUN"], schedules.iter().map(row));
    match running {
        Some(NodeProcess { role: Role::Service | Role::Embedded, .. }) => table,
        _ => format!("{table}\nSchedules run only while the service does. `rhizo up` starts it."),
    }
}

fn wait_of(Activity { agent, waits_for, detail, until, .. }: &Activity, is_running: bool) -> String {
    let now = time::now();
    match waits_for {
        WaitsFor::Rollback => "`rhizo state accept`".into(),
        WaitsFor::Resume => "`rhizo resume`".into(),
        WaitsFor::Agent => format!("`{agent}` to be back in the fleet, or `rhizo agent remove {agent}`"),
        WaitsFor::Approval => format!("you: {detail}"),
        WaitsFor::Call => format!("the call {detail}"),
        WaitsFor::Reply => format!("a reply from {detail}"),
        WaitsFor::Model => "its model".into(),
        WaitsFor::Session => format!("task {detail:.16}, of the same session"),
        WaitsFor::Signal => {
            let timeout = until.map(|until| format!(", for {} more", roughly(until.since(now)))).unwrap_or_default();
            format!("the signal `{}`{timeout}", clip(detail, 80))
        }
        _ if !is_running => "a node to run it".into(),
        WaitsFor::Provider => format!("its provider, {}: {}", next_try(until.unwrap_or(now), now), clip(detail, 120)),
        WaitsFor::Timer => format!("a timer, due in {}", roughly(until.unwrap_or(now).since(now))),
        WaitsFor::Slot => "its turn".into(),
        _ => "nothing; it is at work".into(),
    }
}

pub(super) fn tasks(project: &Project, Tasks { open, limit, before }: Tasks, json: bool) -> Result<Status, Error> {
    let records = project.records_or_empty()?;
    let mut filter = TaskFilter::default().limit(limit);
    if open {
        filter = filter.only_open();
    }
    if let Some(typed) = before {
        filter = filter.before(records.find(&typed)?.root);
    }
    let tasks = records.tasks(filter)?;
    let now = time::now();
    let row = |it: &TaskSummary| {
        let age = roughly(now.since(it.opened));
        let took = roughly(it.ended.unwrap_or(now).since(it.opened));
        vec![
            format!("{:.16}", it.task),
            it.to.clone(),
            if it.at_work { format!("{}, still at work", it.state) } else { it.state.to_string() },
            format!("{age} ago"),
            took,
            dollars(it.usage),
            clip(&it.preview, 60).into(),
        ]
    };
    if json {
        output::print_json(&json!({ "tasks": tasks }));
    } else if tasks.is_empty() {
        output::say(if open { "No task is open." } else { "There are no tasks." });
    } else {
        output::print(&output::headed(["TASK", "TO", "STATE", "SENT", "TOOK", "COST", "INPUT"], tasks.iter().map(row)));
    }
    Ok(Status::Completed)
}

pub(super) fn config(project: &Project, json: bool) -> Result<Status, Error> {
    let origins = project.config()?;
    if json {
        output::print_json(
            &json!({ "project": project.root().to_string_lossy(), "state": project.state_dir().to_string_lossy(), "settings": origins }),
        );
    } else {
        let rows = origins.iter().map(|it| vec![it.key.clone(), clip(&it.value, 60).into(), it.source.clone()]);
        let table = output::headed(["KEY", "VALUE", "FROM"], rows);
        output::print(&format!("{table}\n\nState is kept in {}.", project.state_dir().display()));
    }
    Ok(Status::Completed)
}
