//! Special files, restless files, crowds of clients and endless streams: each meets a limit.

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::TcpListener,
    os::unix::fs::symlink,
    process::Stdio,
    thread,
    time::Duration,
};

use serde_json::{Value, json};

use crate::{
    models::{fleet, plain},
    service::ASK,
    support::{
        Project, RHIZO, Ran,
        mcp::named,
        model_server::{ModelServer, answer, delta, finish, raw_stream, stream},
        service::{Lasting, Service},
        wait_until,
    },
};

const EVAL: &str = "return await (async () => {}).constructor(task.input)()";

/// Runs the binary under a cap on time, so that a hang fails the test with status 137.
fn capped(project: &Project, args: &[&str]) -> Ran {
    project.program("timeout", &[&["-s", "KILL", "60", RHIZO], args].concat()).output().unwrap().into()
}

fn replace_with_fifo(project: &Project, path: &str) {
    project.write(path, "");
    fs::remove_file(project.root().join(path)).unwrap();
    Ran::from(project.program("mkfifo", &[path]).output().unwrap()).exits(0);
}

#[test]
fn a_fifo_or_a_device_in_place_of_settings_or_a_script_is_refused() {
    for path in ["rhizo.toml", "lead.js", "../user/rhizo/config.toml"] {
        let project = Project::of_scripts("", &[("lead", "", "1")]);
        let name = path.rsplit('/').next().unwrap();
        replace_with_fifo(&project, path);
        for command in [&["run", "--trust"][..], &["up", "-d", "--trust"], &["trust", "--yes"]] {
            capped(&project, command).exits(2).says(name).says("not a regular file");
        }
        assert_ne!(capped(&project, &["doctor"]).status, 137);
        capped(&project, &["ps"]).exits(0);

        fs::remove_file(project.root().join(path)).unwrap();
        symlink("/dev/zero", project.root().join(path)).unwrap();
        capped(&project, &["run", "--trust"]).exits(2).says("not a regular file");
    }

    let project = Project::new();
    replace_with_fifo(&project, "pipe.js");
    for command in [&["exec", "pipe.js"][..], &["run", "--fleet", "pipe.js"], &["sim", "pipe.js"]] {
        capped(&project, command).exits(2).says("not a regular file");
    }
    let piped = project.program("bash", &["-c", "\"$0\" exec <(echo 6 \\* 7)", RHIZO]).output();
    assert_eq!(Ran::from(piped.unwrap()).exits(0).stdout, "42\n");
}

#[test]
fn a_fifo_in_place_of_a_file_that_a_project_can_do_without_is_skipped() {
    let project = Project::of_scripts("", &[("lead", "", "7")]);
    for path in ["AGENTS.md", ".mcp.json", ".agents/skills/one/SKILL.md", "package.json", "pyproject.toml"] {
        replace_with_fifo(&project, path);
    }
    symlink("/dev/zero", project.root().join(".gitignore")).unwrap();
    assert_eq!(capped(&project, &["run", "--json", "--trust"]).result(), 7);
    assert_ne!(capped(&project, &["doctor"]).status, 137);
}

#[test]
fn a_service_whose_script_becomes_a_fifo_keeps_its_settings_and_answers() {
    let project = Project::of_scripts("", &[("lead", "", "7")]);
    let service = project.up();
    replace_with_fifo(&project, "lead.js");
    wait_until(|| capped(&project, &["run"]).exits(0).stderr.contains("not a regular file"));
    assert_eq!(capped(&project, &["run", "--json"]).result(), 7);
    assert_eq!(capped(&project, &["down", "--json"]).exits(0).json()["stopped"], service.0);
}

#[test]
fn commands_are_answered_while_an_agent_keeps_writing_the_instructions() {
    let project = Project::of_scripts("", &[("lead", "tools.files = 'write'", EVAL)]);
    let writing = "for (let n = 0; ; n++) { await files.write({path: 'AGENTS.md', text: `${n}`}); await sleep(100) }";
    let service = project.up();
    let writer = project.detach(&[writing]);
    wait_until(|| project.count_events("fleet_changed") >= 2);

    assert_eq!(capped(&project, &["ps", "--json"]).exits(0).json()["running"]["pid"], service.0);
    // Other settings still get through.
    project.write("rhizo.toml", project.read("rhizo.toml") + "[agents.late]\nscript = 'lead.js'");
    assert_eq!(capped(&project, &["run", "--json", "--to", "late", "return 7"]).result(), 7);
    capped(&project, &["cancel", &writer]).exits(0);
    assert_eq!(project.rhizo(&["wait", "--json", &writer]).json()["outcome"], "cancelled");

    let changes = project.count_events("fleet_changed");
    project.detach(&["--to", "lead", writing]);
    wait_until(|| project.count_events("fleet_changed") >= changes + 2);
    assert_eq!(capped(&project, &["down", "--json"]).exits(0).json()["stopped"], service.0);
}

#[test]
fn commands_are_answered_while_a_script_never_rests_and_it_is_taken_up_once_it_does() {
    let project = Project::of_scripts("", &[("lead", "", EVAL), ("restless", "", "'old'")]);
    let service = project.up();
    let asking = project.detach(&[ASK]);
    let rewriting = "while :; do echo \"'new'\" > restless.js; sleep 0.05; done";
    let writer = Lasting(project.program("sh", &["-c", rewriting]).spawn().unwrap());
    wait_until(|| project.read("restless.js").contains("new"));

    assert_eq!(capped(&project, &["ps", "--json"]).exits(0).json()["running"]["pid"], service.0);
    capped(&project, &["cancel", &asking]).exits(0);
    assert_eq!(project.rhizo(&["wait", "--json", &asking]).json()["outcome"], "cancelled");
    drop(writer);
    project.write("restless.js", "'last'");
    wait_until(|| project.run(&["--to", "restless"]).result() == "last");
}

