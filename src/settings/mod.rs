//! Settings, layered as defaults < user < project < environment < flags, and the fleet that they amount to.

pub(crate) mod additions;
mod agents;
mod commands;
mod hooks;
pub(crate) mod import;
pub(crate) mod markdown_agents;
mod models;
mod modules;
mod node;
pub(crate) mod origins;
mod outside;
pub(crate) mod pins;
mod schedules;
pub(crate) mod trust;

use std::{
    collections::BTreeMap,
    env,
    net::SocketAddr,
    num::NonZeroU32,
    path::{Path, PathBuf},
};

use rhizo_schemas::{
    Error, Name,
    fleet::{Access, AgentTable, Allowance, CommandLine, FleetFile, Limits, LimitsTable, McpTable, Source},
};

use crate::typed_files::{is_script, read_source, read_text};

/// One settings file.
pub(crate) struct Layer {
    pub(crate) path: PathBuf,
    pub(crate) source: Source,
    pub(crate) file: FleetFile,
    /// The warning about its first unknown key.
    pub(crate) typo: Option<String>,
}

impl Layer {
    pub(crate) fn read(path: &Path, warnings: &mut Vec<String>) -> Result<Self, Error> {
        let source = read_source(path)?;
        let parsed = source.parse::<FleetFile>()?;
        let typo = parsed.warnings.first().cloned();
        warnings.extend(parsed.warnings);
        Ok(Self { path: path.to_owned(), source, file: parsed.value, typo })
    }

    /// One agent, for `--model` where there is no other.
    pub(crate) fn assistant(workspace: &Path) -> Result<Self, Error> {
        let source = Source::new("--model", "[agents.assistant]");
        Ok(Self { path: workspace.join("rhizo.toml"), file: source.parse::<FleetFile>()?.value, source, typo: None })
    }

    /// Stands for the user's settings in a simulation, where an agent that relies on them still needs a model.
    pub(crate) fn for_simulation(workspace: &Path) -> Result<Self, Error> {
        let text = "model = 'stand-in'\n[models.stand-in]\napi = 'openai-chat'\nname = 'stand-in'\n\
                    base_url = 'http://localhost'\nprice = { input = 0, output = 0 }";
        let source = Source::new("the simulation", text);
        Ok(Self { path: workspace.join("rhizo.toml"), file: source.parse::<FleetFile>()?.value, source, typo: None })
    }

    /// A path in this file, from the file's folder.
    pub(crate) fn beside(&self, path: &str) -> PathBuf {
        self.path.parent().unwrap_or(Path::new(".")).join(path)
    }
}

/// The two layers above the files.
#[derive(Default)]
pub(crate) struct Overrides {
    pub(crate) entry: Option<String>,
    /// A table under `models`, or `provider/name`, for every agent that has a model.
    pub(crate) model: Option<String>,
    /// Each layer's limits, lowest first.
    pub(crate) limits: Vec<LimitsTable>,
    /// For every agent.
    pub(crate) grants: BTreeMap<String, Access>,
}

impl Overrides {
    /// Reads `RHIZO_ENTRY`, `RHIZO_MODEL` and `RHIZO_LIMITS_*`.
    pub(crate) fn from_environment() -> Result<Self, Error> {
        let set = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let mut overrides = Self { entry: set("RHIZO_ENTRY"), model: set("RHIZO_MODEL"), ..Self::default() };
        for (name, value) in
            env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        {
            let Some(key) = name.strip_prefix("RHIZO_LIMITS_").filter(|_| !value.is_empty()) else { continue };
            // Going through TOML gives each variable the checks and the messages of the file.
            let is_number = value.trim().replace('_', "").parse::<f64>().is_ok();
            let value = if is_number { value } else { serde_json::Value::from(value).to_string() };
            let text = format!(
                "limits.{} = {value}",
                key.to_lowercase().replacen("pass_", "pass.", 1).replacen("mesh_", "mesh.", 1)
            );
            overrides.limits.push(Source::new(format!("${name}"), &text).parse::<FleetFile>()?.value.limits);
        }
        Ok(overrides)
    }
}

pub(crate) struct Settings {
    pub(crate) user: Option<Layer>,
    pub(crate) project: Option<Layer>,
    /// A layer for each of the project's Markdown agents, with that agent alone.
    pub(crate) markdown: Vec<Layer>,
    /// The servers of the project's `.mcp.json`.
    pub(crate) imported: BTreeMap<Name, McpTable>,
    /// The project's AGENTS.md, or empty text. It is `None` if the project's own settings are ignored.
    pub(crate) instructions: Option<String>,
    pub(crate) additions: additions::Additions,
    pub(crate) overrides: Overrides,
    /// The project's state folder.
    pub(crate) state: PathBuf,
    /// The binary through which outside agents reach the fleet.
    pub(crate) rhizo_command: Option<PathBuf>,
}

/// The requests that the HTTP API takes in a second, unless `rate` says otherwise.
pub(crate) const DEFAULT_API_RATE: u32 = 200;

/// The `[api]` table in force.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ApiSettings {
    pub(crate) address: SocketAddr,
    pub(crate) rate: u32,
}

impl Settings {
    /// The files, highest first.
    fn layers(&self) -> impl DoubleEndedIterator<Item = &Layer> {
        self.project.iter().chain(&self.user)
    }

