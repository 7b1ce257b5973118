//! One mesh across machines. A transport is trusted to carry frames, and never to speak for anyone.

pub(crate) mod join;
#[cfg(feature = "nats")]
mod nats;
mod options;
mod peers;
mod quic;
mod rate;

use std::{path::Path, sync::Arc, time::Duration};

use rhizo_actors::{Node, ports::Transport};
use rhizo_ledger::{Reader, queries::NodeStatus};
use rhizo_schemas::{Error, ErrorCode, MeshId, SecretKey};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

pub use self::options::Network;
use self::{peers::Peers, quic::Quic};

/// How long a node that is stopping waits for its last mail to get out.
const FAREWELL: Duration = Duration::from_secs(1);

/// The problem of a node of the first release, behind a broker.
#[cfg(any(feature = "cli", feature = "nats"))]
pub(crate) const OUTDATED: &str = "it runs the first release, which cannot encrypt mail through NATS; upgrade Rhizo on that node. Mail waits until then, or until its deadline";

/// A transport whose node has yet to start.
pub(crate) struct Plan {
    options: Network,
    peers: Arc<Peers>,
    way: Way,
}

#[derive(Clone)]
enum Way {
    Quic(Arc<Quic>),
    #[cfg(feature = "nats")]
    Nats(Arc<nats::Nats>),
}

/// A transport at work, until it is dropped.
pub(crate) struct Links {
    plan: Plan,
    serving: AbortOnDropHandle<()>,
}

impl Plan {
    /// Takes the port, so that one in use is reported before any work starts.
    #[cfg_attr(not(feature = "nats"), expect(unused_variables))]
    pub(crate) async fn new(
        options: Network,
        mesh: MeshId,
        key: &SecretKey,
        state: Option<&Path>,
    ) -> Result<Self, Error> {
        let peers = Arc::<Peers>::default();
        let way = match options.nats {
            #[cfg(feature = "nats")]
            Some(_) => Way::Nats(Arc::new(nats::Nats::new(&options, mesh, key, peers.clone()))),
            _ => Way::Quic(Arc::new(Quic::new(
                &options,
                key,
                peers.clone(),
                quic::socket::bind(&options, state).await?,
            )?)),
        };
        Ok(Self { options, peers, way })
    }

    pub(crate) fn transport(&self) -> Arc<dyn Transport> {
        self.peers.clone()
    }

    fn addresses(&self) -> Vec<String> {
        match &self.way {
            Way::Quic(quic) => quic.addresses.clone(),
            #[cfg(feature = "nats")]
            Way::Nats(_) => Vec::new(),
        }
    }

    pub(crate) async fn start(self, node: &Node) -> Result<Links, Error> {
        node.describe(self.options.name(), self.addresses()).await?;
        let serving = match self.way.clone() {
            Way::Quic(quic) => tokio::spawn(quic.serve(node.clone())),
            #[cfg(feature = "nats")]
            Way::Nats(nats) => tokio::spawn(nats.serve(node.clone())),
        };
        Ok(Links { plan: self, serving: AbortOnDropHandle::new(serving) })
    }
}

impl Links {
    /// Why no other node can be reached.
    fn problem(&self) -> Option<String> {
        match &self.plan.way {
            Way::Quic(_) => None,
            #[cfg(feature = "nats")]
            Way::Nats(nats) => nats.problem(),
        }
    }

    pub(crate) async fn invite(&self, node: &Node, valid_for: Duration) -> Result<String, Error> {
        self.problem().map_or(Ok(()), |problem| Err(Error::new(ErrorCode::Undeliverable, problem)))?;
        let ticket = node.invite(self.plan.addresses(), valid_for).await?;
        if ticket.addresses.is_empty() && self.plan.options.nats.is_none() {
            return Err(unreachable());
        }
        Ok(ticket.to_string())
    }

    /// Adds to what the ledger knows of each node.
    pub(crate) async fn probe(&self, nodes: &mut [NodeStatus]) {
        let probes = nodes.iter_mut().map(async |node| {
            let Some(peer) = node.key.parse().ok().and_then(|id| self.plan.peers.get(id)) else {
                node.problem = self.problem().filter(|_| node.here);
                return node.reachable = node.here && !node.revoked;
            };
            let found = match &self.plan.way {
                Way::Quic(_) if peer.is_connected() => Ok(()),
                Way::Quic(_) => Err(peer.problem()),
                #[cfg(feature = "nats")]
                Way::Nats(nats) => nats.ping(peer.id).await,
            };
            node.reachable = found.is_ok();
            node.problem = found.err().flatten();
        });
        futures_util::future::join_all(probes).await;
    }

    /// Gives the nodes that can be reached a moment to take what is left for them.
    pub(crate) async fn flush(&self, records: Reader) {
        let is_awaited = |node: &NodeStatus| {
            let peer = node.key.parse().ok().and_then(|id| self.plan.peers.get(id));
            node.backlog > 0 && peer.is_some_and(|peer| peer.is_connected() || peer.problem().is_none())
        };
        let draining = async {
            while records.nodes().is_ok_and(|nodes| nodes.iter().any(is_awaited)) {
                sleep(Duration::from_millis(10)).await;
            }
        };
        let _ = timeout(FAREWELL, draining).await;
    }

    /// Tells the others that this node is gone, and frees its port.
    pub(crate) async fn close(&self) {
        match &self.plan.way {
            Way::Quic(quic) => drop(timeout(FAREWELL, quic.close()).await),
            #[cfg(feature = "nats")]
            Way::Nats(nats) => drop(timeout(FAREWELL, nats.flush()).await),
        }
        self.serving.abort();
    }
}

pub(crate) fn unreachable() -> Error {
    Error::new(ErrorCode::InvalidConfig, "no other node could reach this one; give it `listen` or `nats`, under [node]")
}
