//! Scripted tools, and the faults of all tools.

use std::{sync::Arc, time::Duration};

use rhizo_actors::ports::{CallSeen, Running};
use rhizo_schemas::Error;
use serde_json::Value;
use tokio::time::sleep;

use super::{MILLISECOND, run_script};
use crate::{
    FaultKind,
    dice::Site,
    history::What,
    shell,
    sim::OWN_MODULES,
    stubs::Answers,
    world::{World, lock},
};

/// Runs a tool or its stub, taking virtual time and meeting faults.
pub(crate) async fn execute(world: Arc<World>, node: usize, call: CallSeen, real: Running) -> Result<Value, Error> {
    let site = Site::Node(node);
    let outside = !OWN_MODULES.contains(&call.module.as_str());
    let strikes = |kind, how: &str| {
        outside.then(|| world.strikes(kind, site, node, || format!("`{}` {how}", call.operation))).flatten()
    };
    let slow = strikes(FaultKind::SlowTool, "is slow")
        .map_or(Duration::ZERO, |mut luck| luck.span(50 * MILLISECOND, 5000 * MILLISECOND));
    let fails_late = strikes(FaultKind::FailingTool, "fails").map(|mut luck| luck.below(2) == 0);
    if fails_late == Some(false) {
        return Err(Error::failed("simulated: the service could not be reached").ran(false));
    }
    let stub = world.sim.tools.get(&call.operation).map(|stub| &stub.answers);
    let step = if let Some(Answers::Steps(steps)) = stub { Some(next_step(&world, steps, &call)) } else { None };
    if let Some(Err(refusal)) = step.clone()
        && refusal.may_have_run == Some(false)
    {
        sleep(MILLISECOND).await;
        return Err(refusal);
    }
    world.see(Some(node), What::Called(call.clone()));
    let stubbed = match (step, stub) {
        (None, Some(Answers::Script(source))) => {
            Some(run_script(&world, source, &call.input).await.map_err(|error| Error::failed(error.message)))
        }
        (step, _) => step,
    };
    let mut result = match stubbed {
        Some(Ok(answer)) if shell::is_background(&call) => {
            lock(&world.used).background.insert(call.key.clone(), answer);
            real.await
        }
        Some(result) => result,
        None => real.await,
    };
    // The effect has happened and its answer is on the way: the moment at which a crash hurts most.
    if outside {
        sleep(slow + world.dice.luck(site).span(MILLISECOND, 16 * MILLISECOND)).await;
    }
    if fails_late.is_some() {
        result = Err(Error::failed("simulated: the service did not answer in time"));
    }
    world.see(Some(node), What::CallEnded(call, result.clone()));
    result
}

fn next_step(world: &World, steps: &[Result<Value, Error>], call: &CallSeen) -> Result<Value, Error> {
    let mut used = lock(&world.used);
    let calls = used.calls.entry(call.operation.clone()).or_default();
    let next = calls.len();
    let step = steps.get(*calls.entry(call.key.clone()).or_insert(next)).or(steps.last());
    step.cloned().unwrap_or_else(|| Err(Error::failed("its stub has no step")))
}
