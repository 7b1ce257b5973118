//! The NATS JetStream transport: a stream for the mesh, and in it a durable consumer for each node.
//!
//! The broker's word never clears the outbox, so nothing waits for it to confirm a message.

mod parts;
mod seal;

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_nats::{
    Client, ConnectOptions, Event, Request,
    connection::State,
    jetstream::{self, consumer::pull, stream},
};
use futures_util::StreamExt;
use rhizo_actors::{Node, ports::Entropy};
use rhizo_schemas::{Greeting, MeshId, NodeId, Refusal, SecretKey, Ticket};
use tokio::{sync::Notify, task::JoinSet, time::sleep};

use self::{
    parts::Assembly,
    seal::{SEALED, Seal},
};
use super::{
    Network, OUTDATED,
    peers::{Peer, Peers},
    rate::RateLimiter,
};
use crate::system::{SystemEntropy, lock};

/// The outbox keeps mail for a node that is away for longer.
const KEPT_FOR: Duration = Duration::from_secs(60 * 60);

/// Mail for an absent node is sent again and again. Past this the oldest goes.
const MAX_STREAM_BYTES: i64 = 256 << 20;

/// Frames that may await their commit.
const IN_FLIGHT: usize = 32;
const MAX_MESSAGE_BYTES: usize = 256 * 1024;
const RETRY: Duration = Duration::from_millis(500);

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub(super) struct Nats {
    options: Network,
    mesh: MeshId,
    seal: Seal,
    peers: Arc<Peers>,
    /// The connection, or why there is none.
    client: Mutex<Result<Client, Option<String>>>,
}

/// `kind` is `mail`, `ping` or `join`. That of mail goes on with its sender.
fn subject(mesh: MeshId, kind: &str, node: impl std::fmt::Display) -> String {
    format!("rhizo.{mesh:.32}.{kind}.{node:.32}")
}

async fn connect(options: &Network, lost: Arc<Notify>) -> Result<Client, Failure> {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, and builds without cmake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut connecting =
        ConnectOptions::new().name("rhizo").ping_interval(Duration::from_secs(5)).event_callback(move |event| {
            if matches!(event, Event::Disconnected | Event::Closed) {
                lost.notify_one();
            }
            async {}
        });
    connecting = match options.nats_secret.as_deref().map(|secret| secret.split_once(':').ok_or(secret)) {
        Some(Ok((user, password))) => connecting.user_and_password(user.into(), password.into()),
        Some(Err(token)) => connecting.token(token.into()),
        None => connecting,
    };
    for file in options.nats_credentials.iter().chain(&options.nats_ca) {
        if file.metadata().is_ok_and(|it| !it.is_file()) {
            return Err(format!("{} is not a regular file", file.display()).into());
        }
    }
    if let Some(file) = &options.nats_credentials {
        connecting = connecting.credentials_file(file).await?;
    }
    if let Some(file) = &options.nats_ca {
        connecting = connecting.add_root_certificates(file.clone()).require_tls(true);
    }
    Ok(connecting.connect(options.nats.as_deref().unwrap_or_default()).await?)
}

fn of_broker(options: &Network, error: Failure) -> String {
    format!("the broker {}: {error}", options.nats.as_deref().unwrap_or_default())
}

/// Greets the node of a ticket, and returns its answer.
pub(super) async fn ask(options: &Network, ticket: &Ticket, greeting: &Greeting) -> Result<Greeting, String> {
    let client = connect(options, Arc::default()).await.map_err(|error| of_broker(options, error))?;
    let mut tries = 0..6;
    loop {
        // The other node may be just connecting.
        match client.request(subject(ticket.mesh, "join", ticket.node), greeting.encode().into()).await {
            Ok(answer) => {
                return Greeting::decode(&answer.payload)
                    .map_err(|refusal| format!("the answer is refused: {refusal}"));
            }
            Err(_) if tries.next().is_some() => sleep(RETRY).await,
            Err(error) => {
                return Err(format!(
                    "the ticket's node does not answer on that broker ({error}); check that `rhizo up` runs there"
                ));
            }
        }
    }
}

