//! Whether a model request fits what is left of its accounts, and what it costs.

use rhizo_schemas::{
    Share, Spend, Timestamp, TokenCount,
    fleet::{Allowance, Dollars, Price},
};
use serde::{Deserialize, Serialize};

use crate::defects::{Defect, planted};

/// A response that must be shorter than this is not worth asking for.
const MIN_OUTPUT: u32 = 256;

/// A request that can have this much output goes ahead, instead of waiting for more. Few responses are longer.
const ENOUGH_OUTPUT: u32 = 8192;

/// Beside other requests, one takes no more than this part of what they leave, so that the next can go ahead too.
const PARTS: u64 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Caps {
    pub(crate) requests: Option<u64>,
    pub(crate) tokens: Option<u64>,
    pub(crate) nano_usd: Option<u64>,
}

impl From<Allowance> for Caps {
    fn from(Allowance { requests, tokens, cost_usd, .. }: Allowance) -> Self {
        Self { requests, tokens, nano_usd: cost_usd.map(|dollars| Dollars(dollars).nano()) }
    }
}

impl From<Share> for Caps {
    fn from(Share { requests, tokens, nano_usd, .. }: Share) -> Self {
        Self { requests: Some(requests), tokens: Some(tokens), nano_usd }
    }
}

impl Caps {
    /// One of so many equal parts of what is left beside `used`.
    pub(crate) fn part(self, used: Spend, parts: u64) -> Self {
        let part = |cap: Option<u64>, used: u64| cap.map(|cap| cap.saturating_sub(used) / parts);
        Self {
            requests: part(self.requests, used.requests),
            tokens: part(self.tokens, used.tokens()),
            nano_usd: part(self.nano_usd, used.nano_usd),
        }
    }

    pub(crate) fn least(self, other: Self) -> Self {
        let least = |a: Option<u64>, b| a.into_iter().chain(b).min();
        Self {
            requests: least(self.requests, other.requests),
            tokens: least(self.tokens, other.tokens),
            nano_usd: least(self.nano_usd, other.nano_usd),
        }
    }

    /// What using all of it would count as.
    pub(crate) fn amount(self) -> Spend {
        let [requests, input_tokens, nano_usd] =
            [self.requests, self.tokens, self.nano_usd].map(Option::unwrap_or_default);
        Spend { requests, input_tokens, nano_usd, ..Spend::default() }
    }

    /// The key of a cap that `used` is over.
    fn passed_by(self, used: Spend) -> Option<&'static str> {
        let all = [
            (self.requests, used.requests, "requests"),
            (self.tokens, used.tokens(), "tokens"),
            (self.nano_usd, used.nano_usd, "cost_usd"),
        ];
        all.into_iter().find(|(cap, used, _)| cap.is_some_and(|cap| *used > cap)).map(|(.., key)| key)
    }
}

/// When the period of an allowance that holds `now` began.
pub(crate) fn period_start(now: Timestamp, allowance: Allowance) -> Timestamp {
    let period = (allowance.per.as_millis() as u64).max(1);
    (now.millis() - now.millis() % period).into()
}

/// What is left of an amount.
pub(crate) fn less(amount: Spend, taken: Spend) -> Spend {
    Spend {
        requests: amount.requests.saturating_sub(taken.requests),
        input_tokens: amount.tokens().saturating_sub(taken.tokens()),
        nano_usd: amount.nano_usd.saturating_sub(taken.nano_usd),
        ..Spend::default()
    }
}

pub(crate) struct Balance {
    pub(crate) caps: Caps,
    /// With what no wait would bring back: loans to other nodes, and outside runs, which may wait for this very request.
    pub(crate) spent: Spend,
    /// By the requests under way.
    pub(crate) reserved: Spend,
}

