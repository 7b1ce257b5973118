//! What Rhizo's other crates do with a fleet, and a user has no need of: project files, checks and simulations.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use rhizo_ledger::ScheduledTask;
use rhizo_schemas::{
    Error, ErrorCode, Spend, Timestamp,
    fleet::{Access, AgentLimits, Allowance, Dollars, Limits, Workspace},
};

use super::{Agent, Executor, Extension, Flaw, Fleet, Hook, Module, OutsideAgent, Tool, module::gather};
use crate::{
    handles::Assignment,
    ports::{Message, Model, ModelInfo, ModelRequest},
};

/// A fleet's settings, without its code.
#[derive(Clone, Debug)]
pub struct Outline {
    /// By name.
    pub agents: BTreeMap<String, AgentOutline>,
    /// The grant that each of its tools needs, by name.
    pub tools: BTreeMap<String, Access>,
    /// Its limits.
    pub limits: Limits,
    /// Its schedules, by name.
    pub schedules: BTreeMap<String, ScheduledTask>,
}

/// One agent's settings, as they were given.
#[derive(Clone, Debug)]
pub struct AgentOutline {
    /// Without the defaults.
    pub grants: BTreeMap<String, Access>,
    /// `None` means all.
    pub delegates_to: Option<Vec<String>>,
    /// Whether other nodes may address it.
    pub remote: bool,
    /// Whether it is a handler that is not replay-safe.
    pub runs_once: bool,
    /// What it may spend.
    pub allowance: Allowance,
    /// Whether a model or an outside agent drives it.
    pub has_model: bool,
    /// The JSON Schema of its input, if it has one.
    pub input: Option<serde_json::Value>,
}

/// Finds the first thing that would keep a fleet from working.
pub fn check(fleet: &Fleet, has_engine: bool) -> Result<(), Flaw> {
    super::check::check(fleet, has_engine)
}

/// The first agent whose settings need the mesh to have a workspace.
pub fn first_with_files(fleet: &Fleet) -> Option<&str> {
    let wants = |agent: &Agent| {
        agent.folder.is_some() || ["files", "shell"].iter().any(|id| agent.grants.get(*id) > Some(&Access::None))
    };
    fleet.agents.iter().find(|agent| wants(agent)).map(|agent| agent.name.as_str())
}

/// The first agent that has a workspace of its own.
pub fn first_with_own_workspace(fleet: &Fleet) -> Option<&str> {
    fleet.agents.iter().find(|agent| agent.workspace != Workspace::Project).map(|agent| agent.name.as_str())
}

/// Says whether there are other nodes, where a name that is none of the fleet's may be found.
pub fn in_mesh(fleet: Fleet, is_in_mesh: bool) -> Fleet {
    Fleet { is_in_mesh, ..fleet }
}

/// Adds an extension, for those of the agents added so far that it names.
pub fn with_extension(mut fleet: Fleet, extension: Extension) -> Fleet {
    if let Some(module) = extension.module() {
        for agent in fleet.agents.iter_mut().filter(|agent| extension.is_for(&agent.name)) {
            Arc::make_mut(agent).grants.entry(extension.name.clone()).or_insert(Access::Write);
        }
        fleet.modules.push(module);
    }
    fleet.extensions.push(Arc::new(extension));
    fleet
}

/// Gives an agent the limits of its table in a fleet file.
pub fn with_limits(agent: Agent, limits: AgentLimits) -> Agent {
    Agent { limits, ..agent }
}

/// An agent that is another program. Each run is admitted on these estimates.
pub fn outside_agent(name: &str, program: impl OutsideAgent + 'static, tokens: u32, cost_usd: Dollars) -> Agent {
    let estimate = Spend {
        requests: 1,
        input_tokens: (tokens - tokens / 10).into(),
        output_tokens: (tokens / 10).into(),
        nano_usd: cost_usd.nano(),
        unpriced: false,
        estimated: true,
    };
    Agent::new(name, Executor::Outside(Arc::new(program), estimate))
}

