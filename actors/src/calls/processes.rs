//! The operations of the `shell` module that act on a background process. `run` comes from an adapter.

use std::{sync::Arc, time::Duration};

use rhizo_schemas::{Error, ErrorCode, text::clip};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::{CallContext, Work};
use crate::{
    Module, Tool,
    actors::{
        processes::{Held, ProcessesMsg},
        session::SessionMsg,
    },
    object_schema,
    ports::{Exit, Process},
};

const MAX_RUNNING: usize = 32;
const DEFAULT_TAIL_BYTES: usize = 4096;
const DEFAULT_WAIT_MS: u64 = 10 * 60 * 1000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Poll {
    handle: String,
    /// Of each stream. Default 4096
    max_bytes: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Wait {
    handle: String,
    /// Default 10 minutes
    timeout_ms: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Stdin {
    handle: String,
    line: Option<String>,
    /// End its input
    close: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Kill {
    handle: String,
}

/// The `shell` module, around an adapter's `run`. A `read` grant is enough: the sandbox then lets nothing be written.
pub fn shell_module(run: Tool) -> Module {
    let (text, number, flag) =
        (json!({ "type": "string" }), json!({ "type": ["integer", "null"] }), json!({ "type": "boolean" }));
    let status = object_schema(&json!({
        "running": flag, "exit_code": number, "signal": number, "cpu_exceeded": flag, "timed_out": flag,
        "stdout": text, "stderr": text, "truncated?": flag, "overflowed?": flag, "lossy?": flag,
    }));
    let tools = [
        run.plain(|_, result| show_output(result)),
        Tool::new("poll", "Get a background process's status and the end of its output.", poll)
            .replay_safe()
            .output_schema(status)
            .plain(|_, status| show_output(status)),
        Tool::new("wait", "Wait until a background process has ended, and return what `poll` would.", wait)
            .replay_safe()
            .self_timed()
            .plain(|_, status| show_output(status)),
        Tool::new("stdin", "Write a line to a background process.", stdin)
            .in_order()
            .self_timed()
            .plain(|_, _| "Written.".into()),
        Tool::new("kill", "End a background process and all that it started.", kill)
            .self_timed()
            .plain(|_, status| show_output(status)),
    ];
    tools.into_iter().fold(Module::new("shell"), |module, tool| module.tool(tool.read_only()))
}

/// A command's output as it was printed, and how it ended.
fn show_output(result: &Value) -> String {
    if let Some(handle) = result["handle"].as_str() {
        return format!("It is running in the background, with the handle {handle}.");
    }
    let mut text = String::new();
    // A background process has only the end of each stream.
    if result["truncated"] == true && result["running"].is_boolean() {
        text += "[earlier output is left out]\n";
    }
    for (stream, heading) in [("stdout", ""), ("stderr", "[stderr]\n")] {
        let mut printed = result[stream].as_str().unwrap_or_default().to_owned();
        if let Some(tail) = result[format!("{stream}_tail")].as_str() {
            printed += &format!("\n[the middle is cut: to see it, send the output to a file and search that]\n{tail}");
        }
        let printed = without_colours(&printed);
        if !printed.is_empty() {
            text += &format!("{heading}{printed}{}", if printed.ends_with('\n') { "" } else { "\n" });
        }
    }
    let ending = if result["running"] == true {
        "still running".into()
    } else if result["timed_out"] == true {
        "stopped at its timeout; give a longer `timeout_ms`, or use `background`".into()
    } else if result["cpu_exceeded"] == true {
        "stopped at the limit on processor time".into()
    } else {
        format!("exit code {}", result["exit_code"])
    };
    format!("{text}[{ending}]")
}

/// Drops the codes that colour a terminal or move its cursor. Some programs print them whatever they are told.
fn without_colours(text: &str) -> String {
    let mut parts = text.split("\u{1b}[");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let code = part.trim_start_matches(|character: char| character.is_ascii_digit() || ";:?".contains(character));
        plain += code.strip_prefix(|character: char| character.is_ascii_alphabetic()).unwrap_or(code);
    }
    plain
}

impl Work {
    /// Never returns if the actor is down: its session is then going down too, and will be resumed.
    async fn ask_processes<T>(&self, request: impl FnOnce(oneshot::Sender<T>) -> ProcessesMsg) -> T {
        async fn answer<T>(answer: oneshot::Receiver<T>) -> T {
            match answer.await {
                Ok(answer) => answer,
                Err(_) => std::future::pending().await,
            }
        }

        let start = || {
            let (reply, started) = oneshot::channel();
            let _ = self.session.cast(SessionMsg::StartProcesses(self.job.row.root, reply));
            answer(started)
        };
        let (actor, (reply, answered)) = (self.processes.get_or_init(start).await, oneshot::channel());
        let _ = actor.cast(request(reply));
        answer(answered).await
    }

    pub(crate) async fn close_processes(&self) {
        if self.processes.initialized() {
            self.ask_processes(ProcessesMsg::Close).await;
        }
    }
}

impl CallContext {
    /// Gives the session the process that `start` makes. Returns its handle.
    #[doc(hidden)]
    pub async fn run_in_background<P: Process + 'static>(
        &self,
        start: impl Future<Output = Result<P, Error>>,
    ) -> Result<String, Error> {
        // Held until this one counts, so that calls side by side cannot all take the last place.
        let _starting = self.work.starting.lock().await;
        if self.work.ask_processes(ProcessesMsg::CountRunning).await >= MAX_RUNNING {
            let message = format!("this task has {MAX_RUNNING} processes running; kill one, or wait for one to end");
            return Err(Error::new(ErrorCode::CallLimit, message).ran(false));
        }
        let (process, handle) = (Box::new(start.await?), self.process_handle());
        self.work.ask_processes(|reply| ProcessesMsg::Adopt(handle.clone(), process, reply)).await;
        Ok(handle)
    }

    /// The handle that a process started by this call gets.
    #[doc(hidden)]
    pub fn process_handle(&self) -> String {
        format!("p-{:.10}", self.idempotency_key())
    }

    async fn process(&self, handle: String) -> Result<Arc<Held>, Error> {
        if let Some(held) = self.work.ask_processes(|reply| ProcessesMsg::Find(handle.clone(), reply)).await {
            return Ok(held);
        }
        let (task, shown) = (self.task(), clip(&handle, 80).into_owned());
        let error = if self.work.env.transact(move |tx| tx.is_lost(task, &handle)).await? {
            Error::failed(format!("a restart ended the process {shown}, and its output is gone"))
        } else {
            Error::new(
                ErrorCode::InvalidInput,
                format!("this task has no process `{shown}`; one that has ended is kept for 10 minutes"),
            )
        };
        Err(error.ran(false))
    }

    async fn running_process(&self, handle: String) -> Result<Arc<Held>, Error> {
        let held = self.process(handle).await?;
        match exit(&held).await {
            Some(Exit { code, .. }) => {
                Err(Error::failed(format!("the process {} has already exited, with code {code}", held.handle))
                    .ran(false))
            }
            None => Ok(held),
        }
    }

    async fn status(&self, held: &Held, most: usize) -> Value {
        let exit = exit(held).await;
        let mut status = exit.unwrap_or_default().fields();
        (status["running"], status["exit_code"]) = (exit.is_none().into(), exit.map(|exit| exit.code).into());
        let [stdout, stderr] = held.process.tails(most.min(self.room().saturating_sub(256) / 2));
        for (key, is) in [
            ("truncated", stdout.truncated || stderr.truncated),
            ("overflowed", stdout.overflowed || stderr.overflowed),
            ("lossy", stdout.lossy || stderr.lossy),
        ] {
            if is {
                status[key] = true.into();
            }
        }
        (status["stdout"], status["stderr"]) = (stdout.text.into(), stderr.text.into());
        status
    }
}

async fn exit(held: &Held) -> Option<Exit> {
    if held.settled.is_cancelled() { Some(held.process.ended().await) } else { None }
}

async fn poll(call: CallContext, Poll { handle, max_bytes }: Poll) -> Result<Value, Error> {
    let held = call.process(handle).await?;
    Ok(call.status(&held, max_bytes.unwrap_or(DEFAULT_TAIL_BYTES)).await)
}

async fn wait(call: CallContext, Wait { handle, timeout_ms }: Wait) -> Result<Value, Error> {
    let held = call.process(handle).await?;
    let ending =
        tokio::time::timeout(Duration::from_millis(timeout_ms.unwrap_or(DEFAULT_WAIT_MS)), held.settled.cancelled());
    let _ = call
        .cancelled
        .run_until_cancelled(ending)
        .await
        .ok_or_else(|| Error::new(ErrorCode::Cancelled, "the wait was cancelled"))?;
    Ok(call.status(&held, DEFAULT_TAIL_BYTES).await)
}

async fn stdin(call: CallContext, Stdin { handle, line, close }: Stdin) -> Result<Value, Error> {
    let close = close == Some(true);
    if line.is_none() && !close {
        return Err(Error::new(ErrorCode::InvalidInput, "give it a `line`, or `close: true`").ran(false));
    }
    let text = line.map(|line| if line.ends_with('\n') { line } else { line + "\n" });
    call.running_process(handle).await?.process.write(text.unwrap_or_default(), close).await.map(|()| json!({}))
}

async fn kill(call: CallContext, Kill { handle }: Kill) -> Result<Value, Error> {
    let held = call.running_process(handle).await?;
    held.kill().await;
    held.settled.cancelled().await;
    Ok(call.status(&held, DEFAULT_TAIL_BYTES).await)
}
