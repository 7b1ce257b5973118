//! The memory that all of a node's passes share.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use tokio::sync::Notify;

use crate::{ports::Memory, sync::lock};

#[derive(Default)]
pub(crate) struct Pool {
    /// How many sandboxes are in memory.
    pub(crate) sandboxes: AtomicUsize,
    state: Mutex<State>,
    /// Those that wait take turns here, in the order that they came.
    queue: tokio::sync::Mutex<()>,
    freed: Notify,
    wanted: Notify,
}

#[derive(Default)]
struct State {
    used: u64,
    waiting: usize,
}

struct Waiting<'a>(&'a Pool);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).waiting -= 1;
    }
}

impl Pool {
    /// A share of nothing so far, which may grow while all shares together stay within `limit`.
    pub(crate) fn share(self: &Arc<Self>, limit: u64) -> Share {
        Share { pool: self.clone(), limit, bytes: AtomicU64::new(0), was_refused: AtomicBool::new(false) }
    }

    /// Waits for a share of this size, which is at most `limit`.
    pub(crate) async fn reserve(self: &Arc<Self>, bytes: u64, limit: u64) -> Share {
        lock(&self.state).waiting += 1;
        let _waiting = Waiting(self);
        self.wanted.notify_waiters();
        let _turn = self.queue.lock().await;
        loop {
            let freed = self.freed.notified();
            if lock(&self.state).take(bytes, limit) {
                let share = self.share(limit);
                share.bytes.store(bytes, Relaxed);
                return share;
            }
            freed.await;
        }
    }

    /// Resolves when a pass waits for a share.
    pub(crate) async fn wanted(&self) {
        loop {
            let wanted = self.wanted.notified();
            if lock(&self.state).waiting > 0 {
                return;
            }
            wanted.await;
        }
    }
}

impl State {
    fn take(&mut self, bytes: u64, limit: u64) -> bool {
        let fits = self.used + bytes <= limit;
        if fits {
            self.used += bytes;
        }
        fits
    }
}

/// A part of the pool, which goes back when this is dropped.
pub(crate) struct Share {
    pool: Arc<Pool>,
    limit: u64,
    bytes: AtomicU64,
    was_refused: AtomicBool,
}

impl Share {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub(crate) fn was_refused(&self) -> bool {
        self.was_refused.load(Relaxed)
    }
}

impl Memory for Share {
    fn grow_to(&self, bytes: u64) -> bool {
        let more = bytes.saturating_sub(self.bytes());
        if more == 0 {
            return true;
        }
        let mut state = lock(&self.pool.state);
        // What comes free is for those that wait, or they might never get enough.
        if state.waiting == 0 && state.take(more, self.limit) {
            self.bytes.store(bytes, Relaxed);
            return true;
        }
        self.was_refused.store(true, Relaxed);
        false
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if self.bytes() > 0 {
            lock(&self.pool.state).used -= self.bytes();
            self.pool.freed.notify_waiters();
        }
    }
}
