//! Reading, landing and clearing away the worktrees of a project's tasks.

use std::sync::Arc;

use rhizo_schemas::{Error, TaskId};

use super::{Cleanup, LoadOptions, Project};
use crate::{
    Branch, Diff, Merge, MergeOptions,
    tools::workspace::Workspace,
    workspaces::{WorkspaceStore, Worktrees},
};

/// Worktrees. These need no running mesh, and work beside one. A name is a task's id or key, or a branch.
impl Project {
    /// The branches of a task, and of all that it has delegated, whose work has yet to land.
    pub fn branches(&self, task: TaskId) -> Result<Vec<Branch>, Error> {
        // No file is judged here, so the settings need not be read.
        self.review(Workspace::default())?.branches(task)
    }

    /// What has been changed in the worktrees of these tasks or branches.
    pub fn diff(&self, names: &[String]) -> Result<Diff, Error> {
        self.review(self.folder())?.diff(names)
    }

    /// Lands the work of these tasks or branches on the project's current branch.
    ///
    /// Only a [check](MergeOptions::check) needs the settings, which are then loaded with `load`.
    pub async fn merge(&self, names: &[String], options: &MergeOptions, load: &LoadOptions) -> Result<Merge, Error> {
        let review = self.review(self.folder())?;
        let chosen = review.choose_to_merge(names, options)?;
        if options.check.is_none() {
            return review.merge(chosen, options, None, |_| Vec::new()).await;
        }
        let settings = self.load(load)?.settings;
        let shell = self.shell(&settings)?;
        review.merge(chosen, options, Some(&shell), |agent| settings.setup_of(agent)).await
    }

    /// Removes each workspace whose work is all merged, or that has none.
    pub fn clean_workspaces(&self) -> Result<Cleanup, Error> {
        self.workspaces().clean_up(&self.records_or_empty()?.reader, |_| true)
    }

    pub(crate) fn workspaces(&self) -> WorkspaceStore {
        WorkspaceStore::new(&self.root, &self.state)
    }

    fn review(&self, folder: Workspace) -> Result<Worktrees, Error> {
        let project = self.clone();
        Ok(Worktrees {
            store: self.workspaces(),
            reader: self.records()?.reader,
            project: Arc::new(folder),
            warn: Box::new(move |warning| project.console().warn(warning)),
        })
    }

    /// The project's folder, with what runs later. Settings that cannot be read must not keep work from landing.
    fn folder(&self) -> Workspace {
        let mut of_rhizo = Vec::from_iter(self.fleet_file(false));
        if let Some(settings) = self.quiet_settings() {
            of_rhizo.extend(settings.files_to_run(&self.root));
            of_rhizo.extend(settings.named_files(&self.root));
        }
        let mut folder = Workspace::new(&self.root, None);
        folder.find_what_runs_later(&of_rhizo);
        folder
    }
}
