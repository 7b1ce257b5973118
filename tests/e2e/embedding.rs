//! Starting, stopping and restarting an embedded mesh.

use std::{
    future::pending,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use rhizo::{Access, Agent, CallContext, Context, Error, ErrorCode, EventKind, Fleet, Mesh, MeshBuilder, Tool};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::Notify;

fn echo(name: &str) -> Agent {
    Agent::handler(name, async |_, input: Value| Ok(input))
}

async fn start(fleet: &Fleet, state: &TempDir) -> Mesh {
    Mesh::builder(fleet.clone()).state_dir(state.path()).start().await.unwrap()
}

#[tokio::test]
async fn a_keyed_delegation_runs_once_across_restarts_and_its_result_is_typed() {
    let (state, runs) = (TempDir::new().unwrap(), Arc::new(AtomicU32::new(0)));
    let fleet = Fleet::new().agent(Agent::handler("double", move |_, n: u32| {
        let run = runs.fetch_add(1, SeqCst);
        async move { Ok((2 * n, run)) }
    }));
    for _ in 0..2 {
        let mesh = start(&fleet, &state).await;
        let both =
            tokio::join!(mesh.delegate("double", 21).key("k").result(), mesh.delegate("double", 21).key("k").result());
        assert_eq!(both, (Ok((42, 0)), Ok((42, 0))));
        assert_eq!(mesh.delegate("double", 22).key("k").start().await.unwrap_err().code, ErrorCode::KeyConflict);
        assert_eq!(
            mesh.delegate("double", 21).key("k").result::<String>().await.unwrap_err().code,
            ErrorCode::InvalidOutput
        );
        assert_eq!(mesh.delegate("double", "text").result::<Value>().await.unwrap_err().code, ErrorCode::InvalidInput);
        mesh.shutdown().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn several_meshes_share_a_process_but_not_a_ledger() {
    let state = TempDir::new().unwrap();
    let named =
        |reply: &'static str| Fleet::new().agent(Agent::handler("a", move |_, (): ()| async move { Ok(reply) }));
    let (one, two) =
        (start(&named("one"), &state).await, Mesh::builder(named("two")).in_memory().start().await.unwrap());
    assert_eq!(
        Mesh::builder(named("three")).state_dir(state.path()).start().await.unwrap_err().code,
        ErrorCode::LedgerBusy
    );
    assert_eq!(one.delegate("a", ()).result::<String>().await.unwrap(), "one");
    one.shutdown().await.unwrap();
    assert_eq!(one.delegate("a", ()).start().await.unwrap_err().code, ErrorCode::Stopped);
    assert_eq!(two.delegate("a", ()).result::<String>().await.unwrap(), "two");
}

#[tokio::test]
async fn bad_options_are_refused_before_anything_is_created() {
    let scratch = TempDir::new().unwrap();
    let state = scratch.path().join("state");
    let on_disk = |fleet: Fleet| Mesh::builder(fleet).state_dir(&state);
    let one = |agent: Agent| on_disk(Fleet::new().agent(agent));
    let tool = |name: &str| Tool::new(name, "", async |_, _: Value| Ok(()));
    let cases: [(MeshBuilder, &str); 13] = [
        (Mesh::builder(Fleet::new()), "say where the ledger lives"),
        (one(echo("a")).in_memory(), "conflict"),
        (one(echo("a")).workspace(scratch.path().join("missing")), "not a folder"),
        (one(echo("a").folder("src")), "needs a `workspace`"),
        (one(echo("a b")), "not a valid name"),
        (one(echo("a").concurrency(0)), "at least 1"),
        (one(echo("a").grant("bank", Access::Read)), "no such module"),
        (one(echo("a").instructions("Be brief")), "only for an agent with a model"),
        (on_disk(Fleet::new().agent(echo("a")).agent(echo("a"))), "two agents"),
        (on_disk(Fleet::new().tool(tool("bank.pay")).tool(tool("bank.pay"))), "two tools"),
        (on_disk(Fleet::new().tool(tool("mesh.pay"))), "built in"),
        (on_disk(Fleet::new().tool(tool("pay"))), "module.operation"),
        (on_disk(Fleet::new().limits(|limits| limits.timeout = Duration::ZERO)), "above zero"),
    ];
    for (builder, says) in cases {
        let error = builder.start().await.unwrap_err();
        assert!(error.code == ErrorCode::InvalidConfig && error.message.contains(says), "{says}: {error}");
        assert!(!state.exists(), "{says}");
    }
}

/// A tool that records its idempotency keys, and hangs the first time that it is asked to.
#[derive(Clone, Default)]
struct Bank {
    calls: Arc<Mutex<Vec<(String, String)>>>,
    hanging: Arc<Notify>,
}

impl Bank {
    fn tool(&self) -> Tool {
        let bank = self.clone();
        Tool::new("bank.pay", "", move |call: CallContext, what: String| {
            let (bank, key) = (bank.clone(), call.idempotency_key());
            async move {
                bank.calls.lock().unwrap().push((what.clone(), key));
                if what == "hang" && bank.paid().iter().filter(|paid| *paid == "hang").count() == 1 {
                    bank.hanging.notify_one();
                    pending::<()>().await;
                }
                Ok(what)
            }
        })
    }

    fn paid(&self) -> Vec<String> {
        self.calls.lock().unwrap().iter().map(|(what, _)| what.clone()).collect()
    }

    /// Runs `payer` until its call hangs, drops the mesh, and returns what the task gives after a restart.
    async fn crash_and_resume(&self, tool: Tool, payer: Agent) -> Result<Value, Error> {
        let (state, fleet) =
            (TempDir::new().unwrap(), Fleet::new().tool(tool).agent(payer.grant("bank", Access::Write)));
        let mesh = start(&fleet, &state).await;
        let task = mesh.delegate("payer", ()).start().await.unwrap().id();
        self.hanging.notified().await;
        drop(mesh);
        start(&fleet, &state).await.task(task).result().await
    }
}

fn payer() -> Agent {
    Agent::handler("payer", async |cx: Context, (): ()| {
        Ok([cx.call::<String>("bank.pay", "first").await?, cx.call("bank.pay", "hang").await?])
    })
}

#[tokio::test]
async fn what_a_crash_cut_off_is_never_started_again() {
    let script = Agent::script("payer", "await bank.pay('first'); await bank.pay('hang')");
    for (payer, says) in
        [(payer(), "the handler of `payer`"), (payer().replay_safe(), "`bank.pay`"), (script, "`bank.pay`")]
    {
        let bank = Bank::default();
        let error = bank.crash_and_resume(bank.tool(), payer).await.unwrap_err();
        assert_eq!((error.code, error.may_have_run), (ErrorCode::OutcomeUnknown, Some(true)));
        assert!(error.message.contains(says), "{error}");
        assert_eq!(bank.paid(), ["first", "hang"]);
    }
}

#[tokio::test]
async fn a_replay_safe_call_starts_again_under_the_same_key() {
    let bank = Bank::default();
    assert_eq!(
        bank.crash_and_resume(bank.tool().replay_safe(), payer().replay_safe()).await,
        Ok(json!(["first", "hang"]))
    );
    let calls = bank.calls.lock().unwrap().clone();
    assert!(calls.len() == 3 && calls[1] == calls[2] && calls[0].1 != calls[1].1, "{calls:?}");
}

#[tokio::test]
async fn shutdown_lets_a_running_handler_finish_and_leaves_queued_work_for_the_next_start() {
    let (state, began) = (TempDir::new().unwrap(), Arc::new(Notify::new()));
    let signal = began.clone();
    let slow = Agent::handler("slow", move |_, n: u32| {
        signal.notify_one();
        async move {
            tokio::time::sleep(Duration::from_millis(100)).await;
            Ok(n)
        }
    });
    let fleet = Fleet::new().agent(slow.concurrency(1));
    let mesh = Mesh::builder(fleet.clone())
        .state_dir(state.path())
        .shutdown_grace(Duration::from_secs(60))
        .start()
        .await
        .unwrap();
    let tasks =
        [mesh.delegate("slow", 0).start().await.unwrap().id(), mesh.delegate("slow", 1).start().await.unwrap().id()];
    began.notified().await;
    mesh.shutdown().await.unwrap();
    let mesh = start(&fleet, &state).await;
    assert_eq!((mesh.task(tasks[0]).result().await, mesh.task(tasks[1]).result().await), (Ok(0), Ok(1)));
}

#[tokio::test]
async fn shutdown_finishes_though_a_tool_hangs_and_its_caller_stops_waiting() {
    let (state, bank) = (TempDir::new().unwrap(), Bank::default());
    let fleet = Fleet::new().tool(bank.tool()).agent(payer().grant("bank", Access::Write));
    let mesh = Mesh::builder(fleet.clone())
        .state_dir(state.path())
        .shutdown_grace(Duration::from_millis(50))
        .start()
        .await
        .unwrap();
    let task = mesh.delegate("payer", ()).start().await.unwrap();
    bank.hanging.notified().await;
    assert!(futures_util::FutureExt::now_or_never(mesh.shutdown()).is_none());
    assert_eq!(task.wait().await.unwrap_err().code, ErrorCode::Stopped);
    mesh.shutdown().await.unwrap();
    start(&fleet, &state).await.shutdown().await.unwrap();
}

#[tokio::test]
async fn the_event_log_can_be_followed_from_any_point() {
    let mesh = Mesh::builder(Fleet::new().agent(echo("a"))).in_memory().start().await.unwrap();
    let mut events = mesh.events();
    let task = mesh.delegate("a", 1).start().await.unwrap().id();
    let ended = loop {
        let event = events.next().await.unwrap();
        if matches!(event.kind, EventKind::TaskEnded { .. }) {
            break event;
        }
    };
    assert_eq!((ended.task, mesh.events().after(ended.seq - 1).next().await), (Some(task), Ok(ended)));
    mesh.shutdown().await.unwrap();
    assert_eq!(events.next().await.unwrap_err().code, ErrorCode::Stopped);
}
