//! Asking a person about a call, and taking the answer.

use rhizo_schemas::{
    Approval, ApprovalEnd, ApprovalId, ApprovalKind, Decision, Digest, Envelope, Error, ErrorCode, EventKind, TaskId,
    text::clip,
};
use serde::{Deserialize, Serialize};

use super::notifications;
use crate::{
    command::{Command, Query},
    defects::{Defect, planted},
    effect::Effect,
    rules::json,
    tables::{Denial, Sql, Tx},
};

/// How much of a note to the operator the inbox shows.
const MAX_NOTE_BYTES: usize = 16 * 1024;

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

/// What a call has to put to a person.
#[derive(Clone)]
pub struct ApprovalRequest {
    pub approval: Approval,
    /// The id of a saved rule that answers for the person.
    pub rule: Option<String>,
    /// The start of the call's command or input, with secrets masked, in case nobody can be asked.
    pub summary: String,
}

pub(super) enum ApprovalState {
    Allowed(Decision),
    Denied(Error),
    Waiting(Box<Approval>),
}

/// The decision that was given for this very call, with this very review.
pub(super) fn stored(tx: &Tx<'_>, asked: &Approval) -> Sql<Option<(Approval, Option<Decision>)>> {
    let is_same =
        |it: &Approval| (&it.operation, &it.input, &it.review) == (&asked.operation, &asked.input, &asked.review);
    Ok(tx.approval(asked.id)?.filter(|(stored, _)| is_same(stored)))
}

/// Opens an approval, or finds where it stood.
pub(super) fn ask(tx: &mut Tx<'_>, request: ApprovalRequest) -> Sql<ApprovalState> {
    let ApprovalRequest { approval: asked, rule, summary } = request;
    let approval = match stored(tx, &asked)? {
        Some((_, Some(Decision::Deny))) => {
            let message =
                format!("`{}` was denied by the person who was asked; do not try another way", asked.operation);
            return Ok(ApprovalState::Denied(Error::new(ErrorCode::Denied, message)));
        }
        Some((_, Some(Decision::DenyBecause(reason)))) => {
            let message = format!("`{}` was denied by the person who was asked, who says: {reason}", asked.operation);
            return Ok(ApprovalState::Denied(Error::new(ErrorCode::Denied, message)));
        }
        Some((_, Some(decision))) => return Ok(ApprovalState::Allowed(decision)),
        Some((_, None)) if planted(Defect::PendingCountsAsAllowed) => {
            return Ok(ApprovalState::Allowed(Decision::Allow));
        }
        _ if rule.is_some() || tx.has_allowance(origin(tx, &asked)?, scope(&asked))? => {
            let how = if rule.is_some() { ApprovalEnd::AllowedByRule } else { ApprovalEnd::AllowedForTask };
            tx.drop_approval(asked.id)?;
            return close(tx, asked, how, rule).map(|()| ApprovalState::Allowed(Decision::Allow));
        }
        Some((waiting, None)) => waiting,
        None => {
            tx.store_approval(&asked)?;
            let operation = asked.operation.clone();
            tx.log(asked.root, asked.task, EventKind::ApprovalAsked { approval: asked.id, operation })?;
            if !tx.is_unattended(asked.root)? {
                notifications::of_approval(tx, &asked)?;
            }
            asked
        }
    };
    if !tx.is_unattended(approval.root)? {
        return Ok(ApprovalState::Waiting(Box::new(approval)));
    }
    withdraw(tx, approval.id, ApprovalEnd::Unattended)?;
    let refusal = unattended(&approval);
    let Approval { id, root, chain, operation, .. } = approval;
    tx.store_denial(root, &Denial { id, chain, operation, summary })?;
    Ok(ApprovalState::Denied(refusal))
}

/// Says whether a person can be asked about a tree's calls, those that wait included.
pub struct Attend {
    pub root: TaskId,
    pub presence: Presence,
}

impl Command for Attend {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        let Self { root, presence } = self;
        let lasts = matches!(presence, Presence::Ask | Presence::NeverAsk);
        if matches!(presence, Presence::There | Presence::Ask) {
            return tx.drop_unattended(root, lasts);
        }
        tx.store_unattended(root, lasts)?;
        for approval in tx.waiting_approvals()?.iter().filter(|approval| approval.root == root) {
            // The call wakes, asks again and is denied.
            tx.emit(Effect::ApprovalChanged(approval.id));
        }
        Ok(())
    }
}

/// Takes the list of what this root's tree was denied because nobody could be asked.
pub struct TakeDenials(pub TaskId);

