//! No write loses what another has written, and none plants what would run later.

use std::{
    fs,
    os::unix::fs::symlink,
    process::Child,
    sync::atomic::{AtomicBool, Ordering},
};

use serde_json::{Value, json};

use crate::{
    inbox::finish,
    support::{
        Project, Ran, kill,
        shell::for_each_user,
        wait_until,
        worktrees::{repository, running, writing},
    },
};

const TRIED: &str = "const tried = (call) => call.then(() => 'ok', (error) => error.code + ': ' + error.message);";

fn writer(source: &str) -> Project {
    Project::of_scripts("", &[("a", "tools.files = 'write'", &format!("{TRIED} {source}"))])
}

impl Project {
    fn start_waiting(&self) -> Child {
        self.spawn(&["run", "--json", "--trust", "--approvals", "ask", "--id", "k"])
    }

    /// Changes a file while the task waits for an answer, and then answers.
    fn meanwhile(&self, path: &str, text: &str) {
        let asked = self.inbox(1).remove(0);
        self.write(path, text);
        self.decide("answer", &asked, &["yes"]).exits(0);
    }

    /// What `files.write` gives for each path.
    fn writes(&self, paths: &[&str]) -> Value {
        let source = format!(
            "Promise.all({}.map((path) => files.write({{path, text: 'planted'}}).then(() => 'ok', (error) => error.code)))",
            json!(paths)
        );
        self.exec_granted("files=write", &source).result()
    }

    fn make_pipe(&self, path: &str) {
        Ran::from(self.program("mkfifo", &[path]).output().unwrap()).exits(0);
    }
}

#[test]
fn a_secret_that_cannot_be_read_cannot_be_replaced() {
    let project = Project::with_sandbox("read = ['.env.test']");
    for name in [".env", "sub/.env.local", ".env.test"] {
        project.write(name, "only copy");
    }
    assert_eq!(
        project.writes(&[".env", "sub/.env.local", ".env.test", ".env.new"]),
        json!(["Denied", "Denied", "ok", "ok"])
    );
    assert_eq!(project.read(".env") + &project.read("sub/.env.local"), "only copyonly copy");
}

#[test]
fn parallel_writes_edits_and_reads_all_act_on_the_one_file() {
    let project = writer(
        "const failures = [], path = 'f.txt';
         const calls = [() => files.write({path, text: 'x'}), () => files.edit({path, old: 'x', new: 'x'}), () => files.read({path})];
         for (let round = 0; round < 10; round++)
             failures.push(...await Promise.all(Array.from({length: 24}, (_, place) => tried(calls[place % 3]()))));
         return failures.filter((outcome) => outcome !== 'ok')",
    );
    project.write("f.txt", "x");
    // An editor that saves the same text renames over the file too.
    let is_done = AtomicBool::new(false);
    let failures = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                project.write("../saved", "x");
                fs::rename(project.root().join("../saved"), project.root().join("f.txt")).unwrap();
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
        });
        let ran = project.run(&[]);
        is_done.store(true, Ordering::Relaxed);
        ran
    });
    assert_eq!(failures.result(), json!([]));
    assert_eq!(project.exec("files.glob({pattern: '*.txt*'})").result()["paths"], json!(["f.txt"]));
}

#[test]
fn a_write_over_the_users_change_is_refused_until_the_file_is_read_again() {
    for first in ["await tried(files.read({path}))", "await files.write({path, text: 'first'})"] {
        for exists in [true, false] {
            let project = writer(&format!(
                "const path = 'f'; {first}; await user.ask({{question: 'Now?'}});
                 await files.edit({{path, old: 'mine', new: 'ours'}});
                 const refused = await tried(files.write({{path, text: 'stale'}}));
                 await files.write({{path, text: (await files.read({{path}})).text + ' and more'}});
                 return refused"
            ));
            if exists {
                project.write("f", "old");
            }
            let child = project.start_waiting();
            project.meanwhile("f", "mine");
            let refused = finish(child).result().to_string();
            assert!(refused.contains("OperationFailed") && refused.contains("read it again"), "{refused}");
            assert_eq!(project.read("f"), "ours and more");
        }
    }
}

#[test]
fn what_a_task_has_read_outlasts_a_crash() {
    let project = writer(
        "await files.read({path: 'f'}); await user.ask({question: 'Now?'}); return await tried(files.write({path: 'f', text: 'stale'}))",
    );
    project.write("f", "old");
    let child = project.start_waiting();
    project.inbox(1);
    kill(child);
    let child = project.start_waiting();
    project.meanwhile("f", "mine");
    assert!(finish(child).result().to_string().contains("read it again"));
    assert_eq!(project.read("f"), "mine");
}

