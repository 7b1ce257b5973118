//! Where an Agent says that it has room, so that a new job can start in the commit that admits it.

use std::sync::{Arc, Mutex};

use rhizo_ledger::commands::Worker;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use super::Env;
use crate::{fleet::Profile, sync::lock};

pub(crate) struct StartGate {
    /// One permit for each task that the agent may work on at once.
    pub(crate) slots: Arc<Semaphore>,
    state: Mutex<State>,
    /// The start permits that have yet to reach the agent.
    on_their_way: TaskTracker,
}

#[derive(Default)]
struct State {
    /// Who the agent is, while the gate is open.
    profile: Option<Arc<Profile>>,
    /// The number of the latest mail that the agent had heard of when it opened the gate.
    heard_of: i64,
    /// The number of the latest mail that was left to the agent's queue. No job overtakes it.
    queued: i64,
}

/// Leave to run a job that has started in the commit that admitted it.
pub(crate) struct StartPermit {
    pub(crate) slot: OwnedSemaphorePermit,
    pub(crate) shutdown_guard: TaskTrackerToken,
    _on_its_way: TaskTrackerToken,
}

impl StartGate {
    pub(crate) fn new() -> Arc<Self> {
        let slots = Arc::new(Semaphore::new(0));
        Arc::new(Self { slots, state: Mutex::default(), on_their_way: TaskTracker::new() })
    }

    /// Opens the gate of an agent whose queue is empty, having heard of all mail up to this number.
    pub(crate) fn open(&self, profile: Arc<Profile>, heard_of: i64) {
        let mut state = lock(&self.state);
        state.profile = Some(profile);
        state.heard_of = heard_of;
    }

    pub(crate) fn close(&self) {
        lock(&self.state).profile = None;
    }

    /// Whether a started job has yet to reach the agent, which then must not go to sleep.
    pub(crate) fn has_job_on_its_way(&self) -> bool {
        !self.on_their_way.is_empty()
    }

    /// Whether a slot is of this gate, and not of one that the agent had before a crash.
    pub(crate) fn owns(&self, slot: &OwnedSemaphorePermit) -> bool {
        Arc::ptr_eq(slot.semaphore(), &self.slots)
    }

    pub(super) fn note_queued(&self, mail: i64) {
        let mut state = lock(&self.state);
        state.queued = state.queued.max(mail);
    }

    /// Takes a slot for a new job, if the agent is open, up to date and has one free.
    pub(super) fn try_pass(&self, env: &Env) -> Option<(Worker, StartPermit)> {
        // Taken before looking, so that a shutdown cannot fall between the two.
        let shutdown_guard = env.shutdown_guards.token();
        let fleet = env.fleet();
        let state = lock(&self.state);
        let profile = state.profile.as_ref()?;
        let is_current =
            fleet.templates.get(&profile.template.name).is_some_and(|it| Arc::ptr_eq(it, &profile.template));
        if !is_current || state.heard_of < state.queued || env.draining.is_cancelled() {
            return None;
        }
        let slot = self.slots.clone().try_acquire_owned().ok()?;
        Some((profile.worker(), StartPermit { slot, shutdown_guard, _on_its_way: self.on_their_way.token() }))
    }
}
