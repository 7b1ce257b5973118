//! MCP servers as modules, against a scripted server in a real process.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use serde_json::{Value, json};

use crate::support::{
    Project, Ran, is_running, kill,
    mcp::named,
    model_server::{ModelServer, answer, calls},
    wait_until,
};

fn model_agent(server: &ModelServer, settings: &str) -> String {
    let model = format!("[models.m]\napi = 'openai-chat'\nbase_url = '{}'\nname = 'm'\n", server.url);
    model + "[agents.a]\nmodel = 'm'\ntools = { srv = 'write' }\n" + settings
}

const AWKWARD: [&str; 9] = ["get-item", "get_item", "get.item", "get", "2fa", "then", "toJSON", "constructor", "a b/é"];

#[test]
fn tools_of_any_name_are_callable_under_it_though_the_server_prints_a_log_line() {
    let source = format!("return Promise.all({}.map(async (name) => (await srv[name]({{}})).tool))", json!(AWKWARD));
    assert_eq!(Project::with_mcp(&named(&AWKWARD), "").exec_granted("srv=write", &source).result(), json!(AWKWARD));
}

#[test]
fn offered_directly_each_such_tool_has_a_name_of_its_own_that_providers_accept() {
    let listing = ModelServer::start([answer("ok")]);
    let project = Project::with_mcp(&named(&AWKWARD), &model_agent(&listing, "expose = 'direct'"));
    project.run(&["go"]).exits(0);
    let offered = listing.requests()[0]["tools"].as_array().unwrap().clone();
    let names =
        offered.iter().map(|tool| tool["function"]["name"].as_str().unwrap()).filter(|name| name.starts_with("srv"));
    let wanted: Vec<(&str, Value)> = names.map(|name| (name, json!({}))).collect();
    assert!(wanted.iter().all(|(name, _)| name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))));

    let calling = ModelServer::start([calls(&wanted), answer("ok")]);
    Project::with_mcp(&named(&AWKWARD), &model_agent(&calling, "expose = 'direct'")).run(&["go"]).exits(0);
    assert!(AWKWARD.iter().all(|name| calling.results(1).contains(&json!({ "tool": name, "input": {} }).to_string())));
}

#[test]
fn a_result_is_its_structured_content_or_its_text_and_an_error_flag_rejects() {
    let mut tools = named(&["give", "typed"]);
    tools[1]["outputSchema"] = json!({ "type": "object", "required": ["total"] });
    let project = Project::with_mcp(&tools, "");
    let source = "const text = (text) => ({type: 'text', text}); const failure = ({code, message}) => [code, message];
        return [await srv.give({content: [text('a')], structuredContent: {n: 1}}),
                await srv.give({content: [text('a'), {type: 'resource', resource: {uri: 'x:1', text: 'b'}}, {type: 'resource_link', uri: 'x:2', name: 'c'},
                                          {type: 'audio', data: '', mimeType: 'audio/wav'}]}),
                await srv.give({content: [text('no such ticket')], isError: true}).catch(failure),
                await srv.typed().catch((error) => error.code), await srv.give({content: [text('a')], structuredContent: null})]";
    let mixed = json!({ "text": "a\nb", "links": ["x:2"], "omitted": ["content that is neither text nor an image"] });
    assert_eq!(
        project.exec_granted("srv=write", source).result(),
        json!([{ "n": 1, "text": "a" }, mixed, ["OperationFailed", "no such ticket"], "InvalidOutput", { "text": "a" }])
    );
}

