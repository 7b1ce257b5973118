//! One simulated machine: a disk that lasts, a clock, and a node that is started again whenever it stops.

use std::{
    collections::BTreeSet,
    panic::{AssertUnwindSafe, resume_unwind},
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::FutureExt;
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rhizo_actors::{
    Node, NodeConfig, Records, Store, panic_message,
    ports::{
        ActorKind, CallSeen, Clock, Entropy, ExtensionSeen, HandlerCall, INJECTED, Probe, Running, SessionSeen,
        Transport,
    },
};
use rhizo_schemas::{Digest, Error, ErrorCode, NodeId, SecretKey, Timestamp};
use tokio::{sync::Notify, time::sleep};

use crate::{
    FaultKind,
    checkers::{NO_PANICS, RUNTIME},
    dice::Site,
    history::What,
    network, stubs,
    world::{World, key, lock},
};

/// What every clock reads when a run is born: early in 2027.
const EPOCH_MS: u64 = 1_800_000_000_000;

pub(crate) struct Machine {
    pub(crate) name: String,
    pub(crate) key: SecretKey,
    pub(crate) hosts: BTreeSet<String>,
    pub(crate) store: Store,
    state: Mutex<State>,
    started: Notify,
}

struct State {
    node: Option<Node>,
    config: Option<NodeConfig>,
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
            random,
            skew_ms: 0,
            downtime: None,
            backup: None,
            restores: 0,
        });
        Ok(Self { key: key(seed, &name), name, hosts, store: Store::memory()?, state, started: Notify::new() })
    }

    /// The node, unless it is down.
    pub(crate) fn node(&self) -> Option<Node> {
        let state = lock(&self.state);
        state.node.clone().filter(|_| state.downtime.is_none())
    }

    pub(crate) fn records(&self) -> Records {
        Records::of(&self.store)
    }

    pub(crate) fn crash(&self, downtime: Duration) {
        if let Some(node) = self.node() {
            lock(&self.state).downtime = Some(downtime);
            node.kill();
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
        drop(config);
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
pub(crate) async fn keep_running(world: Arc<World>, place: usize, config: NodeConfig) {
    let machine = &world.machines[place];
    lock(&machine.state).config = Some(config.clone());
    loop {
        if let Err(error) = open_disk(&world, place) {
            world.broken(Some(place), RUNTIME, format!("its disk cannot be opened: {error}"));
        }
        let reason = match Node::start(config.clone()).await {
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

/// All that a node can reach.
pub(crate) struct Ports {
    pub(crate) world: Arc<World>,
    pub(crate) place: usize,
}

impl Ports {
    fn machine(&self) -> &Machine {
        &self.world.machines[self.place]
    }

    fn commit_fault(&self, kind: FaultKind, how: &str) -> Result<(), String> {
        let Some(mut luck) = self.world.strikes(kind, Site::Node(self.place), self.place, || how.into()) else {
            return Ok(());
        };
        let downtime = luck.span(Duration::from_millis(10), Duration::from_secs(5));
        // After a failed commit, stopping is left to the node.
        if kind != FaultKind::FailedCommit {
            self.machine().crash(downtime);
        }
        lock(&self.machine().state).downtime = Some(downtime);
        Err(INJECTED.into())
    }

    /// The runtime turns a panic in the user's code into a failed task. A test should fail instead.
    fn catching(&self, running: Running, who: String) -> Running {
        let (world, place) = (self.world.clone(), self.place);
        let report = move |panic: Box<dyn std::any::Any + Send>| {
            world.broken(Some(place), NO_PANICS, format!("`{who}` panicked: {}", panic_message(&*panic)));
            resume_unwind(panic)
        };
        AssertUnwindSafe(running).catch_unwind().map(|ended| ended.unwrap_or_else(report)).boxed()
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

impl Probe for Ports {
    fn before_commit(&self) -> Result<(), String> {
        self.commit_fault(FaultKind::CrashBeforeCommit, "killed just before a commit")?;
        self.commit_fault(FaultKind::FailedCommit, "a commit fails")
    }

    fn after_commit(&self) -> Result<(), String> {
        self.commit_fault(FaultKind::CrashAfterCommit, "killed just after a commit")
    }

    fn panics(&self, actor: ActorKind) -> bool {
        let site = Site::Actor(self.place, actor as usize);
        self.world.strikes(FaultKind::Panic, site, self.place, || format!("a {actor:?} actor panics")).is_some()
    }

    fn crashed(&self, reason: &str) {
        if !reason.contains(INJECTED) {
            self.world.broken(Some(self.place), RUNTIME, format!("an actor crashed by itself: {reason}"));
        }
    }

    fn session(&self, session: SessionSeen, running: Running) -> Running {
        let (world, place, running) =
            (self.world.clone(), Some(self.place), self.catching(running, session.agent.clone()));
        async move {
            world.see(place, What::Started(session.clone()));
            let result = running.await;
            let SessionSeen { task, agent, from, note, .. } = session;
            world.see(place, What::Returned { task, agent, from, note, result: result.clone() });
            result
        }
        .boxed()
    }

    fn handler_call(&self, call: HandlerCall, running: Running) -> Running {
        let world = self.world.clone();
        let place = Some(self.place);
        async move {
            world.see(place, What::HandlerAsked(call.clone()));
            let answer = running.await;
            world.see(place, What::HandlerTold(call, answer.clone()));
            answer
        }
        .boxed()
    }

    fn extension(&self, run: &ExtensionSeen, is_committed: bool) {
        self.world.see(Some(self.place), What::Extension(run.clone(), is_committed));
    }

    fn call(&self, call: CallSeen, running: Running) -> Running {
        let running = self.catching(running, call.operation.clone());
        stubs::execute(self.world.clone(), self.place, call, running).boxed()
    }
}