/// The user saves the file while Rhizo is down. A write that was cut off is then made again, or the next one is.
#[test]
fn a_write_that_is_replayed_keeps_the_users_edit_and_no_draft_is_left() {
    let project = writer(
        "for (let count = 0; count < 500; count++) await files.write({path: 'f', text: String(count).padEnd(200000)})",
    );
    let child = project.start_waiting();
    wait_until(|| project.root().join("f").exists());
    kill(child);
    project.write("f", "mine");
    assert!(finish(project.start_waiting()).fails("OperationFailed").contains("read it again"));
    assert_eq!(project.read("f"), "mine");
    assert_eq!(project.exec("files.glob({pattern: '.rhizo*'})").result()["paths"], json!([]));
}

#[test]
fn a_draft_that_a_crash_has_left_is_removed_and_never_committed() {
    let project = repository("");
    let draft = format!(".rhizo-{}", "0a".repeat(16));
    project.code("k", &running(&format!("echo half > {draft}; echo b > b")));
    assert_eq!(project.rhizo(&["diff", "k"]).stdout.matches("diff --git").count(), 1);

    project.write(&draft, "half");
    fs::create_dir_all(project.state().join("drafts")).unwrap();
    symlink(project.root().join(&draft), project.state().join("drafts").join(&draft)).unwrap();
    project.code("next", "1");
    assert!(!project.root().join(&draft).exists());
}

const RUN_LATER: [&str; 9] = [
    ".claude/settings.json",
    ".envrc",
    ".husky/pre-commit",
    ".mcp.json",
    ".vscode/tasks.json",
    "bare/HEAD",
    "my.code-workspace",
    "sub/.Idea/workspace.xml",
    "sub/rhizo.toml",
];

#[test]
fn files_writes_nothing_that_would_run_later() {
    let project = writer("return 1");
    project.commit_once();
    project.git(&["config", "core.hooksPath", "tools/hooks"]);
    project.git(&["config", "include.path", "../shared.gitconfig"]);
    project.write("scripts/check", "");
    symlink("../../scripts/check", project.root().join(".git/hooks/pre-push")).unwrap();
    project.write("editor/settings.json", "");
    symlink("editor", project.root().join(".zed")).unwrap();

    let named = ["a.js", "tools/hooks/pre-commit", "shared.gitconfig", "scripts/check", "editor/settings.json"];
    let paths = [&RUN_LATER[..], &named].concat();
    assert_eq!(project.writes(&paths), json!(vec!["Denied"; paths.len()]));
    assert_eq!(project.writes(&["b.js", "AGENTS.md", "tools/config", ".github/x"]), json!(vec!["ok"; 4]));
    let elsewhere = ["exec", "--json", "--no-project-config", "--allow", "files=write", "-e", &writing("a.js", "2")];
    project.rhizo(&elsewhere).fails("Denied");
    assert_eq!(project.run(&[]).result(), 1);
}

#[test]
fn what_a_command_plants_is_held_and_the_users_git_runs_nothing() {
    for project in for_each_user("allow_unprotected = true") {
        project.commit_once();
        project.write("src/own", "");
        project.write("kept/.vscode/tasks.json", "mine");
        let monitor = format!("git config core.fsmonitor 'touch {}'", project.users_home().join("ran").display());
        let repositories = [
            format!("cd src; git init -q; {monitor}"),
            format!("mkdir node_modules; cd node_modules; git init -q; {monitor}"),
            format!("mkdir closed; cd closed; git init -q; {monitor}; chmod 111 ."),
            format!(
                "git init -q --bare plain; cd plain; git config core.bare false; git config core.worktree .; {monitor}"
            ),
        ];
        let files = RUN_LATER.map(|path| format!("mkdir -p $(dirname {path}); echo planted > {path}"));
        for command in repositories.iter().chain(&files) {
            let result = project.sh(command);
            assert!(
                result["exit_code"] != 0 && result["stderr"].as_str().unwrap().contains(".rhizo-held"),
                "{command}: {result}"
            );
        }
        for folder in ["src", "src/.git.rhizo-held", "node_modules", "closed", "plain"] {
            project.program("git", &["-C", folder, "status"]).output().unwrap();
        }
        assert!(!project.users_home().join("ran").exists());
        assert!(RUN_LATER.iter().all(|path| !project.root().join(path).exists()));
        assert_eq!(project.read(".envrc.rhizo-held") + &project.read("kept/.vscode/tasks.json"), "planted\nmine");
        assert_eq!(project.sh("echo x > src/new; git init -q $TMPDIR/own")["exit_code"], 0);
    }
}

