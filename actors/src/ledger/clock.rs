//! What the ledger knows of its node's clock.

use rhizo_schemas::{Envelope, Error, Timestamp};

use super::{Db, Records, Sql, Tx};
use crate::clock::MAX_STEP_BACK;

/// So many of the latest events are searched for refusals.
const RECENT_EVENTS: u32 = 1000;

/// What a ledger shows of clocks that were wrong.
#[derive(Debug)]
pub struct ClockReport {
    /// The time of its last commit, if that is so far ahead that the node will go back at its next start.
    pub ahead: Option<Timestamp>,
    /// The time that the node has been set back from, while that is still to come.
    pub set_back_from: Option<Timestamp>,
    /// How many mails it has lately refused as expired.
    pub expired: u32,
}

impl Records {
    /// Compares the ledger with the clock's reading.
    pub fn clock(&self, now: Timestamp) -> Result<ClockReport, Error> {
        self.0.with(|db| {
            let last_commit = db.first::<Timestamp>("SELECT clock FROM node", &[])?;
            let set_back_from = db.set_back_from()?;
            let sql = "SELECT count(*) FROM (SELECT at, kind FROM events ORDER BY seq DESC LIMIT ?1)
                       WHERE kind ->> 'event' = 'mail_refused' AND kind ->> 'reason' = 'Expired' AND at > ?2 - 3600000";
            Ok(ClockReport {
                ahead: last_commit.filter(|time| time.since(now) > MAX_STEP_BACK),
                set_back_from: set_back_from.filter(|time| *time > now),
                expired: db.first(sql, &[&RECENT_EVENTS, &now])?.unwrap_or(0),
            })
        })
    }
}

impl Db<'_> {
    /// The latest time from which the clock was ever set back.
    pub(crate) fn set_back_from(&self) -> Sql<Option<Timestamp>> {
        Ok(self.first("SELECT max(was) FROM setbacks", &[])?.flatten())
    }

    /// Whether this could be a copy of a mail whose id was deleted once it had expired.
    pub(crate) fn may_have_forgotten(&self, mail: &Envelope) -> Sql<bool> {
        let sql = "SELECT 1 FROM forgotten WHERE sender IN (?, x'') AND id >= ? AND expires >= ?";
        Ok(self.first::<bool>(sql, &[&mail.sender.key, &mail.id, &mail.expires])?.is_some())
    }
}

impl Tx<'_> {
    pub(crate) fn store_setback(&self, from: Timestamp) -> Sql<()> {
        self.run("DELETE FROM setbacks WHERE was <= ?", &[&from])?;
        self.run("INSERT INTO setbacks VALUES (?)", &[&from]).map(drop)
    }

    /// What was spent in a period that is yet to come counts in the present one.
    pub(crate) fn end_future_periods(&self) -> Sql<()> {
        self.run("UPDATE accounts SET since = ?1 WHERE since > ?1", &[&self.now]).map(drop)
    }

    /// Begins again the wait of each alarm that was set at a time yet to come. One that names none was set at `latest`.
    pub(crate) fn restart_future_alarms(&self, latest: Timestamp) -> Sql<()> {
        let sql = "UPDATE alarms SET due = ?1 + max(0, due - coalesce(set_at, ?2)), set_at = ?1
                   WHERE coalesce(set_at, ?2) > ?1";
        self.env.alarms_changed.notify_waiters();
        self.run(sql, &[&self.now, &latest]).map(drop)
    }
}
