//! Restrictions last as long as their task, and permissions no longer.

use rhizo::{Agent, Decision, Fleet, Mesh};
use serde_json::json;

use crate::{
    inbox::finish,
    support::{Project, kill, wait_until},
};

/// Goes on once the project has a file named `go`.
const AWAIT_GO: &str = "while (!(await files.read({path: 'go'}).then(() => true, () => false))) await sleep(20);";

const WRITE: &str = "files.write({path: task.input, text: ''}).then(() => 'written', (error) => error.code)";

/// Starts `run` with these flags, and kills it once its task has begun.
fn crash(project: &Project, flags: &[&str]) {
    let child = project.spawn(&[&["run", "--trust", "--id", "k"], flags, &["by-lead"]].concat());
    wait_until(|| project.has_state() && project.count_events("session_started") > 0);
    kill(child);
    project.write("go", "");
}

fn writers(grant: &str) -> Project {
    let lead = format!("{AWAIT_GO} return [await {WRITE}, await mesh.delegate({{to: 'worker', input: 'by-worker'}})]");
    let tools = format!("tools = {{ files = '{grant}' }}");
    Project::of_scripts("", &[("lead", &tools, &lead), ("worker", &tools, WRITE)])
}

#[test]
fn approvals_deny_outlasts_a_crash_whoever_goes_on_with_the_task() {
    let lead = format!("{AWAIT_GO} return user.ask({{question: '?'}}).catch((error) => error.code)");
    for with_service in [false, true] {
        let project = Project::of_scripts("", &[("lead", "", &lead)]);
        crash(&project, &["--approvals", "deny"]);
        let _service = with_service.then(|| project.up());
        assert_eq!(project.report(&["wait", "k"])["result"], "Denied");
    }
    let project = Project::of_scripts("", &[("lead", "", &lead)]);
    crash(&project, &["--approvals", "deny"]);
    let resumed = project.start_asking(&["resume"]);
    project.decide("answer", &project.inbox(1)[0], &["yes"]).exits(0);
    assert_eq!(finish(resumed).result(), json!({ "answer": "yes" }), "the operator can lift it");
}

#[test]
fn a_task_that_only_had_no_terminal_asks_once_a_service_runs_it() {
    let project = Project::of_scripts("", &[("lead", "", &format!("{AWAIT_GO} return user.ask({{question: '?'}})"))]);
    crash(&project, &[]);
    let _service = project.up();
    assert_eq!(project.inbox(1)[0]["operation"], "user.ask");
}

#[test]
fn a_lower_grant_for_one_run_holds_for_its_whole_tree_after_a_crash() {
    for with_service in [false, true] {
        let project = writers("write");
        crash(&project, &["--allow", "files=read"]);
        let _service = with_service.then(|| project.up());
        assert_eq!(project.report(&["resume", "--trust"])["result"], json!(["Denied", "Denied"]));
        assert_eq!(project.run(&["anew"]).result(), json!(["written", "written"]));
    }
}

#[test]
fn a_resumed_task_has_the_lesser_of_its_first_grants_and_todays() {
    let raised = writers("read");
    crash(&raised, &[]);
    assert_eq!(raised.report(&["resume", "--trust", "--allow", "files=write"])["result"][0], "Denied");

    let lowered = writers("read");
    crash(&lowered, &["--allow", "files=write"]);
    assert_eq!(lowered.report(&["resume", "--trust"])["result"], json!(["Denied", "Denied"]));

    let kept = writers("read");
    crash(&kept, &["--allow", "files=write"]);
    assert_eq!(kept.report(&["resume", "--trust", "--allow", "files=write"])["result"], json!(["written", "written"]));
}

