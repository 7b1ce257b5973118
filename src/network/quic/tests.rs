//! Real quinn and real nodes, on turmoil's network and time.

#![allow(clippy::unwrap_used)]

use std::{
    io::{self, IoSliceMut},
    net::Ipv4Addr,
    pin::Pin,
    sync::{
        Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use futures_util::future::{BoxFuture, try_join_all};
use quinn::{
    UdpPoller,
    udp::{RecvMeta, Transmit},
};
use rhizo_actors::{Agent, Fleet, NodeConfig};
use rhizo_ledger::{Reader, Store};
use rhizo_schemas::*;

use super::*;
use crate::system::{SystemClock, SystemEntropy};

const PORT: u16 = 7411;

struct Socket {
    inner: Arc<turmoil::net::UdpSocket>,
    reading: Mutex<Option<BoxFuture<'static, io::Result<()>>>>,
}

impl std::fmt::Debug for Socket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Socket")
    }
}

#[derive(Debug)]
struct AlwaysWritable;

impl UdpPoller for AlwaysWritable {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(AlwaysWritable)
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let _ = self.inner.try_send_to(transmit.contents, transmit.destination);
        Ok(())
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut reading = self.reading.lock().unwrap();
        let inner = self.inner.clone();
        ready!(reading.get_or_insert_with(|| Box::pin(async move { inner.readable().await })).as_mut().poll(cx))?;
        *reading = None;
        let (len, addr) = self.inner.try_recv_from(&mut buffers[0])?;
        meta[0] = RecvMeta { addr, len, stride: len, ..RecvMeta::default() };
        Poll::Ready(Ok(1))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.inner.local_addr()
    }
}

fn key(seed: u8) -> SecretKey {
    SecretKey::from_seed([seed; 32])
}

fn address() -> Vec<String> {
    vec![format!("{}:{PORT}", turmoil::lookup("server"))]
}

async fn quic(seed: u8, port: u16, peers: Arc<Peers>) -> Arc<Quic> {
    let inner = Arc::new(turmoil::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)).await.unwrap());
    let options =
        if port == PORT { Network::default().listen("0.0.0.0:0").advertise(&address()[0]) } else { Network::default() };
    Arc::new(Quic::new(&options, &key(seed), peers, Arc::new(Socket { inner, reading: Mutex::default() })).unwrap())
}

/// Node 1 owns the mesh and listens. Node 2 only dials.
async fn start(seed: u8, store: Store, fleet: Fleet) -> Node {
    let peers = Arc::<Peers>::default();
    let mesh = key(0).public();
    let mut config = NodeConfig::new(mesh, key(seed), store, fleet, Arc::new(SystemClock), Arc::new(SystemEntropy));
    let nodes = vec![
        RosterNode { addresses: address(), ..RosterNode::new(key(1).public(), "server".parse().unwrap()) },
        RosterNode::new(key(2).public(), "laptop".parse().unwrap()),
    ];
    config.roster = Some(Signed::new(&Roster { mesh, epoch: 2, nodes }, &key(0)));
    config.owner = (seed == 1).then(|| key(0));
    config.transport = Some(peers.clone() as _);
    let node = Node::start(config).await.unwrap();
    if seed == 1 {
        // The owner's ledger has not signed that roster itself, which is how a restored one looks.
        node.accept_rollback(None, true).await.unwrap();
    }
    tokio::spawn(quic(seed, if seed == 1 { PORT } else { 0 }, peers).await.serve(node.clone()));
    node
}

fn doubler(runs: Arc<AtomicU32>) -> Fleet {
    let double = Agent::handler("double", move |_, n: u32| {
        runs.fetch_add(1, Relaxed);
        async move { Ok(2 * n) }
    });
    Fleet::new().agent(double.remote())
}

async fn until_known(node: &Node) {
    while node.members().await.unwrap().is_empty() {
        sleep(Duration::from_millis(50)).await;
    }
}

fn world(seed: u64) -> turmoil::Builder {
    let mut builder = turmoil::Builder::new();
    builder
        .rng_seed(seed)
        .simulation_duration(Duration::from_secs(600))
        .udp_capacity(4096)
        .max_message_latency(Duration::from_millis(40));
    builder
}

