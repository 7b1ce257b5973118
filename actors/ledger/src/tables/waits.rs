//! The timers and awaited signals of open jobs.

use rhizo_schemas::{TaskId, Timestamp};

use super::{Db, Sql, Tx};
use crate::effect::Effect;

#[derive(Clone, Debug)]
pub(crate) struct WaitRow {
    pub(crate) signal: Option<String>,
    pub(crate) since: Timestamp,
    pub(crate) due: Option<Timestamp>,
    pub(crate) open: bool,
}

type Columns = (Option<String>, Timestamp, Option<Timestamp>, bool);

impl From<Columns> for WaitRow {
    fn from((signal, since, due, open): Columns) -> Self {
        Self { signal, since, due, open }
    }
}

impl Db<'_> {
    pub(crate) fn wait(&self, task: TaskId, key: &str) -> Sql<Option<WaitRow>> {
        let sql = "SELECT signal, since, due, open FROM waits WHERE task = ? AND key = ?";
        Ok(self.first::<Columns>(sql, &[&task, &key])?.map(WaitRow::from))
    }

    /// A job's open waits: those for signals first, and then by when they are due.
    pub(crate) fn open_waits_of(&self, task: TaskId) -> Sql<Vec<WaitRow>> {
        let sql = "SELECT signal, since, due, open FROM waits WHERE task = ? AND +open ORDER BY signal IS NULL, iif(signal IS NULL, due, -since)";
        Ok(self.all::<Columns>(sql, &[&task])?.into_iter().map(WaitRow::from).collect())
    }
}

impl Tx<'_> {
    pub(crate) fn store_wait(&mut self, task: TaskId, key: &str, wait: &WaitRow) -> Sql<()> {
        let sql = "INSERT OR REPLACE INTO waits (task, key, signal, since, due, open) VALUES (?, ?, ?, ?, ?, ?)";
        self.run(sql, &[&task, &key, &wait.signal, &wait.since, &wait.due, &wait.open])?;
        if wait.open
            && let Some(due) = wait.due
        {
            self.emit(Effect::Deadline(due));
        }
        Ok(())
    }

    pub(crate) fn close_wait(&self, task: TaskId, key: &str) -> Sql<()> {
        self.run("UPDATE waits SET open = 0 WHERE task = ? AND key = ?", &[&task, &key]).map(drop)
    }

    pub(crate) fn drop_wait(&self, task: TaskId, key: &str) -> Sql<()> {
        self.run("DELETE FROM waits WHERE task = ? AND key = ?", &[&task, &key]).map(drop)
    }

    pub(crate) fn first_due_wait(&self) -> Sql<Option<(TaskId, String)>> {
        self.first("SELECT task, key FROM waits WHERE open AND due <= ? ORDER BY due LIMIT 1", &[&self.now])
    }

    /// Begins again each wait that began at a time yet to come, and returns their jobs.
    pub(crate) fn restart_future_waits(&self) -> Sql<Vec<TaskId>> {
        let jobs = self.all("SELECT DISTINCT task FROM waits WHERE since > ? ORDER BY task", &[&self.now])?;
        self.run("UPDATE waits SET due = ?1 + due - since, since = ?1 WHERE since > ?1", &[&self.now])?;
        Ok(jobs)
    }

    /// Only a planted defect does this.
    pub(crate) fn forget_waits(&self) -> Sql<()> {
        self.memory.memo.jobs.clear();
        self.run("UPDATE jobs SET rest = 0 WHERE rest = 1", &[])?;
        self.run("DELETE FROM waits", &[]).map(drop)
    }
}
