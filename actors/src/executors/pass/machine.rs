//! A sandbox and its journal. Either the sandbox is in memory, or the journal can rebuild it.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use rhizo_schemas::{Error, ErrorCode, fleet::Bytes};

use super::{
    Script,
    book::Book,
    journal::{self, Entry, Journal},
};
use crate::{
    calls::{Execution, Stopwatch, Work},
    env::Env,
    ports::{Engine, Input, Output, Sandbox, Start, Step, Stepped},
    rules::outcome,
};

/// Each sandbox takes gigabytes of address space. Past this many, those that wait do so as journals.
const MAX_RESIDENT: usize = 512;

/// A sandbox, counted for as long as it lives.
struct Resident(Box<dyn Sandbox>, Arc<Env>);

impl Drop for Resident {
    fn drop(&mut self) {
        self.1.sandboxes.fetch_sub(1, Ordering::Relaxed);
    }
}

pub(super) struct Machine {
    work: Arc<Work>,
    execution: Arc<Execution>,
    stopwatch: Arc<Stopwatch>,
    sandbox: Option<Resident>,
    journal: Journal,
}

impl Machine {
    pub(super) fn new(work: Arc<Work>, execution: Arc<Execution>, stopwatch: Arc<Stopwatch>) -> Self {
        Self {
            journal: Journal::new(work.job.task(), execution.key.clone()),
            work,
            execution,
            stopwatch,
            sandbox: None,
        }
    }

    /// Replays the journal if there is one, with the source that it holds. Otherwise starts the script.
    pub(super) async fn begin(&mut self, script: Script, book: &mut Book) -> Result<(), Error> {
        let env = self.work.env.clone();
        let entries = if self.work.job.row.started { self.journal.load(&env).await? } else { Vec::new() };
        if !entries.is_empty() {
            return self.replay(entries, Some(book)).await;
        }
        let (size, limit) = (script.source.len() as u64, self.execution.limits.source);
        if size > limit {
            let message = format!("the source is {size} bytes, over the limit of {}; keep data in files", Bytes(limit));
            return Err(Error::new(ErrorCode::SourceInvalid, message));
        }
        self.execution.code.get_or_init(|| script.source.clone());
        let start = Start {
            source: script.source,
            task: script.task.map(|task| task.to_string()),
            modules: self.execution.catalog.lease.globals(),
            probed: self.execution.catalog.probed(),
            seed: env.random(),
            engine: self.engine()?.version().into(),
            edition: Start::EDITION,
        };
        self.open().await?;
        self.step(vec![Input::Start(start)], Vec::new(), book).await
    }

    pub(super) async fn step(&mut self, inputs: Vec<Input>, denied: Vec<u32>, book: &mut Book) -> Result<(), Error> {
        let (step, left) = (Step { now: self.work.env.clock.now(), inputs }, self.stopwatch.left());
        let stepping = async {
            if self.sandbox.is_none() {
                let entries = self.journal.load(&self.work.env).await?;
                self.replay(entries, None).await?;
            }
            self.run(&step, left).await
        };
        // Calls that have ended belong in the report, also if the script never hears of them.
        let Stepped { outputs, took } = stepping.await.inspect_err(|_| book.take_inputs(&step.inputs, &denied))?;
        self.stopwatch.lower_to(left.saturating_sub(took));
        let entry = Entry { asked: journal::asked(&outputs), step, denied };
        book.take_step(&entry, outputs);
        self.journal.push(&entry);
        Ok(())
    }

    pub(super) fn commit_journal(&mut self) -> Result<(), Error> {
        self.journal.commit(&self.work.env)
    }

    /// Before a wait: commits the journal if the wait is `long`, and leaves memory if that is crowded.
    pub(super) fn rest(&mut self, long: bool) {
        let crowded = self.work.env.sandboxes.load(Ordering::Relaxed) > MAX_RESIDENT;
        let committed = (long || crowded) && self.commit_journal().is_ok();
        if committed && crowded {
            self.sandbox = None;
        }
    }

    async fn replay(&mut self, entries: Vec<Entry>, mut book: Option<&mut Book>) -> Result<(), Error> {
        self.open().await?;
        let engine = match entries.first().and_then(|entry| entry.step.inputs.first()) {
            Some(Input::Start(start)) => {
                self.execution.code.get_or_init(|| start.source.clone());
                start.engine.clone()
            }
            _ => "none".into(),
        };
        for (place, entry) in entries.into_iter().enumerate() {
            let mut outputs = self.run(&entry.step, self.execution.limits.timeout).await?.outputs;
            if journal::asked(&outputs) != entry.asked {
                let message =
                    format!("a resumed script departed from its journal at step {place}, which {engine} wrote");
                return Err(match outputs.pop() {
                    Some(Output::Stopped(error)) => error,
                    Some(Output::Threw { error, .. }) if error.code.is_limit() => error,
                    _ => Error::new(ErrorCode::ReplayDiverged, message),
                });
            }
            if let Some(book) = &mut book {
                book.take_step(&entry, outputs);
            }
        }
        Ok(())
    }

    fn engine(&self) -> Result<&dyn Engine, Error> {
        let missing =
            || Error::new(ErrorCode::SandboxUnavailable, "this build runs no JavaScript: turn on the `js` feature");
        self.work.env.engine.as_deref().ok_or_else(missing)
    }

    async fn open(&mut self) -> Result<(), Error> {
        let sandbox = self.engine()?.open(self.execution.limits).await?;
        self.work.env.sandboxes.fetch_add(1, Ordering::Relaxed);
        self.sandbox = Some(Resident(sandbox, self.work.env.clone()));
        Ok(())
    }

    async fn run(&mut self, step: &Step, time_left: Duration) -> Result<Stepped, Error> {
        let Some(Resident(sandbox, _)) = &mut self.sandbox else { return Err(outcome::task_has_ended()) };
        self.work.cancelled.run_until_cancelled(sandbox.step(step, time_left)).await.ok_or_else(outcome::task_has_ended)
    }
}
