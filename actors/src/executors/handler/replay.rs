//! Takes a handler through its record again.
//!
//! Each answer waits until the steps before it have been repeated, so concurrent calls end in the order that they did.
//! A new effect waits until each effect in the record that it could stand for has been asked for again.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::poll_fn,
    sync::Mutex,
    task::{Poll, Waker},
    time::Duration,
};

use rhizo_ledger::rules::outcome;
use rhizo_schemas::{Error, ErrorCode};

use super::{
    naming::Call,
    record::{CLOSURE, Effect, Record, Step, Unlisted},
    watch::Watch,
};
use crate::sync::lock;

/// What a handler that waits for something of its own gets to repeat its calls, beyond twice the time that they took.
const MARGIN: Duration = Duration::from_secs(30);

/// A call in the record.
pub(super) struct Had {
    pub(super) key: String,
    pub(super) is_effect: bool,
    asked_at: usize,
    /// The step of its answer, if it got one.
    pub(super) told_at: Option<usize>,
}

/// What a call waits to do.
pub(super) enum Gate {
    /// To give the answer of this step.
    Answer(usize),
    /// To give an answer that the record lacks, which comes after all that it has.
    NewAnswer,
    /// To have an effect that the record lacks.
    NewEffect(Effect),
}

pub(super) struct Replay {
    state: Mutex<State>,
    patience: Duration,
    /// Whether any call came from a spawned task, of which a [`Watch`] sees nothing.
    has_spawned: bool,
}

#[derive(Default)]
struct State {
    /// The calls that have yet to be repeated, by name.
    had: BTreeMap<String, Had>,
    /// The effects among them, by step.
    owed: BTreeMap<usize, Effect>,
    unlisted: Vec<Unlisted>,
    has_all_unlisted: bool,
    /// Whether each step has been repeated.
    repeated: Vec<bool>,
    /// The first step that has been neither repeated nor skipped.
    next: usize,
    /// The steps whose answers have been asked for and not yet given. They keep their order even if others are skipped.
    expected: BTreeSet<usize>,
    waiters: BTreeMap<u64, Waiter>,
    waiters_made: u64,
    /// The new effects that were held back, in order.
    held: Vec<Effect>,
    /// The handler has ended, so what still waits never goes on.
    has_ended: bool,
}

struct Waiter {
    gate: Gate,
    waker: Option<Waker>,
}

/// Takes a waiter off the list, also if its call is dropped.
struct Waiting<'a>(&'a Replay, u64);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).waiters.remove(&self.1);
    }
}

/// Keeps later answers behind one that is on its way.
pub(super) struct Expected<'a>(&'a Replay, usize);

impl Drop for Expected<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.expected.remove(&self.1);
        state.wake();
    }
}

impl Replay {
    pub(super) fn new(record: Record) -> Self {
        let took = record.calls().map(|asked| asked.after).fold(record.unlisted_after, Duration::max);
        let has_spawned = record.calls().any(|asked| asked.is_spawned);
        let mut state = State {
            repeated: vec![false; record.steps.len()],
            unlisted: record.unlisted,
            has_all_unlisted: record.has_all_unlisted,
            ..State::default()
        };
        for (place, step) in record.steps.into_iter().enumerate() {
            state.take(place, step);
        }
        state.advance();
        Self { state: Mutex::new(state), patience: MARGIN + 2 * took, has_spawned }
    }

    /// Ends the waits of a handler's spawned tasks, since the handler has ended.
    pub(super) fn close(&self) {
        let mut state = lock(&self.state);
        state.has_ended = true;
        state.wake();
    }

