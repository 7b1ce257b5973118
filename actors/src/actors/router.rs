//! The Router actor: sends the outbox until it is acknowledged, and takes in what other nodes send.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use rhizo_schemas::{Ack, Error, Frame, Item, MAX_FRAME_BYTES, NodeId, Refusal, Signed, Verdict};
use tokio::time::Instant;

use super::{
    address::Reply,
    supervision::{Cx, Role},
};
use crate::{
    defects::{Defect, planted},
    env::Env,
    ledger::{Sql, Tx},
    ports::ActorKind,
    transitions::{
        admit,
        exchange::{self, Checked},
    },
};

const MAX_ITEMS: usize = 256;

/// Frames that may go to a node between two of its acknowledgements. A silent node gets one at a time.
const WINDOW: u32 = 16;

/// The wait before sending again: 250 ms, doubling to 16 s.
fn backoff(tries: u32) -> Duration {
    Duration::from_millis(250 << tries.min(6))
}

pub(crate) enum RouterMsg {
    /// New entries of the outbox.
    Queued(Vec<(NodeId, i64)>),
    /// A frame from the transport. The reply gives the verdicts, once they are committed.
    Arrived(Frame, Reply<Vec<Verdict>>),
    Heard(NodeId),
    /// The transport has a new connection to this node.
    Reached(NodeId),
    Due(Instant),
    Send,
}

struct Peer {
    /// Each entry's next sending, its number and its tries. One that has left the outbox is dropped when due.
    schedule: BTreeSet<(Instant, i64, u32)>,
    window: u32,
    silences: u32,
    /// When a closed window opens for one frame.
    probe_at: Instant,
}

impl Peer {
    fn next_send(&self) -> Option<Instant> {
        self.schedule.first().map(|&(due, ..)| if self.window == 0 { due.max(self.probe_at) } else { due })
    }
}

#[derive(Default)]
pub(crate) struct Router {
    peers: BTreeMap<NodeId, Peer>,
    timer: Option<Instant>,
    will_send: bool,
}

impl Role for Router {
    type Msg = RouterMsg;
    const KIND: ActorKind = ActorKind::Router;

    async fn start(&mut self, cx: &mut Cx<RouterMsg>) -> Result<(), Error> {
        cx.env.router.set(cx.me.clone());
        let outbox = cx.env.transact(|tx| tx.outbox()).await?;
        self.handle(cx, RouterMsg::Queued(outbox)).await
    }

    async fn handle(&mut self, cx: &mut Cx<RouterMsg>, message: RouterMsg) -> Result<(), Error> {
        match message {
            RouterMsg::Queued(entries) => {
                let now = Instant::now();
                for (node, seq) in entries {
                    let peer = || Peer { schedule: BTreeSet::new(), window: WINDOW, silences: 0, probe_at: now };
                    self.peers.entry(node).or_insert_with(peer).schedule.insert((now, seq, 0));
                }
            }
            RouterMsg::Arrived(frame, reply) => {
                let env = cx.env.clone();
                cx.background(async move { drop(reply.send(receive(&env, frame).await)) });
                return Ok(());
            }
            RouterMsg::Heard(node) => {
                if let Some(peer) = self.peers.get_mut(&node) {
                    (peer.window, peer.silences) = (WINDOW, 0);
                }
            }
            RouterMsg::Reached(node) => {
                if let Some(peer) = self.peers.get_mut(&node) {
                    let now = Instant::now();
                    (peer.window, peer.silences) = (WINDOW, 0);
                    peer.schedule = peer.schedule.iter().map(|&(_, seq, _)| (now, seq, 0)).collect();
                }
            }
            RouterMsg::Due(at) => self.timer = self.timer.filter(|timer| *timer != at),
            RouterMsg::Send => {
                self.will_send = false;
                return self.send_due(cx).await;
            }
        }
        // Behind whatever is already in its queue, so that entries which come together share a frame and an ack.
        if !std::mem::replace(&mut self.will_send, true) {
            let _ = cx.me.cast(RouterMsg::Send);
        }
        Ok(())
    }
}

