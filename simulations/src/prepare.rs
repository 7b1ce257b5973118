//! Completing a simulation with what its user has left out, and finding what would keep it from running.

use std::{sync::Arc, time::Duration};

use rhizo_actors::{Flaw, Fleet, Module, assembly, own_modules, shell_module};
use rhizo_ledger::rules::timing::Timing;
use rhizo_schemas::{Name, Timestamp, fleet::Access, recording::ToolLabels, text::suggest};
use serde_json::json;

use crate::{
    Fault, Sim, SimTask, ToolStub,
    effect::{HTTP_REQUEST, has_effects},
    fault::needs_occasion,
    hostile::HOSTILE,
    machine::epoch,
    replay, shell,
    sim::{MAX_SPAN, is_built_in, is_own},
    stubs::Answers,
};

/// A run's whole history is held in memory.
const MAX_TASKS: u64 = 100_000;

/// Finds the first thing that would keep a simulation from running, by its place in a scenario file.
///
/// If nothing would, it gives the names of the simulation's tools with effects.
pub fn check(sim: &Sim) -> Result<Vec<String>, Flaw> {
    let operations = prepare(sim)?.operations;
    Ok(operations.iter().filter(|(name, access)| has_effects(name, **access)).map(|(name, _)| name.clone()).collect())
}

/// The simulation as it is played: with its stubs' tools in its fleets, and stand-ins for what it lacks.
pub(crate) fn prepare(given: &Sim) -> Result<Sim, Flaw> {
    let mut sim = given.clone();
    if let Some(upgrade) = &sim.upgrade {
        for (name, agent) in assembly::outline(upgrade).agents {
            sim.outline.agents.entry(name).or_insert(agent);
        }
    }
    check_stubs(&sim)?;
    if let Some(recorded) = &sim.recorded {
        sim.tools.extend(replay::stubs(&recorded.recording));
        if sim.tasks.is_empty() {
            sim.tasks.push(recorded.task());
        }
    }
    add_stand_ins(&mut sim);
    sim.fleet = with_stubs(&sim, sim.fleet.clone());
    sim.upgrade = sim.upgrade.clone().map(|upgrade| with_stubs(&sim, upgrade));
    sim.outline.tools = assembly::outline(&sim.fleet).tools;

    let has_engine = (sim.adapters)(None).engine.is_some();
    assembly::check(&sim.fleet, has_engine)?;
    if let Some(Err(Flaw { message, .. })) = sim.upgrade.as_ref().map(|upgrade| assembly::check(upgrade, has_engine)) {
        return Err(flaw(&["upgrade"], message));
    }
    check_names(&sim)?;
    check_bounds(&sim)?;
    check_built_in_stubs(&sim)?;
    find_operations(&mut sim);
    Ok(sim)
}

/// Has commands and requests succeed, if an agent is granted them and they have no stub.
fn add_stand_ins(sim: &mut Sim) {
    let answers = [
        ("shell", shell::RUN, json!({ "exit_code": 0, "stdout": "", "stderr": "" })),
        ("http", HTTP_REQUEST, json!({ "status": 200, "headers": {}, "text": "{}" })),
    ];
    for (module, name, answer) in answers {
        if sim.outline.agents.values().any(|agent| agent.grants.get(module) > Some(&Access::None)) {
            // A `read` grant is enough for both.
            let stub = ToolStub::new(Answers::StandIn(answer), ToolLabels::default()).read_only();
            sim.tools.entry(name.into()).or_insert(stub);
        }
    }
}

/// Adds the stubs of the tools that a fleet lacks.
fn with_stubs(sim: &Sim, mut fleet: Fleet) -> Fleet {
    let known = assembly::outline(&fleet).tools;
    for (name, stub) in &sim.tools {
        if !is_built_in(name) && !known.contains_key(name) {
            fleet = fleet.tool(stub.tool(name));
        }
    }
    fleet
}

/// The built-in modules, before stubs fill in the tools that they lack.
fn built_ins(sim: &Sim) -> Vec<Module> {
    let mut modules = (sim.adapters)(sim.workspace.as_deref()).built_ins;
    modules.extend(own_modules());
    modules.extend(sim.tools.get(shell::RUN).map(|stub| shell_module(stub.tool("run"))));
    modules
}

fn find_operations(sim: &mut Sim) {
    let stubs = sim.tools.iter().filter(|(name, _)| is_built_in(name)).map(|(name, stub)| stub.tool(name));
    let mut operations = assembly::operations(&assembly::fill(built_ins(sim), stubs));
    operations.extend(sim.upgrade.iter().flat_map(|upgrade| assembly::outline(upgrade).tools));
    operations.extend(sim.outline.tools.clone());
    sim.operations = Arc::new(operations);
}

fn flaw(path: &[&str], message: impl Into<String>) -> Flaw {
    Flaw { path: path.iter().map(|&key| key.into()).collect(), message: message.into() }
}

fn known(kind: &str, path: &[&str], name: &str, names: &[&str]) -> Result<(), Flaw> {
    if names.contains(&name) {
        return Ok(());
    }
    Err(flaw(path, format!("no {kind} is named `{name}`; {}", suggest(name, names.iter().copied()))))
}

