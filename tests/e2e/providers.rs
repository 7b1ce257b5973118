//! Each provider's own rules and habits, against mocks that enforce them.

use serde_json::{Value, json};

use crate::{
    dialects::PIXEL,
    models::{fleet, plain},
    support::{
        Project, Ran,
        model_server::{ModelServer, answer, calls, delta, failure, finish, refusal, stream},
        provider::{
            MODELS, Provider,
            Reply::{self, Call, Raw, Text},
            THOUGHT,
        },
    },
};

fn members() -> Reply {
    Call("mesh_members", json!({}))
}

/// A lead with these settings, and someone for it to delegate to.
pub(crate) fn team(lead: &str) -> Project {
    Project::of_scripts(&format!("[agents.lead]\n{lead}"), &[("worker", "", "1")])
}

#[test]
fn every_provider_takes_awkward_tools_an_image_a_note_and_a_follow_up() {
    let form =
        |name: &str| json!({ "type": "object", "properties": { name: { "type": "string", "maxLength": 5000 } } });
    let loose = json!({ "type": "object", "properties": { "list": { "type": "array" }, "map": { "type": "object" } } });
    let tools = [
        json!({ "name": "either", "inputSchema": { "anyOf": [form("a"), form("b")] } }),
        json!({ "name": "loose", "inputSchema": loose }),
    ];
    let script = [members(), Call("images_view", json!({ "path": "a.png" })), Text(""), Text("seen"), Text("again")];
    for provider in Provider::each(&script) {
        let settings = format!(
            "[agents.a]\nexpose = 'direct'\ntools = {{ srv = 'write', images = 'read' }}\n[agents.b]\n[models.'{}']\nimages = true",
            provider.model
        );
        let project = Project::with_mcp(&tools, &settings);
        project.write("a.png", PIXEL);
        assert_eq!(provider.run(&project, &["--id", "k", "look"]).result(), "seen", "{}", provider.model);
        assert_eq!(provider.run(&project, &["--continue", "k", "again"]).result(), "again");
        let requests = provider.requests();
        let last = requests.last().unwrap().to_string();
        assert_eq!(requests.len(), 5, "{}: one was refused", provider.model);
        assert!(last.contains("srv_either") && last.contains("mesh_members") && last.contains("iVBORw0KGgo"), "{last}");
    }
}

#[test]
fn every_level_of_effort_becomes_one_that_the_model_takes() {
    for (level, expected) in [
        ("none", ["low", "disabled", "LOW", "low", "none", "none", "false", "low", "none", "none"]),
        ("minimal", ["low", "low", "LOW", "low", "minimal", "none", "low", "low", "minimal", "low"]),
        ("xhigh", ["xhigh", "max", "HIGH", "high", "xhigh", "high", "max", "xhigh", "xhigh", "xhigh"]),
    ] {
        let places = "/output_config/effort /reasoning/effort /reasoning_effort /generationConfig/thinkingConfig/thinkingLevel /think /thinking/type";
        let project = team(&format!("reasoning = '{level}'"));
        for (provider, expected) in Provider::each(&[Text("ok")]).zip(expected) {
            provider.run(&project, &["go"]).exits(0);
            let request = provider.requests().remove(0);
            let sent = places.split(' ').find_map(|place| request.pointer(place)).unwrap().to_string();
            assert_eq!(sent.trim_matches('"'), expected, "{} at {level}", provider.model);
        }
    }
}

