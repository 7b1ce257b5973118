//! A provider that has asked for a wait gets no request from that node until the wait is over.

use std::{collections::BTreeMap, time::Duration};

use rhizo_schemas::TaskId;

use super::{BACKOFF, Verdict, require};
use crate::{
    FaultKind,
    history::{Seen, What},
};

/// A node that goes down this soon after a refusal may not have stored it.
const TO_STORE: Duration = Duration::from_secs(1);

struct Hint {
    task: TaskId,
    given: Duration,
    until: Duration,
    /// After a restart it binds only the task that got it, since that task may have ended and taken it along.
    is_shared: bool,
}

#[derive(Default)]
pub(super) struct Backoff {
    /// By node and provider.
    hints: BTreeMap<(Option<usize>, usize), Vec<Hint>>,
}

impl Backoff {
    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        match &seen.what {
            What::ModelRefused { task, provider, wait: Some(wait) } => {
                let hint = Hint { task: *task, given: seen.at, until: seen.at + *wait, is_shared: true };
                self.hints.entry((seen.node, *provider)).or_default().push(hint);
            }
            What::ModelAsked { task, provider, .. } => {
                let hints = self.hints.entry((seen.node, *provider)).or_default();
                // The node's clock counts whole milliseconds.
                hints.retain(|hint| seen.at + Duration::from_millis(2) < hint.until);
                if let Some(hint) = hints.iter().find(|hint| hint.is_shared || hint.task == *task) {
                    let early = hint.until - seen.at;
                    return require(false, BACKOFF, || format!("task {task} asked its model {early:?} too soon"));
                }
            }
            // The node cannot know how long it has waited.
            What::Fault(id, _) if id.kind == FaultKind::ClockSkew => self.hints.clear(),
            What::Down => {
                for (_, hints) in self.hints.iter_mut().filter(|((node, _), _)| *node == seen.node) {
                    hints.retain(|hint| hint.given + TO_STORE < seen.at);
                    hints.iter_mut().for_each(|hint| hint.is_shared = false);
                }
            }
            _ => {}
        }
        Ok(())
    }
}
