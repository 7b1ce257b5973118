//! Turns a scenario file, or a plain fleet file, into a simulation.

use std::{collections::BTreeMap, path::Path};

use rhizo_actors::Fleet;
use rhizo_schemas::{
    Error, ErrorCode,
    fleet::{Access, McpTable, Source, Span},
    scenario::{ExpectTable, FaultKind, FaultTable, ScenarioFile, TaskTable, ToolStep, ToolStubTable},
    text::suggest,
};
use serde_json::Value;

use super::Project;
use crate::{
    disk::real_path,
    extensions::package::Package,
    mcp,
    settings::{Layer, Overrides, Settings, import},
    sim::{self, Fault, ModelStub, Run, Sim, SimTask, ToolStub},
    typed_files::{is_script, read_source, read_text},
};

/// Simulation.
impl Project {
    /// The simulation that a scenario file, or a plain fleet file, describes.
    ///
    /// `task` is sent to the fleet's entry, in place of the scenario's tasks. A fleet file needs one.
    pub fn simulation(&self, file: impl AsRef<Path>, task: Option<&str>) -> Result<Sim, Error> {
        load(self, file.as_ref(), task)
    }
}

fn load(project: &Project, path: &Path, task: Option<&str>) -> Result<Sim, Error> {
    let source = read_source(path)?;
    let folder = path.parent().unwrap_or(Path::new(""));
    let is_scenario = ["fleet", "tasks", "nodes", "faults"].iter().any(|key| source.has(key));
    let (mut file, fleet_path) = if is_scenario {
        let file = source.parse::<ScenarioFile>()?.value;
        let fleet_path = folder.join(&file.fleet);
        if !fleet_path.is_file() {
            return Err(source.error(&["fleet"], format!("there is no file {}", fleet_path.display())));
        }
        (file, fleet_path)
    } else if task.is_some() {
        (ScenarioFile::default(), path.to_owned())
    } else {
        source.parse::<rhizo_schemas::fleet::FleetFile>()?;
        return Err(Error::new(
            ErrorCode::InvalidConfig,
            "a fleet file names no task; add --task TEXT, or write a scenario",
        ));
    };
    if let Some(text) = task {
        file.tasks = vec![TaskTable { input: Some(text.into()), ..TaskTable::default() }];
    }
    let scenario = Scenario { source, folder };
    let settings = settings(project, &fleet_path)?;
    let tools = file
        .tools
        .iter()
        .map(|(name, table)| Ok((name, labelled(scenario.tool(name, table)?, name, &settings, project))))
        .collect::<Result<BTreeMap<_, _>, Error>>()?;
    let own_tools = tools.iter().filter(|(name, _)| !rhizo_sim::is_built_in(name));
    let own_tools = own_tools.fold(Fleet::new(), |fleet, (name, stub)| fleet.tool(stub.tool(name)));
    let no_agents = || Error::new(ErrorCode::InvalidConfig, format!("{} has no agents", fleet_path.display()));
    let entry = settings.entry().ok_or_else(no_agents)?;
    let fleet = settings.fleet_over(own_tools, &project.root)?;
    let extensions =
        file.extensions.iter().map(|path| Package::read(&folder.join(path))).collect::<Result<Vec<_>, _>>()?;
    let fleet =
        extensions.iter().map(Package::with_all_capabilities).fold(fleet, rhizo_actors::assembly::with_extension);

    let mut sim =
        tools.into_iter().fold(sim::new(fleet).workspace(&project.root), |sim, (name, stub)| sim.tool(name, stub));
    sim = file.nodes.iter().fold(sim, |sim, (name, agents)| sim.node(name.as_str(), agents));
    sim = file.tasks.iter().fold(sim, |sim, table| sim.task(self::task(table, &entry)));
    sim = scenario.add_faults(sim, &file)?;
    sim = scenario.add_checks(sim, &file)?;
    for (agent, table) in file.models {
        let stub = match (&table.script, table.steps) {
            (Some(script), None) => ModelStub::script(scenario.script(&["models", &agent, "script"], script)?),
            (None, Some(steps)) => rhizo_sim::model_of_file(steps),
            _ => return Err(scenario.source.error(&["models", &agent], ONE_OF)),
        };
        sim = sim.model(agent, stub);
    }
    rhizo_sim::check(&sim).map_err(|flaw| {
        scenario.source.error(&flaw.path.iter().map(String::as_str).collect::<Vec<_>>(), flaw.message)
    })?;
    Ok(sim)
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
        user: None,
        project: Some(layer),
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
    source: Source,
    folder: &'a Path,
}

