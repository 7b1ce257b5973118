//! Simulations written in Rust, as a user's own tests would be.

use std::{collections::BTreeSet, process::Command, time::Duration};

use rhizo::{
    Access, Agent, Context, Error, ErrorCode, Fleet, Outcome, Tool,
    model::{Api, HttpModel, ModelResponse, ToolCall},
    sim::{self, Fault, FaultKind, ModelStub, Sim, SimTask, ToolStub},
};
use serde_json::{Value, json};

const MS: Duration = Duration::from_millis(1);

/// A model, a script and a handler, with a tool.
fn mixed_fleet() -> Fleet {
    let script =
        "await sleep(Math.random() * 50); return Promise.race([mesh.delegate({to: 'payer', input: 1}), sleep(9000)])";
    let payer = Agent::handler("payer", async |cx: Context, n: u32| cx.call::<u32>("bank.pay", n).await);
    Fleet::new()
        .tool(Tool::new("bank.pay", "", async |_, n: u32| Ok(n)).confirm())
        .agent(Agent::model("lead", unreachable_model()))
        .agent(Agent::script("middle", script))
        .agent(payer.grant("bank", Access::Write).remote())
}

/// That fleet on two nodes.
fn mixed() -> Sim {
    sim::new(mixed_fleet())
        .node("a", ["lead"])
        .node("b", ["payer"])
        .model("lead", delegating_model())
        .task(SimTask::new("lead", "go").result("done"))
}

fn unreachable_model() -> HttpModel {
    HttpModel::new(Api::OpenaiChat, "http://127.0.0.1:1/v1", "never called").unwrap()
}

fn delegating_model() -> ModelStub {
    ModelStub::steps([
        ModelResponse::calls([ToolCall::new("mesh_delegate", json!({ "to": "middle" }))]),
        ModelResponse::text("done"),
    ])
}

fn hashes(seeds: impl Iterator<Item = u64>) -> Vec<String> {
    let sim = mixed();
    seeds.map(|seed| sim.run(seed).unwrap().trace_hash()).collect()
}

/// The test runs itself again in a second process, which only prints.
#[test]
fn two_hundred_seeds_replay_in_one_process_on_parallel_threads_and_in_another_process() {
    if std::env::var_os("RHIZO_PRINT_HASHES").is_some() {
        return println!("hashes: {}", hashes(0..200).concat());
    }
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args(["two_hundred_seeds_replay", "--nocapture"]).env("RHIZO_PRINT_HASHES", "1");
    let second_process = std::thread::spawn(move || again.output().unwrap());
    let first = hashes(0..200);
    assert_eq!(BTreeSet::from_iter(&first).len(), 200, "different seeds differ");
    let threads: Vec<_> = (0..4).map(|part| std::thread::spawn(move || hashes(part * 50..(part + 1) * 50))).collect();
    assert_eq!(first, threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect::<Vec<_>>());
    assert!(
        String::from_utf8(second_process.join().unwrap().stdout)
            .unwrap()
            .contains(&format!("hashes: {}\n", first.concat()))
    );
}

#[test]
fn a_sweep_draws_every_kind_of_fault_and_holds() {
    let sweep = mixed().upgrade(mixed_fleet()).sweep(0..200).unwrap();
    assert!(sweep.failures.is_empty(), "{}", sweep.failures[0]);
    // This fleet has no hook that could fail.
    let unasked =
        FaultKind::ALL.iter().copied().filter(|kind| kind.strikes_by_default() && *kind != FaultKind::FailingHook);
    assert_eq!(Vec::from_iter(sweep.faults.into_keys()), Vec::from_iter(unasked));
}

