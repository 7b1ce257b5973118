//! Each workspace is released after the last time that it was acquired, and each merge makes one, whatever failed between.

use std::collections::BTreeSet;

use rhizo_schemas::TaskId;

use super::{LEASES, MERGES, Verdict, require};
use crate::history::{Seen, What};

#[derive(Default)]
pub(super) struct Leases {
    held: BTreeSet<TaskId>,
    /// The keys of the calls of `mesh.merge`, and the workspaces that those have made.
    merges: BTreeSet<String>,
    merged: BTreeSet<TaskId>,
}

impl Leases {
    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        match &seen.what {
            What::Acquiring(place) => _ = self.held.insert(*place),
            What::Released(place) => _ = self.held.remove(place),
            What::Called(call) if call.operation == "mesh.merge" => _ = self.merges.insert(call.key.clone()),
            What::Merging(place) => {
                self.merged.insert(*place);
                let detail = || format!("{} merges have made these workspaces: {:?}", self.merges.len(), self.merged);
                require(self.merged.len() <= self.merges.len(), MERGES, detail)?
            }
            What::Settled => {
                require(self.held.is_empty(), LEASES, || format!("these were never released: {:?}", self.held))?
            }
            _ => {}
        }
        Ok(())
    }
}
