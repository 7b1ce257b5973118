//! Turns the settings into a fleet, so that whatever is wrong with it gets a file and a line.

use std::{env, path::Path, sync::Arc};

use async_trait::async_trait;
use rhizo_actors::{
    Agent, Flaw, Fleet,
    ports::{Model, ModelError, ModelRequest, ModelResponse},
    relative_path,
};
use rhizo_schemas::{
    Error, ErrorCode, Name,
    fleet::{AgentTable, BUILT_IN_MODULES, ModelTable, SandboxTable},
    text::suggest,
};

use super::{Layer, Settings, read_text};
use crate::model::OpenAiChat;

/// Stands in for a model whose key is not set, in a command that may never need it.
struct MissingKey(String);

#[async_trait]
impl Model for MissingKey {
    async fn respond(&self, _: &ModelRequest) -> Result<ModelResponse, ModelError> {
        Err(ModelError::permanent(&self.0))
    }
}

impl Settings {
    /// Checks everything and builds the fleet. It starts nothing and writes nothing.
    pub(crate) fn fleet(&self, workspace: &Path) -> Result<Fleet, Error> {
        self.fleet_over(Fleet::new(), workspace)
    }

    /// The same, added to a fleet that already has tools.
    pub(crate) fn fleet_over(&self, tools: Fleet, workspace: &Path) -> Result<Fleet, Error> {
        self.check_references(workspace)?;
        let _ = self.http()?;
        let mut fleet = self.add_servers(tools, workspace)?.limits(|limits| *limits = self.limits());
        for (name, table, layer) in self.agents() {
            fleet = fleet.agent(self.agent(name, table, layer)?);
        }
        fleet.check(true).map_err(|flaw| self.place(flaw))?;
        for (name, table, layer) in self.agents() {
            if let Some(folder) = table.folder.as_ref().filter(|folder| !workspace.join(folder).is_dir()) {
                let message = format!("there is no folder `{folder}` in {}", workspace.display());
                return Err(layer.source.error(&["agents", name.as_str(), "folder"], message));
            }
        }
        Ok(fleet)
    }

    /// Fails if an agent's model needs a key that is not set.
    pub(crate) fn check_keys(&self) -> Result<(), Error> {
        for name in self.agents().filter_map(|(_, table, _)| self.model_name(table)) {
            if let Some((model, layer)) = self.model(name) {
                key(model).map_err(|message| layer.source.error(&["models", name, "api_key_env"], message))?;
            }
        }
        Ok(())
    }

    fn check_references(&self, workspace: &Path) -> Result<(), Error> {
        let invalid = |message| Err(Error::new(ErrorCode::InvalidConfig, message));
        let modules: Vec<&str> =
            BUILT_IN_MODULES.into_iter().chain(self.servers(workspace).into_keys().map(Name::as_str)).collect();
        if let Some(module) = self.overrides.grants.keys().find(|module| !modules.contains(&module.as_str())) {
            return invalid(format!("--allow: there is no module `{module}`; {}", suggest(module, modules)));
        }
        if let Some(name) = self.overrides.model.as_ref().filter(|name| self.model(name).is_none()) {
            return invalid(format!("--model: {}", self.no_model(name)));
        }
        if let Some(project) = &self.project
            && let Some(entry) =
                project.file.entry.as_ref().filter(|entry| self.agents().all(|agent| agent.0 != *entry))
        {
            let advice = suggest(entry.as_str(), self.agents().map(|agent| agent.0.as_str()));
            return Err(project.source.error(&["entry"], format!("no agent is named `{entry}`; {advice}")));
        }
        for layer in self.layers() {
            let SandboxTable { read, write, pass_env, git_urls, .. } = &layer.file.sandbox;
            let is_path = |path: &String| {
                !path.is_empty() && (path.starts_with(['/', '~']) || relative_path(Path::new(path)).is_some())
            };
            for (key, is_valid, rule) in [
                ("read", read.iter().all(is_path), "each must be inside the workspace, or start with / or ~/"),
                ("write", write.iter().all(is_path), "each must be inside the workspace, or start with / or ~/"),
                (
                    "pass_env",
                    pass_env.iter().all(|name| !name.is_empty() && !name.contains(['=', '\0'])),
                    "each must be a variable's name",
                ),
                (
                    "git_urls",
                    git_urls.iter().all(|url| url.trim_end_matches('/').contains([':', '@']) && !url.ends_with("//")),
                    "each must be a URL with its host",
                ),
            ] {
                if !is_valid {
                    return Err(layer.source.error(&["sandbox", key], rule));
                }
            }
        }
        Ok(())
    }

