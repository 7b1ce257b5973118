//! What the user has trusted.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use rhizo_schemas::Error;

use super::trust::Claim;
use crate::disk::{read_json, write_json};

/// The values that the user has trusted, by fleet file and key. They are kept outside the project.
pub(crate) struct Pins {
    path: PathBuf,
    fleet: String,
    all: BTreeMap<String, BTreeMap<String, String>>,
}

impl Pins {
    pub(crate) const FILE: &str = "trust.json";

    pub(crate) fn read(state: &Path, fleet: &str) -> Result<Self, Error> {
        let path = state.join(Self::FILE);
        let all = read_json(&path, "delete it, and run `rhizo trust`")?.unwrap_or_default();
        Ok(Self { path, fleet: fleet.into(), all })
    }

    pub(crate) fn holds(&self, claim: &Claim) -> bool {
        self.all.get(&self.fleet).and_then(|pins| pins.get(&claim.key)) == Some(&claim.value)
    }

    /// Trusts exactly these values from now on.
    pub(crate) fn pin(&mut self, claims: &[Claim]) -> Result<(), Error> {
        self.all
            .insert(self.fleet.clone(), claims.iter().map(|claim| (claim.key.clone(), claim.value.clone())).collect());
        write_json(&self.path, &self.all)
    }
}
