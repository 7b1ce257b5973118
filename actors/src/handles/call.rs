//! What a tool or a guard knows of a call, and what it can do besides answering.

use std::{
    any::Any,
    fmt,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering},
    },
};

use async_trait::async_trait;
use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use rhizo_ledger::Job;
use rhizo_schemas::{
    Approval, ApprovalId, Decision, Digest, Error, ErrorCode, Image, TaskId, Timestamp, fleet::Access,
};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::TypeMap;
use crate::{
    live::RunningCall,
    ports::{Leased, Process},
    sync::lock,
};

/// Providers refuse a request with many more, and each costs as much as pages of text.
const MAX_IMAGES: u32 = 8;
const MAX_IMAGE_BYTES: usize = 5 << 20;
const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/webp", "image/gif"];

/// Starts a process.
pub(crate) type Starting<'a> = BoxFuture<'a, Result<Box<dyn Process>, Error>>;

/// The pass or direct call that a call is part of, as its [`CallContext`] sees it.
#[async_trait]
pub(crate) trait CallHost: Any + Send + Sync {
    fn job(&self) -> &Job;
    fn agent(&self) -> &str;
    fn template(&self) -> &str;
    fn workspace(&self) -> Option<&Leased>;
    fn fleet_state(&self) -> &TypeMap;
    fn session_state(&self) -> &Mutex<TypeMap>;
    fn key(&self) -> &str;
    fn tool_call(&self) -> Option<&str>;
    fn code(&self) -> Option<&str>;
    fn is_direct(&self) -> bool;
    fn max_result_bytes(&self) -> usize;
    fn grant_for(&self, operation: &str) -> Access;
    fn takes_images(&self) -> bool;
    async fn store_image(&self, origin: String, image: Image, most: u32) -> Result<Option<u32>, Error>;
    fn guide(&self, heading: String, text: String);
    async fn recall(&self, key: String) -> Result<Option<String>, Error>;
    fn remember(&self, key: String, value: String);
    async fn remember_now(&self, key: String, value: String) -> Result<(), Error>;
    fn warn(&self, module: &str, message: String);
    async fn ask(&self, key: String, question: &str, cancelled: CancellationToken) -> Result<String, Error>;
    fn log_output(&self, call: Option<&RunningCall>, command: &str, exit_code: Option<i32>, process: &dyn Process);
    async fn adopt(&self, handle: String, call: Option<Arc<RunningCall>>, start: Starting<'_>) -> Result<(), Error>;
    async fn run_extension_tool(&self, key: &str, extension: &str, tool: &str, input: Value) -> Result<Value, Error>;
}

/// What a [`Tool`](crate::Tool) or a [guard](crate::Fleet::guard) knows of a call. The built-in tools have nothing more.
///
/// ```
/// use rhizo::{CallContext, Tool};
///
/// # #[derive(serde::Deserialize, schemars::JsonSchema)] struct Refund { order: u32 }
/// # async fn pay(order: u32, idempotency_key: String) {}
/// let refund = Tool::new("bank.refund", "Refund an order.", async |call: CallContext, refund: Refund| {
///     pay(refund.order, call.idempotency_key()).await;
///     Ok(format!("paid for {}", call.agent()))
/// });
/// ```
#[derive(Clone)]
pub struct CallContext {
    pub(crate) host: Arc<dyn CallHost>,
    /// Names the call within its task, the same after a restart.
    pub(crate) key: String,
    pub(crate) operation: String,
    pub(crate) deadline: Timestamp,
    pub(crate) cancelled: CancellationToken,
    pub(crate) decision: Option<Arc<(Approval, Decision)>>,
    /// How the call is shown, once it runs.
    pub(crate) running: Option<Arc<RunningCall>>,
    images: Arc<AtomicU32>,
    questions: Arc<AtomicU32>,
}

impl CallContext {
    pub(crate) fn new(host: Arc<dyn CallHost>, key: String, operation: &str, cancelled: CancellationToken) -> Self {
        let deadline = host.job().row.deadline;
        Self {
            host,
            key,
            operation: operation.into(),
            deadline,
            cancelled,
            decision: None,
            running: None,
            images: Arc::default(),
            questions: Arc::default(),
        }
    }

