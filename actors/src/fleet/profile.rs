//! One member of a node: who the ledger says that it is, and the code that it runs.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use rhizo_ledger::{commands::Worker, rules::authority::Authority};
use rhizo_schemas::{Identity, Name, fleet::Access};

use super::{Agent, Module};

#[derive(Clone)]
pub(crate) struct Profile {
    pub(crate) id: Identity,
    pub(crate) name: Name,
    /// The agent of the fleet that the member is, or is a copy of.
    pub(crate) template: Arc<Agent>,
    pub(crate) authority: Authority,
}

impl Profile {
    pub(crate) fn worker(&self) -> Worker {
        Worker { name: self.name.clone(), grants: self.authority.grants.clone() }
    }

    /// What the member may do with a module now.
    pub(crate) fn access_to(&self, module: &Module) -> Access {
        let granted = self.authority.access_to(&module.id, module.shared_grant.as_deref());
        if granted > Access::None && self.passes_gate(module) { granted } else { Access::None }
    }

    /// A module's gate must be open to the member's template and to those of its creators. One that panics is shut.
    pub(crate) fn passes_gate(&self, module: &Module) -> bool {
        let Some(is_open) = &module.gate else { return true };
        catch_unwind(AssertUnwindSafe(|| self.authority.templates.iter().all(|agent| is_open(agent)))).unwrap_or(false)
    }
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use rhizo_schemas::SecretKey;

    use super::*;

    fn agent() -> Agent {
        Agent::script("a", "")
    }

    fn spawned(template: Agent, creator: Agent) -> Profile {
        let authority =
            template.template().authority(&template.name).under(&creator.template().authority(&creator.name));
        let id = Identity::of_node(SecretKey::from_seed([0; 32]).public());
        Profile { id, name: Name::local(), template: Arc::new(template), authority }
    }

    #[test]
    fn a_child_gets_the_lesser_of_each_grant() {
        let template = agent().grant("files", Access::Write).grant("bank", Access::Write).grant("mesh", Access::Read);
        let child = spawned(template, agent());
        assert_eq!(
            ["files", "bank", "mesh"].map(|module| child.authority.grants.access(module)),
            [Access::Read, Access::None, Access::Read]
        );
    }

    #[test]
    fn a_child_cannot_pass_a_gate_or_use_a_shared_grant_that_its_creator_cannot() {
        let shared = Module::new("images").shares_grant("files");
        let trusted = || Agent::script("trusted", "");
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
        assert_eq!(spawned(agent().folder("a"), agent().folder("./a/b")).authority.grants.folders, both);
        assert_eq!(spawned(agent(), agent().folder("a")).authority.grants.folders, both[..1]);
        assert_eq!(spawned(agent().folder("ab"), agent().folder("a")).authority.grants.access("files"), Access::None);
    }

    #[test]
    fn a_child_addresses_only_whom_both_may() {
        let child = spawned(agent().delegates_to(["x", "y"]), agent().delegates_to(["y", "z"]));
        assert_eq!(["x", "y", "z"].map(|name| child.authority.addresses(name)), [false, true, false]);
        assert!(!spawned(agent(), agent().delegates_to(["y"])).authority.addresses("x"));
    }
}
