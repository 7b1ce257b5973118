//! What extensions keep: their data, their statuses, and what they are yet to be called for.

use std::collections::BTreeMap;

use rhizo_schemas::{Error, TaskId, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Records, Sql, Tx, sql::Json};

/// The session that an extension is called for.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// The first task of its conversation, which follow-ups share.
    pub(crate) id: TaskId,
    pub(crate) task: TaskId,
    pub(crate) root: TaskId,
    pub(crate) agent: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Alarm {
    /// Its name and its data. Without them it is a deactivation.
    pub(crate) timer: Option<(String, Value)>,
    pub(crate) origin: Option<Origin>,
}

/// What an extension has published.
#[derive(Debug, Serialize)]
pub struct ExtensionStatus {
    /// Its name.
    pub extension: String,
    /// Its words.
    pub text: String,
    /// When.
    pub at: Timestamp,
}

impl Records {
    /// By name.
    pub fn extension_statuses(&self) -> Result<Vec<ExtensionStatus>, Error> {
        let rows = self.0.with(|db| db.all("SELECT * FROM extension_status ORDER BY extension", &[]))?;
        Ok(rows.into_iter().map(|(extension, text, at)| ExtensionStatus { extension, text, at }).collect())
    }
}

impl Tx<'_> {
    /// Each value is JSON text.
    pub(crate) fn extension_state(&self, extension: &str) -> Sql<BTreeMap<String, String>> {
        Ok(self
            .all::<(_, _)>("SELECT key, value FROM extension_state WHERE extension = ?", &[&extension])?
            .into_iter()
            .collect())
    }

    pub(crate) fn store_extension_value(&self, extension: &str, key: &str, value: Option<&str>) -> Sql<()> {
        match value {
            Some(value) => {
                self.run("INSERT OR REPLACE INTO extension_state VALUES (?, ?, ?)", &[&extension, &key, &value])
            }
            None => self.run("DELETE FROM extension_state WHERE extension = ? AND key = ?", &[&extension, &key]),
        }
        .map(drop)
    }

    /// An empty text removes it.
    pub(crate) fn store_extension_status(&self, extension: &str, text: &str) -> Sql<()> {
        match text {
            "" => self.run("DELETE FROM extension_status WHERE extension = ?", &[&extension]),
            _ => self.run("INSERT OR REPLACE INTO extension_status VALUES (?, ?, ?)", &[&extension, &text, &self.now]),
        }
        .map(drop)
    }

    /// Removes the statuses of all others.
    pub(crate) fn keep_extension_statuses(&self, of: &[&str]) -> Sql<()> {
        self.run("DELETE FROM extension_status WHERE extension NOT IN (SELECT value FROM json_each(?))", &[&Json(of)])
            .map(drop)
    }

    /// A timer replaces its namesake.
    pub(crate) fn store_alarm(&self, extension: &str, due: Timestamp, alarm: &Alarm) -> Sql<()> {
        let name = alarm.timer.as_ref().map(|(name, _)| name.as_str());
        let task = alarm.origin.as_ref().filter(|_| name.is_none()).map(|origin| origin.task);
        let sql = "INSERT OR REPLACE INTO alarms (extension, name, due, task, alarm, set_at) VALUES (?, ?, ?, ?, ?, ?)";
        self.env.alarms_changed.notify_waiters();
        self.run(sql, &[&extension, &name, &due, &task, &Json(alarm), &self.now]).map(drop)
    }

    pub(crate) fn clear_timer(&self, extension: &str, name: &str) -> Sql<()> {
        self.run("DELETE FROM alarms WHERE extension = ? AND name = ?", &[&extension, &name]).map(drop)
    }

    pub(crate) fn timer_names(&self, extension: &str) -> Sql<Vec<String>> {
        self.all("SELECT name FROM alarms WHERE extension = ? AND name IS NOT NULL", &[&extension])
    }

    pub(crate) fn alarm(&self, seq: i64) -> Sql<Option<Alarm>> {
        Ok(self.first("SELECT alarm FROM alarms WHERE seq = ?", &[&seq])?.map(|Json(alarm)| alarm))
    }

    pub(crate) fn drop_alarm(&self, seq: i64) -> Sql<()> {
        self.run("DELETE FROM alarms WHERE seq = ?", &[&seq]).map(drop)
    }

    /// The earliest that waits for nothing but its time: its number, its extension and that time.
    pub(crate) fn next_alarm(&self, active: &[&str], with_timers: &[&str]) -> Sql<Option<(i64, String, Timestamp)>> {
        let sql = "SELECT seq, extension, due FROM alarms a
                   WHERE extension IN (SELECT value FROM json_each(iif(task IS NULL, ?2, ?1)))
                   AND NOT EXISTS (SELECT 1 FROM jobs WHERE task = a.task AND open)
                   AND NOT EXISTS (SELECT 1 FROM workspaces WHERE task = a.task AND leased) ORDER BY due, seq LIMIT 1";
        self.first(sql, &[&Json(active), &Json(with_timers)])
    }

    /// The methods that are yet to be deactivated in a tree.
    pub(crate) fn active_methods(&self, root: TaskId) -> Sql<Vec<String>> {
        self.all("SELECT extension FROM alarms CROSS JOIN jobs USING (task) WHERE root = ?", &[&root])
    }

    pub(crate) fn notes_from(&self, extension: &str, Origin { root, task, .. }: &Origin) -> Sql<usize> {
        let sql = "SELECT count(*) FROM events WHERE root = ? AND task = ? AND kind ->> 'event' = 'extension_noted' AND kind ->> 'extension' = ?";
        Ok(self.first::<u32>(sql, &[root, task, &extension])?.unwrap_or(0) as usize)
    }
}
