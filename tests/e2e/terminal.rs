//! `rhizo run` on a real terminal.

use serde_json::json;

use crate::{
    models::{fleet, plain},
    support::{
        Project,
        model_server::{ModelServer, answer, calls, delta, failure, unfinished},
        terminal::{CTRL_C, Terminal},
    },
};

/// A script that works until the file `open` exists.
pub(crate) const GATE: &str =
    "while (!(await files.glob({pattern: 'open'})).paths.length) await sleep(50); return 'all done'";

pub(crate) const PRICE: &str = "price = { input = 100, output = 1000 }\nmax_output_tokens = 100";

#[test]
fn the_live_tree_says_what_each_agent_does_and_is_gone_at_the_end() {
    let lead = "await mesh.delegate({to: 'quick'}); return mesh.delegate({to: 'builder', input: 'the site'})";
    let builder = "await shell.run({command: 'echo step 1; until [ -e open ]; do sleep .1; done'}); return 'all done'";
    let agents = [("lead", "", lead), ("quick", "", "1"), ("builder", "tools.shell = 'read'", builder)];
    let project = Project::of_scripts("sandbox.allow_unprotected = true", &agents);
    let mut terminal = Terminal::run(&project, &["run", "--trust"]);
    terminal.resize(24, 200);
    terminal.shows_line(&["└─ ● builder", "$ echo step 1; until", "▸ step 1", "the site"]);
    terminal.shows_line(&["● lead", "waits for builder"]).shows_line(&["├─ ✓ quick", "completed"]);
    terminal.ends_with("3 tasks: 1 completed, 2 running");
    project.write("open", "");
    assert_eq!(terminal.exits(0).text(), "all done");
}

#[test]
fn thirty_agents_fit_the_screen_through_a_resize_and_leave_nothing_behind() {
    let lead = "await Promise.all(Array.from({length: 30}, (_, n) => mesh.delegate({to: 'gate', input: `part ${n} ${'of it '.repeat(30)}`}))); return 'all done'";
    let gate = "await mesh.receive({name: 'never', timeout_ms: 600000})";
    let project = Project::of_scripts("", &[("lead", "", lead), ("gate", "", gate)]);
    let mut terminal = Terminal::run(&project, &["run"]);
    let fits = |rows: usize, columns: usize| {
        move |text: &str| {
            let widest = text.lines().map(|line| line.chars().count()).max();
            text.ends_with("31 tasks: 31 running") && text.lines().count() == rows && widest == Some(columns - 1)
        }
    };
    terminal.until("23 rows of 80 columns", fits(23, 80)).shows("… and 10 more at work.");
    terminal.resize(50, 120);
    terminal.until("all 31 tasks in 120 columns", fits(33, 120));
    terminal.resize(50, 40);
    terminal.until("all 31 tasks in 40 columns", fits(33, 40));
    terminal.types(CTRL_C);
    assert!(!terminal.exits(130).shows("the task is paused").text().contains("gate"));
}

#[test]
fn words_appear_before_their_response_has_ended() {
    let server = ModelServer::start([unfinished(&[delta(json!({ "content": "First line\nand half of the sec" }))])]);
    let project = plain(&server);
    let mut terminal = Terminal::run(&project, &["run", "--trust", "go"]);
    terminal.shows("First line\nand half of the sec\n").shows_line(&["● lead", "writing"]).shows("Type to steer lead");
    terminal.types(CTRL_C);
    assert!(terminal.exits(130).text().starts_with("First line\nand half of the sec\n(that broke off)\nInterrupted:"));
}

#[test]
fn a_line_that_is_typed_reaches_a_lead_that_waits_and_the_result_is_printed_once() {
    let server = ModelServer::start([
        calls(&[("mesh_delegate", json!({ "to": "worker", "input": "count" }))]),
        answer("I have stopped."),
    ]);
    let project = fleet(&server, PRICE, "", GATE);
    let mut terminal = Terminal::run(&project, &["run", "--trust", "go"]);
    terminal.shows_line(&["● lead", "$0.02", "waits for worker"]).shows("$0.02 so far").shows("Type to steer");
    terminal.types("/diff\r").shows("only `rhizo chat` has commands").types("Stop counting\r");
    let text = terminal.exits(0).text();
    assert!(
        text.contains("\n> Stop counting\n")
            && !text.contains("mesh.wait")
            && text.matches("I have stopped.").count() == 1,
        "{text}"
    );
    assert!(server.requests()[1].to_string().contains("Note from operator:\\nStop counting"));
}

#[test]
fn json_on_a_terminal_is_one_object_and_no_words() {
    let server = ModelServer::start([answer("Only once.")]);
    let project = plain(&server);
    let text = Terminal::run(&project, &["run", "--trust", "--json", "go"]).exits(0).text().replace('\n', "");
    assert_eq!(serde_json::from_str::<serde_json::Value>(&text).unwrap()["outcome"], "completed");
}