#[test]
fn a_result_schema_is_enforced_beside_tools_where_that_works_and_elsewhere_after_a_wrong_answer() {
    let project = team("");
    let schema = json!({ "type": "object", "properties": { "score": { "type": "integer", "minimum": 1 } }, "required": ["score"] });
    project.write("schema.json", schema.to_string());
    let places = [
        "/output_config/format",
        "/text/format",
        "/generationConfig/responseJsonSchema",
        "/response_format",
        "/format",
    ];
    for provider in Provider::each(&[Text(r#"{"score": 0}"#), Text(r#"{"score": 3}"#)]) {
        assert_eq!(provider.run(&project, &["--schema", "schema.json", "go"]).result(), json!({ "score": 3 }));
        let is_enforced = |request: &Value| places.iter().any(|place| request.pointer(place).is_some());
        let beside_tools =
            ["anthropic", "gemini", "openai/", "xai"].iter().any(|name| provider.model.starts_with(name));
        let requests = provider.requests();
        assert_eq!(requests.iter().map(is_enforced).collect::<Vec<_>>(), [beside_tools, true], "{}", provider.model);
        assert!(requests[0]["tools"].is_array());
    }
    let refusing =
        Provider::start("openai", [Raw(failure(400, "", "Invalid schema for text.format")), Text(r#"{"score": 3}"#)]);
    refusing.run(&project, &["--schema", "schema.json", "go"]).exits(0);
    assert!(refusing.requests()[1].get("text").is_none());
}

#[test]
fn a_conversation_moves_from_each_provider_to_each_other() {
    let project = team("");
    let mut earlier: Option<String> = None;
    for provider in Provider::each(&[members(), Text("ok")]).chain(Provider::each(&[Text("ok")])) {
        let mut args = vec!["go"];
        args.extend(earlier.iter().flat_map(|task| ["--continue", task.as_str()]));
        let ran = provider.run(&project, &args).exits(0);
        earlier = ran.json()["task"].as_str().map(str::to_owned);
    }
}

#[test]
fn whole_calls_at_one_index_are_separate_and_a_name_on_every_piece_is_not() {
    let part = |name: &str, arguments: &str| {
        delta(json!({ "tool_calls": [{ "index": 0, "function": { "name": name, "arguments": arguments } }] }))
    };
    let first = [
        part("files_glob", r#"{"pattern": "*.js"}"#),
        part("files_glob", r#"{"pattern": "*.toml"}"#),
        part("files_read", r#"{"path": "#),
        part("files_read", r#""worker.js"}"#),
        part("files_read", ""),
        finish("tool_calls", 1, 1),
    ];
    let server = ModelServer::start([stream(&first), answer("ok")]);
    plain(&server).run(&["go"]).exits(0);
    let results = server.results(1);
    assert!(
        results.len() == 3 && results[..2] == ["worker.js", "rhizo.toml"] && results[2].contains("split"),
        "{results:?}"
    );
}

#[test]
fn text_in_a_list_of_parts_is_all_there() {
    let parts = json!([{ "type": "thinking", "thinking": [{ "type": "text", "text": "Hm." }] }, { "type": "text", "text": "Not" }]);
    let events =
        [delta(json!({ "content": parts })), delta(json!({ "content": " safe to merge." })), finish("stop", 1, 1)];
    assert_eq!(
        Provider::start("mistral", [Raw(stream(&events))]).run(&team(""), &["go"]).result(),
        "Not safe to merge."
    );
}

#[test]
fn commentary_is_no_answer_and_goes_back_with_its_phase() {
    let said = |phases: &[(&str, &str)]| {
        let message = |(phase, text): &(&str, &str)| json!({ "type": "message", "id": "msg_1", "role": "assistant", "phase": phase, "content": [{ "type": "output_text", "text": text }] });
        Raw(stream(&[
            json!({ "type": "response.completed", "response": { "output": phases.iter().map(message).collect::<Value>() } }),
        ]))
    };
    let script = [
        said(&[("commentary", "I will look.")]),
        said(&[("commentary", "Looking."), ("final_answer", "42")]),
        Text("ok"),
    ];
    let (provider, project) = (Provider::start("openai", script), team(""));
    assert_eq!(provider.run(&project, &["--id", "k", "go"]).result(), "42");
    provider.run(&project, &["--continue", "k", "more"]).exits(0);
    let requests = provider.requests();
    assert!(requests[2]["input"].to_string().contains(r#""phase":"final_answer""#));
    assert!(
        requests[0]["prompt_cache_key"].is_string()
            && requests[0]["prompt_cache_key"] == requests[2]["prompt_cache_key"]
    );
}

#[test]
fn a_claude_follow_up_goes_on_after_its_instructions_have_changed() {
    let provider = Provider::start("anthropic", [members(), Text("one"), members(), Text("two"), Text("three")]);
    let project = team("");
    provider.run(&project, &["--id", "a", "go"]).exits(0);
    project.write("AGENTS.md", "Use tabs.");
    assert_eq!(provider.run(&project, &["--id", "b", "--continue", "a", "more"]).result(), "two");
    let ran = provider.run(&project, &["--continue", "b", "more"]);
    assert_eq!(ran.result(), "three");
    // One request is refused, and the thinking from before it then stays out.
    let thoughts: Vec<_> = provider.requests().iter().map(|it| it.to_string().matches(THOUGHT).count()).collect();
    assert_eq!(thoughts, [0, 1, 2, 0, 1, 2]);
}

#[test]
fn reasoning_goes_back_on_every_message() {
    for name in ["deepseek", "groq", "mistral", "ollama", "openrouter"] {
        let (provider, project) = (Provider::start(name, [members(), Text("one"), Text("two")]), team(""));
        provider.run(&project, &["--id", "k", "go"]).exits(0);
        provider.run(&project, &["--continue", "k", "more"]).exits(0);
        assert_eq!(provider.requests()[2].to_string().matches(THOUGHT).count(), 2, "{name}");
    }
}

#[test]
fn the_variables_of_anthropics_and_openais_sdks_are_obeyed() {
    let run = |provider: &Provider, variables: &[(&str, &str)], unset: &str| {
        let project = team("");
        let mut command = project.command(&["run", "--json", "--model", provider.model, "go"]);
        Ran::from(provider.serve(&mut command).envs(variables.iter().copied()).env_remove(unset).output().unwrap())
    };
    let variables = [
        ("ANTHROPIC_AUTH_TOKEN", "token-1"),
        ("ANTHROPIC_CUSTOM_HEADERS", "X-Workspace: wrk:123\r\n\nnothing\n X-Team :red"),
    ];
    let by_token = Provider::start("anthropic", [Raw(failure(403, "", "wrk:123 is closed to token-1"))]);
    assert!(run(&by_token, &variables, "ANTHROPIC_API_KEY").fails("ModelFailed").ends_with("[key] is closed to [key]"));
    let head = by_token.server.head();
    assert!(
        ["authorization: Bearer token-1", "x-workspace: wrk:123", "x-team: red"].iter().all(|it| head.contains(it)),
        "{head}"
    );
    assert!(!head.contains("x-api-key"));

    let by_key = Provider::start("anthropic", [Text("ok")]);
    run(&by_key, &variables, "NOTHING").exits(0);
    assert!(by_key.server.head().contains("x-api-key: sk-secret") && !by_key.server.head().contains("token-1"));
    let openai = Provider::start("openai", [Text("ok")]);
    run(&openai, &[variables[1], ("OPENAI_PROJECT_ID", "proj_1")], "NOTHING").exits(0);
    assert!(openai.server.head().contains("openai-project: proj_1") && !openai.server.head().contains("x-team"));
}

#[test]
fn claude_through_openrouter_is_cached_charged_as_billed_and_explained() {
    let usage = json!({ "prompt_tokens": 100, "completion_tokens": 10, "cost": 0.25 });
    let billed =
        stream(&[delta(json!({ "content": "ok" })), finish("stop", 100, 10), json!({ "choices": [], "usage": usage })]);
    let raw =
        json!({ "code": 400, "message": "Provider returned error", "metadata": { "raw": "tools.0: no such type" } });
    let provider = Provider::start("openrouter", [Raw(billed), Raw(refusal(400, "", &raw))]);
    let project = team("cache = '1h'");
    assert_eq!(
        provider.run(&project, &["go"]).json()["usage"],
        json!({ "input_tokens": 100, "output_tokens": 10, "cost_usd": 0.25 })
    );
    assert_eq!(provider.requests()[0]["cache_control"], json!({ "type": "ephemeral", "ttl": "1h" }));
    assert!(provider.run(&project, &["go"]).fails("ModelFailed").ends_with("tools.0: no such type"));
}

#[test]
fn an_hour_in_anthropics_cache_is_asked_for_and_charged_at_its_rate() {
    let usage = json!({ "input_tokens": 0, "cache_creation_input_tokens": 10_000, "cache_creation": { "ephemeral_1h_input_tokens": 10_000 } });
    let events = [
        json!({ "type": "message_start", "message": { "usage": usage } }),
        json!({ "type": "content_block_start", "content_block": { "type": "text", "text": "ok" } }),
        json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" }, "usage": { "output_tokens": 0 } }),
    ];
    let provider = Provider::start("anthropic", [Raw(stream(&events))]);
    assert_eq!(provider.run(&team("cache = '1h'"), &["go"]).json()["usage"]["cost_usd"], 0.04);
    assert_eq!(provider.requests()[0].to_string().matches(r#""ttl":"1h""#).count(), 2);
}

#[test]
fn reasoning_that_is_only_in_the_total_is_charged() {
    let usage = json!({ "prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 11_100 });
    let events =
        [delta(json!({ "content": "ok" })), json!({ "choices": [{ "finish_reason": "stop" }], "usage": usage })];
    let server = ModelServer::start([stream(&events)]);
    assert_eq!(
        fleet(&server, "price = { input = 3, output = 15 }", "", "").run(&["go"]).json()["usage"]["cost_usd"],
        0.1545
    );
}

#[test]
fn a_spoilt_sample_is_asked_for_again() {
    let failed_call =
        json!({ "type": "invalid_request_error", "code": "tool_use_failed", "message": "Failed to call a function" });
    for (name, spoilt) in [
        ("gemini", stream(&[json!({ "candidates": [{ "finishReason": "MALFORMED_RESPONSE" }] })])),
        ("groq", refusal(400, "", &failed_call)),
        ("groq", stream(&[json!({ "error": failed_call })])),
        ("deepseek", stream(&[delta(json!({ "content": "half" })), finish("insufficient_system_resource", 1, 1)])),
        ("ollama", refusal(500, "", &json!("error parsing tool call: raw='{', err=EOF"))),
    ] {
        let provider = Provider::start(name, [Raw(spoilt), Text("ok")]);
        assert_eq!(provider.run(&team(""), &["go"]).says("again").result(), "ok", "{name}");
    }
}

#[test]
fn each_way_of_saying_too_long_leads_to_a_summary() {
    for too_long in [
        failure(400, "", "This model's maximum prompt length is 131072 but the request contains 140000 tokens."),
        failure(400, "", "Your request exceeded model token limit: 262144 (requested: 300000)"),
        failure(400, "", "Input is too long for requested model."),
        "HTTP/1.1 413 Payload Too Large\r\nconnection: close\r\n\r\n".into(),
    ] {
        let provider = Provider::with("lmstudio", move |request| match request["messages"].to_string() {
            sent if sent.contains("your summary of it") => Text("done"),
            sent if sent.contains("Summarise the conversation") => Text("I have looked."),
            sent if sent.contains("tool_call_id") => Raw(too_long.clone()),
            _ => members(),
        });
        let project = team("");
        assert_eq!(provider.run(&project, &["go"]).result(), "done");
        assert_eq!(project.count_events("compacted"), 1);
    }
}

#[test]
fn a_summary_is_asked_for_after_the_prefix_that_is_cached() {
    let full = stream(&[
        delta(json!({ "tool_calls": [{ "id": "c", "function": { "name": "mesh_members", "arguments": "{}" } }] })),
        finish("tool_calls", 90_000, 10),
    ]);
    let server = ModelServer::start([full, answer("I have looked."), answer("done")]);
    let ran = fleet(&server, "context_window = 100000\nreasoning = 'high'", "", "").run(&["go"]);
    assert_eq!(ran.result(), "done");
    let [first, summary, after] = <[Value; 3]>::try_from(server.requests()).unwrap();
    let messages = summary["messages"].as_array().unwrap();
    assert!(messages.starts_with(first["messages"].as_array().unwrap()) && messages.len() == 5);
    assert!(["tools", "reasoning_effort"].iter().all(|key| first[key] == summary[key]));
    assert!(after["messages"][1]["content"].as_str().unwrap().contains("I have looked."));
}

#[test]
fn what_a_server_refuses_of_a_requests_form_is_left_out_from_then_on() {
    let server = ModelServer::with(|request| match request {
        _ if request.get("max_tokens").is_some() => {
            failure(400, "", "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        }
        _ if request.get("stream_options").is_some() => {
            failure(422, "", "body.stream_options: Extra inputs are not permitted")
        }
        _ if request["max_completion_tokens"].as_u64() > Some(4096) => {
            failure(400, "", "max_tokens is too large: 16384. This model supports at most 4096 completion tokens")
        }
        _ if request["messages"].as_array().unwrap().len() == 2 => calls(&[("mesh_members", json!({}))]),
        _ => answer("ok"),
    });
    assert_eq!((plain(&server).run(&["go"]).result(), server.requests().len()), (json!("ok"), 5));

    let ollama = Provider::start("ollama", [Text("ok")]);
    let project = team("reasoning = 'high'\nmodel = 'ollama/plain'");
    Ran::from(ollama.serve(&mut project.command(&["run", "go"])).output().unwrap()).exits(0);
}

#[test]
fn vllm_with_a_small_window_works_after_init_and_without_being_told_of_it() {
    let vllm = || {
        ModelServer::with(|request| {
            let prompt = (request["messages"].to_string().len() + request["tools"].to_string().len()) as u64 / 4;
            match request["max_tokens"].as_u64() {
                None => {
                    let listed = json!({ "data": [{ "id": "qwen", "owned_by": "vllm", "max_model_len": 8192 }] });
                    format!("HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{listed}")
                }
                Some(cap) if prompt + cap > 8192 => failure(
                    400,
                    "",
                    &format!(
                        "'max_tokens' or 'max_completion_tokens' is too large: {cap}. This model's maximum context length is 8192 tokens and your request has {prompt} input tokens"
                    ),
                ),
                Some(_) => answer("ok"),
            }
        })
    };
    let (server, project) = (vllm(), Project::new());
    project.commit_once();
    Ran::from(
        project.command(&["init"]).env("RHIZO_LOCAL_SERVERS", server.url.trim_end_matches("/v1")).output().unwrap(),
    )
    .exits(0);
    assert_eq!((project.run(&["go"]).result(), server.requests().len()), (json!("ok"), 2));

    let server = vllm();
    assert_eq!((plain(&server).run(&["go"]).result(), server.requests().len()), (json!("ok"), 2));
}

#[test]
fn the_mocks_refuse_what_their_providers_would() {
    let tool =
        json!({ "name": "t", "function": { "parameters": {} }, "functionDeclarations": [{}], "maxLength": 2000 });
    for (model, _) in MODELS {
        let verdict =
            crate::support::provider_rules::check(model.split('/').next().unwrap(), &json!({ "tools": [tool] }));
        assert!(verdict.is_err(), "{model}");
    }
}
