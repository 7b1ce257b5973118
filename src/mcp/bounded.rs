//! A transport that does not let a server's own requests, such as pings, pile up. The excess goes unanswered.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use rmcp::{
    RoleClient,
    model::JsonRpcMessage,
    service::{RxJsonRpcMessage, TxJsonRpcMessage},
    transport::Transport,
};
use tokio::{sync::Semaphore, time::Instant};

use super::refusal::is_of_stale_session;

const REQUESTS_IN_A_SECOND: u32 = 100;

/// Answers that the server has yet to read.
const MAX_UNREAD_ANSWERS: usize = 128;

/// An answer repeats its request's id.
pub(crate) const MAX_ID_BYTES: usize = 1024;

pub(super) struct Bounded<T> {
    inner: T,
    unread: Arc<Semaphore>,
    second_began: Instant,
    requests: u32,
    /// Set when the transport ends because the server has forgotten the session.
    pub(super) is_stale: Arc<AtomicBool>,
}

impl<T> Bounded<T> {
    pub(super) fn new(inner: T) -> Self {
        Self {
            inner,
            unread: Arc::new(Semaphore::new(MAX_UNREAD_ANSWERS)),
            second_began: Instant::now(),
            requests: 0,
            is_stale: Arc::default(),
        }
    }
}

impl<T: Transport<RoleClient>> Transport<RoleClient> for Bounded<T> {
    type Error = T::Error;

    fn send(
        &mut self,
        message: TxJsonRpcMessage<RoleClient>,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send + 'static {
        let is_answer = matches!(message, JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_));
        let room = if is_answer { self.unread.clone().try_acquire_owned().ok() } else { None };
        let sending = if is_answer && room.is_none() { None } else { Some(self.inner.send(message)) };
        async move {
            let _room = room;
            match sending {
                Some(sending) => sending.await,
                None => Ok(()),
            }
        }
    }

    async fn receive(&mut self) -> Option<RxJsonRpcMessage<RoleClient>> {
        loop {
            let message = self.inner.receive().await?;
            // Such an error names no request, so each would wait for its timeout.
            if matches!(&message, JsonRpcMessage::Error(error) if is_of_stale_session(&error.error)) {
                self.is_stale.store(true, Ordering::Relaxed);
                return None;
            }
            let JsonRpcMessage::Request(request) = &message else { return Some(message) };
            if self.second_began.elapsed() >= Duration::from_secs(1) {
                self.second_began = Instant::now();
                self.requests = 0;
            }
            if self.requests < REQUESTS_IN_A_SECOND && request.id.to_string().len() <= MAX_ID_BYTES {
                self.requests += 1;
                return Some(message);
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    async fn close(&mut self) -> Result<(), Self::Error> {
        self.inner.close().await
    }
}
