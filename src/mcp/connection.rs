//! One session with a server: starting it, listing its tools, and ending it.

use std::{
    ffi::OsString,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use reqwest::{
    Url,
    header::{HeaderName, HeaderValue},
};
use rmcp::{
    RoleClient, ServiceError,
    model::{ClientRequest, ListToolsRequest, PaginatedRequestParams, ProtocolVersion, SubscriptionFilter},
    service::{ClientCacheConfig, ClientInitializeError, ClientLifecycleMode, ClientServiceExt, RunningService},
    transport::{
        StreamableHttpClientTransport, Transport, async_rw::AsyncRwTransport,
        streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Endpoint, McpServer, bounded::Bounded, handler::Handler, refusal::Refusal, streams::repaired};
use crate::{
    net::{self, innermost},
    process::{self, Pipes, Tail, Tree},
};

/// Room for a few images in one result.
const MAX_MESSAGE_BYTES: usize = 32 << 20;
const MAX_TOOLS: usize = 50_000;

/// How long a server gets to end by itself once its input is closed.
const FAREWELL: Duration = Duration::from_millis(500);

pub(super) struct Connection {
    pub(super) service: RunningService<RoleClient, Handler>,
    tree: Option<Tree>,
    tail: Tail,
    is_stale: Arc<AtomicBool>,
}

/// Why a handshake failed, and whether the other kind might do.
struct Failed {
    reason: String,
    was_refused: bool,
}

impl From<String> for Failed {
    fn from(reason: String) -> Self {
        Self { reason, was_refused: false }
    }
}

impl Connection {
    /// Some programs exit at any greeting but `initialize`, so they get that first. A URL gets the newer one first.
    pub(super) async fn open(server: &McpServer, handler: &Handler) -> Result<Self, String> {
        let newer = ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::V_2026_07_28] };
        let connection = if matches!(server.place, Endpoint::Url(_)) {
            match timeout(server.timeout / 4, Self::greet(server, handler, newer)).await {
                Ok(Ok(connection)) => connection,
                _ => Self::greet(server, handler, ClientLifecycleMode::Initialize)
                    .await
                    .map_err(|failed| failed.reason)?,
            }
        } else {
            match Self::greet(server, handler, ClientLifecycleMode::Initialize).await {
                Err(Failed { reason, was_refused: true }) => {
                    Self::greet(server, handler, newer).await.map_err(|_| reason)?
                }
                greeted => greeted.map_err(|failed| failed.reason)?,
            }
        };
        connection.subscribe(handler.clone()).await;
        connection.service.set_response_cache_config(ClientCacheConfig::disabled()).await;
        Ok(connection)
    }

    async fn greet(server: &McpServer, handler: &Handler, mode: ClientLifecycleMode) -> Result<Self, Failed> {
        match &server.place {
            Endpoint::Command(argv) => Self::spawn(server, argv, handler.clone(), mode).await,
            Endpoint::Url(url) => Self::dial(server, url, handler.clone(), mode).await,
            #[cfg(feature = "cli")]
            Endpoint::Nowhere(reason) => Err(reason.clone().into()),
        }
    }

    async fn spawn(
        server: &McpServer,
        argv: &[OsString],
        handler: Handler,
        mode: ClientLifecycleMode,
    ) -> Result<Self, Failed> {
        server.check.as_ref().map_or(Ok(()), |check| check())?;
        let mut command = process::command(argv);
        command.envs(&server.env);
        server.cwd.iter().for_each(|folder| _ = command.current_dir(folder));
        let (mut tree, Pipes { stdin, stdout, stderr }) =
            Tree::spawn(command, Vec::new()).map_err(|error| format!("its program cannot be started: {error}"))?;
        let tail = Tail::default();
        let following = tokio::spawn(tail.clone().follow(server.id.clone(), stderr));
        let transport = AsyncRwTransport::new_client(repaired(stdout), stdin).with_max_line_length(MAX_MESSAGE_BYTES);
        match handler.serve_with_lifecycle(Bounded::new(transport), mode).await {
            Ok(service) => Ok(Self { service, tree: Some(tree), tail, is_stale: Arc::default() }),
            Err(ClientInitializeError::JsonRpcError(error)) => {
                Err(Failed { reason: error.message.into(), was_refused: true })
            }
            Err(error) => {
                let ended = timeout(FAREWELL, async { (following.await, tree.wait().await).1.ok()?.code() }).await;
                let reason = match (&error, ended) {
                    (
                        ClientInitializeError::ConnectionClosed(_) | ClientInitializeError::TransportError { .. },
                        Ok(Some(code)),
                    ) => {
                        format!("its program exited with status {code}")
                    }
                    _ => innermost(&error),
                };
                Err(format!("{reason}{}", tail.quoted()).into())
            }
        }
    }

    async fn dial(server: &McpServer, url: &str, handler: Handler, mode: ClientLifecycleMode) -> Result<Self, Failed> {
        let parsed = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let client = net::build(net::client(&parsed.ok_or_else(|| "its URL is not an http or https URL".to_owned())?))?;
        let header = |(name, value): (&String, &String)| {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            header.ok_or_else(|| format!("its header {name:?} cannot be sent as it is"))
        };
        let headers = server.headers.iter().map(header).collect::<Result<_, _>>()?;
        let mut config = StreamableHttpClientTransportConfig::with_uri(url).custom_headers(headers);
        config.max_sse_event_size = MAX_MESSAGE_BYTES;
        config.max_json_response_size = MAX_MESSAGE_BYTES;
        #[cfg(feature = "cli")]
        if let Some(login) = &server.login
            && !server.headers.contains_key("authorization")
            && let Some(manager) = login.restore().await?
        {
            let client = rmcp::transport::auth::AuthClient::new(client, manager);
            return Self::serve(server, StreamableHttpClientTransport::with_client(client, config), handler, mode)
                .await;
        }
        Self::serve(server, StreamableHttpClientTransport::with_client(client, config), handler, mode).await
    }

    async fn serve(
        server: &McpServer,
        transport: impl Transport<RoleClient> + 'static,
        handler: Handler,
        mode: ClientLifecycleMode,
    ) -> Result<Self, Failed> {
        let transport = Bounded::new(transport);
        let is_stale = transport.is_stale.clone();
        match handler.serve_with_lifecycle(transport, mode).await {
            Ok(service) => Ok(Self { service, tree: None, tail: Tail::default(), is_stale }),
            Err(ClientInitializeError::TransportError { error, .. }) => {
                match Refusal::of_transport(error.error.as_ref()) {
                    Some(Refusal::Unauthorised(challenge)) => Err(server.unauthorised(&challenge).into()),
                    _ => Err(innermost(&error).into()),
                }
            }
            Err(error) => {
                Err(error.auth_challenge().map_or_else(|| innermost(&error), |it| server.unauthorised(it)).into())
            }
        }
    }

    /// Why the server has turned a request away, if it has.
    pub(super) fn refusal(&self, error: &ServiceError) -> Option<Refusal> {
        if self.is_stale.load(Ordering::Relaxed) { Some(Refusal::StaleSession) } else { Refusal::of(error) }
    }

    /// What the server says of itself: its `capabilities` and `instructions`.
    pub(super) fn info(&self) -> Value {
        json!(
            self.service
                .peer_info()
                .map(|info| json!({ "capabilities": info.capabilities, "instructions": info.instructions }))
        )
    }

    /// A server without `initialize` tells of changes only to those who ask.
    async fn subscribe(&self, handler: Handler) {
        let tells = self.service.peer_info().is_some_and(|info| {
            info.protocol_version >= ProtocolVersion::V_2026_07_28
                && json!(info.capabilities)["tools"]["listChanged"] == true
        });
        if tells
            && let Ok(mut news) = self.service.listen(SubscriptionFilter::builder().tools_list_changed().build()).await
        {
            tokio::spawn(async move {
                while let Ok(Some(_)) = news.next().await {
                    handler.note_change();
                }
                handler.note_change();
            });
        }
    }

    pub(super) fn is_alive(&self) -> bool {
        !self.service.is_transport_closed() && !self.service.is_closed()
    }

    pub(super) fn explain(&self, error: &ServiceError) -> String {
        match error {
            ServiceError::McpError(error) => format!("the server answered: {}", error.message),
            ServiceError::TransportClosed => format!("the server stopped{}", self.tail.quoted()),
            other => format!("{}{}", innermost(other), self.tail.quoted()),
        }
    }

    /// The tools of all pages, as JSON.
    pub(super) async fn tools(&self, server: &McpServer) -> Result<Vec<Value>, String> {
        let mut tools = Vec::new();
        let mut cursor = None;
        loop {
            let mut page = self.page(cursor.clone()).await.map_err(|error| match self.refusal(&error) {
                Some(Refusal::Unauthorised(challenge)) => server.unauthorised(&challenge),
                _ => self.explain(&error),
            })?;
            let Value::Array(listed) = page["tools"].take() else {
                return Err("its list of tools cannot be read".into());
            };
            tools.extend(listed);
            match page["nextCursor"].as_str().filter(|next| !next.is_empty()) {
                _ if tools.len() > MAX_TOOLS => return Err(format!("it lists more than {MAX_TOOLS} tools")),
                Some(next) if cursor.as_deref() == Some(next) => {
                    return Err("its list of tools repeats a page without end".into());
                }
                Some(next) => cursor = Some(next.into()),
                None => return Ok(tools),
            }
        }
    }

    async fn page(&self, cursor: Option<String>) -> Result<Value, ServiceError> {
        let params = PaginatedRequestParams::default().with_cursor(cursor);
        match self.service.list_tools(Some(params.clone())).await {
            // One malformed tool must not cost the others.
            Err(ServiceError::ResponseDecode { .. }) => {
                let raw =
                    self.service.send_request(ClientRequest::ListToolsRequest(ListToolsRequest::with_param(params)));
                raw.await.map(|page| Some(json!(page)).filter(Value::is_object).unwrap_or_default())
            }
            page => page.map(|page| json!(page)),
        }
    }

    pub(super) async fn close(mut self) {
        let _ = self.service.close_with_timeout(FAREWELL).await;
        if let Some(tree) = &mut self.tree
            && timeout(FAREWELL, tree.wait()).await.is_err()
        {
            tree.stop().await;
        }
    }
}
