//! Following what models write, as they write it.

use std::{fmt, sync::Arc};

use rhizo_schemas::{Error, TaskId};
use tokio::sync::broadcast::{self, error::RecvError};

use crate::runtime::{Delta, Env};

/// How far a reader may fall behind.
const MAX_BEHIND: usize = 4096;

/// A reader of the [`Delta`]s of this node's models, from the moment that it was made. A slow one slows nobody.
pub struct Deltas {
    env: Arc<Env>,
    root: Option<TaskId>,
    receiver: broadcast::Receiver<Delta>,
    missed: u64,
}

impl Deltas {
    pub(super) fn new(env: Arc<Env>) -> Self {
        let receiver = env.deltas.get_or_init(|| broadcast::Sender::new(MAX_BEHIND)).subscribe();
        Self { env, root: None, receiver, missed: 0 }
    }

    /// Keeps only the deltas of this root task, and of all that it leads to.
    #[must_use]
    pub fn of_tree(self, root: TaskId) -> Self {
        Self { root: Some(root), ..self }
    }

    /// The next delta, waiting for it if need be. Fails once the node has stopped. Safe to cancel.
    pub async fn next(&mut self) -> Result<Delta, Error> {
        loop {
            let received = tokio::select! {
                biased;
                received = self.receiver.recv() => received,
                () = self.env.halted.cancelled() => Err(RecvError::Closed),
            };
            match received {
                Ok(delta) if self.root.is_none_or(|root| root == delta.root) => {
                    return Ok(Delta { missed: std::mem::take(&mut self.missed), ..delta });
                }
                Ok(_) => {}
                Err(RecvError::Lagged(count)) => self.missed += count,
                Err(RecvError::Closed) => return Err(self.env.stopped()),
            }
        }
    }
}

impl fmt::Debug for Deltas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Deltas").field("root", &self.root).finish_non_exhaustive()
    }
}
