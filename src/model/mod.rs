//! Language models: the APIs that Rhizo speaks, and the trait for any other.
//!
//! ```
//! use rhizo::{
//!     Agent, Fleet, Mesh,
//!     model::{Model, ModelError, ModelRequest, ModelResponse, async_trait},
//! };
//!
//! struct Counter;
//!
//! #[async_trait]
//! impl Model for Counter {
//!     async fn respond(&self, request: &ModelRequest) -> Result<ModelResponse, ModelError> {
//!         Ok(ModelResponse::text(format!("I was sent {} message.", request.messages.len())))
//!     }
//! }
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), rhizo::Error> {
//! let mesh = Mesh::builder(Fleet::new().agent(Agent::model("lead", Counter))).in_memory().start().await?;
//! assert_eq!(mesh.delegate("lead", "Hello").result::<String>().await?, "I was sent 1 message.");
//! # mesh.shutdown().await
//! # }
//! ```

#[cfg(feature = "models")]
mod bounds;
#[cfg(feature = "models")]
mod catalogue;
#[cfg(feature = "models")]
mod concessions;
#[cfg(feature = "models")]
mod dialects;
#[cfg(feature = "models")]
mod http;
#[cfg(feature = "models")]
pub(crate) mod providers;
#[cfg(feature = "models")]
mod refusal;
#[cfg(feature = "models")]
mod stream;

/// Put this on an implementation of [`Model`].
pub use async_trait::async_trait;
#[cfg(feature = "models")]
pub use http::HttpModel;
pub use rhizo_actors::{
    Delta, DeltaKind, Deltas,
    ports::{
        Image, Message, Model, ModelError, ModelInfo, ModelRequest, ModelResponse, Piece, Progress, Tariff, TokenCount,
        ToolCall, ToolSpec,
    },
};
pub use rhizo_schemas::fleet::{Api, Cache, Price, Reasoning};
