//! A loop stops, with no limit set.

use serde_json::json;

use crate::{
    models::fleet,
    support::model_server::{ModelServer, answer, delta, stream},
};

const PRICED: &str = "context_window = 400000\nprice = { input = 3, output = 15, cache_read = 0.3 }";

/// A model that calls a tool, over 150,000 cached tokens, until it is told to go on.
fn looping() -> ModelServer {
    let mut turn = 0;
    ModelServer::with(move |request| {
        if request["messages"].to_string().contains("Go on") {
            return answer("done");
        }
        turn += 1;
        let function = json!({ "name": "execute", "arguments": json!({ "code": turn.to_string() }).to_string() });
        let call = json!({ "index": 0, "id": format!("c{turn}"), "type": "function", "function": function });
        let usage = json!({
            "prompt_tokens": 150_010, "completion_tokens": 10, "prompt_tokens_details": { "cached_tokens": 150_000 },
        });
        let end = json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": "tool_calls" }], "usage": usage });
        stream(&[delta(json!({ "tool_calls": [call] })), end])
    })
}

#[test]
fn a_priced_model_stops_at_ten_dollars_and_goes_on_as_the_stop_says() {
    let server = looping();
    let project = fleet(&server, PRICED, "", "1");
    let stopped = project
        .rhizo(&["--state", "../state", "run", "--trust", "--id", "k", "loop"])
        .says("too little left of its $10");
    let spent = project.report(&["--state", "../state", "cost", "k"])["total"]["cost_usd"].as_f64().unwrap();
    assert!((9.0..=10.0).contains(&spent), "{spent}");

    let advice = stopped.stderr.lines().find_map(|line| line.strip_prefix("To go on with another budget: rhizo "));
    let words = shlex::split(&advice.unwrap().replace("DOLLARS", "20")).unwrap();
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    assert_eq!(project.rhizo(&words).exits(0).stdout, "done\n");
}

#[test]
fn under_the_service_a_budget_replaces_the_default() {
    let server = looping();
    let project = fleet(&server, &PRICED.replace("0.3", "3"), "", "1");
    let _service = project.up();
    let stopped = project.run(&["--budget", "15", "loop"]).json();
    let spent = stopped["usage"]["cost_usd"].as_f64().unwrap();
    assert!((14.0..=15.0).contains(&spent), "{stopped}");
}

#[test]
fn a_model_without_a_price_runs_and_a_tenth_of_its_cache_reads_count() {
    let server = looping();
    let project = fleet(&server, "context_window = 400000\n[limits]\ntokens = 300000", "", "1");
    assert!(project.run(&["loop"]).fails("BudgetExceeded").contains("`limits.tokens`"));
    // Each counts 15,020, and the next must have room for its whole prompt.
    assert_eq!(server.requests().len(), 10);
}
