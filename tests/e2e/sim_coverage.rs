//! A simulation does not pass for having tested nothing: unknown names, rare effects, chance, stand-ins and fakes.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::{Duration, SystemTime},
};

use rhizo::{
    Access, Agent, Context, Error, Fleet, Outcome, Tool,
    model::{Model, ModelError, ModelRequest, ModelResponse, ToolCall},
    sim::{self, Fault, FaultKind, ModelStub, Sim, SimTask, ToolStub},
};
use serde_json::{Value, json};

use crate::support::Project;

const SECOND: Duration = Duration::from_secs(1);

fn echo() -> ToolStub {
    ToolStub::fake(|(), call| Ok(call.input.clone()))
}

/// The agent `a`, with the tool `bank.refund` and one task.
fn with_bank(agent: Agent) -> Sim {
    sim::new(Fleet::new().agent(agent.grant("bank", Access::Write)))
        .tool("bank.refund", echo())
        .task(SimTask::new("a", "go"))
}

fn refunding(input: impl Fn() -> Value + Send + Sync + 'static) -> Sim {
    let handler = move |cx: Context, _: String| {
        let input = input();
        async move { cx.call::<Value>("bank.refund", input).await }
    };
    with_bank(Agent::handler("a", handler))
}

fn first_failure(sim: Sim) -> String {
    sim.sweep(0..20).unwrap().failures.first().map(ToString::to_string).unwrap_or_default()
}

/// Calls a tool that does not exist, once in its life.
#[derive(Default)]
struct Confused(AtomicU32);

#[async_trait::async_trait]
impl Model for Confused {
    async fn respond(&self, _: &ModelRequest) -> Result<ModelResponse, ModelError> {
        Ok(match self.0.fetch_add(1, SeqCst) {
            0 => ModelResponse::calls([ToolCall::new("bank_refunds", "{}")]),
            _ => ModelResponse::text("done"),
        })
    }
}

fn modelled() -> Sim {
    with_bank(Agent::model("a", Confused::default()))
}

#[test]
fn a_slip_in_the_name_of_a_tool_an_agent_or_a_state_is_named() {
    let misspelt = refunding(|| json!(1))
        .invariant("once", |run| if run.effects("bank.refunds").len() > 1 { Err("twice".into()) } else { Ok(()) });
    assert!(first_failure(misspelt).contains("there is no tool `bank.refunds`; did you mean `bank.refund`"));

    let calling = |tool, input: Value| {
        let steps = [ModelResponse::calls([ToolCall::new(tool, input)]), ModelResponse::text("done")];
        first_failure(modelled().model("a", ModelStub::steps(steps)))
    };
    assert!(calling("bank_refunds", json!({})).contains("there is no tool `bank_refunds`; did you mean `bank_refund`"));
    assert!(calling("mesh_delegate", json!({ "to": "payr", "input": 1 })).contains("no agent is named `payr`"));
    assert_eq!(calling("bank_refund", json!({})), "");

    let stateless = refunding(|| json!(1)).tool("bank.refund", ToolStub::fake(|_: &mut String, _| Ok(json!(1))));
    assert!(stateless.sweep(0..1).unwrap_err().message.contains("no state of type `alloc::string::String`"));
}

#[test]
fn a_model_may_be_a_closure_or_the_users_own_which_is_new_in_each_run() {
    let closure = ModelStub::function(|request| ModelResponse::text(format!("{} tools", request.tools.len().min(1))));
    assert_eq!(
        modelled().model("a", closure).random_faults([]).run(0).unwrap().tasks()[0].as_ref().unwrap().result,
        "1 tools"
    );

    let own = modelled().model("a", ModelStub::model(Confused::default)).random_faults([]);
    own.check(0..8);
    assert!(own.run(5).unwrap().timeline().contains("a: bank_refunds null is refused: UnknownOperation"));
}

