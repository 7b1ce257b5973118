//! A tool's input or output schema, and what is made from it.

pub(crate) mod typescript;

use std::sync::{Arc, OnceLock};

use jsonschema::Validator;
use rhizo_schemas::text::clip;
use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::Value;

use self::typescript::Type;

/// Each part is made on first use, since most runs call few of their tools.
pub(crate) struct Schema {
    derive: fn() -> Value,
    json: OnceLock<Value>,
    validator: OnceLock<Result<Validator, String>>,
    declared: OnceLock<Result<Type, String>>,
}

impl Schema {
    fn new(derive: fn() -> Value, json: OnceLock<Value>) -> Arc<Self> {
        Arc::new(Self { derive, json, validator: OnceLock::new(), declared: OnceLock::new() })
    }

    pub(crate) fn raw(json: Value) -> Arc<Self> {
        Self::new(Value::default, json.into())
    }

    pub(crate) fn of_input<T: JsonSchema>() -> Arc<Self> {
        Self::new(|| derive::<T>(SchemaSettings::draft2020_12().for_deserialize()), OnceLock::new())
    }

    pub(crate) fn of_output<T: JsonSchema>() -> Arc<Self> {
        Self::new(|| derive::<T>(SchemaSettings::draft2020_12().for_serialize()), OnceLock::new())
    }

    pub(crate) fn json(&self) -> &Value {
        self.json.get_or_init(self.derive)
    }

    /// As a TypeScript type, unless it is odd.
    pub(crate) fn declared(&self) -> Option<&Type> {
        self.rendering().as_ref().ok()
    }

    /// The names of its fields, as in `{paths, truncated?}`, with those of the objects in a list.
    pub(crate) fn outline(&self) -> Option<String> {
        outline(self.json())
    }

    fn rendering(&self) -> &Result<Type, String> {
        self.declared.get_or_init(|| typescript::render(self.json()))
    }

    /// Only a schema that renders is compiled: that rules out those that would take without end to check.
    fn validator(&self) -> &Result<Validator, String> {
        self.validator.get_or_init(|| {
            self.rendering().as_ref().map_err(|problem| format!("cannot be declared: {problem}"))?;
            let invalid =
                |error: jsonschema::ValidationError<'_>| format!("is not valid: {}", clip(&error.to_string(), 300));
            jsonschema::validator_for(self.json()).map_err(invalid)
        })
    }

    /// Why it is odd, as the end of a sentence. An odd schema checks nothing.
    pub(crate) fn problem(&self) -> Option<&str> {
        self.validator().as_ref().err().map(String::as_str)
    }

    /// The error does not quote the value, which may be long or secret.
    pub(crate) fn check(&self, value: &Value, whole: &str) -> Result<(), String> {
        let Ok(validator) = self.validator() else { return Ok(()) };
        validator.validate(value).map_err(|error| {
            let place = error.instance_path().to_string();
            let subject = if place.is_empty() { whole.into() } else { format!("`{}`", &place[1..]) };
            error.masked_with(subject).to_string()
        })
    }
}

/// A schema without references where possible, and without the title, summary and dialect that cost a model tokens.
fn derive<T: JsonSchema>(settings: SchemaSettings) -> Value {
    let settings = settings.with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let mut schema = settings.into_generator().into_root_schema_for::<T>();
    schema.remove("title");
    schema.remove("description");
    schema.to_value()
}

fn outline(schema: &Value) -> Option<String> {
    if let Some(items) = schema.get("items") {
        return Some(format!("[{}]", outline(items).unwrap_or_default()));
    }
    let is_required = |name: &str| schema["required"].as_array().is_some_and(|all| all.iter().any(|it| it == name));
    let field = |(name, inner): (&String, &Value)| {
        let mark = if is_required(name) { "" } else { "?" };
        outline(inner).map_or(format!("{name}{mark}"), |inner| format!("{name}{mark}: {inner}"))
    };
    let fields: Vec<String> = schema["properties"].as_object()?.iter().map(field).collect();
    Some(format!("{{{}}}", fields.join(", ")))
}
