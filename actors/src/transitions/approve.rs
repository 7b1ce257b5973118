//! Asking a person about a call, and taking the answer.

use rhizo_schemas::{Approval, ApprovalId, Decision, Error, ErrorCode, EventKind};
use tokio::sync::oneshot;

use crate::{
    defects::{Defect, planted},
    env::lock,
    ledger::{Sql, Tx},
};

pub(crate) enum Standing {
    Allowed,
    Denied(Error),
    /// The receiver resolves once there is a decision.
    Waiting(Box<Approval>, oneshot::Receiver<()>),
}

/// Opens an approval, or finds where it stood. A decision holds only for the very call that it was given for.
pub(crate) fn ask(tx: &mut Tx<'_>, asked: Approval) -> Sql<Standing> {
    let operation = asked.operation.clone();
    let denied = |reason| Ok(Standing::Denied(Error::new(ErrorCode::Denied, format!("`{operation}` {reason}"))));
    let stored =
        tx.approval(asked.id)?.filter(|(it, _)| (&it.operation, &it.input) == (&asked.operation, &asked.input));
    let approval = match stored {
        Some((_, Some(Decision::Allow))) => return Ok(Standing::Allowed),
        Some((_, Some(_))) => return denied("was denied by the person who was asked; do not try another way"),
        Some((_, None)) if planted(Defect::PendingCountsAsAllowed) => return Ok(Standing::Allowed),
        Some((waiting, None)) => waiting,
        None => {
            tx.store_approval(&asked)?;
            tx.log(
                asked.root,
                asked.task,
                EventKind::ApprovalAsked { approval: asked.id, operation: operation.clone() },
            )?;
            asked
        }
    };
    if tx.env.approver.is_none() {
        withdraw(tx, approval.id)?;
        return denied("needs a person to confirm it, and nobody can be asked");
    }
    let (wake, decided) = oneshot::channel();
    lock(&tx.env.awaiting).insert(approval.id, wake);
    Ok(Standing::Waiting(Box::new(approval), decided))
}

/// Stores a person's answer, unless the approval no longer waits for one.
pub(crate) fn decide(tx: &mut Tx<'_>, id: ApprovalId, decision: Decision) -> Sql<bool> {
    let Some((approval, None)) = tx.approval(id)? else { return Ok(false) };
    tx.store_decision(id, &decision)?;
    end(tx, approval, Some(decision)).map(|()| true)
}

/// Takes back an approval that still waits.
pub(crate) fn withdraw(tx: &mut Tx<'_>, id: ApprovalId) -> Sql<()> {
    let Some((approval, None)) = tx.approval(id)? else { return Ok(()) };
    tx.drop_approval(id)?;
    end(tx, approval, None)
}

pub(crate) fn end(tx: &mut Tx<'_>, approval: Approval, decision: Option<Decision>) -> Sql<()> {
    // The call reads the ledger when it wakes, and so sees only what was committed.
    lock(&tx.env.awaiting).remove(&approval.id);
    let Approval { id, root, task, operation, .. } = approval;
    tx.log(root, task, EventKind::ApprovalEnded { approval: id, operation, decision })
}