impl Command for TakeDenials {
    type Answer = Vec<Denial>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Vec<Denial>> {
        tx.take_denials(self.0)
    }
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
        && job.sender.member.node == tx.settings.node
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

/// Finds the waiting approval that a decision would end, or why it would not.
pub struct CheckDecision(pub Decide);

impl Query for CheckDecision {
    type Answer = Result<Approval, Error>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        self.0.check(tx)
    }
}

/// Stores a person's decision.
#[derive(Clone, Serialize, Deserialize)]
pub struct Decide {
    pub id: ApprovalId,
    pub decision: Decision,
    /// The fingerprint of the approval as the person saw it. Without one, the decision is for whatever waits.
    pub shown: Option<Digest>,
}

impl Decide {
    /// A decision on exactly this approval.
    pub fn on(approval: &Approval, decision: Decision) -> Self {
        Self { id: approval.id, decision, shown: Some(approval.fingerprint()) }
    }

    fn check(&self, tx: &Tx<'_>) -> Sql<Result<Approval, Error>> {
        let id = self.id;
        let Some((approval, None)) = tx.approval(id)? else {
            let message = format!("the approval {id} is not waiting: it was answered, or its task has ended");
            return Ok(Err(Error::new(ErrorCode::UnknownApproval, message)));
        };
        if self.shown.is_some_and(|shown| shown != approval.fingerprint()) {
            let message = format!("the approval {id} is not the one that was shown; review it again");
            return Ok(Err(Error::new(ErrorCode::KeyConflict, message)));
        }
        Ok(approval.accepts(&self.decision).map(|()| approval))
    }
}

impl Command for Decide {
    type Answer = Result<(), Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        let approval = match self.check(tx)? {
            Ok(approval) => approval,
            Err(refusal) => return Ok(Err(refusal)),
        };
        if approval.kind == ApprovalKind::Notice {
            return tx.drop_approval(self.id).map(Ok);
        }
        let decided = match self.decision {
            Decision::AllowForTask => allow_for_task(tx, &approval)?,
            Decision::AllowAlways => covered_by_rule(tx, &approval)?,
            _ => vec![approval],
        };
        for approval in decided {
            tx.store_decision(approval.id, &self.decision)?;
            close(tx, approval, (&self.decision).into(), None)?;
        }
        Ok(Ok(()))
    }
}

/// The waiting approvals that the rule of this one covers, itself among them.
///
/// A review offers a rule only for a command that a rule may cover, so no other is let through.
fn covered_by_rule(tx: &Tx<'_>, approval: &Approval) -> Sql<Vec<Approval>> {
    let offer = |approval: &Approval| approval.review.as_ref()?.always_prefix.clone();
    let Some(rule) = offer(approval) else { return Ok(vec![approval.clone()]) };
    let mut waiting = tx.waiting_approvals()?;
    waiting.retain(|other| offer(other).is_some_and(|words| words.starts_with(&rule)));
    Ok(waiting)
}

/// Puts an agent's note to the operator in the inbox, where it stays until it is dismissed.
pub(super) fn leave_note(tx: &mut Tx<'_>, mail: &Envelope) -> Sql<()> {
    let text = json::plain_of(&mail.body);
    let hash = Digest::of(&[mail.task.as_bytes()]);
    let id = ApprovalId::from_bytes(std::array::from_fn(|index| hash.as_bytes()[index]));
    let input = serde_json::json!({ "text": clip(&text, MAX_NOTE_BYTES) });
    let chain = vec![tx.label(mail.sender)?];
    let mut note = Approval::new(id, tx.now, (mail.root(), mail.task), chain, "note".into(), input);
    note.kind = ApprovalKind::Notice;
    tx.store_note(&note)?;
    notifications::of_approval(tx, &note)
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
pub(super) fn withdraw(tx: &mut Tx<'_>, id: ApprovalId, how: ApprovalEnd) -> Sql<bool> {
    let Some((approval, None)) = tx.approval(id)? else { return Ok(false) };
    tx.drop_approval(id)?;
    close(tx, approval, how, None).map(|()| true)
}

pub(super) fn close(tx: &mut Tx<'_>, approval: Approval, end: ApprovalEnd, rule: Option<String>) -> Sql<()> {
    tx.emit(Effect::ApprovalChanged(approval.id));
    let Approval { id, root, task, operation, .. } = approval;
    tx.log(root, task, EventKind::ApprovalEnded { approval: id, operation, end, rule })
}

pub(super) fn unattended(Approval { kind, operation, .. }: &Approval) -> Error {
    let need = match kind {
        ApprovalKind::Question => "a person to answer it",
        ApprovalKind::Escape => "a person to allow a command outside the sandbox",
        _ => "a person to confirm it",
    };
    Error::new(ErrorCode::Denied, format!("`{operation}` needs {need}, and nobody can be asked"))
}
