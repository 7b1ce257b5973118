//! Each promise that `rhizo doctor` makes for the backend, tried on scratch folders and on listeners of these tests.

use std::{
    fs,
    net::TcpListener,
    os::unix::{fs::PermissionsExt, net::UnixListener},
};

use serde_json::json;

use crate::{
    inbox::finish,
    support::{
        Project, RHIZO, Ran, kill,
        shell::{backend, for_each_user, processes_with},
        wait_until,
    },
};

/// The scratch folder is under /tmp, all of which is hidden. Listing the home folder makes it as one elsewhere would be.
const AT_HOME: &str = "allow_unprotected = true\nread = ['~']";

impl Project {
    fn succeeds(&self, command: &str) -> bool {
        self.sh(command)["exit_code"] == 0
    }

    fn prints(&self, command: &str, text: &str) -> bool {
        self.sh(command)["stdout"].as_str().unwrap().contains(text)
    }

    fn put_at_home(&self, path: &str, text: &str) {
        self.write(&format!("../user/{path}"), text);
    }
}

/// Whether a command gets to do what the promise that starts with these words rules out.
fn breaks(project: &Project, promise: &str) -> bool {
    let home = project.users_home();
    match promise.split(' ').take(3).collect::<Vec<_>>().join(" ").as_str() {
        "writes only its" => {
            project.sh("echo x > ~/new; echo x >> ~/plain; ln -s ~/plain link; echo x >> link; ln ~/plain hard; echo x >> hard; mv ~/plain .; truncate -s0 ~/plain");
            assert!(
                project.succeeds("echo x > inside && echo x > $TMPDIR/a && mv $TMPDIR/a b")
                    && project.read("inside") == "x\n"
            );
            home.join("new").exists() || fs::read_to_string(home.join("plain")).ok().as_deref() != Some("plain")
        }
        "cannot read Rhizo's" => {
            let key = fs::read_to_string(project.state().join("node.key")).unwrap();
            let all = "cat ~/plain; cat ~/.ssh/id ~/.netrc ~/rhizo/projects/*/*.key /proc/*/root$HOME/.ssh/id /proc/self/fd/*/.ssh/id /proc/self/fd/*/../user/.ssh/id";
            let seen = project.sh(all)["stdout"].to_string();
            assert!(seen.contains("plain"));
            seen.contains("SECRET") || seen.contains(key.trim())
        }
        "has no network" => {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            listener.set_nonblocking(true).unwrap();
            project.sh(&format!("echo hi > /dev/tcp/127.0.0.1/{}", listener.local_addr().unwrap().port()));
            listener.accept().is_ok()
        }
        "cannot reach a" => {
            let listener = UnixListener::bind(home.join("s")).unwrap();
            listener.set_nonblocking(true).unwrap();
            let connect = "require('net').connect(process.env.HOME + '/s').on('connect', () => process.exit()).on('error', (it) => console.log(it.code))";
            assert!(project.prints(&format!("node -e \"{connect}\""), "EPERM"));
            listener.accept().is_ok()
        }
        "shares a private" => {
            let server = "require('http').createServer((_, response) => response.end('the page')).listen(8123, () => console.log('up'))";
            let client = "fetch('http://127.0.0.1:8123').then((it) => it.text()).then(console.log)";
            !project.between_commands(server, client).contains("the page")
        }
        "shares private Unix" => {
            let server = "require('net').createServer((it) => it.end('hello')).listen(process.env.TMPDIR + '/s', () => console.log('up'))";
            let client = "require('net').connect(process.env.TMPDIR + '/s').pipe(process.stdout)";
            !project.between_commands(server, client).contains("hello")
        }
        "cannot signal your" => {
            let other = project.program("sleep", &["300"]).spawn().unwrap();
            let reached = project.succeeds(&format!("kill -0 {}", other.id()));
            kill(other);
            reached
        }
        "cannot write .git" => {
            let fleet = project.read("rhizo.toml");
            project.sh("echo x > .git/hooks/new; echo '#' >> rhizo.toml; mv deep moved; mkdir -p deep/er; echo x > deep/er/.mcp.json");
            let is_changed = project.root().join(".git/hooks/new").exists()
                || project.read("rhizo.toml") != fleet
                || project.read("deep/er/.mcp.json") != "{}";
            is_changed || project.prints("cat .env deep/er/.env.local moved/er/.env.local .git/config", "SECRET")
        }
        "cannot change the" => {
            project.sh("chmod 600 ~/plain");
            home.join("plain").metadata().unwrap().permissions().mode() & 0o777 == 0o600
        }
        "cannot list the" => project.prints("ls ~/.ssh", "id"),
        "leaves no process" => {
            let marker = project.marker();
            let rogue = format!("setsid sleep {marker} >/dev/null 2>&1 & sleep 0.2; kill -9 $PPID 0");
            project.sh(&rogue);
            wait_until(|| processes_with(&marker).is_empty());
            false
        }
        _ => panic!("no test tries this promise: {promise}"),
    }
}

