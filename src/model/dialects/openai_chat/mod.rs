//! OpenAI's Chat Completions, which most servers speak, each with rules of its own.

mod chunks;

use reqwest::Url;
use rhizo_actors::ports::{ToolCall, ToolSpec};
use rhizo_schemas::{Digest, fleet::Reasoning};
use serde_json::{Value, json};

use super::{Ask, Dialect, End, Reading, Said, Turn, anthropic::cache_mark, append, arguments, data_url, schema};
use crate::model::providers::Vendor;

/// OpenAI refuses a longer id for a call.
const MAX_ID_BYTES: usize = 40;

pub(super) struct OpenAiChat;

impl Dialect for OpenAiChat {
    fn name(&self) -> &'static str {
        "openai-chat"
    }

    fn locate(&self, url: &mut Url, _: &str) {
        append(url, "", "chat/completions");
    }

    fn body(&self, ask: &Ask<'_>) -> Value {
        let Ask { request, vendor, .. } = *ask;
        let habits = ask.concessions.habits;
        let mut body = json!({ "model": ask.model, "messages": messages(ask), "stream": true });
        // Mistral refuses any field that it does not know, and reports its usage unasked.
        if vendor != Vendor::Mistral && !habits.refuses_stream_options {
            body["stream_options"] = json!({ "include_usage": true });
        }
        // OpenAI refuses the old name for its newer models, and some other servers ignore the new one.
        let is_renamed = vendor == Vendor::OpenAi || habits.wants_max_completion_tokens;
        body[if is_renamed { "max_completion_tokens" } else { "max_tokens" }] = ask.cap().into();
        if let Some(temperature) = ask.temperature {
            body["temperature"] = temperature.into();
        }
        think(ask, &mut body);
        cache(ask, &mut body);
        let beside_tools = matches!(ask.maker(), Vendor::OpenAi | Vendor::Xai);
        let format = ask.schema(beside_tools).and_then(|result| schema::openai_format(result, vendor));
        if !request.tools.is_empty() && (beside_tools || format.is_none() || vendor == Vendor::OpenRouter) {
            body["tools"] = request.tools.iter().map(|tool| function(ask, tool)).collect();
        }
        match format {
            Some(_) if vendor == Vendor::DeepSeek => body["response_format"] = json!({ "type": "json_object" }),
            Some(format) => body["response_format"] = json!({ "type": "json_schema", "json_schema": format }),
            None => {}
        }
        body
    }

    fn take(&self, event: &Value, reading: &mut Reading) {
        chunks::take(event, reading);
    }

    fn close(&self, reading: &mut Reading) {
        // xAI may give no reason for the end of a response that has calls.
        if reading.vendor == Vendor::Xai && reading.is_closed && !reading.response.calls.is_empty() {
            reading.end.get_or_insert(End::Whole);
        }
    }
}

pub(super) fn function(ask: &Ask<'_>, tool: &ToolSpec) -> Value {
    json!({ "type": "function", "function": { "name": tool.name, "description": tool.description, "parameters": ask.parameters(tool) } })
}

fn think(ask: &Ask<'_>, body: &mut Value) {
    let usual: &[Reasoning] = match ask.vendor {
        Vendor::DeepSeek => &[Reasoning::None, Reasoning::Low, Reasoning::High, Reasoning::Max],
        Vendor::Groq => &[Reasoning::Low, Reasoning::Medium, Reasoning::High],
        Vendor::Mistral => &[Reasoning::None, Reasoning::High],
        Vendor::Xai => &[Reasoning::None, Reasoning::Low, Reasoning::Medium, Reasoning::High, Reasoning::Xhigh],
        _ => &[],
    };
    match ask.effort(usual) {
        Some(Reasoning::None) if ask.vendor == Vendor::DeepSeek => body["thinking"] = json!({ "type": "disabled" }),
        Some(level) => body["reasoning_effort"] = json!(level),
        None => {}
    }
}

fn cache(ask: &Ask<'_>, body: &mut Value) {
    if let Some(conversation) = ask.cache_key() {
        match ask.vendor {
            Vendor::Mistral | Vendor::OpenAi => body["prompt_cache_key"] = json!(conversation),
            // This keeps a conversation at one of the providers behind it.
            Vendor::OpenRouter => body["session_id"] = json!(conversation),
            _ => {}
        }
    }
    // Claude caches only what is marked. A mark on the request stands for one on its last block.
    if ask.vendor == Vendor::OpenRouter && ask.model.contains("anthropic/") {
        let mark = cache_mark(ask.request.cache);
        body["messages"][0]["content"] = json!([{ "type": "text", "text": ask.request.system, "cache_control": mark }]);
        body["cache_control"] = mark;
    }
}

