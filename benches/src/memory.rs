//! The peak memory of many idle agents, and of many waiting tasks.

use std::{fs, path::Path, sync::Arc};

use futures_util::future::try_join_all;
use rhizo::{Agent, Context, Fleet};
use serde_json::json;
use tokio::sync::Barrier;

use crate::{Outcome, durable};

pub(crate) fn peak() -> Outcome {
    let status = fs::read_to_string("/proc/self/status")?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok());
    Ok(json!({ "peak_megabytes": kibibytes.ok_or("the peak is unknown")? * 1024 / 1_000_000 }))
}

pub(crate) async fn idle_agents(folder: &Path) -> Outcome {
    let agents = (0..100_000).map(|number| Agent::handler(format!("agent-{number}"), async |_, n: u32| Ok(n)));
    let mesh = durable(agents.fold(Fleet::new(), Fleet::agent), folder).start().await?;
    assert_eq!(mesh.delegate("agent-99999", 7).result::<u32>().await?, 7);
    peak()
}

pub(crate) async fn waiting_tasks(folder: &Path) -> Outcome {
    let (count, all_there) = (10_000, Arc::new(Barrier::new(10_000)));
    let waiter = Agent::handler("waiter", move |_: Context, (): ()| {
        let all_there = all_there.clone();
        async move { Ok(all_there.wait().await.is_leader()) }
    });
    let mesh = durable(Fleet::new().agent(waiter.concurrency(count)), folder).start().await?;
    try_join_all((0..count).map(|_| mesh.delegate("waiter", ()).result::<bool>())).await?;
    peak()
}
