//! One run from start to end: build the mesh in calm, let the faults loose, then wait for it to settle.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use rhizo_actors::{Fleet, NodeConfig, assembly};
use rhizo_ledger::Reader;
use rhizo_schemas::{Error, ErrorCode, RosterNode, StandInKeys};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Adapters, Run, Sim, SimTask,
    bursts::{self, Bursts, Scout},
    checkers::{TIMER_SLACK, judge},
    dice::{Dice, FaultId},
    fault,
    history::{Seen, What},
    hooks,
    hostile::{self, HOSTILE, Hostile},
    invariants::{LIVENESS, RUNTIME},
    machine::{self, Machine, Ports},
    network, operator,
    patience::Patience,
    person,
    prepare::last_cue,
    probe::NodeProbe,
    replay::Replay,
    shell,
    sim::is_built_in,
    stand_ins::StubbedModel,
    unfinished, workspaces,
    world::{World, key, lock},
};

/// One seed in so many signs with Ed25519. The others use [`StandInKeys`], which cost far less.
const REAL_KEYS_IN: u64 = 32;

/// Which random faults strike in a run.
#[derive(Clone, Copy)]
pub(crate) enum Faults<'a> {
    None,
    /// All that its seed draws.
    Drawn(&'a Scout),
    /// Of those, only these.
    Only(&'a Scout, &'a BTreeSet<FaultId>),
}

/// Plays a seed of a prepared simulation, on the calling thread.
pub(crate) fn play(sim: &Sim, seed: u64, faults: Faults<'_>) -> Result<Run, Error> {
    play_and_keep(sim, seed, faults).map(|(run, _)| run)
}

/// Each node's name and ledger.
pub(crate) type Ledgers = Vec<(String, Reader)>;

pub(crate) fn play_and_keep(sim: &Sim, seed: u64, faults: Faults<'_>) -> Result<(Run, Ledgers), Error> {
    let has_real_keys = seed % REAL_KEYS_IN == REAL_KEYS_IN - 1;
    let _keys = if has_real_keys { None } else { Some(StandInKeys::on_this_thread()) };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.map_err(|error| Error::new(ErrorCode::Stopped, error))?.block_on(async {
        let world = build(sim, seed, faults)?;
        connect(&world).await;
        *lock(&world.began) = Some(Instant::now());
        world.cut_short.run_until_cancelled(stir(&world)).await;
        let run = judge(&world).await;
        // The nodes hold the world through their ports, and the world holds the nodes.
        world.machines.iter().for_each(Machine::unplug);
        let ledger =
            |machine: &Machine| if has_real_keys { machine.records() } else { machine.records().with_stand_in_keys() };
        Ok((run, world.machines.iter().map(|machine| (machine.name.clone(), ledger(machine))).collect()))
    })
}

fn build(sim: &Sim, seed: u64, faults: Faults<'_>) -> Result<Arc<World>, Error> {
    let (bursts, only) = match faults {
        Faults::None => (Bursts::default(), None),
        Faults::Drawn(scout) => (Bursts::plan(sim, seed, scout), None),
        Faults::Only(scout, only) => (Bursts::plan(sim, seed, scout), Some(only.clone())),
    };
    let Adapters { engine, built_ins } = (sim.adapters)(sim.workspace.as_deref());
    let owner = key(seed, "the owner");
    let mut kinds = sim.random_faults.iter().copied().chain(sim.scripted.iter().map(|(_, fault)| fault.kind()));
    let world = Arc::new(World {
        sim: sim.clone(),
        seed,
        dice: Dice::new(seed, &sim.random_faults, only),
        bursts,
        patience: Patience::new(),
        replay: sim.recorded.clone().map(Replay::new),
        cut_short: Default::default(),
        states: Mutex::new(sim.states.make()),
        machines: sim
            .placement()
            .into_iter()
            .map(|(name, hosts)| Machine::new(seed, name, hosts))
            .collect::<Result<_, _>>()?,
        network: Default::default(),
        hostile: kinds.any(|kind| hostile::KINDS.contains(&kind)).then(|| Hostile::new(seed, owner.public())),
        owner,
        engine,
        used: Mutex::default(),
        roster: Mutex::default(),
        born: Instant::now(),
        began: Mutex::default(),
        history: Mutex::default(),
    });
    for (place, machine) in world.machines.iter().enumerate() {
        let simulated = |fleet: &Fleet| {
            let fleet =
                assembly::with_schedules_until(fleet.clone(), sim.schedules_for.map(|span| machine::epoch() + span));
            assembly::simulated(hooks::stand_in(fleet, &world, place), |agent, provider, info| {
                Arc::new(StubbedModel::new(world.clone(), place, agent, provider, info))
            })
        };
        let ports = Arc::new(Ports { world: world.clone(), place });
        let mut config = NodeConfig::new(
            world.owner.public(),
            machine.key.clone(),
            machine.store.clone(),
            simulated(&sim.fleet),
            ports.clone(),
            ports.clone(),
        );
        config.owner = (place == 0).then(|| world.owner.clone());
        config.name = machine.name.parse()?;
        config.hosts = Some(machine.hosts.clone());
        let shell = sim.tools.contains_key(shell::RUN).then(|| shell::module(&world, place));
        let stubs = sim.tools.iter().filter(|(name, _)| is_built_in(name)).map(|(name, stub)| stub.tool(name));
        config.built_ins = assembly::fill(built_ins.iter().cloned().chain(shell).collect(), stubs);
        config.engine.clone_from(&world.engine);
        config.transport = Some(ports.clone());
        config.workspaces = Some(Arc::new(workspaces::Simulated { world: world.clone(), node: place }));
        config.probe = Some(Arc::new(NodeProbe { world: world.clone(), place }));
        let asked = world.clone();
        config.approver = Some(Arc::new(move |approval| Box::pin(person::answer(asked.clone(), place, approval))));
        let saving = world.clone();
        config.save_rule = Some(Arc::new(move |approval| {
            shell::save_rule(&saving, place, approval);
            Ok(())
        }));
        lock(&world.roster).push(RosterNode::new(machine.key.public(), config.name.clone()));
        tokio::spawn(machine::keep_running(world.clone(), place, config, sim.upgrade.as_ref().map(simulated)));
    }
    if let Some(hostile) = &world.hostile {
        lock(&world.roster).push(RosterNode::new(world.network.add_ghost(hostile.node.clone()), HOSTILE.parse()?));
    }
    Ok(world)
}

