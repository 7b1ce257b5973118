//! Outside coding agents as members, and the fleet as an MCP server.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};

use crate::{
    inbox::finish,
    support::{
        Project, RHIZO, Ran, kill,
        model_server::{ModelServer, raw_stream, stream},
        shell::processes_with,
        wait_until,
    },
};

const AGENT: &str = include_str!("support/acp-agent.mjs");

/// `settings` go on from the outside agent's table.
fn fleet(flag: &str, settings: &str) -> Project {
    let preamble =
        format!("[agents.coder]\nacp = ['node', 'agent.mjs', '{flag}']\ninstructions = 'Be brief.'\n{settings}");
    let project = Project::of_scripts(
        &preamble,
        &[
            ("echo", "description = 'Says who asked'", "await sleep(Number(task.input)); return task.from"),
            ("other", "", "1"),
        ],
    );
    project.write("agent.mjs", AGENT);
    project
}

fn answer(ran: Ran) -> Value {
    serde_json::from_str(ran.result().as_str().unwrap().split("\n\nNote from Rhizo").next().unwrap()).unwrap()
}

fn lingering(project: &Project) -> String {
    format!("spawn('setsid', ['sleep', '{}'])", project.marker())
}

fn is_gone(project: &Project) -> bool {
    [project.marker(), project.root().join("agent.mjs").display().to_string()]
        .iter()
        .all(|word| processes_with(word).is_empty())
}

#[test]
fn its_recorded_answer_or_a_stand_in_is_simulated_without_its_program() {
    let project = fleet("", "");
    project.run(&["--id", "job", "return Math.random()"]).exits(0);
    fs::remove_file(project.root().join("agent.mjs")).unwrap();
    project.record_job();
    project.rhizo(&["sim", "tests/job", "--seeds", "20"]).exits(0).prints("20 seeds passed");
    project.rhizo(&["sim", "rhizo.toml", "--seeds", "40"]).exits(0).prints("the model of `coder`");
}

#[test]
fn one_that_answers_and_never_exits_succeeds_and_is_reaped_and_its_work_is_merged() {
    let project = fleet("", "workspace = 'worktree'\nmode = 'auto'");
    project.commit_once();
    project.rhizo(&["run", "1"]).exits(2).says("agents.coder.acp = ").says("agents.coder.acp: agent.mjs");
    let work = "say('Writing.'); update({sessionUpdate: 'tool_call', toolCallId: 'w', title: 'Write b'}); writeFileSync('b.txt', 'b');";
    let ran = project.run(&[
        "--id",
        "k",
        &format!(
            "{}; {work} return [session.modeId, session.cwd === process.cwd(), session.prompt[0].text]",
            lingering(&project)
        ),
    ]);
    let said = answer(ran.says("[coder] Writing.\n[coder] · Write b\n"));
    assert!(
        said[0] == "auto"
            && said[1] == true
            && ["Be brief.", "- echo: Says who asked", "Task from operator:"]
                .iter()
                .all(|it| said[2].as_str().unwrap().contains(it))
    );
    assert!(is_gone(&project) && !project.root().join("b.txt").exists());
    project.rhizo(&["merge", "k"]).exits(0);
    assert_eq!(project.read("b.txt"), "b");
    assert!(project.rhizo(&["doctor"]).stdout.contains("do not reach inside it"));
}

#[test]
fn one_that_goes_silent_dies_or_needs_a_login_fails_with_the_cause() {
    let project = fleet("", "idle_timeout = '3s'");
    assert!(
        project.run(&["await new Promise(() => {})"]).fails("DeadlineExceeded").contains("`idle_timeout`")
            && is_gone(&project)
    );
    assert!(
        project
            .run(&["console.error('out of cheese'); process.exit(1)"])
            .fails("ModelFailed")
            .contains("out of cheese")
    );
    assert!(project.run(&["throw {code: -32000, message: 'auth'}"]).fails("ModelFailed").contains("log in"));
    assert!(fleet("", "mode = 'atuo'").run(&["1"]).fails("InvalidConfig").contains("auto"));
    project.write("rhizo.toml", "agents.coder.acp = ['no-such-agent']");
    let ran = project.run(&["1"]);
    assert!(ran.json()["usage"]["cost_usd"] == 0.0 && ran.fails("ModelFailed").contains("no-such-agent"));
    project.rhizo(&["doctor"]).exits(1);
}

