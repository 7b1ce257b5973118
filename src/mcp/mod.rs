//! MCP servers as modules.

pub(crate) mod bounded;
mod connection;
mod elicitation;
mod handler;
#[cfg(feature = "cli")]
pub(crate) mod login;
mod refusal;
mod resources;
mod result;
#[cfg(feature = "cli")]
pub(crate) mod serve;
mod source;
pub(crate) mod streams;

use std::{collections::BTreeMap, ffi::OsString, fmt, path::PathBuf, sync::Arc, time::Duration};

use rhizo_actors::{Module, is_free_global};
use rhizo_schemas::fleet::{BUILT_IN_MODULES, McpTable};

use crate::process::network::{credentials_in, network_variables};

/// An MCP server, for [`Fleet::module`](crate::Fleet::module). It is started when an agent first needs it.
///
/// Scripts call its tools by their own names, as in `tracker["add-label"]({…})`. Unless labelled here, each needs a
/// `write` grant and is never started twice. In each list of tools, `*` stands for all.
///
/// ```
/// use rhizo::{Access, Agent, Fleet, McpServer};
///
/// let tracker = McpServer::command("tracker", ["./tracker-mcp"]).read_only(["list-tickets"]);
/// let triage = Agent::script("triage", "tracker['list-tickets']({})").grant("tracker", Access::Read);
/// let fleet = Fleet::new().module(tracker).agent(triage);
/// ```
#[derive(Clone)]
#[must_use]
pub struct McpServer {
    id: String,
    description: String,
    place: Endpoint,
    cwd: Option<PathBuf>,
    env: BTreeMap<String, OsString>,
    headers: BTreeMap<String, String>,
    pub(crate) secrets: Vec<String>,
    #[cfg(feature = "cli")]
    login: Option<login::Login>,
    timeout: Duration,
    labels: Labels,
    /// Must pass before each start of its program.
    pub(crate) check: Option<Arc<Check>>,
}

type Check = dyn Fn() -> Result<(), String> + Send + Sync;

#[derive(Clone)]
enum Endpoint {
    Command(Vec<OsString>),
    Url(String),
    /// Its settings cannot be completed, for this reason.
    #[cfg(feature = "cli")]
    Nowhere(String),
}

#[derive(Clone, Default)]
struct Labels {
    allow: Option<Vec<String>>,
    read: Vec<String>,
    replay_safe: Vec<String>,
    confirm: Vec<String>,
    trust_hints: bool,
}

pub(crate) fn lists(names: &[String], tool: &str) -> bool {
    names.iter().any(|name| name == tool || name == McpTable::ALL)
}

fn strings(names: impl IntoIterator<Item = impl Into<String>>) -> impl Iterator<Item = String> {
    names.into_iter().map(Into::into)
}

impl McpServer {
    fn at(id: String, place: Endpoint) -> Self {
        Self {
            id,
            description: String::new(),
            place,
            cwd: None,
            env: BTreeMap::new(),
            headers: BTreeMap::new(),
            secrets: Vec::new(),
            #[cfg(feature = "cli")]
            login: None,
            timeout: Duration::from_secs(60),
            labels: Labels::default(),
            check: None,
        }
    }

    /// A program that speaks on its standard input and output. Of the environment it gets little but `PATH`, `HOME`
    /// and the proxy settings.
    pub fn command(id: impl Into<String>, argv: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        let mut server = Self::at(id.into(), Endpoint::Command(argv.into_iter().map(Into::into).collect()));
        for (name, value) in network_variables() {
            server.secrets.extend(credentials_in(&value.to_string_lossy()));
            server.env.insert(name, value);
        }
        server
    }

    /// A server that speaks streamable HTTP.
    pub fn url(id: impl Into<String>, url: impl Into<String>) -> Self {
        Self::at(id.into(), Endpoint::Url(url.into()))
    }

    #[cfg(feature = "cli")]
    pub(crate) fn unusable(id: &str, reason: String) -> Self {
        Self::at(id.into(), Endpoint::Nowhere(reason))
    }