    /// The task that the call was made for.
    pub fn task(&self) -> TaskId {
        self.host.job().task()
    }

    /// The name of the calling agent.
    pub fn agent(&self) -> &str {
        self.host.agent()
    }

    /// The fleet's agent that the caller is, or is a copy of.
    pub fn template(&self) -> &str {
        self.host.template()
    }

    /// What was called, such as `files.read`.
    pub fn operation(&self) -> &str {
        &self.operation
    }

    /// A key that is the same for this call across restarts, and for each try of a [step](crate::Step). Pass it to outside services.
    pub fn idempotency_key(&self) -> String {
        self.approval_id().to_string()
    }

    /// An id that all the calls of one pass share, also across restarts. A direct call has one of its own.
    pub fn execution_id(&self) -> String {
        format!("{:.32}", Digest::of(&[b"execution", self.task().as_bytes(), self.host.key().as_bytes()]))
    }

    /// The id of the model's tool call that this is, or whose script made it.
    pub fn tool_call(&self) -> Option<&str> {
        self.host.tool_call()
    }

    /// The source of the script that made the call.
    pub fn code(&self) -> Option<&str> {
        self.host.code()
    }

    /// Whether a model made the call directly, and so reads the result itself.
    pub fn is_direct(&self) -> bool {
        self.host.is_direct()
    }

    /// The bytes of JSON that the result may have. A model that calls directly is shown less than a script may get.
    pub fn max_result_bytes(&self) -> usize {
        self.host.max_result_bytes()
    }

    /// When the call runs out of time: by its own timeout or that of its pass, and at the latest with its task.
    pub fn deadline(&self) -> Timestamp {
        self.deadline
    }

    /// Resolves when the result is no longer wanted. The call then has a second to end before it is dropped.
    pub async fn cancelled(&self) {
        self.cancelled.cancelled().await;
    }

    /// The agent's grant for the module that was called.
    pub fn granted(&self) -> Access {
        self.host.grant_for(&self.operation)
    }

    /// The folders that the agent must stay inside, relative to the workspace and widest first.
    pub fn folders(&self) -> &[PathBuf] {
        &self.host.job().grants.folders
    }

    /// The task's worktree or fresh folder, unless it works in the mesh's own workspace.
    pub fn leased(&self) -> Option<&Leased> {
        self.host.workspace()
    }

    /// What was put to a person for this call, and what they said.
    pub fn decision(&self) -> Option<&(Approval, Decision)> {
        self.decision.as_deref()
    }

    /// The application's value of this type, as given to [`Fleet::state`](crate::Fleet::state).
    pub fn state<T: Send + Sync + 'static>(&self) -> Result<Arc<T>, Error> {
        self.host.fleet_state().of_fleet()
    }

