//! Acquiring and releasing a session's workspace. A session that cannot release its own leaves that to the Node.

use std::sync::Arc;

use rhizo_ledger::{
    commands::{EndLease, LeaseOf, Log, WorkspaceReady},
    rules::json,
};
use rhizo_schemas::{Error, ErrorCode, EventKind, TaskId};
use serde_json::Value;

use super::Session;
use crate::runtime::Env;

/// Makes the session's workspace ready, if it has one of its own.
pub(crate) async fn acquire(session: &Session) -> Result<(), Error> {
    let Session { env, job, .. } = session;
    let Some(workspace) = &job.workspace else { return Ok(()) };
    let Some(workspaces) = &env.ports.workspaces else {
        let message = "the task has a workspace of its own, and this mesh can make none";
        return Err(Error::new(ErrorCode::InvalidConfig, message));
    };
    let fleet = env.fleet();
    let acquiring = workspaces.acquire(workspace, fleet.setup_of(&workspace.agent));
    let leased = match session.unless_cancelled(acquiring).await? {
        Ok(leased) => session.leased.get_or_init(|| leased),
        Err(error) => {
            let event = EventKind::WorkspaceFailed { error: env.redactor().error(error.clone()) };
            env.commit(Log { about: Some((job.row.root, job.task())), event }).await?;
            return Err(error);
        }
    };
    let branch = leased.checkout.as_ref().map(|checkout| checkout.branch.clone());
    let folder = leased.folder.to_string_lossy().into_owned();
    let event = EventKind::WorkspaceLeased { folder, branch: branch.clone(), warning: leased.warning.clone() };
    env.commit(WorkspaceReady { job: job.clone(), id: job.task(), branch, event }).await
}

/// Commits the work in a task's workspace, and ends its lease. After a failure the work stays in its folder.
pub(crate) async fn release(env: &Arc<Env>, task: TaskId) -> Result<(), Error> {
    let Some(workspaces) = &env.ports.workspaces else { return Ok(()) };
    let Some((lease, input)) = env.query(LeaseOf(task)).await? else { return Ok(()) };
    let input = env.redactor().text(json::plain(&serde_json::from_str::<Value>(&input).unwrap_or_default()));
    let problem = workspaces.release(&lease.workspace, task, &input).await.err().map(|error| error.message);
    env.commit(EndLease { root: lease.root, task, problem }).await
}
