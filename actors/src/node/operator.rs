//! The operator's tasks and notes, which go through its own Mailbox.

use std::sync::Arc;

use async_trait::async_trait;
use rhizo_ledger::commands::{Resume, SendSignal, Sender, TaskRequest};
use rhizo_schemas::{Error, ErrorCode, Kind, MailId, TaskId, TaskOptions, TaskReport};
use serde_json::Value;
use tracing::Span;

use crate::{
    handles::Operator,
    runtime::{Env, MailboxMsg},
};

pub(super) struct OperatorMail(pub(super) Arc<Env>);

impl OperatorMail {
    pub(super) async fn post(
        &self,
        kind: Kind,
        to: String,
        input: &Value,
        options: TaskOptions,
    ) -> Result<TaskId, Error> {
        let env = &self.0;
        if !options.mail.exec {
            env.fleet().check_input(&to, input)?;
        }
        let request = Arc::new(TaskRequest::new(Sender::Operator(env.id(MailId::new)), kind, to, input, options));
        env.operator_mailbox.ask(env, |reply| MailboxMsg::Send(request.clone(), Span::current(), reply)).await
    }
}

#[async_trait]
impl Operator for OperatorMail {
    async fn send(&self, to: String, input: Value, options: TaskOptions) -> Result<TaskId, Error> {
        if self.0.draining.is_cancelled() {
            return Err(Error::new(ErrorCode::Stopped, "the mesh is shut down and takes no new tasks").ran(false));
        }
        let may_be_old = options.key.is_some();
        let task = self.post(Kind::Task, to, &input, options).await?;
        if may_be_old {
            self.0.commit(Resume(task)).await??;
        }
        Ok(task)
    }

    async fn wait(&self, task: TaskId) -> Result<TaskReport, Error> {
        self.0.operator_mailbox.ask(&self.0, |reply| MailboxMsg::Wait(task, reply)).await
    }

    async fn cancel(&self, task: TaskId) -> Result<(), Error> {
        self.0.operator_mailbox.ask(&self.0, |reply| MailboxMsg::Cancel(task, reply)).await
    }

    async fn signal(&self, task: TaskId, name: String, value: Value, key: Option<String>) -> Result<(), Error> {
        let env = &self.0;
        let key = key.map_or_else(|| format!("any:{}", env.id(MailId::new)), |key| format!("id:{key}"));
        env.commit(SendSignal { by: env.settings.operator, job: None, key, task, name, value }).await?
    }
}
