//! `shell.run`: a command in the sandbox or, once a person or a saved rule allows it, outside.

mod capture;
mod child;
mod input;
mod launch;
pub(crate) mod program;
mod review;
pub(crate) mod rules;
pub(crate) mod sandbox;
mod temp;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use rhizo_actors::{CallContext, Module, Tool, object_schema, ports::Process, shell_module};
use rhizo_schemas::{Approval, Decision, Error, ErrorCode};
use serde_json::{Value, json};

use self::{
    child::Child,
    input::Run,
    rules::Rules,
    sandbox::{Jail, Sandbox},
    temp::TempFolders,
};
use super::workspace::Workspace;

/// What is kept of each stream: the start of a command in the foreground, and the end of one in the background.
const KEPT_BYTES: usize = 512 * 1024;
const FOREGROUND_TAIL_BYTES: usize = 4096;

const DESCRIPTION: &str = "Run a command in a sandbox that writes only your folder and has no network. Check exit_code. \
    With `background` it returns {handle}: you get a note when that ends, and it is killed when your task does.";

pub(crate) struct Shell {
    workspace: Arc<Workspace>,
    settings: Sandbox,
    /// A mesh that keeps nothing has none.
    pub(crate) rules: Option<Rules>,
    temp: TempFolders,
    /// Where sessions' own workspaces are.
    places: Option<PathBuf>,
    jail: OnceLock<Result<Jail, Error>>,
}

impl Shell {
    pub(crate) fn new(workspace: Arc<Workspace>, settings: Sandbox, state: Option<&Path>) -> Arc<Self> {
        Arc::new(Self {
            workspace,
            settings,
            rules: state.map(Rules::in_folder),
            temp: TempFolders::new(state),
            places: state.map(crate::workspaces::folder_in),
            jail: OnceLock::new(),
        })
    }

    /// Only the owner of the state folder may call this.
    pub(crate) fn clear_temp(&self) {
        self.temp.clear();
    }

    /// Saves the rule that a review offers, if the decision is "always".
    pub(crate) fn remember(&self, approval: &Approval, decision: &Decision) -> Result<(), Error> {
        let offered = approval.review.as_ref().and_then(|review| review.always_prefix.as_ref());
        let saving = self.rules.as_ref().zip(offered).filter(|_| *decision == Decision::AllowAlways);
        saving.map_or(Ok(()), |(rules, prefix)| rules.add(prefix).map(drop))
    }

    pub(crate) fn jail(&self) -> Result<&Jail, Error> {
        self.jail.get_or_init(|| Jail::find(self.settings.backend, &self.workspace.root)).as_ref().map_err(Error::clone)
    }

    pub(crate) fn module(self: &Arc<Self>) -> Module {
        let (text, number, flag) =
            (json!({ "type": "string" }), json!({ "type": "integer" }), json!({ "type": "boolean" }));
        let result = object_schema(&json!({
            "handle?": text, "exit_code?": number, "stdout?": text, "stderr?": text, "signal?": { "type": ["integer", "null"] },
            "cpu_exceeded?": flag, "timed_out?": flag, "truncated?": flag, "stdout_tail?": text, "stderr_tail?": text, "lossy?": flag,
        }));
        let (running, reviewing) = (self.clone(), self.clone());
        let run = Tool::new("run", DESCRIPTION, move |call, input| running.clone().run(call, input));
        shell_module(
            run.output_schema(result).self_timed().clearance(move |call, input| reviewing.clearance(call, input)),
        )
    }

    async fn run(self: Arc<Self>, call: CallContext, input: Run) -> Result<Value, Error> {
        let (in_background, limit) = (input.background == Some(true), input.timeout_ms.map(Duration::from_millis));
        let (head_size, stdin) =
            (input.max_bytes.unwrap_or(KEPT_BYTES).min(KEPT_BYTES), input.stdin.clone().unwrap_or_default());
        let (sizes, limit) = match in_background {
            true => ((0, KEPT_BYTES), limit.unwrap_or(Duration::MAX)),
            false => ((head_size, FOREGROUND_TAIL_BYTES), limit.unwrap_or(self.settings.timeout)),
        };
        let (context, is_escape) = (call.clone(), input.escape.is_some());
        let shown = input.command.clone().or(input.argv.as_deref().map(program::quoted)).unwrap_or_default();
        let start = async move {
            let launch =
                tokio::task::spawn_blocking(move || self.prepare(&context, &input)).await.map_err(Error::failed)??;
            let child = Child::start(launch, sizes, limit).await?;
            // Later input would be more than what was reviewed.
            if is_escape {
                child.feed("").await;
            }
            Ok(child)
        };
        if in_background {
            return Ok(json!({ "handle": call.run_in_background(start).await? }));
        }
        let child = start.await?;
        tokio::select! {
            exit = child.ended() => {
                call.log_output(&shown, exit.code, &child);
                Ok(report(&child, exit.fields(), call.room()))
            }
            () = async { child.feed(&stdin).await; std::future::pending().await } => unreachable!("it never ends"),
            () = call.cancelled() => {
                child.kill().await;
                Err(Error::new(ErrorCode::Cancelled, "the command was stopped"))
            }
        }
    }

    /// Runs the user's shell text in the sandbox, on what agents have written. Returns what `shell.run` would.
    #[cfg(feature = "cli")]
    pub(crate) async fn check(
        &self,
        leased: &rhizo_actors::ports::Leased,
        temp: PathBuf,
        text: &str,
    ) -> Result<Value, Error> {
        let workspace = self.workspace.within(Some(leased));
        let words = [program::shell(), "-c", "--", text].map(String::from).into();
        let launch =
            self.confined(&super::scope::Scope::whole(&workspace)?, true, words, leased.folder.clone(), temp)?;
        let child = Child::start(
            self.equipped(launch, &leased.folder),
            (KEPT_BYTES, FOREGROUND_TAIL_BYTES),
            self.settings.timeout,
        )
        .await?;
        child.feed("").await;
        Ok(report(&child, child.ended().await.fields(), 64 * 1024))
    }
}

/// Adds the start of each stream, and the end too where that is not all.
fn report(child: &Child, mut result: Value, room: usize) -> Value {
    let each = room.saturating_sub(256) / 2;
    let for_tail = FOREGROUND_TAIL_BYTES.min(each / 2);
    for (which, name) in ["stdout", "stderr"].into_iter().enumerate() {
        let stream = child.stream(which);
        let (head, is_cut) = stream.head(each - for_tail);
        result[name] = head.text.into();
        if is_cut {
            result["truncated"] = true.into();
            result[format!("{name}_tail")] = stream.tail(for_tail, false).text.into();
        }
        if head.lossy {
            result["lossy"] = true.into();
        }
    }
    result
}
