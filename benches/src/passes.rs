//! The processor time of a fresh pass that returns `1+1`, and the time of a script beside runaway ones.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use rhizo::{
    Agent, Fleet,
    model::{Message, Model, ModelError, ModelRequest, ModelResponse, ToolCall},
};
use serde_json::json;

use crate::{Outcome, durable, median, millis_since, processor_time};

const TASKS: u32 = 20;

/// Calls `execute` `width` times in each of so many turns.
pub(crate) struct Caller {
    /// Without any, the call is refused before a pass begins.
    pub(crate) code: Option<&'static str>,
    pub(crate) turns: usize,
    pub(crate) width: usize,
}

#[async_trait]
impl Model for Caller {
    async fn respond(&self, request: &ModelRequest) -> Result<ModelResponse, ModelError> {
        // A model that makes the same call in every turn is stopped.
        let messages = request.messages.len();
        let code = self.code.map_or(json!(messages), |code| json!(format!("{code} // {messages}")));
        Ok(match request.messages.last() {
            Some(Message::Tool { text, .. }) if messages > (1 + self.width) * self.turns => ModelResponse::text(text),
            _ => ModelResponse::calls(vec![ToolCall::new("execute", json!({ "code": code })); self.width]),
        })
    }
}

/// As the peer is measured, 100 in a row; and one in each turn of a model, which finds the caches cold.
pub(crate) async fn fresh(folder: &Path) -> Outcome {
    let together = cost(&folder.join("together"), 1, 100).await?;
    Ok(json!({ "microseconds": together, "microseconds_alone": cost(&folder.join("alone"), 32, 1).await? }))
}

/// A pass always has a task around it. So this is the difference from the same task whose calls run no pass.
async fn cost(folder: &Path, turns: usize, width: usize) -> Outcome<f64> {
    let agent = |name, code| Agent::model(name, Caller { code, turns, width });
    let fleet = Fleet::new().agent(agent("execute", Some("1+1"))).agent(agent("nothing", None));
    let mesh = durable(fleet, folder).start().await?;
    assert!(mesh.delegate("execute", "go").result::<String>().await?.contains(":2"));
    assert!(mesh.delegate("nothing", "go").result::<String>().await?.contains("InvalidInput"));
    let time = async |to: &str| {
        let before = processor_time("self")?;
        for _ in 0..TASKS {
            mesh.delegate(to, "go").result::<String>().await?;
        }
        Outcome::Ok((processor_time("self")? - before) / f64::from(TASKS) / (turns * width) as f64)
    };
    let mut samples = Vec::new();
    for _ in 0..7 {
        samples.push(time("execute").await? - time("nothing").await?);
    }
    Ok(median(samples).round())
}

/// A script that sleeps twenty times for 100 ms. Twenty that never yield begin while it is asleep.
pub(crate) async fn beside_runaways(folder: &Path) -> Outcome {
    let patient = Agent::script("patient", "for (let i = 0; i < 20; i++) await sleep(100)");
    let fleet = Fleet::new().agent(patient).agent(Agent::script("runaway", "for (;;) {}").concurrency(20));
    let mesh = durable(fleet, folder).start().await?;
    mesh.delegate("patient", ()).await?;
    let began = Instant::now();
    let task = mesh.delegate("patient", ()).start().await?;
    tokio::time::sleep(Duration::from_millis(50)).await;
    for _ in 0..20 {
        mesh.delegate("runaway", ()).start().await?;
    }
    task.result::<()>().await?;
    Ok(json!({ "seconds": millis_since(began).round() / 1e3 }))
}
