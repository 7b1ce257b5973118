//! Catching up after a rollback: the restored node asks, and each peer repeats all that still matters.

use std::time::Duration;

use rhizo_schemas::{
    CatchUp, CatchUpStep, Error, ErrorCode, Frame, Identity, Item, Kind, MailId, MemberRecord, NodeId, Roster, Signed,
    TaskId, Timestamp, Verified,
};

use super::{agents, end, exchange, rollback};
use crate::{
    command::{Command, Query},
    defects::{Defect, planted},
    rules::admission::Membership,
    tables::{Asked, MemberRow, Sql, Tx},
};

/// Keeps a request well within a frame.
const MAX_AWAITED: u32 = 20_000;

/// Repeating reads all stored mail, so a peer cannot ask for that more often.
const BETWEEN_REPEATS: Duration = Duration::from_secs(10);

/// The frames with which a restored node asks each peer that has yet to answer.
pub struct CatchUpRequests;

impl Query for CatchUpRequests {
    type Answer = Vec<(NodeId, Frame)>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        let Some(rollback) = tx.rollback()? else { return Ok(Vec::new()) };
        let mut requests = Vec::new();
        for peer in tx.silent_peers()? {
            let step = CatchUpStep::Request { awaited: tx.awaited_from(peer, MAX_AWAITED)? };
            requests.push((peer, frame(tx, peer, rollback.id, step)));
        }
        Ok(requests)
    }
}

/// Whether the node was restored from a backup, and the operator has yet to accept that.
pub struct IsCatchingUp;

impl Query for IsCatchingUp {
    type Answer = bool;

    fn read(&self, tx: &Tx<'_>) -> Sql<bool> {
        tx.is_catching_up()
    }
}

fn frame(tx: &Tx<'_>, to: NodeId, rollback: MailId, step: CatchUpStep) -> Frame {
    Frame::CatchUp(Signed::new(
        &CatchUp { mesh: tx.settings.mesh, from: tx.settings.node, to, rollback, step },
        &tx.settings.key,
    ))
}

/// Takes a peer's request or answer. Answers with what to send back.
pub struct ReceiveCatchUp(pub Verified<CatchUp>);

impl Command for ReceiveCatchUp {
    type Answer = Option<Frame>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Option<Frame>> {
        let said = &self.0;
        if said.to != tx.settings.node {
            return Ok(None);
        }
        match (tx.membership(Identity::of_node(said.from))?, &said.step) {
            (Membership::Current, CatchUpStep::Request { awaited }) => answer(tx, said, awaited),
            (Membership::Current, CatchUpStep::Answer { heard, forgotten }) => {
                take_answer(tx, said, *heard, forgotten).map(|()| None)
            }
            // One of the two was revoked, and the other has forgotten that.
            (Membership::Former, CatchUpStep::Request { .. }) => Ok(tx
                .roster()?
                .map(|roster| Frame::Items { from: tx.settings.node, items: vec![Item::Roster(roster)] })),
            _ => Ok(None),
        }
    }
}

fn answer(tx: &mut Tx<'_>, asked: &CatchUp, awaited: &[TaskId]) -> Sql<Option<Frame>> {
    let peer = asked.from;
    match tx.peer_rollback(peer)? {
        Some(known) if known.id == asked.rollback => {
            if tx.has_entries_up_to(peer, known.last_entry)? {
                return Ok(None);
            }
            let mut forgotten = Vec::new();
            for &task in awaited.iter().take(MAX_AWAITED as usize) {
                if tx.job(task)?.is_none_or(|job| job.sender.member.node != peer) {
                    forgotten.push(task);
                }
            }
            Ok(Some(frame(tx, peer, asked.rollback, CatchUpStep::Answer { heard: known.heard, forgotten })))
        }
        Some(known) if known.heard <= tx.now && tx.now < known.heard + BETWEEN_REPEATS => Ok(None),
        _ => {
            if !planted(Defect::RepeatNothing) {
                repeat(tx, peer)?;
            }
            tx.store_peer_rollback(peer, asked.rollback).map(|()| None)
        }
    }
}

/// Queues again all that the peer may have lost. What it still has takes no second effect.
fn repeat(tx: &mut Tx<'_>, peer: NodeId) -> Sql<()> {
    if let Some(roster) = tx.roster()? {
        tx.enqueue(peer, &Item::Roster(roster), None, Timestamp::MAX)?;
    }
    for record in [tx.records_of_node(tx.settings.node)?, tx.records_of_node(peer)?].concat() {
        tx.enqueue(peer, &Item::Member(record), None, Timestamp::MAX)?;
    }
    for seq in tx.live_mail_to(peer)? {
        let Some((_, signed)) = tx.signed_mail(seq)? else { continue };
        let Ok(mail) = signed.claim() else { continue };
        let is_task = mail.kind == Kind::Task;
        let is_over = tx.delegation(mail.task)?.is_none_or(|sent| sent.outcome.is_some());
        if is_over && mail.kind == Kind::Signal {
            // It would wait for its task, which is not repeated.
            tx.dequeue(peer, Item::Mail(signed).digest())?;
        } else if is_over && is_task {
            // It is over. The cancel ends a job that the backup has as open, and keeps a late copy from running.
            end::send_cancel(tx, mail.task, mail.sender, mail.recipient.member, mail.expires)?;
        } else {
            let item = Item::Mail(signed);
            tx.dequeue(peer, item.digest())?;
            tx.enqueue(peer, &item, is_task.then_some(mail.task), mail.expires)?;
        }
    }
    Ok(())
}

