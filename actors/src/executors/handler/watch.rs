//! Tells what a future waits for, by counting its wakers: whatever can wake it has to hold one.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering, fence},
    },
    task::{Context, Wake, Waker},
};

use futures_util::task::AtomicWaker;

pub(super) struct Watch {
    signal: Arc<Signal>,
    waker: Waker,
}

#[derive(Default)]
struct Signal {
    task: AtomicWaker,
    /// Whether the future has been woken since its last poll began.
    is_woken: AtomicBool,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_woken.store(true, Ordering::SeqCst);
        self.task.wake();
    }
}

impl Watch {
    /// The references that the two fields hold.
    const OWN: usize = 2;

    pub(super) fn new() -> Self {
        let signal = Arc::<Signal>::default();
        Self { waker: signal.clone().into(), signal }
    }

    pub(super) async fn run<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        poll_fn(|cx| {
            self.signal.task.register(cx.waker());
            self.signal.is_woken.store(false, Ordering::SeqCst);
            future.as_mut().poll(&mut Context::from_waker(&self.waker))
        })
        .await
    }

    /// Whether only these wakers can make the future go on. One that hands out wakers of its own never counts as such.
    pub(super) fn waits_only_for<'a>(&self, wakers: impl Iterator<Item = &'a Waker>) -> bool {
        let known = wakers.filter(|waker| waker.data() == self.waker.data()).count();
        let held = Arc::strong_count(&self.signal) - Self::OWN;
        // A waker that another thread has just used up has set the flag first.
        fence(Ordering::Acquire);
        held == known && !self.signal.is_woken.load(Ordering::SeqCst)
    }
}
