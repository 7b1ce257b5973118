//! One simulated machine: a disk that lasts, a clock, and a node that is started again whenever it stops.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rhizo_actors::{
    Fleet, Node, NodeConfig,
    ports::{Clock, Entropy, INJECTED, Transport},
};
use rhizo_ledger::{Reader, Store};
use rhizo_schemas::{Digest, Error, ErrorCode, NodeId, SecretKey, Timestamp};
use tokio::{sync::Notify, time::sleep};

use crate::{
    history::What,
    invariants::RUNTIME,
    network,
    power::WriteCache,
    world::{World, key, lock},
};

/// What every clock reads when a run is born: early in 2027.
const EPOCH_MS: u64 = 1_800_000_000_000;

pub(crate) fn epoch() -> Timestamp {
    EPOCH_MS.into()
}

pub(crate) struct Machine {
    pub(crate) name: String,
    pub(crate) key: SecretKey,
    pub(crate) hosts: BTreeSet<String>,
    pub(crate) store: Store,
    pub(crate) write_cache: Mutex<WriteCache>,
    reader: Reader,
    state: Mutex<State>,
    started: Notify,
}

struct State {
    node: Option<Node>,
    config: Option<NodeConfig>,
    /// The second version of the fleet, until the node runs that.
    upgrade: Option<Fleet>,
    random: ChaCha8Rng,
    skew_ms: i64,
    /// Set by a fault that stops the node: how long it stays down.
    downtime: Option<Duration>,
    /// What its disk is to hold at the next start.
    backup: Option<Store>,
    restores: u32,
}

impl Machine {
    pub(crate) fn new(seed: u64, name: String, hosts: BTreeSet<String>) -> Result<Self, Error> {
        let random = ChaCha8Rng::from_seed(*Digest::of(&[b"entropy", &seed.to_le_bytes(), name.as_bytes()]).as_bytes());
        let state = Mutex::new(State {
            node: None,
            config: None,
            upgrade: None,
            random,
            skew_ms: 0,
            downtime: None,
            backup: None,
            restores: 0,
        });
        let store = Store::memory()?;
        let reader = Reader::of(&store)?;
        Ok(Self {
            key: key(seed, &name),
            name,
            hosts,
            store,
            write_cache: Mutex::default(),
            reader,
            state,
            started: Notify::new(),
        })
    }

    /// The node, unless it is down.
    pub(crate) fn node(&self) -> Option<Node> {
        let state = lock(&self.state);
        state.node.clone().filter(|_| state.downtime.is_none())
    }

    pub(crate) fn records(&self) -> Reader {
        self.reader.clone()
    }

    /// Says how long the node stays down after the fault that is about to stop it.
    pub(crate) fn stay_down(&self, downtime: Duration) {
        lock(&self.state).downtime = Some(downtime);
    }

    pub(crate) fn crash(&self, downtime: Duration) {
        if let Some(node) = self.node() {
            self.stay_down(downtime);
            node.kill();
        }
    }

    /// Kills the node, and has its disk lose what was not synced. Returns how many commits that is.
    pub(crate) fn cut_power(&self, downtime: Duration) -> u32 {
        if self.node().is_none() {
            return 0;
        }
        self.crash(downtime);
        lock(&self.write_cache).cut()
    }

    /// Has the node start again as the second version. Returns false if it runs that already.
    pub(crate) fn upgrade(&self) -> bool {
        {
            let state = &mut *lock(&self.state);
            let Some((config, fleet)) = state.config.as_mut().zip(state.upgrade.take()) else { return false };
            config.fleet = fleet;
        }
        self.crash(Duration::from_secs(1));
        true
    }

    pub(crate) async fn shut_down(&self, downtime: Duration) {
        if let Some(node) = self.node() {
            self.stay_down(downtime);
            // Another fault may stop it first.
            let _ = node.stop(Duration::from_secs(2)).await;
        }
    }

    /// Stops the node, and returns once it runs again from this backup, or from one that came later.
    pub(crate) async fn restore(&self, backup: Store) {
        let restores = self.restores();
        lock(&self.state).backup = Some(backup);
        while self.restores() == restores {
            let restarted = self.started.notified();
            self.crash(Duration::from_secs(1));
            restarted.await;
        }
    }

