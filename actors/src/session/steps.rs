//! Named steps: each try has the same key, and a try is repeated only where that is safe.

use std::sync::Arc;

use rhizo_ledger::{
    commands::{BeginStep, CallEnd, EndTry, NextTry, StepCall, StepStart, step_key},
    defects::{Defect, planted},
    rules::{admission::check_name, json},
};
use rhizo_schemas::{Digest, Error, ErrorCode, Retry};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{Execution, Session, pipeline, waits};
use crate::{fleet::Nature, handles::StepOptions, runtime::Turn};

/// One use of a step.
pub(crate) struct StepUse {
    pub(crate) options: StepOptions,
    /// Names this use within its task, the same after a restart.
    pub(crate) asker: String,
    pub(crate) call: StepCall,
    /// If given, an earlier use of the name must have had the same.
    pub(crate) fingerprint: Option<Digest>,
}

/// How one try has ended.
pub(crate) struct Tried {
    pub(crate) end: CallEnd,
    /// Whether what was tried may run twice under one key.
    pub(crate) is_replay_safe: bool,
}

/// Identifies a request by all but its bounds, which do not make it another one.
pub(crate) fn fingerprint(target: &str, operation: &str, input: &Value) -> Digest {
    let mut request = input.clone();
    if let Some(fields) = request.as_object_mut() {
        fields.retain(|field, _| !bounds(operation).contains(&field.as_str()));
    }
    json::fingerprint(target, &request)
}

/// The fields of an operation's input that only limit the call.
pub(crate) fn bounds(operation: &str) -> &'static [&'static str] {
    match operation {
        "mesh.delegate" | "mesh.start" => &["timeout_ms", "budget_usd"],
        "mesh.receive" | "shell.run" | "shell.wait" => &["timeout_ms"],
        _ => &[],
    }
}

/// Takes a step that calls an operation.
pub(crate) async fn call(execution: &Arc<Execution>, step: StepUse) -> CallEnd {
    let key = step_key(&step.options.name);
    let try_once = |call: StepCall, turn: Arc<Turn<String>>| {
        let execution = execution.clone();
        let key = key.clone();
        async move {
            let tool = execution.catalog.snapshot.get(&call.operation).map(|operation| &operation.tool);
            let is_outside = tool.is_some_and(|tool| tool.nature == Nature::Outside);
            // A task that is sent again is a new one, whose calls have new keys.
            let is_replay_safe = is_outside && tool.is_some_and(|tool| tool.replay_safe);
            let session = execution.session.clone();
            let calling = async move {
                let end = pipeline::call(&execution, key, &call.operation, Ok(call.input)).await;
                drop(turn);
                end
            };
            // A tool runs on if its caller stops waiting, and keeps the step's turn until it has ended.
            let end = if is_outside { pipeline::detach(&session, calling).await } else { calling.await };
            Tried { end, is_replay_safe }
        }
    };
    run(&execution.session, &execution.cancelled, step, try_once).await
}

/// Takes a step, with `try_once` for each try that it needs.
pub(crate) async fn run<F: Future<Output = Tried>>(
    session: &Session,
    cancelled: &CancellationToken,
    step: StepUse,
    try_once: impl FnMut(StepCall, Arc<Turn<String>>) -> F,
) -> CallEnd {
    if let Err(error) =
        check_name("a step's name", &step.options.name).and(step.options.retry.map_or(Ok(()), Retry::check))
    {
        return CallEnd::refused(error);
    }
    try_until_over(session, cancelled, step, try_once).await.unwrap_or_else(|error| CallEnd::ran(Err(error.ran(true))))
}

/// The outer error says that the node has stopped, or that a backoff was cut short.
async fn try_until_over<F: Future<Output = Tried>>(
    session: &Session,
    cancelled: &CancellationToken,
    StepUse { options, asker, call, fingerprint }: StepUse,
    mut try_once: impl FnMut(StepCall, Arc<Turn<String>>) -> F,
) -> Result<CallEnd, Error> {
    let StepOptions { name, retry } = options;
    let task = session.job.task();
    let wait_after = |failures| retry?.wait_after(failures);
    let turn = Arc::new(session.step_turns.take(name.clone()).await);
    loop {
        let begin = BeginStep { task, name: name.clone(), asker: asker.clone(), call: call.clone(), fingerprint };
        let NextTry { call, failures, backoff } = match session.env.commit(begin).await? {
            StepStart::Try(next) => next,
            StepStart::Ended(end) => return Ok(end),
        };
        if failures > 0 {
            waits::wait(session, cancelled, backoff, None, wait_after(failures).or(Some(Default::default()))).await?;
        }
        let Tried { mut end, is_replay_safe } = try_once(call, turn.clone()).await;
        let error = end.answer.as_ref().err();
        let never_ran = error.is_some_and(|error| error.may_have_run == Some(false));
        let is_repeatable = is_replay_safe || never_ran || planted(Defect::RetryUnsafeStep);
        let is_retried = is_repeatable && error.is_some_and(may_pass) && wait_after(failures + 1).is_some();
        let shown = error.map(|error| session.env.redactor().error(error.clone()));
        if let Err(error) = &mut end.answer
            && !is_repeatable
            && wait_after(failures + 1).is_some()
        {
            error.message += "; it may have run, so it was not tried again";
        }
        let ending = EndTry { task, name: name.clone(), end, is_repeatable, is_retried, shown };
        if let Some(end) = session.env.commit(ending).await? {
            return Ok(end);
        }
    }
}

/// Whether the same request may succeed later.
fn may_pass(error: &Error) -> bool {
    use ErrorCode::{DeadlineExceeded, DispatchLost, MailboxFull, OperationFailed, Undeliverable};
    matches!(error.code, DeadlineExceeded | DispatchLost | MailboxFull | OperationFailed | Undeliverable)
}