#[test]
fn the_summary_says_how_rarely_a_payment_is_reached_and_one_that_must_be_fails_the_sweep() {
    let flow = Agent::handler("a", async |cx: Context, _: String| {
        if cx.random().await? % 10 == 0 {
            cx.call::<Value>("bank.refund", 1).await?;
        }
        Ok(())
    });
    let sim = with_bank(flow.replay_safe())
        .tool("bank.reverse", echo())
        .invariant("once", |run| if run.effects("bank.refund").len() > 1 { Err("twice".into()) } else { Ok(()) })
        .sometimes("a refund is paid", |run| !run.effects("bank.refund").is_empty());
    let sweep = sim.sweep(0..100).unwrap();
    let reached = sweep.effects["bank.refund"];
    assert!(sweep.passed() && (1..25).contains(&reached), "{sweep}");
    assert_eq!((sweep.expectations["once"], sweep.outcomes.values().sum::<u64>()), (reached, 100));
    let words = sweep.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        words.contains(&format!("effect bank.refund in {reached} of 100, RARELY effect bank.reverse NEVER")),
        "{sweep}"
    );

    let wanting = sim.sometimes("a refund is reversed", |run| !run.effects("bank.reverse").is_empty());
    assert_eq!(wanting.sweep(0..100).unwrap().never, ["a refund is reversed"]);
    let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| wanting.check(0..100))).unwrap_err();
    assert!(panic.downcast_ref::<String>().unwrap().ends_with("none of 100 seeds reached \"a refund is reversed\""));
}

#[test]
fn the_real_clock_chance_a_hash_maps_order_and_state_that_leaks_are_reported_at_their_first_step() {
    let leaking = Arc::new(AtomicU32::new(0));
    for sim in [
        refunding(|| json!(SystemTime::now())),
        refunding(|| json!(getrandom::u64().unwrap())),
        refunding(|| json!(HashSet::<u32>::from_iter(0..12))),
        refunding(move || json!(leaking.fetch_add(1, SeqCst))),
    ] {
        let report = first_failure(sim);
        assert!(
            report.contains("\"a seed gives one run\": run twice, it first differs at\n    bank.refund "),
            "{report}"
        );
    }
}

#[test]
fn a_stuck_run_names_each_open_task_and_what_it_waits_for() {
    let lead = Agent::handler("a", async |cx: Context, _: String| cx.delegate("b", ()).await);
    let waiter = Agent::handler("b", async |cx: Context, (): ()| cx.receive::<()>("paid").await);
    let report = first_failure(sim::new(Fleet::new().agent(lead).agent(waiter)).task(SimTask::new("a", "go")));
    assert!(report.contains("of `a` on local waits for a reply from b\n"), "{report}");
    assert!(report.contains("of `b` on local waits for the signal `paid`\n"), "{report}");
}

#[test]
fn faults_strike_on_every_day_of_a_long_run_and_a_loop_of_short_sleeps_is_stuck() {
    let days =
        Agent::script("a", "for (let day = 0; day < 3; day++) { await sleep(86_000_000); await bank.refund(day) }");
    let fleet =
        Fleet::new().agent(days.grant("bank", Access::Write)).limits(|limits| limits.timeout = 400_000 * SECOND);
    let mut sim = sim::new(fleet).tool("bank.refund", echo()).task(SimTask::new("a", ()));
    for day in 0..3 {
        let is_struck = move |line: &str| line.contains(&format!("bank.refund {day} has an unknown outcome"));
        sim = sim.sometimes(format!("a crash on day {day}"), move |run| run.timeline().lines().any(is_struck));
    }
    sim.check(0..150);
    let polling = with_bank(Agent::script("a", "for (;;) await sleep(30_000)"));
    assert!(first_failure(polling).contains("\"liveness\""));
}

#[test]
fn a_timeline_shows_a_call_that_was_denied_and_one_that_a_crash_left_unknown() {
    let slow = Tool::new("bank.wire", "", async |_, (): ()| {
        tokio::time::sleep(SECOND).await;
        Ok::<_, Error>(())
    });
    let script = "await safe.open(1).catch(() => {}); await bank.wire(null).catch(() => {})";
    let timeline = sim::new(Fleet::new().tool(slow).agent(Agent::script("a", script).grant("bank", Access::Write)))
        .tool("safe.open", echo())
        .task(SimTask::new("a", ()))
        .random_faults([])
        .fault(SECOND / 2, Fault::Crash { node: "local".into(), lasting: SECOND })
        .run(0)
        .unwrap()
        .timeline();
    assert!(timeline.contains("a: safe.open 1 is refused: Denied"), "{timeline}");
    assert!(timeline.contains("a: bank.wire null has an unknown outcome: OutcomeUnknown"), "{timeline}");
}

