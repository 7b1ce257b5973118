//! Commands outside the sandbox: their review, and the rules that stand in for a person.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};

use crate::{
    inbox::finish,
    support::{Project, Ran, kill, shell::for_each_user},
};

fn escape(mut input: Value) -> String {
    input["escape"] = json!({ "justification": "it needs\nmore" });
    format!("shell.run({input})")
}

/// Whether it runs with nobody to ask.
fn is_covered(project: &Project, input: Value) -> bool {
    let ran = project.exec_granted("shell=write", &escape(input)).json();
    assert!(ran["outcome"] == "completed" || ran["denied"].is_array(), "{ran}");
    ran["outcome"] == "completed"
}

fn why_not(project: &Project, words: &[&str]) -> String {
    project.rhizo(&[&["rules", "check"], words].concat()).exits(1).stdout
}

#[test]
fn an_escape_is_reviewed_by_the_host_and_runs_as_reviewed_also_after_a_restart() {
    for project in for_each_user("") {
        let command = "echo \"free\" > ~/out # \u{1b}[2K\r";
        let child =
            project.start_asking(&["exec", "--allow", "shell=write", "-e", &escape(json!({ "command": command }))]);
        let asked = project.inbox(1).remove(0);
        let shown = project.rhizo(&["approvals"]).stdout;
        let folder = format!("folder    {}\n", project.root().display());
        for part in [
            r#"-c -- $'echo "free" > ~/out # \u{1b}[2K\r'"#,
            "form      shell text",
            &folder,
            r"it says   it needs\nmore",
            "It runs as you",
            "is not offered: shell text",
        ] {
            assert!(shown.contains(part), "{part}: {shown}");
        }
        kill(child);
        let child = project.start_asking(&["resume", "--allow", "shell=write"]);
        crate::support::wait_until(|| project.count_events("session_started") == 2);
        project.decide("approve", &asked, &["--always"]).exits(2).says("shell text can do anything");
        assert!(!project.users_home().join("out").exists());
        project.decide("approve", &asked, &[]).exits(0);
        assert_eq!((&finish(child).result()["exit_code"], project.read("../user/out").as_str()), (&json!(0), "free\n"));
        let decided = json!([project.events("approval_asked"), project.events("approval_ended")]).to_string();
        assert!(decided.contains("\"allowed\"") && !decided.contains("free"), "{decided}");
    }
}

#[test]
fn an_escape_needs_a_justification_and_a_write_grant() {
    let project = Project::with_sandbox("");
    for reason in [json!({}), json!({ "justification": " " })] {
        assert!(
            project
                .shell("write", json!({ "argv": ["true"], "escape": reason }))
                .fails("InvalidInput")
                .contains("justification")
        );
    }
    project.rhizo(&["rules", "add", "true"]).exits(0);
    assert!(
        project
            .exec_granted("shell=read", &escape(json!({ "argv": ["true"] })))
            .fails("Denied")
            .contains("shell = \"write\"")
    );
    assert!(is_covered(&project, json!({ "argv": ["true"] })));
}

#[test]
fn for_the_task_covers_the_very_same_command_and_no_other() {
    let (project, same) = (Project::with_sandbox(""), escape(json!({ "command": "echo x >> count" })));
    let source = format!("await {same}; await {same}; await {}", escape(json!({ "command": "touch other" })));
    let child = project.start_asking(&["exec", "--allow", "shell=write", "-e", &source]);
    project.decide("approve", &project.inbox(1)[0], &["--for-task"]).exits(0);
    project.decide("deny", &project.inbox(1)[0], &[]).exits(0);
    finish(child).fails("Denied");
    assert!(project.read("count") == "x\nx\n" && !project.root().join("other").exists());
}

#[test]
fn always_saves_the_rule_that_was_shown_and_the_rule_covers_only_safe_forms_of_it() {
    for project in for_each_user("") {
        project.commit_once();
        let status = json!({ "argv": ["git", "status"] });
        let child = project.start_asking(&["exec", "--allow", "shell=write", "-e", &escape(status.clone())]);
        let asked = project.inbox(1).remove(0);
        let review = asked["review"].to_string();
        assert!(
            ["--porcelain", "hooks and fsmonitor", "force or delete", "SSH keys"]
                .iter()
                .all(|text| review.contains(text)),
            "{review}"
        );
        project.decide("approve", &asked, &["--always"]).exits(0);
        assert!(finish(child).result()["stdout"].as_str().unwrap().contains("a.txt"));
        let rule = project.rhizo(&["rules", "list", "--json"]).json()["rules"][0].take();
        assert_eq!(
            (&rule["prefix"], &rule["covers"]),
            (&asked["review"]["always_prefix"], &asked["review"]["always_covers"])
        );

        assert!(is_covered(&project, json!({ "argv": ["git", "status", "-sb"] })));
        assert_eq!(project.events("approval_ended")[0]["rule"], rule["id"]);
        for input in [
            json!({ "command": "git status" }),
            json!({ "command": "git status; touch m" }),
            json!({ "command": "git status $(touch m)" }),
            json!({ "argv": ["git", "-c", "core.pager=x", "status"] }),
            json!({ "argv": ["git", "status;", "touch", "m"] }),
            json!({ "argv": ["/usr/bin/git", "status"] }),
            json!({ "argv": ["git", "commit", "-am", "x"] }),
        ] {
            assert!(!is_covered(&project, input.clone()), "{input}");
        }
        project.rhizo(&["rules", "check", "git status -s"]).exits(0);
        assert!(
            why_not(&project, &["git status; touch m"]).contains("shell text") && !project.root().join("m").exists()
        );

        project.rhizo(&["rules", "add", "git", "commit"]).exits(0);
        assert!(
            is_covered(&project, json!({ "argv": ["git", "commit", "-am", "Second"] }))
                && project.git(&["log", "-1"]).contains("Second")
        );
        project.rhizo(&["rules", "remove", &rule["id"].as_str().unwrap()[..4]]).exits(0);
        assert!(!is_covered(&project, status));
    }
}

