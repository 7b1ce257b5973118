//! Folders that sessions have to themselves.

use std::path::PathBuf;

use async_trait::async_trait;
use rhizo_schemas::{Error, TaskId, fleet::Workspace};
use serde::{Deserialize, Serialize};

/// Makes and keeps them. A crash can cut off either call, and it is then made again.
#[async_trait]
pub trait Workspaces: Send + Sync {
    /// Makes a place, and runs `setup` there unless that is empty. One that is there already is left as it is.
    async fn acquire(&self, place: &Place, setup: &[String]) -> Result<Leased, Error>;

    /// Commits a worktree's changes with this message. It deletes nothing, and a place that was never made is no error.
    async fn release(&self, place: &Place, message: &str) -> Result<(), Error>;
}

/// One fresh folder or worktree.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// The task that it was made for.
    pub id: TaskId,
    /// Which of the two it is.
    pub kind: Workspace,
    /// The agent of the fleet that it was made for.
    pub agent: String,
}

/// A place that is ready.
#[derive(Clone, Debug, Default)]
pub struct Leased {
    /// Its real path.
    pub top: PathBuf,
    /// What stands there for the project's folder, which may be only a part of its repository.
    pub folder: PathBuf,
    /// A worktree's.
    pub branch: Option<String>,
    /// What its user should know.
    pub warning: Option<String>,
}
