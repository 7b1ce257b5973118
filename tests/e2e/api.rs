//! The service's HTTP API.

use std::{net::TcpStream, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};

use crate::{
    models,
    service::ASK,
    support::{
        Project,
        api::Api,
        model_server::{ModelServer, answer, calls, delta, finish, stream, unfinished},
        service::Service,
        wait_until,
        worktrees::{repository, writing},
    },
};

const LISTEN: &str = "\n[api]\nlisten = 0\n";

fn serve(project: &Project, more: &str) -> (Service, Api) {
    project.write("rhizo.toml", project.read("rhizo.toml") + LISTEN + more);
    (project.up(), Api::of(project))
}

fn ended(api: &Api, task: &str) -> Value {
    api.get(&format!("tasks/{task}?wait=60"))
}

#[test]
fn the_openapi_file_and_the_routes_are_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/schemas/openapi.json");
    let made = Project::new().rhizo(&["api", "openapi"]).exits(0).stdout;
    if std::env::var_os("RHIZO_UPDATE").is_some() {
        std::fs::write(path, &made).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == made, "run the test with RHIZO_UPDATE=1");
    let manual = include_str!("../../docs/api.md");
    for (route, methods) in serde_json::from_str::<Value>(&made).unwrap()["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            assert!(
                manual.contains(&format!("`{} {route}`", method.to_uppercase())),
                "docs/api.md lacks {method} {route}"
            );
        }
    }
}

#[test]
fn it_needs_trust_listens_on_loopback_and_opens_only_to_the_current_token() {
    let project = Project::of_scripts(LISTEN, &[("a", "", "1")]);
    project.rhizo(&["up", "-d"]).exits(2).says("api.listen = 0");
    project.rhizo(&["api"]).exits(2).says("not running");
    let _service = project.up();
    let api = Api::of(&project);
    assert!(api.host.starts_with("127.0.0.1:"));
    assert_eq!(project.state().join("api.token").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    for header in
        ["X: y", "Authorization: Bearer", "Authorization: Bearer wrong", &format!("Authorization: Basic {}", api.token)]
    {
        for line in ["GET /v1/tasks", "POST /v1/tasks", "GET /v1/stream", "GET /v1/openapi.json", "GET /nowhere"] {
            assert_eq!(api.raw(line, header, "").0, 401, "{line} with {header}");
        }
    }
    api.get("tasks");
    project.report(&["api", "token", "--rotate"]);
    api.expect(401, "GET /v1/tasks", "");
    Api::of(&project).get("tasks");

    project.write("rhizo.toml", project.read("rhizo.toml").replace(LISTEN, ""));
    wait_until(|| TcpStream::connect(&api.host).is_err());
    project.rhizo(&["api"]).exits(2).says("has no API");
}

#[test]
fn a_port_that_is_taken_or_misspelt_is_named() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    for (listen, problem) in [
        (port.to_string(), format!("cannot listen on 127.0.0.1:{port}")),
        ("'everywhere'".into(), "neither a port".into()),
    ] {
        let project = Project::of_scripts(&format!("api.listen = {listen}"), &[("a", "", "1")]);
        project.rhizo(&["up", "-d", "--trust"]).exits(2).says(&problem);
    }
}

