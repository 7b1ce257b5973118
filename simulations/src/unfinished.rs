//! What the nodes have yet to finish.

use rhizo_ledger::queries::{Activity, WaitsFor};
use rhizo_schemas::fleet::Span;

use crate::{machine::Machine, timeline::short, world::World};

const MAX_LISTED: usize = 10;

/// Whether a node is up, with no open work and an empty outbox.
pub(crate) fn is_idle(machine: &Machine) -> bool {
    let records = machine.records();
    machine.node().is_some() && matches!(records.unfinished(), Ok((0, 0))) && matches!(records.rollback(), Ok(None))
}

/// Each thing that is left, a line each, and what it waits for.
pub(crate) fn describe(world: &World) -> String {
    let mut left: Vec<String> = world.machines.iter().flat_map(left_on).collect();
    if left.is_empty() {
        left.push("the operator has no answer".into());
    }
    if left.len() > MAX_LISTED {
        let more = left.len() - MAX_LISTED;
        left.truncate(MAX_LISTED);
        left.push(format!("and {more} more"));
    }
    format!("{} after the last fault or long timer, work is left:\n    {}", Span(world.sim.settle), left.join("\n    "))
}

fn left_on(machine: &Machine) -> Vec<String> {
    let name = &machine.name;
    let records = machine.records();
    if machine.node().is_none() {
        return vec![format!("{name} is down")];
    }
    if !matches!(records.rollback(), Ok(None)) {
        return vec![format!("{name} has yet to get over its restore")];
    }
    let open = |it: &Activity| format!("task {} of `{}` on {name} waits for {}", short(it.task), it.agent, awaited(it));
    let mut left: Vec<String> = records.activities().unwrap_or_default().iter().map(open).collect();
    match records.unfinished() {
        Ok((0, _)) => {}
        Ok((outbox, _)) => left.push(format!("{name} has {outbox} entries in its outbox")),
        Err(error) => left.push(error.message),
    }
    left
}

fn awaited(Activity { waits_for, detail, .. }: &Activity) -> String {
    match waits_for {
        // The detail begins with the request's id.
        WaitsFor::Approval => format!(
            "a person, about `{}`; race that with a timer, give the task a `timeout`, or skip the fault `absent_person`",
            detail.rsplit(' ').next().unwrap_or(detail)
        ),
        WaitsFor::Call => format!("`{detail}` to answer"),
        WaitsFor::Reply => format!("a reply from {detail}"),
        WaitsFor::Signal => format!("the signal `{detail}`"),
        WaitsFor::Session => "its turn in its session".into(),
        WaitsFor::Slot => "its agent to have room".into(),
        WaitsFor::Agent => "its agent, which the fleet no longer has".into(),
        WaitsFor::Model | WaitsFor::Provider => "its model".into(),
        WaitsFor::Timer => "a timer, one of an endless series".into(),
        _ => "something of its own, such as a loop of short sleeps".into(),
    }
}
