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
            messages.extend(turn.iter().filter_map(|it| message(it, model)));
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
        reading.take_reasoning(&choice["delta"]);
        reading.end = Some(match text(&choice["finish_reason"]) {
            "" => return,
            "length" => End::AtOutputLimit,
            "content_filter" => End::Refused("its content filter".into()),
            "error" => End::Spoilt("the provider failed in the middle of it".into()),
            _ => End::Whole,
        });
    }

    fn opaque_key(&self, model: &str) -> Option<String> {
        Some(format!("openai-chat {model}"))
    }
}

pub(super) fn function(tool: &ToolSpec) -> Value {
    json!({ "type": "function", "function": { "name": tool.name, "description": tool.description, "parameters": tool.schema } })
}

fn message(message: &Message, model: &str) -> Option<Value> {
    Some(match message {
        Message::User { text, .. } => json!({ "role": "user", "content": text }),
        Message::Tool { call, text, .. } => json!({ "role": "tool", "tool_call_id": call, "content": text }),
        Message::Assistant(response) => {
            let mut message = json!({ "role": "assistant", "content": response.text });
            if !response.calls.is_empty() {
                message["tool_calls"] = response.calls.iter().map(tool_call).collect();
                for part in OpenAiChat.own_parts(model, response).unwrap_or_default() {
                    match (part, &mut message["reasoning_details"]) {
                        (part, Value::Array(details)) if part.is_object() => details.push(part),
                        (part, none) if part.is_object() => *none = json!([part]),
                        (thought, _) => message["reasoning_content"] = thought,
                    }
                }
                message.as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| !value.is_null()));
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
    /// Some servers refuse a call that comes back without the reasoning behind it: one text, or a list of objects.
    fn take_reasoning(&mut self, delta: &Value) {
        match (text(&delta["reasoning_content"]), self.parts.iter_mut().find(|part| part.is_string())) {
            ("", _) => {}
            (piece, Some(Value::String(thought))) => *thought += piece,
            (piece, _) => self.parts.push(piece.into()),
        }
        for detail in items(&delta["reasoning_details"]).iter().filter_map(Value::as_object) {
            // A text comes in pieces, and its signature with the last.
            let is_same = |last: &&mut Value| {
                detail.get("type").is_some_and(|kind| kind == "reasoning.text" && *kind == last["type"])
                    && detail.get("index") == last.get("index")
                    && text(&last["signature"]).is_empty()
            };
            let Some(last) = self.parts.last_mut().filter(is_same) else {
                self.parts.push(detail.clone().into());
                continue;
            };
            for (key, value) in detail.iter().filter(|(_, value)| !value.is_null()) {
                last[key] = if key == "text" { [text(&last[key]), text(value)].concat().into() } else { value.clone() };
            }
        }
        self.is_signed = !self.parts.is_empty();
    }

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
