//! Reading a ledger without running its node.

use std::path::Path;

use rhizo_schemas::{
    Approval, Digest, Error, ErrorCode, Event, MailId, MeshId, PublicKey, Share, Spend, TaskId, Timestamp, Usage,
    fleet::Allowance, text::clip,
};

use super::{Audit, Db, Sql, Store, Tenancy, sql::Json};
use crate::{api::operator_key, transitions::spend};

/// A view of a ledger that changes nothing.
#[derive(Clone)]
pub struct Records(pub(super) Store);

impl Records {
    /// Opens a ledger's file, whether or not a node is using it.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Store::reader(path).map(Self)
    }

    /// Whether it is in an earlier release's format. Opening it as a [`Store`] brings it up to date.
    pub fn is_outdated(&self) -> Result<bool, Error> {
        let format: Option<u32> = self.0.with(|db| db.first("PRAGMA user_version", &[]))?;
        Ok((format.unwrap_or(0) as usize) < rhizo_schemas::MIGRATIONS.len())
    }

    /// Views an open ledger.
    pub fn of(store: &Store) -> Self {
        Self(store.clone())
    }

    /// The events of one tree, or of the whole node, that come after the one numbered `after`.
    pub fn events(&self, root: Option<TaskId>, mut after: u64) -> Result<Vec<Event>, Error> {
        let mut events = Vec::new();
        loop {
            let page = self.0.with(|db| db.events(root, after))?;
            let Some(last) = page.last() else { return Ok(events) };
            after = last.seq;
            events.extend(page);
        }
    }

    /// The next few of those.
    pub fn page_of_events(&self, root: Option<TaskId>, after: u64) -> Result<Vec<Event>, Error> {
        self.0.with(|db| db.events(root, after))
    }

    /// The number of the event that comes before the last `count`, of one tree or of the whole node.
    pub fn before_last(&self, root: Option<TaskId>, count: u32) -> Result<u64, Error> {
        let filter = if root.is_some() { "root = ?" } else { "? IS NULL" };
        let sql = format!("SELECT seq FROM events WHERE {filter} ORDER BY seq DESC LIMIT 1 OFFSET ?");
        Ok(self.0.with(|db| db.first::<i64>(&sql, &[&root, &count]))?.unwrap_or(0).cast_unsigned())
    }

    /// Reads the whole file, and fails if it is damaged.
    pub fn check(&self) -> Result<(), Error> {
        self.0.with(|db| db.damage())?.map_or(Ok(()), |found| Err(self.0.error(&found)))
    }

    /// The events that belong to no tree, from after the one numbered `after` up to `last`.
    pub fn rootless_events(&self, after: u64, last: u64) -> Result<Vec<Event>, Error> {
        self.0.with(|db| db.rootless_events(after, last))
    }

    /// What waits for a person, oldest first.
    pub fn approvals(&self) -> Result<Vec<Approval>, Error> {
        self.0.with(|db| db.waiting_approvals())
    }

    /// The task that the operator sent under this idempotency key.
    pub fn keyed(&self, key: &str) -> Result<Option<TaskId>, Error> {
        Ok(self.0.with(|db| db.request(None, &operator_key(key)))?.map(|(_, task)| task))
    }

    /// Every task that the operator has sent under a key.
    pub fn keyed_tasks(&self) -> Result<Vec<TaskId>, Error> {
        self.0.with(|db| db.all("SELECT task FROM requests WHERE scope = x'' AND key BETWEEN 'id:' AND 'id;'", &[]))
    }

    /// Finds a task by the operator's key, or by its id or a unique start of it. Returns it and its root.
    pub fn find(&self, typed: &str) -> Result<(TaskId, TaskId), Error> {
        let id = self.keyed(typed)?.map_or_else(|| typed.to_owned(), |task| task.to_string());
        let bounds = ['0', 'f']
            .map(|digit| id.chars().chain(std::iter::repeat(digit)).take(32.max(id.len())).collect::<String>());
        let found = match bounds.map(|bound| bound.parse::<TaskId>()) {
            [Ok(low), Ok(high)] if !id.is_empty() => self.0.with(|db| db.tasks_between(low, high))?,
            _ => Vec::new(),
        };
        let problem = match found[..] {
            [one] => return Ok(one),
            [] if id != typed => "its task has ended, and been pruned; use a new key",
            [] => "no task has this id or key; `rhizo tasks` lists them",
            _ => "several tasks' ids start with this; type more of it",
        };
        Err(Error::new(ErrorCode::UnknownTask, format!("`{}`: {problem}", clip(typed, 80))))
    }

    /// Finds a task as [`find`](Self::find) does, and returns it with the name of the agent that worked on it.
    pub fn worker_of(&self, typed: &str) -> Result<(TaskId, String), Error> {
        let (task, _) = self.find(typed)?;
        let name =
            self.0.with(|db| db.first("SELECT name FROM jobs JOIN members ON key = agent WHERE task = ?", &[&task]))?;
        name.map(|name| (task, name)).ok_or_else(|| {
            Error::new(ErrorCode::UnknownTask, format!("no agent of this node has worked on task {task}"))
        })
    }

    /// Whether a task or note has yet to end.
    pub fn is_open(&self, task: TaskId) -> Result<bool, Error> {
        self.0.with(|db| {
            Ok(db.open_job(task)?.is_some() || db.delegation(task)?.is_some_and(|sent| sent.outcome.is_none()))
        })
    }

    /// The operator's latest task, or its latest that still has open work.
    pub fn latest(&self, open: bool) -> Result<Option<TaskId>, Error> {
        // Ids are in the order of time, except for those that were made while the clock was ahead.
        let sql = "WITH sent AS NOT MATERIALIZED (
                       SELECT task, mail FROM delegations d WHERE parent IS NULL
                       AND (NOT ?1 OR outcome IS NULL OR EXISTS (SELECT 1 FROM jobs WHERE open AND root = d.task)))
                   SELECT task FROM (SELECT * FROM (SELECT * FROM sent WHERE task <= ?2 ORDER BY task DESC LIMIT 1)
                                     UNION ALL SELECT * FROM sent WHERE task > ?2) ORDER BY mail DESC LIMIT 1";
        self.0.with(|db| {
            let now = db.first("SELECT clock FROM node", &[])?.unwrap_or_default();
            db.first(sql, &[&open, &TaskId::new(now, [0xff; 10])])
        })
    }

    /// Each job that works, or has worked, in a place of its own.
    pub fn tenancies(&self) -> Result<Vec<Tenancy>, Error> {
        self.0.with(|db| db.tenancies())
    }

    /// The tenancies of a task, of the tasks that it continues, and of all that those have delegated.
    pub fn tenancies_under(&self, task: TaskId) -> Result<Vec<Tenancy>, Error> {
        self.0.with(|db| db.tenancies_under(task))
    }

    /// Each charge on this node, with its task and the name of its agent.
    pub fn charges(&self, root: Option<TaskId>) -> Result<Vec<(TaskId, String, Usage)>, Error> {
        let sql = format!(
            "SELECT e.task, name, kind -> 'usage' FROM events e CROSS JOIN jobs j USING (task) JOIN members ON key = agent
             WHERE kind ->> 'event' IN ('model_responded', 'model_charged') AND {}",
            if root.is_some() { "e.root = ?" } else { "? IS NULL" }
        );
        let rows: Vec<(_, _, Json<_>)> = self.0.with(|db| db.all(&sql, &[&root]))?;
        Ok(rows.into_iter().map(|(task, agent, usage)| (task, agent, usage.0)).collect())
    }

    /// What is set aside for the requests that have not been charged yet, in one tree or in all.
    pub fn reserved(&self, root: Option<TaskId>) -> Result<Spend, Error> {
        let open = self.0.with(|db| db.reservations())?;
        let counted = open.into_iter().filter(|reservation| root.is_none_or(|root| root == reservation.root));
        Ok(counted.fold(Spend::default(), |all, reservation| all + reservation.spend))
    }

    /// What a root task's whole tree has spent, on other nodes too, and what it may.
    pub fn root_account(&self, root: TaskId) -> Result<Option<(Spend, Share)>, Error> {
        Ok(self.0.with(|db| db.account(root))?.map(|account| (account.spend, account.share)))
    }

    /// What an agent of a fleet, or else the mesh, has spent in the current period of its allowance.
    pub fn spent(&self, agent: Option<(&str, &str)>, allowance: Allowance, now: Timestamp) -> Result<Spend, Error> {
        let name = agent.map_or(spend::MESH_ACCOUNT.into(), |(fleet, agent)| spend::agent_account(fleet, agent));
        self.0.with(|db| db.spent(&name, spend::period_start(now, allowance)))
    }

    /// The number of the latest event.
    pub fn last_event(&self) -> Result<u64, Error> {
        let seq = self.0.with(|db| db.first::<i64>("SELECT coalesce(max(seq), 0) FROM events", &[]))?;
        Ok(seq.unwrap_or(0).cast_unsigned())
    }

    /// How many entries wait in the outbox, and how many tasks and notes are open.
    pub fn unfinished(&self) -> Result<(u32, u32), Error> {
        let sql = "SELECT (SELECT count(*) FROM outbox),
                          (SELECT count(*) FROM (SELECT task FROM jobs WHERE open UNION SELECT task FROM delegations WHERE outcome IS NULL))";
        self.0.with(|db| Ok(db.first(sql, &[])?.unwrap_or_default()))
    }

    /// A hash of the whole event log.
    pub fn events_digest(&self) -> Result<Digest, Error> {
        let sql = "SELECT group_concat(at || ' ' || hex(task) || kind, '' ORDER BY seq) FROM events";
        let log = self.0.with(|db| db.first::<Option<String>>(sql, &[]))?;
        Ok(Digest::of(&[log.flatten().unwrap_or_default().as_bytes()]))
    }

    /// Whether this mail is stored.
    pub fn has_mail(&self, id: MailId, sender: PublicKey) -> Result<bool, Error> {
        self.0.with(|db| {
            Ok(db.first::<bool>("SELECT 1 FROM mail WHERE id = ? AND sender = ?", &[&id, &sender])?.is_some())
        })
    }

    /// Checks every signature against the owner's key, and every task against its mail.
    pub fn audit(&self, mesh: MeshId) -> Result<Audit, Error> {
        self.0.with(|db| {
            // One snapshot, so that a running node's commits cannot look like damage.
            let _snapshot = db.0.unchecked_transaction()?;
            Audit::of(db, mesh)
        })
    }
}

impl Db<'_> {
    fn tasks_between(&self, low: TaskId, high: TaskId) -> Sql<Vec<(TaskId, TaskId)>> {
        let sql = "SELECT task, root FROM delegations WHERE task BETWEEN ?1 AND ?2
                   UNION SELECT task, root FROM jobs WHERE task BETWEEN ?1 AND ?2
                   UNION SELECT task, task FROM roots WHERE task BETWEEN ?1 AND ?2 LIMIT 2";
        self.all(sql, &[&low, &high])
    }
}
