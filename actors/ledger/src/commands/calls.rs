//! The record of each call with effects, from which it is answered after a restart.

use std::marker::PhantomData;

use rhizo_schemas::{
    Approval, ApprovalEnd, CallSummary, CallVerdict, Decision, Error, ErrorCode, EventKind, Image, TaskId,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::approve::{self, ApprovalRequest, ApprovalState};
use crate::{
    command::{Command, Query},
    defects::{Defect, planted},
    rules::{json, outcome},
    tables::{CallState, Sql, Tx},
};

/// How a call ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct CallEnd {
    pub answer: Result<Value, Error>,
    pub verdict: CallVerdict,
}

impl CallEnd {
    /// What a tool answered. A tool that checks its caller or its input itself, as `files` does, can still refuse to run.
    pub fn ran(answer: Result<Value, Error>) -> Self {
        let is_refusal = |error: &Error| error.code != ErrorCode::OperationFailed && error.may_have_run == Some(false);
        let verdict = if answer.as_ref().is_err_and(is_refusal) { CallVerdict::Deny } else { CallVerdict::Allow };
        Self { answer, verdict }
    }

    pub fn refused(error: Error) -> Self {
        Self { answer: Err(error.ran(false)), verdict: CallVerdict::Deny }
    }
}

/// Names one call.
#[derive(Clone)]
pub struct CallId {
    pub root: TaskId,
    pub task: TaskId,
    /// Names the call within its task, the same after a restart.
    pub key: String,
    pub operation: String,
    pub has_effects: bool,
    /// Whether an earlier session of the task may have made the call.
    pub is_resumed: bool,
}

/// The conditions under which a call may run.
#[derive(Clone)]
pub struct CallConditions {
    pub replay_safe: bool,
    /// What a person has to allow first.
    pub approval: Option<ApprovalRequest>,
}

/// Commits that a call is about to run, or finds why it should not.
///
/// The record comes before today's grants: a call that ran must never be reported as denied.
pub struct BeginCall {
    pub call: CallId,
    /// The call's conditions, or why today's grants, schema or guards refuse it.
    pub admitted: Result<CallConditions, Error>,
}

/// What follows a [`BeginCall`].
#[derive(Debug)]
pub enum CallStart {
    /// The call may run, with what the person said if one was needed.
    Run(Option<Decision>),
    /// The call waits for this approval, and should begin again once that has changed.
    Wait(Box<Approval>),
    /// The call had ended before a restart.
    Replayed(CallEnd),
    /// The call is not to run.
    Ended(CallEnd),
}

impl Command for BeginCall {
    type Answer = CallStart;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<CallStart> {
        let Self { call, admitted } = self;
        match tx.call_state(call.task, &call.key)? {
            CallState::Finished(end) => Ok(CallStart::Replayed(end)),
            CallState::Started => call.begin_again(tx, admitted.ok()),
            CallState::New => call.begin_first(tx, admitted),
        }
    }
}

impl CallId {
    fn begin_first(&self, tx: &mut Tx<'_>, admitted: Result<CallConditions, Error>) -> Sql<CallStart> {
        if tx.open_job(self.task)?.is_none() {
            // The task's records went with it, so an earlier session may have made this call.
            let answer = Err(outcome::task_has_ended().ran(self.is_resumed));
            return Ok(CallStart::Ended(CallEnd { answer, verdict: CallVerdict::Deny }));
        }
        let refusal = match admitted.map(|conditions| conditions.approval) {
            Ok(None) => return self.start(tx, None),
            Ok(Some(request)) => match approve::ask(tx, request)? {
                ApprovalState::Allowed(decision) => return self.start(tx, Some(decision)),
                ApprovalState::Waiting(approval) => return Ok(CallStart::Wait(approval)),
                ApprovalState::Denied(refusal) => refusal,
            },
            Err(refusal) => refusal,
        };
        // A task or note that was sent before a restart is its own record.
        let end = match tx.request(Some(self.task), &self.key)? {
            Some(_) => CallEnd::ran(Err(refusal.ran(true))),
            None => CallEnd::refused(refusal),
        };
        self.log_end(tx, &end)?;
        Ok(CallStart::Ended(end))
    }

    /// Begins a call that a crash cut off, if that is safe.
    fn begin_again(&self, tx: &mut Tx<'_>, conditions: Option<CallConditions>) -> Sql<CallStart> {
        if let Some(conditions) = conditions
            && (conditions.replay_safe || planted(Defect::ReissueUnsafeCall))
        {
            let stored = match &conditions.approval {
                Some(request) => approve::stored(tx, &request.approval)?,
                None => None,
            };
            return self.start(tx, stored.and_then(|(_, decision)| decision));
        }
        let message =
            format!("a crash cut off `{}`; check whether it took effect before calling it again", self.operation);
        let end = CallEnd::ran(Err(Error::new(ErrorCode::OutcomeUnknown, message).ran(true)));
        self.finish(tx, &end)?;
        Ok(CallStart::Ended(end))
    }

