//! What a node runs: agents, tools and limits. A fleet file and Rust code both end up here.

mod agent;
pub mod assembly;
mod check;
mod extension;
mod hook;
mod module;
pub(crate) mod naming;
mod outside;
mod profile;
mod schedule;
mod source;
mod tool;

use std::{collections::BTreeMap, fmt, sync::Arc};

use rhizo_schemas::fleet::Limits;
use serde_json::Value;

pub use self::{
    agent::Agent,
    assembly::{AgentOutline, Outline},
    check::Flaw,
    extension::Extension,
    hook::{Hook, HookAnswer, HookTarget, HookedCall},
    module::{Module, Workplace},
    naming::is_free_global,
    outside::OutsideAgent,
    schedule::Schedule,
    source::{Listing, ToolSource},
    tool::{ApprovalNeed, Tool},
};
pub(crate) use self::{
    agent::{Choice, Executor},
    module::Briefing,
    profile::Profile,
    tool::{Invoke, Nature},
};
use crate::{
    handles::{CallContext, TypeMap},
    rules::redact::Redactor,
};

pub(crate) type Guard = Arc<dyn Fn(&CallContext, &Value) -> Result<(), String> + Send + Sync>;

/// Agents, their tools and their limits. The same fleet runs in production and in a simulation.
///
/// ```
/// use rhizo::{Access, Agent, CallContext, Context, Fleet, Tool};
/// use serde_json::{Value, json};
///
/// let rate = Tool::new("bank.rate", "Today's rate.", async |_: CallContext, _: Value| Ok(1.07));
/// let teller = Agent::handler("teller", async |cx: Context, euros: f64| {
///     Ok(euros * cx.call::<f64>("bank.rate", json!({})).await?)
/// });
/// let fleet = Fleet::new().tool(rate.read_only()).agent(teller.grant("bank", Access::Read));
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Fleet {
    pub(crate) agents: Vec<Arc<Agent>>,
    modules: Vec<Module>,
    /// Those that were added without a module.
    tools: Vec<Tool>,
    pub(crate) guards: Vec<Guard>,
    pub(crate) extensions: Vec<Arc<Extension>>,
    pub(crate) schedules: Vec<Schedule>,
    pub(crate) hooks: Vec<Hook>,
    redactor: Redactor,
    pub(crate) instructions: String,
    pub(crate) limits: Limits,
    pub(crate) state: TypeMap,
    /// Whether a name that is none of its agents' may be found on another node.
    is_in_mesh: bool,
}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fleet").field("agents", &self.agents).field("modules", &self.modules()).finish_non_exhaustive()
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

    /// Adds a task that the mesh sends by itself.
    pub fn schedule(mut self, schedule: Schedule) -> Self {
        self.schedules.push(schedule);
        self
    }

    /// Shares a value with every handler and tool, which get it by its type. It replaces any other of that type.
    ///
    /// ```
    /// use std::sync::atomic::{AtomicU32, Ordering};
    ///
    /// use rhizo::{Agent, Context, Fleet};
    ///
    /// struct Visits(AtomicU32);
    ///
    /// let counter = Agent::handler("counter", async |cx: Context, (): ()| {
    ///     Ok(cx.state::<Visits>()?.0.fetch_add(1, Ordering::Relaxed))
    /// });
    /// let fleet = Fleet::new().state(Visits(AtomicU32::new(0))).agent(counter);
    /// ```
    pub fn state<T: Send + Sync + 'static>(mut self, value: T) -> Self {
        self.state.insert(Arc::new(value));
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
        module::gather(self.modules.clone(), self.tools.iter().cloned())
    }

    pub(crate) fn redactor(&self) -> Redactor {
        let mut redactor = self.redactor.clone();
        let of_models = self.agents.iter().flat_map(|agent| match &agent.executor {
            Executor::Outside(program, _) => program.secrets(),
            _ => agent.models().iter().flat_map(|choice| choice.model.secrets()).collect(),
        });
        let of_modules = self.modules.iter().flat_map(|module| module.secrets.clone());
        for secret in of_models.chain(of_modules) {
            redactor.add_secret(secret);
        }
        redactor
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
}