#[test]
fn a_cancel_reaches_it_and_a_kill_leaves_nothing_and_is_not_blindly_repeated() {
    let project = fleet("", "");
    let (hang, log) =
        (format!("{}; writeFileSync('began', ''); await new Promise(() => {{}})", lingering(&project)), || {
            project.read("../user/agent.log")
        });
    let began = "while (!(await files.glob({pattern: 'began'})).paths.length) await sleep(20)";
    project
        .exec(&format!(
            "const it = await mesh.start({}); {began}; await mesh.cancel(it); await sleep(1500)",
            json!({ "to": "coder", "input": hang })
        ))
        .exits(0);
    assert!(log().ends_with("session/cancel\n"));
    wait_until(|| is_gone(&project));

    let child = project.spawn(&["run", "--trust", "--id", "k", &hang]);
    wait_until(|| !processes_with(&project.marker()).is_empty());
    kill(child);
    wait_until(|| is_gone(&project));
    let ran = project.run(&["--id", "k"]);
    assert!(
        ran.json()["usage"]["cost_usd"] == 0.5
            && ran.fails("OutcomeUnknown").contains("coder")
            && log().matches("session/prompt").count() == 2
    );
}

#[test]
fn its_permissions_go_to_the_inbox_and_waiting_there_is_no_silence() {
    let (project, asking) = (fleet("", "idle_timeout = '3s'"), "return [await permit('make'), await permit('rm -r')]");
    let child = project.start_asking(&["run", asking]);
    let asked = project.inbox(1).remove(0);
    assert_eq!(
        (&asked["operation"], &asked["input"]),
        (&json!("acp.execute"), &json!({ "title": "make", "input": { "command": "make" } }))
    );
    std::thread::sleep(std::time::Duration::from_secs(4));
    project.decide("approve", &asked, &[]).exits(0);
    project.decide("deny", &project.inbox(1)[0], &[]).exits(0);
    assert_eq!(answer(finish(child)), json!(["allow_once", "reject_once"]));
    assert_eq!(answer(project.run(&[asking]).says("denied")), json!(["reject_once", "reject_once"]));
}

#[test]
fn its_usage_counts_against_the_same_limits_as_an_estimate() {
    let project = fleet("", "estimate = { tokens = 1000, cost_usd = 0.25 }\nlimits.requests = 2");
    assert!(project.run(&["--budget", "0.2", "1"]).exits(3).fails("BudgetExceeded").contains("`estimate`"));
    let reporting = "session.usage = {totalTokens: 10, inputTokens: 7, outputTokens: 3}; update({sessionUpdate: 'usage_update', used: 10, size: 99, cost: {amount: 2, currency: 'USD'}})";
    let usages = [reporting, "1"].map(|task| project.run(&["--budget", "1", task]).exits(0).json()["usage"].take());
    let usage = |input, output, cost| json!({ "input_tokens": input, "output_tokens": output, "cost_usd": cost, "estimated": true });
    assert_eq!(usages, [usage(7, 3, 2.0), usage(900, 100, 0.25)]);
    assert!(project.run(&["1"]).fails("BudgetExceeded").contains("agents.coder.limits.requests"));
    let cost = project.rhizo(&["cost"]).stdout;
    assert!(cost.contains("~$2.2500") && cost.contains("can overshoot"), "{cost}");
}

