//! Applying commands, and committing them together.

use std::sync::{Arc, MutexGuard};

use rhizo_schemas::{Error, Spend, TaskId, Timestamp};
use rusqlite::Connection;

use crate::{
    command::{Answer, Query, Request},
    commands::{self, Worker},
    effect::Effect,
    job::JobRef,
    settings::{FleetSettings, Settings},
    store::Store,
    tables::{Db, Memory, Pending, Sql, Tx},
};

/// What a batch is told of the world.
#[derive(Clone, Copy)]
pub struct Moment<'a> {
    pub now: Timestamp,
    /// The time from which the clock has been set back since the last batch.
    pub set_back_from: Option<Timestamp>,
    /// What a task's model request has cost so far, if one is under way and reports its progress.
    pub cost_so_far: &'a dyn Fn(TaskId) -> Option<Spend>,
    /// False only if each of the batch's commands is [`Unsynced`](crate::Unsynced).
    pub needs_sync: bool,
}

impl Moment<'_> {
    /// A moment at which no model request is under way.
    pub fn at(now: Timestamp) -> Self {
        Self { now, set_back_from: None, cost_so_far: &|_| None, needs_sync: true }
    }
}

/// A ledger that one node is running on. Whoever holds it mutably is its one writer.
pub struct Ledger {
    store: Store,
    settings: Arc<Settings>,
    memory: Memory,
    /// Whether the connection syncs its commits, once this has set that.
    is_syncing: Option<bool>,
    /// Whether the last change was committed without a sync.
    owes_sync: bool,
}

impl Ledger {
    /// Ties a new store to its node, or checks that an old one is this node's. Also returns the time of its last commit.
    ///
    /// The first command must be [`Recover`](commands::Recover).
    pub fn open(store: Store, settings: Arc<Settings>, fleet: Arc<FleetSettings>) -> Result<(Self, Timestamp), Error> {
        let last_commit = store.claim(settings.mesh, settings.node)?;
        let last_mail = store.with(|db| db.last_mail())?;
        let memory = Memory::new(fleet, last_mail);
        Ok((Self { store, settings, memory, is_syncing: None, owes_sync: false }, last_commit))
    }

    /// Begins a transaction. After any error, the ledger must be opened afresh.
    pub fn begin<'a>(&'a mut self, moment: Moment<'a>) -> Result<Batch<'a>, Error> {
        // Following the clock is a change too.
        let needs_sync = moment.needs_sync || moment.set_back_from.is_some();
        if self.is_syncing != Some(needs_sync) {
            self.store.sync_commits(needs_sync)?;
            self.is_syncing = Some(needs_sync);
        }
        let mut batch = Batch {
            connection: self.store.lock(),
            store: &self.store,
            settings: &self.settings,
            memory: &mut self.memory,
            owes_sync: &mut self.owes_sync,
            moment: Moment { needs_sync, ..moment },
            changes_before: 0,
            pending: Pending::default(),
            answers: Vec::new(),
        };
        batch.changes_before = batch.run(|tx| tx.begin())?;
        if let Some(from) = moment.set_back_from {
            batch.run(|tx| commands::follow_clock(tx, from))?;
        }
        Ok(batch)
    }

    /// Answers a query outside any batch.
    pub fn read<Q: Query>(&mut self, now: Timestamp, query: &Q) -> Result<Q::Answer, Error> {
        // It commits nothing, so the connection can stay as it is.
        let needs_sync = self.is_syncing.unwrap_or(true);
        self.begin(Moment { needs_sync, ..Moment::at(now) })?.run(|tx| query.read(tx))
    }
}

/// One transaction. Dropping it undoes it, and nobody hears of its commands.
pub struct Batch<'a> {
    connection: MutexGuard<'a, Option<Connection>>,
    store: &'a Store,
    settings: &'a Settings,
    memory: &'a mut Memory,
    owes_sync: &'a mut bool,
    moment: Moment<'a>,
    changes_before: u64,
    pending: Pending,
    answers: Vec<Answer>,
}

/// What may be acted on, since it is committed.
pub struct Committed {
    pub effects: Vec<Effect>,
    /// The answers, in the order of their requests.
    pub answers: Vec<Answer>,
}

impl Batch<'_> {
    pub fn apply(&mut self, request: Request) -> Result<(), Error> {
        let answer = self.run(|tx| request.apply(tx))?;
        self.answers.push(answer);
        Ok(())
    }

    /// Starts each job that this batch has admitted, if `take_slot` finds its agent with room. That saves a commit.
    ///
    /// The other new jobs are left to their agents' queues.
    pub fn start_new_jobs(&mut self, take_slot: impl FnMut(JobRef) -> Option<Worker>) -> Result<(), Error> {
        self.run(|tx| commands::start_new_jobs(tx, take_slot))
    }

    /// Whether any command has written anything.
    pub fn has_changes(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| connection.total_changes() != self.changes_before)
    }

    /// Whether its changes will wait for the disk, and take all earlier ones there.
    pub fn is_synced(&self) -> bool {
        self.moment.needs_sync
    }

    /// Commits. When this returns `Ok`, what the commands wrote is on disk, if any of them needs that.
    pub fn commit(mut self) -> Result<Committed, Error> {
        self.start_new_jobs(|_| None)?;
        self.run(commands::report_ended_tasks)?;
        if self.has_changes() {
            self.run(|tx| tx.store_clock())?;
            // SQLite writes no page for a row that is replaced by its like, and syncs no commit without a page.
            if *self.owes_sync && self.is_synced() {
                self.run(|tx| tx.rewrite_header())?;
            }
            *self.owes_sync = !self.is_synced();
        }
        self.run(|tx| tx.commit())?;
        Ok(Committed { effects: self.pending.take_effects(), answers: std::mem::take(&mut self.answers) })
    }

    fn run<T>(&mut self, step: impl FnOnce(&mut Tx<'_>) -> Sql<T>) -> Result<T, Error> {
        let connection = self.connection.as_ref().ok_or_else(|| self.store.error(&"it is closed"))?;
        let mut tx = Tx {
            db: Db(connection),
            settings: self.settings,
            memory: self.memory,
            now: self.moment.now,
            cost_so_far: self.moment.cost_so_far,
            pending: &mut self.pending,
        };
        step(&mut tx).map_err(|error| self.store.error(&error))
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.as_ref() {
            Db(connection).roll_back();
        }
    }
}
