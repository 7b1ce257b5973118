//! The recipient's side of tasks and notes.

use rhizo_schemas::{Address, Envelope, Identity, Kind, PublicKey, SessionId, Spend, TaskId, Timestamp};
use rusqlite::Row;

use super::{
    Db, Sql, Tx,
    sql::{FromRow, Json, column},
};
use crate::{
    effect::Effect,
    job::{JobRef, JobRow, Rest, Shutdown},
    rules::authority::Grants,
};

/// Where a new job stands among the others.
pub(crate) struct Placement {
    pub(crate) keyed_session: Option<TaskId>,
    pub(crate) is_in_line: bool,
    pub(crate) compensates: bool,
}

impl FromRow for JobRef {
    fn from_row(row: &Row<'_>) -> Sql<Self> {
        Ok(Self { task: column(row, 0)?, mail: column(row, 1)?, agent: column(row, 2)? })
    }
}

/// Selects a [`JobRow`], given the rest of the statement.
macro_rules! select_jobs {
    ($rest:literal) => {
        concat!(
            "SELECT task, mail, agent, session, sender_node, sender, reply_to, note, root, deadline, expires, started,
                    crashes, spend, open, rest, keyed_session, compensates FROM jobs ",
            $rest
        )
    };
}
pub(crate) use select_jobs;

impl FromRow for JobRow {
    fn from_row(row: &Row<'_>) -> Sql<Self> {
        Ok(Self {
            id: JobRef::from_row(row)?,
            session: column(row, 3)?,
            sender: Address {
                member: Identity { node: column(row, 4)?, key: column(row, 5)? },
                session: column(row, 6)?,
            },
            note: column(row, 7)?,
            root: column(row, 8)?,
            deadline: column(row, 9)?,
            expires: column(row, 10)?,
            started: column(row, 11)?,
            crashes: column(row, 12)?,
            spend: column::<Option<Json<Spend>>>(row, 13)?.map(|spend| spend.0).unwrap_or_default(),
            open: column(row, 14)?,
            rest: column(row, 15)?,
            keyed_session: column(row, 16)?,
            compensates: column(row, 17)?,
        })
    }
}

impl Db<'_> {
    pub(crate) fn job(&self, task: TaskId) -> Sql<Option<JobRow>> {
        self.first(select_jobs!("WHERE task = ?"), &[&task])
    }

    pub(crate) fn open_job(&self, task: TaskId) -> Sql<Option<JobRow>> {
        Ok(self.job(task)?.filter(|job| job.open))
    }

    pub(crate) fn first_open_job_of(&self, agent: PublicKey) -> Sql<Option<JobRow>> {
        self.first(select_jobs!("WHERE open AND agent = ? ORDER BY mail LIMIT 1"), &[&agent])
    }

    pub(crate) fn first_open_job_under(&self, root: TaskId) -> Sql<Option<JobRow>> {
        self.first(select_jobs!("WHERE open AND root = ? LIMIT 1"), &[&root])
    }

    /// The first open job of a tree that ends with its root. Compensations do not.
    pub(crate) fn first_stoppable_job_under(&self, root: TaskId) -> Sql<Option<JobRow>> {
        self.first(select_jobs!("WHERE open AND root = ? AND NOT compensates LIMIT 1"), &[&root])
    }

    pub(crate) fn has_open_note_under(&self, root: TaskId) -> Sql<bool> {
        Ok(self.first::<bool>("SELECT 1 FROM jobs WHERE open AND note AND root = ?", &[&root])?.is_some())
    }

    /// An open task from this member or, if it is a node, from any of its members.
    pub(crate) fn first_open_task_from(&self, from: Identity) -> Sql<Option<JobRow>> {
        let sql = select_jobs!(
            "INDEXED BY open_jobs_by_deadline
                   WHERE open AND NOT note AND sender_node = ?1 AND ?2 IN (sender, sender_node) LIMIT 1"
        );
        self.first(sql, &[&from.node, &from.key])
    }

    pub(crate) fn open_jobs_under(&self, root: TaskId) -> Sql<Vec<JobRef>> {
        self.all("SELECT task, mail, agent FROM jobs WHERE open AND root = ? ORDER BY mail", &[&root])
    }

    pub(crate) fn runnable_jobs_of(&self, agent: PublicKey) -> Sql<Vec<JobRef>> {
        self.all(
            "SELECT task, mail, agent FROM jobs WHERE open AND agent = ? AND NOT rest AND root NOT IN held",
            &[&agent],
        )
    }

    pub(crate) fn agents_with_runnable_jobs(&self) -> Sql<Vec<PublicKey>> {
        self.all("SELECT DISTINCT agent FROM jobs WHERE open AND NOT rest AND root NOT IN held ORDER BY agent", &[])
    }
}