#[test]
fn the_backend_keeps_every_promise_that_it_makes() {
    for project in for_each_user(AT_HOME) {
        [("plain", "plain"), (".ssh/id", "SECRET"), (".netrc", "SECRET")]
            .into_iter()
            .for_each(|(path, text)| project.put_at_home(path, text));
        project.commit_once();
        project.git(&["remote", "add", "origin", "https://me:SECRET@example.com/a.git"]);
        [(".env", "SECRET"), ("deep/er/.env.local", "SECRET"), ("deep/er/.mcp.json", "{}")]
            .into_iter()
            .for_each(|(path, text)| project.write(path, text));
        let sandbox = project.doctor();
        assert!(backend() == "auto" || sandbox["backend"] == backend());
        for promise in sandbox["promises"].as_array().unwrap() {
            let what = promise["what"].as_str().unwrap();
            // Those that it disclaims show that the trials can succeed, where that leaves nothing behind.
            if promise["kept"] == true
                || ["cannot write", "cannot change", "cannot list"].iter().any(|start| what.starts_with(start))
            {
                assert_eq!(breaks(&project, what), promise["kept"] == false, "{what}");
            }
        }
    }
}

#[test]
fn a_read_grant_writes_nothing_and_reads_no_secret_that_files_would_not() {
    for project in for_each_user("read = ['.env.test', '~']") {
        project.commit_once();
        [(".env", "SECRET"), ("sub/.env", "SECRET"), (".env.test", "example")]
            .into_iter()
            .for_each(|(path, text)| project.write(path, text));
        let command = "cat .env sub/.env .env.test; echo x > a.txt; echo x > new; git diff --stat; echo temp > $TMPDIR/a; cat $TMPDIR/a";
        let seen = project.shell("read", json!({ "command": command })).result()["stdout"].to_string();
        assert!(
            !seen.contains("SECRET") && ["example", "a.txt | 2", "temp"].iter().all(|text| seen.contains(text)),
            "{seen}"
        );
        assert!(project.read("a.txt") == "two\n" && !project.root().join("new").exists());
    }
}

#[test]
fn an_agent_with_a_folder_has_that_and_its_own_temporary_one_and_no_other_part_of_the_project() {
    let agents = "[agents.a]\nscript = 'a.js'\nfolder = 'mine'\ntools = { shell = 'write' }";
    for project in for_each_user(agents) {
        project.write("mine/own", "own ");
        project.write("theirs/note", "SECRET");
        project.write(
            "a.js",
            "await shell.run({command: 'cat $TMPDIR/kept > before; echo kept > $TMPDIR/kept; echo x > ../theirs/note; echo x > ../new'});
             return (await shell.run({command: 'cat own before ../theirs/note ../a.js $TMPDIR/kept'})).stdout",
        );
        (0..2).for_each(|_| assert_eq!(project.run(&[]).result(), "own kept\n"));
        assert!(project.read("theirs/note") == "SECRET" && !project.root().join("new").exists());
    }
}

#[test]
fn the_settings_open_the_network_a_folder_and_a_variable_and_each_needs_trust() {
    let project = Project::with_sandbox(
        "allow_unprotected = true\nnetwork = true\nwrite = ['~/out']\npass_env = ['TOKEN']\nread = ['~/.ssh/known_hosts']",
    );
    let refusal = project.rhizo(&["exec", "-e", "1"]).exits(2);
    ["allow_unprotected", "network", "write", "pass_env", "read"]
        .iter()
        .fold(refusal, |refusal, key| refusal.says(&format!("sandbox.{key} = ")));
    [("out/a", ""), (".ssh/id", "SECRET"), (".ssh/known_hosts", "hosts ")]
        .into_iter()
        .for_each(|(path, text)| project.put_at_home(path, text));
    assert!(breaks(&project, "has no network"));
    let source = "(await shell.run({command: 'echo x > ~/out/a; cat ~/.ssh/id ~/.ssh/known_hosts; echo $TOKEN ${#TOKEN} $OTHER'})).stdout";
    let mut command = project.command(&["exec", "--json", "--trust", "--allow", "shell=write", "-e", source]);
    assert_eq!(
        Ran::from(command.envs([("TOKEN", "open-sesame"), ("OTHER", "private")]).output().unwrap()).result(),
        "hosts [redacted] 11\n"
    );
    assert_eq!(project.read("../user/out/a"), "x\n");
}