#[test]
fn tasks_are_sent_once_by_key_waited_for_signalled_listed_and_cancelled() {
    let project = crate::service::fleet();
    let (_service, api) = serve(&project, "");
    let waits = json!({ "input": "return (await mesh.receive({name: 'paid'})).value", "key": "order/17 é" });
    let task = api.send(waits.clone());
    assert_eq!(api.send(waits), task);
    api.refuses(409, "tasks", json!({ "input": "return 2", "key": "order/17 é" }));
    assert_eq!(api.get(&format!("tasks/{task}?wait=1"))["done"], false);
    api.post("tasks/order%2F17%20%C3%A9/signals/paid", json!({ "value": { "cents": 5 }, "key": "event-1" }));
    assert_eq!(ended(&api, &task)["result"], json!({ "cents": 5 }));

    let failing = api.send(json!({ "input": "throw new Error('No Such Parcel')", "to": "helper", "session": "s" }));
    assert_eq!(ended(&api, &failing)["state"], "failed");
    assert_eq!(project.report(&["sessions"])["sessions"][0]["key"], "s");
    let open = api.send(json!({ "input": ASK }));
    let listed = |query: &str| -> Vec<Value> {
        api.get(&format!("tasks?{query}"))["tasks"].as_array().unwrap().iter().map(|it| it["task"].clone()).collect()
    };
    assert_eq!(listed("state=open"), [json!(open)]);
    assert_eq!(listed("search=parcel+no&to=helper&state=failed"), [json!(failing)]);
    assert_eq!(listed(&format!("before={failing}")), [json!(task)]);
    assert_eq!(api.post(&format!("tasks/{open}/cancel"), json!({}))["cancelled"], true);
    assert_eq!(api.expect(200, &format!("POST /v1/tasks/{open}/cancel"), "")["cancelled"], false);
    let totals = api.get("totals");
    assert_eq!(["open", "completed", "failed", "cancelled"].map(|state| totals[state].as_u64().unwrap()), [0, 1, 1, 1]);
    assert_eq!(api.get("totals?since=9999999999999")["completed"], 0);
}

#[test]
fn a_decision_counts_only_for_the_review_that_was_shown() {
    let project = crate::service::fleet();
    let (_service, api) = serve(&project, "");
    let task = api.send(json!({ "input": ASK }));
    let asked = api.get(&format!("tasks/{task}?wait=60&until=approval"))["approvals"][0].take();
    assert_eq!(asked["review"], json!([["question", "Which?"]]));
    let path = format!("approvals/{}", asked["id"].as_str().unwrap());
    let answering =
        |text: &str, fingerprint: &Value| json!({ "decision": "answer", "text": text, "fingerprint": fingerprint });
    assert!(api.refuses(409, &path, answering("red", &json!("0".repeat(64)))).contains("review it again"));
    assert!(api.refuses(400, &path, json!({ "decision": "answer", "text": "red" })).contains("fingerprint"));
    assert!(api.refuses(400, &path, answering("  ", &asked["fingerprint"])).contains("empty"));
    api.post(&path, answering("blue", &asked["fingerprint"]));
    api.refuses(404, &path, answering("green", &asked["fingerprint"]));
    assert_eq!(ended(&api, &task)["result"], "blue");
    let unattended = api.send(json!({ "input": ASK, "approvals": "deny" }));
    assert_eq!(ended(&api, &unattended)["error"]["code"], "Denied");
}

