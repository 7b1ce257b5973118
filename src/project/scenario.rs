//! Turns a scenario file, or a plain fleet file, into a simulation.

use std::{collections::BTreeMap, path::Path};

use rhizo_actors::{Fleet, assembly};
use rhizo_schemas::{
    Error, ErrorCode,
    fleet::{Access, McpTable, Source, Span},
    recording::Recording,
    scenario::{FaultKind, FaultTable, ScenarioFile, TaskTable, ToolStep, ToolStubTable},
};

use super::{
    Project, expectations,
    recording::{SCENARIO, hash_of},
};
use crate::{
    disk::real_path,
    extensions::package::Package,
    mcp,
    settings::{Layer, Overrides, Settings, import},
    sim::{self, Fault, ModelStub, Sim, SimTask, ToolStub},
    typed_files::{is_script, read_source, read_text},
};

/// Simulation.
impl Project {
    /// The simulation that a scenario file, or a plain fleet file, describes.
    ///
    /// `task` is sent to the fleet's entry, in place of the scenario's tasks. Without it, a fleet file gets a stand-in.
    ///
    /// ```no_run
    /// # fn the_fleet_still_does_that_job() -> Result<(), rhizo::Error> {
    /// rhizo::Project::open(".")?.simulation("tests/recorded/scenario.toml", None)?.check(0..100);
    /// # Ok(()) }
    /// ```
    pub fn simulation(&self, file: impl AsRef<Path>, task: Option<&str>) -> Result<Sim, Error> {
        let path = &if file.as_ref().is_dir() { file.as_ref().join(SCENARIO) } else { file.as_ref().to_owned() };
        let source = read_source(path)?;
        let is_scenario = ["fleet", "tasks", "nodes", "faults", "recording"].iter().any(|key| source.has(key));
        let mut file = if is_scenario {
            source.parse::<ScenarioFile>()?.value
        } else {
            ScenarioFile { fleet: path.file_name().unwrap_or_default().to_string_lossy().into(), ..Default::default() }
        };
        if let Some(text) = task {
            file.tasks = vec![TaskTable { input: Some(text.into()), ..TaskTable::default() }];
        }
        let scenario = Scenario { project: self, source, folder: path.parent().unwrap_or(Path::new("")), file };
        scenario.simulation(!is_scenario && task.is_none())
    }
}

const ONE_OF: &str = "give it either a `script` or `steps`";

/// Only the project's files count, so that a seed means the same on every machine.
///
/// A simulation reaches nothing real, so it needs no trust, except that it reads scripts and shows their errors.
fn settings(project: &Project, path: &Path) -> Result<Settings, Error> {
    let mut warnings = Vec::new();
    let layer = Layer::read(path, &mut warnings)?;
    let imported = import::read(&project.root, &mut warnings)?;
    project.warn_of(&warnings);
    for (name, agent) in &layer.file.agents {
        if agent.script.as_ref().is_some_and(|script| !is_script(&real_path(&layer.beside(script)))) {
            return Err(layer.source.error(&["agents", name.as_str(), "script"], NOT_A_SCRIPT));
        }
    }
    Ok(Settings {
        user: Some(Layer::for_simulation(&project.root)?),
        project: Some(layer),
        markdown: Vec::new(),
        imported,
        instructions: None,
        additions: Default::default(),
        overrides: Overrides::default(),
        state: project.state.clone(),
        rhizo_command: None,
    })
}

/// The stub of an MCP server's tool also has the labels that the fleet file gives that tool.
fn labelled(mut stub: ToolStub, path: &str, settings: &Settings, project: &Project) -> ToolStub {
    for (id, server) in settings.servers(&project.root) {
        let Some(name) = path.strip_prefix(&format!("{}.", mcp::script_name(id.as_str()))) else { continue };
        let McpTable { read, replay_safe, confirm, .. } = server.table;
        let labels: [(_, fn(_) -> _); 3] =
            [(read, ToolStub::read_only), (replay_safe, ToolStub::replay_safe), (confirm, ToolStub::confirm)];
        stub = labels.iter().filter(|(tools, _)| mcp::lists(tools, name)).fold(stub, |stub, (_, label)| label(stub));
    }
    stub
}

