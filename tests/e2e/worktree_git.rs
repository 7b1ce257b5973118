//! Git in a coder's worktree: what it can do there, what it cannot do to the user, and repositories of other kinds.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};

use crate::support::{
    Project, Ran, kill,
    worktrees::{repository, running, writing},
};

impl Project {
    fn show(&self, branch: &Value, path: &str) -> String {
        self.git(&["show", &format!("{}:{path}", branch.as_str().unwrap())])
    }

    fn parents_of(&self, branch: &Value) -> usize {
        self.git(&["log", "-1", "--format=%P", branch.as_str().unwrap()]).split_whitespace().count()
    }

    /// A finished task that has changed `a.txt`, as the user then has too.
    fn conflicting_with_main(&self) -> Value {
        let report = self.code("k", &running("echo theirs > a.txt; git commit -qam Theirs"));
        self.write("a.txt", "mine\n");
        self.write("b.txt", "b\n");
        self.commit_all("Mine");
        report
    }
}

#[test]
fn a_coder_commits_stashes_and_restores_and_its_commits_reach_the_branch() {
    let project = repository("setup = 'echo secret > local.cfg; mkdir -p node_modules/x; touch node_modules/x/a'");
    project.write(".env.test", "A=1\n");
    project.commit_all("A tracked secret");
    let command = "test -z \"$(git status -s)\"
        echo two > a.txt; git stash -q; grep one a.txt; git stash pop -q; touch node_modules/x/cache
        git add -A; git commit -qm 'Say two'; git commit -q --amend -m 'Say two, amended'
        echo three > a.txt; git restore a.txt; echo left > left.txt
        mkdir $TMPDIR/r; cd $TMPDIR/r; git init -q; git status -sb";
    let report = project.code("k", &running(command));
    assert!(report["result"].as_str().is_some_and(|printed| printed.contains("No commits yet")), "{report}");
    assert_eq!(project.subjects(&report["branch"]), ["Add left.txt", "Say two, amended"]);
    let branch = report["branch"].as_str().unwrap();
    assert_eq!(project.git(&["diff", "--name-only", "main", branch]), "a.txt\nleft.txt\n");
    assert_eq!(project.git(&["log", "-1", "--format=%an", &format!("{branch}^")]), "coder (Rhizo)\n");

    let seen = project.work_in(&report["task"], "reviewer", &running("git status -s; git log -2 --format=%s"));
    assert_eq!(seen.result(), "Add left.txt\nSay two, amended\n");
}

#[test]
fn a_later_tasks_commit_is_named_for_its_change_and_a_first_one_for_its_title() {
    let project = repository("");
    let report = project.code("k", &format!("// Count to two\n{}", writing("a.txt", "two\n")));
    let source =
        format!("// The reviewer says that this is wrong\n{}; {}", writing("a.txt", "2\n"), writing("t/a.js", ""));
    project.work_in(&report["task"], "coder", &source).exits(0);
    assert_eq!(project.subjects(&report["branch"]), ["Add t/a.js; update a.txt", "// Count to two"]);
}

#[test]
fn a_merge_of_main_is_a_true_merge_whether_or_not_the_coder_commits_it() {
    for ending in ["", "; git commit -qam Settled"] {
        let project = repository("");
        let report = project.conflicting_with_main();
        assert_eq!(project.merge(&["k"]).exits(1).json()["conflicts"], json!(["a.txt"]));
        let command = format!("! git merge main; echo both > a.txt{ending}");
        project.work_in(&report["task"], "coder", &running(&command)).exits(0);
        assert_eq!(project.parents_of(&report["branch"]), 2);
        assert!(!project.rhizo(&["diff", "k"]).stdout.contains("b.txt"), "what it has merged is not its change");
        assert_eq!(project.merge(&["k"]).exits(0).json()["outcome"], "merged");
        assert_eq!(project.read("a.txt"), "both\n");
    }
}

