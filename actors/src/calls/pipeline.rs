//! The one way that a call takes, from a script, a model or a handler: grant, schema, record, execute, record.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt;
use rhizo_schemas::{CallSummary, Error, ErrorCode, EventKind, MAX_MAIL_BYTES, TaskId};
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{CallContext, GRACE, Work};
use crate::{
    Tool,
    actors::supervision::panic_message,
    defects::{Defect, planted},
    fleet::{Invoke, Nature},
    ledger::{CallState, Sql, Tx},
    ports::CallSeen,
    rules::outcome,
};

const MAX_RESULT_BYTES: usize = MAX_MAIL_BYTES;

type Answer = Result<Value, Error>;

/// One call's place in the ledger.
#[derive(Clone)]
struct Record {
    root: TaskId,
    task: TaskId,
    key: String,
    operation: String,
}

impl Work {
    /// Makes a call. `key` names it within the task, so that after a restart it is answered from the record.
    pub(crate) async fn call(
        self: &Arc<Self>,
        key: String,
        operation: &str,
        input: Value,
        cancelled: &CancellationToken,
    ) -> Answer {
        let context = CallContext { work: self.clone(), key: key.clone(), cancelled: cancelled.clone() };
        let checked =
            self.env.catalog.authorise(&self.profile, operation).and_then(|tool| Ok((tool, self.bind(tool, input)?)));
        let (allowed, invoke) = match checked {
            Ok((tool, invoke)) if tool.nature != Nature::Outside => return invoke(context).await,
            Ok((tool, invoke)) if !tool.has_effects() => return self.detach(operation, execute(invoke, context)).await,
            Ok((tool, invoke)) => (Ok(tool.replay_safe || planted(Defect::ReissueUnsafeCall)), Some(invoke)),
            Err(refusal) => (Err(refusal), None),
        };
        let irreplaceable = self.env.irreplaceable.token();
        let record = Record { root: self.job.row.root, task: self.job.task(), key, operation: operation.into() };
        let (env, opened) = (self.env.clone(), record.clone());
        let beginning = env.transact(move |tx| opened.begin(tx, allowed));
        let recorded = async move {
            let answer = match (beginning.await?, invoke) {
                (Some(answer), _) => return answer,
                (None, Some(invoke)) => execute(invoke, context).await,
                (None, None) => Err(lost()),
            };
            let answer = answer.map_err(|error| if error.may_have_run.is_none() { error.ran(true) } else { error });
            let answer = env.transact(move |tx| record.finish(tx, &answer).map(|()| answer)).await;
            drop(irreplaceable);
            answer?
        };
        self.detach(operation, recorded).await
    }

    /// Checks the input. In a simulation, the probe stands between the runtime and the tool.
    fn bind(&self, tool: &Tool, input: Value) -> Result<Invoke, Error> {
        let Some(probe) = self.env.probe.clone() else { return tool.bind(input) };
        let (invoke, tool) = (tool.bind(input.clone())?, tool.clone());
        Ok(Box::new(move |context| {
            let seen = CallSeen {
                task: context.task(),
                agent: context.agent().into(),
                key: context.idempotency_key(),
                operation: tool.name,
                input,
                access: tool.access,
                replay_safe: tool.replay_safe,
            };
            probe.call(seen, invoke(context))
        }))
    }

    /// Runs a call on a task of its own, so that it is recorded even if its caller stops waiting.
    async fn detach(&self, operation: &str, call: impl Future<Output = Answer> + Send + 'static) -> Answer {
        let (gone, halted) = (self.gone.clone(), self.env.halted.clone());
        let call = call.instrument(tracing::debug_span!(parent: &self.span, "call", operation));
        let running = self.calls.spawn(async move {
            tokio::select! {
                biased;
                () = halted.cancelled() => None,
                () = gone.cancelled() => None,
                answer = call => Some(answer),
            }
        });
        match running.await {
            Ok(Some(answer)) => answer,
            // The caller is going down too, and must not act on an answer that was never recorded.
            Ok(None) => std::future::pending().await,
            Err(_) => Err(lost()),
        }
    }
}

fn lost() -> Error {
    Error::new(ErrorCode::DispatchLost, "the call ended without an answer").ran(true)
}

async fn execute(invoke: Invoke, context: CallContext) -> Answer {
    let cancelled = context.cancelled.clone();
    if cancelled.is_cancelled() {
        return Err(Error::new(ErrorCode::Cancelled, "the call was cancelled before it began").ran(false));
    }
    let answer = tokio::select! {
        biased;
        answer = AssertUnwindSafe(invoke(context)).catch_unwind() => {
            answer.unwrap_or_else(|panic| Err(Error::failed(format!("the tool panicked: {}", panic_message(&*panic)))))
        }
        () = cancelled.cancelled().then(|()| tokio::time::sleep(GRACE)) => {
            Err(Error::new(ErrorCode::Cancelled, "the call was cancelled and did not end in time"))
        }
    };
    let value = answer.map_err(outcome::bounded)?;
    match value.to_string().len() {
        ..=MAX_RESULT_BYTES => Ok(value),
        size => Err(Error::new(
            ErrorCode::ResultTooLarge,
            format!("the call's result is {size} bytes, over 1 MiB; ask for less"),
        )),
    }
}

impl Record {
    /// Returns the answer if the call is not to run. `allowed` holds whether it is replay-safe, or its refusal.
    ///
    /// The record comes before today's grants: a call that ran must never be reported as denied.
    fn begin(&self, tx: &mut Tx<'_>, allowed: Result<bool, Error>) -> Sql<Option<Answer>> {
        let answer = match (tx.call_state(self.task, &self.key)?, allowed) {
            (CallState::Finished(answer), _) => return Ok(Some(answer)),
            _ if tx.open_job(self.task)?.is_none() => {
                return Ok(Some(Err(Error::new(ErrorCode::Cancelled, "the task has ended").ran(false))));
            }
            (CallState::New, Ok(_)) | (CallState::Started, Ok(true)) => {
                tx.start_call(self.task, &self.key)?;
                tx.log(self.root, self.task, EventKind::CallStarted { operation: self.operation.clone() })?;
                return Ok(None);
            }
            (CallState::New, Err(refusal)) => {
                // A task or note is its own record.
                let answer = Err(refusal.ran(tx.request(Some(self.task), &self.key)?.is_some()));
                return self.log_end(tx, &answer).map(|()| Some(answer));
            }
            (CallState::Started, _) => {
                let message = format!(
                    "a crash cut off `{}`; check whether it took effect before calling it again",
                    self.operation
                );
                Err(Error::new(ErrorCode::OutcomeUnknown, message).ran(true))
            }
        };
        self.finish(tx, &answer).map(|()| Some(answer))
    }

    fn finish(&self, tx: &mut Tx<'_>, answer: &Answer) -> Sql<()> {
        tx.finish_call(self.task, &self.key, answer)?;
        self.log_end(tx, answer)
    }

    fn log_end(&self, tx: &mut Tx<'_>, answer: &Answer) -> Sql<()> {
        let summary = CallSummary::new(&self.operation, answer.as_ref().err().map(|error| error.code));
        tx.log(self.root, self.task, EventKind::CallEnded(summary))
    }
}
