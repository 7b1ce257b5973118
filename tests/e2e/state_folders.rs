//! Which state a project has: one that is named, after a rename, in a copy, and at an old project's path.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use crate::support::{
    Project, Ran, is_running,
    service::Service,
    wait_until,
    worktrees::{repository, running, writing},
};

/// Adds a line to `acted`, after waiting for the file `open` if its input says so.
pub(crate) const ACTOR: &str = "
    const read = path => files.read({path}).then(it => it.text, () => null);
    while (task.input.startsWith('gated') && await read('open') === null) await sleep(20);
    await files.write({path: 'acted', text: (await read('acted') ?? '') + task.input + '\\n'});
    return task.input";

fn actor() -> Project {
    let project = Project::of_scripts("", &[("actor", "tools.files = 'write'", ACTOR)]);
    project.rhizo(&["trust", "--yes"]).exits(0);
    project
}

fn rhizo_in(project: &Project, folder: &Path, args: &[&str]) -> Ran {
    project.command(&[&["--json"], args].concat()).current_dir(folder).output().unwrap().into()
}

fn rename(project: &Project) -> PathBuf {
    let renamed = project.root().with_file_name("renamed");
    fs::rename(project.root(), &renamed).unwrap();
    renamed
}

pub(crate) fn copy(from: &Path, to: &Path) {
    Ran::from(std::process::Command::new("cp").arg("-aT").args([from, to]).output().unwrap()).exits(0);
}

fn acted(folder: &Path) -> String {
    fs::read_to_string(folder.join("acted")).unwrap_or_default()
}

#[test]
fn a_named_state_folder_is_used_outright_by_commands_and_the_service() {
    let project = Project::of_scripts("", &[("actor", "tools.files = 'write'", ACTOR)]);
    let named = |args: &[&str]| project.rhizo(&[&["--json", "--state", "../kept"], args].concat());
    named(&["trust", "--yes"]).exits(0);
    let service = Service(named(&["up", "-d"]).exits(0).json()["pid"].take());
    assert_eq!(named(&["run", "--id", "key", "once"]).result(), "once");
    assert_eq!(named(&["ps"]).json()["running"]["pid"], service.0);
    assert_eq!(project.report(&["ps"])["running"], Value::Null);
    assert_eq!(named(&["down"]).json()["stopped"], service.0);
    assert!(!project.has_state());

    let other = project.root().with_file_name("other");
    copy(&project.root(), &other);
    assert_eq!(rhizo_in(&project, &other, &["--state", "../kept", "run", "--id", "key", "once"]).result(), "once");
    assert_eq!(acted(&other), "once\n");

    project.write("mine/tmp/notes", "mine");
    project.rhizo(&["--state", "mine", "exec", "-e", "1"]).exits(2).says("it holds other files");
    project.rhizo(&["--state", "actor.js", "ps"]).exits(2).says("--state actor.js");
    assert_eq!(project.read("mine/tmp/notes"), "mine");
    let reading = ["--json", "--state", "inner", "exec", "--trust", "-e", "files.read({path: 'inner/node.key'})"];
    project.rhizo(&reading).fails("Denied");
}

#[test]
fn a_renamed_project_keeps_its_keys_its_trust_and_its_running_service() {
    let project = actor();
    let service = project.up();
    assert_eq!(project.run(&["--id", "key", "first"]).result(), "first");
    project.detach(&["--id", "open", "gated"]);
    let renamed = rename(&project);
    let rhizo = |args: &[&str]| rhizo_in(&project, &renamed, args);

    let standing = rhizo(&["ps"]).exits(0).json();
    assert_eq!((&standing["running"]["pid"], standing["sessions"].as_array().unwrap().len()), (&service.0, 1));
    fs::write(renamed.join("open"), "").unwrap();
    assert_eq!(rhizo(&["wait", "open"]).result(), "gated");
    assert_eq!(rhizo(&["down"]).json()["stopped"], service.0);
    assert_eq!(rhizo(&["run", "--id", "key", "first"]).result(), "first");
    assert_eq!(acted(&renamed), "first\ngated\n");
    assert!(!project.root().exists());
}

