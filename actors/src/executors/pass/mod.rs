//! One run of JavaScript: steps the sandbox, makes its calls, and journals what it was told.

mod journal;
mod log;
mod report;
mod resumable;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use rhizo_ledger::{
    commands::{CallEnd, StepCall, StoredResult, step_key},
    rules::{json, outcome},
};
use rhizo_schemas::{
    CallVerdict, Error, ErrorCode, PassStatus, Timestamp,
    fleet::{Bytes, Span},
};
use serde_json::Value;
use tokio::time::sleep;
use tracing::Instrument;

use self::{
    report::{Ended, Failure, ReportBuilder, STEERED, record},
    resumable::ResumableSandbox,
};
use crate::{
    fleet::Nature,
    handles::StepOptions,
    ports::Input,
    rules::pending_calls::{PendingCalls, ScriptEnd},
    session::{
        self, Execution, Session, Stopwatch, spans, steering,
        steps::{self, StepUse},
        waits,
    },
};

/// A wait for a timer this far off is journalled, so that a restart does not begin it again. It holds no slot.
const DURABLE_TIMER: Duration = Duration::from_secs(1);

/// A model's result is cut to what it can be shown, so `limits.pass.result` gives way to the most that may be parsed.
const MAX_MODEL_RESULT_BYTES: u64 = 16 << 20;

pub(crate) struct Script {
    /// Names the pass within its task.
    pub(crate) key: String,
    pub(crate) source: String,
    pub(crate) task: Option<Value>,
    /// The id of the model's call that it serves.
    pub(crate) tool_call: Option<String>,
}

/// Runs a script in a Pass actor, a child of this session.
pub(super) async fn run(session: &Arc<Session>, script: Script) -> Ended {
    let key = script.key.clone();
    let span = spans::under(&session.span, || tracing::debug_span!(parent: &session.span, "pass", %key));
    session.in_pass_actor(run_here(session.clone(), script).instrument(span)).await.unwrap_or_else(|| {
        let crash = Error::new(ErrorCode::SandboxCrashed, "the actor of the pass crashed");
        record(session, key, Err(crash.into()), Default::default(), Vec::new())
    })
}

/// Runs a script, resumes it from its journal, or returns the result that it already had.
async fn run_here(session: Arc<Session>, script: Script) -> Ended {
    let key = script.key.clone();
    if session.job.row.started
        && let Ok(Some(ended)) = session.env.query(StoredResult::new(session.job.task(), key.clone())).await
    {
        return ended;
    }
    let mut execution =
        Execution::new(&session, key.clone(), session.catalog(|_| true).await, script.tool_call.clone());
    let stopwatch = execution.stopwatch.insert(Stopwatch::new(execution.limits.timeout)).clone();
    let execution = Arc::new(execution);
    // The result of a script agent, or of `rhizo exec`, is its task's. Any other goes to a model.
    let is_for_model = script.task.is_none() && !session.job.options.exec;
    let report = ReportBuilder::new(execution.clone(), is_for_model);
    let mut pass = Pass {
        sandbox: ResumableSandbox::new(session.clone(), execution.clone(), stopwatch.clone()),
        pending: PendingCalls::new(execution.limits.calls, execution.limits.memory, report),
        next_call: 0,
        queued: VecDeque::new(),
        flying: FuturesUnordered::new(),
        busy: 0,
        asking: 0,
        was_steered: false,
        stopwatch,
        execution,
        session: session.clone(),
    };
    let result = pass.drive(script).await;
    let mut unheard = Vec::new();
    if result.is_ok() {
        unheard.extend(pass.pending.calls_from(0).map(|(id, ..)| id));
    }
    let result = pass.wind_down(result).await;
    // A script agent's task ends with its pass, and that cancels its children.
    let abandoned =
        if pass.execution.tool_call.is_some() && !pass.was_steered { pass.open_waits() } else { Vec::new() };
    pass.stop_calls().await;
    pass.pending.observer.note_unheard(&unheard);
    let account = pass.pending.observer.into_account(result.is_err());
    record(&session, key, result, account, abandoned)
}

