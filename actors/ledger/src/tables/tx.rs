//! What a command sees.

use std::{ops::Deref, sync::Arc};

use rhizo_schemas::{MailId, Spend, TaskId, Timestamp};

use super::{Db, Sql, memo::Memo};
use crate::{
    effect::Effect,
    job::JobRef,
    settings::{FleetSettings, Settings},
};

/// A transaction.
///
/// An `Err` from any of its methods stops the node, so refusals travel as values and come before writes.
pub struct Tx<'a> {
    pub(crate) db: Db<'a>,
    pub(crate) settings: &'a Settings,
    pub(crate) memory: &'a mut Memory,
    pub(crate) now: Timestamp,
    pub(crate) cost_so_far: &'a dyn Fn(TaskId) -> Option<Spend>,
    pub(crate) pending: &'a mut Pending,
}

/// What a running ledger keeps outside its tables. A batch that is undone stops the node, so none of this is undone.
pub(crate) struct Memory {
    pub(crate) fleet: Arc<FleetSettings>,
    pub(super) memo: Memo,
    /// The number of the last mail from before this start. Only such mail can have been edited on disk.
    pub(super) last_mail_at_start: i64,
    /// The run that this node's marks are of, once it has given one.
    pub(crate) run: Option<MailId>,
    /// The latest minute in which another node was refused, and how often.
    pub(crate) refusal_minute: u64,
    pub(crate) refusals: u32,
}

impl Memory {
    pub(crate) fn new(fleet: Arc<FleetSettings>, last_mail_at_start: i64) -> Self {
        Self { fleet, memo: Memo::default(), last_mail_at_start, run: None, refusal_minute: 0, refusals: 0 }
    }
}

/// What a batch has to tell once it has committed.
#[derive(Default)]
pub(crate) struct Pending {
    pub(crate) effects: Vec<Effect>,
    /// The jobs that were admitted, and have yet to be started or queued.
    pub(crate) new_jobs: Vec<JobRef>,
    /// The tasks that have got their outcomes, whose reports are yet to be made.
    pub(crate) ended_tasks: Vec<TaskId>,
    pub(crate) has_logged: bool,
}

impl Pending {
    pub(crate) fn take_effects(&mut self) -> Vec<Effect> {
        if self.has_logged {
            self.effects.push(Effect::Logged);
        }
        std::mem::take(&mut self.effects)
    }
}

impl Tx<'_> {
    pub(crate) fn fleet(&self) -> Arc<FleetSettings> {
        self.memory.fleet.clone()
    }

    /// A new id, as in `tx.id(TaskId::new)`.
    pub(crate) fn id<T>(&self, new: fn(Timestamp, [u8; 10]) -> T) -> T {
        new(self.now, self.settings.random())
    }

    /// Has the node do something after the commit.
    pub(crate) fn emit(&mut self, effect: Effect) {
        self.pending.effects.push(effect);
    }

    /// Has methods looked at again, since a job has ended or has given up its workspace.
    pub(super) fn wake_methods(&mut self) {
        if self.memory.fleet.has_methods {
            self.emit(Effect::AlarmsChanged);
        }
    }

    /// An error for what only a defect can cause. Like any other here, it undoes the batch and stops the node.
    pub(crate) fn impossible(&self, cause: impl std::error::Error + Send + Sync + 'static) -> rusqlite::Error {
        rusqlite::Error::ToSqlConversionFailure(Box::new(cause))
    }

    /// Returns how many rows the connection has changed so far. rusqlite's own would parse `BEGIN` afresh each time.
    pub(crate) fn begin(&self) -> Sql<u64> {
        self.run("BEGIN", &[])?;
        Ok(self.db.0.total_changes())
    }

    /// Writes a page, and changes nothing.
    pub(crate) fn rewrite_header(&self) -> Sql<()> {
        self.db.0.pragma_update(None, "application_id", 0)
    }

    pub(crate) fn commit(&self) -> Sql<()> {
        self.run("COMMIT", &[]).map(drop)
    }
}

impl<'a> Deref for Tx<'a> {
    type Target = Db<'a>;

    fn deref(&self) -> &Db<'a> {
        &self.db
    }
}
