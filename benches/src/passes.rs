//! The processor time of a fresh pass that returns `1+1`.

use std::{fs, path::Path};

use async_trait::async_trait;
use rhizo::{
    Agent, Fleet,
    model::{Message, Model, ModelError, ModelRequest, ModelResponse, ToolCall},
};
use serde_json::json;

use crate::{Outcome, durable, median};

const TASKS: u32 = 20;

/// Calls one tool in each of so many turns.
pub(crate) struct Caller {
    pub(crate) tool: &'static str,
    pub(crate) turns: usize,
}

#[async_trait]
impl Model for Caller {
    async fn respond(&self, request: &ModelRequest) -> Result<ModelResponse, ModelError> {
        Ok(match request.messages.last() {
            Some(Message::Tool { text, .. }) if request.messages.len() > 2 * self.turns => ModelResponse::text(text),
            _ => ModelResponse::calls([ToolCall::new(self.tool, json!({ "code": "1+1" }))]),
        })
    }
}

/// Of all of this process's threads, in microseconds.
fn processor_time() -> Outcome<f64> {
    let of_thread = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
    };
    Ok(fs::read_dir("/proc/self/task")?.flatten().filter_map(of_thread).sum::<f64>() / 1e3)
}

/// A pass always has a task around it. So this is the difference from the same task whose calls run no pass.
pub(crate) async fn fresh(folder: &Path) -> Outcome {
    let turns = 32;
    let agent = |tool| Agent::model(tool, Caller { tool, turns });
    let mesh = durable(Fleet::new().agent(agent("execute")).agent(agent("nothing")), folder).start().await?;
    assert!(mesh.delegate("execute", "go").result::<String>().await?.contains(":2"));
    let time = async |to: &str| {
        let before = processor_time()?;
        for _ in 0..TASKS {
            mesh.delegate(to, "go").result::<String>().await?;
        }
        Outcome::Ok((processor_time()? - before) / f64::from(TASKS) / turns as f64)
    };
    let mut samples = Vec::new();
    for _ in 0..7 {
        samples.push(time("execute").await? - time("nothing").await?);
    }
    Ok(json!({ "microseconds": median(samples).round() }))
}
