//! How a model reports a response while it is being generated.

use std::{fmt, sync::Arc};

use super::TokenCount;

/// A piece of a response that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Piece<'a> {
    /// The request is on its way to the provider.
    Sent,
    /// More of the response's text.
    Text(&'a str),
    /// More of the model's reasoning, or of a summary of it.
    Reasoning(&'a str),
    /// More of a call's arguments.
    Arguments(&'a str),
    /// What the provider has counted so far.
    Counted(TokenCount),
}

type Listener = dyn Fn(Piece<'_>) + Send + Sync;

/// Takes the pieces of one response to observers. A model need not report any.
///
/// A model that reports pieces should report them all: a request that is cut off is then charged by them,
/// instead of for all that was reserved.
#[derive(Clone, Default)]
pub struct Progress(Option<Arc<Listener>>);

impl Progress {
    /// Gives each piece to this function, which must not block.
    pub fn new(listener: impl Fn(Piece<'_>) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(listener)))
    }

    /// Passes a piece on. Nothing is stored, and nothing waits.
    pub fn report(&self, piece: Piece<'_>) {
        if let Some(listener) = &self.0 {
            listener(piece);
        }
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").finish_non_exhaustive()
    }
}
