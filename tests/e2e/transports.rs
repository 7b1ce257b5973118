//! One suite for every transport: `lead`, on node `a`, plays each case against the agents of node `b`.

use std::time::Duration;

use futures_util::future::try_join_all;
use rhizo::{
    Agent, Context, Error, ErrorCode, Fleet, Mesh, Network,
    sim::{self, Fault, SimTask},
};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::support::broker::Broker;

const LARGE: usize = 1_000_000;

/// What is done to `b` around a case.
#[derive(Clone, Copy, PartialEq)]
enum Upset {
    None,
    Away,
    Revoked,
}

fn cases() -> [(&'static str, Upset, Value); 9] {
    [
        ("many", Upset::None, json!((0..200).collect::<Vec<_>>())),
        ("large", Upset::None, json!(LARGE)),
        ("private", Upset::None, json!("UnknownAgent")),
        ("back", Upset::None, json!("echo@b")),
        ("failure", Upset::None, json!("Denied")),
        ("cancel", Upset::None, json!("Cancelled")),
        ("deadline", Upset::None, json!("DeadlineExceeded")),
        ("many", Upset::Away, json!((0..200).collect::<Vec<_>>())),
        ("stuck", Upset::Revoked, json!("Undeliverable")),
    ]
}

async fn play(cx: &Context, case: &str) -> Result<Value, Error> {
    let send = |to: &str, input: Value| cx.delegate(to, input);
    match case {
        "many" => try_join_all((0..200).map(|n| send("echo", n.into()).result::<Value>())).await.map(Value::from),
        "large" => Ok(send("echo@b", "x".repeat(LARGE).into()).result::<String>().await?.len().into()),
        "private" => send("private", 1.into()).result().await,
        "back" | "failure" => send("echo", case.into()).result().await,
        "stuck" => send("stuck", 1.into()).result().await,
        "deadline" => send("stuck", 1.into()).timeout(Duration::from_secs(3)).result().await,
        _ => {
            // It works on one task at a time, so the second is answered only if the cancel has got there.
            let first = send("stuck", 1.into()).start().await?;
            let second = send("stuck", 0.into()).start().await?;
            first.cancel().await?;
            second.result::<Value>().await?;
            first.result().await
        }
    }
}

fn agents_of(node: &str) -> Vec<Agent> {
    let lead = Agent::handler("lead", async |cx: Context, case: String| {
        Ok(play(&cx, &case).await.unwrap_or_else(|error| json!(error.origin().code)))
    });
    let caller = Agent::handler("caller", async |cx: Context, (): ()| Ok(cx.from().to_owned()));
    let echo = Agent::handler("echo", async |cx: Context, input: Value| match input.as_str() {
        Some("back") => cx.delegate("caller", ()).result().await,
        Some("failure") => Err(Error::new(ErrorCode::Denied, "no")),
        _ => Ok(input),
    });
    let stuck = Agent::handler("stuck", async |cx: Context, waits: u8| {
        if waits == 1 {
            cx.cancelled().await;
        }
        Ok(())
    });
    match node {
        "a" => vec![lead, caller.remote()],
        _ => vec![echo.remote(), stuck.remote().concurrency(1), Agent::handler("private", async |_, _: u8| Ok(()))],
    }
}

fn fleet_of(nodes: &[&str]) -> Fleet {
    nodes.iter().flat_map(|node| agents_of(node)).fold(Fleet::new(), Fleet::agent)
}

#[test]
fn the_suite_passes_over_the_simulated_network() {
    for (case, upset, expected) in cases() {
        let sim = sim::new(fleet_of(&["a", "b"]))
            .node("a", ["lead", "caller"])
            .node("b", ["echo", "stuck", "private"])
            .random_faults([]);
        let (sim, second) = (
            sim.task(SimTask::new("lead", case).at(Duration::from_millis(1)).result(expected)),
            Duration::from_secs(1),
        );
        match upset {
            Upset::None => sim,
            Upset::Away => sim.fault(Duration::ZERO, Fault::Crash { node: "b".into(), lasting: second }),
            Upset::Revoked => sim.fault(second, Fault::RevokeNode { node: "b".into() }),
        }
        .check(0..1);
    }
}

async fn over(network: impl Fn(&str) -> Network) {
    let state = tempfile::tempdir().unwrap();
    let node = |name: &str| Mesh::builder(fleet_of(&[name])).state_dir(state.path().join(name)).network(network(name));
    let a = node("a").start().await.unwrap();
    let ticket = a.invite(Duration::from_secs(600)).await.unwrap();
    let mut b = node("b").join(&ticket).start().await.unwrap();
    while a.members().await.unwrap().len() < 4 || b.members().await.unwrap().len() < 4 {
        sleep(Duration::from_millis(10)).await;
    }
    for (case, upset, expected) in cases() {
        if upset == Upset::Away {
            b.shutdown().await.unwrap();
        }
        let task = a.delegate("lead", case).timeout(Duration::from_secs(120)).start().await.unwrap();
        match upset {
            Upset::None => {}
            Upset::Away => {
                while a.nodes().await.unwrap()[1].backlog < 200 {
                    sleep(Duration::from_millis(10)).await;
                }
                b = node("b").join(&ticket).start().await.unwrap();
            }
            Upset::Revoked => {
                let mut events = a.events();
                while !matches!(events.next().await.unwrap(), rhizo::Event { root, kind: rhizo::EventKind::TaskAccepted { .. }, .. } if root == Some(task.id()))
                {
                }
                assert!(a.nodes().await.unwrap()[1].reachable);
                a.revoke("b").await.unwrap();
            }
        }
        assert_eq!(task.result::<Value>().await, Ok(expected), "{case}");
    }
    // It is told.
    while !b.nodes().await.unwrap()[1].revoked {
        sleep(Duration::from_millis(10)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_suite_passes_over_quic() {
    over(|name| if name == "a" { Network::named(name).listen("127.0.0.1:0") } else { Network::named(name) }).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the programs that tests/outside/run installs"]
async fn the_suite_passes_over_an_outside_broker() {
    let mut broker = Broker::new();
    broker.restart("");
    over(|name| Network::named(name).nats(broker.url())).await;
}
