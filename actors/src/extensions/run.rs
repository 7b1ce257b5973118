//! One run of an extension, in a sandbox of its own.

use std::{sync::Arc, time::Duration};

use rhizo_schemas::{
    Capability, Error, ErrorCode, EventKind,
    fleet::{BUILT_IN_MODULES, PassLimits},
    text::clip,
};
use serde_json::{Value, json};

use super::draft::{self, Draft, require};
use crate::{
    Extension,
    calls::Work,
    env::{Env, lock},
    ledger::{Alarm, CallState, Origin},
    ports::{ExtensionSeen, Input, Output, Start, Step},
    rules::json,
};

/// It holds up its session, and every other run of the same extension.
const COMPUTING: Duration = Duration::from_secs(2);
const MAX_CALLS: usize = 1000;
const MAX_LOG_BYTES: usize = 8 * 1024;

/// Calls the function that `task` names. One that is missing is an error only for a tool or a command.
const DISPATCH: &str = "
const holder = task.path.slice(0, -1).reduce((found, key) => found?.[key], exported), hook = holder?.[task.path.at(-1)];
if (typeof hook === 'function') return await hook.apply(holder, task.args);
if (task.path.length > 1 || !exported) throw new Error('main.js must `export default` an object with ' + task.path.join('.'));";

/// What it is run for.
pub(crate) enum Site {
    /// With a key that names the run within its task.
    Session(Arc<Work>, Origin, String),
    Alarm(i64),
    Operator,
}

/// Calls the function at `path`. An alarm brings its own arguments.
pub(crate) async fn invoke(
    env: &Arc<Env>,
    extension: &Arc<Extension>,
    path: &[&str],
    args: Vec<Value>,
    site: Site,
) -> Result<Value, Error> {
    let turn = lock(&env.extension_turns).entry(extension.name.clone()).or_default().clone();
    let _turn = turn.lock().await;
    // A session keeps the revision that it began with, but no consent that has been withdrawn.
    if !env
        .in_force()
        .extensions
        .iter()
        .any(|now| now.name == extension.name && now.capabilities.is_superset(&extension.capabilities))
    {
        return Err(Error::new(
            ErrorCode::Denied,
            format!("the extension `{}` has been disabled, or has lost a capability", extension.name),
        ));
    }
    let (record, origin, alarm) = match &site {
        Site::Session(_, origin, key) => (Some((origin.task, key.clone())), Some(origin.clone()), None),
        Site::Alarm(seq) => (None, None, Some(*seq)),
        Site::Operator => (None, None, None),
    };
    let (name, looked_up) = (extension.name.clone(), record.clone());
    let opening = env.transact(move |tx| {
        if let Some(CallState::Finished(result)) = looked_up.map(|(task, key)| tx.call_state(task, &key)).transpose()? {
            return Ok(Err(result));
        }
        let (timer, origin) = match alarm.map(|seq| tx.alarm(seq)).transpose()? {
            Some(Some(Alarm { timer, origin })) => (timer, origin),
            // It was cleared while this waited its turn.
            Some(None) => return Ok(Err(Ok(Value::Null))),
            None => (None, origin),
        };
        Ok(Ok((Draft::open(tx, &name, origin.clone())?, timer, origin)))
    });
    let (mut draft, timer, origin) = match opening.await? {
        Ok(opened) => opened,
        Err(earlier) => return earlier,
    };
    let (path, args) = match (&timer, alarm) {
        (Some((name, data)), _) => (&["timer"][..], vec![json!({ "name": name, "data": data }), json!(origin)]),
        (None, Some(_)) => (&["deactivate"][..], vec![json!(origin)]),
        _ => (path, args),
    };
    let (fired, found) = (timer.map(|(name, _)| name), env.probe.as_ref().map(|_| draft.state_digest()));
    let mut runner = Runner { env, extension, site: &site, draft: &mut draft, logs: String::new() };
    let result = runner.run(json!({ "path": path, "args": args })).await;
    let (logs, redactor) = (runner.logs, env.redactor());
    let result = result.map(|value| redactor.value(value)).map_err(|error| redactor.error(error));
    if result.as_ref().is_err_and(|error| error.code == ErrorCode::Cancelled) {
        return result;
    }
    let draft = result.is_ok().then_some(draft);
    let seen = found.map(|found| ExtensionSeen {
        extension: extension.name.clone(),
        found,
        left: draft.as_ref().map_or(found, Draft::state_digest),
        fired,
        timers: draft
            .iter()
            .flat_map(|draft| &draft.timers)
            .map(|(name, set)| (name.clone(), set.as_ref().map(|set| set.0.since(env.clock.now()))))
            .collect(),
    });
    let tell = |is_committed| env.probe.iter().zip(&seen).for_each(|(probe, seen)| probe.extension(seen, is_committed));
    tell(false);
    let (name, hook, stored) = (extension.name.clone(), path.join("."), result.clone());
    let committing = env.transact(move |tx| {
        alarm.map_or(Ok(()), |seq| tx.drop_alarm(seq))?;
        // Those who wait for a method to be deactivated look again.
        tx.logged = true;
        if !logs.is_empty() {
            draft::log(
                tx,
                origin.as_ref(),
                EventKind::ExtensionSaid { extension: name.clone(), text: redactor.text(logs) },
            )?;
        }
        if hook == "activate" && stored.is_ok() {
            tx.store_alarm(&name, tx.now, &Alarm { timer: None, origin: origin.clone() })?;
        }
        draft.map_or(Ok(()), |draft| draft.apply(tx))?;
        if let Err(error) = stored.clone() {
            draft::log(tx, origin.as_ref(), EventKind::ExtensionFailed { extension: name, hook, error })?;
        }
        record.map_or(Ok(()), |(task, key)| tx.finish_call(task, &key, &stored))
    });
    committing.await.inspect(|()| tell(true)).and(result)
}

