//! A project's file gains nothing beyond the defaults until the user has seen it and said so.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use rhizo_schemas::{
    Name,
    fleet::{
        Access, AgentTable, Backend, DEFAULT_GRANTS, HookTable, HttpTable, McpTable, ModelTable, SandboxTable,
        ScheduleTable,
    },
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Layer, Settings, commands, hooks, import, is_script, models};
use crate::{Sandbox, disk::real_path, tools::shell::sandbox::meter::default_memory};

const SPENDS: &str = "spends with your key";
const RAISES: &str = "raises a limit";

/// One setting that needs trust.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Claim {
    /// The setting's dotted key.
    pub key: String,
    /// The value that is trusted, or for a file its hash.
    pub value: String,
    /// What the setting does, as in "opens the network".
    pub effect: &'static str,
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = {} ({})", self.key, self.value, self.effect)
    }
}

/// Collects the claims of one table of the project's file.
struct Table<'a> {
    /// What each key starts with, such as `agents.lead.`.
    prefix: String,
    claims: &'a mut Vec<Claim>,
}

impl<'a> Table<'a> {
    fn new(prefix: impl Into<String>, claims: &'a mut Vec<Claim>) -> Self {
        Self { prefix: prefix.into(), claims }
    }

    fn text(&mut self, key: &str, value: impl fmt::Display, effect: &'static str) {
        self.claims.push(Claim { key: format!("{}{key}", self.prefix), value: value.to_string(), effect });
    }

    /// Claims a value as JSON, unless it is not set.
    fn json(&mut self, key: &str, value: impl Serialize, effect: &'static str) {
        let value = json!(value);
        if !value.is_null() {
            self.text(key, value, effect);
        }
    }

    fn list(&mut self, key: &str, items: &[String], effect: &'static str) {
        if !items.is_empty() {
            self.json(key, items, effect);
        }
    }

    fn if_set(&mut self, key: &str, value: Option<impl fmt::Display>, effect: &'static str) {
        if let Some(value) = value {
            self.text(key, value, effect);
        }
    }

    /// Claims the content of each of the project's own files that a command names.
    fn files(&mut self, key: &str, files: Vec<PathBuf>, own_folders: &[PathBuf]) {
        for (file, hash) in commands::pinned(files) {
            if let Some(name) = own_folders.iter().find_map(|folder| file.strip_prefix(folder).ok()) {
                self.if_set(&format!("{key}: {}", name.display()), hash, "is named by that command");
            }
        }
    }
}

impl Settings {
    /// The project's settings that need trust.
    pub(crate) fn claims(&self, workspace: &Path) -> Vec<Claim> {
        let mut claims = self.server_claims(workspace);
        for layer in &self.markdown {
            for (name, agent) in &layer.file.agents {
                let mut own = agent.clone();
                // The fleet's own model is the user's choice, or has a claim where it is chosen.
                own.model.take_if(|model| Some(model.as_str()) == self.inherited_model());
                let file = layer.path.strip_prefix(workspace).unwrap_or(&layer.path).display();
                self.agent_claims(&mut Table::new(format!("{file}: {name}."), &mut claims), &own, layer, workspace);
            }
        }
        let Some(project) = &self.project else { return claims };
        let file = &project.file;
        for (name, model) in &file.models {
            model_claims(&mut Table::new(format!("models.{name}."), &mut claims), name, model);
        }
        self.choice_claims(&mut Table::new("", &mut claims), file.model.as_ref(), file.fallback.as_deref());
        for (name, agent) in &file.agents {
            self.agent_claims(&mut Table::new(format!("agents.{name}."), &mut claims), agent, project, workspace);
        }
        sandbox_claims(&mut Table::new("sandbox.", &mut claims), &file.sandbox);
        let mut top = Table::new("", &mut claims);
        for (path, value, _) in project.source.entries() {
            if path[0] == "node" && path[1..] != ["name"] {
                top.text(&path.join("."), value, "opens this node to others");
            } else if path[0] == "api" {
                top.text(&path.join("."), value, "lets whoever has the token steer the fleet over HTTP");
            }
        }
        for (name, schedule) in &file.schedules {
            top.json(&format!("schedules.{name}"), schedule_claim(schedule), "starts work by itself");
        }
        let own_folders = [workspace.to_owned(), real_path(&project.beside(""))];
        for (place, hook) in hooks::entries(project).enumerate() {
            let HookTable { on, operations, command, url, headers, .. } = hook.table;
            let value =
                json!({ "on": on, "operations": operations, "command": command, "url": url, "headers": headers });
            let effect = match command {
                None => "sends events to that endpoint",
                Some(_) if on.notifies() => "runs a command with all of your rights",
                Some(_) => "runs a command in tasks' sandboxes",
            };
            let key = format!("hooks.{place}");
            top.json(&key, without_unset(value), effect);
            top.files(&key, hook.named_files(workspace), &own_folders);
        }
        let HttpTable { allow, timeout, max_size } = &file.http;
        top.json("http.allow", allow, "opens the network");
        top.if_set("http.timeout", *timeout, "sets a limit of the network");
        top.if_set("http.max_size", *max_size, "sets a limit of the network");
        for (key, value) in file.limits.raised(self.user_limits()) {
            top.text(&format!("limits.{key}"), value, RAISES);
        }
        top.if_set("prune_after", file.prune_after, "deletes the record of finished tasks");
        claims
    }

