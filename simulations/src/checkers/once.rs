//! G1, G2 and G4: nothing acknowledged is lost, and nothing happens twice that should not.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_actors::ports::CallSeen;
use rhizo_schemas::{ErrorCode, Kind, Outcome, TaskId, TaskReport};
use serde_json::Value;

use super::{DURABLE, NO_BLIND_REPLAY, ONCE, Verdict, authority::Authority, bare, require};
use crate::{
    history::{Seen, What},
    hostile::HOSTILE,
};

#[derive(Default)]
pub(super) struct Once {
    /// How often each node's sessions may have been cut off.
    upsets: BTreeMap<Option<usize>, u32>,
    /// The upsets of its node when each task was last started.
    started: BTreeMap<TaskId, u32>,
    replied: BTreeSet<TaskId>,
    /// The node that gave each reply, or that acknowledged each of the operator's tasks.
    repliers: BTreeMap<TaskId, Option<usize>>,
    homes: BTreeMap<usize, Option<usize>>,
    outcomes: BTreeMap<TaskId, (Outcome, Value, Option<ErrorCode>)>,
    /// Tasks whose senders were told that they never ran.
    never_ran: BTreeSet<TaskId>,
    /// The task that each of the operator's keys, and each `mesh.start`, was given.
    tasks_by_key: BTreeMap<String, TaskId>,
    executed: BTreeMap<String, (String, Value)>,
    /// By sending task, recipient and input, since `mesh.delegate` does not show its task's id.
    delegated: BTreeMap<(TaskId, String, String), Delegated>,
}

#[derive(Default)]
struct Delegated {
    /// The keys of the calls that were not told that their task never ran.
    may_run: BTreeSet<String>,
    ran: BTreeSet<TaskId>,
}

impl Delegated {
    fn check(&self, to: &str) -> Verdict {
        require(self.ran.len() <= self.may_run.len(), NO_BLIND_REPLAY, || {
            format!("a task for `{to}` ran, but its sender was told that it had not")
        })
    }
}

impl Once {
    pub(super) fn take(&mut self, seen: &Seen, authority: &Authority<'_>, is_upgraded: bool) -> Verdict {
        let upsets = self.upsets.entry(seen.node).or_default();
        match &seen.what {
            what if what.is_upset() => *upsets += 1,
            // So its next start needs no upset.
            What::Parked(task) => _ = self.started.insert(*task, u32::MAX),
            What::Started(session) => {
                let task = session.task;
                let agent = &session.agent;
                let upsets = *upsets;
                let earlier = self.started.insert(task, upsets);
                require(earlier != Some(upsets), ONCE, || {
                    format!("`{agent}` began task {task} again, with no crash between")
                })?;
                require(!self.replied.contains(&task), ONCE, || {
                    format!("`{agent}` began task {task} after replying to it")
                })?;
                require(!self.never_ran.contains(&task), NO_BLIND_REPLAY, || {
                    format!("task {task} ran after its sender was told that it had not")
                })?;
                let runs_once = authority.template(seen.node, agent).is_some_and(|template| template.runs_once);
                require(earlier.is_none() || !runs_once || is_upgraded, NO_BLIND_REPLAY, || {
                    format!("the handler of `{agent}` began task {task} twice")
                })?;
                if let Some(parent) = session.parent
                    && !session.note
                    && bare(&session.from) != HOSTILE
                {
                    let sent = self.delegated.entry((parent, agent.clone(), session.input.to_string())).or_default();
                    sent.ran.insert(task);
                    sent.check(agent)?;
                }
            }
            // The node no longer knows of these, so it may end such a task anew. `Restores` sees that it runs none.
            What::Restored { .. } => {
                self.replied.retain(|task| self.repliers.get(task) != Some(&seen.node));
                for (number, _) in self.homes.iter().filter(|(_, home)| **home == seen.node) {
                    self.tasks_by_key.remove(&number.to_string());
                }
            }
            What::Posted { kind: Kind::Reply(_), task, .. } => {
                self.repliers.insert(*task, seen.node);
                require(self.replied.insert(*task), ONCE, || format!("task {task} was given two replies"))?;
            }
            What::Acknowledged { number, task } => {
                self.homes.insert(*number, seen.node);
                self.keyed(number.to_string(), *task)?;
            }
            What::Answered { answer: Ok(report), .. } => self.settled(report)?,
            What::Answered { number, answer: Err(error) } => {
                require(!self.tasks_by_key.contains_key(&number.to_string()), DURABLE, || {
                    format!("an acknowledged task is gone: {error}")
                })?;
            }
            What::Called(call) => {
                self.delegated(call).map(|sent| sent.may_run.insert(call.key.clone()));
                self.called(call)?;
            }
            What::CallEnded(call, Err(error)) if error.may_have_run == Some(false) => {
                if call.step.is_some() {
                    self.executed.remove(&call.key);
                }
                if let Some(sent) = self.delegated(call).filter(|_| error.code != ErrorCode::KeyConflict) {
                    sent.may_run.remove(&call.key);
                    sent.check(call.input["to"].as_str().unwrap_or_default())?;
                }
            }
            What::CallEnded(call, Ok(value)) if call.operation == "mesh.start" => {
                value["task"]
                    .as_str()
                    .and_then(|task| task.parse().ok())
                    .map_or(Ok(()), |task| self.keyed(call.key.clone(), task))?;
            }
            What::CallEnded(call, Ok(value)) if call.operation == "mesh.wait" => {
                serde_json::from_value(value.clone()).map_or(Ok(()), |report| self.settled(&report))?;
            }
            _ => {}
        }
        Ok(())
    }

