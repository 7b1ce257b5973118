//! Asking a person about a call, and taking the answer.

use rhizo_schemas::{
    Approval, ApprovalEnd, ApprovalId, ApprovalKind, Decision, Digest, Error, ErrorCode, EventKind, TaskId, text::clip,
};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::{
    defects::{Defect, planted},
    env::lock,
    ledger::{Sql, Tx},
    rules::json,
};

/// Whether a person can be asked about a tree's calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Presence {
    /// Somebody is there. This does not lift `NeverAsk`.
    There,
    /// Nobody is there, until somebody is or the node stops.
    Away,
    /// The operator wants to be asked, whatever they said before.
    Ask,
    /// The operator wants every request denied, for as long as the tree lasts.
    NeverAsk,
}

/// A call that was denied because nobody could be asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Denial {
    /// The id of its approval.
    pub id: ApprovalId,
    /// The agents from the root task down to the caller.
    pub chain: Vec<String>,
    /// What was called.
    pub operation: String,
    /// The start of its command or input, with secrets masked.
    pub summary: String,
}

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
        _ if rule.is_some() || tx.has_allowance(origin(tx, &asked)?, scope(&asked))? => {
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
    if tx.is_unattended(approval.root)? {
        return deny_unasked(tx, approval).map(Standing::Denied);
    }
    let (wake, decided) = oneshot::channel();
    lock(&tx.env.awaiting).insert(approval.id, wake);
    Ok(Standing::Waiting(Box::new(approval), decided))
}

fn deny_unasked(tx: &mut Tx<'_>, approval: Approval) -> Sql<Error> {
    withdraw(tx, approval.id, ApprovalEnd::Unattended)?;
    let error = unattended(&approval);
    let Approval { id, root, chain, operation, input, review, .. } = approval;
    let summary = tx.env.redactor().text(review.map_or_else(|| input.to_string(), |review| review.command));
    tx.store_denial(root, &Denial { id, chain, operation, summary: clip(&summary, 2000).into() })?;
    Ok(error)
}

/// Says whether a person can be asked about a tree's calls, those that wait included.
pub(crate) fn attend(tx: &mut Tx<'_>, root: TaskId, presence: Presence) -> Sql<()> {
    let lasts = matches!(presence, Presence::Ask | Presence::NeverAsk);
    if matches!(presence, Presence::There | Presence::Ask) {
        return tx.drop_unattended(root, lasts);
    }
    tx.store_unattended(root, lasts)?;
    for approval in tx.waiting_approvals()?.iter().filter(|approval| approval.root == root) {
        // The call wakes, asks again and is denied.
        lock(&tx.env.awaiting).remove(&approval.id);
    }
    Ok(())
}

/// The task that "for this task" means: the caller's root, or its nearest ancestor that another node sent.
///
/// Above that ancestor the chain is only another node's word. A job has an origin only by being that task or by
/// being sent by an open job that has it, so a permission ends with the last such job.
fn origin(tx: &Tx<'_>, approval: &Approval) -> Sql<TaskId> {
    if planted(Defect::BorrowedPermission) {
        return Ok(approval.root);
    }
    let mut task = approval.task;
    while let Some(job) = tx.job(task)?
        && job.sender.member.node == tx.env.node
        && let Some(parent) = tx.mail_of(task, job.id.mail)?.ok().and_then(|mail| mail.parent())
    {
        task = parent;
    }
    Ok(task)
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
    // Only here is it certain that nobody has denied the request.
    if decision == Decision::AllowAlways
        && let Some(save_rule) = &tx.env.save_rule
        && let Err(unsaved) = save_rule(&approval)
    {
        return Ok(Err(unsaved));
    }
    let decided = if decision == Decision::AllowForTask { allow_for_task(tx, &approval)? } else { vec![approval] };
    for approval in decided {
        tx.store_decision(approval.id, &decision)?;
        end(tx, approval, (&decision).into(), None)?;
    }
    Ok(Ok(()))
}

/// Stores the permission, and returns the waiting approvals that it covers.
fn allow_for_task(tx: &Tx<'_>, approval: &Approval) -> Sql<Vec<Approval>> {
    let task = origin(tx, approval)?;
    let allowed = scope(approval);
    tx.store_allowance(task, allowed)?;
    let mut covered = Vec::new();
    for waiting in tx.waiting_approvals()? {
        if waiting.root == approval.root && scope(&waiting) == allowed && origin(tx, &waiting)? == task {
            covered.push(waiting);
        }
    }
    Ok(covered)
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