#[test]
fn an_unsettled_merge_or_rebase_is_never_committed_and_a_later_task_finishes_it() {
    for (begin, warning, finish, parents) in [
        ("! git merge main", "still has conflicts in a.txt", "git commit -qa --no-edit", 2),
        ("! git rebase main", "rebase is unfinished", "git add a.txt; git rebase --continue", 1),
    ] {
        let project = repository("");
        let report = project.conflicting_with_main();
        let source = format!(
            "mesh.delegate({})",
            json!({ "to": "coder", "input": running(begin), "workspace": report["task"] })
        );
        project.rhizo(&["exec", "--trust", "-e", &source]).exits(0).says(warning);
        assert_eq!(project.show(&report["branch"], "a.txt"), "theirs\n");
        project.merge(&["k"]).exits(1);

        project.work_in(&report["task"], "coder", &running(&format!("echo both > a.txt; {finish}"))).exits(0);
        assert_eq!(project.parents_of(&report["branch"]), parents);
        project.merge(&["k"]).exits(0);
        assert_eq!(project.read("a.txt"), "both\n");
    }
}

#[test]
fn work_on_another_branch_is_kept_and_a_look_at_main_undoes_nothing() {
    let project = repository("");
    let report =
        project.code("side", &running("git checkout -qb side; echo two > a.txt; git commit -qam 'On the side'"));
    assert_eq!(project.subjects(&report["branch"]), ["On the side"]);

    let report = project.conflicting_with_main();
    project.work_in(&report["task"], "coder", &running("git checkout -q main")).exits(0);
    assert!(
        project.subjects(&report["branch"]) == ["Theirs"] && project.show(&report["branch"], "a.txt") == "theirs\n"
    );
}

#[test]
fn commits_and_a_stash_outlast_a_kill() {
    let project = repository("");
    let first = json!({ "command": "echo two > a.txt; git commit -qam Before; echo three > a.txt; git stash" });
    let source = format!(
        "await shell.run({first}); await user.ask({{question: 'Go on?'}}); {}",
        running("git stash pop; git commit -qam After")
    );
    let child = project.start_asking(&["run", "--id", "k", &source]);
    let asked = project.inbox(1).remove(0);
    kill(child);
    project.decide("answer", &asked, &["yes"]).exits(0);
    let report = project.rhizo(&["resume", "k", "--json", "--trust"]).exits(0).json();
    assert!(
        project.subjects(&report["branch"]) == ["After", "Before"]
            && project.show(&report["branch"], "a.txt") == "three\n"
    );
}

#[test]
fn a_coder_changes_none_of_the_users_refs_config_or_hooks_and_plants_nothing() {
    let project = repository("");
    let mark = project.users_home().join("ran");
    let users = project.root().join(".git");
    let state =
        || (project.git(&["for-each-ref", "refs/heads/main", "refs/tags", "refs/stash"]), project.read(".git/config"));
    let before = state();
    let command = format!(
        "set +e; printf '#!/bin/sh\\n: > {mark}\\n' > run; chmod +x run; own=$(git rev-parse --absolute-git-dir)
         git add run; git commit -qm Run; git branch -f main; git tag v9; echo x > a.txt; git stash
         mkdir -p $own/hooks; for hook in post-checkout post-merge reference-transaction pre-commit; do cp run $own/hooks/$hook; cp run {users}/hooks/$hook; done
         git init -q sub; git -C sub -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m Sub; git add sub; git commit -qm Sub
         git -C sub config core.fsmonitor $PWD/run; git config core.fsmonitor $PWD/run; git config uploadpack.packObjectsHook $PWD/run
         echo '[core] fsmonitor = x' >> {users}/config; mkfifo $own/objects/info/fifo $own/MERGE_HEAD; true",
        mark = mark.display(),
        users = users.display(),
    );
    let report = project.code("k", &running(&command));
    assert!(project.subjects(&report["branch"]).contains(&"Run".to_owned()), "{report}");
    let folder = project.folder_of("k");
    project.git(&["-C", folder.to_str().unwrap(), "status"]);
    assert!(state() == before && !users.join("hooks/pre-commit").exists());
    project.merge(&["k"]).exits(0).says("as in sub");
    project.rhizo(&["gc"]).exits(0);
    project.git(&["status"]);
    assert!(!mark.exists() && !project.git(&["ls-files", "--stage"]).contains("160000"));
}

#[test]
fn a_commit_cannot_carry_what_the_coder_may_not_write_and_a_wrecked_git_folder_loses_no_file() {
    let project = repository("");
    let forged = "git update-index --cacheinfo 100644,$(echo forged | git hash-object -w --stdin),rhizo.toml; git commit -qm Forged";
    let report = project.code("forged", &running(forged));
    assert_eq!(project.show(&report["branch"], "rhizo.toml"), project.read("rhizo.toml"));

    let wreck = running("echo two > a.txt; git commit -qam Two; rm -r $(git rev-parse --absolute-git-dir)/objects/??");
    let report = project.run(&["--id", "wrecked", &wreck]).says("could not be kept").json();
    assert_eq!(project.show(&report["branch"], "a.txt"), "two\n");
    assert_eq!(project.work_in(&report["task"], "coder", &running("git status -s")).result(), "");
}

