//! Playing the stubs of models and tools, under faults, and whether each was played as written.

mod improvised;
mod model;
mod tool;

use std::{collections::BTreeMap, time::Duration};

use rhizo_actors::ports::{Input, Output, Start, Step};
use rhizo_schemas::{Error, ErrorCode, Timestamp, fleet::PassLimits};
use serde_json::Value;

pub(crate) use self::{model::StubbedModel, tool::execute};
use crate::{
    dice::Site,
    invariants::STUBS,
    stubs::{Answers, Responses},
    world::{World, lock},
};

const MILLISECOND: Duration = Duration::from_millis(1);

/// The first script that was not played exactly to its end.
pub(crate) fn unplayed(world: &World) -> Option<String> {
    let used = lock(&world.used);
    let models = world.sim.models.iter().filter_map(|(agent, stub)| {
        let Responses::Steps(steps) = &stub.0 else { return None };
        let unused = (0..steps.len()).find(|turn| !used.turns.contains(&(agent.clone(), *turn)))?;
        Some(format!("step {} of the model of `{agent}` was never used", unused + 1))
    });
    let tools = world.sim.tools.iter().filter_map(|(name, stub)| {
        let Answers::Steps(steps) = &stub.answers else { return None };
        let calls = used.calls.get(name).map_or(0, BTreeMap::len);
        (calls != steps.len()).then(|| format!("`{name}` has {} steps, and was called {calls} times", steps.len()))
    });
    models.chain(tools).next()
}

/// Runs a stub's JavaScript, with the run's state as `task.state`.
async fn run_stub(world: &World, of: &str, source: &str, mut task: Value) -> Result<Value, Error> {
    task["state"] = lock(&world.states).get::<Value>().cloned().unwrap_or_default();
    let (answer, left) = run_script(world, source, task).await;
    if let Some((state, left)) = lock(&world.states).get_mut::<Value>().zip(left) {
        *state = left;
    }
    let is_slip = |error: &Error| ["TypeError", "ReferenceError"].iter().any(|kind| error.message.starts_with(kind));
    if let Err(error) = &answer
        && (error.code != ErrorCode::GuestThrew || is_slip(error))
    {
        world.broken(None, STUBS, format!("the stub of `{of}` cannot run: {}", error.message));
    }
    answer
}

/// Runs JavaScript that does not wait. Returns what it gives, and what it leaves in `task.state`.
pub(crate) async fn run_script(world: &World, source: &str, task: Value) -> (Result<Value, Error>, Option<Value>) {
    let Some(engine) = &world.engine else { return (Err(Error::failed("a script needs the `js` feature")), None) };
    let seed = u128::from(world.dice.luck(Site::Script).below(u64::MAX) | 1)
        .wrapping_mul(0x1_0000_0001_0000_0001_0000_0001)
        .to_le_bytes();
    let start = Start {
        source: source.into(),
        task: Some(task.to_string()),
        modules: Vec::new(),
        probed: Vec::new(),
        seed,
        engine: String::new(),
        edition: Start::EDITION,
        reports_state: true,
    };
    let limits = PassLimits::default();
    let step = Step { now: Timestamp::default() + world.born.elapsed(), inputs: vec![Input::Start(start)] };
    let mut outputs = match engine.open(limits).await {
        Ok(mut sandbox) => sandbox.step(&step, limits.timeout).await.outputs,
        Err(error) => return (Err(error), None),
    };
    let answer = match outputs.pop() {
        Some(Output::Returned(text)) => serde_json::from_str(&text).map_err(Error::failed),
        Some(Output::Threw { error, .. }) if error.code == ErrorCode::GuestThrew => Err(error),
        Some(Output::Threw { error, place }) => Err(Error::failed(format!("{error}{place}"))),
        Some(Output::Stopped(error)) => Err(Error::failed(error)),
        _ => Err(Error::failed("it may not wait")),
    };
    let state = |output: &Output| if let Output::State(text) = output { serde_json::from_str(text).ok() } else { None };
    (answer, outputs.iter().rev().find_map(state))
}
