//! The wire between nodes. It sees every frame, and so knows what was sent and what was acknowledged.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use rhizo_schemas::{
    Ack, CatchUp, CatchUpStep, Digest, Frame, Item, MAX_FRAME_BYTES, MailId, NodeId, PublicKey, SecretKey, Signed,
    Verdict,
};
use tokio::time::{Instant, sleep_until};

use crate::{
    FaultKind,
    dice::Site,
    history::What,
    hostile,
    invariants::{BOUNDED, DURABLE},
    world::{World, lock},
};

const MILLISECOND: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct Network(Mutex<State>);

#[derive(Default)]
struct State {
    links: BTreeMap<(usize, usize), Wire>,
    /// Nodes of the roster that the simulator plays itself. They accept whatever they are sent.
    ghosts: BTreeMap<NodeId, SecretKey>,
    posted: BTreeMap<Digest, (MailId, PublicKey)>,
    /// For each node, the mail that it has acknowledged since its disk was last checked.
    acknowledged: BTreeMap<usize, Vec<(MailId, PublicKey)>>,
}

#[derive(Default)]
struct Wire {
    /// Frames arrive in order, unless a fault has one overtaken.
    last_arrival: Option<Instant>,
    cut_until: Option<Instant>,
}

impl Network {
    pub(crate) fn cut(&self, from: usize, to: usize, lasting: Duration) {
        let mut state = lock(&self.0);
        let link = state.links.entry((from, to)).or_default();
        link.cut_until = link.cut_until.max(Some(Instant::now() + lasting));
    }

    pub(crate) fn add_ghost(&self, key: SecretKey) -> NodeId {
        let id = key.public();
        lock(&self.0).ghosts.insert(id, key);
        id
    }

    pub(crate) fn ghost_count(&self) -> usize {
        lock(&self.0).ghosts.len()
    }
}

pub(crate) fn send(world: &Arc<World>, from: usize, to: NodeId, bytes: Vec<u8>) {
    let Ok(frame) = Frame::decode(&bytes) else {
        return world.broken(
            Some(from),
            BOUNDED,
            format!("it sent a frame of {} bytes that cannot be read; {MAX_FRAME_BYTES} is the most", bytes.len()),
        );
    };
    world.see(Some(from), What::Frame(Digest::of(&[&bytes])));
    let target = world.machines.iter().position(|machine| machine.key.public() == to);
    observe(world, from, target, &frame);
    hostile::overhear(world, from, target, &frame, &bytes);
    match (target, frame) {
        (Some(target), frame) => transmit(world, from, target, bytes, matches!(frame, Frame::Ack(_))),
        (None, Frame::Items { items, .. }) => {
            let Some(key) = lock(&world.network.0).ghosts.get(&to).cloned() else { return };
            let verdicts = items.iter().map(|item| (item.digest(), Verdict::Accepted)).collect();
            let ack = Signed::new(&Ack { mesh: world.owner.public(), node: to, verdicts }, &key);
            deliver(world, from, Instant::now() + MILLISECOND, Frame::Ack(ack).encode());
        }
        (None, Frame::CatchUp(asked)) => {
            let Some(key) = lock(&world.network.0).ghosts.get(&to).cloned() else { return };
            let Ok(asked) = asked.claim() else { return };
            let step = CatchUpStep::Answer { heard: asked.rollback.made_at(), forgotten: Vec::new() };
            let answer = Signed::new(&CatchUp { from: to, to: asked.from, step, ..asked }, &key);
            deliver(world, from, Instant::now() + MILLISECOND, Frame::CatchUp(answer).encode());
        }
        (None, Frame::Ack(_)) => {}
    }
}

fn observe(world: &World, from: usize, target: Option<usize>, frame: &Frame) {
    let mut state = lock(&world.network.0);
    match (frame, target) {
        (Frame::Items { items, .. }, Some(to)) => {
            for item in items {
                if let Item::Mail(signed) = item
                    && let Ok(mail) = signed.claim()
                    && state.posted.insert(item.digest(), (mail.id, mail.sender.key)).is_none()
                {
                    world.see(Some(from), What::Posted { to, kind: mail.kind, task: mail.task });
                }
            }
        }
        (Frame::Ack(ack), _) => {
            let accepted = ack
                .claim()
                .into_iter()
                .flat_map(|ack| ack.verdicts)
                .filter(|(_, verdict)| *verdict == Verdict::Accepted);
            let mail: Vec<_> = accepted.filter_map(|(digest, _)| state.posted.get(&digest).copied()).collect();
            state.acknowledged.entry(from).or_default().extend(mail);
        }
        (Frame::Items { .. }, None) | (Frame::CatchUp(_), _) => {}
    }
}

/// G1, judged on the disk: all that the node has acknowledged must be there.
pub(crate) fn check_disk(world: &World, node: usize) {
    let acknowledged = lock(&world.network.0).acknowledged.remove(&node).unwrap_or_default();
    let records = world.machines[node].records();
    if let Some((id, _)) = acknowledged.into_iter().find(|(id, sender)| records.has_mail(*id, *sender) != Ok(true)) {
        world.broken(Some(node), DURABLE, format!("it acknowledged mail {id}, which is not on its disk"));
    }
}

fn transmit(world: &Arc<World>, from: usize, to: usize, bytes: Vec<u8>, is_ack: bool) {
    let site = Site::Link(from, to);
    let now = Instant::now();
    let what = |fate: &str| {
        format!("{} for {} {fate}", if is_ack { "an acknowledgement" } else { "a frame" }, world.machines[to].name)
    };
    let strikes = |kind, fate| world.strikes(kind, site, from, || what(fate));
    let mut state = lock(&world.network.0);
    let link = state.links.entry((from, to)).or_default();
    if link.cut_until.is_some_and(|until| now < until) || strikes(FaultKind::Loss, "is lost").is_some() {
        return;
    }
    let stall = strikes(FaultKind::Delay, "is delayed")
        .map_or(Duration::ZERO, |mut luck| luck.span(10 * MILLISECOND, 3000 * MILLISECOND));
    let mut arrival =
        (now + stall + world.dice.luck(site).span(MILLISECOND, 4 * MILLISECOND)).max(link.last_arrival.unwrap_or(now));
    match strikes(FaultKind::Reordering, "is held back") {
        Some(mut luck) => arrival += luck.span(5 * MILLISECOND, 1000 * MILLISECOND),
        None => link.last_arrival = Some(arrival),
    }
    if let Some(mut luck) = strikes(FaultKind::Duplication, "arrives twice") {
        deliver(world, to, arrival + luck.span(MILLISECOND, 5000 * MILLISECOND), bytes.clone());
    }
    deliver(world, to, arrival, bytes);
}

/// A node that is down when the frame arrives misses it.
pub(crate) fn deliver(world: &Arc<World>, to: usize, arrival: Instant, bytes: Vec<u8>) {
    let world = world.clone();
    tokio::spawn(async move {
        sleep_until(arrival).await;
        if let Some(node) = world.machines[to].node() {
            let _ = node.receive(&bytes).await;
        }
    });
}
