//! Keyed sessions: turns, state, and a conversation that is stored once.

use std::time::Duration;

use futures_util::future::try_join_all;
use rhizo::{
    Agent, Context, ErrorCode, Fleet, Mesh, SessionFilter, WaitsFor,
    model::{Message, ToolCall},
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    Project,
    embedded::{Scripted, bare_evaluator, eval, start, start_in, until_waiting},
    kill, wait_until,
};

const ADD: &str = "const total = ((await session.get({key: 'total'})).value ?? 0) + task.input;
                   await sleep(2);
                   await session.set({key: 'total', value: total});
                   return total";

/// Adds its input to its session's total. Before it writes a zero, it waits for a signal.
fn wallet() -> Agent {
    let add = async |cx: Context, cents: u32| {
        let total = cx.session().get::<u32>("total").await?.unwrap_or(0) + cents;
        if cents == 0 {
            cx.receive("go").await?
        } else {
            cx.sleep(Duration::from_millis(2)).await?
        }
        cx.session().set("total", total).await?;
        Ok(total)
    };
    Agent::handler("wallet", add).replay_safe()
}

#[tokio::test(flavor = "multi_thread")]
async fn tasks_under_one_key_run_one_at_a_time_and_in_order_and_lose_no_update() {
    for agent in [wallet(), Agent::script("wallet", ADD)] {
        let mesh = start(Fleet::new().agent(agent.concurrency(16))).await;
        let mut tasks = Vec::new();
        for number in 0..60 {
            tasks.push(mesh.delegate("wallet", 1).session(["ann", "bob"][number % 2]).start().await.unwrap());
        }
        let totals = try_join_all(tasks.iter().map(|task| task.result::<usize>())).await.unwrap();
        assert_eq!(totals, Vec::from_iter((0..60).map(|number| number / 2 + 1)));
    }
}

#[tokio::test]
async fn a_waiting_task_keeps_the_turn_across_a_crash_and_other_keys_and_senders_go_on() {
    let state = TempDir::new().unwrap();
    let fleet = || Fleet::new().agent(wallet()).agent(bare_evaluator());
    let mesh = start_in(&state, fleet()).await;
    mesh.delegate("wallet", 5).session("ann").await.unwrap();
    let mut tasks = Vec::new();
    for cents in [0, 100, 10] {
        tasks.push(mesh.delegate("wallet", cents).session("ann").start().await.unwrap().id());
    }
    until_waiting(&mesh, WaitsFor::Signal, 1).await;
    drop(mesh);

    let mesh = start_in(&state, fleet()).await;
    assert_eq!(mesh.delegate("wallet", 1).session("bob").await.unwrap(), 1);
    assert_eq!(eval(&mesh, "return mesh.delegate({to: 'wallet', input: 2, session: 'ann'})").await.unwrap(), 2);
    mesh.task(tasks[1]).cancel().await.unwrap();
    let in_line = mesh.records().activities().unwrap().into_iter().find(|it| it.task == tasks[2]).unwrap();
    assert_eq!((in_line.waits_for, in_line.detail), (WaitsFor::Session, tasks[0].to_string()));
    let ann = mesh.records().session("wallet", "ann").unwrap().unwrap();
    assert!(mesh.delete_session(&ann).await.unwrap_err().message.contains("has the open task"));
    mesh.task(tasks[0]).signal("go", ()).await.unwrap();
    assert_eq!(mesh.task(tasks[2]).result::<u32>().await.unwrap(), 15);

    mesh.prune(Duration::ZERO).await.unwrap();
    assert_eq!(json!(mesh.records().session_state(&ann).unwrap()), json!({ "total": 15 }));
    let listed = mesh.records().sessions(SessionFilter::default().agent("wallet")).unwrap();
    assert_eq!(
        Vec::from_iter(listed.iter().map(|it| format!("{} {}", it.from, it.key))),
        ["a ann", "operator bob", "operator ann"]
    );
    mesh.delete_session(&ann).await.unwrap();
    assert_eq!(mesh.delegate("wallet", 1).session("ann").await.unwrap(), 1);
}

#[tokio::test]
async fn a_task_that_would_wait_for_its_own_session_is_refused_with_the_chain() {
    let hop = Agent::handler("hop", async |cx: Context, keys: Vec<String>| {
        let Some((key, rest)) = keys.split_first() else { return Ok(()) };
        if key == "wait" {
            cx.receive::<()>("go").await?;
            return cx.delegate("hop", &rest[1..]).session(&rest[0]).result().await;
        }
        cx.delegate("hop", rest).session(key).result().await
    });
    let mesh = start(Fleet::new().agent(hop)).await;
    mesh.delegate("hop", ["x", "y"]).await.unwrap();
    let error = mesh.delegate("hop", ["x", "y", "x"]).await.unwrap_err();
    let message = &error.origin().message;
    assert!(
        message.contains("a session that is waiting for it") && message.ends_with("operator → hop → hop → hop → hop"),
        "{message}"
    );

    // Each of two sessions holds its turn, and then asks for the other's.
    let first = mesh.delegate("hop", ["x", "wait", "y"]).start().await.unwrap();
    let second = mesh.delegate("hop", ["y", "wait", "x"]).start().await.unwrap();
    until_waiting(&mesh, WaitsFor::Signal, 2).await;
    for waiting in mesh.records().activities().unwrap().iter().filter(|it| it.waits_for == WaitsFor::Signal) {
        mesh.task(waiting.task).signal("go", ()).await.unwrap();
    }
    assert_ne!(first.result::<()>().await.is_ok(), second.result::<()>().await.is_ok());
}