const NOT_A_SCRIPT: &str = "a simulation takes scripts only from .js and .mjs files";

fn task(table: &TaskTable, entry: &str) -> SimTask {
    let mut task = SimTask::new(table.to.as_deref().unwrap_or(entry), table.input.clone().unwrap_or_else(|| "".into()))
        .at(table.at.map(|at| at.0).unwrap_or_default())
        .count(table.count.map_or(1, Into::into));
    if let Some(Span(timeout)) = table.timeout {
        task = task.timeout(timeout);
    }
    if let Some(key) = &table.session {
        task = task.session(key);
    }
    for signal in &table.signals {
        task = task.signal(signal.at.map(|at| at.0).unwrap_or_default(), &signal.name, signal.value.clone());
    }
    if let Some(at) = table.cancel_at {
        task = task.cancel_at(at.0);
    }
    if let Some(result) = &table.result {
        task = task.result(result.clone());
    }
    match &table.outcomes {
        Some(outcomes) => task.outcomes(outcomes.iter().copied()),
        None => task,
    }
}

struct Scenario<'a> {
    project: &'a Project,
    source: Source,
    folder: &'a Path,
    file: ScenarioFile,
}

/// One version of the fleet.
struct Version {
    fleet: Fleet,
    entry: String,
    /// The scenario's stubs of tools, with the labels that this version gives them.
    tools: BTreeMap<String, ToolStub>,
}

