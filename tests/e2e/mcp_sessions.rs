//! MCP servers beyond their tools: logins, restarts, refusals, questions and resources, and `rhizo mcp`.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::{
    inbox::finish,
    support::{Project, Ran, mcp::named, service::Lasting},
};

const BROWSER: &str = "node -e fetch(process.argv[1])";
const PAY: &str = "return (await srv.pay({})).text";

fn web_server(flags: &[&str]) -> (Project, Lasting) {
    let project = Project::of_scripts("# Our fleet", &[("a", "# Pays\ntools = { files = 'write' }", PAY)]);
    project.write("web.mjs", include_str!("support/mcp-web.mjs"));
    project.rhizo(&["trust", "--yes"]).exits(0);
    let mut server = Lasting(project.program("node", &[&["web.mjs"], flags].concat()).spawn().unwrap());
    let url = format!("http://127.0.0.1:{}/mcp", server.first_line());
    project.rhizo(&["mcp", "add", "srv", &url]);
    (project, server)
}

fn log_in(project: &Project) {
    Ran::from(project.command(&["mcp", "login", "srv"]).env("BROWSER", BROWSER).output().unwrap())
        .exits(0)
        .prints("logged in");
}

#[test]
fn a_login_is_kept_privately_refreshed_and_its_end_is_told_without_hanging_a_task() {
    let (project, _server) = web_server(&["--oauth"]);
    project.rhizo(&["mcp", "list"]).exits(1).prints("run `rhizo mcp login srv`");
    log_in(&project);
    project.rhizo(&["mcp", "list"]).exits(0).prints("1 operation");
    let mut files = std::fs::read_dir(project.state().join("logins")).unwrap().map(|entry| entry.unwrap().path());
    let file = files.find(|path| path.extension().unwrap() == "json").unwrap();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let _service = project.up();
    assert_eq!(project.run(&[]).result(), "paid");
    project.write("expired", "");
    assert_eq!(project.run(&[]).result(), "paid");
    assert!(std::fs::read_to_string(&file).unwrap().contains("refresh-2"));
    project.write("revoked", "");
    let message = project.run(&[]).says("its login has expired").fails("OperationFailed");
    assert!(message.contains("rhizo mcp login srv"), "{message}");
    std::fs::remove_file(project.root().join("revoked")).unwrap();
    log_in(&project);
    assert_eq!(project.run(&[]).result(), "paid", "the running service takes the new login");
    project.rhizo(&["mcp", "logout", "srv"]).prints("forgotten");
    project.run(&[]).fails("OperationFailed");
    assert_eq!(project.server_saw("pay"), 3);
}

#[test]
fn a_restarted_server_is_dialled_again_and_a_refusal_is_no_unknown_outcome() {
    let (project, _server) = web_server(&[]);
    project.write("restarted", "");
    assert_eq!(project.run(&[]).result(), "paid");
    for (status, code) in
        [("401", "OperationFailed"), ("429", "OperationFailed"), ("403", "OperationFailed"), ("502", "OutcomeUnknown")]
    {
        project.write("status", status);
        project.run(&[]).fails(code);
    }
    assert_eq!(project.server_saw("pay"), 1);
}

#[test]
fn add_and_remove_keep_the_fleet_file_as_it_was_written_and_trust_only_their_own_change() {
    let project = Project::with_server(&named(&["one", "two"]));
    let original = "# Our fleet\n[agents.a]  # first\nscript = 'a.js'\ntools = { files = 'write' }  # needed\n\n[agents.b]\nscript = 'a.js'\n";
    project.write("rhizo.toml", original);
    project.write("a.js", "(await srv.one({})).tool");
    project.rhizo(&["mcp", "add", "srv", "--agent", "c", "--", "node", "server.mjs"]).exits(2).says("no agent `c`");
    project.rhizo(&["mcp", "add", "files", "--", "node", "server.mjs"]).exits(2);
    assert_eq!(project.read("rhizo.toml"), original);
    let adding = ["mcp", "add", "srv", "--trust", "--agent", "a,b", "--", "node", "server.mjs"];
    project.rhizo(&adding).exits(0).prints("node server.mjs  a, b").prints("2 operations");
    assert!(project.read("rhizo.toml").contains("tools = { files = 'write', srv = \"write\" }  # needed\n"));
    let untrusted = project.rhizo(&["run"]).exits(2).says("agents.a.tools.files").stderr;
    assert!(!untrusted.contains("srv"), "{untrusted}");
    assert_eq!(project.run(&[]).result(), "one");
    project.rhizo(&adding).exits(2).says("already");
    project.rhizo(&["mcp", "remove", "srv"]).exits(0);
    assert_eq!(project.read("rhizo.toml"), original);
}

