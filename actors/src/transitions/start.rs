//! Starting, restarting and resuming work.

use rhizo_schemas::{Error, ErrorCode, EventKind, Link, Options, Outcome, TaskId, text::clip};
use serde_json::Value;

use super::{
    directory::Profile,
    end::{self, Ending},
    lease, spend,
};
use crate::{
    defects::{Defect, planted},
    env::lock,
    ledger::{Effect, JobRow, Sql, Tx},
    ports::Place,
    rules::{admission, authority::Grants, json},
};

/// A task whose session crashes this often fails, so that it cannot take its agent down.
const MAX_CRASHES: u32 = 3;

/// How far back a conversation is followed.
const MAX_FOLLOW_UPS: usize = 1000;

/// A task or note, as its session sees it.
pub(crate) struct Job {
    /// As it was before this start, so `started` means that it is being resumed.
    pub(crate) row: JobRow,
    pub(crate) from: String,
    pub(crate) input: Value,
    pub(crate) options: Options,
    /// The first task of its conversation.
    pub(crate) first: TaskId,
    /// Its ancestors and itself: the chain of whatever it sends.
    pub(crate) chain: Vec<Link>,
    /// Where it works, if not in the project's folder.
    pub(crate) place: Option<Place>,
    /// The lesser of its agent's grants today, those that it first started with, and its tree's ceiling.
    pub(crate) grants: Grants,
}

impl Job {
    pub(crate) fn task(&self) -> TaskId {
        self.row.id.task
    }

    pub(crate) fn parent(&self) -> Option<TaskId> {
        self.chain.iter().rev().nth(1).map(|link| link.task)
    }
}

/// Marks a job as started, unless it has ended, is overdue or is held, or its agent is absent.
pub(crate) fn begin(tx: &mut Tx<'_>, task: TaskId, profile: &Profile) -> Sql<Option<Job>> {
    let Some(row) = tx.open_job(task)? else { return Ok(None) };
    if row.deadline <= tx.now || tx.is_held(row.root)? || lock(&tx.env.absent).contains(&row.id.agent) {
        return Ok(None);
    }
    let opened = tx.mail(row.id.mail)?.and_then(|mail| {
        if (mail.task, mail.sender, mail.recipient.member.key) != (task, row.sender.member, row.id.agent) {
            return Err(Error::new(
                ErrorCode::MailRejected,
                "the stored mail is another task's: run `rhizo audit verify`",
            ));
        }
        Ok((json::parse(&mail.body, ErrorCode::InvalidInput)?, mail))
    });
    let (input, mail) = match opened {
        Ok(opened) => opened,
        Err(error) => {
            return end::finish(tx, &row, Ending::error(Outcome::Failed, error.ran(row.started))).map(|()| None);
        }
    };
    let agent = profile.name.clone();
    let mut grants = profile.authority.grants.clone();
    grants.cap_at(&tx.ceiling(row.root)?);
    if row.started
        && let Some(first) = tx.first_grants(task)?
    {
        grants.narrow_to(&first);
    }
    tx.mark_started(task, Some(&grants))?;
    lock(&tx.env.under_way).insert(task);
    if row.started {
        spend::charge_unanswered(tx, task, None)?;
    }
    tx.log(
        row.root,
        task,
        EventKind::SessionStarted { agent: agent.clone(), session: row.session, resumed: row.started },
    )?;
    if row.started && !planted(Defect::ForgetLostProcesses) {
        tell_of_lost_processes(tx, &row)?;
    }
    let mut options = admission::options(&mail).unwrap_or_default();
    let earlier = earlier_options(tx, &options)?;
    let first = earlier.last().map_or(task, |first| first.0);
    if options.method.is_none() && mail.sender == tx.env.operator {
        options.method = earlier.into_iter().find_map(|earlier| earlier.1.method);
    }
    let chain = [mail.chain, vec![Link { task, agent, note: row.note }]].concat();
    let place = lease::begin(tx, task)?;
    Ok(Some(Job { from: tx.label(mail.sender)?, input, options, first, chain, place, grants, row }))
}

/// The tasks that one with these options continues, the latest first, with theirs.
fn earlier_options(tx: &Tx<'_>, options: &Options) -> Sql<Vec<(TaskId, Options)>> {
    let (mut all, mut next) = (Vec::new(), options.continues);
    while let Some(task) = next.filter(|_| all.len() < MAX_FOLLOW_UPS) {
        let mail = tx.job(task)?.map(|job| tx.mail_of(task, job.id.mail)).transpose()?.and_then(Result::ok);
        let options = mail.and_then(|mail| admission::options(&mail).ok()).unwrap_or_default();
        next = options.continues;
        all.push((task, options));
    }
    Ok(all)
}

/// A session's processes end with it, so those that were not seen to end died when it was cut off.
fn tell_of_lost_processes(tx: &mut Tx<'_>, job: &JobRow) -> Sql<()> {
    let (task, mut handles) = (job.id.task, tx.lose_processes(job.id.task)?);
    handles.sort();
    if !handles.is_empty() {
        let list = handles.join(", ");
        tx.store_notice(
            task,
            &format!("Note from Rhizo: a restart ended your background processes {list}. Their output is gone."),
        )?;
    }
    handles
        .into_iter()
        .try_for_each(|handle| tx.log(job.root, task, EventKind::ProcessEnded { handle, exit_code: None }))
}

/// Counts a session's crash. Returns the count if the job should be tried again.
pub(crate) fn crashed(tx: &mut Tx<'_>, task: TaskId, reason: &str) -> Sql<Option<u32>> {
    let Some(job) = tx.open_job(task)? else { return Ok(None) };
    tx.count_crash(task)?;
    spend::charge_unanswered(tx, task, None)?;
    tx.log(job.root, task, EventKind::SessionCrashed { reason: clip(reason, 1024).into() })?;
    if job.crashes + 1 < MAX_CRASHES {
        return Ok(Some(job.crashes + 1));
    }
    let error = Error::failed(format!("its session crashed {MAX_CRASHES} times, the last with: {reason}"));
    end::finish(tx, &job, Ending::error(Outcome::Failed, error.ran(job.started))).map(|()| None)
}

/// Keeps a tree from starting a session, a call or a request, now and after a restart.
pub(crate) fn pause(tx: &mut Tx<'_>, root: TaskId) -> Sql<()> {
    if tx.first_open_job_under(root)?.is_some() && tx.set_paused(root, true)? {
        lock(&tx.env.paused).insert(root);
        tx.log(root, root, EventKind::Paused {})?;
    }
    Ok(())
}

/// Lets a tree's open work go on.
pub(crate) fn resume(tx: &mut Tx<'_>, root: TaskId) -> Sql<Result<(), Error>> {
    if let Some(fleet) = tx.other_fleet_under(root)? {
        let message = format!("task {root} was started with another fleet (`{fleet}`); resume it with the same one");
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
    lock(&tx.env.paused).remove(&root);
    tx.env.resumed.notify_waiters();
    let jobs = tx.open_jobs_under(root)?;
    if !jobs.is_empty() {
        tx.log(root, root, EventKind::Resumed {})?;
    }
    tx.effects.extend(jobs.into_iter().map(Effect::Work));
    Ok(Ok(()))
}
