//! The binary on a real pseudo-terminal.

use std::{
    fs::File,
    io::{Read, Write},
    process::Child,
};

use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};

use crate::support::{
    Project,
    model_server::{ModelServer, failure},
};

struct Terminal {
    child: Child,
    keyboard: File,
    screen: Vec<u8>,
}

impl Terminal {
    fn run(project: &Project, args: &[&str]) -> Self {
        let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        let name = ptsname(&master, Vec::new()).unwrap().into_string().unwrap();
        let end = || File::options().read(true).write(true).open(&name).unwrap();
        let child = project
            .command(args)
            .env("TERM", "xterm")
            .env("NO_COLOR", "1")
            .stdin(end())
            .stdout(end())
            .stderr(end())
            .spawn();
        Self { child: child.unwrap(), keyboard: master.into(), screen: Vec::new() }
    }

    /// Reads until `text` has been written. Returns false if the program ended first.
    fn shows(&mut self, text: &str) -> bool {
        let mut buffer = [0; 4096];
        while !String::from_utf8_lossy(&self.screen).contains(text) {
            let Ok(length @ 1..) = self.keyboard.read(&mut buffer) else { return false };
            self.screen.extend(&buffer[..length]);
        }
        true
    }

    fn status(mut self) -> i32 {
        self.shows("\0");
        self.child.wait().unwrap().code().unwrap()
    }
}

#[test]
fn run_shows_the_live_tree() {
    let gate = "while (!(await files.glob({pattern: 'open'})).paths.length) await sleep(10); return 'all done'";
    let lead = "await mesh.delegate({to: 'quick'}); return mesh.delegate({to: 'gate'})";
    let project = Project::of_scripts("", &[("lead", "", lead), ("quick", "", "1"), ("gate", "", gate)]);
    let mut terminal = Terminal::run(&project, &["run", "--timeout", "2m"]);
    for text in ["● lead  running", "├─ ✓ quick  completed", "└─ ● gate  running", "3 tasks: 1 completed, 2 running"]
    {
        assert!(terminal.shows(text), "{text} in {}", String::from_utf8_lossy(&terminal.screen));
    }
    project.write("open", "");
    assert!(terminal.shows("all done"));
    assert_eq!(terminal.status(), 0);
}

#[test]
fn the_live_tree_says_until_when_a_provider_is_waited_for() {
    let server = ModelServer::start([failure(429, "retry-after: 600\r\n", "slow down")]);
    let project = crate::models::plain(&server);
    let mut terminal = Terminal::run(&project, &["run", "--trust", "--id", "k", "go"]);
    for text in ["slow down", "◌ lead  waits for its model's provider, until ", " UTC (9m)"] {
        assert!(terminal.shows(text), "{text} in {}", String::from_utf8_lossy(&terminal.screen));
    }
    project.rhizo(&["cancel", "k"]).exits(0);
    assert_ne!(terminal.status(), 0);
}

#[test]
fn a_terminal_is_asked_for_trust_once() {
    let project = Project::of_scripts("", &[("a", "tools.files = 'write'", "1")]);
    for (answer, status) in [("\n", 2), ("y\n", 0)] {
        let mut terminal = Terminal::run(&project, &["run"]);
        assert!(terminal.shows("agents.a.tools.files = \"write\"") && terminal.shows("[y/N]"));
        terminal.keyboard.write_all(answer.as_bytes()).unwrap();
        assert_eq!(terminal.status(), status);
    }
    project.rhizo(&["run"]).exits(0);
}

#[test]
fn an_agents_text_cannot_act_on_the_terminal() {
    let source =
        "const evil = '\\x1b]0;title\\x07\\x9b2J'; console.log(evil); await mesh.send({to: 'operator', text: evil});
                  if (task.input) throw new Error(evil); return evil";
    let project = Project::of_scripts("", &[("a", "", source)]);
    for args in [&["run"][..], &["run", "--json"], &["run", "throw"], &["trace"], &["trace", "--json"]] {
        let mut terminal = Terminal::run(&project, args);
        assert!(terminal.shows("]0;title") && !terminal.shows("\x1b]") && !terminal.shows("\u{9b}"), "{args:?}");
        terminal.status();
    }
    assert_eq!(project.rhizo(&["run"]).stdout, "\x1b]0;title\x07\u{9b}2J\n", "a pipe gets the exact result");
}

#[test]
fn run_prompts_for_each_approval_and_moves_on_when_one_is_answered_elsewhere() {
    let source = "const run = (word) => shell.run({argv: ['echo', word], escape: {justification: 'why'}}).then((it) => it.stdout.trim(), (error) => error.code);
                  return [await run('one'), await run('two'), await run('three'), (await user.ask({question: 'Name?'})).answer].join('+')";
    let project = Project::new();
    let mut terminal = Terminal::run(&project, &["exec", "--allow", "shell=write", "-e", source]);
    let mut reply = |shown: &str, typed: &str| {
        assert!(
            terminal.shows(shown) && terminal.shows(if shown == "Name?" { "decline: " } else { "[N]o: " }),
            "{shown}"
        );
        terminal.screen.clear();
        terminal.keyboard.write_all(typed.as_bytes()).unwrap();
    };
    reply("echo one", "what\n");
    reply("[a]lways", "a\n");
    reply("echo two", "\n");
    reply("echo three", "");
    project.decide("approve", &project.inbox(1)[0], &[]).exits(0);
    reply("Name?", "Rhizo\n");
    assert!(terminal.shows("one+Denied+three+Rhizo"));
    assert_eq!(terminal.status(), 0);
    project.rhizo(&["rules", "check", "echo", "one"]).exits(0);
}
