//! A scripted provider, in its own dialect. It refuses what the real one would, and its script then stays where it was.

use std::process::Command;

use serde_json::{Value, json};

use super::{
    Project, Ran,
    model_server::{ModelServer, delta, failure, stream},
    provider_rules,
};

/// A model of each provider, and the start of its variables' names.
pub(crate) const MODELS: [(&str, &str); 10] = [
    ("anthropic/claude-sonnet-5-5", "ANTHROPIC"),
    ("deepseek/deepseek-v4-pro", "DEEPSEEK"),
    ("gemini/gemini-3.8-flash", "GEMINI"),
    ("groq/openai/gpt-oss-120b", "GROQ"),
    ("lmstudio/qwen3", "LM_STUDIO"),
    ("mistral/mistral-medium-latest", "MISTRAL"),
    ("ollama/qwen3", "OLLAMA"),
    ("openai/gpt-6.2-sol", "OPENAI"),
    ("openrouter/anthropic/claude-sonnet-5.5", "OPENROUTER"),
    ("xai/grok-4.7", "XAI"),
];

/// The reasoning before each reply.
pub(crate) const THOUGHT: &str = "Let me think.";

/// A reply takes 100 tokens in and 10 out.
#[derive(Clone)]
pub(crate) enum Reply {
    Text(&'static str),
    Call(&'static str, Value),
    /// The reply, cut off at the cap on output.
    Cut(Box<Reply>),
    /// A whole HTTP response.
    Raw(String),
}

impl Reply {
    pub(crate) fn cut(self) -> Self {
        Self::Cut(Box::new(self))
    }
}

pub(crate) struct Provider {
    pub(crate) server: ModelServer,
    pub(crate) model: &'static str,
    prefix: &'static str,
}

impl Provider {
    /// `name` is such as `anthropic`.
    pub(crate) fn start(name: &'static str, replies: impl IntoIterator<Item = Reply>) -> Self {
        let mut replies = Vec::from_iter(replies).into_iter();
        Self::with(name, move |_| {
            replies.next().unwrap_or_else(|| Reply::Raw(failure(400, "", "the script has run out")))
        })
    }

    pub(crate) fn with(name: &'static str, mut reply: impl FnMut(&Value) -> Reply + Send + 'static) -> Self {
        let (model, prefix) = MODELS.into_iter().find(|(model, _)| model.split('/').next() == Some(name)).unwrap();
        let mut number = 0;
        let server = ModelServer::with(move |request| match provider_rules::check(name, request) {
            Ok(()) => {
                number += 1;
                render(name, request, &reply(request), number)
            }
            Err(words) => failure(400, "", &words),
        });
        Self { server, model, prefix }
    }

    /// One for each provider, with the same script.
    pub(crate) fn each(replies: &[Reply]) -> impl Iterator<Item = Self> {
        MODELS.into_iter().map(|(model, _)| Self::start(model.split('/').next().unwrap(), replies.to_vec()))
    }

    /// Gives a command this provider's key and address.
    pub(crate) fn serve<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let url_variable = match self.prefix {
            "GEMINI" => "GOOGLE_GEMINI_BASE_URL".into(),
            "OLLAMA" => "OLLAMA_HOST".into(),
            prefix => format!("{prefix}_BASE_URL"),
        };
        command.env(url_variable, &self.server.url).env(format!("{}_API_KEY", self.prefix), "sk-secret")
    }

    /// `run --json --trust --model` with its model, and more.
    pub(crate) fn run(&self, project: &Project, args: &[&str]) -> Ran {
        let args = [&["run", "--json", "--trust", "--model", self.model], args].concat();
        self.serve(&mut project.command(&args)).output().unwrap().into()
    }

    pub(crate) fn requests(&self) -> Vec<Value> {
        self.server.requests()
    }

    /// The cap on output of each request.
    pub(crate) fn caps(&self) -> Vec<u64> {
        let places = ["/max_tokens", "/max_output_tokens", "/generationConfig/maxOutputTokens", "/options/num_predict"];
        self.requests()
            .iter()
            .map(|request| places.iter().find_map(|it| request.pointer(it)?.as_u64()).unwrap())
            .collect()
    }
}

/// One reply, in the terms of no dialect.
struct Generated<'a> {
    text: &'a str,
    /// A call's name, its arguments, and as much of their text as was written.
    call: Option<(&'a str, &'a Value, String)>,
    is_cut: bool,
    number: u32,
}

fn render(provider: &str, request: &Value, reply: &Reply, number: u32) -> String {
    let (reply, is_cut) = if let Reply::Cut(inner) = reply { (&**inner, true) } else { (reply, false) };
    let mut generated = Generated { text: "", call: None, is_cut, number };
    match reply {
        Reply::Raw(response) => return response.clone(),
        Reply::Text(text) => generated.text = text,
        Reply::Call(name, input) => {
            let mut written = input.to_string();
            written.truncate(if is_cut { written.len() / 2 } else { written.len() });
            generated.call = Some((name, input, written));
        }
        Reply::Cut(_) => unreachable!(),
    }
    stream(&match provider {
        "anthropic" => anthropic(request, &generated),
        "gemini" => gemini(&generated),
        "ollama" => ollama(&generated),
        "openai" => responses(&generated),
        _ => chat(provider, &generated),
    })
}

