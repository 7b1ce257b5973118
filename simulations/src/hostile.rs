//! A member in good standing that overhears every frame, and sends what the mail rules must refuse.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use rhizo_ledger::rules::json;
use rhizo_schemas::{
    Ack, Address, Budget, Envelope, Frame, Identity, Item, Kind, Link, MailId, MemberRecord, MeshId, Name, Outcome,
    Refusal, Roster, SecretKey, SessionId, SignalOptions, Signed, Spend, TaskId, Timestamp, Verdict, fleet::Limits,
};
use tokio::time::Instant;

use crate::{
    FaultKind,
    dice::{Luck, Site},
    invariants::AUTHENTIC,
    network,
    world::{World, key, lock},
};

/// The name of its node and of its agent.
pub(crate) const HOSTILE: &str = "hostile";

/// In the body of all that it makes up. It must never reach an agent or the operator.
pub(crate) const POISON: &str = "forged by the hostile member";

pub(crate) const KINDS: [FaultKind; 4] =
    [FaultKind::ForgedMail, FaultKind::AlteredMail, FaultKind::ReplayedMail, FaultKind::BorrowedRoot];

pub(crate) struct Hostile {
    pub(crate) node: SecretKey,
    agent: SecretKey,
    mesh: MeshId,
    /// What it was sent while the mesh was forming, by whom. On one node, that is all that it ever hears.
    early: Mutex<Vec<(usize, Frame)>>,
}

/// What it sends, and to whom.
struct Attack {
    what: &'static str,
    /// Back to the node that was overheard, and not on to that frame's recipient.
    backward: bool,
    frame: Frame,
    /// Whether an honest node may accept it, so long as it has no effect on the work of others.
    harmless: bool,
}

impl Hostile {
    pub(crate) fn new(seed: u64, mesh: MeshId) -> Self {
        Self { node: key(seed, HOSTILE), agent: key(seed, "the hostile agent"), mesh, early: Mutex::default() }
    }

    fn id(&self) -> Identity {
        Identity { node: self.node.public(), key: self.agent.public() }
    }

    /// Its honest membership record. It is not `remote`, so no agent sees it among the members.
    pub(crate) fn greeting(&self) -> Option<Frame> {
        let name = HOSTILE.parse().ok()?;
        let description = String::new();
        let record = MemberRecord {
            mesh: self.mesh,
            member: self.id(),
            version: 1,
            name,
            description,
            remote: false,
            removed: false,
        };
        Some(self.frame(Item::Member(Signed::new(&record, &self.node))))
    }

    fn frame(&self, item: Item) -> Frame {
        Frame::Items { from: self.node.public(), items: vec![item] }
    }

    fn attack(&self, what: &'static str, backward: bool, item: Item) -> Attack {
        Attack { what, backward, frame: self.frame(item), harmless: false }
    }

    /// A task of its own that breaks no rule, if `to` is open to other nodes.
    fn task(&self, to: Identity, luck: &mut Luck) -> Envelope {
        let id = u128::from(luck.below(u64::MAX)).to_be_bytes();
        Envelope {
            mesh: self.mesh,
            id: MailId::from_bytes(id),
            sender: self.id(),
            recipient: to.into(),
            reply_to: Some(Address { member: self.id(), session: Some(SessionId::from_bytes(id)) }),
            kind: Kind::Task,
            task: TaskId::from_bytes(id),
            chain: Vec::new(),
            expires: Timestamp::MAX,
            budget: Budget::Share(Limits::default().share()),
            options: "{}".into(),
            body: format!("\"{POISON}\""),
        }
    }

    fn forge(&self, item: &Item, to: Option<&SecretKey>, luck: &mut Luck) -> Option<Attack> {
        let signed = |mail: &Envelope| {
            Item::Mail(Signed::new(mail, if mail.sender.is_node() { &self.node } else { &self.agent }))
        };
        Some(match item {
            Item::Mail(mail) => {
                let real = mail.claim().ok()?;
                let node = to?.public();
                let own = self.task(real.recipient.member, luck);
                if real.kind == Kind::Signal && luck.below(2) == 0 {
                    let name = serde_json::from_str::<SignalOptions>(&real.options).ok()?.name;
                    let options = json::text(&SignalOptions { name, after: None });
                    let signal = Envelope { id: own.id, sender: own.sender, body: own.body, options, ..real };
                    return Some(self.attack("a signal for another's task", false, signed(&signal)));
                }
                let Some(reply_to) = real.reply_to else {
                    return Some(self.attack(
                        "mail in another's name",
                        false,
                        signed(&Envelope { id: own.id, body: own.body, ..real }),
                    ));
                };
                let about = Envelope { task: real.task, reply_to: None, ..own.clone() };
                let reply = Envelope {
                    recipient: reply_to,
                    kind: Kind::Reply(Outcome::Completed),
                    budget: Budget::Settled(Spend::default()),
                    ..about.clone()
                };
                match luck.below(8) {
                    0 | 1 => self.attack("a reply to another's task", true, signed(&reply)),
                    2 => self.attack(
                        "a reply in the recipient's name",
                        true,
                        signed(&Envelope { sender: real.recipient.member, ..reply }),
                    ),
                    3 => {
                        let sender = Identity::of_node(self.node.public());
                        let kind = Kind::Reply(Outcome::Undeliverable);
                        self.attack(
                            "`undeliverable` for another's task",
                            true,
                            signed(&Envelope { sender, kind, ..reply }),
                        )
                    }
                    4 => {
                        let cancel = signed(&Envelope { kind: Kind::Cancel, budget: Budget::None, ..about });
                        Attack { harmless: true, ..self.attack("a cancel of another's task", false, cancel) }
                    }
                    5 => self.attack(
                        "a task with another's reply address",
                        false,
                        signed(&Envelope { reply_to: Some(reply_to), ..own }),
                    ),
                    6 => self.attack(
                        "a task for another mesh",
                        false,
                        signed(&Envelope { mesh: self.node.public(), ..own }),
                    ),
                    _ => {
                        let node = *luck.pick(&[node, self.node.public()])?;
                        let ack = Ack {
                            mesh: self.mesh,
                            node,
                            verdicts: vec![(item.digest(), Verdict::Refused(Refusal::NotAddressable))],
                        };
                        Attack {
                            what: "a refusal of another's task",
                            backward: true,
                            frame: Frame::Ack(Signed::new(&ack, &self.node)),
                            harmless: true,
                        }
                    }
                }
            }
            Item::Member(record) => match record.claim().ok()? {
                record if !record.remote && luck.below(2) == 0 => {
                    self.attack("a task for an agent that is not remote", true, signed(&self.task(record.member, luck)))
                }
                record => {
                    let removal = Signed::new(&MemberRecord { version: u32::MAX, removed: true, ..record }, &self.node);
                    self.attack("the removal of another node's agent", to.is_none(), Item::Member(removal))
                }
            },
            Item::Roster(roster) => {
                let emptied = Roster { epoch: u32::MAX, nodes: Vec::new(), ..roster.claim().ok()? };
                self.attack("a roster of its own", true, Item::Roster(Signed::new(&emptied, &self.node)))
            }
        })
    }