/// Whether Mistral's rules for a conversation hold, as they do for its models on other servers too.
fn is_mistral(ask: &Ask<'_>) -> bool {
    ask.vendor == Vendor::Mistral || ask.model.to_lowercase().contains("stral")
}

fn messages(ask: &Ask<'_>) -> Vec<Value> {
    let mut messages = vec![json!({ "role": "system", "content": ask.request.system })];
    for turn in ask.turns(&OpenAiChat) {
        let follows_result = messages.last().is_some_and(|last| last["role"] == "tool");
        if follows_result && matches!(turn, Turn::User(_) | Turn::Images(_)) && is_mistral(ask) {
            messages.push(json!({ "role": "assistant", "content": "I have the results." }));
        }
        match turn {
            Turn::User(text) => messages.push(json!({ "role": "user", "content": text })),
            Turn::Assistant(said) => messages.push(assistant(ask, &said)),
            Turn::Results(results) => messages.extend(
                results
                    .iter()
                    .map(|it| json!({ "role": "tool", "tool_call_id": call_id(ask, it.id), "content": it.text })),
            ),
            Turn::Images(images) => {
                let mut parts = Vec::new();
                for (label, image) in images {
                    parts.push(json!({ "type": "text", "text": label }));
                    parts.push(json!({ "type": "image_url", "image_url": { "url": data_url(image) } }));
                }
                messages.push(json!({ "role": "user", "content": parts }));
            }
        }
    }
    messages
}

/// Reasoning goes back in the field that it came in. See [`chunks`] for how it is kept.
fn assistant(ask: &Ask<'_>, said: &Said<'_>) -> Value {
    let mut message = json!({ "role": "assistant", "content": said.text });
    if !said.calls.is_empty() {
        message["tool_calls"] = said.calls.iter().map(|call| tool_call(ask, call)).collect();
    }
    let parts = said.own_parts.unwrap_or_default();
    let details: Vec<&Value> = parts.iter().filter(|part| part.is_object()).collect();
    for part in parts {
        if part.is_string() {
            message["reasoning_content"] = part.clone();
        } else if part[0] == chunks::REASONING && details.is_empty() {
            message["reasoning"] = part[1].clone();
        } else if part[0] == chunks::THINKING {
            let thinking = json!({ "type": "thinking", "thinking": [{ "type": "text", "text": part[1] }] });
            let text = json!({ "type": "text", "text": said.text });
            message["content"] = if said.text.is_empty() { json!([thinking]) } else { json!([thinking, text]) };
        }
    }
    if !details.is_empty() {
        message["reasoning_details"] = json!(details);
    }
    // DeepSeek refuses any earlier response without it, even another model's.
    let is_deepseek =
        ask.vendor == Vendor::DeepSeek || ask.vendor == Vendor::Other && ask.model.starts_with("deepseek");
    if is_deepseek && message.get("reasoning_content").is_none() {
        message["reasoning_content"] = " ".into();
    }
    message
}

fn tool_call(ask: &Ask<'_>, call: &ToolCall) -> Value {
    // A call's further fields are for the server that gave them, and these vendors give none.
    let is_strict = matches!(ask.vendor, Vendor::DeepSeek | Vendor::Groq | Vendor::Mistral | Vendor::OpenAi);
    let mut sent = if is_strict { json!({}) } else { Value::Object(call.opaque.clone()) };
    sent["id"] = call_id(ask, &call.id).into();
    sent["type"] = "function".into();
    sent["function"] = json!({ "name": call.name, "arguments": arguments(call).to_string() });
    sent
}

/// An id that another provider gave may not suit this one. Mistral wants nine letters or digits.
fn call_id(ask: &Ask<'_>, id: &str) -> String {
    let suits = match is_mistral(ask) {
        true => id.len() == 9 && id.chars().all(|character| character.is_ascii_alphanumeric()),
        false => ask.vendor != Vendor::OpenAi || id.len() <= MAX_ID_BYTES,
    };
    if suits { id.into() } else { format!("{:.9}", Digest::of(&[id.as_bytes()])) }
}
