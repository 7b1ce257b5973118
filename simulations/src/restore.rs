//! A restore from a backup, and the operator who sees the node through it.

use std::{sync::Arc, time::Duration};

use rhizo_ledger::commands::InDoubt;
use tokio::time::sleep;

use crate::{
    dice::FaultId,
    invariants::RUNTIME,
    world::{World, lock},
};

/// How often the operator looks at a node that was restored.
const GLANCE: Duration = Duration::from_secs(1);

pub(crate) async fn strike(world: &Arc<World>, id: FaultId, place: usize, losing: Duration) {
    let machine = &world.machines[place];
    world.fired(id, Some(place), format!("backed up, to be restored in {:.3}s", losing.as_secs_f64()));
    match machine.store.copy_to_memory() {
        Ok(backup) => {
            sleep(losing).await;
            machine.restore(backup).await;
            tokio::spawn(attend(world.clone(), place));
        }
        Err(error) => world.broken(Some(place), RUNTIME, format!("it cannot be backed up: {error}")),
    }
}

/// Does as the manual says, for the rest of the run, since a late copy of lost mail is held too.
async fn attend(world: Arc<World>, place: usize) {
    let machine = &world.machines[place];
    loop {
        sleep(GLANCE).await;
        if !matches!(machine.records().rollback(), Ok(Some(rollback)) if rollback.awaited_nodes.is_empty()) {
            continue;
        }
        if place == 0 && has_forgotten_a_revocation(&world) {
            world.change_roster(|_| {}).await;
        } else if let Some(node) = machine.node() {
            // If the node stops meanwhile, the next look finds the rollback again.
            let _ = node.accept_rollback(Some(InDoubt::Cancel), false).await;
        }
    }
}

/// A revocation that had reached no peer is known only to the operator.
fn has_forgotten_a_revocation(world: &World) -> bool {
    let wanted = lock(&world.roster);
    let listed = world.machines[0].records().nodes().unwrap_or_default();
    listed.iter().any(|node| !node.revoked && wanted.iter().all(|other| other.name.as_str() != node.name))
}
