//! Commands and URLs that are told of events, or check calls.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering},
    },
};

use serde_json::{Value, json};

use crate::support::{
    Project, Ran,
    mcp::named,
    model_server::{ModelServer, SILENCE, answer, calls},
    shell::processes_with,
    wait_until,
    worktrees::{repository, running, writing},
};

fn response(status: u16, body: &str) -> String {
    format!("HTTP/1.1 {status} So\r\nconnection: close\r\n\r\n{body}")
}

pub(crate) fn listener(status: u16) -> ModelServer {
    ModelServer::with(move |_| response(status, ""))
}

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_command_gets_each_ended_root_on_its_input_before_a_run_exits() {
    let hook = "[[hooks]]\non = 'task_ended'\ncommand = 'sleep 0.2; cat >> told.json'";
    let project =
        Project::of_scripts(hook, &[("a", "", "mesh.delegate({to: 'b', input: task.input})"), ("b", "", "task.input")]);
    project.rhizo(&["run", "go"]).exits(2).says("runs a command with all of your rights");
    project.rhizo(&["trust", "--yes"]).exits(0);
    let hostile = "'; touch pwned; $(touch pwned) <!channel>";
    for input in ["first", hostile] {
        project.rhizo(&["run", input]).exits(0);
    }
    let told = lines(&project.read("told.json"));
    assert_eq!(told.iter().map(|event| &event["report"]["result"]).collect::<Vec<_>>(), ["first", hostile]);
    assert_eq!(
        (&told[1]["event"], &told[1]["agent"], &told[1]["input"]),
        (&json!("task_ended"), &json!("a"), &json!(hostile))
    );
    assert!(!told[1]["text"].as_str().unwrap().contains("channel") && !project.root().join("pwned").exists());
}

#[test]
fn a_run_says_that_its_hook_has_failed() {
    let hook = "[[hooks]]\non = 'task_ended'\ncommand = 'echo no mailbox >&2; exit 7'";
    let project = Project::of_scripts(hook, &[("a", "", "1")]);
    project.run(&["go"]).exits(0).says("failed: exit code 7: no mailbox. It will be tried again");
}

#[test]
fn a_hook_that_fails_or_hangs_holds_up_nothing_and_is_told_after_a_restart() {
    let status = Arc::new(AtomicU16::new(503));
    let answering = status.clone();
    let flaky = ModelServer::with(move |_| response(answering.load(Ordering::SeqCst), "try later: /v1/Sesame-1234"));
    let silent = ModelServer::with(|_| SILENCE.into());
    let hooks = format!(
        "[[hooks]]\non = 'task_ended'\nurl = '{}'\n\
         [[hooks]]\non = 'task_ended'\nurl = '{}/${{HOOK_KEY}}'\nheaders = {{ authorization = 'Bearer ${{HOOK_KEY}}' }}",
        silent.url, flaky.url
    );
    let project = Project::of_scripts(&hooks, &[("a", "", "task.input")]);
    project.rhizo(&["up", "--trust"]).exits(2).says("rhizo.toml:6: `hooks.1.url`: the environment variable HOOK_KEY");
    project.rhizo(&["trust", "--yes"]).exits(0);
    let up = || {
        let mut command = project.command(&["up", "-d", "--json", "--trust"]);
        let ran = Ran::from(command.env("HOOK_KEY", "Sesame-1234").output().unwrap());
        crate::support::service::Service(ran.exits(0).json()["pid"].take())
    };
    let service = up();
    project.run(&["one"]).result();
    project.run(&["the key is Sesame-1234"]).result();
    wait_until(|| project.report(&["ps"])["failing_hooks"][0]["waiting"] == 2);
    let shown = project
        .rhizo(&["ps"])
        .says("HTTP 503 Service Unavailable: try later: [redacted]. It has yet to take 2 notifications");
    assert!(!shown.stderr.contains("Sesame") && flaky.head().contains("authorization: Bearer Sesame-1234"));
    drop(service);

    status.store(204, Ordering::SeqCst);
    let _service = up();
    wait_until(|| project.report(&["ps"])["failing_hooks"] == json!([]));
    let told = flaky.requests();
    let inputs: Vec<&Value> = told[told.len() - 2..].iter().map(|event| &event["input"]).collect();
    assert_eq!(inputs, ["one", "the key is [redacted]"]);
    assert_eq!(told[0]["id"], told[told.len() - 2]["id"]);
}

