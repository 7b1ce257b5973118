//! What other nodes send: mail, membership and acknowledgements.

use std::time::Duration;

use rhizo_schemas::{
    Ack, Envelope, Error, ErrorCode, EventKind, Identity, Item, Mark, MemberRecord, NodeId, Outcome, Refusal, Roster,
    RosterNode, Signed, Timestamp, Verdict, Verified, Verifier,
};

use super::{
    admit, catch_up,
    end::{self, Ending},
    nodes, rollback,
};
use crate::{
    command::{Command, Query},
    effect::Effect,
    rules::{
        admission::{self, Membership},
        budget::show_chain,
    },
    tables::{Sql, Tx},
};

/// How long a node that was dropped from the roster is still sent the news.
const FAREWELL: Duration = Duration::from_secs(60 * 60);

/// An item after the checks that need no ledger.
pub enum Checked {
    Mail(Verified<Envelope>),
    Roster(Verified<Roster>),
    Member(Verified<MemberRecord>),
    Refused(Option<Envelope>, Refusal),
}

impl Checked {
    pub fn of(item: Item, verifier: &Verifier) -> Self {
        let (claim, checked) = match item {
            Item::Mail(mail) => (
                mail.claim().ok(),
                verifier.verify(mail).and_then(|mail| admission::well_formed(&mail).map(|()| Self::Mail(mail))),
            ),
            Item::Roster(roster) => (None, verifier.verify(roster).map(Self::Roster)),
            Item::Member(record) => (None, verifier.verify(record).map(Self::Member)),
        };
        checked.unwrap_or_else(|refusal| Self::Refused(claim, refusal))
    }
}

/// Lets the items of a frame take effect. Answers with the verdict on each, and a mark for the acknowledgement.
pub struct ReceiveItems {
    pub from: NodeId,
    pub items: Vec<Checked>,
    /// Whether these are the last items of their frame, which is then acknowledged.
    pub is_last: bool,
}

impl Command for ReceiveItems {
    type Answer = (Vec<Verdict>, Option<Mark>);

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        let mut verdicts = Vec::new();
        for item in &self.items {
            verdicts.push(receive(tx, item)?);
        }
        // Only a node that a roster has listed gets an acknowledgement.
        let is_acknowledged = self.is_last && tx.node(self.from)?.is_some();
        let mark = if is_acknowledged { Some(rollback::next_mark(tx)?) } else { None };
        Ok((verdicts, mark))
    }
}

/// Logs a frame that could not be read or verified.
pub struct RefuseFrame(pub Refusal);

impl Command for RefuseFrame {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        admit::log_refusal(tx, None, self.0)
    }
}

fn receive(tx: &mut Tx<'_>, item: &Checked) -> Sql<Verdict> {
    let (mail, refusal) = match item {
        Checked::Mail(mail) => return Ok(admit::admit(tx, mail)?.map_or_else(Verdict::Refused, |_| Verdict::Accepted)),
        Checked::Roster(roster) => return take_roster(tx, roster).map(|()| Verdict::Accepted),
        Checked::Member(record) => (None, take_member(tx, record)?.err()),
        Checked::Refused(claim, refusal) => (claim.as_ref(), Some(*refusal)),
    };
    let Some(reason) = refusal else { return Ok(Verdict::Accepted) };
    nodes::log_refusal(tx, EventKind::MailRefused { mail: mail.map(|mail| mail.id), reason })?;
    Ok(Verdict::Refused(reason))
}

/// Each entry of the outbox, with the node that it is for.
pub struct ReadOutbox;

impl Query for ReadOutbox {
    type Answer = Vec<(NodeId, i64)>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        tx.outbox()
    }
}

/// The encoded items of these entries, as far as they fit `room` bytes. `None` stands for one that has left the outbox.
///
/// The last item may be the one that no longer fits.
pub struct ReadOutboxItems {
    pub entries: Vec<i64>,
    pub room: usize,
}

impl Query for ReadOutboxItems {
    type Answer = Vec<Option<Vec<u8>>>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        let mut items = Vec::new();
        let mut used = 0;
        for &entry in &self.entries {
            let item = tx.outbox_item(entry)?;
            used += item.as_ref().map_or(0, Vec::len);
            items.push(item);
            if used > self.room {
                break;
            }
        }
        Ok(items)
    }
}

