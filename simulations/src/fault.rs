//! Faults that happen at a time: scripted by the user, or drawn from the seed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use rhizo_schemas::{Name, Outcome, RosterNode};
use tokio::time::sleep;

use crate::{
    FaultKind, SimTask,
    bursts::Burst,
    dice::{FaultId, Luck, Site},
    history::What,
    network, operator, power, restore,
    world::{World, lock},
};

/// How many faults of each timed kind a seed may draw.
const CHANCES: u32 = 3;

/// The longest that a drawn fault lasts.
const LONGEST: Duration = Duration::from_secs(30);

/// The longest that a drawn outage lasts. A correct agent waits for longer.
const LONGEST_OUTAGE: Duration = Duration::from_secs(20 * 60);

/// A fault to script with [`Sim::fault`](crate::Sim::fault).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// Kills a node, and starts it again.
    Crash {
        /// The node.
        node: String,
        /// How long it stays down.
        lasting: Duration,
    },
    /// Kills a node, undoes the commits that it has not synced, and starts it again.
    PowerCut {
        /// The node.
        node: String,
        /// How long it stays down.
        lasting: Duration,
    },
    /// Shuts a node down gracefully, and starts it again.
    Shutdown {
        /// The node.
        node: String,
        /// How long it stays down.
        lasting: Duration,
    },
    /// Kills a node, and starts it again as the fleet's [second version](crate::Sim::upgrade).
    Upgrade {
        /// The node.
        node: String,
    },
    /// Has the operator cancel one of its open tasks whose outcomes allow that, as the seed chooses.
    Cancel,
    /// Drops all frames in one direction.
    Partition {
        /// The sending node.
        from: String,
        /// The receiving node.
        to: String,
        /// For how long.
        lasting: Duration,
    },
    /// Steps a node's clock.
    ClockSkew {
        /// The node.
        node: String,
        /// Forward by this many milliseconds, or back if negative.
        by_ms: i64,
    },
    /// Removes an agent. As in production, it joins again under a new key if its node restarts.
    RemoveAgent {
        /// The agent.
        agent: String,
    },
    /// Drops a node from the roster.
    RevokeNode {
        /// Any node but the first.
        node: String,
    },
    /// Has a node forget all finished work but the operator's own tasks, as `rhizo gc` would.
    Prune {
        /// The node.
        node: String,
    },
    /// Has a node take its fleet anew, as when the fleet file changes. An agent that was removed joins again.
    Reload {
        /// The node.
        node: String,
    },
    /// Backs a node's state up, and later starts the node again from that backup.
    ///
    /// Its operator waits until it has caught up, and then cancels the work that may have been done already.
    Restore {
        /// The node.
        node: String,
        /// The time from the backup to the restore.
        losing: Duration,
    },
    /// Has every agent's first model refuse all requests. Its fallbacks still answer.
    ModelOutage {
        /// For how long.
        lasting: Duration,
    },
    /// Adds a node with no agents to the roster.
    JoinNode,
    /// Strikes the next frame, commit, message, call or request that this kind of fault can strike.
    Next(FaultKind),
}

/// Whether a kind strikes something that the mesh does, as opposed to happening at a time.
pub(crate) fn needs_occasion(kind: FaultKind) -> bool {
    use FaultKind::{
        Cancel, ClockSkew, Crash, JoinNode, ModelOutage, Partition, PowerCut, Prune, Reload, RemoveAgent, Restore,
        RevokeNode, Shutdown, Upgrade,
    };
    !matches!(
        kind,
        Crash
            | PowerCut
            | Partition
            | ClockSkew
            | RemoveAgent
            | RevokeNode
            | JoinNode
            | Prune
            | Reload
            | Restore
            | ModelOutage
            | Shutdown
            | Cancel
            | Upgrade
    )
}

impl Fault {
    pub(crate) fn kind(&self) -> FaultKind {
        match self {
            Self::Crash { .. } => FaultKind::Crash,
            Self::PowerCut { .. } => FaultKind::PowerCut,
            Self::Shutdown { .. } => FaultKind::Shutdown,
            Self::Upgrade { .. } => FaultKind::Upgrade,
            Self::Cancel => FaultKind::Cancel,
            Self::Partition { .. } => FaultKind::Partition,
            Self::ClockSkew { .. } => FaultKind::ClockSkew,
            Self::RemoveAgent { .. } => FaultKind::RemoveAgent,
            Self::RevokeNode { .. } => FaultKind::RevokeNode,
            Self::JoinNode => FaultKind::JoinNode,
            Self::Prune { .. } => FaultKind::Prune,
            Self::Reload { .. } => FaultKind::Reload,
            Self::Restore { .. } => FaultKind::Restore,
            Self::ModelOutage { .. } => FaultKind::ModelOutage,
            Self::Next(kind) => *kind,
        }
    }

