//! Named steps. A step has one key for all of its tries, and keeps what it first asked for once that may have run.

use rhizo_schemas::{CallVerdict, Digest, Error, ErrorCode, EventKind, TaskId};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::CallEnd;
use crate::{
    command::Command,
    rules::outcome,
    tables::{CallState, Sql, Tx},
};

/// The key under which each try of a step is made.
pub fn step_key(name: &str) -> String {
    format!("step:{name}")
}

/// The name of the step that a call with this key is a try of.
pub fn step_name(key: &str) -> Option<&str> {
    key.strip_prefix("step:")
}

/// Why a name cannot be used for a second request.
pub fn step_conflict(name: &str) -> Error {
    let message = format!(
        "this task already has a step `{name}`, with another operation or input; give each step a name of its own"
    );
    Error::new(ErrorCode::KeyConflict, message).ran(false)
}

/// What a step calls.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepCall {
    pub operation: String,
    pub input: Value,
}

#[derive(Serialize, Deserialize)]
struct Step {
    call: StepCall,
    fingerprint: Option<Digest>,
    /// Who has asked for the step last.
    asker: String,
    /// The tries that have failed for that asker, and for all.
    failures: u32,
    all_failures: u32,
    may_have_run: bool,
    /// Whether another try would be safe after the last failure.
    is_repeatable: bool,
    end: Option<CallEnd>,
}

/// Finds a step's result, or what its next try is to call.
///
/// A step that has failed is tried afresh for a new asker, if that is safe.
pub struct BeginStep {
    pub task: TaskId,
    pub name: String,
    /// Names this use of the step, the same after a restart.
    pub asker: String,
    pub call: StepCall,
    /// If given, a step of this name with another fingerprint is a conflict.
    pub fingerprint: Option<Digest>,
}

/// What follows a [`BeginStep`].
#[derive(Debug)]
pub enum StepStart {
    Try(NextTry),
    Ended(CallEnd),
}

#[derive(Debug, PartialEq)]
pub struct NextTry {
    pub call: StepCall,
    /// How many tries have failed before it.
    pub failures: u32,
    /// The key of the wait that comes before it.
    pub backoff: String,
}

impl Command for BeginStep {
    type Answer = StepStart;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<StepStart> {
        let Self { task, name, asker, call, fingerprint } = self;
        if tx.open_job(task)?.is_none() {
            let answer = Err(outcome::task_has_ended().ran(true));
            return Ok(StepStart::Ended(CallEnd { answer, verdict: CallVerdict::Deny }));
        }
        let key = step_key(&name);
        let mut step = tx.step(task, &name)?.unwrap_or_else(|| Step {
            call: call.clone(),
            fingerprint,
            asker: asker.clone(),
            failures: 0,
            all_failures: 0,
            may_have_run: false,
            is_repeatable: false,
            end: None,
        });
        if step.asker != asker && step.fingerprint.zip(fingerprint).is_some_and(|(first, this)| first != this) {
            return Ok(StepStart::Ended(CallEnd::refused(step_conflict(&name))));
        }
        if let Some(end) = step.end.take() {
            if end.answer.is_ok() || step.asker == asker || !step.is_repeatable {
                return Ok(StepStart::Ended(end));
            }
            step.failures = 0;
            tx.forget_try(task, &key)?;
        }
        let is_under_way =
            !matches!(tx.call_state::<Value>(task, &key)?, CallState::New) || tx.request(Some(task), &key)?.is_some();
        if !step.may_have_run && !is_under_way {
            step.call = call;
        }
        step.asker = asker;
        tx.store_step(task, &name, &step)?;
        let backoff = format!("backoff:{}:{name}", step.all_failures);
        Ok(StepStart::Try(NextTry { call: step.call, failures: step.failures, backoff }))
    }
}

/// Records how one try of a step has ended. Answers with the step's end, unless it is to be tried again.
pub struct EndTry {
    pub task: TaskId,
    pub name: String,
    pub end: CallEnd,
    /// Whether another try would be safe.
    pub is_repeatable: bool,
    pub is_retried: bool,
    /// The try's error as the log may show it, with secrets masked.
    pub shown: Option<Error>,
}

impl Command for EndTry {
    type Answer = Option<CallEnd>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Option<CallEnd>> {
        let Self { task, name, mut end, is_repeatable, is_retried, shown } = self;
        let (Some(job), Some(mut step)) = (tx.open_job(task)?, tx.step::<Step>(task, &name)?) else {
            return Ok(Some(end));
        };
        if let Err(error) = &mut end.answer {
            // The caller hears only of the last try, which has to speak for the others.
            if step.may_have_run {
                error.may_have_run = Some(true);
                end.verdict = CallVerdict::Allow;
            }
            step.may_have_run = error.may_have_run != Some(false);
            step.failures += 1;
            step.all_failures += 1;
        }
        step.is_repeatable = is_repeatable;
        if let Some(error) = shown.filter(|_| is_retried) {
            tx.forget_try(task, &step_key(&name))?;
            tx.log(job.root, task, EventKind::StepRetried { step: name.clone(), error })?;
        } else {
            step.end = Some(end);
        }
        tx.store_step(task, &name, &step)?;
        Ok(step.end)
    }
}
