//! What the user expects of a run: of its tasks and stubs, of every seed, and of some seed.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rhizo_actors::panic_message;
use rhizo_schemas::{Error, Outcome, TaskReport, text::clip};
use serde_json::{Value, json};

use crate::{
    Run, SimTask, Violation,
    invariants::{EXPECTED, STRIKES, STUBS},
    sim::Test,
    stand_ins,
    world::World,
};

/// Whether the run has reached the expectation, or else how it has broken it.
async fn judge_one(test: &Test, world: &World, run: &Run) -> Result<bool, String> {
    let caught = |test: &dyn Fn() -> Result<bool, String>| {
        catch_unwind(AssertUnwindSafe(test)).unwrap_or_else(|panic| Err(panic_message(&*panic)))
    };
    run.begin_expectation();
    match test {
        Test::Always(holds) => caught(&|| run.finds_effects(|| holds(run))),
        Test::Sometimes(happened) => caught(&|| Ok(happened(run))),
        Test::Script { source, only_sometimes } => {
            run.note_effects_named_in(source);
            match stand_ins::run_script(world, source, for_script(run)).await.0 {
                Err(error) => Err(error.message),
                Ok(Value::Bool(false)) if !only_sometimes => Err("its script returned false".into()),
                Ok(Value::Bool(is_true)) => Ok(is_true),
                Ok(other) => Err(format!("its script returned {other}, and must return true or false")),
            }
        }
    }
}

/// The global `task` of an expectation's script.
fn for_script(run: &Run) -> Value {
    let effect = |effect: crate::Effect| {
        let ms = effect.at.as_millis() as u64;
        json!({ "operation": effect.operation, "input": effect.input, "key": effect.key, "agent": effect.agent, "ms": ms })
    };
    let report = |answer: &Result<TaskReport, Error>| match answer {
        Ok(report) => json!({ "outcome": report.outcome, "result": report.result, "error": report.error }),
        Err(error) => json!({ "outcome": Outcome::Undeliverable, "result": null, "error": error }),
    };
    json!({
        "state": run.state::<Value>(),
        "effects": run.all_effects().map(effect).collect::<Value>(),
        "reports": run.tasks().iter().map(report).collect::<Value>(),
    })
}

/// Holds a run that has broken no guarantee to what its user has said.
pub(crate) async fn judge(world: &World, run: &mut Run) {
    let mut first_broken = unmet(world, run);
    // The summary counts what a failed run has reached, too.
    for expectation in &world.sim.expectations {
        let judged = judge_one(&expectation.test, world, run).await;
        run.reached.push(judged != Ok(false));
        if let Err(detail) = judged {
            first_broken.get_or_insert(Violation::new(&expectation.name, detail));
        }
    }
    run.violation = first_broken;
}

/// What the user said of each task, of the stubs' steps and of scripted faults.
fn unmet(world: &World, run: &Run) -> Option<Violation> {
    let is_calm = run.drawn_faults().next().is_none();
    let mut tasks = world.sim.tasks.iter().flat_map(SimTask::repeated).zip(run.tasks());
    if let Some(detail) = tasks.find_map(|(task, answer)| wrong_end(world, task, answer, is_calm)) {
        return Some(Violation::new(EXPECTED, detail));
    }
    if !is_calm {
        return None;
    }
    if let Some(detail) = stand_ins::unplayed(world) {
        return Some(Violation::new(STUBS, detail));
    }
    let kind = world.dice.unstruck()?;
    Some(Violation::new(STRIKES, format!("the scripted `{kind}` found nothing to strike; give it an earlier time")))
}

fn wrong_end(world: &World, task: &SimTask, answer: &Result<TaskReport, Error>, is_calm: bool) -> Option<String> {
    let (outcome, error) = match answer {
        Ok(report) => (report.outcome, report.error.as_ref()),
        // A task that the node refused never reached its agent.
        Err(error) => (Outcome::Undeliverable, Some(error)),
    };
    let is_allowed = match &task.outcomes {
        Some(allowed) => allowed.contains(&outcome),
        None => !is_calm || outcome == Outcome::Completed,
    };
    if !is_allowed {
        let why = error.map(|error| format!(": {error}")).unwrap_or_default();
        return Some(format!("the task for `{}` ended {outcome}{why}", task.to));
    }
    let (Ok(report), Some(expected), Outcome::Completed) = (answer, &task.result, outcome) else { return None };
    let is_right = match &world.replay {
        Some(replay) => replay.allows_result(report.task, expected, &report.result),
        None => report.result == *expected,
    };
    let shown = |value: &Value| clip(&value.to_string(), 500).into_owned();
    (!is_right)
        .then(|| format!("the task for `{}` gave {} instead of {}", task.to, shown(&report.result), shown(expected)))
}
