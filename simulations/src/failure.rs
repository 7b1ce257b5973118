//! A seed that has failed, and its report.

use std::fmt;

use crate::{Run, Violation, history::What, timeline};

/// A seed that broke an invariant.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The seed. It gives the same failure every time.
    pub seed: u64,
    /// What broke. Where there is a shrunk run, its detail is that run's.
    pub violation: Violation,
    /// How many faults had struck by then.
    pub faults: usize,
    /// The same seed with as few of those faults as still break it. Only a sweep's first failure has one.
    pub shrunk: Option<Run>,
}

impl Failure {
    pub(crate) fn of(run: &Run) -> Option<Self> {
        Some(Self { seed: run.seed(), violation: run.violation()?.clone(), faults: run.faults().len(), shrunk: None })
    }

    /// Has the report tell of this smaller run, from its first line on.
    pub(crate) fn shrink_to(&mut self, run: Run) {
        if let Some(violation) = run.violation() {
            self.violation = violation.clone();
        }
        self.shrunk = Some(run);
    }

    /// The faults of the shrunk run, a line each.
    pub fn shrunk_faults(&self) -> Vec<String> {
        let lines = |run: &Run| {
            run.history
                .iter()
                .filter(|seen| matches!(seen.what, What::Fault(..)))
                .filter_map(|seen| timeline::line(run, seen))
                .collect()
        };
        self.shrunk.as_ref().map(lines).unwrap_or_default()
    }

    /// The failure's whole report. `replay` is the command or the code that runs its seed again.
    pub fn report(&self, replay: &str) -> String {
        let head = format!(
            "Seed {} broke \"{}\": {}\n\nReplay it: {replay}",
            self.seed, self.violation.invariant, self.violation.detail
        );
        let Some(run) = &self.shrunk else { return head };
        let faults = match self.shrunk_faults() {
            faults if faults.is_empty() => "No fault has struck.".into(),
            faults if faults.len() == self.faults => format!("Faults:\n{}", faults.join("\n")),
            faults => format!("Faults, shrunk from {} to {}:\n{}", self.faults, faults.len(), faults.join("\n")),
        };
        format!("{head}\n\n{faults}\n\nTimeline:\n{}\n\n```mermaid\n{}\n```", run.timeline(), run.mermaid())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.report(&format!("sim.check({}..{})", self.seed, self.seed.saturating_add(1))))
    }
}
