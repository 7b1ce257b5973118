//! Tasks that a mesh sends by itself.

use std::time::Duration;

use rhizo_ledger::{
    ScheduledTask,
    rules::{json, timing::Timing},
};
use rhizo_schemas::{Error, ErrorCode, Name, TaskOptions, Timestamp, fleet::Dollars};
use serde::Serialize;
use serde_json::Value;

use super::Flaw;

/// A task that the operator sends on a timetable. Each occurrence runs once, whatever crashes.
///
/// ```
/// use std::time::Duration;
///
/// use rhizo::{Agent, Fleet, Schedule};
///
/// let auditor = Agent::handler("auditor", async |_, books: String| Ok(format!("{books}: fine")));
/// let nightly = Schedule::cron("nightly", "0 3 * * *", "Europe/Berlin").task("auditor", "the day's books");
/// let spot = Schedule::every("spot", Duration::from_secs(6 * 60 * 60)).task("auditor", "a sample");
/// let fleet = Fleet::new().agent(auditor).schedule(nightly).schedule(spot.budget_usd(0.50));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Schedule {
    pub(crate) name: String,
    /// The error has the key that is wrong.
    timing: Result<Timing, (&'static str, String)>,
    to: Option<String>,
    input: Result<Value, Error>,
    options: TaskOptions,
    overlaps: bool,
    catches_up: bool,
    pub(super) until: Option<Timestamp>,
}

impl Schedule {
    /// Runs at the times of a cron expression, in a time zone such as `Europe/Berlin` or `UTC`.
    ///
    /// A time of day that the clocks skip runs right after the gap, and one that they repeat runs the first time.
    pub fn cron(name: impl Into<String>, expression: &str, time_zone: &str) -> Self {
        Self::new(name.into(), Timing::cron(expression, Some(time_zone)))
    }

    /// Like [`cron`](Self::cron), in this machine's time zone.
    pub fn local_cron(name: impl Into<String>, expression: &str) -> Self {
        Self::new(name.into(), Timing::cron(expression, None))
    }

    /// Runs at this interval, of a second or more, counted from when the mesh first has the schedule.
    pub fn every(name: impl Into<String>, interval: Duration) -> Self {
        Self::new(name.into(), Timing::every(interval))
    }

    fn new(name: String, timing: Result<Timing, (&'static str, String)>) -> Self {
        let options = TaskOptions::default();
        Self { name, timing, to: None, input: Ok(Value::Null), options, overlaps: false, catches_up: true, until: None }
    }

    /// Says who gets each run's task, and its input.
    pub fn task(self, to: impl Into<String>, input: impl Serialize) -> Self {
        Self { to: Some(to.into()), input: json::to_value(&input, ErrorCode::InvalidInput), ..self }
    }

    /// The longest that a run may take, within the fleet's `timeout`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// The most that a run may spend, as in [`Delegation::budget_usd`](crate::Delegation::budget_usd).
    pub fn budget_usd(mut self, dollars: f64) -> Self {
        self.options.mail.nano_usd = Some(Dollars(dollars).nano());
        self
    }

    /// Whether a run starts while the last is still open. Default: no, that occurrence is skipped.
    pub fn overlap(self, overlaps: bool) -> Self {
        Self { overlaps, ..self }
    }

    /// Whether the runs that were missed while the mesh was down become one run. Default: yes.
    pub fn catch_up(self, catches_up: bool) -> Self {
        Self { catches_up, ..self }
    }

    pub(super) fn flaw(&self, key: &str, message: impl Into<String>) -> Flaw {
        Flaw::at(&["schedules", &self.name, key], message)
    }

    /// The schedule as the ledger takes it, or what is wrong with it.
    pub(crate) fn settled(&self) -> Result<ScheduledTask, Flaw> {
        self.name.parse::<Name>().map_err(|error| Flaw::at(&["schedules", &self.name], error.message))?;
        Ok(ScheduledTask {
            timing: self.timing.clone().map_err(|(key, problem)| self.flaw(key, problem))?,
            to: self.to.clone().ok_or_else(|| self.flaw("to", "say which agent gets the task"))?,
            input: self.input.clone().map_err(|error| self.flaw("input", error.message))?,
            options: self.options.clone(),
            overlaps: self.overlaps,
            catches_up: self.catches_up,
            until: self.until,
        })
    }
}
