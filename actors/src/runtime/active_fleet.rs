//! The fleet that a node runs. New settings replace it whole, and a running session keeps the agent that it began as.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rhizo_ledger::{FleetSettings, commands::Principal};
use rhizo_schemas::{Capability, fleet::Workspace};
use rhizo_schemas::{Error, ErrorCode};
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::{
    fleet::{Agent, Extension, Fleet, Guard, Hook, Profile, assembly},
    handles::TypeMap,
};

pub(crate) struct ActiveFleet {
    /// What the ledger knows of the fleet.
    pub(crate) settings: Arc<FleetSettings>,
    pub(crate) templates: BTreeMap<String, Arc<Agent>>,
    /// What every model is told.
    pub(crate) instructions: String,
    pub(crate) guards: Vec<Guard>,
    pub(crate) hooks: Vec<Hook>,
    pub(crate) extensions: Vec<Arc<Extension>>,
    pub(crate) state: TypeMap,
    pub(crate) has_worktrees: bool,
    /// The permits for requests at each model provider.
    pub(crate) provider_permits: BTreeMap<String, Arc<Semaphore>>,
}

impl ActiveFleet {
    /// Refuses, before it is sent, an input that one of the fleet's typed agents could not read.
    pub(crate) fn check_input(&self, to: &str, input: &Value) -> Result<(), Error> {
        let Some(schema) = self.templates.get(to).and_then(|agent| agent.input.as_ref()) else { return Ok(()) };
        schema.check(input, "the input").map_err(|problem| {
            let message = format!("`{to}` does not take that input: {problem}");
            Error::new(ErrorCode::InvalidInput, message).ran(false)
        })
    }

    /// The part of a fleet that lives on a node which `hosts` these agents, or all of them.
    pub(crate) fn new(fleet: Fleet, hosts: Option<&BTreeSet<String>>, operator: Arc<Agent>) -> Self {
        let provider_permits =
            fleet.providers().into_iter().map(|(name, most)| (name, Arc::new(Semaphore::new(most as usize)))).collect();
        let mut schedules = assembly::schedules(&fleet);
        schedules.retain(|_, schedule| hosts.is_none_or(|hosts| hosts.contains(&schedule.to)));
        let Fleet { agents, instructions, guards, hooks, extensions, limits, state, .. } = fleet;
        let has_workspaces = agents.iter().any(|agent| agent.workspace != Workspace::Project);
        let has_worktrees = agents.iter().any(|agent| agent.workspace == Workspace::Worktree);
        let hosted = agents.into_iter().filter(|agent| hosts.is_none_or(|hosts| hosts.contains(&agent.name)));
        let templates: BTreeMap<_, _> = hosted.chain([operator]).map(|agent| (agent.name.clone(), agent)).collect();
        let publishers = extensions.iter().filter(|extension| extension.may(Capability::Projection));
        let settings = Arc::new(FleetSettings {
            templates: templates.iter().map(|(name, agent)| (name.clone(), Box::new(agent.template()))).collect(),
            limits,
            has_workspaces,
            has_methods: extensions.iter().any(|extension| extension.is_method),
            publishers: publishers.map(|extension| extension.name.clone()).collect(),
            schedules,
            hooks: hooks.iter().filter(|hook| hook.on.notifies()).map(|hook| (hook.id.clone(), hook.on)).collect(),
        });
        Self { settings, templates, instructions, guards, hooks, extensions, state, has_worktrees, provider_permits }
    }

    /// Joins what the ledger knows of an agent with the agent's code.
    pub(crate) fn profile(&self, principal: Principal) -> Option<Profile> {
        let template = self.templates.get(&principal.template)?.clone();
        Some(Profile { id: principal.id, name: principal.name, authority: principal.authority, template })
    }

    /// The command that prepares the workspaces of this agent of the fleet.
    pub(crate) fn setup_of(&self, template: &str) -> &[String] {
        self.templates.get(template).map_or(&[], |agent| &agent.setup)
    }

    /// The extensions whose code could be read.
    pub(crate) fn loaded_extensions(&self) -> impl Iterator<Item = &Arc<Extension>> {
        self.extensions.iter().filter(|extension| extension.code.is_ok())
    }
}
