//! What shows that a ledger is an earlier state of itself, and what waits for the operator once it is.

use rhizo_schemas::{Ack, Envelope, MailId, Mark, MemberRecord, NodeId, Signed, TaskId, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Db, Sql, Tx, select_jobs};
use crate::job::JobRow;

/// What waits for the operator, since the node's state was restored from a backup.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rollback {
    /// When the node noticed it.
    pub noticed: Timestamp,
    /// The roots of the held work that may have been done already, in whole or in part.
    pub in_doubt: Vec<TaskId>,
    /// The names of the nodes that have yet to repeat what this one has lost.
    pub awaited_nodes: Vec<String>,
}

#[derive(Clone, Copy)]
pub(crate) struct RollbackRow {
    pub(crate) id: MailId,
    pub(crate) epoch: u32,
    pub(crate) is_open: bool,
}

/// This node's answer to a peer's rollback.
#[derive(Clone, Copy)]
pub(crate) struct PeerRollback {
    pub(crate) id: MailId,
    pub(crate) heard: Timestamp,
    pub(crate) last_entry: i64,
}

/// How far a peer has come in helping this node catch up.
pub(crate) enum Asked {
    Never,
    Silent,
    Answered(Timestamp),
}

impl Db<'_> {
    pub(crate) fn count_opening(&self, file: &str, witnessed: i64) -> Sql<i64> {
        let sql =
            "INSERT INTO openings (one, count, file, is_copy) VALUES (1, ?2 + 1, ?1, ?2 > 0) ON CONFLICT DO UPDATE
                   SET is_copy = is_copy OR file != ?1 OR count < ?2, file = ?1, count = max(count, ?2) + 1";
        self.run(sql, &[&file, &witnessed])?;
        Ok(self.first("SELECT count FROM openings", &[])?.unwrap_or(0))
    }

    pub(crate) fn rollback(&self) -> Sql<Option<RollbackRow>> {
        let row = self.first("SELECT id, epoch, is_open FROM rollback", &[])?;
        Ok(row.map(|(id, epoch, is_open)| RollbackRow { id, epoch, is_open }))
    }

    pub(crate) fn is_catching_up(&self) -> Sql<bool> {
        Ok(self.rollback()?.is_some_and(|rollback| rollback.is_open))
    }

    pub(crate) fn pending_rollback(&self) -> Sql<Option<Rollback>> {
        let Some(rollback) = self.rollback()? else { return Ok(None) };
        let holds = "SELECT 1 FROM held_jobs h WHERE EXISTS (SELECT 1 FROM jobs WHERE open AND root = h.root)";
        if !rollback.is_open && self.first::<bool>(holds, &[])?.is_none() {
            return Ok(None);
        }
        let in_doubt =
            "SELECT DISTINCT h.root FROM held_jobs h JOIN jobs USING (task) WHERE open AND in_doubt ORDER BY 1";
        let awaited = "SELECT name FROM asked_peers JOIN nodes ON id = node WHERE current AND answered IS NULL AND ? ORDER BY name";
        Ok(Some(Rollback {
            noticed: rollback.id.made_at(),
            in_doubt: self.all(in_doubt, &[])?,
            awaited_nodes: self.all(awaited, &[&rollback.is_open])?,
        }))
    }

    pub(crate) fn is_held_by_rollback(&self, root: TaskId) -> Sql<bool> {
        let sql = "SELECT 1 FROM held_jobs WHERE root = ?1 AND EXISTS (SELECT 1 FROM jobs WHERE open AND root = ?1)";
        Ok(self.first::<bool>(sql, &[&root])?.is_some())
    }
}

