//! Durable sleeps and signals, in Rust, in scripts and from the command line.

use std::time::Duration;

use futures_util::future::try_join_all;
use rhizo::{Agent, Context, Error, ErrorCode, EventKind, Fleet, Mesh, WaitsFor};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    nodes::{LISTEN, node},
    support::{
        Project,
        embedded::{Log, bare_evaluator, eval, start, start_in, until_waiting},
    },
};

const HOUR: Duration = Duration::from_secs(3600);

fn listener() -> Agent {
    Agent::handler("listener", async |cx: Context, count: usize| {
        let mut heard = Vec::new();
        while heard.len() < count {
            heard.push(cx.receive::<Value>("news").await?);
        }
        Ok(heard)
    })
}

#[tokio::test]
async fn a_sleep_or_a_wait_for_a_signal_holds_no_slot() {
    let handler =
        Agent::handler("a", async |cx: Context, sleeps: bool| if sleeps { cx.sleep(HOUR).await } else { Ok(()) });
    let script = Agent::script("a", "if (task.input) await sleep(3_600_000)");
    let waiter = Agent::script("a", "if (task.input) await mesh.receive({name: 'never'})");
    for agent in [handler, script, waiter] {
        let mesh = start(Fleet::new().agent(agent.concurrency(1))).await;
        mesh.delegate("a", true).start().await.unwrap();
        mesh.delegate("a", false).timeout(Duration::from_secs(60)).await.unwrap();
    }
}

#[tokio::test]
async fn a_sleep_keeps_its_end_across_a_crash() {
    let state = TempDir::new().unwrap();
    let fleet = |span| {
        Fleet::new()
            .agent(Agent::handler("a", move |cx: Context, (): ()| async move { cx.sleep(span).await }).replay_safe())
    };
    let mesh = start_in(&state, fleet(Duration::from_millis(1500))).await;
    let task = mesh.delegate("a", ()).timeout(Duration::from_secs(60)).start().await.unwrap().id();
    until_waiting(&mesh, WaitsFor::Timer, 1).await;
    let due = mesh.records().activities().unwrap()[0].until.unwrap();
    drop(mesh);
    // A sleep that began again would take the hour.
    let mesh = start_in(&state, fleet(HOUR)).await;
    mesh.task(task).result::<()>().await.unwrap();
    assert!(mesh.records().status(task).unwrap().ended.unwrap() >= due);
}

#[tokio::test]
async fn a_time_over_the_fleets_limit_is_refused_and_not_shortened() {
    let week = 7 * 24 * HOUR;
    let sleeper = Agent::handler("sleeper", move |cx: Context, (): ()| async move { cx.sleep(week).await });
    let mesh = start(Fleet::new().agent(sleeper).agent(bare_evaluator())).await;
    for error in [
        mesh.delegate("a", "return 1").timeout(week).await.unwrap_err(),
        mesh.delegate("sleeper", ()).await.unwrap_err(),
        eval(&mesh, "await mesh.receive({name: 'x', timeout_ms: 604_800_000})").await.unwrap_err(),
        eval(&mesh, "await mesh.delegate({to: 'a', input: '', timeout_ms: 604_800_000})").await.unwrap_err(),
    ] {
        assert!(error.code == ErrorCode::InvalidInput && error.message.contains("raise `limits.timeout`"), "{error}");
    }
}

#[tokio::test]
async fn signals_are_kept_in_order_take_effect_once_and_are_bounded() {
    let mesh = start(Fleet::new().agent(listener())).await;
    let task = mesh.delegate("listener", 3).start().await.unwrap();
    let refusal = async |signal: rhizo::Signal| signal.await.unwrap_err().code;
    task.signal("news", 1).key("first").await.unwrap();
    task.signal("news", 1).key("first").await.unwrap();
    assert_eq!(refusal(task.signal("news", 2).key("first")).await, ErrorCode::KeyConflict);
    assert_eq!(refusal(task.signal("", 2)).await, ErrorCode::InvalidInput);
    assert_eq!(refusal(task.signal("news", "x".repeat(70_000))).await, ErrorCode::InvalidInput);
    task.signal("other", 0).await.unwrap();
    task.signal("news", 2).await.unwrap();
    task.signal("news", 2).await.unwrap();
    assert_eq!(task.result::<Value>().await.unwrap(), json!([1, 2, 2]));
    task.signal("news", 1).key("first").await.unwrap();
    assert_eq!(refusal(task.signal("news", 4)).await, ErrorCode::Undeliverable);

    let deaf = mesh.delegate("listener", 1).start().await.unwrap();
    try_join_all((0..1000).map(|number| deaf.signal("other", number).into_future())).await.unwrap();
    assert_eq!(refusal(deaf.signal("other", 0)).await, ErrorCode::MailboxFull);
    assert!(mesh.records().audit().unwrap().problems.is_empty());
}

