//! Times a sweep of three nodes and 100 tasks of Rust handlers, under every kind of fault.
//!
//! `cargo run --release -p rhizo-sim --example sweep_speed [SEEDS]`

use std::time::Duration;

use futures_util::future::try_join_all;
use rhizo_actors::{Agent, Context, Fleet};
use rhizo_schemas::Error;
use rhizo_sim::{Adapters, SimTask};

fn main() -> Result<(), Error> {
    let seeds = std::env::args().nth(1).and_then(|seeds| seeds.parse().ok()).unwrap_or(1000);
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
    let sim =
        rhizo_sim::new(Fleet::new().agent(lead.replay_safe()).agent(square("left")).agent(square("right")), |_| {
            Adapters::default()
        })
        .node("a", ["lead"])
        .node("b", ["left"])
        .node("c", ["right"])
        .task(SimTask::new("lead", 100).result(328_350));

    #[expect(clippy::disallowed_types, reason = "this measures real time, outside any run")]
    let began = std::time::Instant::now();
    let sweep = sim.sweep(0..seeds)?;
    let (faults, took) = (sweep.faults.values().sum::<u64>(), began.elapsed());
    println!("{} seeds, {faults} faults, {} failures, in {took:.1?}", sweep.seeds, sweep.failures.len());
    sweep.failures.first().map_or(Ok(()), |failure| Err(Error::failed(failure)))
}
