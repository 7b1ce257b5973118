//! No call that needs a person runs without one having allowed that very call, or its like for the task or always.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_actors::ports::CallSeen;
use rhizo_schemas::{Approval, ApprovalKind, Decision, TaskId};
use serde_json::Value;

use super::{CONFIRMED, Verdict, require};
use crate::{
    history::{Seen, What},
    shell,
};

#[derive(Default)]
pub(super) struct Confirmed {
    /// The latest answer for each call. One that a crash lost is asked for again.
    answers: BTreeMap<String, (Approval, Decision)>,
    executed: BTreeSet<String>,
    /// Of each task, the root or else the nearest ancestor that another node sent.
    origins: BTreeMap<TaskId, TaskId>,
    /// What was allowed for the work under an origin, and always on a node.
    for_task: BTreeSet<(Option<TaskId>, String)>,
    always: BTreeSet<(Option<usize>, String)>,
}

/// What a lasting permission covers: an operation, but of escapes only the same command.
fn scope(operation: &str, input: &Value) -> String {
    if operation == shell::RUN { format!("{operation} {}", input["command"]) } else { operation.into() }
}

fn needs_person(call: &CallSeen) -> bool {
    call.confirm || (call.operation == shell::RUN && !call.input["escape"].is_null())
}

impl Confirmed {
    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        match &seen.what {
            What::Started(session) => {
                let parent = session.parent.filter(|_| !session.from.contains('@'));
                let origin = parent.and_then(|parent| self.origins.get(&parent).copied());
                self.origins.insert(session.task, origin.unwrap_or(session.task));
            }
            What::Decided(approval, decision) => {
                let key = approval.id.to_string();
                require(!self.executed.contains(&key), CONFIRMED, || {
                    format!("the person was asked about `{}` after it had run", approval.operation)
                })?;
                let scope = scope(&approval.operation, &approval.input);
                if *decision == Decision::AllowForTask {
                    self.for_task.insert((self.origins.get(&approval.task).copied(), scope));
                } else if *decision == Decision::AllowAlways && approval.kind == ApprovalKind::Escape {
                    self.always.insert((seen.node, scope));
                }
                self.answers.insert(key, (approval.clone(), decision.clone()));
            }
            What::Called(call) if needs_person(call) => {
                let allowed = self.answers.get(&call.key).is_some_and(|(asked, decision)| {
                    (&asked.operation, &asked.input) == (&call.operation, &call.input) && *decision != Decision::Deny
                });
                let scope = scope(&call.operation, &call.input);
                let allowed = allowed
                    || self.for_task.contains(&(self.origins.get(&call.task).copied(), scope.clone()))
                    || self.always.contains(&(seen.node, scope));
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
