//! Ollama's own API, which unlike its others can be told the size of the window.

use reqwest::Url;
use rhizo_actors::ports::{Message, ModelRequest, ToolCall};
use serde_json::{Value, json};

use super::{Dialect, End, Reading, arguments, called, images, items, openai_chat::function, text, turns};

pub(super) struct Ollama;

impl Dialect for Ollama {
    fn locate(&self, url: &mut Url, _: &str) {
        let base = url.path().trim_end_matches('/').trim_end_matches("/v1").trim_end_matches("/api");
        url.set_path(&format!("{base}/api/chat"));
    }

    fn body(&self, model: &str, _: &Url, request: &ModelRequest) -> Value {
        let (mut messages, mut calls) = (vec![json!({ "role": "system", "content": request.system })], &[][..]);
        for turn in turns(&request.messages) {
            for message in turn {
                messages.push(match message {
                    Message::User { text, .. } => json!({ "role": "user", "content": text }),
                    Message::Assistant(response) => {
                        let call = |call: &ToolCall| json!({ "function": { "name": call.name, "arguments": arguments(call) } });
                        calls = &response.calls;
                        json!({ "role": "assistant", "content": response.text, "tool_calls": calls.iter().map(call).collect::<Value>() })
                    }
                    Message::Tool { call, text, .. } => json!({ "role": "tool", "tool_name": called(calls, call), "content": text }),
                    _ => continue,
                });
            }
            messages.extend(
                images(turn)
                    .map(|(label, image)| json!({ "role": "user", "content": label, "images": [image.base64] })),
            );
        }
        let mut body = json!({
            "model": model, "messages": messages, "tools": request.tools.iter().map(function).collect::<Value>(), "stream": true,
            "options": { "num_predict": request.max_output_tokens },
        });
        if let Some(window) = request.context_window {
            body["options"]["num_ctx"] = window.into();
        }
        if let Some(level) = request.reasoning {
            body["think"] = json!(level);
        }
        body
    }

    fn take(&self, event: &Value, reading: &mut Reading) {
        reading.response.text += text(&event["message"]["content"]);
        for call in items(&event["message"]["tool_calls"]) {
            let given = Some(&call["function"]["arguments"]).filter(|given| !given.is_null());
            reading.add_call(&call["id"], &call["function"]["name"], given.map_or("{}".into(), Value::to_string));
        }
        if event["done"] == true {
            // A prompt that was all in its cache has no count.
            reading.count(
                event.get("prompt_eval_count").unwrap_or(&0.into()),
                event["eval_count"].as_u64(),
                &Value::Null,
                &Value::Null,
            );
            reading.end = Some(if event["done_reason"] == "length" { End::AtOutputLimit } else { End::Whole });
            reading.is_closed = true;
        }
    }
}
