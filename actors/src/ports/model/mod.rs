//! A language model, apart from any API's dialect.

mod info;
mod progress;

use std::time::Duration;

use async_trait::async_trait;
use base64::{Engine as _, prelude::BASE64_STANDARD};
use rhizo_schemas::{
    TaskId,
    fleet::{Cache, Reasoning},
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::{
    info::{ModelInfo, Tariff},
    progress::{Piece, Progress},
};

/// Answers one request at a time. The runtime retries, counts usage and keeps the transcript.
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

/// One entry of a transcript.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Message {
    /// Mail, labelled with its sender.
    #[non_exhaustive]
    User {
        /// What it says.
        text: String,
    },
    /// An earlier response.
    Assistant(ModelResponse),
    /// The result of one of its calls.
    #[non_exhaustive]
    Tool {
        /// The call's [`ToolCall::id`].
        call: String,
        /// The result or the error.
        text: String,
        /// Whether it is an error.
        failed: bool,
        /// To be shown after the text. The first is the script's `img_0`.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        images: Vec<Image>,
    },
}

/// An image for a model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Image {
    /// Such as `image/png`.
    pub media_type: String,
    /// The file, in base64.
    pub base64: String,
}

impl Image {
    /// The image that is in this file.
    pub fn new(media_type: impl Into<String>, bytes: &[u8]) -> Self {
        Self { media_type: media_type.into(), base64: BASE64_STANDARD.encode(bytes) }
    }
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

/// What a model answered.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelResponse {
    /// Its words. Without calls, they are the task's result.
    pub text: String,
    /// The calls that it wants made.
    pub calls: Vec<ToolCall>,
    /// What the provider counted. Without it, the runtime charges by the [`Progress`] reported, or else all that it reserved.
    pub tokens: Option<TokenCount>,
    /// What must be sent back unchanged, such as signed reasoning, under the name of whoever can read it.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub opaque: Map<String, Value>,
    /// In a transcript: the cap on output at which the response was cut off. Its last call, if any, does not run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cut_at: Option<u32>,
}

impl ModelResponse {
    /// A final answer.
    pub fn text(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    /// A request for calls.
    pub fn calls(calls: impl IntoIterator<Item = ToolCall>) -> Self {
        Self { calls: calls.into_iter().collect(), ..Self::default() }
    }
}

/// A call that a model wants made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// The provider's id for it. The runtime replaces one that is empty or repeated.
    pub id: String,
    /// A [`ToolSpec::name`].
    pub name: String,
    /// JSON text, exactly as the model wrote it.
    pub arguments: String,
    /// Provider's fields that must be sent back unchanged.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub opaque: Map<String, Value>,
}

impl ToolCall {
    /// A call of `name`.
    pub fn new(name: impl Into<String>, arguments: impl ToString) -> Self {
        Self { name: name.into(), arguments: arguments.to_string(), ..Self::default() }
    }
}

/// The tokens of one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TokenCount {
    /// Tokens sent, less those read from a cache.
    pub input: u64,
    /// Tokens read from a cache.
    pub cached: u64,
    /// Of the tokens sent, those written to a cache.
    #[serde(default)]
    pub cache_written: u64,
    /// Of the tokens written to a cache, those kept for an hour.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub cache_written_1h: u64,
    /// Tokens generated, reasoning included.
    pub output: u64,
    /// What the provider says that it billed, in billionths of a dollar. It is charged in place of the price.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nano_usd: Option<u64>,
}

impl TokenCount {
    /// A count with no cache reads.
    pub fn new(input: u64, output: u64) -> Self {
        Self { input, output, ..Self::default() }
    }

    /// The whole prompt, cached or not.
    pub fn prompt(&self) -> u64 {
        self.input.saturating_add(self.cached)
    }
}

fn is_zero(count: &u64) -> bool {
    *count == 0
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
