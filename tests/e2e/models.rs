//! The model loop, against a scripted HTTP server.

use serde_json::{Value, json};

use crate::support::{
    Project, Ran, kill,
    model_server::{ModelServer, SILENCE, answer, calls, delta, failure, finish, stream},
    wait_until,
};

pub(crate) fn fleet(server: &ModelServer, model: &str, lead: &str, worker: &str) -> Project {
    let preamble = format!(
        "[models.m]\napi = 'openai-chat'\nname = 'scripted'\nbase_url = '{}'\n{model}\n[agents.lead]\nmodel = 'm'\n{lead}",
        server.url
    );
    Project::of_scripts(&preamble, &[("worker", "description = 'Counts words'", worker)])
}

pub(crate) fn plain(server: &ModelServer) -> Project {
    fleet(server, "", "", "task.input.split(' ').length")
}

fn tool_names(request: &Value) -> Vec<&str> {
    request["tools"].as_array().unwrap().iter().map(|tool| tool["function"]["name"].as_str().unwrap()).collect()
}

#[test]
fn a_model_lead_delegates_to_a_worker_and_answers_from_the_reply() {
    let server = ModelServer::start([
        calls(&[("mesh_delegate", json!({"to": "worker", "input": "one two three"}))]),
        answer("There are 3 words."),
    ]);
    let model = "api_key_env = 'KEY'\nprice = { input = 2, output = 10 }";
    let project = fleet(&server, model, "instructions = 'Never count yourself.'", "task.input.split(' ').length");
    let ran = Ran::from(
        project
            .command(&["run", "--json", "--trust", "Count: one two three"])
            .env("KEY", "sk-secret")
            .output()
            .unwrap(),
    );
    assert_eq!(ran.json()["usage"], json!({"input_tokens": 200, "output_tokens": 20, "cost_usd": 0.0006}));
    assert_eq!(ran.result(), "There are 3 words.");

    let (requests, worker) = (server.requests(), project.tasks()[1]["task"].clone());
    assert!(requests[0]["model"] == "scripted" && server.head().contains("authorization: Bearer sk-secret"));
    let system = requests[0]["messages"][0]["content"].as_str().unwrap();
    assert!(system.contains("Never count yourself.") && system.contains("- worker: Counts words"), "{system}");
    assert_eq!(requests[0]["messages"][1]["content"], "Task from operator:\nCount: one two three");
    assert_eq!(server.results(1), [format!("Reply from worker to task {}:\n3", worker.as_str().unwrap())]);
    assert_eq!(requests[1]["messages"][3]["tool_call_id"], requests[1]["messages"][2]["tool_calls"][0]["id"]);
}

#[test]
fn execute_runs_code_and_its_failures_go_back_to_the_model() {
    let code = |code: &str| ("execute", json!({ "code": code }));
    let first = [
        code("console.log('hi'); return mesh.delegate({to: 'worker', input: 'a b'})"),
        code("nope()"),
        ("files_write", json!({"path": "x", "text": ""})),
        ("files_read", json!({"path": 1})),
    ];
    let server = ModelServer::start([calls(&first), answer("done")]);
    assert_eq!(plain(&server).run(&["go"]).result(), "done");
    let results = server.results(1);
    assert_eq!(results[0], r#"{"result":2,"logs":["hi"]}"#);
    assert_eq!(serde_json::from_str::<Value>(&results[1]).unwrap()["error"]["code"], "GuestThrew");
    assert!(results[2].starts_with("Error (UnknownOperation): ") && results[3].starts_with("Error (InvalidInput): "));
}

#[test]
fn a_long_reply_reaches_the_model_cut_and_marked() {
    let server = ModelServer::start([calls(&[("mesh_delegate", json!({"to": "worker"}))]), answer("ok")]);
    fleet(&server, "", "", "'€'.repeat(30000)").run(&["go"]).exits(0);
    let reply = &server.results(1)[0];
    assert!(
        reply.starts_with("Reply from worker")
            && reply.contains("€…\n[truncated from 90000 bytes")
            && reply.len() <= 65536
    );
}

#[test]
fn a_model_is_offered_only_what_it_is_granted() {
    let server = ModelServer::start([answer("a"), answer("b"), answer("c")]);
    for lead in ["", "expose = 'code'", "expose = 'direct'\ntools = { files = 'none', mesh = 'read' }"] {
        fleet(&server, "", lead, "").run(&["go"]).exits(0);
    }
    let requests = server.requests();
    let both = tool_names(&requests[0]);
    assert!(both.contains(&"execute") && both.contains(&"files_read") && !both.contains(&"files_write"), "{both:?}");
    assert_eq!(
        (tool_names(&requests[1]), tool_names(&requests[2])),
        (vec!["execute"], vec!["mesh_members", "user_ask"])
    );
}

#[test]
fn an_empty_task_is_refused_without_a_request() {
    let server = ModelServer::start([]);
    let project = plain(&server);
    for args in [&[][..], &[" \n"], &["--input-json", "null"]] {
        assert!(project.run(args).fails("InvalidInput").contains("empty"));
    }
    assert_eq!(server.requests().len(), 0);
}

#[test]
fn a_429_a_500_and_a_stream_cut_inside_the_arguments_are_retried() {
    let cut = delta(
        json!({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "mesh_delegate", "arguments": "{\"to\": \"worker\"}"}}]}),
    );
    let server = ModelServer::start([
        stream(&[cut]),
        failure(429, "retry-after: 0\r\n", "slow down"),
        failure(500, "retry-after: 0\r\n", "oops"),
        answer("ok"),
    ]);
    let project = plain(&server);
    assert_eq!(project.run(&["go"]).says("slow down").result(), "ok");
    let requests = server.requests();
    assert!(requests.len() == 4 && requests.iter().all(|request| *request == requests[0]));
    assert_eq!(project.tasks().len(), 1, "the cut call never ran");
}

