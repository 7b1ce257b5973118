//! Waiting out a provider's trouble, and going on with a fallback.

use std::{
    net::TcpListener,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::{
    dialects::PIXEL,
    models::{fleet, plain},
    providers::team,
    support::{
        Project, Ran, kill,
        model_server::{
            ModelServer, SILENCE, answer, calls, delta, failure, finish, raw_stream, refusal, stream, unfinished,
        },
        provider::{
            Provider,
            Reply::{Call, Raw, Text},
        },
        wait_until,
    },
};

impl Project {
    /// The sessions that wait for a provider.
    fn provider_waits(&self) -> Vec<Value> {
        let sessions = self.rhizo(&["ps", "--json"]).json()["sessions"].take();
        sessions.as_array().into_iter().flatten().filter(|it| it["waits_for"] == "provider").cloned().collect()
    }
}

fn overload_in_stream() -> String {
    let start =
        json!({ "type": "message_start", "message": { "usage": { "input_tokens": 20_000, "output_tokens": 1 } } });
    stream(&[start, json!({ "type": "error", "error": { "type": "overloaded_error", "message": "Overloaded" } })])
}

#[test]
fn an_overload_is_waited_out() {
    let mut began = None;
    let provider =
        Provider::with("anthropic", move |_| match began.get_or_insert(Instant::now()).elapsed().as_secs() {
            ..7 => Raw(refusal(529, "", &json!({ "type": "overloaded_error", "message": "Overloaded" }))),
            seconds @ ..18 => Raw(failure(503, &format!("retry-after: {}\r\n", 18 - seconds), "busy")),
            _ => Text("ok"),
        });
    let ran = provider.run(&team(""), &["go"]).says("HTTP 529: Overloaded");
    assert_eq!(ran.json()["usage"], json!({ "input_tokens": 100, "output_tokens": 10, "cost_usd": 0.0003 }));
}

#[test]
fn a_hint_in_a_header_a_body_or_a_stream_is_obeyed_and_shown() {
    let details = json!([{ "@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "600s" }]);
    let in_text =
        json!({ "code": "rate_limit_exceeded", "message": "Rate limit reached. Please try again in 9m59.9s." });
    for (name, hint) in [
        ("anthropic", failure(429, "retry-after: 600\r\n", "Rate limit reached")),
        ("gemini", refusal(429, "", &json!({ "code": 429, "message": "Rate limit reached", "details": details }))),
        ("openai", stream(&[json!({ "type": "response.failed", "response": { "error": in_text } })])),
    ] {
        let provider = Provider::start(name, [Raw(hint)]);
        let project = team("");
        let child = provider.serve(&mut project.command(&["run", "--model", provider.model, "go"])).spawn().unwrap();
        wait_until(|| project.count_events("model_retried") == 1 && project.provider_waits().len() == 1);
        let wait = project.provider_waits().remove(0);
        let seconds = (wait["until"].as_u64().unwrap() - wait["since"].as_u64().unwrap()) / 1000;
        assert!(
            (599..660).contains(&seconds) && wait["detail"].as_str().unwrap().starts_with(provider.model),
            "{wait}"
        );
        let shown = project.rhizo(&["ps"]).stdout;
        assert!(shown.contains("its provider, until ") && shown.contains("Rate limit reached"), "{shown}");
        kill(child);
    }
}

#[test]
fn every_session_obeys_one_hint_and_a_restart_does_not_shorten_it() {
    let asked = Arc::new(Mutex::new(Vec::new()));
    let times = asked.clone();
    let server = ModelServer::with(move |_| {
        let mut times = times.lock().unwrap();
        times.push(Instant::now());
        if times.len() == 1 { failure(429, "retry-after: 8\r\n", "slow down") } else { answer("ok") }
    });
    let project = fleet(
        &server,
        "concurrency = 1",
        "",
        "Promise.all([1, 2, 3].map((input) => mesh.delegate({to: 'lead', input})))",
    );
    let child = project.spawn(&["run", "--trust", "--id", "k", "--to", "worker"]);
    wait_until(|| project.count_events("model_retried") == 1 && project.provider_waits().len() == 3);
    kill(child);
    assert_eq!(project.run(&["--id", "k", "--to", "worker"]).result(), json!(["ok", "ok", "ok"]));
    let times = asked.lock().unwrap();
    assert!(times.len() == 4 && times[1] - times[0] >= Duration::from_millis(7990), "{times:?}");
}

#[test]
fn a_lasting_failure_ends_at_once_in_the_providers_words_and_costs_nothing() {
    let spent = json!({ "type": "rate_limit_error", "message": "Words.", "details": { "error_code": "enforced_spend_limit_reached" } });
    let daily =
        json!([{ "violations": [{ "quotaId": "GenerateRequestsPerDayPerProjectPerModel" }] }, { "retryDelay": "20s" }]);
    let blocked =
        json!({ "type": "response.failed", "response": { "error": { "code": "cyber_policy", "message": "Words." } } });
    let refused = json!({ "stop_reason": "refusal", "stop_details": { "category": "cyber", "explanation": "Words." } });
    let feedback = json!({ "promptFeedback": { "blockReason": "OTHER", "blockReasonMessage": "Words." }, "usageMetadata": { "promptTokenCount": 900 } });
    for (name, lasting) in [
        ("anthropic", refusal(429, "", &spent)),
        ("anthropic", failure(401, "", "Words.")),
        (
            "anthropic",
            stream(&[
                json!({ "type": "message_delta", "delta": refused, "usage": { "input_tokens": 900, "output_tokens": 0 } }),
            ]),
        ),
        ("openai", refusal(429, "", &json!({ "code": "insufficient_quota", "message": "Words." }))),
        ("openai", stream(&[blocked])),
        ("gemini", refusal(429, "", &json!({ "message": "Words.", "details": daily }))),
        ("gemini", stream(&[feedback])),
        ("deepseek", failure(402, "", "Words.")),
    ] {
        let provider = Provider::start(name, [Raw(lasting)]);
        let ran = provider.run(&team(""), &["go"]);
        assert_eq!((&ran.json()["usage"]["cost_usd"], provider.requests().len()), (&json!(0.0), 1), "{}", ran.stdout);
        assert!(ran.fails("ModelFailed").ends_with("Words."));
    }
}

fn at(url: &str) -> Project {
    team(&format!("model = 'm'\n[models.m]\napi = 'openai-chat'\nname = 'm'\nbase_url = '{url}'"))
}

#[test]
fn an_endpoint_that_is_no_models_is_not_waited_for() {
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let message = at(&format!("http://{closed}/v1")).run(&["go"]).fails("ModelFailed");
    assert!(message.contains("failed 3 times") && message.contains("refused"), "{message}");

    let page = || String::from("HTTP/1.1 200 OK\r\ncontent-type: text/html\r\nconnection: close\r\n\r\n<p>Hello");
    assert!(plain(&ModelServer::with(move |_| page())).run(&["go"]).fails("ModelFailed").contains("a web page"));
    let first = calls(&[("mesh_members", json!({}))]);
    let in_maintenance = ModelServer::start([first, page(), page(), page(), answer("ok")]);
    assert_eq!(plain(&in_maintenance).run(&["go"]).result(), "ok");
}

#[test]
fn an_unknown_authority_ends_at_once() {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let project = at(&format!("https://{address}/v1"));
    let openssl = |words: &str| project.program("openssl", &words.split(' ').collect::<Vec<_>>());
    let making = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=x -keyout key -out cert";
    Ran::from(openssl(making).output().unwrap()).exits(0);
    let server = openssl(&format!("s_server -www -key key -cert cert -accept {address}")).spawn().unwrap();
    wait_until(|| std::net::TcpStream::connect(address).is_ok());
    let ran = project.run(&["go"]);
    kill(server);
    let message = ran.fails("ModelFailed");
    assert!(message.contains(" failed: ") && message.contains("certificate"), "{message}");
}

#[test]
fn retries_end_at_their_limit_or_before_the_tasks_deadline() {
    let server = ModelServer::with(|_| failure(503, "", "busy"));
    let message = fleet(&server, "retry_for = '2s'", "", "").run(&["go"]).fails("ModelFailed");
    assert!(
        message.contains("HTTP 503 Service Unavailable: busy") && message.ends_with("`retry_for` of 2s"),
        "{message}"
    );
    let server = ModelServer::with(|_| failure(429, "retry-after: 900\r\n", "later"));
    assert!(plain(&server).run(&["--timeout", "10m", "go"]).fails("ModelFailed").ends_with("the task's deadline"));
}

#[test]
fn only_what_was_generated_is_charged() {
    let provider = Provider::start("anthropic", vec![Raw(overload_in_stream()); 3].into_iter().chain([Text("ok")]));
    let usage = provider.run(&team(""), &["go"]).exits(0).json()["usage"].take();
    assert_eq!(usage, json!({ "input_tokens": 100, "output_tokens": 10, "cost_usd": 0.0003 }));

    let start = json!({ "type": "message_start", "message": { "usage": { "input_tokens": 100, "cache_read_input_tokens": 50_000 } } });
    let some = json!({ "type": "content_block_start", "content_block": { "type": "text", "text": "x".repeat(3000) } });
    let provider = Provider::start("anthropic", [Raw(stream(&[start, some])), Raw(raw_stream("")), Text("ok")]);
    let usage = provider.run(&team(""), &["go"]).exits(0).json()["usage"].take();
    let output = usage["output_tokens"].as_u64().unwrap();
    assert!(usage["input_tokens"] == 200 && (1010..2000).contains(&output) && usage["estimated"] == true, "{usage}");
}

#[test]
fn a_cancelled_request_is_charged_by_its_progress_and_not_for_its_cap() {
    let server = ModelServer::start([unfinished(&[delta(json!({ "content": "x".repeat(300) }))])]);
    let project = fleet(&server, "price = { input = 1, output = 1 }", "", "");
    let child = project.spawn(&["run", "--json", "--trust", "--id", "k", "go"]);
    wait_until(|| server.requests().len() == 1);
    project.rhizo(&["cancel", "k"]).exits(0);
    let usage = Ran::from(child.wait_with_output().unwrap()).json()["usage"].take();
    assert!(usage["output_tokens"].as_u64() < Some(4000) && usage["input_tokens"].as_u64() > Some(500), "{usage}");
}

#[test]
fn a_stop_charges_a_request_by_its_progress_and_after_a_kill_cost_shows_what_is_held() {
    let server = ModelServer::with(|_| unfinished(&[delta(json!({ "content": "x" }))]));
    let project = fleet(&server, "price = { input = 1, output = 1 }", "", "");
    let child = project.spawn(&["run", "--trust", "--id", "k", "go"]);
    wait_until(|| server.requests().len() == 1);
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    child.wait_with_output().unwrap();
    let cost = project.report(&["cost"]);
    assert!(
        (1..4000).contains(&cost["total"]["output_tokens"].as_u64().unwrap()) && cost["reserved"].is_null(),
        "{cost}"
    );

    let child = project.spawn(&["run", "--trust", "--id", "k", "go"]);
    wait_until(|| server.requests().len() == 2);
    kill(child);
    assert_eq!(project.report(&["cost"])["reserved"]["output_tokens"], 16_384);
}

#[test]
fn a_count_of_zero_is_no_count() {
    let server = ModelServer::start([stream(&[delta(json!({ "content": "x".repeat(3000) })), finish("stop", 0, 0)])]);
    let usage = plain(&server).run(&["go"]).exits(0).json()["usage"].take();
    assert!(usage["output_tokens"].as_u64() >= Some(1000) && usage["estimated"] == true, "{usage}");
}

#[test]
fn a_router_that_bills_more_than_was_assumed_stays_within_the_budget() {
    let call = json!({ "tool_calls": [{ "id": "c", "function": { "name": "mesh_members", "arguments": "{}" } }] });
    let usage = json!({ "prompt_tokens": 2000, "completion_tokens": 10, "cost": 0.9 });
    let dear = stream(&[delta(call), json!({ "choices": [{ "finish_reason": "tool_calls" }], "usage": usage })]);
    let provider = Provider::with("openrouter", move |_| Raw(dear.clone()));
    let ran = run_with(&team("model = 'openrouter/any/thing'"), &[&provider], &["--budget", "1", "go"]);
    assert_eq!(ran.json()["usage"]["cost_usd"], 0.9);
    ran.fails("BudgetExceeded");
}

#[test]
fn the_branch_of_a_coder_whose_model_has_failed_is_marked() {
    let write = calls(&[("files_write", json!({ "path": "half", "text": "x" }))]);
    let server = ModelServer::start([write, failure(400, "", "Your credit balance is too low")]);
    let coder = "workspace = 'worktree'\ntools.files = 'write'";
    let project =
        fleet(&server, "", coder, "await mesh.delegate({to: 'lead', input: 'go'}).catch(() => {}); return 'Done.'");
    project.commit_once();
    let ran = project.rhizo(&["run", "--trust", "--id", "k", "--to", "worker"]).exits(0);
    ran.says("credit balance is too low").says("ended as failed, so the work may be half done");
    project.merge(&["k"]).says("may be half done");
}

fn run_with(project: &Project, providers: &[&Provider], args: &[&str]) -> Ran {
    let mut command = project.command(&[&["run", "--json", "--trust"], args].concat());
    for provider in providers {
        provider.serve(&mut command);
    }
    command.output().unwrap().into()
}

const WITH_FALLBACK: &str = "model = 'anthropic/claude-sonnet-5-5'\nfallback = ['deepseek/deepseek-v4-pro']";

#[test]
fn a_fallback_goes_on_with_the_conversation_at_its_own_price_and_without_images() {
    let view = Call("images_view", json!({ "path": "a.png" }));
    let first = Provider::start("anthropic", [view].into_iter().chain(vec![Raw(overload_in_stream()); 3]));
    let second = Provider::start("deepseek", [Call("mesh_members", json!({})), Text("done")]);
    let project =
        team(&format!("{WITH_FALLBACK}\n[models.'deepseek/deepseek-v4-pro']\nprice = {{ input = 100, output = 0 }}"));
    project.write("a.png", PIXEL);
    let ran = run_with(&project, &[&first, &second], &["go"]).says("goes on with the model deepseek/");
    assert_eq!((&ran.json()["usage"]["cost_usd"], first.requests().len()), (&json!(0.0203), 4));
    let sent = second.requests()[0].to_string();
    assert!(
        sent.contains("images_view") && sent.contains("images are left out") && !sent.contains("iVBORw0KGgo"),
        "{sent}"
    );
}

#[test]
fn a_fallback_at_the_same_provider_is_not_held_back_and_stays_after_a_kill() {
    let mut turns = 0;
    let provider = Provider::with("anthropic", move |request| {
        if request["model"] == "claude-sonnet-5-5" {
            return Raw(failure(429, "retry-after: 600\r\n", "later"));
        }
        turns += 1;
        if turns == 1 { Raw(SILENCE.into()) } else { Text("done") }
    });
    let project = team("model = 'anthropic/claude-sonnet-5-5'\nfallback = ['anthropic/claude-haiku-5-5']");
    let child = provider.serve(&mut project.command(&["run", "--trust", "--id", "k", "go"])).spawn().unwrap();
    wait_until(|| provider.requests().len() == 2);
    kill(child);
    assert_eq!(run_with(&project, &[&provider], &["--id", "k", "go"]).result(), "done");
    assert_eq!(provider.requests().len(), 3);
}

#[test]
fn a_model_that_cannot_be_corrected_is_replaced_and_a_fallback_beyond_the_budget_is_passed_over() {
    let empty = Provider::with("anthropic", |_| Text(""));
    let second = Provider::start("deepseek", [Call("mesh_members", json!({})), Text("done")]);
    assert_eq!(
        run_with(&team(WITH_FALLBACK), &[&empty, &second], &["go"]).says("only empty responses").result(),
        "done"
    );
    assert_eq!(empty.requests().len(), 3);

    let busy = Provider::start("anthropic", vec![Raw(overload_in_stream()); 3].into_iter().chain([Text("back")]));
    let project =
        team(&format!("{WITH_FALLBACK}\n[models.'deepseek/deepseek-v4-pro']\nprice = {{ input = 900, output = 900 }}"));
    assert_eq!(run_with(&project, &[&busy, &second], &["--budget", "0.05", "go"]).result(), "back");
}

#[test]
fn when_every_model_fails_each_is_quoted_and_the_model_flag_leaves_no_fallback() {
    let first = Provider::with("anthropic", |_| Raw(failure(401, "", "bad key")));
    let second = Provider::start("deepseek", [Raw(failure(402, "", "Insufficient Balance"))]);
    let project = team(WITH_FALLBACK);
    assert!(run_with(&project, &[&first], &["go"]).exits(2).fails("InvalidConfig").contains("DEEPSEEK_API_KEY"));
    let message = run_with(&project, &[&first, &second], &["go"]).fails("ModelFailed");
    assert!(
        message.contains("bad key; its fallback `deepseek/") && message.ends_with("Insufficient Balance"),
        "{message}"
    );
    run_with(&project, &[&first, &second], &["--model", first.model, "go"]).exits(1);
    assert_eq!(second.requests().len(), 1);
}
