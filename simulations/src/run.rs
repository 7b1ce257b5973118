//! A finished run: what happened, and whether it should have.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::{Arc, Mutex},
};

use rhizo_schemas::{Digest, Error, TaskReport, fleet::Access, text::suggest};

use crate::{
    Effect, FaultKind,
    dice::{FaultId, Site},
    effect::is_effect,
    history::{Seen, What},
    invariants::DETERMINISTIC,
    state::{self, States},
    timeline,
    world::{World, lock},
};

/// A broken invariant.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// Its name, such as `G2 once`.
    pub invariant: String,
    /// How it broke.
    pub detail: String,
}

impl Violation {
    pub(crate) fn new(invariant: &str, detail: String) -> Self {
        Self { invariant: invariant.into(), detail }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.invariant, self.detail)
    }
}

/// What one seed did.
#[derive(Clone, Debug)]
pub struct Run {
    seed: u64,
    pub(crate) nodes: Vec<String>,
    pub(crate) history: Vec<Seen>,
    answers: Vec<Result<TaskReport, Error>>,
    hash: Digest,
    pub(crate) violation: Option<Violation>,
    /// Whether the history ends at the entry that broke a guarantee.
    pub(crate) was_cut: bool,
    /// Whether it has reached each of the user's expectations, as far as they were judged.
    pub(crate) reached: Vec<bool>,
    pub(crate) stand_ins: BTreeSet<String>,
    states: Arc<States>,
    operations: Arc<BTreeMap<String, Access>>,
    /// The tools whose effects the expectation judged last has asked for, each with whether it has any.
    found_effects: Arc<Mutex<BTreeMap<String, bool>>>,
}

impl Run {
    /// What a world has seen, as yet unjudged.
    pub(crate) fn of(world: &World) -> Self {
        let history = std::mem::take(&mut *lock(&world.history));
        let mut answers = BTreeMap::new();
        for seen in &history {
            if let What::Answered { number, answer } = &seen.what {
                answers.entry(*number).or_insert_with(|| answer.clone());
            }
        }
        let nodes = world.machines.iter().map(|machine| machine.name.clone()).collect();
        let hash = hash(world, &history);
        Self {
            seed: world.seed,
            nodes,
            history,
            answers: answers.into_values().collect(),
            hash,
            violation: None,
            was_cut: false,
            reached: Vec::new(),
            stand_ins: std::mem::take(&mut lock(&world.used).stand_ins),
            states: Arc::new(std::mem::take(&mut *lock(&world.states))),
            operations: world.sim.operations.clone(),
            found_effects: Arc::default(),
        }
    }

    /// Runs an invariant, and says whether it had anything to judge: it has found an effect, or asked for none.
    pub(crate) fn finds_effects(&self, invariant: impl FnOnce() -> Result<(), String>) -> Result<bool, String> {
        invariant()?;
        let found = std::mem::take(&mut *lock(&self.found_effects));
        Ok(found.is_empty() || found.into_values().any(|has_any| has_any))
    }

    /// Forgets which effects the last expectation has looked at.
    pub(crate) fn begin_expectation(&self) {
        lock(&self.found_effects).clear();
    }

    /// Notes the effects that a script looks at: those that its source names.
    pub(crate) fn note_effects_named_in(&self, source: &str) {
        let named = self.all_effects().filter(|effect| source.contains(&effect.operation));
        let mut tools: BTreeSet<String> = named.map(|effect| effect.operation).collect();
        if tools.is_empty() && (source.contains("effects") || source.contains("state")) {
            tools = self.all_effects().map(|effect| effect.operation).collect();
        }
        lock(&self.found_effects).extend(tools.into_iter().map(|tool| (tool, true)));
    }

    /// The tools whose effects the expectation that has failed was looking at.
    pub(crate) fn offending_tools(&self) -> BTreeSet<String> {
        lock(&self.found_effects).keys().cloned().collect()
    }

