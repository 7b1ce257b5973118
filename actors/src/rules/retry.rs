//! When a failed model request is tried again, and with which of an agent's models.
//!
//! This is exponential backoff with jitter, at two levels. A session's [`Retries`] count its own failures, and a
//! provider's [`Outage`] holds back every session there, so that a fleet probes a sick provider one request at a time.

use std::{collections::BTreeMap, time::Duration};

use rhizo_schemas::{Timestamp, fleet::Span};
use serde::{Deserialize, Serialize};

use crate::ports::ModelError;

pub(crate) const DEFAULT_RETRY_FOR: Duration = Duration::from_secs(30 * 60);

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

/// After an outage's wait, sessions return this far apart until one of them is answered.
const STAGGER: Duration = Duration::from_millis(500);

/// An outage whose wait ended so long ago, with no failure since, is over.
const OUTAGE_MEMORY: Duration = Duration::from_secs(60);

/// After so many failures in a row, a fallback is better than another wait.
const FAILURES_BEFORE_FALLBACK: u32 = 3;

/// Failures that the provider may have billed. Half an hour of them would be dear.
const MAX_BILLED_FAILURES: u32 = 10;

/// An endpoint that has never answered is more likely mistyped than down, so it is tried only for so long.
const UNKNOWN_ENDPOINT_PATIENCE: Duration = Duration::from_secs(1);

/// A time to wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pause {
    pub(crate) from: Timestamp,
    pub(crate) until: Timestamp,
}

impl Pause {
    pub(crate) fn new(from: Timestamp, length: Duration) -> Self {
        Self { from, until: from + length }
    }

    /// A pause that seems not to have begun is from before the clock was set back, and is over.
    fn left(self, now: Timestamp) -> Duration {
        if now < self.from { Duration::ZERO } else { self.until.since(now) }
    }
}

/// `luck` spreads the sessions that failed together over the last quarter of the wait.
fn backoff(failures: u32, luck: u8) -> Duration {
    let doubled = FIRST_BACKOFF * (1 << failures.saturating_sub(1).min(16));
    doubled.min(LONGEST_BACKOFF).mul_f64(1.0 - f64::from(luck) / 1024.0)
}

/// A request that failed.
pub(crate) struct Failed<'a> {
    pub(crate) model: &'a str,
    pub(crate) error: &'a ModelError,
    pub(crate) at: Timestamp,
    pub(crate) took: Duration,
    /// Whether anything has ever answered at its endpoint.
    pub(crate) is_endpoint_known: bool,
    pub(crate) luck: u8,
}

impl Failed<'_> {
    fn hint(&self) -> Duration {
        self.error.retry_after.unwrap_or_default()
    }

    fn is_at_unknown_endpoint(&self) -> bool {
        self.error.unreachable && !self.is_endpoint_known
    }

    /// Whether other requests would fail too. A spoilt response says nothing about them.
    pub(crate) fn is_outage(&self) -> bool {
        let is_refusal = !self.error.accepted || self.error.retry_after.is_some();
        // Nobody would wait so long, and meanwhile the user may mend the cause. So each task finds out for itself.
        let is_worth_waiting = self.hint() <= DEFAULT_RETRY_FOR;
        self.error.temporary && is_refusal && is_worth_waiting && !self.is_at_unknown_endpoint()
    }
}

/// The trouble at one provider.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Outage {
    /// In a row. Requests that were under way together count once.
    pub(crate) failures: u32,
    /// The model that failed last, and why.
    pub(crate) model: String,
    reason: String,
    backoff: Pause,
    /// What the provider itself asked for, which no other request's success ends.
    hint: Pause,
    turn: Pause,
}

impl Outage {
    /// `failures_then` is the count from when the request was sent.
    pub(crate) fn fail(&mut self, failed: &Failed<'_>, failures_then: u32) {
        if self.failures <= failures_then {
            self.failures += 1;
            self.backoff = Pause::new(failed.at, backoff(self.failures, failed.luck));
        }
        if failed.hint() > self.hint.left(failed.at) {
            self.hint = Pause::new(failed.at, failed.hint());
        }
        failed.model.clone_into(&mut self.model);
        self.reason.clone_from(&failed.error.message);
    }

