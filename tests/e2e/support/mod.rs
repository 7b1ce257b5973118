//! A scratch project with a home of its own, and the binary run inside it.

pub(crate) mod api;
pub(crate) mod broker;
pub(crate) mod embedded;
pub(crate) mod mcp;
pub(crate) mod model_server;
pub(crate) mod provider;
pub(crate) mod provider_rules;
pub(crate) mod service;
pub(crate) mod shell;
pub(crate) mod terminal;
pub(crate) mod worktrees;

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    time::{Duration, Instant},
};

use serde_json::Value;
use tempfile::TempDir;

pub(crate) const RHIZO: &str = env!("CARGO_BIN_EXE_rhizo");

pub(crate) struct Project {
    scratch: TempDir,
    /// Whom its programs run as, if not as the tests do.
    user: Option<u32>,
}

pub(crate) struct Ran {
    pub(crate) status: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code().unwrap_or(-1), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Ran {
    #[track_caller]
    pub(crate) fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "\nstdout: {:.2000}\nstderr: {:.2000}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "expected {text:?} in: {:.2000}", self.stderr);
        self
    }

    #[track_caller]
    pub(crate) fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "expected {text:?} in: {:.2000}", self.stdout);
        self
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}: {:.2000}{:.2000}", self.stdout, self.stderr))
    }

    /// The result of a task that must have completed.
    #[track_caller]
    pub(crate) fn result(self) -> Value {
        self.exits(0).json()["result"].take()
    }

    /// The message of a task that must have failed with this code.
    #[track_caller]
    pub(crate) fn fails(self, code: &str) -> String {
        assert_eq!(self.json()["error"]["code"], code, "{:.2000}", self.stdout);
        assert_ne!(self.status, 0);
        self.json()["error"]["message"].as_str().unwrap().to_owned()
    }
}

impl Project {
    pub(crate) fn new() -> Self {
        let project = Self { scratch: TempDir::new().unwrap(), user: None };
        // All tests share one compiled engine.
        let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("engine");
        for folder in [&project.root(), &project.home(), &cache] {
            fs::create_dir_all(folder).unwrap();
        }
        std::os::unix::fs::symlink(cache, project.home().join("cache")).unwrap();
        project
    }

    /// A fleet of script agents: each a name, further settings and a source.
    pub(crate) fn of_scripts(preamble: &str, agents: &[(&str, &str, &str)]) -> Self {
        let project = Self::new();
        let mut fleet = format!("{preamble}\n");
        for (name, settings, source) in agents {
            fleet += &format!("[agents.{name}]\nscript = \"{name}.js\"\n{settings}\n");
            project.write(&format!("{name}.js"), source);
        }
        project.write("rhizo.toml", fleet);
        project
    }

    pub(crate) fn root(&self) -> PathBuf {
        self.scratch.path().canonicalize().unwrap().join("project")
    }

    pub(crate) fn home(&self) -> PathBuf {
        self.users_home().join("rhizo")
    }

    pub(crate) fn users_home(&self) -> PathBuf {
        self.root().with_file_name("user")
    }

    pub(crate) fn has_state(&self) -> bool {
        self.home().join("projects").exists()
    }

    pub(crate) fn state(&self) -> PathBuf {
        fs::read_dir(self.home().join("projects")).unwrap().next().unwrap().unwrap().path()
    }

    pub(crate) fn ledger(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.state().join("ledger.db")).unwrap()
    }

    pub(crate) fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.root().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub(crate) fn read(&self, path: &str) -> String {
        fs::read_to_string(self.root().join(path)).unwrap()
    }

    /// Any program, run in the project with none of the user's settings.
    pub(crate) fn program(&self, program: &str, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(args).current_dir(self.root()).env_clear().env("RHIZO_HOME", self.home());
        command
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", self.users_home())
            .env("RHIZO_LOCAL_SERVERS", "");
        self.become_user(&mut command);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) fn command(&self, args: &[&str]) -> Command {
        self.program(&self.binary(), args)
    }

    pub(crate) fn rhizo(&self, args: &[&str]) -> Ran {
        self.command(args).output().unwrap().into()
    }

    pub(crate) fn spawn(&self, args: &[&str]) -> Child {
        self.command(args).spawn().unwrap()
    }

    /// `run --json --trust`, and more.
    pub(crate) fn run(&self, args: &[&str]) -> Ran {
        self.rhizo(&[&["run", "--json", "--trust"], args].concat())
    }

    pub(crate) fn exec(&self, code: &str) -> Ran {
        self.rhizo(&["exec", "--json", "--trust", "-e", code])
    }

    /// The tasks and notes of the latest run.
    pub(crate) fn tasks(&self) -> Vec<Value> {
        self.rhizo(&["trace", "--json"]).exits(0).json()["tasks"].as_array().unwrap().clone()
    }

    /// How many events of this kind are committed. Zero while there is no ledger yet.
    pub(crate) fn count_events(&self, kind: &str) -> u32 {
        if !self.has_state() || fs::read_dir(self.home().join("projects")).unwrap().next().is_none() {
            return 0;
        }
        let ledger = rusqlite::Connection::open_with_flags(
            self.state().join("ledger.db"),
            rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY,
        );
        let count = ledger.and_then(|ledger| {
            ledger.query_row("SELECT count(*) FROM events WHERE kind ->> 'event' = ?", [kind], |row| row.get(0))
        });
        count.unwrap_or(0)
    }
}

/// Polls until `done`. The limit only keeps a broken build from hanging.
#[track_caller]
pub(crate) fn wait_until(mut done: impl FnMut() -> bool) {
    let began = Instant::now();
    while !done() {
        assert!(began.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Whether this process is running, and is more than a zombie.
pub(crate) fn is_running(pid: &Value) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub(crate) fn kill(mut child: Child) {
    child.kill().unwrap();
    child.wait().unwrap();
}
