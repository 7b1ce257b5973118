//! What a node runs: agents, tools and limits. A fleet file and Rust code both end up here.

mod agent;
mod extension;
mod module;
pub(crate) mod naming;
mod outline;
mod tool;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use rhizo_schemas::{
    Error, ErrorCode, Name,
    fleet::{Access, BUILT_IN_MODULES, Expose, Limits, Workspace},
    text::suggest,
};
use serde_json::Value;

pub(crate) use self::module::Briefing;
pub use self::{
    agent::Agent,
    extension::Extension,
    module::{Module, Workplace},
    naming::is_free_global,
    outline::{AgentOutline, Outline},
    tool::{Clearance, Tool},
};
pub(crate) use self::{
    agent::{Choice, Executor, ModelSettings},
    module::gather,
    tool::{Invoke, Nature},
};
use crate::{
    CallContext,
    rules::{authority::relative_path, redact::Redactor},
};

pub(crate) type Guard = Arc<dyn Fn(&CallContext, &Value) -> Result<(), String> + Send + Sync>;

/// Agents, their tools and their limits. The same fleet runs in production and in a simulation.
#[derive(Clone, Default)]
#[must_use]
pub struct Fleet {
    pub(crate) agents: Vec<Arc<Agent>>,
    modules: Vec<Module>,
    /// Those that were added without a module.
    tools: Vec<Tool>,
    pub(crate) guards: Vec<Guard>,
    pub(crate) extensions: Vec<Arc<Extension>>,
    redactor: Redactor,
    pub(crate) instructions: String,
    pub(crate) limits: Limits,
    /// Whether a name that is none of its agents' may be found on another node.
    is_in_mesh: bool,
}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fleet").field("agents", &self.agents).field("modules", &self.modules()).finish_non_exhaustive()
    }
}

/// Something wrong with a fleet.
#[derive(Debug)]
pub struct Flaw {
    /// Where it would be in a fleet file, such as `agents`, `lead`, `folder`.
    pub path: Vec<String>,
    /// What is wrong.
    pub message: String,
}

impl Flaw {
    fn at(path: &[&str], message: impl Into<String>) -> Self {
        Self { path: path.iter().map(|&segment| segment.into()).collect(), message: message.into() }
    }
}

impl From<Flaw> for Error {
    fn from(flaw: Flaw) -> Self {
        Self::new(ErrorCode::InvalidConfig, format!("`{}`: {}", flaw.path.join("."), flaw.message))
    }
}

impl Fleet {
    /// An empty fleet with the default limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an agent.
    pub fn agent(mut self, agent: Agent) -> Self {
        self.agents.push(Arc::new(agent));
        self
    }

    /// Adds a tool named `module.operation`. Only agents that are [granted](Agent::grant) that module can call it.
    pub fn tool(mut self, tool: Tool) -> Self {
        self.tools.push(tool);
        self
    }

    /// Adds a module of tools.
    pub fn module(mut self, module: impl Into<Module>) -> Self {
        self.modules.push(module.into());
        self
    }

    /// Adds a check of every call, after its grant and its schema. `Err` denies the call, with that reason.
    ///
    /// Guards run in the order added, and the first refusal stands. One that panics refuses.
    pub fn guard(mut self, guard: impl Fn(&CallContext, &Value) -> Result<(), String> + Send + Sync + 'static) -> Self {
        self.guards.push(Arc::new(guard));
        self
    }

    /// Masks this text in whatever leaves a pass or goes to a model. It must be at least 6 bytes long to be masked.
    ///
    /// The keys of the fleet's models and MCP servers are masked already.
    pub fn secret(mut self, secret: impl Into<String>) -> Self {
        self.redactor.add_secret(secret.into());
        self
    }

    /// Rewrites each string in those same places, after the secrets are masked.
    pub fn redact(mut self, rewrite: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        self.redactor.add_hook(Arc::new(rewrite));
        self
    }

    /// What every model is told before its agent's own instructions, such as a project's AGENTS.md.
    pub fn instructions(self, instructions: impl Into<String>) -> Self {
        Self { instructions: instructions.into(), ..self }
    }

    /// How many requests each model provider may have at once.
    pub(crate) fn providers(&self) -> BTreeMap<String, u32> {
        let mut providers = BTreeMap::new();
        for choice in self.agents.iter().flat_map(|agent| agent.models()) {
            if let Some((name, most)) = choice.model.provider() {
                let lowest = providers.entry(name).or_insert(most);
                *lowest = most.min(*lowest).max(1);
            }
        }
        providers
    }

    /// Its modules, with the loose tools put into theirs.
    pub(crate) fn modules(&self) -> Vec<Module> {
        gather(self.modules.clone(), self.tools.iter().cloned())
    }

    pub(crate) fn redactor(&self) -> Redactor {
        let mut redactor = self.redactor.clone();
        let of_models = self.agents.iter().flat_map(|agent| match &agent.executor {
            Executor::Outside(program, _) => program.secrets(),
            _ => agent.models().iter().flat_map(|choice| choice.model.secrets()).collect(),
        });
        let of_modules = self.modules.iter().flat_map(|module| module.secrets.clone());
        of_models.chain(of_modules).for_each(|secret| redactor.add_secret(secret));
        redactor
    }

    /// Says that there are other nodes.
    #[doc(hidden)]
    pub fn in_mesh(self, is_in_mesh: bool) -> Self {
        Self { is_in_mesh, ..self }
    }

