//! A job that starts in the commit that admits it.

#![allow(clippy::unwrap_used)]

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::try_join_all;
use rhizo_actors::{
    Agent, Fleet, Node, NodeConfig, Store,
    ports::{ActorKind, CallSeen, Clock, Entropy, ExtensionSeen, Probe, Running, SessionSeen},
};
use rhizo_schemas::{Digest, SecretKey, Timestamp};
use tokio::{task::yield_now, time::sleep};

#[derive(Default)]
struct Ports {
    draws: AtomicU64,
    commits: AtomicU64,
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
    fn before_commit(&self) -> Result<(), String> {
        Ok(())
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

fn fleet(agent: Agent) -> Fleet {
    Fleet::new().agent(agent)
}

async fn start(agent: Agent) -> (Node, Arc<Ports>) {
    let (key, ports) = (SecretKey::from_seed([1; 32]), Arc::<Ports>::default());
    let mut config = NodeConfig::new(
        key.public(),
        key.clone(),
        Store::memory().unwrap(),
        fleet(agent),
        ports.clone(),
        ports.clone(),
    );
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
async fn a_task_that_comes_as_its_agent_goes_to_sleep_still_runs() {
    for turns in 0..30 {
        for reloads in [false, true] {
            let (node, _) = start(echo()).await;
            assert_eq!(node.delegate("echo", 0).result().await, Ok(0));
            let waking = async {
                // As long as an agent stays awake.
                sleep(Duration::from_secs(5)).await;
                for _ in 0..turns {
                    yield_now().await;
                }
                node.delegate("echo", turns).result().await
            };
            let stirring = async {
                sleep(Duration::from_secs(5)).await;
                if reloads { node.reconfigure(fleet(echo()), Vec::new()).await } else { Ok(()) }
            };
            assert_eq!(tokio::join!(biased; stirring, waking), (Ok(()), Ok(turns)));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_task_overtakes_those_that_wait_for_a_slot() {
    let begun = Arc::new(Mutex::new(Vec::new()));
    let log = begun.clone();
    let logger = Agent::handler("echo", move |_, number: u32| {
        log.lock().unwrap().push(number);
        async { Ok(()) }
    });
    let (node, _) = start(logger.concurrency(1)).await;
    let mut tasks = Vec::new();
    for number in 0..300 {
        tasks.push(node.delegate("echo", number).start().await.unwrap());
        for _ in 0..number % 7 {
            yield_now().await;
        }
    }
    try_join_all(tasks.iter().map(|task| task.result::<()>())).await.unwrap();
    assert_eq!(*begun.lock().unwrap(), Vec::from_iter(0..300));
}