#[test]
fn a_crowd_of_clients_queues_and_no_task_of_theirs_fails() {
    crowd(140, 256);
}

#[test]
#[ignore = "takes minutes, and starves other tests"]
fn a_full_crowd_of_clients_queues_and_no_task_of_theirs_fails() {
    crowd(560, 1024);
}

/// So many runs wait at once on a service with so many descriptors. Their tasks need descriptors too.
fn crowd(count: u32, descriptors: u32) {
    let waiting = "while (!(await files.glob({pattern: 'go'})).paths.length) await sleep(500);
                   return (await files.read({path: 'go'})).text";
    let project = Project::of_scripts("", &[("lead", "concurrency = 4", waiting), ("idle", "", ASK)]);
    let limited = format!("ulimit -n {descriptors}; exec \"$0\" up -d --trust --json");
    let up = project.program("sh", &["-c", &limited, RHIZO]).output();
    let _service = Service(Ran::from(up.unwrap()).exits(0).json()["pid"].take());
    let idle = project.detach(&["--to", "idle"]);

    // One file for all, since this process may have no more descriptors than the service.
    let printed = File::options().create(true).append(true).open(project.root().join("printed")).unwrap();
    let mut clients = Vec::new();
    for started in 1..=count {
        let mut command = project.command(&["run", "--to", "lead"]);
        clients.push(Lasting(command.stdout(printed.try_clone().unwrap()).stderr(Stdio::null()).spawn().unwrap()));
        if started % 20 == 0 {
            wait_until(|| project.count_events("task_opened") == 1 + started);
        }
    }
    capped(&project, &["cancel", &idle]).exits(0);
    assert_eq!(project.count_events("task_ended"), 1);

    project.write("go", "x");
    for client in &mut clients {
        assert!(client.0.wait().unwrap().success());
    }
    assert_eq!(project.read("printed").matches('x').count(), count as usize);
}

#[test]
fn a_line_or_a_response_too_large_to_hold_fails_the_task_and_a_long_answer_does_not() {
    let call = |index: usize| delta(json!({ "tool_calls": [{ "index": index, "function": { "name": "f" } }] }));
    for (response, limit) in [
        (raw_stream(&format!("data: {{\"x\":[{}0]}}\n\n", "0,".repeat(15_000_000))), "over 8 MiB"),
        (raw_stream(&format!("data: {{\"x\":[{}0]}}\n\n", "0,".repeat(3_000_000))), "200,000 JSON values"),
        (stream(&(0..15_000).map(call).collect::<Vec<_>>()), "200,000 JSON values"),
    ] {
        let server = ModelServer::start([response]);
        let message = plain(&server).run(&["go"]).fails("ModelFailed");
        assert!(message.contains(limit), "{message}");
        assert_eq!(server.requests().len(), 1);
    }
    let text = "[1, {\"a\": 2}], ".repeat(55_000) + "end";
    let server = ModelServer::start([stream(&[delta(json!({ "content": text })), finish("stop", 1, 1)])]);
    assert!(plain(&server).run(&["go"]).result() == text);
}

/// A model that sends its first request `piece` every 50 ms, `count` times or until hung up on, and then an answer.
fn dripping(piece: String, count: usize) -> Project {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut server = ModelServer::start([]);
    server.url = format!("http://{}/v1", listener.local_addr().unwrap());
    thread::spawn(move || {
        let mut count = count;
        for mut client in listener.incoming().flatten() {
            let _ = client.read(&mut [0; 1]);
            let _ = client.write_all(raw_stream("").as_bytes());
            for _ in 0..std::mem::take(&mut count) {
                if client.write_all(piece.as_bytes()).is_err() {
                    break;
                }
                thread::sleep(Duration::from_millis(50));
            }
            let _ = client.write_all(answer("ok").trim_start_matches(&raw_stream("")).as_bytes());
            let _ = client.read_to_end(&mut Vec::new());
        }
    });
    fleet(&server, "idle_timeout = '2s'", "", "")
}

#[test]
fn keep_alives_are_silence_and_slow_thinking_is_not() {
    let event = |event: Value| format!("data: {event}\n\n");
    for piece in [": alive\n\n".into(), event(json!({ "type": "ping" })), event(delta(json!({ "content": "" })))] {
        let ran = capped(&dripping(piece, usize::MAX), &["run", "--json", "--trust", "go"]);
        assert_eq!(ran.says("silent for 2").result(), "ok");
    }
    let ran = dripping(event(delta(json!({ "reasoning_content": "hm" }))), 60).run(&["go"]);
    assert!(!ran.stderr.contains("silent"), "{}", ran.stderr);
    assert_eq!(ran.result(), "ok");
}

#[test]
fn a_flood_of_pings_from_a_server_is_answered_only_in_part_and_its_calls_go_on() {
    let project = Project::with_mcp(&named(&["ping", "pongs"]), "");
    let pongs_after = |count: u32| {
        let code =
            format!("await srv.ping({{count: {count}}}); await sleep(500); return (await srv.pongs({{}})).count");
        project.exec_granted("srv=write", &code).result().as_u64().unwrap()
    };
    assert_eq!(pongs_after(50), 50);
    // At 100 a second, for as long as a call may take.
    let pongs = pongs_after(50_000);
    assert!((100..=6100).contains(&pongs), "{pongs}");
}
