//! A model's session over time: follow-ups, compaction, a result's schema, and limits.

use serde_json::{Value, json};

use crate::{
    models::{fleet, plain},
    support::{
        kill,
        model_server::{ModelServer, SILENCE, answer, calls, delta, failure, stream},
        wait_until,
    },
};

fn look() -> String {
    calls(&[("mesh_members", json!({}))])
}

#[test]
fn a_follow_up_after_a_kill_has_one_result_for_each_call_and_marks_the_one_that_was_cut_off() {
    let both = calls(&[("mesh_delegate", json!({"to": "worker"})), ("mesh_members", json!({}))]);
    let server = ModelServer::start([both, answer("stopped")]);
    let project = fleet(&server, "", "", "sleep(1e6)");
    let child = project.spawn(&["run", "--trust", "--id", "first", "go"]);
    let results =
        || project.ledger().query_row("SELECT count(*) FROM transcript WHERE place > 0", [], |row| row.get(0));
    wait_until(|| project.count_events("session_started") == 2 && results() == Ok(3));
    kill(child);
    assert_eq!(project.run(&["--continue", "first", "Stop that"]).result(), "stopped");
    let results = server.results(1);
    assert!(
        results.len() == 2 && results[0].contains("interrupted") && results[1].contains("Counts words"),
        "{results:?}"
    );
    assert_eq!(server.requests()[1]["messages"][5]["content"], "Task from operator:\nStop that");
    let first = project.rhizo(&["trace", "--json", "first"]).json();
    assert!(first["tasks"].as_array().unwrap().iter().all(|task| task["outcome"] == "cancelled"), "{first}");
}

#[test]
fn after_compaction_the_open_tasks_are_restated_and_long_results_come_as_previews() {
    let mut turn = 0;
    let server = ModelServer::with(move |request| {
        let restated =
            request["messages"][1]["content"].as_str().unwrap().lines().filter(|line| line.contains("to worker, open"));
        let tasks: Vec<Value> = restated.map(|line| json!({ "task": line[2..34] })).collect();
        turn += 1;
        match turn {
            1 => calls(&vec![("mesh_start", json!({"to": "worker"})); 8]),
            2 => failure(400, "", "This model's maximum context length is 32768 tokens"),
            3 => answer("I did some things."),
            4 => calls(
                &tasks
                    .into_iter()
                    .map(|task| ("mesh_wait", task))
                    .chain([("files_write", json!({"path": "open", "text": ""}))])
                    .collect::<Vec<_>>(),
            ),
            5 => calls(&[("mesh_read", json!({ "task": tasks[0]["task"], "offset": 39_990 }))]),
            _ => answer("done"),
        }
    });
    let worker =
        "while (!(await files.glob({pattern: 'open'})).paths.length) await sleep(20); return 'x'.repeat(40000) + 'END'";
    let project = fleet(&server, "context_window = 32768", "tools.files = 'write'", worker);
    assert_eq!(project.run(&["Gather"]).result(), "done");
    let (summary, results) = (server.requests()[3]["messages"].clone(), server.results(5));
    assert!(
        summary.as_array().unwrap().len() == 2
            && summary[1].to_string().contains("Gather")
            && summary[1].to_string().contains("some things")
    );
    assert!(
        results.len() == 10
            && results[..8].iter().all(|it| it.len() < 4096 && it.contains("`mesh.read` gives the rest")),
        "{results:?}"
    );
    assert_eq!(results[9], "xxxxxxxxxxEND");
}

#[test]
fn compaction_starts_before_the_window_fills() {
    let mut turns = 0;
    let server = ModelServer::with(move |request| match request["tools"].as_array().is_none_or(Vec::is_empty) {
        true => answer("A summary."),
        false => {
            turns += 1;
            if turns > 8 { answer("done") } else { calls(&[("execute", json!({"code": "'x'.repeat(9000)"}))]) }
        }
    });
    let project = fleet(&server, "context_window = 12000", "expose = 'code'", "");
    assert_eq!(project.run(&["go"]).result(), "done");
    assert!(
        project.count_events("compacted") > 0 && server.requests().iter().all(|it| it.to_string().len() < 12_000 * 4)
    );
}