impl Nats {
    pub(super) fn new(options: &Network, mesh: MeshId, key: &SecretKey, peers: Arc<Peers>) -> Self {
        Self { options: options.clone(), mesh, seal: Seal::new(mesh, key), peers, client: Mutex::new(Err(None)) }
    }

    pub(super) fn problem(&self) -> Option<String> {
        self.client().err().flatten()
    }

    fn client(&self) -> Result<Client, Option<String>> {
        lock(&self.client).clone()
    }

    fn set_client(&self, client: Result<Client, Option<String>>) {
        *lock(&self.client) = client;
    }

    /// Whether the broker says that this node is there, and it can read sealed frames. Anyone on the broker could
    /// answer, so the answer decides only what the operator is told.
    pub(super) async fn ping(&self, peer: NodeId) -> Result<(), Option<String>> {
        let request = Request::new().timeout(Some(Duration::from_secs(1)));
        let answer = self.client()?.send_request(subject(self.mesh, "ping", peer), request).await;
        match answer {
            Ok(answer) if answer.payload.is_empty() => Err(Some(OUTDATED.into())),
            Ok(_) => Ok(()),
            Err(_) => Err(Some("it is not connected to the broker".into())),
        }
    }

    pub(super) async fn flush(&self) {
        if let Ok(client) = self.client() {
            sleep(Duration::from_millis(10)).await;
            let _ = client.flush().await;
        }
    }

    /// Starts afresh whenever the connection is lost, since the broker may have lost the stream too.
    pub(super) async fn serve(self: Arc<Self>, node: Node) {
        let serving = async {
            loop {
                if let Err(error) = self.session(&node).await {
                    let problem = of_broker(&self.options, error);
                    if self.problem().as_ref() != Some(&problem) {
                        tracing::warn!(problem);
                    }
                    self.peers.list().iter().for_each(|peer| peer.failed(problem.clone()));
                    self.set_client(Err(Some(problem)));
                }
                sleep(RETRY).await;
            }
        };
        tokio::select! {
            () = serving => {}
            _ = node.stopped() => {}
        }
    }

    async fn session(self: &Arc<Self>, node: &Node) -> Result<(), Failure> {
        let lost = Arc::<Notify>::default();
        let client = connect(&self.options, lost.clone()).await?;
        let working = async {
            let consumer = self.consumer(&client, node.id()).await?;
            self.set_client(Ok(client.clone()));
            let mut farewells = self.peers.farewells();
            let parting = async {
                while let Some((to, frame)) = farewells.recv().await {
                    self.publish(&client, node.id(), to, &frame).await;
                }
            };
            tokio::select! {
                ended = consume(consumer, node, &self.peers, &self.seal) => ended,
                ended = self.answer(&client, node) => ended,
                () = self.peers.tend_each(node, |peer| self.clone().tend(client.clone(), peer, node.clone())) => Ok(()),
                () = parting => Ok(()),
            }
        };
        tokio::select! {
            ended = working => ended,
            () = lost.notified() => Err("the connection was lost".into()),
        }
    }

    async fn consumer(&self, client: &Client, here: NodeId) -> Result<jetstream::consumer::PullConsumer, Failure> {
        let config = stream::Config {
            name: format!("rhizo-{:.32}", self.mesh),
            subjects: vec![subject(self.mesh, "mail", ">")],
            max_bytes: MAX_STREAM_BYTES,
            retention: stream::RetentionPolicy::WorkQueue,
            max_age: KEPT_FOR,
            ..Default::default()
        };
        let broker = jetstream::new(client.clone());
        let mut stream = broker.get_or_create_stream(config.clone()).await;
        // A broker with less storage than that bounds the stream by itself.
        if stream.is_err() {
            stream = broker.get_or_create_stream(stream::Config { max_bytes: -1, ..config }).await;
        }
        let stream = stream.map_err(|error| format!("it must have JetStream on, with room for a stream: {error}"))?;
        let name = format!("{here:.32}");
        let config = pull::Config {
            durable_name: Some(name.clone()),
            filter_subject: subject(self.mesh, "mail", here) + ".*",
            max_ack_pending: 50_000,
            ..Default::default()
        };
        Ok(stream.get_or_create_consumer(&name, config).await?)
    }

