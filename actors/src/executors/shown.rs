//! What a model is shown of a direct call: plain text, within a budget.

use rhizo_schemas::{Error, ErrorCode, text::elide};
use serde_json::Value;

use crate::{
    fleet::Tool,
    rules::{output::Shown, shorten},
};

/// A result in its tool's own words, or else a string as itself and anything else as JSON that keeps its shape.
pub(super) fn wording(tool: Option<&Tool>, input: &Value, result: &Value, budget: usize) -> String {
    match (tool.and_then(|tool| tool.plain.as_ref()), result) {
        (Some(plain), _) => plain(input, result),
        (None, Value::String(text)) => text.clone(),
        (None, _) => shorten::value(result, budget).to_string(),
    }
}

pub(super) fn result(text: &str, budget: usize) -> Shown {
    // Some providers refuse an empty result.
    let text = if text.is_empty() { "(empty)" } else { text };
    Shown { text: elide(text, budget).into_owned(), failed: false }
}

pub(super) fn failure(error: &Error, budget: usize) -> Shown {
    let origin = error.origin().code;
    let from = if origin == error.code { String::new() } else { format!(", from {origin}") };
    let advice = match (error.may_have_run, error.code) {
        // That code's own message says so.
        (Some(true), ErrorCode::OutcomeUnknown) => "",
        (Some(true), _) => "\nIt may have taken effect: check before you repeat it.",
        // A small model takes any error for the end of its task.
        (Some(false), ErrorCode::InvalidInput) => "\nNothing was done. Correct the input, and call the tool again.",
        _ => "",
    };
    let message = format!("Error ({}{from}): {}", error.code, error.message);
    Shown { text: format!("{}{advice}", elide(&message, budget - advice.len())), failed: true }
}
