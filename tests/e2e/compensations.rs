//! Undoing the work of a task that does not complete.

use std::{future::pending, time::Duration};

use rhizo::{
    Access, Agent, CompensationOutcome, Context, Error, ErrorCode, Fleet, Outcome, TaskReport, Tool, WaitsFor,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    Project,
    embedded::{Log, eval, evaluator, start, start_in, until_waiting},
};

/// `t.undo` logs its input. It refuses "stuck", and hangs the first time that it is given "slow".
fn fleet(undone: &Log<String>) -> Fleet {
    let undone = undone.clone();
    let undo = Tool::new("t.undo", "", move |_, part: String| {
        let hangs = part == "slow" && !undone.all().contains(&part);
        undone.push(part.clone());
        async move {
            match part.as_str() {
                _ if hangs => pending().await,
                "stuck" => Err(Error::new(ErrorCode::Denied, "it cannot be undone")),
                _ => Ok(()),
            }
        }
    });
    let trip = Agent::handler("trip", async |cx: Context, parts: Vec<String>| {
        for part in parts {
            cx.compensate("t.undo", part).await?;
        }
        if cx.receive("visa").await? { Ok(()) } else { Err(Error::failed("no visa")) }
    });
    Fleet::new().tool(undo.replay_safe()).agent(trip.grant("t", Access::Write)).agent(evaluator())
}

fn outcomes(report: &TaskReport) -> Vec<CompensationOutcome> {
    report.compensations.iter().map(|it| it.outcome).collect()
}

#[tokio::test]
async fn they_run_last_first_before_the_report_however_the_task_ends_but_not_if_it_completes() {
    for (end, outcome) in [
        ("completes", Outcome::Completed),
        ("fails", Outcome::Failed),
        ("is cancelled", Outcome::Cancelled),
        ("is late", Outcome::Failed),
    ] {
        let undone = Log::new();
        let mesh = start(fleet(&undone)).await;
        let timeout = Duration::from_secs(if end == "is late" { 3 } else { 60 });
        let task = mesh.delegate("trip", ["flight", "hotel"]).timeout(timeout).start().await.unwrap();
        match end {
            "is late" => {}
            "is cancelled" => {
                until_waiting(&mesh, WaitsFor::Signal, 1).await;
                mesh.pause(task.id()).await.unwrap();
                task.cancel().await.unwrap();
            }
            _ => task.signal("visa", end == "completes").await.unwrap(),
        }
        let report = task.wait().await.unwrap();
        let expected: &[&str] = if end == "completes" { &[] } else { &["hotel", "flight"] };
        assert_eq!(
            (report.outcome, undone.all()),
            (outcome, expected.iter().map(|it| it.to_string()).collect()),
            "{end}"
        );
        assert_eq!(outcomes(&report), vec![CompensationOutcome::Completed; expected.len()], "{end}");
        assert!(mesh.records().audit().unwrap().problems.is_empty());
    }
}

#[tokio::test]
async fn one_that_fails_or_hangs_is_reported_and_keeps_no_other_from_running() {
    use CompensationOutcome::{Completed, Failed};
    let undone = Log::new();
    let mesh = start(fleet(&undone).limits(|limits| limits.compensation = Duration::from_secs(1))).await;
    let task = mesh.delegate("trip", ["flight", "stuck", "slow"]).start().await.unwrap();
    task.signal("visa", false).await.unwrap();
    let report = task.wait().await.unwrap();
    assert_eq!(
        (outcomes(&report), undone.all().join(" ")),
        (vec![Failed, Failed, Completed], "slow stuck flight".into())
    );
    let codes = report.compensations.iter().flat_map(|it| &it.error).map(|error| error.code);
    assert_eq!(codes.collect::<Vec<_>>(), [ErrorCode::DeadlineExceeded, ErrorCode::Denied]);
    assert_eq!(report.error.unwrap().message, "no visa; 2 of its 3 compensations did not complete, such as `t.undo`");
}

