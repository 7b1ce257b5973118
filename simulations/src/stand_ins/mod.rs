//! Playing the stubs of models and tools, under faults, and whether each was played as written.

mod model;
mod tool;

use std::{collections::BTreeMap, time::Duration};

use rhizo_actors::ports::{Input, Output, Start, Step};
use rhizo_schemas::{Error, ErrorCode, Timestamp, fleet::PassLimits};
use serde_json::{Value, json};

pub(crate) use self::{model::StubbedModel, tool::execute};
use crate::{
    dice::Site,
    invariants::STUBS,
    stubs::Answers,
    world::{World, lock},
};

const MILLISECOND: Duration = Duration::from_millis(1);

/// The first script that was not played exactly to its end.
pub(crate) fn unplayed(world: &World) -> Option<String> {
    let used = lock(&world.used);
    let models = world.sim.models.iter().filter_map(|(agent, stub)| {
        let Answers::Steps(steps) = &stub.0 else { return None };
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

/// Runs a stub's JavaScript as a plain function of its input.
async fn run_script(world: &World, source: &str, input: &Value) -> Result<Value, Error> {
    let engine = world.engine.as_ref().ok_or_else(|| Error::failed("a script needs the `js` feature"))?;
    let seed = u128::from(world.dice.luck(Site::Script).below(u64::MAX) | 1)
        .wrapping_mul(0x1_0000_0001_0000_0001_0000_0001)
        .to_le_bytes();
    let start = Start {
        source: source.into(),
        task: Some(json!({ "input": input }).to_string()),
        modules: Vec::new(),
        probed: Vec::new(),
        seed,
        engine: String::new(),
        edition: Start::EDITION,
    };
    let limits = PassLimits::default();
    let step = Step { now: Timestamp::default() + world.born.elapsed(), inputs: vec![Input::Start(start)] };
    match engine.open(limits).await?.step(&step, limits.timeout).await.outputs.pop() {
        Some(Output::Threw { error, .. }) if error.code == ErrorCode::GuestThrew => Err(error),
        Some(Output::Returned(text)) => serde_json::from_str(&text).map_err(Error::failed),
        other => {
            let problem = match other {
                Some(Output::Threw { error, place }) => format!("{error}{place}"),
                Some(Output::Stopped(error)) => error.to_string(),
                _ => "it may not wait".into(),
            };
            world.broken(None, STUBS, format!("a stub's script cannot run: {problem}"));
            Err(Error::failed(problem))
        }
    }
}
