//! `up` and `down`, and commands that share a node.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::{
    inbox::finish,
    support::{Project, is_running, kill, service::Lasting, wait_until},
};

const EVAL: &str = "return await (async () => {}).constructor(task.input)()";
pub(crate) const ASK: &str = "return (await user.ask({question: 'Which?'})).answer";

pub(crate) fn fleet() -> Project {
    Project::of_scripts("", &[("lead", "tools = { files = 'write' }\nconcurrency = 1", EVAL), ("helper", "", EVAL)])
}

#[test]
fn a_service_that_is_killed_while_an_approval_is_open_gives_the_one_result_after_the_next_up() {
    let project = Project::with_sandbox(
        "allow_unprotected = true\n[agents.lead]\nscript = 'lead.js'\ntools = { shell = 'write' }",
    );
    let paying = "await shell.run({command: 'echo before >> log'});
                  await shell.run({command: 'echo paid >> log', escape: {justification: 'To pay'}});
                  return (await files.read({path: 'log'})).text";
    project.write("lead.js", paying);
    let service = project.up();
    let task = project.detach(&[]);
    let asked = project.inbox(1).remove(0);
    assert_eq!(project.waiting_for("approval")["since"], asked["asked_at"]);
    drop(service);
    assert!(project.rhizo(&["ps"]).stdout.starts_with("Nothing is running."));

    let _service = project.up();
    assert_eq!(project.inbox(1)[0]["id"], asked["id"]);
    project.decide("approve", &asked, &[]).exits(0);
    assert_eq!(project.report(&["wait", &task[..16]])["result"], "before\npaid\n");
    assert_eq!((project.read("log").as_str(), project.count_events("task_ended")), ("before\npaid\n", 1));
    assert!(project.rhizo(&["logs"]).stdout.contains("lead process_output command=echo paid >> log exit_code=0"));
}

#[test]
fn there_is_one_owner_and_down_stops_only_that() {
    let project = fleet();
    assert_eq!((project.report(&["down"]), project.has_state()), (json!({ "stopped": null }), false));
    let service = project.up();
    assert_eq!(project.report(&["up", "-d"])["pid"], service.0);
    project.rhizo(&["up", "--trust"]).exits(1).says("is the service");
    assert!(project.run(&["--allow", "shell=write", "1"]).fails("InvalidConfig").contains("that --allow"));
    project.rhizo(&["exec", "--no-project-config", "-e", "1"]).exits(2).says("not started with --no-project-config");
    assert_eq!(
        project.run(&["--timeout", "50ms", "await sleep(9000)"]).exits(3).json()["error"]["code"],
        "DeadlineExceeded"
    );
    assert_eq!(project.run(&["--approvals", "deny", ASK]).exits(1).json()["denied"][0]["operation"], "user.ask");

    let waiting = project.spawn(&["run", "--json", "--id", "k", ASK]);
    project.inbox(1);
    assert_eq!(project.report(&["down"])["stopped"], service.0);
    assert_eq!(finish(waiting).exits(1).json()["outcome"], "paused");
    wait_until(|| !is_running(&service.0));

    // What a crash leaves behind, with a pid that another program has got since.
    drop(project.up());
    let stranger = Lasting(project.program("sleep", &["600"]).spawn().unwrap());
    fs::write(project.state().join("lock"), stranger.0.id().to_string()).unwrap();
    assert!(project.state().join("control.sock").exists() && project.report(&["down"])["stopped"].is_null());
    let service = project.up();
    project.decide("answer", &project.inbox(1)[0], &["blue"]).exits(0);
    assert_eq!(project.run(&["--id", "k"]).result(), "blue");
    service.signal(Signal::TERM);
    wait_until(|| !is_running(&service.0));
    assert!(is_running(&stranger.0.id().into()));
}

#[test]
fn two_runs_at_once_both_finish_whichever_of_them_ends_or_dies_first() {
    let project = fleet();
    let answer = |root_agent: &str, open: usize| {
        let asked = project.inbox(open).into_iter().find(|it| it["chain"][0] == root_agent).unwrap();
        project.decide("answer", &asked, &[root_agent]).exits(0);
    };
    let start = |to: &str, open: usize| (project.start_asking(&["run", "--to", to, ASK]), project.inbox(open)).0;
    let (first, second) = (start("lead", 1), start("helper", 2));
    let other = project.spawn(&["exec", "--json", "--trust", "--allow", "files=write", "-e", "3"]);
    answer("lead", 2);
    assert_eq!(project.run(&["return 4"]).result(), 4);
    answer("helper", 1);
    assert_eq!([first, second, other].map(|child| finish(child).result()), [json!("lead"), json!("helper"), json!(3)]);

    let (first, second) = (start("lead", 1), start("helper", 2));
    kill(first);
    answer("helper", 2);
    assert_eq!(finish(second).result(), "helper");

    let all: Vec<_> = (0..6).map(|n| project.spawn(&["run", "--json", "--trust", &format!("return {n}")])).collect();
    assert_eq!(all.into_iter().map(|child| finish(child).result()).collect::<Value>(), json!([0, 1, 2, 3, 4, 5]));
}

