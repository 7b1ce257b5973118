//! An extension finds the state that its last commit left, and each timer that it has set fires once.

use std::{collections::BTreeMap, time::Duration};

use rhizo_schemas::Digest;

use super::{EXTENSIONS, Verdict, require};
use crate::history::{Seen, What};

/// How late a timer may be: its node may be down, and its clock may have stepped back.
pub(crate) const TIMER_SLACK: Duration = Duration::from_secs(20 * 60);

#[derive(Default)]
pub(super) struct Extensions(BTreeMap<(Option<usize>, String), Known>);

#[derive(Default)]
struct Known {
    /// The states that it may be in. A commit that was not acknowledged may have been made.
    states: Vec<Digest>,
    /// The timers that may be set, each with its time if it must be.
    timers: BTreeMap<String, Option<Duration>>,
}

impl Extensions {
    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        let (run, is_committed) = match &seen.what {
            What::Extension(run, is_committed) => (run, *is_committed),
            What::Settled => {
                let timers =
                    self.0.iter().flat_map(|((_, name), known)| known.timers.iter().map(move |timer| (name, timer)));
                return timers.into_iter().try_for_each(|(name, (timer, due))| {
                    require(due.is_none_or(|due| seen.at < due + TIMER_SLACK), EXTENSIONS, || {
                        format!("the timer `{timer}` of `{name}` never fired")
                    })
                });
            }
            _ => return Ok(()),
        };
        let name = &run.extension;
        let known = self.0.entry((seen.node, run.extension.clone())).or_default();
        if is_committed {
            known.states = vec![run.left];
            known.timers.retain(|timer, _| run.fired.as_ref() != Some(timer));
        } else {
            require(known.states.is_empty() || known.states.contains(&run.found), EXTENSIONS, || {
                format!("`{name}` found a state that no commit had left")
            })?;
            known.states = vec![run.found, run.left];
            if let Some(timer) = &run.fired {
                require(known.timers.insert(timer.clone(), None).is_some(), EXTENSIONS, || {
                    format!("the timer `{timer}` of `{name}` fired though it was not set")
                })?;
            }
        }
        for (timer, delay) in &run.timers {
            match (delay, is_committed) {
                (None, true) => known.timers.remove(timer),
                _ => known.timers.insert(timer.clone(), delay.filter(|_| is_committed).map(|delay| seen.at + delay)),
            };
        }
        Ok(())
    }
}
