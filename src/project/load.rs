//! From a project's files to a mesh that is ready to start.

use std::{collections::BTreeMap, env, os::unix::fs::MetadataExt, path::PathBuf, time::Duration};

use rhizo_actors::{Catalog, Fleet};
use rhizo_schemas::{
    Digest, Error, ErrorCode, EventKind,
    fleet::{Access, Dollars, Limits, LimitsTable, Span},
    text::suggest,
};
use serde::{Deserialize, Serialize};

use super::{FLEET_FILE, Project};
use crate::{
    Mesh, MeshBuilder, Network,
    control::LaunchTerms,
    disk::{create_private, unusable},
    extensions::activation,
    mesh::BuiltIns,
    settings::{ApiSettings, Overrides, Settings, import, markdown_agents, pins::Pins},
    skills, state,
    text::one_line,
    typed_files::INSTRUCTION_FILES,
};

/// What overrides a project's settings for one mesh, as the command line's flags do. Fill the rest with
/// `..LoadOptions::default()`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LoadOptions {
    /// Whether to trust the project's settings for this mesh only, unseen.
    pub trust: bool,
    /// Whether to ignore the project's own `rhizo.toml`, `.mcp.json`, instructions, skills and Markdown agents.
    pub ignore_project_config: bool,
    /// Grants for every agent, by module.
    pub grants: BTreeMap<String, Access>,
    /// The model of every agent that has one: a table under `models`, or `provider/name`.
    pub model: Option<String>,
    /// The longest that a task may take.
    pub timeout: Option<Duration>,
    /// The most that a root task may spend.
    pub budget_usd: Option<f64>,
    /// An agent that must exist.
    pub agent: Option<String>,
    /// A method that must be enabled.
    pub method: Option<String>,
    /// What else must be there.
    pub needs: Needs,
}

/// What a project must have for the work that is ahead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Needs {
    /// At least one agent, and a key for every model.
    #[default]
    Agents,
    /// A key for every model.
    Keys,
    /// Only valid settings.
    Nothing,
    /// Only settings that will be valid once the node has joined a mesh, whose agents they may name.
    ToJoin,
}

impl LoadOptions {
    fn overrides(&self) -> Result<Overrides, Error> {
        let mut overrides = Overrides::from_environment()?;
        let timeout = self.timeout.map(Span);
        overrides.limits.push(LimitsTable {
            timeout,
            cost_usd: self.budget_usd.map(Dollars),
            ..LimitsTable::default()
        });
        overrides.grants.extend(self.grants.clone());
        overrides.model = self.model.clone().or(overrides.model);
        Ok(overrides)
    }
}

/// A project's settings, checked, and the mesh that they amount to.
pub(crate) struct Loaded {
    pub(crate) builder: MeshBuilder,
    pub(crate) settings: Settings,
    pub(crate) terms: LaunchTerms,
    pub(crate) limits: Limits,
    pub(crate) network: Option<Network>,
    pub(crate) api: Option<ApiSettings>,
    /// What the settings were read from.
    pub(crate) files: Vec<PathBuf>,
}

/// Running.
impl Project {
    /// Reads the settings, and gives the builder of the mesh that `rhizo up` would run, on the project's state folder.
    ///
    /// Settings that need trust and lack it are refused with `Untrusted`, unless the [console](Self::with_console)'s
    /// person agrees to them.
    pub fn mesh(&self, options: &LoadOptions) -> Result<MeshBuilder, Error> {
        let mut builder = self.load(options)?.builder;
        builder.node.on_request = false;
        create_private(&self.state).map_err(|error| unusable(&self.state, error))?;
        self.claim_state();
        Ok(builder.state_dir(&self.state))
    }

