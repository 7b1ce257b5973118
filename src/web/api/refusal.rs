//! An error as HTTP tells it.

use std::fmt::Display;

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use rhizo_schemas::{Error, ErrorCode};
use schemars::JsonSchema;
use serde::Serialize;

/// Why a request was refused.
#[derive(Serialize, JsonSchema)]
pub(super) struct Refusal {
    #[serde(skip)]
    status: StatusCode,
    error: Error,
}

impl Refusal {
    pub(super) fn new(status: StatusCode, code: ErrorCode, message: impl Display) -> Self {
        Self { status, error: Error::new(code, message) }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error.code {
            ErrorCode::UnknownTask | ErrorCode::UnknownApproval | ErrorCode::UnknownAgent => StatusCode::NOT_FOUND,
            ErrorCode::KeyConflict => StatusCode::CONFLICT,
            ErrorCode::Denied | ErrorCode::Untrusted => StatusCode::FORBIDDEN,
            ErrorCode::MailboxFull | ErrorCode::BudgetExceeded => StatusCode::TOO_MANY_REQUESTS,
            ErrorCode::LedgerBusy | ErrorCode::Stopped => StatusCode::SERVICE_UNAVAILABLE,
            ErrorCode::StorageFailed => StatusCode::INTERNAL_SERVER_ERROR,
            code if code.is_bad_request() => StatusCode::BAD_REQUEST,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Self { status, error }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}

pub(super) fn invalid(message: impl Display) -> Error {
    Error::new(ErrorCode::InvalidInput, message)
}
