//! Modules, and the one way that each call takes.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use rhizo::{
    Agent, CallContext, CallRecord, CallVerdict, Context, Error, ErrorCode, Fleet, Mesh, Module, PassStatus, Tool,
    model::ToolCall,
};
use serde_json::{Value, json};
use tokio::sync::{Barrier, Semaphore};

use crate::support::embedded::{Log, Scripted, eval, evaluator, execute, report, start};

fn gives(name: &str, value: &'static str) -> Tool {
    Tool::new(name, "", move |_, _: Value| async move { Ok(value) })
}

#[tokio::test]
async fn modules_that_would_clash_are_refused_at_construction() {
    let fleet = |tools: &[&str]| tools.iter().fold(Fleet::new(), |fleet, name| fleet.tool(gives(name, "")));
    let schema = |schema| Fleet::new().tool(gives("m.a", "").input_schema(schema));
    for (fleet, says) in [
        (fleet(&["m.a", "m.a"]), "two tools have this name"),
        (fleet(&["m.repos", "m.repos.list"]), "both an operation and a namespace"),
        (fleet(&["m.repos"]).module(Module::new("r").name("m.repos")), "both an operation and a namespace"),
        (fleet(&["m.a"]).module(Module::new("m").tool(gives("a", ""))), "two tools have this name"),
        (fleet(&[]).module(Module::new("m")).module(Module::new("m").name("n")), "the same id or name"),
        (fleet(&[]).module(Module::new("m")).module(Module::new("n").name("m")), "the same id or name"),
        (fleet(&["console.log"]), "a script cannot use `console`"),
        (fleet(&["my-bank.pay"]), "a script cannot use `my-bank`"),
        (fleet(&[]).module(Module::new("m").name("files.more")), "built in"),
        (fleet(&[]).module(Module::new("m").shares_grant("filez")), "did you mean `files`"),
        (schema(json!({ "$ref": "other.json" })), "`tools.m.a`: its input's schema cannot be declared"),
        (schema(json!({ "minimum": "low" })), "its input's schema is not valid"),
        (Fleet::new().tool(gives("m.a", "").output_schema(json!(7))), "its output's schema"),
    ] {
        let error = Mesh::builder(fleet).in_memory().start().await.unwrap_err();
        assert!(error.code == ErrorCode::InvalidConfig && error.message.contains(says), "{says}: {error}");
    }
}

#[tokio::test]
async fn a_module_is_granted_by_its_id_or_by_anothers_and_only_while_its_gate_is_open() {
    let open = Arc::new(AtomicBool::new(true));
    let gate = open.clone();
    let fleet = Fleet::new()
        .module(Module::new("t").name("hub.repos").tool(gives("list", "repos")))
        .module(Module::new("extra").shares_grant("t").gate(move |_| gate.load(SeqCst)).tool(gives("a.b", "extra")))
        .module(Module::new("hidden").name("hub.admin").tool(gives("wipe", "wiped")))
        .agent(evaluator());
    let mesh = start(fleet).await;
    assert_eq!(
        eval(&mesh, "return [await hub.repos.list(), await extra.a.b()]").await.unwrap(),
        json!(["repos", "extra"])
    );

    open.store(false, SeqCst);
    assert!(eval(&mesh, "return extra.a.b()").await.unwrap_err().message.contains("the host has closed"));
    let probes = "const code = (call) => call.then(() => 'ok', (error) => error.code);
        const listed = (await catalog.list({limit: 200})).items.map((item) => item.path).filter((path) => !/^(mesh|catalog|session|user)/.test(path));
        return [listed, (await catalog.search({query: 'wipe'})).items, await code(catalog.describe({paths: ['hub.admin.wipe']})),
                await code(hub.admin.wipe()), await code(hub.admin.absent()), await hub.wipe().catch((error) => error.message.includes('admin'))]";
    let expected = json!([["hub.repos.list"], [], "UnknownOperation", "Denied", "Denied", false]);
    assert_eq!(eval(&mesh, probes).await.unwrap(), expected);
}

