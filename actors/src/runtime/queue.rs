//! Group commit: what queues up during one commit goes into the next, together.
//!
//! This decides what makes a batch and when to wake the writer, for a ledger on disk and for a simulated one alike.

use std::collections::VecDeque;

/// Bounds how long the first of a batch waits for the last.
const MAX_BATCH: usize = 256;

/// What the writer is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum WriterState {
    /// Only a message to its actor gets it going.
    Asleep,
    /// It waits a moment for a request that somebody awaits.
    Lingering,
    /// It will look at the queue before it waits again.
    Busy,
    /// The node has halted.
    Closed,
}

/// How the writer has to hear of a new request.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Wake {
    Actor,
    Lingerer,
    Nobody,
}

pub(super) struct Queue<R> {
    requests: VecDeque<R>,
    /// Somebody waits for one of the requests. Otherwise they can wait a moment, to share a commit.
    is_awaited: bool,
    writer: WriterState,
}

impl<R> Queue<R> {
    pub(super) fn new() -> Self {
        Self { requests: VecDeque::new(), is_awaited: false, writer: WriterState::Asleep }
    }

    pub(super) fn push(&mut self, request: R, is_awaited: bool) -> Wake {
        let wake = match self.writer {
            WriterState::Closed => return Wake::Nobody,
            WriterState::Asleep => Wake::Actor,
            WriterState::Lingering if is_awaited => Wake::Lingerer,
            WriterState::Lingering | WriterState::Busy => Wake::Nobody,
        };
        if wake != Wake::Nobody {
            self.writer = WriterState::Busy;
        }
        self.requests.push_back(request);
        self.is_awaited |= is_awaited;
        wake
    }

    /// Has the writer linger, unless somebody waits for it already.
    pub(super) fn linger(&mut self) {
        if !self.is_awaited && self.writer != WriterState::Closed {
            self.writer = WriterState::Lingering;
        }
    }

    pub(super) fn is_lingering(&self) -> bool {
        self.writer == WriterState::Lingering
    }

    /// Whether all that was ever queued is committed.
    pub(super) fn is_idle(&self) -> bool {
        self.requests.is_empty() && matches!(self.writer, WriterState::Asleep | WriterState::Lingering)
    }

    /// The next batch. If there is none, the writer goes to sleep.
    pub(super) fn take_batch(&mut self) -> Option<Vec<R>> {
        if self.writer == WriterState::Closed {
            return None;
        }
        if self.requests.is_empty() {
            self.writer = WriterState::Asleep;
            return None;
        }
        let size = self.requests.len().min(MAX_BATCH);
        self.writer = WriterState::Busy;
        self.is_awaited = size < self.requests.len();
        Some(self.requests.drain(..size).collect())
    }

    /// Takes no more requests, and returns those that will never be committed.
    pub(super) fn close(&mut self) -> VecDeque<R> {
        self.writer = WriterState::Closed;
        std::mem::take(&mut self.requests)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_nobody_awaits_shares_the_commit_of_the_next() {
        let mut queue = Queue::new();
        assert_eq!(queue.push("log", false), Wake::Actor);
        queue.linger();
        assert_eq!(queue.push("journal", false), Wake::Nobody);
        assert!(queue.is_lingering());
        assert_eq!(queue.push("call", true), Wake::Lingerer);
        assert_eq!(queue.take_batch(), Some(vec!["log", "journal", "call"]));
    }

    #[test]
    fn what_arrives_during_a_commit_goes_next_without_a_wait_or_a_wake_up() {
        let mut queue = Queue::new();
        queue.push(0, true);
        queue.take_batch();
        assert!(!queue.is_idle());
        for request in 0..=MAX_BATCH {
            assert_eq!(queue.push(request, request == 0), Wake::Nobody);
        }
        for size in [MAX_BATCH, 1] {
            queue.linger();
            assert!(!queue.is_lingering());
            assert_eq!(queue.take_batch().map(|batch| batch.len()), Some(size));
        }
        assert_eq!(queue.take_batch(), None);
        assert!(queue.is_idle());
        assert_eq!(queue.push(0, true), Wake::Actor);
    }

    #[test]
    fn a_closed_queue_commits_nothing_more() {
        let mut queue = Queue::new();
        queue.push("before", true);
        assert_eq!(queue.close(), ["before"]);
        assert_eq!(queue.push("after", true), Wake::Nobody);
        queue.linger();
        assert_eq!(queue.take_batch(), None);
        assert!(!queue.is_idle());
    }
}
