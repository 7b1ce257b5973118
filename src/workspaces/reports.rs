//! What the operator asks of agents' worktrees, and is told of them.

use std::{collections::BTreeSet, path::PathBuf};

use rhizo_actors::ports::ChangedFile;
use rhizo_schemas::TaskId;
use serde_json::Value;

/// What agents have changed in the worktrees of a task, committed or not.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Diff {
    /// The task that the only worktree was made for, or else the first task that was named.
    pub task: TaskId,
    /// Each worktree that is not already part of a merged one.
    pub worktrees: Vec<WorktreeDiff>,
    /// All of their patches, as `git apply` takes them.
    pub patch: Vec<u8>,
    /// The changed files that Rhizo, git, a shell or an editor would run unasked.
    pub runs_later: BTreeSet<String>,
}

/// What has been changed in one worktree.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WorktreeDiff {
    /// The task that the worktree was made for.
    pub task: TaskId,
    /// The worktree's branch.
    pub branch: String,
    /// The worktree's folder.
    pub folder: PathBuf,
    /// The changes, as `git apply` takes them.
    pub patch: Vec<u8>,
}

/// A branch with work that has yet to land.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Branch {
    /// The branch's name.
    pub name: String,
    /// The files that differ from its base.
    pub files: Vec<ChangedFile>,
    /// Whether an agent has discarded the work, so that it lands only if it is named.
    pub is_discarded: bool,
    /// Why the work cannot land yet.
    pub obstacle: Option<String>,
    /// Why the work may be half done.
    pub doubt: Option<String>,
}

/// How work is to land. The default is a plain merge, with no check.
#[derive(Clone, Debug, Default)]
pub struct MergeOptions {
    /// Whether all of the work becomes one commit.
    pub squash: bool,
    /// The commit's message, in place of the one that Rhizo writes.
    pub message: Option<String>,
    /// Shell text that must pass, in the sandbox, on the merged files before they land.
    pub check: Option<String>,
}

/// What a merge has done.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Merge {
    /// The task that the only worktree was made for, or else the first task that was named.
    pub task: TaskId,
    /// How the merge ended.
    pub outcome: MergeOutcome,
    /// The only branch or, of several, those that differ from their bases.
    pub branches: Vec<String>,
    /// The changed files that Rhizo, git, a shell or an editor would run unasked.
    pub runs_later: BTreeSet<String>,
}

/// How a merge ended. Unless the work is merged, the project's tree is as it was.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MergeOutcome {
    /// There was nothing to merge.
    Unchanged,
    /// The project is at this commit now.
    Merged(String),
    /// These branches conflict, each in these files.
    Conflict(Vec<(String, Vec<String>)>),
    /// The check has failed. The value is what `shell.run` would give.
    CheckFailed(Value),
}
