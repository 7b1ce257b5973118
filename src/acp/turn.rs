//! What an agent sends while it works: its words, its tool calls, its cost, and requests for permission.

use std::collections::VecDeque;

use futures_util::future::BoxFuture;
use rhizo_actors::Assignment;
use rhizo_schemas::MAX_MAIL_BYTES;
use serde_json::{Value, json};

use super::link::Listener;

/// The kinds of tool in the protocol. A permission is asked for as `acp.` and one of these.
const KINDS: [&str; 9] = ["read", "edit", "delete", "move", "search", "execute", "think", "fetch", "switch_mode"];

const MAX_KNOWN_CALLS: usize = 64;

pub(super) struct Turn<'a> {
    assignment: &'a Assignment,
    /// What its session had cost before this turn. It reports the total.
    spent: f64,
    /// Since its last tool call.
    saying: String,
    said: String,
    /// A request for permission may give no more of one than its id.
    calls: VecDeque<Value>,
}

/// Takes nothing. An agent that loads a session sends all of it again.
impl Listener for () {
    fn take(&mut self, _: &str, _: Value) -> Option<BoxFuture<'static, Value>> {
        None
    }
}

impl<'a> Turn<'a> {
    pub(super) fn new(assignment: &'a Assignment, spent: f64) -> Self {
        Self { assignment, spent, saying: String::new(), said: String::new(), calls: VecDeque::new() }
    }

    /// The last thing that it said.
    pub(super) fn finish(mut self) -> String {
        self.log();
        self.said
    }

    fn log(&mut self) {
        if !self.saying.trim().is_empty() {
            self.assignment.log(&self.saying);
            self.said = std::mem::take(&mut self.saying).trim().into();
        }
    }

    /// Lays an update over what is known of its call.
    fn call(&mut self, update: Value) -> Value {
        let known = self.calls.iter().position(|call| call["toolCallId"] == update["toolCallId"]);
        let mut call = known.and_then(|place| self.calls.remove(place)).unwrap_or_else(|| json!({}));
        for key in ["toolCallId", "title", "kind", "rawInput", "locations", "content"]
            .into_iter()
            .filter(|key| !update[key].is_null())
        {
            call[key] = update[key].clone();
        }
        self.calls.push_front(call.clone());
        self.calls.truncate(MAX_KNOWN_CALLS);
        call
    }

    fn update(&mut self, update: Value) {
        match update["sessionUpdate"].as_str().unwrap_or_default() {
            // A longer answer is refused as a result, so the rest need not be kept.
            "agent_message_chunk" if self.saying.len() <= MAX_MAIL_BYTES => {
                self.saying += update["content"]["text"].as_str().unwrap_or_default()
            }
            "tool_call" => {
                self.log();
                self.assignment.log(&format!("· {}", self.call(update)["title"].as_str().unwrap_or("a tool")));
            }
            "tool_call_update" => drop(self.call(update)),
            "usage_update" if update["cost"]["currency"] == "USD" => {
                let Some(total) = update["cost"]["amount"].as_f64().filter(|dollars| *dollars >= 0.0) else { return };
                // A lower total is of an agent that counts anew in each process.
                self.spent = if total < self.spent { 0.0 } else { self.spent };
                self.assignment
                    .report(|run| (run.cost_usd, run.memento["cost_usd"]) = (Some(total - self.spent), total.into()));
            }
            _ => {}
        }
    }

    /// Only "once" is ever chosen. What an agent saves for itself, nobody here could list or take back.
    fn permission(&mut self, mut params: Value) -> BoxFuture<'static, Value> {
        self.log();
        let (call, assignment) = (self.call(params["toolCall"].take()), self.assignment.clone());
        let operation = format!("acp.{}", KINDS.into_iter().find(|kind| call["kind"] == *kind).unwrap_or("other"));
        let parts = [("title", "title"), ("input", "rawInput"), ("locations", "locations"), ("content", "content")];
        let input: Value = parts.into_iter().filter_map(|(name, key)| Some((name, call.get(key)?.clone()))).collect();
        Box::pin(async move {
            let is_allowed =
                input.to_string().len() <= MAX_MAIL_BYTES && assignment.confirm(&operation, input).await.is_ok();
            let wanted = if is_allowed { "allow_once" } else { "reject_once" };
            let chosen =
                params["options"].as_array().and_then(|options| options.iter().find(|option| option["kind"] == wanted));
            json!({ "outcome": chosen.map_or(json!({ "outcome": "cancelled" }), |option| json!({ "outcome": "selected", "optionId": option["optionId"] })) })
        })
    }
}

impl Listener for Turn<'_> {
    fn take(&mut self, method: &str, mut params: Value) -> Option<BoxFuture<'static, Value>> {
        match method {
            _ if !params.is_object() => {}
            "session/update" => self.update(params["update"].take()),
            "session/request_permission" => return Some(self.permission(params)),
            _ => {}
        }
        None
    }
}
