//! Whatever strikes a node later, it can record each effect whose answer a task has gone on from.

use std::collections::BTreeMap;

use rhizo_schemas::{Outcome, TaskId};

use super::{RECORDINGS, Verdict, require};
use crate::{
    bursts::Moment,
    history::{Seen, What},
    world::World,
};

#[derive(Default)]
pub(super) struct Recordings {
    /// For each task, the operation of each effect that has been answered, by key.
    answered: BTreeMap<TaskId, BTreeMap<String, String>>,
    /// The same, for the operator's tasks that have completed, each with its node.
    completed: BTreeMap<(usize, TaskId), BTreeMap<String, String>>,
}

impl Recordings {
    pub(super) fn take(&mut self, seen: &Seen, world: &World) -> Verdict {
        match (&seen.what, seen.node) {
            // An answer may have been on its way to the ledger.
            (what, _) if what.is_upset() => self.answered.clear(),
            (What::CallEnded(call, _), _) if Moment::of(call) == Moment::Effect => {
                self.answered.entry(call.task).or_default().insert(call.key.clone(), call.operation.clone());
            }
            (What::Answered { answer: Ok(report), .. }, Some(node)) if report.outcome == Outcome::Completed => {
                self.completed.extend(self.answered.remove(&report.task).map(|calls| ((node, report.task), calls)));
            }
            (What::Settled, _) => {
                return self.completed.iter().try_for_each(|(&(node, task), calls)| check(world, node, task, calls));
            }
            _ => {}
        }
        Ok(())
    }
}

fn check(world: &World, node: usize, task: TaskId, calls: &BTreeMap<String, String>) -> Verdict {
    let Ok(Some(mut recorded)) = world.machines[node].records().recorded_calls(task) else { return Ok(()) };
    for operation in calls.values() {
        let place = recorded.iter().position(|(caller, name)| *caller == task && name == operation);
        require(place.is_some(), RECORDINGS, || format!("that of task {task} lacks a call of `{operation}`"))?;
        place.map(|place| recorded.swap_remove(place));
    }
    Ok(())
}
