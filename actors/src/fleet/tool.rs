//! The definition of one operation.

use std::{fmt, sync::Arc, time::Duration};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use rhizo_ledger::rules::json;
use rhizo_schemas::{Error, ErrorCode, Review, fleet::Access};
use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    handles::{BoxError, CallContext},
    schema::Schema,
};

/// A call whose input has been checked.
pub(crate) type Invoke = Box<dyn FnOnce(CallContext) -> BoxFuture<'static, Result<Value, Error>> + Send>;

type Render = dyn Fn(&Value) -> String + Send + Sync;

type Plain = dyn Fn(&Value, &Value) -> String + Send + Sync;

type ApprovalPolicy = dyn Fn(&CallContext, &Value) -> Result<ApprovalNeed, Error> + Send + Sync;

/// What one call needs of a person, as a [policy](Tool::approval_policy) decides.
#[derive(Debug)]
#[non_exhaustive]
pub enum ApprovalNeed {
    /// The call runs, and nobody is asked.
    None,
    /// A person must allow this call.
    Confirm,
    /// An answer to the input's `question`, which the tool gets as its [decision](CallContext::decision).
    Question,
    /// A person must allow this command, unless the saved rule with this id does.
    Escape(Box<Review>, Option<String>),
    /// A person must allow this one install, and is shown this in place of the input.
    Install(Value),
}

/// Where an operation has its effects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Nature {
    /// In the outside world.
    Outside,
    /// In the ledger, which makes it idempotent by the call's key.
    Ledger,
    /// In the ledger too, and the call waits for a reply.
    Wait,
}

/// An operation that scripts, models and handlers can call.
///
/// Unless labelled otherwise, it needs a `write` grant and is never started twice.
///
/// ```
/// use rhizo::{CallContext, Tool};
///
/// #[derive(serde::Deserialize, schemars::JsonSchema)]
/// struct Lookup {
///     /// The part's number
///     part: u32,
/// }
///
/// let stock = Tool::new("stock.count", "How many of a part are in stock.", async |_: CallContext, asked: Lookup| {
///     Ok(if asked.part == 7 { 120 } else { 0 })
/// });
/// let stock = stock.read_only().replay_safe().returns::<u32>();
/// ```
#[derive(Clone)]
#[must_use]
pub struct Tool {
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) access: Access,
    pub(crate) replay_safe: bool,
    /// It syncs the ledger before any effect, so the record of its call need not.
    pub(crate) announces_effects: bool,
    pub(crate) confirm: bool,
    pub(crate) approval_policy: Option<Arc<ApprovalPolicy>>,
    /// A session's calls of it run one after another, in the order made.
    pub(crate) in_order: bool,
    pub(crate) timeout: Option<Duration>,
    pub(crate) nature: Nature,
    pub(crate) input: Arc<Schema>,
    pub(crate) output: Option<Arc<Schema>>,
    pub(crate) render: Option<Arc<Render>>,
    pub(crate) plain: Option<Arc<Plain>>,
    /// What an agent with only a `read` grant is told of it, and the field of its input that such an agent cannot use.
    pub(crate) for_readers: Option<(String, &'static str)>,
    bind: Arc<dyn Fn(Value) -> Result<Invoke, Error> + Send + Sync>,
}

impl Tool {
    /// A tool whose input's schema comes from its type.
    ///
    /// Name it `module.operation` for [`Fleet::tool`](crate::Fleet::tool), or `operation` for
    /// [`Module::tool`](crate::Module::tool).
    pub fn new<I, O, F, Fut>(name: impl Into<String>, description: impl Into<String>, run: F) -> Self
    where
        I: DeserializeOwned + JsonSchema + Send + 'static,
        O: Serialize,
        F: Fn(CallContext, I) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, Error>> + Send + 'static,
    {
        let run = Arc::new(run);
        let bind = move |input: Value| {
            let run = run.clone();
            let input = json::from_value(input, ErrorCode::InvalidInput, "the input")?;
            let invoke = |context| async move { json::to_value(&run(context, input).await?, ErrorCode::InvalidOutput) };
            Ok(Box::new(move |context| invoke(context).boxed()) as Invoke)
        };
        Self {
            name: name.into(),
            description: description.into(),
            access: Access::Write,
            replay_safe: false,
            announces_effects: false,
            confirm: false,
            approval_policy: None,
            in_order: false,
            timeout: None,
            nature: Nature::Outside,
            input: Schema::of_input::<I>(),
            output: None,
            render: None,
            plain: None,
            for_readers: None,
            bind: Arc::new(bind),
        }
    }

