//! What a tool or a guard knows of a call.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering},
};

use rhizo_schemas::{Approval, ApprovalId, Decision, Digest, Error, ErrorCode, TaskId, Timestamp, fleet::Access};
use tokio_util::sync::CancellationToken;

use super::{Execution, Work};
use crate::{
    actors::processes::log_output,
    catalog::Catalog,
    env::lock,
    ports::{Image, Leased, Process},
};

/// Providers refuse a request with many more, and each costs as much as pages of text.
const MAX_IMAGES: u32 = 8;
const MAX_IMAGE_BYTES: usize = 5 << 20;
const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/webp", "image/gif"];

/// What a [`Tool`](crate::Tool) or a [guard](crate::Fleet::guard) knows of a call.
#[derive(Clone)]
pub struct CallContext {
    pub(super) work: Arc<Work>,
    pub(super) execution: Arc<Execution>,
    /// Names the call within its task, the same after a restart.
    pub(super) key: String,
    pub(super) operation: String,
    pub(super) deadline: Timestamp,
    pub(super) cancelled: CancellationToken,
    pub(super) cleared: Option<Arc<(Approval, Decision)>>,
    images: Arc<AtomicU32>,
}

impl CallContext {
    pub(super) fn new(work: &Arc<Work>, execution: &Arc<Execution>, key: String, operation: &str) -> Self {
        Self {
            work: work.clone(),
            execution: execution.clone(),
            key,
            operation: operation.into(),
            deadline: work.job.row.deadline,
            cancelled: execution.cancelled.clone(),
            cleared: None,
            images: Arc::default(),
        }
    }

    /// The task that the call was made for.
    pub fn task(&self) -> TaskId {
        self.work.job.task()
    }

    /// The name of the calling agent.
    pub fn agent(&self) -> &str {
        self.work.profile.name.as_str()
    }

    /// What was called, such as `files.read`.
    pub fn operation(&self) -> &str {
        &self.operation
    }

    /// The same for this call across restarts, and different for every other. Pass it to outside services.
    pub fn idempotency_key(&self) -> String {
        self.approval_id().to_string()
    }

    /// The same for all the calls of one pass, also across restarts. A direct call has one of its own.
    pub fn execution_id(&self) -> String {
        format!("{:.32}", Digest::of(&[b"execution", self.task().as_bytes(), self.execution.key.as_bytes()]))
    }

    /// The id of the model's tool call that this is, or whose script made it.
    pub fn tool_call(&self) -> Option<&str> {
        self.execution.tool_call.as_deref()
    }

    /// The source of the script that made the call.
    pub fn code(&self) -> Option<&str> {
        self.execution.code.get().map(String::as_str)
    }

    /// When the call runs out of time: by its own timeout or that of its pass, and at the latest with its task.
    pub fn deadline(&self) -> Timestamp {
        self.deadline
    }

    /// Resolves when the result is no longer wanted. The call then has a second to end before it is dropped.
    pub async fn cancelled(&self) {
        self.cancelled.cancelled().await;
    }

    /// Shows an image to the agent's model, after the text of this pass or call. Returns its name, such as `img_0`.
    ///
    /// It is refused for a model without image input, past the eighth, and over 5 MiB.
    pub async fn attach_image(&self, image: Image) -> Result<String, Error> {
        let refused = |code, message: String| Error::new(code, message).ran(false);
        self.check_image_input()?;
        if !IMAGE_TYPES.contains(&image.media_type.as_str()) || image.base64.len() > MAX_IMAGE_BYTES {
            let message = format!("an image must be at most 5 MiB in base64, and one of {}", IMAGE_TYPES.join(", "));
            return Err(refused(ErrorCode::InvalidInput, message));
        }
        let (task, execution) = (self.task(), self.execution.key.clone());
        let origin = format!("{}#{}", self.key, self.images.fetch_add(1, Ordering::Relaxed));
        let storing = self.work.env.transact(move |tx| tx.store_image(task, &execution, &origin, &image, MAX_IMAGES));
        let full =
            || refused(ErrorCode::CallLimit, format!("a pass can show {MAX_IMAGES} images; view the rest in another"));
        storing.await?.map(|place| format!("img_{place}")).ok_or_else(full)
    }

