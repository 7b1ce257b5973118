//! The definition of one agent.

use std::{collections::BTreeMap, fmt, path::PathBuf, sync::Arc, time::Duration};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use rhizo_ledger::{Template, TemplateKind, rules::json};
use rhizo_schemas::{
    Error, ErrorCode, Spend,
    fleet::{Access, AgentLimits, Allowance, Cache, Dollars, Expose, Price, Reasoning, Span, Workspace},
};
use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::OutsideAgent;
use crate::{
    handles::{AgentRef, BoxError, Context},
    ports::{Model, ModelInfo},
    schema::Schema,
};

pub(crate) type HandlerFn = dyn Fn(Context, Value) -> BoxFuture<'static, Result<Value, Error>> + Send + Sync;

/// What drives an agent's sessions.
#[derive(Clone)]
pub(crate) enum Executor {
    Script(Arc<str>),
    Handler(Arc<HandlerFn>),
    Model(Arc<dyn Model>),
    /// With what one run of it counts as.
    Outside(Arc<dyn OutsideAgent>, Spend),
    /// The operator runs only its own `exec` passes.
    Operator,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ModelSettings {
    pub(crate) instructions: String,
    pub(crate) expose: Expose,
    pub(crate) price: Option<Price>,
    pub(crate) max_output_tokens: Option<u32>,
    pub(crate) reasoning: Option<Reasoning>,
    pub(crate) context_window: Option<u32>,
    pub(crate) images: bool,
    pub(crate) cache: Option<Cache>,
    pub(crate) retry_for: Option<Duration>,
}

/// One of an agent's models, under the agent's settings.
#[derive(Clone)]
pub(crate) struct Choice {
    pub(crate) model: Arc<dyn Model>,
    /// No other model of the agent has this name.
    pub(crate) name: String,
    pub(crate) provider: Option<String>,
    pub(crate) info: ModelInfo,
}

/// A named member of a [`Fleet`](crate::Fleet), driven by a Rust handler, a script or a model.
///
/// ```
/// use rhizo::{Agent, Context};
///
/// let counter = Agent::handler("counter", async |_: Context, text: String| Ok(text.split_whitespace().count()))
///     .description("Counts the words of a text")
///     .concurrency(16)
///     .replay_safe();
/// ```
#[derive(Clone)]
#[must_use]
pub struct Agent {
    pub(crate) name: String,
    pub(crate) executor: Executor,
    pub(crate) description: String,
    /// What the agent takes, if that is typed.
    pub(crate) input: Option<Arc<Schema>>,
    pub(crate) concurrency: u32,
    pub(crate) grants: BTreeMap<String, Access>,
    pub(crate) folder: Option<PathBuf>,
    pub(crate) workspace: Workspace,
    pub(crate) setup: Vec<String>,
    pub(crate) delegates_to: Option<Vec<String>>,
    pub(crate) remote: bool,
    pub(crate) replay_safe: bool,
    pub(crate) limits: AgentLimits,
    pub(crate) model: ModelSettings,
    pub(crate) fallback: Vec<Arc<dyn Model>>,
}

impl Agent {
    pub(crate) fn new(name: impl Into<String>, executor: Executor) -> Self {
        Self {
            name: name.into(),
            executor,
            description: String::new(),
            input: None,
            concurrency: 4,
            grants: BTreeMap::new(),
            folder: None,
            workspace: Workspace::Project,
            setup: Vec::new(),
            delegates_to: None,
            remote: false,
            replay_safe: false,
            limits: AgentLimits::default(),
            model: ModelSettings::default(),
            fallback: Vec::new(),
        }
    }

    /// An agent whose work is an async function from a task's input to its result.
    ///
    /// If a crash cuts it off, its task fails with `OutcomeUnknown`, unless it is [`replay_safe`](Self::replay_safe).
    pub fn handler<I, O, F, Fut>(name: impl Into<String>, handler: F) -> Self
    where
        I: DeserializeOwned,
        O: Serialize,
        F: Fn(Context, I) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, Error>> + Send + 'static,
    {
        let typed = move |context: Context, input: Value| {
            let started = json::from_value(input, ErrorCode::InvalidInput, "the task's input")
                .map(|input| handler(context, input));
            async move { json::to_value(&started?.await?, ErrorCode::ResultNotJson) }.boxed()
        };
        Self::new(name, Executor::Handler(Arc::new(typed)))
    }