#[test]
fn power_cuts_fail_no_write_and_repeat_no_command() {
    let script = "for (let n = 0; n < 3; n++) {
                      await files.write({path: 'notes', text: `${Math.random()}`});
                      const {text} = await files.read({path: 'notes'});
                      await files.write({path: 'copy', text: text + Math.random()});
                      await shell.run({command: `echo ${text}`}).catch(() => {});
                  }";
    let agent = Agent::script("a", script).grant("files", Access::Write).grant("shell", Access::Write);
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("notes"), "").unwrap();
    let real = sim::new(Fleet::new().agent(agent))
        .workspace(folder.path())
        .random_faults([FaultKind::PowerCut])
        .task(SimTask::new("a", ()).outcomes([Outcome::Completed]));
    let stubbed = real.clone().tool("files.write", ToolStub::steps(vec![Ok(json!({})); 6]));
    for sim in [real, stubbed] {
        let loses =
            |run: &sim::Run| run.timeline().lines().any(|line| line.contains("lost: ") && !line.ends_with(" 0"));
        let sweep = sim.sometimes("a cut loses a commit", loses).sweep(0..40).unwrap();
        assert!(sweep.failures.is_empty() && sweep.never.is_empty(), "{sweep}");
        assert!(sweep.faults[&FaultKind::PowerCut] > 20, "{sweep}");
    }
}

#[test]
fn a_failures_headline_tells_of_the_run_that_its_timeline_shows() {
    let retrying = Agent::script("a", "while (await bank.pay(1).then(() => false, () => true));");
    let sim = sim::new(Fleet::new().agent(retrying.grant("bank", Access::Write)))
        .tool("bank.pay", ToolStub::steps([Ok(json!("paid"))]))
        .random_faults([FaultKind::FailingTool])
        .task(SimTask::new("a", ()))
        .invariant("paid once", |run| match run.effects("bank.pay").len() {
            0 | 1 => Ok(()),
            times => Err(format!("{times} times")),
        });
    let seed = (0..200).find(|seed| sim.run(*seed).unwrap().effects("bank.pay").len() > 2).unwrap();
    let report = sim.sweep(seed..seed + 1).unwrap().failures[0].to_string();
    assert!(report.starts_with(&format!("Seed {seed} broke \"paid once\": 2 times")), "{report}");
}

fn violation(sim: Sim) -> String {
    sim.random_faults([])
        .sweep(0..1)
        .unwrap()
        .failures
        .first()
        .map(|failure| failure.violation.to_string())
        .unwrap_or_default()
}

#[test]
fn a_stub_that_is_not_played_exactly_fails_the_test() {
    let (answer, paid) = (|| ModelResponse::text("done"), || Ok(json!(1)));
    assert!(
        violation(mixed().model("lead", ModelStub::steps([answer(), answer()])))
            .ends_with("step 2 of the model of `lead` was never used")
    );
    assert!(violation(mixed().model("lead", ModelStub::steps([]))).contains("asked again after the last"));
    assert!(
        violation(mixed().tool("bank.pay", ToolStub::steps([paid(), paid()])))
            .ends_with("has 2 steps, and was called 1 times")
    );
    assert_eq!(violation(mixed().tool("bank.pay", ToolStub::steps([paid()]))), "");
}

#[test]
fn a_panic_a_wrong_result_and_a_task_that_never_ends_each_fail_the_test() {
    let alone = |agent: Agent| sim::new(Fleet::new().agent(agent)).task(SimTask::new("a", ()).result(1));
    let panicking = Agent::handler("a", async |_, (): ()| -> Result<(), Error> { panic!("my own assertion") });
    assert_eq!(violation(alone(panicking)), "no panics: `a` panicked: my own assertion");
    assert_eq!(
        violation(alone(Agent::script("a", "2"))),
        "tasks end as expected: the task for `a` gave 2 instead of 1"
    );
    let naps = || Agent::script("a", "for (let nap = 0; nap < 200; nap++) await sleep(30e3); return 1");
    assert!(violation(alone(naps())).starts_with("liveness: "));
    assert_eq!(violation(alone(naps()).settle(MS * 3 * 3_600_000)), "");
    assert_eq!(violation(alone(Agent::script("a", "await sleep(2 * 3600e3); return 1"))), "");
    assert_eq!(violation(alone(Agent::script("a", "1")).invariant("mine", |_| panic!("asserted"))), "mine: asserted");
}

