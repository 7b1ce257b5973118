//! What the runtime must know of a model to size, price and retry its requests.

use std::time::Duration;

use rhizo_schemas::{
    Timestamp,
    fleet::{Cache, Price, Reasoning},
};

/// A model's price, limits and settings. What its [`Agent`](crate::Agent) sets comes first.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ModelInfo {
    /// What messages call the model.
    pub name: Option<String>,
    /// The model's prices. The last one that applies to a request is charged.
    pub tariffs: Vec<Tariff>,
    /// Whether those prices are another model's. Charges by them are marked as estimates.
    pub is_price_assumed: bool,
    /// The tokens that the model can attend to.
    pub context_window: Option<u32>,
    /// The longest response that the model can give. A request asks for so much only when it needs to.
    pub output_limit: Option<u32>,
    /// The cap that the user has put on each response, in place of `output_limit`.
    pub max_output_tokens: Option<u32>,
    /// Whether the model takes images.
    pub images: bool,
    /// How hard the model thinks.
    pub reasoning: Option<Reasoning>,
    /// How long its provider is asked to cache a conversation.
    pub cache: Option<Cache>,
    /// How long passing failures are retried. Default: 30 minutes.
    pub retry_for: Option<Duration>,
}

/// A price, and the requests that it applies to.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tariff {
    /// When the price takes effect.
    pub from: Timestamp,
    /// The fewest tokens that a prompt has at this price, cached ones included.
    pub least_prompt: u64,
    /// The price.
    pub price: Price,
}

impl From<Price> for Tariff {
    fn from(price: Price) -> Self {
        Self { from: Timestamp::default(), least_prompt: 0, price }
    }
}

impl ModelInfo {
    /// The price of a request at this time, with a prompt of so many tokens.
    pub fn price(&self, at: Timestamp, prompt: u64) -> Option<Price> {
        let tariff = self.tariffs.iter().rfind(|tariff| tariff.from <= at && tariff.least_prompt <= prompt)?;
        Some(tariff.price)
    }
}
