//! What other nodes have yet to acknowledge.

use rhizo_schemas::{Digest, Item, MemberRecord, NodeId, Signed, TaskId, Timestamp};

use super::{Db, Sql, Tx};
use crate::effect::Effect;

impl Db<'_> {
    pub(crate) fn outbox(&self) -> Sql<Vec<(NodeId, i64)>> {
        self.all("SELECT node, seq FROM outbox ORDER BY seq", &[])
    }

    /// An entry's encoded item, unless it has been acknowledged or has expired.
    pub(crate) fn outbox_item(&self, seq: i64) -> Sql<Option<Vec<u8>>> {
        self.first("SELECT item FROM outbox WHERE seq = ?", &[&seq])
    }

    pub(crate) fn backlog(&self, node: NodeId) -> Sql<u32> {
        Ok(self.first("SELECT backlog FROM nodes WHERE id = ?", &[&node])?.unwrap_or(0))
    }
}

impl Tx<'_> {
    pub(crate) fn enqueue(&mut self, node: NodeId, item: &Item, task: Option<TaskId>, expires: Timestamp) -> Sql<()> {
        let discreet = self.without_private_description(item);
        let item = discreet.as_ref().unwrap_or(item);
        let about = match item {
            Item::Mail(_) => None,
            Item::Roster(_) => Some(self.settings.mesh),
            Item::Member(record) => record.claim().ok().map(|record| record.member.key),
        };
        // So that what waits for a node that is away does not grow with each change.
        if let Some(about) = about {
            self.run("DELETE FROM outbox WHERE about = ? AND node = ?", &[&about, &node])?;
        }
        let sql = "INSERT INTO outbox (node, digest, item, task, expires, about) VALUES (?, ?, ?, ?, ?, ?)";
        let bytes = item.encode();
        let seq = self.insert(sql, &[&node, &item.digest(), &bytes, &task, &expires, &about])?;
        self.emit(Effect::Send { node, entry: seq, item: bytes });
        self.emit(Effect::Deadline(expires));
        Ok(())
    }

    /// The record of an agent that is not `remote`, as other nodes get it. They need its name and key to admit its mail.
    fn without_private_description(&self, item: &Item) -> Option<Item> {
        let Item::Member(record) = item else { return None };
        let claim = record.claim().ok()?;
        if claim.remote || claim.description.is_empty() {
            return None;
        }
        // What is signed anew must be this node's own word, and not that of an edited ledger.
        self.settings.verifier.verify(record.clone()).ok()?;
        Some(Item::Member(Signed::new(&MemberRecord { description: String::new(), ..claim }, &self.settings.key)))
    }

    /// Clears one entry, and returns its number and the task that it opened.
    pub(crate) fn dequeue(&self, node: NodeId, digest: Digest) -> Sql<Option<(i64, Option<TaskId>)>> {
        self.first("DELETE FROM outbox WHERE digest = ? AND node = ? RETURNING seq, task", &[&digest, &node])
    }

    pub(crate) fn clear_outbox_for(&mut self, node: NodeId) -> Sql<()> {
        self.pending.effects.retain(|effect| !matches!(effect, Effect::Send { node: to, .. } if *to == node));
        self.run("DELETE FROM outbox WHERE node = ?", &[&node]).map(drop)
    }

    pub(crate) fn expire_outbox(&self) -> Sql<()> {
        self.run("DELETE FROM outbox WHERE expires <= ?", &[&self.now]).map(drop)
    }

    /// When the next task, job or entry of the outbox expires, or the next wait is due.
    pub(crate) fn next_deadline(&self) -> Sql<Option<Timestamp>> {
        let sql = "SELECT min(at) FROM (
                       SELECT min(deadline) AS at FROM delegations WHERE outcome IS NULL
                       UNION ALL SELECT min(deadline) FROM jobs WHERE open
                       UNION ALL SELECT min(due) FROM waits WHERE open
                       UNION ALL SELECT min(expires) FROM outbox)";
        Ok(self.first(sql, &[])?.flatten())
    }
}
