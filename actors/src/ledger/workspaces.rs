//! Which jobs work in a place of their own, and which of those hold it now.

use rhizo_schemas::TaskId;
use rusqlite::Row;

use super::{
    Db, Sql, Tx,
    sql::{FromRow, Json, column},
};
use crate::ports::Place;

/// One job's use of a place.
#[derive(Clone, Debug)]
pub struct Tenancy {
    /// The job.
    pub task: TaskId,
    /// Its place.
    pub place: Place,
    /// The branch, once it exists.
    pub branch: Option<String>,
    /// Whether the place is yet to be released.
    pub leased: bool,
    /// The root of the job's tree.
    pub root: TaskId,
    /// Whether the job is.
    pub open: bool,
}

impl FromRow for Tenancy {
    fn from_row(row: &Row<'_>) -> Sql<Self> {
        Ok(Self {
            task: column(row, 0)?,
            place: column::<Json<_>>(row, 1)?.0,
            branch: column(row, 2)?,
            leased: column(row, 3)?,
            root: column(row, 4)?,
            open: column(row, 5)?,
        })
    }
}

impl Db<'_> {
    pub(crate) fn tenancy(&self, task: TaskId) -> Sql<Option<Tenancy>> {
        self.first("SELECT w.*, root, open FROM workspaces w JOIN jobs USING (task) WHERE task = ?", &[&task])
    }

    pub(crate) fn tenancies(&self) -> Sql<Vec<Tenancy>> {
        self.all("SELECT w.*, root, open FROM workspaces w CROSS JOIN jobs USING (task) ORDER BY task", &[])
    }

    /// Those whose jobs have ended.
    pub(crate) fn unreleased(&self) -> Sql<Vec<Tenancy>> {
        let sql = "SELECT w.*, root, open FROM workspaces w CROSS JOIN jobs USING (task) WHERE leased AND NOT open ORDER BY task";
        self.all(sql, &[])
    }
}

impl Tx<'_> {
    pub(crate) fn store_place(&self, task: TaskId, place: &Place) -> Sql<()> {
        self.run("INSERT OR IGNORE INTO workspaces (task, place) VALUES (?, ?)", &[&task, &Json(place)]).map(drop)
    }

    /// Returns whether that changed it.
    pub(crate) fn set_leased(&self, task: TaskId, leased: bool) -> Sql<bool> {
        self.env.method_may_end();
        Ok(self.run("UPDATE workspaces SET leased = ?1 WHERE task = ?2 AND leased != ?1", &[&leased, &task])? > 0)
    }

    pub(crate) fn store_branch(&self, task: TaskId, branch: Option<&str>) -> Sql<()> {
        self.run("UPDATE workspaces SET branch = ? WHERE task = ?", &[&branch, &task]).map(drop)
    }
}
