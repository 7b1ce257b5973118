//! What durable work costs at rest: waiting tasks, idle keyed sessions, and long conversations.

use std::{
    fs,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use rhizo::{
    Agent, Context, Error, EventKind, Fleet, Mesh,
    model::{Model, ModelError, ModelRequest, ModelResponse},
};
use serde_json::{Value, json};

use crate::{Outcome, durable, median, memory::peak, millis_since};

const HOUR: Duration = Duration::from_secs(3600);

/// Half of them sleep, and half wait for a signal. One of those is then woken, to show that it can be.
pub(crate) async fn waiting_tasks(folder: &Path, in_scripts: bool) -> Outcome {
    const TASKS: u32 = 100_000;
    let script = "if (task.input % 2) await sleep(3_600_000); else await mesh.receive({name: 'go'})";
    let handler =
        async |cx: Context, number: u32| if number % 2 == 1 { cx.sleep(HOUR).await } else { cx.receive("go").await };
    let waiter =
        if in_scripts { Agent::script("waiter", script) } else { Agent::handler("waiter", handler).replay_safe() };
    let mesh = durable(Fleet::new().agent(waiter.concurrency(16)), folder).start().await?;
    for_each(TASKS, async |number| mesh.delegate("waiter", number).key(number.to_string()).start().await.map(drop))
        .await?;

    let mut events = mesh.events();
    let mut started = 0;
    while started < TASKS {
        if matches!(events.next().await?.kind, EventKind::SessionStarted { .. }) {
            started += 1;
        }
    }
    let task = mesh.task(mesh.records().find("50000")?.task);
    task.signal("go", ()).await?;
    task.result::<()>().await?;
    assert_eq!(mesh.records().agents()?[0].open, TASKS - 1);
    peak()
}

/// Does so many things, 64 at a time.
async fn for_each<F: Future<Output = Result<(), Error>>>(count: u32, work: impl Fn(u32) -> F) -> Result<(), Error> {
    stream::iter(0..count).map(Ok).try_for_each_concurrent(64, work).await
}

async fn counters(folder: &Path) -> Result<Mesh, Error> {
    let counter = Agent::handler("counter", async |cx: Context, (): ()| {
        let count = cx.session().get::<u32>("count").await?.unwrap_or(0) + 1;
        cx.session().set("count", count).await?;
        Ok(count)
    });
    durable(Fleet::new().agent(counter.concurrency(64)), folder).start().await
}

/// Compares a process on a ledger with a million idle sessions to one on a ledger with one.
pub(crate) async fn idle_sessions(folder: &Path) -> Outcome {
    let ledgers = [("one", 1), ("million", 1_000_000)];
    for (name, count) in ledgers {
        let mesh = counters(&folder.join(name)).await?;
        for_each(count, async |key| mesh.delegate("counter", ()).session(key.to_string()).await.map(drop)).await?;
        mesh.shutdown().await?;
    }
    // In turn, so that both meet the machine in the same state.
    let mut runs = Vec::new();
    for (name, _) in ledgers.repeat(21) {
        let output = Command::new(std::env::current_exe()?).arg("one-session").arg(folder.join(name)).output()?;
        runs.push((name, serde_json::from_slice::<Value>(&output.stdout)?));
    }
    let mut figures = json!({});
    for (name, _) in ledgers {
        for figure in ["start_ms", "peak_megabytes"] {
            let own = runs.iter().filter(|(ledger, _)| *ledger == name);
            figures[format!("{figure}_{name}")] =
                median(own.filter_map(|(_, run)| run[figure].as_f64()).collect()).into();
        }
    }
    Ok(figures)
}

/// Starts on a state folder, and gives one of its sessions a task.
pub(crate) async fn one_session(state: &Path) -> Outcome {
    let began = Instant::now();
    let mesh = counters(state).await?;
    assert!(mesh.delegate("counter", ()).session("0").result::<u32>().await? > 1);
    let mut figures = peak()?;
    figures["start_ms"] = millis_since(began).into();
    mesh.shutdown().await?;
    Ok(figures)
}

struct Talker;

#[async_trait]
impl Model for Talker {
    async fn respond(&self, _: &ModelRequest) -> Result<ModelResponse, ModelError> {
        let mut response = ModelResponse::text("word ".repeat(400));
        response.tokens = Some(rhizo::model::TokenCount::new(1, 1));
        Ok(response)
    }
}

/// The size of the ledger after 30 and after 300 follow-ups, less that of one with a single task.
pub(crate) async fn follow_ups(folder: &Path) -> Outcome {
    let mut sizes = Vec::new();
    for count in [0, 30, 300] {
        let state = folder.join(count.to_string());
        let mesh = durable(Fleet::new().agent(Agent::model("talker", Talker)), &state).start().await?;
        let mut last = mesh.delegate("talker", "Begin").start().await?;
        for number in 0..count {
            last.result::<String>().await?;
            last = mesh
                .delegate("talker", format!("{number} {}", "word ".repeat(400)))
                .continuing(last.id())
                .start()
                .await?;
        }
        last.result::<String>().await?;
        assert_eq!(mesh.records().transcript(last.id())?.len(), 2 * (count + 1));
        mesh.shutdown().await?;
        sizes.push(fs::metadata(state.join("ledger.db"))?.len() as f64);
    }
    Ok(json!({ "ratio": (sizes[2] - sizes[0]) / (sizes[1] - sizes[0]), "megabytes": sizes[2] / 1e6 }))
}
