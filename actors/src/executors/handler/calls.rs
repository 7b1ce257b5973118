//! The calls of one run of a handler: each is named, and then answered from the record or made.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use futures_util::FutureExt;
use rhizo_ledger::{
    Job,
    commands::{AbandonWait, CallEnd, StepCall},
    defects::{Defect, planted},
    rules::{admission::check_name, outcome},
};
use rhizo_schemas::{Error, ErrorCode, text::elide};
use serde_json::Value;
use tokio::time::Instant;

use super::{
    Answer,
    naming::{Call, Names},
    record::{self, Asked, CLOSURE, Effect},
    replay::{Gate, Had, Replay},
    watch::{Parts, Watch},
};
use crate::{
    handles::{Closure, Draw, HandlerHost, Naming, StepOptions, TypeMap},
    ports::{HandlerCall, Leased},
    session::{
        self, Execution, Session,
        steps::{self, StepUse, Tried},
        waits,
    },
    sync::lock,
};

/// What is kept of an effect's input, to name it in an error.
const MAX_SHOWN_BYTES: usize = 3000;

tokio::task_local! {
    /// The name of the step whose closure is running.
    static IN_CLOSURE: String;
}

pub(in crate::executors) struct Calls {
    session: Arc<Session>,
    names: Mutex<Names>,
    /// Only a `replay_safe` handler has one. In its first run that is over from the start.
    pub(super) replay: Option<Replay>,
    /// The calls under way that may wait durably.
    waiting: Parts,
    has_ended: AtomicBool,
    began: Instant,
    /// The tokio task that runs the handler.
    home: Option<tokio::task::Id>,
}

/// What gives a call its answer, if the record has none.
enum Work<'a> {
    Operation,
    Sleep(Duration),
    Draw(Draw),
    Closure(Box<Closure<'a>>),
}

/// Marks the end of a handler's run, which ends the replay for the tasks that it has spawned too.
pub(super) struct Open<'a>(&'a Calls);

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.0.has_ended.store(true, Ordering::SeqCst);
        if let Some(replay) = &self.0.replay {
            replay.close();
        }
    }
}

/// Gives up a wait that the handler drops before it has heard the answer, so that the loser of a race takes no signal.
struct Unheard<'a> {
    calls: &'a Calls,
    wait: Option<String>,
}

impl Drop for Unheard<'_> {
    fn drop(&mut self) {
        let Calls { session, has_ended, .. } = self.calls;
        if let Some(key) = self.wait.take()
            && !has_ended.load(Ordering::SeqCst)
        {
            session.env.submit(AbandonWait { task: session.job.task(), key });
        }
    }
}

impl Calls {
    pub(super) fn new(session: Arc<Session>, replay: Option<Replay>) -> Arc<Self> {
        Arc::new(Self {
            session,
            names: Mutex::new(Names::new(replay.is_some())),
            replay,
            waiting: Parts::default(),
            has_ended: AtomicBool::new(false),
            began: Instant::now(),
            home: tokio::task::try_id(),
        })
    }

    /// For a run that never starts again.
    pub(in crate::executors) fn unrecorded(session: Arc<Session>) -> Arc<Self> {
        Self::new(session, None)
    }

