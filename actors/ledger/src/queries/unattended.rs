//! How a fleet's schedules and hooks stand.

use rhizo_schemas::{Outcome, TaskId, Timestamp};
use schemars::JsonSchema;
use serde::Serialize;

use crate::tables::{Db, ScheduleRow, Sql};

/// A schedule, its next run and its last.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct ScheduleStatus {
    /// The schedule's name.
    pub name: String,
    /// Its cron expression and time zone, or its interval.
    pub timing: String,
    /// Who gets its tasks.
    pub to: String,
    /// When it is next due. A time that has passed is a run that was missed.
    pub next: Option<Timestamp>,
    /// Its latest run, unless that has been pruned.
    pub last_task: Option<TaskId>,
    /// How that run ended. It is null while the run is open.
    pub last_outcome: Option<Outcome>,
}

/// A hook that has not taken all of its notifications.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct FailingHook {
    /// How many notifications wait for it.
    pub waiting: u32,
    /// Which hook it is, and how it last failed.
    pub problem: String,
}

pub(super) fn schedules(db: Db<'_>, fleet: &str) -> Sql<Vec<ScheduleStatus>> {
    let status = |ScheduleRow { name, timing, recipient, due, last_run }| {
        let last = last_run.map(|task| db.delegation(task)).transpose()?.flatten();
        let last_task = last.as_ref().map(|sent| sent.task);
        let last_outcome = last.and_then(|sent| sent.outcome);
        Ok(ScheduleStatus { name, timing, to: recipient, next: due, last_task, last_outcome })
    };
    db.schedules(fleet)?.into_iter().map(status).collect()
}

pub(super) fn failing_hooks(db: Db<'_>, fleet: &str) -> Sql<Vec<FailingHook>> {
    Ok(db.failing_hooks(fleet)?.into_iter().map(|(waiting, problem)| FailingHook { waiting, problem }).collect())
}
