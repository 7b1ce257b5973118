//! A job that starts in the commit that admits it.

#![allow(clippy::unwrap_used)]

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    time::Duration,
};

use futures_util::future::try_join_all;
use rhizo_actors::{
    Agent, Fleet, Node, NodeConfig,
    ports::{ActorKind, CallSeen, Clock, Entropy, ExtensionSeen, Probe, Running, SessionSeen},
};
use rhizo_ledger::{Reader, Store};
use rhizo_schemas::{Digest, SecretKey, Timestamp};
use tokio::{task::yield_now, time::advance};

/// How long an agent without work stays awake.
const LINGER: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Ports {
    draws: AtomicU64,
    commits: AtomicU64,
    /// The next commit takes this, and waits for its message.
    stall: Mutex<Option<mpsc::Receiver<()>>>,
}

impl Clock for Ports {
    fn now(&self) -> Timestamp {
        Timestamp::default()
    }
}

impl Entropy for Ports {
    fn fill(&self, bytes: &mut [u8]) {
        let drawn = Digest::of(&[&self.draws.fetch_add(1, Relaxed).to_le_bytes()]);
        bytes.copy_from_slice(&drawn.as_bytes()[..bytes.len()]);
    }
}

impl Probe for Ports {
    fn before_commit(&self, _: bool) -> Result<(), String> {
        let stall = self.stall.lock().unwrap().take();
        stall.map_or(Ok(()), |released| released.recv().map_err(|error| error.to_string()))
    }

    fn after_commit(&self) -> Result<(), String> {
        self.commits.fetch_add(1, Relaxed);
        Ok(())
    }

    fn panics(&self, _: ActorKind) -> bool {
        false
    }

    fn crashed(&self, _: &str) {}

    fn session(&self, _: SessionSeen, running: Running) -> Running {
        running
    }

    fn call(&self, _: CallSeen, running: Running) -> Running {
        running
    }

    fn extension(&self, _: &ExtensionSeen, _: bool) {}
}

/// It is not replay-safe, so a start that was committed and then lost fails its task.
fn echo() -> Agent {
    Agent::handler("echo", async |_, number: u32| Ok(number))
}

async fn start(agent: Agent) -> (Node, Arc<Ports>) {
    start_on(Store::memory().unwrap(), agent).await
}

async fn start_on(store: Store, agent: Agent) -> (Node, Arc<Ports>) {
    let (key, ports) = (SecretKey::from_seed([1; 32]), Arc::<Ports>::default());
    let mut config =
        NodeConfig::new(key.public(), key.clone(), store, Fleet::new().agent(agent), ports.clone(), ports.clone());
    config.owner = Some(key);
    config.probe = Some(ports.clone());
    (Node::start(config).await.unwrap(), ports)
}

#[tokio::test(start_paused = true)]
async fn a_round_trip_takes_two_commits_once_its_agent_is_awake() {
    let (node, ports) = start(echo()).await;
    let mut commits = Vec::new();
    for number in 0..3 {
        let before = ports.commits.load(Relaxed);
        assert_eq!(node.delegate("echo", number).result().await, Ok(number));
        commits.push(ports.commits.load(Relaxed) - before);
    }
    assert_eq!(commits, [3, 2, 2]);
}

#[tokio::test(start_paused = true)]
async fn an_agent_stays_awake_for_a_task_whose_commit_is_under_way() {
    let folder = tempfile::tempdir().unwrap();
    let (node, ports) = start_on(Store::file(&folder.path().join("ledger.db")).unwrap(), echo()).await;
    assert_eq!(node.delegate("echo", 0).result().await, Ok(0));
    let (release, released) = mpsc::channel();
    *ports.stall.lock().unwrap() = Some(released);
    let task = tokio::spawn(node.delegate("echo", 1).result());
    while ports.stall.lock().unwrap().is_some() {
        yield_now().await;
    }
    advance(2 * LINGER).await;
    steps(100).await;
    release.send(()).unwrap();
    assert_eq!(task.await.unwrap(), Ok(1));
}

/// Under this runtime each yield lets one task run, so a test can put its next step between any two of the actors'.
fn stepwise(test: impl Future<Output = ()>) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).event_interval(1).build().unwrap().block_on(test);
}

async fn steps(count: u32) {
    for _ in 0..count {
        yield_now().await;
    }
}

#[test]
fn no_task_overtakes_those_that_wait_for_a_slot() {
    stepwise(async {
        for apart in 1..40 {
            let begun = Arc::new(Mutex::new(Vec::new()));
            let log = begun.clone();
            let logger = Agent::handler("echo", move |_, number: u32| {
                log.lock().unwrap().push(number);
                async { Ok(()) }
            });
            let ((node, _), mut tasks) = (start(logger.concurrency(1)).await, Vec::new());
            node.delegate("echo", 0).result::<()>().await.unwrap();
            for number in 1..30 {
                tasks.push(tokio::spawn(node.delegate("echo", number).result::<()>()));
                steps(if number % 2 == 0 { 1 + number / 4 } else { apart }).await;
            }
            assert!(try_join_all(tasks).await.unwrap().iter().all(Result::is_ok));
            assert_eq!(*begun.lock().unwrap(), Vec::from_iter(0..30), "{apart} steps apart");
        }
    });
}

#[test]
fn no_handler_begins_once_its_cancel_is_committed() {
    stepwise(async {
        let (store, open_at_start) = (Store::memory().unwrap(), Arc::new(Mutex::new(Vec::new())));
        let (log, ledger) = (open_at_start.clone(), store.clone());
        let looker = Agent::handler("echo", move |_, _: u32| {
            log.lock().unwrap().push(Reader::of(&ledger).unwrap().activities().unwrap().len());
            async { Ok(()) }
        });
        let (node, _) = start_on(store, looker).await;
        for pause in [Duration::from_millis(1), 2 * LINGER] {
            for apart in 0..40 {
                let task = node.delegate("echo", apart).start().await.unwrap();
                steps(apart).await;
                task.cancel().await.unwrap();
                tokio::time::sleep(pause).await;
            }
        }
        let open_at_start = open_at_start.lock().unwrap();
        assert!(open_at_start.iter().all(|open| *open == 1), "{open_at_start:?}");
        assert!((1..80).contains(&open_at_start.len()), "some cancels must come in time, and some too late");
    });
}
