//! A server's tools as a module's. A server that has died is started again by the next call.

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use rhizo_actors::{CallContext, Listing, Tool, ToolSource};
use rhizo_schemas::{
    Error, ErrorCode,
    fleet::{McpTable, Span},
    text::{clip, suggest},
};
use rmcp::{ServiceError, model::CallToolRequestParams};
use serde_json::{Map, Value};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use super::{
    Endpoint, Labels, McpServer,
    connection::{Changes, Connection},
    lists, result,
};

const RELIST_SECONDS: u64 = 60;
const MAX_NAME_BYTES: usize = 128;

/// So that one tool's declaration fits what `catalog.describe` gives by default.
const MAX_DESCRIPTION_BYTES: usize = 8 * 1024;

#[derive(Clone)]
pub(super) struct Source {
    server: Arc<McpServer>,
    changes: Changes,
    born: Instant,
    connection: Arc<Mutex<Option<Arc<Connection>>>>,
}

#[async_trait]
impl ToolSource for Source {
    fn version(&self) -> u64 {
        // A server at a URL can be replaced, or keep no session, without a word to its clients.
        let rounds =
            if let Endpoint::Url(_) = self.server.place { self.born.elapsed().as_secs() / RELIST_SECONDS } else { 0 };
        self.changes.count() + rounds
    }

    async fn list(&self) -> Result<Listing, String> {
        let listed = timeout(self.server.timeout, async { self.connect().await?.tools().await }).await;
        let listed = listed.map_err(|_| format!("it did not list its tools within {}", Span(self.server.timeout)))?;
        let listed = listed.map_err(|reason| self.discreet(reason))?;
        let mut listing = Listing::default();
        let mut names = BTreeSet::new();
        for tool in &listed {
            let name = tool["name"].as_str().unwrap_or_default();
            if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) || !names.insert(name)
            {
                listing
                    .warnings
                    .push(format!("its tool {:?} is left out: that name is unusable, or comes twice", clip(name, 80)));
            } else if self.server.labels.allow.as_ref().is_none_or(|allowed| lists(allowed, name)) {
                listing.tools.push(self.tool(name, tool));
            }
        }
        listing.warnings.truncate(10);
        if self.server.labels.confirm.iter().any(|name| name != McpTable::ALL && !names.contains(name.as_str())) {
            listing
                .warnings
                .push("since `confirm` may have missed the tool that it was meant for, all need a person".into());
            listing.tools = listing.tools.into_iter().map(Tool::confirm).collect();
        }
        listing.warnings.extend(self.server.labels.misspelt(&names));
        Ok(listing)
    }

    async fn close(&self) {
        if let Some(connection) = self.connection.lock().await.take().and_then(Arc::into_inner) {
            connection.close().await;
        }
    }
}

impl Labels {
    fn misspelt(&self, tools: &BTreeSet<&str>) -> Vec<String> {
        let allow = self.allow.as_deref().unwrap_or_default();
        let lists =
            [("allow", allow), ("read", &self.read), ("replay_safe", &self.replay_safe), ("confirm", &self.confirm)];
        let all = lists.into_iter().flat_map(|(key, names)| names.iter().map(move |name| (key, name.as_str())));
        all.filter(|(_, name)| *name != McpTable::ALL && !tools.contains(name))
            .map(|(key, name)| {
                format!("`{key}` names `{name}`, which it lacks; {}", suggest(name, tools.iter().copied()))
            })
            .collect()
    }
}

impl Source {
    pub(super) fn new(server: Arc<McpServer>) -> Self {
        Self { server, changes: Changes::default(), born: Instant::now(), connection: Arc::default() }
    }

    /// A URL may hold a key, so errors name only its origin.
    fn discreet(&self, text: String) -> String {
        let Endpoint::Url(url) = &self.server.place else { return text };
        let Ok(mut url) = reqwest::Url::parse(url) else { return text };
        let _ = (url.set_username(""), url.set_password(None));
        text.replace(url.as_str(), &url.origin().ascii_serialization())
    }

    async fn connect(&self) -> Result<Arc<Connection>, String> {
        let mut current = self.connection.lock().await;
        match current.take() {
            Some(alive) if alive.is_alive() => return Ok(current.insert(alive).clone()),
            Some(_) => self.changes.note(),
            None => {}
        }
        Ok(current.insert(Arc::new(Connection::open(&self.server, &self.changes).await?)).clone())
    }

    fn tool(&self, name: &str, listed: &Value) -> Tool {
        let labels = &self.server.labels;
        let hints = |hint: &str| labels.trust_hints && listed["annotations"][hint] == true;
        let replay_safe = lists(&labels.replay_safe, name) || hints("readOnlyHint") || hints("idempotentHint");
        let description = listed["description"].as_str().or(listed["title"].as_str()).unwrap_or_default();
        let source = self.clone();
        let called = name.to_owned();
        let run = move |call, input| source.clone().call(call, called.clone(), input, replay_safe);
        let mut tool = Tool::new(name, clip(description, MAX_DESCRIPTION_BYTES), run)
            .input_schema(listed["inputSchema"].clone())
            .timeout(self.server.timeout);
        if !listed["outputSchema"].is_null() {
            tool = tool.output_schema(listed["outputSchema"].clone());
        }
        if lists(&labels.read, name) || hints("readOnlyHint") {
            tool = tool.read_only();
        }
        if lists(&labels.confirm, name) {
            tool = tool.confirm();
        }
        if replay_safe { tool.replay_safe() } else { tool }
    }

    async fn call(
        self,
        call: CallContext,
        name: String,
        input: Map<String, Value>,
        replay_safe: bool,
    ) -> Result<Value, Error> {
        let id = &self.server.id;
        let cancelled = || Error::new(ErrorCode::Cancelled, "the call was cancelled");
        let connection = tokio::select! {
            connection = self.connect() => connection.map_err(|reason| Error::failed(format!("`{id}` is unavailable: {}", self.discreet(reason))).ran(false))?,
            () = call.cancelled() => return Err(cancelled().ran(false)),
        };
        // Dropping a request tells the server that it is cancelled.
        let answer = tokio::select! {
            answer = connection.service.call_tool(CallToolRequestParams::new(name).with_arguments(input)) => answer,
            () = call.cancelled() => return Err(cancelled()),
        };
        match answer {
            Ok(answer) => result::of(&call, answer).await,
            Err(error @ (ServiceError::TransportClosed | ServiceError::TransportSend(_))) if !replay_safe => {
                let operation = call.operation();
                let reason = self.discreet(connection.explain(&error));
                let message = format!(
                    "`{operation}` got no answer, so check whether it took effect before calling it again: {reason}"
                );
                Err(Error::new(ErrorCode::OutcomeUnknown, message))
            }
            Err(error) => {
                Err(Error::failed(format!("`{}`: {}", call.operation(), self.discreet(connection.explain(&error)))))
            }
        }
    }
}
