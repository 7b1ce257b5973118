//! A fleet as a simulation reads it, to judge the runtime by what the user wrote.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use rhizo_schemas::{
    Error, ErrorCode, Spend,
    fleet::{Access, Allowance, Limits},
};

use super::{Executor, Fleet, Module, Tool, gather};
use crate::{
    Assignment,
    executors::is_irreplaceable,
    ports::{Message, Model, ModelInfo, ModelRequest, Outsider},
};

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
    /// What it may spend.
    pub allowance: Allowance,
    /// Whether a model or an outside agent drives it.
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
                allowance: agent.limits.allowance(),
                has_model: agent.converses(),
            };
            (agent.name.clone(), outline)
        });
        Outline {
            agents: agents.collect(),
            tools: self
                .modules()
                .iter()
                .flat_map(|module| module.tools.iter().map(|tool| module.path_of(tool)))
                .collect(),
            limits: self.limits,
        }
    }

    /// Puts these tools into the modules that their names start with, unless they are there already.
    #[doc(hidden)]
    pub fn fill(modules: Vec<Module>, tools: impl Iterator<Item = Tool>) -> Vec<Module> {
        let has =
            |path: &String| modules.iter().any(|module| module.tools.iter().any(|it| module.path_of(it) == *path));
        let new: Vec<Tool> = tools.filter(|tool| !has(&tool.name)).collect();
        gather(modules, new)
    }

    /// Cuts it off from the world: no module has a source, and `stub` replaces each model.
    ///
    /// `stub` is given the agent's name, the model's place among the agent's models, and what is known of the model.
    #[doc(hidden)]
    pub fn simulated(mut self, stub: impl Fn(&str, usize, ModelInfo) -> Arc<dyn Model>) -> Self {
        for module in &mut self.modules {
            (module.source, module.secrets) = (None, Vec::new());
        }
        for agent in self.agents.iter_mut().filter(|agent| agent.converses()) {
            let agent = Arc::make_mut(agent);
            if let Executor::Outside(program, estimate) = &mut agent.executor {
                *program = Arc::new(Played(stub(&agent.name, 0, ModelInfo::default()), *estimate));
                continue;
            }
            let models = agent.models().into_iter().enumerate();
            agent.fallback = models.map(|(place, choice)| stub(&agent.name, place, choice.info)).collect();
            agent.executor = Executor::Model(agent.fallback.remove(0));
        }
        self
    }
}

/// An outside agent whose whole run is one response of a model.
struct Played(Arc<dyn Model>, Spend);

#[async_trait]
impl Outsider for Played {
    async fn run(&self, assignment: &Assignment) -> Result<String, Error> {
        let request = ModelRequest {
            system: assignment.instructions.clone(),
            messages: vec![Message::User { text: assignment.task.clone() }],
            max_output_tokens: (self.1.output_tokens as u32).max(1),
            task: Some(assignment.context.task()),
            ..ModelRequest::default()
        };
        assignment.report(|run| run.began = true);
        let response =
            self.0.respond(&request).await.map_err(|error| Error::new(ErrorCode::ModelFailed, error.message))?;
        assignment.report(|run| run.tokens = response.tokens.map(|tokens| (tokens.input, tokens.output)));
        Ok(response.text)
    }
}
