//! Which jobs work in a place of their own, and which of those hold it now.

use std::collections::BTreeSet;

use rhizo_schemas::TaskId;
use rusqlite::Row;

use super::{
    Db, Sql, Tx,
    sql::{FromRow, Json, column},
};
use crate::{ports::Place, rules::admission};

/// A job's use of a place, or a place that a job has made with `mesh.merge`.
#[derive(Clone, Debug)]
pub struct Tenancy {
    /// What a sender names the place by: the job, or the id of a merged place.
    pub task: TaskId,
    /// Its place.
    pub place: Place,
    /// The branch, once it exists.
    pub branch: Option<String>,
    /// Whether the place is yet to be released.
    pub leased: bool,
    /// The job that works in the place, or has made it.
    pub job: TaskId,
    /// The root of the job's tree.
    pub root: TaskId,
    /// Whether the job is open.
    pub open: bool,
}

impl FromRow for Tenancy {
    fn from_row(row: &Row<'_>) -> Sql<Self> {
        Ok(Self {
            task: column(row, 0)?,
            place: column::<Json<_>>(row, 1)?.0,
            branch: column(row, 2)?,
            leased: column(row, 3)?,
            job: column(row, 4)?,
            root: column(row, 5)?,
            open: column(row, 6)?,
        })
    }
}

/// A merged place has no job of its own, so its row names the one that made it.
macro_rules! tenancies {
    ($rest:literal) => {
        concat!(
            "SELECT w.*, j.task, root, open FROM workspaces w CROSS JOIN jobs j ",
            "ON j.task = coalesce(unhex(place ->> 'merged_by'), w.task) ",
            $rest
        )
    };
}

impl Db<'_> {
    pub(crate) fn tenancy(&self, task: TaskId) -> Sql<Option<Tenancy>> {
        self.first(tenancies!("WHERE w.task = ?"), &[&task])
    }

    pub(crate) fn tenancies(&self) -> Sql<Vec<Tenancy>> {
        self.all(tenancies!("ORDER BY w.task"), &[])
    }

    /// The tenancies whose jobs have ended, and whose places are yet to be released.
    pub(crate) fn unreleased(&self) -> Sql<Vec<Tenancy>> {
        self.all(tenancies!("WHERE leased AND NOT open ORDER BY w.task"), &[])
    }

    /// The jobs that work in a place, or wait to.
    pub(crate) fn workers_in(&self, place: TaskId) -> Sql<Vec<Tenancy>> {
        let sql =
            tenancies!("WHERE unhex(place ->> 'id') = ? AND j.task = w.task AND (open OR leased) ORDER BY w.task");
        self.all(sql, &[&place])
    }

    /// The tenancies of a task, of the tasks that it continues, and of all that those have delegated.
    pub(crate) fn tenancies_under(&self, task: TaskId) -> Sql<Vec<Tenancy>> {
        let mut conversation = BTreeSet::from([task]);
        let mut latest = task;
        while let Some(earlier) = self.continued_by(latest)?
            && conversation.insert(earlier)
        {
            latest = earlier;
        }
        let mut under = Vec::new();
        for tenancy in self.tenancies()? {
            let mut above = Some(tenancy.job);
            while let Some(job) = above.filter(|job| !conversation.contains(job)) {
                above = self.delegation(job)?.and_then(|sent| sent.parent);
            }
            if above.is_some() || conversation.contains(&tenancy.root) {
                under.push(tenancy);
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
    pub(crate) fn store_place(&self, task: TaskId, place: &Place) -> Sql<()> {
        self.run("INSERT OR IGNORE INTO workspaces (task, place) VALUES (?, ?)", &[&task, &Json(place)]).map(drop)
    }

    pub(crate) fn store_merged_place(&self, maker: TaskId, place: &Place) -> Sql<()> {
        let sql = "INSERT OR IGNORE INTO workspaces (task, place) VALUES (?, json_set(?, '$.merged_by', hex(?)))";
        self.run(sql, &[&place.id, &Json(place), &maker]).map(drop)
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
