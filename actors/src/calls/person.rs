//! The part of the pipeline that asks a person, and the `user` module.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, LazyLock},
};

use futures_util::FutureExt;
use rhizo_schemas::{Approval, ApprovalEnd, ApprovalKind, Decision, Error};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::oneshot;

use super::{
    CallContext, Called, Execution, Work,
    record::{Begun, Record, Terms},
};
use crate::{Clearance, Module, Tool, rules::json, transitions::approve};

impl CallContext {
    /// What the call must put to a person, and the saved rule that answers for them.
    pub(super) fn needs(&self, tool: &Tool, input: &Value) -> Result<(Option<Approval>, Option<String>), Error> {
        let (kind, review, rule) = match tool.clear.as_ref().map_or(Ok(Clearance::Free), |clear| clear(self, input))? {
            Clearance::Free if !tool.confirm => return Ok((None, None)),
            Clearance::Free => (ApprovalKind::Confirm, None, None),
            Clearance::Question => (ApprovalKind::Question, None, None),
            Clearance::Install(shown) => {
                let mut approval = self.approval(shown);
                approval.kind = ApprovalKind::Install;
                return Ok((Some(approval), None));
            }
            Clearance::Escape(review, rule) => (ApprovalKind::Escape, Some(*review), rule),
        };
        let mut approval = self.approval(input.clone());
        (approval.kind, approval.review) = (kind, review);
        Ok((Some(approval), rule))
    }

    fn approval(&self, input: Value) -> Approval {
        let job = &self.work.job;
        let (now, chain) = (self.work.env.clock.now(), job.chain.iter().map(|link| link.agent.to_string()).collect());
        Approval::new(self.approval_id(), now, (job.row.root, job.task()), chain, self.operation.clone(), input)
    }

    /// Waits until a decision is stored, from the approver or from anywhere else. Otherwise returns how the call ended.
    pub(super) async fn await_person(
        &self,
        record: &Record,
        approval: Approval,
        decided: oneshot::Receiver<()>,
    ) -> Option<Called> {
        let (env, id) = (&self.work.env, approval.id);
        let asking = async { env.approver.as_ref()?(approval.clone()).await };
        let deciding = async {
            let answer = tokio::select! {
                biased;
                _ = decided => return None,
                answer = AssertUnwindSafe(asking).catch_unwind() => answer.unwrap_or(Some(Decision::Deny)),
            };
            let decision = match answer {
                None => return Some(ApprovalEnd::Unattended),
                Some(decision) if approval.accepts(&decision).is_ok() => decision,
                Some(Decision::AllowAlways | Decision::AllowForTask) if approval.kind != ApprovalKind::Question => {
                    Decision::Allow
                }
                Some(_) => Decision::Deny,
            };
            let storing = env.transact(move |tx| {
                let is_always = decision == Decision::AllowAlways;
                if let Err(error) = approve::decide(tx, id, decision)?
                    && is_always
                    && approve::decide(tx, id, Decision::Allow)?.is_ok()
                {
                    tracing::error!(%error, "a rule was not saved, so the call is allowed only this once");
                }
                Ok(())
            });
            let _ = storing.await;
            None
        };
        let how = self
            .cancelled
            .run_until_cancelled(self.work.slot.away(deciding))
            .await
            .unwrap_or(Some(ApprovalEnd::Withdrawn))?;
        let record = record.clone();
        env.transact(move |tx| record.withdraw(tx, &approval, how))
            .await
            .unwrap_or_else(|stopped| Some(Called::refused(stopped)))
    }
}

impl Work {
    /// Asks about something that an outside agent will do by itself.
    pub(crate) async fn confirm(self: &Arc<Self>, key: String, operation: &str, input: Value) -> Result<(), Error> {
        let execution = Execution::new(self, key.clone(), self.catalog(|_| false).await, None);
        let call = CallContext::new(self, &Arc::new(execution), key, operation);
        let (record, approval) = (Record::of(&call), Some(call.approval(input)));
        loop {
            let (opened, terms) =
                (record.clone(), Terms { replay_safe: false, approval: approval.clone(), rule: None });
            let ended = match self.env.transact(move |tx| opened.begin(tx, Ok(terms))).await? {
                Begun::Started(_) => {
                    return self.env.transact(move |tx| record.finish(tx, &Called::ran(Ok(Value::Null)))).await;
                }
                Begun::Waiting(approval, decided) => call.await_person(&record, *approval, decided).await,
                Begun::Replayed(called) | Begun::Ended(called) => Some(called),
            };
            if let Some(called) = ended {
                return called.answer.map(drop);
            }
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Question {
    #[schemars(length(min = 1, max = 8000))]
    #[expect(dead_code, reason = "the person reads it from the approval")]
    question: String,
}

#[derive(Serialize, JsonSchema)]
struct Answered {
    answer: String,
}

pub(crate) fn module() -> Module {
    static MODULE: LazyLock<Module> = LazyLock::new(|| {
        let ask = async |call: CallContext, _: Question| match call.cleared() {
            Some((_, Decision::Answer(answer))) => Ok(Answered { answer: answer.clone() }),
            _ => Err(Error::failed("the question has no answer")),
        };
        let tool = Tool::new("ask", "Ask the person a question, and wait. It is denied if nobody is there.", ask);
        let tool = tool.plain(|_, answered| json::plain(&answered["answer"]));
        Module::new("user").tool(tool.returns::<Answered>().replay_safe().clearance(|_, _| Ok(Clearance::Question)))
    });
    MODULE.clone()
}
