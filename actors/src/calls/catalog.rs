//! The operations of a node.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_schemas::{
    Error, ErrorCode,
    fleet::{Access, BUILT_IN_MODULES},
    text::{clip, suggest},
};

use super::mesh;
use crate::{Tool, transitions::directory::Profile};

pub(crate) struct Catalog(BTreeMap<String, Tool>);

impl Catalog {
    pub(crate) fn new(tools: impl IntoIterator<Item = Tool>) -> Self {
        Self(mesh::tools().into_iter().chain(tools).map(|tool| (tool.name.clone(), tool)).collect())
    }

    pub(crate) fn get(&self, operation: &str) -> Option<&Tool> {
        self.0.get(operation)
    }

    /// The globals that a script gets. One that it is not granted still answers, with `Denied`.
    pub(crate) fn modules(&self) -> Vec<String> {
        let modules: BTreeSet<&str> = self.0.values().map(Tool::module).chain(BUILT_IN_MODULES).collect();
        modules.into_iter().map(str::to_owned).collect()
    }

    pub(crate) fn granted<'a>(&'a self, agent: &'a Profile) -> impl Iterator<Item = &'a Tool> {
        self.0.values().filter(|tool| agent.authority.access(tool.module()) >= tool.access)
    }

    /// The operation, if it exists and the agent may call it.
    pub(crate) fn authorise(&self, agent: &Profile, operation: &str) -> Result<&Tool, Error> {
        let Some(tool) = self.get(operation) else {
            let advice = suggest(operation, self.granted(agent).map(|tool| tool.name.as_str()));
            return Err(Error::new(
                ErrorCode::UnknownOperation,
                format!("there is no `{}`; {advice}", clip(operation, 80)),
            ));
        };
        if agent.authority.access(tool.module()) < tool.access {
            let (module, needed) = (tool.module(), if tool.access == Access::Read { "read" } else { "write" });
            let message =
                format!("`{}` may not call `{operation}`: that takes the grant `{module} = \"{needed}\"`", agent.name);
            return Err(Error::new(ErrorCode::Denied, message));
        }
        Ok(tool)
    }
}
