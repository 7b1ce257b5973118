//! Rust handlers: panics, concurrency, cancellation and membership. Time is paused, so every wait is exact.

use std::{
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::try_join_all;
use rhizo::{Access, Agent, Context, Error, ErrorCode, Fleet, Mesh, Outcome, Tool};
use tokio::time::{Instant, sleep};

const SECOND: Duration = Duration::from_secs(1);

async fn start(fleet: Fleet) -> Mesh {
    Mesh::builder(fleet).in_memory().start().await.unwrap()
}

/// Sleeps for as many seconds as it is given.
fn nap() -> Agent {
    Agent::handler("nap", async |_, seconds: u32| {
        sleep(SECOND * seconds).await;
        Ok(seconds)
    })
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_panics_fails_its_own_task_and_nothing_else() {
    let fragile = Agent::handler("fragile", async |_, n: u32| {
        sleep(SECOND * n).await;
        assert_ne!(n, 2, "two is too many");
        Ok(n)
    });
    let mesh = start(Fleet::new().agent(fragile)).await;
    let run = |n: u32| mesh.delegate("fragile", n).result::<u32>();
    let (before, panicked, during) = tokio::join!(run(1), run(2), run(3));
    assert_eq!((before, during, run(4).await), (Ok(1), Ok(3), Ok(4)));
    let error = panicked.unwrap_err();
    assert!(error.code == ErrorCode::OperationFailed && error.message.contains("two is too many"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_tool_needs_its_grant_and_its_panic_is_a_failed_call() {
    let tool = Tool::new("t.run", "", async |_, fine: bool| if fine { Ok(1) } else { panic!("broken") });
    let caller = |name| {
        Agent::handler(name, async |cx: Context, fine: bool| {
            Ok(cx.call::<u32>("t.run", fine).await.map_err(|error| error.code))
        })
    };
    let mesh = start(
        Fleet::new()
            .tool(tool)
            .agent(caller("writer").grant("t", Access::Write))
            .agent(caller("reader").grant("t", Access::Read)),
    )
    .await;
    let call = async |agent, fine| mesh.delegate(agent, fine).result::<Result<u32, ErrorCode>>().await.unwrap();
    assert_eq!(call("writer", false).await, Err(ErrorCode::OperationFailed));
    assert_eq!((call("writer", true).await, call("reader", true).await), (Ok(1), Err(ErrorCode::Denied)));
}

#[tokio::test(start_paused = true)]
async fn tasks_queue_beyond_the_agents_concurrency() {
    let (mesh, began) = (start(Fleet::new().agent(nap().concurrency(2))).await, Instant::now());
    try_join_all((0..6).map(|_| mesh.delegate("nap", 10).result::<u32>())).await.unwrap();
    assert_eq!(began.elapsed().as_secs(), 30);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_session_holds_no_slot_so_a_cycle_cannot_deadlock() {
    let bounce = |name, other: &'static str| {
        let handler = move |cx: Context, left: u32| async move {
            let below = if left == 0 {
                vec![1]
            } else {
                try_join_all([0, 1].map(|_| cx.delegate(other, left - 1).result::<u32>())).await?
            };
            Ok(below.iter().sum::<u32>())
        };
        Agent::handler(name, handler).concurrency(1)
    };
    let mesh = start(Fleet::new().agent(bounce("a", "b")).agent(bounce("b", "a"))).await;
    assert_eq!(mesh.delegate("a", 4).result().await, Ok(16));
}

#[tokio::test(start_paused = true)]
async fn cancelling_an_agent_whose_tool_never_returns_frees_its_slot_within_a_bound() {
    let tool = Tool::new("t.run", "", async |_, hang: bool| if hang { pending().await } else { Ok(()) });
    let stuck = Agent::handler("stuck", async |cx: Context, hang: bool| {
        let called = cx.call::<()>("t.run", hang).await;
        // It ignores the failure and the cancel too.
        if hang { pending().await } else { called }
    });
    let mesh = start(Fleet::new().tool(tool).agent(stuck.grant("t", Access::Write).concurrency(1))).await;
    let (hung, next) =
        (mesh.delegate("stuck", true).start().await.unwrap(), mesh.delegate("stuck", false).start().await.unwrap());
    sleep(SECOND * 100).await;
    let began = Instant::now();
    hung.cancel().await.unwrap();
    assert_eq!((hung.wait().await.unwrap().outcome, began.elapsed()), (Outcome::Cancelled, Duration::ZERO));
    assert_eq!((next.result().await, began.elapsed().as_secs()), (Ok(()), 1));
}

#[tokio::test(start_paused = true)]
async fn a_cancel_reaches_every_level_of_the_tree() {
    let told = Arc::new(Mutex::new(Vec::new()));
    let list = told.clone();
    let chain = Agent::handler("chain", move |cx: Context, left: u32| {
        let list = list.clone();
        async move {
            if left > 0 {
                cx.delegate("chain", left - 1).start().await?;
            }
            cx.cancelled().await;
            list.lock().unwrap().push(left);
            Ok(())
        }
    });
    let mesh = start(Fleet::new().agent(chain)).await;
    let task = mesh.delegate("chain", 3).start().await.unwrap();
    sleep(SECOND).await;
    task.cancel().await.unwrap();
    sleep(SECOND).await;
    assert_eq!(task.wait().await.unwrap().outcome, Outcome::Cancelled);
    assert_eq!(*told.lock().unwrap(), [3, 2, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_says_whether_the_task_may_have_run() {
    let (mesh, began) = (start(Fleet::new().agent(nap().concurrency(1))).await, Instant::now());
    let late = |seconds| mesh.delegate("nap", 1000).timeout(SECOND * seconds).result::<u32>();
    let (running, queued) = tokio::join!(late(20), late(10));
    let facts = |result: Result<u32, Error>| result.map_err(|error| (error.code, error.may_have_run));
    assert_eq!(facts(running), Err((ErrorCode::DeadlineExceeded, Some(true))));
    assert_eq!(facts(queued), Err((ErrorCode::DeadlineExceeded, Some(false))));
    assert!((19..=20).contains(&began.elapsed().as_secs()));
}

#[tokio::test(start_paused = true)]
async fn removing_an_agent_ends_its_open_tasks_as_undeliverable() {
    let mesh = start(Fleet::new().agent(nap().concurrency(1))).await;
    for _ in 0..2 {
        mesh.spawn("twin", "nap", "request").await.unwrap();
    }
    assert_eq!(mesh.spawn("twin", "nap", "another").await.unwrap_err().code, ErrorCode::InvalidInput);
    let tasks = try_join_all(["twin", "twin", "nap"].map(|to| mesh.delegate(to, 100).start())).await.unwrap();
    sleep(SECOND).await;
    mesh.remove("twin").await.unwrap();
    let reports = try_join_all(tasks.iter().map(|task| task.wait())).await.unwrap();
    let ends: Vec<_> =
        reports.into_iter().map(|report| (report.outcome, report.error.and_then(|error| error.may_have_run))).collect();
    assert_eq!(
        ends,
        [(Outcome::Undeliverable, Some(true)), (Outcome::Undeliverable, Some(false)), (Outcome::Completed, None)]
    );
    assert_eq!(mesh.delegate("twin", 0).start().await.unwrap_err().code, ErrorCode::UnknownAgent);
    assert_eq!(mesh.members().await.unwrap().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_idle_agent_holds_no_actors_and_wakes_on_mail() {
    let fleet =
        (0..100).fold(Fleet::new(), |fleet, n| fleet.agent(Agent::handler(format!("a{n}"), async |_, (): ()| Ok(()))));
    let (mesh, alive) = (start(fleet).await, || tokio::runtime::Handle::current().metrics().num_alive_tasks());
    for _ in 0..2 {
        try_join_all((0..100).map(|n| mesh.delegate(format!("a{n}"), ()).result::<()>())).await.unwrap();
        assert!(alive() > 200);
        sleep(SECOND * 10).await;
        assert!(alive() < 12, "{}", alive());
    }
}
