//! The other nodes, and the ways to each. Nothing here is durable: what is dropped, the outbox sends again.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
};

use rhizo_actors::{Node, ports::Transport};
use rhizo_schemas::{MAX_FRAME_BYTES, NodeId, Roster, RosterNode, Signed};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use super::rate::RateLimiter;
use crate::system::lock;

/// What may wait to be written to one node, so that a slow one holds up no other.
const QUEUED_BYTES: usize = 4 * MAX_FRAME_BYTES;

/// A further connection closes the oldest.
const MAX_CONNECTIONS: usize = 4;

#[derive(Default)]
pub(super) struct Peers {
    /// The peers, and the epoch of the roster that lists them.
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
    pub(super) limiter: RateLimiter,
    state: Mutex<State>,
}

struct State {
    entry: RosterNode,
    connections: Vec<Connection>,
    problem: Option<String>,
}

struct Connection {
    queue: mpsc::UnboundedSender<Queued>,
    room: Arc<Semaphore>,
}

type Addressed = (NodeId, Vec<u8>);
type Queued = (Vec<u8>, OwnedSemaphorePermit);

/// The frames for one connection to write. It ends when the connection is no longer wanted.
pub(super) type Outgoing = mpsc::UnboundedReceiver<Queued>;

impl Peer {
    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        state.connections.retain(|connection| !connection.queue.is_closed());
        state
    }

    pub(super) fn entry(&self) -> RosterNode {
        self.state().entry.clone()
    }

    pub(super) fn is_connected(&self) -> bool {
        !self.state().connections.is_empty()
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
        let (queue, outgoing) = mpsc::unbounded_channel();
        let mut state = self.state();
        let surplus = (state.connections.len() + 1).saturating_sub(MAX_CONNECTIONS);
        state.connections.drain(..surplus);
        state.connections.push(Connection { queue, room: Arc::new(Semaphore::new(QUEUED_BYTES)) });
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
            let id = entry.id;
            let state = Mutex::new(State { entry: entry.clone(), connections: Vec::new(), problem: None });
            let new = || {
                Arc::new(Peer {
                    id,
                    gone: CancellationToken::new(),
                    stirred: Notify::new(),
                    limiter: RateLimiter::default(),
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
        let mut epoch = 0;
        let mut tended = std::collections::BTreeSet::new();
        let mut tasks = tokio::task::JoinSet::new();
        while let Ok(roster) = node.roster_after(epoch).await {
            epoch = self.follow(&roster, node.id());
            for peer in self.list() {
                let is_new = tended.insert(peer.id);
                if is_new {
                    tasks.spawn(peer.gone.clone().run_until_cancelled_owned(tend(peer)));
                }
            }
        }
    }
}

impl Transport for Peers {
    fn send(&self, to: NodeId, frame: Vec<u8>) {
        let Some(peer) = self.get(to) else {
            if let Some(queue) = lock(&self.farewells).as_ref() {
                let _ = queue.try_send((to, frame));
            }
            return;
        };
        if let Some(connection) = peer.state().connections.last()
            && let Ok(room) = connection.room.clone().try_acquire_many_owned(frame.len() as u32)
        {
            let _ = connection.queue.send((frame, room));
        }
    }
}
