//! Folders that sessions have to themselves.

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use rhizo_ledger::WorkspaceSpec;
use rhizo_schemas::{Error, TaskId};
use schemars::JsonSchema;
use serde::Serialize;

/// Makes and keeps them. A crash can cut off any call, and it is then made again.
#[async_trait]
pub trait Workspaces: Send + Sync {
    /// Makes a workspace, and runs `setup` there unless that is empty. One that is there already is left as it is.
    async fn acquire(&self, workspace: &WorkspaceSpec, setup: &[String]) -> Result<Leased, Error>;

    /// Commits a worktree's changes as the work of this task, whose input is `asked`.
    ///
    /// It deletes nothing, and a workspace that was never made is no error.
    async fn release(&self, workspace: &WorkspaceSpec, task: TaskId, asked: &str) -> Result<(), Error>;

    /// What has been changed in a worktree, committed or not, at or under a path of the project.
    async fn changes(&self, workspace: &WorkspaceSpec, under: &Path) -> Result<Changes, Error>;

    /// Makes a new worktree in which the branches of `sources` are merged. A second call gives the same answer.
    async fn combine(
        &self,
        workspace: &WorkspaceSpec,
        sources: &[WorkspaceSpec],
        setup: &[String],
    ) -> Result<Combined, Error>;

    /// Marks a worktree's work as not wanted, until a session works there again. Nothing is deleted.
    async fn set_aside(&self, workspace: &WorkspaceSpec) -> Result<(), Error>;
}

/// A workspace that is ready.
#[derive(Clone, Debug, Default)]
pub struct Leased {
    /// Its real path.
    pub top: PathBuf,
    /// What stands there for the project's folder, which may be only a part of its repository.
    pub folder: PathBuf,
    /// Set for a worktree.
    pub checkout: Option<Checkout>,
    /// What its user should know.
    pub warning: Option<String>,
}

/// A worktree's workspace in git.
#[derive(Clone, Debug, Default)]
pub struct Checkout {
    /// The branch that its work goes to.
    pub branch: String,
    /// The commit of the project that its changes are measured from.
    pub base: String,
    /// The git folder that sandboxed commands use, in workspace of the user's.
    pub sandbox_git: PathBuf,
    /// The folders of submodules that are not checked out.
    pub empty_submodules: Vec<PathBuf>,
    /// The files that a merge has left in conflict.
    pub conflicts: Vec<String>,
}

/// The work in a worktree.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// The worktree's branch.
    pub branch: String,
    /// Each file that differs from the base commit.
    pub files: Vec<ChangedFile>,
    /// The patch, without the files that may hold secrets.
    pub patch: String,
}

/// A file that differs between two commits. A binary file counts no lines.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[expect(missing_docs, reason = "a field's comment would be sent to models")]
pub struct ChangedFile {
    pub path: String,
    pub added: u64,
    pub removed: u64,
}

/// A worktree that holds the work of several.
#[derive(Clone, Debug, Default)]
pub struct Combined {
    /// The new worktree's branch.
    pub branch: String,
    /// The files whose conflicts must be settled there before the merge is committed.
    pub conflicts: Vec<String>,
}