#[test]
fn a_failure_is_shrunk_to_the_fault_that_matters() {
    let retrying = Agent::handler("a", async |cx: Context, (): ()| {
        while cx.call::<Value>("bank.pay", 1).await.is_err() {}
        Ok(())
    });
    let sim = sim::new(Fleet::new().agent(retrying.grant("bank", Access::Write).replay_safe()))
        .tool("bank.pay", ToolStub::steps([Ok(json!("paid"))]))
        .task(SimTask::new("a", ()))
        .invariant(
            "paid once",
            |run| if run.effects("bank.pay").len() > 1 { Err("paid twice".into()) } else { Ok(()) },
        );
    let mut noisiest = sim.sweep(0..100).unwrap().failures;
    noisiest.sort_by_key(|failure| std::cmp::Reverse(failure.faults));
    // A fault strikes the commit of its number, so in some seeds those that add commits before it have to stay.
    let mut shrunk = noisiest.iter().take(5).map(|it| sim.sweep(it.seed..it.seed + 1).unwrap().failures.remove(0));
    let failure = shrunk.find(|failure| failure.shrunk_faults().len() == 1).expect("none was shrunk to one fault");
    let seed = failure.seed;
    assert!(failure.faults > 4, "{failure}");
    assert_eq!(sim.run(failure.seed).unwrap().violation(), Some(&failure.violation));
    let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| sim.check(seed..seed + 1))).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&failure.to_string()));
}

/// One task from node `a` to node `b`, where it takes 100 ms, under only these faults.
fn across(faults: impl IntoIterator<Item = (u32, Fault)>) -> (Outcome, Option<ErrorCode>, Option<bool>) {
    let lead = Agent::handler("lead", async |cx: Context, (): ()| {
        tokio::time::sleep(MS).await;
        let report = cx.delegate("worker", ()).timeout(MS * 60_000).start().await?.wait().await?;
        Ok((
            report.outcome,
            report.error.as_ref().map(|error| error.code),
            report.error.and_then(|error| error.may_have_run),
        ))
    });
    let fleet = Fleet::new().agent(lead.replay_safe()).agent(Agent::script("worker", "await sleep(100)").remote());
    let sim =
        sim::new(fleet).node("a", ["lead"]).node("b", ["worker"]).random_faults([]).task(SimTask::new("lead", ()));
    let run = faults.into_iter().fold(sim, |sim, (at, fault)| sim.fault(MS * at, fault)).run(0).unwrap();
    assert!(run.violation().is_none(), "{:?}\n{}", run.violation(), run.timeline());
    serde_json::from_value(run.tasks()[0].clone().unwrap().result).unwrap()
}

#[test]
fn mail_between_nodes_is_sent_again_until_it_is_acknowledged_or_expires() {
    let cut = |from: &str, to: &str, seconds: u32| Fault::Partition {
        from: from.into(),
        to: to.into(),
        lasting: MS * 1000 * seconds,
    };
    let completed = (Outcome::Completed, None, None);
    assert_eq!(across([(0, Fault::Next(FaultKind::Loss)), (0, Fault::Next(FaultKind::Duplication))]), completed);
    assert_eq!(across([(0, cut("a", "b", 20))]), completed);
    assert_eq!(across([(0, Fault::Crash { node: "b".into(), lasting: MS * 20_000 })]), completed);
    assert_eq!(across([(50, Fault::Crash { node: "a".into(), lasting: MS * 20_000 })]), completed);
    assert_eq!(across([(0, cut("a", "b", 100))]), (Outcome::Undeliverable, Some(ErrorCode::Undeliverable), Some(true)));
    assert_eq!(across([(50, cut("b", "a", 100))]), (Outcome::Failed, Some(ErrorCode::DeadlineExceeded), Some(true)));
}

#[test]
fn a_task_to_a_member_that_leaves_ends_as_undeliverable() {
    let gone = (Outcome::Undeliverable, Some(ErrorCode::Undeliverable), Some(true));
    assert_eq!(across([(50, Fault::RemoveAgent { agent: "worker".into() })]), gone);
    assert_eq!(across([(50, Fault::RevokeNode { node: "b".into() })]), gone);
    assert_eq!(across([(50, Fault::JoinNode)]).0, Outcome::Completed);
}

