//! Finds a few of a run's faults that are enough to break the same invariant.

use std::collections::BTreeSet;

use crate::{
    Run, Sim,
    bursts::Scout,
    dice::FaultId,
    play::{Faults, play},
};

/// Shrinking is a courtesy, so it is bounded.
const MAX_TRIES: u32 = 300;

pub(crate) fn shrink(sim: &Sim, scout: &Scout, failing: Run) -> Run {
    let mut shrinker = Shrinker { sim, scout, best: failing, tries: 0 };
    // Whole bursts and whole kinds first: that removes the most, and disturbs the rest the least.
    for burst in BTreeSet::from_iter(shrinker.best.drawn_faults().map(|fault| fault.burst)) {
        shrinker.try_without(|_, fault| fault.burst == burst);
    }
    for kind in BTreeSet::from_iter(shrinker.best.faults()) {
        shrinker.try_without(|_, fault| fault.kind == kind);
    }
    let mut size = shrinker.count().div_ceil(2);
    while size > 0 && shrinker.tries < MAX_TRIES {
        let mut end = shrinker.count();
        let mut gained = false;
        while end > 0 {
            // From the last to the first, since taking a fault away moves only those after it.
            let start = end.saturating_sub(size);
            gained |= shrinker.try_without(|place, _| (start..end).contains(&place));
            end = start.min(shrinker.count());
        }
        size = if size == 1 && gained { 1 } else { size / 2 };
    }
    shrinker.best
}

struct Shrinker<'a> {
    sim: &'a Sim,
    scout: &'a Scout,
    best: Run,
    tries: u32,
}

impl Shrinker<'_> {
    fn count(&self) -> usize {
        self.best.drawn_faults().count()
    }

    /// Plays the seed without some faults, and keeps that run if it still fails in the same way.
    fn try_without(&mut self, drop: impl Fn(usize, &FaultId) -> bool) -> bool {
        let kept: BTreeSet<FaultId> =
            self.best.drawn_faults().enumerate().filter(|(place, id)| !drop(*place, id)).map(|(_, id)| id).collect();
        if kept.len() == self.count() || self.tries == MAX_TRIES {
            return false;
        }
        self.tries += 1;
        let invariant = |run: &Run| run.violation().map(|violation| violation.invariant.clone());
        let smaller = play(self.sim, self.best.seed(), Faults::Only(self.scout, &kept))
            .ok()
            .filter(|run| invariant(run) == invariant(&self.best));
        smaller.map(|run| self.best = run).is_some()
    }
}