    /// This run as a failure that ends where it departs from the first run of its seed, if it does.
    pub(crate) fn unless_same_as(mut self, first: &Self) -> Option<Self> {
        if self.hash == first.hash {
            return None;
        }
        let (place, difference) = timeline::first_difference(first, &self);
        let advice = "Something reads the real clock, draws its own randomness, follows a hash map's order, or keeps state \
                      from one run to the next. Use `cx.now()`, `cx.random()`, a `BTreeMap` or `Sim::state`";
        self.violation = Some(Violation::new(DETERMINISTIC, format!("{difference}\n{advice}")));
        self.history.truncate(place + 1);
        self.was_cut = true;
        Some(self)
    }

    /// Its seed.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The first invariant that it broke.
    pub fn violation(&self) -> Option<&Violation> {
        self.violation.as_ref()
    }

    /// For each of the operator's tasks, in order: its report, or why it was refused.
    pub fn tasks(&self) -> &[Result<TaskReport, Error>] {
        &self.answers
    }

    /// What the run met that its recording lacks, if a fault led it that far. It has ended there.
    pub fn not_covered(&self) -> Option<&str> {
        if let What::NotCovered(what) = &self.history.last()?.what { Some(what) } else { None }
    }

    /// Every [`Effect`] of this tool, in order. One that only reads has none.
    ///
    /// # Panics
    /// If the simulation has no such tool. In an invariant, that fails the run.
    #[track_caller]
    pub fn effects(&self, operation: &str) -> Vec<Effect> {
        let known = self.operations.keys().map(String::as_str);
        assert!(
            self.operations.contains_key(operation),
            "there is no tool `{operation}`; {}",
            suggest(operation, known)
        );
        let effects: Vec<Effect> = self.all_effects().filter(|effect| effect.operation == operation).collect();
        lock(&self.found_effects).insert(operation.into(), !effects.is_empty());
        effects
    }

    pub(crate) fn all_effects(&self) -> impl Iterator<Item = Effect> {
        self.history.iter().filter_map(|seen| match &seen.what {
            What::Called(call) if is_effect(call) => Some(Effect::new(call, seen.at)),
            _ => None,
        })
    }

    /// The [state](crate::Sim::state) of this type, as the run's fakes have left it. That of scripts is a [`Value`](serde_json::Value).
    ///
    /// # Panics
    /// If the simulation has no such state. In an invariant, that fails the run.
    #[track_caller]
    pub fn state<S: 'static>(&self) -> &S {
        match self.states.get() {
            Some(state) => state,
            None => panic!("{}", state::missing::<S>()),
        }
    }

    /// The kind of each fault that struck, in order.
    pub fn faults(&self) -> Vec<FaultKind> {
        self.fault_ids().map(|id| id.kind).collect()
    }

    /// The faults that the seed drew. Scripted ones belong to the scenario, and are never taken away.
    pub(crate) fn drawn_faults(&self) -> impl Iterator<Item = FaultId> {
        self.fault_ids().filter(|id| id.site != Site::Script)
    }

    fn fault_ids(&self) -> impl Iterator<Item = FaultId> {
        self.history.iter().filter_map(|seen| if let What::Fault(id, _) = seen.what { Some(id) } else { None })
    }

    /// A hash of all that happened. One seed always gives the same, on one release of Rhizo.
    pub fn trace_hash(&self) -> String {
        self.hash.to_string()
    }

    /// What happened, a line each.
    pub fn timeline(&self) -> String {
        timeline::text(self)
    }

    /// The run's timeline as a Mermaid sequence diagram.
    pub fn mermaid(&self) -> String {
        timeline::mermaid(self)
    }
}

/// Covers what the simulator saw, down to each frame's bytes, and every node's own event log.
fn hash(world: &World, history: &[Seen]) -> Digest {
    let logs = world
        .machines
        .iter()
        .map(|machine| machine.records().events_digest().map(|digest| digest.to_string()).unwrap_or_default());
    Digest::of(&[format!("{history:?}").as_bytes(), logs.collect::<String>().as_bytes()])
}