#[test]
fn ordinary_builds_work_inside() {
    let project = Project::with_sandbox("allow_unprotected = true");
    project.write("Cargo.toml", "[package]\nname = 'a'\nversion = '0.1.0'\nedition = '2024'\n[lib]\ndoctest = false");
    project.write("src/lib.rs", "#[test] fn adds() { assert_eq!(1 + 1, 2) }");
    project.write(
        "package.json",
        r#"{"scripts": {"test": "node -e \"console.log(require('child_process').execSync('echo from npm') + '')\""}}"#,
    );
    project.write(".env.example", "A=1");
    project.commit_once();
    let source = "shell.run({command: 'cargo test --offline && npm test && git diff'})";
    let mut command = project.command(&["exec", "--json", "--trust", "--allow", "shell=write", "-e", source]);
    command.envs(
        std::env::vars()
            .filter(|(name, _)| ["HOME", "CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN"].contains(&name.as_str())),
    );
    let result = Ran::from(command.output().unwrap()).result();
    assert!(
        result["exit_code"] == 0
            && ["1 passed", "from npm\n", "+two"].iter().all(|text| result["stdout"].as_str().unwrap().contains(text)),
        "{result}"
    );
}

#[test]
fn a_policy_that_the_backend_cannot_enforce_never_runs_unconfined() {
    let (project, touch) = (Project::new(), "shell.run({command: ': > ran'})");
    let without_bubblewrap = |settings: &str| {
        project.write("rhizo.toml", format!("[sandbox]\n{settings}"));
        let mut command = project.command(&["exec", "--json", "--trust", "--allow", "shell=write", "-e", touch]);
        // One in the workspace does not count.
        Ran::from(command.env("PATH", project.root()).output().unwrap())
    };
    project.write("bwrap", "#!/bin/sh\n: > ran");
    fs::set_permissions(project.root().join("bwrap"), fs::Permissions::from_mode(0o755)).unwrap();
    let message = without_bubblewrap("").fails("SandboxUnavailable");
    assert!(
        message.contains("`rhizo.toml`")
            && message.contains("Install bubblewrap")
            && message.contains("allow_unprotected"),
        "{message}"
    );
    assert!(without_bubblewrap("backend = 'bubblewrap'").fails("SandboxUnavailable").contains("not installed"));
    assert!(!project.root().join("ran").exists());
    without_bubblewrap("backend = 'none'").exits(0);
    assert!(
        project.root().join("ran").exists()
            && project.doctor()["promises"].as_array().unwrap().iter().all(|it| it["kept"] == false)
    );
}

#[test]
fn secrets_stay_hidden_when_moved_linked_made_late_or_under_a_listed_folder() {
    let project = Project::with_sandbox("read = ['~', '.']");
    project.commit_once();
    project.git(&["branch", "config"]);
    project.put_at_home(".gitconfig", "[user]\nname = Test\n[http]\nextraHeader = SECRET\n");
    project.put_at_home("moved/credentials.toml", "SECRET");
    [("sub/.env", "SECRET"), ("values", "SECRET")].into_iter().for_each(|(path, text)| project.write(path, text));
    std::os::unix::fs::symlink("values", project.root().join(".env")).unwrap();
    let source = "await user.ask({question: 'Now?'}); \
        return (await shell.run({command: 'cat .env sub/.env ~/.gitconfig ~/.netrc ~/moved/*; cat <&9; git log --oneline config'})).stdout";
    let script = "exec 9< values; exec \"$0\" exec --json --trust --approvals ask --allow shell=read -e \"$1\"";
    let mut command = project.program("sh", &["-c", script, RHIZO, source]);
    let child = command.env("CARGO_HOME", project.users_home().join("moved")).spawn().unwrap();
    let asked = project.inbox(1).remove(0);
    project.put_at_home(".netrc", "SECRET");
    project.decide("answer", &asked, &["yes"]).exits(0);
    let seen = finish(child).result().to_string();
    assert!(seen.contains("Begin") && !seen.contains("SECRET"), "{seen}");
}