    fn delegated(&mut self, call: &CallSeen) -> Option<&mut Delegated> {
        let to = call.input["to"].as_str().filter(|_| ["mesh.delegate", "mesh.start"].contains(&&*call.operation))?;
        Some(self.delegated.entry((call.task, bare(to).into(), call.input["input"].to_string())).or_default())
    }

    fn keyed(&mut self, key: String, task: TaskId) -> Verdict {
        let first = *self.tasks_by_key.entry(key).or_insert(task);
        require(first == task, DURABLE, || format!("task {first} was acknowledged, but its key now names {task}"))
    }

    fn settled(&mut self, report: &TaskReport) -> Verdict {
        let task = report.task;
        let error = report.error.as_ref();
        let outcome = (report.outcome, report.result.clone(), error.map(|error| error.code));
        let first = self.outcomes.entry(task).or_insert_with(|| outcome.clone());
        require(*first == outcome, ONCE, || format!("task {task} ended as {first:?}, and then as {outcome:?}"))?;
        if error.is_some_and(|error| error.may_have_run == Some(false)) {
            self.never_ran.insert(task);
            require(!self.started.contains_key(&task), NO_BLIND_REPLAY, || {
                format!("task {task} ran, but its sender was told that it had not")
            })?;
        }
        Ok(())
    }

    fn called(&mut self, call: &CallSeen) -> Verdict {
        // A plain read leaves no record, so after a crash its key may go to another call.
        if call.replay_safe && call.access < rhizo_schemas::fleet::Access::Write {
            return Ok(());
        }
        let operation = &call.operation;
        let asked = (call.operation.clone(), call.input.clone());
        let Some(earlier) = self.executed.insert(call.key.clone(), asked.clone()) else { return Ok(()) };
        require(call.replay_safe, NO_BLIND_REPLAY, || {
            format!("`{operation}` was started twice with {}, and is not replay-safe", call.input)
        })?;
        // A handler can reuse a key by mistake. The runtime refuses that for `mesh`, and makes all other keys itself.
        require(earlier == asked || operation.starts_with("mesh."), NO_BLIND_REPLAY, || {
            format!("one idempotency key was given to {earlier:?} and to {asked:?}")
        })
    }
}
