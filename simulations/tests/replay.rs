//! The real actors on a paused runtime: one seed gives one trace.

#![allow(clippy::unwrap_used)]

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rhizo_actors::{
    Agent, Context, Fleet, Node, NodeConfig, Records, Store,
    ports::{Clock, Entropy},
};
use rhizo_schemas::{Digest, SecretKey, Timestamp};
use tokio::time::Instant;

struct Seeded(Instant, Mutex<ChaCha8Rng>);

impl Clock for Seeded {
    fn now(&self) -> Timestamp {
        Timestamp::default() + self.0.elapsed()
    }
}

impl Entropy for Seeded {
    fn fill(&self, bytes: &mut [u8]) {
        self.1.lock().unwrap().fill_bytes(bytes);
    }
}

fn trace_hash(seed: u64) -> Digest {
    let tree = Agent::handler("tree", async |cx: Context, depth: u32| {
        tokio::time::sleep(Duration::from_millis(cx.task().as_bytes()[15].into())).await;
        let mut children = Vec::new();
        for _ in 0..depth {
            children.push(cx.delegate("tree", depth - 1).start().await?);
        }
        let mut size = 1;
        for child in children {
            size += child.result::<u32>().await?;
        }
        Ok(size)
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let (key, store) = (SecretKey::from_seed([1; 32]), Store::memory().unwrap());
        let ports = Arc::new(Seeded(Instant::now(), ChaCha8Rng::seed_from_u64(seed).into()));
        let config = NodeConfig::new(key.public(), key, store.clone(), Fleet::new().agent(tree), ports.clone(), ports);
        assert_eq!(Node::start(config).await.unwrap().delegate("tree", 3).result().await, Ok(16));
        Digest::of(&[&serde_json::to_vec(&Records::of(&store).events(None, 0).unwrap()).unwrap()])
    })
}

#[test]
fn one_seed_gives_one_trace_and_another_seed_another() {
    let hashes: Vec<_> = (0..10).map(trace_hash).collect();
    assert_eq!(hashes, std::thread::spawn(|| (0..10).map(trace_hash).collect::<Vec<_>>()).join().unwrap());
    assert_eq!(std::collections::BTreeSet::from_iter(hashes).len(), 10);
}
