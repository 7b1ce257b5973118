//! Scripted models and tools, and the faults of both.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use rhizo_actors::{
    Tool,
    ports::{
        CallSeen, Input, Message, Model, ModelError, ModelRequest, ModelResponse, Output, Running, Start, Step,
        TokenCount, ToolCall,
    },
};
use rhizo_schemas::{Error, ErrorCode, Timestamp, fleet::PassLimits, scenario::ModelStep};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    FaultKind,
    checkers::STUBS,
    dice::{Luck, Site},
    history::What,
    shell,
    world::{World, lock},
};

const MILLISECOND: Duration = Duration::from_millis(1);

#[derive(Clone, Debug)]
enum Answers<T> {
    Steps(Vec<T>),
    Script(String),
}

/// Stands in for a model.
#[derive(Clone, Debug)]
pub struct ModelStub(Answers<ModelResponse>);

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

/// Stands in for a tool. One that replaces a tool of the fleet keeps that tool's schema and labels.
#[derive(Clone, Debug)]
#[must_use]
pub struct ToolStub {
    answers: Answers<Result<Value, Error>>,
    read_only: bool,
    replay_safe: bool,
    confirm: bool,
}

impl ToolStub {
    /// Gives each new call the next answer. A call that is started again under its key gets the same again.
    ///
    /// A step left unused, or a call past the last, fails a run without random faults. In others the last step repeats.
    /// An error with [`ran(false)`](Error::ran) leaves no effect; any other comes after one.
    pub fn steps(answers: impl IntoIterator<Item = Result<Value, Error>>) -> Self {
        Self {
            answers: Answers::Steps(answers.into_iter().collect()),
            read_only: false,
            replay_safe: false,
            confirm: false,
        }
    }

    /// Runs JavaScript that sees the call's input as `task.input`, and returns its result or throws.
    pub fn script(source: impl Into<String>) -> Self {
        Self { answers: Answers::Script(source.into()), ..Self::steps([]) }
    }

    /// See [`Tool::read_only`].
    pub fn read_only(self) -> Self {
        Self { read_only: true, ..self }
    }

    /// See [`Tool::replay_safe`].
    pub fn replay_safe(self) -> Self {
        Self { replay_safe: true, ..self }
    }

    /// See [`Tool::confirm`].
    pub fn confirm(self) -> Self {
        Self { confirm: true, ..self }
    }

    /// The catalogue's entry for it. The simulator answers in its place.
    #[doc(hidden)]
    pub fn tool(&self, name: &str) -> Tool {
        let tool = Tool::new(name, "", async |_, _: Value| {
            Err::<(), _>(Error::failed("this tool exists only in a simulation"))
        });
        let tool = if self.read_only { tool.read_only() } else { tool };
        let tool = if self.confirm { tool.confirm() } else { tool };
        if self.replay_safe { tool.replay_safe() } else { tool }
    }
}

/// Which steps a run has reached.
#[derive(Default)]
pub(crate) struct Used {
    turns: BTreeSet<(String, usize)>,
    /// For each tool, the step that each idempotency key got.
    calls: BTreeMap<String, BTreeMap<String, usize>>,
    /// What each background process that is about to start will end with.
    pub(crate) background: BTreeMap<String, Value>,
}

/// The first script that was not played exactly to its end.
pub(crate) fn unplayed(world: &World) -> Option<String> {
    let used = lock(&world.used);
    let models = world.sim.models.iter().filter_map(|(agent, stub)| {
        let Answers::Steps(steps) = &stub.0 else { return None };
        let unused = (0..steps.len()).find(|turn| !used.turns.contains(&(agent.clone(), *turn)))?;
        Some(format!("step {} of the model of `{agent}` was never used", unused + 1))
    });
    let tools = world.sim.tools.iter().filter_map(|(name, stub)| {
        let Answers::Steps(steps) = &stub.answers else { return None };
        let calls = used.calls.get(name).map_or(0, BTreeMap::len);
        (calls != steps.len()).then(|| format!("`{name}` has {} steps, and was called {calls} times", steps.len()))
    });
    models.chain(tools).next()
}

