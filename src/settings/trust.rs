//! A project's file gains nothing beyond the defaults until the user has seen it and said so.

use std::path::{Path, PathBuf};

use rhizo_schemas::{
    Name,
    fleet::{Access, Backend, Bytes, DEFAULT_GRANTS, HttpTable, McpTable, ModelTable, Span},
};
use serde::Serialize;
use serde_json::json;

use super::{Settings, commands, import, is_script, models};
use crate::{Sandbox, disk::real_path, tools::shell::meter::default_memory};

/// One setting that needs trust.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Claim {
    pub(crate) key: String,
    pub(crate) value: String,
    /// What it does, as in "it grants a write".
    pub(crate) effect: &'static str,
}

impl Settings {
    /// The project's settings that need trust.
    pub(crate) fn claims(&self, workspace: &Path) -> Vec<Claim> {
        let mut claims = self.server_claims(workspace);
        let Some(project) = &self.project else { return claims };
        let mut claim = |key: String, value: String, effect| claims.push(Claim { key, value, effect });
        for (name, model) in &project.file.models {
            for (key, value, effect) in model_claims(name, model) {
                claim(format!("models.{name}.{key}"), value, effect);
            }
        }
        // A table of the project's has claims of its own, and the user has chosen each whole table of theirs.
        let spends_key =
            |name: &&String| match self.layers().find_map(|layer| Some((layer, layer.file.models.get(*name)?))) {
                Some((layer, table)) => {
                    !self.is_project(layer) && models::base_of(name, table).is_some_and(models::spends_key)
                }
                None => models::spends_key(name),
            };
        if let Some(model) = project.file.model.as_ref().filter(spends_key) {
            claim("model".into(), json!(model).to_string(), "spends with your key");
        }
        if project.file.fallback.iter().flatten().any(|model| spends_key(&model)) {
            claim("fallback".into(), json!(project.file.fallback).to_string(), "spends with your key");
        }
        let own_folders = [workspace.to_owned(), real_path(&project.beside(""))];
        let is_own_script = |path: &Path| own_folders.iter().any(|folder| path.starts_with(folder)) && is_script(path);
        let users_agents = self.agents().map(|agent| agent.0).filter(|name| !project.file.agents.contains_key(*name));
        let users_agents: Vec<&str> = users_agents.map(Name::as_str).collect();
        for (name, agent) in &project.file.agents {
            let addresses =
                |to: &&&str| agent.delegates_to.as_ref().is_none_or(|names| names.iter().any(|name| name == **to));
            let reached: Vec<_> = users_agents.iter().filter(addresses).collect();
            if !reached.is_empty() {
                claim(
                    format!("agents.{name}.delegates_to"),
                    json!(reached).to_string(),
                    "uses agents of your own settings",
                );
            }
            for (module, &access) in &agent.tools {
                if access > DEFAULT_GRANTS.iter().find(|grant| grant.0 == module).map_or(Access::None, |grant| grant.1)
                {
                    claim(
                        format!("agents.{name}.tools.{module}"),
                        json!(access).to_string(),
                        "grants more than the default",
                    );
                }
            }
            if let Some(model) = agent.model.as_ref().filter(spends_key) {
                claim(format!("agents.{name}.model"), json!(model).to_string(), "spends with your key");
            }
            if agent.fallback.iter().flatten().any(|model| spends_key(&model)) {
                claim(format!("agents.{name}.fallback"), json!(agent.fallback).to_string(), "spends with your key");
            }
            let estimate = agent
                .estimate
                .map(|it| json!({ "tokens": it.tokens, "cost_usd": it.cost_usd.map(|dollars| dollars.0) }));
            for (key, value, effect, files) in [
                ("acp", json!(agent.acp), "starts a program with all of your rights", commands::of_acp(agent, project)),
                ("mode", json!(agent.mode), "says what that program may do without asking", Vec::new()),
                ("pass_env", json!(agent.pass_env), "names a secret", Vec::new()),
                ("estimate", json!(estimate), "sets what counts against a budget", Vec::new()),
                (
                    "setup",
                    json!(agent.setup),
                    "runs a command with all of your rights",
                    commands::of_setup(agent, workspace),
                ),
            ] {
                Some(value)
                    .filter(|value| !value.is_null())
                    .into_iter()
                    .for_each(|value| claim(format!("agents.{name}.{key}"), value.to_string(), effect));
                for (file, hash) in commands::pinned(files) {
                    if let Some((file, hash)) =
                        own_folders.iter().find_map(|folder| file.strip_prefix(folder).ok()).zip(hash)
                    {
                        claim(format!("agents.{name}.{key}: {}", file.display()), hash, "is named by that command");
                    }
                }
            }
            if agent.remote == Some(true) {
                claim(format!("agents.{name}.remote"), "true".into(), "opens an agent to other nodes");
            }
            if let Some(script) = agent.script.as_ref().map(|script| real_path(&project.beside(script)))
                && !is_own_script(&script)
            {
                claim(
                    format!("agents.{name}.script"),
                    json!(script.to_string_lossy()).to_string(),
                    "reads a file that is not the project's JavaScript",
                );
            }
            for (key, value) in agent.limits.table().raised(self.user_limits()) {
                claim(format!("agents.{name}.limits.{key}"), value, "raises a limit");
            }
        }
        let (own, usual) = (&project.file.sandbox, Sandbox::default());
        let list = |items: &[String]| Some(json!(items).to_string()).filter(|_| !items.is_empty());
        let raised = |span: Option<Span>, usual| span.filter(|span| span.0 > usual).map(|span| span.to_string());
        let larger = |size: Option<Bytes>, usual| size.filter(|size| size.0 > usual).map(|size| size.to_string());
        let processes = own.processes.filter(|most| most.get() > usual.processes);
        let is_weaker = |backend: &Backend| *backend != Backend::Bubblewrap;
        for (key, value, effect) in [
            (
                "backend",
                own.backend.filter(is_weaker).map(|backend| json!(backend).to_string()),
                "may weaken the sandbox",
            ),
            (
                "allow_unprotected",
                own.allow_unprotected.filter(|on| *on).map(|on| on.to_string()),
                "weakens the sandbox",
            ),
            ("network", own.network.filter(|on| *on).map(|on| on.to_string()), "opens the network"),
            ("hosts", list(&own.hosts), "opens the network"),
            ("read", list(&own.read), "lets agents read secrets"),
            ("write", list(&own.write), "opens the sandbox"),
            ("pass_env", list(&own.pass_env), "names a secret"),
            ("git_urls", list(&own.git_urls), "widens saved rules"),
            ("timeout", raised(own.timeout, usual.timeout), "raises a limit"),
            ("cpu", raised(own.cpu, usual.cpu), "raises a limit"),
            ("memory", larger(own.memory, default_memory()), "raises a limit"),
            ("processes", processes.map(|most| most.to_string()), "raises a limit"),
            ("temp_space", larger(own.temp_space, usual.temp_space), "raises a limit"),
        ] {
            value.into_iter().for_each(|value| claim(format!("sandbox.{key}"), value, effect));
        }
        for (path, value, _) in
            project.source.entries().into_iter().filter(|(path, ..)| path[0] == "node" && path[1..] != ["name"])
        {
            claim(path.join("."), value, "opens this node to others");
        }
        let HttpTable { allow, timeout, max_size } = &project.file.http;
        for (key, value, effect) in [
            ("allow", allow.as_ref().map(|hosts| json!(hosts).to_string()), "opens the network"),
            ("timeout", timeout.map(|span| span.to_string()), "sets a limit of the network"),
            ("max_size", max_size.map(|size| size.to_string()), "sets a limit of the network"),
        ] {
            value.into_iter().for_each(|value| claim(format!("http.{key}"), value, effect));
        }
        for (key, value) in project.file.limits.raised(self.user_limits()) {
            claim(format!("limits.{key}"), value, "raises a limit");
        }
        claims
    }

