//! Whether the fleet's agents could do their work on this machine. `init` and `doctor` both ask.

use std::{collections::BTreeMap, path::Path};

use rhizo_schemas::{
    Error,
    fleet::{Access, Workspace},
};
use serde_json::json;

use super::{project::Project, runtime::block_on};
use crate::{
    settings::Settings,
    setup::{self, Recipe},
    tools::shell::{Shell, program},
    workspaces::Places,
};

pub(super) fn recipes(project: &Project) -> Vec<Recipe> {
    let committed = Places::new(&project.root, &project.state).committed_files().unwrap_or_default();
    setup::recipes(&project.root, &committed)
}

/// Runs a command that does nothing under each policy that the agents have. The error names the agents that it fails.
pub(super) fn try_sandbox(shell: &Shell, settings: &Settings) -> Result<(), Error> {
    let mut policies = BTreeMap::<(Access, &str), Vec<String>>::new();
    for (name, table) in settings.agent_tables() {
        if let Some(access) = table.tools.get("shell").filter(|access| **access > Access::None) {
            policies
                .entry((*access, table.folder.as_deref().unwrap_or_default()))
                .or_default()
                .push(format!("`{name}`"));
        }
    }
    shell.jail()?;
    for ((access, folder), agents) in policies.into_iter().rev() {
        block_on(shell.try_policy(access, Path::new(folder))).map_err(|error| {
            Error::new(error.code, format!("no command of {} can run. {}", agents.join(" or "), error.message))
        })?;
    }
    Ok(())
}

/// What would keep an agent with a worktree from starting there, or from running the tests.
pub(super) fn worktree_warnings(project: &Project, settings: &Settings) -> Vec<String> {
    let agents: Vec<_> =
        settings.agent_tables().filter(|(_, table)| table.workspace == Some(Workspace::Worktree)).collect();
    if agents.is_empty() {
        return Vec::new();
    }
    let mut warnings = setup::unreadable_manifests(&project.root);
    if let Err(error) = Places::new(&project.root, &project.state).committed_files() {
        warnings.push(error.message);
    }
    let recipes = recipes(project);
    for (name, table) in agents {
        let runs_commands =
            table.acp.is_some() || table.tools.get("shell").is_some_and(|access| *access > Access::None);
        if table.setup.is_none() && runs_commands && !recipes.is_empty() {
            let setup = json!(setup::joined(&recipes, |recipe| &recipe.setup));
            warnings.push(format!(
                "the worktrees of `{name}` would lack the project's dependencies. Add this under [agents.{name}]: setup = {setup}"
            ));
        }
        let setup = settings.setup_of(name).join(" ");
        for Recipe { tool, .. } in &recipes {
            if setup.split([' ', '(']).any(|word| word == *tool) && program::on_path(tool, |_| true).is_none() {
                warnings.push(format!("the `setup` of `{name}` runs `{tool}`, which is not on the PATH; install it"));
            }
        }
    }
    warnings
}
