//! Installing extensions for the user, and enabling them in a project.

use std::collections::BTreeSet;

use rhizo_schemas::{Capability, Error, ErrorCode, Manifest, text::suggest};
use serde::Serialize;

use super::{Activation, Installed, Project, console::require_consent};
use crate::{
    disk::real_path,
    extensions::{
        activation,
        package::{Package, is_git_url},
        registry::{self, Registry},
    },
    settings::{Overrides, Settings},
};

/// An extension that the user has installed, or that a project has enabled.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ExtensionEntry {
    /// The extension's name.
    pub name: String,
    /// The latest revision that is installed.
    pub installed: Option<Installed>,
    /// How the project has enabled it.
    pub enabled: Option<Activation>,
    /// The commands of the revision in use.
    pub commands: Vec<String>,
    /// What the extension is for, or why it cannot be loaded.
    pub description: String,
}

/// How to enable an extension. What is left empty stays as it was.
#[derive(Clone, Debug, Default)]
pub struct EnableOptions {
    /// The agents that get the extension. Default: all or, for a method, none.
    pub agents: BTreeSet<String>,
    /// The capabilities to withhold.
    pub without: BTreeSet<Capability>,
    /// Whether to offer the extension's skills.
    pub skills: bool,
    /// Whether to consent, unasked, to the capabilities that it asks for.
    pub consent: bool,
}

fn invalid(message: String) -> Error {
    Error::new(ErrorCode::InvalidInput, message)
}

/// Extensions. A mesh gets those that are enabled when it is loaded.
impl Project {
    /// Every extension that is installed or enabled, by name.
    pub fn extensions(&self) -> Result<Vec<ExtensionEntry>, Error> {
        let registry = self.registry()?;
        let activations = activation::read(&self.state)?;
        let names: BTreeSet<_> = registry.installed.keys().chain(activations.keys()).collect();
        let mut entries = Vec::new();
        for name in names {
            let installed = registry.installed.get(name).cloned();
            let enabled = activations.get(name).cloned();
            let in_use = enabled.as_ref().map(|it| it.revision).or(installed.as_ref().map(|it| it.revision));
            let Some(revision) = in_use else { continue };
            let (commands, description) = match registry::load(revision) {
                Ok(Package { manifest, .. }) => {
                    (manifest.commands.keys().map(ToString::to_string).collect(), manifest.description)
                }
                Err(problem) => (Vec::new(), problem),
            };
            entries.push(ExtensionEntry { name: name.clone(), installed, enabled, commands, description });
        }
        Ok(entries)
    }

    /// Installs an extension for the user, from a folder or a git URL. It runs nowhere until it is enabled.
    pub fn install_extension(&self, source: &str) -> Result<Installed, Error> {
        let source =
            if is_git_url(source) { source.into() } else { real_path(source.as_ref()).to_string_lossy().into_owned() };
        let package = Package::fetch(&source)?;
        self.registry()?.add(&package, &source)
    }

    /// Deletes every revision of an extension, and disables it in this project.
    pub fn remove_extension(&self, name: &str) -> Result<(), Error> {
        let mut registry = self.registry()?;
        registry.remove(name)?;
        activation::change(&registry, &self.state, |all| Ok(all.remove(name))).map(drop)
    }

    /// Disables an extension in this project.
    pub fn disable_extension(&self, name: &str) -> Result<(), Error> {
        let unknown = || invalid(format!("`{name}` is not enabled in this project"));
        activation::change(&self.registry()?, &self.state, |all| all.remove(name).ok_or_else(unknown)).map(drop)
    }

    /// Enables the latest installed revision in this project. New capabilities need consent.
    pub fn enable_extension(&self, name: &str, options: &EnableOptions) -> Result<Activation, Error> {
        // The registry's lock is not held while a person is asked.
        let installed = self.registry()?.get(name)?.clone();
        let package = registry::load(installed.revision);
        let manifest = package.map_err(|problem| invalid(format!("`{name}`: {problem}; add it again")))?.manifest;
        let mut settings = self.settings(false, Overrides::default())?;
        let before = activation::read(&self.state)?.remove(name);
        let wanted = activation_of(installed, manifest, before.as_ref(), options);
        check_agents(&settings, options)?;
        check_methods(&settings, name, &wanted)?;
        settings.additions.activations.insert(name.into(), wanted.clone());
        let _ = settings.fleet(&self.root)?;
        if !options.consent {
            self.ask_for_capabilities(name, &wanted, before)?;
        }
        activation::change(&self.registry()?, &self.state, |all| Ok(all.insert(name.into(), wanted.clone())))?;
        Ok(wanted)
    }

    fn ask_for_capabilities(&self, name: &str, wanted: &Activation, before: Option<Activation>) -> Result<(), Error> {
        let Activation { revision, source, .. } = wanted;
        // A git URL with another #tag is the same source.
        let before = before.filter(|before| before.source.split('#').next() == source.split('#').next());
        let more = if before.is_some() { " more" } else { "" };
        let granted = before.map(|before| before.capabilities).unwrap_or_default();
        let asked: String =
            wanted.capabilities.difference(&granted).map(|it| format!("\n  {it:18}  {}", it.meaning())).collect();
        if asked.is_empty() {
            return Ok(());
        }
        let what = format!("`{name}`, revision {revision:.12} from {source}, asks for{more}:{asked}");
        require_consent(self.console(), &what, "Allow that?", "Pass --yes to consent, or withhold some with --without")
    }

    fn registry(&self) -> Result<Registry, Error> {
        let registry = Registry::open()?;
        self.warn_of(registry.lost.as_slice());
        Ok(registry)
    }
}

fn activation_of(
    installed: Installed,
    manifest: Manifest,
    before: Option<&Activation>,
    options: &EnableOptions,
) -> Activation {
    let agents = match before {
        _ if !options.agents.is_empty() => Some(options.agents.clone()),
        Some(before) if before.method == manifest.method => before.agents.clone(),
        _ if manifest.method => Some(BTreeSet::new()),
        _ => None,
    };
    let withheld = match before {
        Some(before) if options.without.is_empty() => before.withheld.clone(),
        _ => options.without.clone(),
    };
    Activation {
        revision: installed.revision,
        source: installed.source,
        capabilities: manifest.capabilities.into_iter().filter(|it| !withheld.contains(it)).collect(),
        withheld,
        agents,
        method: manifest.method,
        skills: options.skills || before.is_some_and(|before| before.skills),
    }
}

fn check_agents(settings: &Settings, options: &EnableOptions) -> Result<(), Error> {
    let known = || settings.members().map(|(name, _)| name);
    match options.agents.iter().find(|agent| known().all(|known| known != *agent)) {
        Some(unknown) => {
            let message = format!("no agent is named `{unknown}`; {}", suggest(unknown, known()));
            Err(Error::new(ErrorCode::UnknownAgent, message))
        }
        None => Ok(()),
    }
}

fn check_methods(settings: &Settings, name: &str, wanted: &Activation) -> Result<(), Error> {
    let (true, Some(agents)) = (wanted.method, &wanted.agents) else { return Ok(()) };
    for (other, activation) in &settings.additions.activations {
        let shares_agent = activation.agents.as_ref().is_some_and(|others| !others.is_disjoint(agents));
        if other != name && activation.method && shares_agent {
            return Err(invalid(format!(
                "an agent has one method, and one of those has `{other}`; disable that first"
            )));
        }
    }
    Ok(())
}
