//! Nodes joining, connecting and leaving.

use rhizo_schemas::{
    Enrolment, Error, ErrorCode, EventKind, Identity, NodeId, Refusal, RosterNode, Verified,
    text::{clip, suggest},
};

use super::exchange::change_roster;
use crate::{
    env::lock,
    ledger::{Sql, Tx},
    rules::admission::Standing,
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
pub(crate) fn log_refusal(tx: &mut Tx<'_>, event: EventKind) -> Sql<()> {
    let (minute, mut refusals) = (tx.now.millis() / 60_000, lock(&tx.env.refusals));
    *refusals = (minute, if refusals.0 == minute { refusals.1.saturating_add(1) } else { 1 });
    if refusals.1 <= REFUSALS_IN_A_MINUTE { tx.log_about(None, event) } else { Ok(()) }
}

/// Whether a node may connect.
pub(crate) fn admit(tx: &Tx<'_>, node: NodeId) -> Sql<Result<(), Refusal>> {
    Ok(match tx.standing(Identity::of_node(node))? {
        Standing::Current if node != tx.env.node => Ok(()),
        Standing::Former => Err(Refusal::RevokedNode),
        _ => Err(Refusal::UnknownNode),
    })
}

/// Spends a ticket. The node that has spent it may ask again, in case the answer was lost.
pub(crate) fn enrol(tx: &mut Tx<'_>, asked: &Verified<Enrolment>) -> Sql<Result<(), Refusal>> {
    let (node, mut nodes) = (&asked.node, listed(tx)?);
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
pub(crate) fn describe(tx: &mut Tx<'_>, id: NodeId, change: impl FnOnce(&mut RosterNode)) -> Sql<Result<(), Error>> {
    // A peer may yet show a roster of the lost state, which new ones must not outrun.
    if id != tx.env.node && tx.is_catching_up()? {
        return Ok(Ok(()));
    }
    let (before, mut nodes) = (listed(tx)?, listed(tx)?);
    nodes.iter_mut().find(|node| node.id == id).map(change);
    let is_news = nodes != before && nodes.iter().all(|node| is_sound(&node.addresses));
    if is_news && tx.env.owner.is_some() { change_roster(tx, nodes) } else { Ok(Ok(())) }
}

pub(crate) fn revoke(tx: &mut Tx<'_>, name: &str) -> Sql<Result<(), Error>> {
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