#[test]
fn an_answer_that_does_not_fit_the_schema_is_corrected_twice_and_then_fails() {
    let server = ModelServer::start([r#"{"n": "3"}"#, "```json\n{\"n\": 3}\n```", "a", "b", "c"].map(answer));
    let project = plain(&server);
    project
        .write("schema.json", json!({ "properties": { "n": { "type": "integer" } }, "required": ["n"] }).to_string());
    assert_eq!(project.run(&["--schema", "schema.json", "go"]).result(), json!({ "n": 3 }));
    project.run(&["--schema", "schema.json", "go"]).fails("InvalidOutput");
    assert_eq!(server.requests().len(), 5);
}

#[test]
fn each_limit_stops_a_model_that_would_not_and_is_named() {
    let model = "price = { input = 1, output = 1000 }\nmax_output_tokens = 10";
    for (limit, key, requests) in [
        ("[limits]\nrequests = 3", "limits.requests", 3..=3),
        ("[limits]\ntokens = 2500", "limits.tokens", 1..=22),
        ("[limits]\ncost_usd = 0.05", "limits.cost_usd", 4..=4),
        ("limits.requests = 2", "agents.lead.limits.requests", 2..=2),
        ("[limits.mesh]\ncost_usd = 0.03", "limits.mesh.cost_usd", 2..=2),
    ] {
        let server = ModelServer::with(|_| look());
        let project = fleet(&server, model, &format!("expose = 'code'\n{limit}"), "");
        let message = project.run(&["go"]).exits(3).fails("BudgetExceeded");
        assert!(
            message.contains(&format!("`{key}`")) && requests.contains(&server.requests().len()),
            "{message} {}",
            server.requests().len()
        );
    }
    let server = ModelServer::with(|_| look());
    let project = fleet(&server, model, "", "mesh.delegate({to: 'lead', input: 'go', budget_usd: 0.04})");
    assert!(project.run(&["--to", "worker"]).fails("BudgetExceeded").contains("`budget_usd`"));
    assert!(plain(&server).run(&["--budget", "1", "go"]).exits(2).fails("InvalidConfig").contains("price"));
}

#[test]
fn a_stopped_session_goes_on_and_an_agents_account_spans_its_tasks() {
    let server = ModelServer::start([look(), answer("done")]);
    let project =
        fleet(&server, "price = { input = 2, output = 10 }", "limits.requests = 2\n[limits]\nrequests = 1", "");
    project.run(&["--id", "a", "go"]).exits(3);
    assert_eq!(project.run(&["--continue", "a"]).result(), "done");
    assert!(server.results(1)[0].contains("Counts words"));
    assert!(project.run(&["again"]).fails("BudgetExceeded").contains("agents.lead.limits.requests"));
    let cost = project.rhizo(&["cost", "--json"]).json();
    assert_eq!(cost["agents"], json!({ "lead": { "input_tokens": 200, "output_tokens": 20, "cost_usd": 0.0006 } }));
    assert_eq!(
        cost["limits"],
        json!([{ "limit": "agents.lead.limits.requests", "used": 2.0, "most": 2.0, "per": "24h" }])
    );
    assert_eq!(project.rhizo(&["cost", "--json", "a"]).json()["total"]["input_tokens"], 100);
}

#[test]
fn a_killed_request_is_charged_its_reservation_once_and_one_without_usage_by_its_size() {
    let unreported =
        stream(&[delta(json!({"content": "ok"})), json!({"choices": [{"delta": {}, "finish_reason": "stop"}]})]);
    let server = ModelServer::start([SILENCE.into(), unreported]);
    let project = fleet(&server, "max_output_tokens = 500", "", "");
    let child = project.spawn(&["run", "--trust", "--id", "k", "go"]);
    wait_until(|| server.requests().len() == 1);
    kill(child);
    for _ in 0..2 {
        let usage = project.run(&["--id", "k"]).exits(0).json()["usage"].take();
        assert!(
            (501..1000).contains(&usage["output_tokens"].as_u64().unwrap()) && usage["estimated"] == true,
            "{usage}"
        );
    }
    assert!(project.rhizo(&["cost"]).stdout.contains('~'));
}
