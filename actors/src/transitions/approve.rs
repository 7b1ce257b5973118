//! Asking a person about a call, and taking the answer.

use rhizo_schemas::{Approval, ApprovalEnd, ApprovalId, ApprovalKind, Decision, Digest, Error, ErrorCode, EventKind};
use tokio::sync::oneshot;

use crate::{
    defects::{Defect, planted},
    env::lock,
    ledger::{Sql, Tx},
    rules::json,
};

pub(crate) enum Standing {
    Allowed(Decision),
    Denied(Error),
    /// The receiver resolves once there is a decision.
    Waiting(Box<Approval>, oneshot::Receiver<()>),
}

/// The decision that was given for this very call, with this very review.
pub(crate) fn stored(tx: &Tx<'_>, asked: &Approval) -> Sql<Option<(Approval, Option<Decision>)>> {
    let is_same =
        |it: &Approval| (&it.operation, &it.input, &it.review) == (&asked.operation, &asked.input, &asked.review);
    Ok(tx.approval(asked.id)?.filter(|(stored, _)| is_same(stored)))
}

/// Opens an approval, or finds where it stood. `rule` is the id of a saved rule that allows it.
pub(crate) fn ask(tx: &mut Tx<'_>, asked: Approval, rule: Option<String>) -> Sql<Standing> {
    let approval = match stored(tx, &asked)? {
        Some((_, Some(Decision::Deny))) => {
            let message =
                format!("`{}` was denied by the person who was asked; do not try another way", asked.operation);
            return Ok(Standing::Denied(Error::new(ErrorCode::Denied, message)));
        }
        Some((_, Some(decision))) => return Ok(Standing::Allowed(decision)),
        Some((_, None)) if planted(Defect::PendingCountsAsAllowed) => return Ok(Standing::Allowed(Decision::Allow)),
        _ if rule.is_some() || tx.has_allowance(asked.root, scope(&asked))? => {
            let how = if rule.is_some() { ApprovalEnd::AllowedByRule } else { ApprovalEnd::AllowedForTask };
            tx.drop_approval(asked.id)?;
            return end(tx, asked, how, rule).map(|()| Standing::Allowed(Decision::Allow));
        }
        Some((waiting, None)) => waiting,
        None => {
            tx.store_approval(&asked)?;
            let operation = asked.operation.clone();
            tx.log(asked.root, asked.task, EventKind::ApprovalAsked { approval: asked.id, operation })?;
            asked
        }
    };
    let (wake, decided) = oneshot::channel();
    lock(&tx.env.awaiting).insert(approval.id, wake);
    Ok(Standing::Waiting(Box::new(approval), decided))
}

/// What "for this task" covers: an operation, but of escapes and of an outside agent's commands only the same one.
fn scope(approval: &Approval) -> Digest {
    let command = approval.review.as_ref().map(|review| (&review.argv, &review.env, &review.cwd));
    let input = ["acp.execute", "acp.other"].contains(&approval.operation.as_str()).then_some(&approval.input);
    Digest::of(&[json::text(&(approval.kind, &approval.operation, command, input)).as_bytes()])
}

/// Stores a person's decision.
pub(crate) fn decide(tx: &mut Tx<'_>, id: ApprovalId, decision: Decision) -> Sql<Result<(), Error>> {
    let Some((approval, None)) = tx.approval(id)? else {
        let message = format!("the approval {id} is not waiting: it was answered, or its task has ended");
        return Ok(Err(Error::new(ErrorCode::UnknownApproval, message)));
    };
    if let Err(unfit) = approval.accepts(&decision) {
        return Ok(Err(unfit));
    }
    if approval.kind == ApprovalKind::Notice {
        return tx.drop_approval(id).map(Ok);
    }
    let (root, covered) = (approval.root, scope(&approval));
    let mut decided = vec![approval];
    if decision == Decision::AllowForTask {
        tx.store_allowance(root, covered)?;
        decided = tx.waiting_approvals()?.into_iter().filter(|it| it.root == root && scope(it) == covered).collect();
    }
    for approval in decided {
        tx.store_decision(approval.id, &decision)?;
        end(tx, approval, (&decision).into(), None)?;
    }
    Ok(Ok(()))
}

/// Takes back an approval, and returns whether it was still waiting.
pub(crate) fn withdraw(tx: &mut Tx<'_>, id: ApprovalId, how: ApprovalEnd) -> Sql<bool> {
    let Some((approval, None)) = tx.approval(id)? else { return Ok(false) };
    tx.drop_approval(id)?;
    end(tx, approval, how, None).map(|()| true)
}

pub(crate) fn end(tx: &mut Tx<'_>, approval: Approval, end: ApprovalEnd, rule: Option<String>) -> Sql<()> {
    // The call reads the ledger when it wakes, and so sees only what was committed.
    lock(&tx.env.awaiting).remove(&approval.id);
    let Approval { id, root, task, operation, .. } = approval;
    tx.log(root, task, EventKind::ApprovalEnded { approval: id, operation, end, rule })
}

pub(crate) fn unattended(Approval { kind, operation, .. }: &Approval) -> Error {
    let need = match kind {
        ApprovalKind::Question => "a person to answer it",
        ApprovalKind::Escape => "a person to allow a command outside the sandbox",
        _ => "a person to confirm it",
    };
    Error::new(ErrorCode::Denied, format!("`{operation}` needs {need}, and nobody can be asked"))
}
