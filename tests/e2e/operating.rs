//! An embedder does what the command line does, and the command line works on an embedded mesh.

use std::{sync::Arc, time::Duration};

use rhizo::{
    Access, Agent, Context, Error, ErrorCode, Fleet, MergeOptions, MergeOutcome, Mesh, Outcome, Records, TaskFilter,
    TaskId, TaskState, Tool, Workspace,
    model::{Message, ToolCall},
};
use serde_json::{Value, json};
use tokio::{sync::Semaphore, task::block_in_place};

use crate::support::{
    Project,
    api::Api,
    embedded::{Log, Scripted, start},
    service::Lasting,
    wait_until,
};

fn echo() -> Agent {
    Agent::handler("echo", async |_, input: Value| Ok(input))
}

/// The tool `t.wait`, which notes each call and ends it once it is given a permit.
fn gate() -> (Tool, Log<()>, Arc<Semaphore>) {
    let (calls, permits) = (Log::new(), Arc::new(Semaphore::new(0)));
    let (noted, taken) = (calls.clone(), permits.clone());
    let tool = Tool::new("t.wait", "", move |_, _: Value| {
        noted.push(());
        let taken = taken.clone();
        async move {
            taken.acquire().await.unwrap().forget();
            Ok("opened")
        }
    });
    (tool, calls, permits)
}

#[tokio::test]
async fn tasks_are_listed_found_by_key_traced_and_audited_also_once_the_mesh_has_stopped() {
    let state = tempfile::tempdir().unwrap();
    let model = Scripted::new([vec![ToolCall::new("mesh_delegate", json!({ "to": "echo", "input": "hello" }))]]);
    let fleet = Fleet::new().agent(echo()).agent(Agent::model("lead", model));
    let mesh = Mesh::builder(fleet).state_dir(state.path()).start().await.unwrap();
    mesh.delegate("echo", 1).await.unwrap();
    mesh.delegate("lead", "Greet").key("greeting").await.unwrap();

    let check = |records: &Records| {
        let task = records.keyed("greeting").unwrap().unwrap();
        let listed = records.tasks(TaskFilter::default()).unwrap();
        assert_eq!(listed.iter().map(|task| task.to.as_str()).collect::<Vec<_>>(), ["lead", "echo"]);
        assert_eq!(records.tasks(TaskFilter::default().before(task)).unwrap().len(), 1);
        assert!(records.tasks(TaskFilter::default().only_open()).unwrap().is_empty());
        assert_eq!(records.status(task).unwrap().state, TaskState::Ended(Outcome::Completed));
        let trace = records.trace(task).unwrap();
        assert_eq!(trace.rows().iter().map(|row| row.to.as_str()).collect::<Vec<_>>(), ["lead", "echo"]);
        assert_eq!(records.details(trace.rows()[1].task).unwrap().result, "hello");
        let transcript = records.transcript(task).unwrap();
        assert!(matches!(&transcript[2], Message::Tool { text, .. } if text.contains("hello")), "{transcript:?}");
        assert_eq!(records.cost(task).unwrap().agents.keys().collect::<Vec<_>>(), ["lead"]);
        let audit = records.audit().unwrap();
        assert_eq!((audit.tasks, audit.problems.len()), (3, 0));
        assert_eq!(records.keyed("other").unwrap(), None);
        assert_eq!(records.status(TaskId::from_bytes([7; 16])).unwrap_err().code, ErrorCode::UnknownTask);
    };
    check(mesh.records());
    mesh.shutdown().await.unwrap();
    check(&Records::open(state.path()).unwrap());
    assert!(Records::open(state.path().join("nowhere")).unwrap_err().message.contains("has no ledger"));
}

#[tokio::test]
async fn a_paused_model_goes_on_only_when_resumed_and_reads_what_it_was_told_meanwhile() {
    let (tool, calls, permits) = gate();
    let model = Scripted::new([vec![ToolCall::new("t_wait", json!({}))]]);
    let mesh = start(Fleet::new().agent(model.agent()).agent(echo()).tool(tool)).await;
    let task = mesh.delegate("a", "Work").start().await.unwrap();
    calls.reaches(1).await;

    mesh.pause(task.id()).await.unwrap();
    assert!(mesh.steer(task.id(), "Use tabs").await.unwrap());
    permits.add_permits(1);
    mesh.delegate("echo", 1).await.unwrap();
    assert_eq!(mesh.records().status(task.id()).unwrap().state, TaskState::Paused);
    assert_eq!(model.requests.all().len(), 1);

    mesh.resume(task.id()).await.unwrap();
    assert_eq!(task.result::<String>().await.unwrap(), "done");
    assert!(json!(model.requests.all().pop().unwrap().messages).to_string().contains("Use tabs"));
    assert!(!mesh.steer(task.id(), "Too late").await.unwrap());
    assert_eq!(mesh.pause(TaskId::from_bytes([7; 16])).await.unwrap_err().code, ErrorCode::UnknownTask);
}

