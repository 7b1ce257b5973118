//! What to simulate.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rhizo_actors::{Fleet, Module, Outline, assembly, ports::Engine};
use rhizo_schemas::{
    Name,
    fleet::{Access, BUILT_IN_MODULES},
    recording::Recording,
};
use serde_json::json;

use crate::{Fault, FaultKind, ModelStub, Run, SimTask, ToolStub, replay::Recorded, state::Makers};

/// The modules that act on the runtime itself. They have no stubs, and no faults of their own.
pub(crate) const OWN_MODULES: [&str; 4] = ["catalog", "mesh", "session", "user"];

/// tokio's timers reach about two years.
pub(crate) const MAX_SPAN: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// The adapters of one run.
#[derive(Default)]
pub struct Adapters {
    /// It must run on the calling thread.
    pub engine: Option<Arc<dyn Engine>>,
    /// Built-in modules that change nothing outside the run.
    pub built_ins: Vec<Module>,
}

type MakeAdapters = Arc<dyn Fn(Option<&Path>) -> Adapters + Send + Sync>;

type Holds = dyn Fn(&Run) -> Result<(), String> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Expectation {
    pub(crate) name: String,
    pub(crate) test: Test,
}

#[derive(Clone)]
pub(crate) enum Test {
    Always(Arc<Holds>),
    Sometimes(Arc<dyn Fn(&Run) -> bool + Send + Sync>),
    Script { source: String, only_sometimes: bool },
}

impl Expectation {
    pub(crate) fn is_for_some_seed(&self) -> bool {
        matches!(self.test, Test::Sometimes(_) | Test::Script { only_sometimes: true, .. })
    }
}

/// Begins a simulation. `adapters` is called for each run, with the workspace.
pub fn new(fleet: Fleet, adapters: impl Fn(Option<&Path>) -> Adapters + Send + Sync + 'static) -> Sim {
    let mut states = Makers::default();
    states.add(|| ());
    states.add(|| json!({}));
    Sim {
        outline: assembly::outline(&fleet),
        fleet,
        upgrade: None,
        adapters: Arc::new(adapters),
        workspace: None,
        nodes: Vec::new(),
        tasks: Vec::new(),
        random_faults: FaultKind::ALL.iter().copied().filter(|kind| kind.strikes_by_default()).collect(),
        fault_window: None,
        settle: Duration::from_secs(60 * 60),
        schedules_for: None,
        scripted: Vec::new(),
        models: BTreeMap::new(),
        tools: BTreeMap::new(),
        recorded: None,
        states,
        expectations: Vec::new(),
        operations: Arc::default(),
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
    pub(crate) upgrade: Option<Fleet>,
    /// That of `fleet`, with the agents that only its upgrade has.
    pub(crate) outline: Outline,
    pub(crate) adapters: MakeAdapters,
    pub(crate) workspace: Option<PathBuf>,
    nodes: Vec<(String, Vec<String>)>,
    pub(crate) tasks: Vec<SimTask>,
    pub(crate) random_faults: BTreeSet<FaultKind>,
    pub(crate) fault_window: Option<Duration>,
    pub(crate) settle: Duration,
    pub(crate) schedules_for: Option<Duration>,
    pub(crate) scripted: Vec<(Duration, Fault)>,
    pub(crate) models: BTreeMap<String, ModelStub>,
    pub(crate) tools: BTreeMap<String, ToolStub>,
    pub(crate) recorded: Option<Arc<Recorded>>,
    pub(crate) states: Makers,
    pub(crate) expectations: Vec<Expectation>,
    /// Every operation of a run, and the grant that it needs. [`prepare`](crate::prepare::prepare) finds them.
    pub(crate) operations: Arc<BTreeMap<String, Access>>,
}

impl std::fmt::Debug for Sim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sim").field("fleet", &self.fleet).field("tasks", &self.tasks).finish_non_exhaustive()
    }
}

/// The mesh and its work.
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

    /// Lets the fleet's schedules run for this long, from 08:00 UTC on 15 January 2027. Default: they do not run.
    pub fn schedules_for(self, span: Duration) -> Self {
        Self { schedules_for: Some(span), ..self }
    }

    /// Lets `files` read this folder. What it writes stays in memory, and all nodes see it.
    pub fn workspace(self, folder: impl Into<PathBuf>) -> Self {
        Self { workspace: Some(folder.into()), ..self }
    }

    /// Each node's name and agents.
    pub(crate) fn placement(&self) -> Vec<(String, BTreeSet<String>)> {
        let mut nodes: Vec<(String, BTreeSet<_>)> =
            self.nodes.iter().map(|(name, agents)| (name.clone(), agents.iter().cloned().collect())).collect();
        if nodes.is_empty() {
            nodes.push((Name::local().to_string(), BTreeSet::new()));
        }
        let is_placed = |agent: &&String| nodes.iter().any(|(_, hosted)| hosted.contains(*agent));
        let unplaced: Vec<_> = self.outline.agents.keys().filter(|agent| !is_placed(agent)).cloned().collect();
        nodes[0].1.extend(unplaced);
        nodes
    }
}

