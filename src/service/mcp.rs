//! The project's fleet as an MCP server on standard input and output.

use std::{path::Path, sync::Arc};

use async_trait::async_trait;
use rhizo_ledger::commands::Presence;
use rhizo_schemas::{Error, TaskId, TaskReport};
use serde_json::{Value, json};
use tokio::io;

use super::{Connection, Interrupts};
use crate::{
    Project,
    control::{NewTask, Request, Role, Started, Work},
    disk::unusable,
    mcp::serve::{self, Caller, Delegate},
    project::LoadOptions,
    socket,
};

struct Operator {
    project: Project,
    options: LoadOptions,
    presence: Option<Presence>,
    connection: tokio::sync::Mutex<Arc<Connection>>,
}

impl Operator {
    /// The server may outlast the process that it had joined.
    async fn connection(&self) -> Result<Arc<Connection>, Error> {
        let mut connection = self.connection.lock().await;
        if connection.other_process().is_some() && connection.ask::<Value>(Request::Hello).await.is_err() {
            *connection = Arc::new(Connection::open(&self.project, &self.options, Role::Run).await?);
        }
        Ok(connection.clone())
    }

    async fn start(&self, mut work: Work) -> Result<TaskId, Error> {
        if let Work::Task(request) = &mut work {
            request.options.never_asks = matches!(self.presence, Some(Presence::NeverAsk));
        }
        let connection = self.connection().await?;
        let task = connection.ask::<Started>(Request::Start(work)).await?.task();
        let usual = if connection.is_service() { Presence::There } else { Presence::Away };
        connection.ask::<()>(Request::Attend(task, self.presence.unwrap_or(usual))).await?;
        Ok(task)
    }
}

#[async_trait]
impl Caller for Operator {
    async fn delegate(&self, task: Delegate) -> Result<TaskId, Error> {
        let options = task.options();
        self.start(NewTask { to: Some(task.to), input: task.input, options }.into()).await
    }

    async fn wait(&self, task: TaskId) -> Result<TaskReport, Error> {
        self.start(Work::Resume(task)).await?;
        self.connection().await?.ask(Request::Outcome(task)).await
    }

    async fn members(&self) -> Result<Value, Error> {
        self.connection().await?.ask(Request::Members).await
    }

    async fn execute(&self, code: String) -> Result<(String, bool), Error> {
        let task = self.start(NewTask::exec(self.options.agent.clone(), code).into()).await?;
        let report = self.wait(task).await?;
        let shown = report.error.as_ref().map_or(json!({ "result": report.result }), |error| json!({ "error": error }));
        Ok((shown.to_string(), report.error.is_some()))
    }
}

/// Serves until the client leaves. Without `presence`, a person is asked only if the service is running.
pub(crate) async fn serve_mcp(
    project: &Project,
    options: LoadOptions,
    presence: Option<Presence>,
) -> Result<(), Error> {
    let connection = Arc::new(Connection::open(project, &options, Role::Run).await?).into();
    let operator = Arc::new(Operator { project: project.clone(), options, presence, connection });
    serve::serve(operator.clone(), (io::stdin(), io::stdout())).await;
    operator.connection.lock().await.finish(&mut Interrupts::listen()?).await
}

/// Joins an outside agent's MCP client to the server that its session holds.
pub(crate) async fn relay_mcp(path: &Path) -> Result<(), Error> {
    let (mut from, mut to) = socket::connect(path).await.map_err(|error| unusable(path, error))?.into_split();
    let mut stdin = io::stdin();
    let mut stdout = io::stdout();
    tokio::select! {
        _ = io::copy(&mut stdin, &mut to) => {}
        _ = io::copy(&mut from, &mut stdout) => {}
    }
    Ok(())
}