fn take_answer(tx: &mut Tx<'_>, answer: &CatchUp, heard: Timestamp, forgotten: &[TaskId]) -> Sql<()> {
    let peer = answer.from;
    if tx.rollback()?.is_none_or(|own| own.id != answer.rollback) || !matches!(tx.asked(peer)?, Asked::Silent) {
        return Ok(());
    }
    for &task in forgotten {
        if let Some(sent) = tx.delegation(task)?.filter(|sent| sent.outcome.is_none() && sent.recipient.node == peer) {
            let message = "this node was restored from a backup, and the other no longer has the task or its reply";
            end::give_up(tx, &sent, Error::new(ErrorCode::Undeliverable, message).ran(true))?;
        }
    }
    tx.store_answer(peer, heard)
}

/// On the owner's node, takes a roster that a peer has shown. One that the ledger lacks was signed by a lost state.
pub(super) fn take_own_roster(tx: &mut Tx<'_>, shown: &Verified<Roster>) -> Sql<()> {
    let stored = tx.roster_of(shown.epoch)?;
    if stored.as_ref() == Some(shown.signed()) {
        return Ok(());
    }
    let is_newer = shown.epoch > tx.epoch()?;
    // A gap before the latest is a roster of the lost state that a later one has replaced already.
    if stored.is_none() && !is_newer {
        return Ok(());
    }
    let open = tx.rollback()?.filter(|rollback| rollback.is_open);
    let last_shared = open.map_or(tx.epoch()?, |rollback| rollback.epoch).min(shown.epoch.saturating_sub(1));
    let listed = |roster: Option<Signed<Roster>>| roster.and_then(|it| it.claim().ok()).map(|it| it.nodes);
    let shared = listed(tx.roster_of(last_shared)?).unwrap_or_default();
    let current = listed(tx.roster()?).unwrap_or_default();

    // Both states may have signed rosters. A node stays only if neither has revoked it.
    let mut merged = Vec::new();
    for node in &shown.nodes {
        match tx.membership(Identity::of_node(node.id))? {
            Membership::Current => merged.push(node.clone()),
            // Later on, an old roster is no reason to let a node in.
            Membership::Unknown if is_newer || open.is_some() => merged.push(node.clone()),
            _ => {}
        }
    }
    for node in &current {
        let was_revoked = shared.iter().any(|old| old.id == node.id) || (is_newer && !tx.has_enrolled(node.id)?);
        if !was_revoked && merged.iter().all(|other| other.id != node.id && other.name != node.name) {
            merged.push(node.clone());
        }
    }
    let has_same_nodes = merged.len() == current.len() && merged.iter().all(|a| current.iter().any(|b| a.id == b.id));
    if !is_newer && has_same_nodes {
        return Ok(());
    }
    if is_newer && merged == shown.nodes {
        exchange::put_in_force(tx, shown)?;
    } else {
        // It fails only for nodes that the owner never listed.
        let _ = exchange::sign_roster(tx, merged, tx.epoch()?.max(shown.epoch) + 1)?;
    }
    rollback::notice_by_peer(tx, "a peer has a roster that this ledger never signed")
}

/// Takes a record of this node's own agent from a peer. If a lost state signed it, a newer one replaces it everywhere.
pub(super) fn take_own_member(tx: &mut Tx<'_>, shown: &Verified<MemberRecord>) -> Sql<()> {
    let id = shown.member;
    let is_lost = tx.member(id)?.is_none_or(|known| {
        let differs = known.remote != shown.remote || (shown.remote && known.description != shown.description);
        known.version < shown.version
            || (known.version == shown.version && differs)
            || (shown.removed && !known.removed)
    });
    if !is_lost {
        return Ok(());
    }
    rollback::notice_by_peer(tx, "a peer has a record of an agent that this ledger never signed")?;
    if shown.removed {
        agents::remove(tx, id.key)?;
    }
    let next = match tx.member(id)? {
        Some(known) => {
            MemberRow { version: known.version.max(shown.version), removed: known.removed || shown.removed, ..known }
        }
        // Its key was lost with the state that made it.
        None => MemberRow {
            id,
            version: shown.version,
            name: shown.name.clone(),
            description: String::new(),
            remote: false,
            removed: true,
        },
    };
    agents::publish(tx, next)?;
    agents::sync(tx)
}
