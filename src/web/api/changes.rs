//! Reviewing and landing the work of a task's worktrees.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use rhizo_schemas::{Digest, Error, ErrorCode, TaskId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{runtime::Handle, task::block_in_place};

use super::route::{Call, Nothing};
use crate::{
    Branch, ChangedFile, MergeOptions, MergeOutcome, Project,
    project::{Console, LoadOptions, Needs},
    system::lock,
};

const MAX_PATCH_BYTES: usize = 2 << 20;

/// Keeps for a reply what the command line would print as warnings.
#[derive(Clone, Default)]
struct Warnings(Arc<Mutex<Vec<String>>>);

impl Console for Warnings {
    fn warn(&self, text: &str) {
        lock(&self.0).push(text.into());
    }
}

impl Warnings {
    fn take(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.0))
    }
}

/// The work of a task and of its delegates that has yet to land.
#[derive(Serialize, JsonSchema)]
pub(super) struct Changes {
    /// The branches that hold the work. There are none once it has landed.
    branches: Vec<BranchView>,
    /// The changes, as `git apply` takes them.
    diff: String,
    /// Whether `diff` is only the first 2 MiB. `rhizo diff` prints all.
    truncated: bool,
    /// Stands for the whole diff. A merge that repeats it is refused if the work has changed since.
    fingerprint: Digest,
    /// The changed files that Rhizo, git, a shell or an editor would run unasked.
    runs_later: BTreeSet<String>,
    /// What a reviewer should know.
    warnings: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Branch")]
struct BranchView {
    name: String,
    files: Vec<ChangedFile>,
    /// Whether an agent has discarded the work, so that it is left out.
    discarded: bool,
    /// Why the work cannot land yet.
    obstacle: Option<String>,
    /// Why the work may be half done.
    doubt: Option<String>,
}

impl Changes {
    fn read(project: &Project, task: TaskId) -> Result<Self, Error> {
        let warnings = Warnings::default();
        let project = project.clone().with_console(warnings.clone());
        let branches = project.branches(task)?;
        let mut changes = Self::none();
        if branches.iter().any(|branch| !branch.is_discarded) {
            let diff = project.diff(&[task.to_string()])?;
            changes.diff = String::from_utf8_lossy(&diff.patch[..diff.patch.len().min(MAX_PATCH_BYTES)]).into_owned();
            changes.truncated = diff.patch.len() > MAX_PATCH_BYTES;
            changes.fingerprint = Digest::of(&[&diff.patch]);
            changes.runs_later = diff.runs_later;
        }
        for Branch { name, files, is_discarded, obstacle, doubt } in branches {
            changes.branches.push(BranchView { name, files, discarded: is_discarded, obstacle, doubt });
        }
        changes.warnings = warnings.take();
        Ok(changes)
    }

    fn none() -> Self {
        Self {
            branches: Vec::new(),
            diff: String::new(),
            truncated: false,
            fingerprint: Digest::of(&[]),
            runs_later: BTreeSet::new(),
            warnings: Vec::new(),
        }
    }
}

pub(super) async fn diff(call: Call<Nothing>) -> Result<Changes, Error> {
    let task = call.task()?.task;
    if call.site.is_simulated() {
        return Ok(Changes::none());
    }
    block_in_place(|| Changes::read(&call.site.project, task))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Merging {
    /// That of the diff which was reviewed.
    fingerprint: Option<Digest>,
    /// Lands it all as one commit.
    #[serde(default)]
    squash: bool,
    /// The message of that commit, or else of one merge commit.
    message: Option<String>,
    /// Shell text that must succeed on the merged files, in the sandbox.
    check: Option<String>,
}

/// How a merge has ended. Unless it is `merged`, the project's tree is as it was.
#[derive(Serialize, JsonSchema)]
pub(super) struct Merged {
    #[serde(flatten)]
    outcome: Outcome,
    branches: Vec<String>,
    warnings: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "outcome", rename_all = "snake_case")]
#[schemars(inline)]
enum Outcome {
    Unchanged,
    Merged {
        commit: String,
    },
    Conflict {
        /// The files that conflict.
        conflicts: BTreeSet<String>,
    },
    CheckFailed {
        /// What `shell.run` would give.
        check: Value,
    },
}

pub(super) async fn merge(call: Call<Merging>) -> Result<Merged, Error> {
    call.site.check_is_real()?;
    let task = call.task()?.task;
    let Merging { fingerprint, squash, message, check } = call.input;
    let warnings = Warnings::default();
    let project = call.site.project.clone().with_console(warnings.clone());
    let load = LoadOptions { needs: Needs::Nothing, ..call.site.options.clone() };
    // A merge waits for git between its awaits.
    let merge = block_in_place(|| {
        if let Some(reviewed) = fingerprint
            && Changes::read(&project, task)?.fingerprint != reviewed
        {
            return Err(Error::new(ErrorCode::KeyConflict, "the work has changed since that diff; review it again"));
        }
        Handle::current().block_on(project.merge(&[task.to_string()], &MergeOptions { squash, message, check }, &load))
    })?;
    let outcome = match merge.outcome {
        MergeOutcome::Unchanged => Outcome::Unchanged,
        MergeOutcome::Merged(commit) => Outcome::Merged { commit },
        MergeOutcome::Conflict(all) => {
            Outcome::Conflict { conflicts: all.into_iter().flat_map(|(_, files)| files).collect() }
        }
        MergeOutcome::CheckFailed(check) => Outcome::CheckFailed { check },
    };
    Ok(Merged { outcome, branches: merge.branches, warnings: warnings.take() })
}
