//! The fleet as a whole: who is at work, and what it has done and cost.

use std::time::SystemTime;

use rhizo_ledger::queries::Edge;
use rhizo_schemas::{Error, TaskId, Timestamp};
use rhizo_sim::TimelineMark;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Site, Source,
    route::{Call, Nothing},
};
use crate::{
    Costs, Gauge, Records, Totals,
    service::{self, Hello, Overview},
    sim::Run,
};

/// A fleet at a glance.
#[derive(Serialize, JsonSchema)]
pub(super) struct Fleet {
    /// The name of the project's folder.
    project: String,
    /// The time on the server or, in a simulation, that of its last event.
    now: Timestamp,
    /// The id of the latest event, from which a stream can go on.
    last_event: u64,
    /// The agent that gets a task which names none.
    entry: Option<String>,
    #[serde(flatten)]
    overview: Overview,
    /// Who has lately given tasks to whom.
    edges: Vec<Edge>,
    /// How much of each limit in force is used in this period.
    limits: Vec<Gauge>,
    /// What is shown in place of a project, under `rhizo ui --sim`.
    simulation: Option<Simulation>,
}

/// One seed of a simulation.
#[derive(Clone, Serialize, JsonSchema)]
pub(in crate::web) struct Simulation {
    seed: u64,
    /// Each has an API of its own, under `/node/NAME`.
    nodes: Vec<String>,
    violation: Option<String>,
    timeline: Vec<TimelineStep>,
}

#[derive(Clone, Serialize, JsonSchema)]
struct TimelineStep {
    text: String,
    is_fault: bool,
    /// Whether the step is one of those that break the invariant.
    is_offending: bool,
}

impl Simulation {
    pub(in crate::web) fn of(run: &Run, nodes: Vec<String>) -> Self {
        let steps = rhizo_sim::marked_timeline(run).into_iter().map(|line| TimelineStep {
            is_fault: line.mark == Some(TimelineMark::Fault),
            is_offending: line.mark == Some(TimelineMark::Offending),
            text: line.text,
        });
        Self { seed: run.seed(), nodes, violation: run.violation().map(ToString::to_string), timeline: steps.collect() }
    }
}

pub(super) async fn overview(Call { site, .. }: Call<Nothing>) -> Result<Fleet, Error> {
    let hello = site.hello().await?;
    site.read(|records| read_fleet(&site, records, hello))
}

fn read_fleet(site: &Site, records: &Records, hello: Option<Hello>) -> Result<Fleet, Error> {
    let project = &site.project;
    let folder = if project.has_embedded_state() { project.state_dir() } else { project.root() };
    // First, so that a stream from here misses nothing that the rest lacks.
    let last_event = records.last_event()?;
    let mut fleet = Fleet {
        project: folder.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        now: SystemTime::now().into(),
        last_event,
        entry: None,
        overview: match &site.source {
            Source::Simulated(..) => Overview::of_simulation(records)?,
            _ => Overview::of(project, records, hello.clone())?,
        },
        edges: records.reader.edges()?,
        limits: Vec::new(),
        simulation: None,
    };
    if let Source::Simulated(simulation, _) = &site.source {
        let last = records.page_of_events(None, records.before_last(None, 1)?)?.pop();
        fleet.now = last.map_or(fleet.now, |event| event.at);
        fleet.simulation = Some(Simulation::clone(simulation));
    } else {
        fleet.limits = project.allowances(records, hello.as_ref())?;
        fleet.entry = hello.map_or_else(|| project.entry(), |hello| hello.entry);
    }
    Ok(fleet)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Period {
    /// Only the trees that are open, or in which anything has happened since this time.
    since: Option<Timestamp>,
}

pub(super) async fn totals(call: Call<Period>) -> Result<Totals, Error> {
    call.site.read(|records| records.totals(call.input.since))
}

pub(super) async fn cost(call: Call<Nothing>) -> Result<Costs, Error> {
    costs(&call.site, None).await
}

pub(super) async fn task_cost(call: Call<Nothing>) -> Result<Costs, Error> {
    costs(&call.site, Some(call.task()?.task)).await
}

async fn costs(site: &Site, task: Option<TaskId>) -> Result<Costs, Error> {
    if site.is_simulated() {
        return site.read(|records| task.map_or_else(|| records.total_cost(), |task| records.cost(task)));
    }
    service::cost(&site.project, task).await
}
