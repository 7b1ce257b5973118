//! From what a command's flags wish for to a mesh that is ready to start.

use std::{collections::BTreeMap, env, os::unix::fs::MetadataExt, path::PathBuf, time::Duration};

use rhizo_schemas::{
    Digest, Error, ErrorCode,
    fleet::{Access, Dollars, Limits, LimitsTable, Span},
    text::suggest,
};
use serde::{Deserialize, Serialize};

use crate::{
    Mesh, MeshBuilder,
    cli::{
        args::{Authority, Bounds},
        output,
        project::{FLEET_FILE, Project},
        trust,
    },
    extensions::activation,
    mesh::ProjectOptions,
    settings::{Overrides, Settings, import, pins::Pins, trust::Claim},
    skills, state,
};

/// The flags that bear on the fleet.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::cli) struct Wishes {
    pub(in crate::cli) authority: Authority,
    pub(in crate::cli) model: Option<String>,
    pub(in crate::cli) method: Option<String>,
    pub(in crate::cli) timeout: Option<Duration>,
    pub(in crate::cli) budget_usd: Option<f64>,
    /// An agent that must exist.
    pub(in crate::cli) agent: Option<String>,
    /// Whether there must be an agent. Then every model must have its key too.
    pub(in crate::cli) runs_agents: bool,
    pub(in crate::cli) needs_keys: bool,
    /// Whether the fleet may name agents of a mesh that it is not yet in.
    pub(in crate::cli) is_joining: bool,
}

/// What two commands must have in common to share a node.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(in crate::cli) struct Terms {
    pub(in crate::cli) fleet: String,
    ignores_project: bool,
    model: Option<String>,
    grants: BTreeMap<String, Access>,
    variables: BTreeMap<String, String>,
    /// The timeout and the budget in force.
    bounds: (Duration, Option<f64>),
    pub(super) files: Option<Digest>,
}

pub(in crate::cli) struct Launch {
    pub(in crate::cli) builder: MeshBuilder,
    pub(in crate::cli) settings: Settings,
    pub(super) terms: Terms,
    pub(super) limits: Limits,
    pub(in crate::cli) network: Option<crate::Network>,
    /// What it was read from.
    pub(super) files: Vec<PathBuf>,
}

impl Wishes {
    pub(in crate::cli) fn of(authority: Authority) -> Self {
        Self { authority, ..Self::default() }
    }

    pub(in crate::cli) fn within(self, bounds: &Bounds) -> Self {
        Self { timeout: bounds.timeout.map(|span| span.0), budget_usd: bounds.budget.map(|dollars| dollars.0), ..self }
    }

    fn overrides(&self) -> Result<Overrides, Error> {
        let mut overrides = Overrides::from_environment()?;
        let (timeout, cost_usd) = (self.timeout.map(Span), self.budget_usd.map(Dollars));
        overrides.limits.push(LimitsTable { timeout, cost_usd, ..LimitsTable::default() });
        overrides.grants.extend(self.authority.allow.iter().cloned());
        overrides.model = self.model.clone().or(overrides.model);
        Ok(overrides)
    }

    pub(super) fn terms(&self, project: &Project) -> Result<Terms, Error> {
        let (Overrides { model, grants, .. }, ignores_project) = (self.overrides()?, self.authority.no_project_config);
        let variables =
            env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Ok(Terms {
            fleet: project.fleet_name(ignores_project),
            ignores_project,
            model,
            grants,
            variables: variables
                .filter(|(name, value)| name.starts_with("RHIZO_LIMITS_") && !value.is_empty())
                .collect(),
            bounds: Default::default(),
            files: None,
        })
    }
}

impl Terms {
    /// Whether a command can use this owner's node. A flag's lower bound goes with its own task.
    pub(super) fn can_join(&self, owner: &Self, wishes: &Wishes) -> bool {
        let (timeout, budget) = owner.bounds;
        let timeout = wishes.timeout.map_or(timeout, |own| own.min(timeout));
        let budget = wishes.budget_usd.map(|own| budget.map_or(own, |most| most.min(own))).or(budget);
        *self == Self { bounds: (timeout, budget), ..owner.clone() }
    }

    /// Whether the two give agents the same rights.
    pub(super) fn has_grants_of(&self, other: &Self) -> bool {
        (&self.fleet, self.ignores_project, &self.model, &self.grants)
            == (&other.fleet, other.ignores_project, &other.model, &other.grants)
    }

    /// What these ask for that a service with those lacks.
    pub(super) fn unmet_by(&self, service: &Self, names_fleet: bool) -> Option<&'static str> {
        let unmet = [
            (self.ignores_project && !service.ignores_project, "--no-project-config"),
            (names_fleet && self.fleet != service.fleet, "that --fleet"),
            (self.model.is_some() && self.model != service.model, "that --model"),
            (self.grants.iter().any(|(module, access)| service.grants.get(module) != Some(access)), "that --allow"),
            (
                self.variables.iter().any(|(name, value)| service.variables.get(name) != Some(value)),
                "those RHIZO_LIMITS_ variables",
            ),
        ];
        unmet.into_iter().find_map(|(is_unmet, what)| is_unmet.then_some(what))
    }
}