#[test]
fn the_operator_cancels_only_a_task_that_may_end_so() {
    let sleeper = Agent::script("a", "await sleep(5000)");
    let sweep = sim::new(Fleet::new().agent(sleeper))
        .random_faults([FaultKind::Cancel])
        .task(SimTask::new("a", 1).outcomes([Outcome::Completed]))
        .task(SimTask::new("a", 2))
        .sweep(0..30)
        .unwrap();
    assert!(sweep.passed() && sweep.outcomes[&Outcome::Cancelled] > 0, "{sweep}");
}

#[test]
fn a_scenarios_scripts_share_a_state_that_is_new_in_each_run_and_that_expectations_read() {
    let payer = |retry: &str| format!("await bank.pay({{cents: 30}}){retry}; return bank.balance()");
    let project = Project::of_scripts("", &[("a", "tools = { bank = 'write' }", &payer(""))]);
    project.write("pay.js", "task.state.cents -= task.input.cents; task.state.keys.push(task.key); null");
    project.write("balance.js", "task.state.cents");
    project.write("once.js", "if (task.state.cents < 70) throw new Error(`${task.state.cents} are left`); return true");
    project.write("lost.js", "task.effects.length === 1 && task.reports[0].outcome === 'failed'");
    let scenario = "fleet = 'rhizo.toml'\nstate = { cents = 100, keys = [] }\ntasks = [{ result = 70 }]\n\
                    tools.'bank.pay'.script = 'pay.js'\ntools.'bank.balance' = { script = 'balance.js', access = 'read' }\n\
                    expect = [{ script = 'once.js' }, { script = 'lost.js', sometimes = true }, { effect = 'bank.pay', sometimes = true }]";
    project.write("s.toml", scenario);
    let sweep = project.report(&["sim", "s.toml"]);
    assert_eq!(sweep["expectations"]["once.js"], 100);
    assert!((1..100).contains(&sweep["expectations"]["lost.js"].as_u64().unwrap()), "{sweep}");

    project.write("s.toml", format!("random_faults = []\n{scenario}"));
    assert_eq!(project.rhizo(&["sim", "s.toml", "--json"]).exits(1).json()["never"], json!(["lost.js"]));

    for (file, slip, says) in [
        ("once.js", "const isRight = false; isRight", "must return true or false"),
        ("pay.js", "task.state.absent.cents", "the stub of `bank.pay` cannot run: TypeError"),
    ] {
        let right = project.read(file);
        project.write(file, slip);
        project.rhizo(&["sim", "s.toml"]).exits(1).prints(says);
        project.write(file, right);
    }

    project.write("s.toml", scenario.replace("{ result = 70 }", "{}"));
    project.write("a.js", payer(".catch(() => bank.pay({cents: 30}))"));
    let failure = project.rhizo(&["sim", "s.toml", "--json"]).exits(1).json()["failures"][0].take();
    assert!(failure["detail"].as_str().unwrap().contains("40 are left"), "{failure}");
    assert_eq!(failure["faults"].as_array().unwrap().len(), 1);
}

#[test]
fn a_command_or_a_request_that_is_blindly_repeated_is_caught_and_a_repeated_get_is_not() {
    let project = Project::of_scripts("", &[("a", "tools = { shell = 'write', http = 'write' }", "")]);
    let sweep = |tool: &str, input: &str, faults: &str| {
        project.write("a.js", format!("const call = () => {tool}({input}); await call().catch(call)"));
        let expect = format!("expect = [{{ effect = '{tool}', at_most = 1 }}]");
        project.write("s.toml", format!("fleet = 'rhizo.toml'\ntasks = [{{}}]\nrandom_faults = {faults}\n{expect}"));
        project.rhizo(&["sim", "s.toml", "--seeds", "30"])
    };
    for faults in ["['failing_tool']", "['crash']", "['power_cut']"] {
        sweep("shell.run", "{command: './pay'}", faults).exits(1).prints("`shell.run` took effect 2 times");
        let post = "{url: 'https://bank.example/pay', method: 'post'}";
        sweep("http.request", post, faults).exits(1).prints("`http.request` took effect 2 times");
    }
    sweep("http.request", "{url: 'https://bank.example/rates'}", "['failing_tool']").exits(0).prints("NEVER");
}

