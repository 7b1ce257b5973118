//! OpenAI's Responses. Nothing is stored at the provider, so reasoning goes back encrypted.

use reqwest::Url;
use rhizo_actors::ports::{Message, ModelRequest, ModelResponse, ToolCall, ToolSpec};
use serde_json::{Value, json};

use super::{Dialect, End, Reading, append, arguments, data_url, images, items, text, turns};

pub(super) struct OpenAiResponses;

impl Dialect for OpenAiResponses {
    fn locate(&self, url: &mut Url, _: &str) {
        append(url, "", "responses");
    }

    fn opaque_key(&self, model: &str) -> Option<String> {
        Some(format!("openai-responses {model}"))
    }

    fn body(&self, model: &str, _: &Url, request: &ModelRequest) -> Value {
        let mut input = Vec::new();
        for turn in turns(&request.messages) {
            for message in turn {
                match message {
                    Message::User { text, .. } => input.push(json!({ "role": "user", "content": text })),
                    Message::Assistant(response) => input.extend(self.output(model, response)),
                    Message::Tool { call, text, .. } => {
                        input.push(json!({ "type": "function_call_output", "call_id": call, "output": text }))
                    }
                    _ => {}
                }
            }
            let parts = images(turn).flat_map(|(label, image)| {
                [
                    json!({ "type": "input_text", "text": label }),
                    json!({ "type": "input_image", "image_url": data_url(image), "detail": "auto" }),
                ]
            });
            input.extend(
                Some(parts.collect::<Vec<_>>())
                    .filter(|parts| !parts.is_empty())
                    .map(|parts| json!({ "role": "user", "content": parts })),
            );
        }
        let function = |tool: &ToolSpec| json!({ "type": "function", "name": tool.name, "description": tool.description, "parameters": tool.schema, "strict": false });
        let mut body = json!({
            "model": model, "instructions": request.system, "input": input, "tools": request.tools.iter().map(function).collect::<Value>(),
            "max_output_tokens": request.max_output_tokens, "stream": true, "store": false,
        });
        if let Some(task) = request.task {
            body["prompt_cache_key"] = json!(task);
        }
        if let Some(level) = request.reasoning {
            body["reasoning"] = json!({ "effort": level });
        }
        // The models from before reasoning refuse to be asked for it.
        if !model.starts_with("gpt-4") && !model.starts_with("gpt-3") {
            body["include"] = json!(["reasoning.encrypted_content"]);
        }
        body
    }

    fn take(&self, event: &Value, reading: &mut Reading) {
        let response = &event["response"];
        reading.end = Some(match (text(&event["type"]), text(&response["incomplete_details"]["reason"])) {
            ("response.output_item.done", _) => return take_item(&event["item"], reading),
            ("response.completed", _) => End::Whole,
            ("response.incomplete", "max_output_tokens") => End::AtOutputLimit,
            ("response.incomplete", reason) => End::Refused(reason.into()),
            _ => return,
        });
        if reading.parts.is_empty() {
            items(&response["output"]).iter().for_each(|item| take_item(item, reading));
        }
        let (usage, details) = (&response["usage"], &response["usage"]["input_tokens_details"]);
        reading.count(
            &usage["input_tokens"],
            usage["output_tokens"].as_u64(),
            &details["cached_tokens"],
            &details["cache_write_tokens"],
        );
        reading.is_closed = true;
    }
}

impl OpenAiResponses {
    fn output(&self, model: &str, response: &ModelResponse) -> Vec<Value> {
        let with = |mut item: Value, call: &ToolCall| {
            (item["call_id"], item["name"], item["arguments"]) =
                (json!(call.id), json!(call.name), arguments(call).to_string().into());
            item
        };
        let Some(own) = self.own_parts(model, response) else {
            let said = Some(&response.text)
                .filter(|text| !text.is_empty())
                .map(|text| json!({ "role": "assistant", "content": text }));
            return said
                .into_iter()
                .chain(response.calls.iter().map(|call| with(json!({ "type": "function_call" }), call)))
                .collect();
        };
        let mut calls = response.calls.iter();
        own.into_iter()
            .filter_map(
                |item| if item["type"] == "function_call" { Some(with(item, calls.next()?)) } else { Some(item) },
            )
            .collect()
    }
}

fn take_item(item: &Value, reading: &mut Reading) {
    match text(&item["type"]) {
        "function_call" => reading.add_call(&item["call_id"], &item["name"], text(&item["arguments"]).into()),
        "message" => reading
            .response
            .text
            .extend(items(&item["content"]).iter().flat_map(|part| [text(&part["text"]), text(&part["refusal"])])),
        "reasoning" if item["encrypted_content"].is_string() => reading.is_signed = true,
        _ => return,
    }
    reading.parts.push(item.clone());
}
