//! Outside coding agents as members, over version 1 of the Agent Client Protocol. Each task gets a process of its own.

mod environment;
mod link;
mod member;
mod turn;

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use rhizo_actors::{Assignment, ports::Outsider};
use rhizo_schemas::{Error, ErrorCode, text::suggest};
use serde_json::{Value, json};
use tokio::time::timeout;

pub(crate) use self::environment::Environment;
use self::{
    link::{Activity, Link},
    member::Member,
    turn::Turn,
};
use crate::{
    mcp::serve::serve,
    process::{self, Pipes, Tail, Tree},
    socket,
};

const VERSION: u32 = 1;

/// How long it gets to stop its turn when cancelled, and to end by itself once its input is closed.
const FAREWELL: Duration = Duration::from_millis(400);

pub(crate) struct AcpAgent {
    pub(crate) argv: Vec<OsString>,
    pub(crate) environment: Environment,
    pub(crate) mode: Option<String>,
    pub(crate) idle_timeout: Duration,
    pub(crate) project: PathBuf,
    pub(crate) state: PathBuf,
}

#[async_trait]
impl Outsider for AcpAgent {
    async fn run(&self, assignment: &Assignment) -> Result<String, Error> {
        let (context, activity) = (&assignment.context, Arc::<Activity>::default());
        let cwd: PathBuf =
            context.workspace().unwrap_or(&self.project).join(assignment.folder()).components().collect();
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
        let mut link = Link::new(stdin, stdout, activity, self.idle_timeout);
        let answer = self.converse(&mut link, assignment, &cwd, &path).await;
        drop(link);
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
        link: &mut Link,
        assignment: &Assignment,
        cwd: &Path,
        socket: &Path,
    ) -> Result<String, Error> {
        let cancelled = || Error::new(ErrorCode::Cancelled, "its task has ended");
        let (session, is_loaded) = tokio::select! {
            opened = self.open(link, assignment, cwd, socket) => opened?,
            () = assignment.context.cancelled() => return Err(cancelled()),
        };
        let Assignment { instructions, earlier, task, .. } = assignment;
        let text = if is_loaded { task.clone() } else { format!("{instructions}\n\n{earlier}{task}") };
        let spent = assignment.memento["cost_usd"].as_f64().filter(|_| is_loaded).unwrap_or(0.0);
        let memento = json!({ "session": session, "cost_usd": spent });
        assignment.keep(memento.clone());
        assignment.report(|run| (run.began, run.memento) = (true, memento));
        let (mut turn, prompt) = (
            Turn::new(assignment, spent),
            json!({ "sessionId": session, "prompt": [{ "type": "text", "text": text }] }),
        );
        let ended = tokio::select! {
            ended = link.request("session/prompt", prompt, &mut turn) => ended,
            () = assignment.context.cancelled() => {
                link.notify("session/cancel", json!({ "sessionId": session }));
                let _ = timeout(FAREWELL, link.response(&mut turn)).await;
                Err(cancelled())
            }
        };
        let (said, ended) = (turn.finish(), ended?);
        let count = |key: &str| ended["usage"][key].as_u64();
        let input = count("inputTokens").map(|input| input.saturating_add(count("cachedWriteTokens").unwrap_or(0)));
        assignment.report(|run| run.tokens = input.zip(count("outputTokens")));
        match ended["stopReason"].as_str() {
            Some("end_turn") => Ok(said),
            _ => Err(Error::new(
                ErrorCode::ModelFailed,
                format!("it stopped early, with the reason {}", ended["stopReason"]),
            )),
        }
    }

    /// Returns the session's id, and whether that is the earlier one.
    async fn open(
        &self,
        link: &mut Link,
        assignment: &Assignment,
        cwd: &Path,
        socket: &Path,
    ) -> Result<(Value, bool), Error> {
        let client = json!({ "name": "rhizo", "version": env!("CARGO_PKG_VERSION") });
        let agent = link
            .request(
                "initialize",
                json!({ "protocolVersion": VERSION, "clientCapabilities": {}, "clientInfo": client }),
                &mut (),
            )
            .await?;
        if agent["protocolVersion"] != VERSION {
            return Err(Error::failed(format!(
                "it speaks version {} of the protocol, and Rhizo {VERSION}",
                agent["protocolVersion"]
            )));
        }
        let (rhizo, socket) = (env::current_exe().map_err(Error::failed)?, socket.to_string_lossy());
        let server = json!({ "name": "rhizo", "command": rhizo.to_string_lossy(), "args": ["mcp", "serve", "--socket", socket], "env": [] });
        let new = json!({ "cwd": cwd.to_string_lossy(), "mcpServers": [server] });
        let mut loaded = None;
        let earlier = &assignment.memento["session"];
        if earlier.is_string() && agent["agentCapabilities"]["loadSession"] == true {
            let mut load = new.clone();
            load["sessionId"] = earlier.clone();
            loaded = link.request("session/load", load, &mut ()).await.ok();
        }
        let (is_loaded, session) = match loaded {
            Some(session) => (true, session),
            None => (false, link.request("session/new", new, &mut ()).await?),
        };
        let id = if is_loaded { earlier } else { &session["sessionId"] };
        if let Some(mode) = &self.mode {
            let modes = session["modes"]["availableModes"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|mode| mode["id"].as_str());
            if !is_loaded && modes.clone().all(|known| known != mode) {
                return Err(Error::new(
                    ErrorCode::InvalidConfig,
                    format!("it has no mode `{mode}`; {}", suggest(mode, modes)),
                ));
            }
            link.request("session/set_mode", json!({ "sessionId": id, "modeId": mode }), &mut ()).await?;
        }
        Ok((id.clone(), is_loaded))
    }
}
