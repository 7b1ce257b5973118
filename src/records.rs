//! Reading a ledger: its tasks, their traces and costs, and what waits.

use std::{
    fmt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use rhizo_ledger::{
    Reader, Rollback, Store,
    queries::{
        Activity, AgentStatus, Audit, Costs, Entry, KeyedSession, NodeStatus, SessionFilter, TaskDetails, TaskFilter,
        TaskRef, TaskSummary, Totals, Trace,
    },
};
use rhizo_schemas::{Approval, Error, ErrorCode, Event, MeshId, Message, TaskId, Timestamp, recording::Recording};
use serde_json::{Map, Value};

use crate::state::{self, LEDGER};

/// How long a node of this release may take to bring an earlier release's ledger up to date.
const UPGRADE_PATIENCE: Duration = Duration::from_secs(5);

/// A view of a ledger. It changes nothing, and a mesh on disk never waits for it.
///
/// Get one from [`Mesh::records`](crate::Mesh::records), or [`open`](Self::open) a state folder from any process.
/// Each method is one SQLite read on the calling thread.
///
/// ```
/// use rhizo::{Agent, Context, Fleet, Mesh, Outcome, TaskFilter, TaskState};
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), rhizo::Error> {
/// let double = Agent::handler("double", async |_: Context, number: u32| Ok(2 * number));
/// let mesh = Mesh::builder(Fleet::new().agent(double)).in_memory().start().await?;
/// mesh.delegate("double", 21).key("order-17").await?;
///
/// let records = mesh.records();
/// let task = records.keyed("order-17")?.expect("it was sent above");
/// assert_eq!(records.status(task)?.state, TaskState::Ended(Outcome::Completed));
/// assert_eq!(records.details(task)?.result, 42);
/// assert_eq!(records.tasks(TaskFilter::default())?.len(), 1);
/// # mesh.shutdown().await
/// # }
/// ```
#[derive(Clone)]
pub struct Records {
    pub(crate) reader: Reader,
    owner: OwnerKey,
}

/// The key against which an audit checks the ledger. It never comes from the ledger itself.
#[derive(Clone, Debug)]
enum OwnerKey {
    Known(MeshId),
    InFolder(PathBuf),
}

/// Opening.
impl Records {
    /// Opens the ledger of a state folder, whether or not a mesh is running on it.
    pub fn open(state_dir: impl AsRef<Path>) -> Result<Self, Error> {
        let folder = state_dir.as_ref();
        let ledger = folder.join(LEDGER);
        if !ledger.exists() {
            let message = format!("{} has no ledger; name the `state_dir` of a mesh that has run", folder.display());
            return Err(Error::new(ErrorCode::InvalidConfig, message));
        }
        let reader = Reader::open(&ledger)?;
        let give_up = Instant::now() + UPGRADE_PATIENCE;
        while reader.is_outdated()? {
            match state::lock(folder) {
                Ok(_held) => Store::file(&ledger)?.close()?,
                Err(error) if error.code != ErrorCode::LedgerBusy => return Err(error),
                Err(_) if Instant::now() < give_up => std::thread::sleep(Duration::from_millis(20)),
                Err(_) => {
                    let message = "an earlier release of Rhizo is running this project; stop it with `rhizo down`";
                    return Err(Error::new(ErrorCode::LedgerBusy, message));
                }
            }
        }
        Ok(Self { reader, owner: OwnerKey::InFolder(folder.into()) })
    }

    pub(crate) fn of_mesh(reader: Reader, mesh: MeshId) -> Self {
        Self { reader, owner: OwnerKey::Known(mesh) }
    }

    /// A simulated node's ledger, which has no folder and so cannot be audited.
    #[cfg(feature = "cli")]
    pub(crate) fn of_simulation(reader: Reader) -> Self {
        Self { reader, owner: OwnerKey::InFolder(PathBuf::new()) }
    }

    /// Stands in for the ledger that a state folder does not have yet.
    #[cfg(feature = "cli")]
    pub(crate) fn empty(state_dir: &Path) -> Result<Self, Error> {
        Ok(Self { reader: Reader::of(&Store::memory()?)?, owner: OwnerKey::InFolder(state_dir.into()) })
    }
}

/// Tasks. A method that takes a task fails with `UnknownTask` if there is no such task, or it has been pruned.
impl Records {
    /// The latest root tasks, newest first.
    pub fn tasks(&self, filter: TaskFilter) -> Result<Vec<TaskSummary>, Error> {
        self.reader.tasks(filter)
    }

    /// How many root tasks stand how, and what they have cost: of the trees that are open or have been at work since
    /// a time, or else of all.
    pub fn totals(&self, since: Option<Timestamp>) -> Result<Totals, Error> {
        self.reader.totals(since)
    }

    /// The task that the operator sent under this [key](crate::Delegation::key).
    ///
    /// A key outlasts its task, so the task may have been pruned. [`find`](Self::find) gives only one that has not.
    pub fn keyed(&self, key: &str) -> Result<Option<TaskId>, Error> {
        self.reader.keyed(key)
    }

    /// Finds a task by what a person types: its key, its id, or a start of its id that no other task shares.
    pub fn find(&self, typed: &str) -> Result<TaskRef, Error> {
        self.reader.find(typed)
    }

    /// The operator's latest task.
    pub fn latest(&self) -> Result<Option<TaskId>, Error> {
        self.reader.latest(false)
    }

    /// The operator's latest task that still has open work.
    pub fn latest_open(&self) -> Result<Option<TaskId>, Error> {
        self.reader.latest(true)
    }

    /// Where a task stands, and what it has spent.
    pub fn status(&self, task: TaskId) -> Result<TaskSummary, Error> {
        let unknown = || Error::new(ErrorCode::UnknownTask, format!("nothing is recorded of task {task}"));
        self.reader.summary(self.reader.locate(task)?)?.ok_or_else(unknown)
    }

    /// Whether a task or note has yet to end. An unknown task is not open.
    pub fn is_open(&self, task: TaskId) -> Result<bool, Error> {
        self.reader.is_open(task)
    }

    /// Whether a task has yet to end or, if it is a root, any other work of its tree has.
    pub fn has_open_work(&self, task: TaskId) -> Result<bool, Error> {
        Ok(self.is_open(task)? || self.status(task)?.at_work)
    }

    /// The name of the agent of this node that has worked on a task, if one has.
    pub fn worker_of(&self, task: TaskId) -> Result<Option<String>, Error> {
        self.reader.worker_of(task)
    }

    /// A task's input, result, transcript and events.
    pub fn details(&self, task: TaskId) -> Result<TaskDetails, Error> {
        self.reader.details(self.reader.locate(task)?)
    }

    /// The whole conversation of a task's model. A handler or a script has none.
    pub fn transcript(&self, task: TaskId) -> Result<Vec<Message>, Error> {
        self.reader.transcript(self.reader.locate(task)?.task)
    }

    /// A task's steps as a person reads them: words, calls with their results, edits as diffs, and commands.
    pub fn entries(&self, task: TaskId) -> Result<Vec<Entry>, Error> {
        self.reader.entries(self.reader.locate(task)?)
    }

    /// The steps of the conversation that a follow-up, or a task of a keyed session, goes on with.
    pub fn earlier_entries(&self, task: TaskId) -> Result<Vec<Entry>, Error> {
        self.reader.earlier_entries(self.reader.locate(task)?.task)
    }

    /// A task that has ended, with all that its models, tools and person answered, for a simulation to replay.
    ///
    /// It fails, and says why, for a task that was cancelled, that left this node, or whose calls took more than
    /// [`Limits::recording`](crate::Limits::recording).
    pub fn recording(&self, task: TaskId) -> Result<Recording, Error> {
        self.reader.recording(self.reader.locate(task)?)
    }

    /// The whole tree that a task is part of.
    pub fn trace(&self, task: TaskId) -> Result<Trace, Error> {
        Ok(self.events(task)?.iter().collect())
    }

    /// What a task, and all that it has delegated, has cost.
    pub fn cost(&self, task: TaskId) -> Result<Costs, Error> {
        self.reader.costs(Some(self.reader.locate(task)?))
    }

    /// What all tasks that the ledger holds have cost.
    pub fn total_cost(&self) -> Result<Costs, Error> {
        self.reader.costs(None)
    }
}

/// [Keyed sessions](crate::Delegation::session). They are kept on the node of their agent.
impl Records {
    /// The sessions that were begun last, newest first.
    pub fn sessions(&self, filter: SessionFilter) -> Result<Vec<KeyedSession>, Error> {
        self.reader.sessions(&filter)
    }

    /// The session that the operator has with an agent under a key.
    pub fn session(&self, agent: &str, key: &str) -> Result<Option<KeyedSession>, Error> {
        self.session_of("operator", agent, key)
    }

    /// The session that a sender, given as `name` or `name@node`, has with an agent under a key.
    pub fn session_of(&self, sender: &str, agent: &str, key: &str) -> Result<Option<KeyedSession>, Error> {
        self.reader.session(agent, sender, key)
    }

    /// A session's tasks, oldest first, without those that have been pruned.
    pub fn session_tasks(&self, session: &KeyedSession) -> Result<Vec<TaskId>, Error> {
        self.reader.session_tasks(session.id)
    }

    /// All that a session's tasks have set. Reading it waits for no task.
    pub fn session_state(&self, session: &KeyedSession) -> Result<Map<String, Value>, Error> {
        self.reader.session_state(session.id)
    }
}

/// The event log. [`Mesh::events`](crate::Mesh::events) follows it without polling.
impl Records {
    /// All events of the tree that a task is part of.
    pub fn events(&self, task: TaskId) -> Result<Vec<Event>, Error> {
        self.reader.events(self.reader.locate(task)?.root)
    }

    /// The next few events, of one root's tree or of the whole node, that come after the one numbered `after`.
    pub fn page_of_events(&self, root: Option<TaskId>, after: u64) -> Result<Vec<Event>, Error> {
        self.reader.page_of_events(root, after)
    }

    /// The events that belong to no tree, such as a module's warnings, from after the one numbered `after` up to `last`.
    pub fn node_events(&self, after: u64, last: u64) -> Result<Vec<Event>, Error> {
        self.reader.rootless_events(after, last)
    }

    /// The number of the latest event.
    pub fn last_event(&self) -> Result<u64, Error> {
        self.reader.last_event()
    }

    /// The number of the event that comes before the last `count`, of one root's tree or of the whole node.
    pub fn before_last(&self, root: Option<TaskId>, count: u32) -> Result<u64, Error> {
        self.reader.before_last(root, count)
    }
}

/// The node.
impl Records {
    /// This node's agents, and those of other nodes that it may address.
    pub fn agents(&self) -> Result<Vec<AgentStatus>, Error> {
        self.reader.agents(None)
    }

    /// What each open task waits for. It describes at most 500, those that have started first.
    pub fn activities(&self) -> Result<Vec<Activity>, Error> {
        self.reader.activities()
    }

    /// The schedules of a mesh that was built in Rust, each with its next run and its last.
    pub fn schedules(&self) -> Result<Vec<crate::ScheduleStatus>, Error> {
        self.reader.schedules("")
    }

    /// What waits for a person, oldest first.
    pub fn approvals(&self) -> Result<Vec<Approval>, Error> {
        self.reader.approvals()
    }

    /// The approvals that a tree cannot go on without, oldest first.
    #[cfg(feature = "cli")]
    pub(crate) fn approvals_blocking(&self, root: TaskId) -> Result<Vec<Approval>, Error> {
        let mut approvals = self.approvals()?;
        approvals.retain(|approval| approval.root == root && approval.kind != rhizo_schemas::ApprovalKind::Notice);
        Ok(approvals)
    }

    /// Every node that the mesh has had. A ledger does not know which are reachable.
    pub fn nodes(&self) -> Result<Vec<NodeStatus>, Error> {
        self.reader.nodes()
    }

    /// Whether any mail has yet to reach another node.
    pub fn has_unsent_mail(&self) -> Result<bool, Error> {
        Ok(self.reader.unfinished()?.0 > 0)
    }

    /// What is held because the state folder was restored from a backup, if anything is.
    pub fn rollback(&self) -> Result<Option<Rollback>, Error> {
        self.reader.rollback()
    }

    /// Checks every signature against the owner's key, and every task against its mail. It reads the whole ledger.
    pub fn audit(&self) -> Result<Audit, Error> {
        match &self.owner {
            OwnerKey::Known(mesh) => self.reader.audit(*mesh),
            OwnerKey::InFolder(folder) => self.reader.audit(state::mesh_id(folder)?),
        }
    }
}

impl fmt::Debug for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Records").field("owner", &self.owner).finish_non_exhaustive()
    }
}
