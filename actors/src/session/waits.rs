//! A session's durable waits, and leaving memory when it does nothing else.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use rhizo_ledger::commands::{Park, Wait, WaitState};
use rhizo_schemas::{Error, ErrorCode, Timestamp};
use serde_json::Value;
use tokio::{sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{Session, SessionMsg, runs_once};
use crate::ports::{WaitSeen, WaitStage};

/// How long a session that only waits stays in memory, in case the wait is short.
const PARK_AFTER: Duration = Duration::from_secs(60);

/// Between two looks at a session that has more to do. It starts short, since that may be just a wake-up on its way.
const FIRST_PAUSE: Duration = Duration::from_millis(50);

/// Past so many such sessions, the next is parked at once.
const MAX_IDLE: usize = 256;

/// A wait that is due so soon is not worth a replay.
const NEARLY_DUE: Duration = Duration::from_secs(5);

/// The waits that the ledger has as open and that the session is listening for, by key, each with when it is due.
pub(super) type OpenWaits = watch::Sender<BTreeMap<String, Option<Timestamp>>>;

/// Lists one of the [`OpenWaits`].
struct Listed<'a>(&'a OpenWaits, &'a str);

impl<'a> Listed<'a> {
    fn new(waits: &'a OpenWaits, key: &'a str, due: Option<Timestamp>) -> Self {
        waits.send_modify(|waits| _ = waits.insert(key.into(), due));
        Self(waits, key)
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|waits| _ = waits.remove(self.1));
    }
}

/// Waits, without a slot, until the signal has come or the delay has passed. Gives the signal's value.
///
/// `key` names the wait within its task, so that a restart does not begin it again.
pub(crate) async fn wait(
    session: &Session,
    cancelled: &CancellationToken,
    key: String,
    signal: Option<String>,
    delay: Option<Duration>,
) -> Result<Option<Value>, Error> {
    let wait = Wait { task: session.job.task(), key, signal, delay };
    let waiting = async {
        let value = session.slot.away(listen(session, &wait)).await;
        session.while_held().await;
        value
    };
    let unwanted = || Err(Error::new(ErrorCode::Cancelled, "the wait was cancelled"));
    cancelled.run_until_cancelled(waiting).await.unwrap_or_else(unwanted)
}

async fn listen(session: &Session, wait: &Wait) -> Result<Option<Value>, Error> {
    let env = &session.env;
    let show = |stage| {
        if let Some(probe) = &env.ports.probe {
            probe.wait(WaitSeen { task: wait.task, key: wait.key.clone(), delay: wait.delay, stage });
        }
    };
    show(WaitStage::Asked);
    let changes = env.writer.signals.waits_changed.hold(wait.task);
    loop {
        // Before the ledger is asked, so that no change can slip between the two.
        let changed = changes.notified();
        match env.commit(wait.clone()).await?? {
            WaitState::Signalled(value) => return Ok(Some(value)),
            WaitState::Elapsed => {
                show(WaitStage::Elapsed);
                return Ok(None);
            }
            WaitState::Open(due) => {
                show(WaitStage::Committed);
                show_timer(session, due);
                let _listed = Listed::new(&session.open_waits, &wait.key, due);
                changed.await;
            }
        }
    }
}

/// Tells a simulation when a timer is due, so that it does not take the session for stuck until then.
pub(crate) fn show_timer(session: &Session, due: Option<Timestamp>) {
    if let Some((probe, due)) = session.env.ports.probe.as_ref().zip(due) {
        probe.timer(due.since(session.env.clock.now()));
    }
}

/// Resolves when the session should [`leave`].
///
/// `timer` is when a script's own next timer is due. `only_waits` says whether the executor waits for nothing but that
/// and so many durable waits.
pub(crate) async fn until_idle(session: &Session, timer: Option<Timestamp>, only_waits: impl Fn(usize) -> bool) {
    let mut waits = session.open_waits.subscribe();
    loop {
        let (count, due) = {
            let open = waits.borrow_and_update();
            (open.len(), open.values().copied().chain([timer]).flatten().min())
        };
        let looking = async {
            if count == 0 && timer.is_none() {
                return std::future::pending().await;
            }
            let mut pause = FIRST_PAUSE;
            loop {
                until_worth_leaving(session, due).await;
                if session.calls.is_empty() && only_waits(count) {
                    return;
                }
                sleep(pause).await;
                pause = PARK_AFTER.min(4 * pause);
            }
        };
        tokio::select! {
            biased;
            _ = waits.changed() => {}
            () = looking => return,
        }
    }
}

/// Resolves once leaving would be of use to a session whose next wait is `due` then.
async fn until_worth_leaving(session: &Session, due: Option<Timestamp>) {
    let env = &session.env;
    let must_stay_until = if runs_once(&session.profile, &session.job) {
        // It cannot come back, so it leaves only to spare a shutdown from waiting in vain.
        env.draining.cancelled().await;
        env.grace_ends.get().copied().unwrap_or_default()
    } else if session.job.workspace.is_some() || session.processes.has_started() {
        return std::future::pending().await;
    } else if env.ports.probe.as_ref().is_some_and(|probe| probe.evicts()) {
        return;
    } else {
        let idle = Counted::among(&env.idle_sessions);
        if idle.before < MAX_IDLE {
            sleep(PARK_AFTER).await;
        }
        env.clock.now() + NEARLY_DUE
    };
    if due.is_some_and(|due| due <= must_stay_until) {
        std::future::pending().await
    }
}

/// Counts as one for as long as it lives.
struct Counted<'a> {
    count: &'a AtomicUsize,
    before: usize,
}

impl<'a> Counted<'a> {
    fn among(count: &'a AtomicUsize) -> Self {
        Self { count, before: count.fetch_add(1, Ordering::Relaxed) }
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.count.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Ends a session that only waits, and leaves its job open. Returns only if one of its waits has just ended.
///
/// The executor must not be polled meanwhile.
pub(crate) async fn leave(session: &Session, timer: Option<Timestamp>) {
    let task = session.job.task();
    if !runs_once(&session.profile, &session.job) {
        let waits = session.open_waits.borrow().keys().cloned().collect();
        if session.env.commit(Park { task, waits, timer }).await == Ok(false) {
            return;
        }
        if let Some(probe) = &session.env.ports.probe {
            probe.parked(task);
        }
    }
    let _ = session.actor.cast(SessionMsg::Done);
    std::future::pending().await
}
