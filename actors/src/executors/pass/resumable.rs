//! A sandbox and its journal. Either the sandbox is in memory, or the journal can rebuild it.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use rhizo_ledger::rules::outcome;
use rhizo_schemas::{Error, ErrorCode, fleet::Bytes};
use tokio::time::{Instant, sleep_until};

use super::{
    Script,
    journal::{self, Entry, Journal},
    report::ReportBuilder,
};
use crate::{
    ports::{Engine, Input, Memory, Output, Sandbox, Start, Step, Stepped},
    rules::pending_calls::PendingCalls,
    runtime::{Env, script_memory::Share},
    session::{Execution, Session, Stopwatch},
};

/// Each sandbox takes gigabytes of address space. Past this many, those that wait do so as journals.
const MAX_RESIDENT: usize = 512;

/// How long a sandbox keeps its memory before it gives way to a pass that waits for some.
const TURN: Duration = Duration::from_secs(1);

/// A journal may keep this much in memory without a share.
const FREE_JOURNAL_BYTES: u64 = 64 << 10;

/// A sandbox, counted for as long as it lives.
struct Resident {
    sandbox: Box<dyn Sandbox>,
    env: Arc<Env>,
    memory: Arc<Share>,
    /// When it was ready for its first new step.
    since: Instant,
}

impl Drop for Resident {
    fn drop(&mut self) {
        self.env.script_memory.sandboxes.fetch_sub(1, Ordering::Relaxed);
    }
}

pub(super) struct ResumableSandbox {
    session: Arc<Session>,
    execution: Arc<Execution>,
    stopwatch: Arc<Stopwatch>,
    sandbox: Option<Resident>,
    journal: Journal,
    /// The share for the journal's pending entries.
    journal_memory: Option<Share>,
    /// Memory has been short, so its sandbox first waits for all that it may need.
    reserves: bool,
}

impl ResumableSandbox {
    pub(super) fn new(session: Arc<Session>, execution: Arc<Execution>, stopwatch: Arc<Stopwatch>) -> Self {
        Self {
            journal: Journal::new(session.job.task(), execution.key.clone()),
            session,
            execution,
            stopwatch,
            sandbox: None,
            journal_memory: None,
            reserves: false,
        }
    }

    /// Replays the journal if there is one, with the source that it holds. Otherwise starts the script.
    pub(super) async fn begin(
        &mut self,
        script: Script,
        pending: &mut PendingCalls<ReportBuilder>,
    ) -> Result<(), Error> {
        let env = self.session.env.clone();
        if self.session.job.row.started && self.rebuild(Some(pending)).await? > 0 {
            return Ok(());
        }
        let size = script.source.len() as u64;
        let limit = self.execution.limits.source;
        if size > limit {
            let message = format!("the source is {size} bytes, over the limit of {}; keep data in files", Bytes(limit));
            return Err(Error::new(ErrorCode::SourceInvalid, message));
        }
        self.execution.code.get_or_init(|| script.source.clone());
        let start = Start {
            source: script.source,
            task: script.task.map(|task| task.to_string()),
            modules: self.execution.catalog.snapshot.globals(),
            probed: self.execution.catalog.probed(),
            seed: env.settings.random(),
            engine: self.engine()?.version().into(),
            edition: Start::EDITION,
            reports_state: false,
        };
        if self.sandbox.is_none() {
            self.open().await?;
        }
        self.step(vec![Input::Start(start)], Vec::new(), pending).await
    }

    pub(super) async fn step(
        &mut self,
        inputs: Vec<Input>,
        denied: Vec<u32>,
        pending: &mut PendingCalls<ReportBuilder>,
    ) -> Result<(), Error> {
        let mut step = Step { now: self.session.env.clock.now(), inputs };
        let left = self.stopwatch.left();
        let stepping = async {
            loop {
                if self.sandbox.is_none() {
                    self.rebuild(None).await?;
                    step.now = self.session.env.clock.now();
                }
                if let Some(stepped) = self.run(&step, left).await? {
                    return Ok::<_, Error>(stepped);
                }
            }
        };
        // Calls that have ended belong in the report, also if the script never hears of them.
        let Stepped { outputs, took } = stepping.await.inspect_err(|_| pending.take_inputs(&step.inputs, &denied))?;
        self.stopwatch.lower_to(left.saturating_sub(took));
        let entry = Entry { asked: journal::asked(&outputs), step, denied };
        pending.take_step(&entry.step, &entry.denied, outputs);
        self.journal.push(&entry);
        self.bound_journal()
    }

    /// Moves the journal to the ledger, unless there is room for it in memory.
    fn bound_journal(&mut self) -> Result<(), Error> {
        let bytes = self.journal.pending_bytes();
        if bytes <= FREE_JOURNAL_BYTES {
            self.journal_memory = None;
            return Ok(());
        }
        let env = &self.session.env;
        let share = self
            .journal_memory
            .get_or_insert_with(|| env.script_memory.share(env.fleet().settings.limits.script_memory));
        if share.grow_to(bytes) { Ok(()) } else { self.commit_journal() }
    }

    pub(super) fn commit_journal(&mut self) -> Result<(), Error> {
        self.journal_memory = None;
        self.journal.commit(&self.session.env)
    }

