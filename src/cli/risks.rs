//! Pointing out the changed files that Rhizo, git, a shell or an editor would run unasked.

use std::collections::BTreeSet;

use rhizo_schemas::Error;

use super::{output, project::Project};
use crate::{tools::workspace::Workspace, workspaces::Comparison};

pub(super) struct Risks {
    project: Workspace,
    pub(super) found: BTreeSet<String>,
}

impl Risks {
    /// Settings that cannot be read name no script, and must not keep work from being landed.
    pub(super) fn of(project: &Project) -> Self {
        let mut workspace = Workspace::new(&project.root, None);
        let mut of_rhizo: Vec<_> = project.fleet_file(false).into_iter().collect();
        if let Some(settings) = project.quiet_settings() {
            of_rhizo.extend(settings.files_to_run(&project.root).chain(settings.named_files(&project.root)));
        }
        workspace.find_what_runs_later(&of_rhizo);
        Self { project: workspace, found: BTreeSet::new() }
    }

    pub(super) fn point_out(&mut self, comparison: &Comparison) -> Result<(), Error> {
        for (path, runner) in comparison.running_later(&self.project)? {
            let warning = output::one_line(&format!("the work changes {path}, which {runner} runs or obeys unasked"));
            if self.found.insert(path) {
                output::warn(&warning);
            }
        }
        Ok(())
    }
}
