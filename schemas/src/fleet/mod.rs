//! The fleet file, `rhizo.toml`. The user's `config.toml` has the same form.

mod allowance;
mod api;
mod limits;
mod models;
mod modules;
mod node;
mod pass_limits;
mod source;
mod unattended;
mod units;

use std::{collections::BTreeMap, num::NonZeroU32};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{
    allowance::{Allowance, AllowanceTable},
    api::{ApiTable, Listen},
    limits::{AgentLimits, Limits, LimitsTable},
    models::{Api, Cache, ModelTable, Price, PriceTable, Reasoning},
    modules::{Backend, HttpTable, McpTable, OauthTable, SandboxTable},
    node::NodeTable,
    pass_limits::{PassLimits, PassTable},
    source::{Parsed, Source},
    unattended::{HookEvent, HookTable, ScheduleTable},
    units::{Bytes, Dollars, Moment, Span},
};
use crate::Name;

/// A Rhizo fleet file.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct FleetFile {
    /// Who gets a task without `--to`. Default: the first agent in the file.
    pub entry: Option<Name>,
    /// The model of each agent that has no `model`, `script` or `acp`, and of `rhizo run` where there is no agent.
    pub model: Option<String>,
    /// The fallbacks of each agent that has that model and no `fallback`.
    pub fallback: Option<Vec<String>>,
    /// Has the service forget each task that ended this long ago, such as "30d". Default: it keeps all.
    pub prune_after: Option<Span>,
    /// Model endpoints, by the name that agents use.
    #[schemars(with = "BTreeMap<String, ModelTable>")]
    pub models: IndexMap<String, ModelTable>,
    /// The agents, by name.
    #[schemars(with = "BTreeMap<Name, AgentTable>")]
    pub agents: IndexMap<Name, AgentTable>,
    /// MCP servers, by the id that grants use.
    #[schemars(with = "BTreeMap<Name, McpTable>")]
    pub mcp: IndexMap<Name, McpTable>,
    /// Tasks that the service sends by itself, by name.
    #[schemars(with = "BTreeMap<Name, ScheduleTable>")]
    pub schedules: IndexMap<Name, ScheduleTable>,
    /// Programs and URLs that are told of events, or check calls.
    pub hooks: Vec<HookTable>,
    /// What `http.request` may reach.
    pub http: HttpTable,
    /// Exceptions to what agents are kept from.
    pub sandbox: SandboxTable,
    /// The service's HTTP API.
    pub api: ApiTable,
    /// Only for a mesh of several nodes.
    pub node: Option<NodeTable>,
    /// Limits for each root task and all that it delegates.
    pub limits: LimitsTable,
}

/// An agent. It has one of `model`, `script` and `acp`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AgentTable {
    /// What the other agents are told of it.
    pub description: Option<String>,
    /// The name of a table under `models`, or such as "anthropic/NAME", "openai/NAME", "gemini/NAME" or "ollama/NAME". With `acp`, one of that program's own models.
    pub model: Option<String>,
    /// The models to go on with when that one fails, in order. Default: the `fallback` at the top of a file, if it has no `model` either.
    pub fallback: Option<Vec<String>>,
    /// What its model, or its outside agent, is told before any task.
    pub instructions: Option<String>,
    /// How hard its model thinks, in place of what the model's table says.
    pub reasoning: Option<Reasoning>,
    /// How long its conversations are cached, in place of what the model's table says.
    pub cache: Option<Cache>,
    /// Offers its model only `execute`, or only direct tools. Default: both.
    pub expose: Option<Expose>,
    /// A JavaScript file, relative to the fleet file.
    pub script: Option<String>,
    /// An outside coding agent: a program that speaks the Agent Client Protocol, and its arguments.
    pub acp: Option<Vec<String>>,
    /// Which of that program's own modes it runs in. Default: as it sees fit.
    pub mode: Option<String>,
    /// Environment variables that it gets besides its own login and the proxy settings. Their values are masked.
    pub pass_env: Option<Vec<String>>,
    /// The longest that it may be silent. Default "10m".
    pub idle_timeout: Option<Span>,
    /// What one run of it counts as, until it reports its use.
    pub estimate: Option<EstimateTable>,
    /// Where it works. Default: the project's folder.
    pub workspace: Option<Workspace>,
    /// Shell text that prepares each new workspace, outside the sandbox, such as "cargo fetch".
    pub setup: Option<CommandLine>,
    /// The method that this file recommends for it. Only you can choose one.
    pub method: Option<Name>,
    /// The members that it may address. Default: all.
    pub delegates_to: Option<Vec<String>>,
    /// How many tasks it works on at once. Default: 4.
    pub concurrency: Option<NonZeroU32>,
    /// The part of the workspace that it may touch.
    pub folder: Option<String>,
    /// Whether other nodes may address it. Default: false.
    pub remote: Option<bool>,
    /// Grants by module, merged over the defaults.
    pub tools: BTreeMap<String, Access>,
    /// Its own limits.
    pub limits: AgentLimits,
}

/// Where an agent works.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Workspace {
    /// In the project's own folder.
    #[default]
    Project,
    /// In an empty folder for each session.
    Fresh,
    /// In a git worktree for each session, on a branch of its own.
    Worktree,
}

/// Shell text, or a program and its arguments.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "shell text, or a list of a program and its arguments")]
pub enum CommandLine {
    /// For `sh`.
    Text(String),
    /// A program and its arguments.
    Words(Vec<String>),
}

impl CommandLine {
    /// As a program and its arguments.
    pub fn words(&self) -> Vec<String> {
        match self {
            Self::Text(text) => ["/bin/sh", "-c", text].map(String::from).into(),
            Self::Words(words) => words.clone(),
        }
    }
}

/// What one run of an outside agent counts as.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EstimateTable {
    /// Default 100,000.
    pub tokens: Option<u32>,
    /// Default 0.50.
    pub cost_usd: Option<Dollars>,
}

/// How a model is offered its tools.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Expose {
    /// `execute`, and as direct tools the built-in operations and up to 32 of the fleet's own.
    #[default]
    Both,
    /// Only `execute`.
    Code,
    /// Every granted operation as a direct tool, and no `execute`.
    Direct,
}

/// What an operation needs, or what an agent is granted, of a module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    /// Nothing.
    None,
    /// Operations that change nothing.
    Read,
    /// All operations.
    Write,
}

/// Modules that an agent has unless its grants say otherwise.
pub const DEFAULT_GRANTS: [(&str, Access); 6] = [
    ("catalog", Access::Read),
    ("files", Access::Read),
    ("mesh", Access::Write),
    ("session", Access::Write),
    ("skills", Access::Read),
    ("user", Access::Write),
];

/// Module names that Rhizo keeps for itself.
pub const BUILT_IN_MODULES: [&str; 10] =
    ["catalog", "extensions", "files", "http", "images", "mesh", "session", "shell", "skills", "user"];
