//! Telling a model that is stuck from one that polls.
//!
//! A call counts as repeated only while nothing new happens: no call succeeds with a result that is new, and none waits.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rhizo_schemas::{Digest, text::clip};
use serde_json::Value;

use crate::ports::ToolCall;

/// A model is told after each so many repeats, and stopped at the second number.
const FAILED: (u32, u32) = (3, 10);
const UNCHANGED: (u32, u32) = (10, 30);

/// Calls that take so long, and hold one of these words, wait for something that may yet happen. A slow test does not.
const WAIT: Duration = Duration::from_secs(1);
const WAITING_WORDS: [&str; 5] = ["poll", "settimeout", "sleep", "wait", "watch"];

/// How the errors begin that no wait would mend.
const LASTING: [&str; 3] = ["Error (Denied", "Error (InvalidInput", "Error (UnknownOperation"];

/// A call that has been made again and again.
#[derive(Clone, Debug)]
pub(super) struct Repeat {
    tool: String,
    count: u32,
    /// Its latest error, if it fails.
    error: Option<String>,
    can_change_with_time: bool,
}

impl Repeat {
    fn thresholds(&self) -> (u32, u32) {
        if self.error.is_some() { FAILED } else { UNCHANGED }
    }

    pub(super) fn is_hopeless(&self) -> bool {
        self.count >= self.thresholds().1
    }

    fn summary(&self) -> String {
        let how = if self.error.is_some() { "and it failed each time" } else { "with the same result" };
        format!("made the same call of `{}` {} times, {how}", clip(&self.tool, 80), self.count)
    }

    pub(super) fn warning(&self) -> String {
        format!(
            "Note from Rhizo: you have {}. Try another way, or end with a report of what stops you. \
             If you are waiting for something, sleep for a few seconds before each look.",
            self.summary()
        )
    }

    pub(super) fn verdict(&self) -> String {
        let error = self.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
        format!("is stuck: it {}{error}", self.summary())
    }
}

#[derive(Debug, Default)]
pub(super) struct Repeats {
    /// Every call that has succeeded, with its result.
    successes: BTreeSet<Digest>,
    counts: BTreeMap<Digest, Repeat>,
    /// The calls of this round. One response that holds a call twice has made it once.
    round: BTreeSet<Digest>,
    is_slow: bool,
    has_waited: bool,
    has_news: bool,
}

impl Repeats {
    pub(super) fn round_took(&mut self, time: Duration) {
        self.is_slow = time >= WAIT;
    }

    pub(super) fn see(&mut self, call: &ToolCall, result: &str, failed: bool) {
        // Arguments that are no JSON are one mistake, however they differ.
        let arguments = serde_json::from_str::<Value>(&call.arguments).unwrap_or_default().to_string();
        let written = format!("{} {arguments}", call.name).to_lowercase();
        self.has_waited |= self.is_slow && WAITING_WORDS.iter().any(|word| written.contains(word));
        // An error's words may hold an id or a time, so only a success is told apart by them.
        let outcome = if failed { "" } else { result };
        let key = Digest::of(&[call.name.as_bytes(), arguments.as_bytes(), outcome.as_bytes()]);
        if !failed && self.successes.insert(key) {
            self.has_news = true;
        }
        if !self.round.insert(key) {
            return;
        }
        let count = self.counts.get(&key).map_or(0, |repeat| repeat.count) + 1;
        // A delegation takes time because it is work, which is done again at each try.
        let is_lasting =
            failed && (call.name == "mesh_delegate" || LASTING.iter().any(|start| result.starts_with(start)));
        let error = failed.then(|| clip(result, 500).into_owned());
        self.counts.insert(key, Repeat { tool: call.name.clone(), count, error, can_change_with_time: !is_lasting });
    }

    /// After a response's last result: the repeat that the model must hear of, if there is one.
    pub(super) fn end_round(&mut self) -> Option<Repeat> {
        let round = std::mem::take(&mut self.round);
        if std::mem::take(&mut self.has_news) {
            self.counts.retain(|key, _| round.contains(key));
            self.counts.values_mut().for_each(|repeat| repeat.count = 1);
        }
        if std::mem::take(&mut self.has_waited) {
            self.counts.retain(|_, repeat| !repeat.can_change_with_time);
        }
        let repeats = round.iter().filter_map(|key| self.counts.get(key));
        let due = repeats.filter(|repeat| repeat.is_hopeless() || repeat.count % repeat.thresholds().0 == 0);
        due.max_by_key(|repeat| repeat.is_hopeless()).cloned()
    }
}