    pub(super) fn can_be_rebuilt(&self) -> bool {
        self.journal.is_whole()
    }

    /// Resolves when another pass waits for memory that this one holds, and has had for its turn.
    pub(super) async fn is_in_the_way(&self) {
        match &self.sandbox {
            Some(resident)
                if self.journal.is_whole() && (resident.memory.bytes() > 0 || self.journal_memory.is_some()) =>
            {
                self.session.env.script_memory.wanted().await;
                sleep_until(resident.since + TURN).await;
                self.session.env.script_memory.wanted().await;
            }
            _ => std::future::pending().await,
        }
    }

    /// Leaves memory, to be rebuilt from the journal once there is room.
    pub(super) fn give_way(&mut self) -> Result<(), Error> {
        self.commit_journal()?;
        self.sandbox = None;
        self.reserves = true;
        Ok(())
    }

    /// Before a wait: commits the journal if the wait is `long`, and leaves memory if that is crowded.
    pub(super) fn rest(&mut self, long: bool) {
        let crowded = self.session.env.script_memory.sandboxes.load(Ordering::Relaxed) > MAX_RESIDENT;
        let committed = (long || crowded) && self.commit_journal().is_ok();
        if committed && crowded {
            self.sandbox = None;
        }
    }

    /// Opens a sandbox and takes it through the journal, and the pending calls too if they are given. Returns the number of steps.
    async fn rebuild(&mut self, mut pending: Option<&mut PendingCalls<ReportBuilder>>) -> Result<usize, Error> {
        let mut taken = 0;
        'afresh: loop {
            self.open().await?;
            let entries = self.journal.load(&self.session.env).await?;
            let engine = self.take_start(&entries);
            for (place, entry) in entries.iter().enumerate() {
                let Some(stepped) = self.run(&entry.step, self.execution.limits.timeout).await? else {
                    continue 'afresh;
                };
                if journal::asked(&stepped.outputs) != entry.asked {
                    return Err(departure(stepped.outputs, place, &engine));
                }
                if let Some(pending) = &mut pending
                    && place == taken
                {
                    pending.take_step(&entry.step, &entry.denied, stepped.outputs);
                    taken += 1;
                }
            }
            if let Some(resident) = &mut self.sandbox {
                resident.since = Instant::now();
            }
            return Ok(entries.len());
        }
    }

    /// Takes the pass's source from its journal, and returns the engine that wrote that.
    fn take_start(&self, entries: &[Entry]) -> String {
        match entries.first().and_then(|entry| entry.step.inputs.first()) {
            Some(Input::Start(start)) => {
                self.execution.code.get_or_init(|| start.source.clone());
                start.engine.clone()
            }
            _ => "none".into(),
        }
    }

    fn engine(&self) -> Result<&dyn Engine, Error> {
        let missing =
            || Error::new(ErrorCode::SandboxUnavailable, "this build runs no JavaScript: turn on the `js` feature");
        self.session.env.ports.engine.as_deref().ok_or_else(missing)
    }

    async fn open(&mut self) -> Result<(), Error> {
        let env = self.session.env.clone();
        let limit = env.fleet().settings.limits.script_memory;
        let memory = Arc::new(if self.reserves {
            // The engine stops a sandbox at twice its heap.
            let most = limit.min(2 * self.execution.limits.memory);
            self.session.unless_cancelled(env.script_memory.reserve(most, limit)).await?
        } else {
            env.script_memory.share(limit)
        });
        let mut sandbox = self.engine()?.open(self.execution.limits).await?;
        sandbox.draw_on(memory.clone());
        env.script_memory.sandboxes.fetch_add(1, Ordering::Relaxed);
        self.sandbox = Some(Resident { sandbox, env, memory, since: Instant::now() });
        Ok(())
    }

    /// Gives `None` if memory was short. The step is then undone, and the sandbox has to be rebuilt.
    async fn run(&mut self, step: &Step, time_left: Duration) -> Result<Option<Stepped>, Error> {
        let Some(resident) = &mut self.sandbox else { return Err(outcome::task_has_ended()) };
        let stepped = self.session.unless_cancelled(resident.sandbox.step(step, time_left)).await?;
        if !resident.memory.was_refused() {
            return Ok(Some(stepped));
        }
        let problem = if self.reserves {
            "the pass needs more than"
        } else if !self.journal.is_whole() {
            "the pass has read too much to wait for its turn at"
        } else {
            return self.give_way().map(|()| None);
        };
        let limit = Bytes(self.session.env.fleet().settings.limits.script_memory);
        let message = format!(
            "{problem} the {limit} of memory that all scripts share; hold less at once, or raise `limits.script_memory`"
        );
        Err(Error::new(ErrorCode::MemoryExceeded, message))
    }
}

/// Why a replayed step did not ask for what its journal says.
fn departure(mut outputs: Vec<Output>, place: usize, engine: &str) -> Error {
    match outputs.pop() {
        Some(Output::Stopped(error)) => error,
        Some(Output::Threw { error, .. }) if error.code.is_limit() => error,
        _ => {
            let message = format!("a resumed script departed from its journal at step {place}, which {engine} wrote");
            Error::new(ErrorCode::ReplayDiverged, message)
        }
    }
}