#[test]
fn it_delegates_under_its_own_name_and_grants() {
    let project = fleet("", "delegates_to = ['echo']\nidle_timeout = '3s'");
    let source = "const open = await fleet('delegate', {to: 'echo', input: 4000, wait_ms: 1}); return [open.outcome, \
        (await fleet('wait', {task: open.task})).result, (await fleet('delegate', {to: 'other', input: 1})).error.code, (await fleet('members', {})).members.length, \
        (await fleet('execute', {code: 'files.write({path: `x`, text: ``})'})).error.code, (await fleet('execute', {code: '1 + 1'})).result]";
    assert_eq!(answer(project.run(&[source])), json!(["open", "coder", "MailRejected", 1, "Denied", 2]));
    project.run(&["--to", "other", "1"]).exits(0);
    assert!(
        project
            .rhizo(&[
                "exec",
                "--json",
                "--trust",
                "--as",
                "other",
                "-e",
                "mesh.spawn({name: 'copy', template: 'coder'})"
            ])
            .fails("Denied")
            .contains("outside")
    );
}

#[test]
fn a_follow_up_loads_its_session_or_is_told_what_came_before() {
    for (flag, is_told) in [("--loads", false), ("", true)] {
        let project = fleet(flag, "");
        project.run(&["--id", "k", "return 6 * 7"]).exits(0);
        let prompt = answer(project.run(&["--continue", "k", "return session.prompt[0].text"]));
        assert_eq!(
            (prompt.as_str().unwrap().contains("42"), project.read("../user/agent.log").contains("session/load")),
            (is_told, !is_told)
        );
    }
}