    async fn tend(self: Arc<Self>, client: Client, peer: Arc<Peer>, node: Node) {
        let mut outgoing = peer.attach(&node);
        while let Some((frame, _room)) = outgoing.recv().await {
            self.publish(&client, node.id(), peer.id, &frame).await;
        }
    }

    async fn publish(&self, client: &Client, from: NodeId, to: NodeId, frame: &[u8]) {
        let sealed = match self.seal.seal(to, frame) {
            Ok(sealed) => sealed,
            Err(error) => return tracing::warn!(%to, %error, "a frame cannot be encrypted"),
        };
        let mut id = [0; 16];
        SystemEntropy.fill(&mut id);
        for part in parts::split(id, &sealed, client.max_payload().min(MAX_MESSAGE_BYTES)) {
            if client.connection_state() == State::Connected {
                let _ = client.publish(format!("{}.{from}", subject(self.mesh, "mail", to)), part.into()).await;
            }
        }
    }

    /// Answers pings, and those who want to join.
    async fn answer(&self, client: &Client, node: &Node) -> Result<(), Failure> {
        let [ping, join] = ["ping", "join"].map(|kind| subject(self.mesh, kind, node.id()));
        let mut asked =
            futures_util::stream::select(client.subscribe(ping.clone()).await?, client.subscribe(join).await?);
        while let Some(message) = asked.next().await {
            let answer = match Greeting::decode(&message.payload) {
                _ if message.subject.as_str() == ping => vec![SEALED],
                Ok(greeting) => node.greet(None, greeting).await?.encode(),
                Err(refusal) => node.refuse(None, refusal).await?.encode(),
            };
            if let Some(reply) = message.reply {
                let _ = client.publish(reply, answer.into()).await;
            }
        }
        Ok(())
    }
}

/// The broker keeps a message until the ledger has committed what is in it.
async fn consume(
    consumer: jetstream::consumer::PullConsumer,
    node: &Node,
    peers: &Peers,
    seal: &Seal,
) -> Result<(), Failure> {
    let mut messages =
        consumer.stream().max_messages_per_batch(128).heartbeat(Duration::from_secs(5)).messages().await?;
    let mut assembly = Assembly::new();
    let mut committing = JoinSet::new();
    let of_strangers = RateLimiter::default();
    let mut outdated = BTreeSet::new();
    while let Some(message) = messages.next().await {
        let (message, receipt) = message?.split();
        // Who it says that it is from decides only whose allowance it takes.
        let sender = message.subject.rsplit('.').next().and_then(|sender| peers.get(sender.parse().ok()?));
        let is_allowed = sender.as_ref().map_or(&of_strangers, |peer| &peer.limiter).try_admit(message.payload.len());
        let ((frame, receipts), node) =
            (if is_allowed { assembly.take(&message.payload, receipt) } else { (None, vec![receipt]) }, node.clone());
        let sender = sender.map(|peer| peer.id);
        let mut opened = frame.map(|frame| seal.open(&frame));
        // Such a node sends its mail again until it is upgraded, and one event is enough.
        if opened == Some(Err(Refusal::ClearText)) {
            let is_new = outdated.insert(sender);
            if !is_new {
                opened = None;
            }
        }
        committing.spawn(async move {
            match opened {
                Some(Ok(frame)) => drop(node.receive(&frame).await.ok()?),
                Some(Err(refusal)) => drop(node.refuse(sender, refusal).await.ok()?),
                None => {}
            }
            futures_util::future::try_join_all(receipts.iter().map(|receipt| receipt.ack())).await.ok()
        });
        if committing.len() == IN_FLIGHT {
            committing.join_next().await;
        }
    }
    Ok(())
}
