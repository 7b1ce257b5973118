//! Turns the settings into a fleet, so that whatever is wrong with it gets a file and a line.

use std::{path::Path, sync::Arc};

use rhizo_actors::{Agent, Flaw, Fleet, assembly};
use rhizo_ledger::rules::authority::relative_path;
use rhizo_schemas::{
    Error, ErrorCode, Name,
    fleet::{Access, AgentTable, BUILT_IN_MODULES, SandboxTable},
    text::suggest,
};

use super::{Layer, Settings, read_text};
use crate::tools::{hosts::Policy, shell::HOSTS_SETTING};

impl Settings {
    /// Checks everything and builds the fleet. It starts nothing and writes nothing.
    pub(crate) fn fleet(&self, workspace: &Path) -> Result<Fleet, Error> {
        self.add_hooks(self.fleet_over(Fleet::new(), workspace)?, workspace)
    }

    /// The settings' agents and servers, added to a fleet that already has tools.
    pub(crate) fn fleet_over(&self, tools: Fleet, workspace: &Path) -> Result<Fleet, Error> {
        self.check_references(workspace)?;
        let _ = self.http()?;
        let mut fleet = self
            .add_servers(tools, workspace)?
            .limits(|limits| *limits = self.limits())
            .instructions(self.instructions.clone().unwrap_or_default());
        fleet = assembly::in_mesh(fleet, self.is_in_mesh());
        for (name, table, layer) in self.agents() {
            fleet = fleet.agent(self.agent(name, table, layer, workspace)?);
        }
        let fleet = self.add_schedules(self.add_extensions(fleet))?;
        assembly::check(&fleet, true).map_err(|flaw| self.place(flaw))?;
        for (name, table, layer) in self.agents() {
            if let Some(folder) = table.folder.as_ref().filter(|folder| !workspace.join(folder).is_dir()) {
                let message = format!("there is no folder `{folder}` in {}", workspace.display());
                return Err(layer.source.error(&["agents", name.as_str(), "folder"], message));
            }
        }
        Ok(fleet)
    }