fn check_stubs(sim: &Sim) -> Result<(), Flaw> {
    if sim.recorded.is_some() && !(sim.models.is_empty() && sim.tools.is_empty()) {
        return Err(flaw(
            &["recording"],
            "a recording answers for all models and tools, so there can be no stub beside it",
        ));
    }
    let modelled: Vec<&str> =
        sim.outline.agents.iter().filter(|(_, agent)| agent.has_model).map(|(name, _)| name.as_str()).collect();
    for agent in sim.models.keys() {
        known("agent with a model", &["models", agent], agent, &modelled)?;
    }
    for (name, stub) in &sim.tools {
        if is_own(name) {
            let message = "`mesh`, `catalog`, `session` and `user` are what is being tested, and cannot be stubbed";
            return Err(flaw(&["tools", name], message));
        }
        if let Answers::Fake { needs: (state, missing), .. } = &stub.answers
            && !sim.states.has(*state)
        {
            return Err(flaw(&["tools", name], missing));
        }
    }
    Ok(())
}

/// Under a misspelt name a stub is never called, and the tool that was meant succeeds unseen.
fn check_built_in_stubs(sim: &Sim) -> Result<(), Flaw> {
    let mut real = Vec::from_iter(assembly::operations(&built_ins(sim)).into_keys());
    real.push(HTTP_REQUEST.into());
    for name in sim.tools.keys().filter(|name| is_built_in(name)) {
        let module = name.split('.').next();
        let siblings = Vec::from_iter(real.iter().map(String::as_str).filter(|it| it.split('.').next() == module));
        // The adapters may lack the whole module.
        if !siblings.is_empty() {
            known("tool", &["tools", name], name, &siblings)?;
        }
    }
    Ok(())
}

fn check_names(sim: &Sim) -> Result<(), Flaw> {
    let nodes = sim.placement();
    let agents: Vec<&str> = sim.outline.agents.keys().map(String::as_str).collect();
    let node_names: Vec<&str> = nodes.iter().map(|(name, _)| name.as_str()).collect();
    for (place, (name, hosted)) in nodes.iter().enumerate() {
        if name.parse::<Name>().is_err() || name == HOSTILE || node_names[..place].contains(&name.as_str()) {
            return Err(flaw(&["nodes", name], "a node needs a valid name of its own"));
        }
        hosted.iter().try_for_each(|agent| known("agent", &["nodes", name], agent, &agents))?;
    }
    for (place, task) in sim.tasks.iter().enumerate() {
        known("agent", &["tasks", &place.to_string(), "to"], &task.to, &agents)?;
    }
    for (place, (_, fault)) in sim.scripted.iter().enumerate() {
        let path = ["faults", &place.to_string()];
        fault.nodes().into_iter().try_for_each(|node| known("node", &path, node, &node_names))?;
        match fault {
            Fault::RemoveAgent { agent } => known("agent", &path, agent, &agents)?,
            Fault::RevokeNode { node } if node == node_names[0] => {
                return Err(flaw(&path, "the first node owns the mesh, and cannot be revoked"));
            }
            Fault::Upgrade { .. } if sim.upgrade.is_none() => {
                return Err(flaw(&path, "an `upgrade` needs a second version of the fleet"));
            }
            Fault::Next(kind) if !needs_occasion(*kind) => {
                return Err(flaw(&path, format!("`{kind}` needs its own settings")));
            }
            _ => {}
        }
    }
    Ok(())
}

fn check_bounds(sim: &Sim) -> Result<(), Flaw> {
    if sim.schedules_for.is_some() && sim.outline.schedules.is_empty() {
        return Err(flaw(&["schedules_for"], "the fleet has no schedule"));
    }
    if sim.tasks.is_empty() && sim.schedules_for.is_none() {
        return Err(flaw(&["tasks"], "there is no task, so nothing would be tested"));
    }
    if last_cue(sim).saturating_add(sim.settle).saturating_add(sim.fault_window.unwrap_or_default()) > MAX_SPAN {
        return Err(flaw(&["settle"], "a run may span at most a year of virtual time"));
    }
    if sim.tasks.iter().map(|task| u64::from(task.count)).sum::<u64>() + scheduled_runs(sim) > MAX_TASKS {
        return Err(flaw(&["tasks"], format!("a run may have at most {MAX_TASKS} tasks from the operator")));
    }
    match &sim.workspace {
        Some(folder) if !folder.is_dir() => Err(flaw(&["workspace"], format!("{} is not a folder", folder.display()))),
        _ => Ok(()),
    }
}

fn scheduled_runs(sim: &Sim) -> u64 {
    let Some(span) = sim.schedules_for else { return 0 };
    let runs = sim.outline.schedules.values().flat_map(|schedule| occurrences(&schedule.timing, span));
    runs.take(MAX_TASKS as usize + 1).count() as u64
}

/// The times at which a schedule is due in the first `span` of a run.
pub(crate) fn occurrences(timing: &Timing, span: Duration) -> impl Iterator<Item = Timestamp> {
    let all = std::iter::successors(timing.first_after(epoch()), |last| timing.first_after(*last));
    all.take_while(move |due| *due <= epoch() + span)
}

/// When the operator has sent all that it will, and the last scripted fault is over.
pub(crate) fn last_cue(sim: &Sim) -> Duration {
    let faults = sim.scripted.iter().map(|(at, fault)| at.saturating_add(fault.lasting()));
    faults.chain(sim.tasks.iter().map(SimTask::last_cue)).chain(sim.schedules_for).max().unwrap_or_default()
}
