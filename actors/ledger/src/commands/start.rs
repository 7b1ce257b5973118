//! Starting, restarting, pausing and resuming work.

use std::collections::BTreeSet;

use rhizo_schemas::{Envelope, Error, ErrorCode, EventKind, Link, Name, Options, Outcome, TaskId, text::clip};
use serde_json::Value;

use super::{
    end::{self, Ending},
    processes, spend,
};
use crate::{
    command::Command,
    defects::{Defect, planted},
    effect::Effect,
    job::{Job, JobRef, JobRow, Rest, WorkspaceSpec},
    rules::{admission, authority::Grants, json},
    tables::{Sql, Tx},
};

/// A task whose session crashes this often fails, so that it cannot take its agent down.
const MAX_CRASHES: u32 = 3;

/// How far back a conversation is followed.
const MAX_FOLLOW_UPS: usize = 1000;

/// The agent that is to run a job, as its session will have it.
#[derive(Clone)]
pub struct Worker {
    pub name: Name,
    pub grants: Grants,
}

/// Marks a queued job as started.
pub struct StartJob {
    pub task: TaskId,
    pub worker: Worker,
    /// Whether the node is ready to release a workspace that the job leases.
    pub may_lease: bool,
}

/// What became of a [`StartJob`].
#[derive(Debug)]
pub enum JobStart {
    Started(Box<Job>),
    /// Nothing has changed, since the job has a workspace and may not lease it.
    NeedsLease,
    /// The job has ended, is overdue, rests or is held, or its agent is absent.
    Skipped,
}

impl Command for StartJob {
    type Answer = JobStart;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<JobStart> {
        let Some(row) = startable(tx, self.task)? else { return Ok(JobStart::Skipped) };
        let workspace = tx.lease(self.task)?.map(|lease| lease.workspace);
        if workspace.is_some() && !self.may_lease {
            return Ok(JobStart::NeedsLease);
        }
        Ok(start(tx, row, self.worker, workspace)?.map_or(JobStart::Skipped, JobStart::Started))
    }
}

/// Starts each of the batch's new jobs for which `take_slot` has a worker, and queues the others.
pub(crate) fn start_new_jobs(tx: &mut Tx<'_>, mut take_slot: impl FnMut(JobRef) -> Option<Worker>) -> Sql<()> {
    if tx.pending.new_jobs.is_empty() {
        return Ok(());
    }
    // The agents have yet to hear of their new settings.
    let is_fleet_new = tx.pending.effects.iter().any(|effect| matches!(effect, Effect::FleetChanged));
    // No job overtakes one of the same agent's that was queued.
    let mut queueing = BTreeSet::new();
    for effect in &tx.pending.effects {
        if let Effect::QueueJob(job) = effect {
            queueing.insert(job.agent);
        }
    }
    for job in std::mem::take(&mut tx.pending.new_jobs) {
        if !is_fleet_new
            && !queueing.contains(&job.agent)
            && let Some(worker) = take_slot(job)
            && let Some(row) = startable(tx, job.task)?
            && tx.lease(job.task)?.is_none()
            && let Some(started) = start(tx, row, worker, None)?
        {
            tx.emit(Effect::RunJob(started));
        } else {
            queueing.insert(job.agent);
            tx.emit(Effect::QueueJob(job));
        }
    }
    Ok(())
}

fn startable(tx: &Tx<'_>, task: TaskId) -> Sql<Option<JobRow>> {
    let Some(row) = tx.open_job(task)? else { return Ok(None) };
    let is_absent = tx.agent(row.id.agent)?.is_some_and(|agent| agent.absent);
    let is_ready = row.rest == Rest::Awake && row.deadline > tx.now;
    if !is_ready || is_absent || tx.is_held(row.root)? { Ok(None) } else { Ok(Some(row)) }
}

/// Starts a job, or fails it if its mail is damaged.
fn start(tx: &mut Tx<'_>, row: JobRow, worker: Worker, workspace: Option<WorkspaceSpec>) -> Sql<Option<Box<Job>>> {
    let task = row.id.task;
    let (mail, input) = match tx.mail(row.id.mail)?.and_then(|mail| open_mail(mail, &row)) {
        Ok(opened) => opened,
        Err(error) => {
            end::finish(tx, &row, Ending::error(Outcome::Failed, error.ran(row.started)))?;
            return Ok(None);
        }
    };
    let Worker { name: agent, mut grants } = worker;
    grants.cap_at(&tx.ceiling(row.root)?);
    if (row.started || row.compensates)
        && let Some(first) = tx.first_grants(task)?
    {
        grants.narrow_to(&first);
    }
    let mut shutdown = None;
    if row.started {
        shutdown = tx.take_shutdown(task)?;
        spend::charge_unanswered(tx, task, None)?;
    }
    tx.mark_started(task, Some(&grants))?;
    tx.emit(Effect::JobStarted(task));
    let event = EventKind::SessionStarted { agent: agent.clone(), session: row.session, resumed: row.started };
    tx.log(row.root, task, event)?;
    if row.started && !planted(Defect::ForgetLostProcesses) {
        processes::tell_of_lost(tx, &row)?;
    }
    if workspace.is_some() {
        tx.set_leased(task, true)?;
    }

    let mut options = admission::options(&mail).unwrap_or_default();
    let earlier = earlier_options(tx, &options)?;
    let first = row.keyed_session.or(earlier.last().map(|(first, _)| *first)).unwrap_or(task);
    if options.method.is_none() && mail.sender == tx.settings.operator {
        options.method = earlier.into_iter().find_map(|(_, earlier)| earlier.method);
    }
    let from = tx.label(mail.sender)?;
    let mut chain = mail.chain;
    chain.push(Link { task, agent, note: row.note });
    Ok(Some(Box::new(Job { row, from, input, options, first, chain, workspace, grants, shutdown })))
}

