//! When each schedule is next due.

use rhizo_schemas::{TaskId, Timestamp};

use super::{Db, Sql, Tx};

#[derive(Clone, Debug)]
pub(crate) struct ScheduleRow {
    pub(crate) name: String,
    /// As it is shown. A schedule whose timing has changed begins afresh.
    pub(crate) timing: String,
    pub(crate) recipient: String,
    pub(crate) due: Option<Timestamp>,
    pub(crate) last_run: Option<TaskId>,
}

impl Db<'_> {
    pub(crate) fn schedules(&self, fleet: &str) -> Sql<Vec<ScheduleRow>> {
        let sql = "SELECT name, timing, recipient, due, last_run FROM schedules WHERE fleet = ? ORDER BY name";
        let row = |(name, timing, recipient, due, last_run)| ScheduleRow { name, timing, recipient, due, last_run };
        Ok(self.all(sql, &[&fleet])?.into_iter().map(row).collect())
    }

    /// The schedule that sent this root task.
    pub(crate) fn schedule_of(&self, task: TaskId) -> Sql<Option<String>> {
        let sql = "SELECT kind ->> 'schedule' FROM events WHERE root = ? AND kind ->> 'event' = 'schedule_ran' LIMIT 1";
        self.first(sql, &[&task])
    }
}

impl Tx<'_> {
    pub(crate) fn store_schedule(&self, row: &ScheduleRow) -> Sql<()> {
        let ScheduleRow { name, timing, recipient, due, last_run } = row;
        let sql = "INSERT OR REPLACE INTO schedules (fleet, name, timing, recipient, due, last_run)
                   VALUES (?, ?, ?, ?, ?, ?)";
        self.run(sql, &[&self.settings.fleet_name, name, timing, recipient, due, last_run]).map(drop)
    }

    pub(crate) fn drop_schedule(&self, name: &str) -> Sql<()> {
        self.run("DELETE FROM schedules WHERE fleet = ? AND name = ?", &[&self.settings.fleet_name, &name]).map(drop)
    }

    /// Has the schedules of every fleet begin afresh.
    pub(crate) fn forget_timings(&self) -> Sql<()> {
        self.run("UPDATE schedules SET timing = '', due = NULL", &[]).map(drop)
    }
}