    /// Changes the limits.
    pub fn limits(mut self, change: impl FnOnce(&mut Limits)) -> Self {
        change(&mut self.limits);
        self
    }

    /// The agents' names, in the order added.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.agents.iter().map(|agent| agent.name.as_str())
    }

    /// The first agent whose settings need a workspace.
    #[doc(hidden)]
    pub fn first_with_files(&self) -> Option<&str> {
        let wants = |agent: &Agent| {
            agent.folder.is_some() || ["files", "shell"].iter().any(|id| agent.grants.get(*id) > Some(&Access::None))
        };
        self.agents.iter().find(|agent| wants(agent)).map(|agent| agent.name.as_str())
    }

    /// The first agent that has a workspace of its own.
    #[doc(hidden)]
    pub fn first_with_place(&self) -> Option<&str> {
        self.agents.iter().find(|agent| agent.workspace != Workspace::Project).map(|agent| agent.name.as_str())
    }

    /// Finds the first thing that would keep this fleet from working.
    #[doc(hidden)]
    pub fn check(&self, has_engine: bool) -> Result<(), Flaw> {
        check_limits(&[], &self.limits)?;
        let modules = self.modules();
        naming::check(&modules.iter().collect::<Vec<_>>())?;
        let mut names = BTreeSet::new();
        if let Some(twice) = self.names().find(|name| !names.insert(*name)) {
            return Err(Flaw::at(&["agents", twice], "two agents have this name; rename one"));
        }
        self.agents.iter().try_for_each(|agent| self.check_agent(agent, &names, &modules, has_engine))
    }

    fn check_agent(
        &self,
        agent: &Agent,
        names: &BTreeSet<&str>,
        modules: &[Module],
        has_engine: bool,
    ) -> Result<(), Flaw> {
        let flaw = |keys: &[&str], message: &str| Err(Flaw::at(&[&["agents", &agent.name], keys].concat(), message));
        match agent.name.parse::<Name>() {
            Err(error) => return flaw(&[], &error.message),
            Ok(name) if name.is_operator() => return flaw(&[], "that name is kept for you; choose another"),
            Ok(_) => {}
        }
        if agent.description.len() > 4096 {
            return flaw(&["description"], "must be at most 4 KiB; put the rest in the instructions");
        }
        if agent.concurrency == 0 {
            return flaw(&["concurrency"], "must be at least 1");
        }
        if agent.folder.as_deref().is_some_and(|folder| relative_path(folder).is_none()) {
            return flaw(&["folder"], "must be a relative path inside the workspace");
        }
        if !agent.setup.is_empty() && agent.workspace == Workspace::Project {
            return flaw(&["setup"], "is only for a `workspace` that is \"worktree\" or \"fresh\"");
        }
        let known = |name: &str| self.is_in_mesh || name.contains('@') || name == "operator" || names.contains(name);
        if let Some(unknown) = agent.delegates_to.iter().flatten().find(|name| !known(name)) {
            return flaw(
                &["delegates_to"],
                &format!("no agent is named `{unknown}`; {}", suggest(unknown, self.names())),
            );
        }
        let modules = || BUILT_IN_MODULES.into_iter().chain(modules.iter().map(|module| module.id.as_str()));
        if let Some(unknown) = agent.grants.keys().find(|module| modules().all(|known| known != *module)) {
            let modules: BTreeSet<&str> = modules().collect();
            return flaw(&["tools", unknown], &format!("no such module; {}", suggest(unknown, modules)));
        }
        let limits = agent.limits.table().over(self.limits);
        check_limits(&["agents", &agent.name], &limits)?;
        let needs_engine = "needs JavaScript: turn on the `js` feature";
        match &agent.executor {
            Executor::Script(_) if !has_engine => flaw(&["script"], needs_engine),
            Executor::Model(_) if agent.model.expose == Expose::Code && !has_engine => flaw(&["expose"], needs_engine),
            Executor::Model(_) => {
                let has_dollar_limit =
                    limits.cost_usd.or(limits.mesh.cost_usd).or(agent.limits.allowance().cost_usd).is_some();
                for (place, Choice { info, .. }) in agent.models().iter().enumerate() {
                    if has_dollar_limit && info.tariffs.is_empty() {
                        let model = info.name.as_ref().map_or("this model".into(), |name| format!("`{name}`"));
                        let key = if place == 0 { "model" } else { "fallback" };
                        return flaw(&[key], &format!("a limit in dollars needs the `price` of {model}"));
                    }
                    if info.tariffs.iter().any(|tariff| !tariff.price.is_valid()) {
                        return flaw(&["price"], "must not be negative");
                    }
                }
                Ok(())
            }
            _ if !agent.fallback.is_empty() => flaw(&["fallback"], "it is only for an agent with a model"),
            Executor::Outside(..)
                if ModelSettings { instructions: String::new(), ..agent.model.clone() } == ModelSettings::default() =>
            {
                Ok(())
            }
            _ if agent.model != ModelSettings::default() => flaw(
                &[],
                "`instructions`, `expose`, `reasoning` and other settings of a model are only for an agent with a model",
            ),
            _ => Ok(()),
        }
    }
}

fn check_limits(table: &[&str], limits: &Limits) -> Result<(), Flaw> {
    let Some((key, message)) = limits.flaw() else { return Ok(()) };
    let path: Vec<&str> = table.iter().copied().chain(["limits"]).chain(key.split('.')).collect();
    Err(Flaw::at(&path, message))
}
