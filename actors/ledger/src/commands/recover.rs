//! A node's start, its new settings, and a clock that was set back.

use std::sync::Arc;

use rhizo_schemas::{EventKind, Name, PublicKey, Roster, RosterNode, Timestamp, Verified};
use serde_json::Value;

use super::{agents, end, exchange, lease, notifications, rollback, schedules, spend, waits};
use crate::{
    command::Command,
    defects::{Defect, planted},
    effect::Effect,
    settings::FleetSettings,
    tables::{Sql, Tx},
};

/// The first command of a node: settles what its last run left open.
pub struct Recover {
    /// The node's name in the first roster, which the owner's node writes.
    pub name: Name,
    /// The roster that the node was given when it joined.
    pub joined: Option<Verified<Roster>>,
}

/// What a node has to take up again.
pub struct Recovered {
    /// The agents with jobs that may run.
    pub busy_agents: Vec<PublicKey>,
    /// Each provider whose outage a session was waiting out, with that outage.
    pub outages: Vec<(String, Value)>,
}

impl Command for Recover {
    type Answer = Recovered;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Recovered> {
        if tx.settings.owner.is_some() && tx.epoch()? == 0 {
            let first = exchange::change_roster(tx, vec![RosterNode::new(tx.settings.node, self.name)])?;
            first.map_err(|error| tx.impossible(error))?;
        }
        if let Some(roster) = &self.joined {
            exchange::take_roster(tx, roster)?;
        }
        tx.hold_open_roots(!tx.settings.works_on_all)?;
        tx.forget_who_was_away()?;
        if tx.take_copy_flag()? {
            rollback::notice(tx, "the ledger is a copy")?;
        }
        apply_planted_defects(tx)?;
        for task in tx.reserving_tasks()? {
            spend::charge_unanswered(tx, task, None)?;
        }
        let outages = tx.model_waits()?.into_iter().filter_map(|(_, waiting)| waiting.outage).collect();
        lease::recover(tx)?;
        agents::sync(tx)?;
        schedules::sync(tx)?;
        notifications::sync(tx)?;
        end::expire(tx)?;
        Ok(Recovered { busy_agents: tx.agents_with_runnable_jobs()?, outages })
    }
}

fn apply_planted_defects(tx: &Tx<'_>) -> Sql<()> {
    if planted(Defect::ForgetTimers) {
        tx.forget_timers()?;
    }
    if planted(Defect::ForgetFilesSeen) {
        tx.forget_files_seen()?;
    }
    if planted(Defect::ForgetWaits) {
        tx.forget_waits()?;
    }
    if planted(Defect::ForgetCompensations) {
        tx.forget_compensations()?;
    }
    if planted(Defect::ForgetSessionState) {
        tx.forget_session_state()?;
    }
    if planted(Defect::ForgetRetries) {
        tx.forget_retries()?;
    }
    if planted(Defect::ForgetMissedRuns) {
        tx.forget_timings()?;
    }
    if planted(Defect::RepeatLastRun) {
        schedules::rewind(tx)?;
    }
    if planted(Defect::ForgetNotifications) {
        tx.keep_notifications_for::<()>(&Default::default())?;
    }
    Ok(())
}

/// Puts another fleet in force, and brings the members into line with it.
pub struct Reconfigure(pub Arc<FleetSettings>);

impl Command for Reconfigure {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        tx.memory.fleet = self.0;
        tx.emit(Effect::FleetChanged);
        tx.emit(Effect::AlarmsChanged);
        tx.log_about(None, EventKind::FleetChanged {})?;
        agents::sync(tx)?;
        schedules::sync(tx)?;
        notifications::sync(tx)
    }
}

/// Moves to the present what a clock that was ahead has left in the future, and would otherwise hold up.
pub(crate) fn follow_clock(tx: &mut Tx<'_>, from: Timestamp) -> Sql<()> {
    tracing::warn!("this machine's clock has gone back from {from} to {}, and the node follows it", tx.now);
    tx.store_setback(from)?;
    tx.end_future_periods()?;
    for task in tx.restart_future_waits()? {
        waits::wake(tx, task)?;
    }
    if let Some(next) = tx.next_deadline()? {
        tx.emit(Effect::Deadline(next));
    }
    schedules::sync(tx)?;
    notifications::sync(tx)?;
    tx.emit(Effect::AlarmsChanged);
    tx.restart_future_alarms(from)
}