#[tokio::test]
async fn a_program_learns_that_its_mesh_has_stopped() {
    let mesh = start(Fleet::new().agent(echo())).await;
    let watched = mesh.clone();
    let stopped = tokio::spawn(async move { watched.stopped().await });
    mesh.delegate("echo", 1).await.unwrap();
    assert!(!stopped.is_finished());
    mesh.shutdown().await.unwrap();
    assert_eq!(stopped.await.unwrap().code, ErrorCode::Stopped);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mesh_prunes_finished_tasks_by_itself_and_never_runs_their_keys_again() {
    let state = tempfile::tempdir().unwrap();
    let (tool, calls, _permits) = gate();
    let waiter = Agent::handler("waiter", async |cx: Context, (): ()| cx.call::<Value>("t.wait", json!({})).await);
    let fleet = Fleet::new().agent(echo()).agent(waiter.grant("t", Access::Write)).tool(tool);
    let mesh = Mesh::builder(fleet).state_dir(state.path()).prune_after(Duration::from_secs(1)).start().await.unwrap();
    let open = mesh.delegate("waiter", ()).start().await.unwrap();
    calls.reaches(1).await;
    mesh.delegate("echo", 1).key("once").await.unwrap();

    let listed = || mesh.records().tasks(TaskFilter::default()).unwrap().iter().map(|it| it.task).collect::<Vec<_>>();
    block_in_place(|| wait_until(|| listed() == [open.id()]));
    assert_eq!(mesh.delegate("echo", 1).key("once").await.unwrap_err().code, ErrorCode::KeyConflict);
}

#[test]
fn the_service_prunes_by_a_setting_that_needs_trust() {
    let project = Project::of_scripts("prune_after = '1s'", &[("a", "", "1")]);
    project.rhizo(&["run"]).exits(2).says("prune_after = 1s (deletes the record of finished tasks)");
    project.run(&[]).exits(0);
    project.run(&[]).exits(0);
    assert_eq!(project.report(&["tasks"])["tasks"].as_array().unwrap().len(), 2);
    let _service = project.up();
    wait_until(|| project.report(&["tasks"])["tasks"] == json!([]));
}

#[tokio::test(flavor = "multi_thread")]
async fn work_in_a_worktree_is_read_checked_and_merged_and_is_not_pruned_before_that() {
    let project = Project::new();
    project.commit_once();
    project.git(&["checkout", "-q", "a.txt"]);
    let coder = Agent::handler("coder", async |cx: Context, path: String| {
        cx.call::<Value>("files.write", json!({ "path": path, "text": "new\n" })).await
    });
    let fleet = Fleet::new().agent(coder.grant("files", Access::Write).workspace(Workspace::Worktree));
    let sandbox = rhizo::Sandbox::default().allow_unprotected();
    let builder = Mesh::builder(fleet).workspace(project.root()).sandbox(sandbox);
    let mesh = builder.state_dir(project.root().with_file_name("state")).start().await.unwrap();
    let task = mesh.delegate("coder", "b.txt").start().await.unwrap();
    task.wait().await.unwrap();

    assert_eq!(mesh.prune(Duration::ZERO).await.unwrap(), 0);
    assert_eq!(mesh.branches(task.id()).await.unwrap()[0].files[0].path, "b.txt");
    assert!(String::from_utf8(mesh.diff(task.id()).await.unwrap().patch).unwrap().contains("+new"));
    let checked = |check: &str| MergeOptions { check: Some(check.into()), ..MergeOptions::default() };
    let merging = mesh.clone();
    let id = task.id();
    let refused =
        tokio::spawn(async move { merging.merge(id, checked("test -f c.txt")).await }).await.unwrap().unwrap();
    assert!(matches!(refused.outcome, MergeOutcome::CheckFailed(_)) && !project.root().join("b.txt").exists());
    let merge = mesh.merge(id, checked("test -f b.txt")).await.unwrap();
    assert_eq!(merge.outcome, MergeOutcome::Merged(project.git(&["rev-parse", "HEAD"]).trim().into()));
    assert_eq!(project.read("b.txt"), "new\n");

    assert_eq!(mesh.prune(Duration::from_secs(3600)).await.unwrap(), 0);
    assert_eq!(project.branches().len(), 1);
    assert_eq!(mesh.prune(Duration::ZERO).await.unwrap(), 1);
    assert!(project.branches().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_line_works_on_a_mesh_that_has_opted_in_to_the_control_socket() {
    let elsewhere = Project::new();
    let state = elsewhere.root().with_file_name("state");
    let refund = Tool::new("bank.refund", "", async |_, _: Value| Ok::<_, Error>("paid")).confirm();
    let clerk = Agent::handler("clerk", async |cx: Context, (): ()| cx.call::<Value>("bank.refund", json!({})).await);
    let fleet = Fleet::new().agent(echo()).agent(clerk.grant("bank", Access::Write)).tool(refund);
    let refused = Mesh::builder(fleet.clone()).in_memory().control_socket().start().await.unwrap_err();
    assert!(refused.message.contains("needs a `state_dir`"));
    let mesh = Mesh::builder(fleet).state_dir(&state).control_socket().start().await.unwrap();
    let task = mesh.delegate("clerk", ()).start().await.unwrap();

    let folder = state.to_str().unwrap();
    let rhizo = |args: &[&str]| block_in_place(|| elsewhere.rhizo(&[&["--state", folder, "--json"], args].concat()));
    wait_until(|| rhizo(&["ps"]).json()["sessions"][0]["waits_for"] == "approval");
    let ps = rhizo(&["ps"]).exits(0).json();
    assert_eq!((&ps["running"]["role"], &ps["agents"][0]["name"]), (&json!("embedded"), &json!("clerk")));
    assert_eq!(rhizo(&["run", "--to", "echo", "hello"]).result(), "hello");
    assert!(rhizo(&["down"]).json()["error"]["message"].as_str().unwrap().contains("embeds Rhizo"));

    let mut dashboard = Lasting(elsewhere.spawn(&["--state", folder, "ui", "--port", "0"]));
    let api = Api::at(&block_in_place(|| dashboard.first_line()));
    let approval = block_in_place(|| api.get("approvals"))["approvals"][0]["id"].take();

    rhizo(&["approve", approval.as_str().unwrap()]).exits(0);
    assert_eq!(task.result::<String>().await.unwrap(), "paid");

    // The socket does not keep the mesh running.
    drop((task, mesh));
    let ps = rhizo(&["ps"]).exits(0).json();
    assert_eq!((&ps["running"], &ps["agents"][0]["name"]), (&Value::Null, &json!("clerk")));
    assert!(!state.join("control.sock").exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mesh_without_a_socket_is_seen_to_run_and_no_projects_fleet_is_started_on_its_state() {
    let other = Project::of_scripts("", &[("echo", "", "return 'the wrong fleet'")]);
    let state = other.root().with_file_name("state");
    let (tool, calls, _permits) = gate();
    let waiter = Agent::handler("waiter", async |cx: Context, (): ()| cx.call::<Value>("t.wait", json!({})).await);
    let fleet = Fleet::new().agent(echo()).agent(waiter.grant("t", Access::Write)).tool(tool);
    let mesh = Mesh::builder(fleet).state_dir(&state).start().await.unwrap();
    let task = mesh.delegate("waiter", ()).start().await.unwrap().id().to_string();
    calls.reaches(1).await;
    assert!(!state.join("control.sock").exists());

    let rhizo = |args: &[&str]| block_in_place(|| other.rhizo(&[&["--state", state.to_str().unwrap()], args].concat()));
    assert_eq!(rhizo(&["ps", "--json"]).json()["running"]["pid"], std::process::id());
    rhizo(&["cancel", &task]).exits(1).says("`MeshBuilder::control_socket`");
    drop(mesh);

    assert!(rhizo(&["ps"]).stdout.contains("Open work goes on when its program starts"));
    for command in [&["up", "-d"][..], &["run"], &["run", "-d"], &["wait", &task], &["tools", "list"]] {
        rhizo(command).exits(2).says("is the state of a program that embeds Rhizo");
    }
    assert_eq!(rhizo(&["tasks", "--json"]).json()["tasks"].as_array().unwrap().len(), 1);
    other.rhizo(&["--state", "mistyped", "tasks"]).exits(0).says("there is no folder");
}
