//! A finished run: what happened, and whether it should have.

use std::{
    collections::BTreeMap,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use rhizo_schemas::{Digest, Error, TaskId, TaskReport, fleet::Access};
use serde_json::Value;

use crate::{
    FaultKind,
    dice::{FaultId, Site},
    history::{Seen, What},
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

/// One execution of a tool that needs a `write` grant. It happened, whatever its caller was told.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Effect {
    /// The tool.
    pub operation: String,
    /// Its input.
    pub input: Value,
    /// Its idempotency key. A replay-safe tool can be executed twice under one.
    pub key: String,
    /// Who called it.
    pub agent: String,
    /// For which task.
    pub task: TaskId,
    /// When, from the start of the run.
    pub at: Duration,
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
        }
    }

    pub(crate) fn broken_invariant(&self, world: &World) -> Option<Violation> {
        world.sim.invariants.iter().find_map(|(name, holds)| {
            let verdict = catch_unwind(AssertUnwindSafe(|| holds(self)))
                .unwrap_or_else(|panic| Err(rhizo_actors::panic_message(&*panic)));
            verdict.err().map(|detail| Violation::new(name, detail))
        })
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

    /// Every execution of this tool, in order. One that only reads has none.
    pub fn effects(&self, operation: &str) -> Vec<Effect> {
        let effects = self.history.iter().filter_map(|seen| match &seen.what {
            What::Called(call) if call.operation == operation && call.access == Access::Write => {
                Some((call.clone(), seen.at))
            }
            _ => None,
        });
        effects
            .map(|(call, at)| Effect {
                operation: call.operation,
                input: call.input,
                key: call.key,
                agent: call.agent,
                task: call.task,
                at,
            })
            .collect()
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
