//! What an agent may do, and what it may pass on.

use std::{
    collections::{BTreeMap, BTreeSet},
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Component, Path, PathBuf},
};

use rhizo_schemas::fleet::{Access, DEFAULT_GRANTS, Workspace};
use serde::{Deserialize, Serialize};

use crate::{
    Agent, Module,
    defects::{Defect, planted},
};

/// The modules and folders that an agent may use. An open job's are stored with it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Grants {
    modules: BTreeMap<String, Access>,
    /// The least that it or any creator was given by name. This bounds a module that shares another's grant.
    caps: BTreeMap<String, Access>,
    /// Its own folder and its creators', widest first. It must stay inside each, symlinks and all.
    pub(crate) folders: Vec<PathBuf>,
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

    fn access(&self, module: &str) -> Access {
        self.modules.get(module).copied().unwrap_or(Access::None)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Authority {
    pub(crate) grants: Grants,
    /// Its own template and its creators'. A module's gate must be open to each.
    templates: BTreeSet<String>,
    /// An agent that is kept out of the project's folder spawns none that is not.
    pub(crate) workspace: Workspace,
    /// `None` means every member.
    addressees: Option<BTreeSet<String>>,
}

impl Authority {
    pub(crate) fn of(agent: &Agent) -> Self {
        let defaults = DEFAULT_GRANTS.map(|(module, access)| (module.to_owned(), access));
        Self {
            grants: Grants {
                modules: defaults.into_iter().chain(agent.grants.clone()).collect(),
                caps: agent.grants.clone(),
                folders: agent.folder.as_deref().and_then(relative_path).into_iter().collect(),
            },
            templates: [agent.name.clone()].into(),
            workspace: agent.workspace,
            addressees: agent.delegates_to.as_ref().map(|names| names.iter().cloned().collect()),
        }
    }

    /// What is left of this authority in an agent spawned by `creator`.
    pub(crate) fn under(mut self, creator: &Self) -> Self {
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

    pub(crate) fn set(&mut self, module: &str, access: Access) {
        self.grants.modules.insert(module.into(), access);
    }

    /// What it may do with a module now.
    pub(crate) fn access_to(&self, module: &Module) -> Access {
        let granted = match &module.shared_grant {
            Some(owner) => {
                self.grants.access(owner).min(self.grants.caps.get(&module.id).copied().unwrap_or(Access::Write))
            }
            None => self.grants.access(&module.id),
        };
        if granted > Access::None && self.passes_gate(module) { granted } else { Access::None }
    }

    pub(crate) fn passes_gate(&self, module: &Module) -> bool {
        let Some(is_open) = &module.gate else { return true };
        catch_unwind(AssertUnwindSafe(|| self.templates.iter().all(|agent| is_open(agent)))).unwrap_or(false)
    }

    /// Whether `delegates_to` leaves it no member to address.
    pub(crate) fn is_alone(&self) -> bool {
        self.addressees.as_ref().is_some_and(BTreeSet::is_empty)
    }

    pub(crate) fn addresses(&self, name: &str) -> bool {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn agent() -> Agent {
        Agent::script("a", "")
    }

    fn spawned(template: Agent, creator: Agent) -> Authority {
        Authority::of(&template).under(&Authority::of(&creator))
    }

    #[test]
    fn a_child_gets_the_lesser_of_each_grant() {
        let template = agent().grant("files", Access::Write).grant("bank", Access::Write).grant("mesh", Access::Read);
        let child = spawned(template, agent());
        assert_eq!(
            ["files", "bank", "mesh"].map(|module| child.grants.access(module)),
            [Access::Read, Access::None, Access::Read]
        );
    }

    #[test]
    fn a_child_cannot_pass_a_gate_or_use_a_shared_grant_that_its_creator_cannot() {
        let (shared, trusted) = (Module::new("images").shares_grant("files"), || Agent::script("trusted", ""));
        assert_eq!(spawned(agent(), agent()).access_to(&shared), Access::Read);
        assert_eq!(spawned(agent(), agent().grant("images", Access::None)).access_to(&shared), Access::None);
        assert_eq!(spawned(agent().grant("images", Access::Write), agent()).access_to(&shared), Access::Read);
        let gated = shared.gate(|agent| agent == "trusted");
        assert_eq!(spawned(trusted(), trusted()).access_to(&gated), Access::Read);
        assert_eq!(spawned(trusted(), agent()).access_to(&gated), Access::None);
    }

    #[test]
    fn a_child_stays_inside_both_folders() {
        let both = [PathBuf::from("a"), PathBuf::from("a/b")];
        assert_eq!(spawned(agent().folder("a"), agent().folder("./a/b")).grants.folders, both);
        assert_eq!(spawned(agent(), agent().folder("a")).grants.folders, both[..1]);
        assert_eq!(spawned(agent().folder("ab"), agent().folder("a")).grants.access("files"), Access::None);
    }

    #[test]
    fn a_child_addresses_only_whom_both_may() {
        let child = spawned(agent().delegates_to(["x", "y"]), agent().delegates_to(["y", "z"]));
        assert_eq!(["x", "y", "z"].map(|name| child.addresses(name)), [false, true, false]);
        assert!(!spawned(agent(), agent().delegates_to(["y"])).addresses("x"));
    }
}
