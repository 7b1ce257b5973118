//! A language model, apart from any API's dialect.

mod info;
mod progress;

use std::time::Duration;

use async_trait::async_trait;
use rhizo_schemas::{
    Message, ModelResponse, TaskId, TokenCount,
    fleet::{Cache, Reasoning},
};
use serde_json::Value;

pub use self::{
    info::{ModelInfo, Tariff},
    progress::{Piece, Progress},
};

/// Answers one request at a time. The runtime retries, counts usage and keeps the transcript.
///
/// Put `#[rhizo::model::async_trait]` on an implementation, and write `respond` as an `async fn`. The `model` module
/// has an example.
#[async_trait]
pub trait Model: Send + Sync {
    /// The model's whole response. One that was cut short must be an error.
    ///
    /// To stream it, give each piece to [`ModelRequest::progress`] as it arrives.
    async fn respond(&self, request: &ModelRequest) -> Result<ModelResponse, ModelError>;

    /// Its price, limits and settings.
    fn info(&self) -> ModelInfo {
        ModelInfo::default()
    }

    /// Its keys, for the runtime to mask in what scripts return and models are shown.
    fn secrets(&self) -> Vec<String> {
        Vec::new()
    }

    /// Its provider, and how many requests the whole fleet may have there at once. The lowest number given holds.
    ///
    /// The sessions at one provider back off together.
    fn provider(&self) -> Option<(String, u32)> {
        None
    }

    /// What tracing spans give as `gen_ai.provider.name` and `gen_ai.request.model`.
    fn identity(&self) -> Option<(String, String)> {
        None
    }
}

/// What a model is asked.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ModelRequest {
    /// Its instructions.
    pub system: String,
    /// The transcript. Every call in it has exactly one result.
    pub messages: Vec<Message>,
    /// What it may call.
    pub tools: Vec<ToolSpec>,
    /// The most tokens that it may generate. Only so many are reserved for it.
    pub max_output_tokens: u32,
    /// How hard it should think.
    pub reasoning: Option<Reasoning>,
    /// The tokens that it can attend to, if that is known.
    pub context_window: Option<u32>,
    /// The task that it is asked for.
    pub task: Option<TaskId>,
    /// The first task of the conversation. It stays the same in a follow-up, so it can key a cache.
    pub conversation: Option<TaskId>,
    /// How long the provider should cache the conversation.
    pub cache: Cache,
    /// The JSON Schema that a final answer must fit. The task's text gives it too.
    pub schema: Option<Value>,
    /// Whether only the final answer is wanted, so that `schema` may be enforced in a way that rules out calls.
    pub answer_only: bool,
    /// Takes the pieces of the response as they arrive.
    pub progress: Progress,
}

/// A tool, as offered to a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ToolSpec {
    /// Such as `mesh_delegate`.
    pub name: String,
    /// When to use it.
    pub description: String,
    /// The JSON Schema of its input.
    pub schema: Value,
}

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct ModelError {
    /// What happened.
    pub message: String,
    /// Whether sending the request again may help.
    pub temporary: bool,
    /// How long the provider asked to be left alone.
    pub retry_after: Option<Duration>,
    /// Whether the conversation is too long for the model. It is then summarised, and sent again.
    pub overflow: bool,
    /// With `overflow`: the model's window, if the provider named it.
    pub context_window: Option<u32>,
    /// Whether the response was cut off at `max_output_tokens`.
    pub truncated: bool,
    /// With `truncated`: what the model had written, for it to go on from.
    pub partial: Option<Box<ModelResponse>>,
    /// Whether no model was found at the endpoint, as when nothing listens. That is waited out only at an endpoint that has answered before.
    pub unreachable: bool,
    /// Whether the provider took the request, and so may charge for it.
    pub accepted: bool,
    /// What the provider counted for it.
    pub tokens: Option<TokenCount>,
}

impl ModelError {
    /// A failure such as a 429, a 500 or a cut stream.
    pub fn temporary(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            temporary: true,
            retry_after: None,
            overflow: false,
            context_window: None,
            truncated: false,
            partial: None,
            unreachable: false,
            accepted: false,
            tokens: None,
        }
    }

    /// A failure such as a wrong key or a refused request.
    pub fn permanent(message: impl Into<String>) -> Self {
        Self { temporary: false, ..Self::temporary(message) }
    }
}
