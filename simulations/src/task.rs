//! The tasks of a simulation.

use std::time::Duration;

use rhizo_schemas::Outcome;
use serde_json::Value;

/// A task that the operator sends in a simulation.
#[derive(Clone, Debug)]
#[must_use]
pub struct SimTask {
    pub(crate) to: String,
    pub(crate) input: Value,
    pub(crate) at: Duration,
    pub(crate) timeout: Option<Duration>,
    pub(crate) session: Option<String>,
    /// What the operator does to the task, in order of time.
    pub(crate) cues: Vec<(Duration, Cue)>,
    pub(crate) count: u32,
    pub(crate) result: Option<Value>,
    pub(crate) outcomes: Option<Vec<Outcome>>,
    /// Whether the simulator has made it up.
    pub(crate) is_stand_in: bool,
}

/// The task for a fleet that was given none.
pub fn stand_in_task(to: &str) -> SimTask {
    SimTask { is_stand_in: true, ..SimTask::new(to, "Do a small job.") }
}

#[derive(Clone, Debug)]
pub(crate) enum Cue {
    Signal(String, Value),
    Cancel,
}

impl SimTask {
    /// A task for the agent `to`. It must complete in a run without random faults, and may end in any way in others.
    pub fn new(to: impl Into<String>, input: impl Into<Value>) -> Self {
        Self {
            to: to.into(),
            input: input.into(),
            at: Duration::ZERO,
            timeout: None,
            session: None,
            cues: Vec::new(),
            count: 1,
            result: None,
            outcomes: None,
            is_stand_in: false,
        }
    }

    /// Sends it at this time instead of at once.
    pub fn at(self, at: Duration) -> Self {
        Self { at, ..self }
    }

    /// Gives it a deadline.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Puts it into the keyed session of this key.
    pub fn session(self, key: impl Into<String>) -> Self {
        Self { session: Some(key.into()), ..self }
    }

    /// Sends it a signal at this time of the run, or as soon after as the task is on disk and its node is up.
    pub fn signal(self, at: Duration, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.cue(at, Cue::Signal(name.into(), value.into()))
    }

    /// Cancels it at this time of the run. Name `cancelled` among its [`outcomes`](Self::outcomes).
    pub fn cancel_at(self, at: Duration) -> Self {
        self.cue(at, Cue::Cancel)
    }

    fn cue(mut self, at: Duration, cue: Cue) -> Self {
        self.cues.push((at, cue));
        self.cues.sort_by_key(|(at, _)| *at);
        self
    }

    /// The task, as often as it is sent.
    pub(crate) fn repeated(&self) -> impl Iterator<Item = &Self> {
        std::iter::repeat_n(self, self.count as usize)
    }

    pub(crate) fn last_cue(&self) -> Duration {
        self.cues.last().map_or(self.at, |(at, _)| self.at.max(*at))
    }

    /// Sends this many such tasks.
    pub fn count(self, count: u32) -> Self {
        Self { count, ..self }
    }

    /// What it must give whenever it completes.
    pub fn result(self, result: impl Into<Value>) -> Self {
        Self { result: Some(result.into()), ..self }
    }

    /// The only outcomes that it may have, with or without faults.
    pub fn outcomes(self, outcomes: impl IntoIterator<Item = Outcome>) -> Self {
        Self { outcomes: Some(outcomes.into_iter().collect()), ..self }
    }
}
