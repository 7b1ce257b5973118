//! The dashboard's server. `tests/browser` has its page.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use serde_json::{Value, json};

use crate::{
    service::{ASK, fleet},
    support::{Project, service::Lasting},
};

struct Dashboard {
    host: String,
    token: String,
    _server: Lasting,
}

impl Dashboard {
    fn open(project: &Project, args: &[&str]) -> Self {
        let mut server = Lasting(project.spawn(&[&["ui", "--trust"], args].concat()));
        let url = server.first_line();
        let [_, _, host, token, _] = url.split('/').collect::<Vec<_>>()[..] else { panic!("{url}") };
        Self { host: host.into(), token: token.into(), _server: server }
    }

    fn raw(&self, line: &str, headers: &str, body: &str) -> (u16, String) {
        let (mut stream, mut response) = (TcpStream::connect(&self.host).unwrap(), String::new());
        let rest = format!("Connection: close\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
        stream.write_all(format!("{line} HTTP/1.1\r\n{headers}\r\n{rest}\r\n\r\n{body}").as_bytes()).unwrap();
        stream.read_to_string(&mut response).unwrap();
        (response[9..12].parse().unwrap(), response)
    }

    fn api(&self, path: &str, body: Option<Value>) -> Value {
        let line = format!("{} /{}/api/{path}", if body.is_some() { "POST" } else { "GET" }, self.token);
        let headers = format!("Host: {0}\r\nOrigin: http://{0}", self.host);
        let (_, response) = self.raw(&line, &headers, &body.map(|body| body.to_string()).unwrap_or_default());
        serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap_or_else(|_| panic!("{response}"))
    }
}

#[test]
fn it_answers_only_its_own_page_on_loopback_with_the_token() {
    let project = fleet();
    let page = Dashboard::open(&project, &[]);
    let (own, token) = (format!("Host: {}", page.host), &page.token);
    assert!(page.host.starts_with("127.0.0.1:") && token.len() == 32);
    for (line, headers, status) in [
        (format!("GET /{token}/"), own.clone(), 200),
        (format!("GET /{token}/../ledger.db"), own.clone(), 404),
        ("GET /".into(), own.clone(), 401),
        (format!("GET /{}/api/overview", "0".repeat(32)), own.clone(), 401),
        (format!("GET /{token}/api/overview"), own.replace("127.0.0.1", "rebound.example"), 403),
        (format!("POST /{token}/api/tasks"), own.clone(), 403),
        (format!("POST /{token}/api/tasks"), format!("{own}\r\nOrigin: http://127.0.0.1:1"), 403),
        (format!("POST /{token}/api/tasks"), format!("{own}\r\nOrigin: null"), 403),
    ] {
        let (got, response) =
            page.raw(&line, &headers, if line.starts_with("POST") { r#"{"input": "1"}"# } else { "" });
        assert!(got == status && response.contains("default-src 'none'"), "{line} {headers}: {response}");
    }
    assert!(page.api("overview", None)["entry"] == "lead" && !project.has_state());
}

#[test]
fn it_sends_shows_answers_and_cancels_with_a_service_and_without() {
    for has_service in [true, false] {
        let project = fleet();
        let (_service, page) = (has_service.then(|| project.up()), Dashboard::open(&project, &[]));
        let send =
            |input: String| page.api("tasks", Some(json!({ "input": input })))["task"].as_str().unwrap().to_owned();
        let task = send(format!("return mesh.delegate({{to: 'helper', input: {ASK:?}}})"));
        let id = project.inbox(1)[0]["id"].as_str().unwrap().to_owned();
        let overview = page.api("overview", None);
        assert_eq!(overview["approvals"][0]["review"], json!([["question", "Which?"]]));
        assert!(
            overview["edges"]
                .as_array()
                .unwrap()
                .contains(&json!({ "from": "lead", "to": "helper", "tasks": 1, "open": 1 }))
        );
        assert_eq!(page.api(&format!("approvals/{id}"), Some(json!("allow")))["error"]["code"], "InvalidInput");
        page.api(&format!("approvals/{id}"), Some(json!({ "answer": "blue" })));
        project.report(&["wait", &task]);
        assert_eq!(page.api(&format!("tasks/{task}/session"), None)["result"], "blue");
        assert_eq!(page.api(&format!("tasks/{task}"), None)["rows"][1]["to"], "helper");

        let task = send(ASK.into());
        page.api(&format!("tasks/{task}/cancel"), Some(json!({})));
        assert_eq!(page.api("overview", None)["tasks"][0]["state"], "cancelled");
        project.report(&["down"]);
    }
}

#[test]
fn it_shows_each_node_of_a_simulation_and_steers_none() {
    let scenario = concat!(env!("CARGO_MANIFEST_DIR"), "/simulations/scenarios/partition.toml");
    let page = Dashboard::open(&Project::new(), &["--sim", scenario, "--seed", "3"]);
    let simulation = page.api("overview", None)["simulation"].take();
    assert!(simulation["seed"] == 3 && simulation["timeline"].as_str().unwrap().contains("nothing reaches"));
    for node in simulation["nodes"].as_array().unwrap() {
        assert!(page.api(&format!("overview?node={}", node.as_str().unwrap()), None)["tasks"][0].is_object());
    }
    assert_eq!(page.api("tasks", Some(json!({ "input": 1 })))["error"]["code"], "InvalidInput");
}

#[test]
fn it_shows_no_result_that_is_another_tasks() {
    let project = Project::of_scripts("", &[("echo", "", "task.input")]);
    let [own, other] = ["own", "other"].map(|input| project.run(&[input]).json()["task"].as_str().unwrap().to_owned());
    let edit =
        "UPDATE delegations SET reply = (SELECT reply FROM delegations WHERE task = unhex(?2)) WHERE task = unhex(?1)";
    project.ledger().execute(edit, [&own, &other]).unwrap();
    let page = Dashboard::open(&project, &[]);
    assert_eq!(page.api(&format!("tasks/{own}/session"), None)["error"]["code"], "MailRejected");
    assert_eq!(page.api(&format!("tasks/{other}/session"), None)["result"], "other");
}