fn anthropic(request: &Value, Generated { text, call, is_cut, number }: &Generated<'_>) -> Vec<Value> {
    let start = |block: Value| json!({ "type": "content_block_start", "content_block": block });
    let more = |delta: Value| json!({ "type": "content_block_delta", "delta": delta });
    let signature = provider_rules::signature(request, request["messages"].as_array().unwrap().len());
    let mut events = vec![
        json!({ "type": "message_start", "message": { "usage": { "input_tokens": 100, "output_tokens": 1 } } }),
        start(json!({ "type": "thinking", "thinking": "", "signature": "" })),
        more(json!({ "type": "thinking_delta", "thinking": THOUGHT })),
        more(json!({ "type": "signature_delta", "signature": signature })),
        start(json!({ "type": "text", "text": "" })),
        more(json!({ "type": "text_delta", "text": text })),
    ];
    if let Some((name, _, written)) = call {
        events.push(start(
            json!({ "type": "tool_use", "id": format!("toolu_01{number:022}"), "name": name, "input": {} }),
        ));
        events.push(more(json!({ "type": "input_json_delta", "partial_json": written })));
    }
    let reason = if *is_cut {
        "max_tokens"
    } else if call.is_some() {
        "tool_use"
    } else {
        "end_turn"
    };
    events
        .push(json!({ "type": "message_delta", "delta": { "stop_reason": reason }, "usage": { "output_tokens": 10 } }));
    events.push(json!({ "type": "message_stop" }));
    events
}

fn responses(Generated { text, call, is_cut, number }: &Generated<'_>) -> Vec<Value> {
    let mut items =
        vec![json!({ "type": "reasoning", "id": format!("rs_{number}"), "summary": [], "encrypted_content": "c2ln" })];
    if let Some((name, _, written)) = call {
        let id = format!("call_{number}");
        items.push(json!({ "type": "function_call", "id": format!("fc_{number}"), "call_id": id, "name": name, "arguments": written }));
    } else if !text.is_empty() {
        let content = json!([{ "type": "output_text", "text": text, "annotations": [] }]);
        items.push(json!({ "type": "message", "id": format!("msg_{number}"), "role": "assistant", "status": "completed", "content": content }));
    }
    let mut events = vec![
        json!({ "type": "response.reasoning_summary_text.delta", "delta": THOUGHT }),
        json!({ "type": "response.output_text.delta", "delta": text }),
    ];
    let done = &items[..items.len() - usize::from(*is_cut)];
    events.extend(done.iter().map(|item| json!({ "type": "response.output_item.done", "item": item })));
    let usage = json!({ "input_tokens": 100, "output_tokens": 10 });
    let details = if *is_cut { json!({ "reason": "max_output_tokens" }) } else { Value::Null };
    let response = json!({ "output": items, "usage": usage, "error": null, "incomplete_details": details });
    events.push(
        json!({ "type": if *is_cut { "response.incomplete" } else { "response.completed" }, "response": response }),
    );
    events
}

/// Like Ollama, Gemini sends a call only when it is whole.
fn gemini(Generated { text, call, is_cut, .. }: &Generated<'_>) -> Vec<Value> {
    let part = match call {
        Some((name, input, _)) if !is_cut => {
            json!({ "functionCall": { "name": name, "args": input }, "thoughtSignature": "c2ln" })
        }
        _ => json!({ "text": text }),
    };
    let content = json!({ "role": "model", "parts": [{ "text": THOUGHT, "thought": true }, part] });
    vec![json!({
        "candidates": [{ "content": content, "finishReason": if *is_cut { "MAX_TOKENS" } else { "STOP" } }],
        "usageMetadata": { "promptTokenCount": 100, "candidatesTokenCount": 4, "thoughtsTokenCount": 6 },
    })]
}

fn ollama(Generated { text, call, is_cut, .. }: &Generated<'_>) -> Vec<Value> {
    let calls = call
        .iter()
        .filter(|_| !is_cut)
        .map(|(name, input, _)| json!({ "function": { "name": name, "arguments": input } }));
    vec![
        json!({ "message": { "thinking": THOUGHT } }),
        json!({ "message": { "content": text, "tool_calls": calls.collect::<Value>() } }),
        json!({ "done": true, "done_reason": if *is_cut { "length" } else { "stop" }, "prompt_eval_count": 100, "eval_count": 10 }),
    ]
}

fn chat(provider: &str, Generated { text, call, is_cut, number }: &Generated<'_>) -> Vec<Value> {
    let mut events = vec![delta(match provider {
        "groq" | "lmstudio" => json!({ "reasoning": THOUGHT }),
        "mistral" => json!({ "content": [{ "type": "thinking", "thinking": [{ "type": "text", "text": THOUGHT }] }] }),
        "openrouter" => {
            json!({ "reasoning": THOUGHT, "reasoning_details": [{ "type": "reasoning.text", "text": THOUGHT }] })
        }
        _ => json!({ "reasoning_content": THOUGHT }),
    })];
    events.push(delta(json!({ "content": text })));
    if let Some((name, _, written)) = call {
        let id = if provider == "mistral" { format!("a{number:08}") } else { "functions.call:0".into() };
        events.push(delta(
            json!({ "tool_calls": [{ "index": 0, "id": id, "function": { "name": name, "arguments": written } }] }),
        ));
    }
    let reason = if *is_cut {
        "length"
    } else if call.is_some() {
        "tool_calls"
    } else {
        "stop"
    };
    let mut last = json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": reason }] });
    let usage = json!({ "prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110 });
    if provider == "groq" {
        last["x_groq"]["usage"] = usage;
    } else {
        last["usage"] = usage;
    }
    events.push(last);
    events
}
