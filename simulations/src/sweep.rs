//! Running seeds, on all cores.

use std::{collections::BTreeMap, ops::Range, panic::resume_unwind, sync::Mutex, thread};

use rhizo_schemas::{Digest, Error, ErrorCode};

use crate::{
    Failure, Run, Sim, Sweep,
    bursts::Scout,
    play::{Faults, Ledgers, play, play_and_keep},
    prepare::prepare,
    shrink::shrink,
    world::lock,
};

/// About so many seeds of a sweep are run twice, and at most one in four.
const REPEATED_SEEDS: u64 = 8;

/// What the seeds that have ended amount to.
struct Played {
    sweep: Sweep,
    hashes: BTreeMap<u64, String>,
    to_repeat: BTreeMap<u64, Run>,
}

impl Sim {
    /// Runs these seeds as a test, and prints their summary.
    ///
    /// # Panics
    /// If one fails, with the invariant, the seed, the shrunk faults and a timeline.
    /// And if something that must happen [sometimes](Self::sometimes) never does.
    #[track_caller]
    pub fn check(&self, seeds: Range<u64>) {
        let sweep = match self.sweep(seeds) {
            Ok(sweep) => sweep,
            Err(error) => panic!("the simulation cannot run: {error}"),
        };
        if let Some(failure) = sweep.failures.first() {
            panic!("{failure}");
        }
        assert!(sweep.passed(), "{sweep}");
        println!("{sweep}");
    }

    /// Runs these seeds on all cores. First it runs one without random faults, and goes no further if that fails.
    pub fn sweep(&self, seeds: Range<u64>) -> Result<Sweep, Error> {
        self.sweep_with(seeds, &|| ())
    }

    /// Runs these seeds as [`sweep`](Self::sweep) does, and calls `progress` after each.
    pub fn sweep_with(&self, seeds: Range<u64>, progress: &(dyn Fn() + Sync)) -> Result<Sweep, Error> {
        let sim = prepare(self)?;
        if seeds.is_empty() {
            return Err(Error::new(ErrorCode::InvalidConfig, "the range holds no seed, so nothing would be tested"));
        }
        on_threads(1, || sweep(&sim, seeds.clone(), progress)).remove(0)
    }

    /// Runs one seed on this thread, which must not be inside a tokio runtime.
    pub fn run(&self, seed: u64) -> Result<Run, Error> {
        let sim = prepare(self)?;
        play(&sim, seed, Faults::Drawn(&scout(&sim)?))
    }
}

/// Plays the run that a sweep of this one seed would explain, and also returns each node's name and ledger.
///
/// Of a seed that fails, that is the run with the fewest faults which still does.
pub fn explain(sim: &Sim, seed: u64) -> Result<(Run, Ledgers), Error> {
    let sim = prepare(sim)?;
    let (calm, ledgers) = play_and_keep(&sim, seed, Faults::None)?;
    if calm.violation().is_some() {
        return Ok((calm, ledgers));
    }
    let scout = scout(&sim)?;
    let (run, ledgers) = play_and_keep(&sim, seed, Faults::Drawn(&scout))?;
    if run.violation().is_none() {
        return Ok((run, ledgers));
    }
    let faults = shrink(&sim, &scout, run).drawn_faults().collect();
    play_and_keep(&sim, seed, Faults::Only(&scout, &faults))
}

/// Every seed has the same scout, so that it means the same in any range.
fn scout(sim: &Sim) -> Result<Scout, Error> {
    if sim.fault_window.is_some() || sim.random_faults.is_empty() {
        return Ok(Scout::default());
    }
    Ok(Scout::of(&play(sim, 0, Faults::None)?.history))
}

fn sweep(sim: &Sim, seeds: Range<u64>, progress: &(dyn Fn() + Sync)) -> Result<Sweep, Error> {
    let calm = play(sim, seeds.start, Faults::None)?;
    if calm.violation().is_some() {
        return Ok(ended_by(sim, calm));
    }
    let scout = if seeds.start == 0 { Scout::of(&calm.history) } else { scout(sim)? };
    let Played { mut sweep, hashes, to_repeat } = play_all(sim, seeds, &scout, progress)?;

    // These come last, so that a clock has had time to move on.
    if let Some(differing) = play(sim, calm.seed(), Faults::None)?.unless_same_as(&calm) {
        return Ok(ended_by(sim, differing));
    }
    for (seed, first) in to_repeat {
        if let Some(differing) = play(sim, seed, Faults::Drawn(&scout))?.unless_same_as(&first) {
            return Ok(ended_by(sim, differing));
        }
    }

    sweep.failures.sort_by_key(|failure| failure.seed);
    if let Some(first) = sweep.failures.first_mut() {
        first.shrink_to(shrink(sim, &scout, play(sim, first.seed, Faults::Drawn(&scout))?));
    }
    // One seed is a replay, which cannot show all that happens in some.
    if sweep.seeds > 1 {
        let wanted = sim.expectations.iter().filter(|it| it.is_for_some_seed()).map(|it| it.name.clone());
        sweep.never = wanted.filter(|name| sweep.expectations[name] == 0).collect();
    }
    let hashes = Vec::from_iter(hashes.into_values());
    sweep.trace_hash =
        if let [one] = &hashes[..] { one.clone() } else { Digest::of(&[hashes.concat().as_bytes()]).to_string() };
    Ok(sweep)
}

fn play_all(sim: &Sim, seeds: Range<u64>, scout: &Scout, progress: &(dyn Fn() + Sync)) -> Result<Played, Error> {
    let first = seeds.start;
    let stride = ((seeds.end - first) / REPEATED_SEEDS).max(4);
    let waiting = Mutex::new(seeds);
    let played = Mutex::new(Played { sweep: Sweep::new(sim), hashes: BTreeMap::new(), to_repeat: BTreeMap::new() });
    let work = || {
        while let Some(seed) = { lock(&waiting).next() } {
            let run = play(sim, seed, Faults::Drawn(scout))?;
            let mut played = lock(&played);
            played.sweep.count(sim, &run);
            played.hashes.insert(seed, run.trace_hash());
            if (seed - first).is_multiple_of(stride) {
                played.to_repeat.insert(seed, run);
            }
            progress();
        }
        Ok(())
    };
    let cores = thread::available_parallelism().map_or(1, Into::into);
    on_threads(cores, work).into_iter().collect::<Result<(), Error>>()?;
    Ok(played.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner))
}

/// The sweep of one run whose failure leaves nothing to shrink, and makes all other seeds meaningless.
fn ended_by(sim: &Sim, run: Run) -> Sweep {
    let mut sweep = Sweep { trace_hash: run.trace_hash(), ..Sweep::default() };
    sweep.count(sim, &run);
    sweep.failures = Vec::from_iter(Failure::of(&run).map(|failure| Failure { shrunk: Some(run), ..failure }));
    sweep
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
