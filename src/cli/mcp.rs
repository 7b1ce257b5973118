//! `rhizo mcp serve`, on standard input and output.

use std::{path::Path, sync::Arc};

use async_trait::async_trait;
use rhizo_actors::Node;
use rhizo_schemas::{Error, TaskId, TaskReport};
use serde_json::{Value, json};
use tokio::io;

use super::{
    args::{Approvals, Bounds, Serve},
    control, follow,
    output::{self, Status},
    project::Project,
    run,
};
use crate::{
    mcp::serve::{self, Caller, Delegate},
    socket,
    state::unusable,
};

struct Operator {
    node: Node,
    /// Whose tools `execute` has.
    agent: Option<String>,
}

#[async_trait]
impl Caller for Operator {
    async fn delegate(&self, task: Delegate) -> Result<TaskId, Error> {
        task.clone().start(self.node.delegate(task.to, task.input)).await
    }

    async fn wait(&self, task: TaskId) -> Result<TaskReport, Error> {
        self.node.resume(task).await?;
        self.node.task(task).wait().await
    }

    async fn members(&self) -> Result<Value, Error> {
        Ok(json!(self.node.members().await?))
    }

    async fn execute(&self, code: String) -> Result<(String, bool), Error> {
        let report = self.node.exec(self.agent.as_deref(), &code).start().await?.wait().await?;
        let shown = report.error.as_ref().map_or(json!({ "result": report.result }), |error| json!({ "error": error }));
        Ok((shown.to_string(), report.error.is_some()))
    }
}

pub(super) fn serve(project: &Project, Serve { agent, attendance, authority, .. }: Serve) -> Result<Status, Error> {
    let settings = project.settings(authority.no_project_config, run::overrides(&Bounds::default(), &authority)?)?;
    settings.check_keys()?;
    let mut builder = run::prepare(project, &settings, &authority, agent.as_deref())?;
    if attendance.approvals == Some(Approvals::Ask) {
        builder.approver = Some(Arc::new(|_| Box::pin(std::future::pending())));
    }
    follow::block_on(async {
        let mesh = builder.state_dir(&project.state).start().await?;
        let listening = control::listen(&mesh, &project.state).inspect_err(|error| output::warn(&error.message));
        serve::serve(Arc::new(Operator { node: mesh.parts().0.clone(), agent }), (io::stdin(), io::stdout())).await;
        drop(listening);
        mesh.shutdown().await.map(|()| Status::Completed)
    })
}

/// Joins an outside agent's MCP client to the server that its session holds.
pub(super) fn relay(path: &Path) -> Result<Status, Error> {
    follow::block_on(async {
        let (mut from, mut to) = socket::connect(path).await.map_err(|error| unusable(path, error))?.into_split();
        let (mut stdin, mut stdout) = (io::stdin(), io::stdout());
        tokio::select! {
            _ = io::copy(&mut stdin, &mut to) => {}
            _ = io::copy(&mut from, &mut stdout) => {}
        }
        Ok(Status::Completed)
    })
}
