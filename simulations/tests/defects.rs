//! The checkers can fail: each defect that is planted in the runtime is caught, under its own guarantee.

#![allow(clippy::unwrap_used)]

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use rhizo_actors::{
    Agent, CallContext, Context, Fleet, Tool,
    ports::{Model, ModelError, ModelRequest, ModelResponse, ToolCall},
};
use rhizo_ledger::defects::{Defect, plant};
use rhizo_schemas::{
    ErrorCode,
    fleet::{Access, Limits, Price, Workspace},
};
use rhizo_sim::{Adapters, Fault, FaultKind, ModelStub, Sim, SimTask, ToolStub};
use serde_json::{Value, json};

/// Has no expectation of its own, so only the built-in checkers can object.
fn workload(pay: Tool) -> Sim {
    let lead = Agent::handler("lead", async |cx: Context, (): ()| {
        let _ = cx.call::<Value>("mesh.spawn", json!({ "name": "child", "template": "local-payer" })).await;
        let _ = cx.delegate("child", 0).result::<u32>().await;
        // With the child's, that is two more than the limit allows.
        join_all((1..=7).map(|n| cx.delegate(if n < 4 { "payer" } else { "local-payer" }, n).result::<u32>())).await;
        Ok(())
    });
    let payer = |name| {
        let handler = Agent::handler(name, async |cx: Context, n: u32| cx.call::<u32>("bank.pay", n).await);
        handler.grant("bank", Access::Write).replay_safe().remote()
    };
    let fleet = Fleet::new()
        .tool(pay)
        .agent(lead.replay_safe())
        .agent(payer("payer"))
        .agent(payer("local-payer"))
        .limits(|limits| limits.tasks = 6);
    rhizo_sim::new(fleet, |_| Adapters::default())
        .node("a", ["lead"])
        .node("b", ["payer"])
        .task(SimTask::new("lead", ()).timeout(Duration::from_secs(8 * 60 * 60)))
}

struct Replaced;

#[async_trait::async_trait]
impl Model for Replaced {
    async fn respond(&self, _: &ModelRequest) -> Result<ModelResponse, ModelError> {
        unreachable!("a simulation calls the stub")
    }
}

/// Fifty model agents that all want three requests at once, which is more than the limits allow.
fn spenders(limit: impl FnOnce(&mut Limits)) -> Sim {
    let names = || (0..50).map(|number| format!("m{number}"));
    let lead = Agent::handler("lead", move |cx: Context, (): ()| async move {
        let results = join_all(names().map(|name| cx.delegate(name, "go").result::<String>())).await;
        Ok(results.iter().filter(|result| result.is_ok()).count())
    });
    let model = |name| Agent::model(name, Replaced).price(Price::new(3.0, 15.0)).max_output_tokens(1000).remote();
    let fleet = names().map(model).fold(Fleet::new().agent(lead.replay_safe()), Fleet::agent).limits(limit);
    let look = || ModelResponse::calls([ToolCall::new("mesh_cancel", json!({ "task": "none" }))]);
    let faults =
        [FaultKind::Crash, FaultKind::CrashAfterCommit, FaultKind::Panic, FaultKind::Model429, FaultKind::CutStream];
    let sim = rhizo_sim::new(fleet, |_| Adapters::default()).random_faults(faults).task(SimTask::new("lead", ()));
    names().fold(sim, |sim, name| sim.model(name, ModelStub::steps([look(), look(), ModelResponse::text("done")])))
}

/// The same agents, with no limit in their way, under long outages, refusals in streams and crashes.
fn night(faults: impl IntoIterator<Item = FaultKind>) -> Sim {
    let outage = Fault::ModelOutage { lasting: Duration::from_secs(600) };
    spenders(|limits| limits.cost_usd = Some(10.0))
        .fault(Duration::from_millis(150), outage)
        .fault_window(Duration::from_secs(600))
        .random_faults(faults)
}

const OF_A_NIGHT: [FaultKind; 5] = [
    FaultKind::ModelOutage,
    FaultKind::StreamRefusal,
    FaultKind::Model429,
    FaultKind::Crash,
    FaultKind::CrashAfterCommit,
];