/// What a request needs.
#[derive(Clone, Copy)]
pub struct Need {
    pub input: u64,
    /// The output that it wants.
    pub output: u32,
    /// With less output than this, it waits for the requests under way.
    pub enough: u32,
    /// With less output than this, it is refused.
    pub least: u32,
    pub price: Option<Price>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Fit {
    /// It may generate so many tokens.
    Output(u32),
    /// Requests under way may leave more than they have reserved.
    Wait,
    /// The account at this place has too little left under this key.
    Refused(usize, &'static str),
}

/// Dollars per million tokens are thousands of nanodollars per token.
pub fn cost(tokens: TokenCount, price: Option<Price>) -> Spend {
    let written = tokens.cache_written.min(tokens.input);
    let for_an_hour = tokens.cache_written_1h.min(written);
    let rate = |price: Price| {
        let parts = [
            (tokens.input - written, price.input),
            (written - for_an_hour, price.cache_write),
            (for_an_hour, price.cache_write_1h),
            (tokens.cached, price.cache_read),
            (tokens.output, price.output),
        ];
        parts.iter().map(|(count, rate)| *count as f64 * rate).sum::<f64>() * 1e3
    };
    let nano_usd = tokens.nano_usd.or(price.map(|price| rate(price).round() as u64));
    // Without a price, only `tokens` can stop a loop over a long cached prompt.
    let cached = if nano_usd.is_none() { tokens.cached / 10 } else { 0 };
    Spend {
        requests: 1,
        input_tokens: tokens.input.saturating_add(cached),
        output_tokens: tokens.output,
        nano_usd: nano_usd.unwrap_or(0),
        unpriced: nano_usd.is_none(),
        estimated: false,
    }
}

impl Need {
    pub fn new(input: u64, output: u32, price: Option<Price>) -> Self {
        Self { input, output, enough: output.min(ENOUGH_OUTPUT), least: output.min(MIN_OUTPUT), price }
    }

    /// For a response that was cut at `cap`: the request waits for all of its output, and is of no use with so little again.
    pub fn longer_than(self, cap: u32) -> Self {
        Self { enough: self.output, least: self.output.min(cap.saturating_add(1)), ..self }
    }

    /// The most that it can cost with so much output: all of its input at the dearest rate.
    pub(crate) fn reservation(&self, output: u32) -> Spend {
        let dearest =
            self.price.map(|price| Price::new(price.input.max(price.cache_write).max(price.cache_read), price.output));
        Spend { estimated: true, ..cost(TokenCount::new(self.input, output.into()), dearest) }
    }

    /// The output that there is room for beside `used`, and the key that bounds it.
    fn room(&self, caps: Caps, used: Spend) -> (u64, &'static str) {
        let left = |cap: Option<u64>, used: u64| cap.map(|cap| cap.saturating_sub(used));
        let for_input = self.reservation(0).nano_usd;
        let by_dollars = |left: u64| match (left.checked_sub(for_input), self.price.map_or(0.0, |price| price.output)) {
            (None, _) => 0,
            (_, 0.0) => u64::MAX,
            (Some(left), rate) => (left as f64 / (rate * 1e3)) as u64,
        };
        let bounds = [
            (left(caps.requests, used.requests).map(|left| if left == 0 { 0 } else { u64::MAX }), "requests"),
            (left(caps.tokens, used.tokens().saturating_add(self.input)), "tokens"),
            (left(caps.nano_usd, used.nano_usd).map(by_dollars), "cost_usd"),
        ];
        bounds
            .into_iter()
            .map(|(room, key)| (room.unwrap_or(u64::MAX), key))
            .min_by_key(|(room, _)| *room)
            .unwrap_or((u64::MAX, ""))
    }

    /// The output is lowered below what is enough only when no other request could give some back.
    pub(crate) fn fit(&self, balances: &[Balance]) -> Fit {
        let mut output = u64::from(self.output);
        let mut waits = false;
        for (place, Balance { caps, spent, reserved }) in balances.iter().enumerate() {
            let (alone, key) = self.room(*caps, *spent);
            if alone < self.least.into() {
                return Fit::Refused(place, key);
            }
            output = output.min(alone);
            if reserved.requests > 0 && !planted(Defect::IgnoreReservations) {
                let (beside, _) = self.room(*caps, *spent + *reserved);
                waits |= beside < self.enough.into();
                output = output.min((beside / PARTS).max(self.enough.into()));
            }
        }
        if waits { Fit::Wait } else { Fit::Output(output as u32) }
    }
}

/// An outside run cannot be made shorter, so its whole estimate must fit.
pub(crate) fn fit_run(estimate: Spend, balances: &[Balance]) -> Fit {
    match balances.iter().enumerate().find_map(|(place, it)| Some((place, it.caps.passed_by(it.spent + estimate)?))) {
        Some((place, key)) => Fit::Refused(place, key),
        None if balances.iter().any(|it| it.caps.passed_by(it.spent + it.reserved + estimate).is_some()) => Fit::Wait,
        None => Fit::Output(0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_token_has_its_rate() {
        let mut tokens = TokenCount::new(1_000_000, 100_000);
        tokens.cached = 2_000_000;
        tokens.cache_written = 400_000;
        let spend = cost(tokens, Some(Price::new(3.0, 15.0).cached(0.3, 3.75)));
        assert_eq!(
            (spend.nano_usd, spend.tokens()),
            (1_800_000_000 + 1_500_000_000 + 600_000_000 + 1_500_000_000, 1_100_000)
        );
    }

    #[test]
    fn six_requests_to_a_dear_model_share_five_dollars_and_one_that_was_cut_waits_for_its_room() {
        let need = Need::new(20_000, 32_000, Some(Price::new(8.0, 40.0).cached(0.2, 10.0)));
        let caps = Caps { nano_usd: Some(5_000_000_000), ..Caps::default() };
        let fit = |need: Need, reserved| need.fit(&[Balance { caps, spent: Spend::default(), reserved }]);
        let mut reserved = Spend::default();
        for expected in [32_000, 20_750, 14_312, 9484, 8192, 8192] {
            assert_eq!(fit(need, reserved), Fit::Output(expected));
            reserved += need.reservation(expected);
        }
        let again = Need { output: 128_000, ..need }.longer_than(32_000);
        assert_eq!([fit(again, reserved), fit(again, Spend::default())], [Fit::Wait, Fit::Output(120_000)]);
        assert_eq!(fit(again.longer_than(120_000), Spend::default()), Fit::Refused(0, "cost_usd"));
    }

    #[test]
    fn a_request_is_whole_waits_is_shortened_or_is_refused() {
        let need = Need::new(1000, 2000, Some(Price::new(1.0, 10.0)));
        let fit = |caps, reserved| need.fit(&[Balance { caps, spent: Spend::default(), reserved }]);
        let tokens = |cap| Caps { tokens: Some(cap), ..Caps::default() };
        let dollars = |cap| Caps { nano_usd: Some(cap), ..Caps::default() };
        let none = Spend::default();
        let other = need.reservation(2000);
        assert_eq!([fit(tokens(6000), other), fit(tokens(5999), other)], [Fit::Output(2000), Fit::Wait]);
        assert_eq!([fit(tokens(1256), none), fit(tokens(1255), other)], [Fit::Output(256), Fit::Refused(0, "tokens")]);
        assert_eq!(
            [fit(dollars(6_000_000), none), fit(dollars(999_999), none)],
            [Fit::Output(500), Fit::Refused(0, "cost_usd")]
        );
    }
}
