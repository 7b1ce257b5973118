//! A sleep, a timeout or a backoff ends neither early nor late, whatever has crashed meanwhile.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rhizo_actors::ports::{WaitSeen, WaitStage};
use rhizo_schemas::TaskId;

use super::{TIMERS, Verdict, require};
use crate::{
    FaultKind,
    history::{Seen, What},
};

/// Clocks count whole milliseconds.
const EARLY: Duration = Duration::from_millis(2);

/// The writer may be restarting when a timer is due.
const LATE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Timers {
    timers: BTreeMap<(TaskId, String), Timer>,
    /// The nodes whose clocks have stepped, and no longer agree with the simulator's.
    skewed: BTreeSet<Option<usize>>,
}

struct Timer {
    /// The earliest and the latest time at which the ledger can have the timer as due.
    earliest: Duration,
    latest: Option<Duration>,
    /// When a session last began to listen. One that was down or waiting for a slot hears only then.
    listening_since: Duration,
}

impl Timers {
    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        match &seen.what {
            What::Fault(id, _) if id.kind == FaultKind::ClockSkew => _ = self.skewed.insert(seen.node),
            What::Wait(WaitSeen { task, key, delay: Some(delay), stage }) if !self.skewed.contains(&seen.node) => {
                let at = seen.at;
                let due = at.saturating_add(*delay);
                let timer = self.timers.entry((*task, key.clone()));
                let timer = timer.or_insert(Timer { earliest: due, latest: None, listening_since: at });
                match stage {
                    WaitStage::Asked => {
                        timer.listening_since = at;
                        // A delay may be worked out anew, and the ledger keeps whichever it has committed first.
                        timer.earliest = timer.earliest.min(due);
                    }
                    WaitStage::Committed => _ = timer.latest.get_or_insert(due.max(timer.earliest)),
                    WaitStage::Elapsed => timer.check(*task, at)?,
                }
            }
            _ => {}
        }
        Ok(())
    }
}

impl Timer {
    fn check(&self, task: TaskId, ended: Duration) -> Verdict {
        require(ended + EARLY >= self.earliest, TIMERS, || {
            format!("a timer of task {task} ended {:?} early", self.earliest - ended)
        })?;
        let due = self.latest.unwrap_or(ended).max(self.listening_since);
        require(ended <= due + LATE, TIMERS, || format!("a timer of task {task} ended {:?} late", ended - due))
    }
}
