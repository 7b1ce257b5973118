//! A real node, and members of two other nodes whose keys the test holds.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rhizo_actors::{
    Agent, Context, Fleet, Node, NodeConfig, Task,
    ports::{Clock, Entropy, Transport},
};
use rhizo_ledger::{Reader, Store, queries::Audit};
use rhizo_schemas::{fleet::Limits, *};

pub(crate) const NOW: u64 = 1_800_000_000_000;

pub(crate) fn key(seed: u8) -> SecretKey {
    SecretKey::from_seed([seed; 32])
}

pub(crate) struct OutsideAgent {
    name: Name,
    node_key: SecretKey,
    pub(crate) key: SecretKey,
    pub(crate) id: Identity,
}

impl OutsideAgent {
    pub(crate) fn new(name: &str, node: u8, agent: u8) -> Self {
        let id = Identity { node: key(node).public(), key: key(agent).public() };
        Self { name: name.parse().unwrap(), node_key: key(node), key: key(agent), id }
    }

    /// Its node, speaking for itself.
    pub(crate) fn node(&self) -> Self {
        let (name, key) = (self.name.clone(), self.node_key.clone());
        Self { name, node_key: key.clone(), key, id: Identity::of_node(self.id.node) }
    }
}

#[derive(Default)]
struct Ports {
    clock: AtomicU64,
    counter: AtomicU64,
    turns: AtomicU64,
    sent: Mutex<Vec<Item>>,
}

impl Clock for Ports {
    fn now(&self) -> Timestamp {
        self.clock.load(Relaxed).into()
    }
}

impl Entropy for Ports {
    fn fill(&self, bytes: &mut [u8]) {
        let count = self.counter.fetch_add(1, Relaxed).to_be_bytes();
        bytes.iter_mut().zip(count.iter().cycle()).for_each(|(byte, value)| *byte = *value);
    }
}

impl Transport for Ports {
    fn send(&self, _: NodeId, frame: Vec<u8>) {
        if let Ok(Frame::Items { items, .. }) = Frame::decode(&frame) {
            self.sent.lock().unwrap().extend(items);
        }
    }
}

pub(crate) struct Home {
    pub(crate) node: Node,
    pub(crate) bob: OutsideAgent,
    pub(crate) carol: OutsideAgent,
    config: NodeConfig,
    ports: Arc<Ports>,
}

impl Home {
    pub(crate) async fn start() -> Self {
        let ports = Arc::new(Ports { clock: NOW.into(), ..Ports::default() });
        let counting = |name| {
            let ports = ports.clone();
            Agent::handler(name, move |_, _: String| {
                ports.turns.fetch_add(1, Relaxed);
                async { Ok("done") }
            })
        };
        let slow = Agent::handler("slow", |_, _: String| std::future::pending::<Result<(), Error>>());
        let fenced =
            Agent::handler("fenced", async |cx: Context, to: String| cx.delegate(to, "").result::<String>().await);
        let fleet = Fleet::new()
            .agent(counting("open").remote())
            .agent(counting("private"))
            .agent(slow.remote().timeout(Duration::from_secs(3600)))
            .agent(fenced.delegates_to(["open"]));
        let mut config =
            NodeConfig::new(key(0).public(), key(1), Store::memory().unwrap(), fleet, ports.clone(), ports.clone());
        config.owner = Some(key(0));
        config.transport = Some(ports.clone());
        let node = Node::start(config.clone()).await.unwrap();
        let home =
            Self { node, config, ports, bob: OutsideAgent::new("bob", 2, 3), carol: OutsideAgent::new("carol", 4, 5) };
        home.set_roster(&[&home.bob, &home.carol]).await;
        for outsider in [&home.bob, &home.carol] {
            assert_eq!(home.announce(outsider, 1, false).await, Verdict::Accepted);
        }
        settle().await;
        home
    }

    pub(crate) async fn restart(&mut self) {
        self.node.kill();
        self.node = Node::start(self.config.clone()).await.unwrap();
    }

    pub(crate) fn set_clock(&self, millis: u64) {
        self.ports.clock.store(millis, Relaxed);
    }

    pub(crate) async fn set_roster(&self, others: &[&OutsideAgent]) {
        let others = others.iter().map(|other| RosterNode::new(other.id.node, other.name.clone()));
        self.node.set_roster(others.chain([RosterNode::new(self.node.id(), Name::local())]).collect()).await.unwrap();
    }

    pub(crate) async fn announce(&self, who: &OutsideAgent, version: u32, removed: bool) -> Verdict {
        let (mesh, name, description) = (self.config.mesh, who.name.clone(), String::new());
        let record = MemberRecord { mesh, member: who.id, version, name, description, remote: true, removed };
        self.receive(Item::Member(Signed::new(&record, &who.node_key))).await
    }

    async fn receive(&self, item: Item) -> Verdict {
        self.receive_frame(vec![item]).await[0]
    }