#[test]
fn the_live_tree_says_until_when_a_provider_is_waited_for() {
    let server = ModelServer::start([failure(429, "retry-after: 600\r\n", "slow down")]);
    let project = plain(&server);
    let mut terminal = Terminal::run(&project, &["run", "--trust", "--id", "k", "go"]);
    terminal.shows_line(&["◌ lead", "waits for its model's provider, until ", " UTC (9m)"]);
    project.rhizo(&["cancel", "k"]).exits(0);
    assert!(terminal.exits(1).written().contains("slow down"));
}

#[test]
fn a_terminal_is_asked_for_trust_once() {
    let project = Project::of_scripts("", &[("a", "tools.files = 'write'", "1")]);
    for (answer, status) in [("\n", 2), ("y\n", 0)] {
        let mut terminal = Terminal::run(&project, &["run"]);
        terminal.shows("agents.a.tools.files = \"write\"").shows("[y/N]").types(answer);
        terminal.exits(status);
    }
    project.rhizo(&["run"]).exits(0);
}

const EVIL: &str = "\x1b]0;title\x07\u{9b}2J";

#[track_caller]
fn assert_is_harmless(project: &Project, args: &[&str], status: i32) {
    let written = Terminal::run(project, args).exits(status).written();
    assert!(
        written.contains("]0;title") && !written.contains("\x1b]") && !written.contains(['\x07', '\u{9b}']),
        "{args:?}"
    );
}

#[test]
fn a_scripts_text_cannot_act_on_the_terminal() {
    let source = format!(
        "const evil = {}; console.log(evil); await mesh.send({{to: 'operator', text: evil}});
         if (task.input) throw new Error(evil); return evil",
        json!(EVIL)
    );
    let project = Project::of_scripts("", &[("a", "", &source)]);
    assert_is_harmless(&project, &["run", "throw"], 1);
    for args in [&["run"][..], &["run", "--json"], &["trace"], &["trace", "--json"], &["transcript"], &["approvals"]] {
        assert_is_harmless(&project, args, 0);
    }
    assert_eq!(project.rhizo(&["run"]).stdout, format!("{EVIL}\n"), "a pipe gets the exact result");
}

#[test]
fn a_models_words_and_calls_cannot_act_on_the_terminal() {
    let server = ModelServer::start([
        calls(&[(EVIL, json!({ "path": EVIL })), ("files_write", json!({ "path": "a.txt", "text": EVIL }))]),
        calls(&[("mesh_delegate", json!({ "to": "worker", "input": EVIL }))]),
        answer(&format!("{EVIL}\n{EVIL}")),
        unfinished(&[delta(json!({ "content": EVIL }))]),
    ]);
    let project = fleet(&server, "", "tools.files = 'write'", "await sleep(400); return task.input");
    assert_is_harmless(&project, &["run", "--trust", EVIL], 0);
    assert_is_harmless(&project, &["transcript", "--full"], 0);
    let mut terminal = Terminal::run(&project, &["run", "--trust", "again"]);
    terminal.shows("\\u{1b}]0;title\\u{7}\\u{9b}2J").shows("Type to steer").types(CTRL_C);
    assert!(!terminal.exits(130).written().contains("\x1b]"));
}

#[test]
fn run_prompts_for_each_approval_and_moves_on_when_one_is_answered_elsewhere() {
    let source = "const run = (word) => shell.run({argv: ['echo', word], escape: {justification: 'why'}}).then((it) => it.stdout.trim(), (error) => error.message.split(': ').at(-1));
                  return [await run('one'), await run('two'), await run('three'), (await user.ask({question: 'Name?\\nAny will do.'})).answer].join('+')";
    let project = Project::new();
    let mut terminal = Terminal::run(&project, &["exec", "--allow", "shell=write", "-e", source]);
    let prompt = "[a]lways, [N]o, or n and a reason:\n>";
    terminal
        .shows("echo one")
        .ends_with(prompt)
        .types("what\r")
        .shows("That is none of the answers")
        .ends_with(prompt)
        .types("a\r");
    terminal.shows("echo two").ends_with(prompt).types("n, not twice\r");
    terminal.shows("echo three").ends_with(prompt);
    project.decide("approve", &project.inbox(1)[0], &[]).exits(0);
    terminal.shows("answered elsewhere").shows("  question  Name?\n  question  Any will do.\n");
    terminal.ends_with("nothing to decline:\n>").types("Rhizo\r");
    terminal.exits(0).ends_with("one+not twice+three+Rhizo");
    project.rhizo(&["rules", "check", "echo", "one"]).exits(0);
}
