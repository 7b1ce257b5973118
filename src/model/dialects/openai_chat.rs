//! OpenAI's Chat Completions, which most servers speak, each with its own way to chunk it.

use reqwest::Url;
use rhizo_actors::ports::{Message, ModelRequest, ToolCall, ToolSpec};
use serde_json::{Value, json};

use super::{Dialect, End, Reading, append, arguments, data_url, images, items, text, turns};

pub(super) struct OpenAiChat;

impl Dialect for OpenAiChat {
    fn locate(&self, url: &mut Url, _: &str) {
        append(url, "", "chat/completions");
    }

    fn body(&self, model: &str, url: &Url, request: &ModelRequest) -> Value {
        let mut messages = vec![json!({ "role": "system", "content": request.system })];
        for turn in turns(&request.messages) {
            messages.extend(turn.iter().filter_map(message));
            let parts = images(turn).flat_map(|(label, image)| {
                [
                    json!({ "type": "text", "text": label }),
                    json!({ "type": "image_url", "image_url": { "url": data_url(image) } }),
                ]
            });
            messages.extend(
                Some(parts.collect::<Vec<_>>())
                    .filter(|parts| !parts.is_empty())
                    .map(|parts| json!({ "role": "user", "content": parts })),
            );
        }
        let mut body = json!({ "model": model, "messages": messages, "stream": true, "stream_options": { "include_usage": true } });
        // OpenAI refuses the old name for its newer models, and other servers ignore the new one.
        let is_openai =
            url.host_str().is_some_and(|host| host.ends_with(".openai.com") || host.ends_with(".azure.com"));
        body[if is_openai { "max_completion_tokens" } else { "max_tokens" }] = request.max_output_tokens.into();
        if let Some(level) = request.reasoning {
            body["reasoning_effort"] = json!(level);
        }
        if !request.tools.is_empty() {
            body["tools"] = request.tools.iter().map(function).collect();
        }
        body
    }

    fn take(&self, event: &Value, reading: &mut Reading) {
        let (usage, choice) = (&event["usage"], &event["choices"][0]);
        let details = &usage["prompt_tokens_details"];
        reading.count(
            &usage["prompt_tokens"],
            usage["completion_tokens"].as_u64(),
            &details["cached_tokens"],
            &details["cache_write_tokens"],
        );
        reading.response.text.extend(["content", "refusal"].map(|key| text(&choice["delta"][key])));
        items(&choice["delta"]["tool_calls"]).iter().for_each(|part| reading.take_call(part));
        reading.end = Some(match text(&choice["finish_reason"]) {
            "" => return,
            "length" => End::AtOutputLimit,
            "content_filter" => End::Refused("its content filter".into()),
            _ => End::Whole,
        });
    }
}

pub(super) fn function(tool: &ToolSpec) -> Value {
    json!({ "type": "function", "function": { "name": tool.name, "description": tool.description, "parameters": tool.schema } })
}

fn message(message: &Message) -> Option<Value> {
    Some(match message {
        Message::User { text, .. } => json!({ "role": "user", "content": text }),
        Message::Tool { call, text, .. } => json!({ "role": "tool", "tool_call_id": call, "content": text }),
        Message::Assistant(response) => {
            let mut message = json!({ "role": "assistant", "content": response.text });
            if !response.calls.is_empty() {
                message["tool_calls"] = response.calls.iter().map(tool_call).collect();
            }
            message
        }
        _ => return None,
    })
}

fn tool_call(call: &ToolCall) -> Value {
    let mut sent = Value::Object(call.opaque.clone());
    (sent["id"], sent["type"]) = (call.id.as_str().into(), "function".into());
    sent["function"] = json!({ "name": call.name, "arguments": arguments(call).to_string() });
    sent
}

impl Reading {
    /// A new id starts a call. A part without one continues the call of its index, or else the latest.
    fn take_call(&mut self, part: &Value) {
        let (id, index) = (part["id"].as_str().unwrap_or_default(), part["index"].as_u64());
        let calls = &mut self.response.calls;
        let continued = (0..calls.len()).rev().find(|&place| {
            (index.is_none() || self.indexes[place] == index) && (id.is_empty() || calls[place].id == id)
        });
        let place = continued.unwrap_or_else(|| {
            calls.push(ToolCall::default());
            self.indexes.push(index);
            calls.len() - 1
        });
        let (call, function) = (&mut calls[place], &part["function"]);
        if call.id.is_empty() {
            call.id = id.into();
        }
        if call.name.is_empty() {
            call.name = function["name"].as_str().unwrap_or_default().into();
        }
        match &function["arguments"] {
            Value::String(piece) => call.arguments += piece,
            Value::Null => {}
            whole => call.arguments = whole.to_string(),
        }
        let known = |key: &str| ["id", "index", "type", "function"].contains(&key);
        let opaque = part.as_object().into_iter().flatten().filter(|(key, value)| !known(key) && !value.is_null());
        call.opaque.extend(opaque.map(|(key, value)| (key.clone(), value.clone())));
    }
}
