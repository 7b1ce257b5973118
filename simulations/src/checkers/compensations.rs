//! A task that does not complete runs its compensations, the last first, and its report is true of them.

use std::collections::BTreeMap;

use rhizo_actors::ports::CallSeen;
use rhizo_schemas::{CompensationOutcome, Outcome, TaskId, TaskReport};
use serde_json::Value;

use super::{COMPENSATIONS, Verdict, require};
use crate::history::{Seen, What};

#[derive(Default)]
pub(super) struct Compensations {
    /// By task, and then by the key of the call that has registered each.
    tasks: BTreeMap<TaskId, BTreeMap<String, Registered>>,
    /// How many entries of the history have been taken.
    place: usize,
}

struct Registered {
    /// The operation and its input.
    call: Value,
    /// The places at which it was first asked for, and first known to be on disk.
    asked: usize,
    committed: Option<usize>,
    has_run: bool,
}

impl Compensations {
    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        self.place += 1;
        let place = self.place;
        match &seen.what {
            What::Called(call) if call.operation == "mesh.compensate" => {
                let registered = Registered { call: call.input.clone(), asked: place, committed: None, has_run: false };
                self.tasks.entry(call.task).or_default().entry(call.key.clone()).or_insert(registered);
            }
            What::CallEnded(call, Ok(_)) if call.operation == "mesh.compensate" => {
                if let Some(registered) = self.tasks.entry(call.task).or_default().get_mut(&call.key) {
                    registered.committed.get_or_insert(place);
                }
            }
            What::Called(call @ CallSeen { compensates: Some(task), .. }) => return self.run(*task, call),
            What::Answered { answer: Ok(report), .. } => return self.report(report),
            _ => {}
        }
        Ok(())
    }

    fn run(&mut self, task: TaskId, call: &CallSeen) -> Verdict {
        let all = self.tasks.entry(task).or_default();
        let is_this = |it: &Registered| it.call["operation"] == *call.operation && it.call["input"] == call.input;
        let operation = &call.operation;
        // Of several that are alike, it is taken for the one that could run latest.
        let Some(asked) = all.values().filter(|it| is_this(it)).map(|it| it.asked).min() else {
            return require(false, COMPENSATIONS, || {
                format!("`{operation}` was called to undo task {task}, which never registered it")
            });
        };
        let is_ambiguous = |it: &Registered| all.values().filter(|other| other.call == it.call).count() > 1;
        let has_overtaken =
            |it: &&Registered| it.has_run && it.committed.is_some_and(|at| at < asked) && !is_ambiguous(it);
        if let Some(earlier) = all.values().find(has_overtaken) {
            return require(false, COMPENSATIONS, || {
                format!("`{operation}` ran after {}, which was registered before it", earlier.call)
            });
        }
        for registered in all.values_mut().filter(|it| is_this(it)) {
            registered.has_run = true;
        }
        Ok(())
    }

    fn report(&mut self, report: &TaskReport) -> Verdict {
        let task = report.task;
        let all = self.tasks.entry(task).or_default();
        if report.outcome == Outcome::Completed {
            return require(all.values().all(|it| !it.has_run), COMPENSATIONS, || {
                format!("task {task} completed, and was undone")
            });
        }
        let registered = all.values().filter(|it| it.committed.is_some()).count();
        require(report.compensations.len() >= registered, COMPENSATIONS, || {
            format!(
                "task {task} registered {registered} compensations, and its report has {}",
                report.compensations.len()
            )
        })?;
        let completed = report.compensations.iter().filter(|it| it.outcome == CompensationOutcome::Completed).count();
        let ran = all.values().filter(|it| it.has_run).count();
        require(completed <= ran, COMPENSATIONS, || {
            format!("task {task} reports {completed} compensations as completed, and {ran} ran")
        })
    }
}
