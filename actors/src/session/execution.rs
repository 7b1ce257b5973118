//! What the calls of one pass share. A direct call is an execution of its own.

use std::{
    any::Any,
    sync::{Arc, Mutex, OnceLock},
};

use async_trait::async_trait;
use rhizo_ledger::{
    Job, Unsynced,
    commands::{Recall, Remember, StoreImage},
};
use rhizo_schemas::{
    Error, Image,
    fleet::{Access, PassLimits},
};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{Session, Stopwatch, extension_hooks, processes};
use crate::{
    catalog::Catalog,
    handles::{CallContext, CallHost, Starting, TypeMap},
    live::RunningCall,
    ports::{Leased, Process},
    sync::lock,
};

pub(crate) struct Execution {
    pub(crate) session: Arc<Session>,
    /// Names the execution within its task.
    pub(crate) key: String,
    pub(crate) catalog: Catalog,
    pub(crate) limits: PassLimits,
    pub(crate) cancelled: CancellationToken,
    /// The id of the model's call that the execution serves.
    pub(crate) tool_call: Option<String>,
    /// A pass's source. After a restart that is the one in its journal.
    pub(crate) code: OnceLock<String>,
    /// A pass's time. A direct call has none.
    pub(crate) stopwatch: Option<Arc<Stopwatch>>,
}

impl Execution {
    pub(crate) fn new(session: &Arc<Session>, key: String, catalog: Catalog, tool_call: Option<String>) -> Self {
        Self {
            session: session.clone(),
            key,
            catalog,
            limits: session.limits(),
            cancelled: session.cancelled.child_token(),
            tool_call,
            code: OnceLock::new(),
            stopwatch: None,
        }
    }

    /// The execution that a call is part of, for the modules that act on the runtime itself.
    pub(crate) fn of(call: &CallContext) -> &Self {
        let host: &dyn Any = call.host.as_ref();
        host.downcast_ref().expect("only an execution hosts calls")
    }

    fn memory(&self, key: String, value: String) -> Remember {
        Remember { conversation: self.session.job.first, key, value }
    }
}

#[async_trait]
impl CallHost for Execution {
    fn job(&self) -> &Job {
        &self.session.job
    }

    fn agent(&self) -> &str {
        self.session.profile.name.as_str()
    }

    fn template(&self) -> &str {
        &self.session.profile.template.name
    }

    fn workspace(&self) -> Option<&Leased> {
        self.session.leased.get()
    }

    fn fleet_state(&self) -> &TypeMap {
        &self.session.first_fleet.state
    }

    fn session_state(&self) -> &Mutex<TypeMap> {
        &self.session.tool_state
    }

    fn key(&self) -> &str {
        &self.key
    }

    fn tool_call(&self) -> Option<&str> {
        self.tool_call.as_deref()
    }

    fn code(&self) -> Option<&str> {
        self.code.get().map(String::as_str)
    }

    fn is_direct(&self) -> bool {
        self.tool_call.is_some() && self.stopwatch.is_none()
    }

    fn max_result_bytes(&self) -> usize {
        let PassLimits { output, call_result, .. } = self.limits;
        (if self.is_direct() { output.min(call_result) } else { call_result }) as usize
    }

    fn grant_for(&self, operation: &str) -> Access {
        self.catalog.snapshot.get(operation).map_or(Access::None, |found| self.catalog.access_to(&found.module))
    }

    fn takes_images(&self) -> bool {
        self.session.profile.template.takes_images()
    }

    async fn store_image(&self, origin: String, image: Image, most: u32) -> Result<Option<u32>, Error> {
        let task = self.session.job.task();
        self.session.env.commit(StoreImage { task, execution: self.key.clone(), origin, image, most }).await
    }

    fn guide(&self, heading: String, text: String) {
        if self.tool_call.is_some() {
            lock(&self.session.guidance).insert(heading, text);
        }
    }

    async fn recall(&self, key: String) -> Result<Option<String>, Error> {
        self.session.env.query(Recall { conversation: self.session.job.first, key }).await
    }

    fn remember(&self, key: String, value: String) {
        self.session.env.submit(Unsynced(self.memory(key, value)));
    }

    async fn remember_now(&self, key: String, value: String) -> Result<(), Error> {
        self.session.env.commit(self.memory(key, value)).await
    }

    fn warn(&self, module: &str, message: String) {
        self.session.env.warn(module, message);
    }

    async fn ask(&self, key: String, question: &str, cancelled: CancellationToken) -> Result<String, Error> {
        super::pipeline::ask(&self.session, key, question, cancelled).await
    }

    fn log_output(&self, call: Option<&RunningCall>, command: &str, exit_code: Option<i32>, process: &dyn Process) {
        self.session.log(processes::output_event(&self.session.env, call, command, exit_code, process));
    }

    async fn adopt(&self, handle: String, call: Option<Arc<RunningCall>>, start: Starting<'_>) -> Result<(), Error> {
        processes::adopt(&self.session, handle, call, start).await
    }

    async fn run_extension_tool(&self, key: &str, extension: &str, tool: &str, input: Value) -> Result<Value, Error> {
        extension_hooks::run_tool(&self.session, key, extension, tool, input).await
    }
}