    pub(crate) async fn receive_frame(&self, items: Vec<Item>) -> Vec<Verdict> {
        self.node.receive(&Frame::Items { from: self.bob.id.node, items }.encode()).await.unwrap()
    }

    pub(crate) async fn deliver(&self, mail: Signed<Envelope>) -> Verdict {
        self.receive(Item::Mail(mail)).await
    }

    pub(crate) async fn send(&self, from: &OutsideAgent, mail: Envelope) -> Verdict {
        self.deliver(Signed::new(&mail, &from.key)).await
    }

    /// One of the node's agents, as its membership records tell the other nodes.
    pub(crate) fn agent(&self, name: &str) -> Identity {
        let sent = self.ports.sent.lock().unwrap();
        let mut records =
            sent.iter().filter_map(|item| if let Item::Member(record) = item { record.claim().ok() } else { None });
        records.find(|record| record.name.as_str() == name).unwrap().member
    }

    /// A task that breaks no rule, under new ids.
    pub(crate) fn task(&self, from: &OutsideAgent, to: &str) -> Envelope {
        let mut id = [0xee; 16];
        self.ports.fill(&mut id[8..]);
        Envelope {
            mesh: self.config.mesh,
            id: MailId::from_bytes(id),
            sender: from.id,
            recipient: self.agent(to).into(),
            reply_to: Some(Address { member: from.id, session: Some(SessionId::from_bytes(id)) }),
            kind: Kind::Task,
            task: TaskId::from_bytes(id),
            chain: Vec::new(),
            expires: (NOW + 60_000).into(),
            budget: Budget::Share(Share { depth: 50, ..Limits::default().share() }),
            options: "{}".into(),
            body: "\"work\"".into(),
        }
    }

    pub(crate) fn reply(&self, sender: Identity, request: &Envelope, outcome: Outcome, body: &str) -> Envelope {
        let (kind, budget, recipient) =
            (Kind::Reply(outcome), Budget::Settled(Spend::default()), request.reply_to.unwrap());
        Envelope {
            sender,
            recipient,
            kind,
            budget,
            task: request.task,
            reply_to: None,
            body: body.into(),
            ..self.task(&self.bob, "open")
        }
    }

    pub(crate) fn cancel(&self, from: &OutsideAgent, task: &Envelope) -> Envelope {
        let fresh = Envelope { kind: Kind::Cancel, budget: Budget::None, reply_to: None, ..self.task(from, "open") };
        Envelope { task: task.task, recipient: task.recipient, ..fresh }
    }

    pub(crate) async fn delegate_to_bob(&self) -> (Task, Envelope) {
        let task = self.node.delegate("bob", "work").start().await.unwrap();
        let request = self.mail_sent().await.into_iter().find(|mail| mail.task == task.id()).unwrap();
        (task, request)
    }

    async fn mail_sent(&self) -> Vec<Envelope> {
        // Nothing here acknowledges, so the node may be down to one frame in each backoff.
        tokio::time::sleep(Duration::from_secs(20)).await;
        let sent = self.ports.sent.lock().unwrap();
        sent.iter().filter_map(|item| if let Item::Mail(mail) = item { mail.claim().ok() } else { None }).collect()
    }

    /// How many membership records the node has sent, to anyone.
    pub(crate) async fn records_sent(&self) -> usize {
        settle().await;
        self.ports.sent.lock().unwrap().iter().filter(|item| matches!(item, Item::Member(_))).count()
    }

    /// The replies that the node has sent, by task.
    pub(crate) async fn replies(&self) -> Vec<(TaskId, Outcome)> {
        let mail = self.mail_sent().await.into_iter();
        let replies = mail.filter_map(|mail| {
            if let Kind::Reply(outcome) = mail.kind { Some(((mail.task, mail.id), outcome)) } else { None }
        });
        replies.collect::<BTreeMap<_, _>>().into_iter().map(|((task, _), outcome)| (task, outcome)).collect()
    }

    /// How often a handler has run.
    pub(crate) async fn turns(&self) -> u64 {
        settle().await;
        self.ports.turns.load(Relaxed)
    }

    pub(crate) fn events(&self) -> Vec<Event> {
        Reader::of(&self.config.store).unwrap().page_of_events(None, 0).unwrap()
    }

    pub(crate) fn has_mail(&self, mail: &Envelope) -> bool {
        Reader::of(&self.config.store).unwrap().has_mail(mail.id, mail.sender.key).unwrap()
    }

    pub(crate) fn refusals(&self) -> Vec<Refusal> {
        let reason =
            |event: Event| if let EventKind::MailRefused { reason, .. } = event.kind { Some(reason) } else { None };
        self.events().into_iter().filter_map(reason).collect()
    }

    pub(crate) fn audit(&self) -> Audit {
        Reader::of(&self.config.store).unwrap().audit(self.config.mesh).unwrap()
    }
}

/// On a paused runtime, time moves only when every actor is idle.
async fn settle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}
