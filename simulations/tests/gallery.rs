//! Mistakes that users make. With default settings each is found and shrunk, and its mended twin passes.

#![allow(clippy::unwrap_used)]

use std::{collections::BTreeSet, time::Duration};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use rhizo::{
    Access, Agent, CompensationOutcome, Context, Error, Fleet, Outcome, Retry,
    sim::{self, Effect, Run, Sim, SimTask, ToolStub},
};
use serde::Serialize;
use serde_json::{Value, json};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(60 * 60);

/// `workload` is given whether it is mended.
#[track_caller]
fn is_found(invariant: &str, workload: fn(bool) -> Sim) {
    let sweep = workload(false).sweep(0..200).unwrap();
    assert_eq!(sweep.seeds, 200, "it must take a fault to show it\n{}", sweep.failures[0]);
    let Some(failure) = sweep.failures.first() else { panic!("it was not found\n{sweep}") };
    assert_eq!(failure.violation.invariant, invariant, "{failure}");
    assert!(failure.shrunk_faults().len() <= 3, "{failure}");
    println!(
        "found in {} seeds, first in {}, with {} faults",
        sweep.failures.len(),
        failure.seed,
        failure.shrunk_faults().len()
    );
    workload(true).check(0..std::env::var("RHIZO_TEST_SEEDS").map_or(100, |count| count.parse().unwrap()));
}

/// All that the shop's services hold.
#[derive(Default)]
struct World {
    payments: i32,
    keys: BTreeSet<String>,
    balance: i64,
    holds_a_seat: bool,
    shipped: bool,
    priced_at: Duration,
    bought_at: Option<Duration>,
}

fn fake<T: Serialize + 'static>(answer: fn(&mut World, &Effect) -> T) -> ToolStub {
    ToolStub::fake(move |world, call| Ok(json!(answer(world, call))))
}

/// A payment that happens each time.
fn wire() -> ToolStub {
    fake(|world, _| world.payments += 1)
}

/// A payment that happens once for each key.
fn card() -> ToolStub {
    fake(|world, call| world.payments += i32::from(world.keys.insert(call.key.clone()))).replay_safe()
}

fn agent<O: Serialize, F: Future<Output = Result<O, Error>> + Send + 'static>(
    name: &str,
    run: impl Fn(Context) -> F + Send + Sync + 'static,
) -> Agent {
    Agent::handler(name, move |cx, _: Value| run(cx)).grant("t", Access::Write).replay_safe()
}

/// A fleet whose agent `shop` gets one task.
fn shop(agents: impl IntoIterator<Item = Agent>) -> Sim {
    let fleet = agents.into_iter().fold(Fleet::new(), Fleet::agent);
    sim::new(fleet).state(World::default).task(SimTask::new("shop", ()))
}

async fn call(cx: &Context, name: &str) -> Result<Value, Error> {
    cx.call(name, ()).await
}

const HOLDS: &str = "the shop's rule holds";

fn requiring(sim: Sim, rule: fn(&World, &Run) -> bool) -> Sim {
    sim.invariant(HOLDS, move |run| if rule(run.state(), run) { Ok(()) } else { Err("it does not".into()) })
}

fn paying_once(sim: Sim) -> Sim {
    requiring(sim, |world, _| world.payments <= 1)
}

/// Whether the task has failed or was cancelled, and has nothing left that it failed to undo.
fn is_undone(run: &Run) -> bool {
    run.tasks()[0].as_ref().is_ok_and(|report| {
        matches!(report.outcome, Outcome::Failed | Outcome::Cancelled)
            && report.compensations.iter().all(|it| it.outcome == CompensationOutcome::Completed)
    })
}

#[test]
fn a_blind_retry_after_a_long_wait() {
    is_found(HOLDS, |mended| {
        let payer = agent("shop", move |cx| async move {
            tokio::time::sleep(90 * SECOND).await;
            loop {
                match call(&cx, "t.wire").await {
                    Err(error) if !mended || error.may_have_run == Some(false) => cx.sleep(SECOND).await?,
                    answer => return answer,
                }
            }
        });
        paying_once(shop([payer]).tool("t.wire", wire()))
    });
}

#[test]
fn a_blind_retry_at_the_last_of_twelve_steps_after_hours() {
    is_found(HOLDS, |mended| {
        let payer = agent("shop", move |cx| async move {
            for step in 1..12 {
                cx.call::<Value>("t.prepare", step).await?;
                cx.sleep(HOUR).await?;
            }
            match call(&cx, "t.wire").await {
                Err(_) if !mended => call(&cx, "t.wire").await,
                answer => answer,
            }
        });
        paying_once(shop([payer]).tool("t.prepare", fake(|_, _| ())).tool("t.wire", wire()))
    });
}

#[test]
fn a_retry_under_a_new_key() {
    is_found(HOLDS, |mended| {
        let payer = agent("shop", move |cx| async move {
            if mended {
                return cx.step("pay").retry(Retry::attempts(2)).call("t.card", ()).await;
            }
            match call(&cx, "t.card").await {
                Err(_) => call(&cx, "t.card").await,
                answer => answer,
            }
        });
        paying_once(shop([payer]).tool("t.card", card()))
    });
}

