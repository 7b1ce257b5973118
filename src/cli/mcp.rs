//! `rhizo mcp serve`, on standard input and output.

use std::{path::Path, sync::Arc, time::Duration};

use async_trait::async_trait;
use rhizo_schemas::{Error, TaskId, TaskReport};
use serde_json::{Value, json};
use tokio::io;

use super::{
    args::{Approvals, Serve},
    follow,
    output::Status,
    project::Project,
    runtime::{Interrupts, block_on},
    service::{Order, Owner, Request, Role, Started, Wishes, Work},
};
use crate::{
    disk::unusable,
    mcp::serve::{self, Caller, Delegate},
    socket,
};

struct Operator {
    project: Project,
    wishes: Wishes,
    approvals: Option<Approvals>,
    owner: tokio::sync::Mutex<Arc<Owner>>,
}

impl Operator {
    /// It may outlast the process that it had joined.
    async fn owner(&self) -> Result<Arc<Owner>, Error> {
        let mut owner = self.owner.lock().await;
        if matches!(**owner, Owner::There(_)) && owner.ask::<Value>(Request::Hello).await.is_err() {
            *owner = Arc::new(Owner::reach(&self.project, &self.wishes, Role::Run).await?);
        }
        Ok(owner.clone())
    }

    async fn start(&self, mut work: Work) -> Result<TaskId, Error> {
        if let Work::Task(order) = &mut work {
            order.never_asks = self.approvals == Some(Approvals::Deny);
        }
        let owner = self.owner().await?;
        let task = owner.ask::<Started>(Request::Start(work)).await?.task();
        let presence = super::attend::presence(self.approvals, owner.is_service());
        owner.ask(Request::Attend(task, presence)).await.map(|()| task)
    }
}

#[async_trait]
impl Caller for Operator {
    async fn delegate(&self, task: Delegate) -> Result<TaskId, Error> {
        let Delegate { to, input, schema, continues, workspace, budget_usd, timeout_ms, .. } = task;
        let (schema, timeout) = (schema.map(Value::Object), timeout_ms.map(Duration::from_millis));
        self.start(Work::Task(Box::new(Order {
            to: Some(to),
            input,
            continues,
            schema,
            workspace,
            budget_usd,
            timeout,
            ..Order::default()
        })))
        .await
    }

    async fn wait(&self, task: TaskId) -> Result<TaskReport, Error> {
        self.start(Work::Resume(task)).await?;
        self.owner().await?.ask(Request::Outcome(task)).await
    }

    async fn members(&self) -> Result<Value, Error> {
        self.owner().await?.ask(Request::Members).await
    }

    async fn execute(&self, code: String) -> Result<(String, bool), Error> {
        let order = Order { to: self.wishes.agent.clone(), input: code.into(), exec: true, ..Order::default() };
        let report = self.wait(self.start(Work::Task(Box::new(order))).await?).await?;
        let shown = report.error.as_ref().map_or(json!({ "result": report.result }), |error| json!({ "error": error }));
        Ok((shown.to_string(), report.error.is_some()))
    }
}

pub(super) fn serve(project: &Project, Serve { agent, attendance, authority, .. }: Serve) -> Result<Status, Error> {
    let wishes = Wishes { agent, needs_keys: true, ..Wishes::of(authority) };
    block_on(async {
        let owner = Arc::new(Owner::reach(project, &wishes, Role::Run).await?).into();
        let operator = Arc::new(Operator { project: project.clone(), wishes, approvals: attendance.approvals, owner });
        serve::serve(operator.clone(), (io::stdin(), io::stdout())).await;
        follow::part(&*operator.owner.lock().await, &mut Interrupts::listen()?, true).await.map(|()| Status::Completed)
    })
}

/// Joins an outside agent's MCP client to the server that its session holds.
pub(super) fn relay(path: &Path) -> Result<Status, Error> {
    block_on(async {
        let (mut from, mut to) = socket::connect(path).await.map_err(|error| unusable(path, error))?.into_split();
        let (mut stdin, mut stdout) = (io::stdin(), io::stdout());
        tokio::select! {
            _ = io::copy(&mut stdin, &mut to) => {}
            _ = io::copy(&mut from, &mut stdout) => {}
        }
        Ok(Status::Completed)
    })
}