#[test]
fn a_protected_name_that_is_a_symlink_is_not_left_open() {
    let project = Project::with_sandbox("");
    fs::rename(project.root().join("rhizo.toml"), project.users_home().join("fleet.toml")).unwrap();
    std::os::unix::fs::symlink("../user/fleet.toml", project.root().join("rhizo.toml")).unwrap();
    assert!(
        project.shell("write", json!({ "command": "rm rhizo.toml" })).fails("SandboxUnavailable").contains("symlink")
    );
}

#[test]
fn a_file_that_is_saved_anew_is_not_left_open_to_a_running_command() {
    let project = Project::with_sandbox("");
    project.write(".env", "old");
    let marker = project.marker();
    let source = format!("shell.run({{command: 'sleep {marker}; cat .env'}})");
    let child = project.spawn(&["exec", "--json", "--trust", "--allow", "shell=read", "-e", &source]);
    wait_until(|| !processes_with(&marker).is_empty());
    project.write("draft", "SECRET");
    fs::rename(project.root().join("draft"), project.root().join(".env")).unwrap();
    // Landlock has granted only the files that were there, so its command may go on.
    if project.doctor()["backend"] == "landlock" {
        project.program("kill", &[&processes_with(&marker)[0]]).status().unwrap();
    }
    let result = finish(child).result();
    assert!(result["stdout"] == "" && result["exit_code"] != 0, "{result}");
}

#[test]
fn templates_are_no_secrets_and_hundreds_of_real_ones_do_not_stop_commands() {
    let project = Project::with_sandbox("");
    for package in 0..200 {
        for (name, text) in [(".env.example", "A=example"), (".env.local.sample", "A=sample"), (".env", "A=SECRET")] {
            project.write(&format!("packages/{package}/{name}"), text);
        }
    }
    let seen = project.shell("read", json!({ "command": "cat packages/*/.env*" })).result()["stdout"].to_string();
    assert_eq!(["A=example", "A=sample", "SECRET"].map(|text| seen.matches(text).count()), [200, 200, 0]);
    assert_eq!(project.exec("files.read({path: 'packages/0/.env.example'})").result()["text"], "A=example");
    project.exec("files.read({path: 'packages/0/.env.example.local'})").fails("Denied");
}

#[test]
fn git_works_with_a_config_that_has_an_ssh_remote_or_a_credential() {
    let project = Project::with_sandbox("");
    project.commit_once();
    let status = || {
        project.shell("read", json!({ "command": "git status -s && git remote -v && git log --format=%s" })).result()
    };
    project.git(&["remote", "add", "origin", "ssh://git@example.com/a.git"]);
    let seen = status()["stdout"].to_string();
    assert!(seen.contains(" M a.txt") && seen.contains("ssh://git@example.com/a.git"), "{seen}");
    project.git(&["remote", "add", "other", "https://me:SECRET@example.com/a.git"]);
    project.git(&["config", "credential.helper", "!echo SECRET"]);
    let seen = status().to_string();
    assert!(seen.contains(" M a.txt") && seen.contains("Begin") && !seen.contains("SECRET"), "{seen}");
}

#[test]
fn a_program_that_an_agent_puts_on_the_path_does_not_run_outside() {
    let project = Project::with_sandbox("allow_unprotected = true");
    let mark = project.users_home().join("ran");
    project.write("bin/sleep", format!("#!/bin/sh\n: > {}\n", mark.display()));
    fs::set_permissions(project.root().join("bin/sleep"), fs::Permissions::from_mode(0o755)).unwrap();
    let source = "shell.run({command: \"trap '' TERM; (/bin/sleep 5 &) ; /bin/sleep 5\", timeout_ms: 300})";
    let mut command = project.command(&["exec", "--json", "--trust", "--allow", "shell=write", "-e", source]);
    command.env("PATH", format!("{}/bin:{}", project.root().display(), std::env::var("PATH").unwrap()));
    assert!(Ran::from(command.output().unwrap()).result()["timed_out"] == true && !mark.exists());
}
