//! Kills, interrupts, a full disk and an edited ledger.

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use rand::{Rng, SeedableRng};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::support::{Project, RHIZO, Ran, kill, wait_until};

const SUM: u32 = 200 * 199 * 399 / 6;

fn fan_out() -> Project {
    let lead = "const squares = await Promise.all(Array.from({length: 200}, (_, n) => mesh.delegate({to: 'square', input: n})));
                return squares.reduce((sum, square) => sum + square);";
    Project::of_scripts("", &[("lead", "", lead), ("square", "", "await sleep(20); return task.input ** 2;")])
}

fn check_fan_out(project: &Project) {
    assert_eq!(project.run(&["--id", "sum", "go"]).result(), SUM);
    let tasks = project.tasks();
    assert_eq!(tasks.iter().filter(|task| task["outcome"] == "completed").count(), 201);
    assert_eq!((tasks.len(), project.count_events("task_opened"), project.count_events("task_ended")), (201, 201, 201));
    let audit = project.rhizo(&["audit", "verify", "--json"]).exits(0).json();
    assert_eq!((&audit["mail"], &audit["problems"]), (&json!(402), &json!([])));
}

#[test]
fn a_fan_out_killed_at_random_moments_gives_the_right_total_once() {
    let seeds = std::env::var("RHIZO_KILL_SEEDS").map_or(2, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let (project, mut random) = (fan_out(), rand_chacha::ChaCha8Rng::seed_from_u64(seed));
        let mut midway = 0;
        for round in 0..12 {
            let (before, mut child) =
                (project.count_events("task_ended"), project.spawn(&["run", "--id", "sum", "go"]));
            // Half of the kills fall in start-up and recovery, and half once work is going on.
            if round % 2 == 1 {
                wait_until(|| project.count_events("task_ended") > before || child.try_wait().unwrap().is_some());
            }
            std::thread::sleep(Duration::from_micros(random.random_range(0..150_000)));
            kill(child);
            midway += u32::from((1..201).contains(&project.count_events("task_ended")));
        }
        assert!(midway > 0, "no kill fell inside the work");
        check_fan_out(&project);
    }
}

#[test]
fn a_resumed_script_sees_the_same_clock_random_numbers_and_race_and_writes_once() {
    let lead = "const drawn = [Math.random(), Date.now(), await Promise.race([sleep(30).then(() => 'slow'), files.list().then(() => 'list')])];
                await files.edit({path: 'log', old: 'end', new: JSON.stringify(drawn) + ' end'});
                await mesh.delegate({to: 'gate'});
                return JSON.stringify(drawn) + ' end';";
    let project = gated(lead);
    project.write("log", "end");
    kill(start_gated(&project));
    // What was begun goes on with the source that it began with.
    project.write("lead.js", "return 'the new source'");
    project.write("open", "");
    assert_eq!(project.rhizo(&["resume", "--trust", "--json"]).result(), project.read("log"));
    assert_eq!(project.tasks()[0]["restarts"], 1);
}

/// `lead` may write, and `gate` returns once the file `open` exists.
fn gated(lead: &str) -> Project {
    let gate = "while (!(await files.glob({pattern: 'open'})).paths.length) await sleep(10); return 'passed';";
    Project::of_scripts("", &[("lead", "tools = { files = 'write' }", lead), ("gate", "", gate)])
}

fn start_gated(project: &Project) -> std::process::Child {
    let child = project.spawn(&["run", "--trust", "--json", "--id", "key", "go"]);
    wait_until(|| project.count_events("session_started") == 2);
    child
}

const WAIT_AT_GATE: &str = "return await mesh.delegate({to: 'gate'})";

#[test]
fn a_script_that_departs_from_its_journal_is_stopped_before_any_new_effect() {
    let project = gated(WAIT_AT_GATE);
    kill(start_gated(&project));
    let changed =
        "UPDATE journal SET entry = replace(entry, 'return await', 'await files.write({path: `new`, text: ``});')";
    assert!(project.ledger().execute(changed, []).unwrap() > 0);
    project.run(&["--id", "key"]).exits(1).fails("ReplayDiverged");
    assert!(!project.root().join("new").exists());
}