/// A model that starts three background processes, one of them outside the sandbox, and asks a question while they run.
fn builds() -> Sim {
    let run =
        |escape: Value| ToolCall::new("shell_run", json!({ "command": "make", "background": true, "escape": escape }));
    let turns = [
        ModelResponse::calls([run(json!(null)), run(json!(null)), run(json!({ "justification": "to fetch" }))]),
        ModelResponse::calls([ToolCall::new("user_ask", json!({ "question": "Go on?" }))]),
        ModelResponse::text("done"),
    ];
    model_with_a_shell(ModelStub::steps(turns))
        .tool("shell.run", ToolStub::steps(vec![Ok(json!({ "exit_code": 1, "stdout": "failed" })); 3]))
}

fn model_with_a_shell(model: ModelStub) -> Sim {
    let fleet = Fleet::new().agent(Agent::model("a", Replaced).grant("shell", Access::Write));
    rhizo_sim::new(fleet, |_| Adapters::default()).model("a", model).task(SimTask::new("a", "work"))
}

/// The same, with all of them on two other nodes.
fn far_spenders() -> Sim {
    let names = |node| (0..50).filter(move |number| number % 2 == node).map(|number| format!("m{number}"));
    spenders(|limits| limits.tokens = 60_000).node("a", ["lead"]).node("b", names(0)).node("c", names(1))
}

/// Coders in worktrees, of whom some run out of time, a reviewer in each one's, and a last coder in their merge.
fn coders() -> Sim {
    let lead = Agent::handler("lead", async |cx: Context, (): ()| {
        let reviewed = async |seconds: u64| {
            let coding = cx.delegate("coder", seconds).timeout(Duration::from_secs(8)).start().await?;
            coding.wait().await?;
            cx.delegate("reviewer", ()).workspace_of(coding.id()).result::<()>().await?;
            Ok::<_, rhizo_schemas::Error>(coding.id())
        };
        let tasks: Vec<_> = join_all([1, 2, 20, 30].map(reviewed)).await.into_iter().flatten().collect();
        let merged: Value = cx.call("mesh.merge", json!({ "tasks": tasks })).await?;
        cx.call::<Value>("mesh.delegate", json!({ "to": "coder", "input": 1, "workspace": merged["workspace"] })).await
    });
    let coder = Agent::handler("coder", async |_, seconds: u64| {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        Ok(())
    });
    let fleet = Fleet::new()
        .agent(lead.replay_safe())
        .agent(coder.workspace(Workspace::Worktree))
        .agent(Agent::handler("reviewer", async |_, (): ()| Ok(())));
    rhizo_sim::new(fleet, |_| Adapters::default()).task(SimTask::new("lead", ()))
}

/// Payments on three nodes that go on for a while, so that a backup and its restore fall among them.
fn restored(faults: impl IntoIterator<Item = FaultKind>) -> Sim {
    let lead = |name| {
        let handler = Agent::handler(name, async |cx: Context, first: u32| {
            for n in first..first + 4 {
                let _ = cx.delegate("payer", n).result::<u32>().await;
            }
            Ok(())
        });
        handler.replay_safe()
    };
    let payer = Agent::handler("payer", async |cx: Context, n: u32| {
        tokio::time::sleep(Duration::from_millis(700)).await;
        cx.call::<u32>("bank.pay", n).await
    });
    let fleet = Fleet::new().tool(pay()).agent(lead("lead")).agent(lead("far-lead"));
    let sim =
        rhizo_sim::new(fleet.agent(payer.grant("bank", Access::Write).replay_safe().remote()), |_| Adapters::default());
    let sim = sim.node("a", ["lead"]).node("b", ["payer"]).node("c", ["far-lead"]).random_faults(faults);
    let task = |n: u32| {
        SimTask::new(if n.is_multiple_of(2) { "lead" } else { "far-lead" }, 10 * n).at(Duration::from_millis(900) * n)
    };
    (0..8).map(task).fold(sim, Sim::task).invariant("nothing is paid twice", |run| {
        let paid: Vec<_> = run.effects("bank.pay").into_iter().map(|effect| effect.input.to_string()).collect();
        if BTreeSet::from_iter(&paid).len() == paid.len() { Ok(()) } else { Err(format!("{paid:?}")) }
    })
}

