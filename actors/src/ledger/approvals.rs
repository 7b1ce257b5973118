//! The calls that a person was asked about.

use rhizo_schemas::{Approval, ApprovalId, Decision, Digest, TaskId};

use super::{Db, Sql, Tx, sql::Json};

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

    pub(crate) fn has_allowance(&self, root: TaskId, scope: Digest) -> Sql<bool> {
        Ok(self.first::<bool>("SELECT 1 FROM allowances WHERE root = ? AND scope = ?", &[&root, &scope])?.is_some())
    }
}

impl Tx<'_> {
    pub(crate) fn store_allowance(&self, root: TaskId, scope: Digest) -> Sql<()> {
        self.run("INSERT OR IGNORE INTO allowances VALUES (?, ?)", &[&root, &scope]).map(drop)
    }

    pub(crate) fn store_approval(&self, approval: &Approval) -> Sql<()> {
        let sql = "INSERT OR REPLACE INTO approvals VALUES (?, ?, ?, NULL)";
        self.run(sql, &[&approval.id, &approval.task, &Json(approval)]).map(drop)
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
