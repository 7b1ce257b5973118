//! What hooks have yet to be told.

use std::collections::BTreeMap;

use rhizo_schemas::{MailId, Timestamp};
use serde_json::Value;

use super::{Db, Sql, Tx, sql::Json};

/// An event that waits for one hook.
#[derive(Debug)]
pub struct Notification {
    /// Made when the event happened.
    pub id: MailId,
    pub body: Value,
    pub due: Timestamp,
    pub failures: u32,
}

impl Db<'_> {
    /// The one that is due first, and of those the oldest.
    pub(crate) fn next_notification(&self, fleet: &str, hook: &str) -> Sql<Option<Notification>> {
        let sql = "SELECT id, body, due, failures FROM notifications WHERE fleet = ? AND hook = ?
                   ORDER BY due, rowid LIMIT 1";
        let row = self.first(sql, &[&fleet, &hook])?;
        Ok(row.map(|(id, Json(body), due, failures)| Notification { id, body, due, failures }))
    }

    pub(crate) fn has_untried_notification(&self, fleet: &str) -> Sql<bool> {
        Ok(self.first::<bool>("SELECT 1 FROM notifications WHERE fleet = ? AND failures = 0", &[&fleet])?.is_some())
    }

    /// For each hook that has failed: how many notifications wait, and its latest problem.
    pub(crate) fn failing_hooks(&self, fleet: &str) -> Sql<Vec<(u32, String)>> {
        let sql = "SELECT count(*), problem, max(iif(problem IS NULL, 0, due)) FROM notifications WHERE fleet = ?
                   GROUP BY hook HAVING count(problem) > 0 ORDER BY hook";
        self.all(sql, &[&fleet])
    }
}

impl Tx<'_> {
    pub(crate) fn store_notification(&self, id: MailId, hook: &str, body: &Value) -> Sql<()> {
        let sql = "INSERT INTO notifications (id, fleet, hook, body, due) VALUES (?, ?, ?, ?, ?)";
        self.run(sql, &[&id, &self.settings.fleet_name, &hook, &Json(body), &self.now]).map(drop)
    }

    pub(crate) fn postpone_notification(&self, id: MailId, due: Timestamp, problem: &str) -> Sql<()> {
        let sql = "UPDATE notifications SET due = ?, problem = ?, failures = failures + 1 WHERE id = ?";
        self.run(sql, &[&due, &problem, &id]).map(drop)
    }

    pub(crate) fn drop_notification(&self, id: MailId) -> Sql<()> {
        self.run("DELETE FROM notifications WHERE id = ?", &[&id]).map(drop)
    }

    /// Drops what waits for other hooks than these, and makes the rest due.
    pub(crate) fn keep_notifications_for<T>(&self, hooks: &BTreeMap<String, T>) -> Sql<()> {
        let fleet = &self.settings.fleet_name;
        let sql = "DELETE FROM notifications WHERE fleet = ? AND hook NOT IN (SELECT value FROM json_each(?))";
        self.run(sql, &[fleet, &Json(hooks.keys().collect::<Vec<_>>())])?;
        self.run("UPDATE notifications SET due = ?2 WHERE fleet = ?1 AND due > ?2", &[fleet, &self.now]).map(drop)
    }
}
