//! What every dialect shares: the client, failures by status, and a bounded stream of events.

use std::{sync::OnceLock, time::Duration};

use async_trait::async_trait;
use reqwest::{Client, Response, Url};
use rhizo_actors::{
    Agent,
    ports::{Model, ModelError, ModelRequest, ModelResponse},
};
use rhizo_schemas::{
    Error, ErrorCode,
    fleet::{Api, Span},
    text::clip,
};
use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::{
    bounds::{self, MAX_LINE_BYTES, MAX_STREAM_BYTES},
    dialects::{self, Dialect, Reading, complaint},
    known,
};
use crate::net::{self, innermost};

/// The codes of errors in a stream that another try would meet again.
const LASTING: [&str; 5] =
    ["authentication_error", "insufficient_quota", "invalid_prompt", "invalid_request", "permission_error"];

/// What a response holds is counted again after so many bytes of its stream.
const COUNT_AFTER_BYTES: usize = 256 * 1024;
const MAX_ERROR_BYTES: usize = 16 * 1024;

/// How providers say that a conversation is too long.
const OVERFLOW: [&str; 8] = [
    "context length",
    "context limit",
    "context size",
    "context window",
    "context_length",
    "exceeds the maximum number of tokens",
    "prompt is too long",
    "request_too_large",
];

/// A model behind one of the [APIs](Api) that Rhizo speaks.
#[must_use]
pub struct HttpModel {
    dialect: &'static dyn Dialect,
    url: Url,
    name: String,
    key: Option<String>,
    concurrency: u32,
    idle_timeout: Duration,
    /// Built on first use, since that reads the system's certificates.
    client: OnceLock<Result<Client, String>>,
}

impl HttpModel {
    /// The model `name` at a URL such as `http://127.0.0.1:11434/v1`.
    pub fn new(api: Api, base_url: &str, name: impl Into<String>) -> Result<Self, Error> {
        let invalid = || {
            Error::new(ErrorCode::InvalidConfig, "it must be an http or https URL, such as http://127.0.0.1:11434/v1")
        };
        let parsed = Url::parse(base_url.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let (mut url, dialect, name) = (parsed.ok_or_else(invalid)?, dialects::of(api), name.into());
        dialect.locate(&mut url, &name);
        // A local model on a small machine can take minutes over a prompt.
        let idle_timeout = Duration::from_secs(600);
        Ok(Self { dialect, url, name, key: None, concurrency: 8, idle_timeout, client: OnceLock::new() })
    }

    /// Such as `anthropic/NAME`, `openai/NAME`, `gemini/NAME` or `ollama/NAME`, with the key from the provider's usual variable.
    pub fn named(provider_and_name: &str) -> Result<Self, Error> {
        let invalid = |message| Error::new(ErrorCode::InvalidConfig, message);
        let table = known::table(provider_and_name).map_err(invalid)?;
        let model = Self::new(table.api, &table.base_url, &table.name)?;
        Ok(Self { key: known::key(&table).map_err(invalid)?, ..model })
    }

    /// Sends this key, in the way of its API.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// The requests that the whole fleet may have at this host at once. Default 8.
    pub fn concurrency(self, concurrency: u32) -> Self {
        Self { concurrency, ..self }
    }

    /// The longest silence before a request is tried again. Keep-alives count as silence. Default 10 minutes.
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        Self { idle_timeout, ..self }
    }

    /// An agent that it drives. For a well-known model, that has its price, its window and image input.
    pub fn agent(self, name: impl Into<String>) -> Agent {
        match known::facts(&self.name) {
            Some((price, window)) => Agent::model(name, self).price(price).context_window(window).image_input(),
            None => Agent::model(name, self),
        }
    }

    async fn unless_idle<T>(
        &self,
        last_heard: Instant,
        step: impl Future<Output = reqwest::Result<T>>,
        what: &str,
    ) -> Result<T, ModelError> {
        let left = self.idle_timeout.saturating_sub(last_heard.elapsed());
        // A stream that always has a keep-alive ready would never meet a timeout.
        let ended = if left.is_zero() { None } else { timeout(left, step).await.ok() };
        let (reason, was_sent) = match ended {
            Some(Ok(value)) => return Ok(value),
            Some(Err(error)) => {
                let was_sent = !error.is_connect() && !error.is_builder();
                (innermost(&error.without_url()), was_sent)
            }
            None => (format!("it was silent for {}", Span(self.idle_timeout)), true),
        };
        let mut error = ModelError::temporary(format!("{} {what}: {reason}", self.url.origin().ascii_serialization()));
        error.accepted = was_sent;
        Err(error)
    }