#[test]
fn input_to_a_process_is_an_effect() {
    let script = "const {handle} = await shell.run({command: './pay', background: true});
                  await shell.stdin({handle, line: 'yes'});
                  await shell.stdin({handle, line: 'yes'})";
    let project = Project::of_scripts("", &[("a", "tools = { shell = 'write' }", script)]);
    let expect = "expect = [{ effect = 'shell.stdin', at_most = 1 }]";
    project.write("s.toml", format!("fleet = 'rhizo.toml'\ntasks = [{{}}]\nrandom_faults = []\n{expect}"));
    project.rhizo(&["sim", "s.toml", "--seed", "0"]).exits(1).prints("`shell.stdin` took effect 2 times");
}

#[test]
fn a_failed_run_reports_its_first_broken_expectation_and_counts_the_later_ones() {
    let script = "for (const command of ['a', 'b', 'b']) await shell.run({command})";
    let project = Project::of_scripts("", &[("a", "tools = { shell = 'write' }", script)]);
    let expect = "expect = [{ name = 'one', effect = 'shell.run', at_most = 1 },
                            { name = 'two', effect = 'shell.run', at_most = 2 },
                            { name = 'ran', effect = 'shell.run', sometimes = true }]";
    project.write("s.toml", format!("fleet = 'rhizo.toml'\ntasks = [{{}}]\nrandom_faults = []\n{expect}"));
    let sweep = project.rhizo(&["sim", "s.toml", "--seed", "0", "--json"]).exits(1).json();
    assert_eq!(sweep["failures"][0]["invariant"], "one");
    assert_eq!(sweep["expectations"], json!({ "one": 1, "two": 1, "ran": 1 }));
}

#[test]
fn a_scripted_power_cut_strikes_at_its_time_and_has_a_write_that_was_not_synced_run_again() {
    let script = "await files.write({path: 'made', text: 'x'}); await files.read({path: 'made'})";
    let project = Project::of_scripts("", &[("a", "tools = { files = 'write' }", script)]);
    let timeline = |kind: &str| {
        let faults = format!(
            "faults = [{{ kind = 'slow_tool', at = '1ms' }}, {{ kind = '{kind}', node = 'local', at = '300ms', for = '7s' }}]"
        );
        project.write("s.toml", format!("fleet = 'rhizo.toml'\ntasks = [{{}}]\nrandom_faults = []\n{faults}"));
        project.rhizo(&["sim", "s.toml", "--seed", "0"]).exits(0).stdout
    };
    let after_cut = timeline("power_cut");
    assert!(after_cut.contains("0.300s  local  FAULT power_cut: off for 7.000s"), "{after_cut}");
    assert!(after_cut.contains("7.300s  local  a: files.write"), "{after_cut}");
    let after_crash = timeline("crash");
    assert!(!after_crash.contains("7.300s  local  a: files.write"), "{after_crash}");
}

#[test]
fn a_scenario_restarts_its_fleet_as_a_second_version() {
    let lead = "await sleep(60_000); return mesh.delegate({to: 'helper'})";
    let project = Project::of_scripts("", &[("lead", "", lead), ("helper", "", "1")]);
    project.write("second.toml", project.read("rhizo.toml").replace("helper.js", "second.js"));
    project.write("second.js", "2");
    project.write("s.toml", "fleet = 'rhizo.toml'\nupgrade = 'second.toml'\ntasks = [{ result = 1 }]");
    let failure = project.rhizo(&["sim", "s.toml", "--json"]).exits(1).json()["failures"][0].take();
    assert_eq!(failure["detail"], "the task for `lead` gave 2 instead of 1");
    assert!(failure["faults"][0].as_str().unwrap().contains("FAULT upgrade"), "{failure}");
}
