//! Named steps, in Rust and in scripts: one identity across retries, restarts and new versions.

use std::{collections::BTreeSet, future::pending, time::Duration};

use rhizo::{Access, Agent, CallContext, Context, Error, ErrorCode, Fleet, Retry, Tool, WaitsFor};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::embedded::{Log, eval, evaluator, start, start_in, until_waiting};

fn quickly(attempts: u32) -> Retry {
    Retry::attempts(attempts).delay(Duration::from_millis(1))
}

/// Each call's operation, key and input.
type Calls = Log<(String, String, Value)>;

/// Tools that fail as many times as their input's `failures` says. Only `t.safe` is replay-safe.
fn tools(calls: &Calls) -> Fleet {
    let tool = |name: &'static str, error: Error| {
        let calls = calls.clone();
        Tool::new(name, "", move |call: CallContext, input: Value| {
            let earlier = calls.all().iter().filter(|(operation, ..)| operation == name).count() as u64;
            calls.push((name.into(), call.idempotency_key(), input.clone()));
            let answer =
                if earlier < input["failures"].as_u64().unwrap_or(0) { Err(error.clone()) } else { Ok(input.clone()) };
            async move { if input["hangs"] == true && earlier == 0 { pending().await } else { answer } }
        })
    };
    Fleet::new()
        .tool(tool("t.safe", Error::failed("no answer")).replay_safe())
        .tool(tool("t.unsafe", Error::failed("no answer")))
        .tool(tool("t.unreached", Error::failed("no connection").ran(false)))
        .tool(tool("t.refusing", Error::new(ErrorCode::Denied, "no funds")).replay_safe())
}

