//! Scripts and scripted models in an embedded mesh.

use std::sync::{Arc, Mutex};

use rhizo::{
    Access, Agent, Error, EventKind, Fleet, Mesh, PassReport, WaitsFor,
    model::{Message, Model, ModelError, ModelRequest, ModelResponse, ToolCall, async_trait},
};
use serde_json::{Value, json};

/// A list that tools and hooks add to.
pub(crate) struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Log<T> {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    pub(crate) fn push(&self, entry: T) {
        self.0.lock().unwrap().push(entry);
    }

    pub(crate) fn all(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }

    pub(crate) async fn reaches(&self, length: usize) {
        while self.all().len() < length {
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        }
    }
}

impl<T> Clone for Log<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// The agent `a`, whose script is its task.
pub(crate) fn bare_evaluator() -> Agent {
    Agent::script("a", "return await (async () => {}).constructor(task.input)()")
}

/// The same with a write grant for the module `t`.
pub(crate) fn evaluator() -> Agent {
    bare_evaluator().grant("t", Access::Write)
}

pub(crate) async fn start(fleet: Fleet) -> Mesh {
    Mesh::builder(fleet).in_memory().start().await.unwrap()
}

/// A mesh whose state outlasts it. Dropping it is a crash.
pub(crate) async fn start_in(state: &tempfile::TempDir, fleet: Fleet) -> Mesh {
    Mesh::builder(fleet).state_dir(state.path()).start().await.unwrap()
}

/// Waits until so many open tasks wait for this.
pub(crate) async fn until_waiting(mesh: &Mesh, what: WaitsFor, count: usize) {
    let waiting = || mesh.records().activities().unwrap().iter().filter(|it| it.waits_for == what).count();
    let polling = async {
        while waiting() < count {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    };
    // The limit only keeps a broken build from hanging.
    tokio::time::timeout(std::time::Duration::from_secs(60), polling).await.unwrap();
}

pub(crate) async fn eval(mesh: &Mesh, source: &str) -> Result<Value, Error> {
    mesh.delegate("a", source).result().await
}

/// The report of the first pass.
pub(crate) async fn report(mesh: &Mesh) -> PassReport {
    let mut events = mesh.events();
    loop {
        if let EventKind::PassEnded(report) = events.next().await.unwrap().kind {
            return report;
        }
    }
}

/// Makes each turn's calls, and then answers "done".
#[derive(Clone)]
pub(crate) struct Scripted {
    turns: Vec<Vec<ToolCall>>,
    pub(crate) requests: Log<ModelRequest>,
}

pub(crate) fn execute(code: &str) -> ToolCall {
    ToolCall::new("execute", json!({ "code": code }))
}

impl Scripted {
    pub(crate) fn new(turns: impl IntoIterator<Item = Vec<ToolCall>>) -> Self {
        Self { turns: turns.into_iter().collect(), requests: Log::new() }
    }

    /// The agent `a`, with a write grant for the module `t`.
    pub(crate) fn agent(&self) -> Agent {
        Agent::model("a", self.clone()).grant("t", Access::Write)
    }

    /// The text of each result that it was given.
    pub(crate) fn texts(&self) -> Vec<String> {
        let messages = self.requests.all().pop().unwrap().messages.into_iter();
        messages
            .filter_map(|message| if let Message::Tool { text, .. } = message { Some(text) } else { None })
            .collect()
    }

    pub(crate) fn results(&self) -> Vec<Value> {
        self.texts().iter().map(|text| serde_json::from_str(text).unwrap()).collect()
    }
}

#[async_trait]
impl Model for Scripted {
    async fn respond(&self, request: &ModelRequest) -> Result<ModelResponse, ModelError> {
        self.requests.push(request.clone());
        let turn = request.messages.iter().filter(|message| matches!(message, Message::Assistant(_))).count();
        Ok(self.turns.get(turn).cloned().map_or_else(|| ModelResponse::text("done"), ModelResponse::calls))
    }
}
