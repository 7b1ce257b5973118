//! How a project speaks to the person who uses it.

use rhizo_schemas::{Error, ErrorCode};

/// Where a [`Project`](super::Project)'s warnings and questions go. Their text may quote the project's files, so make
/// it [harmless](crate::text::harmless) before a terminal shows it.
pub trait Console: Send + Sync {
    /// Tells of something that is wrong, and that stops nothing.
    fn warn(&self, text: &str) {
        tracing::warn!("{text}");
    }

    /// Tells of progress.
    fn inform(&self, text: &str) {
        tracing::info!("{text}");
    }

    /// Shows `what` and asks a question about it, for a yes or a no. `None` means that nobody can be asked.
    fn confirm(&self, what: &str, question: &str) -> Option<bool> {
        let _ = (what, question);
        None
    }
}

/// The console of a program that has set none.
pub(super) struct Log;

impl Console for Log {}

/// Fails unless a person says yes. If nobody can be asked, the error ends with `otherwise`.
pub(super) fn require_consent(console: &dyn Console, what: &str, question: &str, otherwise: &str) -> Result<(), Error> {
    match console.confirm(what, question) {
        Some(true) => Ok(()),
        Some(false) => Err(Error::new(ErrorCode::Untrusted, "it was not trusted, so nothing ran")),
        None => Err(Error::new(ErrorCode::Untrusted, format!("{what}\n{otherwise}"))),
    }
}
