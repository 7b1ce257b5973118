//! What a Rust handler can do.

use std::{fmt, path::Path, sync::Arc, time::Duration};

use async_trait::async_trait;
use rhizo_ledger::{Job, rules::json};
use rhizo_schemas::{Error, ErrorCode, TaskId, Timestamp};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    Closure, Delegation, Recipient, Sender, SessionState, Step, StepOptions, Task, TypeMap, delegation::millis,
};
use crate::ports::Leased;

/// The run of a handler, as its [`Context`] sees it.
#[async_trait]
pub(crate) trait HandlerHost: Send + Sync {
    fn job(&self) -> &Job;
    fn agent(&self) -> &str;
    fn workspace(&self) -> Option<&Leased>;
    fn fleet_state(&self) -> &TypeMap;
    async fn cancelled(&self);
    async fn call(self: Arc<Self>, naming: Naming, operation: &str, input: Value) -> Result<Value, Error>;
    async fn sleep(&self, step: Option<String>, span: Duration) -> Result<(), Error>;
    async fn draw(&self, draw: Draw) -> Result<Value, Error>;
    async fn run<'a>(&'a self, step: StepOptions, closure: Box<Closure<'a>>) -> Result<Value, Error>;
}

/// What identifies a handler's call after a restart.
pub(crate) enum Naming {
    /// Its operation and its input.
    ByRequest,
    /// Those too, and the pipeline gets this idempotency key.
    Key(String),
    Step(StepOptions),
}

/// A number that a replay must be given again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Draw {
    Now,
    Random,
}

/// A handler's view of its task, and its way to tools and other agents. Its agent's grants apply.
///
/// ```
/// use rhizo::{Agent, Context};
///
/// let editor = Agent::handler("editor", async |cx: Context, topic: String| {
///     let draft: String = cx.delegate("writer", topic).result().await?;
///     cx.send("operator", "The draft is in.").await?;
///     Ok(draft.trim().to_owned())
/// });
/// ```
#[derive(Clone)]
pub struct Context(pub(super) Arc<dyn HandlerHost>);

impl Context {
    pub(crate) fn new(host: Arc<dyn HandlerHost>) -> Self {
        Self(host)
    }

    /// The task's id.
    pub fn task(&self) -> TaskId {
        self.0.job().task()
    }

    /// Who sent the task: `operator`, an agent's name, or `name@node`. The runtime vouches for this.
    pub fn from(&self) -> &str {
        &self.0.job().from
    }

    /// The name of this agent.
    pub fn agent(&self) -> &str {
        self.0.agent()
    }

    /// Whether this is a note, whose result goes nowhere.
    pub fn is_note(&self) -> bool {
        self.0.job().row.note
    }

    /// When the task runs out of time.
    pub fn deadline(&self) -> Timestamp {
        self.0.job().row.deadline
    }

    /// The task's worktree or fresh folder, unless it works in the mesh's own workspace.
    pub fn workspace(&self) -> Option<&Path> {
        self.0.workspace().map(|leased| leased.folder.as_path())
    }

    /// The application's value of this type, as given to [`Fleet::state`](crate::Fleet::state).
    pub fn state<T: Send + Sync + 'static>(&self) -> Result<Arc<T>, Error> {
        self.0.fleet_state().of_fleet()
    }

    /// Resolves when the task has ended elsewhere. The handler then has a second before it is dropped.
    pub async fn cancelled(&self) {
        self.0.cancelled().await;
    }

    /// Prepares a task for another agent.
    pub fn delegate<I: Serialize, R: Recipient<I>>(&self, to: R, input: I) -> Delegation<R::Output> {
        Delegation::new(Sender::Handler(self.clone()), to.into_name(), &input)
    }

    /// A handle on a task that this agent has sent.
    pub fn sent(&self, task: TaskId) -> Task {
        Task::new(Sender::Handler(self.clone()), task)
    }

    /// Sends a note, which gets no reply.
    pub async fn send(&self, to: &str, text: &str) -> Result<(), Error> {
        self.call_named(Naming::ByRequest, "mesh.send", json!({ "to": to, "text": text })).await.map(drop)
    }

    /// Calls an operation, such as `files.read` or one of the fleet's tools.
    pub async fn call<T: DeserializeOwned>(&self, operation: &str, input: impl Serialize) -> Result<T, Error> {
        self.call_typed(Naming::ByRequest, operation, &input).await
    }

    pub(super) fn call_typed<T: DeserializeOwned, I: Serialize>(
        &self,
        naming: Naming,
        operation: &str,
        input: &I,
    ) -> impl Future<Output = Result<T, Error>> {
        let input = json::to_value(input, ErrorCode::InvalidInput);
        async move {
            let result = self.call_named(naming, operation, input?).await?;
            json::from_value(result, ErrorCode::InvalidOutput, "the call's result")
        }
    }

    pub(super) async fn call_named(&self, naming: Naming, operation: &str, input: Value) -> Result<Value, Error> {
        self.0.clone().call(naming, operation, input).await
    }
}

