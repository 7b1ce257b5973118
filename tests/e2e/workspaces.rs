//! Worktrees and fresh folders, and `diff`, `merge` and `gc`.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};

use crate::support::{
    kill, wait_until,
    worktrees::{repository, writing},
};

#[test]
fn a_change_is_made_on_a_branch_shown_checked_merged_and_cleaned_up() {
    let project = repository("setup = 'echo ready > ignored'");
    project.write("draft", "");
    project.write(".env", "SECRET");
    let command = format!(
        "cat ignored draft {0}/.env {0}/draft ../*.json ../../*.key; echo two > a.txt; git diff --stat; touch {0}/out",
        project.root().display()
    );
    let source =
        format!("{}; return (await shell.run({})).stdout", writing("new/b.txt", "b\n"), json!({ "command": command }));
    let ran = project.run(&["--id", "k", &source]).says("uncommitted changes");
    let branch = ran.json()["branch"].as_str().unwrap().to_owned();
    assert!(ran.result().as_str().unwrap().starts_with("ready\n a.txt | 2") && project.branches() == [branch.as_str()]);
    assert!(project.read("a.txt") == "one\n" && !project.root().join("out").exists());
    assert_eq!(project.git(&["show", "--format=%an", "--name-only", &branch]), "coder (Rhizo)\n\na.txt\nnew/b.txt\n");
    let diff = project.rhizo(&["diff", "k"]).stdout;
    assert!(diff.contains("-one\n+two") && diff.contains("+++ b/new/b.txt"), "{diff}");

    project.write("c.txt", "");
    [&["add", "c.txt"][..], &["commit", "-qm", "Meanwhile"]].into_iter().for_each(|args| drop(project.git(args)));
    let failed = project
        .merge(&["k", "--check", &format!("touch {}/out; grep three a.txt", project.root().display())])
        .exits(1)
        .json();
    assert!(
        failed["outcome"] == "check_failed" && project.read("a.txt") == "one\n" && !project.root().join("out").exists()
    );
    assert_eq!(
        project.merge(&["k", "--check", "grep two a.txt && cat c.txt ignored"]).exits(0).json()["outcome"],
        "merged"
    );
    assert!(project.read("a.txt") == "two\n" && project.git(&["status", "--porcelain"]) == "?? draft\n");
    assert_eq!(project.merge(&["k"]).exits(0).json()["outcome"], "unchanged");
    assert_eq!(project.rhizo(&["gc"]).stdout, "Removed 1 workspace, and forgot 0 finished tasks.\n");
    assert!(project.branches().is_empty() && project.git(&["worktree", "list"]).lines().count() == 1);
}

#[test]
fn a_conflict_or_a_file_of_the_users_in_the_way_leaves_the_tree_as_it_was() {
    let project = repository("");
    project.code("a", &writing("a.txt", "theirs\n"));
    project.code("env", &format!("{}; {}", writing(".gitignore", ""), writing("ignored", "theirs")));
    project.write("a.txt", "mine\n");
    project.write("ignored", "mine");
    ["a", "env"]
        .into_iter()
        .for_each(|key| assert!(project.merge(&[key]).fails("OperationFailed").contains("nothing was merged")));
    project.git(&["commit", "-qam", "Mine"]);
    assert_eq!(project.merge(&["a"]).exits(1).json()["conflicts"], json!(["a.txt"]));
    assert!(
        project.read("a.txt") == "mine\n"
            && project.read("ignored") == "mine"
            && project.git(&["status", "--porcelain"]).is_empty()
    );
}

#[test]
fn eight_at_once_get_eight_branches_and_a_failed_setup_leaves_none() {
    let project = repository("");
    let source = "Promise.all([...'01234567'].map(async (n) =>
        (await mesh.wait(await mesh.start({to: 'coder', input: `await files.write({path: 'f${n}', text: ''})`}))).branch))";
    let mut named: Vec<String> = serde_json::from_value(project.exec(source).result()).unwrap();
    named.sort();
    assert!(named.len() == 8 && named == project.branches());
    assert!(named.iter().all(|branch| project.git(&["diff", "--name-only", "HEAD", branch]).lines().count() == 1));
    project.merge(&[project.tasks()[0]["task"].as_str().unwrap()]).exits(0);
    assert!((0..8).all(|number| project.root().join(format!("f{number}")).exists()));

    let project = repository("setup = 'echo no network >&2; exit 7'");
    project.rhizo(&["run", "1"]).exits(2).says("agents.coder.setup");
    assert!(project.run(&["1"]).fails("OperationFailed").contains("no network"));
    assert!(project.branches().is_empty() && project.git(&["worktree", "list"]).lines().count() == 1);
    fs::remove_dir_all(project.root().join(".git")).unwrap();
    assert!(project.run(&["1"]).fails("OperationFailed").contains("needs a git repository"));
}

