//! Everything that a node is made from.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rhizo_schemas::{
    Error, Identity, MeshId, Name, Roster, SecretKey, Signed, Verifier,
    fleet::{Access, Workspace},
};
use tokio::sync::Semaphore;

use crate::{
    Agent, CallRecord, Fleet, Module, Store,
    actors::ledger::Ledger,
    calls::{mesh, person},
    catalog::{self, Library},
    clock::SteadyClock,
    env::{Env, InForce},
    fleet::Executor,
    ports::{Approver, Clock, Engine, Entropy, Probe, SaveRule, Transport, Workspaces},
    transitions::agents::OPERATOR_SALT,
};

/// The operator's `exec` passes that run at once.
const OPERATOR_CONCURRENCY: u32 = 16;

/// A hook for calls that have ended.
pub type OnCall = dyn Fn(CallRecord) + Send + Sync;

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
        self.fleet.check(self.engine.is_some())?;
        let node = self.key.public();
        let floor = self.store.claim(self.mesh, node)?;
        let operator = Agent {
            grants: self.operator_grants.clone(),
            concurrency: OPERATOR_CONCURRENCY,
            ..Agent::new(Name::operator().as_str(), Executor::Operator)
        };
        let redactor = self.fleet.redactor();
        let (in_force, modules) = put_in_force(self.fleet, self.built_ins, self.hosts.as_ref(), Arc::new(operator));
        Ok(Env {
            mesh: self.mesh,
            node,
            operator: Identity { node, key: self.key.derive(OPERATOR_SALT).public() },
            verifier: Verifier::new(self.mesh),
            key: self.key,
            owner: self.owner,
            fleet: self.fleet_name,
            hosts: self.hosts,
            in_force: Arc::new(in_force).into(),
            library: Library::new(modules),
            redactor: Arc::new(redactor).into(),
            clock: SteadyClock::new(self.clock, floor),
            entropy: self.entropy,
            engine: self.engine,
            transport: self.transport,
            workspaces: self.workspaces,
            tenants: Default::default(),
            under_way: Default::default(),
            probe: self.probe,
            ceiling: self.operator_grants,
            approver: self.approver,
            save_rule: self.save_rule,
            on_call: self.on_call,
            ledger: Ledger::new(self.store),
            desks: Default::default(),
            root: Default::default(),
            router: Default::default(),
            operator_mailbox: Default::default(),
            logged: Default::default(),
            settled: Default::default(),
            providers: Default::default(),
            deltas: Default::default(),
            paused: Default::default(),
            absent: Default::default(),
            resumed: Default::default(),
            works_on_all: self.resume_all,
            roster_changed: Default::default(),
            run: Default::default(),
            peers_to_ask: Default::default(),
            alarms_changed: Default::default(),
            extension_turns: Default::default(),
            refusals: Default::default(),
            draining: Default::default(),
            irreplaceable: Default::default(),
            halted: Default::default(),
            halt_reason: Default::default(),
            awaiting: Default::default(),
            sandboxes: Default::default(),
            script_memory: Default::default(),
            spans: Default::default(),
        })
    }
}

/// A fleet's settings for this node, and all of its modules.
pub(super) fn put_in_force(
    fleet: Fleet,
    built_ins: Vec<Module>,
    hosts: Option<&BTreeSet<String>>,
    operator: Arc<Agent>,
) -> (InForce, Vec<Module>) {
    let own = [mesh::module(), catalog::module(), person::module()];
    let modules = own.into_iter().chain(built_ins).chain(fleet.modules()).collect();
    let places =
        fleet.providers().into_iter().map(|(name, most)| (name, Semaphore::new(most as usize).into())).collect();
    let has_places = fleet.first_with_place().is_some();
    let has_worktrees = fleet.agents.iter().any(|agent| agent.workspace == Workspace::Worktree);
    let Fleet { agents, instructions, guards, extensions, limits, .. } = fleet;
    let hosted = agents.into_iter().filter(|agent| hosts.is_none_or(|hosts| hosts.contains(&agent.name)));
    let templates = hosted.chain([operator]).map(|agent| (agent.name.clone(), agent)).collect();
    (InForce { templates, instructions, guards, extensions, limits, has_places, has_worktrees, places }, modules)
}