/// Work that lasts. Label the handler [`replay_safe`](crate::Agent::replay_safe), so that it goes on after a restart.
impl Context {
    /// Begins a [`Step`], whose name must be its own within the task.
    pub fn step(&self, name: impl Into<String>) -> Step {
        Step::new(self.clone(), name.into())
    }

    /// Sleeps without holding a slot. The sleep ends on time, whatever crashes meanwhile.
    ///
    /// One that is longer than the fleet's `timeout` fails at once, with `InvalidInput`.
    pub async fn sleep(&self, span: Duration) -> Result<(), Error> {
        self.0.sleep(None, span).await
    }

    /// Waits, without holding a slot, for the next [signal](Task::signal) of this name. One that came earlier was kept.
    ///
    /// Dropping the future takes no signal, so it can lose a `select!`.
    pub async fn receive<T: DeserializeOwned>(&self, name: &str) -> Result<T, Error> {
        signal_value(name, self.call("mesh.receive", json!({ "name": name })).await?)
    }

    /// [Receives](Self::receive) a signal, or gives `None` once the timeout has passed.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # async fn example(cx: rhizo::Context) -> Result<(), rhizo::Error> {
    /// match cx.receive_within::<String>("parcel", Duration::from_secs(3600)).await? {
    ///     Some(place) => println!("the parcel is in {place}"),
    ///     None => println!("no news for an hour"),
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn receive_within<T: DeserializeOwned>(&self, name: &str, timeout: Duration) -> Result<Option<T>, Error> {
        match self.call("mesh.receive", json!({ "name": name, "timeout_ms": millis(timeout) })).await {
            Err(error) if error.code == ErrorCode::DeadlineExceeded => Ok(None),
            received => signal_value(name, received?).map(Some),
        }
    }

    /// Registers a call to make if the task fails, is cancelled or runs out of time. The last to be registered runs first.
    ///
    /// Register it before the work that it undoes, since the task can end while that work is under way.
    pub async fn compensate(&self, operation: &str, input: impl Serialize) -> Result<(), Error> {
        let input = json::to_value(&input, ErrorCode::InvalidInput)?;
        self.call::<Value>("mesh.compensate", json!({ "operation": operation, "input": input })).await.map(drop)
    }

    /// The state of the task's [keyed session](Delegation::session).
    pub fn session(&self) -> SessionState<'_> {
        SessionState(self)
    }

    /// The time. A replay is told the time that its first run was.
    pub async fn now(&self) -> Result<Timestamp, Error> {
        json::from_value(self.0.draw(Draw::Now).await?, ErrorCode::ReplayDiverged, "the recorded time")
    }

    /// A random number. A replay is given the number that its first run was, and in a simulation it follows the seed.
    pub async fn random(&self) -> Result<u64, Error> {
        json::from_value(self.0.draw(Draw::Random).await?, ErrorCode::ReplayDiverged, "the recorded number")
    }
}

fn signal_value<T: DeserializeOwned>(name: &str, mut received: Value) -> Result<T, Error> {
    json::from_value(received["value"].take(), ErrorCode::InvalidInput, &format!("the signal `{name}`"))
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("agent", &self.agent()).field("task", &self.task()).finish_non_exhaustive()
    }
}
