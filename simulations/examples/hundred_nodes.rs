//! Simulates a mesh of 100 nodes under every kind of fault. Each node's agent gives five tasks to agents of other nodes.
//!
//! `cargo run --release -p rhizo-sim --example hundred_nodes [SEEDS]`

use futures_util::future::try_join_all;
use rhizo_actors::{Agent, Context, Fleet};
use rhizo_schemas::{Error, Outcome};
use rhizo_sim::{Adapters, SimTask};

const NODES: usize = 100;

fn main() -> Result<(), Error> {
    let seeds = std::env::args().nth(1).and_then(|seeds| seeds.parse().ok()).unwrap_or(5);
    let name = |place: usize| format!("agent-{}", place % NODES);
    let agent = |place: usize| {
        let handler = Agent::handler(name(place), move |cx: Context, is_root: bool| async move {
            let others = (1..=if is_root { 5 } else { 0 })
                .map(|step| cx.delegate(name(place + 7 * step), false).result::<u32>());
            Ok(try_join_all(others).await?.iter().sum::<u32>() + 1)
        });
        handler.replay_safe().remote()
    };
    let sim = rhizo_sim::new((0..NODES).map(agent).fold(Fleet::new(), Fleet::agent), |_| Adapters::default());
    let sim = (0..NODES).fold(sim, |sim, place| {
        sim.node(format!("node-{place}"), [name(place)]).task(SimTask::new(name(place), true).result(6))
    });
    for seed in 0..seeds {
        #[expect(clippy::disallowed_types, reason = "this measures real time, outside any run")]
        let began = std::time::Instant::now();
        let run = sim.run(seed)?;
        let completed = run.tasks().iter().flatten().filter(|report| report.outcome == Outcome::Completed).count();
        println!(
            "seed {seed}: {} faults, {completed} of {NODES} roots completed, in {:.1?}",
            run.faults().len(),
            began.elapsed()
        );
        run.violation().map_or(Ok(()), |violation| Err(Error::failed(violation)))?;
    }
    Ok(())
}