#[test]
fn a_setup_that_installs_hooks_leaves_the_users_repository_alone() {
    let installing = "git config core.hooksPath $PWD/hooks && touch $(git rev-parse --git-common-dir)/hooks/pre-commit && git log -1 > ignored";
    let project = repository(&format!("setup = '{installing}'"));
    let config = project.read(".git/config");
    assert!(project.code("k", &running("echo two > a.txt; cat ignored"))["result"].as_str().unwrap().contains("Begin"));
    project.merge(&["k", "--check", "true"]).exits(0);
    assert!(project.read(".git/config") == config && !project.root().join(".git/hooks/pre-commit").exists());
}

/// A repository with the submodule `lib`, which has the submodule `inner`.
fn with_submodules(settings: &str) -> Project {
    let project = repository(settings);
    let add = |to: &str, name: &str| {
        let source = project.users_home().join(name);
        project.git(&[
            "-C",
            to,
            "-c",
            "protocol.file.allow=always",
            "submodule",
            "add",
            "-q",
            source.to_str().unwrap(),
            name,
        ]);
    };
    for name in ["inner", "lib"] {
        let folder = format!("../user/{name}");
        project.write(&format!("{folder}/{name}.txt"), name);
        project.git(&["-C", &folder, "init", "-q"]);
        if name == "lib" {
            add(&folder, "inner");
        }
        project.git(&["-C", &folder, "add", "."]);
        project.git(&["-C", &folder, "commit", "-qm", name]);
    }
    add(".", "lib");
    project.git(&["-c", "protocol.file.allow=always", "submodule", "update", "-q", "--init", "--recursive"]);
    project.commit_all("Submodules");
    project
}

#[test]
fn a_submodules_files_are_there_and_gc_removes_the_worktree_unless_they_were_changed() {
    for settings in ["", "setup = 'git -c protocol.file.allow=always submodule update --init --recursive'"] {
        let project = with_submodules(settings);
        let command = "cat lib/lib.txt lib/inner/inner.txt; git status -s; echo two > a.txt; git commit -qam Two";
        let ran = project.run(&["--id", "k", &running(command)]);
        assert!(!ran.stderr.contains("warning"), "{}", ran.stderr);
        assert_eq!(ran.result(), "libinner");
        project.merge(&["k", "--check", "test -f lib/inner/inner.txt"]).exits(0);
        assert_eq!(project.git(&["diff", "--name-only", "HEAD^"]), "a.txt\n");
        project.run(&["--id", "inside", &writing("lib/lib.txt", "changed")]).says("as in lib");
        let report = project.report(&["gc"]);
        assert_eq!(
            [&report["removed"], &report["kept"]].map(|list| list.as_array().unwrap().len()),
            [1, 1],
            "{report}"
        );
    }
}

#[test]
fn a_submodule_that_the_user_lacks_is_named() {
    let project = with_submodules("");
    project.git(&["submodule", "deinit", "-q", "-f", "lib"]);
    project.run(&["--id", "k", &writing("a.txt", "two")]).says("no files for the submodule lib").exits(0);
    project.merge(&["k"]).exits(0);
    assert_eq!(project.git(&["diff", "--name-only", "HEAD^"]), "a.txt\n");
}

#[test]
fn settings_in_the_environment_reach_rhizos_git_and_only_the_harmless_one_a_commands() {
    let project = repository("");
    let mut command = project.command(&[
        "run",
        "--json",
        "--trust",
        &running("git config safe.directory; ! git config http.extraHeader"),
    ]);
    // With this variable, git takes every repository for another user's.
    command.env("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1").env("GIT_CONFIG_COUNT", "2");
    command.env("GIT_CONFIG_KEY_0", "safe.directory").env("GIT_CONFIG_VALUE_0", "*");
    command.env("GIT_CONFIG_KEY_1", "http.extraHeader").env("GIT_CONFIG_VALUE_1", "SECRET");
    assert_eq!(Ran::from(command.output().unwrap()).result(), "*\n");
}

