//! What a script has open, worked out from its steps alone. Replaying a journal rebuilds it.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_schemas::{CallVerdict, Error, ErrorCode, Timestamp, fleet::PassLimits};

use super::{
    journal::Entry,
    report::{Failure, Tally},
};
use crate::ports::{Input, Output};

pub(super) struct Book {
    limits: PassLimits,
    /// Each open call's operation and input.
    calls: BTreeMap<u32, (String, String)>,
    calls_made: u32,
    call_bytes: usize,
    timers: BTreeMap<u32, Timestamp>,
    timers_by_time: BTreeSet<(Timestamp, u32)>,
    /// The time at which the timers were last looked at.
    now: Timestamp,
    pub(super) tally: Tally,
    pub(super) end: Option<Result<String, Failure>>,
}

impl Book {
    pub(super) fn new(limits: PassLimits, tally: Tally) -> Self {
        Self {
            limits,
            calls: BTreeMap::new(),
            calls_made: 0,
            call_bytes: 0,
            timers: BTreeMap::new(),
            timers_by_time: BTreeSet::new(),
            now: Timestamp::default(),
            tally,
            end: None,
        }
    }

    pub(super) fn take_step(&mut self, Entry { step, denied, .. }: &Entry, outputs: Vec<Output>) {
        self.set_time(step.now);
        self.take_inputs(&step.inputs, denied);
        for output in outputs {
            match output {
                Output::Log(line) => self.tally.write(line),
                Output::LogsCut => self.tally.log.cut(),
                _ if self.end.is_some() => {}
                Output::Call { id, operation, input } => {
                    self.end = self.open_call(id, operation, input).err().map(|error| Err(error.into()));
                }
                Output::SetTimer(id, delay) => {
                    self.timers.insert(id, step.now + delay);
                    self.timers_by_time.insert((step.now + delay, id));
                }
                Output::ClearTimer(id) => self.clear_timer(id),
                Output::Returned(result) => self.end = Some(Ok(result)),
                Output::Threw { error, place } => self.end = Some(Err(Failure::thrown(error, place))),
                Output::Stopped(error) => self.end = Some(Err(error.into())),
            }
        }
    }

    /// `denied` holds the calls among them that never ran.
    pub(super) fn take_inputs(&mut self, inputs: &[Input], denied: &[u32]) {
        for input in inputs {
            let (id, error) = match input {
                Input::Start(_) => continue,
                Input::Timer(id) => {
                    self.clear_timer(*id);
                    continue;
                }
                Input::Resolve(id, _) => (id, None),
                Input::Reject(id, error) => (id, Some(error)),
            };
            self.call_bytes -= self.calls.remove(id).map_or(0, |(operation, input)| operation.len() + input.len());
            self.tally.settle(*id, error, if denied.contains(id) { CallVerdict::Deny } else { CallVerdict::Allow });
        }
    }

    fn open_call(&mut self, id: u32, operation: String, input: String) -> Result<(), Error> {
        if id != self.calls_made {
            return Err(Error::new(ErrorCode::BadResponse, "the engine numbered a call out of order"));
        }
        if id >= self.limits.calls {
            let message = format!("the pass has made its {id} calls; make fewer, or raise `limits.pass.calls`");
            return Err(Error::new(ErrorCode::CallLimit, message));
        }
        self.call_bytes += operation.len() + input.len();
        if self.call_bytes as u64 > self.limits.memory {
            let message =
                "the inputs of the pass's open calls are larger than its memory; await some before making more";
            return Err(Error::new(ErrorCode::MemoryExceeded, message));
        }
        self.tally.open(&operation, &input);
        self.calls_made += 1;
        self.calls.insert(id, (operation, input));
        Ok(())
    }

    /// Where the clock has been set back, the timers go back with it, so that none waits for the time between.
    pub(super) fn set_time(&mut self, now: Timestamp) {
        if now < self.now {
            for due in self.timers.values_mut() {
                *due = now + due.since(self.now);
            }
            self.timers_by_time = self.timers.iter().map(|(id, due)| (*due, *id)).collect();
        }
        self.now = now;
    }

    fn clear_timer(&mut self, id: u32) {
        self.timers.remove(&id).map(|due| self.timers_by_time.remove(&(due, id)));
    }

    pub(super) fn clear_timers(&mut self) {
        self.timers.clear();
        self.timers_by_time.clear();
    }

    pub(super) fn is_stuck(&self) -> bool {
        self.calls.is_empty() && self.timers.is_empty()
    }

    pub(super) fn call(&self, id: u32) -> Option<(&str, &str)> {
        self.calls.get(&id).map(|(operation, input)| (operation.as_str(), input.as_str()))
    }

    pub(super) fn calls_from(&self, first: u32) -> impl Iterator<Item = (u32, &str)> {
        self.calls.range(first..).map(|(id, (operation, _))| (*id, operation.as_str()))
    }

    pub(super) fn next_timer(&self) -> Option<Timestamp> {
        self.timers_by_time.first().map(|(due, _)| *due)
    }

    pub(super) fn timers_due(&self, now: Timestamp) -> impl Iterator<Item = u32> {
        self.timers_by_time.range(..=(now, u32::MAX)).map(|(_, id)| *id)
    }
}
