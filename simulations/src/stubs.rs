//! What users write in place of models and tools.

use std::{any::TypeId, fmt, sync::Arc};

use rhizo_actors::{
    Tool,
    ports::{Model, ModelRequest},
};
use rhizo_schemas::{Error, ModelResponse, ToolCall, recording::ToolLabels, scenario::ModelStep};
use serde_json::Value;

use crate::{
    Effect,
    state::{self, States},
};

/// Stands in for a model.
#[derive(Clone)]
pub struct ModelStub(pub(crate) Responses);

#[derive(Clone)]
pub(crate) enum Responses {
    Steps(Vec<ModelResponse>),
    Script(String),
    Function(Arc<dyn Fn(&ModelRequest) -> ModelResponse + Send + Sync>),
    Model(Arc<dyn Fn() -> Arc<dyn Model> + Send + Sync>),
}

impl ModelStub {
    /// Gives these responses in turn, from the first in each session. A repeated request gets the same again.
    ///
    /// A step that no session reaches fails a run without random faults. A request past the last fails any run.
    pub fn steps(responses: impl IntoIterator<Item = ModelResponse>) -> Self {
        Self(Responses::Steps(responses.into_iter().collect()))
    }

    /// Runs JavaScript that sees the transcript as `task.input`, and returns `{answer}` or `{calls: [{tool, input}]}`.
    pub fn script(source: impl Into<String>) -> Self {
        Self(Responses::Script(source.into()))
    }

    /// Responds with what this function makes of each request.
    pub fn function(respond: impl Fn(&ModelRequest) -> ModelResponse + Send + Sync + 'static) -> Self {
        Self(Responses::Function(Arc::new(respond)))
    }

    /// Asks a deterministic model of your own, which `make` makes anew for each run.
    ///
    /// Unlike the other stubs, it may call a tool or an agent that does not exist, as real models do.
    pub fn model<M: Model + 'static>(make: impl Fn() -> M + Send + Sync + 'static) -> Self {
        Self(Responses::Model(Arc::new(move || Arc::new(make()))))
    }
}

impl fmt::Debug for ModelStub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelStub").finish_non_exhaustive()
    }
}

/// A model stub that takes its steps from a scenario file.
pub fn model_of_file(steps: Vec<ModelStep>) -> ModelStub {
    ModelStub::steps(steps.into_iter().map(response))
}

pub(crate) fn response(step: ModelStep) -> ModelResponse {
    match step {
        ModelStep::Answer(text) => ModelResponse::text(text),
        ModelStep::Calls(calls) => {
            ModelResponse::calls(calls.into_iter().map(|call| ToolCall::new(call.tool, call.input)))
        }
    }
}

/// Stands in for a tool. One that replaces a tool of the fleet keeps that tool's schema and labels.
#[derive(Clone)]
#[must_use]
pub struct ToolStub {
    pub(crate) answers: Answers,
    labels: ToolLabels,
}

type Fake = dyn Fn(&mut States, &Effect) -> Result<Value, Error> + Send + Sync;

#[derive(Clone)]
pub(crate) enum Answers {
    Steps(Vec<Result<Value, Error>>),
    Script(String),
    Fake {
        answer: Arc<Fake>,
        /// The type of its state, and what to say if the simulation has none.
        needs: (TypeId, String),
    },
    /// The simulator has added it, and gives this every time.
    StandIn(Value),
    Recorded,
}

impl ToolStub {
    pub(crate) fn new(answers: Answers, labels: ToolLabels) -> Self {
        Self { answers, labels }
    }

    /// Gives each new call the next answer. A call that is started again under its key gets the same again.
    ///
    /// A step left unused, or a call past the last, fails a run without random faults. In others the last step repeats.
    /// An error with [`ran(false)`](Error::ran) leaves no effect; any other comes after one.
    pub fn steps(answers: impl IntoIterator<Item = Result<Value, Error>>) -> Self {
        Self::new(Answers::Steps(answers.into_iter().collect()), ToolLabels::default())
    }

    /// Runs JavaScript that sees `task.input`, `task.key` and `task.state`, and returns the call's result or throws.
    ///
    /// All scripts of a run share `task.state`. It is the [state](crate::Sim::state) of type [`Value`].
    pub fn script(source: impl Into<String>) -> Self {
        Self::new(Answers::Script(source.into()), ToolLabels::default())
    }

    /// Answers from the run's own [state](crate::Sim::state) of type `S`, which it may change.
    ///
    /// It is called for each execution, so the fake of a replay-safe tool has to honour [`Effect::key`] itself.
    /// An error with [`ran(false)`](Error::ran) counts as no effect.
    ///
    /// ```
    /// use rhizo::{Access, Agent, Context, Fleet, sim::{self, SimTask, ToolStub}};
    ///
    /// struct Bank {
    ///     cents: u64,
    /// }
    ///
    /// let payer = Agent::handler("payer", async |cx: Context, cents: u64| cx.call::<u64>("bank.pay", cents).await);
    /// let pay = ToolStub::fake(|bank: &mut Bank, call| {
    ///     bank.cents -= call.input.as_u64().unwrap();
    ///     Ok(bank.cents.into())
    /// });
    /// sim::new(Fleet::new().agent(payer.grant("bank", Access::Write).replay_safe()))
    ///     .state(|| Bank { cents: 100 })
    ///     .tool("bank.pay", pay)
    ///     .task(SimTask::new("payer", 30))
    ///     .invariant("it pays once", |run| if run.state::<Bank>().cents < 70 { Err("twice".into()) } else { Ok(()) })
    ///     .check(0..20);
    /// ```
    pub fn fake<S: 'static>(answer: impl Fn(&mut S, &Effect) -> Result<Value, Error> + Send + Sync + 'static) -> Self {
        let answer = move |states: &mut States, call: &Effect| {
            answer(states.get_mut().ok_or_else(|| Error::failed(state::missing::<S>()))?, call)
        };
        let needs = (TypeId::of::<S>(), state::missing::<S>());
        Self::new(Answers::Fake { answer: Arc::new(answer), needs }, ToolLabels::default())
    }

    /// See [`Tool::read_only`].
    pub fn read_only(mut self) -> Self {
        self.labels.read_only = true;
        self
    }

    /// See [`Tool::replay_safe`].
    pub fn replay_safe(mut self) -> Self {
        self.labels.replay_safe = true;
        self
    }

    /// See [`Tool::confirm`].
    pub fn confirm(mut self) -> Self {
        self.labels.confirm = true;
        self
    }

    /// A tool with this name and the stub's labels, for a fleet that has no such tool. Only a simulation can call it.
    pub fn tool(&self, name: &str) -> Tool {
        let tool = Tool::new(name, "", async |_, _: Value| {
            Err::<(), _>(Error::failed("this tool exists only in a simulation"))
        });
        let tool = if self.labels.read_only { tool.read_only() } else { tool };
        let tool = if self.labels.confirm { tool.confirm() } else { tool };
        if self.labels.replay_safe { tool.replay_safe() } else { tool }
    }
}

impl fmt::Debug for ToolStub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ToolStub").field("labels", &self.labels).finish_non_exhaustive()
    }
}