fn handler<O: serde::Serialize, F>(run: impl Fn(Context) -> F + Send + Sync + 'static) -> Agent
where
    F: Future<Output = Result<O, Error>> + Send + 'static,
{
    Agent::handler("a", move |cx, (): ()| run(cx)).grant("t", Access::Write).replay_safe()
}

fn keys(calls: &Calls) -> usize {
    calls.all().into_iter().map(|(_, key, _)| key).collect::<BTreeSet<_>>().len()
}

#[tokio::test]
async fn a_retry_has_the_same_key_and_is_made_only_where_that_is_safe_and_of_use() {
    for (operation, tries, code) in [
        ("t.safe", 3, None),
        ("t.unreached", 3, None),
        ("t.unsafe", 1, Some(ErrorCode::OperationFailed)),
        ("t.refusing", 1, Some(ErrorCode::Denied)),
    ] {
        let input = json!({ "failures": 2 });
        let script = format!("return {operation}({input}, {{step: 'pay', retry: {{attempts: 5, delay_ms: 1}}}})");
        let in_rust = handler(move |cx| {
            let input = input.clone();
            async move { cx.step("pay").retry(quickly(5)).call::<Value>(operation, input).await }
        });
        for (agent, task) in [(in_rust, Value::Null), (evaluator(), script.into())] {
            let calls = Calls::new();
            let result = start(tools(&calls).agent(agent)).await.delegate("a", task).await;
            assert_eq!(
                (calls.all().len(), keys(&calls), result.err().map(|it| it.code)),
                (tries, 1, code),
                "{operation}"
            );
        }
    }
}

#[tokio::test]
async fn a_name_that_is_used_again_is_the_same_step_and_a_different_request_under_it_is_refused() {
    let calls = Calls::new();
    let mesh = start(tools(&calls).agent(handler(async |cx| {
        let pay = cx.step("pay");
        let mut outcomes = Vec::new();
        for _ in 0..4 {
            outcomes.push(pay.call::<Value>("t.safe", json!({ "failures": 2 })).await.is_ok());
        }
        let wire = async || cx.step("wire").call::<Value>("t.unsafe", json!({ "failures": 1 })).await.unwrap_err();
        let conflict = pay.call::<Value>("t.safe", json!({ "other": 1 })).await.unwrap_err();
        Ok(json!([outcomes, wire().await == wire().await, conflict.code, pay.idempotency_key()]))
    })))
    .await;
    let result = mesh.delegate("a", ()).await.unwrap();
    assert_eq!(result, json!([[false, false, true, true], true, "KeyConflict", calls.all()[0].1]));
    assert_eq!((calls.all().len(), keys(&calls)), (4, 2));

    let mesh = start(tools(&Calls::new()).agent(evaluator())).await;
    let twice = "await t.safe({n: 1}, {step: 'pay'}); await t.safe({n: 2}, {step: 'pay'})";
    assert_eq!(eval(&mesh, twice).await.unwrap_err().code, ErrorCode::KeyConflict);
    let endless = eval(&mesh, "await t.safe({}, {step: 'pay', retry: {attempts: 1e9}})").await.unwrap_err();
    assert_eq!(endless.code, ErrorCode::InvalidInput);
    let misspelt = eval(&mesh, "await t.safe({}, {name: 'pay'})").await.unwrap_err();
    assert!(misspelt.message.contains("unknown field `name`"), "{misspelt}");
    assert_eq!(eval(&mesh, "return Promise.all([{n: 1}].map(t.safe))").await.unwrap(), json!([{ "n": 1 }]));
}

#[tokio::test]
async fn a_new_version_keeps_each_steps_key_result_and_first_input_and_may_add_and_drop_steps() {
    let (state, calls) = (TempDir::new().unwrap(), Calls::new());
    let drawn = Log::new();
    let seen = drawn.clone();
    let first = handler(move |cx| {
        let seen = seen.clone();
        async move {
            seen.push(json!([
                cx.now().await?,
                cx.random().await?,
                cx.step("closure").run(async || Ok("old".to_owned())).await?
            ]));
            cx.step("dropped").call::<Value>("t.refusing", json!({})).await?;
            cx.step("wire").call::<Value>("t.unsafe", json!({ "cents": 1 })).await?;
            cx.step("pay").call::<Value>("t.safe", json!({ "cents": 1, "hangs": true })).await
        }
    });
    let mesh = start_in(&state, tools(&calls).agent(first)).await;
    let task = mesh.delegate("a", ()).start().await.unwrap().id();
    calls.reaches(3).await;
    drop(mesh);

    let second = handler(async |cx| {
        cx.step("added").call::<Value>("t.unreached", json!({})).await?;
        let drawn =
            json!([cx.now().await?, cx.random().await?, cx.step("closure").run(async || Ok("new".to_owned())).await?]);
        let wired: Value = cx.step("wire").call("t.unsafe", json!({ "cents": 2 })).await?;
        let paid: Value = cx.step("pay").call("t.safe", json!({ "cents": 2 })).await?;
        Ok(json!([drawn, wired["cents"], paid["cents"]]))
    });
    let mesh = start_in(&state, tools(&calls).agent(second)).await;
    assert_eq!(mesh.task(task).result::<Value>().await.unwrap(), json!([drawn.all()[0], 1, 1]));
    let all = calls.all();
    assert_eq!(
        all.iter().map(|it| it.0.as_str()).collect::<Vec<_>>(),
        ["t.refusing", "t.unsafe", "t.safe", "t.unreached", "t.safe"]
    );
    assert_eq!(all[2], all[4]);
}

#[tokio::test]
async fn a_step_that_was_renamed_is_not_paid_again() {
    let (state, calls) = (TempDir::new().unwrap(), Calls::new());
    let version = |name: &'static str| {
        handler(move |cx| async move {
            cx.step(name).call::<Value>("t.safe", json!({})).await?;
            cx.receive::<()>("go").await
        })
    };
    let mesh = start_in(&state, tools(&calls).agent(version("pay"))).await;
    let task = mesh.delegate("a", ()).start().await.unwrap().id();
    until_waiting(&mesh, WaitsFor::Signal, 1).await;
    drop(mesh);
    let mesh = start_in(&state, tools(&calls).agent(version("refund"))).await;
    let error = mesh.task(task).result::<()>().await.unwrap_err();
    assert_eq!(error.code, ErrorCode::ReplayDiverged);
    assert!(error.message.contains("the step `refund`") && error.message.contains("the step `pay`"), "{error}");
    assert_eq!(calls.all().len(), 1);
}

#[tokio::test]
async fn a_closure_that_was_renamed_does_not_run_again_and_a_compensation_may_be_added() {
    let version = |name: &'static str, undoes_more: bool, runs: &Log<()>| {
        let runs = runs.clone();
        let agent = handler(move |cx| {
            let runs = runs.clone();
            async move {
                if undoes_more {
                    cx.compensate("mesh.send", json!({ "to": "operator", "text": "undone" })).await?;
                }
                cx.compensate("t.safe", json!({})).await?;
                let build = || {
                    runs.push(());
                    async { Ok(()) }
                };
                cx.step(name).run(build).await?;
                cx.receive::<()>("go").await
            }
        });
        tools(&Calls::new()).agent(agent)
    };
    for (name, ends) in [("build", Ok(())), ("compile", Err(ErrorCode::ReplayDiverged))] {
        let state = TempDir::new().unwrap();
        let runs = Log::new();
        let mesh = start_in(&state, version("build", false, &runs)).await;
        let task = mesh.delegate("a", ()).start().await.unwrap().id();
        until_waiting(&mesh, WaitsFor::Signal, 1).await;
        drop(mesh);
        let mesh = start_in(&state, version(name, true, &runs)).await;
        // A task that has failed by now takes no signal.
        let _ = mesh.task(task).signal("go", ()).await;
        assert_eq!(mesh.task(task).result::<()>().await.map_err(|error| error.code), ends);
        assert_eq!(runs.all().len(), 1);
    }
}