/// A handler whose payments rest on a read that changes, on a race, and on the order in which its calls end.
fn traders() -> Sim {
    let quote = Tool::new("bank.quote", "", async |call: CallContext, _: u32| Ok(call.deadline().millis() % 100_000));
    let trader = Agent::handler("trader", async |cx: Context, (): ()| {
        let racing = async {
            let winner = tokio::select! {
                biased;
                quote = cx.call::<u32>("bank.quote", 0) => quote,
                slept = cx.delegate("sleeper", 8).result::<u32>() => slept,
            };
            cx.call::<u32>("bank.pay", winner.unwrap_or(0)).await
        };
        let summing = async {
            let mut quotes: FuturesUnordered<_> = (1..5).map(|n| cx.call::<u32>("bank.quote", n)).collect();
            let mut total = 0;
            while let Some(quote) = quotes.next().await {
                total += quote.unwrap_or(1);
                let _ = cx.call::<u32>("bank.pay", total).await;
            }
        };
        let sleeping = async {
            tokio::time::sleep(Duration::from_secs(2)).await;
            cx.call::<u32>("bank.pay", 1_000_001).await
        };
        let waiting = async {
            let _ = cx.delegate("sleeper", 1500).result::<u32>().await;
            tokio::time::sleep(Duration::from_secs(1)).await;
            cx.call::<u32>("bank.pay", 1_000_002).await
        };
        let _ = futures_util::future::join4(racing, summing, sleeping, waiting).await;
        Ok(())
    });
    let sleeper = Agent::handler("sleeper", async |_, millis: u32| {
        tokio::time::sleep(Duration::from_millis(millis.into())).await;
        Ok(millis)
    });
    let fleet = Fleet::new()
        .tool(pay())
        .tool(quote.read_only().replay_safe().timeout(Duration::from_secs(60)))
        .agent(trader.grant("bank", Access::Write).replay_safe())
        .agent(sleeper.replay_safe());
    rhizo_sim::new(fleet, |_| Adapters::default()).task(SimTask::new("trader", ()).count(3))
}

/// A handler that pays another amount each time that it starts. Its own timer hides that it waits for nothing else.
fn fickle() -> Sim {
    let starts = AtomicU32::new(0);
    let payer = Agent::handler("payer", move |cx: Context, (): ()| {
        let amount = starts.fetch_add(1, Ordering::Relaxed);
        async move {
            let _ = tokio::time::timeout(Duration::from_secs(3600), cx.call::<u32>("bank.pay", amount)).await;
            tokio::time::sleep(Duration::from_secs(5)).await;
            Ok(())
        }
    });
    let fleet = Fleet::new().tool(pay()).agent(payer.grant("bank", Access::Write).replay_safe());
    rhizo_sim::new(fleet, |_| Adapters::default()).task(SimTask::new("payer", ()))
}

fn has_diverged(run: &rhizo_sim::Run) -> bool {
    run.tasks().iter().flatten().flat_map(|report| &report.error).any(|error| error.code == ErrorCode::ReplayDiverged)
}

/// One task with two effects.
fn payments() -> Sim {
    let payer = Agent::handler("payer", async |cx: Context, (): ()| {
        cx.call::<u32>("bank.pay", 1).await?;
        cx.call::<u32>("bank.pay", 2).await
    });
    let fleet = Fleet::new().tool(pay()).agent(payer.grant("bank", Access::Write).replay_safe());
    rhizo_sim::new(fleet, |_| Adapters::default()).task(SimTask::new("payer", ()))
}

fn pay() -> Tool {
    Tool::new("bank.pay", "", async |_, n: u32| Ok(n))
}

/// A model that makes five payments, one in each turn.
fn paying_model() -> Sim {
    let payments =
        (0..5).map(|n| ModelResponse::calls([ToolCall::new("shell_run", json!({ "command": format!("pay {n}") }))]));
    model_with_a_shell(ModelStub::steps(payments.chain([ModelResponse::text("done")])))
}

