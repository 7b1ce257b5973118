//! All the state of one run.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use rhizo_actors::ports::{Engine, Model};
use rhizo_schemas::{ApprovalId, Digest, RosterNode, SecretKey, TaskId};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{
    Sim, Violation,
    bursts::Bursts,
    dice::{Dice, FaultId, Luck, Site},
    history::{Seen, What},
    hostile::Hostile,
    machine::Machine,
    network::Network,
    patience::Patience,
    replay::Replay,
    state::States,
};

pub(crate) struct World {
    pub(crate) sim: Sim,
    pub(crate) seed: u64,
    pub(crate) owner: SecretKey,
    pub(crate) dice: Dice,
    pub(crate) bursts: Bursts,
    pub(crate) patience: Patience,
    pub(crate) replay: Option<Replay>,
    /// Cancelled when the run has left its recording, and so cannot go on.
    pub(crate) cut_short: CancellationToken,
    pub(crate) states: Mutex<States>,
    pub(crate) machines: Vec<Machine>,
    pub(crate) network: Network,
    pub(crate) hostile: Option<Hostile>,
    pub(crate) engine: Option<Arc<dyn Engine>>,
    pub(crate) used: Mutex<Used>,
    pub(crate) roster: Mutex<Vec<RosterNode>>,
    pub(crate) born: Instant,
    /// When the mesh was ready and the scenario's time began. Nothing is recorded before.
    pub(crate) began: Mutex<Option<Instant>>,
    pub(crate) history: Mutex<Vec<Seen>>,
}

impl World {
    pub(crate) fn key(&self, name: &str) -> SecretKey {
        key(self.seed, name)
    }

    /// The first node that hosts this agent.
    pub(crate) fn home_of(&self, agent: &str) -> usize {
        self.machines.iter().position(|machine| machine.hosts.contains(agent)).unwrap_or(0)
    }

    /// The scenario's time.
    pub(crate) fn now(&self) -> Duration {
        lock(&self.began).map_or(Duration::ZERO, |began| began.elapsed())
    }

    pub(crate) fn see(&self, node: Option<usize>, what: What) {
        let has_begun = lock(&self.began).is_some();
        if has_begun || matches!(what, What::Broken(_)) {
            lock(&self.history).push(Seen { at: self.now(), node, what });
        }
    }

    pub(crate) fn fired(&self, id: FaultId, node: Option<usize>, how: String) {
        self.see(node, What::Fault(id, how));
    }

    /// How long something outside the mesh takes. In a replay that is fixed, so that only a fault changes an order.
    pub(crate) fn latency(&self, node: usize, shortest: Duration, longest: Duration) -> Duration {
        if self.replay.is_some() { shortest } else { self.dice.luck(Site::Node(node)).span(shortest, longest) }
    }

    /// Whether any fault has struck so far.
    pub(crate) fn has_met_a_fault(&self) -> bool {
        lock(&self.history).iter().any(|seen| matches!(seen.what, What::Fault(..)))
    }

    /// Notes for the summary that the simulator has made something up.
    pub(crate) fn stands_in_for(&self, what: impl Into<String>) {
        lock(&self.used).stand_ins.insert(what.into());
    }

    /// Rolls for a fault, and records it if it strikes.
    pub(crate) fn strikes(
        &self,
        kind: crate::FaultKind,
        site: Site,
        node: usize,
        how: impl FnOnce() -> String,
    ) -> Option<Luck> {
        let (id, luck) = self.dice.roll(kind, site)?;
        self.fired(id, Some(node), how());
        Some(luck)
    }

    pub(crate) fn broken(&self, node: Option<usize>, invariant: &str, detail: String) {
        self.see(node, What::Broken(Violation::new(invariant, detail)));
    }

    /// Has the owner's node sign the changed roster.
    pub(crate) async fn change_roster(&self, change: impl FnOnce(&mut Vec<RosterNode>)) {
        change(&mut lock(&self.roster));
        let signing = self.machines[0].persist(|node| {
            let mut roster = lock(&self.roster).clone();
            // Of two rosters around a restore, the owner keeps the stricter.
            if self.machines[0].restores() > 0 {
                let known = self.machines[0].records().nodes().unwrap_or_default();
                roster.retain(|wanted| !known.iter().any(|node| node.revoked && node.name == wanted.name.as_str()));
            }
            async move { node.set_roster(roster).await }
        });
        if let Err(error) = signing.await {
            self.broken(Some(0), crate::invariants::RUNTIME, format!("the roster was refused: {error}"));
        }
    }
}

pub(crate) fn key(seed: u64, name: &str) -> SecretKey {
    SecretKey::from_seed(*Digest::of(&[&seed.to_le_bytes(), name.as_bytes()]).as_bytes())
}

/// A run has one thread. The locks are there because the ports must be `Sync`.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How far a run's stubs and stand-ins have come.
#[derive(Default)]
pub(crate) struct Used {
    pub(crate) turns: BTreeSet<(String, usize)>,
    /// How many responses the conversation of each task had before that task.
    pub(crate) earlier_turns: BTreeMap<TaskId, usize>,
    /// Each agent's model of the user's own.
    pub(crate) models: BTreeMap<String, Arc<dyn Model>>,
    pub(crate) stand_ins: BTreeSet<String>,
    /// How many tasks the stand-ins of models have delegated.
    pub(crate) delegated: usize,
    /// When the person gets to each request that they are late for. `None` means never.
    pub(crate) put_off: BTreeMap<ApprovalId, Option<Instant>>,
    /// The outages of models that are under way.
    pub(crate) outages: u32,
    /// For each tool, the step that each idempotency key got.
    pub(crate) calls: BTreeMap<String, BTreeMap<String, usize>>,
    /// What each background process that is about to start will end with.
    pub(crate) background: BTreeMap<String, serde_json::Value>,
    /// The commands that the person has allowed always, with the node of each.
    pub(crate) rules: BTreeSet<(usize, String)>,
}
