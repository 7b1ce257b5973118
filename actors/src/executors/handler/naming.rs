//! A handler's call is named by what it asks, or by its step, so a handler that starts again may ask in any order.

use std::collections::BTreeMap;

use rhizo_ledger::{
    commands::{step_conflict, step_key},
    rules::json,
};
use rhizo_schemas::{Digest, Error};
use serde_json::Value;

use crate::{
    handles::{Naming, StepOptions},
    session::steps,
};

pub(super) struct Call {
    /// Names it in the record. The same request again has the next number.
    pub(super) name: String,
    /// Its key in the pipeline, unless the record has one for its name.
    pub(super) key: String,
    pub(super) step: Option<StepOptions>,
    pub(super) operation: String,
    pub(super) input: Value,
}

pub(super) struct Names {
    /// Without a record a call needs only its key, which saves hashing its input twice.
    has_record: bool,
    /// How often each distinct request has been made.
    requests: BTreeMap<Digest, u32>,
    /// What each step has asked for in this run, and how often.
    steps: BTreeMap<String, (Digest, u32)>,
}

impl Names {
    pub(super) fn new(has_record: bool) -> Self {
        Self { has_record, requests: BTreeMap::new(), steps: BTreeMap::new() }
    }

    pub(super) fn name(&mut self, naming: Naming, operation: &str, input: Value) -> Result<Call, Error> {
        let key = match naming {
            Naming::Step(step) => return self.name_step(step, operation, input),
            Naming::Key(key) => Some(key),
            Naming::ByRequest => None,
        };
        let whole = json::fingerprint(operation, &input);
        let mut request = whole;
        if self.has_record || key.is_some() {
            let target = format!("{operation} {}", key.as_deref().unwrap_or_default());
            // A changed handler must not write an old value anew, over the writes that have followed it.
            let identifying = if operation == "session.set" { &input["key"] } else { &input };
            request = steps::fingerprint(&target, operation, identifying);
        }
        let count = self.requests.entry(request).or_default();
        let number = *count;
        *count += 1;
        Ok(Call {
            name: format!("{request}.{number}"),
            key: key.unwrap_or_else(|| format!("call:{whole}.{number}")),
            step: None,
            operation: operation.into(),
            input,
        })
    }

    fn name_step(&mut self, step: StepOptions, operation: &str, input: Value) -> Result<Call, Error> {
        let request = steps::fingerprint(operation, operation, &input);
        let (first, count) = self.steps.entry(step.name.clone()).or_insert((request, 0));
        if *first != request {
            return Err(step_conflict(&step.name));
        }
        let key = step_key(&step.name);
        let name = format!("{key}#{count}");
        *count += 1;
        Ok(Call { name, key, step: Some(step), operation: operation.into(), input })
    }
}

impl Call {
    /// What the call acts on. A new effect on the same target may be this one under another name.
    pub(super) fn target(&self) -> String {
        let field = |name| json::plain(&self.input[name]);
        match self.operation.as_str() {
            "mesh.delegate" | "mesh.start" | "mesh.send" => format!("mail {}", field("to")),
            "mesh.receive" => format!("signal {}", field("name")),
            "mesh.compensate" => format!("compensation {}", field("operation")),
            "session.set" => format!("state {}", field("key")),
            operation => operation.into(),
        }
    }

    /// Whether a new version of the handler may have effects on other targets before this one, or in its place.
    pub(super) fn is_movable(&self) -> bool {
        self.step.is_some() || ["mesh.receive", "mesh.compensate", "session.set"].contains(&self.operation.as_str())
    }
}