    fn check_references(&self, workspace: &Path) -> Result<(), Error> {
        let invalid = |message| Err(Error::new(ErrorCode::InvalidConfig, message));
        let modules: Vec<&str> =
            BUILT_IN_MODULES.into_iter().chain(self.servers(workspace).into_keys().map(Name::as_str)).collect();
        if let Some(module) = self.overrides.grants.keys().find(|module| !modules.contains(&module.as_str())) {
            return invalid(format!("--allow: there is no module `{module}`; {}", suggest(module, modules)));
        }
        if let Some(Err(problem)) = self.overrides.model.as_ref().map(|name| self.model(name)) {
            return invalid(format!("--model: {problem}"));
        }
        if let Some(project) = &self.project
            && let Some(entry) =
                project.file.entry.as_ref().filter(|entry| self.agents().all(|agent| agent.0 != *entry))
        {
            let advice = suggest(entry.as_str(), self.agents().map(|agent| agent.0.as_str()));
            return Err(project.source.error(&["entry"], format!("no agent is named `{entry}`; {advice}")));
        }
        for layer in self.layers() {
            if let Some(Err(problem)) = layer.file.model.as_ref().map(|name| self.model(name)) {
                return Err(layer.source.error(&["model"], problem));
            }
            if let Some(problem) = layer.file.fallback.iter().flatten().find_map(|name| self.model(name).err()) {
                return Err(layer.source.error(&["fallback"], problem));
            }
            for name in layer.file.models.keys() {
                if let Ok(named) = self.model(name) {
                    let _ = named.build()?;
                }
            }
            let SandboxTable { hosts, read, write, pass_env, git_urls, .. } = &layer.file.sandbox;
            Policy::parse(hosts, HOSTS_SETTING)
                .map_err(|problem| layer.source.error(&["sandbox", "hosts"], problem))?;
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

    fn agent(&self, name: &Name, table: &AgentTable, layer: &Layer, workspace: &Path) -> Result<Agent, Error> {
        let name = name.as_str();
        let error = |keys: &[&str], message: String| layer.source.error(&[&["agents", name], keys].concat(), message);
        let of_acp = [
            ("mode", table.mode.is_some()),
            ("pass_env", table.pass_env.is_some()),
            ("idle_timeout", table.idle_timeout.is_some()),
            ("estimate", table.estimate.is_some()),
        ];
        if let Some((key, _)) = of_acp.into_iter().find(|(_, is_set)| *is_set && table.acp.is_none()) {
            return Err(error(&[key], "it is only for an agent with `acp`".into()));
        }
        let models = self.models_of(table);
        if models.is_empty() && table.fallback.is_some() {
            return Err(error(&["fallback"], "it is only for an agent with a `model`".into()));
        }
        let mut agent = match (models.split_first(), &table.script) {
            (None, None) if table.acp.is_some() => self.outside_agent(name, table, layer, workspace)?,
            _ if table.acp.is_some() => {
                return Err(error(&["acp"], "an agent has `acp` or a `script`, not both".into()));
            }
            (None, Some(script)) => {
                let source = read_text(&layer.beside(script))
                    .map_err(|problem| error(&["script"], format!("`{script}`: {problem}")))?;
                Agent::script(name, Arc::from(source))
            }
            (Some((first, fallback)), None) => {
                let build = |model, key| self.model(model).map_err(|problem| error(&[key], problem))?.build();
                let mut agent = Agent::model(name, build(first, "model")?);
                for model in fallback {
                    agent = agent.fallback(build(model, "fallback")?);
                }
                agent
            }
            (Some(_), Some(_)) => {
                return Err(error(&["script"], "an agent has a `model` or a `script`, not both".into()));
            }
            (None, None) => {
                let advice = "give it a `model` or a `script`, or name an outside agent in `acp`. \
                              A `model` at the top of your config.toml serves every agent that has none";
                return Err(error(&[], advice.into()));
            }
        };
        let has_skills = table.script.is_none()
            && self.overrides.grants.get("skills").or(table.tools.get("skills")) != Some(&Access::None);
        let skills = if has_skills { self.additions.skills.prompt(name) } else { String::new() };
        agent = agent
            .description(table.description.clone().unwrap_or_default())
            .instructions(table.instructions.clone().unwrap_or_default() + &skills)
            .expose(table.expose.unwrap_or_default())
            .workspace(table.workspace.unwrap_or_default())
            .setup(self.setup_of(name));
        agent = assembly::with_limits(agent, table.limits.clone());
        for (module, access) in
            table.tools.iter().chain(&self.overrides.grants).filter(|(module, _)| !self.is_dormant(module))
        {
            agent = agent.grant(module, *access);
        }
        agent = table.reasoning.into_iter().fold(agent, Agent::reasoning);
        agent = table.cache.into_iter().fold(agent, Agent::cache);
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
    fn place(&self, mut flaw: Flaw) -> Error {
        if let [_, name, key] = &flaw.path[..]
            && (key == "model" || key == "fallback")
            && let Some((_, table, _)) = self.agents().find(|agent| agent.0.as_str() == name)
            && let Some(advice) = self.price_advice(table)
        {
            flaw.message += &format!(". {advice}");
        }
        let mut path: Vec<&str> = flaw.path.iter().map(String::as_str).collect();
        let layer = match path[..] {
            ["modules", id] => {
                path[0] = "mcp";
                self.layers().find(|layer| layer.file.mcp.contains_key(id))
            }
            ["schedules", name, ..] => self.layers().find(|layer| layer.file.schedules.contains_key(name)),
            ["agents", name, ..] => {
                self.layers().chain(&self.markdown).find(|layer| layer.file.agents.contains_key(name))
            }
            _ => self.layers().find(|layer| layer.file.limits.over(Default::default()).flaw().is_some()),
        };
        layer.map(|layer| layer.source.error(&path, &flaw.message)).unwrap_or_else(|| flaw.into())
    }
}
