//! What the ledger knows of its node's clock.

use std::time::Duration;

use rhizo_schemas::{Envelope, Timestamp};

use super::{Db, Sql, Tx};

/// A wall clock that goes back by more than this has been corrected, and the node follows it.
pub const MAX_STEP_BACK: Duration = Duration::from_secs(60);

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
    pub(crate) fn store_clock(&self) -> Sql<()> {
        self.run("UPDATE node SET clock = ?", &[&self.now]).map(drop)
    }

    pub(crate) fn store_setback(&self, from: Timestamp) -> Sql<()> {
        self.run("DELETE FROM setbacks WHERE was <= ?", &[&from])?;
        self.run("INSERT INTO setbacks (was) VALUES (?)", &[&from]).map(drop)
    }

    /// What was spent in a period that is yet to come counts in the present one.
    pub(crate) fn end_future_periods(&self) -> Sql<()> {
        self.run("UPDATE accounts SET since = ?1 WHERE since > ?1", &[&self.now]).map(drop)
    }

    /// Begins again the wait of each alarm that was set at a time yet to come. One that names none was set at `latest`.
    pub(crate) fn restart_future_alarms(&self, latest: Timestamp) -> Sql<()> {
        let sql = "UPDATE alarms SET due = ?1 + max(0, due - coalesce(set_at, ?2)), set_at = ?1
                   WHERE coalesce(set_at, ?2) > ?1";
        self.run(sql, &[&self.now, &latest]).map(drop)
    }
}
