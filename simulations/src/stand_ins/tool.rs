//! Scripted tools, and the faults of all tools.

use std::{sync::Arc, time::Duration};

use rhizo_actors::ports::{CallRefused, CallSeen, Running};
use rhizo_schemas::{Error, recording::runs_live};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{MILLISECOND, run_stub};
use crate::{
    Effect, FaultKind,
    bursts::{self, Moment},
    dice::Site,
    history::What,
    shell,
    sim::OWN_MODULES,
    stubs::Answers,
    world::{World, lock},
};

/// Runs a tool or what stands for it, taking virtual time and meeting faults.
pub(crate) async fn execute(world: Arc<World>, node: usize, call: CallSeen, real: Running) -> Result<Value, Error> {
    // Such a tool syncs before it acts, which its stub would not.
    if call.announces_effects {
        lock(&world.machines[node].write_cache).sync();
    }
    bursts::reach(&world, Moment::of(&call), node);
    if let Some(timeout) = call.input["timeout_ms"].as_u64() {
        world.patience.allow_timer(Duration::from_millis(timeout));
    }
    let result = run(&world, node, &call, real).await;
    if let Some(replay) = &world.replay {
        replay.told(&world, &call, &result);
    }
    result
}

async fn run(world: &World, node: usize, call: &CallSeen, real: Running) -> Result<Value, Error> {
    let is_outside = !OWN_MODULES.contains(&call.module.as_str());
    let strikes = |kind, how: &str| {
        let how = || format!("`{}` {how}", call.operation);
        if is_outside { world.strikes(kind, Site::Node(node), node, how) } else { None }
    };
    let slow = strikes(FaultKind::SlowTool, "is slow")
        .map_or(Duration::ZERO, |mut luck| luck.span(500 * MILLISECOND, 5000 * MILLISECOND));
    let mut fails_late = false;
    if let Some(mut luck) = strikes(FaultKind::FailingTool, "fails") {
        fails_late = luck.below(2) == 0;
        if !fails_late {
            return refuse(world, node, call, Error::failed("simulated: the service could not be reached").ran(false));
        }
    }

    let stubbed = stubbed(world, call).await;
    if let Some(Err(refusal)) = &stubbed
        && refusal.may_have_run == Some(false)
    {
        sleep(MILLISECOND).await;
        return refuse(world, node, call, refusal.clone());
    }
    world.see(Some(node), What::Called(call.clone()));
    let mut result = match (stubbed, &world.replay) {
        (stubbed, Some(replay)) => replay.finish(world, call, stubbed, real).await,
        (Some(Ok(answer)), None) if shell::is_background(call) => {
            lock(&world.used).background.insert(call.key.clone(), answer);
            real.await
        }
        (Some(result), None) => result,
        (None, None) => real.await,
    };
    // The effect has happened and its answer is on the way: the moment at which a crash hurts most.
    if is_outside {
        sleep(slow + world.latency(node, MILLISECOND, 16 * MILLISECOND)).await;
    }
    if fails_late {
        result = Err(Error::failed("simulated: the service did not answer in time"));
    }
    world.see(Some(node), What::CallEnded(call.clone(), result.clone()));
    result
}

fn refuse(world: &World, node: usize, call: &CallSeen, error: Error) -> Result<Value, Error> {
    let CallSeen { task, agent, operation, input, .. } = call.clone();
    world.see(Some(node), What::Refused(CallRefused { task, agent, operation, input, error: error.clone() }));
    Err(error)
}

/// What stands for the tool answers, unless the tool itself is to run.
async fn stubbed(world: &World, call: &CallSeen) -> Option<Result<Value, Error>> {
    if let Some(replay) = &world.replay {
        return if runs_live(&call.operation) { None } else { replay.answer(world, call).await };
    }
    Some(match &world.sim.tools.get(&call.operation)?.answers {
        Answers::Steps(steps) => next_step(world, steps, call),
        Answers::Script(source) => {
            let task = json!({ "input": call.input, "key": call.key, "operation": call.operation });
            run_stub(world, &call.operation, source, task).await.map_err(|error| Error::failed(error.message))
        }
        Answers::Fake { answer, .. } => answer(&mut lock(&world.states), &Effect::new(call, world.now())),
        Answers::StandIn(answer) => {
            world.stands_in_for(format!("`{}`", call.operation));
            Ok(answer.clone())
        }
        Answers::Recorded => return None,
    })
}

fn next_step(world: &World, steps: &[Result<Value, Error>], call: &CallSeen) -> Result<Value, Error> {
    let mut used = lock(&world.used);
    let calls = used.calls.entry(call.operation.clone()).or_default();
    let next = calls.len();
    let step = steps.get(*calls.entry(call.key.clone()).or_insert(next)).or(steps.last());
    step.cloned().unwrap_or_else(|| Err(Error::failed("its stub has no step")))
}