#[test]
fn a_retry_of_a_whole_delegation() {
    is_found(HOLDS, |mended| {
        let lead = agent("shop", move |cx| async move {
            match cx.delegate("payer", ()).await {
                Err(error) if !mended || error.may_have_run == Some(false) => cx.delegate("payer", ()).await,
                answer => answer,
            }
        });
        let payer = agent("payer", async |cx| cx.step("pay").call::<Value>("t.card", ()).await);
        paying_once(shop([lead, payer]).tool("t.card", card()))
    });
}

#[test]
fn a_tool_that_is_labelled_replay_safe_and_is_not() {
    is_found(HOLDS, |mended| {
        let payer = agent("shop", async |cx| call(&cx, "t.wire").await);
        paying_once(shop([payer]).tool("t.wire", if mended { wire() } else { wire().replay_safe() }))
    });
}

#[test]
fn a_timeout_that_is_taken_for_a_failure() {
    is_found(HOLDS, |mended| {
        let payer = agent("shop", move |cx| async move {
            tokio::select! {
                biased;
                answer = call(&cx, "t.card") => answer,
                _ = cx.sleep(SECOND), if !mended => call(&cx, "t.wire").await,
            }
        });
        paying_once(shop([payer]).tool("t.card", card()).tool("t.wire", wire()))
    });
}

#[test]
fn a_lost_update_between_two_tasks() {
    is_found(HOLDS, |mended| {
        let wallet = agent("wallet", async |cx| {
            let balance: i64 = cx.call("t.balance", ()).await?;
            cx.call::<Value>("t.set", balance + 1).await
        });
        let deposit = |at| {
            let task = SimTask::new("wallet", ()).at(at);
            if mended { task.session("customer") } else { task }
        };
        let sim = sim::new(Fleet::new().agent(wallet))
            .state(World::default)
            .tool("t.balance", fake(|world, _| world.balance).read_only().replay_safe())
            .tool("t.set", fake(|world, call| world.balance = call.input.as_i64().unwrap()))
            .task(deposit(Duration::ZERO))
            .task(deposit(SECOND));
        requiring(sim, |world, run| {
            let completed = run.tasks().iter().flatten().filter(|report| report.error.is_none()).count();
            world.balance >= completed as i64
        })
    });
}

fn with_seats(sim: Sim) -> Sim {
    sim.tool("t.reserve", fake(|world, _| world.holds_a_seat = true).replay_safe())
        .tool("t.release", fake(|world, _| world.holds_a_seat = false).replay_safe())
}

#[test]
fn a_compensation_that_a_cancel_skips() {
    is_found(HOLDS, |mended| {
        let booker = agent("shop", move |cx| async move {
            if mended {
                cx.compensate("t.release", ()).await?;
            }
            call(&cx, "t.reserve").await?;
            let paid = call(&cx, "t.card").await;
            if paid.is_err() {
                call(&cx, "t.release").await?;
            }
            paid
        });
        requiring(with_seats(shop([booker])).tool("t.card", card()), |world, run| {
            let was_cancelled = run.tasks()[0].as_ref().is_ok_and(|report| report.outcome == Outcome::Cancelled);
            !(was_cancelled && is_undone(run) && world.holds_a_seat)
        })
    });
}

#[test]
fn a_compensation_that_is_registered_after_its_work() {
    is_found(HOLDS, |mended| {
        let booker = agent("shop", move |cx| async move {
            if mended {
                cx.compensate("t.release", ()).await?;
            }
            call(&cx, "t.reserve").await?;
            cx.compensate("t.release", ()).await
        });
        requiring(with_seats(shop([booker])), |world, run| !(is_undone(run) && world.holds_a_seat))
    });
}

#[test]
fn a_compensation_that_does_harm_if_there_was_nothing_to_undo() {
    is_found(HOLDS, |mended| {
        let payer = agent("shop", move |cx| async move {
            cx.compensate(if mended { "t.reverse" } else { "t.refund" }, ()).await?;
            call(&cx, "t.card").await
        });
        let refund = fake(|world, call| world.payments -= i32::from(world.keys.insert(call.key.clone())));
        let sim = shop([payer])
            .tool("t.card", card())
            .tool("t.refund", refund.replay_safe())
            .tool("t.reverse", fake(|world, _| world.payments = 0).replay_safe());
        requiring(sim, |world, _| world.payments >= 0)
    });
}

#[test]
fn a_wait_for_a_person_with_no_timeout() {
    is_found("liveness", |mended| {
        let payer = agent("shop", move |cx| async move {
            tokio::select! {
                biased;
                answer = call(&cx, "t.card") => answer,
                _ = cx.sleep(8 * HOUR), if mended => Ok("nobody has answered".into()),
            }
        });
        shop([payer]).tool("t.card", card().confirm())
    });
}

