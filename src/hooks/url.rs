//! A hook that is a URL.

use std::time::Duration;

use async_trait::async_trait;
use reqwest::{Client, Url, header::HeaderMap};
use rhizo_actors::{HookAnswer, HookTarget, HookedCall};
use rhizo_schemas::fleet::Span;
use serde_json::Value;
use tokio::sync::OnceCell;

use super::MAX_ANSWER_BYTES;
use crate::net;

pub(crate) struct UrlHook {
    url: Url,
    headers: HeaderMap,
    timeout: Duration,
    /// Made for the first event, since it reads the machine's certificates.
    client: OnceCell<Client>,
}

impl UrlHook {
    pub(crate) fn new(url: Url, headers: HeaderMap, timeout: Duration) -> Self {
        Self { url, headers, timeout, client: OnceCell::new() }
    }

    async fn post(&self, client: &Client, event: &Value) -> reqwest::Result<HookAnswer> {
        let request = client.post(self.url.clone()).json(event).headers(self.headers.clone());
        let mut response = request.timeout(self.timeout).send().await?;
        let mut body = Vec::new();
        while body.len() < MAX_ANSWER_BYTES
            && let Some(chunk) = response.chunk().await?
        {
            body.extend(chunk);
        }
        let status = response.status();
        let failure = if status.is_success() { None } else { Some(format!("HTTP {status}")) };
        let mut text = String::from_utf8_lossy(&body).trim().to_owned();
        // Servers quote the request in their errors.
        for part in [Some(self.url.path()), self.url.query()].into_iter().flatten().filter(|part| part.len() > 8) {
            text = text.replace(part, "[redacted]");
        }
        Ok(HookAnswer { failure, text })
    }
}

#[async_trait]
impl HookTarget for UrlHook {
    async fn run(&self, event: &Value, _: Option<HookedCall>) -> Result<HookAnswer, String> {
        let client = self.client.get_or_try_init(async || net::build(net::client(&self.url))).await?;
        self.post(client, event).await.map_err(|error| {
            if error.is_timeout() {
                format!("it did not answer within {}", Span(self.timeout))
            } else {
                // A webhook's URL is often its secret.
                net::innermost(&error.without_url())
            }
        })
    }
}
