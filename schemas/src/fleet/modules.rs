//! The settings of modules that reach beyond the workspace.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Bytes, Span};

/// An MCP server, whose tools become a module. It has either a `command` or a `url`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct McpTable {
    /// What models are told of it.
    pub description: Option<String>,
    /// A program and its arguments. A relative path starts at the fleet file.
    pub command: Option<Vec<String>>,
    /// Where the program runs. Default: the fleet file's folder.
    pub cwd: Option<String>,
    /// Environment variables to set for the program.
    pub env: BTreeMap<String, String>,
    /// Environment variables to pass on to the program. Their values are masked as secrets.
    pub pass_env: Vec<String>,
    /// A server that speaks streamable HTTP.
    pub url: Option<String>,
    /// The environment variable that holds the token for that URL.
    pub bearer_token_env: Option<String>,
    /// Headers to send to that URL.
    pub headers: BTreeMap<String, String>,
    /// For starting it, and for each call. Default "60s".
    pub timeout: Option<Span>,
    /// The only tools to load. Default: all.
    pub allow: Option<Vec<String>>,
    /// Tools that change nothing, so that a `read` grant is enough.
    pub read: Vec<String>,
    /// Tools that may be started again after a crash.
    pub replay_safe: Vec<String>,
    /// Tools that a person must confirm.
    pub confirm: Vec<String>,
    /// Believe the server when it says that a tool is read-only or idempotent.
    pub trust_hints: bool,
}

impl McpTable {
    /// The name in a list of tools that stands for all of them.
    pub const ALL: &str = "*";
}

/// What `http.request` may reach.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct HttpTable {
    /// Hosts such as "example.com", "*.example.com" or "*", and addresses such as "127.0.0.1:8080" or "10.0.0.0/8".
    pub allow: Option<Vec<String>>,
    /// The longest that a request may take, with its redirects. Default "30s".
    pub timeout: Option<Span>,
    /// What is read of a response's body. Default "512KiB".
    pub max_size: Option<Bytes>,
}