    /// The operations that [`LoadOptions::agent`] may call, or all that there are. It starts the MCP servers to ask
    /// them, and keeps no state.
    pub async fn catalog(&self, options: &LoadOptions) -> Result<Catalog, Error> {
        self.refuse_embedded_state("list its tools")?;
        let mesh = self.load(options)?.builder.offline().in_memory().start().await?;
        let catalog = mesh.node().catalog(options.agent.as_deref()).await;
        // This answer comes after the modules' warnings have been committed.
        mesh.members().await?;
        for event in mesh.records().node_events(0, mesh.records().last_event()?)? {
            if let EventKind::ModuleWarning { module, message } = event.kind {
                self.console().warn(&one_line(&format!("the module `{module}`: {message}")));
            }
        }
        mesh.shutdown().await.and(catalog)
    }

    /// Makes every check that needs no ledger, so that a mistake leaves no state behind.
    pub(crate) fn load(&self, options: &LoadOptions) -> Result<Loaded, Error> {
        self.load_trusting(
            options,
            |settings| if options.trust { Ok(()) } else { self.require_trust(settings).map(drop) },
        )
    }

    pub(crate) fn load_trusting(
        &self,
        options: &LoadOptions,
        check_trust: impl FnOnce(&Settings) -> Result<(), Error>,
    ) -> Result<Loaded, Error> {
        let mut terms = self.terms(options)?;
        let mut settings = self.settings(options.ignore_project_config, options.overrides()?)?;
        self.check_spelling(&settings)?;
        settings.provide_assistant(&self.root)?;
        let network = self.network(&mut settings, options)?;
        if options.needs == Needs::Agents && settings.members().next().is_none() && network.is_none() {
            let advice = match Self::find_root(&self.root) {
                Ok(above) if above != self.root => format!("its rhizo.toml may be the one in {}", above.display()),
                _ => "`rhizo init` writes a starter fleet, or pass --model".into(),
            };
            return Err(Error::new(
                ErrorCode::InvalidConfig,
                format!("{} has no agents; {advice}", self.root.display()),
            ));
        }
        if matches!(options.needs, Needs::Agents | Needs::Keys) {
            settings.check_keys()?;
            settings.check_hooks_variables()?;
        }
        let fleet = settings.fleet(&self.root)?;
        self.check_names(options, &settings, &fleet)?;
        let api = settings.api()?;
        let built_ins = settings.built_ins(&self.root, self.fleet_file(false))?;
        settings.check_hooked_operations(&fleet, || Ok(BuiltIns::new(&built_ins, None)?.modules))?;
        check_trust(&settings)?;
        self.advise(options, &settings);

        let mut builder = builder_of(fleet, network.clone());
        if let Some(age) = settings.prune_after() {
            builder = builder.prune_after(age);
        }
        builder.built_ins = built_ins;
        builder.node.fleet_name.clone_from(&terms.fleet);
        builder.node.operator_grants.clone_from(&terms.grants);
        builder.node.on_request = true;
        let files = self.files_read(&builder, &settings);
        let limits = settings.limits();
        terms.files = Some(stamp(&files));
        terms.bounds = (limits.timeout, limits.cost_usd);
        Ok(Loaded { builder, settings, terms, limits, network, api, files })
    }

    /// The terms that the options and the environment ask for. The bounds and the files are known only once it is loaded.
    pub(crate) fn terms(&self, options: &LoadOptions) -> Result<LaunchTerms, Error> {
        let Overrides { model, grants, .. } = options.overrides()?;
        let variables =
            env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Ok(LaunchTerms {
            fleet: self.fleet_name(options.ignore_project_config),
            ignores_project: options.ignore_project_config,
            model,
            grants,
            variables: variables
                .filter(|(name, value)| name.starts_with("RHIZO_LIMITS_") && !value.is_empty())
                .collect(),
            ..LaunchTerms::default()
        })
    }

