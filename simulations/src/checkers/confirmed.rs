//! No call that needs a person runs without one having allowed that very call.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_schemas::{Approval, Decision};

use super::{CONFIRMED, Verdict, require};
use crate::history::{Seen, What};

#[derive(Default)]
pub(super) struct Confirmed {
    /// The latest answer for each call. One that a crash lost is asked for again.
    answers: BTreeMap<String, (Approval, Decision)>,
    executed: BTreeSet<String>,
}

impl Confirmed {
    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        match &seen.what {
            What::Decided(approval, decision) => {
                let key = approval.id.to_string();
                require(!self.executed.contains(&key), CONFIRMED, || {
                    format!("the person was asked about `{}` after it had run", approval.operation)
                })?;
                self.answers.insert(key, (approval.clone(), decision.clone()));
            }
            What::Called(call) if call.confirm => {
                let allowed = self.answers.get(&call.key).is_some_and(|(asked, decision)| {
                    (&asked.operation, &asked.input) == (&call.operation, &call.input) && *decision != Decision::Deny
                });
                require(allowed, CONFIRMED, || {
                    format!("`{}` ran with {}, which nobody allowed", call.operation, call.input)
                })?;
                self.executed.insert(call.key.clone());
            }
            _ => {}
        }
        Ok(())
    }
}
