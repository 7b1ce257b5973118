//! An extension's JavaScript, in a sandbox of its own. Its calls are answered one at a time, in order.

use std::time::Duration;

use futures_util::future::BoxFuture;
use rhizo_ledger::{commands::Occasion, rules::json};
use rhizo_schemas::{
    Capability, Error, ErrorCode,
    fleet::{BUILT_IN_MODULES, PassLimits},
    text::clip,
};
use serde_json::Value;

use super::write_set::WriteSet;
use crate::{
    fleet::Extension,
    ports::{Input, Start, Step},
    rules::pending_calls::{Observer, PendingCalls, ScriptEnd},
    runtime::Env,
};

/// A run holds up its session, and every other run of the same extension.
const COMPUTING: Duration = Duration::from_secs(2);
const MAX_CALLS: u32 = 1000;
const MAX_LOG_BYTES: usize = 8 * 1024;

/// Calls the function that `task` names. One that is missing is an error only for a tool or a command.
const DISPATCH: &str = "
const holder = task.path.slice(0, -1).reduce((found, key) => found?.[key], exported), hook = holder?.[task.path.at(-1)];
if (typeof hook === 'function') return await hook.apply(holder, task.args);
if (task.path.length > 1 || !exported) throw new Error('main.js must `export default` an object with ' + task.path.join('.'));";

/// Makes a call in the extension's session, given its key, its operation and its input.
pub(crate) type CallFiles = dyn Fn(String, String, Value) -> BoxFuture<'static, Result<Value, Error>> + Send + Sync;

pub(super) struct Script<'a> {
    pub(super) env: &'a Env,
    pub(super) extension: &'a Extension,
    pub(super) occasion: &'a Occasion,
    pub(super) call_files: Option<&'a CallFiles>,
    pub(super) write_set: &'a mut WriteSet,
}

struct Logs<'a> {
    env: &'a Env,
    text: String,
}

impl Observer for Logs<'_> {
    fn logged(&mut self, line: String) {
        if self.text.len() < MAX_LOG_BYTES {
            self.text += &format!("{}\n", clip(&self.env.redactor().text(line), MAX_LOG_BYTES));
        }
    }
}

impl Script<'_> {
    /// Returns the script's result and what it has logged.
    pub(super) async fn run(mut self, task: Value) -> (Result<Value, Error>, String) {
        let limits = PassLimits::default();
        let mut pending = PendingCalls::new(MAX_CALLS, limits.memory, Logs { env: self.env, text: String::new() });
        let result = self.drive(task, limits, &mut pending).await.and_then(|end| result_of(end, limits));
        (result, pending.observer.text)
    }

    async fn drive(
        &mut self,
        task: Value,
        limits: PassLimits,
        pending: &mut PendingCalls<Logs<'_>>,
    ) -> Result<ScriptEnd, Error> {
        let (_, source) =
            self.extension.code.as_ref().map_err(|problem| Error::new(ErrorCode::InvalidConfig, problem))?;
        let Some(engine) = &self.env.ports.engine else {
            return Err(Error::new(ErrorCode::SandboxUnavailable, "this build runs no JavaScript"));
        };
        let mut inputs = vec![Input::Start(Start {
            source: wrapped(source),
            task: Some(task.to_string()),
            modules: BUILT_IN_MODULES.into_iter().chain(["rhizo"]).map(String::from).collect(),
            probed: Vec::new(),
            seed: self.env.settings.random(),
            engine: engine.version().into(),
            edition: Start::EDITION,
            reports_state: false,
        })];
        let mut sandbox = engine.open(limits).await?;
        let mut time_left = COMPUTING;
        loop {
            let step = Step { now: self.env.clock.now(), inputs };
            let stepped = sandbox.step(&step, time_left).await;
            time_left = time_left.saturating_sub(stepped.took);
            pending.take_step(&step, &[], stepped.outputs);
            if pending.next_timer().is_some() {
                return Err(Error::new(ErrorCode::Denied, "an extension cannot sleep; use `rhizo.timers`"));
            }
            // Also the calls that the script has returned without awaiting.
            inputs = Vec::new();
            for (id, operation, input) in pending.calls_from(0) {
                inputs.push(Input::answer(id, self.call(id, operation, input).await));
            }
            if let Some(end) = pending.take_end() {
                return Ok(end);
            }
        }
    }

    async fn call(&mut self, id: u32, operation: &str, input: &str) -> Result<Value, Error> {
        let denied = |message: &str| Err(Error::new(ErrorCode::Denied, message).ran(false));
        let input = json::parse(input, ErrorCode::InvalidInput)?;
        match operation.split('.').next() {
            Some("rhizo") => return self.write_set.take(self.extension, operation, input),
            Some("files") => self.extension.require(Capability::Files)?,
            _ => return denied("an extension can call only `rhizo` and `files`"),
        }
        let (Some(call_files), Occasion::Session(_, key)) = (self.call_files, self.occasion) else {
            return denied("`files` works only in a running session");
        };
        // A run that a crash cut off starts afresh, and may then ask for something else.
        let key = format!("{key}/{id}/{:.16}", json::fingerprint(operation, &input));
        call_files(key, operation.into(), input).await
    }
}

/// `main.js` as the body of a function. It adds no line before the author's, so errors name theirs.
fn wrapped(source: &str) -> String {
    let as_body = |line: &str| line.strip_prefix("export default").map_or(line.into(), |rest| format!("return{rest}"));
    let body = source.lines().map(as_body).collect::<Vec<_>>().join("\n");
    format!("const exported = await (async () => {{ {body}\n}})();{DISPATCH}")
}

fn result_of(end: ScriptEnd, limits: PassLimits) -> Result<Value, Error> {
    match end {
        ScriptEnd::Returned(text) if text.len() as u64 <= limits.result => json::parse(&text, ErrorCode::ResultNotJson),
        ScriptEnd::Returned(_) => Err(Error::new(ErrorCode::ResultTooLarge, "it returned more than 1 MiB")),
        ScriptEnd::Threw { error, place } => Err(Error::new(error.code, error.message + &place)),
        ScriptEnd::Stopped(error) => {
            // A pass's own words name settings that an extension lacks.
            let message = match error.code {
                ErrorCode::DeadlineExceeded => "it computed for more than 2 seconds, and was stopped",
                ErrorCode::CallLimit => "it made more than 1,000 calls",
                ErrorCode::NeverSettled => "it awaits a promise that nothing can settle",
                _ => return Err(error),
            };
            Err(Error::new(error.code, message))
        }
    }
}
