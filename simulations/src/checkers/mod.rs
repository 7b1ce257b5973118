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
mod names;
mod notifications;
mod once;
mod processes;
mod recordings;
mod restores;
mod schedules;
mod signals;
mod spending;
mod steps;
mod timers;
mod upgrades;

use crate::{
    Run, Violation, expectations,
    history::{Seen, What, bare},
    invariants::{
        AUTHENTIC, BACKOFF, BOOKS, BOUNDED, COMPENSATIONS, CONFIRMED, DURABLE, EXTENSIONS, FILES, HANDLERS,
        KEYED_SESSIONS, LEASES, LEAST_AUTHORITY, MERGES, NO_BLIND_REPLAY, NOTIFICATIONS, ONCE, PROCESSES, RECORDINGS,
        RESTORES, SCHEDULES, SIGNALS, STEPS, STUBS, TIMERS, UPGRADES,
    },
    world::World,
};

pub(crate) use self::extensions::TIMER_SLACK;

type Verdict = Result<(), Violation>;

fn require(holds: bool, invariant: &str, detail: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(Violation::new(invariant, detail())) }
}

/// Checks all that a world has seen.
pub(crate) async fn judge(world: &World) -> Run {
    let mut run = Run::of(world);
    if let Some(place) = run.history.iter().position(|seen| matches!(seen.what, What::NotCovered(_))) {
        run.history.truncate(place + 1);
    }
    if let Some((place, violation)) = first_violation(world, &run.history) {
        // What came after it explains nothing.
        run.history.truncate(place + 1);
        run.violation = Some(violation);
        run.was_cut = true;
    } else if run.not_covered().is_none() {
        expectations::judge(world, &mut run).await;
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
    let mut authentic = authentic::Authentic::new(&world.sim);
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
    let mut names = names::Names::default();
    let mut recordings = recordings::Recordings::default();
    let mut schedules = schedules::Schedules::new(world);
    let mut notifications = notifications::Notifications::new(world);
    let mut upgrades = upgrades::Upgrades::default();
    history.iter().enumerate().find_map(|(place, seen)| {
        let mut judge = || {
            if let What::Broken(violation) = &seen.what {
                return Err(violation.clone());
            }
            authentic.take(seen)?;
            names.take(seen, &world.sim)?;
            upgrades.take(seen)?;
            // These know only the first version's settings.
            let within_settings = authority.take(seen).and(bounded.take(seen, &world.sim.outline.limits));
            if !upgrades.has_struck() {
                within_settings?;
                schedules.take(seen)?;
            }
            confirmed.take(seen)?;
            restores.take(seen)?;
            // These hold a ledger to what it has recorded, which a restore takes from it.
            if !restores.has_struck() {
                leases.take(seen)?;
                extensions.take(seen)?;
                backoff.take(seen)?;
                steps.take(seen)?;
                timers.take(seen)?;
                compensations.take(seen)?;
                recordings.take(seen, world)?;
            }
            if !restores.has_struck() && !upgrades.has_struck() {
                handlers.take(seen)?;
                notifications.take(seen)?;
                spending.take(seen, &world.sim.outline, world.machines.len())?;
            }
            // In a replay, it is the recording that answers these calls.
            if !restores.has_struck() && world.replay.is_none() {
                processes.take(seen)?;
                files.iter_mut().try_for_each(|files| files.take(seen))?;
                signals.take(seen)?;
                keyed_sessions.take(seen)?;
            }
            once.take(seen, &authority, upgrades.has_struck())
        };
        judge().err().map(|violation| (place, violation))
    })
}
