//! The real adapters of Codex, Claude and opencode, each on a mock model. `tests/outside/run` installs them.

use serde_json::{Value, json};

use crate::support::{
    Project, Ran,
    model_server::{self, ModelServer, failure, raw_stream, stream},
};

/// Says whether it has seen the first task, and refuses a task that asks for it.
fn model(speak: fn(&str) -> String) -> ModelServer {
    ModelServer::with(move |request| {
        let said = request.to_string();
        if said.contains("Overload") {
            return failure(429, "x-should-retry: false\r\nretry-after: 0\r\n", "rate limited");
        }
        speak(if said.contains("Which word") && said.contains("The word is tide") { "It was tide." } else { "Noted." })
    })
}

fn responses(text: &str) -> String {
    let item = json!({ "type": "message", "id": "m", "role": "assistant", "content": [{ "type": "output_text", "text": text }] });
    let usage = json!({ "input_tokens": 100, "output_tokens": 10, "total_tokens": 110 });
    stream(&[
        json!({ "type": "response.created", "response": { "id": "r" } }),
        json!({ "type": "response.output_item.done", "item": item }),
        json!({ "type": "response.completed", "response": { "id": "r", "usage": usage } }),
    ])
}

fn messages(text: &str) -> String {
    let usage = json!({ "input_tokens": 100, "output_tokens": 10 });
    let message = json!({ "id": format!("msg_{}", text.len()), "type": "message", "role": "assistant", "model": "mock", "content": [], "usage": usage });
    let events = [
        json!({ "type": "message_start", "message": message }),
        json!({ "type": "content_block_start", "index": 0, "content_block": { "type": "text", "text": "" } }),
        json!({ "type": "content_block_delta", "index": 0, "delta": { "type": "text_delta", "text": text } }),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" }, "usage": usage }),
        json!({ "type": "message_stop" }),
    ];
    raw_stream(
        &events
            .iter()
            .map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap()))
            .collect::<String>(),
    )
}

fn run(project: &Project, variables: &[(&str, &str)], args: &[&str]) -> Ran {
    let mut command = project.command(&[&["run", "--json", "--trust"], args].concat());
    command.envs(variables.iter().copied()).output().unwrap().into()
}

/// A task, a follow-up, and a 429. Returns the report of the last.
fn put_through_its_paces(project: &Project, variables: &[(&str, &str)]) -> Value {
    assert_eq!(run(project, variables, &["--id", "k", "The word is tide"]).result(), "Noted.");
    assert_eq!(run(project, variables, &["--continue", "k", "Which word?"]).result(), "It was tide.");
    let failed = run(project, variables, &["Overload"]);
    let report = failed.json();
    failed.fails("ModelFailed");
    report
}

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn outside_codex_completes_a_task_and_a_follow_up_and_fails_on_a_429() {
    let server = model(responses);
    let project = Project::new();
    project.write("rhizo.toml", "[agents.coder]\nacp = ['codex-acp']\nidle_timeout = '1m'");
    let provider = format!(
        "name = 'mock'\nbase_url = '{}'\nwire_api = 'responses'\nrequest_max_retries = 0\nstream_max_retries = 0",
        server.url
    );
    project.write(
        "../user/.codex/config.toml",
        format!("model = 'mock'\nmodel_provider = 'mock'\n[model_providers.mock]\n{provider}"),
    );
    assert_eq!(put_through_its_paces(&project, &[])["usage"]["cost_usd"], 0.0);
    project.rhizo(&["doctor"]).prints("`coder` has no `mode`");

    // With only a key, and no stored login.
    project.write("../user/.codex/config.toml", format!("model = 'mock'\nopenai_base_url = '{}'", server.url));
    assert_eq!(run(&project, &[("OPENAI_API_KEY", "sk-only-a-key")], &["Hello"]).result(), "Noted.");
}

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn outside_claude_completes_a_task_and_a_follow_up_and_fails_on_a_429() {
    let server = model(messages);
    let project = Project::new();
    project.write(
        "rhizo.toml",
        "[agents.coder]\nacp = ['claude-agent-acp']\nidle_timeout = '1m'\npass_env = ['CLAUDE_CODE_MAX_RETRIES']",
    );
    project.write("../user/.keep", "");
    let without_login = run(&project, &[], &["Hello"]);
    assert_eq!(without_login.json()["usage"]["cost_usd"], 0.0);
    without_login.fails("ModelFailed");
    let url = server.url.trim_end_matches("/v1");
    let variables =
        [("ANTHROPIC_BASE_URL", url), ("ANTHROPIC_API_KEY", "sk-ant-mock"), ("CLAUDE_CODE_MAX_RETRIES", "0")];
    assert_eq!(put_through_its_paces(&project, &variables)["usage"]["cost_usd"], 0.0);
}

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn outside_opencode_takes_a_mode_and_a_model_completes_a_task_and_a_follow_up_and_fails_on_a_429() {
    let server = model(model_server::answer);
    let project = Project::new();
    project.write(
        "rhizo.toml",
        "[agents.coder]\nacp = ['opencode', 'acp']\nmode = 'plan'\nmodel = 'mock/second'\nidle_timeout = '1m'",
    );
    let provider = json!({ "npm": "@ai-sdk/openai-compatible", "options": { "baseURL": server.url }, "models": { "first": {}, "second": {} } });
    project.write(
        "../user/.config/opencode/opencode.json",
        json!({ "model": "mock/first", "provider": { "mock": provider } }).to_string(),
    );
    put_through_its_paces(&project, &[]);
    assert!(
        server
            .requests()
            .iter()
            .any(|request| request["model"] == "second" && request.to_string().to_lowercase().contains("plan mode"))
    );
}
