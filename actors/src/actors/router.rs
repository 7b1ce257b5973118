//! The Router actor: sends the outbox until it is acknowledged, and takes in what other nodes send.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use rhizo_ledger::{
    commands::{ReadOutbox, ReadOutboxItems},
    defects::{Defect, planted},
};
use rhizo_schemas::{Error, Frame, Item, MAX_FRAME_BYTES, NodeId};
use tokio::time::Instant;

use super::{
    catch_up, inbound,
    supervision::{Cx, Role},
};
use crate::{
    ports::ActorKind,
    runtime::{Env, RouterMsg},
};

pub(super) const MAX_ITEMS: usize = 256;

/// What a frame has for its items.
const FRAME_ROOM: usize = MAX_FRAME_BYTES - 1024;

/// Frames that may go to a node between two of its acknowledgements. A silent node gets one at a time.
const WINDOW: u32 = 16;

/// The wait before sending again: 250 ms, doubling to 16 s.
fn backoff(tries: u32) -> Duration {
    Duration::from_millis(250 << tries.min(6))
}

/// When an entry of the outbox is next sent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Sending {
    due: Instant,
    entry: i64,
    tries: u32,
}

/// What waits for one other node.
struct Peer {
    /// An entry that has left the outbox is dropped from here when it is due.
    schedule: BTreeSet<Sending>,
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
        Self {
            schedule: BTreeSet::new(),
            fresh: BTreeMap::new(),
            cleared: BTreeSet::new(),
            window: WINDOW,
            silences: 0,
            probe_at: now,
        }
    }

    fn open_window(&mut self) {
        self.window = WINDOW;
        self.silences = 0;
    }

    fn next_send(&self) -> Option<Instant> {
        let due = self.schedule.first()?.due;
        Some(if self.window == 0 { due.max(self.probe_at) } else { due })
    }

    /// Sends what is due, as far as the window allows.
    async fn send_due(&mut self, env: &Arc<Env>, node: NodeId, now: Instant) -> Result<(), Error> {
        while self.next_send().is_some_and(|due| due <= now) {
            let items = self.take_frame(env, now).await?;
            if items.is_empty() {
                continue;
            }
            env.send(node, &Frame::Items { from: env.settings.node, items });
            if self.window == 0 {
                self.silences += 1;
            } else {
                self.window -= 1;
            }
            self.probe_at = now + backoff(self.silences);
        }
        // What a closed window holds back waits in the ledger, not in memory.
        self.fresh.clear();
        // Word of an ack can come after its entry was read, found gone and dropped.
        if self.cleared.len() > self.schedule.len() {
            self.cleared.clear();
        }
        Ok(())
    }

    /// The first of the due items that fit one frame. Each is scheduled again, in case no acknowledgement comes.
    async fn take_frame(&mut self, env: &Arc<Env>, now: Instant) -> Result<Vec<Item>, Error> {
        let due: Vec<Sending> = self.schedule.iter().take_while(|it| it.due <= now).take(MAX_ITEMS).copied().collect();
        let entries: Vec<i64> = due.iter().map(|sending| sending.entry).collect();
        let mut stored = None;
        if !entries.iter().all(|entry| self.fresh.contains_key(entry) || self.cleared.contains(entry)) {
            stored = Some(env.query(ReadOutboxItems { entries, room: FRAME_ROOM }).await?.into_iter());
        }
        let mut items = Vec::new();
        let mut room = FRAME_ROOM;
        for sending in due {
            let bytes = match &mut stored {
                Some(stored) if stored.len() == 0 => break,
                Some(stored) => stored.next().flatten(),
                None => self.fresh.remove(&sending.entry),
            };
            let size = bytes.as_ref().map_or(0, Vec::len);
            if size > room && !items.is_empty() {
                break;
            }
            self.schedule.remove(&sending);
            self.cleared.remove(&sending.entry);
            // The entry has left the outbox, or could never be sent.
            let Some(item) = bytes.filter(|_| size <= room).and_then(|bytes| Item::decode(&bytes).ok()) else {
                continue;
            };
            room -= size;
            items.push(item);
            if !planted(Defect::NoRetry) {
                self.schedule.insert(Sending {
                    due: now + backoff(sending.tries),
                    tries: sending.tries + 1,
                    ..sending
                });
            }
        }
        Ok(items)
    }
}

#[derive(Default)]
pub(super) struct Router {
    peers: BTreeMap<NodeId, Peer>,
    timer: Option<Instant>,
    will_send: bool,
}

impl Role for Router {
    type Msg = RouterMsg;
    const KIND: ActorKind = ActorKind::Router;

    async fn start(&mut self, cx: &mut Cx<RouterMsg>) -> Result<(), Error> {
        cx.env.router.set(cx.me.clone());
        if cx.env.ports.transport.is_some() {
            cx.background(catch_up::keep_asking(cx.env.clone()).map(drop));
        }
        for (node, seq) in cx.env.query(ReadOutbox).await? {
            self.schedule(node, seq);
        }
        self.send_due(cx).await
    }

    async fn handle(&mut self, cx: &mut Cx<RouterMsg>, message: RouterMsg) -> Result<(), Error> {
        match message {
            // The ledger keeps them for a start that has a transport.
            RouterMsg::Queued(_) if cx.env.ports.transport.is_none() => return Ok(()),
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
                    peer.open_window();
                    peer.cleared.extend(cleared);
                }
            }
            RouterMsg::Reached(node) => {
                cx.background(catch_up::compare_marks(cx.env.clone(), node).map(drop));
                if let Some(peer) = self.peers.get_mut(&node) {
                    let now = Instant::now();
                    peer.open_window();
                    peer.schedule = peer.schedule.iter().map(|it| Sending { due: now, tries: 0, ..*it }).collect();
                }
            }
            RouterMsg::Due(at) => self.timer = self.timer.filter(|timer| *timer != at),
            RouterMsg::Send => {
                self.will_send = false;
                return self.send_due(cx).await;
            }
        }
        // Behind whatever is already in its queue, so that entries which come together share a frame and an ack.
        if !self.will_send {
            self.will_send = true;
            let _ = cx.me.cast(RouterMsg::Send);
        }
        Ok(())
    }
}

impl Router {
    fn schedule(&mut self, node: NodeId, seq: i64) -> &mut Peer {
        let now = Instant::now();
        let peer = self.peers.entry(node).or_insert_with(|| Peer::new(now));
        peer.schedule.insert(Sending { due: now, entry: seq, tries: 0 });
        peer
    }

    async fn send_due(&mut self, cx: &mut Cx<RouterMsg>) -> Result<(), Error> {
        if cx.env.ports.transport.is_none() {
            return Ok(());
        }
        let now = Instant::now();
        for (&node, peer) in &mut self.peers {
            peer.send_due(&cx.env, node, now).await?;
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