    fn no_model(&self, name: &str) -> String {
        let known = self.layers().flat_map(|layer| layer.file.models.keys()).map(String::as_str);
        format!("there is no table [models.{name}]; {}", suggest(name, known))
    }

    fn model_name<'a>(&'a self, table: &'a AgentTable) -> Option<&'a str> {
        table.model.as_ref().map(|own| self.overrides.model.as_ref().unwrap_or(own).as_str())
    }

    fn agent(&self, name: &Name, table: &AgentTable, layer: &Layer) -> Result<Agent, Error> {
        let name = name.as_str();
        let error = |keys: &[&str], message: String| layer.source.error(&[&["agents", name], keys].concat(), message);
        let mut agent = match (self.model_name(table), &table.script) {
            (None, Some(script)) => {
                let source = read_text(&layer.beside(script))
                    .map_err(|problem| error(&["script"], format!("`{script}`: {problem}")))?;
                Agent::script(name, Arc::from(source))
            }
            (Some(model), None) => {
                let (table, layer) = self.model(model).ok_or_else(|| error(&["model"], self.no_model(model)))?;
                model_agent(name, table)
                    .map_err(|error| layer.source.error(&["models", model, "base_url"], error.message))?
            }
            (Some(_), Some(_)) => {
                return Err(error(&["script"], "an agent has a `model` or a `script`, not both".into()));
            }
            (None, None) => return Err(error(&[], "give it a `model` or a `script`".into())),
        };
        agent = agent
            .description(table.description.clone().unwrap_or_default())
            .instructions(table.instructions.clone().unwrap_or_default())
            .expose(table.expose.unwrap_or_default())
            .limits(table.limits.clone());
        for (module, access) in table.tools.iter().chain(&self.overrides.grants) {
            agent = agent.grant(module, *access);
        }
        if let Some(concurrency) = table.concurrency {
            agent = agent.concurrency(concurrency.get());
        }
        if let Some(folder) = &table.folder {
            agent = agent.folder(folder);
        }
        if let Some(names) = &table.delegates_to {
            agent = agent.delegates_to(names);
        }
        Ok(if table.remote == Some(true) { agent.remote() } else { agent })
    }

    /// Finds the file that a flaw comes from.
    fn place(&self, flaw: Flaw) -> Error {
        let mut path: Vec<&str> = flaw.path.iter().map(String::as_str).collect();
        let layer = match path[..] {
            ["modules", id] => {
                path[0] = "mcp";
                self.layers().find(|layer| layer.file.mcp.contains_key(id))
            }
            ["agents", name, ..] => self.layers().find(|layer| layer.file.agents.contains_key(name)),
            _ => self.layers().find(|layer| layer.file.limits.over(Default::default()).flaw().is_some()),
        };
        layer.map(|layer| layer.source.error(&path, &flaw.message)).unwrap_or_else(|| flaw.into())
    }
}

fn model_agent(name: &str, table: &ModelTable) -> Result<Agent, Error> {
    let model = OpenAiChat::new(&table.base_url, &table.name)?;
    let mut agent = match key(table) {
        Ok(Some(key)) => Agent::model(name, model.api_key(key)),
        Ok(None) => Agent::model(name, model),
        Err(message) => Agent::model(name, MissingKey(message)),
    };
    if let Some(price) = table.price {
        agent = agent.price(price.input.0, price.output.0);
    }
    if table.images {
        agent = agent.image_input();
    }
    Ok(match table.context_window {
        Some(tokens) => agent.context_window(tokens.get()),
        None => agent,
    })
}

fn key(table: &ModelTable) -> Result<Option<String>, String> {
    let read = |variable: &String| {
        let key = env::var(variable).ok().map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
        key.ok_or_else(|| format!("the environment variable {variable} is not set; put the model's key in it"))
    };
    table.api_key_env.as_ref().map(read).transpose()
}
