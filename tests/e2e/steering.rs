//! Steering and inspecting from the terminal, with a service and without.

use std::{io::Read, process::Stdio};

use serde_json::{Value, json};

use crate::{
    inbox::finish,
    service::{ASK, fleet},
    support::{
        Project,
        model_server::{ModelServer, answer, calls},
        service::Lasting,
        wait_until,
    },
};

#[test]
fn tasks_are_listed_explained_and_cancelled_and_agents_come_and_go() {
    for has_service in [true, false] {
        let project = fleet();
        assert_eq!(
            (project.report(&["ps"])["agents"][1]["name"].take(), project.report(&["tasks"])),
            (json!("helper"), json!({ "tasks": [] }))
        );
        let _service = has_service.then(|| project.up());
        project.report(&["agent", "add", "second", "--template", "helper", "--trust"]);
        assert_eq!(project.run(&["--to", "second", "console.log('\\x1b[2Jhi'); return 1"]).result(), 1);
        let task = project.detach(&[&format!("await mesh.delegate({{to: 'second', input: {ASK:?}}})")]);
        assert_eq!(
            (project.waiting_for("reply")["detail"].take(), project.waiting_for("approval")["agent"].take()),
            (json!("second"), json!("second"))
        );
        assert!(project.rhizo(&["ps"]).stdout.contains("a reply from second"));
        assert_eq!([(); 2].map(|()| project.report(&["cancel", &task])["cancelled"].take()), [true, false]);
        project.rhizo(&["wait", &task]).exits(1).says("cancelled the task");

        let tasks = project.report(&["tasks"])["tasks"].take();
        assert_eq!([&tasks[0]["state"], &tasks[1]["state"], &tasks[1]["to"]], ["cancelled", "completed", "second"]);
        assert_eq!(project.report(&["tasks", "--before", &task])["tasks"], json!([tasks[1]]));
        assert_eq!(project.report(&["tasks", "--open"])["tasks"], json!([]));
        let logs = project.rhizo(&["logs"]).stdout;
        assert!(logs.contains("    | \\u{1b}[2Jhi") && !logs.contains('\u{1b}'), "{logs}");
        let ended: Value =
            serde_json::from_str(&project.rhizo(&["logs", "--json", "-f", "-n", "1", &task]).stdout).unwrap();
        assert_eq!(ended["root"], task.as_str());

        let note = project.report(&["send", "--trust", "lead", "await files.write({path: 'noted',", "text: ''})"]);
        wait_until(|| project.root().join("noted").exists());
        assert_eq!(note["sent"], "note");
        project.report(&["agent", "remove", "second", "--trust"]);
        project.run(&["--to", "second", "1"]).fails("UnknownAgent");
        project.rhizo(&["cancel", "ffff"]).exits(2).says("no task has this id");
        project.report(&["down"]);
    }
}

#[test]
fn a_note_reaches_a_model_before_it_ends_and_afterwards_is_a_follow_up() {
    let (turn, go_on) = std::sync::mpsc::channel();
    let asking = || calls(&[("user_ask", json!({ "question": "?" }))]);
    let mut responses = [answer("first"), answer("second"), asking(), answer("third")].into_iter();
    let server = ModelServer::with(move |_| go_on.recv().ok().and_then(|()| responses.next()).unwrap_or_default());
    let project = Project::new();
    project.write(
        "rhizo.toml",
        format!("[models.m]\napi = 'openai-chat'\nbase_url = '{}'\nname = 'm'\n[agents.a]\nmodel = 'm'", server.url),
    );
    let _service = project.up();
    let task = project.detach(&["go"]);
    project.waiting_for("model");
    assert_eq!(project.report(&["send", &task, "use", "blue"])["sent"], "steer");
    (0..4).for_each(|_| turn.send(()).unwrap());
    assert_eq!(project.report(&["wait", &task])["result"], "second");
    let last =
        |request: usize| server.requests()[request]["messages"].as_array().unwrap().last().unwrap()["content"].clone();
    assert_eq!(last(1), "Note from operator:\nuse blue");

    let follow_up = project.report(&["send", &task, "more"])["task"].as_str().unwrap().to_owned();
    project.inbox(1);
    project.report(&["send", &follow_up, "--interrupt", "stop"]);
    assert_eq!(
        (project.report(&["wait"])["result"].take(), last(3)),
        (json!("third"), json!("Task from operator:\nstop"))
    );
}

#[test]
fn a_log_reader_that_stalls_holds_up_nothing_and_one_that_leaves_ends_it_quietly() {
    let project = fleet();
    let _service = project.up();
    let mut stalled = Lasting(project.spawn(&["logs", "-f"]));
    // Several times what a pipe holds.
    for _ in 0..3 {
        project.run(&["for (let n = 0; n < 200; n++) console.log('x'.repeat(1000))"]).exits(0);
    }
    stalled.0.stdout.take().unwrap().read_exact(&mut [0; 100_000]).unwrap();
    assert!(stalled.0.wait().unwrap().success());
    let mut idle = project.command(&["logs", "-f", "-n", "0"]).stdout(Stdio::piped()).spawn().unwrap();
    drop(idle.stdout.take());
    assert_eq!(finish(idle).exits(0).stderr, "");
}

#[test]
fn config_names_each_settings_source_and_every_command_has_an_example_and_completions() {
    let project =
        Project::of_scripts("[limits]\ndepth = 2\n[mcp.m]\ncommand = ['m']\nenv.TOKEN = 'hush'", &[("a", "", "1")]);
    std::fs::write(project.home().join("config.toml"), "[limits]\ndepth = 3\ntasks = 7\n[agents.a]\nconcurrency = 9")
        .unwrap();
    let shown: crate::support::Ran =
        project.command(&["config", "--json"]).env("RHIZO_LIMITS_NOTES", "5").output().unwrap().into();
    let settings = shown.json()["settings"].take();
    let of = |key: &str| {
        settings.as_array().unwrap().iter().find(|it| it["key"] == key).map(|it| {
            format!("{} {}", it["value"].as_str().unwrap(), it["source"].as_str().unwrap().rsplit('/').next().unwrap())
        })
    };
    let found = ["limits.depth", "limits.tasks", "limits.notes", "limits.timeout", "agents.a.concurrency"]
        .map(|key| of(key).unwrap_or_default());
    assert_eq!(found, ["2 rhizo.toml:2", "7 config.toml:3", "5 $RHIZO_LIMITS_NOTES", "\"24h\" default", ""]);
    assert!(!shown.stdout.contains("hush"));

    let (help, completions) = (project.rhizo(&["--help"]).stdout, project.rhizo(&["completions", "bash"]).stdout);
    let commands = help
        .split("Options:")
        .next()
        .unwrap()
        .lines()
        .filter_map(|line| line.strip_prefix("  ")?.split_whitespace().next());
    let checked = commands.inspect(|name| {
        assert!(
            project.rhizo(&[name, "--help"]).stdout.contains("Example")
                && completions.contains(&format!("rhizo,{name})")),
            "{name}"
        );
    });
    assert!(checked.count() > 25);
}
