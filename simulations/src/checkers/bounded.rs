//! G5: no tree outgrows its limits.

use std::collections::BTreeMap;

use rhizo_schemas::{TaskId, fleet::Limits};

use super::{BOUNDED, Verdict, require};
use crate::history::{Seen, What};

#[derive(Default)]
pub(super) struct Bounded {
    /// The root and depth of each task or note that began.
    places: BTreeMap<TaskId, (TaskId, u32)>,
    /// The tasks, or notes, that each root's sessions on each node have sent. Each node keeps its own count.
    counts: BTreeMap<(TaskId, Option<usize>, bool), u32>,
    homes: BTreeMap<TaskId, Option<usize>>,
}

impl Bounded {
    pub(super) fn take(&mut self, seen: &Seen, limits: &Limits) -> Verdict {
        let What::Started(session) = &seen.what else { return Ok(()) };
        if self.homes.insert(session.task, seen.node).is_some() {
            return Ok(());
        }
        let Some((parent, (root, above))) =
            session.parent.and_then(|parent| Some((parent, *self.places.get(&parent)?)))
        else {
            self.places.insert(session.task, (session.task, 0));
            return Ok(());
        };
        let depth = above + u32::from(!session.note);
        self.places.insert(session.task, (root, depth));
        require(depth <= limits.depth, BOUNDED, || {
            format!("`{}` works at depth {depth}, and the limit is {}", session.agent, limits.depth)
        })?;
        let (kind, limit) = if session.note { ("notes", limits.notes) } else { ("tasks", limits.tasks) };
        let count = self.counts.entry((root, self.homes.get(&parent).copied().flatten(), session.note)).or_default();
        *count += 1;
        require(*count <= limit, BOUNDED, || {
            format!("root task {root} has sent {count} {kind}, and the limit is {limit}")
        })
    }
}
