//! The definition of a group of operations.

use std::{fmt, path::Path, sync::Arc};

use rhizo_schemas::fleet::{Access, BUILT_IN_MODULES};

use super::{Tool, ToolSource};
use crate::ports::Leased;

type Gate = dyn Fn(&str) -> bool + Send + Sync;
type OpenSource = dyn Fn() -> Arc<dyn ToolSource> + Send + Sync;
pub(crate) type Briefing = dyn Fn(&Workplace<'_>) -> Vec<String> + Send + Sync;

/// Where a session works, for a module to describe to its model.
#[derive(Debug)]
#[non_exhaustive]
pub struct Workplace<'a> {
    /// Its grant for `files`.
    pub files: Access,
    /// Its grant for `shell`.
    pub shell: Access,
    /// Whether it is an outside agent, which runs commands by itself.
    pub has_own_tools: bool,
    /// The part of its workspace that it is kept to.
    pub folder: Option<&'a Path>,
    /// Its worktree or fresh folder.
    pub leased: Option<&'a Leased>,
    /// Whether that was made for another task, and holds its work.
    pub is_given: bool,
    /// Whether any agent of the fleet works in worktrees.
    pub others_have_worktrees: bool,
}

/// Tools that are granted together, and that scripts reach through one name.
///
/// ```
/// use rhizo::{CallContext, Module, Tool};
/// use serde_json::Value;
///
/// let count = Tool::new("count", "Count the open tickets.", async |_: CallContext, _: Value| Ok(3));
/// let tickets = Module::new("tickets").description("The help desk").tool(count.read_only().replay_safe());
/// ```
#[derive(Clone)]
#[must_use]
pub struct Module {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) description: String,
    /// What its source says of how to use its tools.
    pub(crate) instructions: String,
    pub(crate) shared_grant: Option<String>,
    pub(crate) gate: Option<Arc<Gate>>,
    pub(crate) tools: Vec<Tool>,
    pub(crate) source: Option<Arc<OpenSource>>,
    /// Its tools are named by someone else, so any name goes and a dot in one is no namespace.
    pub(crate) foreign: bool,
    pub(crate) secrets: Vec<String>,
    pub(crate) briefing: Option<Arc<Briefing>>,
}

impl Module {
    /// An empty module. [Grants](crate::Agent::grant) use its `id`, and scripts the same with `_` for `-`.
    pub fn new(id: impl Into<String>) -> Self {
        let id = id.into();
        Self {
            name: id.replace('-', "_"),
            id,
            description: String::new(),
            instructions: String::new(),
            shared_grant: None,
            gate: None,
            tools: Vec::new(),
            source: None,
            foreign: false,
            secrets: Vec::new(),
            briefing: None,
        }
    }

    /// Sets the name that scripts see. With dots it nests, as in `github.repos`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// What models are told of it.
    pub fn description(self, description: impl Into<String>) -> Self {
        Self { description: description.into(), ..self }
    }

    /// Lets the grant of the module with this id stand for this one too. A grant of its own can only lower that.
    pub fn shares_grant(self, id: impl Into<String>) -> Self {
        Self { shared_grant: Some(id.into()), ..self }
    }

    /// Hides it from an agent, whatever its grants, while `is_open` says no to that agent's name.
    ///
    /// It is asked at each call. For a spawned agent it must say yes to the template, and to those of the creators.
    pub fn gate(self, is_open: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self { gate: Some(Arc::new(is_open)), ..self }
    }

    /// Adds a tool, named without the module.
    pub fn tool(mut self, tool: Tool) -> Self {
        self.tools.push(tool);
        self
    }

    /// Takes its tools from a source that each node opens for itself. `secrets` are what that source is given.
    pub fn sourced(self, secrets: Vec<String>, open: impl Fn() -> Arc<dyn ToolSource> + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(open)), foreign: true, secrets, ..self }
    }

    /// Adds facts, a sentence or two each, to what every model is told of where it works.
    pub fn briefing(self, facts: impl Fn(&Workplace<'_>) -> Vec<String> + Send + Sync + 'static) -> Self {
        Self { briefing: Some(Arc::new(facts)), ..self }
    }

    pub(crate) fn is_built_in(&self) -> bool {
        BUILT_IN_MODULES.contains(&self.id.as_str())
    }

    /// What scripts call one of its tools.
    pub(crate) fn path_of(&self, tool: &Tool) -> String {
        format!("{}.{}", self.name, tool.name)
    }

    /// The rest of `path`, if it is under this module's name.
    pub(crate) fn holds<'a>(&self, path: &'a str) -> Option<&'a str> {
        path.strip_prefix(&self.name)?.strip_prefix('.')
    }

    /// The global that it is, or is under.
    pub(crate) fn global(&self) -> &str {
        self.name.split('.').next().unwrap_or_default()
    }
}

/// Puts each tool into the module that its name starts with, or into a new one.
pub(crate) fn gather(mut modules: Vec<Module>, loose: impl IntoIterator<Item = Tool>) -> Vec<Module> {
    for mut tool in loose {
        let holders = modules.iter().enumerate().filter(|(_, module)| module.holds(&tool.name).is_some());
        let place = holders.max_by_key(|(_, module)| module.name.len()).map(|(place, _)| place).unwrap_or_else(|| {
            let id = tool.name.split('.').next().unwrap_or_default();
            modules.push(Module::new(id).name(id));
            modules.len() - 1
        });
        tool.name = modules[place].holds(&tool.name).unwrap_or_default().into();
        modules[place].tools.push(tool);
    }
    modules
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module").field("id", &self.id).field("tools", &self.tools).finish_non_exhaustive()
    }
}
