//! What sessions have to know of a commit at once, before a message could reach them through their supervisors.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Mutex,
};

use rhizo_ledger::Effect;
use rhizo_schemas::{ApprovalId, PublicKey, TaskId};
use tokio::sync::{Notify, oneshot};

use super::Registry;
use crate::sync::lock;

/// Only the writer changes these, and only by the effects of a commit.
#[derive(Default)]
pub(crate) struct Signals {
    state: Mutex<State>,
    /// The event log has grown.
    pub(crate) logged: Notify,
    /// A model request has been charged.
    pub(crate) settled: Notify,
    /// A tree has been resumed, or an agent has returned.
    pub(crate) resumed: Notify,
    pub(crate) roster_changed: Notify,
    /// A peer may have to be asked to help this node catch up.
    pub(crate) peers_to_ask: Notify,
    pub(crate) alarms_changed: Notify,
    pub(crate) notifications_changed: Notify,
    /// A durable wait of a task may have ended.
    pub(crate) waits_changed: Registry<TaskId, Notify>,
}

#[derive(Default)]
struct State {
    /// The open jobs that have been started.
    running: BTreeSet<TaskId>,
    /// The roots that were paused since the node started.
    paused: BTreeSet<TaskId>,
    /// The agents that have left the fleet since the node started.
    absent: BTreeSet<PublicKey>,
    /// The calls that wait for a person. Each wakes when its entry is removed.
    approvals: BTreeMap<ApprovalId, oneshot::Sender<()>>,
}

impl Signals {
    /// Whether a job has started, and has not ended since.
    pub(crate) fn is_running(&self, task: TaskId) -> bool {
        lock(&self.state).running.contains(&task)
    }

    pub(crate) fn running(&self) -> Vec<TaskId> {
        lock(&self.state).running.iter().copied().collect()
    }

    /// Whether the sessions of this agent, under this root, are to start nothing for now.
    pub(crate) fn is_held(&self, root: TaskId, agent: PublicKey) -> bool {
        let state = lock(&self.state);
        state.paused.contains(&root) || state.absent.contains(&agent)
    }

    /// Resolves at the next commit that changes this approval.
    pub(crate) fn watch_approval(&self, id: ApprovalId) -> oneshot::Receiver<()> {
        let (sender, changed) = oneshot::channel();
        let mut state = lock(&self.state);
        state.approvals.retain(|_, watcher| !watcher.is_closed());
        state.approvals.insert(id, sender);
        changed
    }

    pub(super) fn record(&self, effect: &Effect) {
        let state = || lock(&self.state);
        match effect {
            Effect::JobStarted(task) => _ = state().running.insert(*task),
            Effect::JobEnded(job) => _ = state().running.remove(&job.task),
            Effect::Paused(root) => _ = state().paused.insert(*root),
            Effect::Resumed(root) => _ = state().paused.remove(root),
            Effect::AgentLeft(agent) => _ = state().absent.insert(*agent),
            Effect::AgentReturned(agent) => _ = state().absent.remove(agent),
            Effect::ApprovalChanged(id) => _ = state().approvals.remove(id),
            _ => {}
        }
    }

    /// Wakes those who wait for an effect. An effect that is for the actors is given back.
    pub(super) fn announce(&self, effect: Effect) -> Option<Effect> {
        match effect {
            Effect::Logged => self.logged.notify_waiters(),
            Effect::ReservationSettled => self.settled.notify_waiters(),
            Effect::Resumed(_) | Effect::AgentReturned(_) => self.resumed.notify_waiters(),
            Effect::RosterChanged => self.roster_changed.notify_waiters(),
            Effect::PeersToAsk => self.peers_to_ask.notify_waiters(),
            Effect::AlarmsChanged => self.alarms_changed.notify_waiters(),
            Effect::NotificationsChanged => self.notifications_changed.notify_waiters(),
            Effect::WaitsChanged(task) => {
                if let Some(listeners) = self.waits_changed.find(&task) {
                    listeners.notify_waiters();
                }
            }
            Effect::JobStarted(_) | Effect::Paused(_) | Effect::AgentLeft(_) | Effect::ApprovalChanged(_) => {}
            Effect::QueueJob(_)
            | Effect::RunJob(_)
            | Effect::JobEnded(_)
            | Effect::TaskEnded { .. }
            | Effect::Send { .. }
            | Effect::ReleaseWorkspace(_)
            | Effect::Deadline(_)
            | Effect::FleetChanged => return Some(effect),
        }
        None
    }
}