    pub(super) fn open(&self) -> Open<'_> {
        Open(self)
    }

    /// Whether the handler waits for nothing but so many durable waits.
    pub(super) fn only_waits(&self, count: usize, watch: &Watch) -> bool {
        self.waiting.count() == count && watch.has_only(self.waiting.wakers_of(watch))
    }

    /// Whether the handler waits only for its replay and for durable waits, so that more time cannot help it repeat a call.
    pub(super) fn is_stuck(&self, replay: &Replay, watch: &Watch) -> bool {
        let Some(at_gates) = replay.wakers_of(watch) else { return false };
        self.waiting.count() == self.session.count_open_waits()
            && watch.has_only(at_gates + self.waiting.wakers_of(watch))
    }

    fn name(&self, naming: Naming, operation: &str, input: Value) -> Result<Call, Error> {
        if let Ok(step) = IN_CLOSURE.try_with(Clone::clone) {
            let message = format!(
                "the closure of the step `{step}` used its `Context`, which a replay would skip; make that call outside it"
            );
            return Err(Error::new(ErrorCode::InvalidInput, message).ran(false));
        }
        lock(&self.names).name(naming, operation, input)
    }

    async fn answer(&self, call: Call, work: Work<'_>) -> Answer {
        let key = match self.replay.as_ref().map(|replay| (replay, replay.claim(&call.name))) {
            None => call.key.clone(),
            Some((replay, None)) => Box::pin(self.record_new(replay, &call, matches!(work, Work::Operation))).await?,
            Some((replay, Some(Had { told_at: Some(step), is_effect, .. })))
                if is_effect || !planted(Defect::RereadOnResume) =>
            {
                return Box::pin(self.tell_again(replay, step, &call.name)).await;
            }
            Some((_, Some(had))) => had.key,
        };
        let is_wait = matches!(work, Work::Sleep(_)) || (call.operation == "mesh.receive" && call.step.is_none());
        let mut unheard = Unheard { calls: self, wait: if is_wait { Some(key.clone()) } else { None } };
        let name = call.name.clone();
        self.session.while_held().await;
        let answer = if is_wait || call.step.is_some() {
            self.waiting.run(Box::pin(self.make(key, call, work))).await
        } else {
            Box::pin(self.make(key, call, work)).await
        };
        if let Some(replay) = &self.replay {
            replay.pass(Gate::NewAnswer).await?;
            record::append_answer(&self.session, name, &answer);
        }
        unheard.wait = None;
        answer
    }

    async fn tell_again(&self, replay: &Replay, step: usize, name: &str) -> Answer {
        let _expected = replay.expect(step);
        let answer = record::answer(&self.session, name).await;
        replay.pass(Gate::Answer(step)).await?;
        answer
    }

    /// Records a call that the record lacks, once it may be made, and returns its key.
    async fn record_new(&self, replay: &Replay, call: &Call, is_operation: bool) -> Result<String, Error> {
        let session = &self.session;
        let has_effects = is_operation && session.catalog_for(&call.operation).await.has_effects(&call.operation);
        let effect = if has_effects || call.operation == CLOSURE { Some(self.effect_of(call)) } else { None };
        let adopted = replay.adopt(call);
        if let Some(effect) = &effect
            && adopted.is_none()
            && !planted(Defect::IgnoreDivergence)
        {
            replay.pass(Gate::NewEffect(effect.clone())).await?;
        }
        let key = adopted.unwrap_or_else(|| call.key.clone());
        let asked = Asked {
            name: call.name.clone(),
            key: key.clone(),
            effect,
            after: self.began.elapsed(),
            is_spawned: tokio::task::try_id() != self.home,
        };
        record::append_call(session, asked);
        Ok(key)
    }

    fn effect_of(&self, call: &Call) -> Effect {
        let input = self.session.env.redactor().text(call.input.to_string());
        Effect {
            operation: call.operation.clone(),
            input: elide(&input, MAX_SHOWN_BYTES).into_owned(),
            step: call.step.as_ref().map(|step| step.name.clone()),
            target: call.target(),
            is_movable: call.is_movable(),
        }
    }

    async fn make(&self, key: String, Call { name, step, operation, input, .. }: Call, work: Work<'_>) -> Answer {
        let session = &self.session;
        let call = StepCall { operation, input };
        let step_use = |options, call| StepUse { options, asker: name, call, fingerprint: None };
        match (work, step) {
            (Work::Draw(Draw::Now), _) => Ok(session.env.clock.now().millis().into()),
            (Work::Draw(Draw::Random), _) => Ok(u64::from_le_bytes(session.env.settings.random()).into()),
            (Work::Sleep(span), _) => {
                waits::wait(session, &session.cancelled, key, None, Some(span)).await.map(|_| Value::Null)
            }
            (Work::Closure(mut closure), Some(options)) => {
                let step = options.name.clone();
                let try_once = |_, _| {
                    let running = IN_CLOSURE.scope(step.clone(), closure());
                    running.map(|answer| Tried { end: closure_end(answer), is_replay_safe: true })
                };
                Box::pin(steps::run(session, &session.cancelled, step_use(options, call), try_once)).await.answer
            }
            (_, Some(options)) => {
                let execution = Execution::new(session, key, session.catalog_for(&call.operation).await, None);
                Box::pin(steps::call(&Arc::new(execution), step_use(options, call))).await.answer
            }
            (_, None) => session::call_directly(session, key, &call.operation, call.input).await.answer,
        }
    }
}

fn closure_end(answer: Answer) -> CallEnd {
    CallEnd::ran(answer.map_err(outcome::bounded))
}

/// What has no operation goes by a name without a dot, which no operation has.
#[async_trait]
impl HandlerHost for Calls {
    fn job(&self) -> &Job {
        &self.session.job
    }

    fn agent(&self) -> &str {
        self.session.profile.name.as_str()
    }

    fn workspace(&self) -> Option<&Leased> {
        self.session.leased.get()
    }

    fn fleet_state(&self) -> &TypeMap {
        &self.session.first_fleet.state
    }

    async fn cancelled(&self) {
        self.session.cancelled.cancelled().await;
    }

    async fn call(self: Arc<Self>, naming: Naming, operation: &str, input: Value) -> Answer {
        let call = self.name(naming, operation, input)?;
        let Some(probe) = &self.session.env.ports.probe else { return self.answer(call, Work::Operation).await };
        let seen = HandlerCall {
            task: self.session.job.task(),
            operation: operation.into(),
            input: call.input.clone(),
            is_step: call.step.is_some(),
            is_movable: call.is_movable(),
        };
        let calls = self.clone();
        probe.handler_call(seen, async move { calls.answer(call, Work::Operation).await }.boxed()).await
    }

    async fn sleep(&self, step: Option<String>, span: Duration) -> Result<(), Error> {
        let naming = match step {
            Some(name) => {
                check_name("a step's name", &name).map(|()| Naming::Step(StepOptions { name, retry: None }))?
            }
            None => Naming::ByRequest,
        };
        let mut call = self.name(naming, "sleep", Value::Null)?;
        if call.step.is_some() {
            // Each use of the name is a wait of its own, so that a loop does not spin.
            call.key.clone_from(&call.name);
        }
        self.answer(call, Work::Sleep(span)).await.map(drop)
    }

    async fn draw(&self, draw: Draw) -> Answer {
        let what = if draw == Draw::Now { "now" } else { "random" };
        self.answer(self.name(Naming::ByRequest, what, Value::Null)?, Work::Draw(draw)).await
    }

    async fn run<'a>(&'a self, step: StepOptions, closure: Box<Closure<'a>>) -> Answer {
        self.answer(self.name(Naming::Step(step), CLOSURE, Value::Null)?, Work::Closure(closure)).await
    }
}