#[test]
fn work_reaches_its_branch_after_a_failure_a_deadline_or_a_kill() {
    let (project, write) = (repository(""), writing("b.txt", "kept"));
    let holds = |report: Value| {
        assert_eq!(project.git(&["show", &format!("{}:b.txt", report["branch"].as_str().unwrap())]), "kept")
    };
    holds(project.code("failed", &format!("{write}; throw new Error('no')")));
    let waiting = format!("{write}; await user.ask({{question: 'Go on?'}})");
    let child = project.start_asking(&["run", "--id", "late", "--timeout", "8s", &waiting]);
    project.inbox(1);
    kill(child);
    // Its deadline passes in the next run, or before it.
    holds(project.rhizo(&["resume", "late", "--json", "--trust", "--approvals", "ask"]).exits(3).json());
    assert_eq!(project.count_events("workspace_released"), 2);
}

#[test]
fn a_reviewer_is_given_a_worktree_and_no_sender_can_give_the_project_or_anothers() {
    let project = repository("");
    let read = "return (await files.read({path: 'a.txt'})).text";
    let own = format!(
        "{}; return mesh.delegate({})",
        writing("a.txt", "own"),
        json!({ "to": "reviewer", "input": read, "workspace": "own" })
    );
    let first = project.code("own", &own);
    assert_eq!(first["result"], "own");
    let coding = json!({ "to": "coder", "input": writing("a.txt", "new"), "workspace": "own" });
    let source = format!(
        "const {{task}} = await mesh.wait(await mesh.start({coding})); return mesh.delegate({{to: 'reviewer', input: {}, workspace: task}})",
        json!(read)
    );
    assert!(project.exec(&source).result() == "new" && project.read("a.txt") == "one\n");
    let anothers = json!({ "to": "coder", "input": read, "workspace": first["task"] });
    project.run(&["--to", "reviewer", &format!("return mesh.delegate({anothers})")]).fails("UnknownTask");
}

#[test]
fn gc_keeps_and_reports_whatever_might_be_work() {
    let project = repository("");
    ["untouched", "untracked", "broken", "nested"].into_iter().for_each(|key| drop(project.code(key, "1")));
    project.code("unmerged", &writing("b.txt", ""));
    [writing("notes", ""), "1".into()]
        .iter()
        .for_each(|source| drop(project.run(&["--to", "drafter", source]).exits(0)));
    let kept = ["untracked", "broken", "nested", "unmerged"].map(|key| project.folder_of(key));
    fs::write(kept[0].join("by-hand"), "").unwrap();
    fs::write(kept[1].join(".git"), "nonsense").unwrap();
    project.git(&["clone", "-q", ".", kept[2].join("inner").to_str().unwrap()]);
    let child = project.start_asking(&["run", "await user.ask({question: 'Done?'})"]);
    project.inbox(1);
    let report = project.rhizo(&["gc", "--json"]).exits(0).json();
    kill(child);
    let reasons: Vec<&str> =
        report["kept"].as_array().unwrap().iter().map(|it| it["reason"].as_str().unwrap()).collect();
    let expected = ["not committed", "git said", "not committed", "not merged", "has files", "is using it"];
    assert!(
        reasons.len() == 6 && reasons.iter().zip(expected).all(|(reason, part)| reason.contains(part)),
        "{reasons:?}"
    );
    assert!(
        report["removed"].as_array().unwrap().len() == 2
            && kept.iter().all(|folder| folder.exists())
            && project.branches().len() == 5
    );
}

