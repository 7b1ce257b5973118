//! Outside coding agents as members, over version 1 of the Agent Client Protocol. Each task gets a process of its own.

mod choices;
mod environment;
mod member;
mod rpc;
mod turn;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use agent_client_protocol_schema::{
    ProtocolVersion,
    v1::{
        CancelNotification, Implementation, InitializeRequest, InitializeResponse, LoadSessionRequest, McpServer,
        McpServerStdio, NewSessionRequest, PromptRequest, PromptResponse, SessionId,
    },
};
use async_trait::async_trait;
use rhizo_actors::{Assignment, OutsideAgent};
use rhizo_schemas::{Error, ErrorCode};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::timeout;

pub(crate) use self::environment::{Environment, unasked_by_default};
use self::{
    choices::Choice,
    member::Member,
    rpc::{Activity, Deaf, Refused, Rpc},
    turn::Turn,
};
use crate::{
    mcp::serve::serve,
    process::{self, Pipes, Tail, Tree},
    socket,
};

/// How long it gets to stop its turn when cancelled, and to end by itself once its input is closed.
const FAREWELL: Duration = Duration::from_millis(400);

pub(crate) struct AcpAgent {
    pub(crate) argv: Vec<OsString>,
    pub(crate) environment: Environment,
    pub(crate) mode: Option<String>,
    pub(crate) model: Option<String>,
    pub(crate) idle_timeout: Duration,
    pub(crate) project: PathBuf,
    pub(crate) state: PathBuf,
    /// The binary through which the agent reaches the fleet. Without one it works alone.
    pub(crate) rhizo_command: Option<PathBuf>,
}

/// A session of the agent's own.
struct AgentSession {
    id: SessionId,
    /// Whether it is that of the task which this one continues.
    is_loaded: bool,
}

#[async_trait]
impl OutsideAgent for AcpAgent {
    async fn run(&self, assignment: &Assignment) -> Result<String, Error> {
        let context = &assignment.context;
        let activity = Arc::<Activity>::default();
        let cwd: PathBuf =
            context.workspace().unwrap_or(&self.project).join(assignment.folder.clone()).components().collect();
        let path = self.state.join("tmp").join(format!("{}.sock", context.task()));
        let member = Arc::new(Member { assignment: assignment.clone(), activity: activity.clone() });
        let _server = socket::listen(path.clone(), move |stream| serve(member.clone(), stream.into_split()))?;

        let mut command = process::command(&self.argv);
        command.envs(self.environment.variables.iter().cloned()).current_dir(&cwd);
        let named = |problem: String| format!("the outside agent `{}` failed: {problem}", context.agent());
        let (mut tree, Pipes { stdin, stdout, stderr }) = Tree::spawn(command, Vec::new())
            .map_err(|error| Error::failed(named(format!("it could not be started: {error}"))))?;
        let tail = Tail::default();
        let following = tokio::spawn(tail.clone().follow(context.agent().into(), stderr));
        let mut rpc = Rpc::new(stdin, stdout, activity, self.idle_timeout);
        let answer = self.converse(&mut rpc, assignment, &cwd, &path).await;
        drop(rpc);
        let _ = timeout(FAREWELL, tree.wait()).await;
        tree.stop().await;
        let _ = timeout(FAREWELL, following).await;
        answer.map_err(|error| Error::new(error.code, named(error.message + &tail.quoted())))
    }

    fn secrets(&self) -> Vec<String> {
        self.environment.secrets.clone()
    }
}

impl AcpAgent {
    async fn converse(
        &self,
        rpc: &mut Rpc,
        assignment: &Assignment,
        cwd: &Path,
        socket: &Path,
    ) -> Result<String, Error> {
        let cancelled = || Error::new(ErrorCode::Cancelled, "its task has ended");
        let session = tokio::select! {
            opened = self.open(rpc, assignment, cwd, socket) => opened?,
            () = assignment.context.cancelled() => return Err(cancelled()),
        };
        let Assignment { instructions, earlier, task, .. } = assignment;
        let text = if session.is_loaded { task.clone() } else { format!("{instructions}\n\n{earlier}{task}") };
        let spent = if session.is_loaded { assignment.memento["cost_usd"].as_f64().unwrap_or(0.0) } else { 0.0 };
        let memento = json!({ "session": session.id, "cost_usd": spent });
        assignment.keep(memento.clone());
        assignment.report(|run| {
            run.began = true;
            run.memento = memento;
        });
        let mut turn = Turn::new(assignment, spent);
        let prompt = PromptRequest::new(session.id.clone(), vec![text.into()]);
        let ended = tokio::select! {
            ended = rpc.request("session/prompt", prompt, &mut turn) => ended,
            () = assignment.context.cancelled() => {
                rpc.notify("session/cancel", CancelNotification::new(session.id));
                let _ = timeout(FAREWELL, rpc.response(&mut turn)).await;
                Err(cancelled())
            }
        };
        if let Ok(PromptResponse { usage: Some(usage), .. }) = &ended {
            let input = usage.input_tokens.saturating_add(usage.cached_write_tokens.unwrap_or(0));
            assignment.report(|run| run.tokens = Some((input, usage.output_tokens)));
        }
        turn.finish(ended.map(|response| response.stop_reason), rpc.refused.is_some())
    }

