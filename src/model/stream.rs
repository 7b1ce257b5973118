//! Reading a response's stream of events, within bounds on time and memory.

use std::time::Duration;

use reqwest::Response;
use rhizo_actors::ports::ModelError;
use rhizo_schemas::fleet::Span;
use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::{
    bounds::{self, MAX_LINE_BYTES, MAX_STREAM_BYTES},
    dialects::{Dialect, Reading},
    refusal::Refusal,
};

/// What a response holds is counted again after so many bytes of its stream.
const COUNT_AFTER_BYTES: usize = 256 * 1024;
const MAX_ERROR_BYTES: usize = 16 * 1024;

/// Why a request has no response.
pub(super) enum Break {
    Refused(Refusal),
    Connection(reqwest::Error),
    Silence(Span),
    /// The stream is not what it should be.
    Malformed(ModelError),
}

impl From<ModelError> for Break {
    fn from(error: ModelError) -> Self {
        Self::Malformed(error)
    }
}

/// Times the silence since the last sign of life.
pub(super) struct Watchdog {
    limit: Duration,
    last_heard: Instant,
}

impl Watchdog {
    pub(super) fn new(limit: Duration) -> Self {
        Self { limit, last_heard: Instant::now() }
    }

    pub(super) async fn over<T>(&self, step: impl Future<Output = reqwest::Result<T>>) -> Result<T, Break> {
        let left = self.limit.saturating_sub(self.last_heard.elapsed());
        // A stream that always has a keep-alive ready would never meet a timeout.
        let ended = if left.is_zero() { None } else { timeout(left, step).await.ok() };
        ended.ok_or(Break::Silence(Span(self.limit)))?.map_err(Break::Connection)
    }
}

/// Gives each event to the dialect. Every API puts one JSON object on a line, bare or after `data:`.
pub(super) async fn read(
    mut response: Response,
    idle_timeout: Duration,
    dialect: &dyn Dialect,
    reading: &mut Reading,
) -> Result<(), Break> {
    let mut watchdog = Watchdog::new(idle_timeout);
    if !response.status().is_success() {
        return Err(Break::Refused(refusal(response, &watchdog).await));
    }
    if response.headers().get("content-type").is_some_and(|kind| kind.as_bytes().starts_with(b"text/html")) {
        // As with a closed port, that is a passing state only where a model has answered before.
        let mut error = ModelError::temporary("it answered with a web page; check its `base_url` and `api`");
        error.unreachable = true;
        return Err(error.into());
    }
    let mut pending = Vec::new();
    let mut received = 0;
    let mut counted_at = 0;
    loop {
        let chunk = watchdog.over(response.chunk()).await?;
        let fresh = chunk.as_deref().unwrap_or(b"\n");
        received += fresh.len();
        if received > MAX_STREAM_BYTES {
            return Err(ModelError::permanent("its stream is over 64 MiB").into());
        }
        if pending.len() + memchr::memchr(b'\n', fresh).unwrap_or(fresh.len()) > MAX_LINE_BYTES {
            return Err(
                ModelError::permanent("a line of its stream is over 8 MiB; check its `base_url` and `api`").into()
            );
        }
        let whole = memchr::memrchr(b'\n', fresh).map_or(0, |last| pending.len() + last + 1);
        pending.extend(fresh);
        for data in pending.drain(..whole).as_slice().split(|byte| *byte == b'\n').filter_map(data_of) {
            if data == b"[DONE]" {
                reading.is_closed = true;
                return Ok(());
            }
            bounds::check_values(bounds::values_in_text(data))?;
            let event: Value = serde_json::from_slice(data)
                .map_err(|error| ModelError::temporary(format!("its stream is not JSON: {error}")))?;
            // An event that reports an error may also say what was billed.
            dialect.take(&event, reading);
            if let Some(refusal) = Refusal::of_event(&event) {
                return Err(Break::Refused(refusal));
            }
            if !bounds::is_keep_alive(&event) {
                watchdog = Watchdog::new(idle_timeout);
            }
        }
        if received - counted_at > COUNT_AFTER_BYTES {
            counted_at = received;
            bounds::check_values(reading.values())?;
        }
        if chunk.is_none() || reading.is_closed {
            return Ok(());
        }
    }
}

fn data_of(line: &[u8]) -> Option<&[u8]> {
    let data = if line.starts_with(b"{") { line } else { line.strip_prefix(b"data:")? };
    Some(data.trim_ascii()).filter(|data| !data.is_empty())
}

async fn refusal(mut response: Response, watchdog: &Watchdog) -> Refusal {
    let mut body = Vec::new();
    while body.len() < MAX_ERROR_BYTES
        && let Ok(Some(chunk)) = watchdog.over(response.chunk()).await
    {
        body.extend(chunk);
    }
    Refusal::of_response(response.status(), response.headers(), &String::from_utf8_lossy(&body))
}
