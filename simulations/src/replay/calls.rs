//! Matching each live call with a recorded one, and giving it that answer.

use std::{future::pending, time::Duration};

use rhizo_actors::ports::{CallRefused, CallSeen, Running};
use rhizo_ledger::rules::json::plain;
use rhizo_schemas::{
    Approval, ApprovalKind, Decision, Error, ErrorCode, TaskId,
    recording::{RecordedCall, runs_live},
};
use serde_json::Value;
use tokio::time::{sleep, sleep_until};

use super::{Asked, Replay, contrast, depart, shown, stop};
use crate::{
    sim::MAX_SPAN,
    world::{World, lock},
};

const RECEIVE: &str = "mesh.receive";

/// A live call.
#[derive(Clone, Copy)]
struct Made<'a> {
    task: TaskId,
    operation: &'a str,
    input: &'a Value,
}

impl<'a> Made<'a> {
    fn of(call: &'a CallSeen) -> Self {
        Self { task: call.compensates.unwrap_or(call.task), operation: &call.operation, input: &call.input }
    }
}

fn code_of(call: &RecordedCall) -> Option<ErrorCode> {
    call.error.as_ref().map(|error| error.code)
}

/// Whether a replay without faults has to make this call. One that was cut off may come a moment too late.
fn is_due(call: &RecordedCall) -> bool {
    !runs_live(&call.operation) && code_of(call) != Some(ErrorCode::Cancelled)
}

fn describe(call: &RecordedCall) -> String {
    format!("`{}` {}", call.operation, call.input.as_ref().map(shown).unwrap_or_default())
}

impl Replay {
    /// The recorded calls of a task that no live call has been given, with their places.
    fn unmade(&self, task: TaskId) -> Vec<(usize, &RecordedCall)> {
        let state = lock(&self.state);
        let Some(playing) = state.tasks.get(&task) else { return Vec::new() };
        let calls = &self.recorded.at(playing.place).calls;
        let mut is_given = vec![false; calls.len()];
        for &place in playing.calls.values() {
            is_given[place] = true;
        }
        calls.iter().enumerate().filter(|(place, _)| !is_given[*place]).collect()
    }

    pub(super) fn first_unmade(&self, task: TaskId) -> Option<String> {
        self.unmade(task).into_iter().find(|(_, call)| is_due(call)).map(|(_, call)| describe(call))
    }

    fn fits(&self, recorded: &RecordedCall, made: Made<'_>) -> bool {
        let is_same = |input| lock(&self.state).ids.unify(input, made.input, &self.recorded.ids);
        recorded.operation == made.operation && recorded.input.as_ref().is_none_or(is_same)
    }

    /// The first recorded call that fits and is `wanted`. After a fault, a call may well be made again.
    fn find(
        &self,
        world: &World,
        made: Made<'_>,
        wanted: impl Fn(&RecordedCall) -> bool,
    ) -> Option<(usize, &RecordedCall)> {
        let all = self.played_by(made.task)?.calls.iter().enumerate();
        let again = all.take(if world.has_met_a_fault() { usize::MAX } else { 0 });
        self.unmade(made.task).into_iter().chain(again).find(|(_, call)| wanted(call) && self.fits(call, made))
    }

    fn given(&self, call: &CallSeen) -> Option<&RecordedCall> {
        let state = lock(&self.state);
        let playing = state.tasks.get(&Made::of(call).task)?;
        self.recorded.at(playing.place).calls.get(*playing.calls.get(&call.key)?)
    }

    fn give(&self, task: TaskId, key: String, place: usize) {
        if let Some(playing) = lock(&self.state).tasks.get_mut(&task) {
            playing.calls.insert(key, place);
        }
    }

    /// A recorded answer, with live ids.
    fn answer_of(&self, call: &RecordedCall) -> Result<Value, Error> {
        call.error.clone().map_or_else(|| Ok(lock(&self.state).ids.value(&call.result)), Err)
    }

    /// The recorded answer to a call that does not run live. A wait for a signal is left to [`finish`](Self::finish).
    pub(crate) async fn answer(&self, world: &World, call: &CallSeen) -> Option<Result<Value, Error>> {
        if call.operation == RECEIVE {
            return None;
        }
        if !call.confirm && self.recorded.recording.tools.get(&call.operation).is_some_and(|labels| labels.confirm) {
            return stop(world, format!("`{}` ran unasked, and in the recording it needed a person", call.operation))
                .await;
        }
        let made = Made::of(call);
        let recorded = match self.given(call).filter(|given| self.fits(given, made)) {
            Some(given) => given,
            None => match self.next_for(world, made) {
                Ok((place, recorded)) => {
                    self.give(made.task, call.key.clone(), place);
                    recorded
                }
                Err(_) if self.played_by(made.task).is_some_and(|task| task.was_cut_off()) => pending().await,
                Err(difference) => {
                    stop(world, format!("`{}` called `{}` with {difference}", call.agent, call.operation)).await
                }
            },
        };
        // Whatever cancelled it in the recording does so again.
        if code_of(recorded) == Some(ErrorCode::Cancelled) {
            return pending().await;
        }
        Some(self.answer_of(recorded))
    }