#[test]
fn a_servers_form_is_asked_field_by_field_in_the_inbox_without_using_up_its_timeout() {
    let project =
        Project::with_mcp(&named(&["elicit"]), "timeout = '5s'\n[agents.a]\nscript = 'a.js'\ntools.srv = 'write'");
    let fields = json!({ "size": { "type": "integer" }, "colour": { "type": "string", "enum": ["red", "blue"], "default": "red" } });
    let form = json!({ "message": "Order what?", "requestedSchema": { "type": "object", "properties": fields, "required": ["size"] } });
    project.write("a.js", format!("srv.elicit({form})"));
    project.write("rhizo.toml", project.read("rhizo.toml").replace("'server.mjs'", "'server.mjs', '--2025'"));
    let child = project.start_asking(&["run"]);
    project.inbox(1);
    std::thread::sleep(std::time::Duration::from_secs(6));
    let mut answered = Vec::new();
    for _ in 0..3 {
        let asked = project.inbox(1).remove(0);
        let question = asked["input"]["question"].as_str().unwrap().to_owned();
        let typed = match (question.contains("size: "), question.contains("did not have that form")) {
            (true, false) => "large",
            (true, true) => "42",
            (false, _) => "-",
        };
        project.decide("answer", &asked, &[typed]).exits(0);
        answered.push(question);
    }
    assert!(
        answered
            .iter()
            .any(|it| it.ends_with("says: Order what?\ncolour: \nAnswer with one of red, blue, or - for \"red\".")),
        "{answered:?}"
    );
    assert_eq!(finish(child).result(), json!({ "action": "accept", "content": { "size": 42, "colour": "red" } }));
    assert_eq!(project.run(&[]).result(), json!({ "action": "decline" }), "nobody is there");
}

#[test]
fn resources_are_operations_and_a_model_gets_the_servers_instructions() {
    let project = Project::with_mcp(&named(&["one"]), "");
    project.write("rhizo.toml", project.read("rhizo.toml").replace("'server.mjs'", "'server.mjs', '--resources'"));
    let reading = "const {resources} = await srv.list_resources({}); return srv.read_resource({uri: resources[0].uri})";
    assert_eq!(project.exec_granted("srv=read", reading).result(), json!({ "text": "the text of notes://today" }));
    let described = project.exec_granted("srv=write", "catalog.describe({paths: ['srv.one']})").result().to_string();
    assert!(described.contains("// srv says: Read the notes first.") && described.contains("text?:"), "{described}");
}

#[test]
fn text_that_says_more_than_the_structured_content_arrives_with_it() {
    let closed =
        json!({ "type": "object", "properties": { "pages": { "type": "integer" } }, "additionalProperties": false });
    let project = Project::with_mcp(
        &[json!({ "name": "give", "inputSchema": { "type": "object" }, "outputSchema": closed })],
        "",
    );
    for (text, result) in [
        ("The body", json!({ "pages": 2, "text": "The body" })),
        ("{\"pages\": 2}", json!({ "pages": 2 })),
        ("2", json!({ "pages": 2 })),
    ] {
        let given = json!({ "content": [{ "type": "text", "text": text }], "structuredContent": { "pages": 2 } });
        assert_eq!(project.exec_granted("srv=write", &format!("srv.give({given})")).result(), result);
    }
}
