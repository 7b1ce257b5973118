//! `shell.run`: a command in the sandbox or, once a person or a saved rule allows it, outside.

mod briefing;
mod capture;
mod child;
#[cfg(feature = "cli")]
mod hook;
mod input;
mod launch;
pub(crate) mod program;
mod review;
pub(crate) mod rules;
pub(crate) mod sandbox;
mod toolchains;
mod trial;

use std::{
    env, fs,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use rhizo_actors::{
    CallContext, Module, Tool,
    ports::{Entropy, Process},
    shell_module,
};
use rhizo_ledger::rules::json::object_schema;
use rhizo_schemas::{Approval, Error, ErrorCode, fleet::Access};
use serde_json::{Value, json};

#[cfg(feature = "cli")]
pub(crate) use self::hook::{HookCommand, HooksShell};
use self::{
    child::Child,
    input::Run,
    rules::Rules,
    sandbox::{Jail, Sandbox},
};
use super::{hosts::Policy, workspace::Workspace};
use crate::{disk::real_path, system::SystemEntropy};

/// What is kept of each stream: the start of a command in the foreground, and the end of one in the background.
const KEPT_BYTES: usize = 512 * 1024;
const FOREGROUND_TAIL_BYTES: usize = 32 * 1024;

/// The end of a cut stream that a script gets.
const SCRIPTS_TAIL_BYTES: usize = 4096;

/// The most output that a model is shown of one command, unless it asks for more.
const SHOWN_BYTES: usize = 32 * 1024;

pub(crate) const HOSTS_SETTING: &str = "`hosts` under [sandbox]";

pub(crate) struct Shell {
    workspace: Arc<Workspace>,
    settings: Sandbox,
    hosts: Arc<Policy>,
    /// A mesh that keeps nothing has none.
    pub(crate) rules: Option<Rules>,
    /// The folder that holds each task's temporary one.
    temp: PathBuf,
    /// Where sessions' own workspaces are.
    places: Option<PathBuf>,
    jail: OnceLock<Result<Jail, Error>>,
}

impl Shell {
    pub(crate) fn new(workspace: Arc<Workspace>, settings: Sandbox, state: Option<&Path>) -> Result<Arc<Self>, Error> {
        let hosts = Policy::parse(&settings.hosts, HOSTS_SETTING)
            .map_err(|problem| Error::new(ErrorCode::InvalidConfig, format!("`sandbox.hosts`: {problem}")))?;
        let mut name = [0; 8];
        SystemEntropy.fill(&mut name);
        let temp = state
            .map_or_else(|| env::temp_dir().join(format!("rhizo-{}", hex::encode(name))), |state| state.join("tmp"));
        Ok(Arc::new(Self {
            workspace,
            settings,
            hosts: Arc::new(hosts),
            rules: state.map(Rules::in_folder),
            temp: real_path(&temp),
            places: state.map(crate::state::workspaces_in),
            jail: OnceLock::new(),
        }))
    }

    /// Only the owner of the state folder may call this.
    pub(crate) fn clear_temp(&self) {
        let _ = fs::remove_dir_all(&self.temp);
    }

    /// Saves the rule that a review offers.
    pub(crate) fn save_rule(&self, approval: &Approval) -> Result<(), Error> {
        let offered = approval.review.as_ref().and_then(|review| review.always_prefix.as_ref());
        self.rules.as_ref().zip(offered).map_or(Ok(()), |(rules, prefix)| rules.add(prefix).map(drop))
    }

    pub(crate) fn jail(&self) -> Result<&Jail, Error> {
        self.jail.get_or_init(|| Jail::find(self.settings.backend, &self.workspace.root)).as_ref().map_err(Error::clone)
    }

    pub(crate) fn module(self: &Arc<Self>) -> Module {
        let text = json!({ "type": "string" });
        let number = json!({ "type": "integer" });
        let flag = json!({ "type": "boolean" });
        let result = object_schema(&json!({
            "handle?": text, "exit_code?": number, "stdout?": text, "stderr?": text, "signal?": { "type": ["integer", "null"] },
            "cpu_exceeded?": flag, "timed_out?": flag, "truncated?": flag, "stdout_tail?": text, "stderr_tail?": text, "lossy?": flag,
        }));
        let running = self.clone();
        let reviewing = self.clone();
        let briefing = self.clone();
        let run =
            Tool::new("run", self.description(Access::Write), move |call, input| running.clone().run(call, input))
                .for_readers(self.description(Access::Read), "escape")
                .output_schema(result)
                .self_timed()
                .approval_policy(move |call, input| reviewing.approval_policy(call, input));
        shell_module(run).briefing(move |workplace| briefing.briefing(workplace))
    }

    async fn run(self: Arc<Self>, call: CallContext, input: Run) -> Result<Value, Error> {
        let in_background = input.background == Some(true);
        let limit = input.timeout_ms.map(Duration::from_millis);
        let head_size = input.max_bytes.unwrap_or(KEPT_BYTES).min(KEPT_BYTES);
        let stdin = input.stdin.clone().unwrap_or_default();
        let (sizes, limit) = match in_background {
            true => ((0, KEPT_BYTES), limit.unwrap_or(Duration::MAX)),
            false => ((head_size, FOREGROUND_TAIL_BYTES), limit.unwrap_or(self.settings.timeout)),
        };
        let room = Room::of(&call, input.max_bytes);
        let context = call.clone();
        let is_escape = input.escape.is_some();
        let shown = input.command.clone().or(input.argv.as_deref().map(crate::text::quoted)).unwrap_or_default();
        let echo = Box::new(call.printer());
        let start = async move {
            let launch =
                tokio::task::spawn_blocking(move || self.prepare(&context, &input)).await.map_err(Error::failed)??;
            let child = Child::start(launch, sizes, limit, echo).await?;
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
                call.log_output(&shown, Some(exit.code), &child);
                Ok(report(&child, exit.fields(), room))
            }
            () = async { child.feed(&stdin).await; std::future::pending().await } => unreachable!("it never ends"),
            () = call.cancelled() => {
                // First, since the call may be dropped while its command is dying.
                call.log_output(&shown, None, &child);
                child.kill().await;
                Err(Error::new(ErrorCode::Cancelled, "the command was stopped"))
            }
        }
    }
}

