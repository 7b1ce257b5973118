//! The other nodes, and the ways to each. Nothing here is durable: what is dropped, the outbox sends again.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use rhizo_actors::{Node, ports::Transport};
use rhizo_schemas::{MAX_FRAME_BYTES, NodeId, Roster, RosterNode, Signed};
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc},
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use crate::system::lock;

/// What may wait to be written to one node, so that a slow one holds up no other.
const QUEUED_BYTES: usize = 4 * MAX_FRAME_BYTES;

/// A further connection closes the oldest.
const MAX_LANES: usize = 4;

/// What one node may send in a second, over all of its connections. Beyond that it is read more slowly.
const FRAMES_IN_A_SECOND: u32 = 10_000;
const BYTES_IN_A_SECOND: u32 = 64 << 20;
const SECOND: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Peers {
    /// The epoch that they are of.
    all: Mutex<(u32, BTreeMap<NodeId, Arc<Peer>>)>,
    /// Where the frames go that tell a node that it has left, if a transport can still reach one.
    farewells: Mutex<Option<mpsc::Sender<Addressed>>>,
}

pub(super) struct Peer {
    pub(super) id: NodeId,
    /// It has left the roster.
    pub(super) gone: CancellationToken,
    /// Its entry has changed, or a connection has ended.
    pub(super) stirred: Notify,
    pub(super) pace: Pace,
    state: Mutex<State>,
}

struct State {
    entry: RosterNode,
    lanes: Vec<Lane>,
    problem: Option<String>,
}

struct Lane {
    queue: mpsc::UnboundedSender<Queued>,
    room: Arc<Semaphore>,
}

type Addressed = (NodeId, Vec<u8>);
type Queued = (Vec<u8>, OwnedSemaphorePermit);

/// The frames for one connection to write. It ends when the connection is no longer wanted.
pub(super) type Outgoing = mpsc::UnboundedReceiver<Queued>;

/// The time up to which a sender has used its allowance.
#[derive(Default)]
pub(super) struct Pace(Mutex<Option<Instant>>);

impl Pace {
    /// A second's worth may come at once.
    pub(super) async fn admit(&self, bytes: usize) {
        if let Some(free_at) = self.charge(bytes) {
            sleep_until(free_at).await;
        }
    }

    /// For a transport that cannot slow one sender alone, and so drops what is too much.
    #[cfg(feature = "nats")]
    pub(super) fn allows(&self, bytes: usize) -> bool {
        let has_room = lock(&self.0).is_none_or(|used| used <= Instant::now() + SECOND);
        has_room.then(|| self.charge(bytes)).is_some()
    }

    fn charge(&self, bytes: usize) -> Option<Instant> {
        let (now, mut used) = (Instant::now(), lock(&self.0));
        let until =
            used.unwrap_or(now).max(now) + (SECOND / FRAMES_IN_A_SECOND).max(SECOND * bytes as u32 / BYTES_IN_A_SECOND);
        (*used.insert(until) > now + SECOND).then(|| until - SECOND)
    }
}

impl Peer {
    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        state.lanes.retain(|lane| !lane.queue.is_closed());
        state
    }

    pub(super) fn entry(&self) -> RosterNode {
        self.state().entry.clone()
    }

    pub(super) fn is_connected(&self) -> bool {
        !self.state().lanes.is_empty()
    }

    pub(super) fn problem(&self) -> Option<String> {
        self.state().problem.clone()
    }

    pub(super) fn failed(&self, problem: String) {
        tracing::debug!(peer = %self.id, problem);
        self.state().problem = Some(problem);
    }

    /// Makes this the way that frames take from now on.
    pub(super) fn attach(&self, node: &Node) -> Outgoing {
        let ((queue, outgoing), mut state) = (mpsc::unbounded_channel(), self.state());
        let surplus = (state.lanes.len() + 1).saturating_sub(MAX_LANES);
        state.lanes.splice(..surplus, []);
        state.lanes.push(Lane { queue, room: Arc::new(Semaphore::new(QUEUED_BYTES)) });
        state.problem = None;
        node.reached(self.id);
        outgoing
    }
}

impl Peers {
    #[cfg(feature = "nats")]
    pub(super) fn farewells(&self) -> mpsc::Receiver<Addressed> {
        let (queue, farewells) = mpsc::channel(16);
        *lock(&self.farewells) = Some(queue);
        farewells
    }

    pub(super) fn get(&self, id: NodeId) -> Option<Arc<Peer>> {
        lock(&self.all).1.get(&id).cloned()
    }

    pub(super) fn list(&self) -> Vec<Arc<Peer>> {
        lock(&self.all).1.values().cloned().collect()
    }

    /// Follows a roster that the node has put in force. Returns the latest epoch.
    pub(super) fn follow(&self, roster: &Signed<Roster>, here: NodeId) -> u32 {
        let (epoch, peers) = &mut *lock(&self.all);
        let Some(Roster { epoch: newer, mut nodes, .. }) = roster.claim().ok().filter(|roster| roster.epoch > *epoch)
        else {
            return *epoch;
        };
        let is_listed = nodes.iter().any(|node| node.id == here);
        nodes.retain(|node| is_listed && node.id != here);
        peers.extract_if(.., |id, _| nodes.iter().all(|node| node.id != *id)).for_each(|(_, peer)| peer.gone.cancel());
        for entry in nodes {
            let (id, state) = (entry.id, Mutex::new(State { entry: entry.clone(), lanes: Vec::new(), problem: None }));
            let new = || {
                Arc::new(Peer {
                    id,
                    gone: CancellationToken::new(),
                    stirred: Notify::new(),
                    pace: Pace::default(),
                    state,
                })
            };
            let peer = peers.entry(id).or_insert_with(new);
            peer.state().entry = entry;
            peer.stirred.notify_one();
        }
        *epoch = newer;
        newer
    }

    /// Runs `tend` for each node, from when it is listed until it has left or this one has stopped.
    pub(super) async fn tend_each<F>(&self, node: &Node, tend: impl Fn(Arc<Peer>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (mut epoch, mut tended, mut tasks) = (0, std::collections::BTreeSet::new(), tokio::task::JoinSet::new());
        while let Ok(roster) = node.roster_after(epoch).await {
            epoch = self.follow(&roster, node.id());
            for peer in self.list().into_iter().filter(|peer| tended.insert(peer.id)) {
                tasks.spawn(peer.gone.clone().run_until_cancelled_owned(tend(peer)));
            }
        }
    }
}

impl Transport for Peers {
    fn send(&self, to: NodeId, frame: Vec<u8>) {
        let Some(peer) = self.get(to) else {
            return drop(lock(&self.farewells).as_ref().map(|queue| queue.try_send((to, frame))));
        };
        if let Some(lane) = peer.state().lanes.last()
            && let Ok(room) = lane.room.clone().try_acquire_many_owned(frame.len() as u32)
        {
            let _ = lane.queue.send((frame, room));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_sender_is_slowed_to_its_frames_and_bytes_in_a_second() {
        for (frames, bytes) in [(3 * FRAMES_IN_A_SECOND, 1), (3 * 64, 1 << 20)] {
            let (pace, began) = (Pace::default(), Instant::now());
            for _ in 0..frames {
                pace.admit(bytes).await;
            }
            assert_eq!(began.elapsed().as_secs_f32().round(), 2.0);
        }
    }
}
