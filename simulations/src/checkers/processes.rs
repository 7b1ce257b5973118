//! A model is told once of each background process that ends, also if a crash ended it, and none outlives its session.

use std::collections::BTreeMap;

use rhizo_schemas::TaskId;

use super::{PROCESSES, Verdict, require};
use crate::history::{Seen, What};

struct Known {
    task: TaskId,
    killed: bool,
    gone: bool,
    /// Its session has been started again since.
    outlived: bool,
}

#[derive(Default)]
pub(super) struct Processes(BTreeMap<String, Known>);

impl Processes {
    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        match &seen.what {
            What::ProcessStarted { task, handle } => {
                self.0.insert(handle.clone(), Known { task: *task, killed: false, gone: false, outlived: false });
            }
            What::ProcessKilled(handle) => self.0.get_mut(handle).into_iter().for_each(|known| known.killed = true),
            What::ProcessGone(handle) => self.0.get_mut(handle).into_iter().for_each(|known| known.gone = true),
            What::Started(session) => {
                self.0.values_mut().filter(|known| known.task == session.task).for_each(|known| known.outlived = true);
            }
            What::Prompted { results, notes } => {
                for (handle, known) in self.0.iter().filter(|(handle, _)| results.contains(*handle)) {
                    let told = notes.iter().filter(|note| note.contains(handle)).count();
                    require(told == 1 || told == 0 && (known.killed || !known.outlived), PROCESSES, || {
                        format!("a model was told {told} times of the end of its process {handle}")
                    })?;
                }
            }
            What::Settled => {
                let left = self.0.iter().find(|(_, known)| !known.gone).map(|(handle, _)| handle);
                require(left.is_none(), PROCESSES, || format!("the process {left:?} outlived its session"))?;
            }
            _ => {}
        }
        Ok(())
    }
}
