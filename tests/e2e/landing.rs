//! Several worktrees at once: `rhizo diff` and `rhizo merge` of a root, `mesh.diff` and `mesh.merge`.

use serde_json::{Value, json};

use crate::support::{
    Project,
    worktrees::{repository, running, writing},
};

/// A script that gives each source to a coder, waits for all, and has their ids in `tasks`.
fn delegating(sources: &[String]) -> String {
    format!(
        "const tasks = []; for (const input of {}) tasks.push((await mesh.wait(await mesh.start({{to: 'coder', input}}))).task);",
        json!(sources)
    )
}

impl Project {
    /// Runs a script as the root task `key`, in the project's own folder.
    fn lead(&self, key: &str, source: &str) -> Value {
        self.run(&["--to", "reviewer", "--id", key, source]).result()
    }

    fn head(&self) -> String {
        self.git(&["rev-parse", "HEAD"])
    }
}

#[test]
fn a_root_lands_all_of_its_worktrees_or_none() {
    let project = repository("");
    let source = delegating(&[writing("b.txt", "b\n"), "1".into(), writing("c.txt", "c\n")]);
    let ran = project.rhizo(&["run", "--trust", "--to", "reviewer", "--id", "k", &source]).exits(0);
    let ran = ran.says(": b.txt (+1 -0)\n").says(": c.txt (+1 -0)\n");
    let told = ran.stderr.lines().last().unwrap().strip_prefix("To land it: rhizo merge ").unwrap();

    let diff = project.report(&["diff", told]);
    assert_eq!(diff["worktrees"].as_array().unwrap().len(), 3);
    project.write("../user/all.patch", diff["diff"].as_str().unwrap());
    assert_eq!(project.git(&["apply", "--numstat", "../user/all.patch"]), "1\t0\tb.txt\n1\t0\tc.txt\n");

    project.write("c.txt", "mine\n");
    project.commit_all("Mine");
    let before = project.head();
    assert_eq!(project.merge(&["k"]).exits(1).json()["conflicts"], json!(["c.txt"]));
    project.git(&["reset", "-q", "--hard", "HEAD^"]);
    assert!(project.head() != before && !project.root().join("b.txt").exists());
    assert_eq!(project.merge(&["k", "--check", "test ! -f c.txt"]).exits(1).json()["outcome"], "check_failed");
    assert!(!project.root().join("b.txt").exists());

    let merged = project.merge(&[told, "--check", "cat b.txt c.txt"]).exits(0).json();
    assert!(
        merged["branches"].as_array().unwrap().len() == 2 && project.read("b.txt") + &project.read("c.txt") == "b\nc\n"
    );
    assert_eq!(project.report(&["gc"])["removed"].as_array().unwrap().len(), 3);
}

#[test]
fn branches_are_taken_by_name_and_a_message_makes_one_merge_commit() {
    let project = repository("");
    let [b, c, d] =
        ["b", "c", "d"].map(|name| project.code(name, &writing(name, name))["branch"].as_str().unwrap().to_owned());
    assert!(project.rhizo(&["diff", &b]).stdout.starts_with("diff --git a/b b/b"));
    project.merge(&[&b, c.strip_prefix("rhizo/").unwrap(), "-m", "-Land two"]).exits(0);
    assert_eq!(project.git(&["log", "-1", "--format=%s by %an"]), "-Land two by Test\n");
    assert_eq!(project.git(&["log", "-1", "--format=%P"]).split_whitespace().count(), 3);
    assert!(project.root().join("c").exists() && !project.root().join("d").exists());
    assert!(project.merge(&["rhizo/coder-0"]).fails("UnknownTask").contains("no task has worked on the branch"));
    assert!(project.merge(&[&d, "-m", " "]).fails("InvalidInput").contains("empty"));
}

#[test]
fn a_squash_is_one_commit_counts_as_merged_and_leaves_room_for_more_work() {
    let project = repository("");
    let sources =
        [running("echo two > a.txt; git commit -qam 'Say two'"), running("touch b; git add b; git commit -qm 'Add b'")];
    let first = project.lead("k", &format!("{} return tasks[0]", delegating(&sources)));
    let before = project.head();
    project.merge(&["k", "--squash"]).exits(0);
    assert_eq!(project.git(&["log", "-1", "--format=%P"]), before);
    let message = project.git(&["log", "-1", "--format=%B"]);
    assert!(message.contains("\n- Say two") && message.contains("\n- Add b"), "{message}");
    assert_eq!(project.merge(&["k", "--squash"]).json()["outcome"], "unchanged");

    project.work_in(&first, "coder", &writing("a.txt", "three\n")).exits(0);
    project.merge(&["k", "--squash", "-m", "Say three"]).exits(0);
    assert!(project.read("a.txt") == "three\n" && project.git(&["log", "--format=%s"]).lines().count() == 3);
    assert!(project.report(&["gc"])["kept"] == json!([]) && project.branches().is_empty());
}

