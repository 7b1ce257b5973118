//! Round trips of distinct 1 KiB tasks between two Rust agents.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use rhizo::{Agent, Context, Error, Fleet, Mesh, Network};
use serde_json::json;

use crate::{Outcome, durable, median};

const EACH_RUN: Duration = Duration::from_secs(3);

pub(crate) fn echo() -> Agent {
    Agent::handler("echo", async |_, text: String| Ok(text)).concurrency(64).remote()
}

/// Keeps so many tasks in flight, and returns how many it completes in a second.
fn sender() -> Agent {
    Agent::handler("sender", async |cx: Context, in_flight: u32| {
        let began = Instant::now();
        let keep_sending = async |lane| {
            let mut done = 0;
            while began.elapsed() < EACH_RUN {
                let text = format!("{:x<1024}", format!("{lane}.{done}"));
                assert_eq!(cx.delegate("echo", &text).result::<String>().await?, text);
                done += 1;
            }
            Ok::<u32, Error>(done)
        };
        let done: u32 = try_join_all((0..in_flight).map(keep_sending)).await?.iter().sum();
        Ok(f64::from(done) / began.elapsed().as_secs_f64())
    })
}

async fn rate(mesh: &Mesh, in_flight: u32) -> Outcome<f64> {
    let mut rates = Vec::new();
    for _ in 0..3 {
        rates.push(mesh.delegate("sender", in_flight).result().await?);
    }
    Ok(median(rates).round())
}

pub(crate) async fn on_one_node(folder: &Path) -> Outcome {
    let mesh = durable(Fleet::new().agent(sender()).agent(echo()), folder).start().await?;
    Ok(json!({ "per_second_64": rate(&mesh, 64).await?, "per_second_1": rate(&mesh, 1).await? }))
}

pub(crate) async fn over_quic(folder: &Path) -> Outcome {
    let here = durable(Fleet::new().agent(sender()), &folder.join("a"))
        .network(Network::named("a").listen("127.0.0.1:0"))
        .start()
        .await?;
    let ticket = here.invite(Duration::from_secs(60)).await?;
    let _there = durable(Fleet::new().agent(echo()), &folder.join("b"))
        .network(Network::named("b"))
        .join(&ticket)
        .start()
        .await?;
    while here.members().await?.len() < 2 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(json!({ "per_second_64": rate(&here, 64).await? }))
}
