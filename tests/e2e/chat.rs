//! `rhizo chat` on a real terminal.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    models::{fleet, plain},
    support::{
        Project,
        model_server::{ModelServer, SILENCE, answer, calls, delta, unfinished},
        terminal::{CTRL_C, CTRL_D, ESCAPE, Terminal},
        wait_until,
    },
    terminal::{GATE, PRICE},
};

const IDLE: &str = "\n>";
const UP: &str = "\x1b[A";

fn chat(project: &Project) -> Terminal {
    let terminal = Terminal::run(project, &["chat", "--trust"]);
    terminal.shows("in the session `chat`");
    terminal
}

/// What the model was told in one request, without its instructions and its tools' results.
fn conversation(server: &ModelServer, request: usize) -> Vec<String> {
    wait_until(|| server.requests().len() > request);
    let messages = server.requests()[request]["messages"].as_array().unwrap().clone();
    let spoken = messages.iter().filter(|message| message["role"] == "user" || message["role"] == "assistant");
    spoken.filter_map(|message| Some(message["content"].as_str()?.replace("Task from operator:\n", ""))).collect()
}

#[test]
fn a_conversation_takes_pasted_lines_and_is_taken_up_again_with_its_history() {
    let server = ModelServer::start(["One.", "Two.", "Three.", "Afresh."].map(answer));
    let project = fleet(&server, PRICE, "", "1");
    let mut terminal = chat(&project);
    terminal.ends_with(IDLE).types("helo\x1b[Dl\r").shows("> hello\n\nOne.\n").ends_with(IDLE);
    terminal
        .types("\x1b[200~/etc/hosts has\rtwo lines\x1b[201~")
        .ends_with("> /etc/hosts has\n  two lines")
        .types("\r");
    terminal.shows("Two.").ends_with(IDLE).types("/cost\r").shows("$0.0400 for 2 messages");
    terminal.types("/cots\r").shows_line(&["there is no command /cots", "/cost"]).ends_with(IDLE).types(CTRL_D);
    terminal.exits(0);

    let mut terminal = chat(&project);
    terminal.shows("> hello\n\nOne.\n\n> /etc/hosts has\n> two lines\n\nTwo.").ends_with(IDLE);
    terminal.types(&UP.repeat(5)).ends_with("> hello").types(" again\r").shows("Three.").ends_with(IDLE);
    assert_eq!(conversation(&server, 2), ["hello", "One.", "/etc/hosts has\ntwo lines", "Two.", "hello again"]);
    terminal
        .types("/new\r")
        .shows("a new conversation")
        .types("anew\r")
        .shows("Afresh.")
        .ends_with(IDLE)
        .types("/quit\r");
    assert_eq!(conversation(&server, 3), ["anew"]);
    terminal.exits(0);
}

#[test]
fn what_is_typed_steers_a_waiting_lead_while_its_delegate_goes_on() {
    let mut turn = 0;
    let server = ModelServer::with(move |request: &Value| {
        turn += 1;
        let said = request.to_string();
        match turn {
            1 => calls(&[("mesh_delegate", json!({ "to": "worker", "input": "count" }))]),
            2 => calls(&[("mesh_wait", json!({ "task": said.split("- task ").nth(1).unwrap()[..32] }))]),
            _ => answer("Counted, in French."),
        }
    });
    let project = fleet(&server, "", "", GATE);
    let terminal = chat(&project);
    terminal.ends_with(IDLE).types("Count\r").shows("waits for worker").types("Answer in French\r");
    assert_eq!(conversation(&server, 1).last().unwrap(), "Note from operator:\nAnswer in French");
    project.write("open", "");
    terminal.shows("Counted, in French.");
    assert!(server.results(2)[1].ends_with("all done"), "{:?}", server.results(2));
}

#[test]
fn escape_interrupts_and_the_conversation_goes_on() {
    let server = ModelServer::start([
        calls(&[("mesh_delegate", json!({ "to": "worker", "input": "count" }))]),
        unfinished(&[delta(json!({ "content": "Let me thi" }))]),
        answer("Done."),
    ]);
    let project = fleet(&server, "", "", GATE);
    let terminal = chat(&project);
    terminal
        .ends_with(IDLE)
        .types("Count\r")
        .shows("waits for worker")
        .types(ESCAPE)
        .shows("Interrupted.")
        .ends_with(IDLE);
    assert_eq!(project.report(&["tasks", "--open"])["tasks"], json!([]));
    terminal.types("Think\r").shows("Let me thi").types(ESCAPE).shows("(that broke off)\nInterrupted.").ends_with(IDLE);
    terminal.types("Finish\r").shows("Done.");
    let told = conversation(&server, 2).join("|");
    assert!(told.starts_with("Count") && told.contains("Think") && told.ends_with("Finish"), "{told}");
}

