//! Language models: the APIs that Rhizo speaks, and the trait for any other.

#[cfg(feature = "models")]
mod http;
#[cfg(feature = "models")]
mod openai_chat;

/// Put this on an implementation of [`Model`].
pub use async_trait::async_trait;
#[cfg(feature = "models")]
pub use openai_chat::OpenAiChat;
pub use rhizo_actors::ports::{
    Image, Message, Model, ModelError, ModelRequest, ModelResponse, TokenCount, ToolCall, ToolSpec,
};
