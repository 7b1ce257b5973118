//! Google's Gemini API. It caches a stable prefix by itself.

use reqwest::{RequestBuilder, Url};
use rhizo_actors::ports::{Message, ModelRequest, ModelResponse, ToolSpec};
use rhizo_schemas::fleet::Reasoning;
use serde_json::{Value, json};

use super::{Dialect, End, Reading, append, arguments, called, images, items, join, text, turns};

/// Google's stand-in for the signature of a call that another model made.
const NO_SIGNATURE: &str = "skip_thought_signature_validator";

pub(super) struct Gemini;

impl Dialect for Gemini {
    fn locate(&self, url: &mut Url, model: &str) {
        append(url, "/v1beta", &format!("models/{}:streamGenerateContent", model.trim_start_matches("models/")));
        url.query_pairs_mut().append_pair("alt", "sse");
    }

    fn authorise(&self, request: RequestBuilder, key: Option<&str>) -> RequestBuilder {
        key.into_iter().fold(request, |request, key| request.header("x-goog-api-key", key))
    }

    fn opaque_key(&self, model: &str) -> Option<String> {
        Some(format!("gemini {model}"))
    }

    fn body(&self, model: &str, _: &Url, request: &ModelRequest) -> Value {
        let (mut contents, mut calls, mut own_ids) = (Vec::new(), &[][..], Vec::new());
        for turn in turns(&request.messages) {
            for message in turn {
                let (role, parts) = match message {
                    Message::User { text, .. } => ("user", vec![json!({ "text": text })]),
                    Message::Assistant(response) => {
                        let parts = self.own_parts(model, response).unwrap_or_else(|| unsigned(response));
                        (calls, own_ids) =
                            (&response.calls, parts.iter().map(|part| part["functionCall"]["id"].clone()).collect());
                        ("model", parts)
                    }
                    Message::Tool { call, text, failed, .. } => {
                        let mut result = json!({ "name": called(calls, call), "response": { if *failed { "error" } else { "output" }: text } });
                        if own_ids.contains(&json!(call)) {
                            result["id"] = json!(call);
                        }
                        ("user", vec![json!({ "functionResponse": result })])
                    }
                    _ => continue,
                };
                join(&mut contents, role, "parts", parts);
            }
            for (label, image) in images(turn) {
                let data = json!({ "inlineData": { "mimeType": image.media_type, "data": image.base64 } });
                join(&mut contents, "user", "parts", vec![json!({ "text": label }), data]);
            }
        }
        let mut body = json!({
            "systemInstruction": { "parts": [{ "text": request.system }] }, "contents": contents,
            "generationConfig": { "maxOutputTokens": request.max_output_tokens },
        });
        if !request.tools.is_empty() {
            let function = |tool: &ToolSpec| json!({ "name": tool.name, "description": tool.description, "parametersJsonSchema": tool.schema });
            body["tools"] = json!([{ "functionDeclarations": request.tools.iter().map(function).collect::<Value>() }]);
        }
        if let Some(level) = request.reasoning {
            let (name, budget) = if level == Reasoning::Low {
                ("LOW", 1024)
            } else if level == Reasoning::Medium {
                ("MEDIUM", 4096)
            } else {
                ("HIGH", 12_288)
            };
            body["generationConfig"]["thinkingConfig"] = if model.contains("gemini-2") {
                json!({ "thinkingBudget": budget })
            } else {
                json!({ "thinkingLevel": name })
            };
        }
        body
    }

    fn take(&self, event: &Value, reading: &mut Reading) {
        let (usage, candidate) = (&event["usageMetadata"], &event["candidates"][0]);
        let output = ["candidatesTokenCount", "thoughtsTokenCount"]
            .iter()
            .filter_map(|key| usage[key].as_u64())
            .fold(0, u64::saturating_add);
        reading.count(&usage["promptTokenCount"], Some(output), &usage["cachedContentTokenCount"], &Value::Null);
        for part in items(&candidate["content"]["parts"]) {
            let call = &part["functionCall"];
            if call.is_object() {
                reading.add_call(
                    &call["id"],
                    &call["name"],
                    Some(&call["args"]).filter(|it| !it.is_null()).map_or("{}".into(), Value::to_string),
                );
            } else if part["thought"] != true {
                reading.response.text += text(&part["text"]);
            }
            reading.is_signed |= part["thoughtSignature"].is_string();
            reading.parts.extend(Some(part.clone()).filter(|part| *part != json!({ "text": "" })));
        }
        reading.end = Some(
            match [&candidate["finishReason"], &event["promptFeedback"]["blockReason"]]
                .into_iter()
                .find_map(Value::as_str)
            {
                None => return,
                Some("STOP") => End::Whole,
                Some("MAX_TOKENS") => End::AtOutputLimit,
                Some(reason @ ("MALFORMED_FUNCTION_CALL" | "UNEXPECTED_TOOL_CALL" | "OTHER")) => {
                    End::Spoilt(reason.into())
                }
                Some(reason) => End::Refused(reason.into()),
            },
        );
    }
}

fn unsigned(response: &ModelResponse) -> Vec<Value> {
    let said = Some(&response.text).filter(|text| !text.is_empty()).map(|text| json!({ "text": text }));
    let calls = response.calls.iter().map(|call| json!({ "functionCall": { "name": call.name, "args": arguments(call) }, "thoughtSignature": NO_SIGNATURE }));
    said.into_iter().chain(calls).collect()
}
