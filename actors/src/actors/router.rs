//! The Router actor: sends the outbox until it is acknowledged, and takes in what other nodes send.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    time::Duration,
};

use futures_util::FutureExt;
use rhizo_schemas::{Error, Frame, Item, MAX_FRAME_BYTES, NodeId, Verdict};
use tokio::time::Instant;

use super::{
    address::Reply,
    catch_up, inbound,
    supervision::{Cx, Role},
};
use crate::{
    defects::{Defect, planted},
    ports::ActorKind,
};

pub(super) const MAX_ITEMS: usize = 256;

/// Frames that may go to a node between two of its acknowledgements. A silent node gets one at a time.
const WINDOW: u32 = 16;

/// The wait before sending again: 250 ms, doubling to 16 s.
fn backoff(tries: u32) -> Duration {
    Duration::from_millis(250 << tries.min(6))
}

pub(crate) enum RouterMsg {
    /// New entries of the outbox, each with its encoded item.
    Queued(Vec<(NodeId, i64, Vec<u8>)>),
    /// A frame from the transport. The reply gives the verdicts, once they are committed.
    Arrived(Frame, Reply<Vec<Verdict>>),
    /// That node has acknowledged, and these entries have left the outbox.
    Heard(NodeId, Vec<i64>),
    /// The transport has a new connection to this node.
    Reached(NodeId),
    Due(Instant),
    Send,
}

struct Peer {
    /// Each entry's next sending, its number and its tries. One that has left the outbox is dropped when due.
    schedule: BTreeSet<(Instant, i64, u32)>,
    /// The items that were queued since the last sending, which need not be read from the ledger.
    fresh: BTreeMap<i64, Vec<u8>>,
    /// The scheduled entries that are known to have left the outbox, and so need no reading either.
    cleared: BTreeSet<i64>,
    window: u32,
    silences: u32,
    /// When a closed window opens for one frame.
    probe_at: Instant,
}

impl Peer {
    fn new(now: Instant) -> Self {
        let (schedule, fresh, cleared) = Default::default();
        Self { schedule, fresh, cleared, window: WINDOW, silences: 0, probe_at: now }
    }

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
        if cx.env.transport.is_some() {
            cx.background(catch_up::keep_asking(cx.env.clone()).map(drop));
        }
        for (node, seq) in cx.env.transact(|tx| tx.outbox()).await? {
            self.schedule(node, seq);
        }
        self.send_due(cx).await
    }

    async fn handle(&mut self, cx: &mut Cx<RouterMsg>, message: RouterMsg) -> Result<(), Error> {
        match message {
            // The ledger keeps them for a start that has a transport.
            RouterMsg::Queued(_) if cx.env.transport.is_none() => return Ok(()),
            RouterMsg::Queued(entries) => {
                for (node, seq, item) in entries {
                    self.schedule(node, seq).fresh.insert(seq, item);
                }
            }
            RouterMsg::Arrived(frame, reply) => {
                let env = cx.env.clone();
                cx.background(async move { drop(reply.send(inbound::receive(&env, frame).await)) });
                return Ok(());
            }
            RouterMsg::Heard(node, cleared) => {
                if let Some(peer) = self.peers.get_mut(&node) {
                    (peer.window, peer.silences) = (WINDOW, 0);
                    peer.cleared.extend(cleared);
                }
            }
            RouterMsg::Reached(node) => {
                cx.background(catch_up::compare_marks(cx.env.clone(), node).map(drop));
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
    fn schedule(&mut self, node: NodeId, seq: i64) -> &mut Peer {
        let now = Instant::now();
        let peer = self.peers.entry(node).or_insert_with(|| Peer::new(now));
        peer.schedule.insert((now, seq, 0));
        peer
    }

    async fn send_due(&mut self, cx: &mut Cx<RouterMsg>) -> Result<(), Error> {
        let Some(transport) = cx.env.transport.clone() else { return Ok(()) };
        let now = Instant::now();
        for (&node, peer) in &mut self.peers {
            // What a closed window holds back waits in the ledger, not in memory.
            let mut fresh = std::mem::take(&mut peer.fresh);
            while peer.next_send().is_some_and(|due| due <= now) {
                let due: Vec<_> =
                    peer.schedule.iter().take_while(|entry| entry.0 <= now).take(MAX_ITEMS).copied().collect();
                let seqs: Vec<i64> = due.iter().map(|entry| entry.1).collect();
                let loaded = if seqs.iter().all(|seq| fresh.contains_key(seq) || peer.cleared.contains(seq)) {
                    let Ok(loaded) = fill_frame(&seqs, |seq| Ok::<_, Infallible>(fresh.remove(&seq)));
                    loaded
                } else {
                    cx.env.transact(move |tx| fill_frame(&seqs, |seq| tx.outbox_item(seq))).await?
                };
                let mut items = Vec::new();
                for (entry @ (_, seq, tries), item) in due.into_iter().zip(loaded) {
                    peer.schedule.remove(&entry);
                    peer.cleared.remove(&seq);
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
            // Word of an ack can come after its entry was read, found gone and dropped.
            if peer.cleared.len() > peer.schedule.len() {
                peer.cleared.clear();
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
fn fill_frame<E>(
    seqs: &[i64],
    mut item_of: impl FnMut(i64) -> Result<Option<Vec<u8>>, E>,
) -> Result<Vec<Option<Item>>, E> {
    let (mut items, mut room) = (Vec::new(), MAX_FRAME_BYTES - 1024);
    for &seq in seqs {
        let bytes = item_of(seq)?;
        match room.checked_sub(bytes.as_ref().map_or(0, Vec::len)) {
            Some(left) => room = left,
            None if items.is_empty() => return Ok(vec![None]),
            None => break,
        }
        items.push(bytes.and_then(|bytes| Item::decode(&bytes).ok()));
    }
    Ok(items)
}
