//! The definition of one operation.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use futures_util::{FutureExt, future::BoxFuture};
use jsonschema::Validator;
use rhizo_schemas::{Error, ErrorCode, fleet::Access};
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{CallContext, rules::json};

/// A call whose input has been checked.
pub(crate) type Invoke = Box<dyn FnOnce(CallContext) -> BoxFuture<'static, Result<Value, Error>> + Send>;

/// Where an operation has its effects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Nature {
    /// In the outside world.
    Outside,
    /// In the ledger, which makes it idempotent by the call's key.
    Ledger,
    /// The same, and it waits for a reply.
    Wait,
}

/// An operation that scripts, models and handlers can call.
///
/// Unless labelled otherwise, it needs a `write` grant and is never started twice.
#[derive(Clone)]
#[must_use]
pub struct Tool {
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) access: Access,
    pub(crate) replay_safe: bool,
    pub(crate) nature: Nature,
    schema: Arc<Schema>,
    bind: Arc<dyn Fn(Value) -> Result<Invoke, Error> + Send + Sync>,
}

/// Built on first use, since most runs call few of their tools.
struct Schema {
    derive: fn() -> Value,
    json: OnceLock<Value>,
    validator: OnceLock<Result<Validator, String>>,
}

impl Tool {
    /// A tool named `module.operation`. Its input's schema comes from the type.
    pub fn new<I, O, F, Fut>(name: impl Into<String>, description: impl Into<String>, run: F) -> Self
    where
        I: DeserializeOwned + JsonSchema + Send + 'static,
        O: Serialize,
        F: Fn(CallContext, I) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, Error>> + Send + 'static,
    {
        let run = Arc::new(run);
        let bind = move |input: Value| {
            let (run, input) = (run.clone(), json::from_value(input, ErrorCode::InvalidInput, "the input")?);
            let invoke = |context| async move { json::to_value(&run(context, input).await?, ErrorCode::InvalidOutput) };
            Ok(Box::new(move |context| invoke(context).boxed()) as Invoke)
        };
        Self {
            name: name.into(),
            description: description.into(),
            access: Access::Write,
            replay_safe: false,
            nature: Nature::Outside,
            schema: Arc::new(Schema { derive: schema_of::<I>, json: OnceLock::new(), validator: OnceLock::new() }),
            bind: Arc::new(bind),
        }
    }

    /// Says that it changes nothing, so that a `read` grant is enough.
    pub fn read_only(self) -> Self {
        Self { access: Access::Read, ..self }
    }

    /// Says that starting it again after a crash does no harm, for one because it passes on its
    /// [idempotency key](CallContext::idempotency_key).
    pub fn replay_safe(self) -> Self {
        Self { replay_safe: true, ..self }
    }

    pub(crate) fn of_nature(self, nature: Nature) -> Self {
        Self { nature, replay_safe: true, ..self }
    }

    pub(crate) fn module(&self) -> &str {
        self.name.split('.').next().unwrap_or_default()
    }

    /// Its name as a model's direct tool.
    pub(crate) fn direct_name(&self) -> String {
        self.name.replace('.', "_")
    }

    /// Whether running it twice, or without a record, could be noticed.
    pub(crate) fn has_effects(&self) -> bool {
        self.access != Access::Read || !self.replay_safe
    }

    pub(crate) fn schema(&self) -> &Value {
        self.schema.json.get_or_init(self.schema.derive)
    }

    /// Checks an input, and readies the call.
    pub(crate) fn bind(&self, input: Value) -> Result<Invoke, Error> {
        let invalid = |reason: String| Error::new(ErrorCode::InvalidInput, format!("`{}`: {reason}", self.name));
        let compile = || jsonschema::validator_for(self.schema()).map_err(|error| error.to_string());
        let validator = self.schema.validator.get_or_init(compile);
        let validator = validator.as_ref().map_err(|error| invalid(format!("its schema is not valid: {error}")))?;
        if let Err(error) = validator.validate(&input) {
            let keys = self.schema()["properties"].as_object().into_iter().flat_map(|keys| keys.keys());
            let keys: Vec<&str> = keys.map(String::as_str).collect();
            let place = error.instance_path().to_string();
            let subject = if place.is_empty() { "the input".into() } else { format!("`{}`", &place[1..]) };
            return Err(invalid(format!("{}; it takes {{{}}}", error.masked_with(subject), keys.join(", "))));
        }
        (self.bind)(input).map_err(|error| invalid(error.message))
    }
}

/// A schema without references where possible, and without the title and dialect that cost a model tokens.
fn schema_of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft2020_12().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let mut schema = settings.into_generator().into_root_schema_for::<T>();
    schema.remove("title");
    schema.to_value()
}

impl fmt::Debug for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tool").field("name", &self.name).field("access", &self.access).finish_non_exhaustive()
    }
}
