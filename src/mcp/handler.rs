//! What a server sends by itself: news of its tools, and questions for a person.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicU64, AtomicUsize, Ordering},
};

use rhizo_actors::CallContext;
use rmcp::{
    ClientHandler, ErrorData, RoleClient,
    model::{ClientConfig, ElicitRequestParams, ElicitResult, ElicitationAction, Implementation},
    service::{NotificationContext, RequestContext},
};
use serde_json::json;

use super::elicitation;
use crate::system::lock;

/// Shared by a server's connections, and by the calls that use them.
#[derive(Clone)]
pub(super) struct Handler(Arc<Shared>);

struct Shared {
    server: String,
    /// How often the server's tools may have changed.
    changes: AtomicU64,
    calls: Mutex<Vec<Arc<CallContext>>>,
    open_questions: AtomicUsize,
}

/// Lets a server's questions be asked for a call, until it is dropped.
pub(super) struct Calling {
    handler: Handler,
    call: Arc<CallContext>,
}

/// Counts a question as open, until it is dropped.
struct Asking<'a>(&'a Shared);

impl Handler {
    pub(super) fn new(server: &str) -> Self {
        Self(Arc::new(Shared {
            server: server.into(),
            changes: 0.into(),
            calls: Mutex::default(),
            open_questions: 0.into(),
        }))
    }

    pub(super) fn changes(&self) -> u64 {
        self.0.changes.load(Ordering::Relaxed)
    }

    pub(super) fn note_change(&self) {
        self.0.changes.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn calling(&self, call: &CallContext) -> Calling {
        let call = Arc::new(call.clone());
        lock(&self.0.calls).push(call.clone());
        Calling { handler: self.clone(), call }
    }

    /// Whether the server is waiting for a person.
    pub(super) fn is_asking(&self) -> bool {
        self.0.open_questions.load(Ordering::Relaxed) > 0
    }
}

impl Drop for Calling {
    fn drop(&mut self) {
        lock(&self.handler.0.calls).retain(|call| !Arc::ptr_eq(call, &self.call));
    }
}

impl Drop for Asking<'_> {
    fn drop(&mut self) {
        self.0.open_questions.fetch_sub(1, Ordering::Relaxed);
    }
}

impl ClientHandler for Handler {
    fn get_info(&self) -> ClientConfig {
        let mut info = ClientConfig::default();
        info.client_info = Implementation::new("rhizo", env!("CARGO_PKG_VERSION"));
        info.capabilities.elicitation = serde_json::from_value(json!({ "form": {} })).ok();
        info
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.note_change();
    }

    /// The protocol does not say which call a question is for, so it is asked for the latest.
    async fn create_elicitation(
        &self,
        request: ElicitRequestParams,
        _: RequestContext<RoleClient>,
    ) -> Result<ElicitResult, ErrorData> {
        let latest = lock(&self.0.calls).last().cloned();
        let Some(call) = latest else { return Ok(ElicitResult::new(ElicitationAction::Decline)) };
        self.0.open_questions.fetch_add(1, Ordering::Relaxed);
        let _asking = Asking(&self.0);
        Ok(elicitation::ask(&call, &self.0.server, &json!(request)).await)
    }
}
