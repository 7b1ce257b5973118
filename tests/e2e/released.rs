//! State that a release wrote opens whole, and its work goes on. `tests/released/format-1/make.py` says what it holds.
//!
//! Only the laptop's new `peers` is run with `--trust`, so each test also shows that the stored trust holds.

#[path = "../released/format-1/handlers.rs"]
mod handlers;

use std::{fs, io::read_to_string, path::Path, process::Command, time::Duration};

use rhizo::{Decision, ErrorCode};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use self::handlers::{Effects, Run};
use crate::support::{
    Project, Ran,
    model_server::{ModelServer, answer, calls},
    service::{Lasting, Service},
    wait_until,
};

const ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/format-1/state.tar.gz");
const MADE_IN: &str = "/tmp/rhizo-format-1";

fn unpack(fixture: &str, folder: &Path) {
    let mut tar = Command::new("tar");
    tar.args(["-xzf", ARCHIVE, "--no-same-owner", "--strip-components=1", "-C"]).arg(folder).arg(fixture);
    Ran::from(tar.output().unwrap()).exits(0);
}

/// The name of a project's state folder. It is spelt out here, so that a release which looks elsewhere fails.
fn state_name(root: &Path) -> String {
    let path = root.as_os_str().as_encoded_bytes();
    let hash = Sha256::new().chain_update((path.len() as u64).to_le_bytes()).chain_update(path).finalize();
    format!("project-{}", hex::encode(&hash[..8]))
}

/// Unpacks a project into a scratch folder, and corrects the paths that lead to its worktrees. No ledger is edited.
fn restore(fixture: &str) -> Project {
    let project = Project::new();
    let top = project.root().parent().unwrap().to_owned();
    unpack(fixture, &top);

    let old_top = format!("{MADE_IN}/{fixture}");
    let old_name = state_name(&Path::new(&old_top).join("project"));
    let name = state_name(&project.root());
    let states = project.home().join("projects");
    fs::rename(states.join(&old_name), states.join(&name)).unwrap();

    for entry in fs::read_dir(project.root().join(".git/worktrees")).into_iter().flatten() {
        let git_dir = entry.unwrap().path();
        let worktree = project.state().join("workspaces").join(git_dir.file_name().unwrap());
        for file in [git_dir.join("gitdir"), worktree.join(".git"), worktree.with_extension("json")] {
            let text = fs::read_to_string(&file).unwrap();
            fs::write(&file, text.replace(&old_top, top.to_str().unwrap()).replace(&old_name, &name)).unwrap();
        }
    }
    project
}

/// The project that is in no mesh, with a model that gives these responses.
fn solo(responses: impl IntoIterator<Item = String>) -> (Project, ModelServer) {
    let project = restore("solo");
    let model = ModelServer::start(responses);
    let config = project.home().join("config.toml");
    let text = fs::read_to_string(&config).unwrap();
    let old_url = text.lines().find(|line| line.starts_with("base_url")).unwrap();
    fs::write(&config, text.replace(old_url, &format!("base_url = '{}'", model.url))).unwrap();
    (project, model)
}

/// Runs a command that waits for a task. The deadlines are a century away, so they would not end one that hangs.
fn await_command(project: &Project, args: &[&str]) -> Ran {
    let mut command = Lasting(project.spawn(&[&["--json"], args].concat()));
    wait_until(|| command.0.try_wait().unwrap().is_some());
    Ran {
        status: command.0.wait().unwrap().code().unwrap_or(-1),
        stdout: read_to_string(command.0.stdout.take().unwrap()).unwrap(),
        stderr: read_to_string(command.0.stderr.take().unwrap()).unwrap(),
    }
}

fn serve(project: &Project) -> Service {
    Service(project.report(&["up", "-d"])["pid"].take())
}

/// Lets the agent `gate` return. Most of the open tasks wait for it.
fn open_gate(project: &Project) {
    project.write("open", "");
}

