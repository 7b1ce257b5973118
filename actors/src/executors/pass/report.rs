//! How a pass ended, and what it did on the way. Secrets are masked here, before anything is cut or stored.

use std::sync::Arc;

use rhizo_ledger::{commands::FinishPass, rules::json};
use rhizo_schemas::{CallSummary, CallVerdict, Error, ErrorCode, EventKind, PassReport, PassStatus, text::clip};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::log::Log;
use crate::{
    rules::{
        attempts::{Attempt, INPUT_BYTES, importance},
        output::{self, Shown},
        pending_calls::Observer,
        shorten,
    },
    session::{Execution, Session},
};

/// The report is an event, so it lists only so many calls.
const MAX_LISTED_CALLS: usize = 200;
const MAX_MESSAGE_BYTES: usize = 8000;

pub(super) const STEERED: &str =
    "the script was stopped where it waited for other agents, and the rest of it has not run";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Ended {
    pub(crate) result: Result<Value, Error>,
    report: PassReport,
    /// Every call with its input, if a model must be told of them. They are no part of the report, which is an event.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    attempts: Vec<Attempt>,
}

impl Ended {
    /// Whether a note from the operator has stopped the pass.
    pub(crate) fn was_steered(&self) -> bool {
        self.report.status == PassStatus::Interrupted
            && self.result.as_ref().is_err_and(|error| error.message == STEERED)
    }

    /// What a model is shown of the pass, within `budget` bytes.
    pub(crate) fn show(self, budget: usize) -> Shown {
        output::of_pass(self.result, &self.report, &self.attempts, budget)
    }
}

/// What a pass did, besides its result.
#[derive(Default)]
pub(crate) struct PassAccount {
    report: PassReport,
    attempts: Vec<Attempt>,
    is_for_model: bool,
}

pub(crate) struct Failure {
    error: Error,
    /// The end of the message, which is kept however long the rest is.
    place: String,
    pub(super) status: PassStatus,
}

impl Failure {
    /// What a script threw, or a call's error that it did not catch.
    pub(super) fn thrown(error: Error, place: String) -> Self {
        Self {
            status: if error.code == ErrorCode::DispatchLost { PassStatus::Defect } else { PassStatus::Failed },
            error,
            place,
        }
    }
}

/// What stopped a script from outside.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use ErrorCode::{BadResponse, Cancelled, DeadlineExceeded, ReplayDiverged, SandboxCrashed, SandboxUnavailable};
        let status = match error.code {
            Cancelled | DeadlineExceeded => PassStatus::Interrupted,
            SandboxCrashed | SandboxUnavailable | BadResponse | ReplayDiverged => PassStatus::Defect,
            _ => PassStatus::Failed,
        };
        Self { error, place: String::new(), status }
    }
}

/// A pass's calls and logs so far.
pub(super) struct ReportBuilder {
    execution: Arc<Execution>,
    /// Whether a model will read how the pass ended. Only then are inputs kept.
    pub(super) is_for_model: bool,
    attempts: Vec<Attempt>,
    /// Whether a call failed after the script had returned, other than by being cancelled.
    has_unheard_failure: bool,
    notes: Vec<String>,
    log: Log,
}

impl ReportBuilder {
    pub(super) fn new(execution: Arc<Execution>, is_for_model: bool) -> Self {
        let log = Log::new(execution.limits.logs as usize);
        Self { execution, is_for_model, attempts: Vec::new(), has_unheard_failure: false, notes: Vec::new(), log }
    }

    fn brief(&self, input: &str) -> Value {
        if !self.is_for_model || input.len() as u64 > self.execution.limits.arguments {
            return Value::Null;
        }
        let input = json::parse(input, ErrorCode::InvalidInput).unwrap_or_default();
        shorten::value(&self.execution.session.env.redactor().value(input), INPUT_BYTES)
    }

    /// Says at the top of the log which of these calls failed, since the script returned before it could hear.
    pub(super) fn note_unheard(&mut self, ids: &[u32]) {
        let calls = ids.iter().filter_map(|id| self.attempts.get(*id as usize));
        let failed: Vec<_> = calls.filter_map(|Attempt { call, .. }| Some((&call.operation, call.error?))).collect();
        self.has_unheard_failure = failed.iter().any(|(_, code)| *code != ErrorCode::Cancelled);
        if let Some((operation, code)) = failed.first() {
            let more = if failed.len() > 1 { format!(", and {} more failed", failed.len() - 1) } else { String::new() };
            self.notes.push(format!("[of the calls that were not awaited, `{operation}` ended with {code}{more}]"));
        }
    }

