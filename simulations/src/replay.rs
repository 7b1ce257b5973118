//! Playing a recording in place of the world, and noticing where a run departs from it.
//!
//! Before any fault, a departure fails the run. After one, code may well take another path: a task that is told something
//! else than in the recording is *surprised*, and the run ends as not covered once it needs an answer that nobody gave.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use rhizo_actors::ports::{CallRefused, CallSeen, ModelError, ModelResponse, Running, SessionSeen};
use rhizo_ledger::rules::json::plain;
use rhizo_schemas::{
    Approval, ApprovalKind, Decision, Error, ErrorCode, Outcome, TaskId,
    recording::{RecordedCall, RecordedTask, Recording, runs_live},
    text::clip,
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    SimTask, ToolStub,
    history::{What, bare},
    ids::{Ids, ids_in, sorted},
    invariants::AS_RECORDED,
    sim::{MAX_SPAN, is_own},
    stubs::Answers,
    timeline::parting,
    world::{World, lock},
};

/// A recording, as all runs of a simulation share it.
pub(crate) struct Recorded {
    pub(crate) recording: Recording,
    /// Every id that it holds.
    ids: BTreeSet<String>,
}

impl Recorded {
    pub(crate) fn new(recording: Recording) -> Self {
        let ids = ids_in(&json!(recording).to_string()).into_iter().map(String::from).collect();
        Self { recording, ids }
    }

    /// The recorded task, for the operator to send.
    pub(crate) fn task(&self) -> SimTask {
        let RecordedTask { agent, input, outcome, result, .. } = &self.recording.task;
        let task = SimTask::new(agent, input.clone());
        match outcome {
            Outcome::Completed => task.result(result.clone()),
            // That it fails without faults is part of the recording.
            _ => task.outcomes([Outcome::Completed, Outcome::Failed, Outcome::Cancelled, Outcome::Undeliverable]),
        }
    }

    /// The task at a place: first the operator's, and then those under it.
    fn at(&self, place: usize) -> &RecordedTask {
        place.checked_sub(1).map_or(&self.recording.task, |place| &self.recording.delegated[place])
    }
}

/// A stub for each tool that a recording has called, so that it exists.
pub fn stubs(recording: &Recording) -> BTreeMap<String, ToolStub> {
    let tools = recording.tools.iter().filter(|(name, _)| !is_own(name));
    tools.map(|(name, labels)| (name.clone(), ToolStub::new(Answers::Recorded, *labels))).collect()
}

pub(crate) struct Replay {
    recorded: Arc<Recorded>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    ids: Ids,
    tasks: BTreeMap<TaskId, Playing>,
}

/// A live task that plays a recorded one.
struct Playing {
    place: usize,
    parent: Option<TaskId>,
    began: Instant,
    /// The turn that its model was last asked for.
    turn: usize,
    /// The recorded call that each live one has been given, by key.
    calls: BTreeMap<String, usize>,
    /// The first thing that it was told and the recorded task was not.
    surprise: Option<String>,
}

/// What tells a task from its siblings.
struct Asked<'a> {
    agent: &'a str,
    input: &'a Value,
    workspace: Option<TaskId>,
    continues: Option<TaskId>,
}

/// Tasks and their models.
impl Replay {
    pub(crate) fn new(recorded: Arc<Recorded>) -> Self {
        Self { recorded, state: Mutex::default() }
    }

    /// The recorded task that a live one plays.
    fn played_by(&self, task: TaskId) -> Option<&RecordedTask> {
        lock(&self.state).tasks.get(&task).map(|playing| self.recorded.at(playing.place))
    }

    /// When a recorded time after a task's start has come.
    fn due(&self, task: TaskId, ms: u64) -> Instant {
        let began = lock(&self.state).tasks.get(&task).map_or_else(Instant::now, |playing| playing.began);
        began + Duration::from_millis(ms).min(MAX_SPAN)
    }