/// A fleet's settings, by which a simulation judges the runtime.
pub fn outline(fleet: &Fleet) -> Outline {
    let agents = fleet.agents.iter().map(|agent| {
        let outline = AgentOutline {
            grants: agent.grants.clone(),
            delegates_to: agent.delegates_to.clone(),
            remote: agent.remote,
            runs_once: agent.runs_once(),
            allowance: agent.limits.allowance(),
            has_model: agent.converses(),
            input: agent.input.as_ref().map(|schema| schema.json().clone()),
        };
        (agent.name.clone(), outline)
    });
    Outline {
        agents: agents.collect(),
        tools: operations(&fleet.modules()),
        limits: fleet.limits,
        schedules: schedules(fleet),
    }
}

/// The schedules of a fleet that has passed its [`check`], by name.
pub fn schedules(fleet: &Fleet) -> BTreeMap<String, ScheduledTask> {
    fleet.schedules.iter().filter_map(|schedule| Some((schedule.name.clone(), schedule.settled().ok()?))).collect()
}

/// Has a fleet's schedules stop at this time. Without one, it has none.
pub fn with_schedules_until(mut fleet: Fleet, until: Option<Timestamp>) -> Fleet {
    if until.is_none() {
        fleet.schedules.clear();
    }
    for schedule in &mut fleet.schedules {
        schedule.until = until;
    }
    fleet
}

/// A fleet's hooks.
pub fn hooks(fleet: &Fleet) -> &[Hook] {
    &fleet.hooks
}

/// Replaces a fleet's hooks.
pub fn with_hooks(fleet: Fleet, hooks: Vec<Hook>) -> Fleet {
    Fleet { hooks, ..fleet }
}

/// The grant that each tool of these modules needs, by name.
pub fn operations(modules: &[Module]) -> BTreeMap<String, Access> {
    modules.iter().flat_map(|module| module.tools.iter().map(|tool| (module.path_of(tool), tool.access))).collect()
}

/// Puts these tools into the modules that their names start with, unless they are there already.
pub fn fill(modules: Vec<Module>, tools: impl Iterator<Item = Tool>) -> Vec<Module> {
    let has = |path: &String| modules.iter().any(|module| module.tools.iter().any(|it| module.path_of(it) == *path));
    let new: Vec<Tool> = tools.filter(|tool| !has(&tool.name)).collect();
    gather(modules, new)
}

/// Cuts a fleet off from the world: no module has a source, and `stub` replaces each model.
///
/// `stub` is given the agent's name, the model's place among the agent's models, and what is known of the model.
pub fn simulated(mut fleet: Fleet, stub: impl Fn(&str, usize, ModelInfo) -> Arc<dyn Model>) -> Fleet {
    for module in &mut fleet.modules {
        module.source = None;
        module.secrets = Vec::new();
    }
    for agent in fleet.agents.iter_mut().filter(|agent| agent.converses()) {
        let agent = Arc::make_mut(agent);
        if let Executor::Outside(program, estimate) = &mut agent.executor {
            *program = Arc::new(Played(stub(&agent.name, 0, ModelInfo::default()), *estimate));
            continue;
        }
        let models = agent.models().into_iter().enumerate();
        agent.fallback = models.map(|(place, choice)| stub(&agent.name, place, choice.info)).collect();
        agent.executor = Executor::Model(agent.fallback.remove(0));
    }
    fleet
}

/// An outside agent whose whole run is one response of a model.
struct Played(Arc<dyn Model>, Spend);

#[async_trait]
impl OutsideAgent for Played {
    async fn run(&self, assignment: &Assignment) -> Result<String, Error> {
        let request = ModelRequest {
            system: assignment.instructions.clone(),
            messages: vec![Message::user(assignment.task.clone())],
            max_output_tokens: (self.1.output_tokens as u32).max(1),
            task: Some(assignment.context.task()),
            ..ModelRequest::default()
        };
        assignment.report(|run| run.began = true);
        let response = tokio::select! {
            biased;
            () = assignment.context.cancelled() => return Err(Error::new(ErrorCode::Cancelled, "the run was cancelled")),
            response = self.0.respond(&request) => response,
        };
        let response = response.map_err(|error| Error::new(ErrorCode::ModelFailed, error.message))?;
        assignment.report(|run| run.tokens = response.tokens.map(|tokens| (tokens.input, tokens.output)));
        Ok(response.text)
    }
}