/// A limit keeps some stubs from their last steps, which is no fault here.
fn broken(sim: &Sim, seed: u64) -> Option<String> {
    let invariant = sim.run(seed).unwrap().violation().map(|violation| violation.invariant.clone());
    invariant.filter(|invariant| invariant != "stubs are played as written")
}

#[track_caller]
fn is_caught(defect: Defect, invariant: &str) {
    let sim = match defect {
        Defect::RecordOverEarlierCall => payments(),
        Defect::PendingCountsAsAllowed => workload(pay().confirm()),
        Defect::BorrowedPermission => workload(pay().confirm()).random_faults([FaultKind::BorrowedRoot]),
        Defect::ForgetLostProcesses => builds(),
        Defect::IgnoreReservations => spenders(|limits| limits.tokens = 40_000),
        Defect::ForgiveCutRequests => spenders(|_| {}),
        Defect::ChargeRefusals | Defect::BackOffAlone => night([FaultKind::StreamRefusal]),
        Defect::ForgetRetries => night([FaultKind::Crash]),
        Defect::LendWithoutSettingAside => far_spenders(),
        Defect::ForgetLeases | Defect::MergeAnew => coders(),
        Defect::IgnoreRollback | Defect::RepeatNothing => restored([FaultKind::Restore]),
        Defect::RereadOnResume => traders(),
        Defect::IgnoreDivergence => fickle(),
        _ => workload(pay()),
    };
    is_caught_in(&sim, defect, invariant);
}

#[track_caller]
fn is_caught_in(sim: &Sim, defect: Defect, invariant: &str) {
    let broken = |seed| broken(sim, seed);
    plant(Some(defect));
    let seed = (0..100).find(|seed| broken(*seed).as_deref() == Some(invariant));
    plant(None);
    let seed = seed.unwrap_or_else(|| panic!("{defect:?} did not break {invariant} in 100 seeds"));
    println!("{defect:?} is caught by seed {seed}");
    assert_eq!(broken(seed), None, "the seed must pass without the defect");
}

#[test]
fn acknowledging_before_the_commit() {
    is_caught(Defect::AcknowledgeBeforeCommit, "G1 durable");
}

#[test]
fn no_deduplication() {
    is_caught(Defect::NoDeduplication, "G2 once");
}

#[test]
fn forgetting_the_id_of_pruned_mail() {
    let seconds = Duration::from_secs;
    // No acknowledgement gets back, so the tasks are sent again after they were done and pruned.
    let sim = workload(pay())
        .random_faults([])
        .fault(seconds(0), Fault::Partition { from: "b".into(), to: "a".into(), lasting: seconds(5) })
        .fault(seconds(1), Fault::Prune { node: "b".into() });
    assert_eq!(broken(&sim, 0), None);
    plant(Some(Defect::ForgetPrunedMail));
    assert_eq!(broken(&sim, 0).as_deref(), Some("G2 once"));
}

#[test]
fn taking_forgotten_mail_for_new_once_the_clock_is_corrected() {
    let millis = Duration::from_millis;
    let days = |days: i64| Fault::ClockSkew { node: "b".into(), by_ms: days * 24 * 60 * 60 * 1000 };
    let sim = workload(pay())
        .random_faults([])
        .fault(millis(0), Fault::Partition { from: "b".into(), to: "a".into(), lasting: millis(5000) })
        .fault(millis(1000), days(3))
        .fault(millis(1100), Fault::Prune { node: "b".into() })
        .fault(millis(1200), days(-3));
    assert_eq!(broken(&sim, 0), None);
    plant(Some(Defect::TrustCorrectedClock));
    assert_eq!(broken(&sim, 0).as_deref(), Some("G2 once"));
}

#[test]
fn reading_again_for_a_resumed_handler() {
    is_caught(Defect::RereadOnResume, "handlers resume as they ran");
}

#[test]
fn letting_a_resumed_handler_have_a_different_effect() {
    is_caught(Defect::IgnoreDivergence, "handlers resume as they ran");
}

