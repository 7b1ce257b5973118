//! Where each open job stands with its models, if it has had trouble with one.

use rhizo_schemas::{TaskId, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Db, Sql, Tx, sql::Json};

#[derive(Serialize, Deserialize)]
pub struct StoredRetries {
    /// The session's own count of its failures, which the ledger does not read.
    pub retries: Value,
    pub waiting: Option<Waiting>,
}

/// A wait for the next try.
#[derive(Serialize, Deserialize)]
pub struct Waiting {
    pub model: String,
    pub reason: String,
    /// When the trouble began, not counting time for which the node was stopped.
    pub since: Timestamp,
    pub until: Timestamp,
    /// The provider and its outage, which the node takes back after a restart.
    pub outage: Option<(String, Value)>,
}

impl Db<'_> {
    pub(crate) fn retries(&self, task: TaskId) -> Sql<Option<StoredRetries>> {
        Ok(self.first("SELECT retries FROM retries WHERE task = ?", &[&task])?.map(|Json(stored)| stored))
    }

    /// The jobs that wait for their next try.
    pub(crate) fn model_waits(&self) -> Sql<Vec<(TaskId, Waiting)>> {
        let rows: Vec<(TaskId, Json<StoredRetries>)> =
            self.all("SELECT task, retries FROM retries ORDER BY task", &[])?;
        Ok(rows.into_iter().filter_map(|(task, Json(stored))| Some((task, stored.waiting?))).collect())
    }
}

impl Tx<'_> {
    pub(crate) fn store_retries(&self, task: TaskId, stored: &StoredRetries) -> Sql<()> {
        let sql = "INSERT OR REPLACE INTO retries (task, retries) SELECT task, ? FROM jobs WHERE task = ? AND open";
        self.run(sql, &[&Json(stored), &task]).map(drop)
    }

    /// For a planted defect.
    pub(crate) fn forget_retries(&self) -> Sql<()> {
        self.run("DELETE FROM retries", &[]).map(drop)
    }
}
