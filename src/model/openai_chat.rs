//! OpenAI's Chat Completions, streamed. Servers differ in how they chunk it, so the reader is lenient about
//! form and strict about one thing: a response counts only if its stream says that it is finished.

use async_trait::async_trait;
use futures_util::StreamExt;
use rhizo_actors::ports::{Message, Model, ModelError, ModelRequest, ModelResponse, TokenCount, ToolCall};
use rhizo_schemas::Error;
use serde_json::{Value, json};

use super::http::{Endpoint, complaint};

/// A model behind the `openai-chat` API, which OpenAI, Ollama, llama.cpp, vLLM and most others serve.
pub struct OpenAiChat {
    endpoint: Endpoint,
    name: String,
}

impl OpenAiChat {
    /// The model `name` at a URL such as `http://127.0.0.1:11434/v1`.
    pub fn new(base_url: &str, name: impl Into<String>) -> Result<Self, Error> {
        Ok(Self { endpoint: Endpoint::new(base_url, "chat/completions")?, name: name.into() })
    }

    /// Sends this key as a bearer token.
    #[must_use]
    pub fn api_key(mut self, key: impl Into<String>) -> Self {
        self.endpoint.key = Some(key.into());
        self
    }

    fn body(&self, request: &ModelRequest) -> Value {
        let system = json!({ "role": "system", "content": request.system });
        let mut messages = vec![system];
        for run in request.messages.chunk_by(|a, b| matches!((a, b), (Message::Tool { .. }, Message::Tool { .. }))) {
            messages.extend(run.iter().filter_map(message).chain(images(run)));
        }
        let mut body = json!({ "model": self.name, "messages": messages, "stream": true, "stream_options": { "include_usage": true } });
        if !request.tools.is_empty() {
            let function = |tool: &rhizo_actors::ports::ToolSpec| json!({ "name": tool.name, "description": tool.description, "parameters": tool.schema });
            body["tools"] =
                request.tools.iter().map(|tool| json!({ "type": "function", "function": function(tool) })).collect();
        }
        body
    }
}

impl std::fmt::Debug for OpenAiChat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OpenAiChat").field("name", &self.name).finish_non_exhaustive()
    }
}

#[async_trait]
impl Model for OpenAiChat {
    async fn respond(&self, request: &ModelRequest) -> Result<ModelResponse, ModelError> {
        let mut events = std::pin::pin!(self.endpoint.stream(&self.body(request)).await?);
        let mut reader = Reader::default();
        while let Some(event) = events.next().await {
            match event?.trim() {
                "[DONE]" => break,
                "" => {}
                data => reader.take(data).map_err(|message| ModelError::temporary(self.endpoint.mask(&message)))?,
            }
        }
        reader.finish()
    }

    fn secrets(&self) -> Vec<String> {
        self.endpoint.key.iter().cloned().collect()
    }
}

fn message(message: &Message) -> Option<Value> {
    Some(match message {
        Message::User { text, .. } => json!({ "role": "user", "content": text }),
        Message::Tool { call, text, .. } => json!({ "role": "tool", "tool_call_id": call, "content": text }),
        Message::Assistant(response) => {
            let mut message = json!({ "role": "assistant", "content": response.text });
            if !response.calls.is_empty() {
                message["tool_calls"] = response.calls.iter().map(tool_call).collect();
            }
            message
        }
        _ => return None,
    })
}

/// A tool's message cannot hold images, and nothing may come between the results of one response. So they follow.
fn images(results: &[Message]) -> Option<Value> {
    let mut parts = Vec::new();
    for result in results {
        let Message::Tool { call, images, .. } = result else { continue };
        for (place, image) in images.iter().enumerate() {
            let url = format!("data:{};base64,{}", image.media_type, image.base64);
            parts.push(json!({ "type": "text", "text": format!("img_{place}, from the tool call {call}:") }));
            parts.push(json!({ "type": "image_url", "image_url": { "url": url } }));
        }
    }
    (!parts.is_empty()).then(|| json!({ "role": "user", "content": parts }))
}

fn tool_call(call: &ToolCall) -> Value {
    // Servers refuse a transcript whose arguments are not an object. The call's result says what was wrong.
    let is_object = serde_json::from_str::<Value>(&call.arguments).is_ok_and(|arguments| arguments.is_object());
    let mut sent = Value::Object(call.opaque.clone());
    (sent["id"], sent["type"]) = (call.id.as_str().into(), "function".into());
    sent["function"] = json!({ "name": call.name, "arguments": if is_object { &call.arguments } else { "{}" } });
    sent
}

#[derive(Default)]
struct Reader {
    response: ModelResponse,
    /// The `index` that each call came with.
    indexes: Vec<Option<u64>>,
    finish_reason: Option<String>,
}

impl Reader {
    fn take(&mut self, data: &str) -> Result<(), String> {
        let chunk: Value = serde_json::from_str(data).map_err(|error| format!("its stream is not JSON: {error}"))?;
        if !chunk["error"].is_null() {
            return Err(format!("its stream reported: {}", complaint(&chunk)));
        }
        // Usage is a running total, so the last one seen stands.
        if let (Some(input), Some(output)) =
            (chunk["usage"]["prompt_tokens"].as_u64(), chunk["usage"]["completion_tokens"].as_u64())
        {
            let cached = chunk["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0).min(input);
            self.response.tokens.insert(TokenCount::new(input - cached, output)).cached = cached;
        }
        let choice = &chunk["choices"][0];
        for key in ["content", "refusal"] {
            self.response.text += choice["delta"][key].as_str().unwrap_or_default();
        }
        choice["delta"]["tool_calls"].as_array().into_iter().flatten().for_each(|part| self.take_call(part));
        if let Some(reason) = choice["finish_reason"].as_str().filter(|reason| !reason.is_empty()) {
            self.finish_reason = Some(reason.into());
        }
        Ok(())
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

    fn finish(self) -> Result<ModelResponse, ModelError> {
        match self.finish_reason.as_deref() {
            None => Err(ModelError::temporary("its stream ended before the response did")),
            // Cut arguments are not JSON, so such a call never runs and the model is told why.
            Some("length") if self.response.calls.last().is_none_or(|call| call.arguments.trim().is_empty()) => Err(
                ModelError::permanent("its response was cut at the server's output limit; raise that, or ask for less"),
            ),
            Some("content_filter") => Err(ModelError::permanent("the provider's content filter stopped its response")),
            Some(_) => Ok(self.response),
        }
    }
}
