//! Each API's form of a request and of a stream. Readers are lenient about form, and strict about one thing:
//! a response counts only if its stream says that it is finished.
//!
//! docs/model-apis.md lists what each API has that Rhizo does not use.

mod anthropic;
mod ask;
mod gemini;
mod ollama;
mod openai_chat;
mod openai_responses;
mod reading;
mod schema;

use reqwest::{RequestBuilder, Url};
use rhizo_actors::ports::{Image, Message, ToolCall};
use rhizo_schemas::fleet::Api;
use serde_json::{Value, json};

use self::reading::End;
pub(super) use self::{ask::Ask, reading::Reading};

pub(super) trait Dialect: Sync {
    /// Under this name, and the model's, a response keeps its own parts.
    fn name(&self) -> &'static str;

    /// Turns a base URL into the one to post to.
    fn locate(&self, url: &mut Url, model: &str);

    fn authorise(&self, request: RequestBuilder, key: Option<&str>) -> RequestBuilder {
        key.into_iter().fold(request, RequestBuilder::bearer_auth)
    }

    fn body(&self, ask: &Ask<'_>) -> Value;

    /// Takes one event of the stream.
    fn take(&self, event: &Value, reading: &mut Reading);

    /// Called once the stream has ended.
    fn close(&self, _reading: &mut Reading) {}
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

fn data_url(image: &Image) -> String {
    format!("data:{};base64,{}", image.media_type, image.base64)
}

/// One step of a conversation, as every API needs it.
enum Turn<'a> {
    User(&'a str),
    Assistant(Said<'a>),
    /// The results of the calls of the response before.
    Results(Vec<Outcome<'a>>),
    /// The images of those results, each after its label. They follow the results, since not every API lets one hold them.
    Images(Vec<(String, &'a Image)>),
}

/// An earlier response.
struct Said<'a> {
    text: &'a str,
    calls: &'a [ToolCall],
    /// Its parts as this very model gave them, signatures and all. No other model could read those.
    own_parts: Option<&'a [Value]>,
}

/// The result of a call.
struct Outcome<'a> {
    id: &'a str,
    tool: &'a str,
    text: &'a str,
    failed: bool,
}

/// The run of results at the start of `messages`, with their images.
fn results<'a>(messages: &'a [Message], calls: &'a [ToolCall]) -> Vec<Turn<'a>> {
    let mut outcomes = Vec::new();
    let mut labelled = Vec::new();
    for message in messages {
        let Message::Tool { call, text, failed, images, .. } = message else { break };
        let tool = calls.iter().find(|it| it.id == *call).map_or("", |it| &it.name);
        outcomes.push(Outcome { id: call, tool, text, failed: *failed });
        for (place, image) in images.iter().enumerate() {
            labelled.push((format!("img_{place}, from the tool call {call}:"), image));
        }
    }
    let mut turns = vec![Turn::Results(outcomes)];
    if !labelled.is_empty() {
        turns.push(Turn::Images(labelled));
    }
    turns
}
