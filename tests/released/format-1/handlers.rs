//! The program that embeds Rhizo in the fixture `embedded`, and its first run, which `make.py` kills.

use std::{
    fs,
    future::pending,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use rhizo::{Access, Agent, CallContext, Context, Fleet, Mesh, Tool};

use crate::support::wait_until;

const A_CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// A file with a line for each effect, so an effect that is made twice shows.
#[derive(Clone)]
pub(super) struct Effects(PathBuf);

impl Effects {
    pub(super) fn in_folder(folder: &Path) -> Self {
        Self(folder.join("effects"))
    }

    pub(super) fn all(&self) -> Vec<String> {
        fs::read_to_string(&self.0).unwrap().lines().map(String::from).collect()
    }

    /// Returns the number of the new line.
    fn add(&self, effect: &str) -> usize {
        let mut file = fs::File::options().create(true).append(true).open(&self.0).unwrap();
        file.write_all(format!("{effect}\n").as_bytes()).unwrap();
        self.all().len()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Run {
    /// Work hangs at the places where the kill is to find it.
    First,
    Later,
}

impl Run {
    async fn hang_if_first(self) {
        if self == Self::First {
            pending::<()>().await;
        }
    }
}

fn bank(effects: &Effects, run: Run) -> Fleet {
    let recording = |name: &'static str| {
        let effects = effects.clone();
        Tool::new(format!("bank.{name}"), "", move |_, what: String| {
            let receipt = effects.add(&format!("{name} {what}"));
            async move { Ok(receipt) }
        })
    };
    let settled = effects.clone();
    let settle = Tool::new("bank.settle", "", move |call: CallContext, _: String| {
        settled.add(&format!("settle {}", call.idempotency_key()));
        async move {
            run.hang_if_first().await;
            Ok(())
        }
    });
    Fleet::new().tool(recording("pay")).tool(recording("refund").confirm()).tool(settle.replay_safe())
}

pub(super) async fn start(folder: &Path, run: Run) -> Mesh {
    let effects = Effects::in_folder(folder);
    let doubled = effects.clone();
    let double = Agent::handler("double", move |_, number: u32| {
        doubled.add(&format!("double {number}"));
        async move { Ok(2 * number) }
    });
    let safe = Agent::handler("safe", async |cx: Context, (): ()| {
        let rent: u32 = cx.call("bank.pay", "rent").await?;
        let doubled: u32 = cx.delegate("double", 21).result().await?;
        cx.call::<()>("bank.settle", "rent").await?;
        let tip: u32 = cx.call("bank.pay", "tip").await?;
        Ok([rent, doubled, tip])
    });
    let plain = Agent::handler("plain", move |cx: Context, (): ()| async move {
        cx.call::<u32>("bank.pay", "lunch").await?;
        run.hang_if_first().await;
        cx.call::<u32>("bank.pay", "coffee").await
    });
    let refunder = Agent::handler("refunder", async |cx: Context, (): ()| cx.call::<u32>("bank.refund", "tea").await);
    let fleet = bank(&effects, run)
        .limits(|limits| limits.timeout = A_CENTURY)
        .agent(double)
        .agent(safe.grant("bank", Access::Write).replay_safe())
        .agent(plain.grant("bank", Access::Write))
        .agent(refunder.grant("bank", Access::Write).replay_safe());
    // With no approver at all, a call that needs a person would be denied.
    Mesh::builder(fleet).state_dir(folder.join("state")).on_approval(|_| pending()).start().await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "make.py runs it, and kills it"]
async fn first_run() {
    let folder = PathBuf::from(std::env::var_os("RHIZO_TEST_FIXTURE").expect("only make.py runs this"));
    let effects = Effects::in_folder(&folder);
    let mesh = start(&folder, Run::First).await;
    assert_eq!(mesh.delegate("double", 4).key("finished").result().await, Ok(8));
    mesh.delegate("safe", ()).key("safe").start().await.unwrap();
    wait_until(|| effects.all().len() == 4);
    mesh.delegate("plain", ()).key("plain").start().await.unwrap();
    wait_until(|| effects.all().len() == 5);
    mesh.delegate("refunder", ()).key("refund").start().await.unwrap();
    while mesh.approvals().await.unwrap().is_empty() {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    fs::write(folder.with_extension("ready"), "").unwrap();
    pending::<()>().await;
}
