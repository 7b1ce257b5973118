//! Calls that a person must confirm, through the host's callback.

use std::{future::pending, time::Duration};

use rhizo::{Access, Agent, Approval, ApprovalEnd, Decision, ErrorCode, EventKind, Fleet, Mesh, Tool};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::embedded::{Log, eval, evaluator, start};

/// `t.count` needs nobody, and `t.ask` a person. Both log their input.
fn fleet(ran: &Log<Value>) -> Fleet {
    let tool = |name| {
        let ran = ran.clone();
        Tool::new(name, "", move |_, input: Value| {
            ran.push(input);
            async { Ok("ran") }
        })
    };
    Fleet::new().tool(tool("t.count")).tool(tool("t.ask").confirm()).agent(evaluator().concurrency(1))
}

#[tokio::test]
async fn a_pass_of_five_seconds_runs_a_call_once_that_is_approved_ten_minutes_later() {
    let ran = Log::new();
    let ten_minutes_later = async |_| {
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(600)).await;
        tokio::time::resume();
        Decision::Allow
    };
    let fleet = fleet(&ran).limits(|limits| limits.pass.timeout = Duration::from_secs(5));
    let mesh = Mesh::builder(fleet).in_memory().on_approval(ten_minutes_later).start().await.unwrap();
    let source =
        "const began = Date.now(); return [await t.ask('x'), await t.count('after'), Date.now() - began >= 600000]";
    assert_eq!(eval(&mesh, source).await.unwrap(), json!(["ran", "ran", true]));
    assert_eq!(ran.all(), ["x", "after"]);
}

#[tokio::test]
async fn after_a_restart_the_counter_is_one_the_allowed_call_runs_once_and_the_denied_one_never() {
    let (state, ran, asked) = (TempDir::new().unwrap(), Log::new(), Log::<Approval>::new());
    let source = "await Promise.all([t.count(1), t.ask('X'), t.ask('Y')])";
    let log = asked.clone();
    let undecided = move |approval| {
        log.push(approval);
        pending()
    };
    let mesh = Mesh::builder(fleet(&ran)).state_dir(state.path()).on_approval(undecided).start().await.unwrap();
    let task = mesh.delegate("a", source).start().await.unwrap().id();
    tokio::join!(asked.reaches(2), ran.reaches(1));
    mesh.shutdown().await.unwrap();

    let (log, denied) = (asked.clone(), Log::new());
    let deny_then_allow = move |approval: Approval| {
        let (denied, is_y) = (denied.clone(), approval.input == "Y");
        log.push(approval);
        async move {
            if is_y {
                denied.push(());
                return Decision::Deny;
            }
            denied.reaches(1).await;
            tokio::time::sleep(Duration::from_millis(200)).await;
            Decision::Allow
        }
    };
    let mesh = Mesh::builder(fleet(&ran)).state_dir(state.path()).on_approval(deny_then_allow).start().await.unwrap();
    let error = mesh.task(task).result::<Value>().await.unwrap_err();
    assert_eq!((error.code, ran.all()), (ErrorCode::Denied, vec![json!(1), json!("X")]));
    assert_eq!(asked.all()[..2], asked.all()[2..], "the same approvals are put again");
}

#[tokio::test]
async fn with_nobody_to_ask_or_a_callback_that_panics_the_call_is_denied() {
    let ran = Log::new();
    let unattended = start(fleet(&ran)).await;
    let error = eval(&unattended, "await t.ask()").await.unwrap_err();
    assert!(error.code == ErrorCode::Denied && error.message.contains("nobody can be asked"), "{error}");
    let broken = Mesh::builder(fleet(&ran)).in_memory().on_approval(async |_| panic!("oops")).start().await.unwrap();
    assert_eq!((eval(&broken, "await t.ask()").await.unwrap_err().code, ran.all().len()), (ErrorCode::Denied, 0));
}

#[tokio::test]
async fn an_approval_shows_the_chain_frees_its_slot_and_ends_with_its_task() {
    let (ran, asked) = (Log::new(), Log::<Approval>::new());
    let lead = Agent::script("lead", "mesh.delegate({to: 'a', input: 'await t.ask(7)'})").grant("t", Access::None);
    let log = asked.clone();
    let undecided = move |approval| {
        log.push(approval);
        pending()
    };
    let mesh = Mesh::builder(fleet(&ran).agent(lead)).in_memory().on_approval(undecided).start().await.unwrap();
    let task = mesh.delegate("lead", ()).start().await.unwrap();
    asked.reaches(1).await;
    let Approval { id, root, chain, operation, input, .. } = asked.all().remove(0);
    assert_eq!((root, chain.join(" "), operation.as_str(), input), (task.id(), "lead a".into(), "t.ask", json!(7)));
    assert_eq!(eval(&mesh, "return 'not blocked'").await.unwrap(), "not blocked");

    task.cancel().await.unwrap();
    let mut events = mesh.events();
    while !matches!(events.next().await.unwrap().kind, EventKind::ApprovalEnded { approval, end: ApprovalEnd::Withdrawn, .. } if approval == id)
    {
    }
    assert!(ran.all().is_empty());
}
