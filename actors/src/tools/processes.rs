//! The operations of the `shell` module that act on a background process. `run` comes from an adapter.

use std::{sync::Arc, time::Duration};

use rhizo_ledger::rules::json::object_schema;
use rhizo_schemas::{Error, ErrorCode};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::session;
use crate::{
    fleet::{Module, Tool},
    handles::CallContext,
    live::without_colours,
    ports::Exit,
    session::processes::{self, Background},
};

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
    let text = json!({ "type": "string" });
    let number = json!({ "type": ["integer", "null"] });
    let flag = json!({ "type": "boolean" });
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

async fn running(call: &CallContext, handle: String) -> Result<Arc<Background>, Error> {
    let found = processes::find(session(call), handle).await?;
    let Some(Exit { code, .. }) = found.exit().await else { return Ok(found) };
    Err(Error::failed(format!("the process {} has already exited, with code {code}", found.handle)).ran(false))
}

async fn status_of(call: &CallContext, background: &Background, most: usize) -> Value {
    let exit = background.exit().await;
    let mut status = exit.unwrap_or_default().fields();
    status["running"] = exit.is_none().into();
    status["exit_code"] = exit.map(|exit| exit.code).into();
    let [stdout, stderr] = background.process.tails(most.min(call.max_result_bytes().saturating_sub(256) / 2));
    for (key, is) in [
        ("truncated", stdout.truncated || stderr.truncated),
        ("overflowed", stdout.overflowed || stderr.overflowed),
        ("lossy", stdout.lossy || stderr.lossy),
    ] {
        if is {
            status[key] = true.into();
        }
    }
    status["stdout"] = stdout.text.into();
    status["stderr"] = stderr.text.into();
    status
}

async fn poll(call: CallContext, Poll { handle, max_bytes }: Poll) -> Result<Value, Error> {
    let background = processes::find(session(&call), handle).await?;
    Ok(status_of(&call, &background, max_bytes.unwrap_or(DEFAULT_TAIL_BYTES)).await)
}

async fn wait(call: CallContext, Wait { handle, timeout_ms }: Wait) -> Result<Value, Error> {
    let background = processes::find(session(&call), handle).await?;
    let ending = tokio::time::timeout(
        Duration::from_millis(timeout_ms.unwrap_or(DEFAULT_WAIT_MS)),
        background.settled.cancelled(),
    );
    let _ = call
        .cancelled
        .run_until_cancelled(ending)
        .await
        .ok_or_else(|| Error::new(ErrorCode::Cancelled, "the wait was cancelled"))?;
    Ok(status_of(&call, &background, DEFAULT_TAIL_BYTES).await)
}

async fn stdin(call: CallContext, Stdin { handle, line, close }: Stdin) -> Result<Value, Error> {
    let close = close == Some(true);
    if line.is_none() && !close {
        return Err(Error::new(ErrorCode::InvalidInput, "give it a `line`, or `close: true`").ran(false));
    }
    let text = line.map(|line| if line.ends_with('\n') { line } else { line + "\n" });
    running(&call, handle).await?.process.write(text.unwrap_or_default(), close).await.map(|()| json!({}))
}

async fn kill(call: CallContext, Kill { handle }: Kill) -> Result<Value, Error> {
    let background = running(&call, handle).await?;
    background.kill().await;
    background.settled.cancelled().await;
    Ok(status_of(&call, &background, DEFAULT_TAIL_BYTES).await)
}
