//! What to simulate.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rhizo_actors::{Flaw, Fleet, Module, Outline, assembly, ports::Engine};
use rhizo_schemas::{Name, fleet::BUILT_IN_MODULES, text::suggest};

use crate::{Fault, FaultKind, ModelStub, Run, SimTask, ToolStub, hostile::HOSTILE};

pub(crate) type Invariant = Arc<dyn Fn(&Run) -> Result<(), String> + Send + Sync>;

/// The modules that act on the runtime itself. They have no stubs, and no faults of their own.
pub(crate) const OWN_MODULES: [&str; 4] = ["catalog", "mesh", "session", "user"];

/// tokio's timers reach about two years.
const MAX_SPAN: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// A run's whole history is held in memory.
const MAX_TASKS: u64 = 100_000;

/// The adapters of one run.
#[derive(Default)]
pub struct Adapters {
    /// It must run on the calling thread.
    pub engine: Option<Arc<dyn Engine>>,
    /// Built-in modules that change nothing outside the run.
    pub built_ins: Vec<Module>,
}

type MakeAdapters = Arc<dyn Fn(Option<&Path>) -> Adapters + Send + Sync>;

/// Begins a simulation. `adapters` is called for each run, with the workspace.
pub fn new(fleet: Fleet, adapters: impl Fn(Option<&Path>) -> Adapters + Send + Sync + 'static) -> Sim {
    Sim {
        outline: assembly::outline(&fleet),
        fleet,
        adapters: Arc::new(adapters),
        workspace: None,
        nodes: Vec::new(),
        tasks: Vec::new(),
        random_faults: FaultKind::ALL.iter().copied().filter(|kind| kind.strikes_by_default()).collect(),
        fault_window: Duration::from_secs(10),
        settle: Duration::from_secs(60 * 60),
        scripted: Vec::new(),
        models: BTreeMap::new(),
        tools: BTreeMap::new(),
        invariants: Vec::new(),
    }
}

/// A fleet, its nodes, its tasks, the faults to meet and what must hold.
///
/// ```
/// use rhizo::{
///     Agent, Fleet,
///     sim::{self, SimTask},
/// };
///
/// let double = Agent::handler("double", async |_, number: u32| Ok(2 * number)).replay_safe();
/// sim::new(Fleet::new().agent(double)).task(SimTask::new("double", 21).result(42)).check(0..5);
/// ```
#[derive(Clone)]
#[must_use = "nothing runs until `check`, `sweep` or `run`"]
pub struct Sim {
    pub(crate) fleet: Fleet,
    pub(crate) outline: Outline,
    pub(crate) adapters: MakeAdapters,
    pub(crate) workspace: Option<PathBuf>,
    nodes: Vec<(String, Vec<String>)>,
    pub(crate) tasks: Vec<SimTask>,
    pub(crate) random_faults: BTreeSet<FaultKind>,
    pub(crate) fault_window: Duration,
    pub(crate) settle: Duration,
    pub(crate) scripted: Vec<(Duration, Fault)>,
    pub(crate) models: BTreeMap<String, ModelStub>,
    pub(crate) tools: BTreeMap<String, ToolStub>,
    pub(crate) invariants: Vec<(String, Invariant)>,
}

impl std::fmt::Debug for Sim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sim").field("fleet", &self.fleet).field("tasks", &self.tasks).finish_non_exhaustive()
    }
}

/// Finds the first thing that would keep a simulation from running, by its place in a scenario file.
pub fn check(sim: &Sim) -> Result<(), Flaw> {
    sim.flaw()
}

impl Sim {
    /// Adds a node that hosts these agents. The first owns the mesh, and also hosts any agent not placed.
    ///
    /// As in production, other nodes can address only the agents that are `remote`.
    pub fn node(mut self, name: impl Into<String>, agents: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.nodes.push((name.into(), agents.into_iter().map(Into::into).collect()));
        self
    }

    /// Adds a task. The operator of its agent's node sends it.
    pub fn task(mut self, task: SimTask) -> Self {
        self.tasks.push(task);
        self
    }

    /// Sets the kinds of fault that seeds draw from. Default: all.
    pub fn random_faults(self, kinds: impl IntoIterator<Item = FaultKind>) -> Self {
        Self { random_faults: kinds.into_iter().collect(), ..self }
    }

    /// How long random faults go on. Default 10 seconds.
    pub fn fault_window(self, fault_window: Duration) -> Self {
        Self { fault_window, ..self }
    }

    /// How soon after the last fault every task must end and every outbox drain. Default an hour.
    pub fn settle(self, settle: Duration) -> Self {
        Self { settle, ..self }
    }

    /// Adds a fault at this time, in every seed.
    pub fn fault(mut self, at: Duration, fault: Fault) -> Self {
        self.scripted.push((at, fault));
        self
    }

    /// Stands in for an agent's model. No real model is ever called, so each that is asked needs one.
    pub fn model(mut self, agent: impl Into<String>, stub: ModelStub) -> Self {
        self.models.insert(agent.into(), stub);
        self
    }

    /// Stands in for a tool, or adds one. A Rust tool of the fleet that has no stub really runs.
    pub fn tool(mut self, name: impl Into<String>, stub: ToolStub) -> Self {
        let name = name.into();
        if !is_built_in(&name) && !self.outline.tools.contains(&name) {
            self.fleet = self.fleet.tool(stub.tool(&name));
            self.outline.tools.push(name.clone());
        }
        self.tools.insert(name, stub);
        self
    }

