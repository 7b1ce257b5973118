//! JSON-RPC with an agent's program, a line for each message, and the deadline for its silence.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use rhizo_schemas::{Error, ErrorCode, fleet::Span, text::clip};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{ChildStdin, ChildStdout},
    sync::{mpsc, watch},
    task::JoinSet,
};

use crate::mcp::{bounded::MAX_ID_BYTES, streams::repaired};

const MAX_LINE_BYTES: u64 = 32 << 20;
const MAX_OPEN_REQUESTS: usize = 128;

/// An agent that asks and does not read gets no more answers than this.
const MAX_UNREAD_MESSAGES: usize = 1024;

const NEEDS_LOGIN: i64 = -32000;
const NO_SUCH_METHOD: i64 = -32601;

/// Counts the agent's waits for a person or for the fleet, during which it may be silent.
#[derive(Default)]
pub(super) struct Activity(watch::Sender<usize>);

impl Activity {
    pub(super) async fn during<T>(&self, wait: impl Future<Output = T>) -> T {
        struct Waiting<'a>(&'a Activity);

        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.0.send_modify(|waits| *waits -= 1);
            }
        }

        self.0.send_modify(|waits| *waits += 1);
        let _waiting = Waiting(self);
        wait.await
    }

    /// Resolves once it has not waited for so long.
    async fn idle(&self, limit: Duration) {
        let mut waits = self.0.subscribe();
        loop {
            tokio::select! {
                _ = waits.changed() => {}
                () = crate::system::sleep_awake(limit) => {
                    if *waits.borrow() == 0 {
                        return;
                    }
                }
            }
        }
    }
}

/// Takes what the agent sends by itself.
pub(super) trait Listener: Send {
    /// For a request, gives the future of its result, unless there is no such method.
    fn take(&mut self, method: &str, params: Value) -> Option<BoxFuture<'static, Value>>;
}

/// Takes nothing. An agent that loads a session sends all of it again.
pub(super) struct Deaf;

impl Listener for Deaf {
    fn take(&mut self, _: &str, _: Value) -> Option<BoxFuture<'static, Value>> {
        None
    }
}

/// Why a program has answered a request with an error.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Refused {
    NeedsLogin,
    Otherwise,
}

pub(super) struct Rpc {
    outgoing: mpsc::Sender<Value>,
    incoming: mpsc::Receiver<Value>,
    answers: FuturesUnordered<BoxFuture<'static, Value>>,
    activity: Arc<Activity>,
    idle: Duration,
    sent: u64,
    /// How the latest request was refused, if it was answered with an error.
    pub(super) refused: Option<Refused>,
    _pumps: JoinSet<()>,
}

fn failed(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::ModelFailed, message)
}

impl Rpc {
    pub(super) fn new(mut stdin: ChildStdin, stdout: ChildStdout, activity: Arc<Activity>, idle: Duration) -> Self {
        let (outgoing, mut queued) = mpsc::channel::<Value>(MAX_UNREAD_MESSAGES);
        let (arrived, incoming) = mpsc::channel(16);
        let mut pumps = JoinSet::new();
        pumps.spawn(async move {
            while let Some(mut message) = queued.recv().await {
                message["jsonrpc"] = "2.0".into();
                let _ = stdin.write_all(format!("{message}\n").as_bytes()).await;
            }
        });
        pumps.spawn(async move {
            let mut stdout = BufReader::new(repaired(stdout));
            let mut line = Vec::new();
            while let Ok(1..) = (&mut stdout).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await {
                // Anything else is a log line.
                if let Ok(message @ Value::Object(_)) = serde_json::from_slice(&std::mem::take(&mut line)) {
                    let _ = arrived.send(message).await;
                }
            }
        });
        Self {
            outgoing,
            incoming,
            answers: FuturesUnordered::new(),
            activity,
            idle,
            sent: 0,
            refused: None,
            _pumps: pumps,
        }
    }

    pub(super) fn notify(&self, method: &str, params: impl Serialize) {
        let _ = self.outgoing.try_send(json!({ "method": method, "params": params }));
    }

    pub(super) async fn request<T: DeserializeOwned>(
        &mut self,
        method: &str,
        params: impl Serialize,
        listener: &mut impl Listener,
    ) -> Result<T, Error> {
        self.sent += 1;
        self.refused = None;
        let _ = self.outgoing.try_send(json!({ "id": self.sent, "method": method, "params": params }));
        serde_json::from_value(self.response(listener).await?).map_err(|error| {
            failed(format!("its answer to `{method}` breaks the protocol: {}", clip(&error.to_string(), 1000)))
        })
    }

    /// Waits for the response to the latest request. Safe to cancel.
    pub(super) async fn response(&mut self, listener: &mut impl Listener) -> Result<Value, Error> {
        loop {
            let mut message = tokio::select! {
                Some(answer) = self.answers.next() => {
                    let _ = self.outgoing.try_send(answer);
                    continue;
                }
                message = self.incoming.recv() => message.ok_or_else(|| failed("it ended before it had answered"))?,
                () = self.activity.idle(self.idle) => {
                    let message = format!("it was silent for {}; raise its `idle_timeout` if it needs longer", Span(self.idle));
                    return Err(Error::new(ErrorCode::DeadlineExceeded, message));
                }
            };
            let id = message["id"].take();
            let params = message["params"].take();
            match (message["method"].as_str(), &message["error"]) {
                (Some(method), _) => self.serve(id, listener.take(method, params)),
                _ if id != self.sent => {}
                (None, Value::Null) => return Ok(message["result"].take()),
                (None, error) if error["code"] == NEEDS_LOGIN => {
                    self.refused = Some(Refused::NeedsLogin);
                    return Err(failed("it needs you to log in; run it by itself once to do that"));
                }
                (None, error) => {
                    self.refused = Some(Refused::Otherwise);
                    return Err(failed(format!("it answered with an error: {}", clip(&error.to_string(), 1000))));
                }
            }
        }
    }

    fn serve(&mut self, id: Value, result: Option<BoxFuture<'static, Value>>) {
        if id.is_null() || id.to_string().len() > MAX_ID_BYTES {
            return;
        }
        match result {
            Some(result) if self.answers.len() < MAX_OPEN_REQUESTS => {
                let activity = self.activity.clone();
                self.answers
                    .push(Box::pin(async move { json!({ "id": id, "result": activity.during(result).await }) }));
            }
            _ => {
                let error = json!({ "code": NO_SUCH_METHOD, "message": "Rhizo does not serve this" });
                let _ = self.outgoing.try_send(json!({ "id": id, "error": error }));
            }
        }
    }
}
