//! Which jobs work in a workspace of their own, and which of those hold it now.

use std::collections::BTreeSet;

use rhizo_schemas::TaskId;
use rusqlite::Row;

use super::{
    Db, Sql, Tx,
    sql::{FromRow, Json, column},
};
use crate::{job::WorkspaceSpec, rules::admission};

/// A job's use of a workspace, or a workspace that a job has made with `mesh.merge`.
#[derive(Clone, Debug)]
pub struct WorkspaceLease {
    /// What a sender names the workspace by: the job, or the id of a merged workspace.
    pub task: TaskId,
    /// Its workspace.
    pub workspace: WorkspaceSpec,
    /// The branch, once it exists.
    pub branch: Option<String>,
    /// Whether the workspace is yet to be released.
    pub leased: bool,
    /// The job that works in the workspace, or has made it.
    pub job: TaskId,
    /// The root of the job's tree.
    pub root: TaskId,
    /// Whether the job is open.
    pub open: bool,
}

impl FromRow for WorkspaceLease {
    fn from_row(row: &Row<'_>) -> Sql<Self> {
        Ok(Self {
            task: column(row, 0)?,
            workspace: column::<Json<_>>(row, 1)?.0,
            branch: column(row, 2)?,
            leased: column(row, 3)?,
            job: column(row, 4)?,
            root: column(row, 5)?,
            open: column(row, 6)?,
        })
    }
}

/// A merged workspace has no job of its own, so its row names the one that made it.
macro_rules! leases {
    ($rest:literal) => {
        concat!(
            "SELECT w.task, w.place, w.branch, w.leased, j.task, root, open FROM workspaces w CROSS JOIN jobs j ",
            "ON j.task = coalesce(unhex(place ->> 'merged_by'), w.task) ",
            $rest
        )
    };
}

impl Db<'_> {
    pub(crate) fn lease(&self, task: TaskId) -> Sql<Option<WorkspaceLease>> {
        self.first(leases!("WHERE w.task = ?"), &[&task])
    }

    pub(crate) fn leases(&self) -> Sql<Vec<WorkspaceLease>> {
        self.all(leases!("ORDER BY w.task"), &[])
    }

    /// The leases whose jobs have ended, and whose workspaces are yet to be released.
    pub(crate) fn unreleased(&self) -> Sql<Vec<WorkspaceLease>> {
        self.all(leases!("WHERE leased AND NOT open ORDER BY w.task"), &[])
    }

    /// The jobs that work in a workspace, or wait to.
    pub(crate) fn workers_in(&self, workspace: TaskId) -> Sql<Vec<WorkspaceLease>> {
        let sql = leases!("WHERE unhex(place ->> 'id') = ? AND j.task = w.task AND (open OR leased) ORDER BY w.task");
        self.all(sql, &[&workspace])
    }

    /// The leases of a task, of the tasks that it continues, and of all that those have delegated.
    pub(crate) fn leases_under(&self, task: TaskId) -> Sql<Vec<WorkspaceLease>> {
        let mut conversation = BTreeSet::from([task]);
        let mut latest = task;
        while let Some(earlier) = self.continued_by(latest)?
            && conversation.insert(earlier)
        {
            latest = earlier;
        }
        let mut under = Vec::new();
        for lease in self.leases()? {
            let mut above = Some(lease.job);
            while let Some(job) = above.filter(|job| !conversation.contains(job)) {
                above = self.delegation(job)?.and_then(|sent| sent.parent);
            }
            if above.is_some() || conversation.contains(&lease.root) {
                under.push(lease);
            }
        }
        Ok(under)
    }

    fn continued_by(&self, task: TaskId) -> Sql<Option<TaskId>> {
        let Some(job) = self.job(task)? else { return Ok(None) };
        let mail = self.signed_mail(job.id.mail)?.and_then(|(_, signed)| signed.claim().ok());
        Ok(mail.filter(|mail| mail.task == task).and_then(|mail| admission::options(&mail).ok()?.continues))
    }
}

impl Tx<'_> {
    pub(crate) fn store_workspace(&self, task: TaskId, workspace: &WorkspaceSpec) -> Sql<()> {
        self.run("INSERT OR IGNORE INTO workspaces (task, place) VALUES (?, ?)", &[&task, &Json(workspace)]).map(drop)
    }

    pub(crate) fn store_merged_workspace(&self, maker: TaskId, workspace: &WorkspaceSpec) -> Sql<()> {
        let sql = "INSERT OR IGNORE INTO workspaces (task, place) VALUES (?, json_set(?, '$.merged_by', hex(?)))";
        self.run(sql, &[&workspace.id, &Json(workspace), &maker]).map(drop)
    }

    /// Returns whether that changed it.
    pub(crate) fn set_leased(&mut self, task: TaskId, leased: bool) -> Sql<bool> {
        self.wake_methods();
        Ok(self.run("UPDATE workspaces SET leased = ?1 WHERE task = ?2 AND leased != ?1", &[&leased, &task])? > 0)
    }

    pub(crate) fn store_branch(&self, task: TaskId, branch: Option<&str>) -> Sql<()> {
        self.run("UPDATE workspaces SET branch = ? WHERE task = ?", &[&branch, &task]).map(drop)
    }
}