#[test]
fn under_loss_and_partitions_each_task_runs_once_and_is_answered() {
    for seed in 0..6 {
        let mut sim = world(seed).fail_rate(0.05).repair_rate(0.5).build();
        let runs = Arc::<AtomicU32>::default();
        let counted = runs.clone();
        // It is the node which does not listen that gets the tasks.
        sim.host("laptop", move || {
            let fleet = doubler(counted.clone());
            async move { Err(start(2, Store::memory()?, fleet).await.stopped().await.into()) }
        });
        sim.client("server", async move {
            let node = start(1, Store::memory()?, Fleet::new()).await;
            until_known(&node).await;
            let cutting = async {
                for (after, lasting) in [(100 + 70 * seed, 1), (300, 20)] {
                    sleep(Duration::from_millis(after)).await;
                    if seed % 2 == 0 {
                        turmoil::partition("server", "laptop")
                    } else {
                        turmoil::partition_oneway("laptop", "server")
                    }
                    sleep(Duration::from_secs(lasting)).await;
                    turmoil::repair("server", "laptop");
                }
            };
            let send = async |n: u32| {
                sleep(Duration::from_millis(100) * n).await;
                node.delegate("double", n).result::<u32>().await
            };
            let (results, ()) = tokio::join!(try_join_all((0..40).map(send)), cutting);
            assert_eq!(results?, (0..80).step_by(2).collect::<Vec<_>>());
            Ok(())
        });
        assert_eq!((sim.run().map_err(|error| error.to_string()), runs.load(Relaxed)), (Ok(()), 40), "seed {seed}");
    }
}

#[test]
fn whoever_has_no_right_is_refused_with_an_event_and_the_node_goes_on() {
    let mut sim = world(0).build();
    let store = Store::memory().unwrap();
    sim.client("server", async move {
        let server = start(1, store.clone(), doubler(Arc::default())).await;
        let records = Reader::of(&store).unwrap();
        let roster = server.roster_after(0).await?;
        let mesh = key(0).public();
        let hello = Greeting::Hello { roster, addresses: Vec::new() };
        let greet = async |seed: u8, greeting: &Greeting| quic(seed, 0, Arc::default()).await.dial(key(1).public(), &address(), greeting).await.unwrap();
        let logged = async |wanted: Refusal| {
            let is_it = |event: &Event| matches!(event.kind, EventKind::NodeRefused { reason, .. } | EventKind::MailRefused { reason, .. } if reason == wanted);
            while !records.page_of_events(None, 0).unwrap().iter().any(is_it) {
                sleep(Duration::from_millis(50)).await;
            }
        };
        let refuses = async |seed, greeting: &Greeting, wanted| {
            assert!(matches!(greet(seed, greeting).await.1, Greeting::Refused(reason, _) if reason == wanted), "{wanted:?}");
            logged(wanted).await;
        };
        refuses(3, &hello, Refusal::UnknownNode).await;
        assert!(quic(2, 0, Arc::default()).await.dial(key(9).public(), &address(), &hello).await.is_err());

        let [ticket, brief] = [server.invite(address(), Duration::from_secs(600)).await?, server.invite(address(), Duration::from_millis(1)).await?];
        let join = |ticket: &Ticket, seed, name: &str| Greeting::Join(ticket.enrol(RosterNode::new(key(seed).public(), name.parse().unwrap())));
        refuses(3, &join(&ticket, 3, "laptop"), Refusal::NameTaken).await;
        refuses(3, &join(&brief, 3, "third"), Refusal::TicketExpired).await;
        for _ in 0..2 {
            assert!(matches!(greet(3, &join(&ticket, 3, "third")).await.1, Greeting::Welcome(_)));
        }
        refuses(4, &join(&ticket, 4, "fourth"), Refusal::TicketUsed).await;

        let mut wire = greet(3, &hello).await.0;
        wire.send.write_all(&(MAX_FRAME_BYTES as u32 + 1).to_be_bytes()).await?;
        wire.connection.closed().await;
        logged(Refusal::TooLarge).await;

        let mut wire = greet(3, &hello).await.0;
        let member = Identity { node: key(2).public(), key: key(7).public() };
        let record = MemberRecord { mesh, member, version: 1, name: "mole".parse()?, description: String::new(), remote: true, removed: false };
        wire.write(&Frame::Items { from: key(3).public(), items: vec![Item::Member(Signed::new(&record, &key(3)))] }.encode()).await.unwrap();
        logged(Refusal::BadSignature).await;

        server.revoke("third").await?;
        wire.connection.closed().await;
        refuses(3, &hello, Refusal::RevokedNode).await;

        let laptop = start(2, Store::memory()?, Fleet::new()).await;
        until_known(&laptop).await;
        assert_eq!((laptop.delegate("double", 4).result::<u32>().await?, server.members().await?.len()), (8, 1));
        Ok(())
    });
    sim.run().unwrap();
}
