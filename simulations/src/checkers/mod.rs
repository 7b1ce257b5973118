//! The guarantees, judged from what the simulator saw and what the user wrote, and never from the event log.

mod authentic;
mod authority;
mod backoff;
mod bounded;
mod compensations;
mod confirmed;
mod extensions;
mod files;
mod handlers;
mod keyed_sessions;
mod leases;
mod once;
mod processes;
mod restores;
mod signals;
mod spending;
mod steps;
mod timers;

use rhizo_schemas::{Outcome, text::clip};

use crate::{
    Run, Violation,
    history::{Seen, What, bare},
    invariants::{
        AUTHENTIC, BACKOFF, BOOKS, BOUNDED, COMPENSATIONS, CONFIRMED, DURABLE, EXPECTED, EXTENSIONS, FILES, HANDLERS,
        KEYED_SESSIONS, LEASES, LEAST_AUTHORITY, MERGES, NO_BLIND_REPLAY, ONCE, PROCESSES, RESTORES, SIGNALS, STEPS,
        STRIKES, STUBS, TIMERS,
    },
    stand_ins,
    world::World,
};

pub(crate) use self::extensions::TIMER_SLACK;

type Verdict = Result<(), Violation>;

fn require(holds: bool, invariant: &str, detail: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(Violation::new(invariant, detail())) }
}

/// Checks all that a world has seen.
pub(crate) fn judge(world: &World) -> Run {
    let mut run = Run::of(world);
    if let Some((place, violation)) = first_violation(world, &run.history) {
        // What came after it explains nothing.
        run.history.truncate(place + 1);
        run.violation = Some(violation);
        run.was_cut = true;
    } else {
        run.violation = unmet_expectation(world, &run).or_else(|| run.broken_invariant(world));
    }
    run
}

/// The earliest entry at which a guarantee was broken.
fn first_violation(world: &World, history: &[Seen]) -> Option<(usize, Violation)> {
    let mut authority = authority::Authority::new(world);
    let mut confirmed = confirmed::Confirmed::default();
    let mut processes = processes::Processes::default();
    let mut spending = spending::Spending::default();
    let mut leases = leases::Leases::default();
    let mut once = once::Once::default();
    let mut authentic = authentic::Authentic::default();
    let mut bounded = bounded::Bounded::default();
    let mut extensions = extensions::Extensions::default();
    let mut files = world.sim.tools.keys().all(|stub| !stub.starts_with("files.")).then(files::Files::default);
    let mut handlers = handlers::Handlers::default();
    let mut backoff = backoff::Backoff::default();
    let mut restores = restores::Restores::default();
    let mut steps = steps::Steps::default();
    let mut timers = timers::Timers::default();
    let mut signals = signals::Signals::default();
    let mut compensations = compensations::Compensations::default();
    let mut keyed_sessions = keyed_sessions::KeyedSessions::default();
    history.iter().enumerate().find_map(|(place, seen)| {
        let mut judge = || {
            if let What::Broken(violation) = &seen.what {
                return Err(violation.clone());
            }
            authentic.take(seen)?;
            authority.take(seen)?;
            confirmed.take(seen)?;
            restores.take(seen)?;
            // These hold a ledger to what it has recorded, which a restore takes from it.
            if !restores.has_struck() {
                processes.take(seen)?;
                files.iter_mut().try_for_each(|files| files.take(seen))?;
                leases.take(seen)?;
                extensions.take(seen)?;
                handlers.take(seen)?;
                backoff.take(seen)?;
                steps.take(seen)?;
                timers.take(seen)?;
                signals.take(seen)?;
                compensations.take(seen)?;
                keyed_sessions.take(seen)?;
                spending.take(seen, &world.sim.outline, world.machines.len())?;
            }
            once.take(seen, &authority)?;
            bounded.take(seen, &world.sim.outline.limits)
        };
        judge().err().map(|violation| (place, violation))
    })
}

/// What the user said of each task, and of the stubs' steps.
fn unmet_expectation(world: &World, run: &Run) -> Option<Violation> {
    let is_calm = run.drawn_faults().next().is_none();
    let tasks = world.sim.tasks.iter().flat_map(|task| std::iter::repeat_n(task, task.count as usize));
    let unmet = tasks.zip(run.tasks()).find_map(|(task, answer)| {
        // A task that the node refused never reached its agent.
        let (outcome, error) = answer.as_ref().map_or_else(
            |error| (Outcome::Undeliverable, Some(error)),
            |report| (report.outcome, report.error.as_ref()),
        );
        if !task
            .outcomes
            .as_ref()
            .map_or(!is_calm || outcome == Outcome::Completed, |allowed| allowed.contains(&outcome))
        {
            return Some(format!(
                "the task for `{}` ended {outcome}{}",
                task.to,
                error.map(|error| format!(": {error}")).unwrap_or_default()
            ));
        }
        let result = &answer.as_ref().ok().filter(|_| outcome == Outcome::Completed)?.result;
        let expected = task.result.as_ref()?;
        (result != expected).then(|| {
            format!("the task for `{}` gave {} instead of {expected}", task.to, clip(&result.to_string(), 500))
        })
    });
    let unplayed = || is_calm.then(|| stand_ins::unplayed(world)).flatten().map(|detail| Violation::new(STUBS, detail));
    let unstruck = || {
        let kind = world.dice.unstruck().filter(|_| is_calm)?;
        Some(Violation::new(STRIKES, format!("the scripted `{kind}` found nothing to strike; give it an earlier time")))
    };
    unmet.map(|detail| Violation::new(EXPECTED, detail)).or_else(unplayed).or_else(unstruck)
}
