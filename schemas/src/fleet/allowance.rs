//! What an agent, or the whole mesh, may spend on models in each period.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Dollars, Span, limits::above};

/// What may be spent on models in each period, over all root tasks. By default nothing is limited.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Allowance {
    /// Model requests.
    pub requests: Option<u64>,
    /// Model tokens, not counting cache reads.
    pub tokens: Option<u64>,
    /// US dollars.
    pub cost_usd: Option<f64>,
    /// The length of a period. They are counted from the Unix epoch, so the default of 24 hours ends at midnight UTC.
    pub per: Duration,
}

impl Default for Allowance {
    fn default() -> Self {
        Self { requests: None, tokens: None, cost_usd: None, per: Duration::from_secs(24 * 60 * 60) }
    }
}

impl Allowance {
    /// The settings of the mesh's that are looser than `base`.
    pub(super) fn raised(self, base: Self) -> impl Iterator<Item = (&'static str, String)> {
        [
            self.requests.zip(base.requests).and_then(|(new, base)| above("mesh.requests", new, base)),
            self.tokens.zip(base.tokens).and_then(|(new, base)| above("mesh.tokens", new, base)),
            self.cost_usd.zip(base.cost_usd).and_then(|(new, base)| above("mesh.cost_usd", new, base)),
            // Any other period begins a new count.
            (self.per != base.per && base != Self { per: base.per, ..Self::default() })
                .then(|| ("mesh.per", Span(self.per).to_string())),
        ]
        .into_iter()
        .flatten()
    }
}

/// What may be spent on models in each period, over all root tasks.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct AllowanceTable {
    /// Model requests.
    pub requests: Option<u64>,
    /// Model tokens, not counting cache reads.
    pub tokens: Option<u64>,
    /// US dollars.
    pub cost_usd: Option<Dollars>,
    /// The length of a period. Default "24h", which ends at midnight UTC.
    pub per: Option<Span>,
}

impl AllowanceTable {
    /// Lays these settings over `base`.
    pub fn over(&self, base: Allowance) -> Allowance {
        Allowance {
            requests: self.requests.or(base.requests),
            tokens: self.tokens.or(base.tokens),
            cost_usd: self.cost_usd.map(|dollars| dollars.0).or(base.cost_usd),
            per: self.per.map_or(base.per, |span| span.0),
        }
    }
}
