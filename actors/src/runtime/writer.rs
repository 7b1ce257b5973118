//! The one owner of the ledger: it commits a batch of commands, and only then acts on their effects.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Condvar, Mutex, PoisonError, Weak},
    time::Duration,
};

use rhizo_ledger::{Answer, Effect, Ledger, Moment, Query, Request, storage_error};
use rhizo_schemas::{Error, PublicKey};
use tokio::sync::Notify;

use super::{
    Address, Committed, Env, NodeMsg, StartGate, SteadyClock,
    queue::{Queue, Wake},
    signals::Signals,
};
use crate::sync::{lock, panic_message};

/// How long the writer waits for more, since getting it going again takes two more wake-ups.
const LINGER: Duration = Duration::from_millis(2);

/// The one message of the writer's actor: there is something to commit.
pub(crate) struct Flush;

/// The ledger and its queue. They outlive a crash of the writer's actor.
pub(crate) struct Writer {
    pub(crate) actor: Address<Flush>,
    pub(crate) signals: Signals,
    ledger: Mutex<Ledger>,
    queue: Mutex<Queue<Request>>,
    lingerer: Lingerer,
    /// The start gate of each agent that is awake.
    gates: Mutex<BTreeMap<PublicKey, Weak<StartGate>>>,
}

/// Where the writer waits between two commits.
enum Lingerer {
    /// On a thread of its own, since its commits wait for a disk.
    Thread(Condvar),
    /// On the runtime, whose time a simulation controls.
    Task(Notify),
}

impl Writer {
    /// `blocks` says whether a commit waits for a disk.
    pub(crate) fn new(ledger: Ledger, blocks: bool) -> Self {
        Self {
            actor: Address::default(),
            signals: Signals::default(),
            ledger: Mutex::new(ledger),
            queue: Mutex::new(Queue::new()),
            lingerer: if blocks { Lingerer::Thread(Condvar::new()) } else { Lingerer::Task(Notify::new()) },
            gates: Mutex::default(),
        }
    }

    pub(super) fn push(&self, request: Request) {
        let wake = lock(&self.queue).push(request, false);
        self.wake(wake);
    }

    pub(super) fn push_awaited(&self, request: Request) {
        let wake = lock(&self.queue).push(request, true);
        self.wake(wake);
    }

    fn wake(&self, wake: Wake) {
        match (wake, &self.lingerer) {
            (Wake::Actor, _) => self.actor.cast(Flush),
            (Wake::Lingerer, Lingerer::Thread(arrived)) => arrived.notify_one(),
            (Wake::Lingerer, Lingerer::Task(arrived)) => arrived.notify_waiters(),
            (Wake::Nobody, _) => {}
        }
    }

    /// Answers a query, unless that would have to wait. A failure is left for a batch to meet and report.
    pub(super) fn read_if_idle<Q: Query>(&self, clock: &SteadyClock, query: &Q) -> Option<Q::Answer> {
        if !lock(&self.queue).is_idle() {
            return None;
        }
        let mut ledger = self.ledger.try_lock().ok()?;
        // A batch may have failed meanwhile, or have committed without yet being acted on.
        if !lock(&self.queue).is_idle() {
            return None;
        }
        ledger.read(clock.now(), query).ok()
    }

    /// Drops the queue of a node that has halted, so that those who wait on it learn why.
    pub(super) fn close(&self) {
        let abandoned = lock(&self.queue).close();
        drop(abandoned);
    }

    /// Lets new jobs of this agent start through its gate, for as long as that lives.
    pub(crate) fn add_gate(&self, agent: PublicKey, gate: &Arc<StartGate>) {
        lock(&self.gates).insert(agent, Arc::downgrade(gate));
    }

    pub(crate) fn remove_gate(&self, agent: PublicKey) {
        lock(&self.gates).remove(&agent);
    }

    fn gate_of(&self, agent: PublicKey) -> Option<Arc<StartGate>> {
        lock(&self.gates).get(&agent)?.upgrade()
    }

