//! Tells what a future waits for, by counting its wakers: whatever can wake it has to hold one.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering, fence},
    },
    task::{Context, Wake, Waker},
};

use crate::sync::lock;

pub(super) struct Watch {
    relay: Arc<Relay>,
    waker: Waker,
}

/// Passes a wake-up on to whoever has polled last.
#[derive(Default)]
struct Relay {
    outer: Mutex<Option<Waker>>,
    /// Whether the future has been woken since its last poll began.
    is_woken: AtomicBool,
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_woken.store(true, Ordering::SeqCst);
        let outer = lock(&self.outer).take();
        if let Some(outer) = outer {
            outer.wake();
        }
    }
}

impl Watch {
    /// The references that the two fields hold.
    const OWN: usize = 2;

    pub(super) fn new() -> Self {
        let relay = Arc::<Relay>::default();
        Self { waker: relay.clone().into(), relay }
    }

    pub(super) async fn run<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        poll_fn(|cx| {
            *lock(&self.relay.outer) = Some(cx.waker().clone());
            self.relay.is_woken.store(false, Ordering::SeqCst);
            future.as_mut().poll(&mut Context::from_waker(&self.waker))
        })
        .await
    }

    /// Whether this is the waker that the watched future was given. One that hands out wakers of its own has others.
    pub(super) fn gave(&self, waker: &Waker) -> bool {
        waker.data() == self.waker.data()
    }

    /// Whether only so many wakers can make the future go on.
    pub(super) fn has_only(&self, known: usize) -> bool {
        let held = Arc::strong_count(&self.relay) - Self::OWN;
        // A waker that another thread has just used up has set the flag first.
        fence(Ordering::Acquire);
        held == known && !self.relay.is_woken.load(Ordering::SeqCst)
    }
}

/// Parts of a watched future, each of which holds exactly one of its wakers, whatever that part waits for.
#[derive(Default)]
pub(super) struct Parts(Mutex<BTreeMap<u64, Arc<Relay>>>);

/// Takes a part off the list, also if it is dropped.
struct Listed<'a>(&'a Parts, u64);

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        if let Some(relay) = lock(&self.0.0).remove(&self.1) {
            // Whatever the part has left behind must not count as a waker of the whole.
            lock(&relay.outer).take();
        }
    }
}

impl Parts {
    pub(super) async fn run<T>(&self, part: impl Future<Output = T>) -> T {
        let watch = Watch::new();
        let _listed = self.list(watch.relay.clone());
        watch.run(part).await
    }

    fn list(&self, relay: Arc<Relay>) -> Listed<'_> {
        let mut parts = lock(&self.0);
        let number = parts.last_key_value().map_or(0, |(last, _)| last + 1);
        parts.insert(number, relay);
        Listed(self, number)
    }

    pub(super) fn count(&self) -> usize {
        lock(&self.0).len()
    }

    /// How many wakers of that watch the parts hold.
    pub(super) fn wakers_of(&self, whole: &Watch) -> usize {
        lock(&self.0).values().filter(|relay| lock(&relay.outer).as_ref().is_some_and(|it| whole.gave(it))).count()
    }
}
