//! The bounds on JSON that crosses into the runtime.

use rhizo_schemas::{Digest, Error, ErrorCode};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

/// The parser stops at 128 levels. The rest is room for the records that wrap a value.
const MAX_DEPTH: usize = 100;

fn bounded(value: Value, code: ErrorCode) -> Result<Value, Error> {
    fn fits(value: &Value, levels: usize) -> bool {
        match value {
            Value::Array(items) => levels > 0 && items.iter().all(|item| fits(item, levels - 1)),
            Value::Object(fields) => levels > 0 && fields.values().all(|field| fits(field, levels - 1)),
            _ => true,
        }
    }
    if fits(&value, MAX_DEPTH) {
        return Ok(value);
    }
    Err(Error::new(code, format!("the value is nested more than {MAX_DEPTH} levels deep; flatten it")))
}

pub fn parse(text: &str, code: ErrorCode) -> Result<Value, Error> {
    bounded(serde_json::from_str(text).map_err(|error| Error::new(code, format!("not valid JSON: {error}")))?, code)
}

pub fn to_value<T: Serialize + ?Sized>(value: &T, code: ErrorCode) -> Result<Value, Error> {
    let value = serde_json::to_value(value);
    bounded(value.map_err(|error| Error::new(code, format!("the value cannot be written as JSON: {error}")))?, code)
}

pub fn from_value<T: DeserializeOwned>(value: Value, code: ErrorCode, what: &str) -> Result<T, Error> {
    serde_json::from_value(value).map_err(|error| Error::new(code, format!("{what} does not fit its type: {error}")))
}

/// The JSON text of one of the runtime's own records.
pub fn text<T: Serialize + ?Sized>(record: &T) -> String {
    serde_json::to_string(record).expect("the runtime's records have only string keys")
}

/// The length of a value's JSON text.
pub fn size(value: &Value) -> u64 {
    text(value).len() as u64
}

/// The JSON Schema of an object with these fields. A name that ends in `?` is optional.
pub fn object_schema(fields: &Value) -> Value {
    let fields = || fields.as_object().into_iter().flatten();
    let properties: Value = fields().map(|(name, schema)| (name.trim_end_matches('?'), schema.clone())).collect();
    let required: Vec<&String> = fields().map(|(name, _)| name).filter(|name| !name.ends_with('?')).collect();
    serde_json::json!({ "type": "object", "properties": properties, "required": required })
}

/// Identifies a request, whatever the order of its keys.
pub fn fingerprint(target: &str, input: &Value) -> Digest {
    let mut input = input.clone();
    input.sort_all_objects();
    Digest::of(&[target.as_bytes(), text(&input).as_bytes()])
}

/// A string as itself, and anything else as JSON.
pub fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// What [`plain`] gives for some JSON text, such as a mail's body. Text that is no JSON gives nothing.
pub(crate) fn plain_of(json: &str) -> String {
    serde_json::from_str(json).map(|value| plain(&value)).unwrap_or_default()
}
