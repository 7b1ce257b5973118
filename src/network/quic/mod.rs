//! The QUIC transport. A connection has one stream: a greeting, its answer, and then frames both ways, each after its length.

pub(super) mod socket;
#[cfg(test)]
mod tests;
mod tls;
mod wire;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures_util::future::select_ok;
use quinn::{
    AsyncUdpSocket, ClientConfig, Endpoint, EndpointConfig, Incoming, ServerConfig, TokioRuntime, TransportConfig,
};
use rhizo_actors::Node;
use rhizo_schemas::{Error, ErrorCode, Greeting, NodeId, SecretKey, Ticket};
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};

use self::wire::{Fault, Wire};
use super::{
    Network,
    peers::{Peer, Peers},
};

/// A connection that is silent for this long is dead. Each end speaks four times in it.
const IDLE: Duration = Duration::from_secs(6);

/// From a connection's first packet to the answer to its greeting.
const HANDSHAKE: Duration = Duration::from_secs(5);

/// Connections that have yet to prove themselves. Above half of this, a new one must first prove its address.
const MAX_STRANGERS: usize = 64;

const FIRST_REDIAL: Duration = Duration::from_millis(100);
const LAST_REDIAL: Duration = Duration::from_secs(5);

pub(super) struct Quic {
    endpoint: Endpoint,
    key: SecretKey,
    options: Network,
    peers: Arc<Peers>,
    pub(super) addresses: Vec<String>,
}

fn transport() -> Arc<TransportConfig> {
    let mut config = TransportConfig::default();
    config
        .max_idle_timeout(IDLE.try_into().ok())
        .keep_alive_interval(Some(IDLE / 4))
        .initial_rtt(Duration::from_millis(100));
    config
        .max_concurrent_bidi_streams(1u8.into())
        .max_concurrent_uni_streams(0u8.into())
        .datagram_receive_buffer_size(None);
    Arc::new(config)
}

/// Greets the node of a ticket, and returns its answer.
pub(super) async fn ask(
    options: &Network,
    key: &SecretKey,
    ticket: &Ticket,
    greeting: &Greeting,
) -> Result<Greeting, String> {
    let options = Network { listen: None, ..options.clone() };
    let socket = socket::bind(&options, None).await.map_err(|error| error.message)?;
    let quic = Quic::new(&options, key, Arc::default(), socket).map_err(|error| error.message)?;
    quic.dial(ticket.node, &ticket.addresses, greeting)
        .await
        .map(|(_, answer)| answer)
        .map_err(|fault| fault.to_string())
}

impl Quic {
    pub(super) fn new(
        options: &Network,
        key: &SecretKey,
        peers: Arc<Peers>,
        socket: Arc<dyn AsyncUdpSocket>,
    ) -> Result<Self, Error> {
        let failed =
            |error: &dyn std::fmt::Display| Error::new(ErrorCode::InvalidConfig, format!("QUIC cannot start: {error}"));
        let mut server = ServerConfig::with_crypto(tls::server(key).map_err(|error| failed(&error))?);
        server.transport_config(transport()).max_incoming(4 * MAX_STRANGERS).incoming_buffer_size(64 << 10);
        let addresses = socket::addresses(options, socket.local_addr().map_err(|error| failed(&error))?);
        let server = options.listen.is_some().then_some(server);
        let endpoint =
            Endpoint::new_with_abstract_socket(EndpointConfig::default(), server, socket, Arc::new(TokioRuntime));
        Ok(Self {
            endpoint: endpoint.map_err(|error| failed(&error))?,
            key: key.clone(),
            options: options.clone(),
            peers,
            addresses,
        })
    }

    /// Runs until the node has stopped.
    pub(super) async fn serve(self: Arc<Self>, node: Node) {
        let strangers = Arc::new(Semaphore::new(MAX_STRANGERS));
        let mut guests = JoinSet::new();
        let accepting = async {
            while let Some(incoming) = self.endpoint.accept().await {
                while guests.try_join_next().is_some() {}
                match strangers.clone().try_acquire_owned() {
                    _ if strangers.available_permits() < MAX_STRANGERS / 2 && incoming.may_retry() => {
                        drop(incoming.retry())
                    }
                    Ok(place) => drop(guests.spawn(self.clone().host(incoming, place, node.clone()))),
                    Err(_) => incoming.refuse(),
                }
            }
        };
        tokio::select! {
            () = accepting => {}
            () = self.peers.tend_each(&node, |peer| self.clone().keep_dialling(peer, node.clone())) => {}
        }
    }

    pub(super) async fn close(&self) {
        // A stream has no flush, and the last acknowledgements may be on their way out.
        if self.endpoint.open_connections() > 0 {
            sleep(Duration::from_millis(10)).await;
        }
        self.endpoint.close(0u8.into(), b"the node has stopped");
        sleep(Duration::from_millis(5)).await;
    }

