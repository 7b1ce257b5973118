//! A handler's named step.

use std::time::Duration;

use futures_util::{FutureExt, future::BoxFuture};
use rhizo_ledger::{commands::step_key, rules::json};
use rhizo_schemas::{Error, ErrorCode, Retry};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{BoxError, Context, Delegation, Naming, Recipient, call::call_id};

/// A step's name and its policy, as a script gives them after a call's input.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StepOptions {
    #[serde(rename = "step")]
    pub(crate) name: String,
    pub(crate) retry: Option<Retry>,
}

/// Makes one try of a step that is a closure.
pub(crate) type Closure<'a> = dyn FnMut() -> BoxFuture<'a, Result<Value, Error>> + Send + 'a;

/// A piece of a task's work that is known by its name, across retries, restarts and new versions of the handler.
///
/// A step that has succeeded is never made again: the same name gets the same result. So in a loop, number the names.
///
/// ```
/// use rhizo::{Agent, Context, Retry, serde_json::json};
///
/// let clerk = Agent::handler("clerk", async |cx: Context, order: u32| {
///     let cents: u32 = cx.step("price").delegate("pricer", order).result().await?;
///     let refund = cx.step("refund").retry(Retry::attempts(5));
///     refund.call::<String>("bank.refund", json!({ "order": order, "cents": cents })).await
/// });
/// ```
#[derive(Clone, Debug)]
#[must_use = "a step does nothing until it is given its work"]
pub struct Step {
    context: Context,
    options: StepOptions,
}

impl Step {
    pub(super) fn new(context: Context, name: String) -> Self {
        Self { context, options: StepOptions { name, retry: None } }
    }

    /// Has a failure that may pass tried again, after a durable wait.
    ///
    /// A call that may have run is tried again only if its tool is [`replay_safe`](crate::Tool::replay_safe), and a task
    /// that may have run never is.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.options.retry = Some(retry);
        self
    }

    /// The key that the step's tool gets as its [`idempotency_key`](crate::CallContext::idempotency_key), at every try.
    pub fn idempotency_key(&self) -> String {
        call_id(self.context.task(), &step_key(&self.options.name)).to_string()
    }

    /// Calls an operation, as [`Context::call`] does.
    pub async fn call<T: DeserializeOwned>(&self, operation: &str, input: impl Serialize) -> Result<T, Error> {
        self.context.call_typed(Naming::Step(self.options.clone()), operation, &input).await
    }

    /// Prepares a task for another agent, as [`Context::delegate`] does.
    pub fn delegate<I: Serialize, R: Recipient<I>>(&self, to: R, input: I) -> Delegation<R::Output> {
        self.context.delegate(to, input).in_step(self.options.clone())
    }

    /// Sleeps as [`Context::sleep`] does. A new version of the handler can then put other sleeps before this one.
    ///
    /// Unlike other steps, a sleep whose name is used again sleeps again.
    pub async fn sleep(&self, span: Duration) -> Result<(), Error> {
        self.context.0.sleep(Some(self.options.name.clone()), span).await
    }

    /// Runs a closure, and records its result. If a crash cuts the closure off, it runs again.
    ///
    /// Inside the closure the [`Context`] refuses all calls, since a replay does not run it.
    /// Write one that captures something as `move || async move { … }`, since it may be called more than once.
    ///
    /// ```
    /// # async fn example(cx: rhizo::Context) -> Result<(), rhizo::Error> {
    /// let terms: String = cx.step("terms").run(async || Ok(std::fs::read_to_string("terms.txt")?)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn run<T, F>(&self, mut closure: impl FnMut() -> F + Send) -> Result<T, Error>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, BoxError>> + Send,
    {
        let try_once = move || closure().map(|result| json::to_value(&result?, ErrorCode::InvalidOutput)).boxed();
        let value = self.context.0.run(self.options.clone(), Box::new(try_once)).await?;
        json::from_value(value, ErrorCode::InvalidOutput, "the step's result")
    }
}