#[tokio::test]
async fn only_its_sender_or_the_operator_signals_a_task_and_a_timeout_has_its_code() {
    let mesh = start(Fleet::new().agent(listener()).agent(bare_evaluator())).await;
    let others = mesh.delegate("listener", 1).start().await.unwrap();
    let meddling = format!("await mesh.signal({{task: '{}', name: 'news'}})", others.id());
    assert_eq!(eval(&mesh, &meddling).await.unwrap_err().code, ErrorCode::UnknownTask);
    let own = "const {task} = await mesh.start({to: 'listener', input: 1});
               await mesh.signal({task, name: 'news', value: {a: 1}});
               const late = await mesh.receive({name: 'x', timeout_ms: 5}).catch((error) => error.code);
               return [(await mesh.wait({task})).result, late]";
    assert_eq!(eval(&mesh, own).await.unwrap(), json!([[{ "a": 1 }], "DeadlineExceeded"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wait_that_loses_a_race_takes_no_signal() {
    let racer = Agent::handler("racer", async |cx: Context, count: usize| {
        let mut heard = Vec::new();
        while heard.len() < count {
            tokio::select! {
                slept = cx.sleep(Duration::ZERO) => slept?,
                news = cx.receive::<usize>("news") => heard.push(news?),
            }
        }
        Ok(heard)
    });
    let mesh = start(Fleet::new().agent(racer.replay_safe())).await;
    let task = mesh.delegate("racer", 50).timeout(Duration::from_secs(60)).start().await.unwrap();
    for number in 0..50 {
        task.signal("news", number).await.unwrap();
    }
    assert_eq!(task.result::<Vec<usize>>().await.unwrap(), Vec::from_iter(0..50));
}

#[tokio::test(flavor = "multi_thread")]
async fn on_a_crowded_node_waiting_tasks_are_parked_and_come_back_for_their_signals() {
    const TASKS: usize = 330;
    let script = Agent::script("listener", "return [(await mesh.receive({name: 'news'})).value]");
    for agent in [listener().replay_safe(), script] {
        let state = TempDir::new().unwrap();
        let mesh = start_in(&state, Fleet::new().agent(agent.clone())).await;
        let tasks = try_join_all((0..TASKS).map(|_| mesh.delegate("listener", 1).start())).await.unwrap();
        until_waiting(&mesh, WaitsFor::Signal, TASKS).await;
        let ledger = rusqlite::Connection::open(state.path().join("ledger.db")).unwrap();
        let parked =
            || ledger.query_row("SELECT count(*) FROM jobs WHERE rest = 1", [], |row| row.get::<_, u32>(0)).unwrap();
        tokio::task::block_in_place(|| crate::support::wait_until(|| parked() >= 60));
        let ids: Vec<_> = tasks.iter().map(rhizo::Task::id).collect();
        drop((tasks, mesh));

        let mesh = start_in(&state, Fleet::new().agent(agent)).await;
        let finish = async |(number, id)| {
            mesh.task(id).signal("news", number).await?;
            assert_eq!(mesh.task(id).result::<Vec<usize>>().await?, [number]);
            Ok::<_, Error>(())
        };
        try_join_all(ids.into_iter().enumerate().map(finish)).await.unwrap();
    }
}

#[tokio::test]
async fn a_shutdown_does_not_wait_for_a_waiting_handler_which_goes_on_if_it_may_and_otherwise_says_why_not() {
    let state = TempDir::new().unwrap();
    let once = Agent::handler("once", async |cx: Context, (): ()| cx.sleep(2 * HOUR).await);
    let fleet = Fleet::new().agent(once).agent(listener().replay_safe());
    // Waiting out this grace would hang the test.
    let mesh = Mesh::builder(fleet.clone()).state_dir(state.path()).shutdown_grace(HOUR).start().await.unwrap();
    let sleeping = mesh.delegate("once", ()).start().await.unwrap().id();
    let listening = mesh.delegate("listener", 1).start().await.unwrap().id();
    until_waiting(&mesh, WaitsFor::Timer, 1).await;
    until_waiting(&mesh, WaitsFor::Signal, 1).await;
    tokio::time::timeout(Duration::from_secs(60), mesh.shutdown()).await.unwrap().unwrap();

    let mesh = start_in(&state, fleet).await;
    let error = mesh.task(sleeping).result::<()>().await.unwrap_err();
    assert!(error.message.starts_with("the mesh was shut down while the handler of `once` was waiting"), "{error}");
    mesh.task(listening).signal("news", 1).await.unwrap();
    assert_eq!(mesh.task(listening).result::<Value>().await.unwrap(), json!([1]));
}

#[tokio::test]
async fn a_paused_handler_makes_no_call_until_it_is_resumed() {
    let woken = Log::new();
    let seen = woken.clone();
    let waiter = Agent::handler("waiter", move |cx: Context, (): ()| {
        let seen = seen.clone();
        async move { cx.receive::<()>("go").await.inspect(|()| seen.push(())) }
    });
    let mesh = start(Fleet::new().agent(waiter).agent(listener())).await;
    let task = mesh.delegate("waiter", ()).start().await.unwrap();
    until_waiting(&mesh, WaitsFor::Signal, 1).await;
    mesh.pause(task.id()).await.unwrap();
    task.signal("go", ()).await.unwrap();
    mesh.delegate("listener", 0).await.unwrap();
    assert!(woken.all().is_empty());
    mesh.resume(task.id()).await.unwrap();
    task.result::<()>().await.unwrap();
    let events = mesh.records().events(task.id()).unwrap();
    assert!(
        events
            .iter()
            .any(|event| event.kind == EventKind::SignalArrived { name: "go".into(), from: "operator".into() })
    );
}

const RECEIVE_TWO: &str = "return [await mesh.receive({name: 'paid'}), await mesh.receive({name: 'paid'})]";

#[test]
fn the_command_line_signals_a_task_whether_or_not_anything_is_running() {
    let project = Project::of_scripts("", &[("lead", "", RECEIVE_TWO)]);
    let service = project.up();
    project.detach(&["--id", "order-17", "go"]);
    assert_eq!(project.waiting_for("signal")["detail"], "paid");
    assert!(project.rhizo(&["ps"]).exits(0).stdout.contains("the signal `paid`"));
    project.rhizo(&["signal", "order-17", "paid", "yes"]).exits(2).says("text needs double quotes");
    project.rhizo(&["signal", "order-17", "paid", "-5", "--id", "e1"]).exits(0);
    drop(service);
    project.rhizo(&["signal", "order-17", "paid", "-5", "--id", "e1"]).exits(0);
    project.rhizo(&["signal", "order-17", "paid"]).exits(0).says("nothing is running");
    assert_eq!(project.rhizo(&["--json", "resume", "order-17"]).result(), json!([{ "value": -5 }, { "value": null }]));
    project.rhizo(&["signal", "order-17", "paid"]).exits(1).says("has ended");
}

#[test]
fn signals_cross_nodes_and_wait_with_their_task_for_a_node_that_is_away() {
    let server = node("server", LISTEN, &[("builder", "remote = true", RECEIVE_TWO)]);
    let service = server.up();
    let laptop = node("laptop", "", &[("lead", "", "1")]);
    let _laptop = laptop.join(&server);
    laptop.knows("builder@server");
    let task = laptop.detach(&["--to", "builder", "go"]);
    server.waiting_for("signal");
    laptop.rhizo(&["signal", &task, "paid", "1"]).exits(0);
    drop(service);
    laptop.rhizo(&["signal", &task, "paid", "2"]).exits(0);
    let _service = server.up();
    assert_eq!(laptop.rhizo(&["--json", "wait", &task]).result(), json!([{ "value": 1 }, { "value": 2 }]));
    server.rhizo(&["audit", "verify"]).exits(0);
}