/// Changes whenever one of the files does, or a skill in one of the folders.
pub(super) fn stamp(files: &[PathBuf]) -> Digest {
    let of = |path: &PathBuf| {
        path.metadata().ok().filter(|it| it.is_file()).map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec()))
    };
    let skills: Vec<_> =
        files.iter().filter(|path| path.ends_with("skills")).flat_map(|shelf| skills::files_on(shelf)).collect();
    Digest::of(&[format!("{:?}", files.iter().chain(&skills).map(of).collect::<Vec<_>>()).as_bytes()])
}

impl Launch {
    /// Makes every check that needs no ledger, so that a mistake leaves no state behind.
    pub(in crate::cli) fn new(project: &Project, wishes: &Wishes) -> Result<Self, Error> {
        Self::trusting(project, wishes, |settings| match wishes.authority.trust {
            true => Ok(()),
            false => trust::require(project, settings).map(drop),
        })
    }

    pub(super) fn trusting(
        project: &Project,
        wishes: &Wishes,
        check_trust: impl FnOnce(&Settings) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let mut terms = wishes.terms(project)?;
        let mut settings = project.settings(terms.ignores_project, wishes.overrides()?)?;
        settings.provide_assistant(&project.root)?;
        if let Some(layer) = settings
            .project
            .as_mut()
            .filter(|_| wishes.is_joining && settings.user.iter().all(|user| user.file.node.is_none()))
        {
            layer.file.node.get_or_insert_default();
        }
        // Under another fleet, the mail for this one's agents would be refused.
        let has_own_table = settings.project.as_ref().is_some_and(|layer| layer.file.node.is_some());
        let is_usual = !terms.ignores_project && project.other_fleet.is_none();
        let network = if is_usual || has_own_table { settings.network()? } else { None };
        if wishes.runs_agents && settings.members().next().is_none() && network.is_none() {
            let message = format!(
                "{} has no agents; `rhizo init` writes a starter fleet, or pass --model",
                project.root.display()
            );
            return Err(Error::new(ErrorCode::InvalidConfig, message));
        }
        if wishes.runs_agents || wishes.needs_keys {
            settings.check_keys()?;
        }
        let fleet = settings.fleet(&project.root)?;
        // With a ledger, the name may be that of a spawned agent.
        let is_unknown = |name: &&String| !project.has_ledger() && fleet.names().all(|known| known != *name);
        if let Some(name) = wishes.agent.as_ref().or(settings.overrides.entry.as_ref()).filter(is_unknown) {
            let message = format!("no agent is named `{name}`; {}", suggest(name, fleet.names()));
            return Err(Error::new(ErrorCode::UnknownAgent, message));
        }
        if let Some(name) =
            wishes.method.as_ref().filter(|name| !settings.additions.activations.get(*name).is_some_and(|it| it.method))
        {
            let message =
                format!("--method: no method `{name}` is enabled here; `rhizo extension enable {name}` does that");
            return Err(Error::new(ErrorCode::InvalidConfig, message));
        }
        check_trust(&settings)?;
        settings.advice().iter().for_each(|advice| output::warn(advice));
        if wishes.runs_agents {
            settings.model_warnings().iter().for_each(|warning| output::warn(warning));
        }
        if wishes.model.is_some() && !settings.has_model_agent() {
            output::warn("--model changes nothing, since no agent of this fleet has a `model`");
        }

        let secrets = network.iter().filter_map(|network| network.nats_secret.as_deref()?.rsplit(':').next());
        let mut builder = network
            .clone()
            .into_iter()
            .fold(Mesh::builder(secrets.fold(fleet, crate::Fleet::secret)), MeshBuilder::network);
        builder.machine = settings.machine(&project.root, project.fleet_file(false))?;
        builder.project = ProjectOptions {
            fleet_name: terms.fleet.clone(),
            operator_grants: terms.grants.clone(),
            on_request: true,
            ..ProjectOptions::default()
        };
        let own = [FLEET_FILE, import::FILE, "AGENTS.md"].map(|name| project.root.join(name));
        let named = builder
            .machine
            .pinned
            .iter()
            .chain(&builder.machine.runs_later)
            .cloned()
            .chain(settings.additions.shelves.clone());
        let files: Vec<_> = own
            .into_iter()
            .chain(state::user_config())
            .chain([project.state.join(Pins::FILE), activation::path_in(&project.state)])
            .chain(named)
            .collect();
        (terms.files, terms.bounds) = (Some(stamp(&files)), (settings.limits().timeout, settings.limits().cost_usd));
        Ok(Self { builder, limits: settings.limits(), settings, terms, files, network })
    }

    pub(super) fn claims(&self, project: &Project) -> Vec<Claim> {
        self.settings.claims(&project.root)
    }
}