#[test]
fn a_wait_for_a_signal_that_one_path_never_sends() {
    is_found("liveness", |mended| {
        let lead = agent("shop", move |cx| async move {
            let packing = cx.delegate("packer", ()).start().await?;
            let is_paid = call(&cx, "t.card").await.is_ok();
            if is_paid || mended {
                packing.signal("paid", is_paid).await?;
            }
            packing.result::<bool>().await
        });
        let packer = agent("packer", async |cx| cx.receive::<bool>("paid").await);
        shop([lead, packer]).tool("t.card", card())
    });
}

#[test]
fn a_refusal_that_is_ignored() {
    is_found(HOLDS, |mended| {
        let seller = agent("shop", move |cx| async move {
            if let Err(error) = call(&cx, "t.card").await
                && mended
            {
                return Err(error);
            }
            call(&cx, "t.ship").await
        });
        let sim = sim::new(Fleet::new().agent(seller))
            .state(World::default)
            .tool("t.card", card().confirm())
            .tool("t.ship", fake(|world, _| world.shipped = true))
            .task(SimTask::new("shop", ()).timeout(8 * HOUR));
        requiring(sim, |world, _| !world.shipped || world.payments == 1)
    });
}

#[test]
fn a_price_that_goes_stale_while_a_person_is_late() {
    is_found(HOLDS, |mended| {
        let buyer = agent("shop", move |cx| async move {
            call(&cx, "t.price").await?;
            cx.call::<Value>("user.ask", json!({ "question": "Buy?" })).await?;
            if mended {
                call(&cx, "t.price").await?;
            }
            call(&cx, "t.buy").await
        });
        let sim = sim::new(Fleet::new().agent(buyer))
            .state(World::default)
            .tool("t.price", fake(|world, call| world.priced_at = call.at).read_only().replay_safe())
            .tool("t.buy", fake(|world, call| world.bought_at = Some(call.at)))
            .task(SimTask::new("shop", ()).timeout(23 * HOUR));
        requiring(sim, |world, _| world.bought_at.is_none_or(|at| at < world.priced_at + 15 * MINUTE))
    });
}

#[test]
fn an_assumed_order_of_replies() {
    is_found("tasks end as expected", |mended| {
        let lead = agent("lead", move |cx| async move {
            let asked = ["near", "far"].map(|to| cx.delegate(to, ()).result::<String>());
            let replies =
                if mended { join_all(asked).await } else { FuturesUnordered::from_iter(asked).collect().await };
            replies.into_iter().collect::<Result<Vec<_>, _>>()
        });
        let near = agent("near", async |cx| call(&cx, "t.quote").await.map(|_| "near"));
        let far = agent("far", async |cx| cx.sleep(SECOND).await.map(|()| "far"));
        sim::new(Fleet::new().agent(lead).agent(near).agent(far))
            .tool("t.quote", ToolStub::fake(|(), _| Ok(Value::Null)))
            .task(SimTask::new("lead", ()).result(["near", "far"]))
    });
}

#[test]
fn a_timer_that_is_assumed_to_be_on_time() {
    is_found(HOLDS, |mended| {
        let seller = agent("shop", move |cx| async move {
            // The bank holds the money for a minute.
            cx.sleep(MINUTE - SECOND).await?;
            let is_captured: bool = cx.call("t.capture", ()).await?;
            if is_captured || !mended { call(&cx, "t.ship").await } else { Ok("the hold has lapsed".into()) }
        });
        let capture = fake(|world, call| {
            world.payments |= i32::from(call.at < MINUTE);
            world.payments == 1
        });
        let sim = shop([seller])
            .tool("t.capture", capture.replay_safe())
            .tool("t.ship", fake(|world, _| world.shipped = true));
        requiring(sim, |world, _| !world.shipped || world.payments == 1)
    });
}

const SURVIVES: &str = "open tasks survive the upgrade";

/// Pays, in a step of this name if there is one, and then waits for days.
fn version(step: Option<&'static str>, input: Value) -> Fleet {
    let payer = agent("shop", move |cx| {
        let input = input.clone();
        async move {
            match step {
                Some(name) => cx.step(name).call::<Value>("t.card", input).await?,
                None => cx.call("t.card", input).await?,
            };
            cx.sleep(72 * HOUR).await
        }
    });
    Fleet::new().agent(payer).limits(|limits| limits.timeout = 96 * HOUR)
}

fn deploying(first: Fleet, second: Fleet) -> Sim {
    paying_once(
        sim::new(first).upgrade(second).state(World::default).tool("t.card", card()).task(SimTask::new("shop", ())),
    )
}

#[test]
fn an_input_that_a_deploy_changes() {
    is_found(SURVIVES, |mended| {
        let step = if mended { Some("pay") } else { None };
        deploying(version(step, json!({ "cents": 5 })), version(step, json!({ "cents": 5, "currency": "EUR" })))
    });
}

#[test]
fn a_step_that_a_deploy_renames() {
    is_found(SURVIVES, |mended| {
        deploying(version(Some("pay"), json!(5)), version(Some(if mended { "pay" } else { "charge" }), json!(5)))
    });
}
