//! Accounts other than a root's, and the reservations of model requests.

use rhizo_schemas::{Spend, TaskId, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Sql, Tx, sql::Json};

#[derive(Serialize, Deserialize)]
pub(crate) struct Reservation {
    pub(crate) root: TaskId,
    pub(crate) at: Timestamp,
    /// Each account's name, and the start of its period.
    pub(crate) accounts: Vec<(String, Timestamp)>,
    pub(crate) spend: Spend,
}

impl Tx<'_> {
    /// What an account has spent in the period that starts then.
    pub(crate) fn spent(&self, name: &str, since: Timestamp) -> Sql<Spend> {
        let row = self.first("SELECT spend FROM accounts WHERE name = ? AND since = ?", &[&name, &since])?;
        Ok(row.map(|Json(spend)| spend).unwrap_or_default())
    }

    pub(crate) fn period_of(&self, name: &str) -> Sql<Option<Timestamp>> {
        self.first("SELECT since FROM accounts WHERE name = ?", &[&name])
    }

    pub(crate) fn store_spent(&self, name: &str, since: Timestamp, spend: Spend) -> Sql<()> {
        let sql = "INSERT INTO accounts VALUES (?1, ?2, ?3, NULL) ON CONFLICT DO UPDATE SET since = ?2, spend = ?3";
        self.run(sql, &[&name, &since, &Json(spend)]).map(drop)
    }

    pub(crate) fn own_budget(&self, name: &str) -> Sql<Option<u64>> {
        Ok(self
            .first("SELECT nano_usd FROM accounts WHERE name = ? AND nano_usd IS NOT NULL", &[&name])?
            .map(|Json(cap)| cap))
    }

    pub(crate) fn store_own_budget(&self, name: &str, nano_usd: u64) -> Sql<()> {
        self.run(
            "INSERT OR IGNORE INTO accounts VALUES (?, 0, ?, ?)",
            &[&name, &Json(Spend::default()), &Json(nano_usd)],
        )
        .map(drop)
    }

    pub(crate) fn reservations(&self) -> Sql<Vec<Reservation>> {
        Ok(self
            .all("SELECT reservation FROM reservations", &[])?
            .into_iter()
            .map(|Json(reservation)| reservation)
            .collect())
    }

    pub(crate) fn reserving_tasks(&self) -> Sql<Vec<TaskId>> {
        self.all("SELECT task FROM reservations ORDER BY task", &[])
    }

    pub(crate) fn store_reservation(&self, task: TaskId, reservation: &Reservation) -> Sql<()> {
        self.run("INSERT INTO reservations VALUES (?, ?)", &[&task, &Json(reservation)]).map(drop)
    }

    pub(crate) fn take_reservation(&self, task: TaskId) -> Sql<Option<Reservation>> {
        let Some(Json(reservation)) = self.first("SELECT reservation FROM reservations WHERE task = ?", &[&task])?
        else {
            return Ok(None);
        };
        self.run("DELETE FROM reservations WHERE task = ?", &[&task]).map(|_| Some(reservation))
    }
}
