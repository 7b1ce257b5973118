//! What a mesh does with finished work: reading and landing its worktrees, and forgetting it.

use std::{collections::BTreeSet, time::Duration};

use rhizo_actors::Node;
use rhizo_schemas::{Error, TaskId};
use tokio_util::task::AbortOnDropHandle;

use super::Mesh;
#[cfg(feature = "shell")]
use crate::workspaces::{Branch, Diff, Merge, MergeOptions, WorkspaceStore, Worktrees};

/// Forgets a node's finished trees. It does not keep the mesh running.
#[derive(Clone)]
pub(super) struct Pruner {
    pub(super) node: Node,
    #[cfg(feature = "shell")]
    pub(super) workspaces: Option<WorkspaceStore>,
}

impl Pruner {
    /// Prunes now, and then ten times in each `age`: at most once a second, and at least once an hour.
    pub(super) fn repeat(self, age: Duration) -> AbortOnDropHandle<()> {
        let pause = (age / 10).clamp(Duration::from_secs(1), Duration::from_secs(3600));
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                if let Err(error) = self.prune(age).await {
                    tracing::warn!(%error, "finished tasks could not be pruned");
                }
                tokio::select! {
                    () = tokio::time::sleep(pause) => {}
                    _ = self.node.stopped() => return,
                }
            }
        }))
    }

    async fn prune(&self, age: Duration) -> Result<u64, Error> {
        let pruner = self.clone();
        let keep = super::blocking(move || pruner.clean_workspaces(age)).await?;
        self.node.prune(age, keep).await
    }

    /// Removes the old workspaces that hold no unmerged work. Returns the trees that still have a workspace.
    #[cfg(feature = "shell")]
    fn clean_workspaces(&self, age: Duration) -> Result<BTreeSet<TaskId>, Error> {
        let Some(store) = &self.workspaces else { return Ok(BTreeSet::new()) };
        let reader = self.node.reader();
        let now = rhizo_schemas::Timestamp::from(std::time::SystemTime::now());
        let ended_at = |root| reader.summary(reader.locate(root).ok()?).ok()??.ended;
        store.clean_up(reader, |lease| ended_at(lease.root).is_some_and(|ended| now.since(ended) >= age))?;
        store.roots_with_workspaces(reader)
    }

    /// This build cannot look into a workspace, so every tree that has had one stays.
    #[cfg(not(feature = "shell"))]
    fn clean_workspaces(&self, _: Duration) -> Result<BTreeSet<TaskId>, Error> {
        Ok(self.node.reader().leases()?.iter().map(|lease| lease.root).collect())
    }
}

/// Finished work.
impl Mesh {
    /// Forgets each tree that has been finished for `age`, and returns how many tasks that was.
    ///
    /// A tree stays for as long as its workspace holds work that has not been merged. A forgotten task's
    /// [key](crate::Delegation::key) stays taken, so the task can never run twice.
    pub async fn prune(&self, age: Duration) -> Result<u64, Error> {
        self.0.pruner.prune(age).await
    }

    /// The branches of a task, and of all that it has delegated, whose work has yet to land.
    #[cfg(feature = "shell")]
    pub async fn branches(&self, task: TaskId) -> Result<Vec<Branch>, Error> {
        let review = self.review()?;
        super::blocking(move || review.branches(task)).await
    }

    /// What has been changed in the worktrees of a task, and of all that it has delegated.
    #[cfg(feature = "shell")]
    pub async fn diff(&self, task: TaskId) -> Result<Diff, Error> {
        let review = self.review()?;
        super::blocking(move || review.diff(&[task.to_string()])).await
    }

    /// Lands the work of a task, and of all that it has delegated, on the workspace's current branch.
    #[cfg(feature = "shell")]
    pub async fn merge(&self, task: TaskId, options: MergeOptions) -> Result<Merge, Error> {
        let review = self.review()?;
        let chosen = review.choose_to_merge(&[task.to_string()], &options)?;
        review.merge(chosen, &options, self.0.built_ins.shell.as_deref(), |agent| self.0.node.setup_of(agent)).await
    }

    #[cfg(feature = "shell")]
    fn review(&self) -> Result<Worktrees, Error> {
        let (Some(store), Some(project)) = (self.0.pruner.workspaces.clone(), self.0.built_ins.workspace.clone())
        else {
            let message = "the mesh has no worktrees, since those take a `workspace` and a `state_dir`";
            return Err(Error::new(rhizo_schemas::ErrorCode::InvalidConfig, message));
        };
        let warn = Box::new(|warning: &str| tracing::warn!("{warning}"));
        Ok(Worktrees { store, reader: self.0.node.reader().clone(), project, warn })
    }
}