/// Runs a tool or its stub, taking virtual time and meeting faults.
pub(crate) async fn execute(world: Arc<World>, node: usize, call: CallSeen, real: Running) -> Result<Value, Error> {
    let (site, outside) = (Site::Node(node), !["mesh", "catalog", "user"].contains(&call.module.as_str()));
    let strikes = |kind, how: &str| {
        outside.then(|| world.strikes(kind, site, node, || format!("`{}` {how}", call.operation))).flatten()
    };
    let slow = strikes(FaultKind::SlowTool, "is slow")
        .map_or(Duration::ZERO, |mut luck| luck.span(50 * MILLISECOND, 5000 * MILLISECOND));
    let fails_late = strikes(FaultKind::FailingTool, "fails").map(|mut luck| luck.below(2) == 0);
    if fails_late == Some(false) {
        return Err(Error::failed("simulated: the service could not be reached").ran(false));
    }
    let stub = world.sim.tools.get(&call.operation).map(|stub| &stub.answers);
    let step = if let Some(Answers::Steps(steps)) = stub { Some(next_step(&world, steps, &call)) } else { None };
    if let Some(Err(refusal)) = step.clone()
        && refusal.may_have_run == Some(false)
    {
        sleep(MILLISECOND).await;
        return Err(refusal);
    }
    world.see(Some(node), What::Called(call.clone()));
    let stubbed = match (step, stub) {
        (None, Some(Answers::Script(source))) => {
            Some(run_script(&world, source, &call.input).await.map_err(|error| Error::failed(error.message)))
        }
        (step, _) => step,
    };
    let mut result = match stubbed {
        Some(Ok(answer)) if shell::is_background(&call) => {
            lock(&world.used).background.insert(call.key.clone(), answer);
            real.await
        }
        Some(result) => result,
        None => real.await,
    };
    // The effect has happened and its answer is on the way: the moment at which a crash hurts most.
    if outside {
        sleep(slow + world.dice.luck(site).span(MILLISECOND, 16 * MILLISECOND)).await;
    }
    if fails_late.is_some() {
        result = Err(Error::failed("simulated: the service did not answer in time"));
    }
    world.see(Some(node), What::CallEnded(call, result.clone()));
    result
}

fn next_step(world: &World, steps: &[Result<Value, Error>], call: &CallSeen) -> Result<Value, Error> {
    let mut used = lock(&world.used);
    let calls = used.calls.entry(call.operation.clone()).or_default();
    let next = calls.len();
    let step = steps.get(*calls.entry(call.key.clone()).or_insert(next)).or(steps.last());
    step.cloned().unwrap_or_else(|| Err(Error::failed("its stub has no step")))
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

/// Runs a stub's JavaScript as a plain function of its input.
async fn run_script(world: &World, source: &str, input: &Value) -> Result<Value, Error> {
    let engine = world.engine.as_ref().ok_or_else(|| Error::failed("a script needs the `js` feature"))?;
    let seed = u128::from(world.dice.luck(Site::Script).below(u64::MAX) | 1)
        .wrapping_mul(0x1_0000_0001_0000_0001_0000_0001)
        .to_le_bytes();
    let start = Start {
        source: source.into(),
        task: Some(json!({ "input": input }).to_string()),
        modules: Vec::new(),
        probed: Vec::new(),
        seed,
        engine: String::new(),
    };
    let (limits, step) = (
        PassLimits::default(),
        Step { now: Timestamp::default() + world.born.elapsed(), inputs: vec![Input::Start(start)] },
    );
    match engine.open(limits).await?.step(&step, limits.timeout).await.outputs.pop() {
        Some(Output::Threw { error, .. }) if error.code == ErrorCode::GuestThrew => Err(error),
        Some(Output::Returned(text)) => serde_json::from_str(&text).map_err(Error::failed),
        other => {
            let problem = match other {
                Some(Output::Threw { error, place }) => format!("{error}{place}"),
                Some(Output::Stopped(error)) => error.to_string(),
                _ => "it may not wait".into(),
            };
            world.broken(None, STUBS, format!("a stub's script cannot run: {problem}"));
            Err(Error::failed(problem))
        }
    }
}
