//! Scripted models, and their faults.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use rhizo_actors::ports::{Message, Model, ModelError, ModelRequest, ModelResponse, TokenCount, ToolCall};
use rhizo_schemas::scenario::ModelStep;
use serde_json::json;
use tokio::time::sleep;

use super::{Answers, MILLISECOND, run_script};
use crate::{
    FaultKind,
    checkers::STUBS,
    dice::{Luck, Site},
    history::What,
    shell,
    world::{World, lock},
};

/// Stands in for a model.
#[derive(Clone, Debug)]
pub struct ModelStub(pub(super) Answers<ModelResponse>);

impl ModelStub {
    /// Gives these responses in turn, from the first in each session. A repeated request gets the same again.
    ///
    /// A step that no session reaches fails a run without random faults. A request past the last fails any run.
    pub fn steps(responses: impl IntoIterator<Item = ModelResponse>) -> Self {
        Self(Answers::Steps(responses.into_iter().collect()))
    }

    /// Runs JavaScript that sees the transcript as `task.input`, and returns `{answer}` or `{calls: [{tool, input}]}`.
    pub fn script(source: impl Into<String>) -> Self {
        Self(Answers::Script(source.into()))
    }

    /// Takes its steps from a scenario file.
    #[doc(hidden)]
    pub fn of_file(steps: Vec<ModelStep>) -> Self {
        Self::steps(steps.into_iter().map(response))
    }
}

fn response(step: ModelStep) -> ModelResponse {
    match step {
        ModelStep::Answer(text) => ModelResponse::text(text),
        ModelStep::Calls(calls) => {
            ModelResponse::calls(calls.into_iter().map(|call| ToolCall::new(call.tool, call.input)))
        }
    }
}

pub(crate) struct StubbedModel {
    pub(crate) world: Arc<World>,
    pub(crate) node: usize,
    pub(crate) agent: String,
}

#[async_trait]
impl Model for StubbedModel {
    async fn respond(&self, request: &ModelRequest) -> Result<ModelResponse, ModelError> {
        let Self { world, node, agent } = self;
        if world.sim.tools.contains_key(shell::RUN) {
            let (mut results, mut notes) = (String::new(), Vec::new());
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
        let (lasting, tokens) = (luck.span(20 * MILLISECOND, 500 * MILLISECOND), billed(request, &mut luck));
        let Some(task) = request.task else { return Err(ModelError::permanent("the request names no task")) };
        world
            .see(Some(*node), What::ModelAsked { task, agent: agent.clone(), tokens, most: request.max_output_tokens });
        sleep(lasting).await;
        for (kind, what) in [
            (FaultKind::Model429, "HTTP 429"),
            (FaultKind::Model500, "HTTP 500"),
            (FaultKind::CutStream, "a cut stream"),
        ] {
            if world
                .strikes(kind, Site::Node(*node), *node, || format!("the model of `{agent}` gives {what}"))
                .is_some()
            {
                let mut error = ModelError::temporary(format!("simulated: {what}"));
                error.retry_after = (kind == FaultKind::Model429).then_some(Duration::from_secs(2));
                error.accepted = kind == FaultKind::CutStream;
                if !error.accepted {
                    world.see(Some(*node), What::ModelRefused(task));
                }
                return Err(error);
            }
        }
        let mut response = self.answer(request).await.map_err(|problem| {
            world.broken(Some(*node), STUBS, format!("the model of `{agent}` {problem}"));
            ModelError::permanent(problem)
        })?;
        response.tokens = Some(tokens);
        Ok(response)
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
    async fn answer(&self, request: &ModelRequest) -> Result<ModelResponse, String> {
        match &self.world.sim.models.get(&self.agent).ok_or("has no stub, and a simulation never calls a real model")?.0
        {
            Answers::Steps(steps) => {
                let turn = request.messages.iter().filter(|message| matches!(message, Message::Assistant(_))).count();
                lock(&self.world.used).turns.insert((self.agent.clone(), turn));
                steps
                    .get(turn)
                    .cloned()
                    .ok_or_else(|| format!("was asked again after the last of its {} steps", steps.len()))
            }
            Answers::Script(source) => {
                let step = run_script(&self.world, source, &json!(request.messages))
                    .await
                    .map_err(|error| format!("has a stub that failed: {error}"))?;
                serde_json::from_value(step)
                    .map(response)
                    .map_err(|error| format!("has a stub that returned no step: {error}"))
            }
        }
    }
}
