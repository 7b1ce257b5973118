//! One run of JavaScript: steps the sandbox, makes its calls, and journals what it was told.

mod book;
mod journal;
mod machine;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use rhizo_schemas::{Error, ErrorCode, EventKind, PassReport, fleet::Span};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use self::{book::Book, machine::Machine};
use crate::{Tool, calls::Work, fleet::Nature, ledger::CallState, ports::Input, rules::json};

/// Calls of one pass that run at once. Waits for replies are not counted.
const MAX_BUSY: usize = 8;

/// A wait for a timer this far off is journalled, so that a restart does not begin it again.
const DURABLE_TIMER: Duration = Duration::from_secs(1);

pub(crate) struct Script {
    /// Names the pass within its task.
    pub(crate) key: String,
    pub(crate) source: String,
    pub(crate) task: Option<Value>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Ended {
    pub(crate) result: Result<Value, Error>,
    pub(crate) report: PassReport,
}

/// Runs a script, resumes it from its journal, or returns the result that it already had.
pub(crate) async fn run(work: Arc<Work>, script: Script) -> Ended {
    let (task, key) = (work.job.task(), script.key.clone());
    if work.job.row.started {
        let key = key.clone();
        if let Ok(CallState::Finished(ended)) = work.env.transact(move |tx| tx.call_state(task, &key)).await {
            return ended;
        }
    }
    let limits = work.env.limits_of(&work.profile.template.name).pass;
    let mut pass = Pass {
        machine: Machine::new(work.clone(), key.clone(), limits),
        book: Book::new(limits),
        cancelled: work.cancelled.child_token(),
        next_call: 0,
        queued: VecDeque::new(),
        flying: FuturesUnordered::new(),
        busy: 0,
        timeout: limits.timeout,
        key: key.clone(),
        work: work.clone(),
    };
    let result = pass.drive(script).await;
    let result = pass.wind_down(result).await;
    record(&work, key, result, pass.book.into_report())
}

/// Replaces a pass's journal with its result.
pub(crate) fn record(work: &Work, key: String, result: Result<Value, Error>, mut report: PassReport) -> Ended {
    report.error = result.as_ref().err().map(|error| error.code);
    let (root, task) = (work.job.row.root, work.job.task());
    let stored = Ended { result: result.clone(), report: report.clone() };
    work.env.submit(move |tx| {
        tx.drop_journal(task, &key)?;
        tx.finish_call(task, &key, &stored)?;
        tx.log(root, task, EventKind::PassEnded(stored.report))
    });
    Ended { result, report }
}

/// A call that has ended: its id, whether it took one of the busy places, and its answer.
type Landed = (u32, bool, Result<Value, Error>);

struct Pass {
    work: Arc<Work>,
    key: String,
    machine: Machine,
    book: Book,
    cancelled: CancellationToken,
    /// The first call that has been neither queued nor launched.
    next_call: u32,
    queued: VecDeque<u32>,
    flying: FuturesUnordered<BoxFuture<'static, Landed>>,
    busy: usize,
    timeout: Duration,
}

impl Pass {
    async fn drive(&mut self, script: Script) -> Result<Value, Error> {
        self.machine.begin(script, &mut self.book).await?;
        loop {
            if let Some(end) = self.book.end.take() {
                return json::parse(&end?, ErrorCode::ResultNotJson);
            }
            if self.book.is_stuck() {
                let message = "the script awaits a promise that nothing can settle: it has no open call or timer";
                return Err(Error::new(ErrorCode::NeverSettled, message));
            }
            self.dispatch(true).await?;
            if self.busy == 0 {
                let now = self.work.env.clock.now();
                self.machine.rest(self.book.next_timer().is_some_and(|due| due.since(now) >= DURABLE_TIMER));
            }
            let inputs = self.next_inputs().await?;
            self.machine.step(inputs, &mut self.book).await?;
        }
    }

