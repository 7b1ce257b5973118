//! An engine that fails, as the real one cannot be made to.

#![allow(clippy::unwrap_used)]

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use rhizo_actors::{
    Agent, Fleet, Node, NodeConfig,
    ports::{Clock, Engine, Entropy, Input, Output, Sandbox, Step, Stepped},
};
use rhizo_ledger::{Reader, Store};
use rhizo_schemas::{Error, ErrorCode, EventKind, PassStatus, SecretKey, Timestamp, fleet::PassLimits};

/// Does what the source says, unless it is broken for all.
#[derive(Clone, Copy)]
struct Faulty {
    is_broken: bool,
}

#[async_trait]
impl Engine for Faulty {
    fn version(&self) -> &str {
        "faulty 1.0"
    }

    async fn open(&self, _: PassLimits) -> Result<Box<dyn Sandbox>, Error> {
        Ok(Box::new(*self))
    }
}

#[async_trait]
impl Sandbox for Faulty {
    async fn step(&mut self, step: &Step, _: Duration) -> Stepped {
        let [Input::Start(start)] = &step.inputs[..] else { unreachable!() };
        let output = match start.source.as_str() {
            _ if self.is_broken => Output::Stopped(Error::new(ErrorCode::SandboxCrashed, "no room to map its memory")),
            "sleep" => Output::SetTimer(0, Duration::from_secs(3600)),
            "trap" => Output::Stopped(Error::new(ErrorCode::SandboxCrashed, "out of bounds at 0xbad")),
            "misnumber" => Output::Call { id: 7, operation: "mesh.members".into(), input: "{}".into(), step: None },
            "panic" => panic!("the engine's host panics"),
            _ => Output::Returned("2".into()),
        };
        Stepped { outputs: vec![output], took: Duration::ZERO }
    }
}

#[derive(Default)]
struct Counter(std::sync::atomic::AtomicU8);

impl Clock for Counter {
    fn now(&self) -> Timestamp {
        Timestamp::default()
    }
}

impl Entropy for Counter {
    fn fill(&self, bytes: &mut [u8]) {
        bytes.fill(self.0.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
    }
}

fn config() -> NodeConfig {
    let (key, store, ports) = (SecretKey::from_seed([1; 32]), Store::memory().unwrap(), Arc::<Counter>::default());
    let fleet = Fleet::new().agent(Agent::script("a", ""));
    let mut config = NodeConfig::new(key.public(), key.clone(), store, fleet, ports.clone(), ports);
    config.owner = Some(key);
    config.engine = Some(Arc::new(Faulty { is_broken: false }));
    config
}

#[tokio::test]
async fn a_fault_is_a_defect_whose_detail_only_the_operator_sees_and_the_next_pass_works() {
    let config = config();
    let node = Node::start(config.clone()).await.unwrap();
    for (source, code, cause) in [
        ("trap", ErrorCode::SandboxCrashed, "0xbad"),
        ("misnumber", ErrorCode::BadResponse, "out of order"),
        ("panic", ErrorCode::SandboxCrashed, "actor"),
    ] {
        let task = node.exec(Some("a"), source).start().await.unwrap();
        let error = task.result::<u32>().await.unwrap_err();
        assert!(
            error.code == code && error.message.starts_with("the sandbox failed") && !error.message.contains(cause)
        );
        let events = Reader::of(&config.store).unwrap().events(task.id()).unwrap();
        let [.., fault, pass, _] = &events[..] else { panic!("{events:?}") };
        assert!(
            matches!(&fault.kind, EventKind::EngineFault { engine, detail } if engine == "faulty 1.0" && detail.contains(cause))
        );
        assert!(matches!(&pass.kind, EventKind::PassEnded(report) if report.status == PassStatus::Defect));
    }
    assert_eq!(node.exec(Some("a"), "fine").result().await, Ok(2));
}

#[tokio::test(start_paused = true)]
async fn a_fault_on_resuming_keeps_its_cause_and_is_not_blamed_on_the_journal() {
    let mut config = config();
    let node = Node::start(config.clone()).await.unwrap();
    let task = node.exec(Some("a"), "sleep").start().await.unwrap().id();
    tokio::time::sleep(Duration::from_secs(1)).await;
    node.kill();

    config.engine = Some(Arc::new(Faulty { is_broken: true }));
    let _node = Node::start(config.clone()).await.unwrap();
    tokio::time::sleep(Duration::from_secs(1)).await;
    let events = Reader::of(&config.store).unwrap().events(task).unwrap();
    let has = |wanted: fn(&EventKind) -> bool| events.iter().any(|event| wanted(&event.kind));
    assert!(has(|kind| matches!(kind, EventKind::SessionStarted { resumed: true, .. })), "{events:?}");
    assert!(
        has(|kind| matches!(kind, EventKind::EngineFault { detail, .. } if detail.contains("no room"))),
        "{events:?}"
    );
}