/// These fields of each object in a list.
fn fields(list: &Value, names: &[&str]) -> Value {
    let pick = |object: &Value| names.iter().map(|name| object[name].clone()).collect::<Value>();
    list.as_array().unwrap().iter().map(pick).collect()
}

/// The recipient and the state of each task in a tree.
fn tree(project: &Project, task: &str) -> Value {
    fields(&project.report(&["trace", task])["tasks"], &["to", "state"])
}

/// The lines that a task's patch adds.
fn added_lines(project: &Project, task: &str) -> Vec<String> {
    let report = project.report(&["diff", task]);
    let lines = report["diff"].as_str().unwrap().lines();
    lines.filter(|line| line.starts_with('+')).map(String::from).collect()
}

/// Removes merged worktrees, and no task however old the fixture has become. Returns how many went and stayed.
fn collect_worktrees(project: &Project) -> [usize; 2] {
    let report = project.report(&["gc", "--older-than", "876000h"]);
    assert_eq!(report["pruned"], 0);
    ["removed", "kept"].map(|list| report[list].as_array().unwrap().len())
}

/// Checks that the audit passes, and how many mails it verified. A task that has ended has two.
#[track_caller]
fn assert_audited(project: &Project, mails: u32) {
    let audit = project.report(&["audit", "verify"]);
    assert_eq!(audit["problems"], json!([]));
    assert_eq!(audit["mail"], mails);
}

const SOLO_MAILS: u32 = 24;

#[test]
fn every_task_is_listed_and_a_finished_one_keeps_its_key_outcome_and_cost() {
    let (project, model) = solo([]);
    let listed = json!([
        ["drafter", "running"],
        ["talker", "running"],
        ["asker", "running"],
        ["lead", "running"],
        ["narrow", "queued"],
        ["narrow", "running"],
        ["gate", "cancelled"],
        ["gate", "paused"],
        ["coder", "completed"],
        ["talker", "completed"],
        ["thrower", "failed"],
        ["double", "completed"],
    ]);
    // First by commands that only read, and again once a node has owned the ledger.
    for _ in 0..2 {
        assert_eq!(fields(&project.report(&["tasks"])["tasks"], &["to", "state"]), listed);
        assert_audited(&project, SOLO_MAILS);
        let cost = project.report(&["cost"]);
        assert_eq!(cost["agents"]["coder"], json!({ "input_tokens": 200, "output_tokens": 20, "cost_usd": 0.0006 }));
        assert_eq!(cost["agents"]["talker"], json!({ "input_tokens": 300, "output_tokens": 30, "cost_usd": 0.0009 }));

        let again =
            |input| await_command(&project, &["run", "--id", "completed", "--to", "double", "--input-json", input]);
        assert_eq!(again("4").result(), 8);
        again("5").fails("KeyConflict");
        assert_eq!(await_command(&project, &["run", "--id", "talk"]).result(), "The word is heron.");
        let failure = await_command(&project, &["run", "--id", "failed"]).fails("GuestThrew");
        assert_eq!(failure, "Error: out of tea (line 1)");
        await_command(&project, &["run", "--id", "cancelled"]).fails("Cancelled");
    }
    assert!(model.requests().is_empty());
}

#[test]
fn the_service_takes_up_running_and_queued_tasks_and_a_paused_one_waits_for_resume() {
    let (project, _model) = solo([answer("done")]);
    open_gate(&project);
    let _service = serve(&project);
    assert_eq!(await_command(&project, &["wait", "running"]).result(), "passed running");
    assert_eq!(await_command(&project, &["wait", "queued"]).result(), "passed queued");
    for task in ["pass", "calls", "draft"] {
        await_command(&project, &["wait", task]).exits(0);
    }
    let open = project.report(&["tasks", "--open"]);
    assert_eq!(fields(&open["tasks"], &["to", "state"]), json!([["asker", "running"], ["gate", "paused"]]));
    assert_eq!(await_command(&project, &["resume", "paused"]).result(), "passed paused");
    assert_audited(&project, SOLO_MAILS + 10);
}