    /// Has a server at a URL use the login that is kept in this state folder.
    #[cfg(feature = "cli")]
    pub(crate) fn with_login_in(mut self, state: &std::path::Path) -> Self {
        if let Endpoint::Url(url) = &self.place {
            self.login = Some(login::Login::of(state, url));
        }
        self
    }

    /// Starts the server only to list its tools.
    #[cfg(feature = "cli")]
    pub(crate) async fn count_tools(self) -> Result<usize, String> {
        use rhizo_actors::ToolSource;

        let secrets = self.secrets.clone();
        let source = source::Source::new(Arc::new(self));
        let listed = source.list().await;
        source.close().await;
        let masked = |reason: String| {
            secrets.iter().filter(|it| !it.is_empty()).fold(reason, |text, secret| text.replace(secret, "[redacted]"))
        };
        listed.map(|listing| listing.tools.len()).map_err(masked)
    }

    /// Why the server is unusable, given that it has asked for a token with this challenge.
    #[cfg_attr(not(feature = "cli"), expect(unused_variables))]
    fn unauthorised(&self, challenge: &str) -> String {
        #[cfg(feature = "cli")]
        if let Some(login) = &self.login
            && !self.headers.contains_key("authorization")
        {
            login.note_challenge(challenge);
            let lack =
                if login.exists() { "its login has expired, or lacks a scope" } else { "it wants a login or a token" };
            return format!("{lack}; run `rhizo mcp login {}`", self.id);
        }
        "it wants a token that it accepts".into()
    }

    /// What models are told of it.
    pub fn description(self, description: impl Into<String>) -> Self {
        Self { description: description.into(), ..self }
    }

    /// Where its program runs.
    pub fn cwd(self, folder: impl Into<PathBuf>) -> Self {
        Self { cwd: Some(folder.into()), ..self }
    }

    /// Sets an environment variable for its program.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<OsString>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Passes on one of this process's environment variables, if it is set, and masks its value as a secret.
    pub fn pass_env(mut self, name: &str) -> Self {
        let Some(value) = std::env::var_os(name) else { return self };
        self.secrets.extend(value.to_str().map(str::to_owned));
        self.env(name, value)
    }

    /// Sends a header to its URL.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name.into().to_lowercase(), value.into());
        self
    }

    /// Sends a token to its URL, and masks it as a secret.
    pub fn bearer_token(mut self, token: &str) -> Self {
        self.secrets.push(token.into());
        self.header("authorization", format!("Bearer {token}"))
    }

    /// For starting it, and for each call. Default 60 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Loads only these tools.
    pub fn allow(mut self, tools: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.labels.allow.get_or_insert_default().extend(strings(tools));
        self
    }

    /// Labels these tools [read-only](crate::Tool::read_only).
    pub fn read_only(mut self, tools: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.labels.read.extend(strings(tools));
        self
    }

    /// Labels these tools [replay-safe](crate::Tool::replay_safe).
    pub fn replay_safe(mut self, tools: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.labels.replay_safe.extend(strings(tools));
        self
    }

    /// Has a person [confirm](crate::Tool::confirm) each call of these tools.
    pub fn confirm(mut self, tools: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.labels.confirm.extend(strings(tools));
        self
    }

    /// Believes the server when it says that a tool is read-only or idempotent.
    pub fn trust_hints(mut self) -> Self {
        self.labels.trust_hints = true;
        self
    }
}

/// What scripts call the server with this id: the same with `_` for `-`, after `mcp_` if that name is taken.
pub(crate) fn script_name(id: &str) -> String {
    let name = id.replace('-', "_");
    if is_free_global(&name) || BUILT_IN_MODULES.contains(&id) { name } else { format!("mcp_{name}") }
}

impl From<McpServer> for Module {
    fn from(server: McpServer) -> Self {
        let module = Self::new(&server.id).name(script_name(&server.id)).description(&server.description);
        let secrets = server.secrets.clone();
        let server = Arc::new(server);
        module.sourced(secrets, move || Arc::new(source::Source::new(server.clone())))
    }
}

impl fmt::Debug for McpServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("McpServer").field("id", &self.id).finish_non_exhaustive()
    }
}