    fn start(&self, tx: &mut Tx<'_>, decision: Option<Decision>) -> Sql<CallStart> {
        tx.start_call(self.task, &self.key, &self.operation)?;
        tx.log(self.root, self.task, EventKind::CallStarted { operation: self.operation.clone() })?;
        Ok(CallStart::Run(decision))
    }

    fn finish(&self, tx: &mut Tx<'_>, end: &CallEnd) -> Sql<()> {
        tx.finish_call(self.task, &self.key, &json::text(end))?;
        self.log_end(tx, end)
    }

    fn log_end(&self, tx: &mut Tx<'_>, end: &CallEnd) -> Sql<()> {
        let summary = CallSummary::new(&self.operation, end.answer.as_ref().err(), end.verdict, self.has_effects);
        tx.log(self.root, self.task, EventKind::CallEnded(summary))
    }
}

/// Records how a call ended, and gives that back.
pub struct FinishCall {
    pub call: CallId,
    pub end: CallEnd,
}

impl Command for FinishCall {
    type Answer = CallEnd;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<CallEnd> {
        self.call.finish(tx, &self.end)?;
        Ok(self.end)
    }
}

/// Ends a call that will get no decision. An `Unattended` call that has had its decision meanwhile goes on.
pub struct WithdrawCall {
    pub call: CallId,
    pub approval: Approval,
    pub reason: ApprovalEnd,
}

impl Command for WithdrawCall {
    type Answer = Option<CallEnd>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Option<CallEnd>> {
        let was_waiting = approve::withdraw(tx, self.approval.id, self.reason)?;
        let refusal = match self.reason {
            ApprovalEnd::Unattended if !was_waiting => return Ok(None),
            ApprovalEnd::Unattended => approve::unattended(&self.approval),
            _ => Error::new(ErrorCode::Cancelled, "the call was cancelled while it waited for a person"),
        };
        let end = CallEnd::refused(refusal);
        self.call.log_end(tx, &end)?;
        Ok(Some(end))
    }
}

/// The result that an open task has stored under a key.
pub struct StoredResult<T> {
    task: TaskId,
    key: String,
    result: PhantomData<fn() -> T>,
}

impl<T> StoredResult<T> {
    pub fn new(task: TaskId, key: String) -> Self {
        Self { task, key, result: PhantomData }
    }
}

impl<T: DeserializeOwned + Send + 'static> Query for StoredResult<T> {
    type Answer = Option<T>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Option<T>> {
        match tx.call_state(self.task, &self.key)? {
            CallState::Finished(result) => Ok(Some(result)),
            CallState::New | CallState::Started => Ok(None),
        }
    }
}

/// Keeps an image for the model that an execution serves. Answers with the image's number, unless there are too many.
pub struct StoreImage {
    pub task: TaskId,
    pub execution: String,
    /// Names the image within its execution, so that a call which runs again replaces its own.
    pub origin: String,
    pub image: Image,
    pub most: u32,
}

impl Command for StoreImage {
    type Answer = Option<u32>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Option<u32>> {
        tx.store_image(self.task, &self.execution, &self.origin, &self.image, self.most)
    }
}

/// The images that the calls of an execution have collected.
pub struct ImagesOf {
    pub task: TaskId,
    pub execution: String,
}

impl Query for ImagesOf {
    type Answer = Vec<Image>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Vec<Image>> {
        tx.images(self.task, &self.execution)
    }
}

/// What a tool remembers under a key, such as the versions of a file that a conversation has seen.
pub struct Recall {
    /// The first task of the conversation.
    pub conversation: TaskId,
    pub key: String,
}

impl Query for Recall {
    type Answer = Option<String>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Option<String>> {
        tx.file_seen(self.conversation, &self.key)
    }
}

/// Stores what [`Recall`] finds.
pub struct Remember {
    pub conversation: TaskId,
    pub key: String,
    pub value: String,
}

impl Command for Remember {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        tx.store_file_seen(self.conversation, &self.key, &self.value)
    }
}

/// Logs something that changes no other state.
pub struct Log {
    /// The root and the task that the event belongs to, if any.
    pub about: Option<(TaskId, TaskId)>,
    pub event: EventKind,
}

impl Command for Log {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        tx.log_about(self.about, self.event)
    }
}
