//! Undoing the work of a job that does not complete.
//!
//! The job ends as any other does, so its session can do nothing more. A note from its agent to itself, the *runner*,
//! then makes the calls, and the job's reply waits for that note to end.

use std::time::Duration;

use rhizo_schemas::{
    Budget, Compensation, CompensationOutcome, Envelope, Error, ErrorCode, EventKind, Identity, Kind, Link, Options,
    Outcome, TaskId,
};

use super::{
    admit,
    end::{self, Ending},
    lease, send,
};
use crate::{
    command::{Command, Query},
    defects::{Defect, planted},
    job::{JobRow, UndoCall},
    rules::{authority::Grants, json, outcome},
    settings::Heading,
    tables::{Placement, Sql, Tx},
};

const MAX_COMPENSATIONS: u32 = 1000;
const MAX_INPUT_BYTES: u64 = 64 << 10;

/// A runner bounds each of its calls while the node runs. This bounds the runner, also if the node does not.
const RUNNER_LIFE: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// Registers a call that is made if the task fails, is cancelled or runs out of time.
pub struct AddCompensation {
    pub task: TaskId,
    /// The same key again registers nothing.
    pub key: String,
    pub call: UndoCall,
}

impl Command for AddCompensation {
    type Answer = Result<(), Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        let Self { task, key, call } = self;
        let refuse = |code, message: &str| Ok(Err(Error::new(code, message).ran(false)));
        if tx.open_job(task)?.is_none() {
            return Ok(Err(outcome::task_has_ended()));
        }
        if tx.has_compensation(task, &key)? {
            return Ok(Ok(()));
        }
        if json::size(&call.input) > MAX_INPUT_BYTES {
            return refuse(ErrorCode::InvalidInput, "the input of a compensation may be at most 64 KiB");
        }
        let count = tx.count_compensations(task)?;
        if count >= MAX_COMPENSATIONS {
            return refuse(ErrorCode::CallLimit, "the task has its 1,000 compensations; have each undo more");
        }
        tx.store_compensation(task, count + 1, &key, &call).map(Ok)
    }
}

/// The last of this task's compensations that has yet to end, with its number.
pub struct NextCompensation(pub TaskId);

impl Query for NextCompensation {
    type Answer = Option<(u32, UndoCall)>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        let pending = tx.pending_compensations(self.0)?;
        let next = if planted(Defect::CompensateFirstFirst) { pending.last() } else { pending.first() };
        let Some(&number) = next else { return Ok(None) };
        Ok(tx.compensation(self.0, number)?.map(|call| (number, call)))
    }
}

/// Records how one of a task's compensations has ended.
pub struct EndCompensation {
    pub task: TaskId,
    pub number: u32,
    /// Why the call failed, with secrets masked.
    pub error: Option<Error>,
}

impl Command for EndCompensation {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        let Some(job) = tx.job(self.task)? else { return Ok(()) };
        let outcome = if self.error.is_some() { CompensationOutcome::Failed } else { CompensationOutcome::Completed };
        record(tx, &job, self.number, outcome, self.error.as_ref())
    }
}

fn record(tx: &mut Tx<'_>, job: &JobRow, number: u32, outcome: CompensationOutcome, error: Option<&Error>) -> Sql<()> {
    let Some(call) = tx.compensation(job.id.task, number)? else { return Ok(()) };
    let ended = Compensation::new(call.operation, outcome, error);
    tx.end_compensation(job.id.task, number, &ended)?;
    tx.log(job.root, job.id.task, EventKind::CompensationEnded(ended))
}

/// What becomes of the compensations of a job that has ended.
pub(super) enum Undoing {
    /// A runner has them, and will reply.
    Begun,
    /// None is left to run. Any that there were have ended so.
    Over(Vec<Compensation>),
}