    /// Each of the project's MCP servers as a whole, so that dropping a label asks again, and the files that it names.
    fn server_claims(&self, workspace: &Path) -> Vec<Claim> {
        let own_folders = self.project.iter().map(|project| real_path(&project.beside(""))).chain([workspace.into()]);
        let (own_folders, mut claims): (Vec<PathBuf>, _) = (own_folders.collect(), Vec::new());
        for (id, server) in self.servers(workspace) {
            if server.layer.is_some_and(|layer| !self.is_project(layer)) {
                continue;
            }
            let key = if server.is_imported { format!("{}: {id}", import::FILE) } else { format!("mcp.{id}") };
            let McpTable { command, cwd, env, pass_env, url, bearer_token_env, headers, timeout, .. } = &server.table;
            let McpTable { allow, read, replay_safe, confirm, trust_hints, .. } = &server.table;
            let mut value = json!({
                "command": command, "cwd": cwd, "env": env, "pass_env": pass_env,
                "url": url, "bearer_token_env": bearer_token_env, "headers": headers, "timeout": timeout.map(|span| span.to_string()),
                "allow": allow, "read": read, "replay_safe": replay_safe, "confirm": confirm, "trust_hints": trust_hints,
            });
            let unset = [json!(null), json!(false), json!([]), json!({})];
            value.as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| !unset.contains(value)));
            let effect = if command.is_some() { "starts a program" } else { "names an endpoint" };
            claims.push(Claim { key: key.clone(), value: value.to_string(), effect });
            for (file, hash) in commands::pinned(server.named_files()) {
                if let Some(value) = hash
                    && let Some(name) = own_folders.iter().find_map(|folder| file.strip_prefix(folder).ok())
                {
                    claims.push(Claim {
                        key: format!("{key}: {}", name.display()),
                        value,
                        effect: "is named by that command",
                    });
                }
            }
        }
        claims
    }
}

/// Each key of a model's table that needs trust, with its value and its effect.
fn model_claims(name: &str, table: &ModelTable) -> Vec<(&'static str, String, &'static str)> {
    let mut claims = Vec::new();
    let base = models::base_of(name, table);
    let has_key = base.is_some_and(models::spends_key);
    if let Some(base) = base {
        let model = table.name.as_ref().map_or(base.into(), |name| format!("{base}, as {name}"));
        claims.push((
            "model",
            json!(model).to_string(),
            if has_key { "spends with your key" } else { "names a model" },
        ));
    }
    if let Some(url) = &table.base_url {
        let effect = if has_key { "sends your key to that endpoint" } else { "names an endpoint" };
        claims.push(("base_url", json!(url).to_string(), effect));
    }
    if let Some(price) = table.price {
        let rates = [Some(price.input), Some(price.output), price.cache_read, price.cache_write, price.cache_write_1h];
        let kinds = ["in", "out", "cache read", "cache write", "cache write for an hour"];
        let shown: Vec<_> =
            rates.iter().zip(kinds).filter_map(|(rate, kind)| Some(format!("{} {kind}", (*rate)?))).collect();
        claims.push(("price", shown.join(", "), "sets what counts against a budget"));
    }
    if let Some(variable) = &table.api_key_env {
        claims.push(("api_key_env", json!(variable).to_string(), "names a secret"));
    }
    if !table.headers.is_empty() {
        claims.push(("headers", json!(table.headers).to_string(), "adds headers, which may name secrets"));
    }
    if !table.body.is_empty() {
        claims.push(("body", json!(table.body).to_string(), "changes each request, and so what it may cost"));
    }
    claims
}