    /// Fails as [`attach_image`](Self::attach_image) would for a model without image input.
    #[doc(hidden)]
    pub fn check_image_input(&self) -> Result<(), Error> {
        if self.work.profile.template.takes_images() {
            return Ok(());
        }
        let message =
            format!("the model of `{}` takes no images; if it does, set `images = true` for it", self.agent());
        Err(Error::new(ErrorCode::Denied, message).ran(false))
    }

    /// What was put to a person for this call, and what they said.
    #[doc(hidden)]
    pub fn cleared(&self) -> Option<&(Approval, Decision)> {
        self.cleared.as_deref()
    }

    /// The bytes of JSON that its result may have. A model that calls directly is shown less than a script may get.
    #[doc(hidden)]
    pub fn room(&self) -> usize {
        let limits = &self.execution.limits;
        (if self.is_direct() { limits.output.min(limits.call_result) } else { limits.call_result }) as usize
    }

    /// Whether a model made it as a direct call, and so reads the result itself.
    #[doc(hidden)]
    pub fn is_direct(&self) -> bool {
        self.execution.tool_call.is_some() && self.execution.stopwatch.is_none()
    }

    /// Has the agent's model read a text before its next request, unless its conversation holds that heading.
    #[doc(hidden)]
    pub fn guide(&self, heading: String, text: String) {
        if self.execution.tool_call.is_some() {
            lock(&self.work.guidance).insert(heading, text);
        }
    }

    /// The value of this type that all of the session's calls share. It is dropped with the session.
    #[doc(hidden)]
    pub fn shared<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let mut shared = lock(&self.work.shared);
        if let Some(found) = shared.iter().find_map(|value| value.clone().downcast().ok()) {
            return found;
        }
        let made = Arc::<T>::default();
        shared.push(made.clone());
        made
    }

    /// What its conversation has last seen of a file.
    #[doc(hidden)]
    pub async fn seen(&self, path: String) -> Result<Option<String>, Error> {
        let first = self.work.job.first;
        self.work.env.transact(move |tx| tx.file_seen(first, &path)).await
    }

    /// Queues that, ahead of whatever records the call's result.
    #[doc(hidden)]
    pub fn note_seen(&self, path: String, versions: String) {
        let first = self.work.job.first;
        self.work.env.submit(move |tx| tx.store_file_seen(first, &path, &versions));
    }

    /// Returns once that is on disk.
    #[doc(hidden)]
    pub async fn commit_seen(&self, path: String, versions: String) -> Result<(), Error> {
        let first = self.work.job.first;
        self.work.env.transact(move |tx| tx.store_file_seen(first, &path, &versions)).await
    }

    /// The agent's grant for the module that was called.
    #[doc(hidden)]
    pub fn granted(&self) -> Access {
        let catalog = self.catalog();
        catalog.lease.get(&self.operation).map_or(Access::None, |operation| catalog.access_to(&operation.module))
    }

    /// The folders that the agent must stay inside, relative to the workspace and widest first.
    #[doc(hidden)]
    pub fn folders(&self) -> &[std::path::PathBuf] {
        &self.work.profile.authority.grants.folders
    }

    /// The session's own workspace.
    #[doc(hidden)]
    pub fn leased(&self) -> Option<&Leased> {
        self.work.leased.get()
    }

    /// The fleet's agent that its caller is, or is a copy of.
    #[doc(hidden)]
    pub fn template(&self) -> &str {
        &self.work.profile.template.name
    }

    /// Tells the operator of something that its module has met.
    #[doc(hidden)]
    pub fn warn(&self, message: String) {
        let module = self.operation.split('.').next().unwrap_or_default().to_owned();
        tracing::warn!(module, message);
        self.work.env.submit(|tx| tx.log_about(None, rhizo_schemas::EventKind::ModuleWarning { module, message }));
    }

    /// Logs the end of what a command wrote.
    #[doc(hidden)]
    pub fn log_output(&self, command: &str, exit_code: i32, process: &dyn Process) {
        log_output(&self.work.env, (self.work.job.row.root, self.task()), command, exit_code, process);
    }

    /// Its session, and its key there.
    pub(crate) fn place(&self) -> (&Arc<Work>, &str) {
        (&self.work, &self.key)
    }

    pub(crate) fn catalog(&self) -> &Catalog {
        &self.execution.catalog
    }

    pub(super) fn approval_id(&self) -> ApprovalId {
        let digest = Digest::of(&[self.task().as_bytes(), self.key.as_bytes()]);
        ApprovalId::from_bytes(std::array::from_fn(|place| digest.as_bytes()[place]))
    }
}