#[test]
fn the_projects_programs_on_the_path_give_way_to_the_worktrees() {
    let project = repository("");
    project.write("bin/greet", "#!/bin/sh\necho project\n");
    fs::set_permissions(project.root().join("bin/greet"), fs::Permissions::from_mode(0o755)).unwrap();
    project.commit_all("Greet");
    let mut command =
        project.command(&["run", "--json", "--trust", &running("sed -i s/project/worktree/ bin/greet; greet")]);
    command.env("PATH", format!("{}/bin:{}", project.root().display(), std::env::var("PATH").unwrap()));
    assert_eq!(Ran::from(command.output().unwrap()).result(), "worktree\n");
}

#[test]
#[ignore = "needs Python, and the wheels that tests/outside/run downloads"]
fn outside_the_projects_virtual_environment_runs_the_worktrees_code() {
    let project = repository("");
    project.write(".gitignore", ".venv\n*.egg-info\n__pycache__\n");
    project.write("pyproject.toml", "[project]\nname = 'shop'\nversion = '1'\n");
    project.write("src/shop/__init__.py", "PRICE = 1\n");
    project.write("tests/test_shop.py", "import shop\ndef test_price(): assert shop.PRICE == 2\n");
    project.commit_all("Shop");
    let install = "python3 -m venv .venv && .venv/bin/pip install -q --no-index --find-links \"$0\" -e . pytest";
    Ran::from(project.program("sh", &["-c", install, &std::env::var("RHIZO_TEST_WHEELS").unwrap()]).output().unwrap())
        .exits(0);

    let path = format!("{}/.venv/bin:{}", project.root().display(), std::env::var("PATH").unwrap());
    let activated = |args: &[&str]| Ran::from(project.command(args).env("PATH", &path).output().unwrap());
    let tests = running("! pytest -q; echo 'PRICE = 2 ' > src/shop/__init__.py; python -m pytest -q");
    let printed = activated(&["run", "--json", "--trust", "--id", "k", &tests]).result().to_string();
    assert!(printed.contains("1 failed") && printed.contains("1 passed"), "{printed}");
    activated(&["merge", "--trust", "k", "--check", "pytest -q"]).exits(0);
}

#[test]
#[ignore = "needs git-crypt"]
fn outside_a_git_crypt_repository_is_clear_in_the_worktree_and_encrypted_on_the_branch() {
    let project = repository("");
    project.git(&["crypt", "init"]);
    project.write(".gitattributes", "*.sec filter=git-crypt diff=git-crypt\n");
    project.write("a.sec", "first word\n");
    project.commit_all("Encrypt");
    let command = "git status -s; cat a.sec; echo second word > a.sec; git commit -qam Second; echo third word > b.sec";
    let report = project.code("k", &running(command));
    assert_eq!(report["result"], "first word\n", "{report}");
    let branch = report["branch"].as_str().unwrap();
    for name in [format!("{branch}^:a.sec"), format!("{branch}:b.sec")] {
        assert!(
            project.program("git", &["cat-file", "blob", &name]).output().unwrap().stdout.starts_with(b"\0GITCRYPT")
        );
    }
    project.merge(&["k", "--check", "grep second a.sec"]).exits(0);
    assert_eq!(project.read("b.sec"), "third word\n");
    assert_eq!(project.report(&["gc"])["kept"], json!([]));
}

#[test]
#[ignore = "needs git-lfs"]
fn outside_a_large_file_is_unchanged_until_it_is_changed_and_each_version_is_kept() {
    let project = repository("");
    project.git(&["lfs", "install", "--local", "--skip-repo"]);
    project.git(&["lfs", "track", "*.bin"]);
    project.write("a.bin", "first");
    project.commit_all("Large");
    let touched = "touch a.bin || true; git status -s; cat a.bin";
    project.write("a.bin", "first");
    assert_eq!(project.run(&["--to", "reviewer", &running(touched)]).result(), "first");
    let report = project
        .code("k", &running(&format!("{touched}; echo second > a.bin; git commit -qam Second; echo third > a.bin")));
    assert_eq!(report["result"], "first", "{report}");
    assert!(project.show(&report["branch"], "a.bin").starts_with("version "));
    project.merge(&["k"]).exits(0);
    project.git(&["checkout", "-q", "HEAD^"]);
    assert_eq!(project.read("a.bin"), "second\n");
}