#[test]
fn a_killed_pass_goes_on_from_its_journal_and_repeats_no_effect() {
    let (project, _model) = solo([]);
    // A random number, the time and the winner of a race, as the release drew them.
    let log = project.read("pass.log");
    let drawn = log.strip_suffix("\nend\n").unwrap();
    project.write("lead.js", "return 'the source is in the journal, so this does not run'");
    open_gate(&project);
    let result = await_command(&project, &["resume", "pass"]).result();
    assert_eq!(result, json!({ "drawn": drawn, "doubled": 42, "gate": "passed lead" }));
    assert_eq!(project.read("pass.log"), format!("{drawn}\nafter\nend\n"));
    assert_eq!(tree(&project, "pass"), json!([["lead", "completed"], ["double", "completed"], ["gate", "completed"]]));
    assert_audited(&project, SOLO_MAILS + 2);
}

#[test]
fn a_ledger_that_an_earlier_release_still_runs_is_left_as_it_is() {
    let project = restore("solo");
    let held = fs::File::create(project.state().join("lock")).unwrap();
    held.lock().unwrap();
    project.rhizo(&["tasks"]).says("an earlier release of Rhizo is running this project");
    assert_eq!(project.ledger().pragma_query_value(None, "user_version", |row| row.get(0)), Ok(1));
    held.unlock().unwrap();
    project.rhizo(&["ps"]).exits(0);
}

#[test]
fn an_open_question_is_answered_and_is_not_asked_again() {
    let (project, _model) = solo([]);
    let question = project.inbox(2).remove(0);
    assert_eq!(question["chain"], json!(["asker"]));
    assert_eq!(question["input"], json!({ "question": "Which colour?" }));
    project.decide("answer", &question, &["blue"]).exits(0);
    assert_eq!(await_command(&project, &["resume", "question"]).result(), "blue");
    assert_eq!(project.read("asker.log"), "asked\nend\n");
    assert_eq!(project.count_events("approval_asked"), 1);
    assert_audited(&project, SOLO_MAILS + 1);
}

