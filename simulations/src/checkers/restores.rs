//! A node that was restored from a backup runs nothing that it had begun, and serves no node that it had shut out.
//!
//! The simulated operator cancels all that is in doubt, so any such start is the runtime's own doing.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_schemas::TaskId;

use super::{RESTORES, Verdict, require};
use crate::history::{Seen, What};

#[derive(Default)]
pub(super) struct Restores {
    nodes: BTreeMap<Option<usize>, Past>,
    has_struck: bool,
}

#[derive(Default)]
struct Past {
    begun_since_restore: BTreeSet<TaskId>,
    begun_before_restore: BTreeSet<TaskId>,
    revoked_before_restore: BTreeSet<String>,
}

impl Restores {
    pub(super) fn has_struck(&self) -> bool {
        self.has_struck
    }

    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        let past = self.nodes.entry(seen.node).or_default();
        match &seen.what {
            What::Restored { revoked } => {
                self.has_struck = true;
                past.begun_before_restore.append(&mut past.begun_since_restore);
                past.revoked_before_restore.extend(revoked.iter().cloned());
            }
            What::Started(session) => {
                require(!past.begun_before_restore.contains(&session.task), RESTORES, || {
                    format!("`{}` began task {} again after its node was restored", session.agent, session.task)
                })?;
                let sender = session.from.split_once('@').map(|(_, node)| node);
                require(sender.is_none_or(|node| !past.revoked_before_restore.contains(node)), RESTORES, || {
                    format!("`{}` began a task from `{}`, whose node was revoked", session.agent, session.from)
                })?;
                past.begun_since_restore.insert(session.task);
            }
            _ => {}
        }
        Ok(())
    }
}
