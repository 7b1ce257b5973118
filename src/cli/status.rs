//! `rhizo ps`, `tasks` and `config`. They only read.

use std::time::Duration;

use rhizo_actors::{Activity, AgentStatus, ExtensionStatus, Records, TaskSummary, ports::Clock};
use rhizo_schemas::{Error, Timestamp, text::clip};
use serde::Serialize;
use serde_json::json;

use super::{
    args::Tasks,
    cost::dollars,
    output::{self, Status, count},
    project::Project,
    runtime::block_on,
    service::{Hello, Role, greet},
};
use crate::{extensions::activation, settings::Overrides, system::SystemClock};

/// The terminal gets no more sessions than this.
const MAX_SESSIONS: usize = 100;

#[derive(Serialize)]
pub(super) struct Running {
    pid: u32,
    role: Role,
    since: Timestamp,
    problem: Option<Error>,
}

#[derive(Serialize)]
pub(super) struct Standing {
    /// The process that runs the node.
    running: Option<Running>,
    agents: Vec<AgentStatus>,
    sessions: Vec<Activity>,
    extensions: Vec<ExtensionStatus>,
}

impl Standing {
    /// Before anything has run, the agents are those of the settings.
    pub(super) fn of(project: &Project, records: &Records, hello: Option<Hello>) -> Result<Self, Error> {
        let fleet = hello.as_ref().map_or_else(|| project.fleet_name(false), |hello| hello.terms.fleet.clone());
        let mut agents = records.agents(Some(&fleet))?;
        if agents.is_empty() {
            let member = |(name, description): (&str, &str)| AgentStatus {
                name: name.into(),
                description: description.into(),
                ..Default::default()
            };
            agents.extend(project.quiet_settings().iter().flat_map(|settings| settings.members().map(member)));
        }
        let running = hello.map(|Hello { pid, role, since, problem, .. }| Running { pid, role, since, problem });
        // The ledger learns that an extension is disabled only when a node next reads the settings.
        let mut extensions = records.extension_statuses()?;
        if let Ok(enabled) = activation::read(&project.state) {
            extensions.retain(|status| enabled.contains_key(&status.extension));
        }
        Ok(Self { running, agents, sessions: records.activities()?, extensions })
    }

    pub(super) fn of_simulation(records: &Records) -> Result<Self, Error> {
        Ok(Self {
            running: None,
            agents: records.agents(None)?,
            sessions: records.activities()?,
            extensions: records.extension_statuses()?,
        })
    }
}

/// `45s`, `12m`, `3h 20m`, `4d`.
pub(super) fn roughly(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..10 => format!("{seconds}.{}s", time.subsec_millis() / 100),
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h {}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// `until 03:12:40 UTC (28s)`.
pub(super) fn next_try(until: Timestamp, now: Timestamp) -> String {
    let moment = until.to_string();
    format!("until {} UTC ({})", moment.get(11..19).unwrap_or(&moment), roughly(until.since(now)))
}

pub(super) fn ps(project: &Project, json: bool) -> Result<Status, Error> {
    let hello = block_on(async { Ok(greet(project).await?.map(|guest| guest.hello)) })?;
    super::state::warn_of_rollback(project);
    let standing = Standing::of(project, &project.records_or_empty()?, hello)?;
    if json {
        output::print_json(&json!(standing));
        return Ok(Status::Completed);
    }
    let (Standing { running, agents, sessions, extensions }, now) = (standing, SystemClock.now());
    let mut parts = vec![match &running {
        Some(Running { pid, role, since, problem }) => {
            problem
                .iter()
                .for_each(|problem| output::warn(&format!("the service keeps its old settings: {}", problem.message)));
            let what = if *role == Role::Service { "The service" } else { "A command's own node" };
            format!("{what} has been running for {}, as process {pid}.", roughly(now.since(*since)))
        }
        None if sessions.is_empty() => "Nothing is running.".into(),
        None => "Nothing is running. `rhizo up` goes on with all open work that is not paused.".into(),
    }];
    let agent = |it: &AgentStatus| vec![it.name.clone(), it.open.to_string(), clip(&it.description, 80).into()];
    parts.extend(
        (!agents.is_empty()).then(|| output::headed(["AGENT", "OPEN", "DESCRIPTION"], agents.iter().map(agent))),
    );
    let session = |Activity { task, agent, waits_for, detail, since, until, .. }: &Activity| {
        let wait = match *waits_for {
            "rollback" => "`rhizo state accept`".into(),
            "resume" => "`rhizo resume`".into(),
            "agent" => format!("`{agent}` to be back in the fleet, or `rhizo agent remove {agent}`"),
            "approval" => format!("you: {detail}"),
            "call" => format!("the call {detail}"),
            "reply" => format!("a reply from {detail}"),
            "model" => "its model".into(),
            _ if running.is_none() => "a node to run it".into(),
            "provider" => format!("its provider, {}: {}", next_try(until.unwrap_or(now), now), clip(detail, 120)),
            "slot" => "its turn".into(),
            _ => "nothing; it is at work".into(),
        };
        vec![format!("{task:.16}"), agent.clone(), roughly(now.since(*since)), wait]
    };
    let rows = sessions.iter().take(MAX_SESSIONS).map(session);
    parts.extend((!sessions.is_empty()).then(|| output::headed(["TASK", "AGENT", "FOR", "WAITS FOR"], rows)));
    let more = agents.iter().map(|agent| agent.open).sum::<u32>().saturating_sub(MAX_SESSIONS as u32);
    parts.extend((more > 0).then(|| format!("… and {}.", count(more, "more open task"))));
    let status = |it: &ExtensionStatus| vec![it.extension.clone(), it.text.clone()];
    parts.extend(
        (!extensions.is_empty()).then(|| output::headed(["EXTENSION", "STATUS"], extensions.iter().map(status))),
    );
    output::print(&parts.join("\n\n"));
    Ok(Status::Completed)
}

pub(super) fn tasks(project: &Project, Tasks { open, limit, before }: Tasks, json: bool) -> Result<Status, Error> {
    let (records, now) = (project.records_or_empty()?, SystemClock.now());
    let tasks =
        records.tasks(open, before.map(|typed| records.find(&typed)).transpose()?.map(|(_, root)| root), limit)?;
    let row = |it: &TaskSummary| {
        let (age, took) = (roughly(now.since(it.opened)), roughly(it.ended.unwrap_or(now).since(it.opened)));
        vec![
            format!("{:.16}", it.task),
            it.to.clone(),
            it.state.into(),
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
    let origins = project.settings(false, Overrides::from_environment()?)?.origins();
    if json {
        output::print_json(
            &json!({ "project": project.root.to_string_lossy(), "state": project.state.to_string_lossy(), "settings": origins }),
        );
    } else {
        let rows = origins.iter().map(|it| vec![it.key.clone(), clip(&it.value, 60).into(), it.source.clone()]);
        let table = output::headed(["KEY", "VALUE", "FROM"], rows);
        output::print(&format!("{table}\n\nState is kept in {}.", project.state.display()));
    }
    Ok(Status::Completed)
}