#[test]
fn always_for_a_request_that_is_denied_in_the_same_moment_saves_a_rule_only_if_it_wins() {
    let project = Project::of_scripts("", &[("lead", "tools = { shell = 'write' }", ESCAPE)]);
    let _service = project.up();
    for round in 0..8 {
        let word = format!("word{round}");
        project.detach(&[&word]);
        let id = project.inbox(1)[0]["id"].as_str().unwrap().to_owned();
        let denying = project.spawn(&["deny", &id]);
        let allowing = project.spawn(&["approve", &id, "--always"]);
        let was_denied = denying.wait_with_output().unwrap().status.success();
        let was_allowed = allowing.wait_with_output().unwrap().status.success();
        assert_ne!(was_denied, was_allowed);
        let has_rule = project.command(&["rules", "check", "uname", &word]).output().unwrap().status.success();
        assert_eq!(has_rule, was_allowed);
    }
}

const ESCAPE: &str = "shell.run({argv: ['uname', task.input], escape: {justification: 'x'}})";

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn always_from_a_callback_that_comes_after_a_denial_saves_no_rule() {
    let project = Project::new();
    let (tell, told) = tokio::sync::watch::channel(None::<Mesh>);
    let late = move |approval: rhizo::Approval| {
        let mesh = told.borrow().clone().unwrap();
        // Blocks, so that the answer is given although the denial has made it unwanted.
        let denying = async move { mesh.decide(approval.id, Decision::Deny).await };
        std::thread::spawn(|| block_on(denying)).join().unwrap().unwrap();
        async { Decision::AllowAlways }
    };
    let agent = Agent::script("lead", ESCAPE).grant("shell", rhizo::Access::Write);
    let builder = Mesh::builder(Fleet::new().agent(agent)).state_dir(project.home()).workspace(project.root());
    let mesh = builder.on_approval(late).start().await.unwrap();
    tell.send_replace(Some(mesh.clone()));
    for _ in 0..2 {
        let error = mesh.delegate("lead", "-s").result::<serde_json::Value>().await.unwrap_err();
        assert!(error.message.contains("was denied by the person"), "{error}");
    }
    mesh.shutdown().await.unwrap();
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

#[test]
fn the_open_tasks_of_an_agent_that_a_checkout_takes_away_wait_for_it() {
    let lead = "Promise.all([1, 2].map((input) => mesh.delegate({to: 'worker', input})))";
    let worker = format!("{AWAIT_GO} return task.input");
    let project = Project::of_scripts("", &[("lead", "", lead), ("worker", "concurrency = 1", &worker)]);
    let whole = project.read("rhizo.toml");
    let mut service = project.up();
    for restarts in [false, true] {
        let task = project.detach(&[]);
        project.waiting_for("slot");
        project.write("rhizo.toml", "[agents.lead]\nscript = 'lead.js'");
        assert_eq!(project.waiting_for("agent")["agent"], "worker");
        if restarts {
            drop(service);
            service = project.up();
        }
        project.write("go", "");
        assert!(project.rhizo(&["ps"]).stdout.contains("`worker` to be back in the fleet"));
        project.run(&["--to", "worker", "3"]).fails("UnknownAgent");
        assert_eq!(project.report(&["ps"])["sessions"].as_array().unwrap().len(), 3);

        project.write("rhizo.toml", &whole);
        assert_eq!(project.report(&["wait", &task])["result"], json!([1, 2]));
        std::fs::remove_file(project.root().join("go")).unwrap();
    }
    project.rhizo(&["audit", "verify"]).exits(0);
}

#[tokio::test]
async fn an_embedder_that_renames_an_agent_and_rolls_back_gets_its_result() {
    let project = Project::new();
    let start = async |name: &str, answers: bool| {
        let agent = Agent::handler(name, move |_, n: u32| async move {
            if answers { Ok(n + 1) } else { std::future::pending().await }
        });
        Mesh::builder(Fleet::new().agent(agent.replay_safe())).state_dir(project.home()).start().await.unwrap()
    };
    let first = start("old", false).await;
    first.delegate("old", 1).key("k").start().await.unwrap();
    first.shutdown().await.unwrap();
    start("new", true).await.shutdown().await.unwrap();
    let back = start("old", true).await;
    assert_eq!(back.delegate("old", 1).key("k").result::<u32>().await.unwrap(), 2);
    back.shutdown().await.unwrap();
}
