//! What the user has enabled in one project. It is kept outside the project, whose files can only recommend.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use rhizo_actors::Extension;
use rhizo_schemas::{Capability, Digest, Error};
use serde::{Deserialize, Serialize};

use super::registry::{self, Registry};
use crate::disk::{read_json, write_json};

/// How a project has enabled an extension.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Activation {
    /// The hash of the files that run.
    pub revision: Digest,
    /// Where the extension came from. Consent is not handed on to a namesake from elsewhere.
    pub source: String,
    /// What the extension may do.
    pub capabilities: BTreeSet<Capability>,
    /// What the user has refused it.
    pub withheld: BTreeSet<Capability>,
    /// The agents that have the extension. `None` means all.
    pub agents: Option<BTreeSet<String>>,
    /// Whether the extension is a method.
    pub method: bool,
    /// Whether its skills are offered.
    pub skills: bool,
}

pub(crate) type Activations = BTreeMap<String, Activation>;

pub(crate) fn path_in(state: &Path) -> PathBuf {
    state.join("extensions.json")
}

pub(crate) fn read(state: &Path) -> Result<Activations, Error> {
    Ok(read_json(&path_in(state), "move it away, and enable the extensions again")?.unwrap_or_default())
}

/// Under the registry's lock, so that two changes at once both stand.
pub(crate) fn change<T>(
    _locked: &Registry,
    state: &Path,
    change: impl FnOnce(&mut Activations) -> Result<T, Error>,
) -> Result<T, Error> {
    let mut all = read(state)?;
    let path = path_in(state);
    let value = change(&mut all)?;
    write_json(&path, &all).map(|()| value)
}

impl Activation {
    pub(crate) fn load(&self, name: &str) -> Extension {
        let code = registry::load(self.revision).and_then(|package| package.with_all_capabilities().code);
        let code =
            code.map_err(|problem| format!("{problem}; add and enable it again, or `rhizo extension disable {name}`"));
        Extension {
            name: name.into(),
            code,
            is_method: self.method,
            capabilities: self.capabilities.clone(),
            agents: self.agents.clone(),
        }
    }
}
