//! What would keep a fleet from working.

use std::collections::BTreeSet;

use rhizo_ledger::{ScheduledTask, rules::authority::relative_path};
use rhizo_schemas::{
    Error, ErrorCode, Name,
    fleet::{BUILT_IN_MODULES, Expose, Limits, Span, Workspace},
    text::suggest,
};

use super::{Agent, Choice, Executor, Fleet, Module, Schedule, agent::ModelSettings, naming};

/// Something wrong with a fleet.
#[derive(Debug)]
pub struct Flaw {
    /// Where it would be in a fleet file, such as `agents`, `lead`, `folder`.
    pub path: Vec<String>,
    /// What is wrong.
    pub message: String,
}

impl Flaw {
    pub(super) fn at(path: &[&str], message: impl Into<String>) -> Self {
        Self { path: path.iter().map(|&segment| segment.into()).collect(), message: message.into() }
    }
}

impl From<Flaw> for Error {
    fn from(flaw: Flaw) -> Self {
        Self::new(ErrorCode::InvalidConfig, format!("`{}`: {}", flaw.path.join("."), flaw.message))
    }
}

/// Finds the first thing that would keep this fleet from working.
pub(super) fn check(fleet: &Fleet, has_engine: bool) -> Result<(), Flaw> {
    check_limits(&[], &fleet.limits)?;
    let modules = fleet.modules();
    naming::check(&modules.iter().collect::<Vec<_>>())?;
    let mut names = BTreeSet::new();
    if let Some(twice) = fleet.names().find(|name| !names.insert(*name)) {
        return Err(Flaw::at(&["agents", twice], "two agents have this name; rename one"));
    }
    fleet.agents.iter().try_for_each(|agent| check_agent(fleet, agent, &names, &modules, has_engine))?;
    let mut schedules = BTreeSet::new();
    if let Some(twice) = fleet.schedules.iter().find(|schedule| !schedules.insert(&schedule.name)) {
        return Err(Flaw::at(&["schedules", &twice.name], "two schedules have this name; rename one"));
    }
    fleet.schedules.iter().try_for_each(|schedule| check_schedule(fleet, schedule))
}

/// Finds now what would otherwise fail in the night.
fn check_schedule(fleet: &Fleet, schedule: &Schedule) -> Result<(), Flaw> {
    let ScheduledTask { to, input, options, .. } = schedule.settled()?;
    let agent = fleet.agents.iter().find(|agent| agent.name == to);
    if agent.is_none() && !fleet.is_in_mesh && !to.contains('@') {
        return Err(schedule.flaw("to", format!("no agent is named `{to}`; {}", suggest(&to, fleet.names()))));
    }
    if let Some(schema) = agent.and_then(|agent| agent.input.as_ref()) {
        let refusal = |problem| schedule.flaw("input", format!("`{to}` does not take that input: {problem}"));
        schema.check(&input, "the input").map_err(refusal)?;
    }
    if agent.is_some_and(|agent| agent.converses()) && input.is_null() {
        return Err(schedule.flaw("input", format!("say what `{to}` is to do")));
    }
    if options.timeout.is_some_and(|timeout| timeout > fleet.limits.timeout) {
        let message = format!("it is more than the fleet's {}; raise `limits.timeout`", Span(fleet.limits.timeout));
        return Err(schedule.flaw("timeout", message));
    }
    Ok(())
}

fn check_agent(
    fleet: &Fleet,
    agent: &Agent,
    names: &BTreeSet<&str>,
    modules: &[Module],
    has_engine: bool,
) -> Result<(), Flaw> {
    let flaw = |keys: &[&str], message: &str| Err(Flaw::at(&[&["agents", &agent.name], keys].concat(), message));
    match agent.name.parse::<Name>() {
        Err(error) => return flaw(&[], &error.message),
        Ok(name) if name.is_operator() => return flaw(&[], "that name is kept for you; choose another"),
        Ok(_) => {}
    }
    if agent.description.len() > 4096 {
        return flaw(&["description"], "must be at most 4 KiB; put the rest in the instructions");
    }
    if agent.concurrency == 0 {
        return flaw(&["concurrency"], "must be at least 1");
    }
    if agent.folder.as_deref().is_some_and(|folder| relative_path(folder).is_none()) {
        return flaw(&["folder"], "must be a relative path inside the workspace");
    }
    if !agent.setup.is_empty() && agent.workspace == Workspace::Project {
        return flaw(&["setup"], "is only for a `workspace` that is \"worktree\" or \"fresh\"");
    }
    let known = |name: &str| fleet.is_in_mesh || name.contains('@') || name == "operator" || names.contains(name);
    if let Some(unknown) = agent.delegates_to.iter().flatten().find(|name| !known(name)) {
        return flaw(&["delegates_to"], &format!("no agent is named `{unknown}`; {}", suggest(unknown, fleet.names())));
    }
    let modules = || BUILT_IN_MODULES.into_iter().chain(modules.iter().map(|module| module.id.as_str()));
    if let Some(unknown) = agent.grants.keys().find(|module| modules().all(|known| known != *module)) {
        let modules: BTreeSet<&str> = modules().collect();
        return flaw(&["tools", unknown], &format!("no such module; {}", suggest(unknown, modules)));
    }
    let limits = agent.limits.table().over(fleet.limits);
    check_limits(&["agents", &agent.name], &limits)?;
    let needs_engine = "needs JavaScript: turn on the `js` feature";
    match &agent.executor {
        Executor::Script(_) if !has_engine => flaw(&["script"], needs_engine),
        Executor::Model(_) if agent.model.expose == Expose::Code && !has_engine => flaw(&["expose"], needs_engine),
        Executor::Model(_) => {
            let has_dollar_limit =
                limits.cost_usd.or(limits.mesh.cost_usd).or(agent.limits.allowance().cost_usd).is_some();
            for (place, Choice { info, .. }) in agent.models().iter().enumerate() {
                if has_dollar_limit && info.tariffs.is_empty() {
                    let model = info.name.as_ref().map_or("this model".into(), |name| format!("`{name}`"));
                    let key = if place == 0 { "model" } else { "fallback" };
                    return flaw(&[key], &format!("a limit in dollars needs the `price` of {model}"));
                }
                if info.tariffs.iter().any(|tariff| !tariff.price.is_valid()) {
                    return flaw(&["price"], "must not be negative");
                }
            }
            Ok(())
        }
        _ if !agent.fallback.is_empty() => flaw(&["fallback"], "it is only for an agent with a model"),
        Executor::Outside(..)
            if ModelSettings { instructions: String::new(), ..agent.model.clone() } == ModelSettings::default() =>
        {
            Ok(())
        }
        _ if agent.model != ModelSettings::default() => flaw(
            &[],
            "`instructions`, `expose`, `reasoning` and other settings of a model are only for an agent with a model",
        ),
        _ => Ok(()),
    }
}

fn check_limits(table: &[&str], limits: &Limits) -> Result<(), Flaw> {
    let Some((key, message)) = limits.flaw() else { return Ok(()) };
    let path: Vec<&str> = table.iter().copied().chain(["limits"]).chain(key.split('.')).collect();
    Err(Flaw::at(&path, message))
}
