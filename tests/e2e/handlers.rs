//! Resuming a Rust handler from its record.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use rhizo::{Access, Agent, Context, Error, ErrorCode, Fleet, Mesh, Tool};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{sync::Notify, time::sleep};

use crate::support::embedded::Log;

/// A bank that outlasts the meshes which use it, and their state folder.
#[derive(Clone)]
struct Bank {
    state: Arc<TempDir>,
    balance: Arc<AtomicU64>,
    payments: Log<Value>,
    /// The input of each run of the agent `child`.
    children: Log<u64>,
    is_resumed: Arc<AtomicBool>,
    crash: Arc<Notify>,
}

impl Bank {
    fn new() -> Self {
        Self {
            state: Arc::new(TempDir::new().unwrap()),
            balance: Arc::new(10_000.into()),
            payments: Log::new(),
            children: Log::new(),
            is_resumed: Arc::default(),
            crash: Arc::default(),
        }
    }

    async fn start(&self, payer: Agent) -> Mesh {
        let bank = self.clone();
        let balance = Tool::new("bank.balance", "", move |_, _: Value| {
            let balance = bank.balance.load(SeqCst);
            async move { Ok(balance) }
        });
        let bank = self.clone();
        let pay = Tool::new("bank.pay", "", move |_, payment: Value| {
            bank.balance.fetch_sub(payment["amount"].as_u64().unwrap_or(0), SeqCst);
            bank.payments.push(payment);
            async { Ok(()) }
        });
        let slow = Tool::new("bank.slow", "", async |_, millis: u64| {
            sleep(Duration::from_millis(millis)).await;
            Ok(millis)
        });
        let children = self.children.clone();
        let child = Agent::handler("child", move |_, millis: u64| {
            children.push(millis);
            async move {
                sleep(Duration::from_millis(millis)).await;
                Ok(millis)
            }
        });
        let fleet = Fleet::new()
            .tool(balance.read_only().replay_safe())
            .tool(slow.read_only().replay_safe())
            .tool(pay)
            .agent(child.replay_safe())
            .agent(payer.grant("bank", Access::Write));
        Mesh::builder(fleet).state_dir(self.state.path()).start().await.unwrap()
    }

