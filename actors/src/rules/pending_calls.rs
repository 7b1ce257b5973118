//! What a script has open, worked out from its steps alone. Replaying a journal rebuilds it.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_schemas::{CallVerdict, Error, ErrorCode, Timestamp};

use crate::ports::{Input, Output, Step};

/// Is told what a script does.
pub(crate) trait Observer {
    fn logged(&mut self, line: String);
    /// The engine has dropped some lines.
    fn logs_cut(&mut self) {}
    fn opened(&mut self, _operation: &str, _input: &str) {}
    fn settled(&mut self, _id: u32, _error: Option<&Error>, _verdict: CallVerdict) {}
}

/// How a script has ended.
pub(crate) enum ScriptEnd {
    /// With this JSON text.
    Returned(String),
    /// With an error that it did not catch, and where that arose.
    Threw { error: Error, place: String },
    /// It was stopped from outside.
    Stopped(Error),
}

/// The one reading of a sandbox's outputs, for a pass and for an extension alike.
pub(crate) struct PendingCalls<O> {
    max_calls: u32,
    /// The most that the inputs of the open calls may take together.
    max_call_bytes: u64,
    /// Each open call's operation and input.
    calls: BTreeMap<u32, (String, String)>,
    /// The options of those among them that are steps.
    steps: BTreeMap<u32, String>,
    calls_made: u32,
    call_bytes: usize,
    timers: BTreeMap<u32, Timestamp>,
    timers_by_time: BTreeSet<(Timestamp, u32)>,
    /// The time at which the timers were last looked at.
    now: Timestamp,
    /// Whether the timers have been moved since the last step, so that a replay would move them again.
    pub(crate) were_timers_moved: bool,
    pub(crate) observer: O,
    end: Option<ScriptEnd>,
}

impl<O: Observer> PendingCalls<O> {
    pub(crate) fn new(max_calls: u32, max_call_bytes: u64, observer: O) -> Self {
        Self {
            max_calls,
            max_call_bytes,
            calls: BTreeMap::new(),
            steps: BTreeMap::new(),
            calls_made: 0,
            call_bytes: 0,
            timers: BTreeMap::new(),
            timers_by_time: BTreeSet::new(),
            now: Timestamp::default(),
            were_timers_moved: false,
            observer,
            end: None,
        }
    }

    /// Takes in what the script was told in one step, and what it did then.
    pub(crate) fn take_step(&mut self, step: &Step, denied: &[u32], outputs: Vec<Output>) {
        self.set_time(step.now);
        self.were_timers_moved = false;
        self.take_inputs(&step.inputs, denied);
        for output in outputs {
            match output {
                Output::Log(line) => self.observer.logged(line),
                Output::LogsCut => self.observer.logs_cut(),
                Output::State(_) => {}
                _ if self.end.is_some() => {}
                Output::Call { id, operation, input, step } => {
                    if let Some(step) = step {
                        self.call_bytes += step.len();
                        self.steps.insert(id, step);
                    }
                    self.end = self.open_call(id, operation, input).err().map(ScriptEnd::Stopped);
                }
                Output::SetTimer(id, delay) => {
                    self.timers.insert(id, step.now + delay);
                    self.timers_by_time.insert((step.now + delay, id));
                }
                Output::ClearTimer(id) => self.clear_timer(id),
                Output::Returned(result) => self.end = Some(ScriptEnd::Returned(result)),
                Output::Threw { error, place } => self.end = Some(ScriptEnd::Threw { error, place }),
                Output::Stopped(error) => self.end = Some(ScriptEnd::Stopped(error)),
            }
        }
    }

    /// How the script has ended, if it has or if nothing can make it go on.
    pub(crate) fn take_end(&mut self) -> Option<ScriptEnd> {
        if self.end.is_none() && self.calls.is_empty() && self.timers.is_empty() {
            let message = "the script awaits a promise that nothing can settle: it has no open call or timer";
            return Some(ScriptEnd::Stopped(Error::new(ErrorCode::NeverSettled, message)));
        }
        self.end.take()
    }

    /// `denied` holds the calls among them that never ran.
    pub(crate) fn take_inputs(&mut self, inputs: &[Input], denied: &[u32]) {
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
            self.call_bytes -= self.steps.remove(id).map_or(0, |step| step.len());
            self.observer.settled(*id, error, if denied.contains(id) { CallVerdict::Deny } else { CallVerdict::Allow });
        }
    }

    fn open_call(&mut self, id: u32, operation: String, input: String) -> Result<(), Error> {
        if id != self.calls_made {
            return Err(Error::new(ErrorCode::BadResponse, "the engine numbered a call out of order"));
        }
        if id >= self.max_calls {
            let message = format!("the pass has made its {id} calls; make fewer, or raise `limits.pass.calls`");
            return Err(Error::new(ErrorCode::CallLimit, message));
        }
        self.call_bytes += operation.len() + input.len();
        if self.call_bytes as u64 > self.max_call_bytes {
            let message =
                "the inputs of the pass's open calls are larger than its memory; await some before making more";
            return Err(Error::new(ErrorCode::MemoryExceeded, message));
        }
        self.observer.opened(&operation, &input);
        self.calls_made += 1;
        self.calls.insert(id, (operation, input));
        Ok(())
    }

    /// Where the clock has been set back, the timers go back with it, so that none waits for the time between.
    pub(crate) fn set_time(&mut self, now: Timestamp) {
        if now < self.now {
            self.were_timers_moved = true;
            for due in self.timers.values_mut() {
                *due = now + due.since(self.now);
            }
            self.timers_by_time = self.timers.iter().map(|(id, due)| (*due, *id)).collect();
        }
        self.now = now;
    }

    fn clear_timer(&mut self, id: u32) {
        if let Some(due) = self.timers.remove(&id) {
            self.timers_by_time.remove(&(due, id));
        }
    }

    pub(crate) fn clear_timers(&mut self) {
        self.timers.clear();
        self.timers_by_time.clear();
    }

    pub(crate) fn call(&self, id: u32) -> Option<(&str, &str)> {
        self.calls.get(&id).map(|(operation, input)| (operation.as_str(), input.as_str()))
    }

    /// The options of an open call that is a step, as JSON text.
    pub(crate) fn step(&self, id: u32) -> Option<&str> {
        self.steps.get(&id).map(String::as_str)
    }

    /// The number, operation and input of each open call, from the one numbered `first`.
    pub(crate) fn calls_from(&self, first: u32) -> impl Iterator<Item = (u32, &str, &str)> {
        self.calls.range(first..).map(|(id, (operation, input))| (*id, operation.as_str(), input.as_str()))
    }

    pub(crate) fn next_timer(&self) -> Option<Timestamp> {
        self.timers_by_time.first().map(|(due, _)| *due)
    }

    pub(crate) fn timers_due(&self, now: Timestamp) -> impl Iterator<Item = u32> {
        self.timers_by_time.range(..=(now, u32::MAX)).map(|(_, id)| *id)
    }
}
