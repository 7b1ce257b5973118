//! Each API's requests and streams: parallel calls, an image, signed reasoning and cached tokens.

use serde_json::{Value, json};

use crate::support::{
    Project, Ran,
    model_server::{ModelServer, answer, delta, raw_stream, stream},
    provider::{MODELS, Provider, Reply},
};

const APIS: [&str; 5] = ["openai-chat", "openai-responses", "anthropic", "gemini", "ollama"];
pub(crate) const PIXEL: &[u8] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0\0\0\x01\x08\0\0\0\0:~\x9bU\0\0\0\nIDATx\x9cc`\0\0\0\x02\0\x01H\xaf\xa4q\0\0\0\0IEND\xaeB`\x82";

/// What the provider has signed, and must get back as it is.
fn signed(api: &str) -> Value {
    match api {
        "openai-responses" => json!({ "type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2ln" }),
        "anthropic" => json!({ "type": "thinking", "thinking": "Hm.", "signature": "c2ln" }),
        "gemini" => {
            json!({ "functionCall": { "name": "images_view", "args": { "path": "a.png" } }, "thoughtSignature": "c2ln" })
        }
        _ => json!("images_view"),
    }
}

/// Two calls. They take 100 tokens in, 900 more from a cache where there is one, and 10 out.
fn calling(api: &str) -> String {
    let (view, arguments) = (json!({ "path": "a.png" }), r#"{"path":"a.png"}"#);
    stream(&match api {
        "openai-chat" => vec![
            delta(json!({ "tool_calls": [
                { "index": 0, "id": "a", "type": "function", "function": { "name": "images_view", "arguments": arguments } },
                { "index": 1, "id": "b", "type": "function", "function": { "name": "mesh_members", "arguments": "" } },
            ] })),
            json!({
                "choices": [{ "delta": {}, "finish_reason": "tool_calls" }],
                "usage": { "prompt_tokens": 1000, "completion_tokens": 10, "prompt_tokens_details": { "cached_tokens": 900 } },
            }),
        ],
        "openai-responses" => [
            signed(api),
            json!({ "type": "function_call", "id": "fc_1", "call_id": "a", "name": "images_view", "arguments": arguments }),
            json!({ "type": "function_call", "id": "fc_2", "call_id": "b", "name": "mesh_members", "arguments": "" }),
        ]
        .into_iter()
        .map(|item| json!({ "type": "response.output_item.done", "item": item }))
        .chain([json!({
            "type": "response.completed",
            "response": { "usage": { "input_tokens": 1000, "output_tokens": 10, "input_tokens_details": { "cached_tokens": 900 } } },
        })])
        .collect(),
        "anthropic" => {
            let start = |block: Value| json!({ "type": "content_block_start", "content_block": block });
            let more = |delta: Value| json!({ "type": "content_block_delta", "delta": delta });
            vec![
                json!({ "type": "message_start", "message": { "usage": { "input_tokens": 100, "cache_read_input_tokens": 900, "output_tokens": 1 } } }),
                start(json!({ "type": "thinking", "thinking": "" })),
                more(json!({ "thinking": "Hm." })),
                more(json!({ "signature": "c2ln" })),
                start(json!({ "type": "tool_use", "id": "a", "name": "images_view", "input": {} })),
                more(json!({ "partial_json": arguments[..5] })),
                more(json!({ "partial_json": arguments[5..] })),
                start(json!({ "type": "tool_use", "id": "b", "name": "mesh_members", "input": {} })),
                json!({ "type": "message_delta", "delta": { "stop_reason": "tool_use" }, "usage": { "output_tokens": 10 } }),
            ]
        }
        "gemini" => vec![json!({
            "candidates": [{ "content": { "parts": [signed(api), { "functionCall": { "name": "mesh_members" } }] }, "finishReason": "STOP" }],
            "usageMetadata": { "promptTokenCount": 1000, "cachedContentTokenCount": 900, "candidatesTokenCount": 4, "thoughtsTokenCount": 6 },
        })],
        _ => {
            let calls = json!([{ "function": { "name": "images_view", "arguments": view } }, { "function": { "name": "mesh_members" } }]);
            let end = json!({ "done": true, "done_reason": "stop", "prompt_eval_count": 100, "eval_count": 10 });
            return raw_stream(&format!("{}\n{end}\n", json!({ "message": { "tool_calls": calls } })));
        }
    })
}

/// "ok", for 100 tokens in and 10 out.
fn answering(api: &str) -> String {
    let usage = json!({ "input_tokens": 100, "output_tokens": 10 });
    stream(&match api {
        "openai-chat" => return answer("ok"),
        "openai-responses" => vec![json!({
            "type": "response.completed",
            "response": { "output": [{ "type": "message", "content": [{ "type": "output_text", "text": "ok" }] }], "usage": usage },
        })],
        "anthropic" => vec![
            json!({ "type": "content_block_start", "content_block": { "type": "text", "text": "" } }),
            json!({ "type": "content_block_delta", "delta": { "text": "ok" } }),
            json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" }, "usage": usage }),
        ],
        "gemini" => vec![json!({
            "candidates": [{ "content": { "parts": [{ "text": "Hm.", "thought": true }, { "text": "ok" }] }, "finishReason": "STOP" }],
            "usageMetadata": { "promptTokenCount": 100, "candidatesTokenCount": 10 },
        })],
        _ => vec![
            json!({ "message": { "content": "ok" }, "done": true, "done_reason": "stop", "prompt_eval_count": 100, "eval_count": 10 }),
        ],
    })
}

/// Runs a task whose first response is this one, and returns its usage.
fn converse(api: &str, first: String) -> (ModelServer, Value) {
    let (server, project) = (ModelServer::start([first, answering(api)]), Project::new());
    let model = "name = 'm'\napi_key_env = 'KEY'\nimages = true\nreasoning = 'high'\nprice = { input = 10, output = 100, cache_read = 1 }";
    project.write(
        "rhizo.toml",
        format!("[models.m]\napi = '{api}'\nbase_url = '{}'\n{model}\n[agents.a]\nmodel = 'm'", server.url),
    );
    project.write("a.png", PIXEL);
    let ran = Ran::from(project.command(&["run", "--json", "--trust", "go"]).env("KEY", "sk-secret").output().unwrap());
    let usage = ran.json()["usage"].take();
    assert_eq!(ran.result(), "ok", "{api}");
    (server, usage)
}

#[test]
fn each_api_gets_its_calls_results_image_and_signed_reasoning_back_after_the_same_prefix() {
    let heads = [
        ("/v1/chat/completions ", "authorization: Bearer sk-secret", r#""reasoning_effort":"high""#),
        ("/v1/responses ", "authorization: Bearer sk-secret", r#""effort":"high""#),
        ("/v1/messages ", "x-api-key: sk-secret", r#""effort":"high""#),
        ("/v1/models/m:streamGenerateContent?alt=sse ", "x-goog-api-key: sk-secret", r#""thinkingLevel":"HIGH""#),
        ("/api/chat ", "authorization: Bearer sk-secret", r#""think":"high""#),
    ];
    for (api, (path, key, reasoning)) in APIS.into_iter().zip(heads) {
        let (server, usage) = converse(api, calling(api));
        let cost = if api == "ollama" { 0.004 } else { 0.0049 };
        assert_eq!(usage, json!({ "input_tokens": 200, "output_tokens": 20, "cost_usd": cost }), "{api}");
        assert!(server.head().starts_with(&format!("POST {path}")) && server.head().contains(key), "{}", server.head());
        let [first, second] = <[Value; 2]>::try_from(server.requests()).unwrap();
        let sent = ["messages", "input", "contents"].map(|key| second[key].to_string()).concat();
        for part in [&signed(api).to_string(), "img_0", "iVBORw0KGgo", "\"a: "] {
            assert!(sent.contains(part), "{api}: no {part} in {sent}");
        }
        assert!(second.to_string().contains(reasoning), "{api}");
        assert!(
            ["tools", "system", "instructions", "systemInstruction"].iter().all(|key| first[key] == second[key]),
            "{api}"
        );
        assert_eq!(second.to_string().matches("cache_control").count(), if api == "anthropic" { 3 } else { 0 });
    }
}

#[test]
fn in_each_api_a_stream_that_is_cut_runs_no_call() {
    for api in APIS {
        let whole = calling(api);
        let (server, _) = converse(api, whole[..whole.rfind("mesh_members").unwrap()].into());
        assert_eq!(server.requests()[0], server.requests()[1], "{api}");
    }
}

#[test]
fn chat_reasoning_goes_back_with_its_call_and_a_failed_response_is_no_answer() {
    use crate::support::model_server::{delta, finish, stream};
    let thought = |more: Value| delta(json!({ "reasoning_content": "hm ", "reasoning_details": [more] }));
    let call = json!({ "tool_calls": [{ "id": "c", "function": { "name": "mesh_members", "arguments": "" } }] });
    let chunks = [
        thought(json!({ "type": "reasoning.text", "text": "a", "index": 0 })),
        thought(json!({ "type": "reasoning.text", "text": "b", "signature": "s", "index": 0 })),
        delta(call),
        finish("tool_calls", 1, 1),
    ];
    let sent = &converse("openai-chat", stream(&chunks)).0.requests()[1]["messages"][2];
    assert_eq!(
        sent["reasoning_details"],
        json!([{ "type": "reasoning.text", "text": "ab", "index": 0, "signature": "s" }])
    );
    assert_eq!(sent["reasoning_content"], "hm hm ");
    converse("openai-chat", stream(&[delta(json!({ "content": "half an ans" })), finish("error", 1, 1)]));

    let (server, project) =
        (ModelServer::start([stream(&[json!({ "error": { "code": "insufficient_quota" } })])]), Project::new());
    let model = format!("base_url = '{}'\nname = 'm'\nprice = {{ input = 10, output = 50 }}", server.url);
    project.write("rhizo.toml", format!("[models.m]\napi = 'openai-chat'\n{model}\n[agents.a]\nmodel = 'm'"));
    assert_eq!((&project.run(&["go"]).exits(1).json()["usage"]["cost_usd"], server.requests().len()), (&json!(0.0), 1));
}

#[test]
fn streams_recorded_from_ollama_and_llama_cpp_are_read() {
    for (api, recording, input) in [
        ("openai-chat", include_str!("streams/ollama-chat.sse"), 323),
        ("openai-chat", include_str!("streams/llama-server-chat.sse"), 358),
        ("anthropic", include_str!("streams/ollama-messages.sse"), 323),
        ("anthropic", include_str!("streams/llama-server-messages.sse"), 13),
        ("openai-responses", include_str!("streams/ollama-responses.sse"), 323),
        ("openai-responses", include_str!("streams/llama-server-responses.sse"), 1),
    ] {
        let (server, usage) = converse(api, raw_stream(recording));
        assert_eq!((&usage["input_tokens"], &usage["output_tokens"]), (&json!(input + 100), &json!(41)), "{api}");
        let sent = server.requests()[1].to_string().replace(['\\', ' '], "");
        assert!(sent.contains(r#""name":"get_weather""#) && sent.contains(r#"{"city":"Paris"}"#), "{api}");
    }
}

/// The requests of a well-known model with a schema, which it misses once.
fn with_every_setting(api: &str) -> Vec<Value> {
    let name = match api {
        "openai-chat" => "xai",
        "openai-responses" => "openai",
        other => MODELS.iter().filter_map(|model| model.0.split('/').next()).find(|name| *name == other).unwrap(),
    };
    let provider = Provider::start(name, [Reply::Text("no"), Reply::Text(r#"{"ok": true}"#)]);
    let project = crate::providers::team("reasoning = 'high'\ncache = '1h'");
    project
        .write("schema.json", r#"{"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}"#);
    provider.run(&project, &["--schema", "schema.json", "go"]).exits(0);
    provider.requests()
}

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn outside_the_providers_own_types_accept_each_request() {
    fn items<'a>(request: &'a mut Value, key: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
        request.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten()
    }

    let types = [
        "import('openai/resources/chat/completions').ChatCompletionCreateParamsStreaming",
        "import('openai/resources/responses/responses').ResponseCreateParamsStreaming",
        "import('@anthropic-ai/sdk/resources/messages').MessageCreateParamsStreaming",
        "{ systemInstruction: G.Content, contents: G.Content[], tools: G.Tool[], generationConfig: G.GenerationConfig }",
        // Its server has these two, and its client lacks them.
        "import('ollama').ChatRequest & { truncate: boolean, shift: boolean }",
    ];
    let (project, mut source) = (Project::new(), String::from("import * as G from '@google/genai';\n"));
    for (api, of) in APIS.into_iter().zip(types) {
        for mut request in converse(api, calling(api)).0.requests().into_iter().chain(with_every_setting(api)) {
            // Ollama's types leave out most of JSON Schema, which its server takes.
            for tool in items(&mut request, "tools").filter(|_| api == "ollama") {
                tool["function"]["parameters"] = json!({ "type": "object" });
            }
            // OpenAI's types lack what only another server sends, and wants back.
            for message in items(&mut request, "messages").filter_map(Value::as_object_mut) {
                message.remove("reasoning_content");
            }
            source +=
                &format!("({}) satisfies {of};\n", request.to_string().replace("\"HIGH\"", "G.ThinkingLevel.HIGH"));
        }
        source += &format!("// @ts-expect-error\n({{ wrong: 1 }}) satisfies {of};\n");
    }
    project.write("requests.mts", source);
    std::os::unix::fs::symlink(std::env::var("RHIZO_TEST_NODE_MODULES").unwrap(), project.root().join("node_modules"))
        .unwrap();
    let flags = "--noEmit --strict --skipLibCheck --target esnext --module nodenext requests.mts";
    Ran::from(project.program("tsc", &flags.split(' ').collect::<Vec<_>>()).output().unwrap()).exits(0);
}
