//! The settings of modules that reach beyond the workspace.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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
    /// How `rhizo mcp login` introduces itself to that URL. Most servers need none of it.
    pub oauth: OauthTable,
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

/// The OAuth client of an MCP server. By default Rhizo registers one with the server.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct OauthTable {
    /// A client that you have registered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_id: Option<String>,
    /// The environment variable that holds that client's secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_secret_env: Option<String>,
    /// The URL of a client metadata document of yours, for a server that takes one as a client's id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_metadata_url: Option<String>,
    /// The scopes to ask for. Default: those that the server names.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub scopes: Vec<String>,
    /// The port in the redirect address, `http://127.0.0.1:PORT/callback`. Default: any that is free.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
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

/// How commands are confined, and exceptions to what agents are kept from. A path starts at the workspace, or at `~/`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct SandboxTable {
    /// What confines commands. Default: bubblewrap where it works, and otherwise Landlock.
    pub backend: Option<Backend>,
    /// Lets Landlock run commands in a writable folder, though it cannot protect the .git, fleet file or secrets there.
    pub allow_unprotected: Option<bool>,
    /// Lets commands use the network.
    pub network: Option<bool>,
    /// Hosts that commands may reach through a proxy, in the forms of `allow` under `http`.
    pub hosts: Vec<String>,
    /// Paths that usually hold secrets, such as `.env`, and that agents may read all the same.
    pub read: Vec<String>,
    /// Further paths that commands may write, given a `write` grant.
    pub write: Vec<String>,
    /// Environment variables to pass on to commands. Their values are masked as secrets.
    pub pass_env: Vec<String>,
    /// For a command in the foreground that names none. Default "10m".
    pub timeout: Option<Span>,
    /// The processor time of each process. Default "30m".
    pub cpu: Option<Span>,
    /// The memory of a command with all of its processes. Default: half of the machine's.
    pub memory: Option<Bytes>,
    /// How many processes a command may have at once. Default 512.
    pub processes: Option<std::num::NonZeroU32>,
    /// What a task's commands may keep in their temporary folder. Default "16GiB".
    pub temp_space: Option<Bytes>,
    /// URLs under which a saved git rule may fetch and push, besides those of the repository's remotes.
    pub git_urls: Vec<String>,
}

/// What confines commands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Backend {
    /// On Linux, bubblewrap where it works and otherwise Landlock. On macOS, Seatbelt.
    #[default]
    Auto,
    /// Linux namespaces, through the program `bwrap`, with seccomp.
    #[serde(alias = "bwrap")]
    Bubblewrap,
    /// Linux's Landlock, with seccomp.
    Landlock,
    /// Nothing: commands have all of the user's rights.
    None,
    /// The sandbox of macOS, through `sandbox-exec`.
    Seatbelt,
}
