//! What extensions keep: their data, their statuses, and what they are yet to be called for.

use std::collections::BTreeMap;

use rhizo_schemas::{TaskId, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Sql, Tx, sql::Json};
use crate::effect::Effect;

/// The session that an extension is called for.
#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    /// The first task of its conversation, which follow-ups share.
    pub id: TaskId,
    pub task: TaskId,
    pub root: TaskId,
    pub agent: String,
}

/// A call of an extension that is yet to be made.
#[derive(Serialize, Deserialize)]
pub(crate) struct Alarm {
    /// The timer's name and data. An alarm without them is a method's deactivation.
    pub(crate) timer: Option<(String, Value)>,
    pub(crate) origin: Option<Origin>,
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
            Some(value) => self.run(
                "INSERT OR REPLACE INTO extension_state (extension, key, value) VALUES (?, ?, ?)",
                &[&extension, &key, &value],
            ),
            None => self.run("DELETE FROM extension_state WHERE extension = ? AND key = ?", &[&extension, &key]),
        }
        .map(drop)
    }

    /// An empty text removes it.
    pub(crate) fn store_extension_status(&self, extension: &str, text: &str) -> Sql<()> {
        match text {
            "" => self.run("DELETE FROM extension_status WHERE extension = ?", &[&extension]),
            _ => self.run(
                "INSERT OR REPLACE INTO extension_status (extension, text, at) VALUES (?, ?, ?)",
                &[&extension, &text, &self.now],
            ),
        }
        .map(drop)
    }

    /// Removes the statuses of all others.
    pub(crate) fn keep_extension_statuses(&self, of: &[String]) -> Sql<()> {
        self.run("DELETE FROM extension_status WHERE extension NOT IN (SELECT value FROM json_each(?))", &[&Json(of)])
            .map(drop)
    }

    /// A timer replaces its namesake.
    pub(crate) fn store_alarm(&mut self, extension: &str, due: Timestamp, alarm: &Alarm) -> Sql<()> {
        let name = alarm.timer.as_ref().map(|(name, _)| name.as_str());
        let task = alarm.origin.as_ref().filter(|_| name.is_none()).map(|origin| origin.task);
        let sql = "INSERT OR REPLACE INTO alarms (extension, name, due, task, alarm, set_at) VALUES (?, ?, ?, ?, ?, ?)";
        self.emit(Effect::AlarmsChanged);
        self.run(sql, &[&extension, &name, &due, &task, &Json(alarm), &self.now]).map(drop)
    }

    pub(crate) fn clear_timer(&self, extension: &str, name: &str) -> Sql<()> {
        self.run("DELETE FROM alarms WHERE extension = ? AND name = ?", &[&extension, &name]).map(drop)
    }

    /// Only a planted defect does this.
    pub(crate) fn forget_timers(&self) -> Sql<()> {
        self.run("DELETE FROM alarms WHERE name IS NOT NULL", &[]).map(drop)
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
    pub(crate) fn next_alarm(
        &self,
        active: &[String],
        with_timers: &[String],
    ) -> Sql<Option<(i64, String, Timestamp)>> {
        let sql = "SELECT seq, extension, due FROM alarms a
                   WHERE extension IN (SELECT value FROM json_each(iif(task IS NULL, ?2, ?1)))
                   AND NOT EXISTS (SELECT 1 FROM jobs WHERE task = a.task AND open)
                   AND NOT EXISTS (SELECT 1 FROM workspaces WHERE task = a.task AND leased) ORDER BY due, seq LIMIT 1";
        self.first(sql, &[&Json(active), &Json(with_timers)])
    }

    pub(crate) fn notes_from(&self, extension: &str, Origin { root, task, .. }: &Origin) -> Sql<usize> {
        let sql = "SELECT count(*) FROM events WHERE root = ? AND task = ? AND kind ->> 'event' = 'extension_noted' AND kind ->> 'extension' = ?";
        Ok(self.first::<u32>(sql, &[root, task, &extension])?.unwrap_or(0) as usize)
    }
}
