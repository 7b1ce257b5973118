//! Reading Chat Completions, which each server chunks in its own way.
//!
//! Reasoning is kept among a response's parts, by the field that it came in: `reasoning_content` as a string, each of
//! `reasoning_details` as its object, and the others as a pair of the field's name and the text.

use rhizo_actors::ports::ToolCall;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::model::{
    dialects::{End, Reading, items, reading::inclusive_count, text},
    providers::Vendor,
};

pub(super) const REASONING: &str = "reasoning";

/// Mistral's, which is a part of the content.
pub(super) const THINKING: &str = "thinking";

pub(super) fn take(event: &Value, reading: &mut Reading) {
    count(&event["x_groq"]["usage"], reading);
    count(&event["usage"], reading);
    let choice = &event["choices"][0];
    // A server that cannot stream sends the whole message.
    let delta = choice.get("delta").unwrap_or(&choice["message"]);
    take_reasoning(delta, reading);
    reading.add_text(text(&delta["content"]));
    for part in items(&delta["content"]) {
        reading.add_text(text(&part["text"]));
        for thought in items(&part[THINKING]) {
            reading.report_reasoning(text(&thought["text"]));
            keep(Some(THINKING), text(&thought["text"]), reading);
        }
    }
    reading.refusal += text(&delta["refusal"]);
    items(&delta["tool_calls"]).iter().for_each(|part| take_call(part, reading));
    reading.end = Some(match text(&choice["finish_reason"]) {
        "" => return,
        "length" | "max_tokens" => End::AtOutputLimit,
        "model_context_window_exceeded" | "model_length" => End::Overflow,
        "content_filter" => End::Refused("its content filter".into()),
        reason @ ("guardrail_intervened" | "refusal" | "sensitive") => End::Refused(reason.into()),
        "error" => End::Spoilt("the provider failed in the middle of it".into()),
        reason @ ("abort" | "aborted" | "insufficient_system_resource" | "network_error") => End::Spoilt(reason.into()),
        // Besides `stop` and `tool_calls`, servers have many words for an ordinary end.
        _ => End::Whole,
    });
}

fn count(usage: &Value, reading: &mut Reading) {
    let input = &usage["prompt_tokens"];
    // xAI counts reasoning only in the total.
    let rest = usage["total_tokens"].as_u64().unwrap_or(0).saturating_sub(input.as_u64().unwrap_or(0));
    let output = usage["completion_tokens"].as_u64().map(|output| output.max(rest));
    let details = &usage["prompt_tokens_details"];
    let cached = details.get("cached_tokens").unwrap_or(&usage["prompt_cache_hit_tokens"]);
    let Some(mut tokens) = inclusive_count(input, output, cached, &details["cache_write_tokens"]) else { return };
    let dollars = match reading.vendor {
        Vendor::OpenRouter => usage["cost"].as_f64().map(|cost| {
            // With the user's own key, `cost` is only OpenRouter's fee.
            let upstream = usage["cost_details"]["upstream_inference_cost"].as_f64().unwrap_or(0.0);
            if usage["is_byok"] == true { cost + upstream } else { cost }
        }),
        _ => usage["cost_in_usd_ticks"].as_f64().map(|ticks| ticks / 1e10),
    };
    tokens.nano_usd = dollars.filter(|dollars| *dollars >= 0.0).map(|dollars| (dollars * 1e9).round() as u64);
    reading.count(tokens);
}

/// Adds to the reasoning of one field. `None` is `reasoning_content`.
fn keep(field: Option<&str>, piece: &str, reading: &mut Reading) {
    if piece.is_empty() {
        return;
    }
    reading.must_return = true;
    let so_far = reading.parts.iter_mut().find_map(|part| match field {
        None => part.is_string().then_some(part),
        Some(field) if part[0] == field => part.get_mut(1),
        Some(_) => None,
    });
    match so_far {
        Some(Value::String(so_far)) => *so_far += piece,
        _ => reading.parts.push(field.map_or(json!(piece), |field| json!([field, piece]))),
    }
}

fn take_reasoning(delta: &Value, reading: &mut Reading) {
    let details = items(&delta["reasoning_details"]);
    // A server may send the same words in several fields.
    match (text(&delta["reasoning_content"]), text(&delta[REASONING])) {
        ("", "") => {
            details.iter().for_each(|it| reading.report_reasoning(text(it.get("text").unwrap_or(&it["summary"]))))
        }
        ("", piece) => {
            reading.report_reasoning(piece);
            keep(Some(REASONING), piece, reading);
        }
        (piece, _) => {
            reading.report_reasoning(piece);
            keep(None, piece, reading);
        }
    }
    for detail in details.iter().filter_map(Value::as_object) {
        reading.must_return = true;
        reading.has_generated = true;
        // A text comes in pieces, and its signature with the last.
        let is_same = |last: &&mut Value| {
            detail.get("type").is_some_and(|kind| kind == "reasoning.text" && *kind == last["type"])
                && detail.get("index") == last.get("index")
                && text(&last["signature"]).is_empty()
        };
        let Some(last) = reading.parts.iter_mut().rfind(|part| part.is_object()).filter(is_same) else {
            reading.parts.push(detail.clone().into());
            continue;
        };
        for (key, value) in detail.iter().filter(|(_, value)| !value.is_null()) {
            last[key] = if key == "text" { [text(&last[key]), text(value)].concat().into() } else { value.clone() };
        }
    }
}

/// A new id starts a call. A part without one continues the call of its index, or else the latest, unless it is plainly another.
fn take_call(part: &Value, reading: &mut Reading) {
    let id = text(&part["id"]);
    let index = part["index"].as_u64();
    let name = text(&part["function"]["name"]);
    let piece = match &part["function"]["arguments"] {
        Value::String(piece) => piece.clone(),
        Value::Null => String::new(),
        whole => whole.to_string(),
    };
    reading.has_generated = true;
    reading.report_arguments(&piece);
    let calls = &mut reading.response.calls;
    let is_its = |place: &usize| {
        (index.is_none() || reading.indexes[*place] == index) && (id.is_empty() || calls[*place].id == id)
    };
    let continued = (0..calls.len()).rfind(is_its).filter(|place| !begins_another(&calls[*place], name, &piece));
    let place = continued.unwrap_or(calls.len());
    if continued.is_none() {
        calls.push(ToolCall::default());
        reading.indexes.push(index);
    }
    let call = &mut calls[place];
    if call.id.is_empty() {
        call.id = id.into();
    }
    if call.name.is_empty() {
        call.name = name.into();
    }
    call.arguments += &piece;
    for (key, value) in part.as_object().into_iter().flatten() {
        if !["id", "index", "type", "function"].contains(&key.as_str()) && !value.is_null() {
            call.opaque.insert(key.clone(), value.clone());
        }
    }
}

/// Some servers give every call the same index and no id. Others repeat a call's name with each piece of it.
fn begins_another(call: &ToolCall, name: &str, piece: &str) -> bool {
    if name.is_empty() || call.name.is_empty() {
        return false;
    }
    name != call.name
        || piece.trim_start().starts_with('{') && serde_json::from_str::<IgnoredAny>(&call.arguments).is_ok()
}