    /// Loads the earlier session if the agent can, or else makes a new one.
    async fn open(
        &self,
        rpc: &mut Rpc,
        assignment: &Assignment,
        cwd: &Path,
        socket: &Path,
    ) -> Result<AgentSession, Error> {
        let ours = ProtocolVersion::V1;
        let mut hello =
            json!(InitializeRequest::new(ours).client_info(Implementation::new("rhizo", env!("CARGO_PKG_VERSION"))));
        // Otherwise a program's warnings come as its words, and spoil its result.
        hello["clientCapabilities"]["session"] = json!({ "notices": {} });
        let agent: InitializeResponse = rpc.request("initialize", hello, &mut Deaf).await?;
        if agent.protocol_version != ours {
            let theirs = agent.protocol_version;
            return Err(Error::failed(format!("it speaks version {theirs} of the protocol, and Rhizo {ours}")));
        }
        let servers = Vec::from_iter(self.fleet_server(assignment, socket));
        let mut loaded = None;
        if let Some(earlier) = assignment.memento["session"].as_str()
            && agent.agent_capabilities.load_session
        {
            let load =
                json!(LoadSessionRequest::new(SessionId::new(earlier), as_text(cwd)).mcp_servers(servers.clone()));
            loaded = self
                .logging_in(rpc, &agent, "session/load", &load)
                .await
                .ok()
                .map(|opened| (SessionId::new(earlier), opened));
        }
        let is_loaded = loaded.is_some();
        let (id, opened) = match loaded {
            Some(loaded) => loaded,
            None => {
                let new = json!(NewSessionRequest::new(as_text(cwd)).mcp_servers(servers));
                let opened = self.logging_in(rpc, &agent, "session/new", &new).await?;
                let nameless = || {
                    Error::new(
                        ErrorCode::ModelFailed,
                        "its answer to `session/new` breaks the protocol: it has no `sessionId`",
                    )
                };
                (SessionId::new(opened["sessionId"].as_str().ok_or_else(nameless)?), opened)
            }
        };
        for (choice, wanted) in [(Choice::Model, &self.model), (Choice::Mode, &self.mode)] {
            if let Some(wanted) = wanted {
                let (method, mut params) = choice.request(wanted, &opened)?;
                params["sessionId"] = json!(id);
                rpc.request::<IgnoredAny>(method, params, &mut Deaf).await?;
            }
        }
        Ok(AgentSession { id, is_loaded })
    }

    /// Makes a request. A program that wants a login is told to use the key in its environment, if it has one.
    async fn logging_in(
        &self,
        rpc: &mut Rpc,
        agent: &InitializeResponse,
        method: &str,
        params: &Value,
    ) -> Result<Value, Error> {
        let answer = rpc.request(method, params, &mut Deaf).await;
        let mut ways = agent.auth_methods.iter().map(|way| json!(way)["id"].take());
        let by_key = ways.find(|id| id.as_str().is_some_and(|id| id.ends_with("api-key")));
        match by_key {
            Some(id) if rpc.refused == Some(Refused::NeedsLogin) && self.environment.has_key => {
                rpc.request::<IgnoredAny>("authenticate", json!({ "methodId": id }), &mut Deaf).await?;
                rpc.request(method, params, &mut Deaf).await
            }
            _ => answer,
        }
    }

    /// The MCP server through which the agent delegates and calls tools.
    fn fleet_server(&self, assignment: &Assignment, socket: &Path) -> Option<McpServer> {
        let Some(rhizo) = &self.rhizo_command else {
            assignment.log("· it cannot reach the fleet's agents and tools, since no `rhizo` binary is on the PATH");
            return None;
        };
        let arguments = vec!["mcp".into(), "serve".into(), "--socket".into(), as_text(socket)];
        Some(McpServer::Stdio(McpServerStdio::new("rhizo", as_text(rhizo)).args(arguments)))
    }
}

/// JSON has no form for a path that is not UTF-8.
fn as_text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