#[tokio::test]
async fn guards_run_in_order_and_the_record_is_truthful_for_scripts_and_direct_calls_alike() {
    let (records, guarded) = (Log::<CallRecord>::new(), Log::new());
    let guard = |name: &'static str, refuses: &'static [u64]| {
        let guarded = guarded.clone();
        move |call: &CallContext, input: &Value| {
            guarded.push(format!("{name} {} {}", call.operation(), input["n"]));
            assert_ne!(input["n"], 6);
            if refuses.iter().any(|n| input["n"] == *n) { Err(format!("{name} says no")) } else { Ok(()) }
        }
    };
    let tool = Tool::new("t.do", "", async |_, input: Value| match input["n"].as_u64() {
        Some(1) => Ok(json!(1)),
        Some(2) => Err(Error::failed("it broke")),
        Some(3) => panic!("it burst"),
        _ => Ok(json!("no number")),
    });
    let tool = tool.input_schema(json!({ "required": ["n"] })).returns::<u32>().render(|value| format!("did {value}"));
    let inputs = (1..=7).map(|n| json!({ "n": n })).chain([json!({})]);
    let scripted = inputs.clone().map(|input| vec![execute(&format!("t.do({input})"))]);
    let model = Scripted::new(scripted.chain(inputs.map(|input| vec![ToolCall::new("t_do", input)])));
    let fleet =
        Fleet::new().tool(tool).guard(guard("first", &[4])).guard(guard("second", &[4, 5])).agent(model.agent());
    let hook = records.clone();
    let mesh = Mesh::builder(fleet).in_memory().on_call(move |record| hook.push(record)).start().await.unwrap();
    eval(&mesh, "go").await.unwrap();

    use {CallVerdict::*, ErrorCode::*};
    let expected = [
        (Allow, None, ""),
        (Allow, Some(OperationFailed), "it broke"),
        (Allow, Some(OperationFailed), "it burst"),
        (Deny, Some(Denied), "first says no"),
        (Deny, Some(Denied), "second says no"),
        (Deny, Some(Denied), "a guard panicked"),
        (Allow, Some(InvalidOutput), "does not fit its own schema"),
        (Deny, Some(InvalidInput), "required"),
    ];
    let records = records.all();
    assert_eq!(records.len(), 16);
    for (record, (verdict, code, says)) in records.iter().zip(expected.iter().cycle()) {
        assert_eq!((record.verdict, record.error.as_ref().map(|error| error.code)), (*verdict, *code), "{record:?}");
        let is_truthful = |error: &Error| error.message.contains(says) && error.may_have_run == Some(*verdict == Allow);
        assert!(record.error.as_ref().is_none_or(is_truthful), "{record:?}");
    }
    assert_eq!((&records[8].value, records[8].rendering.as_deref()), (&Some(json!(1)), Some("did 1")));
    assert_eq!(guarded.all()[6..9], ["first t.do 4", "first t.do 5", "second t.do 5"]);
}

#[tokio::test]
async fn a_guard_sees_a_models_direct_delegation_under_its_own_name() {
    let model = Scripted::new([vec![ToolCall::new("mesh_delegate", json!({ "to": "a" }))]]);
    let guard =
        |call: &CallContext, _: &Value| if call.operation() == "mesh.delegate" { Err("no".into()) } else { Ok(()) };
    eval(&start(Fleet::new().module(Module::new("t")).guard(guard).agent(model.agent())).await, "go").await.unwrap();
    assert_eq!(model.texts()[0], "Error (Denied): `mesh.delegate` was refused: no");
}

#[tokio::test]
async fn a_tool_knows_its_execution_the_models_call_its_code_and_its_deadline() {
    let tool = Tool::new("t.see", "", async |call: CallContext, _: Value| {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
        let is_the_passs = call.deadline().millis() < now + 31_000;
        Ok(json!([call.execution_id(), call.idempotency_key(), call.tool_call(), call.code(), is_the_passs]))
    });
    let code = "return [await t.see(), await t.see()]";
    let model = Scripted::new([vec![execute(code), ToolCall::new("t_see", "{}")]]);
    eval(&start(Fleet::new().tool(tool).agent(model.agent())).await, "go").await.unwrap();
    let results = model.results();
    let (first, second, direct) = (&results[0]["result"][0], &results[0]["result"][1], &results[1]);
    assert!(first[0] == second[0] && first[0] != direct[0] && first[1] != second[1]);
    assert_eq!(first.as_array().unwrap()[2..], [json!("call_1_0"), json!(code), json!(true)]);
    assert_eq!(direct.as_array().unwrap()[2..], [json!("call_1_1"), json!(null), json!(false)]);
}

#[tokio::test]
async fn an_installed_module_reaches_the_next_pass_and_not_a_running_one() {
    let meeting = Arc::new(Barrier::new(2));
    let inside = meeting.clone();
    let meet = Tool::new("meet", "", move |_, _: Value| {
        let meeting = inside.clone();
        async move { Ok(meeting.wait().await.is_leader()) }
    });
    let mesh =
        start(Fleet::new().module(Module::new("t").tool(meet).tool(gives("which", "old"))).agent(evaluator())).await;
    let running = mesh.delegate("a", "await t.meet(); await t.meet(); return t.which()").start().await.unwrap();
    meeting.wait().await;
    mesh.install(Module::new("t").tool(gives("which", "new"))).unwrap();
    assert_eq!(eval(&mesh, "return t.which()").await.unwrap(), "new");
    assert_eq!(eval(&mesh, "return t.meet()").await.unwrap_err().code, ErrorCode::UnknownOperation);
    meeting.wait().await;
    assert_eq!(running.result::<String>().await.unwrap(), "old");
    assert!(mesh.install(Module::new("other")).unwrap_err().message.contains("no agent can have a grant"));
    assert!(mesh.install(Module::new("files")).unwrap_err().message.contains("built in"));
}

