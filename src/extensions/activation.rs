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

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Activation {
    pub(crate) revision: Digest,
    /// Where it came from. Consent is not handed on to a namesake from elsewhere.
    pub(crate) source: String,
    pub(crate) capabilities: BTreeSet<Capability>,
    pub(crate) withheld: BTreeSet<Capability>,
    /// `None` means all.
    pub(crate) agents: Option<BTreeSet<String>>,
    pub(crate) method: bool,
    /// Whether its skills are offered.
    pub(crate) skills: bool,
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
    let (mut all, path) = (read(state)?, path_in(state));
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
