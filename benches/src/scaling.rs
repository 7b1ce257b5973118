//! How much longer ten times the work takes.

use std::{path::Path, time::Instant};

use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use rhizo::{Agent, Context, Error, Fleet, Mesh};
use serde_json::json;

use crate::{Outcome, durable, mail::echo, median, millis_since, passes::Caller};

/// Sends so many root tasks to `echo`, 64 at a time.
pub(crate) async fn send_many(mesh: &Mesh, count: usize) -> Result<(), Error> {
    stream::iter(0..count)
        .map(Ok)
        .try_for_each_concurrent(64, |_| async { mesh.delegate("echo", "hello").result::<String>().await.map(drop) })
        .await
}

pub(crate) async fn tenfold(folder: &Path) -> Outcome {
    let mut ratios = json!({});
    for (work, size) in [("tasks", 2000), ("fan_out", 1000), ("transcript", 100)] {
        let mut samples = Vec::new();
        for round in 0..3 {
            let time = async |size| time(work, size, &folder.join(format!("{work}-{size}-{round}"))).await;
            samples.push(time(10 * size).await? / time(size).await?);
        }
        ratios[work] = median(samples).into();
    }
    Ok(ratios)
}

async fn time(work: &str, size: usize, folder: &Path) -> Outcome<f64> {
    let fan_out = Agent::handler("fan_out", async |cx: Context, count: usize| {
        Ok(try_join_all((0..count).map(|_| cx.delegate("echo", "hello").result::<String>())).await?.len())
    });
    let talker = Agent::model("transcript", Caller { code: None, turns: size, width: 1 });
    let mesh = durable(Fleet::new().agent(echo()).agent(fan_out).agent(talker), folder).start().await?;
    let began = Instant::now();
    match work {
        "tasks" => send_many(&mesh, size).await?,
        _ => drop(mesh.delegate(work, size).result::<serde_json::Value>().await?),
    }
    Ok(millis_since(began))
}