#[test]
fn an_approval_waits_for_a_half_typed_line_and_a_denial_tells_the_model_why() {
    let command = json!({ "argv": ["echo", "out"], "escape": { "justification": "why" } });
    let server = ModelServer::start([
        calls(&[("mesh_delegate", json!({ "to": "worker", "input": "count" }))]),
        calls(&[("shell_run", command)]),
        answer("Understood."),
    ]);
    let project = fleet(&server, "", "tools.shell = 'write'", GATE);
    let terminal = chat(&project);
    terminal.ends_with(IDLE).types("Go\r").shows("waits for worker").types("y").ends_with("> y");
    project.write("open", "");
    terminal.shows("An approval waits.");
    assert!(!terminal.text().contains("Allow it?"));
    terminal.types(CTRL_C).shows("/echo out\n").ends_with("or n and a reason:\n>").types("n Stay in the sandbox\r");
    terminal.shows("Understood.");
    assert!(server.results(2)[1].contains("who says: Stay in the sandbox"));
}

#[test]
fn the_diff_is_shown_and_merged_from_the_conversation() {
    let server = ModelServer::start([
        calls(&[("files_write", json!({ "path": "first.txt", "text": "one\n" }))]),
        answer("Wrote the first."),
        calls(&[("files_write", json!({ "path": "second.txt", "text": "two\n" }))]),
        answer("Wrote the second."),
    ]);
    let project = fleet(&server, "", "tools.files = 'write'\nworkspace = 'worktree'", "1");
    project.commit_once();
    project.git(&["checkout", "-q", "a.txt"]);
    let terminal = chat(&project);
    terminal
        .ends_with(IDLE)
        .types("First\r")
        .shows("● files.write first.txt\n  │ +one")
        .shows("/merge lands it")
        .ends_with(IDLE);
    terminal.types("Second\r").shows("Wrote the second.").ends_with(IDLE);
    terminal.types("/diff\r").shows("+++ b/first.txt").shows("+++ b/second.txt").ends_with(IDLE);
    terminal.types("/merge\r").shows("HEAD is now").ends_with(IDLE).types("/merge\r").shows("nothing to merge");
    assert_eq!([project.read("first.txt"), project.read("second.txt")], ["one\n", "two\n"]);
}

#[test]
fn however_it_is_ended_during_work_the_terminal_is_restored_and_the_work_is_taken_up() {
    let mut responses = vec![SILENCE.to_owned(); 4];
    responses.push(answer("At last."));
    let server = ModelServer::start(responses);
    let project = plain(&server);
    for (round, signal) in [None, Some(Signal::TERM), Some(Signal::HUP), Some(Signal::QUIT)].into_iter().enumerate() {
        let mut terminal = chat(&project);
        if round == 0 {
            terminal.ends_with(IDLE).types("Go\r");
        }
        terminal.shows("Escape interrupts");
        assert_eq!(conversation(&server, round), ["Go"]);
        match signal {
            Some(signal) => terminal.signal(signal),
            None => drop(terminal.types(CTRL_C)),
        }
        terminal.exits(0).shows("The work is paused.");
    }
    chat(&project).shows("> Go\n\nAt last.");
}

#[test]
fn a_script_agent_gets_what_was_typed_during_work_as_its_next_task() {
    let source = format!("if (task.input != 'first') return 'got ' + task.input; {GATE}");
    let project = Project::of_scripts("", &[("desk", "", &source)]);
    let terminal = chat(&project);
    terminal
        .ends_with(IDLE)
        .types("first\r")
        .shows("● desk")
        .types("second\r")
        .shows("once this work has ended: second");
    project.write("open", "");
    terminal.shows("all done").shows("> second\n\ngot second");
    project.rhizo(&["chat"]).exits(2).says("needs a terminal");
}

#[test]
fn leaving_lets_a_running_command_end_and_interrupted_work_is_not_merged() {
    let command =
        json!({ "command": "echo half > b.txt; echo begun; until [ -e open ]; do sleep .1; done; echo ended" });
    let server = ModelServer::start([calls(&[("shell_run", command)]), SILENCE.into()]);
    let project =
        fleet(&server, "[sandbox]\nallow_unprotected = true", "tools.shell = 'write'\nworkspace = 'worktree'", "1");
    project.commit_once();
    let mut terminal = chat(&project);
    terminal.ends_with(IDLE).types("Build\r").shows("▸ begun").types(CTRL_D).shows("Waiting for the commands");
    let task = project.report(&["tasks"])["tasks"][0]["task"].take();
    std::fs::write(project.folder_of(task.as_str().unwrap()).join("open"), "").unwrap();
    terminal.exits(0);

    let terminal = chat(&project);
    wait_until(|| server.requests().len() == 2);
    assert!(server.results(1)[0].contains("ended"), "{:?}", server.results(1));
    terminal.shows("Escape interrupts").types(ESCAPE).shows("Interrupted.").ends_with(IDLE);
    terminal.types("/merge\r").shows("is left out: its task").shows("nothing to merge");
}