/// The bytes of JSON that a command's output may take.
#[derive(Clone, Copy)]
struct Room {
    all: usize,
    /// For the end of a stream that is cut.
    most_for_tail: usize,
}

impl Room {
    fn of(call: &CallContext, max_bytes: Option<usize>) -> Self {
        let all = call.max_result_bytes().saturating_sub(512);
        match max_bytes {
            // A test run or a build says how it went at its end.
            None if call.is_direct() => Self { all: all.min(SHOWN_BYTES), most_for_tail: FOREGROUND_TAIL_BYTES },
            _ => Self { all, most_for_tail: SCRIPTS_TAIL_BYTES },
        }
    }
}

/// Adds the start of each stream, and the end too where that is not all.
fn report(child: &Child, mut result: Value, room: Room) -> Value {
    for (which, name) in ["stdout", "stderr"].into_iter().enumerate() {
        // A stream gets half of the room, and what the other leaves of its own.
        let other = json!(child.stream(1 - which).head(room.all / 2).0.text).to_string().len();
        let is_other_cut = child.stream(1 - which).head(room.all / 2).1;
        let own = if is_other_cut { room.all / 2 } else { room.all.saturating_sub(other).max(room.all / 2) };
        let stream = child.stream(which);
        let (mut head, is_cut) = stream.head(own);
        if is_cut {
            let for_tail = room.most_for_tail.min(own * 2 / 3);
            head = stream.head(own - for_tail).0;
            result["truncated"] = true.into();
            result[format!("{name}_tail")] = stream.tail(for_tail, false).text.into();
        }
        result[name] = head.text.into();
        if head.lossy {
            result["lossy"] = true.into();
        }
    }
    result
}
