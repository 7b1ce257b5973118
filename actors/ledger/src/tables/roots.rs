//! Each tree's account, and whether its work is held.

use std::collections::BTreeMap;

use rhizo_schemas::{Share, Spend, TaskId, fleet::Access};

use super::{Db, Sql, Tx, sql::Json};
use crate::rules::budget::Account;

impl Db<'_> {
    pub(crate) fn account(&self, root: TaskId) -> Sql<Option<Account>> {
        type Columns = (Json<Share>, u32, u32, u32, Option<Json<Spend>>);
        let row =
            self.first::<Columns>("SELECT share, tasks, notes, agents, spend FROM roots WHERE task = ?", &[&root])?;
        Ok(row.map(|(Json(share), tasks, notes, agents, spend)| Account {
            share,
            tasks,
            notes,
            agents,
            spend: spend.map(|spend| spend.0).unwrap_or_default(),
        }))
    }

    /// The most that any agent of a tree is granted, for the modules that it names.
    pub(crate) fn ceiling(&self, root: TaskId) -> Sql<BTreeMap<String, Access>> {
        let row = self.first("SELECT ceiling FROM roots WHERE task = ? AND ceiling IS NOT NULL", &[&root])?;
        Ok(row.map(|Json(ceiling)| ceiling).unwrap_or_default())
    }

    pub(crate) fn is_paused(&self, root: TaskId) -> Sql<bool> {
        Ok(self.first("SELECT paused FROM roots WHERE task = ?", &[&root])?.unwrap_or(false))
    }

    pub(crate) fn is_held(&self, root: TaskId) -> Sql<bool> {
        Ok(self.first::<bool>("SELECT 1 FROM held WHERE root = ?", &[&root])?.is_some())
    }
}

impl Tx<'_> {
    pub(crate) fn account(&self, root: TaskId) -> Sql<Option<Account>> {
        self.memory.memo.accounts.get_or_read(root, || self.db.account(root))
    }

    pub(crate) fn store_account(&self, root: TaskId, account: &Account) -> Sql<()> {
        // A tree keeps its first share.
        let share = self.account(root)?.map_or(account.share, |known| known.share);
        self.memory.memo.accounts.set(root, Some(Account { share, ..*account }));
        let sql = "INSERT INTO roots (task, share, tasks, notes, agents, spend) VALUES (?1, ?2, ?3, ?4, ?5, ?6)
                   ON CONFLICT DO UPDATE SET tasks = ?3, notes = ?4, agents = ?5, spend = ?6";
        let spend = (account.spend != Spend::default()).then_some(Json(account.spend));
        self.run(sql, &[&root, &Json(account.share), &account.tasks, &account.notes, &account.agents, &spend]).map(drop)
    }

    /// A tree keeps its first ceiling.
    pub(crate) fn store_ceiling(&self, root: TaskId, ceiling: &BTreeMap<String, Access>) -> Sql<()> {
        self.run("UPDATE roots SET ceiling = ? WHERE task = ? AND ceiling IS NULL", &[&Json(ceiling), &root]).map(drop)
    }

    pub(crate) fn charge_root(&self, root: TaskId, spend: Spend) -> Sql<()> {
        let Some(mut account) = self.account(root)? else { return Ok(()) };
        account.spend += spend;
        self.store_account(root, &account)
    }

    /// At start: holds the open trees that are paused or that a rollback holds, or all of them. The list lasts until the node stops.
    pub(crate) fn hold_open_roots(&self, all: bool) -> Sql<()> {
        self.run("DELETE FROM held", &[])?;
        let sql = "INSERT OR IGNORE INTO held (root) SELECT j.root FROM jobs j JOIN roots r ON r.task = j.root
                   WHERE j.open AND (r.paused OR ? OR r.task IN (SELECT root FROM held_jobs))";
        self.run(sql, &[&all]).map(drop)
    }

    /// Holds a tree until it is asked for, or the node stops.
    pub(crate) fn hold(&self, root: TaskId) -> Sql<()> {
        self.run("INSERT OR IGNORE INTO held (root) VALUES (?)", &[&root]).map(drop)
    }

    /// Holds or releases a tree, and returns whether that changed its paused mark.
    pub(crate) fn set_paused(&self, root: TaskId, paused: bool) -> Sql<bool> {
        if paused {
            self.hold(root)?;
        } else {
            self.run("DELETE FROM held WHERE root = ?", &[&root])?;
        }
        Ok(self.run("UPDATE roots SET paused = ?1 WHERE task = ?2 AND paused != ?1", &[&paused, &root])? > 0)
    }
}