    /// The value of this type that all of the session's calls share. It is dropped with the session.
    pub fn session_state<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let mut state = lock(self.host.session_state());
        state.get().unwrap_or_else(|| {
            let made = Arc::<T>::default();
            state.insert(made.clone());
            made
        })
    }

    /// What this module has [remembered](Self::remember) under a key, in this task or in one that it continues.
    pub async fn recall(&self, key: &str) -> Result<Option<String>, Error> {
        self.host.recall(self.own_key(key)).await
    }

    /// Keeps a value in the ledger for the rest of the conversation. It is committed no later than the call's result.
    pub fn remember(&self, key: &str, value: String) {
        self.host.remember(self.own_key(key), value);
    }

    /// [Remembers](Self::remember) a value, and returns once it is on disk. Use it before an effect that it describes.
    pub async fn remember_now(&self, key: &str, value: String) -> Result<(), Error> {
        self.host.remember_now(self.own_key(key), value).await
    }

    /// Shows an image to the agent's model, after the text of this pass or call. Returns its name, such as `img_0`.
    ///
    /// It is refused for a model without image input, past the eighth, and over 5 MiB.
    pub async fn attach_image(&self, image: Image) -> Result<String, Error> {
        self.check_image_input()?;
        if !IMAGE_TYPES.contains(&image.media_type.as_str()) || image.base64.len() > MAX_IMAGE_BYTES {
            let message = format!("an image must be at most 5 MiB in base64, and one of {}", IMAGE_TYPES.join(", "));
            return Err(Error::new(ErrorCode::InvalidInput, message).ran(false));
        }
        let origin = format!("{}#{}", self.key, self.images.fetch_add(1, Ordering::Relaxed));
        let Some(number) = self.host.store_image(origin, image, MAX_IMAGES).await? else {
            let message = format!("a pass can show {MAX_IMAGES} images; view the rest in another");
            return Err(Error::new(ErrorCode::CallLimit, message).ran(false));
        };
        Ok(format!("img_{number}"))
    }

    /// Fails as [`attach_image`](Self::attach_image) would for a model without image input, before an image is made.
    pub fn check_image_input(&self) -> Result<(), Error> {
        if self.host.takes_images() {
            return Ok(());
        }
        let message =
            format!("the model of `{}` takes no images; if it does, set `images = true` for it", self.agent());
        Err(Error::new(ErrorCode::Denied, message).ran(false))
    }

    /// Has the agent's model read a text before its next request, unless its conversation holds that heading.
    pub fn guide(&self, heading: String, text: String) {
        self.host.guide(heading, text);
    }

    /// Tells the operator of something that this module has met, as a `module_warning` event.
    pub fn warn(&self, message: String) {
        self.host.warn(self.module(), message);
    }

    /// Puts a question to the person, through the one inbox, and waits. It is `Denied` if they decline, or are not there.
    ///
    /// The wait counts towards the call's time, unless the tool is [self-timed](crate::Tool::self_timed).
    pub async fn ask(&self, question: &str) -> Result<String, Error> {
        let number = self.questions.fetch_add(1, Ordering::Relaxed);
        // A call that is started again may ask something else, and must not get an old answer to that.
        let key = format!("{}?{number}:{:.16}", self.key, rhizo_schemas::Digest::of(&[question.as_bytes()]));
        self.host.ask(key, question, self.cancelled.clone()).await
    }

    /// A function that shows output to whoever watches the call, in a terminal or the dashboard. The agent does not
    /// get that output.
    pub fn printer(&self) -> impl Fn(&[u8]) + Send + Sync + use<> {
        let running = self.running.clone();
        move |bytes| {
            if let Some(running) = &running {
                running.print(bytes);
            }
        }
    }

    /// Logs what a command wrote, as a `process_output` event. One that is being stopped has no exit code.
    pub fn log_output(&self, command: &str, exit_code: Option<i32>, process: &dyn Process) {
        self.host.log_output(self.running.as_deref(), command, exit_code, process);
    }

    /// Gives the session the process that `start` makes, and returns its handle for `shell.poll` and its kin.
    ///
    /// The process ends with the session. If it ends sooner, the agent's model is told.
    pub async fn run_in_background<P: Process + 'static>(
        &self,
        start: impl Future<Output = Result<P, Error>> + Send,
    ) -> Result<String, Error> {
        let start = start.map_ok(|process| Box::new(process) as Box<dyn Process>);
        self.host.adopt(self.process_handle(), self.running.clone(), start.boxed()).await?;
        Ok(self.process_handle())
    }

    /// The handle that [`run_in_background`](Self::run_in_background) gives this call's process.
    pub fn process_handle(&self) -> String {
        format!("p-{:.10}", self.idempotency_key())
    }

    pub(crate) fn approval_id(&self) -> ApprovalId {
        call_id(self.task(), &self.key)
    }

    fn module(&self) -> &str {
        self.operation.split('.').next().unwrap_or_default()
    }

    /// Keeps one module's memories apart from another's.
    fn own_key(&self, key: &str) -> String {
        format!("{} {key}", self.module())
    }
}

/// The id of a task's call with this key. It is the call's idempotency key, and the id of any approval for it.
pub(super) fn call_id(task: TaskId, key: &str) -> ApprovalId {
    let digest = Digest::of(&[task.as_bytes(), key.as_bytes()]);
    ApprovalId::from_bytes(std::array::from_fn(|index| digest.as_bytes()[index]))
}

impl fmt::Debug for CallContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallContext")
            .field("agent", &self.agent())
            .field("task", &self.task())
            .field("operation", &self.operation)
            .finish_non_exhaustive()
    }
}