    pub(super) fn into_account(self, has_failed: bool) -> PassAccount {
        let mut kept: Vec<usize> = (0..self.attempts.len()).collect();
        kept.sort_by_key(|&place| importance(&self.attempts[place].call));
        kept.truncate(MAX_LISTED_CALLS);
        kept.sort_unstable();
        let mut report = PassReport::default();
        report.calls_omitted = (self.attempts.len() - kept.len()) as u32;
        report.calls = kept.into_iter().map(|place| self.attempts[place].call.clone()).collect();
        report.logs = self.notes;
        report.logs.extend(self.log.into_lines());
        let must_tell = self.is_for_model && (has_failed || self.has_unheard_failure);
        let attempts = if must_tell { self.attempts } else { Vec::new() };
        PassAccount { report, attempts, is_for_model: self.is_for_model }
    }
}

impl Observer for ReportBuilder {
    fn logged(&mut self, line: String) {
        self.log.push(self.execution.session.env.redactor().text(line));
    }

    fn logs_cut(&mut self) {
        self.log.cut();
    }

    /// Until it is settled, a call counts as cancelled before it began.
    fn opened(&mut self, operation: &str, input: &str) {
        let effects = self.execution.catalog.has_effects(operation);
        // A script can put anything into the name of what it calls.
        let name = self.execution.session.env.redactor().text(operation.into());
        let call = CallSummary::new(&name, Some(&Error::new(ErrorCode::Cancelled, "")), CallVerdict::Deny, effects);
        self.attempts.push(Attempt { call, input: self.brief(input) });
    }

    fn settled(&mut self, id: u32, error: Option<&Error>, verdict: CallVerdict) {
        if let Some(Attempt { call, .. }) = self.attempts.get_mut(id as usize) {
            *call = CallSummary::new(&call.operation, error, verdict, call.effects);
        }
    }
}

/// Replaces a pass's journal with its result, and cancels the tasks of the `abandoned` calls.
pub(crate) fn record(
    session: &Session,
    key: String,
    result: Result<Value, Failure>,
    PassAccount { mut report, attempts, is_for_model }: PassAccount,
    abandoned: Vec<String>,
) -> Ended {
    let env = &session.env;
    let mut fault = None;
    let result = result.map(|value| env.redactor().value(value)).map_err(|Failure { mut error, place, status }| {
        // The message is masked apart, since an error that is built anew loses the end of a long one.
        let message = env.redactor().text(std::mem::take(&mut error.message));
        error = env.redactor().error(error);
        error.message = format!("{}{}", shorten::text(&message, MAX_MESSAGE_BYTES), clip(&place, 150));
        report.status = status;
        report.error = Some(error.code);
        // The flag of a call that was not caught speaks only for that call.
        if report.calls.iter().any(CallSummary::may_have_run) {
            error.may_have_run = Some(true);
        }
        if let Some(plain) = plain_message(error.code).filter(|_| status == PassStatus::Defect) {
            let engine = env.ports.engine.as_ref().map_or("none", |engine| engine.version()).to_owned();
            let detail = clip(&std::mem::replace(&mut error.message, plain.into()), 4096).into_owned();
            tracing::error!(engine, detail, "the JavaScript engine failed");
            fault = Some(EventKind::EngineFault { engine, detail });
            error.may_have_run = Some(true);
        }
        error
    });
    let ended = Ended { result, report, attempts };
    let mut stored = ended.clone();
    if is_for_model && let Ok(result) = &mut stored.result {
        // Twice what can be shown, so that after a restart it is still cut, and said to be.
        *result = shorten::value(result, 2 * session.limits().output as usize);
    }
    env.submit(FinishPass {
        root: session.job.row.root,
        task: session.job.task(),
        agent: session.profile.id,
        pass: key,
        result: json::text(&stored),
        abandoned,
        events: fault.into_iter().chain([EventKind::PassEnded(stored.report)]).collect(),
    });
    ended
}

/// What a script's author is told in place of the engine's own words.
fn plain_message(code: ErrorCode) -> Option<&'static str> {
    match code {
        ErrorCode::SandboxCrashed | ErrorCode::BadResponse => {
            Some("the sandbox failed; calls that it had made may have taken effect, so check before running it again")
        }
        ErrorCode::ReplayDiverged => Some(
            "the script could not be resumed after a restart, and was stopped before any new effect; \
             its earlier calls may have taken effect",
        ),
        _ => None,
    }
}
