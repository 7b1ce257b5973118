//! The calls that a person was asked about.

use rhizo_schemas::{Approval, ApprovalId, Decision, Digest, TaskId};
use serde::{Deserialize, Serialize};

use super::{Db, Sql, Tx, sql::Json};

/// The most denials that are kept for one tree.
const MAX_DENIALS: u32 = 1000;

/// The most notes to the operator that stay in the inbox. The event log has them all.
const MAX_NOTES: u32 = 200;

/// A call that was denied because nobody could be asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Denial {
    /// The id of its approval.
    pub id: ApprovalId,
    /// The agents from the root task down to the caller.
    pub chain: Vec<String>,
    /// What was called.
    pub operation: String,
    /// The start of its command or input, with secrets masked.
    pub summary: String,
}

impl Db<'_> {
    pub(crate) fn approval(&self, id: ApprovalId) -> Sql<Option<(Approval, Option<Decision>)>> {
        let row = self.first::<(_, Option<Json<_>>)>("SELECT request, decision FROM approvals WHERE id = ?", &[&id])?;
        Ok(row.map(|(Json(approval), decision)| (approval, decision.map(|decision| decision.0))))
    }

    /// The inbox, oldest first.
    pub(crate) fn waiting_approvals(&self) -> Sql<Vec<Approval>> {
        let rows = self.all("SELECT request FROM approvals WHERE decision IS NULL ORDER BY rowid", &[])?;
        Ok(rows.into_iter().map(|Json(approval)| approval).collect())
    }

    pub(crate) fn has_allowance(&self, origin: TaskId, scope: Digest) -> Sql<bool> {
        let sql = "SELECT 1 FROM allowances WHERE origin = ? AND scope = ?";
        Ok(self.first::<bool>(sql, &[&origin, &scope])?.is_some())
    }

    pub(crate) fn is_unattended(&self, root: TaskId) -> Sql<bool> {
        Ok(self.first::<bool>("SELECT 1 FROM unattended WHERE root = ?", &[&root])?.is_some())
    }
}

impl Tx<'_> {
    pub(crate) fn store_allowance(&self, origin: TaskId, scope: Digest) -> Sql<()> {
        self.run("INSERT OR IGNORE INTO allowances (origin, scope) VALUES (?, ?)", &[&origin, &scope]).map(drop)
    }

    pub(crate) fn store_unattended(&self, root: TaskId, lasts: bool) -> Sql<()> {
        let sql = "INSERT INTO unattended (root, lasts) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET lasts = lasts OR ?2";
        self.run(sql, &[&root, &lasts]).map(drop)
    }

    pub(crate) fn drop_unattended(&self, root: TaskId, even_if_lasting: bool) -> Sql<()> {
        self.run("DELETE FROM unattended WHERE root = ? AND (? OR NOT lasts)", &[&root, &even_if_lasting]).map(drop)
    }

    /// At start: who was away from an earlier process may be there for this one.
    pub(crate) fn forget_who_was_away(&self) -> Sql<()> {
        self.run("DELETE FROM unattended WHERE NOT lasts", &[]).map(drop)
    }

    pub(crate) fn store_denial(&self, root: TaskId, denial: &Denial) -> Sql<()> {
        let sql = "INSERT INTO denials (root, denial) SELECT ?1, ?2 WHERE (SELECT count(*) FROM denials WHERE root = ?1) < ?3";
        self.run(sql, &[&root, &Json(denial), &MAX_DENIALS]).map(drop)
    }

    pub(crate) fn take_denials(&self, root: TaskId) -> Sql<Vec<Denial>> {
        let rows = self.all("SELECT denial FROM denials WHERE root = ? ORDER BY rowid", &[&root])?;
        self.run("DELETE FROM denials WHERE root = ?", &[&root])?;
        Ok(rows.into_iter().map(|Json(denial)| denial).collect())
    }

    pub(crate) fn store_approval(&self, approval: &Approval) -> Sql<()> {
        let sql = "INSERT OR REPLACE INTO approvals (id, task, request, decision)
                   VALUES (?, ?, ?, NULL)";
        self.run(sql, &[&approval.id, &approval.task, &Json(approval)]).map(drop)
    }

    /// Stores a note to the operator under no task, so that no task's end withdraws it. Only the latest are kept.
    pub(crate) fn store_note(&self, note: &Approval) -> Sql<()> {
        self.run("INSERT OR IGNORE INTO approvals (id, task, request) VALUES (?, x'', ?)", &[&note.id, &Json(note)])?;
        let sql = "DELETE FROM approvals WHERE rowid IN
                   (SELECT rowid FROM approvals WHERE task = x'' ORDER BY rowid DESC LIMIT -1 OFFSET ?)";
        self.run(sql, &[&MAX_NOTES]).map(drop)
    }

    pub(crate) fn store_decision(&self, id: ApprovalId, decision: &Decision) -> Sql<()> {
        self.run("UPDATE approvals SET decision = ? WHERE id = ?", &[&Json(decision), &id]).map(drop)
    }

    pub(crate) fn drop_approval(&self, id: ApprovalId) -> Sql<()> {
        self.run("DELETE FROM approvals WHERE id = ?", &[&id]).map(drop)
    }

    /// Drops a job's approvals, and returns those that were still waiting.
    pub(crate) fn take_approvals(&self, task: TaskId) -> Sql<Vec<Approval>> {
        let rows =
            self.all("SELECT request, decision IS NULL FROM approvals WHERE task = ? ORDER BY rowid", &[&task])?;
        if !rows.is_empty() {
            self.run("DELETE FROM approvals WHERE task = ?", &[&task])?;
        }
        Ok(rows.into_iter().filter_map(|(Json(approval), waits): (_, bool)| waits.then_some(approval)).collect())
    }
}
