//! Steps, timers, signals, compensations, keyed sessions, schedules and hooks hold under faults, and a defect in each is caught.

#![allow(clippy::unwrap_used)]

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::future::join_all;
use rhizo_actors::{
    Agent, Context, Fleet, Hook, HookAnswer, HookTarget, HookedCall, Schedule, Tool, assembly,
    ports::{Model, ModelError, ModelRequest, ModelResponse},
};
use rhizo_ledger::defects::{Defect, plant};
use rhizo_schemas::{
    Error, Outcome, Retry,
    fleet::{Access, HookEvent},
};
use rhizo_sim::{Adapters, FaultKind, ModelStub, Run, Sim, SimTask};
use serde_json::{Value, json};

const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

fn sim(fleet: Fleet) -> Sim {
    let named = [FaultKind::Shutdown];
    let faults = FaultKind::ALL.iter().copied().filter(|kind| kind.strikes_by_default()).chain(named);
    rhizo_sim::new(fleet, |_| Adapters::default()).random_faults(faults).fault_window(60 * SECOND)
}

fn bank() -> Fleet {
    let echo = |name| Tool::new(name, "", async |_, input: Value| Ok(input));
    Fleet::new().tool(echo("bank.pay").replay_safe()).tool(echo("bank.undo").replay_safe()).tool(echo("bank.wire"))
}

fn banker(agent: Agent) -> Agent {
    agent.grant("bank", Access::Write).replay_safe().remote()
}

/// Each distinct input of a tool was sent under one key, which is all that a bank needs to pay once.
fn once(operation: &'static str) -> impl Fn(&Run) -> Result<(), String> {
    move |run| {
        let paid: BTreeSet<_> = run.effects(operation).into_iter().map(|it| (it.input.to_string(), it.key)).collect();
        let inputs: BTreeSet<_> = paid.iter().map(|(input, _)| input).collect();
        if inputs.len() == paid.len() { Ok(()) } else { Err(format!("{paid:?}")) }
    }
}

/// Payments with a retry policy, with a loop of the handler's own, and with a tool that must never run twice.
fn steps() -> Sim {
    let payer = Agent::handler("payer", async |cx: Context, order: u32| {
        let retry = Retry::attempts(6).delay(15 * SECOND);
        let stamp = (cx.now().await?, cx.random().await?, cx.step("note").run(async || Ok(order)).await?);
        cx.step("pay").retry(retry).call::<Value>("bank.pay", json!([order, stamp])).await?;
        for _ in 0..3 {
            if cx.step("fee").call::<u32>("bank.pay", order).await.is_ok() {
                break;
            }
        }
        let _ = cx.step("wire").retry(retry).call::<u32>("bank.wire", order).await;
        cx.step("receipt").retry(retry).delegate("printer", order).result::<u32>().await
    });
    let printer =
        Agent::handler("printer", async |cx: Context, order: u32| cx.call::<u32>("bank.pay", 100 + order).await);
    let sim = sim(bank().agent(banker(payer)).agent(banker(printer))).node("a", ["payer"]).node("b", ["printer"]);
    (0..3)
        .fold(sim, |sim, order| sim.task(SimTask::new("payer", order).result(100 + order)))
        .invariant("once", once("bank.pay"))
}

/// Three sleepers that share one slot, for seconds and for days.
fn timers() -> Sim {
    let sleeper = Agent::handler("sleeper", async |cx: Context, (): ()| {
        cx.sleep(40 * SECOND).await?;
        let long = cx.step("long");
        let (days, news) = tokio::join!(long.sleep(2 * DAY), cx.receive_within::<()>("never", 90 * SECOND));
        days.and(news)
    });
    let fleet = Fleet::new().agent(sleeper.replay_safe().concurrency(1)).limits(|limits| limits.timeout = 3 * DAY);
    sim(fleet).settle(3 * DAY).task(SimTask::new("sleeper", ()).count(3).result(()))
}