    /// The agent `payer`. Its handler is told whether it has been resumed, and is cut off before its first return.
    fn payer<F>(&self, handler: impl Fn(Context, bool) -> F + Send + Sync + 'static) -> Agent
    where
        F: Future<Output = Result<Value, Error>> + Send + 'static,
    {
        let bank = self.clone();
        Agent::handler("payer", move |cx: Context, (): ()| {
            let is_resumed = bank.is_resumed.load(SeqCst);
            let running = handler(cx, is_resumed);
            let crash = bank.crash.clone();
            async move {
                let result = running.await;
                if !is_resumed {
                    crash.notify_one();
                    pending::<()>().await;
                }
                result
            }
        })
    }

    async fn run_until_crash(&self, payer: Agent) {
        let mesh = self.start(payer).await;
        mesh.delegate("payer", ()).key("k").start().await.unwrap();
        self.crash.notified().await;
        // Work is committed in order, so all that the handler was told is on disk after this.
        mesh.approvals().await.unwrap();
    }

    async fn resume(&self, payer: Agent) -> Result<Value, Error> {
        self.is_resumed.store(true, SeqCst);
        let mesh = self.start(payer.replay_safe()).await;
        mesh.delegate("payer", ()).key("k").result().await
    }

    async fn crash_and_resume<F>(
        &self,
        handler: impl Fn(Context, bool) -> F + Send + Sync + 'static,
    ) -> Result<Value, Error>
    where
        F: Future<Output = Result<Value, Error>> + Send + 'static,
    {
        let payer = self.payer(handler);
        self.run_until_crash(payer.clone().replay_safe()).await;
        self.resume(payer).await
    }

    fn amounts(&self) -> Vec<u64> {
        self.payments.all().iter().map(|payment| payment["amount"].as_u64().unwrap()).collect()
    }
}

async fn pay(cx: &Context, amount: u64) -> Result<Value, Error> {
    cx.call("bank.pay", json!({ "amount": amount })).await
}

async fn pay_half(cx: Context, _: bool) -> Result<Value, Error> {
    let balance: u64 = cx.call("bank.balance", ()).await?;
    pay(&cx, balance / 2).await?;
    Ok(json!(balance))
}

#[track_caller]
fn divergence(ended: Result<Value, Error>) -> String {
    let error = ended.unwrap_err();
    assert_eq!((error.code, error.may_have_run), (ErrorCode::ReplayDiverged, Some(true)), "{error}");
    error.message
}

#[tokio::test]
async fn a_read_is_answered_from_the_record_so_half_the_balance_is_paid_once() {
    let bank = Bank::new();
    assert_eq!(bank.crash_and_resume(pay_half).await, Ok(json!(10_000)));
    assert_eq!(bank.amounts(), [5_000]);
}

#[tokio::test]
async fn what_lies_past_the_record_is_read_and_done_afresh() {
    let bank = Bank::new();
    let twice = async |cx: Context, is_resumed: bool| {
        let first = pay_half(cx.clone(), is_resumed).await?;
        if is_resumed { pay_half(cx, is_resumed).await } else { Ok(first) }
    };
    assert_eq!(bank.crash_and_resume(twice).await, Ok(json!(5_000)));
    assert_eq!(bank.amounts(), [5_000, 2_500]);
}

#[tokio::test]
async fn a_version_that_adds_a_field_ends_before_it_pays_and_names_both_inputs() {
    let bank = Bank::new();
    let handler = async |cx: Context, is_resumed: bool| {
        let payment = if is_resumed { json!({ "amount": 7, "memo": "rent" }) } else { json!({ "amount": 7 }) };
        // The task ends, though the handler would pass over an error.
        Ok(cx.call("bank.pay", payment).await.unwrap_or_default())
    };
    let message = divergence(bank.crash_and_resume(handler).await);
    assert!(message.contains(r#"`bank.pay` with {"amount":7,"memo":"rent"}"#), "{message}");
    assert!(message.contains(r#"`bank.pay` with {"amount":7}"#), "{message}");
    assert_eq!(bank.amounts(), [7]);
}

#[tokio::test]
async fn the_time_in_one_of_several_payments_ends_the_handler_and_names_that_payment() {
    let bank = Bank::new();
    let handler = async |cx: Context, _: bool| {
        let payments =
            [json!({ "amount": 1 }), json!({ "amount": 2, "at": SystemTime::now() }), json!({ "amount": 3 })];
        join_all(payments.map(|payment| cx.call::<Value>("bank.pay", payment))).await;
        Ok(Value::Null)
    };
    let message = divergence(bank.crash_and_resume(handler).await);
    assert!(message.contains(&bank.payments.all()[1].to_string()), "{message}");
    assert_eq!(message.matches(r#"{"amount":2,"at""#).count(), 2, "{message}");
    assert_eq!(bank.amounts(), [1, 2, 3]);
}

#[tokio::test]
async fn another_delegation_or_another_operation_is_a_different_effect_too() {
    for pays in [false, true] {
        let bank = Bank::new();
        let handler = move |cx: Context, is_resumed: bool| async move {
            if pays && is_resumed {
                pay(&cx, 1).await
            } else {
                cx.delegate("child", u64::from(is_resumed)).result().await
            }
        };
        assert!(divergence(bank.crash_and_resume(handler).await).contains(r#""input":0"#));
        assert_eq!((bank.children.all(), bank.amounts()), (vec![0], vec![]));
    }
}

#[tokio::test]
async fn a_handler_that_stops_waiting_for_its_different_effect_has_still_diverged() {
    let bank = Bank::new();
    let handler = async |cx: Context, is_resumed: bool| {
        let (amount, millis) = if is_resumed { (2, 100) } else { (1, 60_000) };
        Ok(json!(tokio::time::timeout(Duration::from_millis(millis), pay(&cx, amount)).await.is_ok()))
    };
    divergence(bank.crash_and_resume(handler).await);
    assert_eq!(bank.amounts(), [1]);
}

#[tokio::test]
async fn a_timeout_and_a_budget_are_no_part_of_a_delegation() {
    let bank = Bank::new();
    let handler = async |cx: Context, is_resumed: bool| {
        let (seconds, dollars) = if is_resumed { (50, 1.0) } else { (60, 2.0) };
        let bounded = |millis| cx.delegate("child", millis).timeout(Duration::from_secs(seconds)).budget_usd(dollars);
        let finished: u64 = bounded(1).result().await?;
        let open = bounded(2).start().await?;
        if !is_resumed {
            return Ok(Value::Null);
        }
        Ok(json!([finished, open.result::<u64>().await?]))
    };
    assert_eq!(bank.crash_and_resume(handler).await, Ok(json!([1, 2])));
    let ledger = rusqlite::Connection::open(bank.state.path().join("ledger.db")).unwrap();
    assert_eq!(ledger.query_row("SELECT count(*) FROM delegations", [], |row| row.get(0)), Ok(3));
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_calls_end_in_the_order_that_they_did() {
    let bank = Bank::new();
    let handler = async |cx: Context, _: bool| {
        let winner: u64 = tokio::select! {
            biased;
            slow = cx.delegate("child", 150).result() => slow?,
            quick = cx.call("bank.slow", 1) => quick?,
        };
        pay(&cx, winner).await?;
        let mut reads: FuturesUnordered<_> =
            [300, 100, 200].map(|millis| cx.call::<u64>("bank.slow", millis)).into_iter().collect();
        let mut total = 0;
        while let Some(millis) = reads.next().await {
            total += millis?;
            pay(&cx, total).await?;
        }
        Ok(json!(total))
    };
    assert_eq!(bank.crash_and_resume(handler).await, Ok(json!(600)));
    assert_eq!(bank.amounts().len(), 4, "{:?}", bank.amounts());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_effect_waits_for_a_branch_that_is_still_on_its_way_to_an_old_one() {
    for is_spawned in [false, true] {
        let bank = Bank::new();
        let handler = move |cx: Context, is_resumed: bool| async move {
            let own = cx.clone();
            let late = async move {
                sleep(Duration::from_millis(300)).await;
                pay(&own, 1).await
            };
            let early = async { if is_resumed { pay(&cx, 2).await } else { Ok(Value::Null) } };
            if is_spawned {
                let spawned = tokio::spawn(late);
                early.await.and(spawned.await.unwrap())
            } else {
                tokio::try_join!(late, early).map(|_| Value::Null)
            }
        };
        assert_eq!(bank.crash_and_resume(handler).await, Ok(Value::Null));
        assert_eq!(bank.amounts(), [1, 2]);
    }
}

#[tokio::test]
async fn the_same_effects_in_another_order_and_after_other_reads_are_no_departure() {
    let bank = Bank::new();
    let handler = async |cx: Context, is_resumed: bool| {
        cx.call::<u64>("bank.balance", SystemTime::now()).await?;
        for amount in if is_resumed { vec![3, 1, 2, 1, 4] } else { vec![1, 1, 2, 3] } {
            pay(&cx, amount).await?;
        }
        Ok(Value::Null)
    };
    assert_eq!(bank.crash_and_resume(handler).await, Ok(Value::Null));
    assert_eq!(bank.amounts(), [1, 1, 2, 3, 4]);
}

#[tokio::test]
async fn a_refusal_is_repeated_though_the_call_would_now_succeed() {
    let bank = Bank::new();
    let payer = bank.payer(async |cx: Context, _: bool| {
        let refusal = cx.delegate("child", 1).result::<u64>().await.unwrap_err();
        pay(&cx, 9).await.map(|_| json!(refusal.code))
    });
    bank.run_until_crash(payer.clone().replay_safe().delegates_to(["payer"])).await;
    assert!(bank.resume(payer).await.unwrap().is_string());
    assert_eq!((bank.children.all(), bank.amounts()), (vec![], vec![9]));
}

/// A handler that was not `replay_safe` leaves what the first release did: the rows of its effects, and no record.
#[tokio::test]
async fn a_task_without_a_record_repeats_no_effect() {
    let bank = Bank::new();
    let payer = bank.payer(pay_half);
    bank.run_until_crash(payer.clone()).await;
    assert!(divergence(bank.resume(payer).await).contains(r#"{"amount":2500}"#));
    assert_eq!(bank.amounts(), [5_000]);

    let bank = Bank::new();
    let payer = bank.payer(async |cx: Context, is_resumed: bool| {
        // Neither of these leaves a row.
        cx.call::<Value>("mesh.spawn", json!({ "name": "twin", "template": "child" })).await?;
        cx.call::<Value>("mesh.spawn", json!({ "name": "other", "template": "child" })).await?;
        for seconds in [60, 120] {
            cx.delegate("child", 1)
                .timeout(Duration::from_secs(seconds - u64::from(is_resumed)))
                .result::<u64>()
                .await?;
        }
        pay(&cx, 1).await?;
        if is_resumed { pay(&cx, 2).await } else { Ok(Value::Null) }
    });
    bank.run_until_crash(payer.clone()).await;
    assert_eq!(bank.resume(payer).await, Ok(Value::Null));
    assert_eq!((bank.children.all(), bank.amounts()), (vec![1, 1], vec![1, 2]));
}