    pub(crate) fn succeed(&mut self) {
        self.failures = 0;
        self.backoff = Pause::default();
        self.turn = Pause::default();
    }

    /// Lets one session through, and has the next wait a little.
    pub(crate) fn take_turn(&mut self, now: Timestamp) {
        self.turn = Pause::new(now, STAGGER);
    }

    /// How long the provider is still to be left alone.
    pub(crate) fn left(&self, now: Timestamp) -> Duration {
        self.backoff.left(now).max(self.hint.left(now))
    }

    pub(crate) fn is_over(&self, now: Timestamp) -> bool {
        let is_forgotten = now.since(self.backoff.until.max(self.hint.until)) > OUTAGE_MEMORY;
        self.left(now).is_zero() && (self.failures == 0 || is_forgotten)
    }
}

/// One session's failures at one model, since its last response.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Failures {
    count: u32,
    billed: u32,
    /// Spent on them so far, with their backoff.
    took: Duration,
    is_lasting: bool,
    /// The model answers, but not usefully. The task does not go back to it.
    is_unfit: bool,
    pause: Pause,
    reason: String,
}

/// Where a session stands with its models. It is stored, so that a restart goes on from there.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Retries {
    /// The model in use, unless that is the agent's first.
    pub(crate) fallback: Option<String>,
    /// Since the last response. Only time that the node has run counts, so that a closed laptop uses none.
    pub(crate) waited: Duration,
    /// Whether an endpoint has ever answered this session, if only to refuse it.
    pub(crate) has_reached: bool,
    failures: BTreeMap<String, Failures>,
}

/// One of an agent's models, with the outage that holds it back.
pub(crate) struct Candidate<'a> {
    pub(crate) name: &'a str,
    pub(crate) outage: Option<&'a Outage>,
}

/// What a session does next. A model is given by its place among the candidates.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Ask(usize),
    Wait {
        model: usize,
        time: Duration,
        reason: String,
    },
    /// With the end of a sentence about the agent's model.
    GiveUp(String),
}

impl Retries {
    pub(crate) fn fail(&mut self, failed: &Failed<'_>) {
        let failures = self.failures.entry(failed.model.into()).or_default();
        failures.count += 1;
        failures.billed += u32::from(failed.error.accepted);
        failures.took += failed.took;
        let is_mistyped = failed.is_at_unknown_endpoint() && failures.took > UNKNOWN_ENDPOINT_PATIENCE;
        failures.is_lasting = !failed.error.temporary || is_mistyped || failures.billed >= MAX_BILLED_FAILURES;
        let wait = backoff(failures.count, failed.luck).max(failed.hint());
        failures.pause = Pause::new(failed.at, wait);
        failures.took += wait;
        failures.reason.clone_from(&failed.error.message);
        self.waited += failed.took;
        self.has_reached |= !failed.error.unreachable;
    }

    /// For a restart, before which the user may have mended a key or a quota.
    pub(crate) fn forget_lasting(&mut self) {
        self.failures.retain(|_, failures| failures.is_unfit || !failures.is_lasting);
    }

    /// Leaves a model out until the next response or, if it `is_unfit`, for the rest of the task.
    pub(crate) fn rule_out(&mut self, model: &str, reason: &str, is_unfit: bool) {
        let failures = Failures { count: 1, is_lasting: true, is_unfit, reason: reason.into(), ..Failures::default() };
        self.failures.insert(model.into(), failures);
    }

    /// Whether a model may still be asked for this response.
    pub(crate) fn is_usable(&self, model: &str) -> bool {
        self.failures.get(model).is_none_or(|failures| !failures.is_lasting)
    }

    pub(crate) fn succeed(&mut self) {
        self.failures.retain(|_, failures| failures.is_unfit);
        self.waited = Duration::ZERO;
    }

