//! What a node's disk would keep if its power failed now.

use std::{mem, time::Duration};

use rhizo_ledger::Store;
use rhizo_schemas::Error;

use crate::{FaultKind, dice::FaultId, world::World};

/// The commits that a node has not synced.
#[derive(Default)]
pub(crate) struct WriteCache {
    /// The ledger as it was before these commits.
    on_disk: Option<Store>,
    commits: u32,
    /// All that the disk has kept, from a cut until the node has stopped.
    kept: Option<Store>,
}

impl WriteCache {
    /// Copies the ledger, if the batch that is about to begin is the first that a cut would undo.
    pub(crate) fn before_unsynced_batch(&mut self, ledger: &Store) -> Result<(), Error> {
        if self.on_disk.is_none() {
            self.on_disk = Some(ledger.copy_to_memory()?);
        }
        Ok(())
    }

    pub(crate) fn count_unsynced_commit(&mut self) {
        self.commits += 1;
    }

    pub(crate) fn unsynced_commits(&self) -> u32 {
        self.commits
    }

    pub(crate) fn sync(&mut self) {
        self.on_disk = None;
        self.commits = 0;
    }

    /// Returns how many commits are lost.
    pub(crate) fn cut(&mut self) -> u32 {
        self.kept = self.on_disk.take();
        mem::take(&mut self.commits)
    }

    /// Sets the ledger back after a cut. A process that is only killed loses nothing, and its next start syncs.
    pub(crate) fn after_stop(&mut self, ledger: &Store) -> Result<(), Error> {
        match mem::take(self).kept {
            Some(kept) => ledger.copy_from(&kept),
            None => Ok(()),
        }
    }
}

/// Whether this run can meet a cut. Copying a ledger is dear, so no other run does it.
pub(crate) fn may_fail(world: &World) -> bool {
    let kind = FaultKind::PowerCut;
    let is_scripted = world.sim.scripted.iter().any(|(_, fault)| fault.kind() == kind);
    is_scripted || world.dice.draws(kind) || world.bursts.aims(kind)
}

/// Kills a node, and has its disk lose what was not synced.
pub(crate) fn cut(world: &World, id: FaultId, place: usize, downtime: Duration) {
    let lost = world.machines[place].cut_power(downtime);
    world.fired(id, Some(place), format!("off for {:.3}s; unsynced commits lost: {lost}", downtime.as_secs_f64()));
}