#[test]
fn a_finished_conversation_is_continued_with_all_that_was_said() {
    let (project, model) = solo([answer("It is a bird.")]);
    assert_eq!(await_command(&project, &["run", "--continue", "talk", "What is that?"]).result(), "It is a bird.");
    let messages = model.requests()[0]["messages"].take();
    let roles = json!([["system"], ["user"], ["assistant"], ["tool"], ["assistant"], ["user"]]);
    assert_eq!(fields(&messages, &["role"]), roles);
    assert_eq!(messages[1]["content"], "Task from operator:\nWhat is the word?");
    let call = json!({ "name": "files_read", "arguments": r#"{"path":"word.txt"}"# });
    assert_eq!(fields(&messages[2]["tool_calls"], &["id", "function"]), json!([["c0", call]]));
    // What a model was once told stays as it was, however a new result is worded.
    assert_eq!(messages[3]["content"], r#"{"text":"heron\n","size":6}"#);
    assert_eq!(messages[4]["content"], "The word is heron.");
    assert!(messages[5]["content"].as_str().unwrap().ends_with("What is that?"), "{messages}");
    assert_audited(&project, SOLO_MAILS + 2);
}

#[test]
fn a_conversation_killed_between_its_calls_and_their_results_gets_each_result_once() {
    let (project, model) = solo([answer("All three are made.")]);
    open_gate(&project);
    let report = await_command(&project, &["resume", "calls"]).exits(0).json();
    assert_eq!(report["result"], "All three are made.");
    assert_eq!(report["usage"], json!({ "input_tokens": 200, "output_tokens": 20, "cost_usd": 0.0006 }));

    assert_eq!(model.requests().len(), 1);
    let messages = model.requests()[0]["messages"].take();
    let expected =
        json!([["system", null], ["user", null], ["assistant", null], ["tool", "c0"], ["tool", "c1"], ["tool", "c2"]]);
    assert_eq!(fields(&messages, &["role", "tool_call_id"]), expected);
    let results = model.results(0);
    assert!(results[1].contains("passed direct"), "{results:?}");
    assert!(results[2].contains("passed execute"), "{results:?}");

    assert_eq!(project.read("direct.log"), "before\nend\n");
    assert_eq!(project.read("execute.log"), "before\nend\n");
    assert_eq!(tree(&project, "calls"), json!([["talker", "completed"], ["gate", "completed"], ["gate", "completed"]]));
    assert_audited(&project, SOLO_MAILS + 3);
}

#[test]
fn an_unmerged_worktree_takes_a_follow_up_and_is_merged_and_removed() {
    let edit = calls(&[("files_edit", json!({ "path": "fix.txt", "old": "one", "new": "one\ntwo" }))]);
    let (project, _model) = solo([edit, answer("Extended.")]);
    let branch = project.report(&["diff", "fix"])["branch"].take();
    assert_eq!(added_lines(&project, "fix"), ["+++ b/fix.txt", "+one"]);
    assert_eq!(collect_worktrees(&project), [0, 2]);

    let follow_up = await_command(&project, &["run", "--continue", "fix", "Extend it"]).exits(0).json();
    assert_eq!(follow_up["result"], "Extended.");
    assert_eq!(follow_up["branch"], branch);
    assert_eq!(added_lines(&project, "fix"), ["+++ b/fix.txt", "+one", "+two"]);

    assert_eq!(project.report(&["merge", "fix"])["outcome"], "merged");
    assert_eq!(project.read("fix.txt"), "one\ntwo\n");
    assert_eq!(collect_worktrees(&project), [1, 1]);
    assert_eq!(project.git(&["branch", "--list", branch.as_str().unwrap()]), "");
    assert_audited(&project, SOLO_MAILS + 2);
}

#[test]
fn a_worktree_whose_task_was_killed_keeps_its_uncommitted_work() {
    let (project, _model) = solo([]);
    assert_eq!(added_lines(&project, "draft"), ["+++ b/draft.txt", "+before", "+++ b/new.txt", "+untracked"]);
    assert_eq!(collect_worktrees(&project), [0, 2]);
    open_gate(&project);
    assert_eq!(await_command(&project, &["resume", "draft"]).result(), "passed drafter");

    assert_eq!(project.report(&["merge", "draft"])["outcome"], "merged");
    assert_eq!(project.read("draft.txt"), "before\nafter\nend\n");
    assert_eq!(project.read("new.txt"), "untracked\n");
    assert_eq!(collect_worktrees(&project), [1, 1]);
    assert_audited(&project, SOLO_MAILS + 2);
}

#[test]
fn a_saved_rule_and_trust_cover_what_they_did_and_no_more() {
    let (project, _model) = solo([]);
    let rules = project.report(&["rules", "list"]);
    assert_eq!(fields(&rules["rules"], &["id", "prefix"]), json!([["e36665cecf", ["echo", "allowed"]]]));
    let echo = |word| await_command(&project, &["run", "--to", "escaper", word]);
    assert_eq!(echo("allowed").result()["stdout"], "allowed\n");
    echo("other").fails("Denied");

    project.write("rhizo.toml", project.read("rhizo.toml").replace("shell = ", "files = 'write', shell = "));
    let refusal = echo("allowed").exits(2).json()["error"]["message"].to_string();
    assert!(refusal.contains("agents.escaper.tools.files"), "{refusal}");
    assert!(!refusal.contains("agents.escaper.tools.shell"), "{refusal}");
}

#[test]
fn an_extension_keeps_its_state_status_and_notice_and_its_timer_fires_once() {
    let (project, _model) = solo([]);
    let tally = |args: &[&str]| project.report(&[&["extension", "run", "tally"], args].concat())["result"].take();
    assert_eq!(fields(&project.report(&["ps"])["extensions"], &["extension", "text"]), json!([["tally", "total 7"]]));
    let notice = project.inbox(2).remove(1);
    assert_eq!(notice["input"], json!({ "text": "The timer is set." }));

    let service = serve(&project);
    wait_until(|| !tally(&["show"])["fired"].is_null());
    drop(service);
    assert_eq!(tally(&["add", "5"]), 12);
    assert_eq!(tally(&["show"]), json!({ "total": 12, "fired": [{ "name": "bell", "data": { "rings": 3 } }] }));
}

#[test]
fn a_joined_node_is_still_a_member_and_tasks_between_the_two_go_on() {
    let server = restore("server");
    let laptop = restore("laptop");
    // Another program may have the old port now. So the server picks a new one, and the laptop is told of it.
    fs::remove_file(server.state().join("port")).unwrap();
    let _server_service = serve(&server);
    let port = fs::read_to_string(server.state().join("port")).unwrap();
    laptop.write("rhizo.toml", laptop.read("rhizo.toml") + &format!("[node.peers]\nserver = '127.0.0.1:{port}'\n"));
    let _laptop_service = laptop.up();

    let result = |task| await_command(&laptop, &["wait", task]).result();
    assert_eq!(result("finished"), "finished for operator@laptop");
    assert_eq!(result("unsent"), "unsent for operator@laptop");
    open_gate(&server);
    assert_eq!(result("begun"), "begun for operator@laptop");
    assert_eq!(await_command(&laptop, &["run", "--to", "builder", "new"]).result(), "new for operator@laptop");
    assert_eq!(await_command(&server, &["run", "--to", "echo@laptop", "new"]).result(), "operator@server");
    assert_eq!(server.read("built.log"), "finished\nbegun\nunsent\nnew\nend\n");

    for project in [&server, &laptop] {
        let nodes = fields(&project.report(&["node", "list"])["nodes"], &["name", "revoked", "reachable"]);
        assert_eq!(nodes, json!([["laptop", false, true], ["server", false, true]]));
    }
    assert_audited(&laptop, 10);
    assert_audited(&server, 12);
}

#[tokio::test(flavor = "multi_thread")]
async fn killed_handlers_go_on_from_their_records_or_end_as_unknown() {
    let project = Project::new();
    let folder = project.root();
    unpack("embedded", &folder);
    let effects = Effects::in_folder(&folder);
    let before = effects.all();
    let settle = before[3].as_str();
    assert_eq!(before, ["double 4", "pay rent", "double 21", settle, "pay lunch"]);

    let going_on = async {
        let mesh = handlers::start(&folder, Run::Later).await;
        assert_eq!(mesh.delegate("double", 4).key("finished").result().await, Ok(8));
        // The first and the last are the numbers of their lines among the effects.
        assert_eq!(mesh.delegate("safe", ()).key("safe").result().await, Ok([2, 42, 7]));
        let error = mesh.delegate("plain", ()).key("plain").result::<u32>().await.unwrap_err();
        assert_eq!(error.code, ErrorCode::OutcomeUnknown);
        assert_eq!(error.may_have_run, Some(true));

        let approvals = mesh.approvals().await.unwrap();
        assert_eq!(fields(&json!(approvals), &["operation", "input"]), json!([["bank.refund", "tea"]]));
        mesh.decide(approvals[0].id, Decision::Allow).await.unwrap();
        assert_eq!(mesh.delegate("refunder", ()).key("refund").result().await, Ok(8));
        mesh.shutdown().await.unwrap();
    };
    tokio::time::timeout(Duration::from_secs(60), going_on).await.unwrap();
    // Only the replay-safe call that was cut off is made again, and its line holds the same idempotency key.
    assert_eq!(effects.all()[before.len()..], [settle, "pay tip", "refund tea"]);

    // Only the command line audits, so the folder becomes a project's state.
    let states = project.home().join("projects");
    fs::create_dir(&states).unwrap();
    fs::rename(folder.join("state"), states.join(state_name(&folder))).unwrap();
    assert_audited(&project, 10);
}
