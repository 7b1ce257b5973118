//! Google's Gemini API. It caches a stable prefix by itself.

use reqwest::{RequestBuilder, Url};
use rhizo_actors::ports::ToolSpec;
use rhizo_schemas::fleet::Reasoning;
use serde_json::{Value, json};

use super::{Ask, Dialect, End, Reading, Said, Turn, append, arguments, items, reading::inclusive_count, schema, text};

/// Google's stand-in for the signature of a call that another model made.
const NO_SIGNATURE: &str = "skip_thought_signature_validator";

/// The ends of a response that another sample may not meet.
const SPOILT: [&str; 8] = [
    "FINISH_REASON_UNSPECIFIED",
    "IMAGE_OTHER",
    "MALFORMED_FUNCTION_CALL",
    "MALFORMED_RESPONSE",
    "NO_IMAGE",
    "OTHER",
    "TOO_MANY_TOOL_CALLS",
    "UNEXPECTED_TOOL_CALL",
];

pub(super) struct Gemini;

impl Dialect for Gemini {
    fn name(&self) -> &'static str {
        "gemini"
    }

    fn locate(&self, url: &mut Url, model: &str) {
        append(url, "/v1beta", &format!("models/{}:streamGenerateContent", model.trim_start_matches("models/")));
        url.query_pairs_mut().append_pair("alt", "sse");
    }

    fn authorise(&self, request: RequestBuilder, key: Option<&str>) -> RequestBuilder {
        key.into_iter().fold(request, |request, key| request.header("x-goog-api-key", key))
    }

    fn body(&self, ask: &Ask<'_>) -> Value {
        let request = ask.request;
        let is_old = ask.model.contains("gemini-2");
        let mut config = json!({ "maxOutputTokens": ask.cap() });
        think(ask, is_old, &mut config);
        if let Some(temperature) = ask.temperature {
            config["temperature"] = temperature.into();
        }
        let beside_tools = !is_old && ask.model.contains("gemini-");
        let result = ask.schema(beside_tools);
        if let Some(result) = result {
            config["responseMimeType"] = "application/json".into();
            config["responseJsonSchema"] = schema::of_result(result, ask.vendor);
        }
        let mut body = json!({ "contents": contents(ask), "generationConfig": config });
        if !request.system.is_empty() {
            body["systemInstruction"] = json!({ "parts": [{ "text": request.system }] });
        }
        if !request.tools.is_empty() && (beside_tools || result.is_none()) {
            let function = |tool: &ToolSpec| json!({ "name": tool.name, "description": tool.description, "parametersJsonSchema": ask.parameters(tool) });
            body["tools"] = json!([{ "functionDeclarations": request.tools.iter().map(function).collect::<Value>() }]);
        }
        body
    }

    fn take(&self, event: &Value, reading: &mut Reading) {
        let usage = &event["usageMetadata"];
        let output = ["candidatesTokenCount", "thoughtsTokenCount"].iter().filter_map(|key| usage[key].as_u64());
        let output = Some(output.fold(0, u64::saturating_add));
        if let Some(tokens) =
            inclusive_count(&usage["promptTokenCount"], output, &usage["cachedContentTokenCount"], &Value::Null)
        {
            reading.count(tokens);
        }
        let candidate = &event["candidates"][0];
        items(&candidate["content"]["parts"]).iter().for_each(|part| take_part(part, reading));
        let feedback = &event["promptFeedback"];
        if let Some(reason) = feedback["blockReason"].as_str() {
            reading.end = Some(End::Refused(explained(reason, &feedback["blockReasonMessage"])));
        }
        let why = || explained(text(&candidate["finishReason"]), &candidate["finishMessage"]);
        reading.end = Some(match text(&candidate["finishReason"]) {
            "" => return,
            "STOP" => End::Whole,
            "CONTINUATION" | "MAX_TOKENS" => End::AtOutputLimit,
            reason if SPOILT.contains(&reason) => {
                // The sample is billed, though none of it is shown.
                reading.has_generated = true;
                End::Spoilt(why())
            }
            _ => End::Refused(why()),
        });
    }
}