    /// Sees the open calls out, so that none runs on unseen. After a success, those not yet begun still run.
    async fn wind_down(&mut self, mut result: Result<Value, Error>) -> Result<Value, Error> {
        self.book.clear_timers();
        loop {
            if result.is_ok()
                && let Err(error) = self.dispatch(false).await
            {
                result = Err(error);
            }
            if self.busy == 0 {
                return result;
            }
            match self.next_inputs().await {
                Ok(inputs) => self.book.take_inputs(&inputs),
                Err(error) => {
                    // The pipeline bounds how long a cancelled call can take.
                    self.cancelled.cancel();
                    while self.busy > 0
                        && let Some(landed) = self.flying.next().await
                    {
                        let input = self.land(landed);
                        self.book.take_inputs(&[input]);
                    }
                    return result.and(Err(error));
                }
            }
        }
    }

    /// Launches the script's new calls, as far as there is room.
    async fn dispatch(&mut self, with_waits: bool) -> Result<(), Error> {
        self.work.unless_draining().await;
        let work = self.work.clone();
        let is_wait = |operation: &str| work.env.catalog.get(operation).is_some_and(|tool| tool.nature == Nature::Wait);
        for (id, waits) in
            self.book.calls_from(self.next_call).map(|(id, operation)| (id, is_wait(operation))).collect::<Vec<_>>()
        {
            self.next_call = id + 1;
            match waits {
                true if with_waits => self.launch(id, false)?,
                true => {}
                false if self.busy < MAX_BUSY && self.queued.is_empty() => self.launch(id, true)?,
                false => self.queued.push_back(id),
            }
        }
        while self.busy < MAX_BUSY
            && let Some(id) = self.queued.pop_front()
        {
            self.launch(id, true)?;
        }
        Ok(())
    }

    fn launch(&mut self, id: u32, busy: bool) -> Result<(), Error> {
        let Some((operation, input)) = self.book.call(id) else { return Ok(()) };
        if self.work.env.catalog.authorise(&self.work.profile, operation).is_ok_and(Tool::has_effects) {
            self.machine.commit_journal()?;
        }
        let (work, cancelled, key) = (self.work.clone(), self.cancelled.clone(), format!("{}/{id}", self.key));
        let (operation, input) = (operation.to_owned(), json::parse(input, ErrorCode::InvalidInput));
        let call = async move { work.call(key, &operation, input?, &cancelled).await };
        self.flying.push(call.map(move |answer| (id, busy, answer)).boxed());
        self.busy += usize::from(busy);
        Ok(())
    }

    fn land(&mut self, (id, busy, answer): Landed) -> Input {
        self.busy -= usize::from(busy);
        match answer {
            Ok(value) => Input::Resolve(id, value.to_string()),
            Err(error) => Input::Reject(id, error),
        }
    }

    /// Waits for a call or a timer. The pass's time runs only while it has a busy call.
    async fn next_inputs(&mut self) -> Result<Vec<Input>, Error> {
        loop {
            let now = self.work.env.clock.now();
            let (began, timed, timer) = (Instant::now(), self.busy > 0, self.book.next_timer());
            let first = tokio::select! {
                biased;
                () = self.cancelled.cancelled() => return Err(cancelled()),
                Some(landed) = self.flying.next() => Some(landed),
                () = sleep(self.machine.time_left), if timed => {
                    self.machine.time_left = Duration::ZERO;
                    return Err(out_of_time(self.timeout));
                }
                () = sleep(timer.unwrap_or(now).since(now)), if timer.is_some() => None,
            };
            if timed {
                self.machine.time_left = self.machine.time_left.saturating_sub(began.elapsed());
            }
            let mut inputs: Vec<Input> = first.into_iter().map(|landed| self.land(landed)).collect();
            while let Some(Some(landed)) = self.flying.next().now_or_never() {
                inputs.push(self.land(landed));
            }
            inputs.extend(self.book.timers_due(self.work.env.clock.now()).map(Input::Timer));
            if !inputs.is_empty() {
                return Ok(inputs);
            }
        }
    }
}

fn cancelled() -> Error {
    Error::new(ErrorCode::Cancelled, "the task has ended")
}

fn out_of_time(timeout: Duration) -> Error {
    let message =
        format!("the pass used its {} of computing and calls; do less, or raise `limits.pass.timeout`", Span(timeout));
    Error::new(ErrorCode::DeadlineExceeded, message)
}
