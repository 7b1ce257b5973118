//! The fleet as an MCP server, for the operator's own client or for an outside agent.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use rhizo_schemas::{Error, ErrorCode, Options, TaskId, TaskOptions, TaskReport, fleet::Dollars};
use rmcp::{
    ErrorData, RoleServer, ServerHandler, ServiceExt,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
        PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
    },
    service::RequestContext,
};
use schemars::JsonSchema;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};

/// Most clients give up on a call after a minute.
const USUAL_WAIT_MS: u64 = 50_000;

/// Whom the server acts as.
#[async_trait]
pub(crate) trait Caller: Send + Sync + 'static {
    async fn delegate(&self, task: Delegate) -> Result<TaskId, Error>;

    async fn wait(&self, task: TaskId) -> Result<TaskReport, Error>;

    async fn members(&self) -> Result<Value, Error>;

    /// What a model is to be shown of the pass, and whether it failed.
    async fn execute(&self, code: String) -> Result<(String, bool), Error>;
}

#[derive(Clone, Deserialize, serde::Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Delegate {
    /// The agent's name
    pub(crate) to: String,
    /// What it should do: text, or any JSON
    pub(crate) input: Value,
    /// A JSON Schema that the result must fit
    pub(crate) schema: Option<serde_json::Map<String, Value>>,
    /// An earlier task for this agent, whose conversation it goes on with
    #[serde(rename = "continue")]
    pub(crate) continues: Option<TaskId>,
    /// A task whose worktree it is to work in
    pub(crate) workspace: Option<TaskId>,
    /// The most that it may spend
    #[schemars(range(min = 0))]
    pub(crate) budget_usd: Option<f64>,
    /// The task's deadline
    pub(crate) timeout_ms: Option<u64>,
    /// How long this call waits. Default 50000
    wait_ms: Option<u64>,
}

impl Delegate {
    pub(crate) fn options(&self) -> TaskOptions {
        let mail = Options {
            schema: self.schema.clone().map(Value::Object),
            continues: self.continues,
            workspace: self.workspace,
            nano_usd: self.budget_usd.map(|dollars| Dollars(dollars).nano()),
            ..Options::default()
        };
        TaskOptions { timeout: self.timeout_ms.map(Duration::from_millis), mail, ..TaskOptions::default() }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Wait {
    task: TaskId,
    /// How long this call waits. Default 50000
    wait_ms: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Execute {
    /// The body of an async function
    code: String,
}

struct Server(Arc<dyn Caller>);

/// Serves one client until it leaves.
pub(crate) async fn serve(
    caller: Arc<dyn Caller>,
    streams: (impl AsyncRead + Send + Unpin + 'static, impl AsyncWrite + Send + Unpin + 'static),
) {
    if let Ok(service) = Server(caller).serve(streams).await {
        let _ = service.waiting().await;
    }
}

impl Server {
    async fn call(&self, name: &str, input: Value) -> Result<CallToolResult, Error> {
        fn read<T: DeserializeOwned>(input: Value) -> Result<T, Error> {
            serde_json::from_value(input).map_err(|error| Error::new(ErrorCode::InvalidInput, error))
        }

        let (task, wait_ms) = match name {
            "delegate" => {
                let asked: Delegate = read(input)?;
                (self.0.delegate(asked.clone()).await?, asked.wait_ms)
            }
            "wait" => read(input).map(|Wait { task, wait_ms }| (task, wait_ms))?,
            "members" => return Ok(CallToolResult::structured(json!({ "members": self.0.members().await? }))),
            "execute" => {
                let (text, failed) = self.0.execute(read::<Execute>(input)?.code).await?;
                return Ok((if failed { CallToolResult::error } else { CallToolResult::success })(vec![
                    ContentBlock::text(text),
                ]));
            }
            _ => {
                return Err(Error::new(
                    ErrorCode::UnknownOperation,
                    "the tools are delegate, wait, members and execute",
                ));
            }
        };
        Ok(
            match tokio::time::timeout(Duration::from_millis(wait_ms.unwrap_or(USUAL_WAIT_MS)), self.0.wait(task)).await
            {
                Ok(report) => {
                    let report = report?;
                    (if report.error.is_some() { CallToolResult::structured_error } else { CallToolResult::structured })(
                        json!(report),
                    )
                }
                Err(_) => CallToolResult::structured(
                    json!({ "task": task, "outcome": "open", "next": "call `wait` with this task" }),
                ),
            },
        )
    }
}

fn tool(name: &'static str, description: &'static str, schema: impl Into<Value>) -> Tool {
    let mut schema = schema.into().as_object().cloned().unwrap_or_default();
    schema.retain(|key, _| !["$schema", "title"].contains(&key.as_str()));
    Tool::new(name, description, schema)
}

/// Lets a client call a tool without asking its user.
fn read_only() -> ToolAnnotations {
    ToolAnnotations::new().read_only(true).open_world(false)
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("rhizo", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        fn schema<T: JsonSchema>() -> schemars::Schema {
            let inline =
                schemars::generate::SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
            inline.into_generator().into_root_schema_for::<T>()
        }

        Ok(ListToolsResult::with_all_items(vec![
            tool(
                "delegate",
                "Give an agent of the fleet a task, and wait for its result. If the outcome is `open`, call `wait`.",
                schema::<Delegate>(),
            ),
            tool("wait", "Wait for a task that is still open.", schema::<Wait>()).annotate(read_only()),
            tool("members", "List the agents that you can delegate to.", json!({ "type": "object", "properties": {} }))
                .annotate(read_only()),
            tool(
                "execute",
                "Run JavaScript that calls the fleet's operations, and `return` a JSON value. To find them, return \
                 `await catalog.search({query})`, then `await catalog.describe({paths})` for their types.",
                schema::<Execute>(),
            ),
        ]))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let calling = self.call(&request.name, request.arguments.unwrap_or_default().into());
        let called = context
            .ct
            .run_until_cancelled(calling)
            .await
            .unwrap_or_else(|| Err(Error::new(ErrorCode::Cancelled, "the call was cancelled")));
        Ok(called.unwrap_or_else(|error| CallToolResult::structured_error(json!({ "error": error }))).into())
    }
}
