//! One run from start to end: build the mesh in calm, let the faults loose, then wait for it to settle.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::{join, join_all};
use rhizo_actors::{NodeConfig, assembly};
use rhizo_ledger::Reader;
use rhizo_schemas::{Error, ErrorCode, RosterNode};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Adapters, Run, Sim, SimTask,
    checkers::{TIMER_SLACK, judge},
    dice::{Dice, FaultId},
    fault,
    history::What,
    hostile::{self, HOSTILE, Hostile},
    invariants::{LIVENESS, RUNTIME},
    machine::{self, Machine, Ports},
    network, operator, person,
    probe::NodeProbe,
    shell,
    sim::{is_built_in, last_cue},
    stand_ins::StubbedModel,
    workspaces,
    world::{World, key, lock},
};

/// Plays a seed on the calling thread. With `only`, no other random fault strikes.
pub(crate) fn play(sim: &Sim, seed: u64, only: Option<BTreeSet<FaultId>>) -> Result<Run, Error> {
    play_and_keep(sim, seed, only).map(|(run, _)| run)
}

/// Each node's name and ledger.
pub(crate) type Ledgers = Vec<(String, Reader)>;

pub(crate) fn play_and_keep(sim: &Sim, seed: u64, only: Option<BTreeSet<FaultId>>) -> Result<(Run, Ledgers), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.map_err(|error| Error::new(ErrorCode::Stopped, error))?.block_on(async {
        let world = build(sim, seed, only)?;
        connect(&world).await;
        *lock(&world.began) = Some(Instant::now());
        stir(&world).await;
        let run = judge(&world);
        // The nodes hold the world through their ports, and the world holds the nodes.
        world.machines.iter().for_each(Machine::unplug);
        Ok((run, world.machines.iter().map(|machine| (machine.name.clone(), machine.records())).collect()))
    })
}

fn build(sim: &Sim, seed: u64, only: Option<BTreeSet<FaultId>>) -> Result<Arc<World>, Error> {
    let Adapters { engine, built_ins } = (sim.adapters)(sim.workspace.as_deref());
    let owner = key(seed, "the owner");
    let mut kinds = sim.random_faults.iter().copied().chain(sim.scripted.iter().map(|(_, fault)| fault.kind()));
    let world = Arc::new(World {
        sim: sim.clone(),
        seed,
        dice: Dice::new(seed, &sim.random_faults, only),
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
        let fleet = assembly::simulated(sim.fleet.clone(), |agent, provider, info| {
            Arc::new(StubbedModel { world: world.clone(), node: place, agent: agent.into(), provider, info })
        });
        let ports = Arc::new(Ports { world: world.clone(), place });
        let mut config = NodeConfig::new(
            world.owner.public(),
            machine.key.clone(),
            machine.store.clone(),
            fleet,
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
        tokio::spawn(machine::keep_running(world.clone(), place, config));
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
    world.dice.set_active(true);
    let faults: Vec<_> = fault::schedule(world)
        .into_iter()
        .map(|(at, id, fault)| tokio::spawn(fault::strike(world.clone(), at, id, fault)))
        .collect();
    hostile::begin(world);
    let tasks =
        || sim.tasks.iter().flat_map(|task| std::iter::repeat_n(task, task.count as usize)).cloned().enumerate();
    let operators: Vec<_> = tasks()
        .map(|(number, task)| {
            let world = world.clone();
            tokio::spawn(async move {
                sleep(task.at).await;
                operator::see_through(world, number, task).await;
            })
        })
        .collect();

    sleep(sim.fault_window).await;
    world.dice.set_active(false);
    let settling = async {
        join(join_all(faults), join_all(operators)).await;
        quiet(world).await;
        let accepted: BTreeSet<usize> = lock(&world.history)
            .iter()
            .filter_map(|seen| if let What::Acknowledged { number, .. } = seen.what { Some(number) } else { None })
            .collect();
        join_all(
            tasks()
                .filter(|(number, _)| accepted.contains(number))
                .filter(|(_, task)| world.machines[world.home_of(&task.to)].restores() == 0)
                .map(|(number, task)| {
                    operator::see_through(world.clone(), number, SimTask { cues: Vec::new(), ..task })
                }),
        )
        .await;
    };
    let longest =
        if sim.random_faults.contains(&crate::FaultKind::ModelOutage) { fault::LONGEST_OUTAGE } else { fault::LONGEST };
    let patience = last_cue(sim).saturating_sub(sim.fault_window) + longest + sim.settle;
    if timeout(patience, settling).await.is_err() {
        let stuck: Vec<String> = world.machines.iter().filter_map(unfinished).collect();
        let stuck = if stuck.is_empty() { "the operator has no answer".into() } else { stuck.join("; ") };
        world.broken(None, LIVENESS, format!("{}s after the last fault, {stuck}", sim.settle.as_secs()));
    }
    (0..world.machines.len()).for_each(|node| network::check_disk(world, node));
    if sim.tools.contains_key(shell::RUN) || assembly::first_with_own_workspace(&sim.fleet).is_some() {
        sleep(Duration::from_secs(10)).await;
    }
    if lock(&world.history).iter().any(|seen| matches!(&seen.what, What::Extension(run, _) if !run.timers.is_empty())) {
        sleep(TIMER_SLACK + Duration::from_secs(60)).await;
    }
    world.see(None, What::Settled);
}

/// Waits until every node is up, with no open work and an empty outbox.
async fn quiet(world: &World) {
    let mut pause = Duration::from_millis(10);
    while world.machines.iter().any(|machine| unfinished(machine).is_some()) {
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(10));
    }
}

fn unfinished(machine: &Machine) -> Option<String> {
    match machine.records().unfinished() {
        _ if machine.node().is_none() => Some(format!("{} is down", machine.name)),
        _ if matches!(machine.records().rollback(), Ok(Some(_))) => {
            Some(format!("{} has yet to get over its restore", machine.name))
        }
        Ok((0, 0)) => None,
        Ok((outbox, open)) => {
            Some(format!("{} has {open} open tasks and {outbox} entries in its outbox", machine.name))
        }
        Err(error) => Some(error.message),
    }
}