struct Runner<'a> {
    env: &'a Arc<Env>,
    extension: &'a Extension,
    site: &'a Site,
    draft: &'a mut Draft,
    logs: String,
}

/// `main.js` as the body of a function. It adds no line before the author's, so errors name theirs.
fn wrapped(source: &str) -> String {
    let as_body = |line: &str| line.strip_prefix("export default").map_or(line.into(), |rest| format!("return{rest}"));
    format!(
        "const exported = await (async () => {{ {}\n}})();{DISPATCH}",
        source.lines().map(as_body).collect::<Vec<_>>().join("\n")
    )
}

impl Runner<'_> {
    async fn run(&mut self, task: Value) -> Result<Value, Error> {
        let (_, source) =
            self.extension.code.as_ref().map_err(|problem| Error::new(ErrorCode::InvalidConfig, problem))?;
        let no_engine = || Error::new(ErrorCode::SandboxUnavailable, "this build runs no JavaScript");
        let (engine, limits) = (self.env.engine.as_deref().ok_or_else(no_engine)?, PassLimits::default());
        let start = Start {
            source: wrapped(source),
            task: Some(task.to_string()),
            modules: BUILT_IN_MODULES.into_iter().chain(["rhizo"]).map(String::from).collect(),
            probed: Vec::new(),
            seed: self.env.random(),
            engine: engine.version().into(),
            edition: Start::EDITION,
        };
        let (mut sandbox, mut inputs, mut left, mut calls) =
            (engine.open(limits).await?, vec![Input::Start(start)], COMPUTING, 0..MAX_CALLS);
        while !inputs.is_empty() {
            let stepped =
                sandbox.step(&Step { now: self.env.clock.now(), inputs: std::mem::take(&mut inputs) }, left).await;
            left = left.saturating_sub(stepped.took);
            for output in stepped.outputs {
                match output {
                    Output::Call { id, operation, input } => {
                        calls
                            .next()
                            .ok_or_else(|| Error::new(ErrorCode::CallLimit, "it made more than 1,000 calls"))?;
                        let answer = self.call(id, &operation, &input).await;
                        inputs.push(answer.map_or_else(
                            |error| Input::Reject(id, error),
                            |value| Input::Resolve(id, value.to_string()),
                        ));
                    }
                    Output::Log(line) if self.logs.len() < MAX_LOG_BYTES => {
                        self.logs += &format!("{}\n", clip(&self.env.redactor().text(line), MAX_LOG_BYTES))
                    }
                    Output::Returned(text) if text.len() as u64 <= limits.result => {
                        return json::parse(&text, ErrorCode::ResultNotJson);
                    }
                    Output::Returned(_) => {
                        return Err(Error::new(ErrorCode::ResultTooLarge, "it returned more than 1 MiB"));
                    }
                    Output::Threw { error, place } => return Err(Error::new(error.code, error.message + &place)),
                    Output::Stopped(error) if error.code == ErrorCode::DeadlineExceeded => {
                        return Err(Error::new(error.code, "it computed for more than 2 seconds, and was stopped"));
                    }
                    Output::Stopped(error) => return Err(error),
                    Output::SetTimer(..) => {
                        return Err(Error::new(ErrorCode::Denied, "an extension cannot sleep; use `rhizo.timers`"));
                    }
                    Output::Log(_) | Output::LogsCut | Output::ClearTimer(_) => {}
                }
            }
        }
        Err(Error::new(ErrorCode::NeverSettled, "it awaits a promise that nothing can settle"))
    }

    async fn call(&mut self, id: u32, operation: &str, input: &str) -> Result<Value, Error> {
        let denied = |message: &str| Err(Error::new(ErrorCode::Denied, message).ran(false));
        let input = json::parse(input, ErrorCode::InvalidInput)?;
        match (operation.split('.').next(), self.site) {
            (Some("rhizo"), _) => self.draft.take(self.extension, operation, input),
            (Some("files"), Site::Session(work, _, key)) => {
                require(self.extension, Capability::Files)?;
                // A run that a crash cut off starts afresh, and may then ask for something else.
                let key = format!("{key}/{id}/{:.16}", json::fingerprint(operation, &input));
                Box::pin(work.call_directly(key, operation, input)).await.answer
            }
            (Some("files"), _) => {
                require(self.extension, Capability::Files).and(denied("`files` works only in a running session"))
            }
            _ => denied("an extension can call only `rhizo` and `files`"),
        }
    }
}