#[test]
fn without_a_service_a_detached_task_runs_in_a_process_that_ends_with_it() {
    let project = fleet();
    project.run(&["--detach", "--to", "nobody", "1"]).fails("UnknownAgent");
    let task = project.detach(&[ASK]);
    let runner = crate::support::service::Service(project.report(&["ps"])["running"]["pid"].take());
    project.rhizo(&["up", "-d", "--trust", "--allow", "files=read"]).exits(1).says("under other settings");
    assert_eq!(
        project.run(&["--timeout", "50ms", "await sleep(9000)"]).exits(3).json()["error"]["code"],
        "DeadlineExceeded"
    );
    project.rhizo(&["send", "--trust", "--interrupt", &task, "no model reads this"]);
    project.decide("answer", &project.inbox(1)[0], &["red"]).exits(0);
    assert_eq!(project.rhizo(&["wait", &task]).exits(0).stdout, "red\n");
    wait_until(|| !is_running(&runner.0));
    assert_eq!(project.report(&["wait", &task])["result"], "red");
}

#[test]
fn a_changed_fleet_file_applies_to_queued_mail_and_a_broken_or_untrusted_one_does_not() {
    let project = fleet();
    let _service = project.up();
    let asking = project.detach(&[ASK]);
    let asked = project.inbox(1).remove(0);
    let sleeping =
        project.detach(&["while (!(await files.glob({pattern: 'go'})).paths.length) await sleep(20); return 'old'"]);
    project.waiting_for("nothing");
    let queued = project.detach(&["return 'old'"]);
    project.waiting_for("slot");

    let file = project.read("rhizo.toml").replace("concurrency = 1", "concurrency = 2")
        + "[agents.new]\nscript = 'helper.js'\n";
    project.write("lead.js", "return 'new'");
    project.write("rhizo.toml", &file);
    assert_eq!(project.report(&["wait", &queued])["result"], "new");
    project.write("go", "");
    project.decide("answer", &asked, &["kept"]).exits(0);
    assert_eq!([asking, sleeping].map(|task| project.report(&["wait", &task])["result"].take()), ["kept", "old"]);
    assert_eq!(project.count_events("session_started"), 3);

    let writing = "await files.write({path: 'w', text: ''}); return 1";
    for (text, problem) in [
        ("[agents.lead".into(), "rhizo.toml:1"),
        (String::new(), "has no agents"),
        (file.replace("agents.new", "agent.new"), "by mistake"),
        (file + "tools.files = 'write'", "need your trust"),
    ] {
        project.write("rhizo.toml", text);
        assert_eq!(project.run(&["--to", "new", "return 2"]).says(problem).result(), 2);
        assert!(project.rhizo(&["doctor"]).status != 0 && project.report(&["ps"])["running"]["problem"].is_object());
    }
    project.run(&["--to", "new", writing]).fails("Denied");
    project.rhizo(&["trust", "--yes"]).exits(0);
    assert_eq!(project.run(&["--to", "new", writing]).result(), 1);
}

#[test]
fn ctrl_c_under_a_service_holds_a_running_session_across_a_restart_until_it_is_resumed() {
    let project = fleet();
    let service = project.up();
    let child = project.spawn(&[
        "run",
        "--id",
        "k",
        "await user.ask({question: '?'}); await files.write({path: 'w', text: ''}); return 1",
    ]);
    let asked = project.inbox(1).remove(0);
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    finish(child).exits(130);
    project.decide("answer", &asked, &["yes"]).exits(0);
    assert_eq!(project.run(&["return 2"]).result(), 2);
    drop(service);
    let _service = project.up();
    assert_eq!(project.run(&["return 2"]).result(), 2);
    assert!(project.waiting_for("resume").is_object() && !project.root().join("w").exists());
    assert_eq!(project.report(&["tasks", "--open"])["tasks"][0]["state"], "paused");
    assert_eq!(project.report(&["resume", "k"])["result"], 1);
}

#[test]
fn up_and_a_detached_run_that_start_together_both_work() {
    let project = Project::of_scripts("", &[("a", "", "await sleep(300); return task.input")]);
    for round in 0..6 {
        let key = format!("k{round}");
        let run = project.spawn(&["run", "-d", "--id", &key, "go"]);
        std::thread::sleep(std::time::Duration::from_millis(round * 3));
        let _service = project.up();
        crate::inbox::finish(run).exits(0);
        assert_eq!(project.report(&["wait", &key])["result"], "go");
        project.rhizo(&["down"]).exits(0);
    }
}
