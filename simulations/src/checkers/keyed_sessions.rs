//! The tasks of a keyed session run one at a time and in order, and find the state and the conversation that the last left.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_actors::ports::{CallSeen, SessionSeen};
use rhizo_ledger::rules::json::plain;
use rhizo_schemas::TaskId;
use serde_json::Value;

use super::{KEYED_SESSIONS, Verdict, require};
use crate::{
    FaultKind,
    history::{Seen, What},
};

/// A node, an agent, a sender and a key.
type Name = (Option<usize>, String, String, String);

#[derive(Default)]
pub(super) struct KeyedSessions {
    sessions: BTreeMap<Name, Session>,
    names: BTreeMap<TaskId, Name>,
    /// The place in the history at which each request was first made, by its key.
    asked: BTreeMap<String, usize>,
    /// For each task, that place and the one at which its sender knew it to be on disk.
    sent: BTreeMap<TaskId, (usize, usize)>,
    place: usize,
    /// A name may stand for a new member, with sessions of its own.
    are_names_reused: bool,
}

#[derive(Default)]
struct Session {
    /// In the order that they began.
    tasks: Vec<TaskId>,
    state: BTreeMap<String, Slot>,
    /// The calls of `session.set` that have been made before.
    sets: BTreeSet<String>,
    /// How many messages its model was last sent.
    messages: usize,
}

#[derive(Default)]
struct Slot {
    value: Value,
    /// The writes that a crash may have lost or kept, by their calls' keys.
    in_doubt: BTreeMap<String, (TaskId, Value, bool)>,
}

impl KeyedSessions {
    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        self.place += 1;
        match &seen.what {
            _ if self.are_names_reused => {}
            What::Fault(id, _) if id.kind == FaultKind::RemoveAgent => self.are_names_reused = true,
            What::Asked { number, .. } => self.ask(number.to_string()),
            What::Acknowledged { number, task } => self.acknowledge(&number.to_string(), *task),
            What::Called(call) if call.operation == "mesh.start" => self.ask(call.key.clone()),
            What::CallEnded(call, Ok(started)) if call.operation == "mesh.start" => {
                if let Ok(task) = plain(&started["task"]).parse() {
                    self.acknowledge(&call.key, task);
                }
            }
            What::Started(started) => return self.start(seen.node, started),
            What::Called(call) => return self.session_of(call).map_or(Ok(()), |session| session.call(call)),
            What::CallEnded(call, Ok(answer)) => {
                return self.session_of(call).map_or(Ok(()), |session| session.answer(call, answer));
            }
            What::ModelAsked { task, messages: Some(messages), .. } => return self.converse(*task, *messages),
            What::Settled => return self.check_order(),
            _ => {}
        }
        Ok(())
    }

    fn ask(&mut self, key: String) {
        self.asked.entry(key).or_insert(self.place);
    }

    fn acknowledge(&mut self, key: &str, task: TaskId) {
        let asked = self.asked.get(key).copied().unwrap_or(0);
        self.sent.entry(task).or_insert((asked, self.place));
    }

    fn session_of(&mut self, call: &CallSeen) -> Option<&mut Session> {
        self.sessions.get_mut(self.names.get(&call.compensates.unwrap_or(call.task))?)
    }

    fn start(&mut self, node: Option<usize>, started: &SessionSeen) -> Verdict {
        let Some(key) = &started.session else { return Ok(()) };
        let name = (node, started.agent.clone(), started.from.clone(), key.clone());
        let is_new = self.names.insert(started.task, name.clone()).is_none();
        let session = self.sessions.entry(name).or_default();
        if is_new {
            session.tasks.push(started.task);
        }
        session.has_turn(started.task)
    }

    fn converse(&mut self, task: TaskId, messages: usize) -> Verdict {
        let Some(session) = self.names.get(&task).and_then(|name| self.sessions.get_mut(name)) else { return Ok(()) };
        let before = std::mem::replace(&mut session.messages, messages);
        require(messages >= before, KEYED_SESSIONS, || {
            format!("the model of task {task} was sent {messages} messages of a conversation that had {before}")
        })
    }

    fn check_order(&self) -> Verdict {
        for pair in self.sessions.values().flat_map(|session| session.tasks.windows(2)) {
            let (Some((asked, _)), Some((_, next_was_sent))) = (self.sent.get(&pair[0]), self.sent.get(&pair[1]))
            else {
                continue;
            };
            require(next_was_sent > asked, KEYED_SESSIONS, || format!("task {} overtook task {}", pair[0], pair[1]))?;
        }
        Ok(())
    }
}

impl Session {
    fn has_turn(&self, task: TaskId) -> Verdict {
        require(self.tasks.last() == Some(&task), KEYED_SESSIONS, || {
            format!("task {task} was at work after a later task of its session had begun")
        })
    }

    fn call(&mut self, call: &CallSeen) -> Verdict {
        if call.operation == "session.set" {
            let is_first_try = self.sets.insert(call.key.clone());
            let slot = self.state.entry(plain(&call.input["key"])).or_default();
            slot.in_doubt.insert(call.key.clone(), (call.task, call.input["value"].clone(), is_first_try));
        }
        self.has_turn(call.compensates.unwrap_or(call.task))
    }

    fn answer(&mut self, call: &CallSeen, answer: &Value) -> Verdict {
        if call.module != "session" {
            return Ok(());
        }
        let key = plain(&call.input["key"]);
        let slot = self.state.entry(key.clone()).or_default();
        if call.operation == "session.set"
            && slot.in_doubt.get(&call.key).is_some_and(|(.., is_first_try)| *is_first_try)
        {
            slot.value = call.input["value"].clone();
            slot.in_doubt.retain(|other, (task, ..)| *other != call.key && *task == call.task);
        }
        let found = &answer["value"];
        let is_possible = *found == slot.value || slot.in_doubt.values().any(|(_, value, _)| value == found);
        require(call.operation != "session.get" || is_possible, KEYED_SESSIONS, || {
            format!("task {} found {found} under `{key}`, where its session had left {}", call.task, slot.value)
        })
    }
}
