//! How a pass ended, and what it did on the way. Secrets are masked here, before anything is cut or stored.

use std::sync::Arc;

use rhizo_schemas::{CallSummary, CallVerdict, Error, ErrorCode, EventKind, PassReport, PassStatus, text::clip};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    calls::{Execution, Work},
    env::Env,
    rules::output::{LOGS_CUT, by_importance},
    transitions::end,
};

/// The report is an event, so it lists only so many calls.
const MAX_LISTED_CALLS: usize = 200;
const MAX_MESSAGE_BYTES: usize = 8000;
const MAX_LOG_LINES: usize = 4096;
const MAX_LINE_CHARACTERS: usize = 16_000;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Ended {
    pub(crate) result: Result<Value, Error>,
    pub(crate) report: PassReport,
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
pub(super) struct Tally {
    env: Arc<Env>,
    execution: Arc<Execution>,
    calls: Vec<CallSummary>,
    logs: Vec<String>,
    log_bytes: u64,
    logs_cut: bool,
}

impl Tally {
    pub(super) fn new(env: Arc<Env>, execution: Arc<Execution>) -> Self {
        Self { env, execution, calls: Vec::new(), logs: Vec::new(), log_bytes: 0, logs_cut: false }
    }

    /// Until it is settled, a call counts as cancelled before it began.
    pub(super) fn open(&mut self, operation: &str) {
        let effects = self.execution.catalog.has_effects(operation);
        // A script can put anything into the name of what it calls.
        let name = self.env.redactor().text(operation.into());
        self.calls.push(CallSummary::new(
            &name,
            Some(&Error::new(ErrorCode::Cancelled, "")),
            CallVerdict::Deny,
            effects,
        ));
    }

    pub(super) fn settle(&mut self, id: u32, error: Option<&Error>, verdict: CallVerdict) {
        if let Some(call) = self.calls.get_mut(id as usize) {
            *call = CallSummary::new(&call.operation, error, verdict, call.effects);
        }
    }

    /// Says at the top of the log which of these calls failed, since the script returned before it could hear.
    pub(super) fn note_unheard(&mut self, ids: &[u32]) {
        let calls = ids.iter().filter_map(|id| self.calls.get(*id as usize));
        let failed: Vec<_> = calls.filter_map(|call| Some((&call.operation, call.error?))).collect();
        if let Some((operation, code)) = failed.first() {
            let more = if failed.len() > 1 { format!(", and {} more failed", failed.len() - 1) } else { String::new() };
            self.logs.insert(0, format!("[of the calls that were not awaited, `{operation}` ended with {code}{more}]"));
        }
    }

    pub(super) fn log(&mut self, line: String) {
        if self.logs_cut {
            return;
        }
        let mut line = self.env.redactor().text(line);
        if let Some([(end, _), _]) =
            line.char_indices().skip(MAX_LINE_CHARACTERS - 1).take(2).collect::<Vec<_>>().first_chunk()
        {
            line.replace_range(*end.., "…");
        }
        self.log_bytes += line.len() as u64;
        if self.logs.len() == MAX_LOG_LINES || self.log_bytes > self.execution.limits.logs {
            self.cut_logs();
        } else {
            self.logs.push(line);
        }
    }

    pub(super) fn cut_logs(&mut self) {
        self.logs_cut = true;
    }

    pub(super) fn into_report(self) -> PassReport {
        let mut kept = by_importance(&self.calls);
        kept.truncate(MAX_LISTED_CALLS);
        kept.sort_unstable();
        let mut report = PassReport::default();
        report.calls_omitted = (self.calls.len() - kept.len()) as u32;
        report.calls = kept.into_iter().map(|place| self.calls[place].clone()).collect();
        report.logs = self.logs;
        report.logs.extend(self.logs_cut.then(|| LOGS_CUT.into()));
        report
    }
}

/// Replaces a pass's journal with its result, and cancels the tasks of the `abandoned` calls.
pub(crate) fn record(
    work: &Work,
    key: String,
    result: Result<Value, Failure>,
    mut report: PassReport,
    abandoned: Vec<String>,
) -> Ended {
    let (env, mut fault) = (&work.env, None);
    let result = result.map(|value| env.redactor().value(value)).map_err(|Failure { mut error, place, status }| {
        error = env.redactor().error(error);
        error.message = format!("{}{}", clip(&error.message, MAX_MESSAGE_BYTES), clip(&place, 150));
        (report.status, report.error) = (status, Some(error.code));
        // The flag of a call that was not caught speaks only for that call.
        if report.calls.iter().any(CallSummary::may_have_run) {
            error.may_have_run = Some(true);
        }
        if let Some(plain) = plain_message(error.code).filter(|_| status == PassStatus::Defect) {
            let engine = env.engine.as_ref().map_or("none", |engine| engine.version()).to_owned();
            let detail = clip(&std::mem::replace(&mut error.message, plain.into()), 4096).into_owned();
            tracing::error!(engine, detail, "the JavaScript engine failed");
            fault = Some(EventKind::EngineFault { engine, detail });
            error.may_have_run = Some(true);
        }
        error
    });
    let (root, task, agent) = (work.job.row.root, work.job.task(), work.profile.id);
    let ended = Ended { result, report };
    let stored = ended.clone();
    env.submit(move |tx| {
        for call in &abandoned {
            tx.request(Some(task), call)?.map(|(_, sent)| end::cancel(tx, agent, sent)).transpose()?;
        }
        tx.drop_journal(task, &key)?;
        tx.finish_call(task, &key, &stored)?;
        fault.into_iter().chain([EventKind::PassEnded(stored.report)]).try_for_each(|event| tx.log(root, task, event))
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
