//! The `shell` module around a stub of `shell.run`. An escape asks the person, and a background process takes virtual time.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use rhizo_actors::{
    ApprovalNeed, CallContext, Module, Tool,
    ports::{CallSeen, Exit, Process, Tail},
    shell_module,
};
use rhizo_schemas::{Approval, Error, Review, text::clip};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::{
    dice::Site,
    history::What,
    world::{World, lock},
};

pub(crate) const RUN: &str = "shell.run";

pub(crate) fn is_background(call: &CallSeen) -> bool {
    call.operation == RUN && call.input["background"] == true
}

/// Its `run` is reached only for a background process, which then ends with what the stub has answered.
pub(crate) fn module(world: &Arc<World>, node: usize) -> Module {
    let reviewing = world.clone();
    let world = world.clone();
    let run = move |call: CallContext, _: Value| {
        let world = world.clone();
        async move {
            let start = async {
                let answer = lock(&world.used).background.remove(&call.idempotency_key()).unwrap_or_default();
                let lasting =
                    world.dice.luck(Site::Node(node)).span(Duration::from_millis(100), Duration::from_secs(10));
                world.see(Some(node), What::ProcessStarted { task: call.task(), handle: call.process_handle() });
                let handle = call.process_handle();
                let ends = Instant::now() + lasting;
                Ok(Simulated { world: world.clone(), handle, answer, ends, killed: CancellationToken::new() })
            };
            Ok(json!({ "handle": call.run_in_background(start).await? }))
        }
    };
    let approval_policy = move |_: &CallContext, input: &Value| {
        if input["escape"].is_null() {
            return Ok(ApprovalNeed::None);
        }
        let command = input["command"].to_string();
        let mut review = Review::default();
        review.argv = vec![command.clone()];
        let is_saved = lock(&reviewing.used).rules.contains(&(node, command.clone()));
        Ok(ApprovalNeed::Escape(Box::new(review), is_saved.then_some(command)))
    };
    shell_module(Tool::new("run", "Run a command.", run).approval_policy(approval_policy).self_timed())
}

/// Saves a rule for the whole command, which outlasts its node's restarts.
pub(crate) fn save_rule(world: &World, node: usize, approval: &Approval) {
    lock(&world.used).rules.insert((node, approval.input["command"].to_string()));
}

struct Simulated {
    world: Arc<World>,
    handle: String,
    answer: Value,
    ends: Instant,
    killed: CancellationToken,
}

#[async_trait]
impl Process for Simulated {
    async fn ended(&self) -> Exit {
        let natural = self.killed.run_until_cancelled(sleep_until(self.ends)).await;
        Exit { code: natural.map_or(143, |()| self.answer["exit_code"].as_i64().unwrap_or(0) as i32), timed_out: false }
    }

    fn tails(&self, most: usize) -> [Tail; 2] {
        ["stdout", "stderr"].map(|stream| {
            let text = self.answer[stream].as_str().filter(|_| self.ends <= Instant::now()).unwrap_or_default();
            Tail { text: clip(text, most).into(), truncated: text.len() > most, ..Tail::default() }
        })
    }

    async fn write(&self, _: String, _: bool) -> Result<(), Error> {
        Ok(())
    }

    async fn kill(&self) {
        self.world.see(None, What::ProcessKilled(self.handle.clone()));
        self.killed.cancel();
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        self.world.see(None, What::ProcessGone(self.handle.clone()));
    }
}
