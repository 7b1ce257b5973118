//! What each provider refuses, by its documentation and its SDK.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

type Verdict = Result<(), String>;

/// The words of the 400 with which this provider would answer, if it would.
pub(crate) fn check(provider: &str, request: &Value) -> Verdict {
    match provider {
        "anthropic" => anthropic(request),
        "gemini" => gemini(request),
        "ollama" => ollama(request),
        "openai" => responses(request),
        _ => chat(provider, request),
    }
}

fn require(holds: bool, words: &str) -> Verdict {
    if holds { Ok(()) } else { Err(words.into()) }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn only_fields(object: &Value, fields: &str) -> Verdict {
    let unknown = object.as_object().unwrap().keys().find(|key| !fields.split(' ').any(|field| field == *key));
    unknown.map_or(Ok(()), |key| Err(format!("{key}: Extra inputs are not permitted")))
}

/// Whether `value`, or anything within it, is so.
fn any_within(value: &Value, is_so: &dyn Fn(&Value) -> bool) -> bool {
    let fields = value.as_object().into_iter().flat_map(|fields| fields.values());
    is_so(value) || fields.chain(list(value)).any(|inner| any_within(inner, is_so))
}

fn plain_object(schema: &Value) -> Verdict {
    let has_choice = ["allOf", "anyOf", "oneOf"].iter().any(|keyword| schema.get(keyword).is_some());
    require(
        schema["type"] == "object" && !has_choice,
        "a tool takes an object, without oneOf, allOf or anyOf at the top level",
    )
}

fn openai_parameters(schema: &Value) -> Verdict {
    plain_object(schema)?;
    require(
        !any_within(schema, &|it| it["type"] == "object" && it.get("properties").is_none()),
        "object schema missing properties",
    )?;
    require(!any_within(schema, &|it| it["type"] == "array" && it.get("items").is_none()), "array schema missing items")
}

fn is_open(schema: &Value) -> bool {
    any_within(schema, &|it| it["type"] == "object" && it["additionalProperties"] != false)
}

fn openai_format(format: &Value) -> Verdict {
    let is_optional =
        |it: &Value| it["properties"].as_object().is_some_and(|all| all.len() != list(&it["required"]).len());
    let is_strict = !is_open(&format["schema"]) && !any_within(&format["schema"], &is_optional);
    require(format.is_null() || format["schema"]["type"] == "object", "Invalid schema: it must be an object")?;
    require(
        format["strict"] != true || is_strict,
        "Invalid schema: every property must be required, and no other allowed",
    )
}

/// A thinking block's signature binds it to the instructions, the tools and the messages before it.
pub(crate) fn signature(request: &Value, before: usize) -> String {
    let unmarked = |blocks: &Value| -> Vec<Value> {
        let mut blocks = list(blocks).to_vec();
        blocks.iter_mut().for_each(|block| drop(block.as_object_mut().unwrap().shift_remove("cache_control")));
        blocks
    };
    let messages: Vec<_> = list(&request["messages"])[..before].iter().map(|it| unmarked(&it["content"])).collect();
    hex::encode(Sha256::digest(json!([unmarked(&request["system"]), request["tools"], messages]).to_string()))
}

fn anthropic(request: &Value) -> Verdict {
    only_fields(request, "max_tokens messages metadata model output_config stream system thinking tool_choice tools")?;
    list(&request["tools"]).iter().try_for_each(|tool| plain_object(&tool["input_schema"]))?;
    require(request["max_tokens"].as_u64() <= Some(128_000), "max_tokens: over the maximum")?;
    require(request.to_string().matches("\"cache_control\"").count() <= 4, "at most 4 blocks with cache_control")?;
    require([Value::Null, json!("adaptive")].contains(&request["thinking"]["type"]), "this model always thinks")?;
    let effort = request["output_config"]["effort"].as_str().unwrap_or("high");
    require(["low", "medium", "high", "xhigh", "max"].contains(&effort), "output_config.effort: no such level")?;
    let format = &request["output_config"]["format"]["schema"];
    let has_bound = any_within(format, &|it| ["minimum", "maxLength", "oneOf"].iter().any(|key| it.get(key).is_some()));
    require(!is_open(format) && !has_bound, "output_config.format.schema: it has a keyword that is not supported")?;
    let messages = list(&request["messages"]);
    require(messages.last().unwrap()["role"] == "user", "the conversation must end with a user message")?;
    let mut ids = BTreeSet::new();
    for (place, message) in messages.iter().enumerate() {
        require(!list(&message["content"]).is_empty(), "a message must have content")?;
        for block in list(&message["content"]) {
            let is_blank = block["type"] == "text" && block["text"].as_str().unwrap().trim().is_empty();
            require(!is_blank, "text content blocks must contain non-whitespace text")?;
            require(
                block["type"] != "thinking" || block["signature"] == signature(request, place),
                "Invalid `signature` in `thinking` block. The block is bound to a different conversation.",
            )?;
            if block["type"] == "tool_use" {
                let id = block["id"].as_str().unwrap();
                let is_plain = id.chars().all(|it| it.is_ascii_alphanumeric() || "_-".contains(it));
                require(is_plain && ids.insert(id), "`tool_use` ids must be plain and unique")?;
                let results = list(&messages[place + 1]["content"]);
                require(
                    results.iter().any(|it| it["tool_use_id"] == id),
                    "a `tool_use` has no `tool_result` after it",
                )?;
            }
        }
    }
    Ok(())
}

fn responses(request: &Value) -> Verdict {
    only_fields(
        request,
        "include input instructions max_output_tokens model prompt_cache_key reasoning service_tier store stream text tools",
    )?;
    list(&request["tools"]).iter().try_for_each(|tool| openai_parameters(&tool["parameters"]))?;
    openai_format(&request["text"]["format"])?;
    let effort = request["reasoning"]["effort"].as_str().unwrap_or("high");
    require(!["none", "minimal"].contains(&effort), "Unsupported value for this model")?;
    require(request["prompt_cache_key"].as_str().unwrap_or("").len() <= 64, "prompt_cache_key: string too long")?;
    let input = list(&request["input"]);
    for (place, item) in input.iter().enumerate() {
        let is_followed = input.get(place + 1).is_some_and(|next| next["role"] != "user");
        let is_whole = is_followed && item["encrypted_content"].is_string();
        require(item["type"] != "reasoning" || is_whole, "reasoning was provided without its required following item")?;
        let answers = |other: &Value| other["type"] == "function_call_output" && other["call_id"] == item["call_id"];
        require(
            item["type"] != "function_call" || input[place..].iter().any(answers),
            "No tool output found for a call",
        )?;
    }
    Ok(())
}

fn gemini(request: &Value) -> Verdict {
    only_fields(request, "contents generationConfig systemInstruction toolConfig tools")?;
    list(&request["tools"][0]["functionDeclarations"])
        .iter()
        .try_for_each(|it| plain_object(&it["parametersJsonSchema"]))?;
    let level = request["generationConfig"]["thinkingConfig"]["thinkingLevel"].as_str().unwrap_or("HIGH");
    require(["LOW", "MEDIUM", "HIGH"].contains(&level), "Thinking level is not supported for this model")?;
    require(
        request["generationConfig"]["maxOutputTokens"].as_u64() <= Some(65_536),
        "maxOutputTokens is out of range",
    )?;
    let mut calls = 0;
    for content in list(&request["contents"]) {
        let parts = list(&content["parts"]);
        let count = |key: &str| parts.iter().filter(|part| part.get(key).is_some()).count();
        require(!parts.is_empty(), "contents.parts must not be empty")?;
        require(
            count("functionResponse") == calls,
            "the number of function response parts must equal that of the calls",
        )?;
        require(calls == 0 || parts.len() == calls, "Requests ending with a model turn are not supported")?;
        let first_call = parts.iter().find(|part| part.get("functionCall").is_some());
        require(
            first_call.is_none_or(|call| call["thoughtSignature"].is_string()),
            "Function call is missing a signature",
        )?;
        calls = count("functionCall");
    }
    Ok(())
}

/// llama.cpp, which is behind Ollama and LM Studio too.
fn grammar(schemas: &Value) -> Verdict {
    let is_long = |it: &Value| ["maxLength", "maxItems"].iter().any(|key| it[key].as_u64() >= Some(2000));
    require(!any_within(schemas, &is_long), "failed to parse the rules for sampling")
}

fn ollama(request: &Value) -> Verdict {
    only_fields(request, "format messages model options shift stream think tools truncate")?;
    grammar(&request["tools"])?;
    let levels = [json!(null), json!(false), json!(true), json!("low"), json!("medium"), json!("high"), json!("max")];
    require(levels.contains(&request["think"]), "invalid think value")?;
    let thinks = request["think"].is_string() || request["think"] == true;
    require(!thinks || request["model"] != "plain", "\"plain\" does not support thinking")
}

fn chat(provider: &str, request: &Value) -> Verdict {
    let tools = list(&request["tools"]);
    tools.iter().try_for_each(|tool| openai_parameters(&tool["function"]["parameters"]))?;
    let format = &request["response_format"];
    openai_format(&format["json_schema"])?;
    let messages = list(&request["messages"]);
    let of_model = || messages.iter().filter(|message| message["role"] == "assistant");
    require(of_model().all(|it| it["content"] != "" || it["tool_calls"].is_array()), "an assistant message is empty")?;
    let effort = request["reasoning_effort"].as_str();
    match provider {
        "deepseek" => {
            require(format["type"] != "json_schema", "This type is unavailable now")?;
            require(
                of_model().all(|it| it["reasoning_content"].is_string()),
                "The `reasoning_content` must be passed back",
            )
        }
        "groq" => {
            of_model().try_for_each(|message| only_fields(message, "content reasoning role tool_calls"))?;
            require(effort.is_none_or(|it| ["low", "medium", "high"].contains(&it)), "no such effort")?;
            require(format.is_null() || tools.is_empty(), "it cannot be combined with tool/function calling")
        }
        "lmstudio" => grammar(&request["tools"]),
        "mistral" => {
            let fields =
                "max_tokens messages model prompt_cache_key reasoning_effort response_format stream temperature tools";
            only_fields(request, fields).map_err(|_| "Extra inputs are not permitted")?;
            of_model().try_for_each(|message| only_fields(message, "content role tool_calls"))?;
            require(effort.is_none_or(|it| ["none", "high"].contains(&it)), "no such effort")?;
            let mut ids = of_model().flat_map(|it| list(&it["tool_calls"])).map(|call| call["id"].as_str().unwrap());
            require(
                ids.all(|id| id.len() == 9 && id.chars().all(char::is_alphanumeric)),
                "Tool call id must be 9 long",
            )?;
            let is_misplaced = |pair: &[Value]| pair[0]["role"] == "tool" && pair[1]["role"] == "user";
            require(!messages.windows(2).any(is_misplaced), "Unexpected role 'user' after role 'tool'")
        }
        _ => Ok(()),
    }
}
