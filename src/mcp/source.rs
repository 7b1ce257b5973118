//! A server's tools as a module's. A server that has died is started again by the next call.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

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
    time::{Instant, sleep, timeout},
};

use super::{
    Endpoint, Labels, McpServer, connection::Connection, handler::Handler, lists, refusal::Refusal, resources, result,
};

const RELIST_SECONDS: u64 = 60;
const MAX_NAME_BYTES: usize = 128;

/// So that one tool's declaration fits what `catalog.describe` gives by default.
const MAX_DESCRIPTION_BYTES: usize = 8 * 1024;

#[derive(Clone)]
pub(super) struct Source {
    server: Arc<McpServer>,
    handler: Handler,
    born: Instant,
    connection: Arc<Mutex<Option<Arc<Connection>>>>,
}

#[async_trait]
impl ToolSource for Source {
    fn version(&self) -> u64 {
        // A server at a URL can be replaced, or keep no session, without a word to its clients.
        let rounds =
            if let Endpoint::Url(_) = self.server.place { self.born.elapsed().as_secs() / RELIST_SECONDS } else { 0 };
        self.handler.changes() + rounds
    }

    async fn list(&self) -> Result<Listing, String> {
        let listed = timeout(self.server.timeout, self.describe()).await;
        let listed = listed.map_err(|_| format!("it did not list its tools within {}", Span(self.server.timeout)))?;
        let (info, listed) = listed.map_err(|reason| self.discreet(reason))?;
        let mut listing =
            Listing { instructions: info["instructions"].as_str().unwrap_or_default().into(), ..Listing::default() };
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
        if info["capabilities"]["resources"].is_object() {
            for (name, tool) in resources::tools(self) {
                if names.insert(name) && self.server.labels.allow.as_ref().is_none_or(|allowed| lists(allowed, name)) {
                    let tool = tool.self_timed().read_only().replay_safe();
                    listing.tools.push(if lists(&self.server.labels.confirm, name) { tool.confirm() } else { tool });
                }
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
        Self { handler: Handler::new(&server.id), server, born: Instant::now(), connection: Arc::default() }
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
            Some(_) => self.handler.note_change(),
            None => {}
        }
        Ok(current.insert(Arc::new(Connection::open(&self.server, &self.handler).await?)).clone())
    }

    /// Has the next request make a new connection, which reads the login again.
    async fn forget(&self, connection: &Arc<Connection>) {
        if self.connection.lock().await.take_if(|current| Arc::ptr_eq(current, connection)).is_some() {
            self.handler.note_change();
        }
    }

    /// What the server says of itself, and its tools.
    async fn describe(&self) -> Result<(Value, Vec<Value>), String> {
        let connection = self.connect().await?;
        let info = connection.info();
        if info["capabilities"]["tools"].is_null() && info["capabilities"]["resources"].is_object() {
            return Ok((info, Vec::new()));
        }
        let tools = connection.tools(&self.server).await;
        if tools.is_err() && matches!(self.server.place, Endpoint::Url(_)) {
            self.forget(&connection).await;
        }
        Ok((info, tools?))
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
            .output_schema(result::schema(&listed["outputSchema"]))
            .self_timed();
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
        let params = CallToolRequestParams::new(name).with_arguments(input);
        let calling = self.request(&call, replay_safe, |connection| {
            let params = params.clone();
            async move { connection.service.call_tool(params).await }
        });
        result::of(&call, calling.await?).await
    }

    /// Makes a call's request, within the server's timeout. Dropping a request tells the server that it is cancelled.
    pub(super) async fn request<T, F>(
        &self,
        call: &CallContext,
        replay_safe: bool,
        send: impl Fn(Arc<Connection>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, ServiceError>>,
    {
        let _calling = self.handler.calling(call);
        let id = &self.server.id;
        let unavailable =
            |reason| Error::failed(format!("`{id}` is unavailable: {}", self.discreet(reason))).ran(false);
        let mut overdue = std::pin::pin!(self.overdue(call));
        let mut may_retry = true;
        loop {
            let connection = tokio::select! {
                connection = self.connect() => connection.map_err(unavailable)?,
                error = &mut overdue => return Err(error.ran(false)),
            };
            let error = tokio::select! {
                answer = send(connection.clone()) => match answer {
                    Ok(answer) => return Ok(answer),
                    Err(error) => error,
                },
                error = &mut overdue => return Err(error.ran(true)),
            };
            match connection.refusal(&error) {
                None => return Err(self.failure(call, &connection, &error, replay_safe)),
                Some(Refusal::Other(reason)) => return Err(unavailable(reason)),
                Some(Refusal::Unauthorised(challenge)) => {
                    self.forget(&connection).await;
                    let reason = self.server.unauthorised(&challenge);
                    call.warn(reason.clone());
                    return Err(unavailable(reason));
                }
                Some(Refusal::StaleSession) if may_retry => self.forget(&connection).await,
                Some(Refusal::StaleSession) => return Err(unavailable(connection.explain(&error))),
            }
            may_retry = false;
        }
    }

    /// Resolves once a call is cancelled or out of time. Time in which the server waits for a person does not count.
    async fn overdue(&self, call: &CallContext) -> Error {
        const STEP: Duration = Duration::from_millis(250);
        let counting = async {
            let mut left = self.server.timeout;
            while !left.is_zero() {
                sleep(left.min(STEP)).await;
                if !self.handler.is_asking() {
                    left = left.saturating_sub(STEP);
                }
            }
        };
        tokio::select! {
            () = call.cancelled() => Error::new(ErrorCode::Cancelled, "the call was cancelled"),
            () = counting => Error::failed(format!("`{}` did not answer within its {}", call.operation(), Span(self.server.timeout))),
        }
    }

    fn failure(&self, call: &CallContext, connection: &Connection, error: &ServiceError, replay_safe: bool) -> Error {
        let operation = call.operation();
        let reason = self.discreet(connection.explain(error));
        if !replay_safe && matches!(error, ServiceError::TransportClosed | ServiceError::TransportSend(_)) {
            let message = format!(
                "`{operation}` got no answer, so check whether it took effect before calling it again: {reason}"
            );
            return Error::new(ErrorCode::OutcomeUnknown, message);
        }
        Error::failed(format!("`{operation}`: {reason}"))
    }
}
