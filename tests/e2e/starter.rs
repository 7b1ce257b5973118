//! The team that `init` writes, from `init` to `merge`, on small projects and with a scripted model.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    process::Command,
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use crate::support::{
    Project, Ran, kill,
    model_server::{ModelServer, SILENCE, answer, calls},
    shell::backend,
    wait_until,
};

/// A project whose module has one function, and whose tests need a package.
#[derive(Clone, Copy)]
struct Language {
    files: &'static [(&'static str, &'static str)],
    module: &'static str,
    /// The line of a function that gives its own name, with `NAME` for that.
    function: &'static str,
    /// The path and the text of its test.
    test: (&'static str, &'static str),
    test_command: &'static str,
}

const NODE: Language = Language {
    files: &[
        (".gitignore", "node_modules\n"),
        (
            "package.json",
            r#"{"name": "words", "scripts": {"test": "node --test"}, "devDependencies": {"same": "file:vendor/same"}}"#,
        ),
        ("vendor/same/package.json", r#"{"name": "same", "version": "1.0.0"}"#),
        ("vendor/same/index.js", "module.exports = require('assert').strictEqual;\n"),
    ],
    module: "index.js",
    function: "exports.NAME = () => 'NAME';\n",
    test: ("test/NAME.js", "require('same')(require('..').NAME(), 'NAME');\n"),
    test_command: "npm test",
};

const PYTHON: Language = Language {
    files: &[
        (".gitignore", "__pycache__\n"),
        ("pyproject.toml", "[project]\nname = 'words'\nversion = '1'\noptional-dependencies.test = ['six']\n"),
    ],
    module: "src/words/__init__.py",
    function: "def NAME(): return 'NAME'\n",
    test: ("tests/test_NAME.py", "import six, words\ndef test_NAME(): assert words.NAME() == six.u('NAME')\n"),
    test_command: "python -m pytest",
};

impl Language {
    fn project(self) -> Project {
        let project = Project::new();
        for (path, text) in self.files {
            project.write(path, text);
        }
        project.write(self.module, self.function.replace("NAME", "first"));
        project.write(&self.test.0.replace("NAME", "first"), self.test.1.replace("NAME", "first"));
        project.write("README.md", "# Words\n");
        project.git(&["init", "-q"]);
        project.commit_all("Begin");
        // Landlock needs this consent. It is the user's own, so the project's file stays as `init` writes it.
        let sandbox = format!("[sandbox]\nbackend = '{}'\nallow_unprotected = true", backend());
        project.write("../user/rhizo/config.toml", sandbox);
        project
    }

    fn adding(self, name: &str) -> (&'static str, Value) {
        let first = self.function.replace("NAME", "first");
        let new = first.clone() + &self.function.replace("NAME", name);
        ("files_edit", json!({ "path": self.module, "old": first, "new": new }))
    }

    fn testing(self, name: &str) -> (&'static str, Value) {
        ("files_write", json!({ "path": self.test.0.replace("NAME", name), "text": self.test.1.replace("NAME", name) }))
    }

    /// The model's next response, from nothing but the request.
    fn respond(self, turn: &Turn) -> String {
        let run = |command: String| ("shell_run", json!({ "command": command }));
        let tests_and = |then: &str| run(format!("{} && {then}", self.test_command));
        let to = |agent: &str, input: &str| json!({ "to": agent, "input": input });
        let delegate = |mut input: Value, key: &str, task: &str| {
            input[key] = task.into();
            ("mesh_delegate", input)
        };
        let replied = |place: usize| after(&turn.results[place], "to task ", ',');
        match (turn.agent.as_str(), turn.task.as_str(), turn.number) {
            ("lead", _, 0) => {
                calls(&["Add left", "Add right", "Write the README"].map(|input| ("mesh_delegate", to("coder", input))))
            }
            ("lead", _, 1) => {
                calls(&[0, 1].map(|place| delegate(to("reviewer", "Is it tested?"), "workspace", &replied(place))))
            }
            ("lead", _, 2) => {
                let faulted = turn.results[3..].iter().position(|review| review.contains("CHANGES NEEDED")).unwrap();
                calls(&[delegate(to("coder", "The reviewer misses a test"), "continue", &replied(faulted))])
            }
            ("lead", _, 3) => calls(&[("mesh_merge", json!({ "tasks": ([0, 1, 2].map(replied)) }))]),
            ("lead", _, 4) => {
                calls(&[delegate(to("coder", "Only look"), "workspace", &after(&turn.results[6], "workspace \"", '"'))])
            }
            ("lead", _, 5) if turn.results[7].contains("will not land: its merge still has conflicts") => {
                calls(&[delegate(to("coder", "Settle"), "workspace", &after(&turn.results[6], "workspace \"", '"'))])
            }
            ("reviewer", _, 0) => {
                calls(&[run(format!("git diff {} --name-only", after(&turn.system, "`git diff ", '`')))])
            }
            ("reviewer", ..) => answer(if turn.results[0].contains("test") { "APPROVED" } else { "CHANGES NEEDED" }),
            ("coder", "Add left", 0) => calls(&[
                self.adding("left"),
                self.testing("left"),
                tests_and("git add -A && git commit -qm 'Add left, with a test'"),
            ]),
            ("coder", "Add right", 0) => calls(&[self.adding("right"), tests_and("git commit -qam 'Add right'")]),
            ("coder", "The reviewer misses a test", 0) => calls(&[self.testing("right"), tests_and("true")]),
            ("coder", "Write the README", 0) => calls(&[
                ("files_write", json!({ "path": "README.md", "text": "# Left and right\n" })),
                tests_and("true"),
            ]),
            ("coder", "Settle", 0) => calls(&[run(format!(
                "sed -i '/^[<=>]\\{{7\\}}/d' {}",
                after(&turn.system, "conflicts in: ", ' ').trim_end_matches('.')
            ))]),
            ("coder", "Settle", 1) => calls(&[tests_and("git commit -qa --no-edit")]),
            _ => answer("Done"),
        }
    }
}

/// The text after `start`, up to `end`.
pub(crate) fn after(text: &str, start: &str, end: char) -> String {
    text.split_once(start).unwrap_or_else(|| panic!("no {start:?} in {text}")).1.split(end).next().unwrap().into()
}

/// Where a request stands in its latest task.
pub(crate) struct Turn {
    system: String,
    pub(crate) agent: String,
    task: String,
    pub(crate) number: usize,
    pub(crate) results: Vec<String>,
}

impl Turn {
    pub(crate) fn of(request: &Value) -> Self {
        let messages = request["messages"].as_array().unwrap();
        let text = |message: &Value| message["content"].as_str().unwrap_or_default().to_owned();
        let start = messages.iter().rposition(|message| text(message).starts_with("Task from ")).unwrap();
        let with_role = |role: &'static str| messages[start..].iter().filter(move |message| message["role"] == role);
        Self {
            system: text(&messages[0]),
            agent: after(&text(&messages[0]), "agent `", '`'),
            task: text(&messages[start]).lines().nth(1).unwrap().into(),
            number: with_role("assistant").count(),
            results: with_role("tool").map(text).collect(),
        }
    }
}

/// A server that `init` finds.
pub(crate) fn local_model(respond: impl Fn(Turn) -> String + Send + 'static) -> ModelServer {
    let listing = format!("HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{}", json!({ "data": [{ "id": "scripted" }] }));
    ModelServer::with(move |request| if request.is_null() { listing.clone() } else { respond(Turn::of(request)) })
}

/// It leaves unanswered the first request for each of `silent`, a task and its turn.
fn model_for(language: Language, silent: Arc<Mutex<Vec<(&'static str, usize)>>>) -> ModelServer {
    local_model(move |turn| {
        let mut silent = silent.lock().unwrap();
        match silent.first() {
            Some(first) if *first == (turn.task.as_str(), turn.number) => {
                silent.remove(0);
                SILENCE.into()
            }
            _ => language.respond(&turn),
        }
    })
}

fn finished(command: &mut Command) -> Ran {
    command.output().unwrap().into()
}

impl Project {
    /// Runs `init` with a PATH on which it finds no coding agent of this machine's.
    fn init(&self, server: &ModelServer) -> Ran {
        let bin = self.users_home().join("bin");
        fs::create_dir_all(&bin).unwrap();
        for folder in std::env::split_paths(&std::env::var_os("PATH").unwrap()) {
            for name in ["bwrap", "git", "npm", "python3"].into_iter().filter(|name| folder.join(name).is_file()) {
                // The first of each name stands.
                let _ = symlink(folder.join(name), bin.join(name));
            }
        }
        finished(
            self.command(&["init"]).env("PATH", bin).env("RHIZO_LOCAL_SERVERS", server.url.trim_end_matches("/v1")),
        )
        .exits(0)
    }
}

/// Three changes, of which two conflict and one is sent back, with a kill after a coder's commit and one in the merge.
fn do_the_job(language: Language, variables: &[(&str, String)]) {
    let silent = Arc::new(Mutex::new(vec![("Add right", 1), ("Settle", 1)]));
    let server = model_for(language, silent.clone());
    let project = language.project();
    let rhizo = |args: &[&str]| {
        let mut command = project.command(args);
        command.envs(variables.iter().cloned());
        command
    };
    let told = project.init(&server);
    assert!(
        told.stdout.contains(&format!("--check '{}'", language.test_command)) && told.stderr.is_empty(),
        "{}",
        told.stderr
    );

    let job = ["run", "--id", "job", "Add left and right, and write the README"];
    for left in [1, 0] {
        let child = rhizo(&job).spawn().unwrap();
        wait_until(|| silent.lock().unwrap().len() == left);
        kill(child);
    }
    let ran = finished(&mut rhizo(&job)).exits(0).says("Cost: about $0.00 (").says("To land it: rhizo merge ");
    assert!(ran.stdout == "Done\n" && !ran.stderr.contains("warning"), "{}", ran.stderr);

    let requests: Vec<Value> = server.requests().into_iter().filter(|request| !request.is_null()).collect();
    let coders: Vec<Turn> =
        requests.iter().map(Turn::of).filter(|turn| turn.agent == "coder" && turn.number > 0).collect();
    // A command that the kill cut off says so, and its coder's files are still committed.
    let went_well = |result: &String| result.ends_with("[exit code 0]") || result.contains("OutcomeUnknown");
    assert!(
        coders.iter().all(|turn| went_well(turn.results.last().unwrap())),
        "{:?}",
        coders.iter().map(|turn| &turn.results).collect::<Vec<_>>()
    );
    let tools = requests.iter().find(|request| Turn::of(request).agent == "coder").unwrap()["tools"].to_string();
    assert!(tools.len() <= 9000, "{}", tools.len());
    assert_eq!(project.count_events("approval_asked"), 0);
    assert_eq!(project.git(&["status", "--porcelain"]), "?? rhizo.toml\n");

    finished(&mut rhizo(&["merge", "job", "--check", language.test_command])).exits(0);
    let module = project.read(language.module);
    assert!(
        ["first", "left", "right"]
            .iter()
            .all(|name| module.matches(&language.function.replace("NAME", name)).count() == 1)
    );
    assert_eq!(project.read("README.md"), "# Left and right\n");
    let right_test = language.test.0.replace("NAME", "right");
    let subjects = project.git(&["log", "--format=%s"]);
    assert!(subjects.contains("\nAdd right\n") && subjects.contains(&format!("\nAdd {right_test}\n")), "{subjects}");
    assert_eq!(
        project.git(&["ls-files"]).lines().count(),
        language.files.len() + 5,
        "nothing of the setup is committed"
    );
    assert!(project.git(&["branch", "--no-merged"]).is_empty() && project.report(&["gc"])["kept"] == json!([]));
    project.rhizo(&["audit", "verify"]).exits(0);

    let asked = server.requests().len();
    project.record_job();
    // Where the kills struck differs from run to run, and so do the recording and the share of seeds that complete.
    // Recording it has played it to its end without faults.
    let sweep = project.report(&["sim", "tests/job/scenario.toml", "--seeds", "40"]);
    assert!(sweep["failures"] == json!([]) && sweep["not_covered"].as_u64() < Some(40), "{sweep}");
    assert!(sweep["effects"]["files.edit"].as_u64() > Some(0) && server.requests().len() == asked, "{sweep}");
}

#[test]
fn the_team_is_simulated_as_init_writes_it_with_stand_ins() {
    let server = model_for(NODE, Arc::default());
    let project = NODE.project();
    project.init(&server);
    let asked = server.requests().len();
    let summary = project.rhizo(&["sim", "rhizo.toml"]).exits(0).stdout;
    let stand_ins =
        "`shell.run`, the model of `coder`, the model of `lead`, the model of `reviewer`, the person, the task";
    assert!(
        summary.contains(&format!("Stand-ins: {stand_ins}\n")) && summary.contains("effect files.write"),
        "{summary}"
    );
    assert!(server.requests().len() == asked && project.git(&["status", "--porcelain"]) == "?? rhizo.toml\n");
}

#[test]
fn the_team_lands_three_changes_to_an_npm_package_across_two_kills() {
    do_the_job(NODE, &[]);
}

#[test]
#[ignore = "needs Python, and the wheels that tests/outside/run downloads"]
fn outside_the_team_lands_three_changes_to_a_python_package_across_two_kills() {
    do_the_job(
        PYTHON,
        &[("PIP_NO_INDEX", "1".into()), ("PIP_FIND_LINKS", std::env::var("RHIZO_TEST_WHEELS").unwrap())],
    );
}

#[test]
#[ignore = "needs pnpm, yarn and uv"]
fn outside_the_setup_for_each_package_manager_lets_a_coder_and_a_check_run_the_tests() {
    let wheels = std::env::var("RHIZO_TEST_WHEELS").unwrap();
    let server = model_for(NODE, Arc::default());
    for (language, locking, test_command) in [
        (NODE, "pnpm install --lockfile-only", "pnpm test"),
        (NODE, "yarn install", "yarn test"),
        (PYTHON, "uv add --dev pytest", "uv run pytest"),
    ] {
        let project = language.project();
        if locking.starts_with("uv") {
            let uv = format!(
                "[build-system]\nrequires = ['setuptools']\n[tool.uv]\nenvironments = [\"sys_platform == 'linux'\"]\nno-index = true\nfind-links = [{wheels:?}]\n"
            );
            project.write("pyproject.toml", project.read("pyproject.toml") + &uv);
        }
        finished(&mut project.program("sh", &["-c", locking])).exits(0);
        project.commit_all("Lock");
        let told = project.init(&server).stdout;
        assert!(told.contains(&format!("by: {} ", locking.split(' ').next().unwrap())), "{told}");
        let source =
            format!("await files.write({{path: 'new', text: ''}}); return shell.run({{command: '{test_command}'}})");
        project.write("coder.js", source);
        let written = project.read("rhizo.toml");
        let setup = written.lines().find(|line| line.starts_with("setup = ")).unwrap();
        let tools = "tools = { files = 'write', shell = 'write' }";
        project.write(
            "rhizo.toml",
            format!("[agents.coder]\nscript = 'coder.js'\nworkspace = 'worktree'\n{tools}\n{setup}"),
        );
        let result = project.run(&["--to", "coder", "--id", "k"]).result();
        assert_eq!(result["exit_code"], 0, "{result}");
        project.merge(&["k", "--check", test_command]).exits(0);
        assert_eq!(project.git(&["diff", "--name-only", "HEAD^"]), "new\n");
    }
}

#[test]
fn doctor_warns_of_a_coder_that_would_lack_its_dependencies_or_its_repository() {
    let project = NODE.project();
    project.init(&model_for(NODE, Arc::default()));
    let warnings = || project.report(&["doctor"])["warnings"].to_string();
    assert_eq!(warnings(), "[]");
    project.write("rhizo.toml", project.read("rhizo.toml").replace("\nsetup =", "\n# setup ="));
    assert!(
        warnings().contains(r#"under [agents.coder]: setup = \"npm install --no-package-lock\""#),
        "{}",
        warnings()
    );
    project.write("package.json", "{\"name\": \"words\",}");
    assert!(warnings().contains("package.json is not valid, so check the `setup` once it is: trailing comma"));
    fs::remove_dir_all(project.root().join(".git")).unwrap();
    assert!(warnings().contains("needs a git repository with a commit"));
    project.git(&["init", "-q", "-b", "main"]);
    assert!(warnings().contains("commit your files first"));
    project.write(".git/refs/heads/main", "damaged");
    assert!(warnings().contains("branch appears to be broken"), "{}", warnings());
}

#[test]
fn a_bubblewrap_that_may_not_make_a_namespace_is_named_with_its_reason_and_the_remedy() {
    let project = NODE.project();
    fs::remove_file(project.home().join("config.toml")).unwrap();
    project.write("../user/bin/bwrap", "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1\n");
    fs::set_permissions(project.users_home().join("bin/bwrap"), fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}/bin:{}", project.users_home().display(), std::env::var("PATH").unwrap());
    let is_explained = |text: &str| {
        ["setting up uid map: Permission denied", "bwrap-userns-restrict"].iter().all(|part| text.contains(part))
            && !text.contains("Install bubblewrap")
    };

    let init = project.init(&model_for(NODE, Arc::default()));
    let doctor = finished(project.command(&["doctor"]).env("PATH", &path)).exits(1);
    let command =
        finished(project.command(&["exec", "--as", "coder", "-e", "shell.run({command: 'true'})"]).env("PATH", &path));
    for text in [&init.stderr, &doctor.stdout, &command.stderr] {
        assert!(is_explained(text), "{text}");
    }
}
