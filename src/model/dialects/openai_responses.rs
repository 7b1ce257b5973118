//! OpenAI's Responses. Nothing is stored at the provider, so reasoning goes back encrypted.

use reqwest::Url;
use rhizo_actors::ports::{ToolCall, ToolSpec};
use serde_json::{Value, json};

use super::{
    Ask, Dialect, End, Reading, Said, Turn, append, arguments, data_url, items, reading::inclusive_count, schema, text,
};
use crate::model::providers::Vendor;

/// The API refuses a lower cap.
const MIN_OUTPUT: u32 = 16;

pub(super) struct OpenAiResponses;

impl Dialect for OpenAiResponses {
    fn name(&self) -> &'static str {
        "openai-responses"
    }

    fn locate(&self, url: &mut Url, _: &str) {
        append(url, "", "responses");
    }

    fn body(&self, ask: &Ask<'_>) -> Value {
        let request = ask.request;
        let function = |tool: &ToolSpec| json!({ "type": "function", "name": tool.name, "description": tool.description, "parameters": ask.parameters(tool), "strict": false });
        let mut body = json!({
            "model": ask.model, "instructions": request.system, "input": input(ask),
            "tools": request.tools.iter().map(function).collect::<Value>(),
            "max_output_tokens": ask.cap().max(MIN_OUTPUT), "stream": true, "store": false,
        });
        if let Some(conversation) = ask.cache_key() {
            body["prompt_cache_key"] = json!(conversation);
        }
        if let Some(temperature) = ask.temperature {
            body["temperature"] = temperature.into();
        }
        if let Some(level) = ask.effort(&[]) {
            body["reasoning"]["effort"] = json!(level);
        }
        if ask.wants_summary() {
            body["reasoning"]["summary"] = "auto".into();
        }
        // The models from before reasoning refuse to be asked for it.
        if !ask.model.starts_with("gpt-4") && !ask.model.starts_with("gpt-3") {
            body["include"] = json!(["reasoning.encrypted_content"]);
        }
        let result = ask.schema(matches!(ask.maker(), Vendor::OpenAi | Vendor::Xai));
        if let Some(mut format) = result.and_then(|result| schema::openai_format(result, ask.vendor)) {
            format["type"] = "json_schema".into();
            body["text"] = json!({ "format": format });
        }
        body
    }

    fn take(&self, event: &Value, reading: &mut Reading) {
        let delta = text(&event["delta"]);
        match text(&event["type"]).trim_start_matches("response.") {
            "output_item.added" => reading.has_generated = true,
            "output_text.delta" => reading.add_text(delta),
            "reasoning_summary_text.delta" | "reasoning_text.delta" => reading.report_reasoning(delta),
            "reasoning_summary_text.done" => reading.report_reasoning("\n\n"),
            "function_call_arguments.delta" => reading.report_arguments(delta),
            "output_item.done" => reading.parts.push(event["item"].clone()),
            "completed" => end(&event["response"], End::Whole, reading),
            // The error is read where every API's is.
            "failed" => end(&event["response"], End::Spoilt("it failed".into()), reading),
            "incomplete" => {
                let why = match text(&event["response"]["incomplete_details"]["reason"]) {
                    "max_messages" | "max_output_tokens" | "max_tokens" | "reasoning_deadline_exceeded" => {
                        End::AtOutputLimit
                    }
                    reason @ ("interrupted" | "steered") => End::Spoilt(reason.into()),
                    reason => End::Refused(reason.into()),
                };
                end(&event["response"], why, reading);
            }
            _ => {}
        }
    }

    /// The items are the response. The deltas before them were only for show.
    fn close(&self, reading: &mut Reading) {
        let mut parts = std::mem::take(&mut reading.parts);
        parts.retain(|item| {
            ["function_call", "message"].contains(&text(&item["type"])) || item["encrypted_content"].is_string()
        });
        // The API refuses reasoning that nothing follows.
        while parts.last().is_some_and(|item| item["type"] == "reasoning") {
            parts.pop();
        }
        for call in parts.iter().filter(|item| item["type"] == "function_call") {
            reading.add_call(&call["call_id"], &call["name"], text(&call["arguments"]).into());
        }
        let messages: Vec<&Value> = parts.iter().filter(|item| item["type"] == "message").collect();
        // Commentary says what the model is about to do, and is never its answer.
        let counts = |message: &&&Value| message["phase"] != "commentary" || !reading.response.calls.is_empty();
        let contents = messages.iter().filter(counts).flat_map(|message| items(&message["content"]));
        let (said, refused): (String, String) =
            contents.map(|part| (text(&part["text"]), text(&part["refusal"]))).unzip();
        if !messages.is_empty() {
            reading.response.text = said;
        }
        reading.refusal = refused;
        let is_signed = parts.iter().any(|item| item["type"] == "reasoning");
        let has_phases = messages.iter().any(|message| message["phase"].is_string());
        if !is_signed {
            // An id would have the API look for the reasoning that came with it.
            parts.iter_mut().filter_map(Value::as_object_mut).for_each(|item| drop(item.remove("id")));
        }
        reading.must_return = (is_signed || has_phases) && reading.end == Some(End::Whole);
        reading.parts = parts;
    }
}

fn end(response: &Value, why: End, reading: &mut Reading) {
    // Only here is an item that was cut off, and some servers give their items nowhere else.
    let output = items(&response["output"]);
    reading.parts.extend_from_slice(output.get(reading.parts.len()..).unwrap_or_default());
    let usage = &response["usage"];
    let details = &usage["input_tokens_details"];
    let output = usage["output_tokens"].as_u64();
    if let Some(tokens) =
        inclusive_count(&usage["input_tokens"], output, &details["cached_tokens"], &details["cache_write_tokens"])
    {
        reading.has_generated |= tokens.output > 0;
        reading.count(tokens);
    }
    reading.end = Some(why);
    reading.is_closed = true;
}

fn input(ask: &Ask<'_>) -> Vec<Value> {
    let mut input = Vec::new();
    for turn in ask.turns(&OpenAiResponses) {
        match turn {
            Turn::User(text) => input.push(json!({ "role": "user", "content": text })),
            Turn::Assistant(said) => input.extend(output(&said)),
            Turn::Results(results) => input.extend(
                results.iter().map(|it| json!({ "type": "function_call_output", "call_id": it.id, "output": it.text })),
            ),
            Turn::Images(images) => {
                let mut parts = Vec::new();
                for (label, image) in images {
                    parts.push(json!({ "type": "input_text", "text": label }));
                    parts.push(json!({ "type": "input_image", "image_url": data_url(image), "detail": "auto" }));
                }
                input.push(json!({ "role": "user", "content": parts }));
            }
        }
    }
    input
}

fn output(said: &Said<'_>) -> Vec<Value> {
    let with = |mut item: Value, call: &ToolCall| {
        item["call_id"] = call.id.as_str().into();
        item["name"] = call.name.as_str().into();
        item["arguments"] = arguments(call).to_string().into();
        item
    };
    let mut calls = said.calls.iter();
    let Some(own) = said.own_parts else {
        let mut items = Vec::new();
        if !said.text.is_empty() {
            items.push(json!({ "role": "assistant", "content": said.text }));
        }
        items.extend(calls.map(|call| with(json!({ "type": "function_call" }), call)));
        return items;
    };
    let item = |item: &Value| {
        if item["type"] == "function_call" { Some(with(item.clone(), calls.next()?)) } else { Some(item.clone()) }
    };
    own.iter().filter_map(item).collect()
}
