//! What an agent sends while it works: its words, its tool calls, its cost, and requests for permission.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use agent_client_protocol_schema::v1::{
    ContentBlock, Cost, MessageId, PermissionOptionKind, RequestPermissionOutcome, RequestPermissionRequest,
    RequestPermissionResponse, SelectedPermissionOutcome, SessionNotification, SessionUpdate, StopReason, ToolCall,
    ToolCallUpdate,
};
use futures_util::future::BoxFuture;
use rhizo_actors::Assignment;
use rhizo_ledger::rules::json::plain;
use rhizo_schemas::{Error, ErrorCode, MAX_MAIL_BYTES, text::clip};
use serde_json::{Value, json};

use super::rpc::Listener;
use crate::{system::lock, text::one_line};

const MAX_KNOWN_CALLS: usize = 64;

pub(super) struct Turn<'a> {
    assignment: &'a Assignment,
    /// What its session had cost before this turn. It reports the total.
    spent: f64,
    /// Since its last tool call.
    saying: String,
    /// The id of the message that it is saying.
    message: Option<MessageId>,
    said: String,
    /// Whether it has said that its provider has failed. Codex then ends its turn as if all were well.
    has_failed: bool,
    /// The titles of the calls that were not permitted.
    denied: Arc<Mutex<Vec<String>>>,
    /// A request for permission may give no more of one than its id.
    calls: VecDeque<ToolCall>,
}

impl<'a> Turn<'a> {
    pub(super) fn new(assignment: &'a Assignment, spent: f64) -> Self {
        Self {
            assignment,
            spent,
            saying: String::new(),
            message: None,
            said: String::new(),
            has_failed: false,
            denied: Arc::default(),
            calls: VecDeque::new(),
        }
    }

    /// The turn's result, which is the last thing that it said. `was_refused` means that it answered with an error.
    pub(super) fn finish(mut self, ended: Result<StopReason, Error>, was_refused: bool) -> Result<String, Error> {
        self.log();
        if (was_refused || self.has_failed) && self.calls.is_empty() {
            // Its first request has failed, so it has spent only what it reports.
            self.assignment.report(|run| {
                run.tokens.get_or_insert_default();
                run.cost_usd.get_or_insert_default();
            });
        }
        let denied = std::mem::take(&mut *lock(&self.denied));
        match ended? {
            _ if self.has_failed => {
                Err(Error::new(ErrorCode::ModelFailed, format!("its model has failed: {}", clip(&self.said, 1000))))
            }
            StopReason::EndTurn => {
                self.assignment.report(|run| run.denied = denied);
                Ok(self.said)
            }
            StopReason::Cancelled if !denied.is_empty() => {
                Err(Error::new(ErrorCode::Denied, format!("it stopped, since this was denied: {}", denied.join("; "))))
            }
            other => {
                Err(Error::new(ErrorCode::ModelFailed, format!("it stopped early, with the reason {}", json!(other))))
            }
        }
    }

    fn log(&mut self) {
        if !self.saying.trim().is_empty() {
            self.assignment.log(&self.saying);
            self.said = std::mem::take(&mut self.saying).trim().into();
        }
    }

    fn remember(&mut self, call: ToolCall) {
        self.calls.retain(|known| known.tool_call_id != call.tool_call_id);
        self.calls.push_front(call);
        self.calls.truncate(MAX_KNOWN_CALLS);
    }

    /// Lays an update over what is known of its call, and returns the whole.
    fn update_call(&mut self, ToolCallUpdate { tool_call_id, fields, .. }: ToolCallUpdate) -> ToolCall {
        let known = self.calls.iter().find(|call| call.tool_call_id == tool_call_id).cloned();
        let mut call = known.unwrap_or_else(|| ToolCall::new(tool_call_id, ""));
        call.update(fields);
        call.raw_output = None;
        self.remember(call.clone());
        call
    }

    fn update(&mut self, update: SessionUpdate) {
        match update {
            // A longer answer is refused as a result, so the rest need not be kept.
            SessionUpdate::AgentMessageChunk(chunk) if self.saying.len() <= MAX_MAIL_BYTES => {
                if chunk.message_id.is_some() && chunk.message_id != self.message {
                    self.log();
                    self.message = chunk.message_id;
                }
                if let ContentBlock::Text(content) = chunk.content {
                    self.saying += &content.text;
                }
            }
            SessionUpdate::ToolCall(call) => {
                self.log();
                self.assignment.log(&format!("· {}", call.title));
                self.remember(call);
            }
            SessionUpdate::ToolCallUpdate(update) => {
                self.update_call(update);
            }
            SessionUpdate::Notice(notice) => self.assignment.log(&format!("· {}", notice.title)),
            SessionUpdate::SessionInfoUpdate(info) => {
                let status = &json!(info.meta)["codex"]["threadStatus"];
                self.has_failed |= *status == "systemError" || status["type"] == "systemError";
            }
            SessionUpdate::UsageUpdate(usage) => {
                if let Some(cost) = usage.cost {
                    self.charge(&cost);
                }
            }
            _ => {}
        }
    }

    fn charge(&mut self, Cost { amount: total, currency, .. }: &Cost) {
        if currency != "USD" || *total < 0.0 {
            return;
        }
        // A lower total is of an agent that counts anew in each process.
        if *total < self.spent {
            self.spent = 0.0;
        }
        self.assignment.report(|run| {
            run.cost_usd = Some(total - self.spent);
            run.memento["cost_usd"] = json!(total);
        });
    }

    /// Only "once" is ever chosen. What an agent saves for itself, nobody here could list or take back.
    fn permission(&mut self, request: RequestPermissionRequest) -> BoxFuture<'static, Value> {
        self.log();
        let call = self.update_call(request.tool_call);
        let operation = format!("acp.{}", plain(&json!(call.kind)));
        let title = one_line(&clip(if call.title.is_empty() { &operation } else { &call.title }, 200));
        let denied = self.denied.clone();
        let input = shown_to_person(call);
        let assignment = self.assignment.clone();
        Box::pin(async move {
            let is_allowed =
                input.to_string().len() <= MAX_MAIL_BYTES && assignment.confirm(&operation, input).await.is_ok();
            if !is_allowed {
                lock(&denied).push(title);
            }
            let wanted = if is_allowed { PermissionOptionKind::AllowOnce } else { PermissionOptionKind::RejectOnce };
            let outcome = match request.options.into_iter().find(|option| option.kind == wanted) {
                Some(option) => RequestPermissionOutcome::Selected(SelectedPermissionOutcome::new(option.option_id)),
                None => RequestPermissionOutcome::Cancelled,
            };
            json!(RequestPermissionResponse::new(outcome))
        })
    }
}

/// The parts of a call that the agent has given.
fn shown_to_person(call: ToolCall) -> Value {
    let parts = [
        ("title", json!(call.title)),
        ("input", json!(call.raw_input)),
        ("locations", json!(call.locations)),
        ("content", json!(call.content)),
    ];
    let empty = [Value::Null, json!(""), json!([])];
    parts.into_iter().filter(|(_, value)| !empty.contains(value)).collect()
}

impl Listener for Turn<'_> {
    fn take(&mut self, method: &str, params: Value) -> Option<BoxFuture<'static, Value>> {
        match method {
            "session/request_permission" => Some(self.permission(serde_json::from_value(params).ok()?)),
            "session/update" => {
                // Later versions of the protocol have more kinds of update, which are of no use here.
                self.update(serde_json::from_value::<SessionNotification>(params).ok()?.update);
                None
            }
            _ => None,
        }
    }
}
