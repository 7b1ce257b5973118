//! Accounts other than a root's, the reservations of model requests, and the shares that are at other nodes.

use rhizo_schemas::{Spend, TaskId, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Db, Sql, Tx, sql::Json};
use crate::rules::spending::Caps;

pub(crate) const MESH_ACCOUNT: &str = "mesh";

pub(crate) fn task_account(task: TaskId) -> String {
    format!("task {task}")
}

/// The name under which a root's remote shares are summed.
pub(crate) fn root_account(root: TaskId) -> String {
    format!("root {root}")
}

pub(crate) fn agent_account(fleet: &str, agent: &str) -> String {
    format!("agent {agent} of {fleet}")
}

/// What is set aside for a model request until it is charged.
#[derive(Serialize, Deserialize)]
pub(crate) struct Reservation {
    pub(crate) root: TaskId,
    pub(crate) at: Timestamp,
    /// Each account's name, and the start of its period.
    pub(crate) accounts: Vec<(String, Timestamp)>,
    /// Whether the root's account is one of them. It is not below a task that came from another node.
    pub(crate) of_root: bool,
    pub(crate) is_outside: bool,
    pub(crate) spend: Spend,
}

/// What one task and its descendants may spend.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct OwnBudget {
    pub(crate) caps: Caps,
    /// It came from another node, where its ancestors have set it aside.
    pub(crate) is_share: bool,
}

/// What is set aside for a task or note at another node.
#[derive(Serialize, Deserialize)]
pub(crate) struct RemoteShare {
    /// The accounts of tasks that it is set aside from.
    pub(crate) accounts: Vec<String>,
    pub(crate) of_root: bool,
    pub(crate) amount: Spend,
}

impl Db<'_> {
    pub(crate) fn reservations(&self) -> Sql<Vec<Reservation>> {
        let rows = self.all("SELECT reservation FROM reservations", &[])?;
        Ok(rows.into_iter().map(|Json(reservation)| reservation).collect())
    }

    /// What an account has spent in the period that starts then.
    pub(crate) fn spent(&self, name: &str, since: Timestamp) -> Sql<Spend> {
        let row = self.first("SELECT spend FROM accounts WHERE name = ? AND since >= ?", &[&name, &since])?;
        Ok(row.map(|Json(spend)| spend).unwrap_or_default())
    }
}

impl Tx<'_> {
    pub(crate) fn period_of(&self, name: &str) -> Sql<Option<Timestamp>> {
        self.first("SELECT since FROM accounts WHERE name = ?", &[&name])
    }

    pub(crate) fn store_spent(&self, name: &str, since: Timestamp, spend: Spend) -> Sql<()> {
        let sql = "INSERT INTO accounts (name, since, spend, budget)
                   VALUES (?1, ?2, ?3, NULL) ON CONFLICT DO UPDATE SET since = ?2, spend = ?3";
        self.run(sql, &[&name, &since, &Json(spend)]).map(drop)
    }

    pub(crate) fn own_budget(&self, name: &str) -> Sql<Option<OwnBudget>> {
        let row = self.first("SELECT budget FROM accounts WHERE name = ? AND budget IS NOT NULL", &[&name])?;
        Ok(row.map(|Json(budget)| budget))
    }

    pub(crate) fn store_own_budget(&self, name: &str, budget: OwnBudget) -> Sql<()> {
        let sql = "INSERT INTO accounts (name, since, spend, budget)
                   VALUES (?1, 0, ?2, ?3) ON CONFLICT DO UPDATE SET budget = ?3";
        self.run(sql, &[&name, &Json(Spend::default()), &Json(budget)]).map(drop)
    }

    /// How many remote shares of an account are open, and how much of it is at other nodes.
    pub(crate) fn lent(&self, account: &str) -> Sql<(u32, Spend)> {
        let row = self.first("SELECT loans, amount FROM lent WHERE account = ?", &[&account])?;
        Ok(row.map(|(count, Json(amount))| (count, amount)).unwrap_or_default())
    }

    pub(crate) fn store_lent(&self, account: &str, count: u32, amount: Spend) -> Sql<()> {
        if count == 0 && amount == Spend::default() {
            return self.run("DELETE FROM lent WHERE account = ?", &[&account]).map(drop);
        }
        self.run(
            "INSERT OR REPLACE INTO lent (account, loans, amount) VALUES (?, ?, ?)",
            &[&account, &count, &Json(amount)],
        )
        .map(drop)
    }

    pub(crate) fn store_remote_share(&self, task: TaskId, share: &RemoteShare) -> Sql<()> {
        self.run("INSERT INTO loans (task, loan) VALUES (?, ?)", &[&task, &Json(share)]).map(drop)
    }

    pub(crate) fn take_remote_share(&self, task: TaskId) -> Sql<Option<RemoteShare>> {
        Ok(self.all("DELETE FROM loans WHERE task = ? RETURNING loan", &[&task])?.pop().map(|Json(share)| share))
    }

    pub(crate) fn reserving_tasks(&self) -> Sql<Vec<TaskId>> {
        self.all("SELECT task FROM reservations ORDER BY task", &[])
    }

    pub(crate) fn store_reservation(&self, task: TaskId, reservation: &Reservation) -> Sql<()> {
        self.run("INSERT INTO reservations (task, reservation) VALUES (?, ?)", &[&task, &Json(reservation)]).map(drop)
    }

    pub(crate) fn take_reservation(&self, task: TaskId) -> Sql<Option<Reservation>> {
        let Some(Json(reservation)) = self.first("SELECT reservation FROM reservations WHERE task = ?", &[&task])?
        else {
            return Ok(None);
        };
        self.run("DELETE FROM reservations WHERE task = ?", &[&task]).map(|_| Some(reservation))
    }
}
