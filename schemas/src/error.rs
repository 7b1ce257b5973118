//! The one error type, the same in Rust, JavaScript and JSON.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::text::clip;

/// Messages and causes are bounded so that any error fits in a reply.
const MAX_MESSAGE_BYTES: usize = 8 * 1024;
const MAX_CAUSES: usize = 8;

/// A stable name for a kind of failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum ErrorCode {
    /// A pass's source is not valid JavaScript, or is too long.
    SourceInvalid,
    /// A script threw an error of its own.
    GuestThrew,
    /// A task, a pass or a wait for a signal ran out of time.
    DeadlineExceeded,
    /// A pass ran out of memory.
    MemoryExceeded,
    /// The task was cancelled.
    Cancelled,
    /// A result is over its size limit.
    ResultTooLarge,
    /// A result cannot be written as JSON.
    ResultNotJson,
    /// A pass made too many calls, or outgrew its journal.
    CallLimit,
    /// A script awaits a promise that nothing can settle.
    NeverSettled,
    /// The JavaScript engine failed.
    SandboxCrashed,
    /// A call ended without an answer.
    DispatchLost,
    /// The JavaScript engine sent something that the host cannot read.
    BadResponse,
    /// A resumed pass or handler did not repeat what its journal records.
    ReplayDiverged,
    /// No operation has this name.
    UnknownOperation,
    /// An input does not fit its schema or its limits.
    InvalidInput,
    /// An output does not fit its schema or type.
    InvalidOutput,
    /// The caller lacks the grant.
    Denied,
    /// An operation or Rust handler ran and failed.
    OperationFailed,
    /// A crash cut off an operation or handler that is not safe to start again.
    OutcomeUnknown,
    /// The sandbox that the work needs is not available.
    SandboxUnavailable,
    /// No member has this name.
    UnknownAgent,
    /// The recipient left, or could not be reached in time.
    Undeliverable,
    /// A delegated task failed. Its error is the cause.
    TaskFailed,
    /// Delegations, notes or spawned agents are nested too deeply.
    DepthExceeded,
    /// A root task has used up its tasks, notes, agents, requests, tokens or dollars.
    BudgetExceeded,
    /// The recipient has too much open work.
    MailboxFull,
    /// Mail broke one of the mail rules.
    MailRejected,
    /// The model could not be reached, or refused the request.
    ModelFailed,
    /// Options or settings are wrong or conflict.
    InvalidConfig,
    /// A project's settings need trust that has not been given.
    Untrusted,
    /// An idempotency key was used before, for a different request.
    KeyConflict,
    /// No task has this id.
    UnknownTask,
    /// No approval with this id is waiting.
    UnknownApproval,
    /// Another process, or another mesh of this one, owns the ledger.
    LedgerBusy,
    /// The ledger or a key cannot be read or written.
    StorageFailed,
    /// The node has stopped. Open tasks go on when it is started again.
    Stopped,
}

impl ErrorCode {
    /// Whether the request itself is at fault, so that the same request would fail again.
    pub fn is_bad_request(self) -> bool {
        use ErrorCode::{
            InvalidConfig, InvalidInput, KeyConflict, MailRejected, UnknownAgent, UnknownApproval, UnknownTask,
            Untrusted,
        };
        matches!(
            self,
            InvalidConfig
                | InvalidInput
                | KeyConflict
                | MailRejected
                | UnknownAgent
                | UnknownApproval
                | UnknownTask
                | Untrusted
        )
    }

    /// Whether a limit stopped the work. Such a code is kept all the way up a chain of delegations.
    pub fn is_limit(self) -> bool {
        matches!(
            self,
            Self::DeadlineExceeded
                | Self::MemoryExceeded
                | Self::ResultTooLarge
                | Self::CallLimit
                | Self::DepthExceeded
                | Self::BudgetExceeded
                | Self::MailboxFull
        )
    }
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A failure, with a stable code and a message that says what to do next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{code}: {message}")]
#[non_exhaustive]
pub struct Error {
    /// What kind of failure it is.
    pub code: ErrorCode,
    /// What happened.
    pub message: String,
    /// What led to it: a delegated task's own error, or the source of an error in a handler or tool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[source]
    pub cause: Option<Box<Error>>,
    /// Whether the work may have had effects. Where true, check before trying again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub may_have_run: Option<bool>,
}

impl Error {
    /// An error with this code.
    pub fn new(code: ErrorCode, message: impl fmt::Display) -> Self {
        let message = clip(&message.to_string(), MAX_MESSAGE_BYTES).into_owned();
        Self { code, message, cause: None, may_have_run: None }
    }

    /// The usual failure of a tool or handler: [`ErrorCode::OperationFailed`].
    pub fn failed(message: impl fmt::Display) -> Self {
        Self::new(ErrorCode::OperationFailed, message)
    }

    /// Says whether the work may have had effects.
    #[must_use]
    pub fn ran(mut self, may_have_run: bool) -> Self {
        self.may_have_run = Some(may_have_run);
        self
    }

    /// Sets the cause. A long chain of causes is shortened at its near end, keeping the origin.
    #[must_use]
    pub fn caused_by(mut self, cause: Self) -> Self {
        let chain: Vec<&Self> = cause.chain().collect();
        self.cause = Some(Box::new(chain[chain.len().saturating_sub(MAX_CAUSES)].clone()));
        self
    }

    /// The innermost cause, or this error if it has none.
    pub fn origin(&self) -> &Self {
        self.chain().last().unwrap_or(self)
    }

    /// Any error, with each of its sources as a cause. One of Rhizo's own among them keeps its code.
    fn of(error: &(dyn std::error::Error + 'static)) -> Self {
        if let Some(own) = error.downcast_ref::<Self>() {
            return own.clone();
        }
        let Some(source) = error.source() else { return Self::failed(error) };
        let cause = Self::of(source);
        // Models and logs are shown only the message, so it tells the whole story.
        let mut message = error.to_string();
        if !message.contains(&cause.message) {
            message = format!("{message}: {}", cause.message);
        }
        Self::failed(message).caused_by(cause)
    }

    fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |error| error.cause.as_deref())
    }
}

impl From<Box<dyn std::error::Error + Send + Sync>> for Error {
    fn from(error: Box<dyn std::error::Error + Send + Sync>) -> Self {
        Self::of(error.as_ref())
    }
}

/// Rust allows no conversion from every error type into a type that is an error itself, so these are the usual ones.
macro_rules! from_errors {
    ($($type:ty),*) => {$(
        impl From<$type> for Error {
            fn from(error: $type) -> Self {
                Self::of(&error)
            }
        }
    )*};
}

from_errors!(
    serde_json::Error,
    std::env::VarError,
    std::io::Error,
    std::num::ParseFloatError,
    std::num::ParseIntError,
    std::num::TryFromIntError,
    std::str::Utf8Error,
    std::string::FromUtf8Error
);
