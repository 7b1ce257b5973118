//! Outside coding agents as members, over version 1 of the Agent Client Protocol. Each task gets a process of its own.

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
        McpServerStdio, NewSessionRequest, NewSessionResponse, PromptRequest, PromptResponse, SessionId,
        SessionModeState, SetSessionModeRequest, StopReason,
    },
};
use async_trait::async_trait;
use rhizo_actors::{Assignment, OutsideAgent};
use rhizo_schemas::{Error, ErrorCode, text::suggest};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::timeout;

pub(crate) use self::environment::Environment;
use self::{
    member::Member,
    rpc::{Activity, Deaf, Rpc},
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
        let said = turn.finish();
        let PromptResponse { stop_reason, usage, .. } = ended?;
        if let Some(usage) = usage {
            let input = usage.input_tokens.saturating_add(usage.cached_write_tokens.unwrap_or(0));
            assignment.report(|run| run.tokens = Some((input, usage.output_tokens)));
        }
        match stop_reason {
            StopReason::EndTurn => Ok(said),
            other => {
                Err(Error::new(ErrorCode::ModelFailed, format!("it stopped early, with the reason {}", json!(other))))
            }
        }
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
        let hello = InitializeRequest::new(ours).client_info(Implementation::new("rhizo", env!("CARGO_PKG_VERSION")));
        let agent: InitializeResponse = rpc.request("initialize", hello, &mut Deaf).await?;
        if agent.protocol_version != ours {
            let theirs = agent.protocol_version;
            return Err(Error::failed(format!("it speaks version {theirs} of the protocol, and Rhizo {ours}")));
        }
        let servers = Vec::from_iter(self.fleet_server(assignment, socket));
        let mut session = None;
        if let Some(earlier) = assignment.memento["session"].as_str()
            && agent.agent_capabilities.load_session
        {
            let id = SessionId::new(earlier);
            let load = LoadSessionRequest::new(id.clone(), as_text(cwd)).mcp_servers(servers.clone());
            if rpc.request::<IgnoredAny>("session/load", load, &mut Deaf).await.is_ok() {
                session = Some(AgentSession { id, is_loaded: true });
            }
        }
        let session = match session {
            Some(loaded) => loaded,
            None => {
                let new = NewSessionRequest::new(as_text(cwd)).mcp_servers(servers);
                let new: NewSessionResponse = rpc.request("session/new", new, &mut Deaf).await?;
                self.check_mode(new.modes)?;
                AgentSession { id: new.session_id, is_loaded: false }
            }
        };
        if let Some(mode) = &self.mode {
            let request = SetSessionModeRequest::new(session.id.clone(), mode.clone());
            rpc.request::<IgnoredAny>("session/set_mode", request, &mut Deaf).await?;
        }
        Ok(session)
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

    fn check_mode(&self, offered: Option<SessionModeState>) -> Result<(), Error> {
        let Some(mode) = &self.mode else { return Ok(()) };
        let offered = offered.map(|modes| modes.available_modes).unwrap_or_default();
        let names: Vec<&str> = offered.iter().map(|mode| &*mode.id.0).collect();
        if names.contains(&mode.as_str()) {
            return Ok(());
        }
        Err(Error::new(ErrorCode::InvalidConfig, format!("it has no mode `{mode}`; {}", suggest(mode, names))))
    }
}

/// JSON has no form for a path that is not UTF-8.
fn as_text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