/// What an open call takes of its pass.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Weight {
    /// Nothing: it waits for a reply.
    Waiting,
    /// One of the places for calls at once.
    Busy,
    /// A place for calls at once too, and perhaps for hours, since the call needs a person.
    Asking,
}

/// Calls that have ended and timers that are due.
#[derive(Default)]
struct News {
    inputs: Vec<Input>,
    denied: Vec<u32>,
}

struct Pass {
    session: Arc<Session>,
    execution: Arc<Execution>,
    stopwatch: Arc<Stopwatch>,
    sandbox: ResumableSandbox,
    pending: PendingCalls<ReportBuilder>,
    /// The first call that has been neither queued nor launched.
    next_call: u32,
    queued: VecDeque<(u32, Weight)>,
    flying: FuturesUnordered<BoxFuture<'static, (u32, Weight, CallEnd)>>,
    busy: u32,
    asking: u32,
    /// Whether a note from the operator has stopped the pass. The tasks that it waited for then go on.
    was_steered: bool,
}

impl Pass {
    async fn drive(&mut self, script: Script) -> Result<Value, Failure> {
        self.sandbox.begin(script, &mut self.pending).await?;
        loop {
            match self.pending.take_end() {
                Some(ScriptEnd::Returned(text)) => return Ok(self.result(&text)?),
                Some(ScriptEnd::Threw { error, place }) => return Err(Failure::thrown(error, place)),
                Some(ScriptEnd::Stopped(error)) => return Err(error.into()),
                None => {}
            }
            self.dispatch(true).await?;
            let now = self.session.env.clock.now();
            let has_long_timer = self.pending.next_timer().is_some_and(|due| due.since(now) >= DURABLE_TIMER);
            let is_idle = self.busy == self.asking;
            if is_idle {
                self.sandbox.rest(has_long_timer);
            }
            let News { inputs, denied } =
                if is_idle && has_long_timer { self.sleep().await? } else { self.news().await? };
            self.sandbox.step(inputs, denied, &mut self.pending).await?;
        }
    }

    fn result(&self, text: &str) -> Result<Value, Error> {
        if !self.pending.observer.is_for_model {
            return Self::parse(text, self.execution.limits.result, "result");
        }
        if text.len() as u64 > MAX_MODEL_RESULT_BYTES {
            let message = format!("the result is {} bytes, too much even to cut; return less", text.len());
            return Err(Error::new(ErrorCode::ResultTooLarge, message));
        }
        json::parse(text, ErrorCode::ResultNotJson)
    }

    /// Reads the script's `result`, or a call's `arguments`.
    fn parse(text: &str, limit: u64, key: &str) -> Result<Value, Error> {
        let (what, too_large, not_json) = match key {
            "result" => ("result", ErrorCode::ResultTooLarge, ErrorCode::ResultNotJson),
            _ => ("input", ErrorCode::InvalidInput, ErrorCode::InvalidInput),
        };
        if text.len() as u64 > limit {
            let size = text.len();
            let limit = Bytes(limit);
            let message =
                format!("the {what} is {size} bytes, over {limit}; make it smaller, or raise `limits.pass.{key}`");
            return Err(Error::new(too_large, message));
        }
        json::parse(text, not_json)
    }

    /// Lets the running calls end, unless the pass was cut short. After a success, those not yet begun still run.
    async fn wind_down(&mut self, mut result: Result<Value, Failure>) -> Result<Value, Failure> {
        self.pending.clear_timers();
        while result.as_ref().err().is_none_or(|failure| failure.status == PassStatus::Failed) {
            if result.is_ok()
                && let Err(error) = self.dispatch(false).await
            {
                result = Err(error.into());
            }
            if self.busy == 0 {
                break;
            }
            match self.news().await {
                Ok(News { inputs, denied }) => self.pending.take_inputs(&inputs, &denied),
                Err(error) => return result.and(Err(error.into())),
            }
        }
        result
    }

