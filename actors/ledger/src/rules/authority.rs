//! What an agent may do, and what it may pass on.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path, PathBuf},
};

use rhizo_schemas::fleet::{Access, DEFAULT_GRANTS, Workspace};
use serde::{Deserialize, Serialize};

use crate::defects::{Defect, planted};

/// The modules and folders that an agent may use. An open job's are stored with it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grants {
    modules: BTreeMap<String, Access>,
    /// The least that it or any creator was given by name. This bounds a module that shares another's grant.
    caps: BTreeMap<String, Access>,
    /// Its own folder and its creators', widest first. It must stay inside each, symlinks and all.
    pub folders: Vec<PathBuf>,
}

impl Grants {
    /// Leaves only what `other` has too.
    pub(crate) fn narrow_to(&mut self, other: &Self) {
        for (module, access) in &mut self.modules {
            *access = other.access(module).min(*access);
        }
        self.cap_at(&other.caps);
        self.folders.extend(other.folders.iter().cloned());
        self.folders.sort();
        self.folders.dedup();
        if self.folders.windows(2).any(|pair| !pair[1].starts_with(&pair[0])) {
            // The folders have nothing in common.
            self.modules.retain(|module, _| !["files", "shell"].contains(&module.as_str()));
        }
    }

    /// Lowers the modules that `ceiling` names, and no others.
    pub(crate) fn cap_at(&mut self, ceiling: &BTreeMap<String, Access>) {
        for (module, most) in ceiling {
            self.modules.entry(module.clone()).and_modify(|own| *own = (*own).min(*most));
            self.caps.entry(module.clone()).and_modify(|own| *own = (*own).min(*most)).or_insert(*most);
        }
    }

    pub fn access(&self, module: &str) -> Access {
        self.modules.get(module).copied().unwrap_or(Access::None)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Authority {
    pub grants: Grants,
    /// Its own template and its creators'. A module's gate must be open to each.
    pub templates: BTreeSet<String>,
    /// An agent that is kept out of the project's folder spawns none that is not.
    pub workspace: Workspace,
    /// The members that the agent may address. `None` means every member.
    pub addressees: Option<BTreeSet<String>>,
}

impl Authority {
    /// The authority of an agent of the fleet, from the grants and the folder that it was given.
    pub fn new(template: &str, grants: &BTreeMap<String, Access>, folder: Option<&Path>) -> Self {
        let defaults = DEFAULT_GRANTS.map(|(module, access)| (module.to_owned(), access));
        Self {
            grants: Grants {
                modules: defaults.into_iter().chain(grants.clone()).collect(),
                caps: grants.clone(),
                folders: folder.and_then(relative_path).into_iter().collect(),
            },
            templates: [template.into()].into(),
            workspace: Workspace::Project,
            addressees: None,
        }
    }

    /// What is left of this authority in an agent spawned by `creator`.
    pub fn under(mut self, creator: &Self) -> Self {
        if !planted(Defect::ChildKeepsGrants) {
            self.grants.narrow_to(&creator.grants);
        }
        self.templates.extend(creator.templates.iter().cloned());
        if self.workspace == Workspace::Project {
            self.workspace = creator.workspace;
        }
        self.addressees = match (self.addressees, &creator.addressees) {
            (Some(own), Some(theirs)) => Some(&own & theirs),
            (own, theirs) => own.or_else(|| theirs.clone()),
        };
        self
    }

    pub fn set(&mut self, module: &str, access: Access) {
        self.grants.modules.insert(module.into(), access);
    }

    /// What the agent is granted of a module, which may share the grant of another.
    pub fn access_to(&self, module: &str, shared_grant: Option<&str>) -> Access {
        match shared_grant {
            Some(owner) => {
                self.grants.access(owner).min(self.grants.caps.get(module).copied().unwrap_or(Access::Write))
            }
            None => self.grants.access(module),
        }
    }

    /// Whether `delegates_to` leaves it no member to address.
    pub fn is_alone(&self) -> bool {
        self.addressees.as_ref().is_some_and(BTreeSet::is_empty)
    }

    pub fn addresses(&self, name: &str) -> bool {
        self.addressees.as_ref().is_none_or(|names| names.contains(name))
    }
}

/// The path without `.` and `..`, unless it is absolute or climbs above its start.
pub fn relative_path(path: &Path) -> Option<PathBuf> {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => plain.push(name),
            Component::CurDir => {}
            Component::ParentDir if plain.pop() => {}
            _ => return None,
        }
    }
    Some(plain)
}