#[tokio::test]
async fn a_closure_cannot_use_its_context_and_a_named_sleep_sleeps_each_time() {
    let calls = Calls::new();
    let agent = handler(async |cx| {
        let mut times = BTreeSet::new();
        for _ in 0..3 {
            cx.step("poll").sleep(Duration::from_millis(20)).await?;
            times.insert(cx.now().await?);
        }
        let inner = || async { Ok(cx.call::<Value>("t.safe", json!({})).await?) };
        let refused = cx.step("outer").run(inner).await.unwrap_err();
        Ok((times.last().unwrap().since(*times.first().unwrap()), refused.message))
    });
    let mesh = start(tools(&calls).agent(agent)).await;
    let (slept, message): (Duration, String) = mesh.delegate("a", ()).result().await.unwrap();
    assert!(slept >= Duration::from_millis(40), "{slept:?}");
    assert!(message.contains("the step `outer` used its `Context`") && calls.all().is_empty(), "{message}");
}

#[tokio::test]
async fn a_script_that_names_a_step_or_a_time_wrongly_is_told_so_and_calls_nothing() {
    let calls = Calls::new();
    let mesh = start(tools(&calls).agent(evaluator())).await;
    for (source, says) in [
        ("await t.safe({}, 'pay')", "{step: \"pay\"}"),
        ("await t.safe({}, {step: undefined})", "{step: NAME"),
        ("await t.safe({}, {step: 'pay', retry: 3})", "retry?: {attempts"),
        ("await sleep('2s')", "milliseconds"),
        ("await sleep({ms: 2000})", "milliseconds"),
    ] {
        let error = eval(&mesh, source).await.unwrap_err();
        assert!(error.message.contains(says), "{source}: {error}");
    }
    assert!(calls.all().is_empty());
}

#[tokio::test]
async fn a_backoff_and_the_count_of_tries_outlast_a_restart() {
    let (state, calls) = (TempDir::new().unwrap(), Calls::new());
    let fleet = || {
        let retry = Retry::attempts(2).delay(Duration::from_secs(2));
        tools(&calls).agent(handler(move |cx| async move {
            cx.step("pay").retry(retry).call::<Value>("t.safe", json!({ "failures": 9 })).await
        }))
    };
    let mesh = start_in(&state, fleet()).await;
    let task = mesh.delegate("a", ()).start().await.unwrap().id();
    until_waiting(&mesh, WaitsFor::Timer, 1).await;
    drop(mesh);
    let mesh = start_in(&state, fleet()).await;
    assert_eq!(mesh.task(task).result::<()>().await.unwrap_err().message, "no answer");
    let events = mesh.records().events(task).unwrap();
    let waits = events.iter().filter(|event| matches!(event.kind, rhizo::EventKind::WaitBegan { .. })).count();
    assert_eq!((calls.all().len(), keys(&calls), waits), (2, 1, 1));
}

#[tokio::test]
async fn a_delegation_that_may_have_run_is_not_sent_again_and_a_closure_is_retried() {
    let runs = Log::new();
    let counted = runs.clone();
    let child = Agent::handler("child", move |_, (): ()| {
        counted.push(());
        async { Err::<(), _>(Error::failed("half done")) }
    });
    let parent = handler(async |cx| {
        let failed = cx.step("child").retry(quickly(3)).delegate("child", ()).await.unwrap_err();
        let mut tries = 0;
        let flaky = || {
            tries += 1;
            async move { Ok(if tries < 3 { "x" } else { "7" }.parse::<u32>()?) }
        };
        Ok((failed.code, cx.step("parse").retry(quickly(3)).run(flaky).await?))
    });
    let mesh =
        start(Fleet::new().tool(Tool::new("t.none", "", async |_, (): ()| Ok(()))).agent(parent).agent(child)).await;
    assert_eq!((mesh.delegate("a", ()).await.unwrap(), runs.all().len()), (json!(["TaskFailed", 7]), 1));
}