    pub(crate) fn lasting(&self) -> Duration {
        match self {
            Self::Crash { lasting, .. }
            | Self::PowerCut { lasting, .. }
            | Self::Shutdown { lasting, .. }
            | Self::Partition { lasting, .. }
            | Self::ModelOutage { lasting } => *lasting,
            Self::Restore { losing, .. } => *losing,
            _ => Duration::ZERO,
        }
    }

    pub(crate) fn nodes(&self) -> Vec<&str> {
        match self {
            Self::Crash { node, .. }
            | Self::PowerCut { node, .. }
            | Self::Shutdown { node, .. }
            | Self::ClockSkew { node, .. }
            | Self::RevokeNode { node }
            | Self::Prune { node }
            | Self::Upgrade { node }
            | Self::Restore { node, .. }
            | Self::Reload { node } => vec![node],
            Self::Partition { from, to, .. } => vec![from, to],
            _ => Vec::new(),
        }
    }
}

/// Sets going the faults that the scenario has at given times.
pub(crate) fn start_scripted(world: &Arc<World>) {
    for ((at, fault), nth) in world.sim.scripted.iter().zip(0..) {
        set_going(world, *at, FaultId { burst: 0, kind: fault.kind(), site: Site::Script, nth }, fault.clone());
    }
}

pub(crate) fn set_going(world: &Arc<World>, after: Duration, id: FaultId, fault: Fault) {
    world.patience.allow(after + fault.lasting());
    world.bursts.keep_track_of(strike(world.clone(), after, id, fault));
}

/// The timed faults of a burst that begins now, each with its delay. The one that is aimed strikes this node at once.
pub(crate) fn draw_for(world: &World, burst: Burst, node: Option<usize>) -> Vec<(Duration, FaultId, Fault)> {
    let mut faults = Vec::new();
    for &kind in FaultKind::ALL.iter().filter(|kind| !needs_occasion(**kind) && world.sim.can_draw(**kind)) {
        for (id, mut luck) in (0..CHANCES).filter_map(|_| world.dice.roll(kind, Site::Mesh)) {
            let is_aimed = burst.aimed == Some(kind) && id.nth == 1;
            // Work may last milliseconds or minutes, so each order of magnitude gets its share.
            let after = if is_aimed { Duration::ZERO } else { luck.span(Duration::from_millis(1), burst.length) };
            let node = if is_aimed { node } else { None };
            faults.extend(draw(world, kind, node, &mut luck).map(|fault| (after, id, fault)));
        }
    }
    faults
}

fn draw(world: &World, kind: FaultKind, node: Option<usize>, luck: &mut Luck) -> Option<Fault> {
    let names: Vec<&String> = world.machines.iter().map(|machine| &machine.name).collect();
    let node = node.map_or_else(|| luck.pick(&names), |node| names.get(node))?.to_string();
    let lasting = luck.span(Duration::from_millis(10), LONGEST);
    Some(match kind {
        FaultKind::Crash => Fault::Crash { node, lasting },
        FaultKind::PowerCut => Fault::PowerCut { node, lasting },
        FaultKind::Shutdown => Fault::Shutdown { node, lasting },
        FaultKind::Upgrade => Fault::Upgrade { node },
        FaultKind::Cancel => Fault::Cancel,
        FaultKind::Partition => {
            let others: Vec<_> = names.iter().filter(|other| ***other != node).collect();
            Fault::Partition { to: luck.pick(&others)?.to_string(), from: node, lasting }
        }
        FaultKind::ClockSkew => Fault::ClockSkew { node, by_ms: lasting.as_millis() as i64 * luck.pick(&[-10, 10])? },
        FaultKind::RemoveAgent => {
            Fault::RemoveAgent { agent: luck.pick(&world.sim.fleet.names().collect::<Vec<_>>())?.to_string() }
        }
        FaultKind::RevokeNode => Fault::RevokeNode { node: luck.pick(&names[1..])?.to_string() },
        FaultKind::Prune => Fault::Prune { node },
        FaultKind::Reload => Fault::Reload { node },
        FaultKind::Restore => Fault::Restore { node, losing: lasting },
        FaultKind::ModelOutage => Fault::ModelOutage { lasting: luck.span(LONGEST, LONGEST_OUTAGE) },
        _ => Fault::JoinNode,
    })
}