impl Scenario<'_> {
    fn simulation(&self, needs_a_task: bool) -> Result<Sim, Error> {
        let file = &self.file;
        let recording = file.recording.as_ref().map(|path| self.recording(path)).transpose()?;
        let Version { fleet, entry, tools } = self.version("fleet", &file.fleet, recording.as_ref())?;
        self.check_recorded_settings()?;
        let mut sim = sim::new(fleet).workspace(&self.project.root);
        if let Some(path) = &file.upgrade {
            sim = sim.upgrade(self.version("upgrade", path, recording.as_ref())?.fleet);
        }
        if let Some(recording) = recording {
            sim = sim.replay(recording);
        }
        if let Some(state) = file.state.clone() {
            sim = sim.state(move || state.clone());
        }
        if needs_a_task {
            sim = sim.task(rhizo_sim::stand_in_task(&entry));
        }
        sim = tools.into_iter().fold(sim, |sim, (name, stub)| sim.tool(name, stub));
        sim = file.nodes.iter().fold(sim, |sim, (name, agents)| sim.node(name.as_str(), agents));
        sim = file.tasks.iter().fold(sim, |sim, table| sim.task(task(table, &entry)));
        sim = self.add_faults(self.add_models(sim)?)?;
        let writers = rhizo_sim::check(&sim).map_err(|flaw| {
            self.source.error(&flaw.path.iter().map(String::as_str).collect::<Vec<_>>(), flaw.message)
        })?;
        self.add_expectations(sim, &writers)
    }

    fn recording(&self, path: &str) -> Result<Recording, Error> {
        let wrong = |problem: String| self.source.error(&["recording"], format!("`{path}`: {problem}"));
        let text = read_text(&self.folder.join(path)).map_err(wrong)?;
        serde_json::from_str(&text).map_err(|error| wrong(error.to_string()))
    }

    fn check_recorded_settings(&self) -> Result<(), Error> {
        let fleet = read_source(&self.folder.join(&self.file.fleet))?;
        let mut recorded = self.file.recorded_settings.iter();
        let Some((part, _)) = recorded.find(|(part, hash)| hash_of(&fleet, part) != **hash) else { return Ok(()) };
        let message = "this part of the fleet file has changed since the recording, and a replay cannot tell what that \
                       does; record the task again, or delete this line";
        Err(self.source.error(&["recorded_settings", part], message))
    }

    /// Reads the fleet file that the scenario has under this key.
    fn version(&self, key: &str, path: &str, recording: Option<&Recording>) -> Result<Version, Error> {
        let project = self.project;
        let path = self.folder.join(path);
        if !path.is_file() {
            return Err(self.source.error(&[key], format!("there is no file {}", path.display())));
        }
        let settings = settings(project, &path)?;
        let mut tools = BTreeMap::new();
        for (name, table) in &self.file.tools {
            tools.insert(name.clone(), labelled(self.tool(name, table)?, name, &settings, project));
        }
        let mut all_tools = recording.map(rhizo_sim::recorded_stubs).unwrap_or_default();
        all_tools.extend(tools.clone());
        let own_tools = all_tools.iter().filter(|(name, _)| !rhizo_sim::is_built_in(name));
        let own_tools = own_tools.fold(Fleet::new(), |fleet, (name, stub)| fleet.tool(stub.tool(name)));
        let no_agents = || Error::new(ErrorCode::InvalidConfig, format!("{} has no agents", path.display()));
        let entry = settings.entry().ok_or_else(no_agents)?;
        let mut fleet = settings.fleet_over(own_tools, &project.root)?;
        for extension in &self.file.extensions {
            fleet =
                assembly::with_extension(fleet, Package::read(&self.folder.join(extension))?.with_all_capabilities());
        }
        Ok(Version { fleet, entry, tools })
    }

    fn add_models(&self, mut sim: Sim) -> Result<Sim, Error> {
        for (agent, table) in &self.file.models {
            let stub = match (&table.script, &table.steps) {
                (Some(script), None) => ModelStub::script(self.script(&["models", agent, "script"], script)?),
                (None, Some(steps)) => rhizo_sim::model_of_file(steps.clone()),
                _ => return Err(self.source.error(&["models", agent], ONE_OF)),
            };
            sim = sim.model(agent, stub);
        }
        Ok(sim)
    }

    fn script(&self, key: &[&str], path: &str) -> Result<String, Error> {
        let real = real_path(&self.folder.join(path));
        let text = if is_script(&real) { read_text(&real) } else { Err(NOT_A_SCRIPT.into()) };
        text.map_err(|problem| self.source.error(key, format!("`{path}`: {problem}")))
    }

    fn tool(&self, name: &str, table: &ToolStubTable) -> Result<ToolStub, Error> {
        let answer = |step: &ToolStep| match step {
            ToolStep::Result(value) => Ok(value.clone()),
            ToolStep::Error(message) => Err(Error::failed(message)),
            ToolStep::Refuse(message) => Err(Error::failed(message).ran(false)),
        };
        let stub = match (&table.script, &table.steps) {
            _ if !name.contains('.') => {
                return Err(self.source.error(&["tools", name], "name a tool in quotes, like [tools.\"bank.refund\"]"));
            }
            (Some(script), None) => ToolStub::script(self.script(&["tools", name, "script"], script)?),
            (None, Some(steps)) => ToolStub::steps(steps.iter().map(answer)),
            _ => return Err(self.source.error(&["tools", name], ONE_OF)),
        };
        let stub = if table.access == Some(Access::Read) { stub.read_only() } else { stub };
        let stub = if table.confirm { stub.confirm() } else { stub };
        Ok(if table.replay_safe { stub.replay_safe() } else { stub })
    }

    fn add_faults(&self, mut sim: Sim) -> Result<Sim, Error> {
        let file = &self.file;
        if let Some(kinds) = &file.random_faults {
            if let Some(kind) = kinds.iter().find(|kind| file.skip_faults.contains(kind)) {
                let message = format!("`{kind}` is also in `random_faults`; take it out of one of the two");
                return Err(self.source.error(&["skip_faults"], message));
            }
            sim = sim.random_faults(kinds.iter().copied());
        }
        sim = sim.skip_faults(file.skip_faults.iter().copied());
        if let Some(Span(window)) = file.fault_window {
            sim = sim.fault_window(window);
        }
        if let Some(Span(span)) = file.schedules_for {
            sim = sim.schedules_for(span);
        }
        if let Some(Span(settle)) = file.settle {
            sim = sim.settle(settle);
        }
        for (place, table) in file.faults.iter().enumerate() {
            let wrong =
                |keys| self.source.error(&["faults", &place.to_string()], format!("a `{}` takes {keys}", table.kind));
            sim = sim.fault(table.at.map(|at| at.0).unwrap_or_default(), fault(table.clone()).map_err(wrong)?);
        }
        Ok(sim)
    }

    fn add_expectations(&self, mut sim: Sim, writers: &[String]) -> Result<Sim, Error> {
        for (place, table) in self.file.expect.iter().enumerate() {
            let key = ["expect", &place.to_string()];
            sim = match (&table.effect, &table.script) {
                (Some(effect), None) => expectations::add_for_effect(sim, table, effect, writers)
                    .map_err(|problem| self.source.error(&key, problem))?,
                (None, Some(script)) if table.unique.is_none() && table.at_most.is_none() => {
                    let name = table.name.clone().unwrap_or_else(|| script.clone());
                    rhizo_sim::expect_script(sim, name, self.script(&key, script)?, table.sometimes)
                }
                _ => return Err(self.source.error(&key, "give it either an `effect` with its bounds, or a `script`")),
            };
        }
        Ok(sim)
    }
}

