//! Anthropic's Messages. The instructions and the end of the conversation are marked for its cache.

use std::collections::BTreeMap;

use reqwest::{RequestBuilder, Url};
use rhizo_actors::ports::{ToolCall, ToolSpec};
use rhizo_schemas::fleet::{Cache, Reasoning};
use serde_json::{Value, json};

use super::{Ask, Dialect, End, Reading, Said, Turn, append, arguments, schema, text};
use crate::model::providers::Vendor;

/// Parts of the names of the models that take a budget for thinking, and not an effort.
const WITH_BUDGET: [&str; 5] = ["claude-3", "-4-0", "-4-1", "-4-5", "-4-2025"];
const MIN_BUDGET: u32 = 1024;

const EFFORTS: [Reasoning; 6] =
    [Reasoning::None, Reasoning::Low, Reasoning::Medium, Reasoning::High, Reasoning::Xhigh, Reasoning::Max];

/// The kinds of refusal that are billed even if they come before any output.
const BILLED_REFUSALS: [&str; 3] = ["bio", "frontier_llm", "reasoning_extraction"];

pub(super) struct Anthropic;

impl Dialect for Anthropic {
    fn name(&self) -> &'static str {
        "anthropic"
    }

    fn locate(&self, url: &mut Url, _: &str) {
        append(url, "/v1", "messages");
    }

    fn authorise(&self, request: RequestBuilder, key: Option<&str>) -> RequestBuilder {
        let request = request.header("anthropic-version", "2023-06-01");
        key.into_iter().fold(request, |request, key| request.header("x-api-key", key))
    }

    fn body(&self, ask: &Ask<'_>) -> Value {
        let request = ask.request;
        let mark = cache_mark(request.cache);
        let mut messages = messages(ask);
        // The earlier mark is where the last request ended. The cache looks back only 20 blocks from a mark.
        for message in messages.iter_mut().rev().filter(|message| message["role"] == "user").take(2) {
            if let Some(last) = message["content"].as_array_mut().and_then(|blocks| blocks.last_mut()) {
                last["cache_control"] = mark.clone();
            }
        }
        let mut body = json!({ "model": ask.model, "max_tokens": ask.cap(), "stream": true, "messages": messages });
        if !request.system.trim().is_empty() {
            body["system"] = json!([{ "type": "text", "text": request.system, "cache_control": mark }]);
        }
        if !request.tools.is_empty() {
            let tool = |tool: &ToolSpec| json!({ "name": tool.name, "description": tool.description, "input_schema": ask.parameters(tool) });
            body["tools"] = request.tools.iter().map(tool).collect();
        }
        if let Some(temperature) = ask.temperature {
            body["temperature"] = temperature.into();
        }
        if let Some(schema) = ask.schema(ask.maker() == Vendor::Anthropic).and_then(schema::closed) {
            body["output_config"]["format"] = json!({ "type": "json_schema", "schema": schema });
        }
        think(ask, &mut body);
        body
    }

    fn take(&self, event: &Value, reading: &mut Reading) {
        match text(&event["type"]) {
            "message_start" => count(&event["message"]["usage"], reading),
            "content_block_start" => start_block(&event["content_block"], reading),
            "content_block_delta" => extend_block(&event["delta"], reading),
            "message_delta" => {
                count(&event["usage"], reading);
                stop(&event["delta"], reading);
            }
            "message_stop" => reading.is_closed = true,
            _ => {}
        }
    }

    fn close(&self, reading: &mut Reading) {
        // A thought that was cut off has no signature, and would be refused.
        reading.parts.retain(|block| block["type"] != "thinking" || !text(&block["signature"]).is_empty());
    }
}

pub(super) fn cache_mark(cache: Cache) -> Value {
    if cache == Cache::Hour { json!({ "type": "ephemeral", "ttl": "1h" }) } else { json!({ "type": "ephemeral" }) }
}

fn think(ask: &Ask<'_>, body: &mut Value) {
    let effort = ask.effort(&EFFORTS);
    if effort == Some(Reasoning::None) {
        body["thinking"] = json!({ "type": "disabled" });
    } else if WITH_BUDGET.iter().any(|part| ask.model.contains(part)) {
        // A budget that changed with the cap would miss the cache.
        let wanted = match effort {
            None => return,
            Some(Reasoning::Low) => 2048,
            Some(Reasoning::Medium) => 6144,
            Some(_) => 12_288,
        };
        if ask.cap() > MIN_BUDGET {
            let budget = wanted.min(ask.cap() / 4 * 3).max(MIN_BUDGET);
            body["thinking"] = json!({ "type": "enabled", "budget_tokens": budget });
        }
    } else if effort.is_some() || ask.known.is_some_and(|known| known.entry.thinks) {
        body["thinking"] = json!({ "type": "adaptive" });
        if ask.wants_summary() {
            body["thinking"]["display"] = "summarized".into();
        }
        if let Some(effort) = effort {
            body["output_config"]["effort"] = json!(effort);
        }
    }
}