impl Scenario<'_> {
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

    fn add_faults(&self, mut sim: Sim, file: &ScenarioFile) -> Result<Sim, Error> {
        if let Some(kinds) = &file.random_faults {
            sim = sim.random_faults(kinds.iter().copied());
        }
        if let Some(Span(window)) = file.fault_window {
            sim = sim.fault_window(window);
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

    fn add_checks(&self, mut sim: Sim, file: &ScenarioFile) -> Result<Sim, Error> {
        let stubs =
            file.tools.iter().filter(|(_, stub)| stub.access != Some(Access::Read)).map(|(name, _)| name.as_str());
        let writers: Vec<&str> = stubs
            .chain(["files.write", "files.edit", "mesh.delegate", "mesh.start", "mesh.send", "mesh.spawn"])
            .collect();
        for (place, expect) in file.expect.iter().cloned().enumerate() {
            let wrong = |message: String| Err(self.source.error(&["expect", &place.to_string()], message));
            if !writers.contains(&expect.effect.as_str()) {
                return wrong(format!(
                    "`{}` is no tool with effects; {}",
                    expect.effect,
                    suggest(&expect.effect, writers)
                ));
            }
            if expect.unique.is_none() && expect.at_most.is_none() {
                return wrong("give it `unique` or `at_most`".into());
            }
            let name = expect.name.clone().unwrap_or_else(|| format!("the effects of `{}`", expect.effect));
            sim = sim.invariant(name, move |run| holds(&expect, run));
        }
        Ok(sim)
    }
}

/// The error names the keys that its kind takes.
fn fault(table: FaultTable) -> Result<Fault, &'static str> {
    use FaultKind::{
        Cancel, ClockSkew, Crash, JoinNode, ModelOutage, Partition, Prune, Reload, RemoveAgent, Restore, RevokeNode,
        Shutdown,
    };
    let FaultTable { kind, node, from, to, agent, lasting, by_ms, at: _ } = table;
    match (kind, node, (from, to), agent, lasting, by_ms) {
        (Crash, Some(node), (None, None), None, Some(Span(lasting)), None) => Ok(Fault::Crash { node, lasting }),
        (Restore, Some(node), (None, None), None, Some(Span(losing)), None) => Ok(Fault::Restore { node, losing }),
        (Shutdown, Some(node), (None, None), None, Some(Span(lasting)), None) => Ok(Fault::Shutdown { node, lasting }),
        (Crash | Restore | Shutdown, ..) => Err("`node` and `for`"),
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
        (RevokeNode | Prune | Reload, ..) => Err("`node`"),
        (ModelOutage, None, (None, None), None, Some(Span(lasting)), None) => Ok(Fault::ModelOutage { lasting }),
        (ModelOutage, ..) => Err("`for`"),
        (JoinNode, None, (None, None), None, None, None) => Ok(Fault::JoinNode),
        (Cancel, None, (None, None), None, None, None) => Ok(Fault::Cancel),
        (_, None, (None, None), None, None, None) => Ok(Fault::Next(kind)),
        _ => Err("only `at`"),
    }
}

fn holds(expect: &ExpectTable, run: &Run) -> Result<(), String> {
    let inputs: BTreeMap<String, Value> =
        run.effects(&expect.effect).into_iter().map(|effect| (effect.key, effect.input)).collect();
    if let Some(most) = expect.at_most.filter(|most| inputs.len() > *most as usize) {
        return Err(format!("`{}` took effect {} times, and {most} is the most", expect.effect, inputs.len()));
    }
    let Some(field) = &expect.unique else { return Ok(()) };
    let mut seen = std::collections::BTreeSet::new();
    inputs.values().try_for_each(|input| match input.get(field) {
        Some(value) if seen.insert(value.to_string()) => Ok(()),
        Some(value) => Err(format!("`{}` took effect twice with {field} = {value}", expect.effect)),
        None => Err(format!("`{}` was called without `{field}`: {input}", expect.effect)),
    })
}
