//! Turns the settings of MCP servers, `http` and the sandbox into modules.

use std::{
    collections::BTreeMap,
    env,
    path::{Path, PathBuf},
    sync::Arc,
};

use rhizo_actors::Fleet;
use rhizo_schemas::{
    Error, Name,
    fleet::{HttpTable, McpTable},
};

use super::{Layer, Settings, commands, import, markdown_agents};
use crate::{
    HttpAccess, McpServer, Sandbox, disk::real_path, extensions::install_tool, mesh::BuiltInOptions,
    typed_files::content_hash,
};

/// An MCP server in force.
pub(crate) struct Server<'a> {
    pub(crate) table: McpTable,
    /// The file with its table, which may only add labels to an imported server.
    pub(super) layer: Option<&'a Layer>,
    /// Whether its command or URL comes from `.mcp.json`.
    pub(super) is_imported: bool,
    /// Where its relative paths start.
    folder: PathBuf,
}

impl Server<'_> {
    /// Its table with the variables of an imported one filled in, and the secrets that those gave.
    pub(crate) fn expanded(&self) -> Result<(McpTable, Vec<String>), String> {
        let mut table = self.table.clone();
        let mut secrets = Vec::new();
        if self.is_imported {
            let words = table.command.iter_mut().flatten().chain(&mut table.cwd).chain(&mut table.url);
            for text in words.chain(table.env.values_mut()).chain(table.headers.values_mut()) {
                *text = import::expand(text, Some(&self.folder), &mut secrets)?;
            }
        }
        Ok((table, secrets))
    }

    /// The real paths of the files that its command names, or may name once they exist.
    pub(super) fn named_files(&self) -> Vec<PathBuf> {
        let Ok((table, _)) = self.expanded() else { return Vec::new() };
        let cwd = self.folder.join(table.cwd.unwrap_or_default());
        commands::named_files(&table.command.unwrap_or_default(), &self.folder, &cwd)
    }

    fn build(&self, id: &str, state: &Path) -> Result<McpServer, String> {
        let (table, secrets) = self.expanded()?;
        let mut server = match table.command.as_deref() {
            Some([program, arguments @ ..]) => {
                let program = if program.contains('/') { self.folder.join(program) } else { program.into() };
                McpServer::command(id, [program].into_iter().chain(arguments.iter().map(PathBuf::from)))
                    .cwd(self.folder.join(table.cwd.unwrap_or_default()))
            }
            _ => McpServer::url(id, table.url.unwrap_or_default().trim()).with_login_in(state),
        };
        server.secrets.extend(secrets);
        server = table.pass_env.iter().fold(server, |server, name| server.pass_env(name));
        server = table.env.iter().fold(server, |server, (name, value)| server.env(name, value));
        server = table.headers.iter().fold(server, |server, (name, value)| server.header(name, value));
        if let Some(variable) = &table.bearer_token_env {
            let token = env::var(variable).ok().filter(|token| !token.trim().is_empty());
            let unset = || format!("the environment variable {variable} is not set; put the server's token in it");
            server = server.bearer_token(token.ok_or_else(unset)?.trim());
        }
        server = table.timeout.into_iter().fold(server, |server, timeout| server.timeout(timeout.0));
        server = table.allow.into_iter().fold(server, McpServer::allow);
        server = server.read_only(table.read).replay_safe(table.replay_safe).confirm(table.confirm);
        Ok(if table.trust_hints { server.trust_hints() } else { server })
    }

    /// The key of its table that is wrong, and why.
    fn flaw(&self) -> Option<(&'static str, &'static str)> {
        let McpTable { command, cwd, env, pass_env, url, bearer_token_env, headers, .. } = &self.table;
        let is_web =
            |url: &String| reqwest::Url::parse(url.trim()).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
        let is_variable = |name: &String| !name.is_empty() && !name.contains(['=', '\0']);
        Some(match (command, url) {
            (None, None) | (Some(_), Some(_)) => ("command", "give the server either a `command` or a `url`"),
            _ if !env.keys().chain(pass_env).chain(bearer_token_env).all(is_variable) => {
                ("env", "a variable's name cannot be empty or hold `=`")
            }
            _ if self.is_imported => return None,
            (Some(argv), _) if argv.first().is_none_or(String::is_empty) => ("command", "it must start with a program"),
            (Some(_), _) if bearer_token_env.is_some() || !headers.is_empty() => {
                ("command", "`bearer_token_env` and `headers` are only for a `url`")
            }
            (Some(_), _) if cwd.as_ref().is_some_and(|cwd| !self.folder.join(cwd).is_dir()) => {
                ("cwd", "there is no such folder")
            }
            (_, Some(url)) if !is_web(url) => ("url", "it must be an http or https URL"),
            (_, Some(_)) if cwd.is_some() || !env.is_empty() || !pass_env.is_empty() => {
                ("url", "`cwd`, `env` and `pass_env` are only for a `command`")
            }
            _ => return None,
        })
    }
}