/// A listener on another node, which gets its values early, late, and in races with a timer.
fn signals() -> Sim {
    let listener = Agent::handler("listener", async |cx: Context, count: usize| {
        cx.sleep(2 * SECOND).await?;
        let mut heard = Vec::from_iter(cx.receive_within::<u32>("number", 600 * SECOND).await?);
        while !heard.is_empty() && heard.len() < count {
            tokio::select! {
                biased;
                slept = cx.sleep(3 * SECOND) => slept?,
                number = cx.receive::<u32>("number") => heard.push(number?),
            }
        }
        Ok(heard)
    });
    let talker = Agent::handler("talker", async |cx: Context, (): ()| {
        let listening = cx.delegate("listener", 5).timeout(900 * SECOND).start().await?;
        for number in 1..=5 {
            listening.signal("number", number).await?;
            cx.sleep(if number < 3 { Duration::ZERO } else { 3 * SECOND }).await?;
        }
        listening.result::<Vec<u32>>().await
    });
    let fleet = bank().agent(banker(listener)).agent(banker(talker));
    let direct = SimTask::new("listener", 2).signal(Duration::ZERO, "number", 8).signal(80 * SECOND, "number", 9);
    let sim = sim(fleet).node("a", ["talker"]).node("b", ["listener"]);
    let only_early = SimTask::new("listener", 1).signal(Duration::ZERO, "number", 7);
    sim.task(SimTask::new("talker", ()).result([1, 2, 3, 4, 5]))
        .task(direct.timeout(900 * SECOND).result([8, 9]))
        .task(only_early.timeout(900 * SECOND).result([7]))
}

/// Trips that complete, fail, are cancelled and run out of time, each with a part on another node.
fn compensations() -> Sim {
    let trip = Agent::handler("trip", async |cx: Context, end: String| {
        for part in ["flight", "hotel"] {
            cx.compensate("bank.undo", json!([end, part])).await?;
            cx.step(part).retry(Retry::attempts(3)).call::<Value>("bank.pay", json!([end, part])).await?;
        }
        cx.compensate("mesh.delegate", json!({ "to": "agency", "input": [end, 0] })).await?;
        let seconds = if ["completes", "fails"].contains(&end.as_str()) { 5 } else { 200 };
        cx.delegate("agency", (&end, seconds)).await?;
        if end == "fails" { Err(Error::failed("no visa")) } else { Ok(()) }
    });
    let agency = Agent::handler("agency", async |cx: Context, (end, seconds): (String, u32)| {
        cx.compensate("bank.undo", json!([end, seconds])).await?;
        cx.sleep(seconds * SECOND).await
    });
    let ends_badly =
        |end: &str| SimTask::new("trip", end).outcomes([Outcome::Failed, Outcome::Cancelled, Outcome::Undeliverable]);
    sim(bank().agent(banker(trip)).agent(banker(agency)))
        .node("a", ["trip"])
        .node("b", ["agency"])
        .task(SimTask::new("trip", "completes"))
        .task(ends_badly("fails"))
        .task(ends_badly("is cancelled").cancel_at(8 * SECOND))
        .task(ends_badly("is late").timeout(20 * SECOND))
        .invariant("once", once("bank.undo"))
}

struct Replaced;

#[async_trait::async_trait]
impl Model for Replaced {
    async fn respond(&self, _: &ModelRequest) -> Result<ModelResponse, ModelError> {
        unreachable!("a simulation calls the stub")
    }
}

/// Two senders that add to one customer's balance at once, with a wait between each read and its write, and a chat.
fn keyed_sessions() -> Sim {
    let wallet = Agent::handler("wallet", async |cx: Context, cents: u32| {
        let balance = cx.session().get::<u32>("balance").await?.unwrap_or(0) + cents;
        cx.sleep(if cents == 1 { 70 * SECOND } else { SECOND }).await?;
        cx.session().set("balance", balance).await?;
        Ok(balance)
    });
    let till = Agent::handler("till", async |cx: Context, (): ()| {
        let mut tasks = Vec::new();
        for cents in [1, 20, 300] {
            tasks.push(cx.delegate("wallet", cents).session("ann").start().await?);
        }
        join_all(tasks.iter().map(|task| task.result::<u32>())).await.into_iter().collect::<Result<Vec<_>, _>>()
    });
    let fleet = bank().agent(banker(wallet)).agent(banker(till)).agent(Agent::model("chat", Replaced));
    let replies = ModelStub::steps(["one", "two", "three", "four"].map(ModelResponse::text));
    sim(fleet)
        .node("a", ["till"])
        .node("b", ["wallet"])
        .model("chat", replies)
        .task(SimTask::new("till", ()).result([1, 21, 321]))
        .task(SimTask::new("wallet", 5000).session("ann").count(3))
        .task(SimTask::new("chat", "hello").session("ann").count(4))
}

/// A quick job on the minute, and a slow one that is due more often than it can run.
fn schedules() -> Sim {
    let worker = Agent::handler("worker", async |cx: Context, seconds: u32| cx.sleep(seconds * SECOND).await);
    let quick = Schedule::cron("quick", "* * * * *", "Europe/Berlin").task("worker", 1);
    let slow = Schedule::every("slow", 15 * SECOND).task("worker", 40);
    let outage = rhizo_sim::Fault::Crash { node: "a".into(), lasting: 25 * SECOND };
    let sim = sim(Fleet::new().agent(worker.replay_safe()).schedule(quick).schedule(slow)).node("a", ["worker"]);
    sim.schedules_for(150 * SECOND).fault(105 * SECOND, outage)
}

