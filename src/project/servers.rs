//! A project's MCP servers: adding and removing them, trying them, and logging in.

use std::{collections::BTreeMap, fs, path::PathBuf};

use rhizo_schemas::{
    Error, ErrorCode, Name,
    fleet::{Access, McpTable},
    text::suggest,
};
use serde::Serialize;
use serde_json::json;
use toml_edit::{Array, DocumentMut, InlineTable, Item, Table, value};

use super::{Claim, FLEET_FILE, LoadOptions, Needs, Project};
use crate::{
    disk::unusable,
    mcp::login::Login,
    settings::{Overrides, Settings, import},
    typed_files::read_text,
};

/// An MCP server to add to the fleet file. Give it either a `command` or a `url`.
#[derive(Clone, Debug, Default)]
pub struct NewServer {
    /// A program and its arguments.
    pub command: Vec<String>,
    /// A server that speaks streamable HTTP.
    pub url: Option<String>,
    /// Environment variables to pass on to the program.
    pub pass_env: Vec<String>,
    /// The environment variable that holds the token for the URL.
    pub bearer_token_env: Option<String>,
    /// The agents that are granted the server. Default: the entry agent.
    pub agents: Vec<String>,
}

/// An MCP server of a project, and whether it works.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ServerStatus {
    /// The id that grants use.
    pub id: String,
    /// The server's command, or its URL's origin.
    pub place: String,
    /// The agents that are granted the server.
    pub agents: Vec<String>,
    /// How many operations the server has.
    pub operations: usize,
    /// Why the server cannot be used.
    pub problem: Option<String>,
}

fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::InvalidConfig, message)
}

/// MCP servers.
impl Project {
    /// Starts each server, or only the one with this id, and lists its tools.
    pub async fn servers(&self, only: Option<&str>, options: &LoadOptions) -> Result<Vec<ServerStatus>, Error> {
        let settings = self.load(&LoadOptions { needs: Needs::Nothing, ..options.clone() })?.settings;
        let mut statuses = Vec::new();
        for (id, server) in settings.servers(&self.root) {
            let id = id.as_str();
            if only.is_some_and(|only| only != id) {
                continue;
            }
            let counted = settings.built_server(id, &server).count_tools().await;
            let place = match server.table.url.as_deref().map(reqwest::Url::parse) {
                Some(Ok(url)) => url.origin().ascii_serialization(),
                _ => server
                    .table
                    .url
                    .clone()
                    .unwrap_or_else(|| crate::text::quoted(&server.table.command.clone().unwrap_or_default())),
            };
            let agents = settings.agents_granted(id).map(String::from).collect();
            statuses.push(ServerStatus {
                id: id.into(),
                place,
                agents,
                operations: counted.clone().unwrap_or(0),
                problem: counted.err(),
            });
        }
        Ok(statuses)
    }

    /// Adds a server to the fleet file, and grants it. What this writes is trusted, and nothing else is.
    pub fn add_server(&self, id: &str, server: &NewServer) -> Result<(), Error> {
        let name = Name::try_from(id.to_owned()).map_err(invalid)?;
        let before = self.settings(false, Overrides::default())?;
        if before.servers(&self.root).contains_key(&name) {
            return Err(invalid(format!("there is a server `{id}` already; `rhizo mcp remove {id}` removes it")));
        }
        let (path, mut file) = self.editable_fleet()?;
        let own_agents: Vec<String> = file
            .get("agents")
            .and_then(Item::as_table_like)
            .iter()
            .flat_map(|all| all.iter())
            .map(|(name, _)| name.into())
            .collect();
        let mut agents = server.agents.clone();
        if agents.is_empty() {
            agents.extend(before.entry().filter(|entry| own_agents.contains(entry)));
        }
        for agent in &agents {
            if !own_agents.contains(agent) {
                return Err(invalid(format!(
                    "the fleet file has no agent `{agent}`; {}",
                    suggest(agent, own_agents.iter().map(String::as_str))
                )));
            }
            let tools = &mut file["agents"][agent]["tools"];
            if tools.is_none() {
                *tools = value(InlineTable::new());
            }
            tools[id] = value(json!(Access::Write).as_str().unwrap_or_default());
            tools.as_inline_table_mut().into_iter().for_each(InlineTable::fmt);
        }
        let mut servers = Table::new();
        servers.set_implicit(true);
        file.entry("mcp").or_insert(Item::Table(servers))[id] = server.table();
        self.save_fleet(&path, &file, &before)
    }

