//! What a node's disk would keep if its power failed now.

use rhizo_ledger::Store;
use rhizo_schemas::Error;

/// The commits that a node has not synced. Copying a ledger is dear, so they are followed only while a cut is to come.
#[derive(Default)]
pub(crate) struct WriteCache {
    cuts_to_come: u32,
    unsynced: Option<Unsynced>,
}

/// What a power cut takes away.
pub(crate) struct Unsynced {
    /// The ledger as it was before these commits.
    pub(crate) on_disk: Store,
    pub(crate) commits: u32,
}

impl WriteCache {
    pub(crate) fn expect_cut(&mut self) {
        self.cuts_to_come += 1;
    }

    /// Copies the ledger, if the batch that is about to begin is the first that a cut would undo.
    pub(crate) fn before_unsynced_batch(&mut self, ledger: &Store) -> Result<(), Error> {
        if self.cuts_to_come > 0 && self.unsynced.is_none() {
            self.unsynced = Some(Unsynced { on_disk: ledger.copy_to_memory()?, commits: 0 });
        }
        Ok(())
    }

    pub(crate) fn count_unsynced_commit(&mut self) {
        if let Some(unsynced) = &mut self.unsynced {
            unsynced.commits += 1;
        }
    }

    pub(crate) fn sync(&mut self) {
        self.unsynced = None;
    }

    pub(crate) fn cut(&mut self) -> Option<Unsynced> {
        self.cuts_to_come -= 1;
        self.unsynced.take()
    }
}