#[test]
fn a_copy_has_state_of_its_own_even_at_the_path_that_the_original_has_left() {
    let project = actor();
    project.run(&["--id", "key", "first"]).exits(0);
    let beside = project.root().with_file_name("copy");
    copy(&project.root(), &beside);
    rhizo_in(&project, &beside, &["run", "--id", "key", "first"]).fails("Untrusted");
    assert_eq!(rhizo_in(&project, &beside, &["tasks"]).json()["tasks"], json!([]));
    let state = project.report(&["state"])["state"].take();
    rhizo_in(&project, &beside, &["state", "adopt", state.as_str().unwrap()]).fails("InvalidInput");

    let renamed = rename(&project);
    copy(&renamed, &project.root());
    assert_eq!(project.run(&["--id", "key", "second"]).result(), "second");
    assert_eq!(rhizo_in(&project, &renamed, &["run", "--id", "key"]).result(), "first");
    assert_eq!(project.run(&["--id", "key"]).result(), "second");
}

#[test]
fn state_that_knows_only_its_path_is_found_and_then_follows_a_rename() {
    let project = actor();
    project.run(&["--id", "key", "first"]).exits(0);
    fs::remove_file(project.state().join("project.json")).unwrap();
    assert_eq!(project.report(&["tasks"])["tasks"][0]["state"], "completed");
    let renamed = rename(&project);
    assert_eq!(rhizo_in(&project, &renamed, &["run", "--id", "key", "first"]).result(), "first");
    assert_eq!(acted(&renamed), "first\n");
}

#[test]
fn a_project_that_is_copied_together_with_its_state_finds_it() {
    let project = actor();
    project.run(&["--id", "key", "first"]).exits(0);
    for folder in [project.root(), project.state()] {
        let old = project.root().with_file_name("old");
        fs::rename(&folder, &old).unwrap();
        copy(&old, &folder);
        fs::remove_dir_all(old).unwrap();
    }
    assert_eq!(project.run(&["--id", "key", "first"]).result(), "first");
    assert_eq!(project.read("acted"), "first\n");
}

#[test]
fn a_new_project_at_an_old_path_is_told_and_runs_nothing_until_it_adopts() {
    let project = actor();
    let old_service = project.up();
    project.run(&["--id", "key", "old"]).exits(0);
    project.detach(&["--id", "open", "gated"]);
    let old_state = project.state().to_str().unwrap().to_owned();
    let fleet = project.read("rhizo.toml");
    fs::remove_dir_all(project.root()).unwrap();
    project.write("rhizo.toml", fleet);
    project.write("actor.js", ACTOR);
    wait_until(|| !is_running(&old_service.0));
    project.write("open", "");

    assert_eq!(project.rhizo(&["--json", "tasks"]).says(&old_state).json()["tasks"], json!([]));
    project.rhizo(&["--json", "run", "new"]).says(&old_state).fails("Untrusted");
    let service = project.up();
    assert_eq!(project.run(&["--id", "key", "new"]).result(), "new");
    assert_eq!(project.read("acted"), "new\n");
    assert_eq!(project.report(&["state"])["earlier"], json!([old_state]));

    project.rhizo(&["--json", "state", "adopt", &old_state]).fails("LedgerBusy");
    drop(service);
    project.report(&["state", "adopt", &old_state]);
    assert_eq!(project.run(&["--id", "key"]).result(), "old");
    assert_eq!(project.report(&["resume", "open"])["result"], "gated");
}

#[test]
fn a_first_run_stops_when_its_folder_is_replaced_and_leaves_the_new_one_nothing() {
    let project = Project::of_scripts("", &[("actor", "tools.files = 'write'", ACTOR)]);
    let run = project.spawn(&["run", "--trust", "--id", "key", "gated"]);
    wait_until(|| project.count_events("session_started") == 1);
    let renamed = rename(&project);
    copy(&renamed, &project.root());
    Ran::from(run.wait_with_output().unwrap()).exits(1).says("moved or deleted");

    assert_eq!(project.report(&["tasks"])["tasks"], json!([]));
    fs::write(renamed.join("open"), "").unwrap();
    assert_eq!(rhizo_in(&project, &renamed, &["resume", "--trust", "key"]).result(), "gated");
}