#[test]
fn a_name_on_two_nodes_needs_its_node_and_a_local_one_wins() {
    let asks = "const tried = (to) => mesh.delegate({to}).catch((error) => error.message);
                return [await tried('twin'), await tried('twin@c')]";
    let fleet = Fleet::new()
        .agent(Agent::script("far", asks))
        .agent(Agent::script("near", asks))
        .agent(Agent::script("twin", "task.from").remote());
    let placed = sim::new(fleet).node("a", ["far"]).node("b", ["near", "twin"]).node("c", ["twin"]).random_faults([]);
    let far = SimTask::new("far", ()).result(json!(["`twin` is on several nodes; use one of twin@b, twin@c", "far@a"]));
    placed.task(far).task(SimTask::new("near", ()).result(json!(["near", "near@b"]))).check(0..1);
}

#[test]
fn files_are_written_to_memory_only() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("real"), "old").unwrap();
    let script = "await files.edit({path: 'real', old: 'old', new: 'new'}); await files.write({path: 'sub/made', text: 'new'});
                  return [(await files.grep({pattern: 'new'})).matches.length, (await files.glob({pattern: '**'})).paths,
                          (await files.list()).entries.map((entry) => entry.kind), (await files.list({path: 'sub'})).entries[0].size]";
    let task = SimTask::new("a", ()).result(json!([2, ["real", "sub/made"], ["file", "folder"], 3]));
    sim::new(Fleet::new().agent(Agent::script("a", script).grant("files", Access::Write)))
        .workspace(folder.path())
        .task(task)
        .check(0..10);
    assert_eq!(
        (std::fs::read_dir(folder.path()).unwrap().count(), std::fs::read(folder.path().join("real")).unwrap()),
        (1, b"old".into())
    );
}

#[tokio::test]
async fn a_sweep_also_runs_from_an_async_test() {
    mixed().check(0..2);
}

#[test]
fn a_script_that_polls_with_no_delay_lets_time_pass() {
    let script = "let done; setTimeout(() => done = true, 50); while (!done) await sleep(0); return 1";
    sim::new(Fleet::new().agent(Agent::script("a", script))).task(SimTask::new("a", ()).result(1)).check(0..2);
}

#[test]
fn a_scripted_fault_that_finds_nothing_to_strike_fails_the_test() {
    let late = mixed().fault(MS * 9_000, Fault::Next(FaultKind::FailingTool));
    let report = late.sweep(0..1).unwrap().failures[0].to_string();
    assert!(report.contains("\"scripted faults strike\": the scripted `failing_tool`"), "{report}");
    assert!(report.contains("No fault has struck."), "{report}");
}

#[test]
fn a_step_that_refuses_leaves_no_effect() {
    let script = "for (;;) try { return await bank.pay({}) } catch (error) { if (error.may_have_run) throw error }";
    let steps = ToolStub::steps([Err(Error::failed("busy").ran(false)), Ok(json!(1))]);
    sim::new(Fleet::new().agent(Agent::script("a", script).grant("bank", Access::Write)))
        .tool("bank.pay", steps)
        .task(SimTask::new("a", ()).result(1))
        .invariant("paid once", |run| if run.effects("bank.pay").len() > 1 { Err("twice".into()) } else { Ok(()) })
        .check(0..20);
}

#[test]
fn a_spawn_that_a_crash_hides_is_no_breach_of_authority() {
    let lead = Agent::handler("lead", async |cx: Context, (): ()| {
        cx.call::<Value>("mesh.spawn", json!({ "name": "child", "template": "worker" })).await
    });
    let fleet = Fleet::new()
        .agent(lead)
        .agent(Agent::script("worker", "mesh.members()"))
        .agent(Agent::script("later", "await sleep(20000); return mesh.delegate({to: 'child'}).catch(() => null)"));
    sim::new(fleet)
        .random_faults([FaultKind::CrashAfterCommit])
        .task(SimTask::new("lead", ()))
        .task(SimTask::new("later", ()))
        .check(0..100);
}