#[test]
fn an_odd_schema_or_a_malformed_tool_is_flagged_and_harms_no_other() {
    let tools = [
        json!({ "name": "good", "inputSchema": { "type": "object", "required": ["id"] } }),
        json!({ "name": "far", "inputSchema": { "type": "object", "properties": { "a": { "$ref": "file:///etc/hosts" } } } }),
        json!({ "name": "loop", "inputSchema": { "$ref": "#" } }),
        json!({ "name": "bare" }),
        json!({ "name": "good", "inputSchema": {} }),
        json!(7),
    ];
    let source = "const flagged = (await catalog.list({namespace: 'srv'})).items.filter((item) => item.problem).map((item) => item.path);
        return [flagged, (await srv.far({a: 1})).input, (await srv.loop()).tool, (await srv.bare()).tool, await srv.good().catch((error) => error.code)]";
    let ran = Project::with_mcp(&tools, "").exec_granted("srv=write", source).says("its tool \"good\" is left out");
    assert_eq!(ran.result(), json!([["srv.bare", "srv.far", "srv.loop"], { "a": 1 }, "loop", "bare", "InvalidInput"]));
}

#[test]
fn labels_come_from_the_fleet_file_and_from_hints_only_if_those_are_trusted() {
    let mut tools = named(&["look", "hinted", "risky", "left-out"]);
    tools[1]["annotations"] = json!({ "readOnlyHint": true });
    let labels = "allow = ['look', 'hinted', 'risky']\nread = ['look', 'risky', 'lok']\nconfirm = ['risky']\n";
    let source = "return Promise.all(['look', 'hinted', 'risky', 'left-out'].map((name) => srv[name]().then(() => 'ok', (error) => error.code)))";
    let project = Project::with_mcp(&tools, labels);
    let ran = project.exec_granted("srv=read", source).says("`read` names `lok`, which it lacks; did you mean `look`?");
    assert_eq!(ran.result(), json!(["ok", "Denied", "Denied", "UnknownOperation"]));
    assert_eq!(project.server_saw("tools/call risky"), 0);
    let trusting = Project::with_mcp(&tools, &format!("{labels}trust_hints = true"));
    assert_eq!(trusting.exec_granted("srv=read", source).result()[1], "ok");
}

#[test]
fn a_server_that_is_not_granted_is_never_started() {
    let project = Project::with_mcp(&named(&["look"]), "");
    assert!(project.exec("await srv.look()").fails("Denied").contains("srv = \"write\""));
    assert_eq!(project.server_saw("initialize"), 0);
}