/// Clears the outbox of what a node has committed, or has refused for good.
pub struct ReceiveAck(pub Verified<Ack>);

/// What follows a [`ReceiveAck`].
pub struct Acknowledged {
    /// The entries that have left the outbox.
    pub cleared: Vec<i64>,
    /// If the node has started anew, its last acknowledgement from before, to send back.
    pub earlier: Option<Signed<Ack>>,
}

impl Command for ReceiveAck {
    type Answer = Acknowledged;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Acknowledged> {
        let earlier = rollback::take_mark(tx, &self.0)?;
        Ok(Acknowledged { cleared: take_ack(tx, &self.0)?, earlier })
    }
}

fn take_ack(tx: &mut Tx<'_>, ack: &Verified<Ack>) -> Sql<Vec<i64>> {
    let mut cleared = Vec::new();
    for &(digest, verdict) in &ack.verdicts {
        if matches!(verdict, Verdict::Refused(refusal) if refusal.is_temporary()) {
            continue;
        }
        let Some((seq, task)) = tx.dequeue(ack.node, digest)? else { continue };
        cleared.push(seq);
        let task = task.map(|task| tx.delegation(task)).transpose()?.flatten();
        let Some(task) = task.filter(|task| task.outcome.is_none()) else { continue };
        if let Verdict::Refused(refusal) = verdict {
            let mut message = format!("the node of `{}` refused the task: {refusal}", tx.label(task.recipient)?);
            if refusal == Refusal::Expired {
                message += &format!(
                    ". Its deadline is {}, and this node's clock reads {}; check the clocks with `rhizo doctor` on both nodes",
                    task.deadline, tx.now
                );
            }
            if refusal == Refusal::OwnSession
                && let Ok(mail) = tx.mail_of(task.task, task.mail)?
            {
                message += &format!(". Chain: {}", show_chain(&mail.chain, Some(&tx.label(task.recipient)?)));
            }
            // Around a rollback, a task is sent again that may have run. A node whose clock was ahead may have run
            // one and forgotten it.
            let may_have_run = task.accepted
                || refusal == Refusal::Expired
                || tx.rollback()?.is_some_and(|own| task.task.made_at() <= own.id.made_at())
                || tx.peer_rollback(ack.node)?.is_some_and(|theirs| task.task.made_at() <= theirs.heard);
            end::give_up(tx, &task, Error::new(refusal.code(), message).ran(may_have_run))?;
        } else if !task.accepted {
            tx.mark_accepted(task.task)?;
            tx.log(task.root, task.task, EventKind::TaskAccepted {})?;
        }
    }
    Ok(cleared)
}

/// Signs a roster of these nodes with the owner's key, and puts it in force.
pub struct SetRoster(pub Vec<RosterNode>);

impl Command for SetRoster {
    type Answer = Result<(), Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        change_roster(tx, self.0)
    }
}

/// Puts a roster in force, if it is newer.
pub struct TakeRoster(pub Verified<Roster>);

impl Command for TakeRoster {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        take_roster(tx, &self.0)
    }
}

/// The roster in force, if it is newer than this epoch.
pub struct RosterAfter(pub u32);

impl Query for RosterAfter {
    type Answer = Option<Signed<Roster>>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        if tx.epoch()? > self.0 { tx.roster() } else { Ok(None) }
    }
}

pub(super) fn change_roster(tx: &mut Tx<'_>, nodes: Vec<RosterNode>) -> Sql<Result<(), Error>> {
    sign_roster(tx, nodes, tx.epoch()? + 1)
}

pub(super) fn sign_roster(tx: &mut Tx<'_>, nodes: Vec<RosterNode>, epoch: u32) -> Sql<Result<(), Error>> {
    let invalid = |message: &str| Ok(Err(Error::new(ErrorCode::InvalidConfig, message)));
    let Some(owner) = &tx.settings.owner else {
        return invalid("only the node with the owner's key can change the roster");
    };
    for (place, node) in nodes.iter().enumerate() {
        if !node.id.is_sound() || nodes[..place].iter().any(|other| other.id == node.id || other.name == node.name) {
            return invalid(&format!("node `{}` needs a sound key and a name of its own", node.name));
        }
        if tx.membership(Identity::of_node(node.id))? == Membership::Former {
            return invalid(&format!("node `{}` was removed; it can only join again with a new key", node.name));
        }
    }
    if nodes.iter().all(|node| node.id != tx.settings.node) {
        return invalid("the owner's node cannot leave the roster");
    }
    let roster = Signed::new(&Roster { mesh: tx.settings.mesh, epoch, nodes }, owner);
    let roster = roster.verify(tx.settings.mesh).map_err(|refusal| tx.impossible(refusal))?;
    put_in_force(tx, &roster).map(Ok)
}