    /// A table of the project's has claims of its own, and the user has chosen each whole table of theirs.
    fn spends_key(&self, model: &str) -> bool {
        for layer in self.layers() {
            if let Some(table) = layer.file.models.get(model) {
                return !self.is_project(layer) && models::base_of(model, table).is_some_and(models::spends_key);
            }
        }
        models::spends_key(model)
    }

    /// The choice of a model and its fallbacks.
    fn choice_claims(&self, table: &mut Table<'_>, model: Option<&String>, fallback: Option<&[String]>) {
        if model.is_some_and(|model| self.spends_key(model)) {
            table.json("model", model, SPENDS);
        }
        if fallback.unwrap_or_default().iter().any(|model| self.spends_key(model)) {
            table.json("fallback", fallback, SPENDS);
        }
    }

    fn agent_claims(&self, table: &mut Table<'_>, agent: &AgentTable, project: &Layer, workspace: &Path) {
        let own_folders = [workspace.to_owned(), real_path(&project.beside(""))];
        table.list("delegates_to", &self.users_agents_reached_by(agent), "uses agents of your own settings");
        for (module, &access) in &agent.tools {
            let default = DEFAULT_GRANTS.iter().find(|grant| grant.0 == module).map_or(Access::None, |grant| grant.1);
            if access > default {
                table.json(&format!("tools.{module}"), access, "grants more than the default");
            }
        }
        if agent.acp.is_some() {
            table.json("model", &agent.model, "chooses what that program spends");
        } else {
            self.choice_claims(table, agent.model.as_ref(), agent.fallback.as_deref());
        }
        table.json("acp", &agent.acp, "starts a program with all of your rights");
        table.files("acp", commands::of_acp(agent, project), &own_folders);
        table.json("mode", &agent.mode, "says what that program may do without asking");
        table.json("pass_env", &agent.pass_env, "names a secret");
        if let Some(estimate) = agent.estimate {
            let value = json!({ "tokens": estimate.tokens, "cost_usd": estimate.cost_usd.map(|dollars| dollars.0) });
            table.json("estimate", value, "sets what counts against a budget");
        }
        table.json("setup", &agent.setup, "runs a command with all of your rights");
        table.files("setup", commands::of_setup(agent, workspace), &own_folders);
        if agent.remote == Some(true) {
            table.json("remote", true, "opens an agent to other nodes");
        }
        if let Some(script) = &agent.script {
            let script = real_path(&project.beside(script));
            if !is_script(&script) || !own_folders.iter().any(|folder| script.starts_with(folder)) {
                table.json("script", script.to_string_lossy(), "reads a file that is not the project's JavaScript");
            }
        }
        for (key, value) in agent.limits.table().raised(self.user_limits()) {
            table.text(&format!("limits.{key}"), value, RAISES);
        }
    }

    /// The agents of the user's own settings that one of the project's may delegate to.
    fn users_agents_reached_by(&self, agent: &AgentTable) -> Vec<String> {
        let is_reached =
            |to: &&Name| agent.delegates_to.as_ref().is_none_or(|all| all.iter().any(|it| it == to.as_str()));
        let is_users = |layer: &Layer| self.user.as_ref().is_some_and(|user| std::ptr::eq(user, layer));
        let of_user = self.agents().filter(|(.., layer)| is_users(layer)).map(|(name, ..)| name);
        of_user.filter(is_reached).map(Name::to_string).collect()
    }