fn messages(ask: &Ask<'_>) -> Vec<Value> {
    let mut messages: Vec<Value> = Vec::new();
    let mut ids = Ids::default();
    for turn in ask.turns(&Anthropic) {
        let role = if matches!(turn, Turn::Assistant(_)) { "assistant" } else { "user" };
        let mut blocks = Vec::new();
        match turn {
            Turn::User(text) => blocks.push(json!({ "type": "text", "text": text })),
            Turn::Assistant(said) => blocks = assistant(&said, &mut ids),
            Turn::Results(results) => blocks.extend(results.iter().map(|result| {
                json!({ "type": "tool_result", "tool_use_id": ids.latest(result.id), "content": result.text, "is_error": result.failed })
            })),
            Turn::Images(images) => {
                for (label, image) in images {
                    let source = json!({ "type": "base64", "media_type": image.media_type, "data": image.base64 });
                    blocks.extend([json!({ "type": "text", "text": label }), json!({ "type": "image", "source": source })]);
                }
            }
        }
        blocks.retain(|block| block["type"] != "text" || !text(&block["text"]).trim().is_empty());
        match messages.last_mut().filter(|last| last["role"] == role).and_then(|last| last["content"].as_array_mut()) {
            Some(earlier) => earlier.extend(blocks),
            None => messages.push(json!({ "role": role, "content": blocks })),
        }
    }
    messages
}

fn assistant(said: &Said<'_>, ids: &mut Ids) -> Vec<Value> {
    let tool_use = |call: &ToolCall| json!({ "type": "tool_use", "id": ids.next(&call.id), "name": call.name, "input": arguments(call) });
    let mut calls = said.calls.iter().map(tool_use);
    let Some(parts) = said.own_parts else {
        return [json!({ "type": "text", "text": said.text })].into_iter().chain(calls).collect();
    };
    parts
        .iter()
        .filter_map(|block| if block["type"] == "tool_use" { calls.next() } else { Some(block.clone()) })
        .collect()
}

/// Another provider's ids may repeat from turn to turn, or hold characters that this one refuses.
#[derive(Default)]
struct Ids(BTreeMap<String, u32>);

impl Ids {
    fn next(&mut self, id: &str) -> String {
        *self.0.entry(id.into()).or_default() += 1;
        self.latest(id)
    }

    fn latest(&self, id: &str) -> String {
        let plain = id.replace(|character: char| !character.is_ascii_alphanumeric() && character != '-', "_");
        match self.0.get(id) {
            Some(uses @ 2..) => format!("{plain}_again{uses}"),
            _ => plain,
        }
    }
}

fn start_block(block: &Value, reading: &mut Reading) {
    if !block.is_object() {
        return;
    }
    if block["type"] == "tool_use" {
        let is_given = block["input"].as_object().is_some_and(|input| !input.is_empty());
        reading.add_call(
            &block["id"],
            &block["name"],
            if is_given { block["input"].to_string() } else { String::new() },
        );
    }
    reading.add_text(text(&block["text"]));
    // A thought may be billed and not shown.
    reading.has_generated |= block["type"] != "text";
    reading.must_return |= block["type"] == "redacted_thinking" || !text(&block["signature"]).is_empty();
    reading.parts.push(block.clone());
}

fn extend_block(delta: &Value, reading: &mut Reading) {
    reading.add_text(text(&delta["text"]));
    reading.report_reasoning(text(&delta["thinking"]));
    reading.report_arguments(text(&delta["partial_json"]));
    if let Some(call) = reading.response.calls.last_mut() {
        call.arguments += text(&delta["partial_json"]);
    }
    reading.must_return |= !text(&delta["signature"]).is_empty();
    let Some(block) = reading.parts.last_mut() else { return };
    for key in ["text", "thinking", "signature"].into_iter().filter(|key| delta[key].is_string()) {
        match &mut block[key] {
            Value::String(so_far) => *so_far += text(&delta[key]),
            other => *other = delta[key].clone(),
        }
    }
}

fn stop(delta: &Value, reading: &mut Reading) {
    let details = &delta["stop_details"];
    reading.end = Some(match text(&delta["stop_reason"]) {
        "" => return,
        "end_turn" | "stop_sequence" | "tool_use" => End::Whole,
        "max_tokens" => End::AtOutputLimit,
        "model_context_window_exceeded" => End::Overflow,
        "refusal" => {
            reading.has_generated |= BILLED_REFUSALS.contains(&text(&details["category"]));
            let why = details["explanation"].as_str().or(details["category"].as_str());
            End::Refused(why.map_or("a refusal".into(), |why| format!("a refusal: {why}")))
        }
        reason @ "schema_enforcement_failed" => End::Spoilt(reason.into()),
        // Such as `pause_turn`, for features that Rhizo does not ask for. None marks a finished answer.
        reason => End::Refused(reason.into()),
    });
}

/// Each count is a running total, and a later event may give only some.
fn count(usage: &Value, reading: &mut Reading) {
    if !usage.is_object() {
        return;
    }
    let mut tokens = reading.response.tokens.unwrap_or_default();
    let uncached = usage["input_tokens"].as_u64().unwrap_or(tokens.input - tokens.cache_written);
    tokens.cache_written = usage["cache_creation_input_tokens"].as_u64().unwrap_or(tokens.cache_written);
    tokens.cache_written_1h =
        usage["cache_creation"]["ephemeral_1h_input_tokens"].as_u64().unwrap_or(tokens.cache_written_1h);
    tokens.input = uncached.saturating_add(tokens.cache_written);
    tokens.cached = usage["cache_read_input_tokens"].as_u64().unwrap_or(tokens.cached);
    tokens.output = usage["output_tokens"].as_u64().unwrap_or(tokens.output);
    reading.count(tokens);
}