#[test]
fn a_handler_with_concurrent_calls_never_diverges_and_a_fickle_one_does() {
    let never = |run: &rhizo_sim::Run| if has_diverged(run) { Err("it diverged".to_owned()) } else { Ok(()) };
    traders().invariant("no handler diverges", never).check(0..100);

    let crash = Fault::Crash { node: "local".into(), lasting: Duration::from_secs(1) };
    let run = fickle().node("local", ["payer"]).random_faults([]).fault(Duration::from_secs(1), crash).run(0).unwrap();
    assert!(has_diverged(&run) && run.effects("bank.pay").len() == 1, "{}", run.timeline());
}

#[test]
fn no_check_of_a_replys_sender() {
    is_caught(Defect::AnyReplier, "G3 authentic");
}

#[test]
fn reissuing_an_unsafe_call() {
    is_caught(Defect::ReissueUnsafeCall, "G4 no blind replay");
}

#[test]
fn acting_before_the_sync_which_only_a_power_cut_shows() {
    // Payments take time. Background commands start in the instant of the next sync.
    for sim in [paying_model(), builds()] {
        is_caught_in(&sim.clone().random_faults([FaultKind::PowerCut]), Defect::ActBeforeSync, "G4 no blind replay");
        let kills = [FaultKind::Crash, FaultKind::CrashBeforeCommit, FaultKind::CrashAfterCommit];
        plant(Some(Defect::ActBeforeSync));
        sim.random_faults(kills).check(0..40);
    }
}

#[test]
fn a_permission_that_another_node_borrows() {
    is_caught(Defect::BorrowedPermission, "confirmed");
}

#[test]
fn without_that_defect_no_seed_borrows_one() {
    let faults = FaultKind::ALL.iter().copied().filter(|kind| *kind != FaultKind::Restore);
    let sim = workload(pay().confirm()).random_faults(faults);
    assert_eq!((0..50).find_map(|seed| Some((seed, broken(&sim, seed)?))), None);
}

#[test]
fn recording_a_call_over_an_earlier_one() {
    is_caught(Defect::RecordOverEarlierCall, "a recording has every effect");
}

#[test]
fn no_limit_on_tasks() {
    is_caught(Defect::NoTaskLimit, "G5 bounded");
}

#[test]
fn a_child_that_keeps_its_templates_grants() {
    is_caught(Defect::ChildKeepsGrants, "G6 least authority");
}

#[test]
fn an_outbox_that_never_sends_again() {
    is_caught(Defect::NoRetry, "liveness");
}

#[test]
fn taking_a_pending_approval_for_a_yes() {
    is_caught(Defect::PendingCountsAsAllowed, "confirmed");
}

#[test]
fn not_telling_a_session_of_its_lost_processes() {
    is_caught(Defect::ForgetLostProcesses, "processes");
}

#[test]
fn admitting_a_request_as_if_no_other_were_under_way() {
    is_caught(Defect::IgnoreReservations, "G5 bounded");
}

#[test]
fn not_charging_a_request_that_a_crash_cut_off() {
    is_caught(Defect::ForgiveCutRequests, "the books balance");
}

#[test]
fn sending_a_share_to_another_node_and_keeping_it_too() {
    is_caught(Defect::LendWithoutSettingAside, "G5 bounded");
}

#[test]
fn merging_anew_after_a_crash() {
    is_caught(Defect::MergeAnew, "a merge makes one workspace");
}

#[test]
fn not_releasing_a_workspace_after_a_crash() {
    is_caught(Defect::ForgetLeases, "workspaces are released");
}

#[test]
fn going_on_from_a_backup_as_after_a_crash() {
    is_caught(Defect::IgnoreRollback, "a restore repeats nothing");
}

#[test]
fn repeating_nothing_for_a_restored_node() {
    is_caught(Defect::RepeatNothing, "liveness");
}