#[test]
fn a_changed_list_reaches_the_next_pass_and_not_the_running_one() {
    let code = |code: &str| calls(&[("execute", json!({ "code": code }))]);
    let server = ModelServer::start([
        code("await srv.grow(); await sleep(100); return srv.grown().catch((error) => error.code)"),
        code("return (await srv.grown()).tool"),
        answer("ok"),
    ]);
    Project::with_mcp(&named(&["grow"]), &model_agent(&server, "")).run(&["go"]).exits(0);
    assert_eq!(server.results(2), [r#"{"result":"UnknownOperation"}"#, r#"{"result":"grown"}"#]);
}

#[test]
fn a_call_that_times_out_is_cancelled_at_the_server() {
    let project = Project::with_mcp(&named(&["hang", "echo"]), "timeout = '4s'\n[limits.pass]\ntimeout = '3s'");
    let source = "const error = await srv.hang().catch((error) => error); await sleep(50); await srv.echo(); return [error.message, error.may_have_run]";
    assert_eq!(
        project.exec_granted("srv=write", source).result(),
        json!(["`srv.hang` did not answer within its 4s", true])
    );
    assert_eq!(project.server_saw("notifications/cancelled"), 1);
}

#[test]
fn a_server_that_dies_leaves_its_call_in_doubt_and_is_started_again() {
    let project = Project::with_mcp(&named(&["die", "inspect", "detach"]), "");
    let source = "const [before, left] = [await srv.inspect(), await srv.detach()];
        const error = await srv.die().catch((error) => error);
        return [error.code, error.may_have_run, (await srv.inspect()).pid !== before.pid, left.pid]";
    let result = project.exec_granted("srv=write", source).result();
    assert_eq!(result.as_array().unwrap()[..3], [json!("OutcomeUnknown"), json!(true), json!(true)]);
    assert_eq!((project.server_saw("tools/call die"), project.server_saw("initialize")), (1, 2));
    assert!(!is_running(&result[3]));
}

#[test]
fn a_server_that_cannot_start_says_why_and_stops_nothing_else() {
    let project = Project::with_server(&[]);
    project.write(
        "rhizo.toml",
        "[mcp.gone]\ncommand = ['no-such-program']\n[mcp.mute]\ncommand = ['sleep', '600']\ntimeout = '200ms'\n\
         [mcp.keyless]\nurl = 'http://127.0.0.1:1/'\nbearer_token_env = 'UNSET_TOKEN'",
    );
    let source = "await files.list(); return Promise.all([gone, mute, keyless].map((it) => it.a().catch((error) => error.message)))";
    let ran = project
        .exec_granted("gone=write,mute=write,keyless=write", source)
        .says("the module `gone`: it is unavailable");
    let messages = ran.result();
    for (place, says) in ["no-such-program: not found", "within 200ms", "UNSET_TOKEN is not set"].iter().enumerate() {
        assert!(messages[place].as_str().unwrap().contains(says), "{messages}");
    }
}

#[test]
fn no_process_of_a_server_outlives_rhizo_even_if_that_is_killed() {
    let project = Project::with_mcp(&named(&["inspect", "detach"]), "");
    let pids = "const pids = [(await srv.inspect()).pid, (await srv.detach()).pid];";
    let ended = project.exec_granted("srv=write", &format!("{pids} return pids")).result();
    assert!(!ended.as_array().unwrap().iter().any(is_running));

    let source = format!("{pids} await files.write({{path: 'pids', text: JSON.stringify(pids)}}); await sleep(600000)");
    let child = project.spawn(&["exec", "--trust", "--allow", "srv=write,files=write", "-e", &source]);
    wait_until(|| project.root().join("pids").exists());
    let pids: Vec<Value> = serde_json::from_str(&project.read("pids")).unwrap();
    assert!(pids.iter().all(is_running));
    kill(child);
    wait_until(|| !pids.iter().any(is_running));
}

#[test]
fn a_server_gets_only_the_variables_that_it_is_given_and_those_passed_on_are_masked() {
    let project = Project::with_mcp(&named(&["inspect"]), "pass_env = ['TOKEN']\nenv = { MODE = 'a b' }");
    let source = "const {env} = await srv.inspect(); return [env.TOKEN, env.TOKEN.length, env.MODE, env.OTHER ?? null]";
    let mut command = project.command(&["exec", "--json", "--trust", "--allow", "srv=write", "-e", source]);
    let ran = Ran::from(command.envs([("TOKEN", "open-sesame"), ("OTHER", "private")]).output().unwrap());
    assert_eq!(ran.result(), json!(["[redacted]", 11, "a b", null]));
}

#[test]
fn a_server_over_http_gets_its_bearer_token() {
    let project = Project::with_server(&named(&["echo"]));
    let mut server = project.program("node", &["server.mjs", "--http"]).stdin(Stdio::piped()).spawn().unwrap();
    let port = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    project.write("rhizo.toml", format!("[mcp.srv]\nurl = 'http://127.0.0.1:{port}/mcp'\nbearer_token_env = 'TOKEN'"));
    let call = |token| {
        let mut command =
            project.command(&["exec", "--json", "--trust", "--allow", "srv=write", "-e", "srv.echo({a: 1})"]);
        Ran::from(command.env("TOKEN", token).output().unwrap())
    };
    assert_eq!(call("open-sesame").result(), json!({ "tool": "echo", "input": { "a": 1 } }));
    let refusal = call("wrong-token").fails("OperationFailed");
    assert!(refusal.contains("401") || refusal.contains("wants a token"), "{refusal}");
    kill(server);
}
