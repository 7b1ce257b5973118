//! Reaching an actor that may be restarting.

use std::sync::{Arc, Mutex};

use ractor::{ActorCell, ActorId, ActorRef};
use rhizo_schemas::Error;
use tokio::sync::{Notify, oneshot};

use super::Env;
use crate::sync::lock;

/// Where an answer goes.
pub(crate) type Reply<T> = oneshot::Sender<Result<T, Error>>;

/// An actor's address that stays good across its restarts.
pub(crate) struct Address<M> {
    actor: Arc<Mutex<Option<ActorRef<M>>>>,
    restarted: Arc<Notify>,
}

impl<M> Default for Address<M> {
    fn default() -> Self {
        Self { actor: Arc::default(), restarted: Arc::default() }
    }
}

impl<M> Clone for Address<M> {
    fn clone(&self) -> Self {
        Self { actor: self.actor.clone(), restarted: self.restarted.clone() }
    }
}

impl<M: Send + 'static> Address<M> {
    pub(crate) fn set(&self, actor: ActorRef<M>) {
        *lock(&self.actor) = Some(actor);
        self.restarted.notify_waiters();
    }

    pub(crate) fn is(&self, actor: ActorId) -> bool {
        lock(&self.actor).as_ref().is_some_and(|current| current.get_id() == actor)
    }

    /// Sends a wake-up. An actor that is down misses it, and reads the ledger when it is back.
    pub(crate) fn cast(&self, message: M) {
        let actor = lock(&self.actor).clone();
        if let Some(actor) = actor {
            let _ = actor.cast(message);
        }
    }

    /// Asks until an answer comes, so the request must be idempotent.
    pub(crate) async fn ask<T>(&self, env: &Env, request: impl Fn(Reply<T>) -> M) -> Result<T, Error> {
        let asking = async {
            loop {
                let restarted = self.restarted.notified();
                let (reply, answer) = oneshot::channel();
                self.cast(request(reply));
                match answer.await {
                    Ok(answer) => return answer,
                    Err(_) => restarted.await,
                }
            }
        };
        env.halted.run_until_cancelled(asking).await.unwrap_or_else(|| Err(env.stopped()))
    }

    /// Ends the actor and all below it, at once.
    pub(crate) fn kill(&self) {
        let actor = lock(&self.actor).clone();
        if let Some(actor) = actor {
            kill_children(&actor);
            actor.kill();
        }
    }
}

/// Kills an actor's descendants, youngest first. Left to itself, ractor would use a hash map's order, which no seed can replay.
pub(crate) fn kill_children(parent: &ActorCell) {
    let mut children = parent.get_children();
    children.sort_by_key(|child| std::cmp::Reverse(child.get_id().pid()));
    for child in children {
        kill_children(&child);
        child.kill();
    }
}
