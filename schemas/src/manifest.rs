//! An extension's manifest, `extension.toml`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Name;

/// What a Rhizo extension is, and what it asks for.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    /// Its tools are under this name, with `_` for each `-`.
    pub name: Name,
    /// What it is for.
    #[serde(default)]
    pub description: String,
    /// Whether it is a way of working, of which a session has at most one.
    #[serde(default)]
    pub method: bool,
    /// All that it may do.
    #[serde(default)]
    pub capabilities: BTreeSet<Capability>,
    /// The operations that it adds, given `run_tools`.
    #[serde(default)]
    pub tools: BTreeMap<Name, ManifestTool>,
    /// What each command that it adds does, given `commands`.
    #[serde(default)]
    pub commands: BTreeMap<Name, String>,
}

/// An operation of an extension's.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ManifestTool {
    /// When to use it.
    pub description: String,
    /// The JSON Schema of its input. Default: any object.
    pub input: Option<Value>,
}

/// Something that an extension may do only with the user's consent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Capability {
    /// Keep durable data of its own.
    State,
    /// Put a notice in the operator's inbox.
    Attention,
    /// Be called when a session's turn ends.
    Settled,
    /// Send that session a note.
    Send,
    /// Set timers that survive a restart.
    Timers,
    /// Add commands that the operator can run.
    Commands,
    /// Publish a small status.
    Projection,
    /// Add operations to the agent's catalogue.
    RunTools,
    /// Use `files`, within the agent's grants.
    Files,
    /// Add to the agent's instructions.
    Prompt,
    /// Supply text that survives compaction.
    CompactionHandoff,
}

impl Capability {
    /// What it lets an extension do, for the person who is asked.
    pub fn meaning(self) -> &'static str {
        match self {
            Self::State => "keep data of its own",
            Self::Attention => "put notices in your inbox",
            Self::Settled => "see each task and its result when a turn ends",
            Self::Send => "send an agent notes, which it may act on with all of its grants",
            Self::Timers => "set timers",
            Self::Commands => "add commands that you can run",
            Self::Projection => "show a status in `ps` and the dashboard",
            Self::RunTools => "give agents tools",
            Self::Files => "read and write files, as far as the agent may",
            Self::Prompt => "add to an agent's instructions",
            Self::CompactionHandoff => "add to a conversation's summary",
        }
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(serde_json::json!(self).as_str().unwrap_or_default())
    }
}