    /// Finds the recorded task that a live one plays. The error says how the nearest differs.
    fn cast(&self, world: &World, task: TaskId, parent: Option<TaskId>, asked: Asked<'_>) -> Result<(), String> {
        let state = &mut *lock(&self.state);
        if state.tasks.contains_key(&task) {
            return Ok(());
        }
        let all = if parent.is_some() { 1..1 + self.recorded.recording.delegated.len() } else { 0..1 };
        let of_agent = all.filter(|place| bare(&self.recorded.at(*place).agent) == bare(asked.agent));
        let (played, unplayed): (Vec<_>, Vec<_>) =
            of_agent.partition(|place| state.tasks.values().any(|playing| playing.place == *place));
        // After a fault, a task may well be sent again.
        let again = if world.has_met_a_fault() { &played[..] } else { &[] };
        let live = json!([asked.input, asked.workspace, asked.continues]);
        let is_same = |place: &&usize| {
            let RecordedTask { input, workspace, continues, .. } = self.recorded.at(**place);
            // The operator's task may have gone on from one that is not in the recording.
            let (recorded, live) =
                if parent.is_some() { (&json!([input, workspace, continues]), &live) } else { (input, asked.input) };
            state.ids.unify(recorded, live, &self.recorded.ids)
        };
        let Some(&place) = unplayed.iter().chain(again).find(is_same) else {
            let nearest = unplayed.first().map(|place| state.ids.value(&self.recorded.at(*place).input));
            let how = if nearest.as_ref() == Some(asked.input) {
                format!("{} with another `continue` or `workspace` than in the recording", shown(asked.input))
            } else {
                contrast(asked.input, nearest.as_ref())
            };
            return Err(format!("`{}` was sent {how}", asked.agent));
        };
        let recorded = self.recorded.at(place);
        state.ids.pair(recorded.id, task);
        state.tasks.insert(
            task,
            Playing { place, parent, began: Instant::now(), turn: 0, calls: BTreeMap::new(), surprise: None },
        );
        world.patience.allow(Duration::from_millis(recorded.ms));
        Ok(())
    }

    /// Runs a task's executor, and compares its end with the recorded one.
    pub(crate) async fn session(&self, world: &World, seen: &SessionSeen, running: Running) -> Result<Value, Error> {
        let SessionSeen { task, parent, agent, input, workspace, continues, .. } = seen;
        let asked = Asked { agent, input, workspace: *workspace, continues: *continues };
        if let Err(difference) = self.cast(world, *task, *parent, asked) {
            return stop(world, difference).await;
        }
        let result = running.await;
        let Some(recorded) = self.played_by(*task) else { return result };
        if recorded.was_cut_off() && result.is_ok() {
            return pending().await;
        }
        if result.is_ok()
            && !world.has_met_a_fault()
            && let Some(unmade) = self.first_unmade(*task)
        {
            return stop(world, format!("`{agent}` has ended without the recorded call {unmade}")).await;
        }
        if let Some(difference) = self.other_end(recorded, &result, parent.is_none()) {
            let parent = lock(&self.state).tasks.get(task).and_then(|playing| playing.parent);
            self.surprise(world, parent.unwrap_or(*task), format!("`{agent}` {difference}"));
        }
        result
    }

    /// How a task has ended otherwise than in the recording. The result of the operator's is left to the scenario.
    fn other_end(&self, recorded: &RecordedTask, result: &Result<Value, Error>, is_operators: bool) -> Option<String> {
        let ids = &mut lock(&self.state).ids;
        match (result, recorded.error) {
            (Ok(_), None) if is_operators => None,
            (Ok(live), None) if ids.unify(&recorded.result, live, &self.recorded.ids) => None,
            (Ok(live), None) => Some(format!("gave {}", contrast(live, Some(&ids.value(&recorded.result))))),
            (Ok(_), Some(code)) => Some(format!("completed, and in the recording it ended with {code}")),
            (Err(error), None) => Some(format!("completed in the recording, and now gave {error}")),
            (Err(_), Some(_)) => None,
        }
    }

    /// Notes that a task has been told something else than in the recording.
    fn surprise(&self, world: &World, task: TaskId, what: String) {
        if !world.has_met_a_fault() {
            return depart(world, what);
        }
        if let Some(playing) = lock(&self.state).tasks.get_mut(&task) {
            playing.surprise.get_or_insert(what);
        }
    }

