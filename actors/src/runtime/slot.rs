//! A session's place within its agent's concurrency.

use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::sync::lock;

/// Held except while the session waits for a reply, a person, a timer or a signal, so that A → B → A cannot deadlock.
pub(crate) struct Slot {
    slots: Arc<Semaphore>,
    state: Mutex<State>,
    /// Two of a session's waits must not both queue for a slot: the second would wait for the first's.
    returning: tokio::sync::Mutex<()>,
}

struct State {
    permit: Option<OwnedSemaphorePermit>,
    waits: usize,
}

/// An open wait.
pub(crate) struct Away<'a>(&'a Slot);

impl Drop for Away<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).waits -= 1;
    }
}

impl Slot {
    pub(crate) fn new(permit: OwnedSemaphorePermit) -> Self {
        let slots = permit.semaphore().clone();
        Self {
            slots,
            state: Mutex::new(State { permit: Some(permit), waits: 0 }),
            returning: tokio::sync::Mutex::default(),
        }
    }

    /// Gives up the slot during `wait`. The last wait to end queues for it again.
    pub(crate) async fn away<T>(&self, wait: impl Future<Output = T>) -> T {
        let waiting = self.step_away();
        let value = wait.await;
        drop(waiting);
        self.hold().await;
        value
    }

    /// Gives up the slot until the result is dropped, and the slot is [held](Self::hold) again.
    pub(crate) fn step_away(&self) -> Away<'_> {
        self.leave();
        Away(self)
    }

    /// Takes a slot again unless a wait is open. A wait that was dropped leaves the session without one.
    pub(crate) async fn hold(&self) {
        let _turn = self.returning.lock().await;
        let wanted = |state: &State| state.waits == 0 && state.permit.is_none();
        if wanted(&lock(&self.state)) {
            let permit = self.slots.clone().acquire_owned().await.ok();
            let mut state = lock(&self.state);
            if wanted(&state) {
                state.permit = permit;
            }
        }
    }

    /// Gives up the slot until it is next [held](Self::hold).
    pub(crate) fn give_up(&self) {
        lock(&self.state).permit = None;
    }

    /// Gives up the slot for good, whoever still holds the session's context.
    pub(crate) fn leave(&self) {
        let mut state = lock(&self.state);
        state.waits += 1;
        state.permit = None;
    }
}
