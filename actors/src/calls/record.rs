//! How a call ended, as the ledger keeps it and as the host is told.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rhizo_schemas::{Approval, ApprovalEnd, CallSummary, CallVerdict, Decision, Error, ErrorCode, EventKind, TaskId};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::oneshot;

use super::CallContext;
use crate::{
    defects::{Defect, planted},
    ledger::{CallState, Sql, Tx},
    rules::outcome,
    transitions::approve::{self, Standing},
};

/// How one call ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CallRecord {
    /// The task that it was made for.
    pub task: TaskId,
    /// Who made it.
    pub agent: String,
    /// What was called.
    pub operation: String,
    /// Its result, if it succeeded.
    pub value: Option<Value>,
    /// That result in words, if the tool [renders](crate::Tool::render) it.
    pub rendering: Option<String>,
    /// Why it failed.
    pub error: Option<Error>,
    /// Whether it ran.
    pub verdict: CallVerdict,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Called {
    pub(crate) answer: Result<Value, Error>,
    pub(crate) verdict: CallVerdict,
}

impl Called {
    /// What a tool answered. One that checks its caller or its input itself, as `files` does, can still refuse to run.
    pub(super) fn ran(answer: Result<Value, Error>) -> Self {
        let denied = matches!(&answer, Err(error) if error.code != ErrorCode::OperationFailed && error.may_have_run == Some(false));
        Self { answer, verdict: if denied { CallVerdict::Deny } else { CallVerdict::Allow } }
    }

    pub(super) fn refused(error: Error) -> Self {
        Self { answer: Err(error.ran(false)), verdict: CallVerdict::Deny }
    }
}

impl CallContext {
    /// Passes a call that has just ended by the host's hook. A panic there changes nothing.
    pub(super) fn tell_host(&self, called: Called) -> Called {
        let Some(on_call) = &self.work.env.on_call else { return called };
        let render = self.catalog().lease.get(&self.operation).and_then(|operation| operation.tool.render.as_ref());
        let value = called.answer.as_ref().ok();
        let record = CallRecord {
            task: self.task(),
            agent: self.agent().into(),
            operation: self.operation.clone(),
            value: value.cloned(),
            rendering: render
                .zip(value)
                .and_then(|(render, value)| catch_unwind(AssertUnwindSafe(|| render(value))).ok()),
            error: called.answer.as_ref().err().cloned(),
            verdict: called.verdict,
        };
        let _ = catch_unwind(AssertUnwindSafe(|| on_call(record)));
        called
    }
}

/// What the ledger must know of a call that was admitted.
#[derive(Clone)]
pub(super) struct Terms {
    pub(super) replay_safe: bool,
    pub(super) approval: Option<Approval>,
    /// The saved rule that stands in for the person.
    pub(super) rule: Option<String>,
}

pub(super) enum Begun {
    /// With what the person said, if one was needed.
    Started(Option<Decision>),
    /// For a person. The receiver resolves once there is a decision.
    Waiting(Box<Approval>, oneshot::Receiver<()>),
    /// It had ended before a restart.
    Replayed(Called),
    /// It is not to run.
    Ended(Called),
}

/// One call's place in the ledger.
#[derive(Clone)]
pub(super) struct Record {
    root: TaskId,
    task: TaskId,
    key: String,
    operation: String,
    effects: bool,
    is_resumed: bool,
}

impl Record {
    pub(super) fn of(call: &CallContext) -> Self {
        let effects = call.catalog().has_effects(&call.operation);
        let (key, operation) = (call.key.clone(), call.operation.clone());
        let job = &call.work.job.row;
        Self { root: job.root, task: call.task(), key, operation, effects, is_resumed: job.started }
    }

    /// The record comes before today's grants: a call that ran must never be reported as denied.
    pub(super) fn begin(&self, tx: &mut Tx<'_>, admitted: Result<Terms, Error>) -> Sql<Begun> {
        let refusal = match (tx.call_state(self.task, &self.key)?, admitted) {
            (CallState::Finished(called), _) => return Ok(Begun::Replayed(called)),
            (CallState::New, _) if tx.open_job(self.task)?.is_none() => {
                // Its records went with it, so an earlier session may have made this call.
                let answer = Err(outcome::task_has_ended().ran(self.is_resumed));
                return Ok(Begun::Ended(Called { answer, verdict: CallVerdict::Deny }));
            }
            (CallState::New, Ok(Terms { approval: None, .. })) => return self.start(tx, None),
            (CallState::New, Ok(Terms { approval: Some(approval), rule, .. })) => {
                match approve::ask(tx, approval, rule)? {
                    Standing::Allowed(decision) => return self.start(tx, Some(decision)),
                    Standing::Waiting(approval, decided) => return Ok(Begun::Waiting(approval, decided)),
                    Standing::Denied(refusal) => refusal,
                }
            }
            (CallState::New, Err(refusal)) => refusal,
            (CallState::Started, Ok(terms)) if terms.replay_safe || planted(Defect::ReissueUnsafeCall) => {
                let stored = terms.approval.map(|asked| approve::stored(tx, &asked)).transpose()?.flatten();
                return self.start(tx, stored.and_then(|(_, decision)| decision));
            }
            (CallState::Started, _) => {
                let message = format!(
                    "a crash cut off `{}`; check whether it took effect before calling it again",
                    self.operation
                );
                let called = Called::ran(Err(Error::new(ErrorCode::OutcomeUnknown, message).ran(true)));
                return self.finish(tx, &called).map(|()| Begun::Ended(called));
            }
        };
        // A task or note that was sent before a restart is its own record.
        let called = match tx.request(Some(self.task), &self.key)? {
            Some(_) => Called::ran(Err(refusal.ran(true))),
            None => Called::refused(refusal),
        };
        self.log_end(tx, &called).map(|()| Begun::Ended(called))
    }

    fn start(&self, tx: &mut Tx<'_>, decision: Option<Decision>) -> Sql<Begun> {
        tx.start_call(self.task, &self.key, &self.operation)?;
        tx.log(self.root, self.task, EventKind::CallStarted { operation: self.operation.clone() })?;
        Ok(Begun::Started(decision))
    }

    /// Ends a call that will get no decision. An `Unattended` one that has had its decision meanwhile goes on.
    pub(super) fn withdraw(&self, tx: &mut Tx<'_>, approval: &Approval, how: ApprovalEnd) -> Sql<Option<Called>> {
        let called = Called::refused(match (approve::withdraw(tx, approval.id, how)?, how) {
            (false, ApprovalEnd::Unattended) => return Ok(None),
            (true, ApprovalEnd::Unattended) => approve::unattended(approval),
            _ => Error::new(ErrorCode::Cancelled, "the call was cancelled while it waited for a person"),
        });
        self.log_end(tx, &called).map(|()| Some(called))
    }

    pub(super) fn finish(&self, tx: &mut Tx<'_>, called: &Called) -> Sql<()> {
        tx.finish_call(self.task, &self.key, called)?;
        self.log_end(tx, called)
    }

    fn log_end(&self, tx: &mut Tx<'_>, Called { answer, verdict }: &Called) -> Sql<()> {
        tx.log(
            self.root,
            self.task,
            EventKind::CallEnded(CallSummary::new(&self.operation, answer.as_ref().err(), *verdict, self.effects)),
        )
    }
}
