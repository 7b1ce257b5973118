//! Telling a request that a server has turned away, and so has not run, from one whose outcome is unknown.

use rmcp::{ServiceError, transport::streamable_http_client::StreamableHttpError};

pub(super) enum Refusal {
    /// The server wants a token, or one with more scopes. This is its challenge, which may be empty.
    Unauthorised(String),
    /// The server no longer knows the session, as after a restart.
    StaleSession,
    Other(String),
}

impl Refusal {
    pub(super) fn of(error: &ServiceError) -> Option<Self> {
        match error {
            ServiceError::TransportSend(error) => Self::of_transport(error.error.as_ref()),
            ServiceError::McpError(error) if is_of_stale_session(error) => Some(Self::StaleSession),
            _ => None,
        }
    }

    pub(super) fn of_transport(error: &(dyn std::error::Error + 'static)) -> Option<Self> {
        let error = error.downcast_ref::<StreamableHttpError<reqwest::Error>>()?;
        if let Some(challenge) = error.auth_challenge() {
            return Some(Self::Unauthorised(challenge.into()));
        }
        match error {
            StreamableHttpError::SessionExpired => Some(Self::StaleSession),
            StreamableHttpError::Auth(error) => Some(Self::Other(format!("its login cannot be refreshed: {error}"))),
            StreamableHttpError::Client(error) if error.is_connect() => Some(Self::Other(crate::net::innermost(error))),
            StreamableHttpError::HttpStatus(error) if error.status == 429 => {
                let wait = error.retry_after.as_ref().map(|wait| format!(" (Retry-After: {wait})")).unwrap_or_default();
                Some(Self::Other(format!("it has had too many requests{wait}")))
            }
            // rmcp gives these statuses only as text.
            StreamableHttpError::UnexpectedServerResponse(text) if text.starts_with("HTTP 401") => {
                Some(Self::Unauthorised(String::new()))
            }
            StreamableHttpError::UnexpectedServerResponse(text) if text.starts_with("HTTP 400") => {
                Some(Self::StaleSession)
            }
            StreamableHttpError::UnexpectedServerResponse(text) if text.starts_with("HTTP 4") => {
                Some(Self::Other(text.to_string()))
            }
            _ => None,
        }
    }
}

/// The words with which the official SDKs answer an unknown session.
pub(super) fn is_of_stale_session(error: &rmcp::ErrorData) -> bool {
    let message = error.message.to_lowercase();
    message.starts_with("bad request") && (message.contains("session") || message.contains("not initialized"))
}
