//! What a range of seeds did, and how much of the fleet that has tested.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use rhizo_schemas::{ErrorCode, Outcome};

use crate::{Failure, FaultKind, Run, Sim, effect::has_effects, sim::is_own};

const MAX_LISTED_SEEDS: usize = 20;

/// What a range of seeds did. `Display` gives its summary.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Sweep {
    /// How many were run.
    pub seeds: u64,
    /// In order of seed.
    pub failures: Vec<Failure>,
    /// The names of what had to happen [sometimes](Sim::sometimes), and happened in no seed.
    pub never: Vec<String>,
    /// How many seeds went beyond a recording, and so tested only what came before that.
    pub not_covered: u64,
    /// How many of the operator's tasks had each outcome, over all seeds.
    pub outcomes: BTreeMap<Outcome, u64>,
    /// How many of those that failed had each error, by its code.
    pub errors: BTreeMap<String, u64>,
    /// In how many seeds each tool took effect.
    pub effects: BTreeMap<String, u64>,
    /// In how many seeds each expectation was reached. An invariant that finds none of the effects that it asks for is not.
    pub expectations: BTreeMap<String, u64>,
    /// What the simulator has made up, since nothing stood for it.
    pub stand_ins: BTreeSet<String>,
    /// How often each kind of fault struck.
    pub faults: BTreeMap<FaultKind, u64>,
    /// A hash of every run's trace.
    pub trace_hash: String,
}

impl Sweep {
    /// One of no seeds, which lists all that seeds should reach.
    pub(crate) fn new(sim: &Sim) -> Self {
        let tools = sim.outline.tools.keys().chain(sim.tools.keys());
        let writers = tools.filter(|name| sim.operations.get(*name).is_some_and(|access| has_effects(name, *access)));
        Self {
            effects: writers.map(|name| (name.clone(), 0)).collect(),
            expectations: sim.expectations.iter().map(|expectation| (expectation.name.clone(), 0)).collect(),
            ..Self::default()
        }
    }

    /// Whether no seed failed, and all that had to happen in some seed did.
    pub fn passed(&self) -> bool {
        self.failures.is_empty() && self.never.is_empty()
    }

    pub(crate) fn count(&mut self, sim: &Sim, run: &Run) {
        self.seeds += 1;
        self.failures.extend(Failure::of(run));
        self.not_covered += u64::from(run.not_covered().is_some());
        self.stand_ins.extend(run.stand_ins.iter().cloned());
        for kind in run.faults() {
            *self.faults.entry(kind).or_default() += 1;
        }
        for answer in run.tasks() {
            let outcome = answer.as_ref().map_or(Outcome::Undeliverable, |report| report.outcome);
            *self.outcomes.entry(outcome).or_default() += 1;
            if let (Outcome::Failed, Ok(report)) = (outcome, answer) {
                let code = report.error.as_ref().map_or(ErrorCode::TaskFailed, |error| error.code);
                *self.errors.entry(code.to_string()).or_default() += 1;
            }
        }
        let tools: BTreeSet<String> = run.all_effects().map(|effect| effect.operation).collect();
        for tool in tools.into_iter().filter(|tool| !is_own(tool)) {
            *self.effects.entry(tool).or_default() += 1;
        }
        let reached = sim.expectations.iter().zip(&run.reached).filter(|(_, is_reached)| **is_reached);
        for name in BTreeSet::from_iter(reached.map(|(expectation, _)| &expectation.name)) {
            *self.expectations.entry(name.clone()).or_default() += 1;
        }
    }

    fn how_often(&self, seeds: u64) -> String {
        match seeds {
            0 => "NEVER".into(),
            _ if 4 * seeds < self.seeds => format!("in {seeds} of {}, RARELY", self.seeds),
            _ => format!("in {seeds} of {}", self.seeds),
        }
    }

    fn verdict(&self) -> String {
        let seeds = format!("{} seed{}", self.seeds, if self.seeds == 1 { "" } else { "s" });
        if !self.failures.is_empty() {
            let listed = list(self.failures.iter().take(MAX_LISTED_SEEDS).map(|failure| failure.seed.to_string()));
            let more = if self.failures.len() > MAX_LISTED_SEEDS { ", …" } else { "" };
            format!("{} of {seeds} failed: {listed}{more}", self.failures.len())
        } else if !self.never.is_empty() {
            format!("Failed, since none of {seeds} reached {}", list(self.never.iter().map(|name| format!("{name:?}"))))
        } else {
            format!("{seeds} passed")
        }
    }
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let errors = list(self.errors.iter().map(|(code, count)| format!("{code} {count}")));
        let ended = |(outcome, count): (&Outcome, &u64)| match outcome {
            Outcome::Failed => format!("{count} failed ({errors})"),
            Outcome::Completed if 4 * count < self.outcomes.values().sum() => format!("{count} completed (RARELY)"),
            _ => format!("{count} {outcome}"),
        };
        if !self.outcomes.is_empty() {
            let none = if self.outcomes.contains_key(&Outcome::Completed) { "" } else { "NONE completed, " };
            writeln!(f, "Tasks: {none}{}", list(self.outcomes.iter().map(ended)))?;
        }
        let effects = self.effects.iter().map(|(name, seeds)| (format!("effect {name}"), seeds));
        let expectations = self.expectations.iter().map(|(name, seeds)| (format!("{name:?}"), seeds));
        let reached: Vec<_> = effects.chain(expectations).collect();
        let width = reached.iter().map(|(name, _)| name.chars().count()).max();
        if let Some(width) = width {
            writeln!(f, "Reached:")?;
            for (name, seeds) in reached {
                writeln!(f, "  {name:width$}  {}", self.how_often(*seeds))?;
            }
        }
        if self.not_covered > 0 {
            let Self { not_covered, seeds, .. } = self;
            writeln!(f, "Not covered: in {not_covered} of {seeds}, a fault led beyond the recording")?;
        }
        if !self.stand_ins.is_empty() {
            writeln!(f, "Stand-ins: {}", list(self.stand_ins.iter().cloned()))?;
        }
        let faults = list(self.faults.iter().map(|(kind, times)| format!("{kind} {times}")));
        writeln!(f, "Faults: {}", if faults.is_empty() { "none drawn" } else { &faults })?;
        write!(f, "Trace hash: {}\n{}", self.trace_hash, self.verdict())
    }
}