#[test]
fn ctrl_c_pauses_and_other_runs_leave_the_paused_task_alone() {
    let project = gated(WAIT_AT_GATE);
    let child = start_gated(&project);
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    let paused = Ran::from(child.wait_with_output().unwrap()).exits(130).json();
    assert_eq!(paused["outcome"], "paused");
    assert!(paused["error"]["message"].as_str().unwrap().ends_with(" --trust`"), "{paused}");

    project.write("open", "");
    assert_eq!(project.run(&["--to", "gate"]).result(), "passed");
    // Another fleet file neither runs nor removes this one's agents.
    assert_eq!(project.rhizo(&["exec", "--no-project-config", "--json", "-e", "mesh.members()"]).result(), json!([]));
    let id = paused["task"].as_str().unwrap();
    project.rhizo(&["resume", id, "--no-project-config"]).exits(2).says("another fleet");
    assert_eq!(project.rhizo(&["trace", "key", "--json"]).json()["tasks"][0]["state"], "paused");

    assert_eq!(project.rhizo(&["resume", &id[..16], "--trust"]).exits(0).stdout, "passed\n");
    project.rhizo(&["resume", "--trust"]).exits(2).says("nothing to resume");
}

#[test]
fn the_same_id_returns_the_stored_result_and_refuses_other_input() {
    let project = Project::of_scripts("", &[("dice", "", "return Math.random()")]);
    let first = project.run(&["--id", "k", "--input-json", r#"{"a": 1, "b": 2}"#]).exits(0).json();
    assert_eq!(project.run(&["--id", "k", "--input-json", r#"{"b": 2, "a": 1}"#]).exits(0).json(), first);
    assert_eq!(project.run(&["--id", "k"]).exits(0).json(), first);
    project.run(&["--id", "k", "other"]).exits(2).fails("KeyConflict");
    assert_ne!(project.run(&["--id", "k2"]).result(), first["result"]);
}

#[test]
fn a_ledger_has_one_owner_and_can_be_read_meanwhile() {
    let project = gated(WAIT_AT_GATE);
    let child = start_gated(&project);
    assert!(project.rhizo(&["up", "--json", "--trust"]).exits(1).fails("LedgerBusy").contains(&child.id().to_string()));
    assert_eq!(project.tasks()[1]["state"], "running");
    project.rhizo(&["audit", "verify"]).exits(0);
    project.write("open", "");
    assert_eq!(Ran::from(child.wait_with_output().unwrap()).result(), "passed");
}

#[test]
fn an_agent_taken_out_of_the_fleet_file_keeps_its_tasks_until_it_is_removed() {
    let project = gated(WAIT_AT_GATE);
    kill(start_gated(&project));
    project.write("rhizo.toml", "[agents.lead]\nscript = 'lead.js'");
    let resumed = project.spawn(&["run", "--json", "--id", "key"]);
    assert_eq!(project.waiting_for("agent")["agent"], "gate");
    project.rhizo(&["agent", "remove", "gate"]).exits(0);
    let ended = crate::inbox::finish(resumed).says("the task waits for `gate`, which is not in the fleet");
    assert!(ended.fails("Undeliverable").contains("`gate` was removed"));
    project.rhizo(&["audit", "verify"]).exits(0);
}

#[test]
fn a_delegation_that_lost_its_grant_in_a_restart_still_says_that_it_may_have_run() {
    let project = gated("return await mesh.delegate({to: 'gate'}).catch((error) => [error.code, error.may_have_run])");
    kill(start_gated(&project));
    assert_eq!(project.run(&["--id", "key", "--allow", "mesh=read"]).result(), json!(["Denied", true]));
}

/// Flips one bit of a stored mail, and returns that mail's id.
fn damage(project: &Project, seq: u32, column: &str, from_end: usize) -> String {
    let ledger = project.ledger();
    let select = format!("SELECT lower(hex(id)), {column} FROM mail WHERE seq = ?");
    let (id, mut bytes): (String, Vec<u8>) =
        ledger.query_row(&select, [seq], |row| Ok((row.get(0)?, row.get(1)?))).unwrap();
    *bytes.iter_mut().nth_back(from_end).unwrap() ^= 1;
    ledger.execute(&format!("UPDATE mail SET {column} = ? WHERE seq = ?"), (bytes, seq)).unwrap();
    id
}

#[test]
fn one_changed_byte_of_stored_mail_is_named_by_the_audit() {
    let project =
        Project::of_scripts("", &[("lead", "", "mesh.delegate({to: 'echo', input: 7})"), ("echo", "", "task.input")]);
    assert_eq!(project.run(&["--id", "k"]).result(), 7);
    for (seq, column, from_end) in [(1, "bytes", 200), (2, "signature", 3), (3, "bytes", 0), (4, "bytes", 0)] {
        let id = damage(&project, seq, column, from_end);
        let audit = project.rhizo(&["audit", "verify"]).exits(1).stdout;
        assert!(audit.starts_with(&format!("mail {id}: ")) && audit.contains("Found 1 problem"), "{audit}");
        if seq == 4 {
            assert!(
                project.run(&["--id", "k"]).fails("MailRejected").contains(&id),
                "a forged result is never printed"
            );
        }
        damage(&project, seq, column, from_end);
        project.rhizo(&["audit", "verify"]).exits(0);
    }
}

#[test]
fn other_edits_of_the_ledger_are_found_too() {
    for (edit, finding) in [
        ("DELETE FROM mail WHERE seq = 2", "its reply is missing"),
        ("UPDATE delegations SET outcome = 'completed'", "disagrees with its reply"),
        ("UPDATE members SET remote = 1", "differs from its signed record"),
        ("UPDATE rosters SET signature = x'00'", "roster 1: its signature does not verify"),
    ] {
        let project = Project::of_scripts("", &[("lead", "", "throw 1")]);
        project.run(&[]).exits(1);
        project.ledger().execute(edit, []).unwrap();
        let audit = project.rhizo(&["audit", "verify"]).exits(1).stdout;
        assert!(audit.contains(finding), "{edit}: {audit}");
    }
}

#[test]
fn edited_mail_never_reaches_its_agent() {
    let project = gated(WAIT_AT_GATE);
    kill(start_gated(&project));
    damage(&project, 2, "bytes", 0);
    project.write("open", "");
    assert_eq!(project.run(&["--id", "key"]).exits(1).json()["error"]["cause"]["code"], "MailRejected");
}

#[test]
fn a_full_disk_gives_a_clear_error_and_the_task_goes_on_once_there_is_room() {
    let project = fan_out();
    for blocks in [0, 100, 700, 1500, 2500] {
        // With the signal ignored, a write past the limit fails as it does on a full disk.
        let limited = format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$0\" run --json --id sum go");
        let ran = Ran::from(project.program("sh", &["-c", &limited, RHIZO]).output().unwrap()).exits(1);
        let acknowledged = ran.json()["task"].as_str().map(str::to_owned);
        let message = ran.fails("StorageFailed");
        assert!(message.contains("free space") || message.contains("File too large"), "{message}");
        if let Some(task) = acknowledged {
            project.rhizo(&["trace", &task]).exits(0);
        }
    }
    assert!(project.count_events("task_opened") > 0, "the last limits fell inside the work");
    check_fan_out(&project);
}

#[test]
fn keys_are_private_and_a_ledger_that_cannot_be_used_is_left_as_it_is() {
    let project = Project::new();
    project.exec("1").exits(0);
    let (key, ledger) = (project.state().join("node.key"), project.state().join("ledger.db"));
    assert_eq!(fs::metadata(&key).unwrap().permissions().mode() & 0o777, 0o600);

    fs::rename(&key, project.home().join("moved")).unwrap();
    assert!(project.exec("1").fails("StorageFailed").contains("node.key") && !key.exists());
    fs::rename(project.home().join("moved"), &key).unwrap();

    project.ledger().execute_batch("PRAGMA user_version = 99").unwrap();
    let before = fs::read(&ledger).unwrap();
    assert!(project.exec("1").fails("StorageFailed").contains("a newer Rhizo"));
    assert!(fs::read(&ledger).unwrap() == before);
}