    /// How often its disk has been replaced by a backup.
    pub(crate) fn restores(&self) -> u32 {
        lock(&self.state).restores
    }

    pub(crate) fn unplug(&self) {
        let node = lock(&self.state).node.take();
        node.inspect(Node::kill);
        let config = lock(&self.state).config.take();
        let upgrade = lock(&self.state).upgrade.take();
        drop((config, upgrade));
    }

    pub(crate) async fn reload(&self) {
        let config = lock(&self.state).config.clone();
        if let Some((node, config)) = self.node().zip(config) {
            let _ = node.reconfigure(config.fleet, config.built_ins).await;
        }
    }

    pub(crate) fn skew(&self, by_ms: i64) {
        let mut state = lock(&self.state);
        state.skew_ms = state.skew_ms.saturating_add(by_ms);
    }

    /// Does what an operator would: repeats an idempotent request until a node lives to answer it.
    pub(crate) async fn persist<T, F: Future<Output = Result<T, Error>>>(
        &self,
        request: impl Fn(Node) -> F,
    ) -> Result<T, Error> {
        loop {
            let restarted = self.started.notified();
            if let Some(node) = self.node() {
                match request(node).await {
                    Err(error) if matches!(error.code, ErrorCode::Stopped | ErrorCode::StorageFailed) => {}
                    answer => return answer,
                }
            }
            restarted.await;
        }
    }
}

/// Runs the machine's node for the rest of the run.
pub(crate) async fn keep_running(world: Arc<World>, place: usize, config: NodeConfig, upgrade: Option<Fleet>) {
    let machine = &world.machines[place];
    lock(&machine.state).config = Some(config);
    lock(&machine.state).upgrade = upgrade;
    loop {
        let Some(config) = lock(&machine.state).config.clone() else { return };
        if let Err(error) = open_disk(&world, place) {
            world.broken(Some(place), RUNTIME, format!("its disk cannot be opened: {error}"));
        }
        let reason = match Node::start(config).await {
            Ok(node) => {
                lock(&machine.state).node = Some(node.clone());
                world.see(Some(place), What::Up);
                machine.started.notify_waiters();
                node.stopped().await
            }
            Err(reason) => reason,
        };
        let downtime = {
            let mut state = lock(&machine.state);
            state.node = None;
            state.downtime.take()
        };
        if let Err(error) = lock(&machine.write_cache).after_stop(&machine.store) {
            world.broken(Some(place), RUNTIME, format!("its disk cannot be set back: {error}"));
        }
        if downtime.is_none() && !reason.message.contains(INJECTED) {
            world.broken(Some(place), RUNTIME, format!("the node stopped by itself: {reason}"));
        }
        world.see(Some(place), What::Down);
        network::check_disk(&world, place);
        sleep(downtime.unwrap_or(Duration::from_secs(1))).await;
    }
}

/// Puts a backup in place if one is waiting. Each is a new file, as a copy would be.
fn open_disk(world: &World, place: usize) -> Result<(), Error> {
    let machine = &world.machines[place];
    let backup = lock(&machine.state).backup.take();
    if let Some(backup) = backup {
        let revoked = machine.records().nodes()?.into_iter().filter(|node| node.revoked && !node.here);
        world.see(Some(place), What::Restored { revoked: revoked.map(|node| node.name).collect() });
        machine.store.copy_from(&backup)?;
        lock(&machine.state).restores += 1;
    }
    machine.store.count_opening(&machine.restores().to_string(), 0).map(drop)
}

/// A node's clock, randomness and network.
pub(crate) struct Ports {
    pub(crate) world: Arc<World>,
    pub(crate) place: usize,
}

impl Ports {
    fn machine(&self) -> &Machine {
        &self.world.machines[self.place]
    }
}

impl Clock for Ports {
    fn now(&self) -> Timestamp {
        Timestamp::from(EPOCH_MS.saturating_add_signed(lock(&self.machine().state).skew_ms)) + self.world.born.elapsed()
    }

    fn uptime(&self) -> Duration {
        self.world.born.elapsed()
    }
}

impl Entropy for Ports {
    fn fill(&self, bytes: &mut [u8]) {
        lock(&self.machine().state).random.fill_bytes(bytes);
    }
}

impl Transport for Ports {
    fn send(&self, to: NodeId, frame: Vec<u8>) {
        network::send(&self.world, self.place, to, frame);
    }
}