#[tokio::test]
async fn only_so_many_calls_run_at_once_and_delegations_take_no_place() {
    let (running, most, done) = (Arc::new(AtomicU32::new(0)), Log::new(), Arc::new(Semaphore::new(0)));
    let (counts, released) = (most.clone(), done.clone());
    let busy = Tool::new("t.busy", "", move |_, _: Value| {
        let (running, done) = (running.clone(), done.clone());
        counts.push(running.fetch_add(1, SeqCst) + 1);
        async move {
            drop(done.acquire().await);
            Ok(running.fetch_sub(1, SeqCst))
        }
    });
    // The calls end only once a delegation that was made after them has begun, and three are running.
    let seen = most.clone();
    let releaser = Agent::handler("releaser", move |_: Context, _: Value| {
        let (seen, released) = (seen.clone(), released.clone());
        async move {
            seen.reaches(3).await;
            released.add_permits(1);
            Ok(())
        }
    });
    let fleet = Fleet::new().tool(busy).agent(evaluator()).agent(releaser).limits(|limits| limits.pass.concurrency = 3);
    let source = "await Promise.all([...Array.from({length: 20}, () => t.busy()), mesh.delegate({to: 'releaser'})])";
    eval(&start(fleet).await, source).await.unwrap();
    assert_eq!((most.all().len(), most.all().into_iter().max()), (20, Some(3)));
}

#[tokio::test]
async fn a_call_with_its_own_timeout_stops_the_clock_and_is_held_to_that_timeout() {
    let nap = |name, timeout| {
        let nap = async |_, ms: u64| {
            tokio::time::sleep(Duration::from_millis(ms)).await;
            Ok("rested")
        };
        Tool::new(name, "", nap).timeout(Duration::from_millis(timeout))
    };
    let fleet = Fleet::new().tool(nap("t.patient", 60_000)).tool(nap("t.hasty", 10)).agent(evaluator());
    let mesh = start(fleet.limits(|limits| limits.pass.timeout = Duration::from_secs(1))).await;
    assert_eq!(eval(&mesh, "return t.patient(1300)").await.unwrap(), "rested");
    let error = eval(&mesh, "return t.hasty(60000)").await.unwrap_err();
    assert!(error.message.contains("did not answer within its 10ms") && error.may_have_run == Some(true), "{error}");
}

#[tokio::test]
async fn at_the_deadline_open_calls_are_signalled_and_awaited_and_the_report_says_how_each_ended() {
    let polite = Tool::new("t.polite", "", async |call: CallContext, _: Value| {
        call.cancelled().await;
        Ok("wound up")
    });
    let deaf = Tool::new("t.deaf", "", async |_, _: Value| pending::<Result<(), Error>>().await);
    let fleet = Fleet::new().tool(polite.timeout(Duration::from_secs(600))).tool(deaf).agent(evaluator());
    let mesh =
        start(fleet.limits(|limits| (limits.pass.timeout, limits.pass.concurrency) = (Duration::from_secs(1), 2)))
            .await;
    let error = eval(&mesh, "await Promise.all([t.polite(), t.deaf(), t.polite()])").await.unwrap_err();
    let report = report(&mesh).await;
    assert_eq!((error.code, report.status), (ErrorCode::DeadlineExceeded, PassStatus::Interrupted));
    let cancelled = Some(ErrorCode::Cancelled);
    assert_eq!(
        Vec::from_iter(report.calls.iter().map(|call| (call.error, call.verdict))),
        [(None, CallVerdict::Allow), (cancelled, CallVerdict::Allow), (cancelled, CallVerdict::Deny)]
    );
}

#[tokio::test]
async fn a_cancelled_task_interrupts_its_pass() {
    let began = Log::new();
    let log = began.clone();
    let wait = Tool::new("t.wait", "", move |call: CallContext, _: Value| {
        log.push(());
        async move {
            call.cancelled().await;
            Ok(())
        }
    });
    let mesh = start(Fleet::new().tool(wait).agent(evaluator())).await;
    let task = mesh.delegate("a", "await t.wait()").start().await.unwrap();
    began.reaches(1).await;
    task.cancel().await.unwrap();
    let report = report(&mesh).await;
    assert_eq!(
        (report.status, report.error, report.calls[0].error),
        (PassStatus::Interrupted, Some(ErrorCode::Cancelled), None)
    );
}

#[tokio::test]
async fn a_call_that_goes_down_without_an_answer_is_a_defect() {
    struct Bursts;

    impl Drop for Bursts {
        fn drop(&mut self) {
            panic!("in a destructor");
        }
    }

    let tool = Tool::new("t.lost", "", async |_, _: Value| {
        let _bursts = Bursts;
        pending::<Result<(), Error>>().await
    });
    let mesh = start(Fleet::new().tool(tool.timeout(Duration::from_millis(1))).agent(evaluator())).await;
    let error = eval(&mesh, "await t.lost()").await.unwrap_err();
    assert_eq!(
        (error.code, error.may_have_run, report(&mesh).await.status),
        (ErrorCode::DispatchLost, Some(true), PassStatus::Defect)
    );
}