#[async_trait::async_trait]
impl HookTarget for Replaced {
    async fn run(&self, _: &Value, _: Option<HookedCall>) -> Result<HookAnswer, String> {
        unreachable!("a simulation calls its stand-in")
    }
}

/// Payments that a person confirms, with a hook for the requests and one for the outcomes.
fn notifications() -> Sim {
    let confirmed = Tool::new("bank.refund", "", async |_, input: Value| Ok(input)).replay_safe().confirm();
    let clerk = Agent::handler("clerk", async |cx: Context, order: u32| cx.call::<u32>("bank.refund", order).await);
    let hook = |on: HookEvent| {
        let id = String::from(on.as_str());
        Hook { label: id.clone(), id, on, operations: Vec::new(), target: Arc::new(Replaced) }
    };
    let hooks = vec![hook(HookEvent::Approval), hook(HookEvent::TaskEnded)];
    let fleet = assembly::with_hooks(Fleet::new().tool(confirmed).agent(banker(clerk)), hooks);
    (0..3).fold(sim(fleet), |sim, order| sim.task(SimTask::new("clerk", order).timeout(60 * SECOND)))
}

fn broken(sim: &Sim, seed: u64) -> Option<String> {
    sim.run(seed).unwrap().violation().map(|violation| violation.invariant.clone())
}

/// The workload passes its seeds, and breaks the named guarantee once each defect is planted.
#[track_caller]
fn holds_and_catches(sim: Sim, defects: &[(Defect, &str)]) {
    sim.check(0..std::env::var("RHIZO_TEST_SEEDS").map_or(30, |count| count.parse().unwrap()));
    for &(defect, invariant) in defects {
        plant(Some(defect));
        let seed = (0..60).find(|seed| broken(&sim, *seed).as_deref() == Some(invariant));
        plant(None);
        assert!(seed.is_some(), "{defect:?} did not break `{invariant}` in 60 seeds");
    }
}

#[test]
fn a_step_keeps_its_key_and_repeats_no_unsafe_call() {
    let defects =
        [(Defect::NewKeyForEachTry, "a step keeps its identity"), (Defect::RetryUnsafeStep, "G4 no blind replay")];
    holds_and_catches(steps(), &defects);
}

#[test]
fn timers_end_on_time_and_hold_no_slot() {
    holds_and_catches(timers(), &[(Defect::ForgetWaits, "timers end on time")]);
}

#[test]
fn signals_arrive_once_and_in_order_and_only_from_their_senders() {
    let once = "signals take effect once";
    let defects =
        [(Defect::RepeatSignal, once), (Defect::DropEarlySignal, once), (Defect::AnySignaller, "G3 authentic")];
    holds_and_catches(signals(), &defects);
}

#[test]
fn compensations_run_last_first_and_are_reported() {
    let run = "failed work is compensated";
    holds_and_catches(compensations(), &[(Defect::CompensateFirstFirst, run), (Defect::ForgetCompensations, run)]);
}

#[test]
fn keyed_sessions_take_turns_and_keep_their_state_and_conversation() {
    let defects = [
        Defect::IgnoreSessionTurns,
        Defect::ForgetSessionState,
        Defect::ShareSessionKeys,
        Defect::CutSharedConversation,
    ];
    holds_and_catches(
        keyed_sessions(),
        &defects.map(|defect| (defect, "keyed sessions take turns and keep their state")),
    );
}

#[test]
fn each_occurrence_of_a_schedule_runs_once_and_alone() {
    let defects = [Defect::ForgetMissedRuns, Defect::RepeatLastRun, Defect::OverlapRuns];
    holds_and_catches(schedules(), &defects.map(|defect| (defect, "each occurrence of a schedule runs once")));
}

#[test]
fn hooks_hear_of_each_request_and_each_ended_root() {
    holds_and_catches(notifications(), &[(Defect::ForgetNotifications, "hooks are told at least once")]);
}

#[test]
fn a_restore_leaves_no_durable_work_hanging() {
    for sim in [steps(), signals(), compensations(), schedules()] {
        let sim =
            sim.random_faults([FaultKind::Restore, FaultKind::Loss, FaultKind::Eviction]).fault_window(10 * SECOND);
        sim.check(0..20);
    }
}
