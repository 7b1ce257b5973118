//! A clock that is wrong, and a process that is stopped.

use std::{process::Command, time::Duration};

use rhizo::{Fleet, Tool};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    Project, Ran,
    embedded::{eval, evaluator, start},
    kill,
    model_server::{ModelServer, answer},
    service::Service,
    wait_until,
};

const DAY_MS: u64 = 24 * 60 * 60 * 1000;

impl Project {
    /// A command whose clock is three days ahead.
    pub(crate) fn ahead(&self, args: &[&str]) -> Command {
        let library = self.home().join("days-ahead.so");
        if !library.exists() {
            let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/support/days-ahead.c");
            assert!(
                Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(&library).status().unwrap().success()
            );
        }
        let mut command = self.command(&[&["--json"], args].concat());
        command.env("LD_PRELOAD", library);
        command
    }

    fn run_ahead(&self, args: &[&str]) -> Ran {
        self.ahead(args).output().unwrap().into()
    }

    /// The doctor's check of the clock, and its warnings.
    fn clock_check(&self) -> (Value, String) {
        let report = self.rhizo(&["doctor", "--json"]).json();
        let check = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == "clock");
        (check.unwrap().clone(), report["warnings"].to_string())
    }
}

#[test]
fn after_one_run_three_days_ahead_the_node_goes_by_the_right_time() {
    let project = Project::of_scripts("", &[("a", "", "Date.now()")]);
    let before = project.run(&["go"]).result().as_u64().unwrap();
    let ahead = project.run_ahead(&["run", "--trust", "go"]).result().as_u64().unwrap();
    assert!(ahead >= before + 3 * DAY_MS);
    let (check, _) = project.clock_check();
    assert!(check["ok"] == false && check["detail"].as_str().unwrap().contains("before the ledger's last"), "{check}");

    let after = project.run(&["go"]).exits(0).json();
    assert!((before..before + DAY_MS).contains(&after["result"].as_u64().unwrap()), "{after}");
    assert_eq!(project.tasks()[0]["task"], after["task"], "it is the latest, though another has a later time");
    let (check, warnings) = project.clock_check();
    assert!(check["ok"] == true && warnings.contains("the clock was set back"), "{check} {warnings}");
    project.rhizo(&["audit", "verify"]).exits(0);
}

#[test]
fn a_node_that_is_ahead_names_the_clock_and_takes_its_peers_tasks_once_that_is_right() {
    let server = Project::of_scripts("[node]\nname = 'server'\nlisten = '127.0.0.1:0'", &[("a", "remote = true", "7")]);
    let laptop = Project::of_scripts("[node]\nname = 'laptop'\nlisten = '127.0.0.1:0'", &[("b", "", "")]);
    for project in [&server, &laptop] {
        project.rhizo(&["trust", "--yes"]).exits(0);
    }
    let _laptop = laptop.up();
    server.rhizo(&["node", "join", &laptop.rhizo(&["node", "invite"]).exits(0).stdout]).exits(0);
    let wrong = Service(server.run_ahead(&["up", "-d"]).exits(0).json()["pid"].take());
    wait_until(|| laptop.report(&["ps"])["agents"].as_array().unwrap().iter().any(|it| it["name"] == "a@server"));
    let message = laptop.run(&["--to", "a", "go"]).fails("DeadlineExceeded");
    assert!(message.contains("by the receiving node's clock") && message.contains("rhizo doctor"), "{message}");
    assert!(server.run_ahead(&["doctor"]).json()["warnings"].to_string().contains("compare its clock"));

    drop(wrong);
    let _right = server.up();
    assert_eq!(laptop.run(&["--to", "a", "go"]).result(), 7);
    assert_eq!(server.count_events("session_started"), 1, "the refused task stays refused");
}

#[test]
fn a_timer_that_was_set_three_days_ahead_does_not_wait_for_them() {
    let script = "await files.write({path: 'begun', text: ''}); await sleep(3000); return 7";
    let project = Project::of_scripts("", &[("a", "tools = { files = 'write' }", script)]);
    let child = project.ahead(&["run", "--trust", "--id", "k", "go"]).spawn().unwrap();
    let steps = || project.ledger().query_row("SELECT count(*) FROM journal", [], |row| row.get::<_, u32>(0)).unwrap();
    wait_until(|| project.count_events("call_ended") == 1 && steps() == 2);
    kill(child);
    let _service = project.up();
    wait_until(|| project.count_events("task_ended") == 1);
    assert_eq!(project.run(&["--id", "k", "go"]).result(), 7);
}

#[test]
fn a_daily_budget_still_holds_after_a_run_three_days_ahead() {
    let server = ModelServer::with(|_| answer("done"));
    let project = crate::models::fleet(&server, "[limits.mesh]\nrequests = 2", "", "");
    project.run_ahead(&["run", "--trust", "go"]).exits(0);
    project.run(&["go"]).exits(0);
    project.run(&["go"]).fails("BudgetExceeded");
}

#[test]
fn scripts_go_on_after_their_process_was_stopped_for_longer_than_their_time() {
    let computing = "await files.write({path: 'begun', text: ''});
        let sum = 0; for (let n = 0; n < 3e7; n++) sum += n % 2; return sum";
    let project = Project::of_scripts("", &[("a", "tools = { files = 'write' }", computing)]);
    let service = project.up();
    let task = project.detach(&["go"]);
    wait_until(|| project.count_events("call_ended") == 1);
    std::thread::sleep(Duration::from_millis(100));
    service.signal(Signal::STOP);
    std::thread::sleep(Duration::from_secs(33));
    assert_eq!(project.count_events("pass_ended"), 0, "it must be stopped while it computes");
    service.signal(Signal::CONT);
    assert_eq!(project.report(&["wait", &task])["result"], json!(15_000_000));
}

/// Blocking the runtime's one thread stops the pass and its timers as a signal would.
#[tokio::test]
async fn a_stop_during_a_call_is_not_charged_to_the_pass() {
    let stall = Tool::new("t.stall", "", async |_, _: Value| {
        std::thread::sleep(Duration::from_secs(7));
        tokio::time::sleep(Duration::from_millis(50)).await;
        Ok(1)
    });
    let fleet = Fleet::new().tool(stall).agent(evaluator());
    let mesh = start(fleet.limits(|limits| limits.pass.timeout = Duration::from_secs(6))).await;
    assert_eq!(eval(&mesh, "return await t.stall({})").await, Ok(json!(1)));
}