    /// A [tool](Self::new) in which `?` works on any error.
    ///
    /// An [`Error`] keeps its code. Any other error fails the call with `OperationFailed`, and its sources become causes.
    pub fn fallible<I, O, F, Fut>(name: impl Into<String>, description: impl Into<String>, run: F) -> Self
    where
        I: DeserializeOwned + JsonSchema + Send + 'static,
        O: Serialize,
        F: Fn(CallContext, I) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, BoxError>> + Send + 'static,
    {
        Self::new(name, description, move |call, input| run(call, input).map_err(Error::from))
    }

    /// Checks and declares its input by this JSON Schema, instead of its type's.
    pub fn input_schema(self, schema: Value) -> Self {
        Self { input: Schema::raw(schema), ..self }
    }

    /// Declares its result to be of this type. One that is not fails the call with `InvalidOutput`.
    pub fn returns<T: JsonSchema>(self) -> Self {
        Self { output: Some(Schema::of_output::<T>()), ..self }
    }

    /// Declares its result to fit this JSON Schema.
    pub fn output_schema(self, schema: Value) -> Self {
        Self { output: Some(Schema::raw(schema)), ..self }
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

    /// Says that it is [safe to replay](Self::replay_safe), and awaits [`remember_now`](CallContext::remember_now) before
    /// any effect. Its start and its result then need no sync of their own, so a power cut may run a finished call again.
    pub fn announces_effects(self) -> Self {
        Self { replay_safe: true, announces_effects: true, ..self }
    }

    /// Makes each call wait until a person allows it. Where nobody can be asked, it is denied.
    pub fn confirm(self) -> Self {
        Self { confirm: true, ..self }
    }

    /// Gives each call this long, which then does not count against the time of its pass.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Words a result for people, as [`CallRecord::rendering`](crate::CallRecord::rendering).
    pub fn render(self, render: impl Fn(&Value) -> String + Send + Sync + 'static) -> Self {
        Self { render: Some(Arc::new(render)), ..self }
    }

    /// Words a result, given the call's input, for a model that has called it directly.
    pub fn plain(self, plain: impl Fn(&Value, &Value) -> String + Send + Sync + 'static) -> Self {
        Self { plain: Some(Arc::new(plain)), ..self }
    }

    /// Gives an agent with only a `read` grant this description, and an input without this field.
    pub fn for_readers(self, description: impl Into<String>, without: &'static str) -> Self {
        Self { for_readers: Some((description.into(), without)), ..self }
    }

    /// The tool as it is declared to an agent with only a `read` grant, if that differs.
    pub(crate) fn as_readers_see_it(&self) -> Option<Self> {
        let (description, without) = self.for_readers.clone()?;
        let mut input = self.input.json().clone();
        input["properties"].as_object_mut()?.shift_remove(without);
        Some(Self { description, input: Schema::raw(input), for_readers: None, ..self.clone() })
    }

    /// Decides for each call, after the guards, whether it needs a person.
    pub fn approval_policy(
        self,
        policy: impl Fn(&CallContext, &Value) -> Result<ApprovalNeed, Error> + Send + Sync + 'static,
    ) -> Self {
        Self { approval_policy: Some(Arc::new(policy)), ..self }
    }

    /// Says that it bounds its own time, which does not count against its pass.
    pub fn self_timed(self) -> Self {
        self.timeout(Duration::from_secs(365 * 24 * 60 * 60))
    }

    /// Has a session's calls of such tools run one after another, in the order made.
    pub fn in_order(self) -> Self {
        Self { in_order: true, ..self }
    }

    pub(crate) fn may_ask(&self) -> bool {
        self.confirm || self.approval_policy.is_some()
    }

    pub(crate) fn of_nature(self, nature: Nature) -> Self {
        Self { nature, replay_safe: true, ..self }
    }

    /// Whether running it twice, or without a record, could be noticed.
    pub(crate) fn has_effects(&self) -> bool {
        self.access != Access::Read || !self.replay_safe || self.may_ask()
    }

    /// What is wrong with one of its schemas.
    pub(crate) fn schema_problem(&self) -> Option<String> {
        let output = || self.output.as_ref()?.problem().map(|problem| format!("its output's schema {problem}"));
        self.input.problem().map(|problem| format!("its input's schema {problem}")).or_else(output)
    }

    /// Checks an input, and readies the call.
    pub(crate) fn bind(&self, input: Value) -> Result<Invoke, Error> {
        if let Err(problem) = self.input.check(&input, "the input") {
            let keys = self.input.json()["properties"].as_object().into_iter().flat_map(|keys| keys.keys());
            let keys: Vec<&str> = keys.map(String::as_str).collect();
            return Err(Error::new(ErrorCode::InvalidInput, format!("{problem}; it takes {{{}}}", keys.join(", "))));
        }
        (self.bind)(input)
    }
}

impl fmt::Debug for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tool").field("name", &self.name).field("access", &self.access).finish_non_exhaustive()
    }
}