pub(super) fn take_roster(tx: &mut Tx<'_>, roster: &Verified<Roster>) -> Sql<()> {
    if tx.settings.owner.is_some() {
        return catch_up::take_own_roster(tx, roster);
    }
    if roster.epoch <= tx.epoch()? {
        return Ok(());
    }
    // Revoking is final. Only an owner that was restored from a backup lists such a node again, until it has caught up.
    for node in &roster.nodes {
        if tx.membership(Identity::of_node(node.id))? == Membership::Former {
            return Ok(());
        }
    }
    put_in_force(tx, roster)
}

pub(super) fn put_in_force(tx: &mut Tx<'_>, roster: &Verified<Roster>) -> Sql<()> {
    let before = tx.peers()?;
    tx.store_roster(roster)?;
    tx.emit(Effect::RosterChanged);
    let nodes = roster.nodes.iter().map(|node| node.name.clone()).collect();
    tx.log_about(None, EventKind::RosterChanged { epoch: roster.epoch, nodes })?;
    let after = tx.peers()?;
    let item = Item::Roster(roster.signed().clone());
    let is_owner = tx.settings.owner.is_some();
    for &gone in before.iter().filter(|node| !after.contains(node)) {
        tx.clear_outbox_for(gone)?;
        forget(tx, Identity::of_node(gone))?;
        if is_owner {
            tx.enqueue(gone, &item, None, tx.now + FAREWELL)?;
        }
    }
    for peer in after {
        if is_owner {
            tx.enqueue(peer, &item, None, Timestamp::MAX)?;
        }
        if !before.contains(&peer) {
            for record in tx.own_member_records()? {
                tx.enqueue(peer, &Item::Member(record), None, Timestamp::MAX)?;
            }
            if tx.is_catching_up()? {
                tx.ask_peer(peer)?;
                tx.emit(Effect::PeersToAsk);
            }
        }
    }
    Ok(())
}

fn take_member(tx: &mut Tx<'_>, record: &Verified<MemberRecord>) -> Sql<Result<(), Refusal>> {
    let id = record.member;
    if let Err(refusal) = tx.membership(Identity::of_node(id.node))?.check() {
        return Ok(Err(refusal));
    }
    if id.is_node() || !id.key.is_sound() || record.description.len() > 4096 {
        return Ok(Err(Refusal::Malformed));
    }
    if id.node == tx.settings.node {
        return catch_up::take_own_member(tx, record).map(Ok);
    }
    // Removal is final, so a sender that was refused as a former member stays refused.
    if tx.member(id)?.is_none_or(|known| known.version < record.version && !known.removed) {
        tx.store_member(record)?;
        if record.removed {
            forget(tx, id)?;
        }
    }
    Ok(Ok(()))
}

/// Ends the open tasks to and from a member or node that has left: no mail of theirs can arrive now.
fn forget(tx: &mut Tx<'_>, gone: Identity) -> Sql<()> {
    while let Some(job) = tx.first_open_task_from(gone)? {
        let error = Error::new(ErrorCode::Cancelled, "its sender has left the mesh");
        end::finish(tx, &job, Ending::error(Outcome::Cancelled, error.ran(job.started)))?;
    }
    for task in tx.open_delegations_to(gone)? {
        if let Some(task) = tx.delegation(task)?.filter(|task| task.outcome.is_none()) {
            let message = match tx.node(tx.settings.node)? {
                Some((_, false)) => "this node was revoked; it can join again with a new ticket".into(),
                _ => format!("`{}` has left the mesh; send the task to another agent", tx.label(task.recipient)?),
            };
            end::give_up(tx, &task, Error::new(ErrorCode::Undeliverable, message).ran(true))?;
        }
    }
    Ok(())
}
