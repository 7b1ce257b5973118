//! An extension as a fleet has it: its code, and what its user has let it do.

use std::{collections::BTreeSet, sync::Arc};

use rhizo_schemas::{Capability, Error, ErrorCode, Manifest};
use serde_json::{Value, json};

use super::{Module, Tool};
use crate::handles::CallContext;

/// One activation of an extension.
#[derive(Debug)]
pub struct Extension {
    /// Its name.
    pub name: String,
    /// Its manifest and its JavaScript, or why they cannot be loaded.
    pub code: Result<(Manifest, Arc<str>), String>,
    /// Whether it is a method. A task fails without its method, and goes on without any other.
    pub is_method: bool,
    /// What it may do.
    pub capabilities: BTreeSet<Capability>,
    /// The agents that it is active for. `None` means all.
    pub agents: Option<BTreeSet<String>>,
}

impl Extension {
    pub(crate) fn may(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability)
    }

    pub(crate) fn require(&self, capability: Capability) -> Result<(), Error> {
        if self.may(capability) {
            return Ok(());
        }
        let message = format!("the extension `{}` lacks the capability `{capability}`", self.name);
        Err(Error::new(ErrorCode::Denied, message).ran(false))
    }

    pub(crate) fn is_for(&self, agent: &str) -> bool {
        self.agents.as_ref().map_or(agent != "operator", |agents| agents.contains(agent))
    }

    /// Its hooks commit with their results, so each of its tools is safe to call again.
    pub(super) fn module(&self) -> Option<Module> {
        let (manifest, _) = self.code.as_ref().ok().filter(|(manifest, _)| !manifest.tools.is_empty())?;
        let tools = manifest.tools.iter().map(|(name, tool)| {
            let names = Arc::new((self.name.clone(), name.to_string()));
            let run = move |call: CallContext, input: Value| {
                let names = names.clone();
                async move { call.host.run_extension_tool(&call.key, &names.0, &names.1, input).await }
            };
            let schema = tool.input.clone().unwrap_or_else(|| json!({ "type": "object" }));
            Tool::new(name.as_str(), &tool.description, run).input_schema(schema).replay_safe().in_order()
        });
        // Without the capability they still answer, with `Denied`.
        let is_open = self.may(Capability::RunTools);
        Some(
            tools.fold(Module::new(&self.name).description(&manifest.description).gate(move |_| is_open), Module::tool),
        )
    }
}