    /// What a task's model said at one of its turns.
    pub(crate) async fn respond(&self, world: &World, task: TaskId, turn: usize) -> Result<ModelResponse, ModelError> {
        let Some(recorded) = self.played_by(task) else {
            return stop(world, "a model was asked outside a task".into()).await;
        };
        let agent = &recorded.agent;
        let surprise = lock(&self.state).tasks.get_mut(&task).and_then(|playing| {
            playing.turn = turn;
            playing.surprise.clone()
        });
        if let Some(surprise) = surprise {
            return stop(world, format!("the model of `{agent}` never learnt that {surprise}")).await;
        }
        let mut response = match (recorded.responses.get(turn), recorded.error) {
            (Some(response), _) => response.clone(),
            (None, _) if recorded.was_cut_off() => pending().await,
            (None, Some(code)) => return Err(ModelError::permanent(format!("in the recording it ended with {code}"))),
            (None, None) => {
                return stop(world, format!("the model of `{agent}` was asked for a turn {}", turn + 1)).await;
            }
        };
        // So that tasks end in the order that they did.
        if turn + 1 == recorded.responses.len() && response.calls.is_empty() {
            sleep_until(self.due(task, recorded.ms)).await;
        }
        let ids = &lock(&self.state).ids;
        response.text = ids.text(&response.text);
        for call in &mut response.calls {
            call.arguments = ids.text(&call.arguments);
        }
        Ok(response)
    }

    /// How long after a response the operator's note ended the wait of its calls, if one did.
    pub(crate) fn until_note(&self, task: TaskId, turn: usize) -> Option<Duration> {
        let wait = self.played_by(task)?.steered.iter().find(|wait| wait.turn == turn)?;
        Some(Duration::from_millis(wait.ms).min(MAX_SPAN))
    }

    pub(crate) fn is_at_turn(&self, task: TaskId, turn: usize) -> bool {
        lock(&self.state).tasks.get(&task).is_some_and(|playing| playing.turn == turn)
    }

    /// Whether the operator's task may give this. It may give anything once it has been told something new.
    pub(crate) fn allows_result(&self, task: TaskId, expected: &Value, result: &Value) -> bool {
        let state = &mut *lock(&self.state);
        let is_surprised = state.tasks.get(&task).is_some_and(|playing| playing.surprise.is_some());
        is_surprised || state.ids.unify(expected, result, &self.recorded.ids)
    }

    /// At the end of a run without faults, every recorded task must have been sent.
    pub(crate) fn settle(&self, world: &World) {
        let played: BTreeSet<usize> = lock(&self.state).tasks.values().map(|playing| playing.place).collect();
        let mut delegated = self.recorded.recording.delegated.iter().zip(1..);
        if !world.has_met_a_fault()
            && let Some((unsent, _)) = delegated.find(|(task, place)| !task.was_cut_off() && !played.contains(place))
        {
            depart(
                world,
                format!("`{}` was never sent {}, as it was in the recording", unsent.agent, shown(&unsent.input)),
            );
        }
    }
}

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

/// Giving each call its recorded answer.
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

    fn first_unmade(&self, task: TaskId) -> Option<String> {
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

/// Ends the run where it leaves its recording.
fn depart(world: &World, what: String) {
    if world.cut_short.is_cancelled() {
        return;
    }
    if world.has_met_a_fault() {
        world.see(None, What::NotCovered(what));
    } else {
        world.broken(None, AS_RECORDED, what);
    }
    world.cut_short.cancel();
}

/// Ends the run, for a caller that has no answer to give.
async fn stop<T>(world: &World, what: String) -> T {
    depart(world, what);
    pending().await
}

fn shown(value: &Value) -> String {
    clip(&value.to_string(), 200).into_owned()
}

/// A live value, and what the recording has in its place.
fn contrast(live: &Value, recorded: Option<&Value>) -> String {
    match recorded {
        Some(recorded) => {
            let (live, recorded) = parting(&sorted(live), &sorted(recorded));
            format!("{live}, and the recording has {recorded}")
        }
        None => format!("{}, which the recording lacks", shown(live)),
    }
}
