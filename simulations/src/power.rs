//! A power cut, which undoes commits that have not waited for the disk.
//!
//! It strikes one such commit. The node runs on until its next sync, so that it has every chance to act on what it will lose.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use crate::{FaultKind, dice::Site, invariants::RUNTIME, world::World};

/// How long a node that has nothing to sync runs on.
const RESERVE: Duration = Duration::from_secs(5);

/// Rolls for whether a node's disk keeps nothing from its next commit on.
pub(crate) fn roll(world: &Arc<World>, place: usize) {
    let machine = &world.machines[place];
    if machine.is_losing_power() {
        return;
    }
    let how = || "commits do not reach the disk, and the power fails before the next sync".into();
    if world.strikes(FaultKind::PowerCut, Site::Node(place), place, how).is_none() {
        return;
    }
    if let Err(error) = machine.begin_to_lose_power() {
        world.broken(Some(place), RUNTIME, format!("its disk cannot be copied: {error}"));
    }
    let later = world.clone();
    world.bursts.keep_track_of(async move {
        sleep(RESERVE).await;
        later.machines[place].cut_failing_power();
    });
}