#[test]
fn a_refusal_is_neither_retried_nor_allowed_to_leak_the_key() {
    let server = ModelServer::start([failure(401, "", "bad key sk-secret")]);
    let project = fleet(&server, "api_key_env = 'KEY'", "", "");
    let ran = Ran::from(project.command(&["run", "--json", "--trust", "go"]).env("KEY", "sk-secret").output().unwrap());
    assert!(ran.fails("ModelFailed").ends_with("HTTP 401 Unauthorized: bad key [key]"));
    assert_eq!(server.requests().len(), 1);
}

#[test]
fn calls_without_an_index_are_separate_and_a_vendors_field_goes_back_unchanged() {
    let call = |call: Value| delta(json!({ "tool_calls": [call] }));
    let vendor = json!({"google": {"thought_signature": "abc"}});
    let first = stream(&[
        call(json!({"id": "a", "function": {"name": "mesh_members", "arguments": ""}, "extra_content": vendor})),
        call(json!({"id": "b", "function": {"name": "files_glob", "arguments": "{\"pattern\":"}})),
        call(json!({"function": {"arguments": "\"*.js\"}"}})),
        call(json!({"id": "c", "function": {"name": "files_glob", "arguments": "{\"pattern\": \"*"}})),
        json!({"choices": [], "usage": {"prompt_tokens": 0, "completion_tokens": 2}}),
        finish("stop", 0, 40),
        delta(json!({})),
    ]);
    let server = ModelServer::start([first, answer("ok")]);
    let usage = plain(&server).run(&["go"]).exits(0).json()["usage"].take();
    assert_eq!(usage, json!({"input_tokens": 100, "output_tokens": 50, "cost_usd": null}));
    let results = server.results(1);
    assert!(
        results[0].contains("Counts words") && results[1] == "worker.js" && results[2].contains("InvalidInput"),
        "{results:?}"
    );
    assert_eq!(server.requests()[1]["messages"][2]["tool_calls"][0]["extra_content"], vendor);
}

#[test]
fn a_killed_conversation_goes_on_without_asking_or_writing_again() {
    let code = "await files.edit({path: 'log', old: 'end', new: 'once end'}); return mesh.delegate({to: 'worker'})";
    let server = ModelServer::start([
        calls(&[("execute", json!({ "code": code })), ("mesh_delegate", json!({"to": "worker"}))]),
        answer("done"),
    ]);
    let gate = "while (!(await files.glob({pattern: 'open'})).paths.length) await sleep(10); return 'passed'";
    let project = fleet(&server, "", "tools.files = 'write'", gate);
    project.write("log", "end");
    let child = project.spawn(&["run", "--trust", "--id", "k", "go"]);
    wait_until(|| project.count_events("session_started") == 3);
    kill(child);
    project.write("open", "");
    assert_eq!(project.run(&["--id", "k", "go"]).result(), "done");
    assert_eq!((server.requests().len(), project.tasks().len(), project.read("log").as_str()), (2, 3, "once end"));
    assert_eq!(server.results(1)[0], r#"{"result":"passed"}"#);
}

#[test]
fn a_silent_stream_is_given_up_and_asked_for_again() {
    let server = ModelServer::start([SILENCE.into(), answer("ok")]);
    let ran = fleet(&server, "idle_timeout = '300ms'", "", "").run(&["go"]).says("silent for");
    assert!(ran.json()["usage"]["output_tokens"] == 10 && ran.result() == "ok");
}

#[test]
fn the_fleet_has_no_more_requests_at_a_provider_than_its_cap() {
    let server = ModelServer::start(vec![SILENCE.into(); 4]);
    let project = fleet(
        &server,
        "concurrency = 2",
        "",
        "Promise.all([1, 2, 3, 4].map(() => mesh.delegate({to: 'lead', input: 'go'})))",
    );
    let child = project.spawn(&["run", "--trust", "--to", "worker"]);
    wait_until(|| server.requests().len() >= 2 && project.count_events("session_started") == 5);
    std::thread::sleep(std::time::Duration::from_millis(300));
    kill(child);
    assert_eq!(server.requests().len(), 2);
}

#[test]
fn a_named_model_needs_no_fleet_file_but_its_key_and_gets_the_projects_instructions() {
    let (server, project) = (ModelServer::start([answer("hello")]), Project::new());
    project.write("AGENTS.md", "\u{feff}Use tabs.\r\n");
    let run = ["run", "--json", "--model", "openrouter/some/model", "go"];
    assert!(project.rhizo(&run).exits(2).fails("InvalidConfig").contains("OPENROUTER_API_KEY") && !project.has_state());
    let keyed =
        project.command(&run).envs([("OPENROUTER_API_KEY", "k"), ("OPENROUTER_BASE_URL", &server.url)]).output();
    assert_eq!(Ran::from(keyed.unwrap()).result(), "hello");
    let request = server.requests().remove(0);
    assert!(
        request["model"] == "some/model"
            && request["messages"][0]["content"].as_str().unwrap().contains("\n\nUse tabs.")
    );
}

#[test]
fn a_named_model_that_no_agent_would_use_is_warned_of() {
    let project = Project::of_scripts("", &[("counter", "", "return 1")]);
    let ran = project.rhizo(&["run", "--json", "--model", "ollama/m", "go"]);
    assert_eq!(ran.says("--model changes nothing").result(), 1);
    assert!(!project.rhizo(&["run", "go"]).exits(0).stderr.contains("--model"));
}
