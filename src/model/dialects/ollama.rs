//! Ollama's own API, which unlike its others can be told the size of the window.

use reqwest::Url;
use rhizo_actors::ports::ToolCall;
use rhizo_schemas::fleet::Reasoning;
use serde_json::{Value, json};

use super::{
    Ask, Dialect, End, Reading, Turn, arguments, items, openai_chat::function, reading::inclusive_count, schema, text,
};

const EFFORTS: [Reasoning; 5] = [Reasoning::None, Reasoning::Low, Reasoning::Medium, Reasoning::High, Reasoning::Max];

pub(super) struct Ollama;

impl Dialect for Ollama {
    fn name(&self) -> &'static str {
        "ollama"
    }

    fn locate(&self, url: &mut Url, _: &str) {
        let base = url.path().trim_end_matches('/').trim_end_matches("/v1").trim_end_matches("/api");
        url.set_path(&format!("{base}/api/chat"));
    }

    fn body(&self, ask: &Ask<'_>) -> Value {
        let request = ask.request;
        // Left to itself, Ollama drops the start of a long conversation without a word.
        let mut body = json!({
            "model": ask.model, "messages": messages(ask), "stream": true, "truncate": false, "shift": false,
            "options": { "num_predict": ask.cap() },
        });
        // A format leaves the model no way to write a call.
        match ask.schema(false) {
            Some(result) => body["format"] = schema::of_result(result, ask.vendor),
            None => body["tools"] = request.tools.iter().map(|tool| function(ask, tool)).collect(),
        }
        if let Some(window) = request.context_window {
            body["options"]["num_ctx"] = window.into();
        }
        if let Some(temperature) = ask.temperature {
            body["options"]["temperature"] = temperature.into();
        }
        if let Some(level) = ask.effort(&EFFORTS) {
            body["think"] = if level == Reasoning::None { json!(false) } else { json!(level) };
        }
        body
    }

    fn take(&self, event: &Value, reading: &mut Reading) {
        let message = &event["message"];
        let thought = text(&message["thinking"]);
        if !thought.is_empty() {
            reading.report_reasoning(thought);
            reading.must_return = true;
            match reading.parts.first_mut() {
                Some(Value::String(so_far)) => *so_far += thought,
                _ => reading.parts.push(thought.into()),
            }
        }
        reading.add_text(text(&message["content"]));
        for call in items(&message["tool_calls"]) {
            reading.add_whole_call(&call["id"], &call["function"]["name"], &call["function"]["arguments"]);
        }
        if event["done"] != true {
            return;
        }
        // A count of nothing is left out.
        let input = event.get("prompt_eval_count").cloned().unwrap_or(0.into());
        if let Some(tokens) =
            inclusive_count(&input, event["eval_count"].as_u64(), &event["prompt_eval_cached_count"], &Value::Null)
        {
            reading.count(tokens);
        }
        reading.is_closed = true;
        reading.end = Some(match text(&event["done_reason"]) {
            "stop" => End::Whole,
            "length" => End::AtOutputLimit,
            _ => End::Spoilt("the server ended it without a reason".into()),
        });
    }
}

fn messages(ask: &Ask<'_>) -> Vec<Value> {
    let mut messages = vec![json!({ "role": "system", "content": ask.request.system })];
    for turn in ask.turns(&Ollama) {
        match turn {
            Turn::User(text) => messages.push(json!({ "role": "user", "content": text })),
            Turn::Assistant(said) => {
                let call = |call: &ToolCall| json!({ "function": { "name": call.name, "arguments": arguments(call) } });
                let calls: Value = said.calls.iter().map(call).collect();
                let mut message = json!({ "role": "assistant", "content": said.text, "tool_calls": calls });
                if let Some([thought]) = said.own_parts {
                    message["thinking"] = thought.clone();
                }
                messages.push(message);
            }
            Turn::Results(results) => {
                messages.extend(
                    results.iter().map(|it| json!({ "role": "tool", "tool_name": it.tool, "content": it.text })),
                );
            }
            Turn::Images(images) => {
                messages.extend(
                    images.iter().map(|(label, it)| json!({ "role": "user", "content": label, "images": [it.base64] })),
                );
            }
        }
    }
    messages
}
