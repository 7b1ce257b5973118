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
        Ok(match request.messages.last() {
            Some(Message::Tool { text, .. }) if request.messages.len() > (1 + self.width) * self.turns => {
                ModelResponse::text(text)
            }
            _ => ModelResponse::calls(vec![ToolCall::new("execute", json!({ "code": self.code })); self.width]),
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
        let before = processor_time()?;
        for _ in 0..TASKS {
            mesh.delegate(to, "go").result::<String>().await?;
        }
        Outcome::Ok((processor_time()? - before) / f64::from(TASKS) / (turns * width) as f64)
    };
    let mut samples = Vec::new();
    for _ in 0..7 {
        samples.push(time("execute").await? - time("nothing").await?);
    }
    Ok(median(samples).round())
}
