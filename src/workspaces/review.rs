//! Reading and landing the work of a task's worktrees. It needs no running node, and works beside one.

use std::{collections::BTreeSet, sync::Arc};

use rhizo_ledger::{Reader, WorkspaceLease, WorkspaceSpec, queries::Trace};
use rhizo_schemas::{Error, ErrorCode, EventKind, Outcome, TaskId, fleet::Workspace};

use super::{
    Branch, Diff, Merge, MergeOptions, MergeOutcome, WorkspaceStore, WorktreeDiff,
    changes::Comparison,
    landing::{Check, Landing},
};
use crate::{
    text::one_line,
    tools::{shell::Shell, workspace::Workspace as ProjectFolder},
};

/// The operator's view of a project's worktrees.
pub(crate) struct Worktrees {
    pub(crate) store: WorkspaceStore,
    pub(crate) reader: Reader,
    /// Knows which of the project's files run later.
    pub(crate) project: Arc<ProjectFolder>,
    pub(crate) warn: Box<dyn Fn(&str) + Send + Sync>,
}

/// The worktrees that some names stand for.
pub(crate) struct Chosen {
    /// The task that the only worktree was made for, or else the first that was named.
    task: TaskId,
    specs: Vec<WorkspaceSpec>,
}

fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::InvalidInput, message)
}

impl Worktrees {
    /// A name is a task's id or key, a branch, or an id from `mesh.merge`.
    fn choose(&self, names: &[String]) -> Result<Chosen, Error> {
        let mut first = None;
        let mut specs = Vec::new();
        for name in names {
            let named = self.named_by(name)?;
            first.get_or_insert(named.task);
            for spec in named.specs {
                if !specs.contains(&spec) {
                    specs.push(spec);
                }
            }
        }
        let task = match &specs[..] {
            [only] => only.id,
            _ => first.ok_or_else(|| invalid("name a task or a branch"))?,
        };
        Ok(Chosen { task, specs })
    }

    fn named_by(&self, name: &str) -> Result<Chosen, Error> {
        let unknown = match self.reader.find(name) {
            Ok(found) => return self.of_task(found.task),
            Err(unknown) => unknown,
        };
        let branch = format!("rhizo/{}", name.trim_start_matches("refs/heads/").trim_start_matches("rhizo/"));
        for lease in self.reader.leases()? {
            if lease.branch.as_ref() == Some(&branch) || lease.task.to_string() == name {
                return Ok(Chosen { task: lease.workspace.id, specs: vec![lease.workspace] });
            }
        }
        if name.contains('/') {
            return Err(Error::new(unknown.code, format!("no task has worked on the branch `{}`", one_line(name))));
        }
        Err(unknown)
    }

    fn of_task(&self, task: TaskId) -> Result<Chosen, Error> {
        let all = self.worktrees_under(task)?;
        if all.is_empty() {
            return Err(self.why_none(task)?);
        }
        let mut specs = Vec::new();
        for spec in all {
            if spec.id == task || !self.store.is_set_aside(&spec) {
                specs.push(spec);
            } else if let Some(branch) = self.store.branch_of(&spec) {
                (self.warn)(&format!("{branch} was discarded, and is left out. Name it to have it all the same."));
            }
        }
        Ok(Chosen { task, specs })
    }

    /// Why a task has no worktree.
    fn why_none(&self, task: TaskId) -> Result<Error, Error> {
        let none = format!("task {task} has no worktree");
        let Some(lease) = self.reader.leases_under(task)?.into_iter().next() else {
            return Ok(invalid(format!("{none}; give its agent `workspace = \"worktree\"`")));
        };
        for event in self.reader.events(lease.root)? {
            if let EventKind::WorkspaceFailed { error } = event.kind {
                return Ok(invalid(format!("{none}, since none could be made: {}", error.message)));
            }
        }
        Ok(self.store.compare(&lease.workspace).err().unwrap_or_else(|| invalid(none)))
    }

    /// The worktrees that still exist of a task, of the tasks that it continues, and of all that those have delegated.
    fn worktrees_under(&self, task: TaskId) -> Result<Vec<WorkspaceSpec>, Error> {
        let mut leases = self.reader.leases_under(task)?;
        // A merged worktree comes after those that it is made of.
        leases.sort_by_key(|lease| lease.task != lease.job);
        let mut found = Vec::new();
        for WorkspaceLease { workspace, .. } in leases {
            let exists = workspace.kind == Workspace::Worktree && self.store.branch_of(&workspace).is_some();
            if exists && !found.contains(&workspace) {
                found.push(workspace);
            }
        }
        Ok(found)
    }

    /// Says so if the last task that a worktree's own agent had there did not complete.
    fn doubt_about(&self, spec: &WorkspaceSpec) -> Result<Option<String>, Error> {
        for lease in self.reader.leases()?.iter().rev() {
            if lease.workspace != *spec || lease.job != lease.task {
                continue;
            }
            let trace: Trace = self.reader.events(lease.root)?.iter().collect();
            let Some(row) = trace.row(lease.task).filter(|row| row.to == spec.agent) else { continue };
            return Ok(match row.outcome {
                None | Some(Outcome::Completed) => None,
                Some(end) => Some(format!("its task {:.16} ended as {end}, so the work may be half done", row.task)),
            });
        }
        Ok(None)
    }