#[test]
fn init_writes_a_team_for_what_it_finds() {
    let listing = raw_stream(
        &json!({ "data": [{ "id": "an-embedder" }, { "id": "coder:7b", "owned_by": "library" }] }).to_string(),
    );
    let server = ModelServer::start([listing]);
    let init = |variables: &[(&str, &str)], has_agent: bool| {
        let project = Project::new();
        project.commit_once();
        project.write("../user/agent.mjs", AGENT);
        let (program, node) = (
            project.users_home().join("codex-acp"),
            Ran::from(project.program("which", &["node"]).output().unwrap()).stdout,
        );
        fs::write(&program, format!("#!/bin/sh\nexec {} \"$HOME/agent.mjs\"", node.trim())).unwrap();
        fs::set_permissions(program, fs::Permissions::from_mode(if has_agent { 0o755 } else { 0o644 })).unwrap();
        Ran::from(
            project
                .command(&["init"])
                .env("PATH", project.users_home())
                .envs(variables.iter().copied())
                .output()
                .unwrap(),
        )
        .exits(0);
        project
    };
    assert!(init(&[], false).read("rhizo.toml").contains("agents/reader.js"));
    let fleet = init(&[("GEMINI_API_KEY", "k")], false).read("rhizo.toml");
    assert!(fleet.matches("model = \"gemini/").count() == 3 && fleet.contains("workspace = \"worktree\""), "{fleet}");
    let fleet = init(&[("RHIZO_LOCAL_SERVERS", server.url.trim_end_matches("/v1"))], true).read("rhizo.toml");
    assert!(
        ["api = \"ollama\"", "name = \"coder:7b\"", "acp = [\"codex-acp\"]"].iter().all(|part| fleet.contains(part)),
        "{fleet}"
    );

    let project = init(&[], true);
    let path = format!("{}:{}", project.users_home().display(), std::env::var("PATH").unwrap());
    let ran =
        project.command(&["run", "--json", "--id", "k", "writeFileSync('b.txt', 'b')"]).env("PATH", path).output();
    assert!(
        Ran::from(ran.unwrap()).result().as_str().unwrap().contains("rhizo merge") && project.branches().len() == 1
    );
    assert!(project.rhizo(&["diff", "k"]).stdout.contains("b.txt"));
}

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn outside_the_official_mcp_client_delegates_through_mcp_serve() {
    let project = fleet("", "");
    project.write("client.mjs", include_str!("support/mcp-client.mjs"));
    std::os::unix::fs::symlink(std::env::var("RHIZO_TEST_NODE_MODULES").unwrap(), project.root().join("node_modules"))
        .unwrap();
    let seen = Ran::from(project.program("node", &["client.mjs", RHIZO]).output().unwrap()).exits(0).json();
    assert_eq!(
        seen,
        json!([["delegate", "wait", "members", "execute"], 3, "operator", "open", "operator", r#"{"result":2}"#, true])
    );
}

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn outside_codex_on_a_scripted_model_changes_a_file_that_merge_lands() {
    let mut turn = 0;
    let server = ModelServer::with(move |request| {
        turn += usize::from(request["tools"].as_array().is_some_and(|tools| !tools.is_empty()));
        let item = match turn {
            1 => {
                json!({ "type": "function_call", "call_id": "a", "name": "exec_command", "arguments": json!({ "cmd": "echo hello > b.txt" }).to_string() })
            }
            _ => {
                json!({ "type": "message", "id": "m", "role": "assistant", "content": [{ "type": "output_text", "text": "Wrote it." }] })
            }
        };
        let usage = json!({ "input_tokens": 100, "output_tokens": 10, "total_tokens": 110 });
        stream(&[
            json!({ "type": "response.created", "response": { "id": "r" } }),
            json!({ "type": "response.output_item.done", "item": item }),
            json!({ "type": "response.completed", "response": { "id": "r", "usage": usage } }),
        ])
    });
    let project = Project::new();
    project.write("rhizo.toml", "[agents.coder]\nacp = ['codex-acp']\nworkspace = 'worktree'\nidle_timeout = '1m'");
    let provider = format!("name = 'mock'\nbase_url = '{}'\nwire_api = 'responses'", server.url);
    project.write(
        "../user/.codex/config.toml",
        format!("model = 'mock'\nmodel_provider = 'mock'\n[model_providers.mock]\n{provider}"),
    );
    project.commit_once();
    let ran = project.run(&["--id", "k", "Write b.txt"]);
    println!("{}{}", ran.stderr, ran.stdout);
    assert!(ran.result().as_str().unwrap().contains("Wrote it.") && !project.root().join("b.txt").exists());
    assert!(
        server.requests().iter().any(|request| request["tools"].to_string().contains("rhizo")),
        "it was given the fleet's server"
    );
    project.rhizo(&["merge", "k", "--check", "grep hello b.txt", "--trust"]).exits(0);
    assert_eq!(project.read("b.txt"), "hello\n");
}

#[test]
fn runs_wait_for_room_and_a_continued_one_is_charged_only_its_own_turn() {
    let project = fleet("--loads", "");
    let costing = |total: f64| {
        format!(
            "update({{sessionUpdate: 'usage_update', used: 1, size: 9, cost: {{currency: 'USD', amount: {total}}}}})"
        )
    };
    project.run(&["--id", "k", &costing(0.25)]).exits(0);
    assert_eq!(project.run(&["--continue", "k", &costing(0.375)]).json()["usage"]["cost_usd"], 0.125);
    let four = format!(
        "await Promise.all([1, 2, 3, 4].map(() => mesh.delegate({{to: 'coder', input: {:?}}})))",
        costing(0.125)
    );
    assert_eq!(
        project.rhizo(&["exec", "--json", "--trust", "--budget", "1", "-e", &four]).exits(0).json()["usage"]["cost_usd"],
        0.5
    );
}

#[test]
fn it_gets_its_own_login_the_proxy_and_its_pass_env_and_what_it_prints_of_them_is_masked() {
    let project = Project::new();
    project.write("claude-stand-in.mjs", AGENT);
    project.write("other.mjs", AGENT);
    project.write(
        "rhizo.toml",
        "[agents.claude]\nacp = ['node', 'claude-stand-in.mjs']\npass_env = ['DATABASE_URL', 'UNSET']
         [agents.other]\nacp = ['node', 'other.mjs', '--model', 'claude-opus']",
    );
    project.rhizo(&["run", "--to", "claude", "1"]).exits(2).says("agents.claude.pass_env");
    let variables = [
        ("ANTHROPIC_API_KEY", "hush-of-its-own"),
        ("OPENAI_API_KEY", "hush-of-another"),
        ("AWS_SECRET_ACCESS_KEY", "hush-of-the-cloud"),
        ("DATABASE_URL", "hush-of-the-database"),
        ("HTTPS_PROXY", "http://me:hush-of-the-proxy@127.0.0.1:9"),
        ("NODE_EXTRA_CA_CERTS", "/dev/null"),
    ];
    let run = |to: &str, code: &str| {
        let mut command = project.command(&["run", "--json", "--trust", "--to", to, code]);
        let ran = Ran::from(command.envs(variables).output().unwrap());
        assert!(!ran.stdout.contains("hush") && !ran.stderr.contains("hush"), "{}{}", ran.stdout, ran.stderr);
        ran
    };
    let seen = |to: &str| {
        let printing =
            "const all = JSON.stringify(process.env); writeFileSync('env', all); say(all); await permit(all)";
        let printed = answer(run(to, &format!("{printing}; return process.env")));
        let given: Value = serde_json::from_str(&project.read("env")).unwrap();
        [printed, given].map(|all| variables.iter().map(|(name, _)| all[name].clone()).collect::<Value>())
    };
    let masked_proxy = "http://[redacted]@127.0.0.1:9";
    let [printed, given] = seen("claude");
    assert_eq!(given, json!([variables[0].1, null, null, variables[3].1, variables[4].1, "/dev/null"]));
    assert_eq!(printed, json!(["[redacted]", null, null, "[redacted]", masked_proxy, "/dev/null"]));
    assert_eq!(seen("other")[0], json!([null, null, null, null, masked_proxy, "/dev/null"]));
    let dying = run("claude", "console.error(process.env.DATABASE_URL); process.exit(1)");
    assert!(dying.fails("ModelFailed").contains("[redacted]"));

    for entry in fs::read_dir(project.state()).unwrap().flatten().filter(|entry| entry.path().is_file()) {
        assert!(!String::from_utf8_lossy(&fs::read(entry.path()).unwrap()).contains("hush"), "{entry:?}");
    }
}

#[test]
fn its_result_is_its_last_message_and_a_failure_that_it_words_as_one_costs_nothing() {
    let project = fleet("", "");
    let message = |id: &str, text: &str| {
        format!(
            "update({});",
            json!({ "sessionUpdate": "agent_message_chunk", "messageId": id, "content": { "type": "text", "text": text } })
        )
    };
    assert_eq!(
        project.run(&[&format!("{} {} return 2", message("a", "Warning: old. "), message("b", "1"))]).result(),
        "12"
    );
    let status = json!({ "sessionUpdate": "session_info_update", "_meta": { "codex": { "threadStatus": { "type": "systemError" } } } });
    for failing in
        [format!("update({status}); return '429'"), "throw {code: -32000, message: 'Authentication required'}".into()]
    {
        let ran = project.run(&[&failing]);
        assert_eq!(ran.json()["usage"]["cost_usd"], 0.0);
        ran.fails("ModelFailed");
    }
}

#[test]
fn a_second_follow_up_to_one_task_does_not_see_the_first() {
    let project = fleet("--loads", "");
    project.run(&["--id", "k", "return 'zero'"]).exits(0);
    let prompt = "return session.prompt[0].text";
    assert!(!answer(project.run(&["--continue", "k", &format!("{prompt} // the first")])).to_string().contains("zero"));
    let second = answer(project.run(&["--continue", "k", prompt])).to_string();
    assert!(second.contains("zero") && !second.contains("the first"), "{second}");
}

#[test]
fn its_result_lists_what_was_denied() {
    let result = fleet("", "").run(&["return permit('rm -rf build')"]).result();
    assert_eq!(result, "\"reject_once\"\n\nNote from Rhizo: this was denied, and not done: rm -rf build");
}