/// Checks that a stored mail is this job's, and reads its input.
fn open_mail(mail: Envelope, row: &JobRow) -> Result<(Envelope, Value), Error> {
    if (mail.task, mail.sender, mail.recipient.member.key) != (row.id.task, row.sender.member, row.id.agent) {
        return Err(Error::new(ErrorCode::MailRejected, "the stored mail is another task's: run `rhizo audit verify`"));
    }
    let input = json::parse(&mail.body, ErrorCode::InvalidInput)?;
    Ok((mail, input))
}

/// The tasks that one with these options continues, the latest first, each with its own options.
fn earlier_options(tx: &Tx<'_>, options: &Options) -> Sql<Vec<(TaskId, Options)>> {
    let mut all = Vec::new();
    let mut next = options.continues;
    while let Some(task) = next
        && all.len() < MAX_FOLLOW_UPS
    {
        let mail = tx.mail_of_job(task)?;
        let options = mail.and_then(|mail| admission::options(&mail).ok()).unwrap_or_default();
        next = options.continues;
        all.push((task, options));
    }
    Ok(all)
}

/// Counts a session's crash. Answers with the count if the job should be tried again.
pub struct CountCrash {
    pub task: TaskId,
    pub reason: String,
}

impl Command for CountCrash {
    type Answer = Option<u32>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Option<u32>> {
        let Self { task, reason } = self;
        let Some(job) = tx.open_job(task)? else { return Ok(None) };
        tx.count_crash(task)?;
        spend::charge_unanswered(tx, task, None)?;
        tx.log(job.root, task, EventKind::SessionCrashed { reason: clip(&reason, 1024).into() })?;
        if job.crashes + 1 < MAX_CRASHES {
            return Ok(Some(job.crashes + 1));
        }
        let error = Error::failed(format!("its session crashed {MAX_CRASHES} times, the last with: {reason}"));
        end::finish(tx, &job, Ending::error(Outcome::Failed, error.ran(job.started)))?;
        Ok(None)
    }
}

/// Notes what each of these running jobs is doing, as the last command before a graceful stop.
pub struct NoteShutdown(pub Vec<TaskId>);

impl Command for NoteShutdown {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        self.0.into_iter().try_for_each(|task| tx.mark_shut_down(task))
    }
}

/// Keeps the tree of this root from starting a session, a call or a request, now and after a restart.
pub struct Pause(pub TaskId);

impl Command for Pause {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        let root = self.0;
        if tx.first_open_job_under(root)?.is_none() {
            return Ok(());
        }
        let is_new = tx.set_paused(root, true)?;
        if is_new {
            tx.emit(Effect::Paused(root));
            tx.log(root, root, EventKind::Paused {})?;
        }
        Ok(())
    }
}

/// Lets the open work of this root's tree go on.
pub struct Resume(pub TaskId);

impl Command for Resume {
    type Answer = Result<(), Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        let root = self.0;
        if let Some(fleet) = tx.other_fleet_under(root)? {
            let message = if fleet.is_empty() {
                format!("task {root} was started by a program that embeds Rhizo; start that program")
            } else {
                format!("task {root} was started with another fleet (`{fleet}`); resume it with the same one")
            };
            return Ok(Err(Error::new(ErrorCode::InvalidConfig, message)));
        }
        if !tx.is_held(root)? {
            return Ok(Ok(()));
        }
        if tx.is_held_by_rollback(root)? {
            let message = format!(
                "task {root} is held, since the state was restored from a backup and it may have been done; see `rhizo state`"
            );
            return Ok(Err(Error::new(ErrorCode::OutcomeUnknown, message).ran(true)));
        }
        tx.set_paused(root, false)?;
        tx.emit(Effect::Resumed(root));
        let jobs = tx.open_jobs_under(root)?;
        if !jobs.is_empty() {
            tx.log(root, root, EventKind::Resumed {})?;
        }
        for job in jobs {
            tx.emit(Effect::QueueJob(job));
        }
        Ok(Ok(()))
    }
}
