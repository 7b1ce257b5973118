//! What Linux can show of macOS: no /proc, and a state folder whose path is long and has a space.

use std::process::Command;

use serde_json::json;

use crate::support::{Project, RHIZO, Ran, service::Lasting, shell::processes_with, wait_until};

impl Project {
    fn without_proc(&self, args: &[&str]) -> Command {
        let home = self.users_home().join("Application Support").join("long".repeat(30));
        std::fs::create_dir_all(&home).unwrap();
        let _ = std::os::unix::fs::symlink(self.home().join("cache"), home.join("cache"));
        let hidden = ["--die-with-parent", "--dev-bind", "/", "/", "--tmpfs", "/proc", RHIZO];
        let mut command = self.program("bwrap", &[&hidden, args].concat());
        command.env("RHIZO_HOME", home);
        command
    }
}

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn a_service_takes_a_coders_task_and_ends_what_that_leaves_running_outside_linux() {
    let script = "await files.write({path: 'b.txt', text: 'new'});
                  return (await shell.run({command: 'sleep 6023 > /dev/null 2>&1 & cat b.txt'})).stdout";
    let coder = "workspace = 'worktree'\ntools = { files = 'write', shell = 'write' }";
    let project = Project::of_scripts("[sandbox]\nbackend = 'none'", &[("coder", coder, script)]);
    project.commit_once();
    let rhizo = |args: &[&str]| Ran::from(project.without_proc(args).output().unwrap());
    let _service = Lasting(project.without_proc(&["up", "--trust"]).spawn().unwrap());
    wait_until(|| rhizo(&["ps", "--json"]).json()["running"]["role"] == "service");
    assert_eq!(rhizo(&["run", "--json", "--id", "fix"]).result(), json!("new"));
    wait_until(|| processes_with("6023").is_empty());
    rhizo(&["diff", "fix"]).exits(0).prints("+new");
    rhizo(&["down"]).exits(0);
}

#[test]
fn seatbelt_runs_no_command_unless_it_has_proved_itself() {
    let project = Project::of_scripts(
        "[sandbox]\nbackend = 'seatbelt'",
        &[("a", "tools.shell = 'write'", "shell.run({command: 'touch ran'})")],
    );
    let refusal = project.run(&[]).fails("SandboxUnavailable");
    assert!(refusal.contains("Seatbelt, which needs macOS") && !project.root().join("ran").exists(), "{refusal}");
}
