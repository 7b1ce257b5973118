//! Each API's form of a request and of a stream. Readers are lenient about form, and strict about one thing:
//! a response counts only if its stream says that it is finished.

mod anthropic;
mod gemini;
mod ollama;
mod openai_chat;
mod openai_responses;

use reqwest::{RequestBuilder, Url};
use rhizo_actors::ports::{Image, Message, ModelError, ModelRequest, ModelResponse, TokenCount, ToolCall};
use rhizo_schemas::fleet::Api;
use serde_json::{Value, json};

pub(super) trait Dialect: Sync {
    /// Turns a base URL into the one to post to.
    fn locate(&self, url: &mut Url, model: &str);

    fn authorise(&self, request: RequestBuilder, key: Option<&str>) -> RequestBuilder {
        key.into_iter().fold(request, RequestBuilder::bearer_auth)
    }

    fn body(&self, model: &str, url: &Url, request: &ModelRequest) -> Value;

    fn take(&self, event: &Value, reading: &mut Reading);

    /// Under which name a response's own parts are kept, if some may be signed.
    fn opaque_key(&self, _model: &str) -> Option<String> {
        None
    }

    /// The parts of an earlier response as this very model gave them. No other could read their signatures.
    fn own_parts(&self, model: &str, response: &ModelResponse) -> Option<Vec<Value>> {
        response.opaque.get(&self.opaque_key(model)?)?.as_array().cloned()
    }
}

pub(super) fn of(api: Api) -> &'static dyn Dialect {
    match api {
        Api::OpenaiResponses => &openai_responses::OpenAiResponses,
        Api::Anthropic => &anthropic::Anthropic,
        Api::Gemini => &gemini::Gemini,
        Api::Ollama => &ollama::Ollama,
        _ => &openai_chat::OpenAiChat,
    }
}

/// Why a response ended.
pub(super) enum End {
    Whole,
    AtOutputLimit,
    Overflow,
    /// For this reason, which another try may not meet.
    Spoilt(String),
    /// For this reason.
    Refused(String),
}

#[derive(Default)]
pub(super) struct Reading {
    pub(super) response: ModelResponse,
    pub(super) end: Option<End>,
    /// Nothing more will come.
    pub(super) is_closed: bool,
    /// The provider refused it before it had generated anything.
    pub(super) is_unbilled: bool,
    /// The response in the API's own parts. They are kept only if `is_signed`.
    parts: Vec<Value>,
    is_signed: bool,
    /// The `index` that each call came with.
    indexes: Vec<Option<u64>>,
}

impl Reading {
    pub(super) fn finish(mut self, dialect: &dyn Dialect, model: &str) -> Result<ModelResponse, ModelError> {
        let mut error = match self.end {
            None => ModelError::temporary("its stream ended before the response did"),
            // Cut arguments are not JSON, so such a call never runs and the model is told why.
            Some(End::AtOutputLimit)
                if self.response.calls.last().is_none_or(|call| call.arguments.trim().is_empty()) =>
            {
                ModelError::permanent(
                    "its response was cut at the limit on output; raise `max_output_tokens`, or ask for less",
                )
            }
            Some(End::Overflow) => ModelError::permanent("its window filled before the response ended"),
            Some(End::Spoilt(ref reason)) => ModelError::temporary(format!("its response was spoilt: {reason}")),
            Some(End::Refused(ref reason)) => {
                ModelError::permanent(format!("the provider stopped its response: {reason}"))
            }
            Some(End::Whole | End::AtOutputLimit) => {
                self.response
                    .opaque
                    .extend(dialect.opaque_key(model).filter(|_| self.is_signed).map(|key| (key, self.parts.into())));
                return Ok(self.response);
            }
        };
        (error.truncated, error.overflow) =
            (matches!(self.end, Some(End::AtOutputLimit)), matches!(self.end, Some(End::Overflow)));
        Err(error)
    }

    /// About how many JSON values it holds. A call weighs as much as twenty.
    pub(super) fn values(&self) -> usize {
        let calls = &self.response.calls;
        let kept = self.parts.iter().chain(calls.iter().flat_map(|call| call.opaque.values()));
        20 * calls.len() + kept.map(super::bounds::values_in).sum::<usize>()
    }

    fn add_call(&mut self, id: &Value, name: &Value, arguments: String) {
        let mut call = ToolCall::new(text(name), arguments);
        call.id = text(id).into();
        self.response.calls.push(call);
    }

    /// For APIs whose count of input includes what was read from a cache. A later count replaces an earlier one.
    fn count(&mut self, input: &Value, output: Option<u64>, cached: &Value, written: &Value) {
        if let Some((input, output)) = input.as_u64().zip(output) {
            let cached = cached.as_u64().unwrap_or(0).min(input);
            let tokens = self.response.tokens.insert(TokenCount::new(input - cached, output));
            (tokens.cached, tokens.cache_written) = (cached, written.as_u64().unwrap_or(0));
        }
    }
}

/// The message in an error object, in whichever shape the server gave it.
pub(super) fn complaint(json: &Value) -> String {
    let places = [&json["error"]["message"], &json["error"], &json["message"], &json[0]["error"]["message"], json];
    places.into_iter().find_map(Value::as_str).map_or_else(|| json.to_string(), str::to_owned)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Adds a path to a URL, after `version` unless the URL ends in one.
fn append(url: &mut Url, version: &str, path: &str) {
    let base = url.path().trim_end_matches('/');
    let has_version = base
        .rsplit('/')
        .next()
        .and_then(|last| last.strip_prefix('v'))
        .is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    url.set_path(&format!("{base}{}/{path}", if has_version { "" } else { version }));
}

/// Servers refuse a transcript whose arguments are not an object. The call's result says what was wrong.
fn arguments(call: &ToolCall) -> Value {
    serde_json::from_str(&call.arguments).ok().filter(Value::is_object).unwrap_or_else(|| json!({}))
}

/// Each run of results, and every other message by itself.
fn turns(messages: &[Message]) -> impl Iterator<Item = &[Message]> {
    messages.chunk_by(|a, b| matches!((a, b), (Message::Tool { .. }, Message::Tool { .. })))
}

/// The images of a run of results, each after its label. They follow the results, since not every API lets one hold them.
fn images(results: &[Message]) -> impl Iterator<Item = (String, &Image)> {
    let each = results
        .iter()
        .filter_map(|result| if let Message::Tool { call, images, .. } = result { Some((call, images)) } else { None });
    each.flat_map(|(call, images)| {
        images.iter().enumerate().map(move |(place, image)| (format!("img_{place}, from the tool call {call}:"), image))
    })
}

fn data_url(image: &Image) -> String {
    format!("data:{};base64,{}", image.media_type, image.base64)
}

/// The tool that the call with this id named, in the latest response that has one.
fn called<'a>(earlier: &'a [ToolCall], id: &str) -> &'a str {
    earlier.iter().find(|call| call.id == id).map_or("", |call| &call.name)
}

/// Adds parts to the last message if that has this role, and otherwise a new message.
fn join(messages: &mut Vec<Value>, role: &str, key: &str, parts: Vec<Value>) {
    match messages.last_mut().filter(|last| last["role"] == role).and_then(|last| last[key].as_array_mut()) {
        Some(all) => all.extend(parts),
        None => messages.push(json!({ "role": role, key: parts })),
    }
}
