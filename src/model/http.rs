//! What every dialect shares: the client, failures by status, and a bounded stream of events.

use std::{sync::OnceLock, time::Duration};

use futures_util::{Stream, StreamExt};
use reqwest::{Client, Response, Url, header::RETRY_AFTER};
use rhizo_actors::ports::ModelError;
use rhizo_schemas::{Error, ErrorCode, text::clip};
use serde_json::Value;
use sse_stream::SseStream;

use crate::net::{self, innermost};

/// The longest silence. A local model on a small machine can take minutes over a prompt.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// Each token comes wrapped in a few hundred bytes, so this is far more than any real response.
const MAX_STREAM_BYTES: usize = 64 << 20;
const MAX_ERROR_BYTES: usize = 16 * 1024;

/// One URL, and the key for it.
pub(super) struct Endpoint {
    url: Url,
    pub(super) key: Option<String>,
    /// Built on first use, since that reads the system's certificates.
    client: OnceLock<Result<Client, String>>,
}

impl Endpoint {
    pub(super) fn new(base_url: &str, path: &str) -> Result<Self, Error> {
        let parsed = Url::parse(base_url.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let invalid = || {
            Error::new(ErrorCode::InvalidConfig, "it must be an http or https URL, such as http://127.0.0.1:11434/v1")
        };
        let mut url = parsed.ok_or_else(invalid)?;
        url.set_path(&format!("{}/{path}", url.path().trim_end_matches('/')));
        Ok(Self { url, key: None, client: OnceLock::new() })
    }

    /// Posts a request, and returns the data of each event of the response.
    pub(super) async fn stream(
        &self,
        body: &Value,
    ) -> Result<impl Stream<Item = Result<String, ModelError>> + use<>, ModelError> {
        let client = self
            .client
            .get_or_init(|| net::build(net::client(&self.url).read_timeout(IDLE_TIMEOUT)))
            .as_ref()
            .map_err(ModelError::permanent)?;
        let mut request = client.post(self.url.clone()).json(body);
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        let unreachable = |error: reqwest::Error| {
            let message = format!(
                "{} cannot be reached: {}",
                self.url.origin().ascii_serialization(),
                innermost(&error.without_url())
            );
            ModelError::temporary(message)
        };
        let response = request.send().await.map_err(unreachable)?;
        if !response.status().is_success() {
            return Err(self.refusal(response).await);
        }
        let mut received = 0;
        let bytes = response.bytes_stream().map(move |chunk| {
            let chunk = chunk.map_err(|error| std::io::Error::other(innermost(&error.without_url())))?;
            received += chunk.len();
            if received > MAX_STREAM_BYTES { Err(std::io::Error::other("it is over 64 MiB")) } else { Ok(chunk) }
        });
        let broken = |error| ModelError::temporary(format!("its stream broke off: {error}"));
        Ok(SseStream::from_bytes_stream(bytes)
            .filter_map(move |event| std::future::ready(event.map(|event| event.data).map_err(broken).transpose())))
    }

    async fn refusal(&self, mut response: Response) -> ModelError {
        let status = response.status();
        let retry_after =
            response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.trim().parse().ok());
        let mut body = Vec::new();
        while body.len() < MAX_ERROR_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend(chunk);
        }
        let text = serde_json::from_slice(&body)
            .map_or_else(|_| String::from_utf8_lossy(&body).into_owned(), |json| complaint(&json));
        let mut error = ModelError::permanent(format!("HTTP {status}: {}", self.mask(text.trim())));
        error.temporary = status.is_server_error() || [408, 409, 429].contains(&status.as_u16());
        error.retry_after = retry_after.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        error
    }

    /// Some servers quote the key that they refuse, and errors are stored.
    pub(super) fn mask(&self, text: &str) -> String {
        let masked = self
            .key
            .as_ref()
            .filter(|key| !key.is_empty())
            .map_or_else(|| text.to_owned(), |key| text.replace(key, "[key]"));
        clip(&masked, 1000).into_owned()
    }
}

/// The message in an error object, in whichever shape the server gave it.
pub(super) fn complaint(json: &Value) -> String {
    let places = [&json["error"]["message"], &json["error"], &json["message"]];
    places.into_iter().find_map(Value::as_str).map_or_else(|| json.to_string(), str::to_owned)
}