#[test]
fn worktrees_follow_a_renamed_repository() {
    let project = repository("");
    let committing = running("echo one > one.txt; git add one.txt; git commit -qm one");
    let task = project.run(&["--id", "work", &committing]).exits(0).json()["task"].take();
    let folder = project.folder_of("work");
    let renamed = rename(&project);
    let rhizo = |args: &[&str]| rhizo_in(&project, &renamed, args);

    assert!(rhizo(&["diff", "work"]).exits(0).stdout.contains("one.txt"));
    Ran::from(project.program("git", &["status"]).current_dir(&folder).output().unwrap()).exits(0);
    for input in [running("git log --stat; echo two > two.txt; git add two.txt; git commit -qm two"), writing("3", "")]
    {
        let source = format!("mesh.delegate({})", json!({ "to": "coder", "input": input, "workspace": task }));
        rhizo(&["exec", "--trust", "-e", &source]).exits(0);
    }
    rhizo(&["merge", "--trust", "work"]).exits(0);
    assert!(["one.txt", "two.txt", "3"].iter().all(|name| renamed.join(name).exists()));
}

#[test]
fn a_row_that_disagrees_with_its_signed_reply_gives_no_result() {
    let of = |key: &str| format!("(SELECT task FROM requests WHERE key = 'id:{key}')");
    let others = |column: &str| format!("{column} = (SELECT {column} FROM delegations WHERE task = {})", of("other"));
    let both = format!("{}, {}", others("reply"), others("mail"));
    for edit in [&others("reply"), &both, "reply = mail", "reply = NULL", "outcome = 'cancelled'", "recipient = sender"]
    {
        let project = actor();
        project.run(&["--id", "key", "own answer"]).exits(0);
        project.run(&["--id", "other", "borrowed answer"]).exits(0);
        project.ledger().execute(&format!("UPDATE delegations SET {edit} WHERE task = {}", of("key")), []).unwrap();

        for ran in [project.run(&["--id", "key"]), project.rhizo(&["--json", "wait", "key"])] {
            assert!(!ran.stdout.contains("answer"), "{edit}: {}", ran.stdout);
            assert!(ran.fails("MailRejected").contains("rhizo audit verify"), "{edit}");
        }
        project.rhizo(&["audit", "verify"]).exits(1);
        assert_eq!(project.run(&["--id", "other"]).result(), "borrowed answer");
    }
}

#[test]
fn the_state_of_a_project_that_was_only_renamed_is_not_adopted() {
    let project = Project::of_scripts("", &[("a", "", "1")]);
    project.run(&[]).exits(0);
    let state = project.state();
    fs::rename(project.root(), project.root().with_extension("old")).unwrap();
    fs::create_dir(project.root()).unwrap();
    project.rhizo(&["state", "adopt", state.to_str().unwrap()]).exits(2).says("project.old, which is still there");
}

#[test]
fn a_command_in_a_worktree_goes_on_while_the_project_is_renamed() {
    let project = repository("");
    project.rhizo(&["trust", "--yes"]).exits(0);
    let command = "touch begun; until [ -e go ]; do sleep 0.1; done; sleep 0.5; echo done";
    let _service = project.up();
    project.detach(&["--id", "k", &format!("return (await shell.run({{command: '{command}'}})).stdout")]);
    project.waiting_for("call");
    let workspaces = project.state().join("workspaces");
    let begun =
        || fs::read_dir(&workspaces).unwrap().flatten().map(|it| it.path()).find(|it| it.join("begun").exists());
    wait_until(|| begun().is_some());
    let moved = rename(&project);
    rhizo_in(&project, &moved, &["tasks"]).exits(0);
    fs::write(begun().unwrap().join("go"), "").unwrap();
    let mut result = Value::Null;
    wait_until(|| {
        result = rhizo_in(&project, &moved, &["wait", "k"]).json();
        result["outcome"] == "completed"
    });
    assert_eq!(result["result"], "done\n");
}
