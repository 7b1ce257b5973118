//! Running seeds, on all cores.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    ops::Range,
    panic::resume_unwind,
    sync::Mutex,
    thread,
};

use rhizo_schemas::{Digest, Error};

use crate::{FaultKind, Run, Sim, Violation, check, history::What, play::play, shrink::shrink, timeline, world::lock};

/// A seed that broke an invariant.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The seed. It gives the same failure every time.
    pub seed: u64,
    /// What broke.
    pub violation: Violation,
    /// How many faults had struck by then.
    pub faults: usize,
    /// The same seed with as few of those faults as still break it. Only a sweep's first failure has one.
    pub shrunk: Option<Run>,
}

impl Failure {
    fn of(run: &Run) -> Option<Self> {
        Some(Self { seed: run.seed(), violation: run.violation()?.clone(), faults: run.faults().len(), shrunk: None })
    }

    /// The faults of the shrunk run, a line each.
    pub fn shrunk_faults(&self) -> Vec<String> {
        let lines = |run: &Run| {
            run.history
                .iter()
                .filter(|seen| matches!(seen.what, What::Fault(..)))
                .filter_map(|seen| timeline::line(run, seen))
                .collect()
        };
        self.shrunk.as_ref().map(lines).unwrap_or_default()
    }

    /// The failure's whole report. `replay` is the command or the code that runs its seed again.
    pub fn report(&self, replay: &str) -> String {
        let head = format!(
            "Seed {} broke \"{}\": {}\n\nReplay it: {replay}",
            self.seed, self.violation.invariant, self.violation.detail
        );
        let Some(run) = &self.shrunk else { return head };
        let faults = match self.shrunk_faults() {
            faults if faults.is_empty() => "It breaks with no fault at all.".into(),
            faults => format!("Faults, shrunk from {} to {}:\n{}", self.faults, faults.len(), faults.join("\n")),
        };
        format!("{head}\n\n{faults}\n\nTimeline:\n{}\n\n```mermaid\n{}\n```", run.timeline(), run.mermaid())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.report(&format!("sim.check({}..{})", self.seed, self.seed.saturating_add(1))))
    }
}

/// What a range of seeds did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sweep {
    /// How many were run.
    pub seeds: u64,
    /// In order of seed.
    pub failures: Vec<Failure>,
    /// How often each kind of fault struck.
    pub faults: BTreeMap<FaultKind, u64>,
    /// A hash of every run's trace.
    pub trace_hash: String,
}

impl Sim {
    /// Runs these seeds as a test.
    ///
    /// # Panics
    /// If one fails, with the invariant, the seed, the shrunk faults and a timeline.
    #[track_caller]
    pub fn check(&self, seeds: Range<u64>) {
        match self.sweep(seeds).map(|sweep| sweep.failures.into_iter().next()) {
            Ok(None) => {}
            Ok(Some(failure)) => panic!("{failure}"),
            Err(error) => panic!("the simulation cannot run: {error}"),
        }
    }

    /// Runs these seeds on all cores. First it runs one without random faults, and goes no further if that fails.
    pub fn sweep(&self, seeds: Range<u64>) -> Result<Sweep, Error> {
        self.sweep_with(seeds, &|| ())
    }

    /// Runs these seeds as [`sweep`](Self::sweep) does, and calls `progress` after each.
    pub fn sweep_with(&self, seeds: Range<u64>, progress: &(dyn Fn() + Sync)) -> Result<Sweep, Error> {
        check(self)?;
        if seeds.is_empty() {
            return Err(Error::new(
                rhizo_schemas::ErrorCode::InvalidConfig,
                "the range holds no seed, so nothing would be tested",
            ));
        }
        let calm = on_threads(1, || play(self, seeds.start, Some(BTreeSet::new()))).remove(0)?;
        if let Some(failure) = Failure::of(&calm) {
            let trace_hash = calm.trace_hash();
            return Ok(Sweep {
                seeds: 1,
                failures: vec![Failure { shrunk: Some(calm), ..failure }],
                faults: BTreeMap::new(),
                trace_hash,
            });
        }
        let waiting = Mutex::new(seeds);
        let played = Mutex::new((BTreeMap::new(), BTreeMap::new()));
        let work = || {
            while let Some(seed) = { lock(&waiting).next() } {
                let run = play(self, seed, None)?;
                let (runs, faults) = &mut *lock(&played);
                run.faults().into_iter().for_each(|kind| *faults.entry(kind).or_default() += 1);
                runs.insert(seed, (run.trace_hash(), Failure::of(&run)));
                progress();
            }
            Ok(())
        };
        on_threads(thread::available_parallelism().map_or(1, Into::into), work)
            .into_iter()
            .collect::<Result<(), Error>>()?;
        let (runs, faults) = std::mem::take(&mut *lock(&played));
        let (hashes, failures): (Vec<String>, Vec<_>) = runs.into_values().unzip();
        let mut failures: Vec<Failure> = failures.into_iter().flatten().collect();
        if let Some(first) = failures.first_mut() {
            first.shrunk = Some(on_threads(1, || play(self, first.seed, None).map(|run| shrink(self, run))).remove(0)?);
        }
        let trace_hash =
            if let [one] = &hashes[..] { one.clone() } else { Digest::of(&[hashes.concat().as_bytes()]).to_string() };
        Ok(Sweep { seeds: hashes.len() as u64, failures, faults, trace_hash })
    }

    /// Runs one seed on this thread, which must not be inside a tokio runtime.
    pub fn run(&self, seed: u64) -> Result<Run, Error> {
        check(self)?;
        play(self, seed, None)
    }
}

/// Runs one seed, and also returns each node's name and ledger.
pub fn run_and_keep(sim: &Sim, seed: u64) -> Result<(Run, crate::play::Ledgers), Error> {
    check(sim)?;
    crate::play::play_and_keep(sim, seed, None)
}

/// Threads of its own also keep a run out of whatever runtime its caller is in.
fn on_threads<T: Send>(count: usize, work: impl Fn() -> T + Sync) -> Vec<T> {
    let defect = rhizo_ledger::defects::current();
    let work = || {
        rhizo_ledger::defects::plant(defect);
        work()
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|_| scope.spawn(work)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}
