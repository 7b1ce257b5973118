//! A fleet as a simulation reads it, to judge the runtime by what the user wrote.

use std::{collections::BTreeMap, sync::Arc};

use rhizo_schemas::fleet::{Access, Limits};

use super::{Executor, Fleet};
use crate::{executors::is_irreplaceable, ports::Model};

/// A fleet's settings, without its code.
#[derive(Clone, Debug)]
pub struct Outline {
    /// By name.
    pub agents: BTreeMap<String, AgentOutline>,
    /// The names of its tools.
    pub tools: Vec<String>,
    /// Its limits.
    pub limits: Limits,
}

/// One agent's settings, as they were given.
#[derive(Clone, Debug)]
pub struct AgentOutline {
    /// Without the defaults.
    pub grants: BTreeMap<String, Access>,
    /// `None` means all.
    pub delegates_to: Option<Vec<String>>,
    /// Whether other nodes may address it.
    pub remote: bool,
    /// Whether it is a handler that is not replay-safe.
    pub runs_once: bool,
    /// Whether a model drives it.
    pub has_model: bool,
}

impl Fleet {
    /// Its settings.
    #[doc(hidden)]
    pub fn outline(&self) -> Outline {
        let agents = self.agents.iter().map(|agent| {
            let outline = AgentOutline {
                grants: agent.grants.clone(),
                delegates_to: agent.delegates_to.clone(),
                remote: agent.remote,
                runs_once: is_irreplaceable(agent),
                has_model: matches!(agent.executor, Executor::Model(_)),
            };
            (agent.name.clone(), outline)
        });
        Outline {
            agents: agents.collect(),
            tools: self.tools.iter().map(|tool| tool.name.clone()).collect(),
            limits: self.limits,
        }
    }

    /// Replaces every model with the one that `model` gives for its agent's name.
    #[doc(hidden)]
    pub fn with_models(mut self, model: impl Fn(&str) -> Arc<dyn Model>) -> Self {
        for agent in self.agents.iter_mut().filter(|agent| matches!(agent.executor, Executor::Model(_))) {
            Arc::make_mut(agent).executor = Executor::Model(model(&agent.name));
        }
        self
    }
}