    /// The keys of the calls that still wait for a reply.
    fn open_waits(&self) -> Vec<String> {
        let waits = self.pending.calls_from(0).filter(|(_, operation, _)| self.weight(operation) == Weight::Waiting);
        let key = |id| match self.step_of(id) {
            Some(Ok(step)) => step_key(&step.name),
            _ => self.key_of(id),
        };
        waits.map(|(id, ..)| key(id)).collect()
    }

    /// Signals what is still open and sees it out, so that none runs on unseen. The pipeline bounds how long that takes.
    async fn stop_calls(&mut self) {
        self.execution.cancelled.cancel();
        let mut news = News::default();
        while let Some(landed) = self.flying.next().await {
            self.land(landed, &mut news);
        }
        self.pending.take_inputs(&news.inputs, &news.denied);
    }

    fn key_of(&self, id: u32) -> String {
        format!("{}/{id}", self.execution.key)
    }

    /// What the script has said of a call that is a step.
    fn step_of(&self, id: u32) -> Option<Result<StepOptions, Error>> {
        let options = json::parse(self.pending.step(id)?, ErrorCode::InvalidInput);
        let options = options.and_then(|options| json::from_value(options, ErrorCode::InvalidInput, "this"));
        Some(options.map_err(|error| {
            let form = "{step: NAME, retry?: {attempts, delay_ms?, max_delay_ms?}}";
            Error::new(error.code, format!("the options after a call's input are {form}: {}", error.message))
        }))
    }

    fn weight(&self, operation: &str) -> Weight {
        match self.execution.catalog.snapshot.get(operation).map(|operation| &operation.tool) {
            Some(tool) if tool.nature == Nature::Wait => Weight::Waiting,
            Some(tool) if tool.may_ask() => Weight::Asking,
            _ => Weight::Busy,
        }
    }

    /// Launches the script's new calls, as far as there is room.
    async fn dispatch(&mut self, with_waits: bool) -> Result<(), Error> {
        // A tree can stay paused for days, and must not keep others from memory meanwhile.
        loop {
            tokio::select! {
                biased;
                () = self.session.unless_held() => break,
                () = self.sandbox.is_in_the_way() => self.sandbox.give_way()?,
            }
        }
        let places = self.execution.limits.concurrency;
        let new = self.pending.calls_from(self.next_call).map(|(id, operation, _)| (id, self.weight(operation)));
        for (id, weight) in new.collect::<Vec<_>>() {
            self.next_call = id + 1;
            match weight {
                Weight::Waiting if !with_waits => {}
                Weight::Waiting => self.launch(id, weight)?,
                _ if self.busy < places && self.queued.is_empty() => self.launch(id, weight)?,
                _ => self.queued.push_back((id, weight)),
            }
        }
        while self.busy < places
            && let Some((id, weight)) = self.queued.pop_front()
        {
            self.launch(id, weight)?;
        }
        Ok(())
    }

    fn launch(&mut self, id: u32, weight: Weight) -> Result<(), Error> {
        let Some((operation, input)) = self.pending.call(id) else { return Ok(()) };
        let step = self.step_of(id);
        if step.is_some() || self.execution.catalog.has_effects(operation) {
            self.sandbox.commit_journal()?;
        }
        let execution = self.execution.clone();
        let key = self.key_of(id);
        let operation = operation.to_owned();
        let input = Self::parse(input, execution.limits.arguments, "arguments");
        self.flying.push(async move { (id, weight, call(&execution, key, operation, input, step).await) }.boxed());
        self.busy += u32::from(weight != Weight::Waiting);
        self.asking += u32::from(weight == Weight::Asking);
        Ok(())
    }

    fn land(&mut self, (id, weight, CallEnd { answer, verdict }): (u32, Weight, CallEnd), news: &mut News) {
        self.busy -= u32::from(weight != Weight::Waiting);
        self.asking -= u32::from(weight == Weight::Asking);
        if verdict == CallVerdict::Deny {
            news.denied.push(id);
        }
        news.inputs.push(Input::answer(id, answer));
    }

