//! A scripted model: a real HTTP server on loopback. The helpers here speak `openai-chat`.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

/// In place of a response: the connection stays open, and nothing is sent.
pub(crate) const SILENCE: &str = "";

const STAYS_OPEN: &str = ": more is to come\n";

pub(crate) struct ModelServer {
    pub(crate) url: String,
    requests: Arc<Mutex<Vec<(String, Value)>>>,
}

impl ModelServer {
    /// Answers the requests in turn with these raw HTTP responses, and then with 400.
    pub(crate) fn start(responses: impl IntoIterator<Item = String>) -> Self {
        let mut responses = Vec::from_iter(responses).into_iter();
        Self::with(move |_| responses.next().unwrap_or_else(|| failure(400, "", "the script has run out")))
    }

    /// Answers each request by its body.
    pub(crate) fn with(mut respond: impl FnMut(&Value) -> String + Send + 'static) -> Self {
        Self::with_head(move |_, body| respond(body))
    }

    /// Answers each request by its request line and headers, and its body.
    pub(crate) fn with_head(mut respond: impl FnMut(&str, &Value) -> String + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { url: format!("http://{}/v1", listener.local_addr().unwrap()), requests: Arc::default() };
        let (requests, mut silent) = (server.requests.clone(), Vec::new());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                // Its client may have been killed.
                let Some((head, body)) = read_request(&stream) else { continue };
                let response = respond(&head, &body);
                requests.lock().unwrap().push((head, body));
                let _ = stream.write_all(response.as_bytes());
                silent.extend((response == SILENCE || response.ends_with(STAYS_OPEN)).then_some(stream));
            }
        });
        server
    }

    /// The bodies received.
    pub(crate) fn requests(&self) -> Vec<Value> {
        self.requests.lock().unwrap().iter().map(|(_, body)| body.clone()).collect()
    }

    /// The request line and headers of the first.
    pub(crate) fn head(&self) -> String {
        self.requests.lock().unwrap()[0].0.clone()
    }

    /// The text of the tool results in one request.
    pub(crate) fn results(&self, request: usize) -> Vec<String> {
        let messages = self.requests()[request]["messages"].as_array().unwrap().clone();
        messages
            .iter()
            .filter(|message| message["role"] == "tool")
            .map(|message| message["content"].as_str().unwrap().into())
            .collect()
    }
}

fn read_request(stream: &TcpStream) -> Option<(String, Value)> {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    head.first()?;
    Some((head.join("\n"), serde_json::from_slice(&body).unwrap_or_default()))
}

pub(crate) fn failure(status: u16, headers: &str, message: &str) -> String {
    refusal(status, headers, &json!({ "message": message }))
}

pub(crate) fn refusal(status: u16, headers: &str, error: &Value) -> String {
    format!("HTTP/1.1 {status} No\r\nconnection: close\r\n{headers}\r\n{}", json!({ "error": error }))
}

/// These chunks, after which the connection stays open.
pub(crate) fn unfinished(chunks: &[Value]) -> String {
    stream(chunks) + STAYS_OPEN
}

pub(crate) fn raw_stream(events: &str) -> String {
    format!("HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n{events}")
}

/// These chunks and no more: a cut stream, unless one of them finishes it.
pub(crate) fn stream(chunks: &[Value]) -> String {
    raw_stream(&chunks.iter().map(|chunk| format!("data: {chunk}\n\n")).collect::<String>())
}

pub(crate) fn delta(delta: Value) -> Value {
    json!({ "choices": [{ "index": 0, "delta": delta }] })
}

pub(crate) fn finish(reason: &str, input: u32, output: u32) -> Value {
    let usage = json!({ "prompt_tokens": input, "completion_tokens": output });
    json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": reason }], "usage": usage })
}

/// A final answer, a word at a time. It uses 100 tokens and writes 10.
pub(crate) fn answer(text: &str) -> String {
    let words = text.split_inclusive(' ').map(|word| delta(json!({ "content": word })));
    stream(&words.chain([finish("stop", 100, 10)]).collect::<Vec<_>>()) + "data: [DONE]\n\n"
}

/// Calls of these tools, at the same cost.
pub(crate) fn calls(calls: &[(&str, Value)]) -> String {
    let chunks = calls.iter().enumerate().map(|(index, (name, input))| {
        let function = json!({ "name": name, "arguments": input.to_string() });
        delta(json!({ "tool_calls": [{ "index": index, "id": format!("c{index}"), "type": "function", "function": function }] }))
    });
    stream(&chunks.chain([finish("tool_calls", 100, 10)]).collect::<Vec<_>>())
}
