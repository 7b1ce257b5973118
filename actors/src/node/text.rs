//! Following one task's text, as its model writes it.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{
    FutureExt, Stream, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use rhizo_ledger::rules::json;
use rhizo_schemas::{Error, TaskId, TaskReport};
use tokio::sync::watch;

use crate::runtime::{DeltaKind, Env, TextSoFar};

/// One task's text from its beginning, and then as it arrives. It is a [`Stream`], and ends with the task.
///
/// It has no reasoning, and loses nothing to a slow reader. A task that gives no pieces, such as one that has ended or has
/// no model, gives its result as one. If the task does not complete, the last item is its error.
///
/// ```
/// use rhizo::model::DeltaKind;
///
/// # async fn example(mesh: rhizo::Mesh) -> Result<(), rhizo::Error> {
/// let task = mesh.delegate("writer", "tides").start().await?;
/// let mut text = mesh.text(task.id());
/// while let Some(piece) = text.next().await {
///     if let DeltaKind::Text(words) = piece? {
///         print!("{words}");
///     }
/// }
/// # Ok(()) }
/// ```
pub struct TaskText {
    task: TaskId,
    pieces: BoxStream<'static, Result<DeltaKind, Error>>,
}

struct Reading {
    _held: TextSoFar,
    #[expect(clippy::disallowed_types, reason = "only an embedder reads a task's text, and no simulation does")]
    so_far: watch::Receiver<Vec<DeltaKind>>,
    read: usize,
    /// `None` once the task has ended.
    ending: Option<BoxFuture<'static, Result<TaskReport, Error>>>,
    /// What follows the last piece, in reverse.
    tail: Vec<Result<DeltaKind, Error>>,
}

impl TaskText {
    pub(super) fn new(env: &Arc<Env>, task: TaskId, ending: BoxFuture<'static, Result<TaskReport, Error>>) -> Self {
        let held = env.texts.hold(task);
        let reading =
            Reading { so_far: held.subscribe(), _held: held, read: 0, ending: Some(ending), tail: Vec::new() };
        let pieces = stream::unfold(reading, |mut reading| async move { Some((reading.next().await?, reading)) });
        Self { task, pieces: pieces.fuse().boxed() }
    }

    /// The next piece, waiting for it if need be. Safe to cancel.
    pub async fn next(&mut self) -> Option<Result<DeltaKind, Error>> {
        self.pieces.next().await
    }
}

impl Reading {
    async fn next(&mut self) -> Option<Result<DeltaKind, Error>> {
        loop {
            let piece = self.so_far.borrow_and_update().get(self.read).cloned();
            if let Some(piece) = piece {
                self.read += 1;
                return Some(Ok(piece));
            }
            let Some(ending) = &mut self.ending else { return self.tail.pop() };
            tokio::select! {
                biased;
                _ = self.so_far.changed() => {}
                report = ending.map(|report| report?.into_result()) => {
                    self.ending = None;
                    self.tail = match report {
                        Err(error) => vec![Err(error)],
                        Ok(_) if !self.so_far.borrow().is_empty() => Vec::new(),
                        Ok(result) => vec![Ok(DeltaKind::Ended), Ok(DeltaKind::Text(json::plain(&result)))],
                    };
                }
            }
        }
    }
}

impl Stream for TaskText {
    type Item = Result<DeltaKind, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.pieces.poll_next_unpin(cx)
    }
}

impl fmt::Debug for TaskText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TaskText").field(&self.task).finish()
    }
}
