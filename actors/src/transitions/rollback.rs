//! A ledger that is an earlier state of itself: noticing that, holding what may have been done, and the operator's word.

use rhizo_schemas::{
    Ack, Envelope, Error, ErrorCode, EventKind, Identity, MailId, Mark, Outcome, Signed, TaskId, Verified,
};
use serde::{Deserialize, Serialize};

use super::{
    end::{self, Ending},
    start,
};
use crate::{
    defects::{Defect, planted},
    env::lock,
    ledger::{Asked, RollbackRow, Sql, Tx},
    rules::admission::Standing,
};

/// What becomes of the work that may have been done already, when a [`Rollback`](crate::Rollback) is accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InDoubt {
    /// It goes on from where the backup has it. What it did after the backup, it does again.
    Resume,
    /// It ends as cancelled, and its sender is told that it may have run.
    Cancel,
}

/// Holds all open work, and begins to catch up with the peers.
pub(crate) fn notice(tx: &mut Tx<'_>, evidence: &str) -> Sql<()> {
    if planted(Defect::IgnoreRollback) {
        return Ok(());
    }
    let peers = tx.peers()?;
    let is_open = !peers.is_empty() || tx.has_timers()?;
    tx.store_rollback(RollbackRow { id: tx.env.id(MailId::new), epoch: tx.epoch()?, is_open })?;
    peers.into_iter().try_for_each(|peer| tx.ask_peer(peer))?;
    // The lost state may have seen them used.
    tx.delete_unused_tickets()?;
    for job in tx.open_jobs()? {
        hold_in_doubt(tx, job.id.task, job.root)?;
        lock(&tx.env.paused).insert(job.root);
    }
    *lock(&tx.env.run) = None;
    tx.env.peers_to_ask.notify_waiters();
    tracing::warn!(evidence, "the state was restored from a backup; open work is held until that is accepted");
    tx.log_about(None, EventKind::RollbackNoticed { evidence: evidence.into() })
}

/// Notices a rollback on a peer's proof, unless the node is catching up already.
pub(super) fn notice_by_peer(tx: &mut Tx<'_>, evidence: &str) -> Sql<()> {
    if tx.is_catching_up()? { Ok(()) } else { notice(tx, evidence) }
}

fn hold_in_doubt(tx: &Tx<'_>, task: TaskId, root: TaskId) -> Sql<()> {
    // So however it ends, nobody is told that it never ran.
    tx.mark_started(task, None)?;
    tx.hold_job(task, root, true)
}

/// Holds a new job from another node if the lost state may have had it, or may have revoked its sender.
pub(super) fn hold_arrival(tx: &Tx<'_>, mail: &Envelope) -> Sql<()> {
    let Some(rollback) = tx.rollback()? else { return Ok(()) };
    if tx.open_job(mail.task)?.is_none() {
        return Ok(());
    }
    let in_doubt = match tx.asked(mail.sender.node)? {
        Asked::Never => false,
        Asked::Silent => rollback.is_open || mail.id.made_at() <= rollback.id.made_at(),
        Asked::Answered(heard) => mail.id.made_at() <= heard,
    };
    if in_doubt {
        hold_in_doubt(tx, mail.task, mail.root())
    } else if rollback.is_open {
        tx.hold_job(mail.task, mail.root(), false)
    } else {
        Ok(())
    }
}

/// Ends the hold. Without `force`, every peer must have repeated what this node has lost.
pub(crate) fn accept(tx: &mut Tx<'_>, in_doubt: Option<InDoubt>, force: bool) -> Sql<Result<(), Error>> {
    let refuse = |message: String| Ok(Err(Error::new(ErrorCode::InvalidInput, message)));
    let Some(pending) = tx.pending_rollback()? else { return refuse("no rollback waits to be accepted".into()) };
    if !pending.awaited_nodes.is_empty() && !force {
        return refuse(format!(
            "this node has yet to catch up with {}. Both must be running, on this release or a later one; upgrade or \
             revoke a node that cannot answer, or force it",
            pending.awaited_nodes.join(", ")
        ));
    }
    if !pending.in_doubt.is_empty() && in_doubt.is_none() {
        return refuse("some held work may have been done already; say whether to --resume or --cancel it".into());
    }
    for (task, is_in_doubt) in tx.held_jobs()? {
        let Some(job) = tx.open_job(task)? else { continue };
        let why = if tx.standing(Identity::of_node(job.sender.member.node))? != Standing::Current {
            "its sender has left the mesh"
        } else if is_in_doubt && in_doubt == Some(InDoubt::Cancel) {
            "its node was restored from a backup, and the operator cancelled the work that was open"
        } else {
            continue;
        };
        let error = Error::new(ErrorCode::Cancelled, why).ran(job.started);
        end::finish(tx, &job, Ending::error(Outcome::Cancelled, error))?;
    }
    for root in tx.close_rollback()? {
        // A node that works only on request keeps its hold on the trees that nobody has asked for.
        if tx.env.works_on_all || tx.first_open_job_under(root)?.is_none() {
            // It fails only for a tree of another fleet, which stays for that fleet.
            let _ = start::resume(tx, root)?;
        }
    }
    tx.env.alarms_changed.notify_waiters();
    tx.log_about(None, EventKind::RollbackAccepted {}).map(Ok)
}

/// The mark for an acknowledgement that is sent once this has committed.
pub(crate) fn next_mark(tx: &Tx<'_>) -> Sql<Mark> {
    let run = *lock(&tx.env.run).get_or_insert_with(|| tx.env.id(MailId::new));
    tx.next_mark(run)
}

/// Takes the mark of an acknowledgement, which is a peer's or is this node's own that a peer has sent back.
///
/// If a peer has started anew, this returns its last acknowledgement from before, to send back.
pub(crate) fn take_mark(tx: &mut Tx<'_>, ack: &Verified<Ack>) -> Sql<Option<Signed<Ack>>> {
    let Some(mark) = Mark::of(ack) else { return Ok(None) };
    if ack.node == tx.env.node {
        return check_own_mark(tx, mark).map(|()| None);
    }
    if tx.standing(Identity::of_node(ack.node))? != Standing::Current {
        return Ok(None);
    }
    let earlier = tx.marked_ack(ack.node)?;
    match earlier.as_ref().and_then(|earlier| Mark::of(&earlier.claim().ok()?)) {
        Some(known) if known.run == mark.run && known.number >= mark.number => Ok(None),
        Some(known) if known.run == mark.run => tx.store_marked_ack(ack.node, ack.signed()).map(|()| None),
        _ => tx.store_marked_ack(ack.node, ack.signed()).map(|()| earlier),
    }
}

fn check_own_mark(tx: &mut Tx<'_>, mark: Mark) -> Sql<()> {
    let is_known_loss = tx.rollback()?.is_some_and(|rollback| mark.run.made_at() < rollback.id.made_at());
    if is_known_loss || tx.has_made(mark)? {
        return Ok(());
    }
    tx.write_off_run(mark.run)?;
    *lock(&tx.env.run) = None;
    notice_by_peer(tx, "a peer has an acknowledgement that this ledger never gave")
}
