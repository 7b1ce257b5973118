//! Everything that a node is made from.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rhizo_ledger::{Ledger, Reader, Settings, Store};
use rhizo_schemas::{Error, MeshId, Name, Roster, SecretKey, Signed, fleet::Access};

use crate::{
    fleet::{Agent, Executor, Fleet, Module, assembly},
    ports::{Approver, Clock, Engine, Entropy, Probe, SaveRule, Transport, Workspaces},
    runtime::{ActiveFleet, Env, OnCall, Ports, SteadyClock, Writer},
    tools,
};

/// The operator's `exec` passes that run at once.
const OPERATOR_CONCURRENCY: u32 = 16;

/// A node's keys, ledger, fleet and ports.
#[derive(Clone)]
#[non_exhaustive]
pub struct NodeConfig {
    /// The mesh that it belongs to.
    pub mesh: MeshId,
    /// Its own key.
    pub key: SecretKey,
    /// The owner's key, on the one node that signs rosters.
    pub owner: Option<SecretKey>,
    /// Its name in the first roster, which the owner's node writes.
    pub name: Name,
    /// The roster that it was given when it joined.
    pub roster: Option<Signed<Roster>>,
    /// Its ledger.
    pub store: Store,
    /// The agents, tools and limits.
    pub fleet: Fleet,
    /// Tells apart the fleets that share a ledger. The agents of the others are kept, and not woken.
    pub fleet_name: String,
    /// The agents of the fleet that live here. Default: all.
    pub hosts: Option<BTreeSet<String>>,
    /// The built-in modules that need an adapter, such as `files`.
    pub built_ins: Vec<Module>,
    /// What the operator's own `exec` passes get beyond the default grants.
    pub operator_grants: BTreeMap<String, Access>,
    /// Whether open work goes on at start. Otherwise each tree waits to be asked for.
    pub resume_all: bool,
    /// The wall clock.
    pub clock: Arc<dyn Clock>,
    /// Randomness.
    pub entropy: Arc<dyn Entropy>,
    /// Runs JavaScript.
    pub engine: Option<Arc<dyn Engine>>,
    /// Reaches other nodes.
    pub transport: Option<Arc<dyn Transport>>,
    /// Makes fresh folders and worktrees.
    pub workspaces: Option<Arc<dyn Workspaces>>,
    /// Injects faults.
    pub probe: Option<Arc<dyn Probe>>,
    /// Asks a person. Without it, whatever needs one is denied.
    pub approver: Option<Arc<Approver>>,
    /// Without it, "always" allows a call only once.
    pub save_rule: Option<Arc<SaveRule>>,
    /// Is told of each call that ends.
    pub on_call: Option<Arc<OnCall>>,
}

impl NodeConfig {
    /// A node with no engine and no transport, that does not own its mesh.
    pub fn new(
        mesh: MeshId,
        key: SecretKey,
        store: Store,
        fleet: Fleet,
        clock: Arc<dyn Clock>,
        entropy: Arc<dyn Entropy>,
    ) -> Self {
        Self {
            mesh,
            key,
            owner: None,
            name: Name::local(),
            roster: None,
            store,
            fleet,
            fleet_name: String::new(),
            hosts: None,
            built_ins: Vec::new(),
            operator_grants: BTreeMap::new(),
            resume_all: true,
            clock,
            entropy,
            engine: None,
            transport: None,
            workspaces: None,
            probe: None,
            approver: None,
            save_rule: None,
            on_call: None,
        }
    }

    pub(super) fn into_env(self) -> Result<Env, Error> {
        assembly::check(&self.fleet, self.engine.is_some())?;
        let operator = Agent {
            grants: self.operator_grants.clone(),
            concurrency: OPERATOR_CONCURRENCY,
            ..Agent::new(Name::operator().as_str(), Executor::Operator)
        };
        let redactor = self.fleet.redactor();
        let modules = all_modules(&self.fleet, self.built_ins);
        let fleet = ActiveFleet::new(self.fleet, self.hosts.as_ref(), Arc::new(operator));

        let mut settings = Settings::new(self.mesh, self.key, self.entropy);
        settings.owner = self.owner;
        settings.fleet_name = self.fleet_name;
        settings.ceiling = self.operator_grants;
        settings.works_on_all = self.resume_all;
        let settings = Arc::new(settings);
        let (ledger, last_commit) = Ledger::open(self.store.clone(), settings.clone(), fleet.settings.clone())?;
        let writer = Writer::new(ledger, self.store.blocks());

        let Self { engine, transport, workspaces, probe, approver, save_rule, on_call, .. } = self;
        let ports = Ports { engine, transport, workspaces, probe, approver, save_rule, on_call };
        let clock = SteadyClock::new(self.clock, last_commit);
        let env = Env::new(settings, ports, clock, fleet, writer, Reader::of(&self.store)?);
        env.library.replace(modules);
        env.change_redactor(|current| *current = redactor);
        Ok(env)
    }
}

/// The runtime's own modules, those that need an adapter, and the fleet's.
pub(super) fn all_modules(fleet: &Fleet, built_ins: Vec<Module>) -> Vec<Module> {
    tools::modules().into_iter().chain(built_ins).chain(fleet.modules()).collect()
}
