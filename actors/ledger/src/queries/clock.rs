//! What a ledger shows of clocks that were wrong.

use rhizo_schemas::Timestamp;

use crate::tables::{Db, MAX_STEP_BACK, Sql};

/// So many of the latest events are searched for refusals.
const RECENT_EVENTS: u32 = 1000;

/// What a ledger shows of clocks that were wrong.
#[derive(Debug)]
#[non_exhaustive]
pub struct ClockReport {
    /// The time of its last commit, if that is so far ahead that the node will go back at its next start.
    pub ahead: Option<Timestamp>,
    /// The time that the node has been set back from, while that is still to come.
    pub set_back_from: Option<Timestamp>,
    /// How many mails it has lately refused as expired.
    pub expired: u32,
}

pub(super) fn report(db: Db<'_>, now: Timestamp) -> Sql<ClockReport> {
    let last_commit = db.first::<Timestamp>("SELECT clock FROM node", &[])?;
    let set_back_from = db.set_back_from()?;
    let sql = "SELECT count(*) FROM (SELECT at, kind FROM events ORDER BY seq DESC LIMIT ?1)
               WHERE kind ->> 'event' = 'mail_refused' AND kind ->> 'reason' = 'Expired' AND at > ?2 - 3600000";
    Ok(ClockReport {
        ahead: last_commit.filter(|time| time.since(now) > MAX_STEP_BACK),
        set_back_from: set_back_from.filter(|time| *time > now),
        expired: db.first(sql, &[&RECENT_EVENTS, &now])?.unwrap_or(0),
    })
}
