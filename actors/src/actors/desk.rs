//! Where an Agent says that it has room, so that a new job can start in the commit that admits it.

use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::{
    env::lock,
    ledger::{Effect, JobRef, Sql, Tx},
    transitions::{
        directory::Profile,
        start::{self, Job},
    },
};

pub(crate) struct Desk {
    pub(super) slots: Arc<Semaphore>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// While the agent's queue is empty: who it is, and the number of the latest mail that it has heard of.
    open: Option<(Arc<Profile>, i64)>,
    /// The latest mail that was left to that queue. No job overtakes it.
    queued: i64,
    /// The jobs that were seated and have yet to reach the agent.
    on_their_way: usize,
}

/// A job that the ledger has as started, with all that its session needs.
pub(crate) struct Seat {
    desk: Weak<Desk>,
    pub(super) job: Job,
    pub(super) permit: OwnedSemaphorePermit,
    pub(super) irreplaceable: TaskTrackerToken,
}

impl Desk {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { slots: Arc::new(Semaphore::new(0)), state: Mutex::default() })
    }

    pub(super) fn set_open(&self, open: Option<(Arc<Profile>, i64)>) {
        lock(&self.state).open = open;
    }

    /// Closes it, and returns whether no seated job is still to come. Only then may the agent go to sleep.
    pub(super) fn close(&self) -> bool {
        let mut state = lock(&self.state);
        state.open = None;
        state.on_their_way == 0
    }

    /// Whether the seat is of this desk, and not of one that the agent had before a crash.
    pub(super) fn receive(self: &Arc<Self>, seat: &Seat) -> bool {
        let is_own = seat.desk.ptr_eq(&Arc::downgrade(self));
        lock(&self.state).on_their_way -= usize::from(is_own);
        is_own
    }

    fn try_seat(self: &Arc<Self>, tx: &mut Tx<'_>, job: JobRef) -> Sql<Option<Seat>> {
        // Taken before looking, so that a shutdown cannot fall between the two.
        let (irreplaceable, fleet) = (tx.env.irreplaceable.token(), tx.env.in_force());
        let mut state = lock(&self.state);
        let Some((profile, heard_of)) = &state.open else { return Ok(None) };
        let is_current =
            fleet.templates.get(&profile.template.name).is_some_and(|it| Arc::ptr_eq(it, &profile.template));
        // Only a Session can become the tenant of a workspace.
        if !is_current || *heard_of < state.queued || tx.env.draining.is_cancelled() || tx.tenancy(job.task)?.is_some()
        {
            return Ok(None);
        }
        let Ok(permit) = self.slots.clone().try_acquire_owned() else { return Ok(None) };
        let Some(job) = start::begin(tx, job.task, profile)? else { return Ok(None) };
        state.on_their_way += 1;
        Ok(Some(Seat { desk: Arc::downgrade(self), job, permit, irreplaceable }))
    }
}

/// What a new job comes to: a seat if its agent has one, and else a place in its queue.
pub(super) fn seat_or_queue(tx: &mut Tx<'_>, job: JobRef) -> Sql<Effect> {
    let desk = lock(&tx.env.desks).get(&job.agent).and_then(Weak::upgrade);
    let Some(desk) = desk else { return Ok(Effect::Work(job)) };
    if let Some(seat) = desk.try_seat(tx, job)? {
        return Ok(Effect::Seated(job, Box::new(seat)));
    }
    lock(&desk.state).queued = job.mail;
    Ok(Effect::Work(job))
}
