//! The part of the pipeline that asks a person.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use rhizo_ledger::commands::{ApprovalRequest, CallEnd, CallId, Decide, WithdrawCall};
use rhizo_schemas::{Approval, ApprovalEnd, ApprovalKind, Decision, Error, ErrorCode, text::clip};
use serde_json::Value;
use tokio::sync::oneshot;

use super::Session;
use crate::{
    fleet::{ApprovalNeed, Tool},
    handles::CallContext,
};

/// What a call of this tool must put to a person, if anything.
pub(super) fn needed(
    session: &Session,
    call: &CallContext,
    tool: &Tool,
    input: &Value,
) -> Result<Option<ApprovalRequest>, Error> {
    let need = match &tool.approval_policy {
        Some(policy) => policy(call, input)?,
        None => ApprovalNeed::None,
    };
    if matches!(need, ApprovalNeed::None) && !tool.confirm {
        return Ok(None);
    }
    Ok(Some(request(session, call, need, input.clone())))
}

pub(super) fn request(session: &Session, call: &CallContext, need: ApprovalNeed, input: Value) -> ApprovalRequest {
    let job = &session.job;
    let chain = job.chain.iter().map(|link| link.agent.to_string()).collect();
    let now = session.env.clock.now();
    let mut approval =
        Approval::new(call.approval_id(), now, (job.row.root, job.task()), chain, call.operation.clone(), input);
    let mut rule = None;
    match need {
        ApprovalNeed::None | ApprovalNeed::Confirm => {}
        ApprovalNeed::Question => approval.kind = ApprovalKind::Question,
        ApprovalNeed::Install(shown) => {
            approval.kind = ApprovalKind::Install;
            approval.input = shown;
        }
        ApprovalNeed::Escape(review, saved) => {
            approval.kind = ApprovalKind::Escape;
            approval.review = Some(*review);
            rule = saved;
        }
    }
    let asked = approval.review.as_ref().map_or_else(|| approval.input.to_string(), |review| review.command.clone());
    let summary = clip(&session.env.redactor().text(asked), 2000).into_owned();
    ApprovalRequest { approval, rule, summary }
}

/// Waits until an approval has `changed`, through the approver or from anywhere else. Otherwise returns how its call ended.
pub(super) async fn wait(
    session: &Session,
    call: &CallContext,
    id: &CallId,
    approval: Approval,
    changed: oneshot::Receiver<()>,
) -> Option<CallEnd> {
    let asking = session.slot.away(ask(session, &approval, changed));
    let reason = match call.cancelled.run_until_cancelled(asking).await {
        Some(Asked::Changed) => return None,
        Some(Asked::NobodyThere) => ApprovalEnd::Unattended,
        None => ApprovalEnd::Withdrawn,
    };
    let withdrawing = session.env.commit(WithdrawCall { call: id.clone(), approval, reason });
    withdrawing.await.unwrap_or_else(|stopped| Some(CallEnd::refused(stopped)))
}

enum Asked {
    Changed,
    NobodyThere,
}

async fn ask(session: &Session, approval: &Approval, changed: oneshot::Receiver<()>) -> Asked {
    let env = &session.env;
    let asking = async { env.ports.approver.as_ref()?(approval.clone()).await };
    let answer = tokio::select! {
        biased;
        _ = changed => return Asked::Changed,
        answer = AssertUnwindSafe(asking).catch_unwind() => answer.unwrap_or(Some(Decision::Deny)),
    };
    let Some(answer) = answer else { return Asked::NobodyThere };
    let decision = fitted(approval, answer);
    let is_always = decision == Decision::AllowAlways;
    if let Err(error) = env.decide(Decide::on(approval, decision)).await
        && is_always
        && error.code != ErrorCode::UnknownApproval
    {
        tracing::error!(%error, "a rule was not saved, so the call is allowed only this once");
        // Whatever comes of it, the call asks the ledger again.
        let _ = env.decide(Decide::on(approval, Decision::Allow)).await;
    }
    Asked::Changed
}

/// The nearest decision that an approval accepts, and never a wider one.
fn fitted(approval: &Approval, decision: Decision) -> Decision {
    match decision {
        _ if approval.accepts(&decision).is_ok() => decision,
        Decision::AllowAlways | Decision::AllowForTask if approval.kind != ApprovalKind::Question => Decision::Allow,
        _ => Decision::Deny,
    }
}
