//! Decides which faults strike.
//!
//! Each occasion has a name: its burst, its kind of fault, its site, and how many came before it there. Its luck is a hash
//! of the seed and that name. So taking one fault away leaves the others where they were, as far as the run
//! allows, which is what lets a failure be shrunk.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Mutex,
    time::Duration,
};

use tokio::time::Instant;

use crate::{FaultKind, bursts::Burst, world::lock};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Site {
    Script,
    Mesh,
    Node(usize),
    /// One kind of actor on a node.
    Actor(usize, usize),
    Link(usize, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FaultId {
    pub(crate) burst: u8,
    pub(crate) kind: FaultKind,
    pub(crate) site: Site,
    pub(crate) nth: u32,
}

/// A small generator (SplitMix64), cheap enough to make for every occasion.
pub(crate) struct Luck(u64);

impl Luck {
    fn of(parts: [u64; 4]) -> Self {
        parts.into_iter().fold(Self(0), |mut luck, part| Self(luck.next() ^ part))
    }

    /// The luck that decides where a seed's bursts begin.
    pub(crate) fn of_plan(seed: u64) -> Self {
        Self::of([seed, u64::MAX, u64::MAX, u64::MAX])
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// A number under `bound`, or zero.
    pub(crate) fn below(&mut self, bound: u64) -> u64 {
        self.next() % bound.max(1)
    }

    pub(crate) fn pick<'a, T>(&mut self, choices: &'a [T]) -> Option<&'a T> {
        choices.get(self.below(choices.len() as u64) as usize)
    }

    /// A span in which each doubling is as likely as the next. Only integers, so that every machine agrees.
    pub(crate) fn span(&mut self, shortest: Duration, longest: Duration) -> Duration {
        let shortest = (shortest.as_millis() as u64).max(1);
        let longest = (longest.as_millis() as u64).max(1);
        let floor = shortest << self.below(u64::from((longest / shortest).max(1).ilog2()) + 1);
        Duration::from_millis((floor + self.below(floor)).min(longest))
    }
}

/// The most that a kind strikes, in thousandths of its occasions. Commits and messages are many, so theirs are low.
fn highest_rate(kind: FaultKind) -> u64 {
    use FaultKind::*;
    match kind {
        Panic => 20,
        CrashBeforeCommit | CrashAfterCommit | FailedCommit => 100,
        // A cancel ends all that a task could have shown.
        Cancel => 50,
        RemoveAgent | RevokeNode => 150,
        Crash | Shutdown | Upgrade | Partition | ClockSkew | JoinNode | ForgedMail => 700,
        _ => 400,
    }
}

pub(crate) struct Dice {
    seed: u64,
    /// In millionths. Each seed leaves out about half of the kinds, since faults hide each other.
    rates: BTreeMap<FaultKind, u64>,
    /// While shrinking: the only random faults that may strike.
    only: Option<BTreeSet<FaultId>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The latest burst, and when it ends.
    burst: Option<(Burst, Instant)>,
    /// The occasions for each fault since that burst began, and all the draws that are no fault.
    counts: BTreeMap<(Option<FaultKind>, Site), u32>,
    forced: Vec<FaultId>,
}

impl Dice {
    pub(crate) fn new(seed: u64, kinds: &BTreeSet<FaultKind>, only: Option<BTreeSet<FaultId>>) -> Self {
        let rate = |kind: FaultKind| {
            let mut luck = Luck::of([seed, kind as u64, u64::MAX, 0]);
            (kinds.len() == 1 || luck.below(2) == 0).then(|| (kind, (highest_rate(kind) * 1000) >> luck.below(4)))
        };
        Self { seed, rates: kinds.iter().copied().filter_map(rate).collect(), only, state: Mutex::default() }
    }

    /// Whether this seed has a kind among those that strike by chance.
    pub(crate) fn draws(&self, kind: FaultKind) -> bool {
        self.rates.contains_key(&kind)
    }

    /// Lets random faults strike for as long as this burst lasts.
    pub(crate) fn begin(&self, burst: Burst) {
        let mut state = lock(&self.state);
        state.burst = Some((burst, Instant::now() + burst.length));
        state.counts.retain(|(kind, _), _| kind.is_none());
    }

    pub(crate) fn force_next(&self, id: FaultId) {
        lock(&self.state).forced.push(id);
    }

    /// A scripted fault that is still waiting for its occasion.
    pub(crate) fn unstruck(&self) -> Option<FaultKind> {
        lock(&self.state).forced.first().map(|id| id.kind)
    }

    /// Whether this occasion is struck, and the luck for how.
    pub(crate) fn roll(&self, kind: FaultKind, site: Site) -> Option<(FaultId, Luck)> {
        let mut state = lock(&self.state);
        let (nth, mut luck) = self.next(&mut state, Some(kind), site);
        if let Some(place) = state.forced.iter().position(|forced| forced.kind == kind) {
            return Some((state.forced.remove(place), luck));
        }
        let (burst, _) = state.burst.as_mut().filter(|(_, end)| Instant::now() < *end)?;
        let is_drawn = luck.below(1_000_000) < self.rates.get(&kind).copied().unwrap_or(0) && !burst.is_narrow;
        let is_aimed = burst.aimed.take_if(|aimed| *aimed == kind).is_some();
        let id = FaultId { burst: burst.number, kind, site, nth };
        let is_kept = self.only.as_ref().is_none_or(|only| only.contains(&id));
        (is_kept && (is_aimed || is_drawn)).then_some((id, luck))
    }

    /// Luck that is no fault, such as a link's latency.
    pub(crate) fn luck(&self, site: Site) -> Luck {
        self.next(&mut lock(&self.state), None, site).1
    }

    fn next(&self, state: &mut State, kind: Option<FaultKind>, site: Site) -> (u32, Luck) {
        let burst = if kind.is_some() { state.burst.map_or(0, |(burst, _)| burst.number) } else { 0 };
        let count = state.counts.entry((kind, site)).or_default();
        *count += 1;
        let (tag, a, b) = match site {
            Site::Script => (0, 0, 0),
            Site::Mesh => (1, 0, 0),
            Site::Node(node) => (2, node, 0),
            Site::Actor(node, actor) => (3, node, actor),
            Site::Link(from, to) => (4, from, to),
        };
        let place = u64::from(burst) << 56 | tag << 48 | (a as u64) << 24 | b as u64;
        (*count, Luck::of([self.seed, kind.map_or(u64::MAX, |kind| kind as u64), place, (*count).into()]))
    }
}