    /// Lets `files` read this folder. What it writes stays in memory, and all nodes see it.
    pub fn workspace(self, folder: impl Into<PathBuf>) -> Self {
        Self { workspace: Some(folder.into()), ..self }
    }

    /// Adds something that must hold at the end of every run. `Err` says how it did not.
    pub fn invariant(
        mut self,
        name: impl Into<String>,
        holds: impl Fn(&Run) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.invariants.push((name.into(), Arc::new(holds)));
        self
    }

    /// Each node's name and agents.
    pub(crate) fn placement(&self) -> Vec<(String, BTreeSet<String>)> {
        let mut nodes: Vec<(String, BTreeSet<_>)> =
            self.nodes.iter().map(|(name, agents)| (name.clone(), agents.iter().cloned().collect())).collect();
        if nodes.is_empty() {
            nodes.push((Name::local().to_string(), BTreeSet::new()));
        }
        let unplaced: Vec<_> = self
            .outline
            .agents
            .keys()
            .filter(|agent| nodes.iter().all(|node| !node.1.contains(*agent)))
            .cloned()
            .collect();
        nodes[0].1.extend(unplaced);
        nodes
    }

    /// Finds the first thing that would keep the simulation from running.
    fn flaw(&self) -> Result<(), Flaw> {
        let flaw =
            |path: &[&str], message: String| Err(Flaw { path: path.iter().map(|&key| key.into()).collect(), message });
        assembly::check(&self.fleet, (self.adapters)(None).engine.is_some())?;
        let nodes = self.placement();
        let known = |kind: &str, path: &[&str], name: &str, names: &[&str]| {
            if names.contains(&name) {
                Ok(())
            } else {
                flaw(path, format!("no {kind} is named `{name}`; {}", suggest(name, names.iter().copied())))
            }
        };
        let (agents, node_names): (Vec<&str>, Vec<&str>) =
            (self.fleet.names().collect(), nodes.iter().map(|node| node.0.as_str()).collect());
        for (place, (name, hosted)) in nodes.iter().enumerate() {
            if name.parse::<Name>().is_err() || name == HOSTILE || node_names[..place].contains(&name.as_str()) {
                return flaw(&["nodes", name], "a node needs a valid name of its own".into());
            }
            hosted.iter().try_for_each(|agent| known("agent", &["nodes", name], agent, &agents))?;
        }
        if self.tasks.is_empty() {
            return flaw(&["tasks"], "there is no task, so nothing would be tested".into());
        }
        for (place, task) in self.tasks.iter().enumerate() {
            known("agent", &["tasks", &place.to_string(), "to"], &task.to, &agents)?;
        }
        for (place, (_, fault)) in self.scripted.iter().enumerate() {
            let path = ["faults", &place.to_string()];
            fault.nodes().into_iter().try_for_each(|node| known("node", &path, node, &node_names))?;
            match fault {
                Fault::RemoveAgent { agent } => known("agent", &path, agent, &agents)?,
                Fault::RevokeNode { node } if *node == nodes[0].0 => {
                    return flaw(&path, "the first node owns the mesh, and cannot be revoked".into());
                }
                Fault::Next(kind) if !crate::fault::needs_occasion(*kind) => {
                    return flaw(&path, format!("`{kind}` needs its own settings"));
                }
                _ => {}
            }
        }
        let modelled: Vec<&str> =
            self.outline.agents.iter().filter(|agent| agent.1.has_model).map(|agent| agent.0.as_str()).collect();
        self.models.keys().try_for_each(|agent| known("agent with a model", &["models", agent], agent, &modelled))?;
        if let Some(name) =
            self.tools.keys().find(|name| name.split_once('.').is_some_and(|(module, _)| OWN_MODULES.contains(&module)))
        {
            return flaw(
                &["tools", name],
                "`mesh`, `catalog`, `session` and `user` are what is being tested, and cannot be stubbed".into(),
            );
        }
        if last_cue(self).saturating_add(self.settle).saturating_add(self.fault_window) > MAX_SPAN {
            return flaw(&["settle"], "a run may span at most a year of virtual time".into());
        }
        if self.tasks.iter().map(|task| u64::from(task.count)).sum::<u64>() > MAX_TASKS {
            return flaw(&["tasks"], format!("a run may have at most {MAX_TASKS} tasks from the operator"));
        }
        match &self.workspace {
            Some(folder) if !folder.is_dir() => flaw(&["workspace"], format!("{} is not a folder", folder.display())),
            _ => Ok(()),
        }
    }
}

/// When the operator has sent all that it will, and the last scripted fault is over.
pub(crate) fn last_cue(sim: &Sim) -> Duration {
    let faults = sim.scripted.iter().map(|(at, fault)| at.saturating_add(fault.lasting()));
    faults.chain(sim.tasks.iter().map(SimTask::last_cue)).max().unwrap_or_default()
}

/// Whether this tool is of one of Rhizo's own modules.
pub fn is_built_in(tool: &str) -> bool {
    tool.split_once('.').is_some_and(|(module, _)| BUILT_IN_MODULES.contains(&module))
}
