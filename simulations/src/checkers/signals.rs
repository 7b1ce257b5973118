//! A task receives only the signals that it was sent, each once, and misses none that came before its wait.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_actors::ports::CallSeen;
use rhizo_ledger::rules::json::plain;
use rhizo_schemas::{Error, ErrorCode, TaskId};
use serde_json::Value;

use super::{SIGNALS, Verdict, require};
use crate::history::{Seen, SignalSeen, What};

const RECEIVE: &str = "mesh.receive";

#[derive(Default)]
pub(super) struct Signals {
    /// By task and name.
    channels: BTreeMap<(TaskId, String), Channel>,
    /// For each handler, what its present run has been told, by name and value. A wait that it drops takes no signal.
    told: BTreeMap<TaskId, BTreeMap<(String, String), usize>>,
}

#[derive(Default)]
struct Channel {
    /// For each value, the keys of the signals that may have brought it, and of the waits that have had it.
    sent: BTreeMap<String, BTreeSet<String>>,
    received: BTreeMap<String, BTreeSet<String>>,
    /// The signals that are on disk, each with the node that has sent it.
    committed: BTreeSet<(Option<usize>, String)>,
    /// The waits that may have taken a signal, each with how many its node had committed when it began.
    waits: BTreeMap<String, usize>,
}

impl Signals {
    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        match &seen.what {
            What::Signalled(signal, is_committed) => self.send(seen, signal, *is_committed),
            What::Called(call) if call.operation == "mesh.signal" => self.send_by(seen, call, false),
            What::CallEnded(call, Ok(_)) if call.operation == "mesh.signal" => self.send_by(seen, call, true),
            What::Called(call) if call.operation == RECEIVE => {
                let channel = self.channel(call.task, &call.input);
                let there = channel.committed.iter().filter(|(node, _)| *node == seen.node).count();
                channel.waits.insert(call.key.clone(), there);
            }
            What::CallEnded(call, answer) if call.operation == RECEIVE => return self.end_wait(call, answer),
            What::Started(session) => _ = self.told.get_mut(&session.task).map(BTreeMap::clear),
            What::HandlerAsked(call) => _ = self.told.entry(call.task).or_default(),
            What::HandlerTold(call, Ok(answer)) if call.operation == RECEIVE && !call.is_step => {
                let value = answer["value"].to_string();
                let told = self.told.entry(call.task).or_default();
                let times = told.entry((plain(&call.input["name"]), value.clone())).or_default();
                *times += 1;
                let times = *times;
                return self.channel(call.task, &call.input).check(&value, times);
            }
            _ => {}
        }
        Ok(())
    }

    fn channel(&mut self, task: TaskId, wait: &Value) -> &mut Channel {
        self.channels.entry((task, plain(&wait["name"]))).or_default()
    }

    fn send_by(&mut self, seen: &Seen, call: &CallSeen, is_committed: bool) {
        let Ok(task) = plain(&call.input["task"]).parse() else { return };
        let name = plain(&call.input["name"]);
        self.send(
            seen,
            &SignalSeen { task, name, value: call.input["value"].clone(), key: call.key.clone() },
            is_committed,
        );
    }

    fn send(&mut self, seen: &Seen, signal: &SignalSeen, is_committed: bool) {
        let channel = self.channels.entry((signal.task, signal.name.clone())).or_default();
        channel.sent.entry(signal.value.to_string()).or_default().insert(signal.key.clone());
        if is_committed {
            channel.committed.insert((seen.node, signal.key.clone()));
        }
    }

    fn end_wait(&mut self, call: &CallSeen, answer: &Result<Value, Error>) -> Verdict {
        let is_handler = self.told.contains_key(&call.task);
        let channel = self.channel(call.task, &call.input);
        match answer {
            Ok(answer) if !is_handler => {
                let value = answer["value"].to_string();
                let waits = channel.received.entry(value.clone()).or_default();
                waits.insert(call.key.clone());
                let times = waits.len();
                channel.check(&value, times)
            }
            Err(error) if error.code == ErrorCode::DeadlineExceeded => {
                let there = channel.waits.remove(&call.key).unwrap_or(0);
                require(there <= channel.waits.len(), SIGNALS, || {
                    format!("task {} timed out waiting for {}, which it had been sent", call.task, call.input["name"])
                })
            }
            _ => Ok(()),
        }
    }
}

impl Channel {
    fn check(&self, value: &str, received: usize) -> Verdict {
        let sent = self.sent.get(value).map_or(0, BTreeSet::len);
        require(received <= sent, SIGNALS, || {
            format!("the value {value} was sent {sent} times, and received {received} times")
        })
    }
}