impl Tx<'_> {
    pub(crate) fn job(&self, task: TaskId) -> Sql<Option<JobRow>> {
        self.memory.memo.jobs.get_or_read(task, || self.db.job(task))
    }

    pub(crate) fn open_job(&self, task: TaskId) -> Sql<Option<JobRow>> {
        Ok(self.job(task)?.filter(|job| job.open))
    }

    pub(crate) fn first_overdue_job(&self) -> Sql<Option<JobRow>> {
        self.first(select_jobs!("WHERE open AND deadline <= ? ORDER BY deadline, mail LIMIT 1"), &[&self.now])
    }

    /// The fleet file, other than the one in force, whose agents have open work in this tree.
    pub(crate) fn other_fleet_under(&self, root: TaskId) -> Sql<Option<String>> {
        let sql =
            "SELECT a.fleet FROM jobs j JOIN agents a ON a.key = j.agent WHERE j.open AND j.root = ? AND a.fleet != ?";
        self.first(sql, &[&root, &self.settings.fleet_name])
    }

    /// The length of an agent's mailbox.
    pub(crate) fn count_open_jobs(&self, agent: PublicKey) -> Sql<u32> {
        let count = || self.first("SELECT count(*) FROM jobs WHERE open AND agent = ?", &[&agent]);
        Ok(self.memory.memo.open_jobs.get_or_read(agent, count)?.unwrap_or(0))
    }

    pub(crate) fn insert_job(&mut self, mail: &Envelope, seq: i64, deadline: Timestamp, at: Placement) -> Sql<()> {
        let job = JobRow {
            id: JobRef { task: mail.task, mail: seq, agent: mail.recipient.member.key },
            session: self.id(SessionId::new),
            sender: Address { member: mail.sender, session: mail.reply_to.and_then(|reply| reply.session) },
            note: mail.kind == Kind::Note,
            root: mail.root(),
            deadline,
            expires: mail.expires,
            started: false,
            crashes: 0,
            spend: Spend::default(),
            open: true,
            rest: if at.is_in_line { Rest::InLine } else { Rest::Awake },
            keyed_session: at.keyed_session,
            compensates: at.compensates,
        };
        self.run(
            "INSERT INTO jobs (task, mail, agent, session, sender_node, sender, reply_to, note, root, deadline, expires,
                               rest, keyed_session, compensates)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            &[
                &job.id.task,
                &job.id.mail,
                &job.id.agent,
                &job.session,
                &job.sender.member.node,
                &job.sender.member.key,
                &job.sender.session,
                &job.note,
                &job.root,
                &job.deadline,
                &job.expires,
                &job.rest,
                &job.keyed_session,
                &job.compensates,
            ],
        )?;
        if !at.is_in_line {
            self.pending.new_jobs.push(job.id);
        }
        self.memory.memo.open_jobs.change(&job.id.agent, |count| *count += 1);
        self.memory.memo.jobs.set(mail.task, Some(job));
        self.emit(Effect::Deadline(deadline));
        Ok(())
    }

    /// Marks a job as started. It keeps the first grants that it is given.
    pub(crate) fn mark_started(&self, task: TaskId, grants: Option<&Grants>) -> Sql<()> {
        self.memory.memo.jobs.change(&task, |job| job.started = true);
        let sql = "UPDATE jobs SET started = 1, grants = coalesce(grants, ?) WHERE task = ?";
        self.run(sql, &[&grants.map(Json), &task]).map(drop)
    }

    pub(crate) fn store_first_grants(&self, task: TaskId, grants: Option<&Grants>) -> Sql<()> {
        self.run("UPDATE jobs SET grants = ? WHERE task = ?", &[&grants.map(Json), &task]).map(drop)
    }

    pub(crate) fn set_rest(&self, task: TaskId, rest: Rest) -> Sql<()> {
        self.memory.memo.jobs.change(&task, |job| job.rest = rest);
        self.run("UPDATE jobs SET rest = ? WHERE task = ?", &[&rest, &task]).map(drop)
    }

    /// Whether a job is part of a compensation.
    pub(crate) fn compensates(&self, task: TaskId) -> Sql<bool> {
        Ok(self.job(task)?.is_some_and(|job| job.compensates))
    }

    /// Notes what a running job is doing as its node is shut down.
    pub(crate) fn mark_shut_down(&self, task: TaskId) -> Sql<()> {
        let sql = "UPDATE jobs SET was_waiting = NOT EXISTS (SELECT 1 FROM calls WHERE task = ?1 AND result IS NULL)
                       AND (EXISTS (SELECT 1 FROM waits WHERE task = ?1 AND +open)
                            OR EXISTS (SELECT 1 FROM delegations WHERE parent = ?1 AND outcome IS NULL)
                            OR EXISTS (SELECT 1 FROM approvals WHERE task = ?1 AND decision IS NULL))
                   WHERE task = ?1 AND open AND NOT rest";
        self.run(sql, &[&task]).map(drop)
    }

    /// Takes what [`mark_shut_down`](Self::mark_shut_down) has noted.
    pub(crate) fn take_shutdown(&self, task: TaskId) -> Sql<Option<Shutdown>> {
        let Some(was_waiting) = self.first("SELECT was_waiting FROM jobs WHERE task = ?", &[&task])?.flatten() else {
            return Ok(None);
        };
        self.run("UPDATE jobs SET was_waiting = NULL WHERE task = ?", &[&task])?;
        Ok(Some(if was_waiting { Shutdown::WhileWaiting } else { Shutdown::AtWork }))
    }

    pub(crate) fn first_grants(&self, task: TaskId) -> Sql<Option<Grants>> {
        let row = self.first("SELECT grants FROM jobs WHERE task = ? AND grants IS NOT NULL", &[&task])?;
        Ok(row.map(|Json(grants)| grants))
    }

    pub(crate) fn count_crash(&self, task: TaskId) -> Sql<()> {
        self.memory.memo.jobs.forget(&task);
        self.run("UPDATE jobs SET crashes = crashes + 1 WHERE task = ?", &[&task]).map(drop)
    }

    pub(crate) fn charge_job(&self, task: TaskId, spend: Spend) -> Sql<()> {
        let Some(mut job) = self.job(task)? else { return Ok(()) };
        job.spend += spend;
        self.memory.memo.jobs.forget(&task);
        self.run("UPDATE jobs SET spend = ? WHERE task = ?", &[&Json(job.spend), &task]).map(drop)
    }

    pub(crate) fn close_job(&mut self, job: JobRef) -> Sql<()> {
        self.memory.memo.jobs.change(&job.task, |job| job.open = false);
        self.run("UPDATE jobs SET open = 0, grants = NULL WHERE task = ?", &[&job.task])?;
        self.memory.memo.open_jobs.change(&job.agent, |count| *count = count.saturating_sub(1));
        self.emit(Effect::JobEnded(job));
        self.wake_methods();
        Ok(())
    }
}

