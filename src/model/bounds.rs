//! What one response may take of memory, and what counts as a sign of life.

use rhizo_actors::ports::ModelError;
use serde_json::Value;

/// Each token comes wrapped in a few hundred bytes, so this is far more than any real response.
pub(super) const MAX_STREAM_BYTES: usize = 64 << 20;

/// Some APIs repeat the whole response, with the instructions and the tools, in their last event.
pub(super) const MAX_LINE_BYTES: usize = 8 << 20;

/// Parsed, a JSON value of two bytes takes a hundred. So the values are counted too: of an event, and of all that is kept.
const MAX_VALUES: usize = 200_000;

pub(super) fn check_values(count: usize) -> Result<(), ModelError> {
    if count > MAX_VALUES {
        return Err(ModelError::permanent(
            "its response holds over 200,000 JSON values; check its `base_url` and `api`",
        ));
    }
    Ok(())
}

/// Counts the values of JSON text, to within its empty lists and objects, without building them.
pub(super) fn values_in_text(json: &[u8]) -> usize {
    let mut bytes = json.iter();
    let mut is_in_string = false;
    let mut count = 1;
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}

pub(super) fn values_in(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(values_in).sum(),
        Value::Object(fields) => fields.values().map(values_in).sum(),
        _ => 0,
    }
}

/// Whether an event only keeps the connection open: a ping, or a piece of the response with nothing in it.
pub(super) fn is_keep_alive(event: &Value) -> bool {
    if let Some(kind) = event["type"].as_str() {
        return ["heartbeat", "keep_alive", "keepalive", "ping", "response.in_progress"].contains(&kind);
    }
    ["candidates", "choices", "message"].iter().all(|key| is_blank(&event[key]))
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.iter().all(is_blank),
        Value::Object(fields) => fields.iter().all(|(key, field)| key == "role" || is_blank(field)),
        _ => true,
    }
}
