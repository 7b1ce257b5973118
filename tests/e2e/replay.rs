//! Resuming a pass from its journal.

use std::{
    collections::BTreeMap,
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rhizo::{CallContext, Fleet, Mesh, Tool};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::Notify;

use crate::support::{Project, embedded::evaluator, kill, wait_until};

/// A random nest of sequences, `Promise.all`, `Promise.race` and timers around calls.
fn program(random: &mut ChaCha8Rng, depth: u32) -> String {
    let form = if depth == 0 { 0 } else { random.random_range(1..5) };
    let mut inner = || program(random, depth - 1);
    match form {
        0 => "call()".into(),
        1 => format!("Promise.all([{}, {}])", inner(), inner()),
        2 => format!("Promise.race([{}, {}, sleep(3)])", inner(), inner()),
        3 => format!("{}.then(() => {})", inner(), inner()),
        _ => format!("Promise.all([sleep(Math.random() * 9).then(() => {}), {}])", inner(), inner()),
    }
}

/// Each input holds all that could differ in a replay: the clock, the random numbers, and the order of the answers.
const CALL: &str = "const [made, answers, open] = [[], [], []];
    const call = () => {
        const input = {place: made.length, now: Date.now(), random: Math.random(), answers: [...answers]};
        made.push(input);
        open.push(t.note(input).then((answer) => answers.push(answer)));
        return open.at(-1);
    };";

/// The node is killed as each call begins, so the pass is resumed from every prefix that it ever commits.
#[tokio::test]
async fn a_pass_that_is_resumed_from_each_prefix_of_its_journal_makes_the_same_calls() {
    for seed in 0..6 {
        let (state, mut random) = (TempDir::new().unwrap(), ChaCha8Rng::seed_from_u64(seed));
        let source = format!("{CALL} await {}; await Promise.all(open); return made", program(&mut random, 3));
        let (seen, crash) = (Arc::new(Mutex::new(BTreeMap::<String, Vec<Value>>::new())), Arc::new(Notify::new()));
        let (log, signal, random) = (seen.clone(), crash.clone(), Mutex::new(random));
        let note = Tool::new("t.note", "", move |call: CallContext, input: Value| {
            let (mut log, delay) = (log.lock().unwrap(), random.lock().unwrap().random_range(0..8));
            let inputs = log.entry(call.idempotency_key()).or_default();
            inputs.push(input);
            let (is_first, signal) = (inputs.len() == 1, signal.clone());
            async move {
                if is_first {
                    signal.notify_one();
                    pending::<()>().await;
                }
                tokio::time::sleep(Duration::from_millis(delay)).await;
                Ok(delay)
            }
        });
        let fleet = Fleet::new().tool(note.replay_safe()).agent(evaluator());
        let mut lives = 0;
        let made: Vec<Value> = loop {
            lives += 1;
            let mesh = Mesh::builder(fleet.clone()).state_dir(state.path()).start().await.unwrap();
            tokio::select! {
                biased;
                () = crash.notified() => {}
                made = mesh.delegate("a", &source).key("k").result() => break made.unwrap(),
            }
        };
        let mut first: Vec<Value> = Vec::new();
        for inputs in seen.lock().unwrap().values() {
            assert!(inputs.iter().all(|input| *input == inputs[0]), "seed {seed}: {inputs:?}");
            first.push(inputs[0].clone());
        }
        first.sort_by_key(|input| input["place"].as_u64());
        assert!(lives > 1 && !made.is_empty() && first == made, "seed {seed}: {source}\n{first:?}\n{made:?}");
    }
}

#[test]
fn a_pass_that_departs_from_its_journal_is_stopped_before_any_new_effect() {
    let script = "await files.write({path: 'first', text: ''}); await sleep(600000)";
    let project = Project::of_scripts("", &[("a", "tools = { files = 'write' }", script)]);
    let child = project.spawn(&["run", "--trust", "--id", "k", "go"]);
    wait_until(|| project.count_events("call_ended") == 1);
    kill(child);
    project.ledger().execute("UPDATE journal SET entry = replace(entry, 'first', 'other')", []).unwrap();
    let ran = project.run(&["--id", "k", "go"]).says("departed from its journal at step 0");
    assert_eq!(ran.json()["error"]["may_have_run"], json!(true));
    assert!(ran.fails("ReplayDiverged").contains("could not be resumed") && !project.root().join("other").exists());
}