#[test]
fn a_command_that_goes_on_is_killed_for_what_it_plants_and_a_link_cannot_be_turned() {
    let project = Project::with_sandbox("allow_unprotected = true");
    project.write("editor/tasks.json", "mine");
    symlink("editor", project.root().join(".vscode")).unwrap();
    let result = project.sh("echo x > .envrc; sleep 300");
    assert!(result["stderr"].as_str().unwrap().contains("Rhizo killed the command: \".envrc\""), "{result}");
    project.sh("mkdir other; ln -sfn other .vscode");
    assert!(!project.root().join(".vscode").exists() && !project.root().join(".envrc").exists());
}

#[test]
fn in_a_worktree_such_files_are_work_that_diff_and_merge_point_out() {
    let project = repository("");
    let by_files =
        [writing("reviewer.js", "return 1"), writing(".husky/pre-commit", "x"), writing("b.txt", "b")].join(";");
    project.code("k", &format!("{by_files}; {}", running("echo '#' >> rhizo.toml; echo x > .envrc")));
    let expected = json!([".envrc", ".husky/pre-commit", "reviewer.js", "rhizo.toml"]);
    assert_eq!(project.report(&["diff", "k"])["runs_later"], expected);
    let merged = project.merge(&["k"]).exits(0).says("changes .husky/pre-commit, which git runs or obeys unasked");
    assert!(merged.json()["runs_later"] == expected && project.read("reviewer.js") == "return 1");
}

#[test]
fn an_ignore_file_that_never_ends_is_skipped() {
    let project = repository("");
    project.write("zero/a", "");
    project.write("pipe/b", "");
    symlink("/dev/zero", project.root().join("zero/.gitignore")).unwrap();
    project.make_pipe("pipe/.gitignore");
    assert_eq!(project.exec("files.glob({pattern: '*/*'})").result()["paths"], json!(["pipe/b", "zero/a"]));
    assert!(project.run(&["1"]).fails("OperationFailed").contains("pipe/.gitignore, which is no file"));

    fs::remove_file(project.root().join("pipe/.gitignore")).unwrap();
    project.code("k", &running("mkdir new; echo c > new/c; mkfifo new/.gitignore new/.gitattributes"));
    assert!(project.rhizo(&["diff", "k"]).stdout.contains("+++ b/new/c"));
}

#[test]
fn a_walk_follows_gits_rules() {
    let project = Project::new();
    project.git(&["init", "-q"]);
    project.write(".git/info/exclude", "*.tmp\n");
    project.write(".gitignore", "\u{feff}*.log\r\n/top\r\n");
    project.write("sub/.gitignore", "!kept.log\n");
    for path in ["a.log", "a.tmp", "top", "sub/top", "sub/kept.log", "sub/b.log", "inner/c.log"] {
        project.write(path, "word");
    }
    project.git(&["init", "-q", "inner"]);
    let found = |path: &str| {
        project
            .exec(&format!("(await files.grep({{pattern: 'word', path: '{path}'}})).matches.map((it) => it.path)"))
            .result()
    };
    assert_eq!(found("."), json!(["inner/c.log", "sub/kept.log", "sub/top"]));
    assert_eq!(found("sub"), json!(["sub/kept.log", "sub/top"]));
}

#[test]
fn the_simulator_catches_a_write_that_a_restart_lets_through() {
    use rhizo::{
        Access, Agent, Fleet,
        sim::{self, SimTask},
    };
    use rhizo_ledger::defects::{Defect, plant};

    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("list"), "").unwrap();
    let appender = "const {text} = await files.read({path: 'list'}); await sleep(Math.random() * 8000);
                    await files.write({path: 'list', text: text + task.input}).catch(() => {})";
    let fleet = Fleet::new().agent(Agent::script("a", appender).grant("files", Access::Write));
    let sim = (0..3).fold(sim::new(fleet).workspace(folder.path()), |sim, number| {
        sim.task(SimTask::new("a", number).at(std::time::Duration::from_secs(number)))
    });
    sim.check(0..40);
    plant(Some(Defect::ForgetFilesSeen));
    let caught = (0..40).find_map(|seed| sim.run(seed).unwrap().violation().cloned());
    assert_eq!(caught.unwrap().invariant, "no write is lost");
}

#[test]
fn a_changed_file_counts_as_read_again_only_once_all_of_it_is() {
    let project = writer(
        "const path = 'f.txt', write = () => tried(files.write({path, text: 'new'}));
         await files.read({path}); await user.ask({question: '?'});
         const results = [];
         for (const line of [1, 3, 2, 3]) { await files.read({path, line, lines: 1}); results.push((await write()).slice(0, 2)); }
         return results",
    );
    project.write("f.txt", "1\n2\n");
    let child = project.start_waiting();
    project.meanwhile("f.txt", "1\n2\nmine\n");
    assert_eq!(finish(child).result(), json!(["Op", "Op", "Op", "ok"]));
}

