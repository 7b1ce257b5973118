//! A named step has one idempotency key, and is not made again once it has succeeded.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_schemas::TaskId;

use super::{STEPS, Verdict, require};
use crate::history::{Seen, What};

type Step = (TaskId, String);

#[derive(Default)]
pub(super) struct Steps {
    keys: BTreeMap<Step, String>,
    /// The steps that have succeeded since the last upset, which could have lost a result.
    succeeded: BTreeSet<Step>,
}

impl Steps {
    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        match &seen.what {
            What::Called(call) => {
                let Some(name) = &call.step else { return Ok(()) };
                let step = (call.task, name.clone());
                require(!self.succeeded.contains(&step), STEPS, || {
                    format!("the step `{name}` was made again after it had succeeded")
                })?;
                let first = self.keys.entry(step).or_insert_with(|| call.key.clone());
                require(*first == call.key, STEPS, || {
                    format!("the step `{name}` was tried under two idempotency keys")
                })?;
            }
            What::CallEnded(call, Ok(_)) => self.succeeded.extend(call.step.clone().map(|name| (call.task, name))),
            what if what.is_upset() => self.succeeded.clear(),
            _ => {}
        }
        Ok(())
    }
}
