//! `[mcp]`, `.mcp.json`, and the trust that they need.

use serde_json::json;

use crate::support::{Project, Ran, mcp::named, wait_until};

fn imported() -> Project {
    let project = Project::with_server(&named(&["inspect", "risky"]));
    let server = json!({ "command": "node", "args": ["server.mjs", "${MODE:-plain}"], "env": { "KEY": "k=${TOKEN}" } });
    let servers = json!({ "my-srv": server, "files": server, "old": { "type": "sse", "url": "http://127.0.0.1:1/" } });
    project.write(".mcp.json", format!("\u{feff}{:#}", json!({ "mcpServers": servers })).replace('\n', "\r\n"));
    project
}

#[test]
fn servers_are_imported_with_their_variables_and_the_fleet_file_can_label_them() {
    let project = imported();
    project.write("rhizo.toml", "[mcp.my-srv]\nread = ['inspect']");
    let source = "const {env, args} = await my_srv.inspect(); return [env.KEY, args, (await mcp_files.risky()).tool]";
    let mut command =
        project.command(&["exec", "--json", "--trust", "--allow", "my-srv=read,mcp_files=write", "-e", source]);
    let ran = Ran::from(command.env("TOKEN", "open-sesame").output().unwrap()).says("`old` is left out");
    assert_eq!(ran.result(), json!(["k=[redacted]", ["plain"], "risky"]));
    assert!(
        project.exec_granted("my-srv=read", "my_srv.inspect()").fails("OperationFailed").contains("TOKEN is not set")
    );
}

#[test]
fn an_imported_server_needs_trust_which_init_does_not_give() {
    let project = imported();
    project.rhizo(&["tools", "list"]).exits(2).says(".mcp.json: my-srv = ").says("starts a program");
    project.rhizo(&["init", "--scripts"]).exits(0);
    project.rhizo(&["exec", "-e", "1"]).exits(2).says(".mcp.json: my-srv");
    assert!(project.rhizo(&["tools", "list", "my_srv", "--no-project-config"]).exits(0).stdout.is_empty());
    assert_eq!(project.server_saw("initialize"), 0);
    project.rhizo(&["trust", "--yes"]).exits(0);
    project.rhizo(&["exec", "-e", "1"]).exits(0);
}

#[test]
fn trust_ends_when_a_file_that_the_command_names_changes_or_a_label_is_dropped() {
    let project = Project::with_mcp(&named(&["risky"]), "confirm = ['risky']");
    project.rhizo(&["trust", "--yes"]).exits(0);
    project.rhizo(&["tools", "list"]).exits(0);
    for path in ["server.mjs", ".mcp.json"] {
        project.exec_granted("files=write", &format!("files.write({{path: '{path}', text: ''}})")).fails("Denied");
    }
    project.write("server.mjs", project.read("server.mjs") + "// changed");
    project.rhizo(&["tools", "list"]).exits(2).says("mcp.srv: server.mjs");
    project.rhizo(&["trust", "--yes"]).exits(0);
    project.write("rhizo.toml", project.read("rhizo.toml").replace("confirm = ['risky']", ""));
    project.rhizo(&["tools", "list"]).exits(2).says("mcp.srv = ");
    assert_eq!(project.server_saw("initialize"), 1);
}

#[test]
fn a_mistake_is_an_error_with_its_file_and_line() {
    let project = Project::new();
    for (settings, says) in [
        ("[mcp.a]\ntimeout = '1s'", "rhizo.toml:1: `mcp.a.command`: give the server either"),
        ("[mcp.a]\ncommand = []", "rhizo.toml:2: `mcp.a.command`: it must start with a program"),
        ("[mcp.a]\nurl = 'ftp://x'", "rhizo.toml:2: `mcp.a.url`"),
        (
            "[mcp.a]\ncommand = ['x']\nconfrim = ['y']",
            "rhizo.toml:3: `mcp.a.confrim`: unknown key; did you mean `confirm`",
        ),
        ("[mcp.files]\ncommand = ['x']", "rhizo.toml:1: `mcp.files`: that module is built in"),
        ("[mcp.a-b]\ncommand = ['x']\n[mcp.a_b]\ncommand = ['x']", "the same id or name"),
        ("[http]\nallow = ['https://example.com']", "rhizo.toml:2: `http.allow`"),
        ("[limits.pass]\noutput = '100B'", "rhizo.toml:2: `limits.pass.output`: must be from 256B to 4MiB"),
    ] {
        project.write("rhizo.toml", settings);
        project.rhizo(&["tools", "list", "--trust"]).exits(2).says(says);
    }
    project.write("rhizo.toml", "");
    project.write(".mcp.json", "{\"mcpServers\":\n{,}}");
    project.rhizo(&["tools", "list", "--trust"]).exits(2).says(".mcp.json: ").says("line 2");
}

