//! The settings of a model.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Dollars, Span};

/// A model endpoint.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
pub struct ModelTable {
    /// The dialect that the endpoint speaks.
    pub api: Api,
    /// The endpoint, such as `http://127.0.0.1:11434/v1`.
    pub base_url: String,
    /// The model's name at that endpoint.
    pub name: String,
    /// The environment variable that holds the key.
    pub api_key_env: Option<String>,
    /// The tokens that the model can attend to. A conversation is summarised before it fills them.
    pub context_window: Option<NonZeroU32>,
    /// The most tokens of one response. Default: 16,384, or a quarter of the window if that is less.
    pub max_output_tokens: Option<NonZeroU32>,
    /// Whether it takes images. Default: only a well-known model does.
    pub images: Option<bool>,
    /// How hard it thinks. Default: as its provider sees fit.
    pub reasoning: Option<Reasoning>,
    /// The requests that the whole fleet sends to this host at once. Default: 8.
    pub concurrency: Option<NonZeroU32>,
    /// The longest silence before a request is tried again. Default "10m".
    pub idle_timeout: Option<Span>,
    /// What it costs.
    pub price: Option<PriceTable>,
}

/// A model API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Api {
    /// OpenAI's Chat Completions, which most servers also speak.
    OpenaiChat,
    /// OpenAI's Responses.
    OpenaiResponses,
    /// Anthropic's Messages.
    Anthropic,
    /// Google's Gemini API.
    Gemini,
    /// Ollama's own.
    Ollama,
}

/// How hard a model thinks before it answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reasoning {
    /// A little.
    Low,
    /// More.
    Medium,
    /// At length.
    High,
}

/// US dollars per million tokens.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct PriceTable {
    /// For tokens sent.
    pub input: Dollars,
    /// For tokens generated.
    pub output: Dollars,
    /// For tokens read from a cache. Default: as `input`.
    pub cache_read: Option<Dollars>,
    /// For tokens written to a cache. Default: as `input`.
    pub cache_write: Option<Dollars>,
}

/// US dollars per million tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Price {
    /// For tokens sent.
    pub input: f64,
    /// For tokens generated.
    pub output: f64,
    /// For tokens read from a cache.
    pub cache_read: f64,
    /// For tokens written to a cache.
    pub cache_write: f64,
}

impl Price {
    /// A price at which cached tokens cost what others do.
    pub fn new(input: f64, output: f64) -> Self {
        Self { input, output, cache_read: input, cache_write: input }
    }

    /// Sets the rates for a cache.
    #[must_use]
    pub fn cached(self, cache_read: f64, cache_write: f64) -> Self {
        Self { cache_read, cache_write, ..self }
    }

    /// Whether each rate is a number from 0 up.
    #[doc(hidden)]
    pub fn is_valid(&self) -> bool {
        [self.input, self.output, self.cache_read, self.cache_write]
            .into_iter()
            .all(|rate| Dollars::try_from(rate).is_ok())
    }
}

impl From<PriceTable> for Price {
    fn from(PriceTable { input, output, cache_read, cache_write }: PriceTable) -> Self {
        Self::new(input.0, output.0).cached(cache_read.unwrap_or(input).0, cache_write.unwrap_or(input).0)
    }
}