/// Starts the compensations of a job that has just ended, which had these grants.
pub(super) fn begin(tx: &mut Tx<'_>, job: &JobRow, ending: &Ending, grants: Option<Grants>) -> Sql<Undoing> {
    let task = job.id.task;
    if ending.outcome == Outcome::Completed || tx.count_compensations(task)? == 0 {
        return tx.drop_compensations(task).map(|()| Undoing::Over(Vec::new()));
    }
    let obstacle = if ending.outcome == Outcome::Undeliverable {
        Error::new(ErrorCode::Undeliverable, "its agent was removed")
    } else if tx.is_held_by_rollback(job.root)? {
        Error::new(
            ErrorCode::OutcomeUnknown,
            "the state was restored from a backup, and the task may have completed since",
        )
    } else {
        match open_runner(tx, job, grants)? {
            Ok(runner) => return tx.store_undoing(task, runner, ending).map(|()| Undoing::Begun),
            Err(error) => error,
        }
    };
    give_up(tx, job, obstacle).map(Undoing::Over)
}

/// The runner is no mail that a member has chosen to send, so no limit refuses it.
fn open_runner(tx: &mut Tx<'_>, job: &JobRow, grants: Option<Grants>) -> Sql<Result<TaskId, Error>> {
    let task = job.id.task;
    let request = match tx.mail_of(task, job.id.mail)? {
        Ok(request) => request,
        Err(damage) => return Ok(Err(damage)),
    };
    let agent = Identity { node: tx.settings.node, key: job.id.agent };
    let Some(member) = tx.member(agent)? else { return Ok(Err(outcome::task_has_ended())) };
    let runner = tx.id(TaskId::new);
    let expires = tx.now + RUNNER_LIFE;
    let options = Options { compensates: Some(task), workspace: Some(task), ..Options::default() };
    let heading = Heading { kind: Kind::Note, task: runner, sender: agent, recipient: agent.into(), expires };
    let mut note = tx.settings.envelope(tx.now, heading);
    note.budget = Budget::Share(tx.fleet().limits.share());
    note.options = json::text(&options);
    note.body = json::text(&format!("the compensations of task {task}"));
    note.chain = request.chain;
    note.chain.push(Link { task, agent: member.name, note: job.note });
    let signed = match send::sign(tx, &note)? {
        Ok(signed) => signed,
        Err(refusal) => return Ok(Err(Error::new(refusal.code(), refusal))),
    };

    let seq = tx.store_mail(&signed, None)?;
    let note: &Envelope = &signed;
    admit::log_opened(tx, note)?;
    let placement = Placement { keyed_session: job.keyed_session, is_in_line: false, compensates: true };
    tx.insert_job(note, seq, expires, placement)?;
    tx.store_first_grants(runner, grants.as_ref())?;
    lease::assign(tx, note, agent.key, &options)?;
    Ok(Ok(runner))
}

/// If this job, which has just ended, was a runner: sends the reply that has waited for it.
pub(super) fn conclude(tx: &mut Tx<'_>, runner: &JobRow, runner_error: Option<&Error>) -> Sql<()> {
    let Some((task, ending)) = tx.take_undoing::<Ending>(runner.id.task)? else { return Ok(()) };
    let Some(job) = tx.job(task)? else { return Ok(()) };
    let error = runner_error.cloned().unwrap_or_else(outcome::task_has_ended);
    if runner.started
        && let Some(&under_way) = tx.pending_compensations(task)?.first()
    {
        record(tx, &job, under_way, CompensationOutcome::Failed, Some(&error.clone().ran(true)))?;
    }
    let compensations = give_up(tx, &job, error)?;
    if let Some(spent) = tx.job(runner.id.task)? {
        tx.charge_job(task, spent.spend)?;
    }
    end::reply(tx, &job, &ending, compensations, None)?;
    // A task that was withdrawn has had its outcome all along, and only now has its report.
    tx.pending.ended_tasks.push(task);
    Ok(())
}

/// Skips the compensations that are left, and returns how all have ended.
fn give_up(tx: &mut Tx<'_>, job: &JobRow, why: Error) -> Sql<Vec<Compensation>> {
    let why = why.ran(false);
    for number in tx.pending_compensations(job.id.task)? {
        record(tx, job, number, CompensationOutcome::Skipped, Some(&why))?;
    }
    let ended = tx.ended_compensations(job.id.task)?;
    tx.drop_compensations(job.id.task)?;
    Ok(ended)
}
