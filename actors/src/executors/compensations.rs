//! Running the compensations of a task that did not complete, the last first.

use std::sync::Arc;

use rhizo_ledger::{
    UndoCall,
    commands::{Cancel, EndCompensation, NextCompensation, SentUnder, StepCall, step_key},
    rules::outcome,
};
use rhizo_schemas::{Error, ErrorCode, Retry, TaskId, fleet::Span};
use serde_json::Value;
use tokio::time::sleep;

use crate::{
    handles::StepOptions,
    session::{
        Execution, Session,
        steps::{self, StepUse},
    },
};

/// The waits between these tries add up to about four minutes.
const USUAL_RETRY: Retry = Retry::attempts(10);

/// One that fails does not keep the others from running.
pub(super) async fn run(session: &Arc<Session>, task: TaskId) -> Result<Value, Error> {
    let env = &session.env;
    while let Some((number, call)) = env.query(NextCompensation(task)).await? {
        session.unless_held().await;
        let error = make(session, number, call).await.err().map(|error| env.redactor().error(error));
        if session.cancelled.is_cancelled() {
            return Err(outcome::task_has_ended());
        }
        env.commit(EndCompensation { task, number, error }).await?;
    }
    Ok(Value::Null)
}

/// Makes one call as a step, within its time.
async fn make(
    session: &Arc<Session>,
    number: u32,
    UndoCall { operation, input, retry }: UndoCall,
) -> Result<Value, Error> {
    let name = format!("compensation {number}");
    let key = step_key(&name);
    let execution = Arc::new(Execution::new(session, key.clone(), session.catalog_for(&operation).await, None));
    let options = StepOptions { name, retry: retry.or(Some(USUAL_RETRY)) };
    let step = StepUse { options, asker: String::new(), call: StepCall { operation, input }, fingerprint: None };
    let limit = session.env.fleet().settings.limits.compensation;
    let mut calling = Box::pin(steps::call(&execution, step));
    tokio::select! {
        biased;
        end = &mut calling => return end.answer,
        () = sleep(limit) => execution.cancelled.cancel(),
    }
    let Err(error) = calling.await.answer else { return Ok(Value::Null) };
    if let Some(task) = session.env.query(SentUnder { job: session.job.task(), key }).await? {
        // The key may name a note, which cannot be cancelled.
        let _ = session.env.commit(Cancel { by: session.profile.id, task }).await?;
    }
    let message = format!("it did not succeed within {}; see `limits.compensation`", Span(limit));
    Err(Error::new(ErrorCode::DeadlineExceeded, message).ran(error.may_have_run != Some(false)))
}