    /// Gives each event to the dialect. Every API puts one JSON object on a line, bare or after `data:`.
    async fn read(&self, mut response: Response, reading: &mut Reading) -> Result<(), ModelError> {
        let (mut pending, mut received) = (Vec::new(), 0);
        let mut counted_at = 0;
        let mut last_heard = Instant::now();
        loop {
            let chunk = self.unless_idle(last_heard, response.chunk(), "broke off its stream").await?;
            let fresh = chunk.as_deref().unwrap_or(b"\n");
            received += fresh.len();
            if received > MAX_STREAM_BYTES {
                return Err(ModelError::permanent("its stream is over 64 MiB"));
            }
            if pending.len() + memchr::memchr(b'\n', fresh).unwrap_or(fresh.len()) > MAX_LINE_BYTES {
                return Err(ModelError::permanent(
                    "a line of its stream is over 8 MiB; check its `base_url` and `api`",
                ));
            }
            let whole = memchr::memrchr(b'\n', fresh).map_or(0, |last| pending.len() + last + 1);
            pending.extend(fresh);
            for line in pending.drain(..whole).as_slice().split(|byte| *byte == b'\n') {
                let data = line
                    .strip_prefix(b"data:")
                    .or(line.starts_with(b"{").then_some(line))
                    .unwrap_or_default()
                    .trim_ascii();
                if data == b"[DONE]" {
                    return Ok(());
                }
                if data.is_empty() {
                    continue;
                }
                bounds::check_values(bounds::values_in_text(data))?;
                let event: Value = serde_json::from_slice(data)
                    .map_err(|error| ModelError::temporary(format!("its stream is not JSON: {error}")))?;
                self.take(&event, reading)?;
                if !bounds::is_keep_alive(&event) {
                    last_heard = Instant::now();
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

    fn take(&self, event: &Value, reading: &mut Reading) -> Result<(), ModelError> {
        let failure = [&event["error"], &event["response"]["error"]].into_iter().find(|error| !error.is_null());
        match failure.or((event["type"] == "error").then_some(event)) {
            Some(failure) => {
                let whole = failure.to_string();
                let is_lasting = LASTING.iter().any(|code| whole.contains(code));
                let error = self.failure("its stream reported", &whole, &complaint(failure), !is_lasting);
                reading.is_unbilled =
                    is_lasting && reading.response.text.is_empty() && reading.response.calls.is_empty();
                Err(error)
            }
            None => {
                self.dialect.take(event, reading);
                Ok(())
            }
        }
    }

    async fn refusal(&self, mut response: Response) -> ModelError {
        let status = response.status();
        let number =
            |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok()?.trim().parse::<f64>().ok());
        let seconds = number("retry-after-ms").map(|millis| millis / 1000.0).or(number("retry-after"));
        let mut body = Vec::new();
        let began = Instant::now();
        while body.len() < MAX_ERROR_BYTES
            && let Ok(Some(chunk)) = self.unless_idle(began, response.chunk(), "").await
        {
            body.extend(chunk);
        }
        let body = String::from_utf8_lossy(&body);
        let said = serde_json::from_str(&body).map_or_else(|_| body.to_string(), |json| complaint(&json));
        let is_temporary = (status.is_server_error() || [408, 409, 429].contains(&status.as_u16()))
            && !body.contains("insufficient_quota");
        let mut error =
            self.failure(&format!("HTTP {status}"), if status == 429 { "" } else { &body }, &said, is_temporary);
        error.retry_after = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        error
    }

    /// Some servers quote the key that they refuse, and errors are stored.
    fn failure(&self, what: &str, whole: &str, said: &str, is_temporary: bool) -> ModelError {
        let said = self
            .key
            .iter()
            .filter(|key| !key.is_empty())
            .fold(said.trim().to_owned(), |said, key| said.replace(key, "[key]"));
        let (mut error, whole) =
            (ModelError::permanent(format!("{what}: {}", clip(&said, 1000))), whole.to_lowercase());
        error.overflow = OVERFLOW.iter().any(|words| whole.contains(words));
        error.temporary = is_temporary && !error.overflow;
        error
    }
}

#[async_trait]
impl Model for HttpModel {
    async fn respond(&self, request: &ModelRequest) -> Result<ModelResponse, ModelError> {
        let client =
            self.client.get_or_init(|| net::build(net::client(&self.url))).as_ref().map_err(ModelError::permanent)?;
        let post = client.post(self.url.clone()).json(&self.dialect.body(&self.name, &self.url, request));
        let response = self
            .unless_idle(Instant::now(), self.dialect.authorise(post, self.key.as_deref()).send(), "cannot be reached")
            .await?;
        if !response.status().is_success() {
            return Err(self.refusal(response).await);
        }
        let mut reading = Reading::default();
        let read = self.read(response, &mut reading).await;
        // A count in the middle of a stream is not the last.
        let tokens = reading.response.tokens.filter(|_| read.is_ok() && reading.end.is_some());
        let is_unbilled = reading.is_unbilled;
        read.and_then(|()| reading.finish(self.dialect, &self.name)).map_err(|mut error| {
            (error.accepted, error.tokens) = (!error.overflow && !is_unbilled, tokens);
            error
        })
    }

    fn secrets(&self) -> Vec<String> {
        self.key.iter().cloned().collect()
    }

    fn provider(&self) -> Option<(String, u32)> {
        Some((self.url.origin().ascii_serialization(), self.concurrency))
    }
}

impl std::fmt::Debug for HttpModel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HttpModel").field("name", &self.name).finish_non_exhaustive()
    }
}
