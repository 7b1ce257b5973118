//! What a transport asks of its node, and what the owner decides of other nodes.

use std::time::Duration;

use rhizo_schemas::{
    Enrolment, Error, ErrorCode, EventKind, Frame, Greeting, Name, NodeId, Refusal, Roster, RosterNode, SecretKey,
    Signed, Ticket, Verdict,
};

use super::Node;
use crate::{
    actors::{inbound, router::RouterMsg},
    ledger::{Sql, Tx},
    transitions::{exchange, nodes},
};

impl Node {
    /// Replaces the mesh's nodes. Only the owner's node can.
    pub async fn set_roster(&self, nodes: Vec<RosterNode>) -> Result<(), Error> {
        self.0.transact(move |tx| exchange::change_roster(tx, nodes)).await?
    }

    /// Takes a frame from the transport. Returns each item's verdict, once that is committed.
    pub async fn receive(&self, frame: &[u8]) -> Result<Vec<Verdict>, Error> {
        match Frame::decode(frame) {
            Ok(frame) => self.0.router.ask(&self.0, |reply| RouterMsg::Arrived(frame.clone(), reply)).await,
            Err(refusal) => inbound::refuse_frame(&self.0, refusal).await,
        }
    }

    /// The roster in force, once it is newer than this epoch.
    pub async fn roster_after(&self, epoch: u32) -> Result<Signed<Roster>, Error> {
        loop {
            let changed = self.0.roster_changed.notified();
            match self.0.transact(move |tx| if tx.epoch()? > epoch { tx.roster() } else { Ok(None) }).await? {
                Some(roster) => return Ok(roster),
                None => self.0.halted.run_until_cancelled(changed).await,
            };
        }
    }

    /// Puts a roster in force if it is the owner's and is newer.
    pub async fn take_roster(&self, roster: Signed<Roster>) -> Result<(), Error> {
        let Ok(roster) = self.0.verifier.verify(roster) else { return Ok(()) };
        self.0.transact(move |tx| exchange::take_roster(tx, &roster).map(drop)).await
    }

    /// Answers the greeting of a node whose key the transport has seen proved, or of one behind a broker.
    pub async fn greet(&self, peer: Option<NodeId>, greeting: Greeting) -> Result<Greeting, Error> {
        match (greeting, peer) {
            (Greeting::Hello { roster, addresses }, Some(peer)) => {
                self.take_roster(roster).await?;
                let admitting = self.0.transact(move |tx| {
                    let verdict = nodes::admit(tx, peer)?;
                    nodes::describe(tx, peer, |node| node.addresses = addresses)
                        .and_then(|_| answer(tx, Some(peer), verdict))
                });
                admitting.await
            }
            (Greeting::Join(asked), _) => {
                let is_own = |asked: &Enrolment| peer.is_none_or(|peer| peer == asked.node.id);
                let asked = asked
                    .verify(self.0.mesh)
                    .and_then(|asked| if is_own(&asked) { Ok(asked) } else { Err(Refusal::BadSignature) });
                let enrolling = self.0.transact(move |tx| match asked {
                    Ok(asked) => nodes::enrol(tx, &asked).and_then(|verdict| answer(tx, Some(asked.node.id), verdict)),
                    Err(refusal) => answer(tx, peer, Err(refusal)),
                });
                enrolling.await
            }
            _ => self.refuse(peer, Refusal::Malformed).await,
        }
    }

    /// Logs what a transport has refused. Returns what to answer.
    pub async fn refuse(&self, peer: Option<NodeId>, reason: Refusal) -> Result<Greeting, Error> {
        self.0.transact(move |tx| answer(tx, peer, Err(reason))).await
    }

    /// Says that there is a new way to this node, so that what waits for it goes at once.
    pub fn reached(&self, peer: NodeId) {
        self.0.router.cast(RouterMsg::Reached(peer));
    }

    /// On the owner's node, has the roster say what it is called and where it listens.
    pub async fn describe(&self, name: Name, addresses: Vec<String>) -> Result<(), Error> {
        self.0
            .transact(move |tx| {
                nodes::describe(tx, tx.env.node, |node| (node.name, node.addresses) = (name, addresses))
            })
            .await?
    }

    /// Issues a ticket that leads to these addresses.
    pub async fn invite(&self, addresses: Vec<String>, valid_for: Duration) -> Result<Ticket, Error> {
        let env = &self.0;
        if env.owner.is_none() {
            return Err(Error::new(ErrorCode::InvalidConfig, "only the node that began the mesh can invite others"));
        }
        if env.transact(|tx| tx.is_catching_up()).await? {
            let message = "this node was restored from a backup; it invites nobody until that is accepted";
            return Err(Error::new(ErrorCode::InvalidConfig, message));
        }
        let ticket = Ticket {
            mesh: env.mesh,
            node: env.node,
            addresses,
            expires: env.clock.now() + valid_for,
            seed: env.random(),
        };
        let (key, expires) = (SecretKey::from_seed(ticket.seed).public(), ticket.expires);
        env.transact(move |tx| tx.store_ticket(key, expires, None)).await.map(|()| ticket)
    }

    /// Removes a node for good. Only the owner's node can.
    pub async fn revoke(&self, name: &str) -> Result<(), Error> {
        let name = name.to_owned();
        self.0.transact(move |tx| nodes::revoke(tx, &name)).await?
    }
}

fn answer(tx: &mut Tx<'_>, peer: Option<NodeId>, verdict: Result<(), Refusal>) -> Sql<Greeting> {
    match (verdict, tx.roster()?) {
        (Ok(()), Some(roster)) => Ok(Greeting::Welcome(roster)),
        (verdict, roster) => {
            let reason = verdict.err().unwrap_or(Refusal::UnknownNode);
            nodes::log_refusal(tx, EventKind::NodeRefused { node: peer, reason })
                .map(|()| Greeting::Refused(reason, roster.filter(|_| reason == Refusal::RevokedNode)))
        }
    }
}
