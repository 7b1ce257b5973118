//! The dashboard's server. `tests/browser` has its page, and `api` the routes that it shares with the service.

use serde_json::json;

use crate::{
    service::{ASK, fleet},
    support::{Project, api::Api, service::Lasting},
};

fn dashboard(project: &Project, args: &[&str]) -> (Lasting, Api) {
    let mut server = Lasting(project.spawn(&[&["ui", "--trust"], args].concat()));
    let api = Api::at(&server.first_line());
    (server, api)
}

#[test]
fn it_answers_only_its_own_page_on_loopback_with_the_token() {
    let project = fleet();
    let (_server, api) = dashboard(&project, &[]);
    let host = format!("Host: {}", api.host);
    let own = api.headers();
    let token = &api.token;
    assert!(api.host.starts_with("127.0.0.1:") && token.len() == 32);
    for (line, headers, status) in [
        (format!("GET /{token}/"), host.clone(), 200),
        (format!("GET /{token}"), host.clone(), 307),
        (format!("GET /{token}/assets/main.js"), host.clone(), 200),
        (format!("GET /{token}/assets/..%2Fledger.db"), host.clone(), 404),
        ("GET /".into(), host.clone(), 401),
        (format!("GET /{}/", "0".repeat(32)), host.clone(), 401),
        ("GET /v1/overview".into(), host.clone(), 401),
        ("GET /v1/overview".into(), own.replace("127.0.0.1", "rebound.example"), 403),
        ("POST /v1/tasks".into(), host.clone(), 401),
        ("POST /v1/tasks".into(), format!("{own}\r\nOrigin: http://127.0.0.1:1"), 403),
        ("POST /v1/tasks".into(), format!("{own}\r\nOrigin: null"), 403),
    ] {
        let (got, response) = api.raw(&line, &headers, if line.starts_with("POST") { r#"{"input": "1"}"# } else { "" });
        assert!(got == status && response.contains("default-src 'none'"), "{line} {headers}: {response}");
    }
    assert!(api.get("overview")["entry"] == "lead" && !project.has_state());
}

#[test]
fn it_sends_shows_answers_and_cancels_with_a_service_and_without() {
    for has_service in [true, false] {
        let project = fleet();
        let _service = has_service.then(|| project.up());
        let (_server, api) = dashboard(&project, &[]);
        let _following = api.stream("", None);
        let task = api.send(json!({ "input": format!("return mesh.delegate({{to: 'helper', input: {ASK:?}}})") }));
        let asked = api.get(&format!("tasks/{task}?wait=60&until=approval"))["approvals"][0].take();
        let edge = json!({ "from": "lead", "to": "helper", "tasks": 1, "open": 1 });
        assert!(api.get("overview")["edges"].as_array().unwrap().contains(&edge));
        let answer = json!({ "decision": "answer", "text": "blue", "fingerprint": asked["fingerprint"] });
        api.post(&format!("approvals/{}", asked["id"].as_str().unwrap()), answer);
        assert_eq!(api.get(&format!("tasks/{task}?wait=60"))["result"], "blue");

        let task = api.send(json!({ "input": ASK }));
        api.post(&format!("tasks/{task}/cancel"), json!({}));
        assert_eq!(api.get("tasks")["tasks"][0]["state"], "cancelled");
        project.report(&["down"]);
    }
}

#[test]
fn a_page_that_follows_keeps_no_command_from_ending() {
    let project = fleet();
    let (_server, api) = dashboard(&project, &[]);
    let mut stream = api.stream("", None);
    let running = project.spawn(&["run", "--trust", "--approvals", "ask", ASK]);
    assert!(stream.any(|sent| sent.name == "node" && sent.data["running"] == true));
    project.decide("answer", &project.inbox(1)[0], &["red"]).exits(0);
    crate::inbox::finish(running).exits(0).prints("red");
    assert!(stream.any(|sent| sent.name == "node" && sent.data["running"] == false));
}

#[test]
fn it_shows_each_node_of_a_simulation_and_steers_none() {
    let scenario = concat!(env!("CARGO_MANIFEST_DIR"), "/simulations/scenarios/partition.toml");
    let project = Project::new();
    let (_server, api) = dashboard(&project, &["--sim", scenario, "--seed", "3"]);
    let simulation = api.get("overview")["simulation"].take();
    assert!(simulation["seed"] == 3 && simulation["timeline"].to_string().contains("nothing reaches"));
    for node in simulation["nodes"].as_array().unwrap() {
        assert!(api.expect(200, &format!("GET /node/{}/v1/tasks", node.as_str().unwrap()), "")["tasks"][0].is_object());
    }
    assert!(api.refuses(400, "tasks", json!({ "input": 1 })).contains("cannot be steered"));
}

#[test]
fn a_failing_seed_is_the_run_that_sim_explains_with_the_offending_steps_marked() {
    let scenario = concat!(env!("CARGO_MANIFEST_DIR"), "/simulations/scenarios/refund-naive.toml");
    let project = Project::new();
    let explained = project.rhizo(&["sim", "--json", scenario, "--seeds", "20"]).exits(1).json()["failures"][0].take();
    let (_server, api) = dashboard(&project, &["--sim", scenario, "--seed", &explained["seed"].to_string()]);
    let timeline = api.get("overview")["simulation"]["timeline"].take();
    let steps = timeline.as_array().unwrap();
    assert_eq!(
        steps.iter().map(|step| step["text"].as_str().unwrap()).collect::<Vec<_>>().join("\n"),
        explained["timeline"]
    );
    let offending: Vec<_> = steps.iter().filter(|step| step["is_offending"] == true).collect();
    assert!(
        offending.len() >= 2 && offending.iter().all(|step| step["text"].as_str().unwrap().contains("refund")),
        "{timeline:#}"
    );
}

#[test]
fn it_shows_no_result_that_is_another_tasks() {
    let project = Project::of_scripts("", &[("echo", "", "task.input")]);
    let [own, other] = ["own", "other"].map(|input| project.run(&[input]).json()["task"].as_str().unwrap().to_owned());
    let edit =
        "UPDATE delegations SET reply = (SELECT reply FROM delegations WHERE task = unhex(?2)) WHERE task = unhex(?1)";
    project.ledger().execute(edit, [&own, &other]).unwrap();
    let (_server, api) = dashboard(&project, &[]);
    for part in ["", "/transcript"] {
        assert_eq!(api.expect(400, &format!("GET /v1/tasks/{own}{part}"), "")["error"]["code"], "MailRejected");
    }
    assert_eq!(api.get(&format!("tasks/{other}"))["result"], "other");
}