    fn is_project(&self, layer: &Layer) -> bool {
        self.project.as_ref().is_some_and(|project| std::ptr::eq(project, layer))
    }

    /// The limits before the project has had its say.
    fn user_limits(&self) -> Limits {
        self.user.as_ref().map_or(Limits::default(), |user| user.file.limits.over(Limits::default()))
    }

    pub(crate) fn limits(&self) -> Limits {
        let tables = self.project.iter().map(|project| &project.file.limits).chain(&self.overrides.limits);
        tables.fold(self.user_limits(), |limits, table| table.over(limits))
    }

    /// The warning about the first unknown key of any file.
    pub(crate) fn first_typo(&self) -> Option<&String> {
        self.layers().find_map(|layer| layer.typo.as_ref())
    }

    pub(crate) fn prune_after(&self) -> Option<std::time::Duration> {
        self.layers().find_map(|layer| layer.file.prune_after).map(|span| span.0)
    }

    /// A table replaces its namesake whole. Merging would let a project steer an agent that has the user's grants.
    fn agents(&self) -> impl Iterator<Item = (&Name, &AgentTable, &Layer)> {
        let is_replaced = |name: &Name, layer: &Layer| {
            self.project
                .as_ref()
                .is_some_and(|project| !std::ptr::eq(project, layer) && project.file.agents.contains_key(name))
        };
        let all = self
            .layers()
            .chain(&self.markdown)
            .flat_map(|layer| layer.file.agents.iter().map(move |(name, table)| (name, table, layer)));
        all.filter(move |(name, _, layer)| !is_replaced(name, layer))
    }

    /// The mesh's, and each agent's under its name.
    pub(crate) fn allowances(&self) -> Vec<(Option<String>, Allowance)> {
        let of_agents = self.agents().map(|(name, table, _)| (Some(name.to_string()), table.limits.allowance()));
        [(None, self.limits().mesh)].into_iter().chain(of_agents).collect()
    }

    /// Where the service's HTTP API listens, if it has one.
    pub(crate) fn api(&self) -> Result<Option<ApiSettings>, Error> {
        let Some((listen, layer)) = self.layers().find_map(|layer| Some((layer.file.api.listen.as_ref()?, layer)))
        else {
            return Ok(None);
        };
        let address = listen.address().map_err(|problem| layer.source.error(&["api", "listen"], problem))?;
        let rate = self.layers().find_map(|layer| layer.file.api.rate);
        Ok(Some(ApiSettings { address, rate: rate.map_or(DEFAULT_API_RATE, NonZeroU32::get) }))
    }

    /// Each agent's name and description.
    pub(crate) fn members(&self) -> impl Iterator<Item = (&str, &str)> {
        self.agents().map(|(name, table, _)| (name.as_str(), table.description.as_deref().unwrap_or_default()))
    }

    pub(crate) fn agent_tables(&self) -> impl Iterator<Item = (&str, &AgentTable)> {
        self.agents().map(|(name, table, _)| (name.as_str(), table))
    }

    /// The agents whose tables grant a module.
    pub(crate) fn agents_granted<'a>(&'a self, module: &'a str) -> impl Iterator<Item = &'a str> {
        let is_granted = move |table: &AgentTable| {
            self.overrides.grants.get(module).or(table.tools.get(module)) > Some(&Access::None)
        };
        self.agent_tables().filter(move |(_, table)| is_granted(table)).map(|(name, _)| name)
    }

    pub(crate) fn scripts(&self) -> impl Iterator<Item = PathBuf> {
        self.agents().filter_map(|(_, table, layer)| Some(layer.beside(table.script.as_ref()?)))
    }

    pub(crate) fn setup_of(&self, agent: &str) -> Vec<String> {
        let table = self.agents().find(|(name, ..)| name.as_str() == agent).map(|(_, table, _)| table);
        table.and_then(|table| table.setup.as_ref()).map(CommandLine::words).unwrap_or_default()
    }

    pub(crate) fn has_model_agent(&self) -> bool {
        self.agents().any(|(_, table, _)| !self.models_of(table).is_empty())
    }

    /// Lets `--model`, or the default model, work where no file has an agent.
    pub(crate) fn provide_assistant(&mut self, workspace: &Path) -> Result<(), Error> {
        // A node of a mesh may be meant to have no agents.
        let takes_default = self.default_model().is_some() && self.layers().all(|layer| layer.file.node.is_none());
        if (self.overrides.model.is_some() || takes_default) && self.layers().all(|layer| layer.file.agents.is_empty())
        {
            self.markdown.retain(|layer| !layer.file.agents.contains_key("assistant"));
            let assistant = Layer::assistant(workspace)?;
            match &mut self.user {
                Some(user) => user.file.agents = assistant.file.agents,
                none => *none = Some(assistant),
            }
        }
        Ok(())
    }

    /// Who gets a task, if there is anyone.
    pub(crate) fn entry(&self) -> Option<String> {
        let of_file =
            |layer: &Layer| layer.file.entry.as_ref().or(layer.file.agents.keys().next()).map(Name::to_string);
        let named = self
            .layers()
            .find_map(|layer| layer.file.entry.as_ref())
            .filter(|name| self.agents().any(|agent| agent.0 == *name));
        self.overrides.entry.clone().or(named.map(Name::to_string)).or_else(|| self.layers().find_map(of_file))
    }
}