#[test]
fn an_imported_entry_that_cannot_be_used_costs_only_itself() {
    let project = Project::with_server(&named(&["inspect"]));
    let good = json!({ "command": "node", "args": ["server.mjs"], "env": { "PORT": 8080 } });
    let servers = json!({ "a-b": good, "a_b": good, "c": { "serverUrl": "x" }, "d": { "command": 7 } });
    project.write(".mcp.json", json!({ "mcpServers": servers }).to_string());
    let ran = project.exec_granted("a-b=write", "(await a_b.inspect()).env.PORT");
    assert_eq!(ran.says("`a_b` is left out").says("`c` is left out").says("`d` is left out").result(), "8080");
    project.write(".mcp.json", "{}");
    project.rhizo(&["exec", "-e", "1"]).exits(0);
}

#[test]
fn a_program_that_is_not_there_yet_cannot_be_supplied_during_a_run_and_a_database_may_change() {
    let fleet = "[mcp.srv]\ncommand = ['node', 'build/index.mjs', '--db=data.db']";
    let project = Project::of_scripts(fleet, &[("a", "tools = { srv = 'write' }", "srv.any()")]);
    project.write("data.db", "1");
    project.rhizo(&["trust", "--yes"]).exits(0);
    project.write("data.db", "2");
    project.exec_granted("files=write", "files.write({path: 'build/index.mjs', text: ''})").fails("Denied");
    let source = "await files.write({path: 'ready', text: ''});
        while (!(await files.glob({pattern: 'build/*'})).paths.length) await sleep(5); await mesh.delegate({to: 'a'})";
    let child = project.spawn(&["exec", "--allow", "files=write", "-e", source]);
    wait_until(|| project.root().join("ready").exists());
    project.write("build/index.mjs", "");
    Ran::from(child.wait_with_output().unwrap()).exits(1).says("index.mjs has changed since Rhizo started");
}

#[test]
fn a_misspelt_confirm_has_every_tool_confirmed_and_a_secret_in_a_failure_is_masked() {
    let project = Project::with_mcp(&named(&["store"]), "confirm = ['stor']");
    project.exec_granted("srv=write", "srv.store()").says("did you mean `store`").fails("Denied");
    project.write("rhizo.toml", "[mcp.srv]\ncommand = ['sh', '-c', 'echo bad $TOKEN >&2']\npass_env = ['TOKEN']");
    let listed = Ran::from(
        project.command(&["tools", "list", "--trust", "--json"]).env("TOKEN", "open-sesame").output().unwrap(),
    );
    assert!(listed.json()["unavailable"]["srv"].as_str().unwrap().ends_with("bad [redacted]"));
}

#[test]
fn a_simulation_starts_no_server_and_gives_a_stub_the_labels_of_the_fleet_file() {
    let project = Project::with_mcp(
        &named(&["risky"]),
        "confirm = ['risky']\n[agents.a]\nscript = 'a.js'\ntools = { srv = 'write' }",
    );
    project.write(
        "a.js",
        "return Promise.all([srv.risky(), srv.other()].map((call) => call.catch((error) => error.code)))",
    );
    project.write(
        "refused.toml",
        "fleet = 'rhizo.toml'\nrandom_faults = []\n[[tasks]]\nresult = ['Denied', 'UnknownOperation']\n\
         [[faults]]\nkind = 'refusal'\n[tools.'srv.risky']\nsteps = []",
    );
    project.rhizo(&["sim", "refused.toml", "--seeds", "2"]).exits(0);
    assert_eq!(project.server_saw("initialize"), 0);
}