    /// The recorded call that a new one is. The error says what the recording has in its place.
    fn next_for(&self, world: &World, made: Made<'_>) -> Result<(usize, &RecordedCall), String> {
        let unmade = self.unmade(made.task);
        let Some((place, found)) = self.find(world, made, |_| true) else {
            let nearest = unmade.iter().find(|(_, call)| call.operation == made.operation);
            let recorded =
                nearest.and_then(|(_, call)| call.input.as_ref()).map(|input| lock(&self.state).ids.value(input));
            return Err(contrast(made.input, recorded.as_ref()));
        };
        // A call follows those before it for as far back as none of them overlapped.
        let calls = self.played_by(made.task).map_or(&[][..], |task| &task.calls);
        let first_in_line = calls[..=place].iter().rposition(|call| call.overlaps).map_or(0, |last| last + 1);
        let skipped = unmade.iter().find(|(earlier, call)| (first_in_line..place).contains(earlier) && is_due(call));
        if let Some((_, skipped)) = skipped.filter(|_| !world.has_met_a_fault()) {
            return Err(format!("{}, and the recording first has {}", shown(made.input), describe(skipped)));
        }
        Ok((place, found))
    }

    /// Takes as long as the recorded call did, or runs one that has no recorded answer.
    pub(crate) async fn finish(
        &self,
        world: &World,
        call: &CallSeen,
        answer: Option<Result<Value, Error>>,
        real: Running,
    ) -> Result<Value, Error> {
        match (answer, self.given(call)) {
            // Later tasks work in the workspace that this makes.
            (Some(Ok(_)), Some(recorded)) if call.operation == "mesh.merge" => {
                let merged = real.await?;
                lock(&self.state).ids.pair(plain(&recorded.result["workspace"]), plain(&merged["workspace"]));
                self.answer_of(recorded)
            }
            (Some(answer), recorded) => {
                let took = Duration::from_millis(recorded.map_or(0, |recorded| recorded.ms)).min(MAX_SPAN);
                world.patience.allow(took);
                sleep(took).await;
                answer
            }
            (None, _) if call.operation == RECEIVE => self.receive(call, real).await,
            (None, _) => real.await,
        }
    }

    /// A wait takes its signal only when that is due, since until then it may be given up. One that got none runs live.
    async fn receive(&self, call: &CallSeen, real: Running) -> Result<Value, Error> {
        let made = Made::of(call);
        if let Some(given) = self.given(call) {
            return self.answer_of(given);
        }
        loop {
            let next = self.unmade(made.task).into_iter().find(|(_, call)| is_due(call) && self.fits(call, made));
            let Some((place, recorded)) = next else { return real.await };
            sleep_until(self.due(made.task, recorded.ms)).await;
            if self.unmade(made.task).iter().any(|(unmade, _)| *unmade == place) {
                self.give(made.task, call.key.clone(), place);
                return self.answer_of(recorded);
            }
        }
    }

    /// Compares what a call has been told, faults and all, with the recording.
    pub(crate) fn told(&self, world: &World, call: &CallSeen, result: &Result<Value, Error>) {
        let made = Made::of(call);
        match (result, self.given(call)) {
            (Err(error), Some(given)) if given.error.as_ref() == Some(error) => {}
            (Err(error), _) => self.failed(world, made, error),
            (Ok(started), _) if call.operation == "mesh.start" => self.started(world, call, started),
            (Ok(report), _) if call.operation == "mesh.wait" => {
                let recorded = plain(&report["task"]).parse().ok().and_then(|task| self.played_by(task));
                if let Some(recorded) = recorded.filter(|recorded| report["outcome"] != recorded.outcome.as_str()) {
                    self.surprise(
                        world,
                        made.task,
                        format!("`{}` ended {}", recorded.agent, plain(&report["outcome"])),
                    );
                }
            }
            (Ok(_), _) => {}
        }
    }

    /// Pairs the id of a started task at once, since its sender may name it before its session begins.
    fn started(&self, world: &World, call: &CallSeen, started: &Value) {
        let task_in = |field| match call.input[field].as_str()? {
            "own" => Some(call.task),
            id => id.parse().ok(),
        };
        let Ok(task) = plain(&started["task"]).parse() else { return };
        let agent = plain(&call.input["to"]);
        let asked = Asked {
            agent: &agent,
            input: &call.input["input"],
            workspace: task_in("workspace"),
            continues: task_in("continue"),
        };
        if let Err(difference) = self.cast(world, task, Some(call.task), asked) {
            depart(world, difference);
        }
    }

    pub(crate) fn refused(&self, world: &World, call: &CallRefused) {
        self.failed(world, Made { task: call.task, operation: &call.operation, input: &call.input }, &call.error);
    }

    /// Takes in an error that the runtime or a fault has given, and that the recording may have too.
    fn failed(&self, world: &World, made: Made<'_>, error: &Error) {
        let recorded = self.find(world, made, |call| code_of(call) == Some(error.code));
        let is_cut_off = error.code == ErrorCode::Cancelled && !world.has_met_a_fault();
        match recorded {
            Some((place, _)) => self.give(made.task, format!("failed {place}"), place),
            None if is_cut_off => {}
            None => self.surprise(world, made.task, format!("`{}` gave {error}", made.operation)),
        }
    }

    /// What the person said in the recording.
    pub(crate) fn decision(&self, approval: &Approval) -> Decision {
        let made = Made { task: approval.task, operation: &approval.operation, input: &approval.input };
        let recorded = self.unmade(made.task).into_iter().map(|(_, call)| call).find(|call| self.fits(call, made));
        match recorded {
            Some(call) if code_of(call) == Some(ErrorCode::Denied) => Decision::Deny,
            _ if approval.kind != ApprovalKind::Question => Decision::Allow,
            // The call is given its recorded answer whatever is said here.
            _ => Decision::Answer(recorded.map_or("yes".into(), |call| plain(&call.result["answer"]))),
        }
    }
}
