//! Projects that run commands: under the backend that `RHIZO_TEST_BACKEND` names, and as each user that the tests can be.

use std::{
    fs::{self, File},
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::Command,
    sync::LazyLock,
};

use serde_json::{Value, json};

use super::{Project, RHIZO, Ran};

const NOBODY: u32 = 65534;

pub(crate) fn backend() -> String {
    std::env::var("RHIZO_TEST_BACKEND").unwrap_or_else(|_| "auto".into())
}

/// One project as the tests' own user and, if that is root, one as an ordinary user. `settings` go on from `[sandbox]`.
pub(crate) fn for_each_user(settings: &str) -> Vec<Project> {
    let mut projects = vec![Project::with_sandbox(settings)];
    if rustix::process::geteuid().is_root() {
        let project = Project::with_sandbox(settings);
        projects[0].rhizo(&["exec", "--no-project-config", "-e", "1"]).exits(0);
        let (cache, shared) = (project.home().join("cache"), fs::read_link(project.home().join("cache")).unwrap());
        fs::remove_file(&cache).unwrap();
        assert!(Command::new("cp").arg("-r").args([shared, cache]).status().unwrap().success());
        projects.push(Project { user: Some(NOBODY), ..project });
    }
    projects
}

/// The pids of the processes whose command line holds this word.
pub(crate) fn processes_with(word: &str) -> Vec<String> {
    let holds = |pid: &String| {
        fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|line| line.split(|byte| *byte == 0).any(|it| it == word.as_bytes()))
    };
    fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .filter(holds)
        .collect()
}

impl Project {
    pub(crate) fn with_sandbox(settings: &str) -> Self {
        let project = Self::new();
        project.write("rhizo.toml", format!("[sandbox]\nbackend = '{}'\n{settings}\n", backend()));
        project
    }

    /// What `rhizo doctor` says of the sandbox.
    pub(crate) fn doctor(&self) -> Value {
        self.rhizo(&["doctor", "--json"]).exits(0).json()["sandbox"].take()
    }

    /// Another user may be unable to reach the target folder.
    pub(super) fn binary(&self) -> String {
        static OPEN: LazyLock<File> = LazyLock::new(|| File::open(RHIZO).unwrap());
        self.user.map_or(RHIZO.into(), |_| format!("/proc/self/fd/{}", OPEN.as_raw_fd()))
    }

    pub(super) fn become_user(&self, command: &mut Command) {
        if let Some(user) = self.user {
            let owner = format!("{user}:{user}");
            Command::new("chown").args(["-hRf", &owner]).arg(self.scratch.path()).status().unwrap();
            command.uid(user).gid(user);
        }
    }

    /// A length of time for `sleep`, by which this project's processes can be told from all others.
    pub(crate) fn marker(&self) -> String {
        format!(
            "300.{}",
            self.root()
                .to_string_lossy()
                .bytes()
                .fold(0_u64, |hash, byte| hash.wrapping_mul(131).wrapping_add(byte.into()))
        )
    }

    pub(crate) fn shell(&self, grant: &str, input: Value) -> Ran {
        self.exec_granted(&format!("shell={grant}"), &format!("shell.run({input})"))
    }

    /// The result of shell text under a write grant.
    pub(crate) fn sh(&self, command: &str) -> Value {
        self.shell("write", json!({ "command": command })).result()
    }

    #[track_caller]
    pub(crate) fn git(&self, args: &[&str]) -> String {
        fs::write(self.users_home().join(".gitconfig"), "[user]\nname = Test\nemail = test@example.com\n").unwrap();
        Ran::from(self.program("git", args).output().unwrap()).exits(0).stdout
    }

    /// Makes it a repository in which `a.txt` has changed since the one commit.
    pub(crate) fn commit_once(&self) {
        self.write("a.txt", "one\n");
        [&["init", "-q"][..], &["add", "."], &["commit", "-qm", "Begin"]]
            .into_iter()
            .for_each(|args| drop(self.git(args)));
        self.write("a.txt", "two\n");
    }
}

impl Project {
    /// Whether `rhizo doctor` makes the promise that starts so. Without user namespaces, Landlock makes fewer.
    pub(crate) fn promises(&self, start: &str) -> bool {
        let promises = self.doctor()["promises"].take();
        let promise = promises.as_array().unwrap().iter().find(|it| it["what"].as_str().unwrap().starts_with(start));
        promise.unwrap()["kept"] == true
    }

    /// Starts a Node server in the background, waits until it prints, and returns all that a Node client prints.
    pub(crate) fn between_commands(&self, server: &str, client: &str) -> String {
        let source = format!(
            "const server = await shell.run({{argv: ['node', '-e', {}], background: true}});
             for (let now; now = await shell.poll(server), now.running && !now.stdout; ) await sleep(20);
             const {{stdout, stderr}} = await shell.run({{argv: ['node', '-e', {}]}});
             return stdout + stderr",
            json!(server),
            json!(client)
        );
        self.exec_granted("shell=write", &source).result().as_str().unwrap().into()
    }

    pub(crate) fn commit_all(&self, message: &str) {
        self.git(&["add", "-A"]);
        self.git(&["commit", "-qm", message]);
    }
}