    /// A task that it may send: the one that it overheard, as its own, and as if it worked under that task's root.
    fn borrow(&self, item: &Item, luck: &mut Luck) -> Option<Attack> {
        let Item::Mail(mail) = item else { return None };
        let real = mail.claim().ok().filter(|mail| mail.kind == Kind::Task)?;
        let own = self.task(real.recipient.member, luck);
        let made_up = TaskId::from_bytes(u128::from(luck.below(u64::MAX)).to_be_bytes());
        let agent: Name = HOSTILE.parse().ok()?;
        let chain = [real.root(), made_up].map(|task| Link { task, agent: agent.clone(), note: false }).into();
        let mail = Envelope { chain, expires: real.expires, body: real.body, ..own };
        let attack = self.attack("a task under another's root", false, Item::Mail(Signed::new(&mail, &self.agent)));
        Some(Attack { harmless: true, ..attack })
    }

    fn alter(&self, item: &Item) -> Option<Attack> {
        let Item::Mail(mail) = item else { return None };
        let changed = Signed::new(&Envelope { body: format!("\"{POISON}\""), ..mail.claim().ok()? }, &self.agent);
        Some(self.attack(
            "another's mail with a changed body",
            false,
            Item::Mail(Signed::from_parts(changed.bytes, mail.signature)),
        ))
    }
}

/// Gives the hostile member its chance at what it heard before faults began.
pub(crate) fn begin(world: &Arc<World>) {
    for (from, frame) in world.hostile.iter().flat_map(|hostile| std::mem::take(&mut *lock(&hostile.early))) {
        overhear(world, from, None, &frame, &[]);
    }
}

/// Gives the hostile member its chance at a frame that `from` has just sent.
pub(crate) fn overhear(world: &Arc<World>, from: usize, to: Option<usize>, frame: &Frame, bytes: &[u8]) {
    let Some(hostile) = &world.hostile else { return };
    if lock(&world.began).is_none() {
        return lock(&hostile.early).extend(to.is_none().then(|| (from, frame.clone())));
    }
    let site = Site::Link(from, to.unwrap_or(from));
    if let Some(to) = to
        && let Some(mut luck) =
            world.strikes(FaultKind::ReplayedMail, site, to, || "the hostile member replays a frame".into())
    {
        let later = luck.span(Duration::from_millis(1), Duration::from_secs(20));
        network::deliver(world, to, Instant::now() + later, bytes.to_vec());
    }
    let Frame::Items { items, .. } = frame else { return };
    for kind in [FaultKind::ForgedMail, FaultKind::AlteredMail, FaultKind::BorrowedRoot] {
        let Some((id, mut luck)) = world.dice.roll(kind, site) else { continue };
        let attack = luck.pick(items).and_then(|item| match kind {
            FaultKind::ForgedMail => hostile.forge(item, to.map(|to| &world.machines[to].key), &mut luck),
            FaultKind::BorrowedRoot => hostile.borrow(item, &mut luck),
            _ => hostile.alter(item),
        });
        let Some((attack, victim)) =
            attack.and_then(|attack| if attack.backward { Some((attack, from)) } else { Some((attack, to?)) })
        else {
            continue;
        };
        world.fired(id, Some(victim), format!("the hostile member sends {}", attack.what));
        // Either ahead of the honest frame or behind it. A permission to borrow takes the person some seconds.
        let delay = Duration::from_millis(luck.below(if kind == FaultKind::BorrowedRoot { 15_000 } else { 6 }));
        let world = world.clone();
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            let Some(node) = world.machines[victim].node() else { return };
            if node.receive(&attack.frame.encode()).await.is_ok_and(|verdicts| verdicts.contains(&Verdict::Accepted))
                && !attack.harmless
            {
                world.broken(Some(victim), AUTHENTIC, format!("it accepted {}", attack.what));
            }
        });
    }
}