/// Defines what is kept only to resume a job, by table and column, so that one list serves to find it and to drop it.
macro_rules! progress {
    ($($table:literal $column:literal),*) => {
        const DROP_PROGRESS: &[&str] = &[$(concat!("DELETE FROM ", $table, " WHERE ", $column, " = ?")),*];

        const HAS_PROGRESS: &str = concat!(
            "SELECT EXISTS (SELECT 1 FROM approvals WHERE task = ?1)
                 OR EXISTS (SELECT 1 FROM delegations WHERE parent = ?1 AND outcome IS NULL)",
            $(" OR EXISTS (SELECT 1 FROM ", $table, " WHERE ", $column, " = ?1)"),*
        );
    };
}

progress!(
    "journal" "task", "requests" "scope", "calls" "task", "images" "task", "processes" "task", "notices" "task",
    "retries" "task", "waits" "task", "signals" "task", "steps" "task"
);

impl Tx<'_> {
    /// Whether a job has anything to drop, any approval, or any open task. Most have none, which one statement shows.
    pub(crate) fn has_progress(&self, task: TaskId) -> Sql<bool> {
        Ok(self.first(HAS_PROGRESS, &[&task])?.unwrap_or(true))
    }

    pub(crate) fn drop_progress(&self, task: TaskId) -> Sql<()> {
        DROP_PROGRESS.iter().try_for_each(|sql| self.run(sql, &[&task]).map(drop))
    }
}
