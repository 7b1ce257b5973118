//! The calls that would undo a job's work, and the replies that wait for those calls.

use rhizo_schemas::{Compensation, TaskId};
use serde::{Serialize, de::DeserializeOwned};

use super::{Db, Sql, Tx, sql::Json};
use crate::job::UndoCall;

impl Db<'_> {
    /// The job that is running this task's compensations.
    pub(crate) fn runner_of(&self, task: TaskId) -> Sql<Option<TaskId>> {
        self.first("SELECT runner FROM undoings WHERE task = ?", &[&task])
    }
}

impl Tx<'_> {
    pub(crate) fn count_compensations(&self, task: TaskId) -> Sql<u32> {
        Ok(self.first("SELECT count(*) FROM compensations WHERE task = ?", &[&task])?.unwrap_or(0))
    }

    pub(crate) fn has_compensation(&self, task: TaskId, key: &str) -> Sql<bool> {
        Ok(self.first::<bool>("SELECT 1 FROM compensations WHERE task = ? AND key = ?", &[&task, &key])?.is_some())
    }

    pub(crate) fn store_compensation(&self, task: TaskId, number: u32, key: &str, call: &UndoCall) -> Sql<()> {
        let sql = "INSERT INTO compensations (task, number, key, call) VALUES (?, ?, ?, ?)";
        self.run(sql, &[&task, &number, &key, &Json(call)]).map(drop)
    }

    /// The numbers of the compensations that have yet to end, the last first.
    pub(crate) fn pending_compensations(&self, task: TaskId) -> Sql<Vec<u32>> {
        self.all("SELECT number FROM compensations WHERE task = ? AND ended IS NULL ORDER BY number DESC", &[&task])
    }

    pub(crate) fn compensation(&self, task: TaskId, number: u32) -> Sql<Option<UndoCall>> {
        let sql = "SELECT call FROM compensations WHERE task = ? AND number = ? AND ended IS NULL";
        Ok(self.first(sql, &[&task, &number])?.map(|Json(call)| call))
    }

    pub(crate) fn end_compensation(&self, task: TaskId, number: u32, ended: &Compensation) -> Sql<()> {
        let sql = "UPDATE compensations SET ended = ? WHERE task = ? AND number = ?";
        self.run(sql, &[&Json(ended), &task, &number]).map(drop)
    }

    /// How each of a task's compensations ended, the last first.
    pub(crate) fn ended_compensations(&self, task: TaskId) -> Sql<Vec<Compensation>> {
        let sql = "SELECT ended FROM compensations WHERE task = ? AND ended IS NOT NULL ORDER BY number DESC";
        Ok(self.all(sql, &[&task])?.into_iter().map(|Json(ended)| ended).collect())
    }

    pub(crate) fn drop_compensations(&self, task: TaskId) -> Sql<()> {
        self.run("DELETE FROM compensations WHERE task = ?", &[&task]).map(drop)
    }

    /// Only a planted defect does this.
    pub(crate) fn forget_compensations(&self) -> Sql<()> {
        self.run("DELETE FROM compensations", &[]).map(drop)
    }

    pub(crate) fn store_undoing(&self, task: TaskId, runner: TaskId, ending: &impl Serialize) -> Sql<()> {
        self.run("INSERT INTO undoings (task, runner, ending) VALUES (?, ?, ?)", &[&task, &runner, &Json(ending)])
            .map(drop)
    }

    /// The task whose compensations this job has run, and how that task ended.
    /// How a job has ended, while its compensations run.
    pub(crate) fn undoing<T: DeserializeOwned>(&self, task: TaskId) -> Sql<Option<T>> {
        Ok(self.first("SELECT ending FROM undoings WHERE task = ?", &[&task])?.map(|Json(ending)| ending))
    }

    pub(crate) fn take_undoing<T: DeserializeOwned>(&self, runner: TaskId) -> Sql<Option<(TaskId, T)>> {
        let row = self.first("DELETE FROM undoings WHERE runner = ? RETURNING task, ending", &[&runner])?;
        Ok(row.map(|(task, Json(ending))| (task, ending)))
    }
}