#[test]
fn a_lead_reads_a_diff_in_pages_but_no_secret_and_no_strangers_work() {
    let project = repository("");
    project.write("../user/rhizo/config.toml", "sandbox.read = ['.env.test']");
    project.write(".env.test", "SECRET\n");
    project.commit_all("A tracked secret");
    let long: String = (0..3000).map(|number| format!("line {number}\n")).collect();
    let source = [writing("a.txt", "two\n"), writing(".env.test", "other\n"), writing("long/b.txt", &long)].join(";");
    let reading = "return [await mesh.diff({task: tasks[0]}), await mesh.diff({task: tasks[0], path: 'a.txt'})]";
    let diffs = project.lead("k", &format!("{} {reading}", delegating(&[source])));
    assert_eq!(diffs[0]["files"][1], json!({ "path": "a.txt", "added": 1, "removed": 1 }));
    assert!(diffs[0]["diff"].as_str().unwrap().contains("+line 2999") && !diffs[0].to_string().contains("SECRET"));
    assert!(
        diffs[1]["diff"].as_str().unwrap().ends_with("-one\n+two\n")
            && diffs[1]["files"].as_array().unwrap().len() == 1
    );

    let task = project.report(&["diff", "k"])["task"].take();
    let paging = format!(
        "let diff = '', offset = 0, pages = 0;
         while (offset !== null) {{ const page = await mesh.diff({{task: {task}, offset}}); diff += page.diff; offset = page.next_offset; pages++ }}
         return [diff, pages > 3]"
    );
    let mut command = project.command(&["exec", "--json", "--trust", "-e", &paging]);
    let paged = crate::support::Ran::from(command.env("RHIZO_LIMITS_PASS_CALL_RESULT", "8KiB").output().unwrap());
    assert_eq!(paged.result(), json!([diffs[0]["diff"], true]));
    for call in [format!("mesh.diff({{task: {task}}})"), format!("mesh.merge({{tasks: [{task}]}})")] {
        project.run(&["--to", "drafter", &format!("return {call}")]).fails("UnknownTask");
    }
}

#[test]
fn three_that_conflict_are_settled_in_one_merge_away_from_the_users_tree() {
    let project = repository("setup = 'echo ready > ignored'");
    let sources = [writing("a.txt", "x\n"), writing("a.txt", "y\n"), writing("b.txt", "b\n"), writing("a.txt", "z\n")];
    let merging = format!("{} return mesh.merge({{tasks}})", delegating(&sources));
    let before = project.head();
    let merged = project.lead("k", &merging);
    assert_eq!(merged["conflicts"], json!(["a.txt"]));
    assert!(project.head() == before && project.git(&["status", "--porcelain"]).is_empty());

    // Neither a reviewer's visit nor the user's merge takes it for settled.
    let seen = project.work_in(
        &merged["workspace"],
        "reviewer",
        &running("git status -s; cat ignored b.txt; grep -c '^[xyz]$' a.txt"),
    );
    assert_eq!(seen.result(), "UU a.txt\nready\nb\n3\n");
    assert_eq!(project.merge(&["k"]).exits(1).json()["conflicts"], json!(["a.txt"]));
    project.merge(&[merged["branch"].as_str().unwrap()]).exits(1);

    project.work_in(&merged["workspace"], "coder", &writing("a.txt", "xyz\n")).exits(0);
    assert_eq!(project.report(&["diff", "k"])["branch"], merged["branch"]);
    project.merge(&["k"]).exits(0);
    assert_eq!(project.read("a.txt"), "xyz\n");
    assert_eq!(project.git(&["branch", "--no-merged"]), "");
    assert_eq!(project.report(&["gc", "--older-than", "0s"])["removed"].as_array().unwrap().len(), 5);
    assert_eq!(project.ledger().query_row("SELECT count(*) FROM workspaces", [], |row| row.get(0)), Ok(0));
}

#[test]
fn work_that_goes_on_after_a_merge_lands_on_top_of_it() {
    let project = repository("");
    let settling = json!(writing("a.txt", "xy\n"));
    let source = format!(
        "{} const {{workspace}} = await mesh.merge({{tasks}}); await mesh.delegate({{to: 'coder', workspace, input: {settling}}});
         for (const [place, workspace] of tasks.entries()) await mesh.delegate({{to: 'coder', workspace, input: `await files.write({{path: 'more${{place}}', text: ''}})`}})",
        delegating(&[writing("a.txt", "x\n"), writing("a.txt", "y\n")])
    );
    project.lead("k", &source);
    project.merge(&["k"]).exits(0);
    assert!(
        project.read("a.txt") == "xy\n" && ["more0", "more1"].iter().all(|name| project.root().join(name).exists())
    );
}

