//! How long a run may go on before its open work counts as stuck.

use std::{sync::Mutex, time::Duration};

use tokio::time::{Instant, sleep_until};

use crate::{sim::MAX_SPAN, world::lock};

/// A loop of shorter sleeps is no reason to go on, or a task that polls for ever would never be found.
const LONG_TIMER: Duration = Duration::from_secs(60);
const MAX_LONG_TIMERS: u32 = 1000;

pub(crate) struct Patience(Mutex<State>);

struct State {
    /// When the last fault, cue or long timer is over.
    busy_until: Instant,
    long_timers: u32,
}

impl Patience {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(State { busy_until: Instant::now(), long_timers: 0 }))
    }

    /// Says that the simulator itself will go on doing something for this long.
    pub(crate) fn allow(&self, span: Duration) {
        let mut state = lock(&self.0);
        state.busy_until = state.busy_until.max(Instant::now() + span.min(MAX_SPAN));
    }

    /// Says that a task has set a timer or a timeout.
    pub(crate) fn allow_timer(&self, delay: Duration) {
        let due = Instant::now() + delay.min(MAX_SPAN);
        let mut state = lock(&self.0);
        if delay < LONG_TIMER || due <= state.busy_until || state.long_timers == MAX_LONG_TIMERS {
            return;
        }
        // The timers of many tasks that sleep side by side count as one.
        if due >= state.busy_until + LONG_TIMER {
            state.long_timers += 1;
        }
        state.busy_until = due;
    }

    /// Resolves once nothing has been due for as long as `settle`.
    pub(crate) async fn run_out(&self, settle: Duration) {
        loop {
            let end = lock(&self.0).busy_until + settle;
            if end <= Instant::now() {
                return;
            }
            sleep_until(end).await;
        }
    }
}
