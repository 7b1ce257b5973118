//! The simulator's speed, under every kind of fault.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use rhizo::{
    Agent, Context, Fleet,
    sim::{self, SimTask},
};
use serde_json::json;

use crate::Outcome;

/// 1,000 seeds of three nodes and 100 tasks of Rust handlers.
pub(crate) fn sweep() -> Outcome {
    let lead = Agent::handler("lead", async |cx: Context, count: u64| {
        let squares = (0..count).map(|n| cx.delegate(["left", "right"][n as usize % 2], n).result::<u64>());
        Ok(try_join_all(squares).await?.iter().sum::<u64>())
    });
    let square = |name| {
        let handler = Agent::handler(name, async |_, n: u64| {
            tokio::time::sleep(Duration::from_millis(10)).await;
            Ok(n * n)
        });
        handler.replay_safe().remote()
    };
    let sim = sim::new(Fleet::new().agent(lead.replay_safe()).agent(square("left")).agent(square("right")));
    let sim = sim
        .node("a", ["lead"])
        .node("b", ["left"])
        .node("c", ["right"])
        .task(SimTask::new("lead", 100).result(328_350));
    let (began, sweep) = (Instant::now(), sim.sweep(0..1000)?);
    match sweep.failures.first() {
        Some(failure) => Err(failure.to_string().into()),
        None => Ok(json!({ "seconds": began.elapsed().as_secs(), "faults": sweep.faults.values().sum::<u64>() })),
    }
}

/// Four seeds of 100 nodes. Each node's agent gets a task, and gives five to agents of other nodes.
pub(crate) fn hundred_nodes() -> Outcome {
    let name = |place: usize| format!("agent-{}", place % 100);
    let agent = |place: usize| {
        let handler = Agent::handler(name(place), move |cx: Context, others: usize| async move {
            let tasks = (1..=others).map(|step| cx.delegate(name(place + 7 * step), 0).result::<u32>());
            Ok(try_join_all(tasks).await?.iter().sum::<u32>() + 1)
        });
        handler.replay_safe().remote()
    };
    let sim = sim::new((0..100).map(agent).fold(Fleet::new(), Fleet::agent));
    let sim = (0..100).fold(sim, |sim, place| {
        sim.node(format!("node-{place}"), [name(place)]).task(SimTask::new(name(place), 5).result(6))
    });
    let (began, mut faults, mut completed) = (Instant::now(), 0, 0);
    for seed in 0..4 {
        let run = sim.run(seed)?;
        run.violation().map_or(Ok(()), |violation| Err(format!("seed {seed}: {violation}")))?;
        faults += run.faults().len();
        completed += run.tasks().iter().flatten().filter(|report| report.error.is_none()).count();
    }
    Ok(json!({ "seconds": began.elapsed().as_secs(), "faults": faults, "completed_of_400": completed }))
}