    pub(super) fn expect(&self, step: usize) -> Expected<'_> {
        lock(&self.state).expected.insert(step);
        Expected(self, step)
    }

    /// How long the handler may take to repeat its calls.
    pub(super) fn patience(&self) -> Duration {
        self.patience
    }

    /// Whether nothing can be held back any more.
    pub(super) fn is_over(&self) -> bool {
        let state = lock(&self.state);
        state.next == state.repeated.len()
            && state.expected.is_empty()
            && state.owed.is_empty()
            && !state.owes_unlisted()
    }

    /// Counts the call of this name as repeated, if the record has it.
    pub(super) fn claim(&self, name: &str) -> Option<Had> {
        let mut state = lock(&self.state);
        let had = state.had.remove(name)?;
        state.owed.remove(&had.asked_at);
        state.repeated[had.asked_at] = true;
        state.advance();
        Some(had)
    }

    /// Counts a call as repeated if it is an unlisted effect, and returns the key that it had.
    pub(super) fn adopt(&self, call: &Call) -> Option<String> {
        let mut state = lock(&self.state);
        let same = state.unlisted.iter().position(|it| it.key == call.key);
        let place = same.or_else(|| state.unlisted.iter().position(|it| it.resembles(call)))?;
        let adopted = state.unlisted.remove(place);
        state.wake();
        Some(adopted.key)
    }

    /// Waits until the gate is open, and goes through it.
    pub(super) async fn pass(&self, gate: Gate) -> Result<(), Error> {
        let id = lock(&self.state).enqueue(gate);
        let _waiting = Waiting(self, id);
        poll_fn(|cx| lock(&self.state).poll(id, cx.waker())).await
    }

    /// How many of a watch's wakers are held at these gates. With spawned tasks that says nothing, so there is no count.
    pub(super) fn wakers_of(&self, watch: &Watch) -> Option<usize> {
        if self.has_spawned {
            return None;
        }
        let state = lock(&self.state);
        Some(state.waiters.values().filter(|waiter| waiter.waker.as_ref().is_some_and(|it| watch.gave(it))).count())
    }

    /// Gives up on the steps before the first answer that waits. Returns whether one does.
    pub(super) fn skip_to_next_answer(&self) -> bool {
        let mut state = lock(&self.state);
        let Some(step) = state.first_waiting_answer() else { return false };
        state.next = state.next.max(step);
        state.expected.retain(|expected| *expected >= step);
        state.advance();
        true
    }

    /// Gives up on the order of all answers. Returns whether one was waiting.
    pub(super) fn skip_to_end(&self) -> bool {
        let mut state = lock(&self.state);
        let was_waiting = state.first_waiting_answer().is_some();
        state.next = state.repeated.len();
        state.expected.clear();
        state.advance();
        was_waiting
    }

    /// The error to end with, if a new effect is held back for one that the handler has not asked for again.
    pub(super) fn divergence(&self) -> Option<Error> {
        let state = lock(&self.state);
        let new = state.held.iter().find(|effect| !state.allows(effect))?;
        let in_the_way = || state.owed.values().filter(|had| had.holds_back(new));
        let had = match in_the_way().find(|had| had.operation == new.operation).or(in_the_way().next()) {
            Some(had) => had.describe(),
            None => "a call whose input was not kept".into(),
        };
        let message = format!(
            "the resumed handler asked for {}, but its earlier run had asked for {had}. \
             The new call was not made; check what the earlier one did before sending the task again",
            new.describe()
        );
        Some(Error::new(ErrorCode::ReplayDiverged, message))
    }
}

impl State {
    /// Takes in one step of the record. One that no run could repeat counts as repeated.
    fn take(&mut self, place: usize, step: Step) {
        match step {
            Step::Asked(asked) if !self.had.contains_key(&asked.name) => {
                let had = Had { key: asked.key, is_effect: asked.effect.is_some(), asked_at: place, told_at: None };
                self.had.insert(asked.name, had);
                if let Some(effect) = asked.effect {
                    self.owed.insert(place, effect);
                }
            }
            Step::Asked(_) => self.repeated[place] = true,
            Step::Told(name) => match self.had.get_mut(&name) {
                Some(had) if had.told_at.is_none() => had.told_at = Some(place),
                _ => self.repeated[place] = true,
            },
        }
    }

    fn enqueue(&mut self, gate: Gate) -> u64 {
        if let Gate::NewEffect(effect) = &gate
            && !self.allows(effect)
        {
            self.held.push(effect.clone());
        }
        self.waiters_made += 1;
        self.waiters.insert(self.waiters_made, Waiter { gate, waker: None });
        self.waiters_made
    }

    fn poll(&mut self, id: u64, waker: &Waker) -> Poll<Result<(), Error>> {
        let Some(Waiter { gate, .. }) = self.waiters.remove(&id) else { return Poll::Ready(Ok(())) };
        if self.is_open(&gate) {
            if let Gate::Answer(step) = gate {
                self.repeated[step] = true;
                self.advance();
            }
            return Poll::Ready(Ok(()));
        }
        if self.has_ended {
            return Poll::Ready(Err(outcome::task_has_ended()));
        }
        self.waiters.insert(id, Waiter { gate, waker: Some(waker.clone()) });
        Poll::Pending
    }

    fn is_open(&self, gate: &Gate) -> bool {
        match gate {
            Gate::Answer(step) => *step <= self.next && self.expected.first().is_none_or(|first| first >= step),
            Gate::NewAnswer => self.next == self.repeated.len() && self.expected.is_empty(),
            Gate::NewEffect(effect) => self.allows(effect),
        }
    }

    /// Not every call of `mesh` leaves a row, so one that is not among the unlisted may still be a repeat. No closure is.
    fn allows(&self, new: &Effect) -> bool {
        !self.owed.values().any(|had| had.holds_back(new))
            && (new.operation.starts_with("mesh.") || new.operation == CLOSURE || !self.owes_unlisted())
    }

    fn owes_unlisted(&self) -> bool {
        self.has_all_unlisted && self.unlisted.iter().any(|it| it.fingerprint.is_none())
    }

    fn first_waiting_answer(&self) -> Option<usize> {
        let step = |waiter: &Waiter| match waiter.gate {
            Gate::Answer(step) => Some(step),
            Gate::NewAnswer => Some(self.repeated.len()),
            Gate::NewEffect(_) => None,
        };
        self.waiters.values().filter(|waiter| !self.is_open(&waiter.gate)).filter_map(step).min()
    }

    fn advance(&mut self) {
        while self.repeated.get(self.next) == Some(&true) {
            self.next += 1;
        }
        self.wake();
    }

    fn wake(&mut self) {
        let mut waiters = std::mem::take(&mut self.waiters);
        for waiter in waiters.values_mut().filter(|waiter| self.has_ended || self.is_open(&waiter.gate)) {
            if let Some(waker) = waiter.waker.take() {
                waker.wake();
            }
        }
        self.waiters = waiters;
    }
}
