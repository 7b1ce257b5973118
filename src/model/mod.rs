//! Language models: the APIs that Rhizo speaks, and the trait for any other.

#[cfg(feature = "models")]
mod dialects;
#[cfg(feature = "models")]
mod http;
#[cfg(feature = "models")]
pub(crate) mod known;

/// Put this on an implementation of [`Model`].
pub use async_trait::async_trait;
#[cfg(feature = "models")]
pub use http::HttpModel;
pub use rhizo_actors::ports::{
    Image, Message, Model, ModelError, ModelRequest, ModelResponse, TokenCount, ToolCall, ToolSpec,
};
pub use rhizo_schemas::fleet::{Api, Price, Reasoning};
