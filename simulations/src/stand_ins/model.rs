//! Scripted models, and their faults.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use rhizo_actors::ports::{Message, Model, ModelError, ModelInfo, ModelRequest, ModelResponse, TokenCount};
use rhizo_schemas::TaskId;
use serde_json::json;
use tokio::time::sleep;

use super::{MILLISECOND, improvised, run_stub};
use crate::{
    FaultKind,
    dice::{Luck, Site},
    history::What,
    invariants::STUBS,
    operator, shell,
    stubs::{Responses, response},
    world::{World, lock},
};

pub(crate) struct StubbedModel {
    world: Arc<World>,
    node: usize,
    agent: String,
    /// Its place among its agent's models. The models at one place share a provider.
    provider: usize,
    info: ModelInfo,
}

#[async_trait]
impl Model for StubbedModel {
    async fn respond(&self, request: &ModelRequest) -> Result<ModelResponse, ModelError> {
        let Self { world, node, agent, provider, info } = self;
        if world.sim.tools.contains_key(shell::RUN) {
            let mut results = String::new();
            let mut notes = Vec::new();
            for message in request.messages.iter().skip(1) {
                match message {
                    Message::Tool { text, .. } => results += text,
                    Message::User { text, .. } => notes.push(text.clone()),
                    _ => {}
                }
            }
            world.see(Some(*node), What::Prompted { results, notes });
        }
        let mut luck = world.dice.luck(Site::Node(*node));
        let lasting = world.latency(*node, 20 * MILLISECOND, 500 * MILLISECOND);
        // The real run has kept to its budget, with a cache that a replay lacks.
        let tokens = if world.replay.is_some() { TokenCount::new(1, 1) } else { billed(request, &mut luck) };
        let Some(task) = request.task else { return Err(ModelError::permanent("the request names no task")) };
        let price = info.price(task.made_at(), tokens.input);
        let dollars =
            price.map_or(0.0, |price| (tokens.input as f64 * price.input + tokens.output as f64 * price.output) / 1e6);
        let most = request.max_output_tokens;
        let messages = if info.context_window.is_none() { Some(request.messages.len()) } else { None };
        world.see(
            Some(*node),
            What::ModelAsked { task, agent: agent.clone(), provider: *provider, tokens, dollars, most, messages },
        );
        sleep(lasting).await;
        if let Some(error) = self.fault(task, &mut luck) {
            return Err(error);
        }
        match self.answer(task, request).await {
            Ok(mut response) => {
                response.tokens = Some(tokens);
                Ok(response)
            }
            Err(mut error) => {
                world.see(Some(*node), What::ModelRefused { task, provider: *provider, wait: None });
                error.accepted = false;
                error.tokens = None;
                Err(error)
            }
        }
    }

    fn info(&self) -> ModelInfo {
        self.info.clone()
    }

    fn provider(&self) -> Option<(String, u32)> {
        Some((format!("simulated provider {}", self.provider), u32::MAX))
    }
}

/// What a provider would count: a token for four bytes sent, and up to 1,000 generated.
fn billed(request: &ModelRequest, luck: &mut Luck) -> TokenCount {
    let sent = |message: &Message| match message {
        Message::User { text, .. } | Message::Tool { text, .. } => text.len(),
        Message::Assistant(response) => {
            response.text.len() + response.calls.iter().map(|call| call.arguments.len()).sum::<usize>()
        }
        _ => 0,
    };
    let bytes = request.system.len()
        + request.tools.iter().map(|tool| tool.description.len()).sum::<usize>()
        + request.messages.iter().map(sent).sum::<usize>();
    TokenCount::new(bytes as u64 / 4, 1 + luck.below(request.max_output_tokens.min(1000).into()))
}

impl StubbedModel {
    pub(crate) fn new(world: Arc<World>, node: usize, agent: &str, provider: usize, mut info: ModelInfo) -> Self {
        // A recording has no summaries, so its conversations must never need one.
        if world.replay.is_some() {
            info.context_window = None;
        }
        Self { world, node, agent: agent.into(), provider, info }
    }

    fn fault(&self, task: TaskId, luck: &mut Luck) -> Option<ModelError> {
        let Self { world, node, agent, provider, .. } = self;
        let refuse = |what: &str, wait: Option<Duration>| {
            world.see(Some(*node), What::ModelRefused { task, provider: *provider, wait });
            let mut error = ModelError::temporary(format!("simulated: {what}"));
            error.retry_after = wait;
            error
        };
        if *provider == 0 && lock(&world.used).outages > 0 {
            let wait = Duration::from_secs(1 + luck.below(45));
            return Some(refuse("an outage", if luck.below(3) == 0 { Some(wait) } else { None }));
        }
        let strikes = |kind, what: &str| {
            world.strikes(kind, Site::Node(*node), *node, || format!("the model of `{agent}` gives {what}")).is_some()
        };
        for (kind, what, wait) in [
            (FaultKind::Model429, "HTTP 429", Some(Duration::from_secs(2))),
            (FaultKind::Model500, "HTTP 500", None),
            (FaultKind::StreamRefusal, "an overload in its stream", None),
        ] {
            if strikes(kind, what) {
                return Some(refuse(what, wait));
            }
        }
        let mut cut = ModelError::temporary("simulated: a cut stream");
        cut.accepted = true;
        if strikes(FaultKind::CutStream, "a cut stream") { Some(cut) } else { None }
    }

    async fn answer(&self, task: TaskId, request: &ModelRequest) -> Result<ModelResponse, ModelError> {
        let Self { world, node, agent, .. } = self;
        let turn = request.messages.iter().filter(|message| matches!(message, Message::Assistant(_))).count();
        let own_turn = turn.saturating_sub(*lock(&world.used).earlier_turns.entry(task).or_insert(turn));
        if let Some(replay) = &world.replay {
            let response = replay.respond(world, task, own_turn).await;
            if let Some(delay) = replay.until_note(task, own_turn) {
                tokio::spawn(operator::steer(world.clone(), *node, task, own_turn, delay));
            }
            return response;
        }
        let Some(stub) = world.sim.models.get(agent) else {
            world.stands_in_for(format!("the model of `{agent}`"));
            return Ok(improvised::respond(world, *node, agent, request, own_turn));
        };
        let response = match &stub.0 {
            Responses::Steps(steps) => {
                lock(&world.used).turns.insert((agent.clone(), turn));
                let past_the_end = || format!("was asked again after the last of its {} steps", steps.len());
                steps.get(turn).cloned().ok_or_else(past_the_end)
            }
            Responses::Script(source) => {
                match run_stub(world, agent, source, json!({ "input": request.messages })).await {
                    Ok(step) => serde_json::from_value(step)
                        .map(response)
                        .map_err(|error| format!("has a stub that returned no step: {error}")),
                    Err(error) => Err(format!("has a stub that failed: {error}")),
                }
            }
            Responses::Function(respond) => Ok(respond(request)),
            Responses::Model(make) => {
                let model = lock(&world.used).models.entry(agent.clone()).or_insert_with(|| make()).clone();
                return model.respond(request).await;
            }
        };
        response.map_err(|problem| {
            world.broken(Some(*node), STUBS, format!("the model of `{agent}` {problem}"));
            ModelError::permanent(problem)
        })
    }
}
