//! Following what models write, as they write it.

use std::sync::Arc;

use rhizo_schemas::{Error, TaskId};
use tokio::sync::broadcast::{self, error::RecvError};

use crate::env::Env;

/// How far a reader may fall behind.
const MAX_BEHIND: usize = 4096;

/// A piece of a response that a model is writing. It is never stored: the transcript gets the whole response.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Delta {
    /// The root of the task's tree.
    pub root: TaskId,
    /// The task that the response is for. A task has one response under way at a time.
    pub task: TaskId,
    /// The agent whose model writes it.
    pub agent: String,
    /// What has happened.
    pub kind: DeltaKind,
    /// How many deltas, of any task, the reader missed just before this one by falling behind.
    pub missed: u64,
}

/// What a [`Delta`] brings.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeltaKind {
    /// More of the response's text, with secrets masked.
    Text(String),
    /// More of the model's reasoning, with secrets masked.
    Reasoning(String),
    /// The response is whole, and is in the transcript.
    Ended,
    /// The response has broken off. What came of it counts for nothing, and it may begin again.
    Discarded,
}

/// A reader of the [`Delta`]s of this node's models, from the moment that it was made. A slow one slows nobody.
pub struct Deltas {
    env: Arc<Env>,
    root: Option<TaskId>,
    receiver: broadcast::Receiver<Delta>,
    missed: u64,
}

impl Deltas {
    pub(super) fn new(env: Arc<Env>, root: Option<TaskId>) -> Self {
        let receiver = env.deltas.get_or_init(|| broadcast::Sender::new(MAX_BEHIND)).subscribe();
        Self { env, root, receiver, missed: 0 }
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
