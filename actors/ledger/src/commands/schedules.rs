//! Sending the tasks of schedules. A run is sent in the commit that moves its schedule on, so it is sent once.

use std::{sync::Arc, time::Duration};

use rhizo_schemas::{EventKind, Kind, MailId, TaskId, Timestamp};

use super::send::{SendMail, Sender, TaskRequest};
use crate::{
    command::Command,
    defects::{Defect, planted},
    effect::Effect,
    settings::{OPERATOR_SALT, ScheduledTask},
    tables::{ScheduleRow, Sql, Tx},
};

/// As in cron, a clock that goes back by more was wrong. After a smaller step, no occurrence comes again.
const LARGEST_STEP_BACK: Duration = Duration::from_secs(3 * 60 * 60);

/// A run that is later than this was missed.
const LATENESS: Duration = Duration::from_secs(60);

/// Brings the stored schedules into line with the fleet and the clock. A command's own node leaves them alone.
pub(super) fn sync(tx: &mut Tx<'_>) -> Sql<()> {
    if !tx.settings.works_on_all {
        return Ok(());
    }
    let fleet = tx.fleet();
    let stored = tx.schedules(&tx.settings.fleet_name)?;
    for gone in stored.iter().filter(|row| !fleet.schedules.contains_key(&row.name)) {
        tx.drop_schedule(&gone.name)?;
    }
    for (name, schedule) in &fleet.schedules {
        let timing = schedule.timing.to_string();
        let known = stored.iter().find(|row| row.name == *name);
        let latest = schedule.timing.first_after(tx.now + LARGEST_STEP_BACK);
        let due = match known {
            Some(row) if row.timing == timing && row.due <= latest => row.due,
            _ => schedule.timing.first_after(tx.now),
        };
        let last_run = known.and_then(|row| row.last_run);
        tx.store_schedule(&ScheduleRow { name: name.clone(), timing, recipient: schedule.to.clone(), due, last_run })?;
        if let Some(due) = due {
            tx.emit(Effect::Deadline(due));
        }
    }
    Ok(())
}

/// Runs each schedule that is due, and sets the alarm for the next.
pub(super) fn run_due(tx: &mut Tx<'_>) -> Sql<()> {
    let fleet = tx.fleet();
    if fleet.schedules.is_empty() || !tx.settings.works_on_all {
        return Ok(());
    }
    for mut row in tx.schedules(&tx.settings.fleet_name)? {
        let Some((schedule, due)) = fleet.schedules.get(&row.name).zip(row.due) else { continue };
        if schedule.until.is_some_and(|until| due > until) {
            continue;
        }
        if due <= tx.now {
            row.due = schedule.timing.next(due, tx.now);
            row.last_run = run(tx, &row, schedule, due)?.or(row.last_run);
            tx.store_schedule(&row)?;
        }
        if let Some(next) = row.due {
            tx.emit(Effect::Deadline(next));
        }
    }
    Ok(())
}

/// Sends the task, or logs why not.
fn run(tx: &mut Tx<'_>, row: &ScheduleRow, schedule: &ScheduledTask, due: Timestamp) -> Sql<Option<TaskId>> {
    let name = row.name.clone();
    let sent = match objection(tx, row, schedule, due)? {
        Some(reason) => Err(reason),
        None => send(tx, schedule)?,
    };
    match sent {
        Ok(task) => tx.log(task, task, EventKind::ScheduleRan { schedule: name, due }).map(|()| Some(task)),
        Err(reason) => tx.log_about(None, EventKind::ScheduleSkipped { schedule: name, due, reason }).map(|()| None),
    }
}

fn objection(tx: &Tx<'_>, row: &ScheduleRow, schedule: &ScheduledTask, due: Timestamp) -> Sql<Option<String>> {
    if !schedule.catches_up && tx.now.since(due) > LATENESS {
        return Ok(Some("it was missed, and `catch_up` is off".into()));
    }
    if let Some(last) = row.last_run
        && !schedule.overlaps
        && !planted(Defect::OverlapRuns)
        && is_open(tx, last)?
    {
        return Ok(Some(format!("its last run, task {last}, is still open")));
    }
    Ok(None)
}

fn is_open(tx: &Tx<'_>, root: TaskId) -> Sql<bool> {
    Ok(tx.delegation(root)?.is_some_and(|sent| sent.outcome.is_none()) || tx.first_open_job_under(root)?.is_some())
}

fn send(tx: &mut Tx<'_>, schedule: &ScheduledTask) -> Sql<Result<TaskId, String>> {
    let ScheduledTask { to, input, options, .. } = schedule;
    let request =
        TaskRequest::new(Sender::Operator(tx.id(MailId::new)), Kind::Task, to.clone(), input, options.clone());
    let key = Arc::new(tx.settings.key.derive(OPERATOR_SALT));
    let mail = SendMail { from: tx.settings.operator, key, request: Arc::new(request), presigned: None };
    Ok(mail.apply(tx)?.map(|sent| sent.task).map_err(|refusal| refusal.message))
}

/// Only a planted defect does this.
pub(super) fn rewind(tx: &Tx<'_>) -> Sql<()> {
    for row in tx.schedules(&tx.settings.fleet_name)? {
        tx.store_schedule(&ScheduleRow { due: row.last_run.map(|task| task.made_at()).or(row.due), ..row })?;
    }
    Ok(())
}