    async fn host(self: Arc<Self>, incoming: Incoming, place: impl Send, node: Node) {
        let greeting = async {
            let mut wire = Wire::accept(incoming.await?).await?;
            let id = tls::peer_of(&wire.connection);
            let asked = match wire.read_greeting().await {
                Err(Fault::Refused(refusal)) => Err(refusal),
                read => Ok(read?),
            };
            let stays = matches!(asked, Ok(Greeting::Hello { .. }));
            let answer = match asked {
                Ok(greeting) => node.greet(id, greeting).await?,
                Err(refusal) => node.refuse(id, refusal).await?,
            };
            wire.write(&answer.encode()).await?;
            if let (Greeting::Welcome(roster), true) = (answer, stays) {
                self.peers.follow(&roster, node.id());
                return Ok(id.and_then(|id| self.peers.get(id)).map(|peer| (wire, peer)));
            }
            // Closing first would drop the answer.
            wire.connection.closed().await;
            Ok::<_, Fault>(None)
        };
        if let Ok(Ok(Some((wire, peer)))) = timeout(HANDSHAKE, greeting).await {
            drop(place);
            wire.carry(&peer, &node).await;
        }
    }

    /// Keeps a connection to a node that listens, so that one which does not gets its mail too.
    async fn keep_dialling(self: Arc<Self>, peer: Arc<Peer>, node: Node) {
        let mut pause = FIRST_REDIAL;
        loop {
            let entry = peer.entry();
            let addresses =
                self.options.peers.get(entry.name.as_str()).map_or(entry.addresses, |own| vec![own.clone()]);
            let began = tokio::time::Instant::now();
            match addresses.is_empty() {
                _ if peer.is_connected() => {}
                true if self.addresses.is_empty() => peer.failed("neither it nor this node listens".into()),
                true => peer.failed("it does not listen, and has not dialled".into()),
                false => match timeout(HANDSHAKE, self.greet(peer.id, &addresses, &node)).await {
                    Ok(Ok(wire)) => wire.carry(&peer, &node).await,
                    Ok(Err(fault)) => peer.failed(fault.to_string()),
                    Err(_) => peer.failed(format!("nothing answers at {}", addresses.join(" or "))),
                },
            }
            // A try that took long has waited enough.
            pause = if began.elapsed() > HANDSHAKE / 2 { FIRST_REDIAL } else { (2 * pause).min(LAST_REDIAL) };
            sleep(FIRST_REDIAL).await;
            let _ = timeout(pause - FIRST_REDIAL, peer.stirred.notified()).await;
        }
    }

    async fn greet(&self, peer: NodeId, addresses: &[String], node: &Node) -> Result<Wire, Fault> {
        let hello = Greeting::Hello { roster: node.roster_after(0).await?, addresses: self.addresses.clone() };
        match self.dial(peer, addresses, &hello).await? {
            (wire, Greeting::Welcome(roster)) => Ok(node.take_roster(roster).await.map(|()| wire)?),
            (_, Greeting::Refused(refusal, roster)) => {
                if let Some(roster) = roster {
                    node.take_roster(roster).await?;
                }
                Err(Fault::Refused(refusal))
            }
            _ => Err(Fault::Refused(rhizo_schemas::Refusal::Malformed)),
        }
    }

    /// Tries all the addresses at once. The handshake ends well for a node that is then refused, so only the answer counts.
    async fn dial(&self, peer: NodeId, addresses: &[String], greeting: &Greeting) -> Result<(Wire, Greeting), Fault> {
        let mut config = ClientConfig::new(tls::client(&self.key, peer)?);
        config.transport_config(transport());
        let connect = |address: SocketAddr| {
            let connecting = self.endpoint.connect_with(config.clone(), address, "rhizo");
            Box::pin(async move { Ok::<_, Fault>(connecting?.await?) })
        };
        let to_host = |address: &String| {
            let address = address.clone();
            Box::pin(async move {
                let found = tokio::net::lookup_host(&address)
                    .await
                    .map_err(|error| Fault::Lost(format!("{address}: {error}")))?;
                let tries: Vec<_> = found.take(4).map(connect).collect();
                if tries.is_empty() {
                    Err(Fault::Lost(format!("{address} has no address")))
                } else {
                    Ok(select_ok(tries).await?.0)
                }
            })
        };
        let connection = select_ok(addresses.iter().map(to_host).collect::<Vec<_>>()).await?.0;
        let mut wire = Wire::open(connection).await?;
        wire.write(&greeting.encode()).await?;
        wire.read_greeting().await.map(|answer| (wire, answer))
    }
}
