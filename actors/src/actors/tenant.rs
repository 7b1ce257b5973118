//! Acquiring and releasing a session's workspace. A session that cannot release its own leaves that to the Node.

use std::sync::Arc;

use rhizo_schemas::{Error, ErrorCode, EventKind, TaskId};
use serde_json::Value;

use crate::{
    calls::Work,
    env::{Env, lock},
    rules::json,
};

impl Work {
    pub(super) async fn acquire(&self) -> Result<(), Error> {
        let Some(place) = &self.job.place else { return Ok(()) };
        let missing =
            || Error::new(ErrorCode::InvalidConfig, "the task has a workspace of its own, and this mesh can make none");
        let fleet = self.env.in_force();
        let setup = fleet.setup_of(&place.agent);
        let (root, task) = (self.job.row.root, self.job.task());
        let acquiring = self.env.workspaces.as_ref().ok_or_else(missing)?.acquire(place, setup);
        let leased = match self.unless_cancelled(acquiring).await? {
            Ok(leased) => self.leased.get_or_init(|| leased).clone(),
            Err(error) => {
                let event = EventKind::WorkspaceFailed { error: self.env.redactor().error(error.clone()) };
                self.env.transact(move |tx| tx.log(root, task, event)).await?;
                return Err(error);
            }
        };
        let recording = self.env.transact(move |tx| {
            let branch = leased.checkout.map(|checkout| checkout.branch);
            tx.store_branch(task, branch.as_deref())?;
            let folder = leased.folder.to_string_lossy().into_owned();
            tx.log(root, task, EventKind::WorkspaceLeased { folder, branch, warning: leased.warning })
        });
        recording.await
    }
}

/// Waits for the job's session to be gone, so that nothing writes after the commit.
pub(super) async fn release_left(env: Arc<Env>, task: TaskId) {
    let (session, _awaited) = (lock(&env.tenants).get(&task).cloned(), env.irreplaceable.token());
    if let Some(gone) = session {
        gone.cancelled().await;
    }
    let _ = release(&env, task).await;
}

/// A failure ends the lease too. The work stays in its folder, and the event says why.
pub(super) async fn release(env: &Arc<Env>, task: TaskId) -> Result<(), Error> {
    let looking = env.transact(move |tx| {
        let mail = tx.job(task)?.map(|job| tx.mail_of(task, job.id.mail)).transpose()?.and_then(Result::ok);
        Ok(tx.tenancy(task)?.map(|tenancy| (tenancy, mail.map(|mail| mail.body).unwrap_or_default())))
    });
    let (Some((tenancy, input)), Some(workspaces)) = (looking.await?, &env.workspaces) else { return Ok(()) };
    let input = env.redactor().text(json::plain(&serde_json::from_str::<Value>(&input).unwrap_or_default()));
    let problem = workspaces.release(&tenancy.place, task, &input).await.err().map(|error| error.message);
    let ending = env.transact(move |tx| {
        lock(&tx.env.tenants).remove(&task);
        if tx.set_leased(task, false)? {
            tx.log(tenancy.root, task, EventKind::WorkspaceReleased { problem })
        } else {
            Ok(())
        }
    });
    ending.await
}