#[tokio::test]
async fn state_needs_a_session_and_is_bounded() {
    let mesh = start(Fleet::new().agent(bare_evaluator())).await;
    assert!(eval(&mesh, "await session.get({key: 'a'})").await.unwrap_err().message.contains("in no keyed session"));
    assert_eq!(mesh.delegate("a", "").session("").await.unwrap_err().code, ErrorCode::InvalidInput);
    let filling = "const fill = (key) => session.set({key, value: 'x'.repeat(200_000)});
                   for (let key = 0; key < 20; key++) await fill(`k${key}`);
                   const full = await fill('more').catch((error) => error.message);
                   await session.set({key: 'k0', value: null});
                   await fill('more');
                   return [full, (await session.keys()).keys.length, await session.get({key: 'k0'})]";
    let full = "a session holds 1,000 values and 4 MiB; set some to null first";
    assert_eq!(mesh.delegate("a", filling).session("k").await.unwrap(), json!([full, 20, { "value": null }]));
}

fn users_words(messages: &[Message]) -> String {
    let said =
        messages.iter().filter_map(|it| if let Message::User { text, .. } = it { text.lines().last() } else { None });
    said.collect::<Vec<_>>().join(" ")
}

fn stored_messages(state: &TempDir) -> u32 {
    let ledger = rusqlite::Connection::open(state.path().join("ledger.db")).unwrap();
    ledger.query_row("SELECT count(*) FROM transcript WHERE place > 0", [], |row| row.get(0)).unwrap()
}

#[tokio::test]
async fn for_a_model_a_session_is_one_conversation_with_a_memory_that_outlasts_pruning() {
    let state = TempDir::new().unwrap();
    let model = Scripted::new([vec![ToolCall::new("session_set", json!({ "key": "name", "value": "Ann" }))]]);
    let mesh = start_in(&state, Fleet::new().agent(Agent::model("a", model.clone()))).await;
    let say = |words: &str| mesh.delegate("a", words).session("ann").result::<String>();
    try_join_all(["one", "two", "three"].map(say)).await.unwrap();
    assert_eq!(mesh.prune(Duration::ZERO).await.unwrap(), 3);
    say("four").await.unwrap();
    let request = model.requests.all().pop().unwrap();
    assert_eq!((users_words(&request.messages).as_str(), stored_messages(&state)), ("one two three four", 10));
    assert!(request.tools.iter().any(|tool| tool.name == "session_get"));
    let ann = mesh.records().session("a", "ann").unwrap().unwrap();
    assert_eq!(mesh.records().session_state(&ann).unwrap()["name"], "Ann");

    mesh.delete_session(&ann).await.unwrap();
    mesh.prune(Duration::ZERO).await.unwrap();
    assert_eq!(stored_messages(&state), 0);
    mesh.delegate("a", "alone").await.unwrap();
    assert!(model.requests.all().pop().unwrap().tools.iter().all(|tool| !tool.name.starts_with("session_")));
}

#[tokio::test]
async fn follow_ups_store_each_message_once_and_may_branch() {
    let state = TempDir::new().unwrap();
    let mesh = start_in(&state, Fleet::new().agent(Agent::model("a", Scripted::new([])))).await;
    let follow = async |mesh: &Mesh, earlier, words: &str| {
        let task = mesh.delegate("a", words).continuing(earlier).start().await.unwrap();
        task.wait().await.unwrap().task
    };
    let first = mesh.delegate("a", "one").start().await.unwrap().wait().await.unwrap().task;
    let second = follow(&mesh, first, "two").await;
    let third = follow(&mesh, second, "three").await;
    let branch = follow(&mesh, second, "other").await;
    let said = |task| users_words(&mesh.records().transcript(task).unwrap());
    assert_eq!([first, third, branch].map(said), ["one", "one two three", "one two other"]);
    assert_eq!(stored_messages(&state), 8);
}

#[test]
fn the_command_line_sends_lists_shows_and_deletes_and_a_killed_run_goes_first() {
    let script = format!("if (task.input === 100) await mesh.receive({{name: 'go'}}); {ADD}");
    let project = Project::of_scripts("", &[("wallet", "", &script)]);
    let add = |cents: &str| project.run(&["--session", "ann", "--input-json", cents]).result();
    assert_eq!([add("1"), add("2")], [1, 3]);
    let killed = project.spawn(&["run", "--session", "ann", "--id", "big", "--input-json", "100"]);
    wait_until(|| project.count_events("wait_began") == 1);
    kill(killed);
    project.rhizo(&["signal", "big", "go"]).exits(0);
    assert_eq!(add("4"), 107);

    let listed: Value = project.report(&["sessions"])["sessions"][0].take();
    assert_eq!([&listed["agent"], &listed["from"], &listed["key"]], ["wallet", "operator", "ann"]);
    assert_eq!(project.report(&["sessions", "show", "wallet", "ann"])["state"], json!({ "total": 107 }));
    project.rhizo(&["sessions", "delete", "wallet", "bob"]).exits(2).says("has no session `bob`");
    project.rhizo(&["sessions", "delete", "wallet", "ann"]).exits(0);
    assert_eq!(add("1"), 1);
}
