//! The settings of a model.

use std::{collections::BTreeMap, num::NonZeroU32};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Dollars, Span};

/// A model. A table that is named like "anthropic/NAME", or has such a `model`, needs only the keys that it changes.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct ModelTable {
    /// The `provider/name` that the table starts from.
    pub model: Option<String>,
    /// The dialect that the endpoint speaks.
    pub api: Option<Api>,
    /// The endpoint, such as `http://127.0.0.1:11434/v1`.
    pub base_url: Option<String>,
    /// The model's name at that endpoint.
    pub name: Option<String>,
    /// The environment variable that holds the key.
    pub api_key_env: Option<String>,
    /// Headers for each request. "${NAME}" in a value stands for that environment variable, which is masked.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// Fields that are merged into each request's JSON.
    #[serde(default)]
    pub body: Map<String, Value>,
    /// The tokens that the model can attend to. A conversation is summarised before it fills them.
    pub context_window: Option<NonZeroU32>,
    /// The most tokens of one response. Default: the model's own limit if that is known, or else 16,384.
    pub max_output_tokens: Option<NonZeroU32>,
    /// Whether it takes images. Default: as the catalogue says.
    pub images: Option<bool>,
    /// How hard it thinks. Default: as its provider sees fit.
    pub reasoning: Option<Reasoning>,
    /// How freely it samples, from 0 to 2. Default: as its provider sees fit.
    pub temperature: Option<f64>,
    /// How long its provider is asked to cache a conversation. Default "5m".
    pub cache: Option<Cache>,
    /// The requests that the whole fleet sends to this host at once. Default: 8.
    pub concurrency: Option<NonZeroU32>,
    /// The longest silence before a request is tried again. Default "10m".
    pub idle_timeout: Option<Span>,
    /// How long passing failures are retried. Default "30m".
    pub retry_for: Option<Span>,
    /// What it costs.
    pub price: Option<PriceTable>,
}

impl ModelTable {
    /// This table, with the keys that it lacks taken from another. Headers and the body's fields merge by name.
    #[must_use]
    pub fn over(self, under: Self) -> Self {
        Self {
            model: self.model.or(under.model),
            api: self.api.or(under.api),
            base_url: self.base_url.or(under.base_url),
            name: self.name.or(under.name),
            api_key_env: self.api_key_env.or(under.api_key_env),
            headers: under.headers.into_iter().chain(self.headers).collect(),
            body: under.body.into_iter().chain(self.body).collect(),
            context_window: self.context_window.or(under.context_window),
            max_output_tokens: self.max_output_tokens.or(under.max_output_tokens),
            images: self.images.or(under.images),
            reasoning: self.reasoning.or(under.reasoning),
            temperature: self.temperature.or(under.temperature),
            cache: self.cache.or(under.cache),
            concurrency: self.concurrency.or(under.concurrency),
            idle_timeout: self.idle_timeout.or(under.idle_timeout),
            retry_for: self.retry_for.or(under.retry_for),
            price: self.price.or(under.price),
        }
    }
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

/// How hard a model thinks before it answers. A model that lacks a level gets the nearest that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Reasoning {
    /// Not at all.
    None,
    /// Hardly.
    Minimal,
    /// A little.
    Low,
    /// More.
    Medium,
    /// At length.
    High,
    /// At greater length.
    Xhigh,
    /// As much as it can.
    Max,
}

/// How long a provider is asked to cache a conversation. Only Claude models have the choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum Cache {
    /// Five minutes.
    #[default]
    #[serde(rename = "5m")]
    Minutes,
    /// An hour, for dearer writes.
    #[serde(rename = "1h")]
    Hour,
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
    /// For tokens written to a cache for an hour. Default: twice `input`.
    pub cache_write_1h: Option<Dollars>,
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
    /// For tokens written to a cache for an hour.
    pub cache_write_1h: f64,
}

impl Price {
    /// A price at which cached tokens cost what others do, except that an hour in a cache costs double.
    pub fn new(input: f64, output: f64) -> Self {
        Self { input, output, cache_read: input, cache_write: input, cache_write_1h: 2.0 * input }
    }

    /// Sets the rates for a cache.
    #[must_use]
    pub fn cached(self, cache_read: f64, cache_write: f64) -> Self {
        Self { cache_read, cache_write, ..self }
    }

    /// This price with every rate multiplied.
    #[must_use]
    pub fn times(self, factor: f64) -> Self {
        Self {
            input: self.input * factor,
            output: self.output * factor,
            cache_read: self.cache_read * factor,
            cache_write: self.cache_write * factor,
            cache_write_1h: self.cache_write_1h * factor,
        }
    }

    /// Whether each rate is a number from 0 up.
    pub fn is_valid(&self) -> bool {
        [self.input, self.output, self.cache_read, self.cache_write, self.cache_write_1h]
            .into_iter()
            .all(|rate| Dollars::try_from(rate).is_ok())
    }
}

impl From<PriceTable> for Price {
    fn from(PriceTable { input, output, cache_read, cache_write, cache_write_1h }: PriceTable) -> Self {
        let price = Self::new(input.0, output.0).cached(cache_read.unwrap_or(input).0, cache_write.unwrap_or(input).0);
        Self { cache_write_1h: cache_write_1h.map_or(price.cache_write_1h, |rate| rate.0), ..price }
    }
}
