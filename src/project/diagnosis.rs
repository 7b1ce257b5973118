//! Whether a project's agents could do their work on this machine.

use std::{
    collections::BTreeMap,
    path::Path,
    time::{Duration, SystemTime},
};

use rhizo_schemas::{
    Error, Timestamp,
    fleet::{Access, Backend, Span, Workspace},
};
use serde_json::json;

use super::{
    Project, Promise,
    recipes::{self, Recipe},
};
use crate::{
    settings::{Overrides, Settings},
    text::count,
    tools::shell::{Shell, program},
};

const BEYOND_REACH: &str = "It has all of your rights. Rhizo's sandbox, grants, guards and masking of \
    secrets do not reach inside it, it asks only when it chooses to, and its spend is an estimate.";

const RESTORED: &str =
    "the state was restored from a backup, so open work is held until you accept that; see `rhizo state`";

/// What `rhizo doctor` finds.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Diagnosis {
    /// Each thing that was checked.
    pub checks: Vec<Check>,
    /// What may get in an agent's way, and fails no check.
    pub warnings: Vec<String>,
    /// The sandbox that commands get, if there is one.
    pub backend: Option<Backend>,
    /// What that sandbox enforces.
    pub promises: Vec<Promise>,
}

/// One thing that was checked.
#[derive(Clone, Debug)]
pub struct Check {
    /// What was checked, such as `keys`.
    pub name: &'static str,
    /// What was found, or what is wrong.
    pub found: Result<String, Error>,
}

impl Diagnosis {
    fn add(&mut self, name: &'static str, found: Result<String, Error>) {
        self.checks.push(Check { name, found });
    }

    async fn add_settings(&mut self, project: &Project, settings: &Settings) {
        let fleet = settings.network().and_then(|_| settings.fleet(&project.root));
        self.add("settings", fleet.map(|fleet| count(fleet.names().count() as u64, "agent")));
        self.add(
            "keys",
            settings.check_keys().and(settings.check_hooks_variables()).map(|()| "none is missing".into()),
        );
        for (name, found) in settings.outside_programs() {
            self.add("outside agent", found.map(|program| format!("`{name}` runs {program}. {BEYOND_REACH}")));
        }
        let sandbox = self.examine_sandbox(project, settings).await;
        self.add("sandbox", sandbox);
        self.warnings.extend(settings.mode_warnings());
        self.warnings.extend(settings.advice());
    }

    /// Returns the backend's name.
    async fn examine_sandbox(&mut self, project: &Project, settings: &Settings) -> Result<String, Error> {
        let shell = project.shell(settings)?;
        self.warnings = worktree_warnings(project, settings);
        let jail = shell.jail()?;
        self.backend = Some(jail.backend());
        self.promises = jail.promises().into();
        try_sandbox(&shell, settings).await?;
        Ok(json!(jail.backend()).as_str().unwrap_or_default().into())
    }
}

/// Health.
impl Project {
    /// Checks the settings, the keys, the sandbox, the ledger and the clock. It starts none of the project's programs,
    /// so it needs no trust.
    pub async fn diagnose(&self) -> Diagnosis {
        let mut diagnosis = Diagnosis::default();
        match Overrides::from_environment().and_then(|overrides| self.settings(false, overrides)) {
            Ok(settings) => diagnosis.add_settings(self, &settings).await,
            Err(error) => {
                diagnosis.add("settings", Err(error));
                diagnosis.add("sandbox", Err(Error::failed("it depends on the settings")));
            }
        }
        if self.has_ledger() {
            diagnosis.add("ledger", self.records().and_then(|records| records.reader.check()).map(|()| "sound".into()));
        }
        let failing = self.records().and_then(|records| records.reader.failing_hooks(&self.fleet_name(false)));
        diagnosis.warnings.extend(failing.into_iter().flatten().map(|hook| hook.problem));
        if self.has_rollback() {
            diagnosis.add("state", Err(Error::failed(RESTORED)));
        }
        let clock = clock(self, &mut diagnosis.warnings);
        diagnosis.add("clock", clock);
        diagnosis
    }

    /// Whether a restore from a backup waits for the operator.
    fn has_rollback(&self) -> bool {
        matches!(self.records().and_then(|records| records.rollback()), Ok(Some(_)))
    }

    pub(crate) fn warn_of_rollback(&self) {
        if self.has_rollback() {
            self.console().warn(RESTORED);
        }
    }
}

/// Compares this machine's clock with the ledger's times.
fn clock(project: &Project, warnings: &mut Vec<String>) -> Result<String, Error> {
    let now = Timestamp::from(SystemTime::now());
    // A ledger that cannot be read has a check of its own.
    let Ok(report) = project.records_or_empty().and_then(|records| records.reader.clock(now)) else {
        return Ok(now.to_string());
    };
    let distance = |time: Timestamp| Span(Duration::from_secs(time.since(now).as_secs() / 60 * 60));
    if report.expired > 0 {
        let mails = count(report.expired, "mail");
        warnings
            .push(format!("this node has lately refused {mails} as expired; compare its clock with the other nodes'"));
    }
    if let Some(was) = report.set_back_from {
        warnings.push(format!("the clock was set back from {was}; what was done before has times in the future"));
    }
    match report.ahead {
        Some(last) => Err(Error::failed(format!(
            "it reads {now}, which is {} before the ledger's last commit at {last}. If it is wrong, set it. \
             If it is right, the node follows it from its next start",
            distance(last)
        ))),
        None => Ok(now.to_string()),
    }
}

pub(super) fn recipes_of(project: &Project) -> Vec<Recipe> {
    let committed = project.workspaces().committed_files().unwrap_or_default();
    recipes::recipes(&project.root, &committed)
}

/// Runs a command that does nothing under each policy that the agents have. The error names the agents that it fails.
pub(super) async fn try_sandbox(shell: &Shell, settings: &Settings) -> Result<(), Error> {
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
        shell.try_policy(access, Path::new(folder)).await.map_err(|error| {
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
    let mut warnings = recipes::unreadable_manifests(&project.root);
    if let Err(error) = project.workspaces().committed_files() {
        warnings.push(error.message);
    }
    let recipes = recipes_of(project);
    for (name, table) in agents {
        let runs_commands =
            table.acp.is_some() || table.tools.get("shell").is_some_and(|access| *access > Access::None);
        if table.setup.is_none() && runs_commands && !recipes.is_empty() {
            let setup = json!(recipes::joined(&recipes, |recipe| &recipe.setup));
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
