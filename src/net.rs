//! The HTTP client that models, MCP servers and `http.request` each start from.

use std::time::Duration;

use reqwest::{Client, ClientBuilder, Url, redirect::Policy};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

/// A client for URLs of this one's scheme. It follows no redirect, which could lead to a host that nobody trusted.
pub(crate) fn client(url: &Url) -> ClientBuilder {
    choose_cryptography();
    let mut builder = Client::builder()
        .redirect(Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .user_agent(concat!("rhizo/", env!("CARGO_PKG_VERSION")));
    if url.scheme() == "http" {
        builder = builder.tls_certs_only([]);
    }
    if matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) { builder.no_proxy() } else { builder }
}

/// Must come before any HTTP client is built.
pub(crate) fn choose_cryptography() {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, and builds without cmake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

pub(crate) fn build(builder: ClientBuilder) -> Result<Client, String> {
    builder.build().map_err(|error| format!("the HTTP client cannot start: {}", innermost(&error)))
}

pub(crate) fn innermost(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), innermost)
}
