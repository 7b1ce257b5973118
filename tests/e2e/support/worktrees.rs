//! A repository whose agents work in worktrees, and each run their task as a script.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::{Project, Ran, shell::backend};

const EVAL: &str = "return await (async () => {}).constructor(task.input)()";

/// `settings` go on from the coder's table.
pub(crate) fn repository(settings: &str) -> Project {
    let coder =
        format!("workspace = 'worktree'\nconcurrency = 8\ntools = {{ files = 'write', shell = 'write' }}\n{settings}");
    let agents = [
        ("coder", coder.as_str(), EVAL),
        ("reviewer", "tools.shell = 'read'", EVAL),
        ("drafter", "workspace = 'fresh'\ntools.files = 'write'", EVAL),
    ];
    let project =
        Project::of_scripts(&format!("[sandbox]\nbackend = '{}'\nallow_unprotected = true", backend()), &agents);
    project.write(".gitignore", "ignored\n.env\n");
    project.commit_once();
    project.git(&["checkout", "-q", "a.txt"]);
    project.git(&["branch", "-M", "main"]);
    project
}

pub(crate) fn writing(path: &str, text: &str) -> String {
    format!("await files.write({})", json!({ "path": path, "text": text }))
}

/// A script that runs shell text, fails if that does, and returns what it has printed.
pub(crate) fn running(command: &str) -> String {
    format!(
        "const ran = await shell.run({}); if (ran.exit_code) throw new Error(ran.stdout + ran.stderr); return ran.stdout",
        json!({ "command": format!("set -e; {command}") })
    )
}

impl Project {
    /// The report of a task for the coder.
    pub(crate) fn code(&self, key: &str, source: &str) -> Value {
        self.run(&["--id", key, source]).json()
    }

    /// Has an agent run a script in the workspace of an earlier task.
    pub(crate) fn work_in(&self, workspace: &Value, agent: &str, source: &str) -> Ran {
        self.exec(&format!("mesh.delegate({})", json!({ "to": agent, "input": source, "workspace": workspace })))
    }

    pub(crate) fn folder_of(&self, key: &str) -> PathBuf {
        self.rhizo(&["diff", "--json", key]).json()["folder"].as_str().unwrap().into()
    }

    pub(crate) fn branches(&self) -> Vec<String> {
        self.git(&["branch", "--list", "rhizo/*", "--format=%(refname:short)"]).lines().map(String::from).collect()
    }

    pub(crate) fn merge(&self, args: &[&str]) -> Ran {
        self.rhizo(&[&["merge", "--json", "--trust"], args].concat())
    }

    /// The subjects of a branch's commits that `main` lacks, the newest first.
    pub(crate) fn subjects(&self, branch: &Value) -> Vec<String> {
        let range = format!("main..{}", branch.as_str().unwrap());
        self.git(&["log", "--format=%s", &range]).lines().map(String::from).collect()
    }
}
