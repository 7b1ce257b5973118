//! What waits for a person, and answering it.

use rhizo_schemas::{
    Approval, ApprovalEnd, ApprovalId, ApprovalKind, Decision, Digest, Error, ErrorCode, TaskId, Timestamp,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    refusal::invalid,
    route::{Call, Nothing},
};
use crate::{
    ApprovalPrompt, Records,
    service::{Decide, Request},
};

/// A call, a question or a notice that waits for a person.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Approval")]
pub(super) struct ApprovalView {
    id: ApprovalId,
    /// Stands for all that is shown here. A decision must repeat it.
    fingerprint: Digest,
    kind: ApprovalKind,
    asked_at: Timestamp,
    root: TaskId,
    task: TaskId,
    /// The agents that the work came through. The last one asks.
    chain: Vec<String>,
    /// What is to be called, such as `shell.run`.
    operation: String,
    input: Value,
    /// What is wanted, such as "wants to call bank.refund".
    wish: String,
    /// What to show a person: labels and lines, with invisible characters escaped.
    review: Vec<(&'static str, String)>,
    /// Whether `allow_always` is offered.
    always: bool,
}

impl ApprovalView {
    fn of(approval: Approval) -> Self {
        let ApprovalPrompt { wish, rows } = ApprovalPrompt::of(&approval);
        let always = approval.accepts(&Decision::AllowAlways).is_ok();
        let fingerprint = approval.fingerprint();
        let Approval { id, kind, asked_at, root, task, chain, operation, input, .. } = approval;
        Self { id, fingerprint, kind, asked_at, root, task, chain, operation, input, wish, review: rows, always }
    }

    /// The approvals that a tree cannot go on without.
    pub(super) fn blocking(records: &Records, root: TaskId) -> Result<Vec<Self>, Error> {
        Ok(records.approvals_blocking(root)?.into_iter().map(Self::of).collect())
    }
}

#[derive(Serialize, JsonSchema)]
pub(super) struct ApprovalList {
    /// The oldest comes first.
    approvals: Vec<ApprovalView>,
}

pub(super) async fn list(call: Call<Nothing>) -> Result<ApprovalList, Error> {
    let approvals = call.site.read(Records::approvals)?;
    Ok(ApprovalList { approvals: approvals.into_iter().map(ApprovalView::of).collect() })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Deciding {
    decision: Choice,
    /// The answer to a question, or the reason for a denial. The agent gets it.
    text: Option<String>,
    /// That of the approval as it was shown. If the approval has changed since, the decision is refused.
    fingerprint: Digest,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Choice {
    Allow,
    AllowForTask,
    AllowAlways,
    Deny,
    Answer,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Decided {
    id: ApprovalId,
    end: ApprovalEnd,
    /// Whether a node is running. Otherwise the task goes on when one starts.
    running: bool,
}

pub(super) async fn decide(call: Call<Deciding>) -> Result<Decided, Error> {
    let id = call.part("id").parse().map_err(|error: Error| Error::new(ErrorCode::UnknownApproval, error.message))?;
    let Deciding { decision, text, fingerprint } = call.input;
    let decision = match (decision, text) {
        (Choice::Allow, None) => Decision::Allow,
        (Choice::AllowForTask, None) => Decision::AllowForTask,
        (Choice::AllowAlways, None) => Decision::AllowAlways,
        (Choice::Deny, reason) => Decision::denial(&reason.unwrap_or_default()),
        (Choice::Answer, text) => Decision::Answer(text.unwrap_or_default()),
        (_, Some(_)) => return Err(invalid("`text` goes only with `deny` and `answer`")),
    };
    let end = ApprovalEnd::from(&decision);
    let asked = call.site.errand::<()>(Request::Decide(Decide { id, decision, shown: Some(fingerprint) })).await?;
    Ok(Decided { id, end, running: asked.is_running })
}
