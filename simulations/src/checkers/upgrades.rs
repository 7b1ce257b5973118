//! The second version of a fleet can go on with the tasks that the first has begun.

use rhizo_schemas::ErrorCode;

use super::{UPGRADES, Verdict, require};
use crate::{
    FaultKind,
    history::{Seen, What},
};

#[derive(Default)]
pub(super) struct Upgrades {
    has_struck: bool,
}

impl Upgrades {
    pub(super) fn has_struck(&self) -> bool {
        self.has_struck
    }

    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        match &seen.what {
            What::Fault(id, _) if id.kind == FaultKind::Upgrade => self.has_struck = true,
            What::Returned { agent, result: Err(error), .. } if self.has_struck => {
                let detail = || format!("`{agent}` cannot go on with its task: {}", error.message);
                return require(error.code != ErrorCode::ReplayDiverged, UPGRADES, detail);
            }
            _ => {}
        }
        Ok(())
    }
}