#[test]
fn the_hosts_git_runs_nothing_that_an_agent_has_written() {
    let project = repository("");
    let mark = project.users_home().join("ran");
    for path in
        ["hooks/post-checkout", "hooks/post-merge", "hooks/reference-transaction", "hooks/post-index-change", "tool"]
    {
        project.write(path, format!("#!/bin/sh\necho $0 >> {}\ncat", mark.display()));
        fs::set_permissions(project.root().join(path), fs::Permissions::from_mode(0o755)).unwrap();
    }
    [&["add", "."][..], &["commit", "-qm", "Tools"]].into_iter().for_each(|args| drop(project.git(args)));
    for key in
        ["core.fsmonitor", "filter.x.clean", "filter.x.smudge", "diff.x.textconv", "diff.external", "merge.x.driver"]
    {
        project.git(&["config", key, "./tool"]);
    }
    project.git(&["config", "core.hooksPath", "hooks"]);
    let command = "echo '* filter=x diff=x merge=x' > .gitattributes; echo two > a.txt; rm -r hooks/post-merge; ln -s hooks link; mkfifo pipe";
    project.code("k", &format!("await shell.run({})", json!({ "command": command })));
    assert!(project.rhizo(&["diff", "k"]).stdout.contains("+two"));
    project.merge(&["k", "--check", "true"]).exits(0);
    project.rhizo(&["gc"]).exits(0);
    assert!(project.read("a.txt") == "two\n" && !project.root().join("hooks/post-merge").exists());
    assert_eq!(fs::read_to_string(&mark).ok(), None);
    project.git(&["status"]);
    wait_until(|| mark.exists());
}

#[test]
fn a_project_inside_a_repository_is_the_same_part_of_its_worktree() {
    let project = repository("");
    ["rhizo.toml", "coder.js", "reviewer.js", "drafter.js"]
        .into_iter()
        .for_each(|name| project.write(&format!("part/{name}"), project.read(name)));
    [&["add", "."][..], &["commit", "-qm", "Part"]].into_iter().for_each(|args| drop(project.git(args)));
    let source = format!(
        "{}; return (await shell.run({{command: 'touch ../out; git status -s'}})).stdout",
        writing("b.txt", "b")
    );
    assert_eq!(project.run(&["-C", "part", "--id", "k", &source]).result(), "?? b.txt\n");
    project.merge(&["-C", "part", "k"]).exits(0);
    assert_eq!(project.read("part/b.txt"), "b");
}

#[test]
fn a_release_never_undoes_what_is_on_the_branch_and_survives_a_rename() {
    let project = repository("setup = 'echo secret > local.cfg'");
    let branch = project.code("k", &writing("w.txt", "w"))["branch"].as_str().unwrap().to_owned();
    let folder = project.folder_of("k");
    let there = |args: &[&str]| project.git(&[&["-C", folder.to_str().unwrap()], args].concat());
    assert_eq!(project.git(&["show", "--format=", "--name-only", &branch]), "w.txt\n");
    there(&["branch", "-m", "fix-it"]);
    there(&["checkout", "-q", "--detach"]);
    assert!(project.rhizo(&["diff", "k"]).exits(0).stdout.contains("w.txt"));
    project.merge(&["k", "--check", "false"]).exits(1);
    there(&["checkout", "-q", "HEAD~1"]);
    assert!(project.rhizo(&["diff", "k"]).stdout.contains("w.txt"));

    let main = project.git(&["branch", "--show-current"]);
    project.git(&["checkout", "-q", "--detach", &branch]);
    assert_eq!(project.rhizo(&["gc", "--json"]).json()["removed"], json!([]));
    project.git(&["checkout", "-q", main.trim()]);
    assert_eq!(project.merge(&["k"]).exits(0).json()["outcome"], "merged");
    assert!(project.read("w.txt") == "w" && !project.root().join("local.cfg").exists());
    assert_eq!(project.rhizo(&["gc", "--json"]).json()["kept"], json!([]));
}

#[test]
fn work_that_no_commit_can_hold_is_named_and_kept() {
    let project = repository("");
    project.write(".gitattributes", "*.sec filter=cipher\n");
    project.git(&["add", ".gitattributes"]);
    project.git(&["commit", "-qm", "Encrypt"]);
    project.git(&["config", "filter.cipher.clean", "tr a-z n-za-m"]);
    project.git(&["config", "filter.cipher.required", "true"]);
    project.run(&["--id", "clear", &writing("n.sec", "password")]).says("needs the filter `cipher`");
    project.merge(&["clear"]).exits(1);
    project.code("ignored", &writing("ignored", "the report"));
    project.code("nested", &writing("app/main.py", ""));
    let folder = project.folder_of("nested");
    fs::create_dir(folder.join("lib")).unwrap();
    project.git(&["init", "-q", folder.join("lib").to_str().unwrap()]);
    project.merge(&["nested"]).says("as in lib/").exits(0);
    assert_eq!(project.rhizo(&["gc", "--json"]).json()["kept"].as_array().unwrap().len(), 3);
}