/// Lets every node learn of every member.
async fn connect(world: &Arc<World>) {
    let connecting = async {
        world.change_roster(|_| {}).await;
        quiet(world).await;
        if let Some(greeting) = world.hostile.as_ref().and_then(Hostile::greeting) {
            (0..world.machines.len()).for_each(|to| network::deliver(world, to, Instant::now(), greeting.encode()));
            sleep(Duration::from_millis(1)).await;
        }
    };
    if timeout(Duration::from_secs(60), connecting).await.is_err() {
        world.broken(None, RUNTIME, "the nodes did not connect, though there was no fault".into());
    }
}

async fn stir(world: &Arc<World>) {
    let sim = &world.sim;
    world.patience.allow(last_cue(sim));
    fault::start_scripted(world);
    bursts::start(world);
    hostile::begin(world);
    tokio::select! {
        biased;
        () = work(world) => {}
        () = world.patience.run_out(sim.settle) => world.broken(None, LIVENESS, unfinished::describe(world)),
    }
    (0..world.machines.len()).for_each(|node| network::check_disk(world, node));
    if sim.tools.contains_key(shell::RUN) || assembly::first_with_own_workspace(&sim.fleet).is_some() {
        sleep(Duration::from_secs(10)).await;
    }
    if lock(&world.history).iter().any(|seen| matches!(&seen.what, What::Extension(run, _) if !run.timers.is_empty())) {
        sleep(TIMER_SLACK + Duration::from_secs(60)).await;
    }
    if !assembly::hooks(&sim.fleet).is_empty() {
        sleep(TIMER_SLACK).await;
    }
    if let Some(replay) = &world.replay {
        replay.settle(world);
    }
    world.see(None, What::Settled);
}

/// Sends the tasks, and returns once they and all faults are over, and the operator has asked for each outcome again.
async fn work(world: &Arc<World>) {
    let tasks = || world.sim.tasks.iter().flat_map(SimTask::repeated).cloned().enumerate();
    let send = |(number, task): (usize, SimTask)| {
        let world = world.clone();
        tokio::spawn(async move {
            sleep(task.at).await;
            operator::see_through(world, number, task).await;
        })
    };
    let scheduled = sleep(world.sim.schedules_for.map_or(Duration::ZERO, |span| span + Duration::from_secs(1)));
    join_all(tasks().map(send)).await;
    if world.sim.schedules_for.is_some() {
        scheduled.await;
    }
    world.bursts.finish().await;
    quiet(world).await;

    let number_of = |seen: &Seen| if let What::Acknowledged { number, .. } = seen.what { Some(number) } else { None };
    let accepted: BTreeSet<usize> = lock(&world.history).iter().filter_map(number_of).collect();
    let is_known = |(number, task): &(usize, SimTask)| {
        accepted.contains(number) && world.machines[world.home_of(&task.to)].restores() == 0
    };
    let ask_again = |(number, task)| operator::see_through(world.clone(), number, SimTask { cues: Vec::new(), ..task });
    join_all(tasks().filter(is_known).map(ask_again)).await;
}

/// Waits until every node is up, with no open work and an empty outbox.
async fn quiet(world: &World) {
    let mut pause = Duration::from_millis(10);
    while !world.machines.iter().all(unfinished::is_idle) {
        sleep(pause).await;
        pause = (pause * 2).min(world.sim.settle / 100).max(pause);
    }
}
