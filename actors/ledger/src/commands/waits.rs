//! Durable waits, for a time or for a signal, and parking the jobs that do nothing else.

use std::time::Duration;

use rhizo_schemas::{Error, ErrorCode, EventKind, TaskId, Timestamp, fleet::Span};
use serde_json::Value;

use crate::{
    command::Command,
    defects::{Defect, planted},
    effect::Effect,
    job::{JobRow, Rest},
    rules::{json, outcome},
    tables::{Sql, Tx, WaitRow},
};

/// The key of the wait that stands for a parked script's next timer.
const SCRIPT_TIMER: &str = "timer";

/// Begins a wait, or finds where it stands. A wait keeps the time that it was first given.
#[derive(Clone)]
pub struct Wait {
    pub task: TaskId,
    /// Names the wait within its task, the same after a restart.
    pub key: String,
    /// The name of the signal that ends the wait.
    pub signal: Option<String>,
    /// The time after which the wait ends without one.
    pub delay: Option<Duration>,
}

/// Where a [`Wait`] stands.
#[derive(Debug, PartialEq)]
pub enum WaitState {
    /// Ask again after the next [`Effect::WaitsChanged`], which comes by this time if there is one.
    Open(Option<Timestamp>),
    Signalled(Value),
    Elapsed,
}

impl Command for Wait {
    type Answer = Result<WaitState, Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        let Self { task, key, signal, delay } = self;
        let Some(job) = tx.open_job(task)? else { return Ok(Err(outcome::task_has_ended())) };
        let stored = tx.wait(task, &key)?;
        let is_new = stored.is_none();
        if is_new && let Err(error) = check_delay(tx, Some(job.deadline), delay) {
            return Ok(Err(error));
        }
        let mut wait =
            stored.unwrap_or(WaitRow { signal, since: tx.now, due: delay.map(|it| tx.now + it), open: true });
        let state = settle(tx, task, &key, &wait)?;
        let is_open = matches!(state, Ok(WaitState::Open(_)));
        if is_new && is_open {
            tx.log(job.root, task, EventKind::WaitBegan { signal: wait.signal.clone(), until: wait.due })?;
        }
        if is_new || wait.open != is_open {
            wait.open = is_open;
            tx.store_wait(task, &key, &wait)?;
        }
        Ok(state)
    }
}

/// Refuses a time that the fleet's limit would cut short. A task that was given longer keeps its `deadline`.
pub(super) fn check_delay(tx: &Tx<'_>, deadline: Option<Timestamp>, delay: Option<Duration>) -> Result<(), Error> {
    let limit = tx.memory.fleet.limits.timeout;
    match delay {
        Some(delay) if delay > limit && deadline.is_none_or(|deadline| deadline < tx.now + delay) => {
            let message = format!(
                "{} is longer than the {} that a task may last; ask for less, or raise `limits.timeout`",
                Span(delay),
                Span(limit)
            );
            Err(Error::new(ErrorCode::InvalidInput, message).ran(false))
        }
        _ => Ok(()),
    }
}

/// A signal that is there wins over a time that has passed.
fn settle(tx: &Tx<'_>, task: TaskId, key: &str, wait: &WaitRow) -> Sql<Result<WaitState, Error>> {
    if let Some(name) = &wait.signal
        && let Some(seq) = tx.signal_for(task, name, key)?
    {
        if !planted(Defect::RepeatSignal) {
            tx.take_signal(task, seq, key)?;
        }
        let value = tx.mail_of(task, seq)?.and_then(|mail| json::parse(&mail.body, ErrorCode::InvalidInput));
        return Ok(value.map(WaitState::Signalled));
    }
    Ok(Ok(if wait.due.is_some_and(|due| due <= tx.now) { WaitState::Elapsed } else { WaitState::Open(wait.due) }))
}

/// Ends a wait whose answer nobody will get. A signal that it has taken goes to the next wait.
pub struct AbandonWait {
    pub task: TaskId,
    pub key: String,
}

impl Command for AbandonWait {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        tx.close_wait(self.task, &self.key)?;
        let had_signal = tx.free_signal(self.task, &self.key)?;
        if had_signal { wake(tx, self.task) } else { Ok(()) }
    }
}

/// Lets a job do without a session until one of its waits ends. Answers with false if one has already.
pub struct Park {
    pub task: TaskId,
    /// The keys of the job's waits.
    pub waits: Vec<String>,
    /// When the next of a script's own timers is due.
    pub timer: Option<Timestamp>,
}

impl Command for Park {
    type Answer = bool;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<bool> {
        let Self { task, waits, timer } = self;
        if tx.open_job(task)?.is_none() || timer.is_some_and(|due| due <= tx.now) {
            return Ok(false);
        }
        for key in &waits {
            let Some(wait) = tx.wait(task, key)?.filter(|wait| wait.open) else { return Ok(false) };
            if let Some(name) = &wait.signal
                && tx.signal_for(task, name, key)?.is_some()
            {
                return Ok(false);
            }
        }
        if timer.is_some() {
            tx.store_wait(task, SCRIPT_TIMER, &WaitRow { signal: None, since: tx.now, due: timer, open: true })?;
        } else {
            tx.drop_wait(task, SCRIPT_TIMER)?;
        }
        tx.set_rest(task, Rest::Parked)?;
        Ok(true)
    }
}

/// Has a job look at its waits again, in a new session if it is parked.
pub(super) fn wake(tx: &mut Tx<'_>, task: TaskId) -> Sql<()> {
    tx.emit(Effect::WaitsChanged(task));
    if let Some(JobRow { id, rest: Rest::Parked, .. }) = tx.open_job(task)? {
        tx.set_rest(task, Rest::Awake)?;
        tx.emit(Effect::QueueJob(id));
    }
    Ok(())
}

/// Wakes each job whose time has come.
pub(super) fn wake_due(tx: &mut Tx<'_>) -> Sql<()> {
    while let Some((task, key)) = tx.first_due_wait()? {
        tx.close_wait(task, &key)?;
        wake(tx, task)?;
    }
    Ok(())
}