/// The error names the keys that its kind takes.
fn fault(table: FaultTable) -> Result<Fault, &'static str> {
    use FaultKind::{
        Cancel, ClockSkew, Crash, JoinNode, ModelOutage, Partition, PowerCut, Prune, Reload, RemoveAgent, Restore,
        RevokeNode, Shutdown, Upgrade,
    };
    let FaultTable { kind, node, from, to, agent, lasting, by_ms, at: _ } = table;
    match (kind, node, (from, to), agent, lasting, by_ms) {
        (Crash, Some(node), (None, None), None, Some(Span(lasting)), None) => Ok(Fault::Crash { node, lasting }),
        (Restore, Some(node), (None, None), None, Some(Span(losing)), None) => Ok(Fault::Restore { node, losing }),
        (Shutdown, Some(node), (None, None), None, Some(Span(lasting)), None) => Ok(Fault::Shutdown { node, lasting }),
        (PowerCut, Some(node), (None, None), None, Some(Span(lasting)), None) => Ok(Fault::PowerCut { node, lasting }),
        (Crash | PowerCut | Restore | Shutdown, ..) => Err("`node` and `for`"),
        (Partition, None, (Some(from), Some(to)), None, Some(Span(lasting)), None) => {
            Ok(Fault::Partition { from, to, lasting })
        }
        (Partition, ..) => Err("`from`, `to` and `for`"),
        (ClockSkew, Some(node), (None, None), None, None, Some(by_ms)) => Ok(Fault::ClockSkew { node, by_ms }),
        (ClockSkew, ..) => Err("`node` and `by_ms`"),
        (RemoveAgent, None, (None, None), Some(agent), None, None) => Ok(Fault::RemoveAgent { agent }),
        (RemoveAgent, ..) => Err("`agent`"),
        (RevokeNode, Some(node), (None, None), None, None, None) => Ok(Fault::RevokeNode { node }),
        (Prune, Some(node), (None, None), None, None, None) => Ok(Fault::Prune { node }),
        (Reload, Some(node), (None, None), None, None, None) => Ok(Fault::Reload { node }),
        (Upgrade, Some(node), (None, None), None, None, None) => Ok(Fault::Upgrade { node }),
        (RevokeNode | Prune | Reload | Upgrade, ..) => Err("`node`"),
        (ModelOutage, None, (None, None), None, Some(Span(lasting)), None) => Ok(Fault::ModelOutage { lasting }),
        (ModelOutage, ..) => Err("`for`"),
        (JoinNode, None, (None, None), None, None, None) => Ok(Fault::JoinNode),
        (Cancel, None, (None, None), None, None, None) => Ok(Fault::Cancel),
        (_, None, (None, None), None, None, None) => Ok(Fault::Next(kind)),
        _ => Err("only `at`"),
    }
}
