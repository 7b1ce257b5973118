//! Following the event log.

use std::{collections::VecDeque, sync::Arc};

use rhizo_schemas::{Error, Event, TaskId};

use crate::env::Env;

/// A reader of the event log. It reads from the ledger at its own pace, so it misses nothing and slows nobody.
pub struct Events {
    env: Arc<Env>,
    root: Option<TaskId>,
    after: u64,
    page: VecDeque<Event>,
}

impl Events {
    pub(super) fn new(env: Arc<Env>, root: Option<TaskId>) -> Self {
        Self { env, root, after: 0, page: VecDeque::new() }
    }

    /// Skips the events up to and including the one numbered `seq`.
    #[must_use]
    pub fn after(self, seq: u64) -> Self {
        Self { after: seq, page: VecDeque::new(), ..self }
    }

    /// The next event, waiting for it if need be. Fails once the node has stopped. Safe to cancel.
    pub async fn next(&mut self) -> Result<Event, Error> {
        loop {
            if let Some(event) = self.page.pop_front() {
                self.after = event.seq;
                return Ok(event);
            }
            let (root, after) = (self.root, self.after);
            let look =
                || self.env.transact(move |tx| Ok(Some(tx.events(root, after)?).filter(|page| !page.is_empty())));
            self.page = self.env.when_logged(look).await?.into();
        }
    }
}

impl Env {
    /// Looks again after each logged commit, until `look` finds something.
    pub(super) async fn when_logged<T, F>(&self, look: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Option<T>, Error>>,
    {
        loop {
            let logged = self.logged.notified();
            if let Some(found) = look().await? {
                return Ok(found);
            }
            self.halted.run_until_cancelled(logged).await;
        }
    }
}
