//! One run of an extension: read its state, run its script, and commit what it asked for.

use std::sync::Arc;

use rhizo_ledger::commands::{ExtensionRun, ExtensionWrites, FinishExtensionRun, Occasion, OpenExtensionRun};
use rhizo_schemas::{Digest, Error, ErrorCode};
use serde_json::{Value, json};

use super::{
    script::{CallFiles, Script},
    write_set::WriteSet,
};
use crate::{fleet::Extension, ports::ExtensionSeen, runtime::Env, sync::lock};

/// A call of one of an extension's functions.
pub(crate) struct Invocation<'a> {
    pub(crate) extension: &'a Extension,
    pub(crate) occasion: Occasion,
    /// The function, such as `["tools", "search"]`. An alarm brings its own, with its arguments.
    pub(crate) path: &'a [&'a str],
    pub(crate) args: Vec<Value>,
    /// The way to `files`, which only a run in a session has.
    pub(crate) call_files: Option<&'a CallFiles>,
}

pub(crate) async fn invoke(env: &Arc<Env>, invocation: Invocation<'_>) -> Result<Value, Error> {
    let Invocation { extension, occasion, mut path, mut args, call_files } = invocation;
    let turn = lock(&env.extension_turns).entry(extension.name.clone()).or_default().clone();
    let _turn = turn.lock().await;
    check_consent(env, extension)?;
    let opening = OpenExtensionRun { extension: extension.name.clone(), occasion: occasion.clone() };
    let mut state = match env.query(opening).await? {
        ExtensionRun::Due(state) => state,
        ExtensionRun::Done(result) => return result,
    };
    let origin = state.origin.take();
    let timer = state.timer.take();
    if let Some((name, data)) = &timer {
        path = &["timer"];
        args = vec![json!({ "name": name, "data": data }), json!(origin)];
    } else if matches!(occasion, Occasion::Alarm(_)) {
        path = &["deactivate"];
        args = vec![json!(origin)];
    }

    let mut write_set = WriteSet::new(*state);
    let found = env.ports.probe.as_ref().map(|_| write_set.state_digest());
    let script = Script { env, extension, occasion: &occasion, call_files, write_set: &mut write_set };
    let (result, logs) = script.run(json!({ "path": path, "args": args })).await;
    let redactor = env.redactor();
    let result = result.map(|value| redactor.value(value)).map_err(|error| redactor.error(error));
    if result.as_ref().is_err_and(|error| error.code == ErrorCode::Cancelled) {
        return result;
    }

    let left = found.map(|found| if result.is_ok() { write_set.state_digest() } else { found });
    let writes = if result.is_ok() { write_set.into_writes(&redactor) } else { ExtensionWrites::default() };
    let seen = found.zip(left).map(|digests| seen(env, extension, digests, timer, &writes));
    tell_probe(env, seen.as_ref(), false);
    env.commit(FinishExtensionRun {
        extension: extension.name.clone(),
        occasion,
        origin,
        hook: path.join("."),
        logs: redactor.text(logs),
        result: result.clone(),
        writes,
    })
    .await?;
    tell_probe(env, seen.as_ref(), true);
    result
}

/// A session keeps the revision that it began with, but no consent that has been withdrawn.
fn check_consent(env: &Env, extension: &Extension) -> Result<(), Error> {
    let covers =
        |now: &Arc<Extension>| now.name == extension.name && now.capabilities.is_superset(&extension.capabilities);
    if env.fleet().extensions.iter().any(covers) {
        return Ok(());
    }
    let message = format!("the extension `{}` has been disabled, or has lost a capability", extension.name);
    Err(Error::new(ErrorCode::Denied, message))
}

fn seen(
    env: &Env,
    extension: &Extension,
    (found, left): (Digest, Digest),
    timer: Option<(String, Value)>,
    writes: &ExtensionWrites,
) -> ExtensionSeen {
    let now = env.clock.now();
    let timers = writes.timers.iter().map(|(name, set)| (name.clone(), set.as_ref().map(|(due, _)| due.since(now))));
    let fired = timer.map(|(name, _)| name);
    ExtensionSeen { extension: extension.name.clone(), found, left, fired, timers: timers.collect() }
}

fn tell_probe(env: &Env, seen: Option<&ExtensionSeen>, is_committed: bool) {
    if let (Some(probe), Some(seen)) = (&env.ports.probe, seen) {
        probe.extension(seen, is_committed);
    }
}
