//! Following the event log.

use std::{
    collections::VecDeque,
    fmt,
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use futures_util::{FutureExt, Stream, future::BoxFuture};
use rhizo_schemas::{Error, Event, TaskId};

use crate::{runtime::Env, sync::lock};

type Reading = BoxFuture<'static, Result<Vec<Event>, Error>>;

/// A reader of the event log. It reads from the ledger at its own pace, so it misses nothing and slows nobody.
///
/// It is also a [`Stream`], whose last item is the error with which the mesh has stopped.
///
/// ```
/// use futures_util::TryStreamExt;
/// use rhizo::EventKind;
///
/// # async fn example(mesh: rhizo::Mesh) -> Result<(), rhizo::Error> {
/// let task = mesh.delegate("writer", "tides").start().await?;
/// let mut events = mesh.events().of_tree(task.id());
/// while let Some(event) = events.try_next().await? {
///     if event.task == Some(task.id()) && matches!(event.kind, EventKind::TaskEnded { .. }) {
///         break;
///     }
/// }
/// # Ok(()) }
/// ```
pub struct Events {
    env: Arc<Env>,
    root: Option<TaskId>,
    after: u64,
    page: VecDeque<Event>,
    /// The read of the next page. The lock only makes the handle `Sync`.
    reading: Mutex<Option<Reading>>,
    has_ended: bool,
}

impl Events {
    pub(super) fn new(env: Arc<Env>, root: Option<TaskId>, after: u64) -> Self {
        Self { env, root, after, page: VecDeque::new(), reading: Mutex::new(None), has_ended: false }
    }

    /// Skips the events up to and including the one numbered `seq`.
    #[must_use]
    pub fn after(self, seq: u64) -> Self {
        Self::new(self.env, self.root, seq)
    }

    /// Keeps only the events of this root task, and of all that it leads to.
    #[must_use]
    pub fn of_tree(self, root: TaskId) -> Self {
        Self::new(self.env, Some(root), self.after)
    }

    /// The next event, waiting for it if need be. Fails once the mesh has stopped. Safe to cancel.
    pub async fn next(&mut self) -> Result<Event, Error> {
        poll_fn(|cx| self.poll_event(cx)).await
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event, Error>> {
        loop {
            if let Some(event) = self.page.pop_front() {
                self.after = event.seq;
                return Poll::Ready(Ok(event));
            }
            let mut reading = lock(&self.reading);
            let read = reading.get_or_insert_with(|| next_page(self.env.clone(), self.root, self.after).boxed());
            let page = ready!(read.poll_unpin(cx));
            *reading = None;
            self.page = page?.into();
        }
    }
}

async fn next_page(env: Arc<Env>, root: Option<TaskId>, after: u64) -> Result<Vec<Event>, Error> {
    let look = || {
        env.read(move |reader| {
            let page = reader.page_of_events(root, after)?;
            Ok(if page.is_empty() { None } else { Some(page) })
        })
    };
    env.when_logged(look).await
}

impl Stream for Events {
    type Item = Result<Event, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        let next = ready!(self.poll_event(cx));
        self.has_ended = next.is_err();
        Poll::Ready(Some(next))
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").field("root", &self.root).field("after", &self.after).finish_non_exhaustive()
    }
}