    /// Removes a server from the fleet file, with its grants and its login.
    pub fn remove_server(&self, id: &str) -> Result<(), Error> {
        let before = self.settings(false, Overrides::default())?;
        let login = self.login_of(&before, id).map(|(login, _)| login);
        let (path, mut file) = self.editable_fleet()?;
        let is_imported = before.imported.keys().any(|known| known.as_str() == id);
        if is_imported || file.get_mut("mcp").and_then(Item::as_table_like_mut).and_then(|all| all.remove(id)).is_none()
        {
            let place = if is_imported {
                format!("it is in {}, so remove it there", import::FILE)
            } else {
                "`rhizo mcp list` lists the servers".into()
            };
            return Err(invalid(format!("the fleet file does not define `{id}`; {place}")));
        }
        for (_, agent) in
            file.get_mut("agents").and_then(Item::as_table_like_mut).into_iter().flat_map(|all| all.iter_mut())
        {
            let Some(agent) = agent.as_table_like_mut() else { continue };
            let Some(tools) = agent.get_mut("tools").and_then(Item::as_table_like_mut) else { continue };
            if tools.remove(id).is_some() {
                tools.fmt();
                if tools.is_empty() {
                    agent.remove("tools");
                }
            }
        }
        self.save_fleet(&path, &file, &before)?;
        login.map_or(Ok(()), |login| login.forget().map(drop))
    }

    /// Logs in to a server with OAuth. A person must open the address that is given to `show`.
    pub async fn log_in(&self, id: &str, options: &LoadOptions, show: impl FnOnce(&str)) -> Result<(), Error> {
        let settings = self.load(&LoadOptions { needs: Needs::Nothing, ..options.clone() })?.settings;
        let (login, table) = self.login_of(&settings, id)?;
        let read = |name: &String| {
            std::env::var(name).map_err(|_| invalid(format!("the environment variable {name} is not set")))
        };
        let secret = table.oauth.client_secret_env.as_ref().map(read).transpose()?;
        login.log_in(&table.oauth, secret, show).await
    }

    /// Forgets a server's login. Returns whether there was one.
    pub fn log_out(&self, id: &str) -> Result<bool, Error> {
        self.login_of(&self.settings(false, Overrides::default())?, id)?.0.forget()
    }

    fn login_of(&self, settings: &Settings, id: &str) -> Result<(Login, McpTable), Error> {
        let servers = settings.servers(&self.root);
        let unknown =
            || invalid(format!("there is no MCP server `{id}`; {}", suggest(id, servers.keys().map(|id| id.as_str()))));
        let (_, server) = servers.iter().find(|(known, _)| known.as_str() == id).ok_or_else(unknown)?;
        let (table, _) = server.expanded().map_err(invalid)?;
        let url = table
            .url
            .as_deref()
            .ok_or_else(|| invalid(format!("`{id}` is a program, and only a server at a URL has a login")))?;
        Ok((Login::of(&self.state, url.trim()), table))
    }

    fn editable_fleet(&self) -> Result<(PathBuf, DocumentMut), Error> {
        let Some(path) = self.fleet_file(false) else { return Ok((self.root.join(FLEET_FILE), DocumentMut::new())) };
        let unreadable = |problem: String| invalid(format!("{}: {problem}", path.display()));
        let file = read_text(&path)
            .map_err(unreadable)?
            .parse()
            .map_err(|error: toml_edit::TomlError| unreadable(error.to_string()))?;
        Ok((path, file))
    }

    /// Writes the file, and trusts what that has changed. A file that would be wrong is put back as it was.
    fn save_fleet(&self, path: &PathBuf, file: &DocumentMut, before: &Settings) -> Result<(), Error> {
        let old_claims: BTreeMap<String, String> =
            before.claims(&self.root).into_iter().map(|claim| (claim.key, claim.value)).collect();
        let old = fs::read(path).ok();
        let has_crlf = old.as_ref().is_some_and(|bytes| bytes.windows(2).any(|pair| pair == b"\r\n"));
        let text = if has_crlf { file.to_string().replace('\n', "\r\n") } else { file.to_string() };
        fs::write(path, text).map_err(|error| unusable(path, error))?;
        let after = self
            .checked_settings()
            .inspect_err(|_| drop(old.map_or_else(|| fs::remove_file(path), |old| fs::write(path, old))))?;
        let mut pins = self.pins()?;
        let mut claims: Vec<Claim> = after.claims(&self.root);
        claims.retain(|claim| pins.holds(claim) || old_claims.get(&claim.key) != Some(&claim.value));
        pins.pin(&claims)
    }
}

impl NewServer {
    fn table(&self) -> Item {
        let mut table = Table::new();
        for (key, words) in [("command", &self.command), ("pass_env", &self.pass_env)] {
            if !words.is_empty() {
                table[key] = value(Array::from_iter(words));
            }
        }
        for (key, text) in [("url", &self.url), ("bearer_token_env", &self.bearer_token_env)] {
            if let Some(text) = text {
                table[key] = value(text);
            }
        }
        Item::Table(table)
    }
}