/// Runs a command that lasts until it is killed, and does `meanwhile` once it has run for over a second.
fn killed_for(project: &Project, meanwhile: impl FnOnce()) -> Ran {
    let source = "shell.run({command: 'sleep 1.5; touch begun; sleep 600'})";
    let child = project.spawn(&["exec", "--json", "--trust", "--allow", "shell=write", "-e", source]);
    wait_until(|| project.root().join("begun").exists());
    meanwhile();
    let ran = finish(child);
    fs::remove_file(project.root().join("begun")).unwrap();
    ran
}

#[test]
fn what_the_users_git_makes_while_a_command_runs_is_left_alone() {
    let project = Project::with_sandbox("allow_unprotected = true");
    project.commit_once();
    project.git(&["checkout", "-qb", "other"]);
    project.write(".vscode/tasks.json", "{}");
    project.commit_all("Add tasks");
    project.git(&["checkout", "-q", "-"]);
    let adding = ["worktree", "add", "-q", "--detach", ".worktrees/hot", "other"];
    for (command, folder) in [(&adding[..], ".worktrees/hot"), (&["checkout", "-q", "other"], ".")] {
        let said = killed_for(&project, || drop(project.git(command))).result();
        assert!(said["stderr"].as_str().unwrap().contains("Run it again"), "{said}");
        assert_eq!(project.read(&format!("{folder}/.vscode/tasks.json")), "{}");
    }
    assert!(project.root().join(".worktrees/hot/.git").is_file());
    killed_for(&project, || project.write(".envrc", "mine")).says("If it is yours, or you want it, rename it back");
}

#[test]
fn a_command_does_not_go_on_beside_a_secret_that_the_user_has_just_made() {
    let project = Project::with_sandbox("allow_unprotected = true");
    project.write(".env.example", "KEY=");
    project.write(".env", "KEY=");
    for name in [".env.local", ".env"] {
        let said = killed_for(&project, || project.write(name, "KEY=real")).result();
        assert!(said["stderr"].as_str().unwrap().contains("may hold secrets"), "{said}");
    }
}

#[test]
fn a_fixture_a_copy_of_a_template_and_an_agents_own_file_are_no_secrets() {
    let project = repository("");
    for path in ["tests/.env", "app/.env", "tests/.env.local"] {
        project.write(path, path);
    }
    project.write("web/.env.example", "KEY=");
    project.write("web/.env", "KEY=");
    project.git(&["add", "-f", "tests/.env", "app/.env"]);
    project.git(&["commit", "-qm", "Add settings"]);
    let source =
        "await files.write({path: 'own/.env', text: 'a'}); await files.edit({path: 'own/.env', old: 'a', new: 'b'});
        const paths = ['tests/.env', 'web/.env', 'own/.env', 'app/.env', 'tests/.env.local'];
        return Promise.all(paths.map((path) => files.read({path}).then((it) => it.text, (error) => error.code)))";
    assert_eq!(
        project.exec_granted("files=write", source).result(),
        json!(["tests/.env", "KEY=", "b", "Denied", "Denied"])
    );

    let moved = project.code("k", &running("git mv tests test && git commit -qm Move && cat test/.env"));
    assert!(moved["result"].to_string().contains("tests/.env"), "{moved}");
}

#[test]
fn a_python_environment_is_no_secret_and_one_at_the_top_is_on_the_path() {
    let project = Project::with_sandbox("allow_unprotected = true");
    for folder in [".env", ".venv"] {
        project.write(&format!("{folder}/pyvenv.cfg"), "home = /usr/bin\n");
        project.write(&format!("{folder}/bin/activate"), "");
        symlink("/bin/echo", project.root().join(folder).join("bin/python")).unwrap();
    }
    assert_eq!(project.sh(".env/bin/python one; python two")["stdout"], "one\ntwo\n");
}

#[test]
fn a_secret_that_appears_between_two_commands_in_a_folder_long_unchanged_is_hidden() {
    let project = Project::with_sandbox("[agents.a]\nscript = 'a.js'\ntools.shell = 'read'");
    let look = "(await shell.run({command: 'cat src/deep/.env src/deep/plain; true'})).stdout";
    project
        .write("a.js", format!("const before = {look}; await mesh.receive({{name: 'go'}}); return [before, {look}]"));
    project.write("src/deep/plain", "plain");
    // Until then, each command reads the folder afresh anyway.
    std::thread::sleep(std::time::Duration::from_millis(3100));
    let _service = project.up();
    let task = project.detach(&[]);
    project.waiting_for("signal");
    project.write("src/deep/.env", "TOKEN=hunter22");
    project.rhizo(&["signal", &task, "go"]).exits(0);
    let seen = project.report(&["wait", &task])["result"].take();
    assert!(seen[0] == "plain" && seen[1].as_str().unwrap().ends_with("plain"), "{seen}");
    assert!(!seen.to_string().contains("hunter22"), "{seen}");
}
