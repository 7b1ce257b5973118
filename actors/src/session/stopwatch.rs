//! A pass's time. It runs while at least one call that counts is under way.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};

use crate::sync::lock;

/// A running stopwatch is looked at this often.
const TICK: Duration = Duration::from_secs(1);

/// A longer gap between two looks means that the process was stopped, which is not the pass's doing.
const LONGEST_GAP: Duration = Duration::from_secs(2);

pub(crate) struct Stopwatch {
    state: Mutex<State>,
    started: Notify,
}

struct State {
    left: Duration,
    calls: usize,
    since: Instant,
}

/// Keeps a stopwatch running.
pub(crate) struct Running(Arc<Stopwatch>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.update(|state| state.calls -= 1);
    }
}

impl Stopwatch {
    pub(crate) fn new(left: Duration) -> Arc<Self> {
        Arc::new(Self { state: Mutex::new(State { left, calls: 0, since: Instant::now() }), started: Notify::new() })
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let now = Instant::now();
        if state.calls > 0 {
            state.left = state.left.saturating_sub(LONGEST_GAP.min(now - state.since));
        }
        state.since = now;
        change(&mut state)
    }

    pub(crate) fn left(&self) -> Duration {
        self.update(|state| state.left)
    }

    /// Charges for computing. Calls that ran at the same time are not charged again.
    pub(crate) fn lower_to(&self, left: Duration) {
        self.update(|state| state.left = state.left.min(left));
    }

    pub(crate) fn run(self: &Arc<Self>) -> Running {
        self.update(|state| state.calls += 1);
        self.started.notify_waiters();
        Running(self.clone())
    }

    /// Resolves when it runs with no time left.
    pub(crate) async fn expired(&self) {
        loop {
            let started = self.started.notified();
            match self.update(|state| (state.calls, state.left)) {
                (0, _) => started.await,
                (_, Duration::ZERO) => return,
                (_, left) => tokio::time::sleep(left.min(TICK)).await,
            }
        }
    }
}