impl Settings {
    /// A table replaces its namesake whole, except that the project's, without a command or URL, labels an imported server.
    pub(crate) fn servers(&self, workspace: &Path) -> BTreeMap<&Name, Server<'_>> {
        let imported = |table, layer| Server { table, layer, is_imported: true, folder: workspace.into() };
        let mut servers: BTreeMap<_, _> =
            self.imported.iter().map(|(id, table)| (id, imported(table.clone(), None))).collect();
        for layer in self.layers().rev() {
            for (id, table) in &layer.file.mcp {
                let is_labels = table.command.is_none() && table.url.is_none() && self.is_project(layer);
                let server = match self.imported.get(id).filter(|_| is_labels).cloned() {
                    Some(McpTable { description, command, cwd, mut env, url, mut headers, .. }) => {
                        let own = table.clone();
                        env.extend(own.env.clone());
                        headers.extend(own.headers.clone());
                        let description = own.description.clone().or(description);
                        let cwd = own.cwd.clone().or(cwd);
                        imported(McpTable { description, command, cwd, env, url, headers, ..own }, Some(layer))
                    }
                    None => Server {
                        table: table.clone(),
                        layer: Some(layer),
                        is_imported: false,
                        folder: real_path(&layer.beside("")),
                    },
                };
                servers.insert(id, server);
            }
        }
        servers
    }

    /// A variable that is not set matters only once the server is needed.
    pub(crate) fn built_server(&self, id: &str, server: &Server<'_>) -> McpServer {
        server.build(id, &self.state).unwrap_or_else(|reason| McpServer::unusable(id, reason))
    }

    /// A hint for each of the project's servers that no agent could use.
    pub(crate) fn ungranted_servers(&self) -> Vec<String> {
        let Some(entry) = self.entry() else { return Vec::new() };
        let mut hints = Vec::new();
        for (id, server) in self.servers(Path::new("")) {
            let is_of_project = server.layer.is_none_or(|layer| self.is_project(layer));
            let is_named = self.agent_tables().any(|(_, table)| table.tools.contains_key(id.as_str()));
            if is_of_project && !is_named && !self.overrides.grants.contains_key(id.as_str()) {
                let line = format!("`{id} = \"write\"` to `tools` under [agents.{entry}]");
                hints
                    .push(format!("no agent is granted the MCP server `{id}`. Add {line}, or \"none\" to leave it so"));
            }
        }
        hints
    }

    pub(super) fn add_servers(&self, mut fleet: Fleet, workspace: &Path) -> Result<Fleet, Error> {
        for (id, server) in self.servers(workspace) {
            let id = id.as_str();
            if let Some((layer, (key, problem))) = server.layer.zip(server.flaw()) {
                return Err(layer.source.error(&["mcp", id, key], problem));
            }
            let mut pinned = commands::pinned(server.named_files());
            pinned.retain(|(path, _)| path.starts_with(workspace));
            let mut built = self.built_server(id, &server).description(server.table.description.unwrap_or_default());
            built.check =
                Some(Arc::new(move || match pinned.iter().find(|(path, hash)| content_hash(path).ok() != *hash) {
                    Some((path, _)) => {
                        Err(format!("{} has changed since Rhizo started; start it again to trust that", path.display()))
                    }
                    None => Ok(()),
                }));
            fleet = fleet.module(built);
        }
        Ok(fleet)
    }

    /// What agents can reach of this machine. They must not write `fleet_file`.
    pub(crate) fn built_ins(&self, workspace: &Path, fleet_file: Option<PathBuf>) -> Result<BuiltInOptions, Error> {
        let modules = self.additions.skills.module().into_iter().chain([install_tool::module(workspace)]).collect();
        Ok(BuiltInOptions {
            modules,
            workspace: Some(workspace.into()),
            pinned: self.named_files(workspace),
            of_call_hooks: self.files_of_hooks(workspace, |on| !on.notifies()),
            runs_later: self.files_to_run(workspace).chain(fleet_file).collect(),
            skills: self.additions.skills.folders(),
            gives_instructions: self.instructions.is_some(),
            http: self.http()?,
            sandbox: self.sandbox(),
        })
    }

    /// The files that servers' commands, `acp` and hooks name.
    pub(crate) fn named_files(&self, workspace: &Path) -> Vec<PathBuf> {
        let of_agents = self.agents().flat_map(|(_, table, layer)| commands::of_acp(table, layer));
        self.servers(workspace)
            .values()
            .flat_map(Server::named_files)
            .chain(of_agents)
            .chain(self.files_of_hooks(workspace, |_| true))
            .collect()
    }

    /// These agents' scripts, those of the project's own fleet, which may not be the one in use, and Markdown agents.
    pub(crate) fn files_to_run(&self, workspace: &Path) -> impl Iterator<Item = PathBuf> {
        let mut usual = Vec::new();
        if let Ok(layer) = Layer::read(&workspace.join("rhizo.toml"), &mut Vec::new()) {
            usual.extend(layer.file.agents.values().filter_map(|table| Some(layer.beside(table.script.as_ref()?))));
        }
        usual.push(workspace.join(markdown_agents::FOLDERS[0]));
        self.scripts().chain(usual)
    }

    /// Lists add up. Any other key comes from the highest file that has it.
    fn sandbox(&self) -> Sandbox {
        let mut all = Sandbox::default();
        for own in self.layers().rev().map(|layer| &layer.file.sandbox) {
            all.backend = own.backend.unwrap_or(all.backend);
            all.allow_unprotected = own.allow_unprotected.unwrap_or(all.allow_unprotected);
            all.network = own.network.unwrap_or(all.network);
            all.timeout = own.timeout.map_or(all.timeout, |span| span.0);
            all.cpu = own.cpu.map_or(all.cpu, |span| span.0);
            all.memory = own.memory.map(|size| size.0).or(all.memory);
            all.processes = own.processes.map_or(all.processes, |most| most.get());
            all.temp_space = own.temp_space.map_or(all.temp_space, |size| size.0);
            all.hosts.extend(own.hosts.clone());
            all.read.extend(own.read.iter().map(PathBuf::from));
            all.write.extend(own.write.iter().map(PathBuf::from));
            all.pass_env.extend(own.pass_env.clone());
            all.git_urls.extend(own.git_urls.clone());
        }
        all
    }

    /// Each key comes from the highest file that has it.
    pub(crate) fn http(&self) -> Result<HttpAccess, Error> {
        let of = |table: &HttpTable| {
            let access = HttpAccess::to(table.allow.iter().flatten());
            let access = table.timeout.into_iter().fold(access, |access, timeout| access.timeout(timeout.0));
            table.max_size.into_iter().fold(access, |access, size| access.max_size(size.0))
        };
        let mut all = HttpTable::default();
        for layer in self.layers() {
            let own = &layer.file.http;
            of(own).module().map(drop).map_err(|(key, problem)| layer.source.error(&["http", key], problem))?;
            all = HttpTable {
                allow: all.allow.or(own.allow.clone()),
                timeout: all.timeout.or(own.timeout),
                max_size: all.max_size.or(own.max_size),
            };
        }
        Ok(of(&all))
    }
}
