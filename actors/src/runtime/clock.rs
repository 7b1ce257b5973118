//! A node's time.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use rhizo_ledger::MAX_STEP_BACK;
use rhizo_schemas::Timestamp;
use tokio::time::Instant;

use crate::{ports::Clock, sync::lock};

/// The wall clock, except that over a small step back this one keeps going forward.
pub(crate) struct SteadyClock {
    wall: Arc<dyn Clock>,
    state: Mutex<State>,
}

struct State {
    /// A time, and when it was that time.
    anchor: (Timestamp, Instant),
    /// The highest that the wall clock less its uptime has been, in milliseconds. Only a step changes that difference.
    origin: i128,
    /// What the time was when it was set back, until the ledger has taken note.
    set_back_from: Option<Timestamp>,
}

impl SteadyClock {
    /// Goes on from `latest`, the time of the ledger's last commit.
    pub(crate) fn new(wall: Arc<dyn Clock>, latest: Timestamp) -> Self {
        let state =
            State { anchor: (latest, Instant::now()), origin: origin(latest, wall.uptime()), set_back_from: None };
        Self { wall, state: Mutex::new(state) }
    }

    pub(crate) fn now(&self) -> Timestamp {
        let mut state = lock(&self.state);
        let uptime = self.wall.uptime();
        let wall = self.wall.now();
        let steady = state.anchor.0 + state.anchor.1.elapsed();
        let origin = origin(wall, uptime);
        let is_set_back = state.origin - origin > MAX_STEP_BACK.as_millis().cast_signed();
        if is_set_back || origin > state.origin {
            state.origin = origin;
        }
        if is_set_back && steady.since(wall) > MAX_STEP_BACK {
            state.set_back_from = state.set_back_from.max(Some(steady));
        } else if wall <= steady {
            return steady;
        }
        state.anchor = (wall, Instant::now());
        wall
    }

    /// The time from which the clock was set back before it read `now`. Each setback is given once.
    pub(crate) fn take_setback(&self, now: Timestamp) -> Option<Timestamp> {
        let mut state = lock(&self.state);
        let is_after = now <= state.anchor.0 + state.anchor.1.elapsed();
        if is_after { state.set_back_from.take() } else { None }
    }
}

fn origin(time: Timestamp, uptime: Duration) -> i128 {
    i128::from(time.millis()) - uptime.as_millis().cast_signed()
}
