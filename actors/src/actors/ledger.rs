//! The Ledger actor: the one writer. What queues up during one commit goes into the next, together.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicI64, Ordering},
    },
    time::Duration,
};

use futures_util::future::Either;
use rhizo_schemas::{Error, PublicKey, TaskReport};
use tokio::sync::oneshot;

use super::{
    address::Address,
    desk,
    node::NodeMsg,
    supervision::{Cx, Role, panic_message},
};
use crate::{
    env::{Env, lock},
    ledger::{Effect, Memo, Sql, Store, Tx, storage_error},
    ports::ActorKind,
    transitions::clock,
};

/// Bounds how long the first of a batch waits for the last.
const MAX_BATCH: usize = 256;

/// How long the committing thread waits for more, since getting another takes two more wake-ups.
const LINGER: Duration = Duration::from_millis(2);

/// Runs inside the transaction, and returns what to do once that has committed.
type Work = Box<dyn FnOnce(&mut Tx<'_>) -> Sql<Answer> + Send>;
type Answer = Box<dyn FnOnce() + Send>;

/// The queue and the database. They outlive a crash of the actor.
pub(crate) struct Ledger {
    pub(crate) store: Store,
    pub(crate) memo: Memo,
    pub(crate) actor: Address<Flush>,
    queue: Mutex<Queue>,
    arrived: Condvar,
    last_mail_at_start: AtomicI64,
}

#[derive(Default)]
struct Queue {
    work: VecDeque<Work>,
    /// Somebody waits for some of that work. Otherwise it can wait a moment, to share a commit.
    is_awaited: bool,
    /// A thread is committing, and looks again before it leaves.
    is_served: bool,
    /// That thread has committed all that it has taken.
    is_waiting: bool,
}

impl Ledger {
    pub(crate) fn new(store: Store) -> Self {
        Self {
            store,
            memo: Memo::default(),
            actor: Address::default(),
            queue: Mutex::default(),
            arrived: Condvar::new(),
            last_mail_at_start: AtomicI64::new(i64::MAX),
        }
    }

    pub(crate) fn started_at_mail(&self, seq: i64) {
        self.last_mail_at_start.store(seq, Ordering::Relaxed);
    }

    pub(crate) fn stored_since_start(&self, mail: i64) -> bool {
        mail > self.last_mail_at_start.load(Ordering::Relaxed)
    }

    /// Drops the queue of a node that has halted, so that those who wait on it learn why.
    pub(crate) fn abandon(&self) {
        let abandoned = std::mem::take(&mut lock(&self.queue).work);
        drop(abandoned);
    }

    /// Returns whether there is work. If not, the next wakes the actor.
    fn linger(&self) -> bool {
        lock(&self.queue).is_waiting = true;
        let waited = self.arrived.wait_timeout_while(lock(&self.queue), LINGER, |queue| !queue.is_awaited);
        let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        (queue.is_waiting, queue.is_served) = (false, !queue.work.is_empty());
        queue.is_served
    }
}

impl Env {
    /// Queues `work` now. The future gives its value once it is committed.
    pub(crate) fn transact<T, F>(self: &Arc<Self>, work: F) -> impl Future<Output = Result<T, Error>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Tx<'_>) -> Sql<T> + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        self.enqueue(
            true,
            Box::new(move |tx| {
                let value = work(tx)?;
                Ok(Box::new(move || drop(reply.send(value))))
            }),
        );
        let env = self.clone();
        async move {
            if let Ok(value) = answer.await {
                return Ok(value);
            }
            // A failing batch drops its answers a moment before the halt records why.
            env.halted.cancelled().await;
            Err(env.stopped())
        }
    }

    /// The same, for work that writes nothing. While the ledger is idle it runs here, which saves two wake-ups.
    pub(crate) fn read<T, F>(self: &Arc<Self>, work: F) -> impl Future<Output = Result<T, Error>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: Fn(&mut Tx<'_>) -> Sql<T> + Send + 'static,
    {
        let is_idle = {
            let queue = lock(&self.ledger.queue);
            queue.is_waiting && queue.work.is_empty()
        };
        match is_idle.then(|| self.ledger.store.try_read(self, &work)).flatten() {
            Some(value) => Either::Left(std::future::ready(Ok(value))),
            None => Either::Right(self.transact(work)),
        }
    }

    /// Queues `work` without waiting, for the next commit or at the latest after a moment. Whatever is queued after it
    /// commits only if it does.
    pub(crate) fn submit(&self, work: impl FnOnce(&mut Tx<'_>) -> Sql<()> + Send + 'static) {
        self.enqueue(false, Box::new(move |tx| work(tx).map(|()| Box::new(|| ()) as Answer)));
    }

    fn enqueue(&self, is_awaited: bool, work: Work) {
        let mut queue = lock(&self.ledger.queue);
        if self.halted.is_cancelled() {
            return;
        }
        queue.work.push_back(work);
        let is_first_awaited = is_awaited && !std::mem::replace(&mut queue.is_awaited, true);
        let (is_first, is_served, is_waiting) = (queue.work.len() == 1, queue.is_served, queue.is_waiting);
        drop(queue);
        if is_first && !is_served {
            self.ledger.actor.cast(Flush);
        } else if is_first_awaited && is_waiting {
            self.ledger.arrived.notify_one();
        }
    }
}

/// What a commit asks of the rest of the node.
pub(crate) struct Committed {
    pub(crate) effects: Vec<Effect>,
    pub(crate) reports: Vec<(PublicKey, TaskReport)>,
}

pub(crate) struct Flush;

pub(crate) struct LedgerActor;

impl Role for LedgerActor {
    type Msg = Flush;
    const KIND: ActorKind = ActorKind::Ledger;

    async fn start(&mut self, cx: &mut Cx<Flush>) -> Result<(), Error> {
        cx.env.ledger.actor.set(cx.me.clone());
        self.handle(cx, Flush).await
    }

    async fn handle(&mut self, cx: &mut Cx<Flush>, Flush: Flush) -> Result<(), Error> {
        let env = cx.env.clone();
        if env.ledger.store.blocks() {
            #[expect(clippy::disallowed_methods, reason = "a simulation's ledger is in memory, and never comes here")]
            let flushing = tokio::task::spawn_blocking(move || {
                lock(&env.ledger.queue).is_served = true;
                while env.ledger.linger() {
                    flush(&env);
                }
            });
            flushing.await.map_err(|_| cx.env.stopped())
        } else {
            while flush(&env) {}
            Ok(())
        }
    }
}

/// Commits one batch, then releases its effects and answers. Returns whether there was one.
///
/// After a failed commit nobody can know what reached the disk, so the node stops and recovers from there.
fn flush(env: &Env) -> bool {
    let batch: Vec<Work> = {
        let mut queue = lock(&env.ledger.queue);
        let taken = queue.work.len().min(MAX_BATCH);
        queue.is_awaited = taken < queue.work.len();
        queue.work.drain(..taken).collect()
    };
    if batch.is_empty() {
        return false;
    }
    let commit = || {
        env.ledger.store.commit(env, |tx| {
            clock::follow(tx)?;
            let answers = batch.into_iter().map(|work| work(tx)).collect::<Sql<Vec<Answer>>>()?;
            Ok((answers, committed(tx)?, tx.logged))
        })
    };
    match catch_unwind(AssertUnwindSafe(commit))
        .unwrap_or_else(|panic| Err(storage_error(None, &panic_message(&*panic))))
    {
        Ok((answers, committed, logged)) => {
            if !committed.effects.is_empty() {
                env.root.cast(NodeMsg::Committed(committed));
            }
            answers.into_iter().for_each(|answer| answer());
            if logged {
                env.logged.notify_waiters();
            }
        }
        Err(error) => env.halt(error),
    }
    true
}

fn committed(tx: &mut Tx<'_>) -> Sql<Committed> {
    let mut effects = Vec::new();
    // Starting a job can have effects of its own.
    while !tx.effects.is_empty() {
        for effect in std::mem::take(&mut tx.effects) {
            effects.push(if let Effect::Arrived(job) = effect { desk::seat_or_queue(tx, job)? } else { effect });
        }
    }
    let mut reports = Vec::new();
    for effect in &effects {
        if let Effect::Settled(sender, task) = *effect
            && let Some(task) = tx.delegation(task)?
        {
            reports.extend(tx.report(task)?.map(|report| (sender, report)));
        }
    }
    Ok(Committed { effects, reports })
}
