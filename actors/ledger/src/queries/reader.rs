//! Reading a ledger without running its node.

use std::path::Path;

use rhizo_schemas::{
    Approval, Digest, Error, Event, MailId, MeshId, Message, PublicKey, StandInKeys, TaskId, Timestamp,
    fleet::Allowance, recording::Recording,
};

use serde_json::{Map, Value};

use super::{
    Activity, AgentStatus, Audit, ClockReport, Costs, Edge, Entry, ExtensionStatus, FailingHook, Gauge, KeyedSession,
    NodeStatus, ScheduleStatus, SessionFilter, TaskDetails, TaskFilter, TaskRef, TaskSummary, Totals, clock, cost,
    entries, keyed_sessions, listing, overview, recording, tasks, unattended,
};
use crate::{
    store::Store,
    tables::{Db, Rollback, Sql, WorkspaceLease},
};

/// A view of a ledger that changes nothing, and for which its writer never waits. Clones share a connection.
#[derive(Clone)]
pub struct Reader {
    store: Store,
    has_stand_in_keys: bool,
}

impl Reader {
    fn new(store: Store) -> Self {
        Self { store, has_stand_in_keys: false }
    }

    /// Views the ledger of a simulation that ran with [`StandInKeys`], from any thread.
    pub fn with_stand_in_keys(self) -> Self {
        Self { has_stand_in_keys: true, ..self }
    }