#[test]
fn bad_requests_are_refused_with_their_cause_and_long_numbers_stay_exact() {
    let project = crate::service::fleet();
    let (_service, api) = serve(&project, "");
    for (status, body, cause) in [
        (400, json!({ "input": " \n " }), "empty"),
        (400, json!({ "inptu": "x" }), "unknown field `inptu`"),
        (400, json!({ "input": "x", "timeout_ms": "5" }), "timeout_ms: invalid type"),
        (400, json!(["x"]), "JSON object"),
        (404, json!({ "input": "x", "to": "laed" }), "`lead`"),
        (400, json!({ "input": "x", "timeout_ms": u32::MAX }), "over the service's own"),
        (400, json!({ "input": "x".repeat(1_500_000) }), "MiB"),
        (413, json!({ "input": "x".repeat(3_000_000) }), "over 2 MiB"),
    ] {
        let message = api.refuses(status, "tasks", body);
        assert!(message.contains(cause), "{cause} in {message}");
    }
    for (status, line) in [
        (404, "GET /v1/tasks/nope"),
        (404, "GET /v2/tasks"),
        (405, "DELETE /v1/tasks"),
        (400, "GET /v1/tasks?state=odd"),
    ] {
        assert!(api.expect(status, line, "")["error"]["message"].is_string());
    }
    assert_eq!(api.get("tasks")["tasks"], json!([]));
    let task = api.expect(200, "POST /v1/tasks", r#"{"input": {"id": 1234567890123456789}}"#);
    assert_eq!(task["input"]["id"], 1_234_567_890_123_456_789_u64);
}

#[test]
fn requests_over_the_rate_are_refused_and_strangers_use_none_of_it() {
    let project = crate::service::fleet();
    let (_service, api) = serve(&project, "rate = 1");
    (0..5).for_each(|_| assert_eq!(api.raw("GET /v1/totals", "X: y", "").0, 401));
    api.get("totals");
    let mut refused = String::new();
    wait_until(|| {
        refused = api.raw("GET /v1/totals", &api.headers(), "").1;
        refused.contains(" 429 ")
    });
    assert!(refused.contains("retry-after: 1") && refused.contains("`rate` under [api]"), "{refused}");
}

#[test]
fn the_stream_gives_text_and_output_as_they_come_and_resumes_from_an_id_without_loss() {
    let command = json!({ "command": "echo building; until [ -e open ]; do sleep .1; done" });
    let function = json!({ "name": "shell_run", "arguments": command.to_string() });
    let server = ModelServer::start([
        stream(&[
            delta(json!({ "content": "I will build." })),
            delta(json!({ "tool_calls": [{ "index": 0, "id": "c", "type": "function", "function": function }] })),
            finish("tool_calls", 100, 10),
        ]),
        answer("It is built."),
        unfinished(&[delta(json!({ "content": "Half a sent" }))]),
    ]);
    let project = models::fleet(&server, "[sandbox]\nallow_unprotected = true", "tools.shell = 'read'", "1");
    let (_service, api) = serve(&project, "");
    let task = api.send(json!({ "input": "Build" }));
    let query = format!("task={task}");
    let mut all =
        Vec::from_iter(api.stream(&query, None).take_while(|sent| sent.data["calls"][0]["output"] != "building\n"));
    project.write("open", "");
    ended(&api, &task);
    all.extend(api.stream(&query, all.iter().rev().find_map(|sent| sent.id)));

    let logged: Vec<&Value> = all.iter().filter(|sent| sent.name == "event").map(|sent| &sent.data).collect();
    let events = api.get(&format!("tasks/{task}/events"));
    assert_eq!(json!(logged), json!(events["events"].as_array().unwrap()[..logged.len()]));
    let text: String =
        all.iter().filter(|sent| sent.name == "text").map(|sent| sent.data["text"].as_str().unwrap()).collect();
    assert_eq!(text, "I will build.It is built.");
    assert!(all.last().is_some_and(|end| end.name == "end" && end.data["result"] == "It is built."));

    let follow_up = api.post(&format!("tasks/{task}/messages"), json!({ "text": "More" }));
    let mut pieces =
        api.stream(&format!("task={}", follow_up["task"].as_str().unwrap()), None).filter(|sent| sent.name == "text");
    assert!(pieces.next().is_some_and(|piece| piece.data["text"] == "Half a sent" && piece.data["done"] == false));
}

#[test]
fn a_message_steers_an_open_task_and_its_transcript_and_cost_can_be_read() {
    let server = ModelServer::start([
        calls(&[("mesh_delegate", json!({ "to": "worker", "input": "count" }))]),
        answer("Stopped."),
    ]);
    let project = models::fleet(&server, crate::terminal::PRICE, "", crate::terminal::GATE);
    let (_service, api) = serve(&project, "");
    let task = api.send(json!({ "input": "Count" }));
    project.waiting_for("reply");
    let delegate = api.get(&format!("tasks/{task}/transcript"))["entries"][1]["task"].take();
    assert_eq!(
        api.post(&format!("tasks/{task}/messages"), json!({ "text": "Stop" })),
        json!({ "task": task, "steered": true })
    );
    ended(&api, &task);
    let entries = api.get(&format!("tasks/{task}/transcript"))["entries"].take();
    let kinds: Vec<&Value> = entries.as_array().unwrap().iter().map(|entry| &entry["kind"]).collect();
    assert_eq!(json!(kinds), json!(["mail", "call", "mail", "words"]));
    assert_eq!(api.get(&format!("tasks/{task}/cost"))["total"]["cost_usd"], 0.04);
    assert_eq!(api.get(&format!("tasks/{task}/tree"))["rows"][1]["task"], delegate);
}

#[test]
fn a_merge_lands_only_the_diff_that_was_reviewed() {
    let project = repository("");
    let (_service, api) = serve(&project, "");
    let task = api.send(
        json!({ "input": format!("{}; {}", writing("b.txt", "new\n"), writing(".envrc", "evil\n")), "key": "k" }),
    );
    ended(&api, &task);
    let reviewed = api.get("tasks/k/diff");
    assert!(reviewed["diff"].as_str().unwrap().contains("+new") && reviewed["runs_later"] == json!([".envrc"]));
    std::fs::write(project.folder_of("k").join("b.txt"), "changed since\n").unwrap();
    api.refuses(409, "tasks/k/merge", json!({ "fingerprint": reviewed["fingerprint"] }));
    let fingerprint = api.get("tasks/k/diff")["fingerprint"].take();
    assert_eq!(
        api.post("tasks/k/merge", json!({ "fingerprint": fingerprint, "check": "false" }))["outcome"],
        "check_failed"
    );
    assert_eq!(api.post("tasks/k/merge", json!({ "fingerprint": fingerprint }))["outcome"], "merged");
    assert!(project.read("b.txt") == "changed since\n" && api.get("tasks/k/diff")["branches"] == json!([]));
}

fn example() -> (Project, Service, Api) {
    let project = Project::new();
    for name in ["rhizo.toml", "releaser.js", "release.py", "release.mts"] {
        project.write(name, std::fs::read(format!("{}/examples/api/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap());
    }
    let service = project.up();
    let api = Api::of(&project);
    (project, service, api)
}

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn outside_clients_in_python_and_typescript_run_a_task_with_an_approval() {
    let (project, _service, api) = example();
    for (client, version) in [("python3 release.py", "1"), ("tsx release.mts", "2")] {
        let run = |typed: &str, version: &str| {
            let mut command = project.program("sh", &["-c", &format!("echo '{typed}' | {client} {version}")]);
            command.env("RHIZO_URL", format!("http://{}", api.host)).env("RHIZO_TOKEN", &api.token);
            crate::support::Ran::from(command.output().unwrap())
        };
        run("y", version).exits(0).prints("outside the sandbox").prints(&format!(": Released {version}\n"));
        run("Not on a Friday", &format!("{version}.1")).exits(1).says("who says: Not on a Friday");
    }
}

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn outside_schemathesis_finds_no_server_error_and_no_reply_that_breaks_the_schema() {
    let (project, _service, api) = example();
    // Real tasks, so that routes are also tried past their first refusal.
    let task = api.send(json!({ "input": "1" }));
    api.post(&format!("tasks/{task}/cancel"), json!({}));
    let settings =
        format!("[[operations]]\ninclude-operation-id = ['getTask', 'stream']\nparameters = {{ task = '{task}' }}\n");
    project.write("schemathesis.toml", settings);
    let description = format!("http://{}/v1/openapi.json", api.host);
    let header = format!("Authorization: Bearer {}", api.token);
    let checks = "not_a_server_error,content_type_conformance,response_schema_conformance,ignored_auth";
    let args = ["run", &description, "--header", &header, "--checks", checks, "--max-examples", "30", "--seed", "1"];
    crate::support::Ran::from(project.program("schemathesis", &args).output().unwrap()).exits(0);
}
