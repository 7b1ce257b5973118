//! What all the actors of one node share.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak, atomic::AtomicUsize},
};

use rhizo_schemas::{
    ApprovalId, Error, ErrorCode, Frame, Identity, MailId, MeshId, NodeId, PublicKey, SecretKey, TaskId, Timestamp,
    Verifier,
    fleet::{Access, Limits},
};
use tokio::sync::{Notify, Semaphore, broadcast, oneshot};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Agent, Delta, Extension,
    actors::{address::Address, desk::Desk, ledger::Ledger, mailbox::MailboxMsg, node::NodeMsg, router::RouterMsg},
    api::OnCall,
    catalog::Library,
    clock::SteadyClock,
    executors::{Providers, pass::memory},
    fleet::Guard,
    ports::{Approver, Engine, Entropy, Probe, SaveRule, Transport, Workspaces},
    rules::redact::Redactor,
};

pub(crate) struct Env {
    pub(crate) mesh: MeshId,
    pub(crate) node: NodeId,
    pub(crate) key: SecretKey,
    pub(crate) owner: Option<SecretKey>,
    pub(crate) operator: Identity,
    pub(crate) verifier: Verifier,

    /// Which of the project's fleet files is in force.
    pub(crate) fleet: String,
    pub(crate) hosts: Option<BTreeSet<String>>,
    pub(crate) in_force: Mutex<Arc<InForce>>,
    pub(crate) library: Library,
    /// An installed module can add secrets.
    pub(crate) redactor: Mutex<Arc<Redactor>>,

    pub(crate) clock: SteadyClock,
    pub(crate) entropy: Arc<dyn Entropy>,
    pub(crate) engine: Option<Arc<dyn Engine>>,
    pub(crate) transport: Option<Arc<dyn Transport>>,
    pub(crate) workspaces: Option<Arc<dyn Workspaces>>,
    /// For each job that holds a workspace, the end of its latest session.
    pub(crate) tenants: Mutex<BTreeMap<TaskId, CancellationToken>>,
    /// The open jobs that have been started. A session looks here, since its job can end before word of that reaches it.
    pub(crate) under_way: Mutex<BTreeSet<TaskId>>,
    pub(crate) probe: Option<Arc<dyn Probe>>,
    /// What the operator has granted every agent for this run. Each tree keeps it as its most.
    pub(crate) ceiling: BTreeMap<String, Access>,
    pub(crate) approver: Option<Arc<Approver>>,
    pub(crate) save_rule: Option<Arc<SaveRule>>,
    pub(crate) on_call: Option<Arc<OnCall>>,

    pub(crate) ledger: Ledger,
    /// Of the agents that are awake.
    pub(crate) desks: Mutex<BTreeMap<PublicKey, Weak<Desk>>>,
    pub(crate) root: Address<NodeMsg>,
    pub(crate) router: Address<RouterMsg>,
    pub(crate) operator_mailbox: Address<MailboxMsg>,

    /// Signalled after each commit that logged something.
    pub(crate) logged: Notify,
    /// Signalled when a reservation is settled.
    pub(crate) settled: Notify,
    pub(crate) providers: Providers,
    /// Made for the first observer of what models write.
    pub(crate) deltas: OnceLock<broadcast::Sender<Delta>>,
    /// The roots that were paused since the node started, whose sessions may be running.
    pub(crate) paused: Mutex<BTreeSet<TaskId>>,
    /// The agents that the fleet in force lacks. Their running sessions wait, as paused ones do.
    pub(crate) absent: Mutex<BTreeSet<PublicKey>>,
    pub(crate) resumed: Notify,
    /// Whether it works on all that is open, or only on the trees that it is asked for.
    pub(crate) works_on_all: bool,
    pub(crate) roster_changed: Notify,
    /// The run that its marks are of, once it has given one.
    pub(crate) run: Mutex<Option<MailId>>,
    /// Signalled when a peer may have to be asked to help this node catch up.
    pub(crate) peers_to_ask: Notify,
    pub(crate) alarms_changed: Notify,
    /// Each extension has one run at a time, so that none sees half of another's changes.
    pub(crate) extension_turns: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<()>>>>,
    /// A minute, and how many nodes were refused in it.
    pub(crate) refusals: Mutex<(u64, u32)>,
    /// Set at shutdown: nothing new starts.
    pub(crate) draining: CancellationToken,
    /// Running work that cannot be started again, which shutdown waits for.
    pub(crate) irreplaceable: TaskTracker,
    pub(crate) halted: CancellationToken,
    pub(crate) halt_reason: OnceLock<Error>,
    /// The calls that wait for a person. Each wakes when its entry is removed.
    pub(crate) awaiting: Mutex<BTreeMap<ApprovalId, oneshot::Sender<()>>>,
    pub(crate) sandboxes: AtomicUsize,
    pub(crate) script_memory: Arc<memory::Pool>,
    /// The span of each running session, for its children to follow.
    pub(crate) spans: Mutex<BTreeMap<TaskId, tracing::Span>>,
}

/// The fleet's settings. New ones replace them whole, and a running session keeps the agent that it began as.
pub(crate) struct InForce {
    pub(crate) templates: BTreeMap<String, Arc<Agent>>,
    /// What every model is told.
    pub(crate) instructions: String,
    pub(crate) guards: Vec<Guard>,
    pub(crate) extensions: Vec<Arc<Extension>>,
    pub(crate) limits: Limits,
    /// Whether any agent works elsewhere than in the project's folder.
    pub(crate) has_places: bool,
    pub(crate) has_worktrees: bool,
    /// The places for requests at each model provider.
    pub(crate) places: BTreeMap<String, Arc<Semaphore>>,
}

impl InForce {
    /// The command that prepares the workspaces of this agent of the fleet.
    pub(crate) fn setup_of(&self, template: &str) -> &[String] {
        self.templates.get(template).map_or(&[], |agent| &agent.setup)
    }
}

impl Env {
    pub(crate) fn in_force(&self) -> Arc<InForce> {
        lock(&self.in_force).clone()
    }

    pub(crate) fn random<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        self.entropy.fill(&mut bytes);
        bytes
    }

    /// A new id, as in `env.id(TaskId::new)`.
    pub(crate) fn id<T>(&self, new: fn(Timestamp, [u8; 10]) -> T) -> T {
        new(self.clock.now(), self.random())
    }

    /// Sends a frame once, if there is a transport.
    pub(crate) fn send(&self, to: NodeId, frame: &Frame) {
        if let Some(transport) = &self.transport {
            transport.send(to, frame.encode());
        }
    }

    pub(crate) fn redactor(&self) -> Arc<Redactor> {
        lock(&self.redactor).clone()
    }

    /// The limits of the agents that run this template.
    pub(crate) fn limits_of(&self, template: &str) -> Limits {
        let InForce { templates, limits, .. } = &*self.in_force();
        templates.get(template).map_or(*limits, |agent| agent.limits.table().over(*limits))
    }

    /// Stops the node where it stands, as a crash would. The first reason is kept.
    pub(crate) fn halt(&self, reason: Error) {
        if self.halt_reason.set(reason).is_ok() {
            self.halted.cancel();
            self.root.kill();
            self.ledger.abandon();
        }
    }

    /// What to tell a caller whose request the node will never answer.
    pub(crate) fn stopped(&self) -> Error {
        let unexplained = || Error::new(ErrorCode::Stopped, "the node has stopped; start it again to go on");
        self.halt_reason.get().cloned().unwrap_or_else(unexplained)
    }
}

/// Every value behind these locks is whole between statements, so a panic elsewhere does not spoil it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
