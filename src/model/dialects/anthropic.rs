//! Anthropic's Messages. The instructions and the end of the conversation are marked for its cache.

use reqwest::{RequestBuilder, Url};
use rhizo_actors::ports::{Message, ModelRequest, ModelResponse, TokenCount, ToolCall, ToolSpec};
use rhizo_schemas::fleet::Reasoning;
use serde_json::{Value, json};

use super::{Dialect, End, Reading, append, arguments, images, join, text, turns};

/// Parts of the names of the models that take a budget for thinking, and not an effort.
const WITH_BUDGET: [&str; 5] = ["claude-3", "-4-0", "-4-1", "-4-5", "-4-2025"];
const MIN_BUDGET: u32 = 1024;

pub(super) struct Anthropic;

impl Dialect for Anthropic {
    fn locate(&self, url: &mut Url, _: &str) {
        append(url, "/v1", "messages");
    }

    fn authorise(&self, request: RequestBuilder, key: Option<&str>) -> RequestBuilder {
        key.into_iter()
            .fold(request.header("anthropic-version", "2023-06-01"), |request, key| request.header("x-api-key", key))
    }

    fn opaque_key(&self, model: &str) -> Option<String> {
        Some(format!("anthropic {model}"))
    }

    fn body(&self, model: &str, _: &Url, request: &ModelRequest) -> Value {
        let (mut messages, cached) = (Vec::new(), json!({ "type": "ephemeral" }));
        for turn in turns(&request.messages) {
            for message in turn {
                let (role, blocks) = match message {
                    Message::User { text, .. } => ("user", vec![json!({ "type": "text", "text": text })]),
                    Message::Assistant(response) => ("assistant", self.blocks(model, response)),
                    Message::Tool { call, text, failed, .. } => (
                        "user",
                        vec![
                            json!({ "type": "tool_result", "tool_use_id": plain_id(call), "content": text, "is_error": failed }),
                        ],
                    ),
                    _ => continue,
                };
                join(&mut messages, role, "content", blocks);
            }
            for (label, image) in images(turn) {
                let source = json!({ "type": "base64", "media_type": image.media_type, "data": image.base64 });
                join(
                    &mut messages,
                    "user",
                    "content",
                    vec![json!({ "type": "text", "text": label }), json!({ "type": "image", "source": source })],
                );
            }
        }
        if let Some(last) = messages.last_mut().and_then(|message| message["content"].as_array_mut()?.last_mut()) {
            last["cache_control"] = cached.clone();
        }
        let tool = |tool: &ToolSpec| json!({ "name": tool.name, "description": tool.description, "input_schema": tool.schema });
        let mut body = json!({
            "model": model, "max_tokens": request.max_output_tokens, "stream": true, "messages": messages,
            "system": [{ "type": "text", "text": request.system, "cache_control": cached }],
        });
        if !request.tools.is_empty() {
            body["tools"] = request.tools.iter().map(tool).collect();
        }
        match request.reasoning {
            Some(level) if !WITH_BUDGET.iter().any(|part| model.contains(part)) => {
                (body["thinking"], body["output_config"]) = (json!({ "type": "adaptive" }), json!({ "effort": level }));
            }
            Some(level) if request.max_output_tokens > MIN_BUDGET => {
                let eighths = if level == Reasoning::Low {
                    1
                } else if level == Reasoning::Medium {
                    3
                } else {
                    6
                };
                body["thinking"] = json!({ "type": "enabled", "budget_tokens": (request.max_output_tokens / 8 * eighths).max(MIN_BUDGET) });
            }
            _ => {}
        }
        body
    }

    fn take(&self, event: &Value, reading: &mut Reading) {
        let (block, delta) = (&event["content_block"], &event["delta"]);
        match text(&event["type"]) {
            "message_start" => count(&event["message"]["usage"], reading),
            "content_block_start" if block.is_object() => {
                if block["type"] == "tool_use" {
                    let given =
                        Some(&block["input"]).filter(|input| input.as_object().is_some_and(|keys| !keys.is_empty()));
                    reading.add_call(&block["id"], &block["name"], given.map(Value::to_string).unwrap_or_default());
                }
                reading.response.text += text(&block["text"]);
                reading.is_signed |= block["type"] == "redacted_thinking";
                reading.parts.push(block.clone());
            }
            "content_block_delta" => {
                reading.response.text += text(&delta["text"]);
                reading
                    .response
                    .calls
                    .last_mut()
                    .into_iter()
                    .for_each(|call| call.arguments += text(&delta["partial_json"]));
                reading.is_signed |= !text(&delta["signature"]).is_empty();
                if let Some((part, key)) = reading
                    .parts
                    .last_mut()
                    .zip(["text", "thinking", "signature"].into_iter().find(|key| delta[key].is_string()))
                {
                    match &mut part[key] {
                        Value::String(so_far) => *so_far += text(&delta[key]),
                        other => *other = delta[key].clone(),
                    }
                }
            }
            "message_delta" => {
                count(&event["usage"], reading);
                reading.end = Some(match text(&delta["stop_reason"]) {
                    "" => return,
                    "max_tokens" => End::AtOutputLimit,
                    "model_context_window_exceeded" => End::Overflow,
                    "refusal" => End::Refused("a refusal".into()),
                    _ => End::Whole,
                });
            }
            "message_stop" => reading.is_closed = true,
            _ => {}
        }
    }
}

impl Anthropic {
    fn blocks(&self, model: &str, response: &ModelResponse) -> Vec<Value> {
        let tool_use = |call: &ToolCall| json!({ "type": "tool_use", "id": plain_id(&call.id), "name": call.name, "input": arguments(call) });
        let usual = || {
            [json!({ "type": "text", "text": response.text })]
                .into_iter()
                .chain(response.calls.iter().map(tool_use))
                .collect()
        };
        let mut calls = response.calls.iter();
        let block = |block: Value| match text(&block["type"]) {
            "tool_use" => calls.next().map(tool_use),
            "text" if text(&block["text"]).trim().is_empty() => None,
            _ => Some(block),
        };
        self.own_parts(model, response).unwrap_or_else(usual).into_iter().filter_map(block).collect()
    }
}

/// An id that another provider gave may hold characters that this one refuses.
fn plain_id(id: &str) -> String {
    id.replace(|character: char| !character.is_ascii_alphanumeric() && character != '-', "_")
}

/// Each count is a running total, and a later event may give only some.
fn count(usage: &Value, reading: &mut Reading) {
    if usage.is_object() {
        let tokens = reading.response.tokens.get_or_insert(TokenCount::default());
        let uncached = usage["input_tokens"].as_u64().unwrap_or(tokens.input - tokens.cache_written);
        tokens.cache_written = usage["cache_creation_input_tokens"].as_u64().unwrap_or(tokens.cache_written);
        tokens.input = uncached.saturating_add(tokens.cache_written);
        tokens.cached = usage["cache_read_input_tokens"].as_u64().unwrap_or(tokens.cached);
        tokens.output = usage["output_tokens"].as_u64().unwrap_or(tokens.output);
    }
}