    /// The place of the model in use.
    pub(crate) fn current<'a>(&self, mut names: impl Iterator<Item = &'a str>) -> usize {
        names.position(|name| Some(name) == self.fallback.as_deref()).unwrap_or(0)
    }

    /// `retry_for` bounds all the waiting for one response, and so does the task's `deadline`.
    pub(crate) fn next(
        &self,
        models: &[Candidate<'_>],
        now: Timestamp,
        retry_for: Duration,
        deadline: Timestamp,
    ) -> Next {
        let current = self.current(models.iter().map(|model| model.name));
        let in_turn = (current..models.len()).chain(0..current);
        let usable: Vec<usize> = in_turn.filter(|place| self.is_usable(models[*place].name)).collect();
        let Some(&soonest) = usable.iter().min_by_key(|place| self.wait_for(&models[**place], now)) else {
            return Next::GiveUp(self.account(models, ""));
        };
        let patience = retry_for.saturating_sub(self.waited);
        let wait = self.wait_for(&models[current], now);
        let stays = usable.contains(&current)
            && self.failures_of(&models[current]) < FAILURES_BEFORE_FALLBACK
            && wait <= LONGEST_BACKOFF.min(patience).min(deadline.since(now));
        let model = if stays { current } else { soonest };
        let time = self.wait_for(&models[model], now);
        if time.is_zero() {
            return Next::Ask(model);
        }
        let next_try = Span(Duration::from_secs(time.as_secs().max(1)));
        if time > patience {
            let end = format!(". Another try, in {next_try}, would pass its `retry_for` of {}", Span(retry_for));
            return Next::GiveUp(self.account(models, &end));
        }
        if now + time >= deadline {
            return Next::GiveUp(
                self.account(models, &format!(". Another try, in {next_try}, would pass the task's deadline")),
            );
        }
        Next::Wait { model, time, reason: self.reason(&models[model]).into() }
    }

    /// Why a model last failed: for this session, or else for another.
    pub(crate) fn reason<'a>(&'a self, model: &Candidate<'a>) -> &'a str {
        let own = self.failures.get(model.name).map(|failures| failures.reason.as_str());
        own.or(model.outage.map(|outage| outage.reason.as_str())).unwrap_or_default()
    }

    fn failures_of(&self, model: &Candidate<'_>) -> u32 {
        let own = self.failures.get(model.name).map_or(0, |failures| failures.count);
        own.max(model.outage.map_or(0, |outage| outage.failures))
    }

    fn wait_for(&self, model: &Candidate<'_>, now: Timestamp) -> Duration {
        let own = self.failures.get(model.name).map(|failures| failures.pause.left(now));
        let shared = model.outage.map(|outage| outage.left(now).max(outage.turn.left(now)));
        own.max(shared).unwrap_or_default()
    }

    /// How each model failed, in its provider's words.
    fn account(&self, models: &[Candidate<'_>], end: &str) -> String {
        let mut parts = Vec::new();
        for (place, model) in models.iter().enumerate() {
            let how = match self.failures.get(model.name).map_or(0, |failures| failures.count) {
                0 => "is held back, since its provider failed for another task".into(),
                1 => "failed".into(),
                count => format!("failed {count} times"),
            };
            let subject = if place == 0 { String::new() } else { format!("its fallback `{}` ", model.name) };
            let reason = self.reason(model);
            let is_last = place + 1 == models.len() && end.is_empty();
            parts.push(format!("{subject}{how}: {}", if is_last { reason } else { reason.trim_end_matches('.') }));
        }
        parts.join("; ") + end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// A session on a clock of its own, whose models are at providers of their own.
    struct Session {
        models: Vec<&'static str>,
        retries: Retries,
        now: Timestamp,
        deadline: Timestamp,
        is_endpoint_known: bool,
    }

    impl Session {
        fn of(models: &[&'static str]) -> Self {
            let now = Timestamp::from(1_000_000);
            let deadline = now + 86_400 * SECOND;
            Self { models: models.into(), retries: Retries::default(), now, deadline, is_endpoint_known: false }
        }

        /// Every request fails. Returns the models asked, the time taken, and the last words.
        fn suffer(&mut self, error_of: impl Fn(&str) -> ModelError) -> (Vec<&'static str>, Duration, String) {
            let began = self.now;
            let mut asked = Vec::new();
            loop {
                let models: Vec<_> = self.models.iter().map(|name| Candidate { name, outage: None }).collect();
                match self.retries.next(&models, self.now, DEFAULT_RETRY_FOR, self.deadline) {
                    Next::Ask(place) => {
                        let model = self.models[place];
                        asked.push(model);
                        self.retries.fallback = Some(model.into());
                        let error = error_of(model);
                        let mut failed = failure(model, &error, self.now);
                        failed.is_endpoint_known = self.is_endpoint_known;
                        self.retries.fail(&failed);
                    }
                    Next::Wait { time, .. } => {
                        self.now = self.now + time;
                        self.retries.waited += time;
                    }
                    Next::GiveUp(words) => return (asked, self.now.since(began), words),
                }
            }
        }
    }

    fn failure<'a>(model: &'a str, error: &'a ModelError, at: Timestamp) -> Failed<'a> {
        Failed { model, error, at, took: Duration::ZERO, is_endpoint_known: true, luck: 0 }
    }

    fn busy_for(seconds: u32) -> ModelError {
        let mut error = ModelError::temporary("busy");
        error.retry_after = Some(seconds * SECOND);
        error
    }

    #[test]
    fn a_passing_failure_is_retried_for_half_an_hour_with_a_capped_backoff() {
        let (asked, took, words) = Session::of(&["a"]).suffer(|_| ModelError::temporary("busy"));
        assert_eq!((asked.len(), took.as_secs()), (65, 1771));
        assert_eq!(words, "failed 65 times: busy. Another try, in 30s, would pass its `retry_for` of 30m");
    }

    #[test]
    fn a_hint_is_obeyed_unless_it_passes_the_limit_or_the_deadline() {
        assert_eq!(Session::of(&["a"]).suffer(|_| busy_for(700)).1, 1400 * SECOND);
        assert_eq!(Session::of(&["a"]).suffer(|_| busy_for(3600)).1, Duration::ZERO);
        let mut hurried = Session::of(&["a"]);
        hurried.deadline = hurried.now + 100 * SECOND;
        let (asked, _, words) = hurried.suffer(|_| busy_for(60));
        assert!(asked.len() == 2 && words.ends_with("would pass the task's deadline"), "{words}");
    }

    #[test]
    fn a_lasting_failure_ends_at_once_and_billed_ones_after_ten() {
        let (asked, _, words) = Session::of(&["a", "b"]).suffer(|model| ModelError::permanent(format!("no {model}.")));
        assert_eq!((asked, words.as_str()), (vec!["a", "b"], "failed: no a; its fallback `b` failed: no b."));
        let mut cut = ModelError::temporary("cut");
        cut.accepted = true;
        assert_eq!(Session::of(&["a"]).suffer(|_| cut.clone()).0.len(), 10);
    }

    #[test]
    fn only_an_endpoint_that_has_answered_is_waited_for() {
        let mut refused = ModelError::temporary("connection refused");
        refused.unreachable = true;
        let mut session = Session::of(&["a"]);
        assert_eq!(session.suffer(|_| refused.clone()).1, Duration::from_millis(1500));
        session = Session::of(&["a"]);
        session.is_endpoint_known = true;
        assert_eq!(session.suffer(|_| refused.clone()).1.as_secs(), 1771);
    }

    #[test]
    fn a_fallback_is_asked_after_three_failures_or_in_place_of_a_long_wait() {
        let asked = Session::of(&["a", "b"]).suffer(|_| ModelError::temporary("busy")).0;
        assert_eq!(asked[..8], ["a", "a", "a", "b", "b", "b", "a", "b"]);
        let asked = Session::of(&["a", "b"]).suffer(|model| busy_for(if model == "a" { 3600 } else { 1000 })).0;
        assert_eq!(asked, ["a", "b", "b"]);
    }

    #[test]
    fn an_outage_counts_a_wave_once_keeps_its_hint_and_ends_with_a_clock_set_back() {
        let now = Timestamp::from(1_000_000);
        let mut outage = Outage::default();
        for _ in 0..8 {
            outage.fail(&failure("a", &ModelError::temporary("busy"), now), 0);
        }
        assert_eq!((outage.failures, outage.left(now)), (1, FIRST_BACKOFF));
        outage.fail(&failure("a", &busy_for(20), now), 0);
        outage.succeed();
        assert!(outage.left(now) == 20 * SECOND && !outage.is_over(now));
        assert!(outage.is_over(now + 20 * SECOND) && outage.is_over(Timestamp::from(5)));
    }
}