    /// Opens a ledger's file, whether or not a node is using it.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Store::reader(path).map(Self::new)
    }

    /// Views an open ledger. A ledger in memory has only one connection, which this shares with the writer.
    pub fn of(store: &Store) -> Result<Self, Error> {
        store.for_reading().map(Self::new)
    }

    /// Whether reading may wait for a disk.
    pub fn blocks(&self) -> bool {
        self.store.blocks()
    }

    /// Lets go of the ledger's file. Reading fails from then on.
    pub fn close(&self) -> Result<(), Error> {
        if self.blocks() { self.store.close() } else { Ok(()) }
    }

    /// Reads in one snapshot, so that a running node's commits cannot tear an answer.
    fn read<T>(&self, query: impl FnOnce(Db<'_>) -> Sql<T>) -> Result<T, Error> {
        let _keys = self.has_stand_in_keys.then(StandInKeys::on_this_thread);
        self.store.with(|db| {
            let _snapshot = db.0.unchecked_transaction()?;
            query(db)
        })
    }

    /// Whether the ledger is in an earlier release's format. Opening it as a [`Store`] brings it up to date.
    pub fn is_outdated(&self) -> Result<bool, Error> {
        let format: Option<u32> = self.read(|db| db.first("PRAGMA user_version", &[]))?;
        Ok((format.unwrap_or(0) as usize) < rhizo_schemas::MIGRATIONS.len())
    }

    /// Reads the whole file, and fails if it is damaged.
    pub fn check(&self) -> Result<(), Error> {
        match self.read(|db| db.damage())? {
            Some(damage) => Err(self.store.error(&damage)),
            None => Ok(()),
        }
    }

    /// Checks every signature against the owner's key, and every task against its mail.
    pub fn audit(&self, mesh: MeshId) -> Result<Audit, Error> {
        self.read(|db| Audit::of(db, mesh))
    }

    /// Compares the ledger with the clock's reading.
    pub fn clock(&self, now: Timestamp) -> Result<ClockReport, Error> {
        self.read(|db| clock::report(db, now))
    }

    /// The latest root tasks, newest first.
    pub fn tasks(&self, filter: TaskFilter) -> Result<Vec<TaskSummary>, Error> {
        self.read(|db| listing::list(db, &filter))
    }

    /// Sums up the trees that are open or have been at work since a time, or else all.
    pub fn totals(&self, since: Option<Timestamp>) -> Result<Totals, Error> {
        self.read(|db| listing::totals(db, since))
    }

    /// A task's own steps, as a person reads them.
    pub fn entries(&self, task: TaskRef) -> Result<Vec<Entry>, Error> {
        self.read(|db| entries::of_task(db, task))?
    }

    /// The steps of the conversation that a task goes on with.
    pub fn earlier_entries(&self, task: TaskId) -> Result<Vec<Entry>, Error> {
        self.read(|db| entries::before_task(db, task))
    }

    /// What a task's model has said in the response at this place.
    pub fn words(&self, task: TaskId, turn: u32) -> Result<String, Error> {
        self.read(|db| entries::words(db, task, turn))
    }

    /// A task's input and its result.
    pub fn input_and_result(&self, task: TaskId) -> Result<(Value, Value), Error> {
        self.read(|db| tasks::input_and_result(db, task))?
    }

    /// Where a task stands.
    pub fn summary(&self, task: TaskRef) -> Result<Option<TaskSummary>, Error> {
        self.read(|db| tasks::summary(db, task))
    }

    /// A task's input, result, transcript and events.
    pub fn details(&self, task: TaskRef) -> Result<TaskDetails, Error> {
        self.read(|db| tasks::details(db, task))?
    }

    /// A task that has ended, with all that a replay of it needs.
    pub fn recording(&self, task: TaskRef) -> Result<Recording, Error> {
        self.read(|db| recording::recording(db, task))?
    }

    /// The operation of each call that a tree has recorded, with its task. `None` if its record is not whole.
    pub fn recorded_calls(&self, root: TaskId) -> Result<Option<Vec<(TaskId, String)>>, Error> {
        let sql =
            "SELECT task, entry ->> '$.call.call.operation' AS name FROM recorded WHERE root = ? AND name IS NOT NULL";
        self.read(|db| db.recorded_bytes(root)?.map(|_| db.all(sql, &[&root])).transpose())
    }

    /// The whole conversation of a task's model.
    pub fn transcript(&self, task: TaskId) -> Result<Vec<Message>, Error> {
        self.read(|db| tasks::transcript(db, task))
    }

    /// The task that the operator sent under this idempotency key.
    pub fn keyed(&self, key: &str) -> Result<Option<TaskId>, Error> {
        self.read(|db| tasks::keyed(db, key))
    }

    /// Every task that the operator has sent under a key.
    pub fn keyed_tasks(&self) -> Result<Vec<TaskId>, Error> {
        self.read(|db| db.all("SELECT task FROM requests WHERE scope = x'' AND key BETWEEN 'id:' AND 'id;'", &[]))
    }

    /// Finds a task by the operator's key, or by its id or a unique start of it.
    pub fn find(&self, typed: &str) -> Result<TaskRef, Error> {
        self.read(|db| tasks::find(db, typed))?
    }

    /// Finds the root of a task.
    pub fn locate(&self, task: TaskId) -> Result<TaskRef, Error> {
        self.read(|db| tasks::find_by_id(db, &task.to_string()))?
    }

    /// The name of the agent of this node that has worked on a task.
    pub fn worker_of(&self, task: TaskId) -> Result<Option<String>, Error> {
        self.read(|db| db.first("SELECT name FROM jobs JOIN members ON key = agent WHERE task = ?", &[&task]))
    }

    /// Whether a task or note has yet to end.
    pub fn is_open(&self, task: TaskId) -> Result<bool, Error> {
        self.read(|db| tasks::is_open(db, task))
    }

    /// Whether a tree has no open work here, holds no workspace, and has none of these methods left to deactivate.
    pub fn is_quiet(&self, root: TaskId, methods: &[String]) -> Result<bool, Error> {
        self.read(|db| {
            let sql = "SELECT extension FROM alarms CROSS JOIN jobs USING (task) WHERE root = ?";
            Ok(db.first_open_job_under(root)?.is_none()
                && db.unreleased()?.iter().all(|lease| lease.root != root)
                && db.all(sql, &[&root])?.iter().all(|active| !methods.contains(active)))
        })
    }

    /// The operator's latest task, or its latest that still has open work.
    pub fn latest(&self, only_open: bool) -> Result<Option<TaskId>, Error> {
        self.read(|db| tasks::latest(db, only_open))
    }

    /// Keyed sessions, the newest first.
    pub fn sessions(&self, filter: &SessionFilter) -> Result<Vec<KeyedSession>, Error> {
        self.read(|db| keyed_sessions::list(db, filter))
    }

    /// The keyed session that this sender has with this agent under this key.
    pub fn session(&self, agent: &str, from: &str, key: &str) -> Result<Option<KeyedSession>, Error> {
        let sessions = self.read(|db| keyed_sessions::with_key(db, agent, key))?;
        Ok(sessions.into_iter().find(|session| session.from == from))
    }

    /// The tasks of the keyed session with this id, oldest first.
    pub fn session_tasks(&self, id: TaskId) -> Result<Vec<TaskId>, Error> {
        self.read(|db| db.all("SELECT task FROM jobs WHERE task >= ?1 AND keyed_session = ?1 ORDER BY mail", &[&id]))
    }

    /// The state of the keyed session with this id.
    pub fn session_state(&self, id: TaskId) -> Result<Map<String, Value>, Error> {
        self.read(|db| keyed_sessions::state(db, id))
    }

    /// All events of one tree.
    pub fn events(&self, root: TaskId) -> Result<Vec<Event>, Error> {
        self.read(|db| db.all_events(root))
    }

    /// The next few events, of one tree or of the whole node, that come after the one numbered `after`.
    pub fn page_of_events(&self, root: Option<TaskId>, after: u64) -> Result<Vec<Event>, Error> {
        self.store.with(|db| db.events(root, after))
    }

    /// The number of the event that comes before the last `count`, of one tree or of the whole node.
    pub fn before_last(&self, root: Option<TaskId>, count: u32) -> Result<u64, Error> {
        let filter = if root.is_some() { "root = ?" } else { "? IS NULL" };
        let sql = format!("SELECT seq FROM events WHERE {filter} ORDER BY seq DESC LIMIT 1 OFFSET ?");
        Ok(self.read(|db| db.first::<i64>(&sql, &[&root, &count]))?.unwrap_or(0).cast_unsigned())
    }

    /// The events that belong to no tree, from after the one numbered `after` up to `last`.
    pub fn rootless_events(&self, after: u64, last: u64) -> Result<Vec<Event>, Error> {
        self.read(|db| db.rootless_events(after, last))
    }

    /// The number of the latest event.
    pub fn last_event(&self) -> Result<u64, Error> {
        self.before_last(None, 0)
    }

    /// A hash of the whole event log.
    pub fn events_digest(&self) -> Result<Digest, Error> {
        let sql = "SELECT group_concat(at || ' ' || hex(task) || kind, '' ORDER BY seq) FROM events";
        let log = self.read(|db| db.first::<Option<String>>(sql, &[]))?;
        Ok(Digest::of(&[log.flatten().unwrap_or_default().as_bytes()]))
    }

    /// The costs of a task and all that it has delegated, or else of the whole node.
    pub fn costs(&self, task: Option<TaskRef>) -> Result<Costs, Error> {
        self.read(|db| cost::costs(db, task))
    }

    /// How much an agent of a fleet, or else the mesh, has used of its allowance in the current period.
    pub fn allowance(
        &self,
        fleet: &str,
        agent: Option<&str>,
        allowance: Allowance,
        now: Timestamp,
    ) -> Result<Vec<Gauge>, Error> {
        self.read(|db| cost::allowance(db, fleet, agent, allowance, now))
    }

    /// What waits for a person, oldest first.
    pub fn approvals(&self) -> Result<Vec<Approval>, Error> {
        self.read(|db| db.waiting_approvals())
    }

    /// This node's agents under one fleet file, or under any, and those of other nodes that it may address.
    pub fn agents(&self, fleet: Option<&str>) -> Result<Vec<AgentStatus>, Error> {
        self.read(|db| overview::agents(db, fleet))
    }

    /// Every node that a roster has listed. The ledger does not know which are reachable.
    pub fn nodes(&self) -> Result<Vec<NodeStatus>, Error> {
        self.read(overview::nodes)
    }

    /// The open jobs, those that have started first. Of very many, the rest are left out.
    pub fn activities(&self) -> Result<Vec<Activity>, Error> {
        self.read(overview::activities)
    }

    /// Who has given whom the open tasks, and the latest ones.
    pub fn edges(&self) -> Result<Vec<Edge>, Error> {
        self.read(overview::edges)
    }

    /// What each extension has published, by name.
    pub fn extension_statuses(&self) -> Result<Vec<ExtensionStatus>, Error> {
        self.read(overview::extension_statuses)
    }

    /// The schedules of the fleet with this name.
    pub fn schedules(&self, fleet: &str) -> Result<Vec<ScheduleStatus>, Error> {
        self.read(|db| unattended::schedules(db, fleet))
    }

    /// The hooks of that fleet that have failed to take a notification.
    pub fn failing_hooks(&self, fleet: &str) -> Result<Vec<FailingHook>, Error> {
        self.read(|db| unattended::failing_hooks(db, fleet))
    }

    /// What waits for the operator after a rollback, if anything does.
    pub fn rollback(&self) -> Result<Option<Rollback>, Error> {
        self.read(|db| db.pending_rollback())
    }

    /// The lease of each job that works, or has worked, in a workspace of its own.
    pub fn leases(&self) -> Result<Vec<WorkspaceLease>, Error> {
        self.read(|db| db.leases())
    }

    /// The leases of a task, of the tasks that it continues, and of all that those have delegated.
    pub fn leases_under(&self, task: TaskId) -> Result<Vec<WorkspaceLease>, Error> {
        self.read(|db| db.leases_under(task))
    }

    /// How many entries wait in the outbox, and how many tasks and notes are open.
    pub fn unfinished(&self) -> Result<(u32, u32), Error> {
        let sql = "SELECT (SELECT count(*) FROM outbox),
                          (SELECT count(*) FROM (SELECT task FROM jobs WHERE open UNION SELECT task FROM delegations WHERE outcome IS NULL))";
        self.read(|db| Ok(db.first(sql, &[])?.unwrap_or_default()))
    }

    /// Whether this mail is stored.
    pub fn has_mail(&self, id: MailId, sender: PublicKey) -> Result<bool, Error> {
        self.read(|db| db.has_arrived(id, sender))
    }
}
