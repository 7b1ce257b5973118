//! Turns `[schedules]` into a fleet's schedules.

use std::collections::BTreeMap;

use rhizo_actors::{Fleet, Schedule};
use rhizo_schemas::{Error, Name, fleet::ScheduleTable};

use super::{Layer, Settings};

impl Settings {
    /// A table of the project's replaces its namesake whole.
    fn schedule_tables(&self) -> BTreeMap<&Name, (&ScheduleTable, &Layer)> {
        let mut tables = BTreeMap::new();
        for layer in self.layers().rev() {
            tables.extend(layer.file.schedules.iter().map(|(name, table)| (name, (table, layer))));
        }
        tables
    }

    pub(crate) fn add_schedules(&self, mut fleet: Fleet) -> Result<Fleet, Error> {
        for (name, (table, layer)) in self.schedule_tables() {
            fleet = fleet.schedule(self.schedule(name.as_str(), table, layer)?);
        }
        Ok(fleet)
    }

    fn schedule(&self, name: &str, table: &ScheduleTable, layer: &Layer) -> Result<Schedule, Error> {
        let error = |key, message| layer.source.error(&["schedules", name, key], message);
        let mut schedule = match (&table.cron, &table.timezone, table.every) {
            (Some(cron), Some(zone), None) => Schedule::cron(name, cron, zone),
            (Some(cron), None, None) => Schedule::local_cron(name, cron),
            (None, None, Some(every)) => Schedule::every(name, every.0),
            (None, Some(_), Some(_)) => return Err(error("timezone", "it is only for a schedule with `cron`")),
            (Some(_), _, Some(_)) => return Err(error("every", "a schedule has `cron` or `every`, not both")),
            (None, _, None) => return Err(error("cron", "say when it runs, with `cron` or `every`")),
        };
        if let Some(to) = table.to.clone().or_else(|| self.entry()) {
            schedule = schedule.task(to, &table.input);
        }
        if let Some(timeout) = table.timeout {
            schedule = schedule.timeout(timeout.0);
        }
        if let Some(most) = table.cost_usd {
            schedule = schedule.budget_usd(most.0);
        }
        Ok(schedule.overlap(table.overlap == Some(true)).catch_up(table.catch_up != Some(false)))
    }
}