#[tokio::test]
async fn a_cancel_while_they_run_leaves_a_failed_task_its_own_error() {
    let undone = Log::new();
    let mesh = start(fleet(&undone).limits(|limits| limits.compensation = Duration::from_secs(2))).await;
    let task = mesh.delegate("trip", ["slow"]).start().await.unwrap();
    task.signal("visa", false).await.unwrap();
    undone.reaches(1).await;
    task.cancel().await.unwrap();
    let report = task.wait().await.unwrap();
    assert_eq!((report.outcome, outcomes(&report)), (Outcome::Failed, vec![CompensationOutcome::Failed]));
    assert!(report.error.unwrap().message.starts_with("no visa"));
    assert!(mesh.records().audit().unwrap().problems.is_empty());
}

#[tokio::test]
async fn they_outlast_a_crash_of_the_task_and_one_of_their_own() {
    let (state, undone) = (TempDir::new().unwrap(), Log::new());
    let mesh = start_in(&state, fleet(&undone)).await;
    let task = mesh.delegate("trip", ["flight", "slow", "car"]).start().await.unwrap().id();
    until_waiting(&mesh, WaitsFor::Signal, 1).await;
    drop(mesh);
    let mesh = start_in(&state, fleet(&undone)).await;
    undone.reaches(2).await;
    assert!(mesh.records().is_open(task).unwrap());
    drop(mesh);
    let report = start_in(&state, fleet(&undone)).await.task(task).wait().await;
    let report = report.unwrap();
    assert_eq!(
        (outcomes(&report), report.error.unwrap().code),
        (vec![CompensationOutcome::Completed; 3], ErrorCode::OutcomeUnknown)
    );
    assert_eq!(undone.all(), ["car", "slow", "slow", "flight"]);
}

#[tokio::test]
async fn one_that_could_never_be_made_is_refused_at_once_and_a_sender_reads_how_they_ended() {
    let undone = Log::new();
    let mesh = start(fleet(&undone)).await;
    for (call, code) in [
        ("{operation: 't.undoo', input: ''}", ErrorCode::UnknownOperation),
        ("{operation: 't.undo', input: 5}", ErrorCode::InvalidInput),
        ("{operation: 'files.write', input: {}}", ErrorCode::UnknownOperation),
        ("{operation: 'mesh.delegate', input: {to: 'trap'}}", ErrorCode::UnknownAgent),
    ] {
        assert_eq!(eval(&mesh, &format!("await mesh.compensate({call})")).await.unwrap_err().code, code, "{call}");
    }
    let child = "await mesh.compensate({operation: 'mesh.delegate', input: {to: 'a', input: `await t.undo('far')`}}); throw 'no'";
    let parent =
        format!("return (await mesh.wait(await mesh.start({{to: 'a', input: {}}}))).compensations", Value::from(child));
    let ended = json!([{ "operation": "mesh.delegate", "outcome": "completed", "error": null }]);
    assert_eq!((eval(&mesh, &parent).await.unwrap(), undone.all()), (ended, vec!["far".to_owned()]));
}

#[test]
fn a_cancel_while_nothing_runs_leaves_them_for_the_next_start() {
    let script = "await mesh.compensate({operation: 'files.write', input: {path: 'undone', text: 'yes'}});
                  await mesh.receive({name: 'never'})";
    let project = Project::of_scripts("", &[("lead", "tools = { files = 'write' }", script)]);
    let service = project.up();
    let task = project.detach(&["go"]);
    project.waiting_for("signal");
    drop(service);
    project.rhizo(&["cancel", &task]).exits(0).says("its compensations have yet to run");
    project.rhizo(&["resume", "--trust", &task]).says("`lead` has compensated with `files.write`");
    assert_eq!(project.read("undone"), "yes");
    assert_eq!(project.rhizo(&["--json", "wait", &task]).json()["compensations"][0]["outcome"], "completed");
}
