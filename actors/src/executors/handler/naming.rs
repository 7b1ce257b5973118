//! A handler's call is named by what it asks, so a handler that starts again may ask in any order.

use std::collections::BTreeMap;

use rhizo_ledger::rules::json;
use rhizo_schemas::Digest;
use serde_json::Value;

pub(super) struct Call {
    /// Names it in the record. The same request again has the next number.
    pub(super) name: String,
    /// Its key in the pipeline, unless the record has one for its name.
    pub(super) key: String,
    pub(super) operation: String,
    pub(super) input: Value,
}

/// How often each distinct request has been made.
#[derive(Default)]
pub(super) struct Names(BTreeMap<Digest, u32>);

impl Names {
    pub(super) fn name(&mut self, key: Option<String>, operation: &str, input: Value) -> Call {
        let mut request = input.clone();
        if let Some(fields) = request.as_object_mut() {
            fields.retain(|field, _| !bounds(operation).contains(&field.as_str()));
        }
        let target = format!("{operation} {}", key.as_deref().unwrap_or_default());
        let request = json::fingerprint(&target, &request);
        let count = self.0.entry(request).or_default();
        let number = *count;
        *count += 1;
        Call {
            name: format!("{request}.{number}"),
            key: key.unwrap_or_else(|| format!("call:{}.{number}", json::fingerprint(operation, &input))),
            operation: operation.into(),
            input,
        }
    }
}

/// The fields of an input that only limit the call, and so do not make it another one.
pub(super) fn bounds(operation: &str) -> &'static [&'static str] {
    match operation {
        "mesh.delegate" | "mesh.start" => &["timeout_ms", "budget_usd"],
        "shell.run" | "shell.wait" => &["timeout_ms"],
        _ => &[],
    }
}