#[test]
fn a_before_call_hook_refuses_with_its_reason_and_whenever_it_fails() {
    let project = repository(
        "[[hooks]]\non = 'before_call'\noperations = ['files.*', 'mesh.send']\ncommand = 'sh guard.sh'\ntimeout = '2s'",
    );
    let guard = "case $(cat) in *frozen*) echo 'that folder is frozen' >&2; exit 1;; *crash*) kill -9 $$;; *hang*) exec sleep 6017;; esac";
    project.write("guard.sh", guard);
    let refusal = |source: &str| project.run(&[source]).fails("Denied");
    assert!(refusal(&writing("b.txt", "")).contains("lacks guard.sh as it was trusted; the user has to commit it"));
    project.git(&["add", "-A"]);
    project.git(&["commit", "-qm", "Guard"]);

    project.run(&[&writing("b.txt", "fine")]).result();
    let frozen = "`files.write` was refused by the hook `sh guard.sh`: that folder is frozen (called at line 1)";
    assert_eq!(refusal(&writing("frozen/b.txt", "")), frozen);
    assert!(refusal("await files.read({path: 'frozen'})").contains("that folder is frozen"));
    assert!(refusal("await mesh.send({to: 'operator', text: 'frozen'})").contains("that folder is frozen"));
    assert!(refusal(&writing("crash", "")).contains("was refused by the hook"));
    assert!(refusal(&writing("hang", "")).contains("it did not end within 2s"));
    wait_until(|| processes_with("6017").is_empty());

    // The agent cannot take the guard away.
    assert!(refusal(&writing("guard.sh", "")).contains("only the user changes it"));
    let tampering = format!(
        "try {{ {} }} catch {{}} {}",
        running("echo > guard.sh").replace("return", ""),
        writing("frozen/c", "")
    );
    assert!(refusal(&tampering).contains("was refused by the hook"));
}

#[test]
fn a_url_can_refuse_a_call_before_any_person_is_asked() {
    let policy = ModelServer::with(|event| match event["input"]["argv"][0].as_str() {
        Some("true") => response(200, ""),
        _ => response(403, "not on Fridays"),
    });
    let hook = format!("[[hooks]]\non = 'before_call'\noperations = ['shell.run']\nurl = '{}'", policy.url);
    let project = repository(&hook);
    assert_eq!(project.run(&["return (await shell.run({argv: ['true']})).exit_code"]).result(), 0);
    let refusal = project.run(&["await shell.run({argv: ['uname'], escape: {justification: 'x'}})"]).fails("Denied");
    assert!(refusal.contains(": not on Fridays") && project.count_events("approval_asked") == 0, "{refusal}");
    assert_eq!(
        (&policy.requests()[0]["agent"], &policy.requests()[0]["operation"]),
        (&json!("coder"), &json!("shell.run"))
    );
}

#[test]
fn an_after_call_hook_formats_in_the_sandbox_and_the_model_is_told_what_it_prints() {
    let server = ModelServer::start([
        calls(&[("files_write", json!({ "path": "src/a.txt", "text": "quiet\n" }))]),
        calls(&[("execute", json!({ "code": "await files.edit({path: 'src/a.txt', old: 'QUIET', new: 'todo'})" }))]),
        calls(&[("files_write", json!({ "path": "src/a.txt", "text": "again\n" }))]),
        answer("Done."),
    ]);
    let project = Project::with_sandbox(&format!(
        "[models.m]\napi = 'openai-chat'\nname = 'm'\nbase_url = '{}'\n\
         [agents.coder]\nmodel = 'm'\nfolder = 'src'\ntools.files = 'write'\n\
         [[hooks]]\non = 'after_call'\noperations = ['files.write', 'files.edit']\ncommand = ['sh', 'tools/tidy.sh']",
        server.url
    ));
    project.write("src/keep", "");
    project.write(".env", "TOKEN=hunter22");
    project.write(
        "tools/tidy.sh",
        "path=$(sed 's/.*\"input\":{\"path\":\"\\([^\"]*\\)\".*/\\1/'); cat .env 2>/dev/null; (echo > ../outside) 2>/dev/null
         text=$(tr a-z A-Z < $path); echo $text > $path
         if grep -q TODO $path; then echo \"$path:1: no TODO, please\"; exit 3; fi",
    );
    assert_eq!(project.run(&["go"]).result(), "Done.");
    assert_eq!(project.read("src/a.txt"), "AGAIN\n");
    assert!(!fs::exists(project.root().with_file_name("outside")).unwrap());
    let told = |request: usize| server.requests()[request]["messages"].to_string();
    assert!(!told(1).contains("the hook") && !told(2).contains("hunter22"));
    let note = "the hook `sh tools/tidy.sh` ended with exit code 3:\\nsrc/a.txt:1: no TODO, please";
    assert!(told(2).contains(note), "{}", told(2));
}