    /// Waits for [`news`](Self::news) without a slot, and then for a slot.
    async fn sleep(&mut self) -> Result<News, Error> {
        let slot = self.session.slot.clone();
        let away = slot.step_away();
        let mut news = self.news().await?;
        drop(away);
        let mut holding = std::pin::pin!(slot.hold());
        loop {
            // A call that is queuing for the slot too is ahead in line, so it must go on being polled.
            tokio::select! {
                biased;
                () = self.execution.cancelled.cancelled() => return Ok(news),
                () = &mut holding => return Ok(news),
                Some(landed) = self.flying.next() => self.land(landed, &mut news),
                () = self.sandbox.is_in_the_way() => self.sandbox.give_way()?,
            }
        }
    }

    /// Whether the pass is all of its task, and could be rebuilt as it is.
    fn may_park(&self) -> bool {
        !self.pending.observer.is_for_model
            && !self.pending.were_timers_moved
            && self.queued.is_empty()
            && self.sandbox.can_be_rebuilt()
    }

    /// Returns only if the pass has news after all.
    async fn park(&mut self, timer: Option<Timestamp>) -> Result<(), Error> {
        self.sandbox.commit_journal()?;
        waits::leave(&self.session, timer).await;
        Ok(())
    }

    /// Waits for a call or a timer.
    async fn news(&mut self) -> Result<News, Error> {
        let mut news = News::default();
        while news.inputs.is_empty() {
            let now = self.session.env.clock.now();
            self.pending.set_time(now);
            let timer = self.pending.next_timer();
            waits::show_timer(&self.session, timer);
            let open_calls = self.flying.len();
            let may_park = self.may_park();
            let model_only_waits = self.execution.tool_call.is_some() && open_calls > 0 && self.busy == 0;
            let session = self.session.clone();
            let mut next = tokio::select! {
                biased;
                () = self.execution.cancelled.cancelled() => return Err(outcome::task_has_ended()),
                Some(landed) = self.flying.next() => Some(landed),
                () = self.stopwatch.expired() => return Err(out_of_time(self.execution.limits.timeout)),
                () = sleep(timer.unwrap_or(now).since(now)), if timer.is_some() => None,
                () = self.sandbox.is_in_the_way() => self.sandbox.give_way().map(|()| None)?,
                () = steering::note_arrives(&session), if model_only_waits => {
                    self.was_steered = true;
                    return Err(Error::new(ErrorCode::Cancelled, STEERED));
                }
                () = waits::until_idle(&session, timer, |waits| waits == open_calls), if may_park => {
                    self.park(timer).await.map(|()| None)?
                }
            };
            while let Some(landed) = next.take().or_else(|| self.flying.next().now_or_never().flatten()) {
                self.land(landed, &mut news);
            }
            news.inputs.extend(self.pending.timers_due(self.session.env.clock.now()).map(Input::Timer));
        }
        Ok(news)
    }
}

/// Makes one of a script's calls, as a step if the script has named one.
async fn call(
    execution: &Arc<Execution>,
    key: String,
    operation: String,
    input: Result<Value, Error>,
    step: Option<Result<StepOptions, Error>>,
) -> CallEnd {
    match (input, step) {
        (Ok(input), Some(Ok(options))) => {
            let fingerprint = Some(steps::fingerprint(&operation, &operation, &input));
            let step = StepUse { options, asker: key, call: StepCall { operation, input }, fingerprint };
            Box::pin(steps::call(execution, step)).await
        }
        (_, Some(Err(error))) => session::call(execution, key, &operation, Err(error)).await,
        (input, _) => session::call(execution, key, &operation, input).await,
    }
}

fn out_of_time(timeout: Duration) -> Error {
    let message =
        format!("the pass used its {} of computing and calls; do less, or raise `limits.pass.timeout`", Span(timeout));
    Error::new(ErrorCode::DeadlineExceeded, message)
}