#[test]
fn restores_repeat_nothing_and_leave_nothing_hanging_among_all_other_faults() {
    use FaultKind::{JoinNode, Loss, Prune, RemoveAgent, Restore, RevokeNode};
    restored([Restore]).check(0..20);
    restored([Restore, RevokeNode, JoinNode, RemoveAgent, Prune, Loss]).check(0..40);
    restored(FaultKind::ALL.iter().copied().filter(|kind| *kind != FaultKind::BorrowedRoot)).check(0..40);
}

#[test]
fn agents_on_other_nodes_spend_only_their_shares_and_the_root_is_charged() {
    let sim = far_spenders();
    (0..8).for_each(|seed| assert_eq!(broken(&sim, seed), None, "seed {seed}"));
    let calm = sim.random_faults([]).run(0).unwrap();
    let report = calm.tasks()[0].as_ref().unwrap();
    assert!((1..50).contains(&report.result.as_u64().unwrap()) && report.usage.output_tokens > 5_000, "{report:?}");
}

#[test]
fn fifty_agents_that_spend_at_once_pass_no_limit_and_the_books_balance() {
    let limits: [fn(&mut Limits); 3] =
        [|it| it.tokens = 80_000, |it| it.cost_usd = Some(0.75), |it| it.mesh.requests = Some(110)];
    for limit in limits {
        let sim = spenders(limit);
        (0..8).for_each(|seed| assert_eq!(broken(&sim, seed), None, "seed {seed}"));
        let calm = sim.random_faults([]).run(0).unwrap();
        let report = calm.tasks()[0].as_ref().unwrap();
        assert!(report.result.as_u64().unwrap() < 50 && report.usage.output_tokens > 30_000, "{report:?}");
    }
}

#[test]
fn charging_a_request_that_was_refused() {
    is_caught(Defect::ChargeRefusals, "the books balance");
}

#[test]
fn asking_a_provider_that_has_told_another_session_to_wait() {
    is_caught(Defect::BackOffAlone, "providers are left alone");
}

#[test]
fn forgetting_a_wait_at_a_restart() {
    is_caught(Defect::ForgetRetries, "providers are left alone");
}

#[test]
fn fifty_agents_last_a_night_of_outages_refusals_and_crashes_and_are_charged_what_was_billed() {
    let sim = night(OF_A_NIGHT);
    let seeds = std::env::var("RHIZO_TEST_SEEDS").map_or(8, |count| count.parse().unwrap());
    let mut struck = Vec::new();
    for seed in 0..seeds {
        let run = sim.run(seed).unwrap();
        assert!(run.violation().is_none(), "seed {seed}: {:?}", run.violation());
        let report = run.tasks()[0].as_ref().unwrap();
        let has_crashed =
            run.faults().iter().any(|kind| [FaultKind::Crash, FaultKind::CrashAfterCommit].contains(kind));
        assert!(report.result == 50 && (has_crashed || !report.usage.estimated), "seed {seed}: {report:?}");
        struck.extend(run.faults());
    }
    assert!(OF_A_NIGHT.iter().all(|kind| struck.contains(kind)), "{struck:?}");
}

#[test]
fn an_outage_of_over_half_an_hour_fails_an_agent_unless_it_has_a_fallback() {
    let result = |agent: Agent| {
        let run = rhizo_sim::new(Fleet::new().agent(agent), |_| Adapters::default())
            .model("a", ModelStub::steps([ModelResponse::text("done")]))
            .fault(Duration::ZERO, Fault::ModelOutage { lasting: Duration::from_secs(32 * 60) })
            .random_faults([])
            .task(SimTask::new("a", "go"))
            .run(0);
        run.unwrap().tasks()[0].clone().unwrap()
    };
    let alone = || Agent::model("a", Replaced);
    assert!(result(alone()).error.unwrap().message.ends_with("would pass its `retry_for` of 30m"));
    assert_eq!(result(alone().retry_for(Duration::from_secs(3600))).result, "done");
    assert_eq!(result(alone().fallback(Replaced)).result, "done");
}

#[test]
fn without_a_defect_the_same_seeds_pass() {
    workload(pay()).check(0..100);
    workload(pay().confirm()).check(0..100);
    builds().check(0..150);
    coders().check(0..100);
}