fn explained(reason: &str, message: &Value) -> String {
    message.as_str().map_or(reason.into(), |message| format!("{reason}: {message:.300}"))
}

fn think(ask: &Ask<'_>, is_old: bool, config: &mut Value) {
    if ask.wants_summary() {
        config["thinkingConfig"]["includeThoughts"] = true.into();
    }
    let Some(level) = ask.effort(&[Reasoning::Low, Reasoning::Medium, Reasoning::High]) else { return };
    if !is_old {
        // No later model can be kept from thinking altogether.
        let name = json!(level.max(Reasoning::Minimal));
        config["thinkingConfig"]["thinkingLevel"] = text(&name).to_uppercase().into();
        return;
    }
    let budget = match level {
        _ if ask.request.reasoning == Some(Reasoning::None) && ask.model.contains("flash") => {
            config["thinkingConfig"] = json!({ "thinkingBudget": 0 });
            return;
        }
        Reasoning::None | Reasoning::Minimal | Reasoning::Low => 1024,
        Reasoning::Medium => 4096,
        _ => 12_288,
    };
    config["thinkingConfig"]["thinkingBudget"] = budget.min(ask.cap() / 4 * 3).max(512).into();
}

/// Results have a content to themselves, since Vertex refuses any other part after one.
fn contents(ask: &Ask<'_>) -> Vec<Value> {
    let mut contents: Vec<Value> = Vec::new();
    // Only an id that the model gave goes back.
    let mut own_ids = Vec::new();
    for turn in ask.turns(&Gemini) {
        let mut parts = Vec::new();
        match turn {
            Turn::User(text) => parts.push(json!({ "text": text })),
            Turn::Images(images) => {
                for (label, image) in images {
                    let data = json!({ "mimeType": image.media_type, "data": image.base64 });
                    parts.extend([json!({ "text": label }), json!({ "inlineData": data })]);
                }
            }
            Turn::Assistant(said) => {
                let parts = said.own_parts.map_or_else(|| unsigned(&said), <[Value]>::to_vec);
                own_ids = parts.iter().map(|part| part["functionCall"]["id"].clone()).collect();
                contents.push(json!({ "role": "model", "parts": parts }));
                continue;
            }
            Turn::Results(results) => {
                for result in results {
                    let key = if result.failed { "error" } else { "output" };
                    let mut response = json!({ "name": result.tool, "response": { key: result.text } });
                    if own_ids.contains(&json!(result.id)) {
                        response["id"] = result.id.into();
                    }
                    parts.push(json!({ "functionResponse": response }));
                }
                contents.push(json!({ "role": "user", "parts": parts }));
                continue;
            }
        }
        let is_plain = |last: &&mut Value| last["role"] == "user" && last["parts"][0].get("functionResponse").is_none();
        match contents.last_mut().filter(is_plain).and_then(|last| last["parts"].as_array_mut()) {
            Some(earlier) => earlier.extend(parts),
            None => contents.push(json!({ "role": "user", "parts": parts })),
        }
    }
    contents
}

fn unsigned(said: &Said<'_>) -> Vec<Value> {
    let mut parts = Vec::new();
    if !said.text.is_empty() {
        parts.push(json!({ "text": said.text }));
    }
    for call in said.calls {
        parts.push(
            json!({ "functionCall": { "name": call.name, "args": arguments(call) }, "thoughtSignature": NO_SIGNATURE }),
        );
    }
    parts
}

fn take_part(part: &Value, reading: &mut Reading) {
    let call = &part["functionCall"];
    let is_thought = part["thought"] == true;
    if call.is_object() {
        reading.add_whole_call(&call["id"], &call["name"], &call["args"]);
    } else if is_thought {
        reading.report_reasoning(text(&part["text"]));
    } else {
        reading.add_text(text(&part["text"]));
    }
    let is_signed = part["thoughtSignature"].is_string();
    reading.must_return |= is_signed;
    if is_signed || !is_thought && *part != json!({ "text": "" }) {
        reading.parts.push(part.clone());
    }
}
