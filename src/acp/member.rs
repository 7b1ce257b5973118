//! The fleet's MCP server as an outside agent gets it: under that agent's own identity and grants.

use std::sync::Arc;

use async_trait::async_trait;
use rhizo_actors::Assignment;
use rhizo_schemas::{Error, TaskId, TaskReport};
use serde_json::{Value, json};

use super::rpc::Activity;
use crate::mcp::serve::{Caller, Delegate};

pub(super) struct Member {
    pub(super) assignment: Assignment,
    pub(super) activity: Arc<Activity>,
}

#[async_trait]
impl Caller for Member {
    async fn delegate(&self, task: Delegate) -> Result<TaskId, Error> {
        let delegation = self.assignment.delegate(task.to.clone(), &task.input, task.options());
        Ok(self.activity.during(delegation.start()).await?.id())
    }

    async fn wait(&self, task: TaskId) -> Result<TaskReport, Error> {
        self.activity.during(self.assignment.context.sent(task).wait()).await
    }

    async fn members(&self) -> Result<Value, Error> {
        self.assignment.context.call("mesh.members", json!({})).await
    }

    async fn execute(&self, code: String) -> Result<(String, bool), Error> {
        Ok(self.activity.during(self.assignment.execute(code)).await)
    }
}