    /// Warns once of each changed file that would run unasked, and adds it to `found`.
    fn point_out_risks(&self, comparison: &Comparison, found: &mut BTreeSet<String>) -> Result<(), Error> {
        for (path, runner) in comparison.running_later(&self.project)? {
            if !found.contains(&path) {
                (self.warn)(&one_line(&format!("the work changes {path}, which {runner} runs or obeys unasked")));
                found.insert(path);
            }
        }
        Ok(())
    }

    /// The branches under a task whose work has yet to land.
    pub(crate) fn branches(&self, task: TaskId) -> Result<Vec<Branch>, Error> {
        let worktrees = self.worktrees_under(task)?;
        if worktrees.is_empty() {
            return Ok(Vec::new());
        }
        let wanted: Vec<_> = worktrees.iter().filter(|spec| !self.store.is_set_aside(spec)).cloned().collect();
        let outermost = self.store.without_merged_parts(&wanted)?;
        let mut branches = Vec::new();
        for spec in &worktrees {
            let comparison = self.store.compare(spec)?;
            let files = comparison.files()?;
            if files.is_empty() || self.store.has_landed(spec)? {
                continue;
            }
            branches.push(Branch {
                name: comparison.branch,
                files,
                is_discarded: !wanted.contains(spec),
                obstacle: if outermost.contains(spec) { comparison.unfinished } else { None },
                doubt: self.doubt_about(spec)?,
            });
        }
        Ok(branches)
    }

    pub(crate) fn diff(&self, names: &[String]) -> Result<Diff, Error> {
        let Chosen { task, specs } = self.choose(names)?;
        let mut diff = Diff { task, worktrees: Vec::new(), patch: Vec::new(), runs_later: BTreeSet::new() };
        for spec in self.store.without_merged_parts(&specs)? {
            let comparison = self.store.compare(&spec)?;
            if let Some(problem) = &comparison.left_out {
                (self.warn)(problem);
            }
            self.point_out_risks(&comparison, &mut diff.runs_later)?;
            let patch = comparison.patch()?;
            if specs.len() > 1 && !patch.is_empty() {
                // `git apply` skips such a line.
                diff.patch.extend(format!("# {}\n", comparison.branch).bytes());
            }
            diff.patch.extend(&patch);
            let folder = self.store.top(&spec);
            diff.worktrees.push(WorktreeDiff { task: spec.id, branch: comparison.branch, folder, patch });
        }
        Ok(diff)
    }

    /// Finds the worktrees to merge, and refuses while a task works in one of them.
    pub(crate) fn choose_to_merge(&self, names: &[String], options: &MergeOptions) -> Result<Chosen, Error> {
        if options.message.as_ref().is_some_and(|message| message.trim().is_empty()) {
            return Err(invalid("--message: it is empty"));
        }
        let chosen = self.choose(names)?;
        for WorkspaceLease { task, job, workspace, open, .. } in self.reader.leases()? {
            if open && job == task && chosen.specs.contains(&workspace) {
                let advice = "let it end first, or cancel it";
                return Err(invalid(format!("task {task} works in that worktree, and is still open; {advice}")));
            }
        }
        Ok(chosen)
    }

    /// A check runs in `shell`, after the `setup_of` each agent whose work it is.
    pub(crate) async fn merge(
        &self,
        Chosen { task, specs }: Chosen,
        options: &MergeOptions,
        shell: Option<&Shell>,
        setup_of: impl Fn(&str) -> Vec<String>,
    ) -> Result<Merge, Error> {
        let mut landing = Landing { squash: options.squash, message: options.message.as_deref(), check: None };
        if let Some(command) = &options.check {
            let shell = shell.ok_or_else(|| invalid("a check needs a workspace"))?;
            let setups: BTreeSet<_> = specs.iter().map(|spec| setup_of(&spec.agent)).collect();
            landing.check = Some(Check { shell, setups: setups.into_iter().collect(), command });
        }
        let before: Vec<_> = specs.iter().map(|spec| self.store.compare(spec)).collect::<Result<_, _>>()?;
        let mut runs_later = BTreeSet::new();
        for (spec, comparison) in specs.iter().zip(&before) {
            self.point_out_risks(comparison, &mut runs_later)?;
            if let Some(doubt) = self.doubt_about(spec)? {
                (self.warn)(&format!("{}: {doubt}", comparison.branch));
            }
        }
        let outcome = self.store.land(&specs, landing).await?;

        let mut branches = Vec::new();
        for (spec, comparison) in specs.iter().zip(before) {
            if let Some(problem) = &comparison.left_out {
                (self.warn)(problem);
            }
            if let (MergeOutcome::Conflict(_), Some(why)) = (&outcome, &comparison.unfinished) {
                (self.warn)(&format!("{}: {why}; that is in {}", comparison.branch, self.store.top(spec).display()));
            }
            if specs.len() == 1 || !comparison.files()?.is_empty() {
                branches.push(comparison.branch);
            }
        }
        Ok(Merge { task, outcome, branches, runs_later })
    }
}