    /// Commits batches until the queue has stayed empty for a moment.
    pub(crate) async fn serve(env: &Arc<Env>) -> Result<(), Error> {
        let Lingerer::Task(arrived) = &env.writer.lingerer else {
            let shared = env.clone();
            #[expect(clippy::disallowed_methods, reason = "a simulation's ledger is in memory, and never comes here")]
            let serving = tokio::task::spawn_blocking(move || shared.writer.serve_on_thread(&shared));
            return serving.await.map_err(|_| env.stopped());
        };
        loop {
            let arrival = arrived.notified();
            let lingers = {
                let mut queue = lock(&env.writer.queue);
                queue.linger();
                queue.is_lingering()
            };
            if lingers {
                let _ = tokio::time::timeout(LINGER, arrival).await;
            }
            let Some(requests) = lock(&env.writer.queue).take_batch() else { return Ok(()) };
            env.writer.flush(env, requests);
        }
    }

    fn serve_on_thread(&self, env: &Env) {
        let Lingerer::Thread(arrived) = &self.lingerer else { return };
        loop {
            let mut queue = lock(&self.queue);
            queue.linger();
            let waited = arrived.wait_timeout_while(queue, LINGER, |queue| queue.is_lingering());
            let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
            let Some(requests) = queue.take_batch() else { return };
            drop(queue);
            self.flush(env, requests);
        }
    }

    /// After a failed commit nobody can know what reached the disk, so the node stops and recovers from there.
    fn flush(&self, env: &Env, requests: Vec<Request>) {
        match catch_unwind(AssertUnwindSafe(|| self.commit(env, requests))) {
            Ok(Ok((answers, committed))) => self.act(env, answers, committed),
            Ok(Err(error)) => env.halt(error),
            Err(panic) => env.halt(storage_error(None, &panic_message(&*panic))),
        }
    }

    fn commit(&self, env: &Env, requests: Vec<Request>) -> Result<(Vec<Answer>, Committed), Error> {
        let mut ledger = lock(&self.ledger);
        let needs_sync = requests.iter().any(Request::needs_sync);
        if !needs_sync && let Some(probe) = &env.ports.probe {
            probe.before_unsynced_batch();
        }
        let now = env.clock.now();
        let cost_so_far = |task| env.providers.cost_so_far(task);
        let mut batch = ledger.begin(Moment {
            now,
            set_back_from: env.clock.take_setback(now),
            cost_so_far: &cost_so_far,
            needs_sync,
        })?;
        for request in requests {
            batch.apply(request)?;
        }
        let mut permits = BTreeMap::new();
        batch.start_new_jobs(|job| {
            let (worker, permit) = self.gate_of(job.agent)?.try_pass(env)?;
            permits.insert(job.task, permit);
            Some(worker)
        })?;

        let probe = if batch.has_changes() { env.ports.probe.as_deref() } else { None };
        let injected = |reason: String| storage_error(None, &reason);
        if let Some(probe) = probe {
            probe.before_commit(batch.is_synced()).map_err(injected)?;
        }
        let committed = batch.commit()?;
        if let Some(probe) = probe {
            probe.after_commit().map_err(injected)?;
        }
        Ok((committed.answers, Committed { effects: committed.effects, permits }))
    }

    /// Whoever is answered finds the signals up to date, and whoever is woken finds the answers given.
    fn act(&self, env: &Env, answers: Vec<Answer>, Committed { effects, permits }: Committed) {
        for effect in &effects {
            self.signals.record(effect);
            if let Effect::QueueJob(job) = effect
                && let Some(gate) = self.gate_of(job.agent)
            {
                gate.note_queued(job.mail);
            }
        }
        for answer in answers {
            answer.deliver();
        }
        let mut for_actors = Vec::new();
        for effect in effects {
            for_actors.extend(self.signals.announce(effect));
        }
        if !for_actors.is_empty() {
            env.root.cast(NodeMsg::Committed(Committed { effects: for_actors, permits }));
        }
    }
}