/// Carries out a timed fault, and returns when it is over.
async fn strike(world: Arc<World>, at: Duration, id: FaultId, fault: Fault) {
    let place = |name: &str| world.machines.iter().position(|machine| machine.name == name).unwrap_or(0);
    sleep(at).await;
    let seconds = |span: Duration| format!("{:.3}s", span.as_secs_f64());
    match fault {
        Fault::Next(_) => world.dice.force_next(id),
        Fault::Crash { node, lasting } => {
            world.fired(id, Some(place(&node)), format!("killed, for {}", seconds(lasting)));
            world.machines[place(&node)].crash(lasting);
            sleep(lasting).await;
        }
        Fault::PowerCut { node, lasting } => {
            power::cut(&world, id, place(&node), lasting);
            sleep(lasting).await;
        }
        Fault::Shutdown { node, lasting } => {
            world.fired(id, Some(place(&node)), format!("shut down, for {}", seconds(lasting)));
            world.machines[place(&node)].shut_down(lasting).await;
            sleep(lasting).await;
        }
        Fault::Upgrade { node } => {
            if world.machines[place(&node)].upgrade() {
                world.fired(id, Some(place(&node)), "killed, to start as the second version".into());
            }
        }
        Fault::Cancel => cancel_a_task(&world, id).await,
        Fault::Partition { from, to, lasting } => {
            world.fired(id, Some(place(&from)), format!("nothing reaches {to} for {}", seconds(lasting)));
            world.network.cut(place(&from), place(&to), lasting);
            sleep(lasting).await;
        }
        Fault::ClockSkew { node, by_ms } => {
            world.fired(id, Some(place(&node)), format!("its clock steps by {by_ms:+} ms"));
            world.machines[place(&node)].skew(by_ms);
        }
        Fault::RemoveAgent { agent } => {
            let home = world.home_of(&agent);
            world.fired(id, Some(home), format!("`{agent}` is removed"));
            let _ = world.machines[home]
                .persist(|node| {
                    let agent = agent.clone();
                    async move { node.remove(&agent).await }
                })
                .await;
        }
        Fault::RevokeNode { node } => {
            world.fired(id, Some(0), format!("{node} is dropped from the roster"));
            world.change_roster(|roster| roster.retain(|listed| listed.name.as_str() != node)).await;
        }
        Fault::Prune { node } => {
            world.fired(id, Some(place(&node)), "it forgets its finished work".into());
            let machine = &world.machines[place(&node)];
            let mut keep = BTreeSet::new();
            network::check_disk(&world, place(&node));
            // The operator asks for these again at the end.
            keep.extend(machine.records().keyed_tasks().unwrap_or_default());
            if let Some(node) = machine.node() {
                let _ = node.prune(Duration::from_millis(1), keep).await;
            }
        }
        Fault::Reload { node } => {
            world.fired(id, Some(place(&node)), "it takes its fleet anew".into());
            world.machines[place(&node)].reload().await;
        }
        Fault::Restore { node, losing } => restore::strike(&world, id, place(&node), losing).await,
        Fault::ModelOutage { lasting } => {
            world.fired(id, None, format!("models are down for {}", seconds(lasting)));
            lock(&world.used).outages += 1;
            sleep(lasting).await;
            lock(&world.used).outages -= 1;
        }
        Fault::JoinNode => {
            let name = format!("joined-{}", world.network.ghost_count());
            world.fired(id, Some(0), format!("{name} joins the roster"));
            let id = world.network.add_ghost(world.key(&name));
            world
                .change_roster(|roster| roster.extend(name.parse::<Name>().map(|name| RosterNode::new(id, name))))
                .await;
        }
    }
}

async fn cancel_a_task(world: &World, id: FaultId) {
    let may_end_so =
        |task: &SimTask| task.outcomes.as_ref().is_none_or(|allowed| allowed.contains(&Outcome::Cancelled));
    let allowed: Vec<bool> = world.sim.tasks.iter().flat_map(SimTask::repeated).map(may_end_so).collect();
    let mut open = BTreeMap::new();
    for seen in lock(&world.history).iter() {
        match (seen.node, &seen.what) {
            (Some(home), &What::Acknowledged { number, task }) if allowed[number] => {
                open.insert(number, (home, number, task));
            }
            (_, What::Answered { number, .. }) => _ = open.remove(number),
            _ => {}
        }
    }
    let open = Vec::from_iter(open.into_values());
    let Some(&(home, number, task)) = world.dice.luck(Site::Mesh).pick(&open) else { return };
    world.fired(id, Some(home), format!("the operator cancels its task {}", number + 1));
    operator::cancel(world, home, task).await;
}
