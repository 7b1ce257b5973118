//! Each workspace is released after the last time that it was acquired, whatever failed between.

use std::collections::BTreeSet;

use rhizo_schemas::TaskId;

use super::{LEASES, Verdict, require};
use crate::history::{Seen, What};

#[derive(Default)]
pub(super) struct Leases(BTreeSet<TaskId>);

impl Leases {
    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        match &seen.what {
            What::Acquiring(place) => _ = self.0.insert(*place),
            What::Released(place) => _ = self.0.remove(place),
            What::Settled => require(self.0.is_empty(), LEASES, || format!("these were never released: {:?}", self.0))?,
            _ => {}
        }
        Ok(())
    }
}
