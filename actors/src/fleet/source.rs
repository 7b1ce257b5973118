//! Where a module's tools come from when they are not known in advance.

use async_trait::async_trait;

use super::Tool;

/// Such as an MCP server. It is asked only once an agent that is granted its module needs it.
#[async_trait]
pub trait ToolSource: Send + Sync {
    /// Changes whenever its tools may have. The next pass then lists them again.
    fn version(&self) -> u64;

    /// Its tools, or why it has none now. It must end within a bound of its own.
    async fn list(&self) -> Result<Listing, String>;

    /// Frees what it holds. No pass is using it.
    async fn close(&self);
}

/// What a [`ToolSource`] has.
#[derive(Debug, Default)]
pub struct Listing {
    /// Named without the module.
    pub tools: Vec<Tool>,
    /// What the operator should know.
    pub warnings: Vec<String>,
    /// What models are told of how to use the tools.
    pub instructions: String,
}