    /// A misspelt key, such as an agent's `workspace`, loses a protection. Where nobody sees warnings, it is an error.
    fn check_spelling(&self, settings: &Settings) -> Result<(), Error> {
        match settings.first_typo() {
            Some(typo) if self.console.is_none() => {
                let advice = "With `Project::with_console`, this is only a warning";
                Err(Error::new(ErrorCode::InvalidConfig, format!("{typo}\n{advice}")))
            }
            _ => Ok(()),
        }
    }

    fn network(&self, settings: &mut Settings, options: &LoadOptions) -> Result<Option<Network>, Error> {
        let user_has_table = settings.user.as_ref().is_some_and(|user| user.file.node.is_some());
        if let Some(layer) = &mut settings.project
            && options.needs == Needs::ToJoin
            && !user_has_table
        {
            layer.file.node.get_or_insert_default();
        }
        // Under another fleet, the mail for this one's agents would be refused.
        let has_own_table = settings.project.as_ref().is_some_and(|layer| layer.file.node.is_some());
        let is_usual = !options.ignore_project_config && self.other_fleet.is_none();
        if is_usual || has_own_table { settings.network() } else { Ok(None) }
    }

    fn check_names(&self, options: &LoadOptions, settings: &Settings, fleet: &Fleet) -> Result<(), Error> {
        // With a ledger, the name may be that of a spawned agent.
        if let Some(name) = options.agent.as_ref().or(settings.overrides.entry.as_ref())
            && !self.has_ledger()
            && fleet.names().all(|known| known != name)
        {
            let message = format!("no agent is named `{name}`; {}", suggest(name, fleet.names()));
            return Err(Error::new(ErrorCode::UnknownAgent, message));
        }
        if let Some(name) = &options.method
            && !settings.additions.activations.get(name).is_some_and(|activation| activation.method)
        {
            let message =
                format!("--method: no method `{name}` is enabled here; `rhizo extension enable {name}` does that");
            return Err(Error::new(ErrorCode::InvalidConfig, message));
        }
        Ok(())
    }

    fn advise(&self, options: &LoadOptions, settings: &Settings) {
        self.warn_of(&settings.advice());
        if options.needs == Needs::Agents {
            self.warn_of(&settings.model_warnings());
            self.warn_of(&settings.ungranted_servers());
        }
        if options.model.is_some() && !settings.has_model_agent() {
            self.console().warn("--model changes nothing, since no agent of this fleet has a `model`");
        }
    }

    fn files_read(&self, builder: &MeshBuilder, settings: &Settings) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for name in [&[FLEET_FILE, import::FILE][..], &INSTRUCTION_FILES, &markdown_agents::FOLDERS].concat() {
            files.push(self.root.join(name));
        }
        files.extend(state::user_config());
        files.extend([self.state.join(Pins::FILE), activation::path_in(&self.state)]);
        files.extend_from_slice(&builder.built_ins.pinned);
        files.extend_from_slice(&builder.built_ins.runs_later);
        files.extend_from_slice(&settings.additions.shelves);
        files
    }
}

fn builder_of(mut fleet: Fleet, network: Option<Network>) -> MeshBuilder {
    let Some(network) = network else { return Mesh::builder(fleet) };
    if let Some(password) = network.nats_secret.as_deref().and_then(|secret| secret.rsplit(':').next()) {
        fleet = fleet.secret(password);
    }
    Mesh::builder(fleet).network(network)
}

/// Changes whenever one of the files does, or a skill or an agent in one of the folders.
pub(crate) fn stamp(files: &[PathBuf]) -> Digest {
    let of = |path: &PathBuf| {
        path.metadata().ok().filter(|it| it.is_file()).map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec()))
    };
    let mut inner = Vec::new();
    for folder in files {
        if folder.ends_with("skills") {
            inner.extend(skills::files_on(folder));
        } else if folder.ends_with("agents") {
            inner.extend(markdown_agents::files_in(folder));
        }
    }
    Digest::of(&[format!("{:?}", files.iter().chain(&inner).map(of).collect::<Vec<_>>()).as_bytes()])
}
