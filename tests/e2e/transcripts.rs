//! Reading a task afterwards or as it runs, and answering it from another terminal.

use serde_json::json;

use crate::{
    inbox::finish,
    models::{fleet, plain},
    support::{
        Project,
        model_server::{ModelServer, answer, calls},
        wait_until,
    },
    terminal::{GATE, PRICE},
};

#[test]
fn a_transcript_shows_words_an_edit_as_a_diff_and_a_commands_end() {
    let server = ModelServer::start([
        calls(&[("files_edit", json!({ "path": "a.txt", "old": "two", "new": "2" }))]),
        calls(&[("shell_run", json!({ "command": "seq 100; printf '\\033[31mred\\033[0m\\n'; exit 3" }))]),
        answer("It is \"done\".\nTruly."),
    ]);
    let project =
        fleet(&server, "[sandbox]\nallow_unprotected = true", "tools = { files = 'write', shell = 'write' }", "1");
    project.write("a.txt", "one\ntwo\n");
    project.run(&["Fix it"]).exits(0);
    let shown = project.rhizo(&["transcript"]).exits(0).stdout;
    assert!(shown.starts_with("> Fix it\n\n● files.edit a.txt\n  │ @@"), "{shown}");
    assert!(
        shown.contains("  │ -two\n  │ +2\n● shell.run seq 100;") && shown.contains("  │ … 81 earlier lines\n  │ 82\n"),
        "{shown}"
    );
    assert!(shown.ends_with("  │ 100\n  │ red\n  │ exit 3\n\nIt is \"done\".\nTruly.\n"), "{shown}");
    project.rhizo(&["transcript", "--full"]).prints("  │ 1\n  │ 2\n  │ 3\n");
    let entries = project.report(&["transcript"])["entries"].take();
    assert_eq!(entries[2]["commands"][0]["exit_code"], 3);
}

#[test]
fn following_prints_what_reading_afterwards_does() {
    let server = ModelServer::start([
        calls(&[("mesh_delegate", json!({ "to": "worker", "input": "count" }))]),
        answer("Counted."),
    ]);
    let project = fleet(&server, "", "", GATE);
    let _service = project.up();
    let task = project.detach(&["go"]);
    project.waiting_for("reply");
    project.rhizo(&["transcript"]).prints("○ mesh.delegate worker: count\n  │ no result yet");
    let [as_text, as_json] =
        [&[][..], &["--json"]].map(|more| project.spawn(&[&["transcript", &task, "-f"], more].concat()));
    project.write("open", "");
    assert_eq!(
        finish(as_text).stdout,
        project.rhizo(&["transcript", &task]).prints("all done\n  rhizo transcript 01").stdout
    );
    let lines: Vec<serde_json::Value> =
        finish(as_json).stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(json!(lines), project.report(&["transcript", &task])["entries"]);
}

#[test]
fn continue_needs_no_id_for_the_latest_task() {
    let server =
        ModelServer::with(|request| answer(&format!("{} messages", request["messages"].as_array().unwrap().len())));
    let project = plain(&server);
    assert_eq!(project.run(&["--id", "the first", "Begin"]).result(), "2 messages");
    assert_eq!(project.run(&["--continue", "Say more"]).result(), "4 messages");
    assert_eq!(project.run(&["-c", "More"]).result(), "6 messages");
    assert_eq!(project.run(&["--continue"]).result(), "8 messages");
    assert_eq!(project.run(&["--continue", "the first"]).result(), "4 messages", "a key still names its task");
    project.run(&["--continue", "mistyped-key"]).fails("UnknownTask");
}

#[test]
fn always_releases_the_waiting_requests_that_it_covers_and_a_denial_carries_its_reason() {
    let source = "const run = (...argv) => shell.run({argv, escape: {justification: 'why'}}).then((it) => it.stdout.trim(), (error) => error.message);
                  return run(...task.input.split(' '))";
    let project = Project::of_scripts("", &[("a", "tools.shell = 'write'", source)]);
    let _service = project.up();
    let tasks = ["echo same 1", "echo same 2", "echo other"].map(|command| project.detach(&[command]));
    let waiting = project.inbox(3);
    project.decide("approve", waiting.iter().find(|it| it["task"] == tasks[0]).unwrap(), &["--always"]).exits(0);
    assert_eq!(project.report(&["wait", &tasks[1]])["result"], "same 2");
    project.decide("deny", &project.inbox(1)[0], &["Not", "that", "one"]).exits(0);
    assert!(project.report(&["wait", &tasks[2]])["result"].as_str().unwrap().ends_with("who says: Not that one"));
}

#[test]
fn a_note_says_that_it_starts_new_work_and_names_the_open_tasks() {
    let project = Project::of_scripts("", &[("a", "", GATE)]);
    let _service = project.up();
    let task = project.detach(&["the long job"]);
    project.rhizo(&["run", "-c", "More"]).exits(2).says("the latest task is still open");
    project
        .rhizo(&["send", "a", "Hurry"])
        .exits(0)
        .says("starts new work")
        .says(&format!("{}  \"the long job\"", &task[..16]));
}

#[test]
fn a_root_whose_note_still_runs_is_at_work_and_can_be_cancelled_with_its_output_kept() {
    let lead = "await mesh.send({to: 'operator', text: 'Line one\\nline two'}); await mesh.send({to: 'builder', text: 'go'}); return 1";
    let builder = "await shell.run({command: 'echo begun; touch begun; sleep 600'})";
    let project = Project::of_scripts(
        "sandbox.allow_unprotected = true",
        &[("lead", "", lead), ("builder", "tools.shell = 'write'", builder)],
    );
    let _service = project.up();
    let task = project.detach(&[]);
    project.report(&["wait", &task]);
    wait_until(|| project.root().join("begun").exists());
    project.rhizo(&["tasks"]).prints("completed, still at work");
    project.rhizo(&["approvals"]).prints("lead has left a note:\n  note      Line one\n  note      line two");
    project.rhizo(&["cancel", &task]).prints("Cancelled");
    wait_until(|| !project.events("process_output").is_empty());
    let note = project.events("process_output")[0]["task"].take();
    project.rhizo(&["transcript", note.as_str().unwrap()]).prints("  │ begun\n  │ stopped");
    project.rhizo(&["cancel", &task]).prints("had ended already");
}

#[test]
fn cost_shows_the_known_sum_beside_an_unpriced_model_and_the_limits_in_force() {
    let server = ModelServer::start([
        calls(&[("mesh_delegate", json!({ "to": "free", "input": "go" }))]),
        answer("a"),
        answer("b"),
    ]);
    let free = format!(
        "[models.n]\napi = 'openai-chat'\nname = 'other'\nbase_url = '{}'\n[agents.free]\nmodel = 'n'",
        server.url
    );
    let project = fleet(&server, &format!("{PRICE}\n[limits.mesh]\ntokens = 500000"), &free, "1");
    let _service = project.up();
    project.run(&["--to", "lead", "go"]).exits(0);
    // A new agent with more than the default grants needs trust, so the service keeps its old settings.
    project.write("rhizo.toml", project.read("rhizo.toml").replace("500000", "7") + "tools.files = 'write'\n");
    project.rhizo(&["cost"]).prints("$0.0400 + unpriced").prints("330 of 500000");
}