/// Faults.
impl Sim {
    /// Sets the kinds of fault that seeds draw from. Default: all that [strike by default](FaultKind::strikes_by_default).
    pub fn random_faults(self, kinds: impl IntoIterator<Item = FaultKind>) -> Self {
        Self { random_faults: kinds.into_iter().collect(), ..self }
    }

    /// Leaves these out of the kinds that seeds draw from.
    pub fn skip_faults(mut self, kinds: impl IntoIterator<Item = FaultKind>) -> Self {
        for kind in kinds {
            self.random_faults.remove(&kind);
        }
        self
    }

    /// Has random faults strike for this long from the start. By default they strike throughout a run.
    pub fn fault_window(self, fault_window: Duration) -> Self {
        Self { fault_window: Some(fault_window), ..self }
    }

    /// How soon after the last fault, or timer of a minute or more, all work must end. Default an hour.
    pub fn settle(self, settle: Duration) -> Self {
        Self { settle, ..self }
    }

    /// Adds a fault at this time, in every seed.
    pub fn fault(mut self, at: Duration, fault: Fault) -> Self {
        self.scripted.push((at, fault));
        self
    }

    /// Gives the fleet a second version, as which seeds restart nodes that have open tasks.
    pub fn upgrade(self, fleet: Fleet) -> Self {
        Self { upgrade: Some(fleet), ..self }
    }

    /// Whether a fault of this kind can be drawn, and would find something to strike.
    pub(crate) fn can_draw(&self, kind: FaultKind) -> bool {
        let is_possible = match kind {
            FaultKind::Upgrade => self.upgrade.is_some(),
            FaultKind::Partition => self.nodes.len() > 1,
            _ => true,
        };
        is_possible && self.random_faults.contains(&kind)
    }
}

/// What stands for the world.
impl Sim {
    /// Has a recording answer for all models and tools, and for the person. Unless a task is added, it sends its own.
    ///
    /// A run without faults fails at the first step that differs from the recording. A seed whose faults lead beyond it
    /// ends as [not covered](Run::not_covered).
    pub fn replay(self, recording: Recording) -> Self {
        Self { recorded: Some(Arc::new(Recorded::new(recording))), ..self }
    }

    /// Stands in for an agent's model. No real model is ever called: one without a stub calls what it is offered at random.
    pub fn model(mut self, agent: impl Into<String>, stub: ModelStub) -> Self {
        self.models.insert(agent.into(), stub);
        self
    }

    /// Stands in for a tool, or adds one. A Rust tool of the fleet that has no stub really runs.
    pub fn tool(mut self, name: impl Into<String>, stub: ToolStub) -> Self {
        self.tools.insert(name.into(), stub);
        self
    }

    /// Gives each run a new value of this type, for [fakes](ToolStub::fake) to change and invariants to [read](Run::state).
    pub fn state<S: Send + Sync + 'static>(mut self, make: impl Fn() -> S + Send + Sync + 'static) -> Self {
        self.states.add(make);
        self
    }
}

/// What is expected.
impl Sim {
    /// Adds something that must hold at the end of every run. `Err` says how it did not.
    pub fn invariant(
        mut self,
        name: impl Into<String>,
        holds: impl Fn(&Run) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.expectations.push(Expectation { name: name.into(), test: Test::Always(Arc::new(holds)) });
        self
    }

    /// Adds something that must be true of at least one seed of a sweep, so that a sweep which never gets there fails.
    pub fn sometimes(
        mut self,
        name: impl Into<String>,
        happened: impl Fn(&Run) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.expectations.push(Expectation { name: name.into(), test: Test::Sometimes(Arc::new(happened)) });
        self
    }
}

/// Adds the script of an `[[expect]]`.
pub fn expect_script(mut sim: Sim, name: String, source: String, only_sometimes: bool) -> Sim {
    sim.expectations.push(Expectation { name, test: Test::Script { source, only_sometimes } });
    sim
}

/// Whether this tool is of one of Rhizo's own modules.
pub fn is_built_in(tool: &str) -> bool {
    tool.split_once('.').is_some_and(|(module, _)| BUILT_IN_MODULES.contains(&module))
}

/// Whether this tool acts on the runtime itself.
pub(crate) fn is_own(tool: &str) -> bool {
    tool.split_once('.').is_some_and(|(module, _)| OWN_MODULES.contains(&module))
}
