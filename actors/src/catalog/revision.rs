//! One state of the catalogue. It never changes: a change makes a new one.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock},
};

use rhizo_schemas::fleet::{Access, BUILT_IN_MODULES};

use super::rank::SearchTerms;
use crate::fleet::{Module, Tool};

/// A tool in its module.
pub(crate) struct Operation {
    pub(crate) path: String,
    pub(crate) module: Arc<Module>,
    pub(crate) tool: Tool,
    terms: OnceLock<SearchTerms>,
    for_readers: OnceLock<Option<Box<Self>>>,
}

impl Operation {
    fn new(module: &Arc<Module>, tool: Tool) -> Self {
        let path = module.path_of(&tool);
        Self { path, module: module.clone(), tool, terms: OnceLock::new(), for_readers: OnceLock::new() }
    }

    /// The operation as it is declared to an agent with this grant.
    pub(super) fn seen_with(&self, access: Access) -> &Self {
        if access == Access::Write {
            return self;
        }
        let narrowed = || Some(Box::new(Self::new(&self.module, self.tool.as_readers_see_it()?)));
        self.for_readers.get_or_init(narrowed).as_deref().unwrap_or(self)
    }

    pub(crate) fn is_built_in(&self) -> bool {
        self.module.is_built_in()
    }

    pub(super) fn terms(&self) -> &SearchTerms {
        self.terms.get_or_init(|| SearchTerms::of(self))
    }
}

#[derive(Clone, Default)]
pub(crate) struct Revision {
    /// By id.
    pub(super) modules: BTreeMap<String, Arc<Module>>,
    /// By path.
    pub(super) operations: BTreeMap<String, Arc<Operation>>,
    /// Why a module's source last failed, by id.
    pub(super) unavailable: BTreeMap<String, String>,
}

impl Revision {
    /// Adds a module with its own tools and these, in place of any that has its id.
    pub(super) fn put(&mut self, module: Arc<Module>, listed: Vec<Tool>) {
        if self.modules.contains_key(&module.id) {
            self.operations.retain(|_, operation| operation.module.id != module.id);
            self.unavailable.remove(&module.id);
        }
        for tool in listed.into_iter().chain(module.tools.iter().cloned()) {
            let operation = Operation::new(&module, tool);
            self.operations.insert(operation.path.clone(), Arc::new(operation));
        }
        self.modules.insert(module.id.clone(), module);
    }

    pub(crate) fn get(&self, path: &str) -> Option<&Arc<Operation>> {
        self.operations.get(path)
    }

    /// The module that a path is under, whether or not it has such an operation.
    pub(super) fn module_of(&self, path: &str) -> Option<&Arc<Module>> {
        let holder =
            || self.modules.values().filter(|module| module.holds(path).is_some()).max_by_key(|it| it.name.len());
        self.get(path).map(|operation| &operation.module).or_else(holder)
    }

    /// The globals that a script gets. One that it is not granted still answers, with `Denied`.
    pub(crate) fn globals(&self) -> Vec<String> {
        let names: BTreeSet<&str> =
            self.modules.values().map(|module| module.global()).chain(BUILT_IN_MODULES).collect();
        names.into_iter().map(str::to_owned).collect()
    }
}