    /// Each of the project's MCP servers as a whole, so that dropping a label asks again, and the files that it names.
    fn server_claims(&self, workspace: &Path) -> Vec<Claim> {
        let own_folders = self.project.iter().map(|project| real_path(&project.beside(""))).chain([workspace.into()]);
        let own_folders: Vec<PathBuf> = own_folders.collect();
        let mut claims = Vec::new();
        let mut top = Table::new("", &mut claims);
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
            value["oauth"] = json!(server.table.oauth);
            top.json(
                &key,
                without_unset(value),
                if command.is_some() { "starts a program" } else { "names an endpoint" },
            );
            top.files(&key, server.named_files(), &own_folders);
        }
        claims
    }
}

fn without_unset(mut table: Value) -> Value {
    let unset = [json!(null), json!(false), json!([]), json!({})];
    if let Some(keys) = table.as_object_mut() {
        keys.retain(|_, value| !unset.contains(value));
    }
    table
}

fn schedule_claim(schedule: &ScheduleTable) -> Value {
    let ScheduleTable { cron, timezone, every, to, input, timeout, cost_usd, overlap, catch_up: _ } = schedule;
    without_unset(json!({
        "cron": cron, "timezone": timezone, "every": every.map(|span| span.to_string()), "to": to, "input": input,
        "timeout": timeout.map(|span| span.to_string()), "cost_usd": cost_usd.map(|dollars| dollars.0), "overlap": overlap,
    }))
}

fn sandbox_claims(table: &mut Table<'_>, own: &SandboxTable) {
    let usual = Sandbox::default();
    table.json("backend", own.backend.filter(|backend| *backend != Backend::Bubblewrap), "may weaken the sandbox");
    if own.allow_unprotected == Some(true) {
        table.json("allow_unprotected", true, "weakens the sandbox");
    }
    if own.network == Some(true) {
        table.json("network", true, "opens the network");
    }
    table.list("hosts", &own.hosts, "opens the network");
    table.list("read", &own.read, "lets agents read secrets");
    table.list("write", &own.write, "opens the sandbox");
    table.list("pass_env", &own.pass_env, "names a secret");
    table.list("git_urls", &own.git_urls, "widens saved rules");
    table.if_set("timeout", own.timeout.filter(|span| span.0 > usual.timeout), RAISES);
    table.if_set("cpu", own.cpu.filter(|span| span.0 > usual.cpu), RAISES);
    table.if_set("memory", own.memory.filter(|size| size.0 > default_memory()), RAISES);
    table.if_set("processes", own.processes.filter(|most| most.get() > usual.processes), RAISES);
    table.if_set("temp_space", own.temp_space.filter(|size| size.0 > usual.temp_space), RAISES);
}

fn model_claims(table: &mut Table<'_>, name: &str, model: &ModelTable) {
    let base = models::base_of(name, model);
    let has_key = base.is_some_and(models::spends_key);
    if let Some(base) = base {
        let shown = model.name.as_ref().map_or(base.into(), |name| format!("{base}, as {name}"));
        table.json("model", shown, if has_key { SPENDS } else { "names a model" });
    }
    table.json(
        "base_url",
        &model.base_url,
        if has_key { "sends your key to that endpoint" } else { "names an endpoint" },
    );
    if let Some(price) = model.price {
        let rates = [Some(price.input), Some(price.output), price.cache_read, price.cache_write, price.cache_write_1h];
        let kinds = ["in", "out", "cache read", "cache write", "cache write for an hour"];
        let shown: Vec<_> =
            rates.iter().zip(kinds).filter_map(|(rate, kind)| Some(format!("{} {kind}", (*rate)?))).collect();
        table.text("price", shown.join(", "), "sets what counts against a budget");
    }
    table.json("api_key_env", &model.api_key_env, "names a secret");
    if !model.headers.is_empty() {
        table.json("headers", &model.headers, "adds headers, which may name secrets");
    }
    if !model.body.is_empty() {
        table.json("body", &model.body, "changes each request, and so what it may cost");
    }
}
