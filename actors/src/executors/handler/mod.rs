//! A Rust handler and its calls. A `replay_safe` one has a record, from which it is answered when it starts again.

mod naming;
mod record;
mod replay;
mod watch;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::FutureExt;
use rhizo_ledger::{
    Job,
    defects::{Defect, planted},
};
use rhizo_schemas::{Error, text::elide};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use self::{
    naming::{Call, Names},
    record::{Asked, Effect, Record},
    replay::{Gate, Replay},
    watch::Watch,
};
use crate::{
    handles::{Context, HandlerHost, TypeMap},
    ports::{HandlerCall, Leased, Running},
    session::{self, Execution, Session},
    sync::lock,
};

/// What is kept of an effect's input, to name it in an error.
const MAX_SHOWN_BYTES: usize = 3000;

/// The pauses between two looks at a replay double from the first to the last.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LAST_PAUSE: Duration = Duration::from_secs(1);

/// Runs a handler, from its start.
pub(super) async fn run(session: Arc<Session>, handler: impl FnOnce(Context) -> Running) -> Result<Value, Error> {
    let replay = match (session.profile.template.replay_safe, session.job.row.started) {
        (false, _) => None,
        (true, false) => Some(Replay::new(Record::default())),
        (true, true) => Some(Replay::new(Record::load(&session).await?)),
    };
    let calls = Calls::new(session, replay);
    let running = handler(Context::new(calls.clone()));
    match &calls.replay {
        Some(replay) if !replay.is_over() => Box::pin(resume(replay, running)).await,
        _ => running.await,
    }
}

/// Runs a handler against its record, and ends it if it departs from that.
async fn resume(replay: &Replay, running: Running) -> Result<Value, Error> {
    let _open = replay.open();
    let watch = Watch::new();
    let result = tokio::select! {
        biased;
        result = watch.run(running) => result,
        diverged = divergence(replay, &watch) => return Err(diverged),
    };
    // It may have stopped waiting for an effect that was held back.
    replay.divergence().map_or(result, Err)
}

/// Resolves once it is clear that the handler wants a new effect in place of one that it had.
///
/// That it asks for a new one first does not show this, since another of its branches may be on its way to the old one.
async fn divergence(replay: &Replay, watch: &Watch) -> Error {
    let mut pause = FIRST_PAUSE;
    // A sum of pauses, so that the time for which the process is stopped does not count.
    let mut waited = Duration::ZERO;
    while !replay.is_over() {
        sleep(pause).await;
        waited += pause;
        pause = LAST_PAUSE.min(2 * pause);
        if replay.is_stuck(watch) {
            if replay.skip_to_next_answer() {
                pause = FIRST_PAUSE;
                continue;
            }
        } else if waited < replay.patience() {
            continue;
        } else if replay.skip_to_end() {
            waited = Duration::ZERO;
            continue;
        }
        if let Some(diverged) = replay.divergence() {
            return diverged;
        }
    }
    std::future::pending().await
}

/// The calls of one run of a handler.
pub(super) struct Calls {
    session: Arc<Session>,
    names: Mutex<Names>,
    /// Only a `replay_safe` handler has one. In its first run that is over from the start.
    replay: Option<Replay>,
    began: Instant,
    /// The tokio task that runs the handler.
    home: Option<tokio::task::Id>,
}

impl Calls {
    fn new(session: Arc<Session>, replay: Option<Replay>) -> Arc<Self> {
        Arc::new(Self { session, names: Mutex::default(), replay, began: Instant::now(), home: tokio::task::try_id() })
    }

    /// For a run that never starts again.
    pub(super) fn unrecorded(session: Arc<Session>) -> Arc<Self> {
        Self::new(session, None)
    }

    async fn answer(&self, call: Call) -> Result<Value, Error> {
        match &self.replay {
            Some(replay) => Box::pin(self.answer_on_record(replay, call)).await,
            None => session::call_directly(&self.session, call.key, &call.operation, call.input).await.answer,
        }
    }

    async fn answer_on_record(&self, replay: &Replay, call: Call) -> Result<Value, Error> {
        let name = call.name.clone();
        let answer = match replay.claim(&name) {
            Some(had) => match had.told_at {
                Some(_) if planted(Defect::RereadOnResume) && !had.is_effect => {
                    session::call_directly(&self.session, had.key, &call.operation, call.input).await.answer
                }
                Some(step) => {
                    let answer = record::answer(&self.session, &name).await;
                    replay.pass(Gate::Answer(step)).await?;
                    return answer;
                }
                None => session::call_directly(&self.session, had.key, &call.operation, call.input).await.answer,
            },
            None => self.make_new(replay, call).await?,
        };
        replay.pass(Gate::NewAnswer).await?;
        record::append_answer(&self.session, name, &answer);
        answer
    }

    /// Makes a call that the record lacks. The outer error says that the handler has ended before it could be made.
    async fn make_new(&self, replay: &Replay, call: Call) -> Result<Answer, Error> {
        let session = &self.session;
        let catalog = session.catalog_for(&call.operation).await;
        let effect = catalog.has_effects(&call.operation).then(|| self.effect_of(&call));
        let adopted = replay.adopt(&call);
        if let Some(effect) = &effect
            && adopted.is_none()
            && !planted(Defect::IgnoreDivergence)
        {
            replay.pass(Gate::NewEffect(effect.clone())).await?;
        }
        let key = adopted.unwrap_or(call.key);
        let asked = Asked {
            name: call.name,
            key: key.clone(),
            effect,
            after: self.began.elapsed(),
            is_spawned: tokio::task::try_id() != self.home,
        };
        record::append_call(session, asked);
        let execution = Arc::new(Execution::new(session, key.clone(), catalog, None));
        Ok(session::call(&execution, key, &call.operation, Ok(call.input)).await.answer)
    }

    fn effect_of(&self, call: &Call) -> Effect {
        let input = self.session.env.redactor().text(call.input.to_string());
        Effect { operation: call.operation.clone(), input: elide(&input, MAX_SHOWN_BYTES).into_owned() }
    }
}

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

    async fn call(self: Arc<Self>, key: Option<String>, operation: &str, input: Value) -> Result<Value, Error> {
        let call = lock(&self.names).name(key, operation, input);
        let Some(probe) = &self.session.env.ports.probe else { return self.answer(call).await };
        let seen =
            HandlerCall { task: self.session.job.task(), operation: operation.into(), input: call.input.clone() };
        let calls = self.clone();
        probe.handler_call(seen, async move { calls.answer(call).await }.boxed()).await
    }
}

/// What a handler is told of a call.
type Answer = Result<Value, Error>;