#[test]
fn a_git_rule_needs_a_repository_that_no_agent_can_have_written() {
    let project = Project::with_sandbox("");
    project.rhizo(&["rules", "add", "git status"]).exits(0);
    assert!(why_not(&project, &["git", "status"]).contains("no git repository"));
    project.commit_once();
    project.git(&["clone", "-q", ".", "nested"]);
    assert!(!is_covered(&project, json!({ "argv": ["git", "status"], "cwd": "nested" })));
    project.git(&["add", "nested"]);
    assert!(why_not(&project, &["git", "status"]).contains("submodule"));
    project.git(&["reset", "-q"]);
    project.rhizo(&["rules", "check", "git", "status"]).exits(0);

    let fleet = project.read("rhizo.toml");
    project.write("rhizo.toml", "sandbox.backend = 'none'");
    assert!(why_not(&project, &["git", "status"]).contains("does not protect .git"));
    project.sh("true");
    project.write("rhizo.toml", fleet);
    assert!(why_not(&project, &["git", "status"]).contains("could write .git"));
}

#[test]
fn no_rule_covers_a_program_from_the_workspace_or_a_shell_under_another_name() {
    let project = Project::with_sandbox("");
    project.rhizo(&["rules", "add", "true"]).exits(0);
    project.write("bin/true", "#!/bin/sh\n: > ran");
    fs::set_permissions(project.root().join("bin/true"), fs::Permissions::from_mode(0o755)).unwrap();
    std::os::unix::fs::symlink("/bin/sh", project.users_home().join("harmless")).unwrap();
    let path = format!("{}/bin:{}:/usr/bin:/bin", project.root().display(), project.users_home().display());
    let rhizo = |args: &[&str]| Ran::from(project.command(args).env("PATH", &path).output().unwrap());
    assert!(rhizo(&["rules", "check", "true"]).exits(1).stdout.contains("a folder that agents can write"));
    rhizo(&["exec", "--trust", "--allow", "shell=write", "-e", &escape(json!({ "argv": ["true"] }))]).exits(1);
    assert!(!project.root().join("ran").exists());
    for words in [&["harmless"][..], &["bash"], &["git"], &["git", "config"], &["ls", "-l", "a"], &["./x"]] {
        rhizo(&[&["rules", "add"], words].concat()).exits(2);
    }
}

#[test]
fn writers_at_once_lose_no_rule_and_repeat_none() {
    let project = Project::new();
    let writers: Vec<_> =
        (0..12).map(|n| project.spawn(&["rules", "add", "ls", &format!("folder{}", n / 2), "--json"])).collect();
    let ids: Vec<Value> = writers.into_iter().map(|writer| finish(writer).exits(0).json()["id"].take()).collect();
    let rules = project.rhizo(&["rules", "list", "--json"]).json()["rules"].take();
    assert!(ids.chunks(2).all(|pair| pair[0] == pair[1]) && rules.as_array().unwrap().len() == 6, "{rules}");
}

#[test]
fn a_git_rule_covers_no_repository_that_takes_settings_from_the_workspace() {
    let project = Project::with_sandbox("");
    project.rhizo(&["rules", "add", "git status"]).exits(0);
    project.commit_once();
    project.git(&["config", "include.path", "../not-yet-there"]);
    assert!(why_not(&project, &["git", "status"]).contains("not-yet-there"));
    project.git(&["config", "--unset", "include.path"]);
    project.rhizo(&["rules", "check", "git", "status"]).exits(0);

    project.git(&["init", "-q", "--separate-git-dir", "store"]);
    assert!(why_not(&project, &["git", "status"]).contains("store"));
    project.exec_granted("files=write", "files.write({path: 'store/config', text: ''})").fails("Denied");
}

#[test]
fn an_escape_in_the_background_takes_no_input() {
    let project = Project::with_sandbox("");
    project.rhizo(&["rules", "add", "cat"]).exits(0);
    let start = escape(json!({ "argv": ["cat"], "background": true }));
    let source = format!(
        "const it = await {start}; await shell.stdin({{...it, line: 'more'}}).catch(() => {{}}); return shell.wait(it)"
    );
    let status = project.exec_granted("shell=write", &source).result();
    assert_eq!((&status["exit_code"], &status["stdout"]), (&json!(0), &json!("")));
}
