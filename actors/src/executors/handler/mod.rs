//! Running a Rust handler. A `replay_safe` one has a record, from which it is answered when it starts again.

mod calls;
mod naming;
mod record;
mod replay;
mod watch;

use std::{sync::Arc, time::Duration};

use rhizo_schemas::Error;
use serde_json::Value;
use tokio::time::sleep;

pub(super) use self::calls::Calls;
use self::{record::Record, replay::Replay, watch::Watch};
use crate::{
    handles::Context,
    ports::Running,
    session::{Session, waits},
};

/// The pauses between two looks at a replay double from the first to the last.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LAST_PAUSE: Duration = Duration::from_secs(1);

/// What a handler is told of a call.
type Answer = Result<Value, Error>;

/// Runs a handler from its start, until it ends, departs from its record or is parked.
pub(super) async fn run(session: Arc<Session>, handler: impl FnOnce(Context) -> Running) -> Answer {
    let replay = match (session.profile.template.replay_safe, session.job.row.started) {
        (false, _) => None,
        (true, false) => Some(Replay::new(Record::default())),
        (true, true) => Some(Replay::new(Record::load(&session).await?)),
    };
    let calls = Calls::new(session.clone(), replay);
    let mut running = handler(Context::new(calls.clone()));
    // Dropped before the handler is, so its calls know that it was not the handler that dropped them.
    let _open = calls.open();
    let watch = Watch::new();
    loop {
        tokio::select! {
            biased;
            result = watch.run(&mut running) => {
                // It may have stopped waiting for an effect that was held back.
                return calls.replay.as_ref().and_then(Replay::divergence).map_or(result, Err);
            }
            diverged = divergence(&calls, &watch) => return Err(diverged),
            () = waits::until_idle(&session, None, |count| calls.only_waits(count, &watch)) => {}
        }
        waits::leave(&session, None).await;
    }
}

/// Resolves once it is clear that the handler wants a new effect in place of one that it had.
///
/// That it asks for a new one first does not show this, since another of its branches may be on its way to the old one.
async fn divergence(calls: &Calls, watch: &Watch) -> Error {
    let Some(replay) = &calls.replay else { return std::future::pending().await };
    let mut pause = FIRST_PAUSE;
    // A sum of pauses, so that the time for which the process is stopped does not count.
    let mut waited = Duration::ZERO;
    while !replay.is_over() {
        sleep(pause).await;
        waited += pause;
        pause = LAST_PAUSE.min(2 * pause);
        if calls.is_stuck(replay, watch) {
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