impl Router {
    async fn send_due(&mut self, cx: &mut Cx<RouterMsg>) -> Result<(), Error> {
        let Some(transport) = cx.env.transport.clone() else { return Ok(()) };
        let now = Instant::now();
        for (&node, peer) in &mut self.peers {
            while peer.next_send().is_some_and(|due| due <= now) {
                let due: Vec<_> =
                    peer.schedule.iter().take_while(|entry| entry.0 <= now).take(MAX_ITEMS).copied().collect();
                let seqs: Vec<i64> = due.iter().map(|entry| entry.1).collect();
                let loaded = cx.env.transact(move |tx| load(tx, &seqs)).await?;
                let mut items = Vec::new();
                for (entry @ (_, seq, tries), item) in due.into_iter().zip(loaded) {
                    peer.schedule.remove(&entry);
                    if let Some(item) = item {
                        peer.schedule.extend((!planted(Defect::NoRetry)).then_some((
                            now + backoff(tries),
                            seq,
                            tries + 1,
                        )));
                        items.push(item);
                    }
                }
                if !items.is_empty() {
                    transport.send(node, Frame::Items { from: cx.env.node, items }.encode());
                    peer.silences += u32::from(peer.window == 0);
                    peer.window = peer.window.saturating_sub(1);
                    peer.probe_at = now + backoff(peer.silences);
                }
            }
        }
        if let Some(next) = self.peers.values().filter_map(Peer::next_send).min()
            && self.timer.is_none_or(|timer| next < timer)
        {
            self.timer = Some(next);
            cx.after(next.saturating_duration_since(Instant::now()), RouterMsg::Due(next));
        }
        Ok(())
    }
}

/// The first of these entries that fit one frame. `None` stands for one that has left the outbox.
fn load(tx: &Tx<'_>, seqs: &[i64]) -> Sql<Vec<Option<Item>>> {
    let (mut items, mut room) = (Vec::new(), MAX_FRAME_BYTES - 1024);
    for &seq in seqs {
        let bytes = tx.outbox_item(seq)?;
        match room.checked_sub(bytes.as_ref().map_or(0, Vec::len)) {
            Some(left) => room = left,
            None if items.is_empty() => return Ok(vec![None]),
            None => break,
        }
        items.push(bytes.and_then(|bytes| Item::decode(&bytes).ok()));
    }
    Ok(items)
}

/// Verifies off the ledger's thread, commits, and only then acknowledges.
async fn receive(env: &Arc<Env>, frame: Frame) -> Result<Vec<Verdict>, Error> {
    let (from, items) = match frame {
        Frame::Items { from, items } if items.len() <= MAX_ITEMS => (from, items),
        Frame::Items { .. } => return refuse_frame(env, Refusal::TooLarge).await,
        Frame::Ack(ack) => {
            let ack = match env.verifier.verify(ack) {
                Ok(ack) => ack,
                Err(refusal) => return refuse_frame(env, refusal).await,
            };
            let node = env.transact(move |tx| exchange::take_ack(tx, &ack).map(|()| ack.node)).await?;
            env.router.cast(RouterMsg::Heard(node));
            return Ok(Vec::new());
        }
    };
    let digests: Vec<_> = items.iter().map(Item::digest).collect();
    let checked: Vec<_> = items.into_iter().map(|item| Checked::of(item, &env.verifier)).collect();
    let acknowledge = |verdicts: &[Verdict]| {
        let ack = Ack {
            mesh: env.mesh,
            node: env.node,
            verdicts: digests.iter().copied().zip(verdicts.iter().copied()).collect(),
        };
        env.transport
            .iter()
            .for_each(|transport| transport.send(from, Frame::Ack(Signed::new(&ack, &env.key)).encode()));
    };
    if planted(Defect::AcknowledgeBeforeCommit) && checked.iter().all(|item| matches!(item, Checked::Mail(_))) {
        acknowledge(&vec![Verdict::Accepted; checked.len()]);
    }
    let committing = env.transact(move |tx| {
        let verdicts = checked.iter().map(|item| exchange::receive(tx, item)).collect::<Sql<Vec<_>>>()?;
        Ok((verdicts, tx.node(from)?.is_some()))
    });
    let (verdicts, known) = committing.await?;
    if known {
        acknowledge(&verdicts);
    }
    Ok(verdicts)
}

pub(crate) async fn refuse_frame(env: &Arc<Env>, refusal: Refusal) -> Result<Vec<Verdict>, Error> {
    env.transact(move |tx| admit::log_refusal(tx, None, refusal)).await?;
    Ok(vec![Verdict::Refused(refusal)])
}
