//! When random faults strike: in a few bursts, which begin with the run, at an effect or a question, or at any time.
//!
//! A run without faults, the *scout*, shows how many such moments there are. So the last effect of a long flow is as
//! likely to be struck as the first, and faults at the start do not keep a seed from getting there.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use rhizo_actors::ports::CallSeen;
use tokio::{task::JoinHandle, time::sleep};

use crate::{
    FaultKind, Sim,
    dice::Luck,
    effect::is_effect,
    fault,
    history::{Seen, What},
    sim::OWN_MODULES,
    world::{World, lock},
};

const LENGTH: Duration = Duration::from_secs(10);
const MOST: u64 = 3;

/// Something that a burst can begin at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Moment {
    /// A tool is about to change something outside the mesh.
    Effect,
    /// Any other call is about to run.
    Call,
    /// The person has been asked.
    Question,
}

impl Moment {
    pub(crate) fn of(call: &CallSeen) -> Self {
        let is_outside = !OWN_MODULES.contains(&call.module.as_str());
        if is_outside && is_effect(call) { Self::Effect } else { Self::Call }
    }

    /// The faults that hurt most at such a moment. One that is listed twice is twice as likely.
    fn hazards(self) -> &'static [FaultKind] {
        use FaultKind::{
            AbsentPerson, Cancel, Crash, FailingTool, LatePerson, Partition, PowerCut, Refusal, SlowTool, Upgrade,
        };
        match self {
            Self::Effect => &[FailingTool, FailingTool, Crash, PowerCut, SlowTool, Cancel, Upgrade],
            Self::Call => &[Crash, Cancel, Partition, Upgrade],
            Self::Question => &[Refusal, LatePerson, LatePerson, AbsentPerson, AbsentPerson, Crash, Cancel, Upgrade],
        }
    }
}

/// Where the work is, in a run without random faults.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scout {
    moments: BTreeMap<Moment, u64>,
    length: Duration,
}

impl Scout {
    pub(crate) fn of(history: &[Seen]) -> Self {
        let mut scout = Self::default();
        for seen in history {
            match &seen.what {
                What::Called(call) => *scout.moments.entry(Moment::of(call)).or_default() += 1,
                What::Decided(..) => *scout.moments.entry(Moment::Question).or_default() += 1,
                What::Returned { .. } => scout.length = seen.at,
                _ => {}
            }
        }
        scout
    }

    /// Where one burst begins. A later burst may also pick the first moment that only earlier faults lead to.
    fn pick(&self, is_first: bool, luck: &mut Luck) -> Option<Start> {
        let mut starts = Vec::new();
        for (&moment, &count) in &self.moments {
            let start = Start::At(moment, luck.below(count + u64::from(!is_first)));
            let weight = if moment == Moment::Call { 1 } else { 4 };
            starts.extend(std::iter::repeat_n(start, weight));
        }
        let any_time = Start::After(Duration::from_millis(luck.below(self.length.as_millis() as u64)));
        starts.extend(std::iter::repeat_n(any_time, if self.length > LENGTH { 2 } else { 1 }));
        luck.pick(&starts).copied()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Start {
    After(Duration),
    /// At the moment of this kind that so many have come before.
    At(Moment, u64),
}

/// One stretch of random faults.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Burst {
    /// Part of the name of each of its faults.
    pub(crate) number: u8,
    pub(crate) length: Duration,
    /// The kind that is sure to strike at once.
    pub(crate) aimed: Option<FaultKind>,
    /// Whether no other fault strikes.
    pub(crate) is_narrow: bool,
}

#[derive(Default)]
pub(crate) struct Bursts {
    aimed: Vec<FaultKind>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    to_come: Vec<(Start, Burst)>,
    moments: BTreeMap<Moment, u64>,
    /// The timed faults, and the bursts that wait for their time.
    pending: Vec<JoinHandle<()>>,
}

impl Bursts {
    pub(crate) fn plan(sim: &Sim, seed: u64, scout: &Scout) -> Self {
        let opening = Burst { number: 0, length: sim.fault_window.unwrap_or(LENGTH), aimed: None, is_narrow: false };
        let mut luck = Luck::of_plan(seed);
        let mut to_come = Vec::new();
        if sim.fault_window.is_some() || luck.below(2) == 0 {
            to_come.push((Start::After(Duration::ZERO), opening));
        }
        let count = if sim.fault_window.is_some() { 0 } else { 1 + luck.below(MOST) };
        for number in to_come.len() as u8..count as u8 {
            let Some(start) = scout.pick(to_come.is_empty(), &mut luck) else { continue };
            let moment = if let Start::At(moment, _) = start { moment } else { Moment::Call };
            let hazards: Vec<_> = moment.hazards().iter().copied().filter(|kind| sim.can_draw(*kind)).collect();
            let aimed = luck.pick(&hazards).copied();
            let is_narrow = aimed.is_some() && luck.below(2) == 0;
            to_come.push((start, Burst { number, aimed, is_narrow, ..opening }));
        }
        let aimed = to_come.iter().filter_map(|(_, burst)| burst.aimed).collect();
        Self { aimed, state: Mutex::new(State { to_come, ..State::default() }) }
    }

    /// Whether a burst of this run begins with this kind of fault.
    pub(crate) fn aims(&self, kind: FaultKind) -> bool {
        self.aimed.contains(&kind)
    }

    /// Begins no more bursts at a moment, and returns once all that has been set going is over.
    pub(crate) async fn finish(&self) {
        lock(&self.state).to_come.clear();
        loop {
            let Some(pending) = lock(&self.state).pending.pop() else { return };
            let _ = pending.await;
        }
    }

    pub(crate) fn keep_track_of(&self, work: impl Future<Output = ()> + Send + 'static) {
        lock(&self.state).pending.push(tokio::spawn(work));
    }
}

/// Sets going the bursts that begin at a time.
pub(crate) fn start(world: &Arc<World>) {
    let planned = lock(&world.bursts.state).to_come.clone();
    for (start, burst) in planned {
        match start {
            Start::After(Duration::ZERO) => begin(world, burst, None),
            Start::After(delay) => {
                world.patience.allow(delay);
                let later = world.clone();
                world.bursts.keep_track_of(async move {
                    sleep(delay).await;
                    begin(&later, burst, None);
                });
            }
            Start::At(..) => {}
        }
    }
}

/// Counts a moment on a node, and begins the burst that was planned for it.
pub(crate) fn reach(world: &Arc<World>, moment: Moment, node: usize) {
    let planned = {
        let mut state = lock(&world.bursts.state);
        let count = state.moments.entry(moment).or_default();
        let now = Start::At(moment, *count);
        *count += 1;
        state.to_come.iter().find(|(start, _)| *start == now).map(|(_, burst)| *burst)
    };
    if let Some(burst) = planned {
        begin(world, burst, Some(node));
    }
}

fn begin(world: &Arc<World>, burst: Burst, node: Option<usize>) {
    world.dice.begin(burst);
    world.patience.allow(burst.length);
    world.bursts.keep_track_of(sleep(burst.length));
    for (at, id, fault) in fault::draw_for(world, burst, node) {
        fault::set_going(world, at, id, fault);
    }
}