#[test]
fn a_merge_is_refused_for_work_that_is_under_way_or_on_no_branch() {
    let project = repository("");
    let open =
        "const {task} = await mesh.start({to: 'coder', input: 'await sleep(1e6)'}); return mesh.merge({tasks: [task]})";
    assert!(project.exec(open).fails("InvalidInput").contains("still at work"));
    let fresh = "const {task} = await mesh.wait(await mesh.start({to: 'drafter', input: '1'})); return mesh.merge({tasks: [task]})";
    assert!(project.exec(fresh).fails("InvalidInput").contains("no worktree"));
    assert!(project.branches().iter().all(|branch| !branch.contains("merge")));
}

#[test]
fn discarded_work_lands_only_by_name_or_once_a_task_goes_on_with_it() {
    let project = repository("");
    let source = delegating(&["a", "b", "c"].map(|name| writing(name, name)));
    let source = format!("{source} await mesh.discard({{tasks: tasks.slice(1)}}); return tasks");
    let ran = project.rhizo(&["run", "--trust", "--to", "reviewer", "--id", "k", &source]).exits(0);
    let ran = ran.says(": b (+1 -0); discarded, so it will not land");
    let tasks: Value = serde_json::from_str(&ran.stdout).unwrap();
    let present = || ["a", "b", "c"].map(|name| project.root().join(name).exists());

    project.merge(&["k"]).exits(0).says("was discarded, and is left out");
    assert_eq!(present(), [true, false, false]);
    assert_eq!(project.report(&["gc"])["kept"].as_array().unwrap().len(), 2);
    project.work_in(&tasks[1], "coder", "1").exits(0);
    project.merge(&["k"]).exits(0);
    assert_eq!(present(), [true, true, false]);
    project.merge(&[tasks[2].as_str().unwrap()]).exits(0);
    assert_eq!(present(), [true; 3]);
}

#[test]
fn a_stash_that_is_left_is_named_and_kept() {
    let project = repository("");
    let stashing = running("echo two > a.txt; git stash -q");
    project.rhizo(&["run", "--trust", "--id", "k", &stashing]).exits(0).says("left changes in a stash");
    assert!(project.report(&["gc"])["kept"][0]["reason"].as_str().unwrap().contains("stash"));

    project.work_in(&project.report(&["diff", "k"])["task"], "coder", &running("git stash pop -q")).exits(0);
    project.merge(&["k"]).exits(0);
    assert!(project.read("a.txt") == "two\n" && project.report(&["gc"])["kept"] == json!([]));
}

#[test]
fn after_a_squash_a_follow_up_merges_the_users_branch_and_shows_only_what_is_new() {
    let project = repository("");
    let first =
        project.code("k", &running("echo 1 > n; git add n; git commit -qm One; echo 2 > n; git commit -qam Two"));
    project.merge(&["k", "--squash"]).exits(0);
    project.write("n", "mine\n");
    project.commit_all("Mine");
    assert_eq!(project.report(&["diff", "k"])["diff"], "");

    project.work_in(&first["task"], "coder", &running("git merge -q main; echo m > m")).exits(0);
    assert_eq!(project.rhizo(&["diff", "k"]).stdout.matches("diff --git").count(), 1);
    project.merge(&["k"]).exits(0);
    assert_eq!(project.read("n") + &project.read("m"), "mine\nm\n");
}

#[test]
fn a_merge_that_still_has_conflicts_is_not_offered_for_landing() {
    let project = repository("");
    let source = delegating(&[writing("a.txt", "two\n"), writing("a.txt", "three\n")]) + "await mesh.merge({tasks})";
    let ran = project.rhizo(&["run", "--trust", "--to", "reviewer", "--id", "k", &source]).exits(0);
    let ran = ran.says("its merge still has conflicts in a.txt").says("It cannot land yet");
    assert!(!ran.stderr.contains("To land it"), "{}", ran.stderr);
    project.merge(&["k"]).exits(1).says("its merge still has conflicts in a.txt; that is in /");
}

#[test]
fn a_delegates_failed_setup_is_a_warning_and_the_cause_of_an_empty_diff() {
    let project = repository("setup = 'echo no registry; exit 3'");
    let source = "return await mesh.delegate({to: 'coder', input: '1'}).catch(error => error.may_have_run)";
    let ran = project.rhizo(&["run", "--trust", "--to", "reviewer", "--id", "k", source]).exits(0);
    assert_eq!(ran.says("`coder` could not start: the workspace's setup").stdout.trim(), "false");
    assert!(project.rhizo(&["diff", "--json", "k"]).fails("InvalidInput").contains("no registry"));
}
