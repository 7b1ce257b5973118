//! A ledger that is an earlier state of itself: noticing that, holding what may have been done, and the operator's word.

use rhizo_schemas::{
    Ack, Envelope, Error, ErrorCode, EventKind, Identity, MailId, Mark, NodeId, Outcome, Signed, TaskId, Verified,
};
use serde::{Deserialize, Serialize};

use super::{
    end::{self, Ending},
    schedules,
    start::Resume,
};
use crate::{
    command::Command,
    defects::{Defect, planted},
    effect::Effect,
    rules::admission::Membership,
    tables::{Asked, RollbackRow, Sql, Tx},
};

/// What becomes of the work that may have been done already, when a rollback is accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InDoubt {
    /// It goes on from where the backup has it. What it did after the backup, it does again.
    Resume,
    /// It ends as cancelled, and its sender is told that it may have run.
    Cancel,
}

/// Holds all open work, and begins to catch up with the peers.
pub(super) fn notice(tx: &mut Tx<'_>, evidence: &str) -> Sql<()> {
    if planted(Defect::IgnoreRollback) {
        return Ok(());
    }
    let peers = tx.peers()?;
    let is_open = !peers.is_empty() || tx.has_timers()?;
    tx.store_rollback(RollbackRow { id: tx.id(MailId::new), epoch: tx.epoch()?, is_open })?;
    for peer in peers {
        tx.ask_peer(peer)?;
    }
    // The lost state may have seen them used.
    tx.delete_unused_tickets()?;
    // And it may have made the runs that now look missed.
    tx.forget_timings()?;
    schedules::sync(tx)?;
    for job in tx.open_jobs()? {
        hold_in_doubt(tx, job.id.task, job.root)?;
        tx.emit(Effect::Paused(job.root));
    }
    tx.memory.run = None;
    tx.emit(Effect::PeersToAsk);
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

/// Ends the hold that follows a restore from a backup.
pub struct AcceptRollback {
    /// Needed if any held work may have been done.
    pub in_doubt: Option<InDoubt>,
    /// Whether to go on although a peer has yet to repeat what this node has lost.
    pub force: bool,
}

impl Command for AcceptRollback {
    type Answer = Result<(), Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        let Self { in_doubt, force } = self;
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
            let why = if tx.membership(Identity::of_node(job.sender.member.node))? != Membership::Current {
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
            if tx.settings.works_on_all || tx.first_open_job_under(root)?.is_none() {
                // It fails only for a tree of another fleet, which stays for that fleet.
                let _ = Resume(root).apply(tx)?;
            }
        }
        tx.emit(Effect::AlarmsChanged);
        tx.log_about(None, EventKind::RollbackAccepted {}).map(Ok)
    }
}

/// On a new connection to this peer: answers with the peer's latest marked acknowledgement, and a new mark of this node's.
pub struct ExchangeMarks(pub NodeId);

impl Command for ExchangeMarks {
    type Answer = (Option<Signed<Ack>>, Mark);

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        Ok((tx.marked_ack(self.0)?, next_mark(tx)?))
    }
}

/// The mark for an acknowledgement that is sent once this has committed.
pub(super) fn next_mark(tx: &mut Tx<'_>) -> Sql<Mark> {
    let run = tx.memory.run.unwrap_or_else(|| tx.id(MailId::new));
    tx.memory.run = Some(run);
    tx.next_mark(run)
}

/// Takes the mark of an acknowledgement, which is a peer's or is this node's own that a peer has sent back.
///
/// If a peer has started anew, this returns its last acknowledgement from before, to send back.
pub(super) fn take_mark(tx: &mut Tx<'_>, ack: &Verified<Ack>) -> Sql<Option<Signed<Ack>>> {
    let Some(mark) = Mark::of(ack) else { return Ok(None) };
    if ack.node == tx.settings.node {
        return check_own_mark(tx, mark).map(|()| None);
    }
    if tx.membership(Identity::of_node(ack.node))? != Membership::Current {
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
    tx.memory.run = None;
    notice_by_peer(tx, "a peer has an acknowledgement that this ledger never gave")
}