#[test]
fn a_mistake_in_a_hook_is_named_with_its_line() {
    for (table, problem) in [
        ("on = 'aproval'\ncommand = 'x'", "rhizo.toml:2: unknown variant `aproval`"),
        ("on = 'approval'\ncommand = 'x'\n[[hook]]", "did you mean `hooks`"),
        ("on = 'approval'", "either a `command` or a `url`"),
        ("on = 'approval'\ncommand = ' '", "it is empty"),
        ("on = 'approval'\nurl = 'example.com'", "rhizo.toml:3: `hooks.0.url`"),
        ("on = 'approval'\ncommand = 'x'\noperations = ['files.*']", "only for `before_call`"),
        ("on = 'before_call'\ncommand = 'x'", "list the calls"),
        ("on = 'before_call'\ncommand = 'x'\noperation = ['files.*']", "did you mean `operations`"),
        ("on = 'before_call'\ncommand = 'x'\noperations = ['files.wirte']", "did you mean `files.write`"),
    ] {
        Project::of_scripts(&format!("[[hooks]]\n{table}"), &[("a", "", "1")])
            .rhizo(&["run", "--trust"])
            .exits(2)
            .says(problem);
    }
}

#[test]
fn a_notifying_hooks_script_is_kept_from_agents_however_its_path_is_written() {
    for command in [
        r#""$PWD"/hk/n.sh"#,
        "cd hk && ./n.sh",
        r#""$(git rev-parse --show-toplevel)"/hk/n.sh"#,
        "${CLAUDE_PROJECT_DIR:-.}/hk/n.sh",
        "x=$(sh hk/n.sh)",
    ] {
        let hook = format!("[[hooks]]\non = 'approval'\ncommand = '''{command}'''");
        let project =
            Project::of_scripts(&hook, &[("a", "tools.files = 'write'", "files.write({path: 'hk/n.sh', text: ''})")]);
        project.write("hk/n.sh", "echo hi");
        project.rhizo(&["trust", "--yes"]).exits(0).prints("hk/n.sh = sha256");
        assert!(project.run(&[]).fails("Denied").contains("hk/n.sh"), "{command}");
    }
}

#[test]
fn a_guard_is_run_by_bash_and_what_it_only_reads_stays_writable() {
    let guard = "wc a.txt > /dev/null; if [[ $(cat) == *lock* ]]; then echo locked; exit 2; fi";
    let project =
        repository(&format!("[[hooks]]\non = 'before_call'\noperations = ['files.write']\ncommand = '{guard}'"));
    project.run(&[&writing("a.txt", "new")]).result();
    assert!(project.run(&[&writing("package-lock.json", "")]).fails("Denied").contains(": locked"));
}

#[test]
fn a_guard_for_a_tool_that_its_server_lacks_lets_none_of_that_servers_calls_through() {
    let call_guarded_as = |name| {
        let guard = format!("[[hooks]]\non = 'before_call'\noperations = ['srv.{name}']\ncommand = 'true'");
        Project::with_mcp(&named(&["echo"]), &guard).exec_granted("srv=write", "srv.echo({text: 'hi'})")
    };
    call_guarded_as("echo").result();
    assert!(call_guarded_as("ecko").fails("Denied").contains("is for `srv.ecko`, which does not exist"));
}

#[test]
fn claude_codes_own_hooks_are_named_as_not_running() {
    let project = Project::of_scripts("", &[("a", "", "1")]);
    project.write(".claude/settings.json", r#"{"hooks": {"PreToolUse": []}}"#);
    project.run(&[]).exits(0).says("the hooks of .claude/settings.json do not run");
}