    /// A [handler](Self::handler) in which `?` works on any error.
    ///
    /// An [`Error`] keeps its code. Any other error fails the task with `OperationFailed`, and its sources become causes.
    ///
    /// ```
    /// use rhizo::{Agent, Context};
    ///
    /// let locator = Agent::fallible("locator", async |_: Context, address: String| {
    ///     let address: std::net::IpAddr = address.parse()?;
    ///     Ok(address.is_loopback())
    /// });
    /// ```
    pub fn fallible<I, O, F, Fut>(name: impl Into<String>, handler: F) -> Self
    where
        I: DeserializeOwned,
        O: Serialize,
        F: Fn(Context, I) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, BoxError>> + Send + 'static,
    {
        Self::handler(name, move |context, input| handler(context, input).map_err(Error::from))
    }

    /// A [fallible](Self::fallible) handler with the name and the types of an [`AgentRef`].
    ///
    /// A model that may delegate to the agent is shown the schema of its input.
    pub fn typed<I, O, F, Fut>(agent: AgentRef<I, O>, handler: F) -> Self
    where
        I: DeserializeOwned + JsonSchema,
        O: Serialize,
        F: Fn(Context, I) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, BoxError>> + Send + 'static,
    {
        Self { input: Some(Schema::of_input::<I>()), ..Self::fallible(agent.name(), handler) }
    }

    /// An agent whose work is JavaScript: the body of an async function that sees `task`.
    pub fn script(name: impl Into<String>, source: impl Into<Arc<str>>) -> Self {
        Self::new(name, Executor::Script(source.into()))
    }

    /// An agent driven by a model.
    pub fn model(name: impl Into<String>, model: impl Model + 'static) -> Self {
        Self::new(name, Executor::Model(Arc::new(model)))
    }

    /// What the other agents are told of it.
    pub fn description(self, description: impl Into<String>) -> Self {
        Self { description: description.into(), ..self }
    }

    /// How many tasks it works on at once. Default 4. A task that waits for a reply does not count.
    pub fn concurrency(self, concurrency: u32) -> Self {
        Self { concurrency, ..self }
    }

    /// Sets its access to the module with this id. By default it can read `files` and use `mesh`.
    pub fn grant(mut self, module: impl Into<String>, access: Access) -> Self {
        self.grants.insert(module.into(), access);
        self
    }

    /// Keeps `files` to this part of the workspace.
    pub fn folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// Gives each of its sessions a fresh folder or a git worktree, under the mesh's state folder.
    pub fn workspace(self, workspace: Workspace) -> Self {
        Self { workspace, ..self }
    }

    /// A program and its arguments that prepare each of those, outside the sandbox and before the agent has written there.
    pub fn setup(self, command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { setup: command.into_iter().map(Into::into).collect(), ..self }
    }

