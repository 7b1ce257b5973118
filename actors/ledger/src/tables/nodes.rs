//! The roster in force, and the tickets that add to it.

use rhizo_schemas::{NodeId, PublicKey, Roster, Signed, Timestamp};

use super::{Db, Sql, Tx};

impl Db<'_> {
    pub(crate) fn roster(&self) -> Sql<Option<Signed<Roster>>> {
        let row = self.first("SELECT bytes, signature FROM rosters ORDER BY epoch DESC LIMIT 1", &[])?;
        Ok(row.map(|(bytes, signature)| Signed::from_parts(bytes, signature)))
    }
}

impl Tx<'_> {
    pub(crate) fn roster_of(&self, epoch: u32) -> Sql<Option<Signed<Roster>>> {
        let row = self.first("SELECT bytes, signature FROM rosters WHERE epoch = ?", &[&epoch])?;
        Ok(row.map(|(bytes, signature)| Signed::from_parts(bytes, signature)))
    }

    pub(crate) fn has_enrolled(&self, node: NodeId) -> Sql<bool> {
        Ok(self.first::<bool>("SELECT 1 FROM tickets WHERE node = ?", &[&node])?.is_some())
    }

    /// When it expires, and who has used it.
    pub(crate) fn ticket(&self, key: PublicKey) -> Sql<Option<(Timestamp, Option<NodeId>)>> {
        self.first("SELECT expires, node FROM tickets WHERE key = ?", &[&key])
    }

    pub(crate) fn store_ticket(&self, key: PublicKey, expires: Timestamp, node: Option<NodeId>) -> Sql<()> {
        self.run("DELETE FROM tickets WHERE node IS NULL AND expires <= ?", &[&self.now])?;
        self.run("INSERT OR REPLACE INTO tickets (key, expires, node) VALUES (?, ?, ?)", &[&key, &expires, &node])
            .map(drop)
    }
}
