//! Following a clock that was set back.

use crate::ledger::{Sql, Tx};

/// Moves to the present what a clock that was ahead has left in the future, and would otherwise hold up.
pub(crate) fn follow(tx: &mut Tx<'_>) -> Sql<()> {
    let Some(from) = tx.env.clock.take_setback(tx.now) else { return Ok(()) };
    tracing::warn!("this machine's clock has gone back from {from} to {}, and the node follows it", tx.now);
    tx.store_setback(from)?;
    tx.end_future_periods()?;
    tx.restart_future_alarms(from)
}
