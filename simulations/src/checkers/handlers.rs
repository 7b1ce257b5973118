//! A resumed handler is told again all that its effects rested on, and has no new effect in place of an old one.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_actors::ports::CallSeen;
use rhizo_schemas::{Error, ErrorCode, TaskId, fleet::Access};
use serde_json::Value;

use super::{HANDLERS, Verdict, require};
use crate::history::{Seen, What};

type Answer = Result<Value, Error>;

#[derive(Default)]
pub(super) struct Handlers(BTreeMap<TaskId, Handler>);

/// Each map is by [`request`].
#[derive(Default)]
struct Handler {
    /// What its earlier runs have asked for.
    asked_before: BTreeSet<String>,
    /// The effects that it has had, in any run, but for those that other effects may come before.
    effects: BTreeSet<String>,
    movable: BTreeSet<String>,
    /// The answers, in order, that it had been given when it asked for one of those.
    binding: Vec<(String, Answer)>,
    /// What this run has asked for, each with how many answers it had been given when it first did.
    asked: BTreeMap<String, usize>,
    told: Vec<(String, Answer)>,
}

/// An operation and its input, less the bounds.
fn request(operation: &str, input: &Value) -> String {
    let mut input = input.clone();
    if let Some(fields) = input.as_object_mut()
        && (operation.starts_with("mesh.") || operation.starts_with("shell."))
    {
        fields.retain(|field, _| field != "timeout_ms" && field != "budget_usd");
    }
    input.sort_all_objects();
    format!("`{operation}` with {input}")
}

fn is_in_ledger(call: &CallSeen) -> bool {
    ["mesh", "session"].contains(&call.module.as_str())
}

fn has_effects(call: &CallSeen) -> bool {
    call.access == Access::Write || !call.replay_safe
}

impl Handlers {
    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        match &seen.what {
            What::Started(session) => {
                if let Some(handler) = self.0.get_mut(&session.task) {
                    handler.asked_before.extend(std::mem::take(&mut handler.asked).into_keys());
                    handler.told.clear();
                }
            }
            What::HandlerAsked(call) => {
                let handler = self.0.entry(call.task).or_default();
                let request = request(&call.operation, &call.input);
                if call.is_movable {
                    handler.movable.insert(request.clone());
                }
                handler.asked.entry(request).or_insert(handler.told.len());
            }
            What::HandlerTold(call, answer) => {
                self.0.entry(call.task).or_default().tell(request(&call.operation, &call.input), answer)?;
            }
            // A tool acts once it is called, and the runtime's own modules only with their commit.
            What::Called(call) if !is_in_ledger(call) => self.effect(call)?,
            What::CallEnded(call, Ok(_)) if is_in_ledger(call) => self.effect(call)?,
            _ => {}
        }
        Ok(())
    }

    fn effect(&mut self, call: &CallSeen) -> Verdict {
        match self.0.get_mut(&call.task) {
            Some(handler) if has_effects(call) => handler.act(request(&call.operation, &call.input)),
            _ => Ok(()),
        }
    }
}

impl Handler {
    fn tell(&mut self, request: String, answer: &Answer) -> Verdict {
        let repeats = self.told.iter().filter(|(it, _)| *it == request).count();
        let earlier = self.binding.iter().filter(|(it, _)| *it == request).nth(repeats);
        // The record is out of reach once the task has ended or the node has stopped.
        let is_over = matches!(answer, Err(error) if matches!(error.code, ErrorCode::Cancelled | ErrorCode::Stopped | ErrorCode::StorageFailed));
        if let Some((_, earlier)) = earlier {
            require(earlier == answer || is_over, HANDLERS, || {
                format!("{request} gave {earlier:?}, and after a restart {answer:?}")
            })?;
        }
        self.told.push((request, answer.clone()));
        Ok(())
    }

    fn act(&mut self, request: String) -> Verdict {
        // An extension's calls are made in the same task.
        let Some(&known) = self.asked.get(&request) else { return Ok(()) };
        if !self.asked_before.contains(&request)
            && let Some(old) = self.effects.iter().find(|old| !self.asked.contains_key(*old))
        {
            require(false, HANDLERS, || format!("a resumed handler called {request} in place of {old}"))?;
        }
        if known > self.binding.len() {
            self.binding = self.told[..known].to_vec();
        }
        if !self.movable.contains(&request) {
            self.effects.insert(request);
        }
        Ok(())
    }
}