impl Tx<'_> {
    /// Whether an opening has found the ledger to be a copy. It says so once.
    pub(crate) fn take_copy_flag(&self) -> Sql<bool> {
        Ok(self.run("UPDATE openings SET is_copy = 0 WHERE is_copy", &[])? > 0)
    }

    pub(crate) fn next_mark(&self, run: MailId) -> Sql<Mark> {
        let sql =
            "INSERT INTO runs (id, marks) VALUES (?, 1) ON CONFLICT DO UPDATE SET marks = marks + 1 RETURNING marks";
        Ok(Mark { run, number: self.first(sql, &[&run])?.unwrap_or(1) })
    }

    pub(crate) fn has_made(&self, mark: Mark) -> Sql<bool> {
        let sql = "SELECT 1 FROM runs WHERE id = ? AND marks >= ?";
        Ok(self.first::<bool>(sql, &[&mark.run, &mark.number])?.is_some())
    }

    /// From now on no mark of this run, which is over, is news.
    pub(crate) fn write_off_run(&self, run: MailId) -> Sql<()> {
        self.run("INSERT OR REPLACE INTO runs (id, marks) VALUES (?, ?)", &[&run, &i64::MAX]).map(drop)
    }

    pub(crate) fn marked_ack(&self, peer: NodeId) -> Sql<Option<Signed<Ack>>> {
        let row = self.first("SELECT bytes, signature FROM peer_marks WHERE node = ?", &[&peer])?;
        Ok(row.map(|(bytes, signature)| Signed::from_parts(bytes, signature)))
    }

    pub(crate) fn store_marked_ack(&self, peer: NodeId, ack: &Signed<Ack>) -> Sql<()> {
        self.run(
            "INSERT OR REPLACE INTO peer_marks (node, bytes, signature) VALUES (?, ?, ?)",
            &[&peer, &ack.bytes, &ack.signature],
        )
        .map(drop)
    }

    /// Stores a new rollback, of which no peer has been asked yet.
    pub(crate) fn store_rollback(&self, rollback: RollbackRow) -> Sql<()> {
        self.run("DELETE FROM asked_peers", &[])?;
        let sql = "INSERT OR REPLACE INTO rollback (one, id, epoch, is_open)
                   VALUES (1, ?, ?, ?)";
        self.run(sql, &[&rollback.id, &rollback.epoch, &rollback.is_open]).map(drop)
    }

    /// Closes the rollback, and returns the roots that it held and that are not paused.
    pub(crate) fn close_rollback(&self) -> Sql<Vec<TaskId>> {
        let roots =
            self.all("SELECT task FROM roots WHERE NOT paused AND task IN (SELECT root FROM held_jobs)", &[])?;
        self.run("DELETE FROM held_jobs", &[])?;
        self.run("UPDATE rollback SET is_open = 0", &[])?;
        Ok(roots)
    }

    pub(crate) fn has_timers(&self) -> Sql<bool> {
        Ok(self.first::<bool>("SELECT 1 FROM alarms WHERE task IS NULL", &[])?.is_some())
    }

    pub(crate) fn delete_unused_tickets(&self) -> Sql<()> {
        self.run("DELETE FROM tickets WHERE node IS NULL", &[]).map(drop)
    }

    pub(crate) fn ask_peer(&self, peer: NodeId) -> Sql<()> {
        self.run("INSERT OR IGNORE INTO asked_peers (node, answered) VALUES (?, NULL)", &[&peer]).map(drop)
    }

    pub(crate) fn asked(&self, peer: NodeId) -> Sql<Asked> {
        let row = self.first::<Option<Timestamp>>("SELECT answered FROM asked_peers WHERE node = ?", &[&peer])?;
        Ok(row.map_or(Asked::Never, |answered| answered.map_or(Asked::Silent, Asked::Answered)))
    }

    pub(crate) fn silent_peers(&self) -> Sql<Vec<NodeId>> {
        self.all("SELECT node FROM asked_peers JOIN nodes ON id = node WHERE current AND answered IS NULL", &[])
    }

    pub(crate) fn store_answer(&self, peer: NodeId, heard: Timestamp) -> Sql<()> {
        self.run("UPDATE asked_peers SET answered = ? WHERE node = ?", &[&heard, &peer]).map(drop)
    }

    /// The open tasks that this peer has accepted.
    pub(crate) fn awaited_from(&self, peer: NodeId, most: u32) -> Sql<Vec<TaskId>> {
        let sql = "SELECT task FROM delegations INDEXED BY open_delegations_by_deadline
                   WHERE outcome IS NULL AND accepted AND recipient_node = ? LIMIT ?";
        self.all(sql, &[&peer, &most])
    }

    pub(crate) fn open_jobs(&self) -> Sql<Vec<JobRow>> {
        self.all(select_jobs!("INDEXED BY open_jobs_by_deadline WHERE open ORDER BY mail"), &[])
    }

    pub(crate) fn hold_job(&self, task: TaskId, root: TaskId, in_doubt: bool) -> Sql<()> {
        self.hold(root)?;
        self.run("INSERT OR REPLACE INTO held_jobs (task, root, in_doubt) VALUES (?, ?, ?)", &[&task, &root, &in_doubt])
            .map(drop)
    }

    /// The open jobs that a rollback holds, oldest first, each with whether it is in doubt.
    pub(crate) fn held_jobs(&self) -> Sql<Vec<(TaskId, bool)>> {
        self.all("SELECT task, in_doubt FROM held_jobs JOIN jobs USING (task) WHERE open ORDER BY mail", &[])
    }

    pub(crate) fn peer_rollback(&self, peer: NodeId) -> Sql<Option<PeerRollback>> {
        let row = self.first("SELECT id, at, outbox FROM peer_rollbacks WHERE node = ?", &[&peer])?;
        Ok(row.map(|(id, heard, last_entry)| PeerRollback { id, heard, last_entry }))
    }

    /// Notes that all which this peer has lost is in the outbox now.
    pub(crate) fn store_peer_rollback(&self, peer: NodeId, id: MailId) -> Sql<()> {
        let sql = "INSERT OR REPLACE INTO peer_rollbacks (node, id, at, outbox)
                   SELECT ?, ?, ?, coalesce(max(seq), 0) FROM outbox";
        self.run(sql, &[&peer, &id, &self.now]).map(drop)
    }

    pub(crate) fn has_entries_up_to(&self, peer: NodeId, last: i64) -> Sql<bool> {
        Ok(self.first::<bool>("SELECT 1 FROM outbox WHERE node = ? AND seq <= ?", &[&peer, &last])?.is_some())
    }

    /// The latest record of each member that a node has ever had.
    pub(crate) fn records_of_node(&self, node: NodeId) -> Sql<Vec<Signed<MemberRecord>>> {
        let sql = "SELECT r.bytes, r.signature FROM members m JOIN member_records r USING (key, node, version)
                   WHERE m.node = ? ORDER BY m.name, m.key";
        let rows = self.all(sql, &[&node])?;
        Ok(rows.into_iter().map(|(bytes, signature)| Signed::from_parts(bytes, signature)).collect())
    }

    /// The numbers of the mails that this node has sent that peer, and that have yet to expire.
    pub(crate) fn live_mail_to(&self, peer: NodeId) -> Sql<Vec<i64>> {
        let mut numbers = Vec::new();
        let sql = "SELECT seq, bytes, signature FROM mail WHERE forget_at IS NULL AND refusal IS NULL ORDER BY seq";
        self.each(sql, |(seq, bytes, signature)| {
            let mail = Signed::<Envelope>::from_parts(bytes, signature).claim();
            if mail.is_ok_and(|mail| mail.recipient.member.node == peer && self.now < mail.expires) {
                numbers.push(seq);
            }
            Ok(())
        })?;
        Ok(numbers)
    }
}
