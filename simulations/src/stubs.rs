//! What users write in place of models and tools.

use rhizo_actors::Tool;
use rhizo_schemas::{Error, ModelResponse, ToolCall, scenario::ModelStep};
use serde_json::Value;

#[derive(Clone, Debug)]
pub(crate) enum Answers<T> {
    Steps(Vec<T>),
    Script(String),
}

/// Stands in for a model.
#[derive(Clone, Debug)]
pub struct ModelStub(pub(crate) Answers<ModelResponse>);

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
#[derive(Clone, Debug)]
#[must_use]
pub struct ToolStub {
    pub(crate) answers: Answers<Result<Value, Error>>,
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

    /// A tool with this name and the stub's labels, for a fleet that has no such tool. Only a simulation can call it.
    pub fn tool(&self, name: &str) -> Tool {
        let tool = Tool::new(name, "", async |_, _: Value| {
            Err::<(), _>(Error::failed("this tool exists only in a simulation"))
        });
        let tool = if self.read_only { tool.read_only() } else { tool };
        let tool = if self.confirm { tool.confirm() } else { tool };
        if self.replay_safe { tool.replay_safe() } else { tool }
    }
}
