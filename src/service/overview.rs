//! A project at a glance: who runs its node, its agents, and what its open tasks wait for.

use rhizo_actors::{Fleet, assembly};
use rhizo_ledger::queries::{Activity, AgentStatus, Costs, ExtensionStatus, FailingHook, ScheduleStatus};
use rhizo_schemas::{Error, TaskId, Timestamp};
use schemars::JsonSchema;
use serde::Serialize;

use super::greet;
use crate::{
    Project, Records,
    control::{Hello, Role},
    extensions::activation,
    project::EMBEDDED_FLEET,
    state,
};

/// The process that runs the node.
#[derive(Serialize, JsonSchema)]
pub(crate) struct NodeProcess {
    pub(crate) pid: u32,
    pub(crate) role: Role,
    pub(crate) since: Timestamp,
    /// Why the settings on disk are not those in force.
    pub(crate) problem: Option<Error>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Overview {
    /// The process that runs the node, if one does.
    pub(crate) running: Option<NodeProcess>,
    pub(crate) agents: Vec<AgentStatus>,
    /// What each open task waits for.
    pub(crate) sessions: Vec<Activity>,
    pub(crate) extensions: Vec<ExtensionStatus>,
    /// They run only while the service does.
    pub(crate) schedules: Vec<ScheduleStatus>,
    pub(crate) failing_hooks: Vec<FailingHook>,
}

impl Overview {
    /// Asks who runs the node, reads the ledger, and warns if a restore waits for the operator.
    pub(crate) async fn read(project: &Project) -> Result<Self, Error> {
        let hello = greet(project).await?.map(|client| client.hello);
        project.warn_of_rollback();
        Self::of(project, &project.records_or_empty()?, hello)
    }

    /// Before anything has run, the agents are those of the settings.
    pub(crate) fn of(project: &Project, records: &Records, hello: Option<Hello>) -> Result<Self, Error> {
        let is_embedded = project.has_embedded_state();
        let fleet = match &hello {
            Some(hello) => hello.terms.fleet.clone(),
            None if is_embedded => EMBEDDED_FLEET.into(),
            None => project.fleet_name(false),
        };
        let mut agents = records.reader.agents(Some(&fleet))?;
        if agents.is_empty()
            && let Some(settings) = project.quiet_settings()
        {
            for (name, description) in settings.members() {
                let mut agent = AgentStatus::default();
                agent.name = name.into();
                agent.description = description.into();
                agents.push(agent);
            }
        }
        // The ledger learns that an extension is disabled only when a node next reads the settings.
        let mut extensions = records.reader.extension_statuses()?;
        if let Ok(enabled) = activation::read(project.state_dir()) {
            extensions.retain(|status| enabled.contains_key(&status.extension));
        }
        let mut schedules = records.reader.schedules(&fleet)?;
        if !is_embedded && hello.as_ref().is_none_or(|hello| hello.role != Role::Service) {
            schedules = schedules_at_next_start(project, &schedules).unwrap_or(schedules);
        }
        let failing_hooks = records.reader.failing_hooks(&fleet)?;
        let running = match hello {
            Some(Hello { pid, role, since, problem, .. }) => Some(NodeProcess { pid, role, since, problem }),
            // An embedded mesh that has no socket shows only by its lock.
            None if is_embedded => state::lock_holder(project.state_dir()).map(|(pid, since)| NodeProcess {
                pid,
                role: Role::Embedded,
                since: since.into(),
                problem: None,
            }),
            None => None,
        };
        Ok(Self { running, agents, sessions: records.activities()?, extensions, schedules, failing_hooks })
    }

    pub(crate) fn of_simulation(records: &Records) -> Result<Self, Error> {
        let extensions = records.reader.extension_statuses()?;
        Ok(Self {
            running: None,
            agents: records.agents()?,
            sessions: records.activities()?,
            extensions,
            schedules: records.schedules()?,
            failing_hooks: Vec::new(),
        })
    }
}

/// The schedules of the settings, as they would stand if the service started now.
fn schedules_at_next_start(project: &Project, stored: &[ScheduleStatus]) -> Option<Vec<ScheduleStatus>> {
    let fleet = project.quiet_settings()?.add_schedules(Fleet::new()).ok()?;
    let mut all = Vec::new();
    for (name, schedule) in assembly::schedules(&fleet) {
        let mut status = stored.iter().find(|status| status.name == name).cloned().unwrap_or_default();
        if status.timing != schedule.timing.to_string() {
            status.timing = schedule.timing.to_string();
            status.next = schedule.timing.first_after(std::time::SystemTime::now().into());
        }
        status.name = name;
        status.to = schedule.to;
        all.push(status);
    }
    Some(all)
}

/// What a task or the whole project has cost, with how much that is of each limit in force.
pub(crate) async fn cost(project: &Project, task: Option<TaskId>) -> Result<Costs, Error> {
    let hello = greet(project).await?.map(|client| client.hello);
    tokio::task::block_in_place(|| project.cost_under(task, hello.as_ref()))
}
