//! What a script has open, worked out from its steps alone. Replaying a journal rebuilds it.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_schemas::{CallSummary, Error, ErrorCode, PassReport, Timestamp, fleet::PassLimits, text::clip};

use crate::ports::{Input, Output, Step};

/// The report is an event, so it lists only so many calls and keeps only so much of the log.
const MAX_LISTED_CALLS: usize = 200;
const MAX_LOG_BYTES: usize = 256 * 1024;
const MAX_LOG_LINES: usize = 4096;
const MAX_LINE_BYTES: usize = 16_000;

pub(super) struct Book {
    limits: PassLimits,
    /// Each open call's operation and input.
    calls: BTreeMap<u32, (String, String)>,
    calls_made: u32,
    call_bytes: usize,
    timers: BTreeMap<u32, Timestamp>,
    timers_by_time: BTreeSet<(Timestamp, u32)>,
    report: PassReport,
    log_bytes: usize,
    log_cut: bool,
    pub(super) end: Option<Result<String, Error>>,
}

impl Book {
    pub(super) fn new(limits: PassLimits) -> Self {
        Self {
            limits,
            calls: BTreeMap::new(),
            calls_made: 0,
            call_bytes: 0,
            timers: BTreeMap::new(),
            timers_by_time: BTreeSet::new(),
            report: PassReport::default(),
            log_bytes: 0,
            log_cut: false,
            end: None,
        }
    }

    pub(super) fn take_step(&mut self, step: &Step, outputs: Vec<Output>) {
        self.take_inputs(&step.inputs);
        for output in outputs {
            match output {
                Output::Log(line) => self.log(&line),
                _ if self.end.is_some() => {}
                Output::Call { id, operation, input } => self.end = self.open_call(id, operation, input).err().map(Err),
                Output::SetTimer(id, delay) => {
                    self.timers.insert(id, step.now + delay);
                    self.timers_by_time.insert((step.now + delay, id));
                }
                Output::ClearTimer(id) => self.clear_timer(id),
                Output::End(end) => self.end = Some(end),
            }
        }
    }

    pub(super) fn take_inputs(&mut self, inputs: &[Input]) {
        for input in inputs {
            match input {
                Input::Start(_) => {}
                Input::Resolve(id, _) => self.close_call(*id, None),
                Input::Reject(id, error) => self.close_call(*id, Some(error.code)),
                Input::Timer(id) => self.clear_timer(*id),
            }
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
        if self.report.calls.len() < MAX_LISTED_CALLS {
            // Stands until an answer comes.
            self.report.calls.push(CallSummary::new(&operation, Some(ErrorCode::Cancelled)));
        }
        self.calls_made += 1;
        self.calls.insert(id, (operation, input));
        Ok(())
    }

    fn close_call(&mut self, id: u32, error: Option<ErrorCode>) {
        self.call_bytes -= self.calls.remove(&id).map_or(0, |(operation, input)| operation.len() + input.len());
        if let Some(listed) = self.report.calls.get_mut(id as usize) {
            listed.error = error;
        }
    }

    fn clear_timer(&mut self, id: u32) {
        self.timers.remove(&id).map(|due| self.timers_by_time.remove(&(due, id)));
    }

    fn log(&mut self, line: &str) {
        let line = clip(line, MAX_LINE_BYTES);
        if self.log_cut || self.report.logs.len() == MAX_LOG_LINES || self.log_bytes + line.len() > MAX_LOG_BYTES {
            self.log_cut = true;
        } else {
            self.log_bytes += line.len();
            self.report.logs.push(line.into_owned());
        }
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

    pub(super) fn into_report(mut self) -> PassReport {
        self.report.calls_omitted = self.calls_made - self.report.calls.len() as u32;
        if self.log_cut {
            self.report.logs.push("[the rest of the log was cut]".into());
        }
        self.report
    }
}
