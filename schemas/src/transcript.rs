//! A model's conversation, as the ledger keeps it.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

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

impl Message {
    /// A message to the model.
    pub fn user(text: impl Into<String>) -> Self {
        Self::User { text: text.into() }
    }

    /// The result of the call with this id, or its error if it `failed`.
    pub fn tool(call: impl Into<String>, text: impl Into<String>, failed: bool, images: Vec<Image>) -> Self {
        Self::Tool { call: call.into(), text: text.into(), failed, images }
    }
}

/// An image for a model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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

/// What a model answered.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelResponse {
    /// Its words. Without calls, they are the task's result.
    pub text: String,
    /// The calls that it wants made.
    pub calls: Vec<ToolCall>,
    /// What the provider counted. Without it, the runtime charges by the progress reported, or else all that it reserved.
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
    /// The name of a tool that the request offered.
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
    /// The sent tokens that were written to a cache.
    #[serde(default)]
    pub cache_written: u64,
    /// The tokens that were written to a cache to be kept for an hour.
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
