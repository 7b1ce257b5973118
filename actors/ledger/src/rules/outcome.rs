//! What a task's end means to its sender.

use rhizo_schemas::{
    Compensation, CompensationOutcome, Envelope, Error, ErrorCode, Kind, Outcome, Remarks, TaskId, TaskReport,
};
use serde_json::Value;

use super::json;

/// The result or error in a reply.
pub(crate) fn of_reply(reply: &Envelope) -> Result<Value, Error> {
    if reply.kind == Kind::Reply(Outcome::Completed) {
        return json::parse(&reply.body, ErrorCode::ResultNotJson);
    }
    // A newer node may use a code that this one lacks.
    let mut error = serde_json::from_str(&reply.body)
        .map_or_else(|_| Error::new(ErrorCode::TaskFailed, &reply.body).ran(true), bounded);
    // Only a node of the first release says this. It cannot tell the default limit from one that was set.
    if error.code == ErrorCode::InvalidConfig && error.message.starts_with("a limit in dollars needs the `price`") {
        error.message.push_str("; or upgrade Rhizo on that agent's node, which runs the first release");
    }
    Err(error)
}

pub(crate) fn remarks(reply: &Envelope) -> Remarks {
    serde_json::from_str(&reply.options).unwrap_or_default()
}

/// Puts compensations into a report. Many callers see only the error, so that tells of any that did not complete.
pub(crate) fn add_compensations(report: &mut TaskReport, compensations: Vec<Compensation>) {
    let mut unfinished = compensations.iter().filter(|it| it.outcome != CompensationOutcome::Completed);
    if let Some(error) = &mut report.error
        && let Some(first) = unfinished.next()
    {
        let count = 1 + unfinished.count();
        error.message += &format!("; {count} of its {} compensations did not complete", compensations.len());
        error.message += &format!(", such as `{}`", first.operation);
    }
    report.compensations = compensations;
}

/// What an agent that delegated to `to` gets: a failure becomes `TaskFailed`, unless a limit caused it.
pub fn for_delegator(report: TaskReport, to: &str) -> Result<Value, Error> {
    let outcome = report.outcome;
    report.into_result().map_err(|cause| {
        if outcome != Outcome::Failed {
            return cause;
        }
        let code = if cause.code.is_limit() { cause.code } else { ErrorCode::TaskFailed };
        let mut error = Error::new(code, format!("the task for `{to}` failed: {}", cause.origin().message));
        error.may_have_run = cause.may_have_run;
        error.caused_by(cause)
    })
}

/// An error built by hand, brought within the bounds that its constructors keep.
pub fn bounded(error: Error) -> Error {
    let mut within = Error::new(error.code, error.message);
    within.may_have_run = error.may_have_run;
    match error.cause {
        Some(cause) => within.caused_by(bounded(*cause)),
        None => within,
    }
}

pub fn unknown_task(task: TaskId) -> Error {
    Error::new(ErrorCode::UnknownTask, format!("this sender has sent no task {task}; use an id that it was given"))
}

/// What a session is told of whatever it tries after its task has ended.
pub fn task_has_ended() -> Error {
    Error::new(ErrorCode::Cancelled, "the task has ended")
}