    /// The members that it may address, besides those that it spawns. Default: all.
    pub fn delegates_to(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { delegates_to: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Lets other nodes address it.
    pub fn remote(self) -> Self {
        Self { remote: true, ..self }
    }

    /// Lets its handler start again after a crash.
    ///
    /// Its calls and delegations, reads too, then get the answers that they had, in the same order. If it asks for
    /// another effect in place of one that it had, it ends as `ReplayDiverged` before that effect. Whatever it does
    /// without its [`Context`](crate::Context) happens again.
    pub fn replay_safe(self) -> Self {
        Self { replay_safe: true, ..self }
    }

    /// The longest that it may have a task, whatever deadline the sender gave.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.limits.timeout = Some(Span(timeout));
        self
    }

    /// What its model is told before any task.
    pub fn instructions(mut self, instructions: impl Into<String>) -> Self {
        self.model.instructions = instructions.into();
        self
    }

    /// Offers its model only `execute`, or only direct tools.
    pub fn expose(mut self, expose: Expose) -> Self {
        self.model.expose = expose;
        self
    }

    /// Adds a model to go on with, in the same conversation and budget, when those before it fail.
    ///
    /// A fallback has its own price and limits, from [`Model::info`].
    pub fn fallback(mut self, model: impl Model + 'static) -> Self {
        self.fallback.push(Arc::new(model));
        self
    }

    /// How long it waits out its models' passing failures, for each response. Default: 30 minutes.
    pub fn retry_for(mut self, time: Duration) -> Self {
        self.model.retry_for = Some(time);
        self
    }

    /// How long providers are asked to cache its conversations. An hour suits an agent that waits for others.
    pub fn cache(mut self, cache: Cache) -> Self {
        self.model.cache = Some(cache);
        self
    }

    /// What its model costs.
    pub fn price(mut self, price: Price) -> Self {
        self.model.price = Some(price);
        self
    }

    /// Limits what it, and the agents copied from it, may spend on its model in each period.
    pub fn allowance(mut self, change: impl FnOnce(&mut Allowance)) -> Self {
        let mut allowance = self.limits.allowance();
        change(&mut allowance);
        self.limits.requests = allowance.requests;
        self.limits.tokens = allowance.tokens;
        self.limits.cost_usd = allowance.cost_usd.map(Dollars);
        self.limits.per = Some(Span(allowance.per));
        self
    }

    /// How hard its model thinks.
    pub fn reasoning(mut self, reasoning: Reasoning) -> Self {
        self.model.reasoning = Some(reasoning);
        self
    }

    /// The most tokens of one response. Default: the model's own limit if that is known, or else 16,384.
    pub fn max_output_tokens(mut self, tokens: u32) -> Self {
        self.model.max_output_tokens = Some(tokens.max(1));
        self
    }

    /// The tokens that its model can attend to. A conversation is summarised before it fills them.
    pub fn context_window(mut self, tokens: u32) -> Self {
        self.model.context_window = Some(tokens);
        self
    }

    /// Says that its model takes images. Without this, `images.view` is refused.
    pub fn image_input(mut self) -> Self {
        self.model.images = true;
        self
    }

    /// Its model and then its fallbacks. An agent without a model has none.
    pub(crate) fn models(&self) -> Vec<Choice> {
        let Executor::Model(first) = &self.executor else { return Vec::new() };
        let own = &self.model;
        let mut choices: Vec<Choice> = Vec::new();
        for model in [first].into_iter().chain(&self.fallback) {
            let mut info = model.info();
            info.reasoning = own.reasoning.or(info.reasoning);
            info.cache = own.cache.or(info.cache);
            info.retry_for = own.retry_for.or(info.retry_for);
            if choices.is_empty() {
                if let Some(price) = own.price {
                    info.tariffs = vec![price.into()];
                    info.is_price_assumed = false;
                }
                info.context_window = own.context_window.or(info.context_window);
                info.max_output_tokens = own.max_output_tokens.or(info.max_output_tokens);
                info.images |= own.images;
            }
            let mut name = info.name.clone().unwrap_or_else(|| format!("model {}", choices.len() + 1));
            if choices.iter().any(|choice| choice.name == name) {
                name += &format!(" ({})", choices.len() + 1);
            }
            let provider = model.provider().map(|(provider, _)| provider);
            choices.push(Choice { model: model.clone(), name, provider, info });
        }
        choices
    }

    /// What the ledger has to know of the agent.
    pub(crate) fn template(&self) -> Template {
        Template {
            kind: self.kind(),
            description: self.description.clone(),
            input: self.input.as_ref().map(|schema| schema.json().clone()),
            remote: self.remote,
            grants: self.grants.clone(),
            folder: self.folder.clone(),
            workspace: self.workspace,
            delegates_to: self.delegates_to.clone(),
            limits: self.limits.clone(),
        }
    }

    fn kind(&self) -> TemplateKind {
        match self.executor {
            Executor::Model(_) => TemplateKind::Model,
            Executor::Outside(..) => TemplateKind::Outside,
            Executor::Script(_) | Executor::Handler(_) | Executor::Operator => TemplateKind::Code,
        }
    }

    pub(crate) fn converses(&self) -> bool {
        self.kind().converses()
    }

    /// Whether a session of the agent is lost if it is cut off.
    pub(crate) fn runs_once(&self) -> bool {
        matches!(self.executor, Executor::Handler(_) | Executor::Outside(..)) && !self.replay_safe
    }

    /// Whether images may be collected for it. Only a model can object to one.
    pub(crate) fn takes_images(&self) -> bool {
        self.models().first().is_none_or(|first| first.info.images)
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agent").field("name", &self.name).field("grants", &self.grants).finish_non_exhaustive()
    }
}
