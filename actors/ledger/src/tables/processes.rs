//! Background processes, and the notices that a session's model is yet to be given.

use rhizo_schemas::TaskId;

use super::{Sql, Tx};

impl Tx<'_> {
    pub(crate) fn store_process(&self, task: TaskId, handle: &str) -> Sql<()> {
        let sql =
            "INSERT OR REPLACE INTO processes (task, handle, lost) SELECT task, ?, 0 FROM jobs WHERE task = ? AND open";
        self.run(sql, &[&handle, &task]).map(drop)
    }

    /// Returns whether it was there, and not counted as lost.
    pub(crate) fn drop_process(&self, task: TaskId, handle: &str) -> Sql<bool> {
        Ok(self.run("DELETE FROM processes WHERE task = ? AND handle = ? AND NOT lost", &[&task, &handle])? > 0)
    }

    /// Marks as lost those that were running, and returns their handles.
    pub(crate) fn lose_processes(&self, task: TaskId) -> Sql<Vec<String>> {
        self.all("UPDATE processes SET lost = 1 WHERE task = ? AND NOT lost RETURNING handle", &[&task])
    }

    pub(crate) fn running_processes(&self, task: TaskId) -> Sql<Vec<String>> {
        self.all("SELECT handle FROM processes WHERE task = ? AND NOT lost ORDER BY handle", &[&task])
    }

    pub(crate) fn is_lost(&self, task: TaskId, handle: &str) -> Sql<bool> {
        Ok(self.first("SELECT lost FROM processes WHERE task = ? AND handle = ?", &[&task, &handle])?.unwrap_or(false))
    }

    pub(crate) fn store_notice(&self, task: TaskId, text: &str) -> Sql<()> {
        self.insert_notice(task, text, false)
    }

    pub(crate) fn insert_notice(&self, task: TaskId, text: &str, steers: bool) -> Sql<()> {
        let sql = "INSERT INTO notices (task, text, steers) SELECT task, ?, ? FROM jobs WHERE task = ? AND open";
        self.run(sql, &[&text, &steers, &task]).map(drop)
    }

    /// How many of the operator's notes it has yet to read.
    pub(crate) fn unread_notes(&self, task: TaskId) -> Sql<u32> {
        Ok(self.first("SELECT count(*) FROM notices WHERE task = ? AND steers", &[&task])?.unwrap_or(0))
    }

    /// Whether a job has a notice that begins so.
    pub(crate) fn has_notice(&self, task: TaskId, opening: &str) -> Sql<bool> {
        let sql = "SELECT 1 FROM notices WHERE task = ? AND instr(text, ?) = 1";
        Ok(self.first::<bool>(sql, &[&task, &opening])?.is_some())
    }

    /// Removes a job's notices, and returns them oldest first.
    pub(crate) fn take_notices(&self, task: TaskId) -> Sql<Vec<String>> {
        let notices = self.all("SELECT text FROM notices WHERE task = ? ORDER BY seq", &[&task])?;
        if !notices.is_empty() {
            self.run("DELETE FROM notices WHERE task = ?", &[&task])?;
        }
        Ok(notices)
    }
}
