//! Nodes joining, connecting and leaving.

use rhizo_schemas::{
    Enrolment, Error, ErrorCode, EventKind, Greeting, Identity, Name, NodeId, PublicKey, Refusal, RosterNode,
    Timestamp, Verified,
    text::{clip, suggest},
};

use super::exchange::change_roster;
use crate::{
    command::Command,
    rules::admission::Membership,
    tables::{Sql, Tx},
};

/// Anyone can connect, and must not be able to fill the disk.
const REFUSALS_IN_A_MINUTE: u32 = 600;

const MAX_ADDRESSES: usize = 4;
const MAX_ADDRESS_BYTES: usize = 260;

fn listed(tx: &Tx<'_>) -> Sql<Vec<RosterNode>> {
    Ok(tx.roster()?.and_then(|roster| roster.claim().ok()).map(|roster| roster.nodes).unwrap_or_default())
}

fn is_sound(addresses: &[String]) -> bool {
    let is_address = |it: &String| it.len() <= MAX_ADDRESS_BYTES && it.bytes().all(|byte| byte.is_ascii_graphic());
    addresses.len() <= MAX_ADDRESSES && addresses.iter().all(is_address)
}

/// Logs a refusal of what another node has sent, unless there have been too many.
pub(super) fn log_refusal(tx: &mut Tx<'_>, event: EventKind) -> Sql<()> {
    let minute = tx.now.millis() / 60_000;
    if tx.memory.refusal_minute != minute {
        tx.memory.refusal_minute = minute;
        tx.memory.refusals = 0;
    }
    tx.memory.refusals = tx.memory.refusals.saturating_add(1);
    if tx.memory.refusals <= REFUSALS_IN_A_MINUTE { tx.log_about(None, event) } else { Ok(()) }
}

/// Answers the greeting of a node whose key the transport has seen proved.
pub struct GreetNode {
    pub node: NodeId,
    /// Where the node says that it listens.
    pub addresses: Vec<String>,
}

impl Command for GreetNode {
    type Answer = Greeting;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Greeting> {
        let verdict = admit(tx, self.node)?;
        // A roster that cannot be changed keeps the old addresses.
        let _ = describe(tx, self.node, |node| node.addresses = self.addresses)?;
        answer(tx, Some(self.node), verdict)
    }
}

/// Spends a ticket, and adds its bearer to the roster.
pub struct EnrolNode(pub Verified<Enrolment>);

impl Command for EnrolNode {
    type Answer = Greeting;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Greeting> {
        let verdict = enrol(tx, &self.0)?;
        answer(tx, Some(self.0.node.id), verdict)
    }
}

/// Logs that a connection was refused. Answers with what to tell the other side.
pub struct RefuseNode {
    pub node: Option<NodeId>,
    pub reason: Refusal,
}

impl Command for RefuseNode {
    type Answer = Greeting;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Greeting> {
        answer(tx, self.node, Err(self.reason))
    }
}

fn answer(tx: &mut Tx<'_>, node: Option<NodeId>, verdict: Result<(), Refusal>) -> Sql<Greeting> {
    let roster = tx.roster()?;
    if let (Ok(()), Some(roster)) = (verdict, &roster) {
        return Ok(Greeting::Welcome(roster.clone()));
    }
    let reason = verdict.err().unwrap_or(Refusal::UnknownNode);
    log_refusal(tx, EventKind::NodeRefused { node, reason })?;
    Ok(Greeting::Refused(reason, if reason == Refusal::RevokedNode { roster } else { None }))
}

/// On the owner's node, has the roster say what that node is called and where it listens.
pub struct DescribeNode {
    pub name: Name,
    pub addresses: Vec<String>,
}

impl Command for DescribeNode {
    type Answer = Result<(), Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        describe(tx, tx.settings.node, |node| {
            node.name = self.name;
            node.addresses = self.addresses;
        })
    }
}

/// Stores the key of a ticket, with which one node can join.
pub struct IssueTicket {
    pub key: PublicKey,
    pub expires: Timestamp,
}

impl Command for IssueTicket {
    type Answer = Result<(), Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        let refuse = |message: &str| Ok(Err(Error::new(ErrorCode::InvalidConfig, message)));
        if tx.settings.owner.is_none() {
            return refuse("only the node that began the mesh can invite others");
        }
        if tx.is_catching_up()? {
            return refuse("this node was restored from a backup; it invites nobody until that is accepted");
        }
        tx.store_ticket(self.key, self.expires, None).map(Ok)
    }
}

/// Whether a node may connect.
fn admit(tx: &Tx<'_>, node: NodeId) -> Sql<Result<(), Refusal>> {
    Ok(match tx.membership(Identity::of_node(node))? {
        Membership::Current if node != tx.settings.node => Ok(()),
        Membership::Former => Err(Refusal::RevokedNode),
        _ => Err(Refusal::UnknownNode),
    })
}

/// Spends a ticket. The node that has spent it may ask again, in case the answer was lost.
fn enrol(tx: &mut Tx<'_>, asked: &Verified<Enrolment>) -> Sql<Result<(), Refusal>> {
    let node = &asked.node;
    let mut nodes = listed(tx)?;
    let expires = match tx.ticket(asked.ticket)? {
        Some((_, Some(user))) if user == node.id => return admit(tx, user),
        Some((_, Some(_))) => return Ok(Err(Refusal::TicketUsed)),
        Some((expires, None)) if tx.now < expires => expires,
        _ => return Ok(Err(Refusal::TicketExpired)),
    };
    if nodes.iter().any(|other| other.name == node.name) {
        return Ok(Err(Refusal::NameTaken));
    }
    nodes.push(node.clone());
    if !is_sound(&node.addresses) || change_roster(tx, nodes)?.is_err() {
        return Ok(Err(Refusal::Malformed));
    }
    tx.store_ticket(asked.ticket, expires, Some(node.id)).map(Ok)
}

/// On the owner's node, changes what the roster says of a node. Elsewhere it does nothing.
fn describe(tx: &mut Tx<'_>, id: NodeId, change: impl FnOnce(&mut RosterNode)) -> Sql<Result<(), Error>> {
    // A peer may yet show a roster of the lost state, which new ones must not outrun.
    if id != tx.settings.node && tx.is_catching_up()? {
        return Ok(Ok(()));
    }
    let before = listed(tx)?;
    let mut nodes = before.clone();
    if let Some(node) = nodes.iter_mut().find(|node| node.id == id) {
        change(node);
    }
    let is_news = nodes != before && nodes.iter().all(|node| is_sound(&node.addresses));
    if is_news && tx.settings.owner.is_some() { change_roster(tx, nodes) } else { Ok(Ok(())) }
}

/// Removes the node of this name from the roster, for good.
pub struct RevokeNode(pub String);

impl Command for RevokeNode {
    type Answer = Result<(), Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        let name = self.0.as_str();
        let (gone, kept): (Vec<_>, Vec<_>) = listed(tx)?.into_iter().partition(|node| node.name.as_str() == name);
        if gone.is_empty() {
            let advice = suggest(name, kept.iter().map(|node| node.name.as_str()));
            return Ok(Err(Error::new(
                ErrorCode::InvalidInput,
                format!("no node is named `{}`; {advice}", clip(name, 80)),
            )));
        }
        change_roster(tx, kept)
    }
}
