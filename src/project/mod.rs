//! A folder as the `rhizo` command sees it: its `rhizo.toml` and the user's settings, trust, skills, extensions, MCP
//! servers and outside agents, and its state.
//!
//! ```no_run
//! use rhizo::{Project, project::LoadOptions};
//!
//! # async fn example() -> Result<(), rhizo::Error> {
//! let project = Project::open("my-repository")?;
//! let mesh = project.mesh(&LoadOptions::default())?.start().await?;
//! let answer = mesh.delegate("lead", "Fix the failing test").await?;
//! # Ok(()) }
//! ```

mod binding;
mod console;
mod diagnosis;
mod expectations;
mod extensions;
mod init;
mod load;
mod recipes;
mod recording;
mod rules;
mod scenario;
mod servers;
mod state_folder;
mod trust;
mod work;

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use rhizo_ledger::queries::{Costs, Gauge};
pub use rhizo_schemas::{
    Capability,
    fleet::{Dollars, Moment, Span},
};
use rhizo_schemas::{Error, ErrorCode, TaskId};

pub use self::{
    console::Console,
    diagnosis::{Check, Diagnosis},
    extensions::{EnableOptions, ExtensionEntry},
    init::Starter,
    load::{LoadOptions, Needs},
    recording::RecordedFiles,
    rules::RuleMatch,
    servers::{NewServer, ServerStatus},
};
pub(crate) use self::{
    load::{Loaded, stamp},
    state_folder::{EMBEDDED_FLEET, SERVICE_LOG},
    trust::list as list_claims,
};
use crate::{
    Records,
    control::Hello,
    disk::real_path,
    settings::{Layer, Overrides, Settings, additions::Additions, import},
    state::{self, LEDGER},
    tools::shell::program,
    typed_files::read_instructions,
};
pub use crate::{
    extensions::{activation::Activation, registry::Installed},
    settings::{origins::Origin, trust::Claim},
    tools::shell::{rules::Rule, sandbox::Promise},
    typed_files::{decode, read_text},
    workspaces::{Cleanup, KeptWorkspace},
};

const FLEET_FILE: &str = "rhizo.toml";

/// A project's folder, its fleet file and its state. See the [module](self) for an example.
///
/// Each method reads the files anew, so a `Project` never goes stale.
#[derive(Clone)]
pub struct Project {
    root: PathBuf,
    /// The file that is used in place of `rhizo.toml`.
    other_fleet: Option<PathBuf>,
    state: PathBuf,
    /// Whether the caller has named the state folder. Otherwise it is under Rhizo's home.
    is_state_named: bool,
    rhizo_command: Option<PathBuf>,
    console: Option<Arc<dyn Console>>,
}

/// Finding a project.
impl Project {
    /// The project in exactly this folder, which need not have a `rhizo.toml`.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, Error> {
        Self::at(real_folder(folder.as_ref())?, None)
    }

    /// The project in exactly this folder, with its state in `state_dir` and not under Rhizo's home.
    pub fn open_with_state(folder: impl AsRef<Path>, state_dir: impl AsRef<Path>) -> Result<Self, Error> {
        Self::at(real_folder(folder.as_ref())?, Some(state_folder::named(state_dir.as_ref())?))
    }

    /// The nearest folder, from this one upward, that has a `rhizo.toml`. If none has, this one.
    pub fn find_root(start: impl AsRef<Path>) -> Result<PathBuf, Error> {
        let start = real_folder(start.as_ref())?;
        Ok(start.ancestors().find(|folder| folder.join(FLEET_FILE).is_file()).unwrap_or(&start).to_owned())
    }

    fn at(root: PathBuf, named_state: Option<PathBuf>) -> Result<Self, Error> {
        let is_state_named = named_state.is_some();
        let state = match named_state {
            Some(state) => state,
            None => binding::state_of(&state_folder::all_states()?, &root),
        };
        let rhizo_command = program::on_path("rhizo", |folder| !program::is_inside(folder, &root));
        Ok(Self { root, other_fleet: None, state, is_state_named, rhizo_command, console: None })
    }

    /// Uses this file in place of the project's `rhizo.toml`.
    #[must_use]
    pub fn with_fleet_file(self, file: impl AsRef<Path>) -> Self {
        Self { other_fleet: Some(real_path(file.as_ref())), ..self }
    }

    /// Sends warnings and questions to a person.
    ///
    /// Without this, nobody is asked and warnings go to `tracing`. An unknown key in the settings is then an error.
    #[must_use]
    pub fn with_console(self, console: impl Console + 'static) -> Self {
        Self { console: Some(Arc::new(console)), ..self }
    }

    /// Names the `rhizo` binary, through which outside agents reach the fleet. Default: the one on the `PATH`.
    #[must_use]
    pub fn with_rhizo_command(self, binary: impl Into<PathBuf>) -> Self {
        Self { rhizo_command: Some(binary.into()), ..self }
    }

    /// The project's real, absolute folder. It is the agents' workspace.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The project's state folder, which need not exist yet.
    pub fn state_dir(&self) -> &Path {
        &self.state
    }

    pub(crate) fn other_fleet(&self) -> Option<&Path> {
        self.other_fleet.as_deref()
    }

    pub(crate) fn is_state_named(&self) -> bool {
        self.is_state_named
    }

    pub(crate) fn console(&self) -> &dyn Console {
        self.console.as_deref().unwrap_or(&console::Log)
    }

    /// The same project, after its folder has moved. What was inside the folder has moved with it.
    pub(crate) fn moved_to(&self, root: PathBuf) -> Self {
        let moved = |path: &PathBuf| path.strip_prefix(&self.root).map_or(path.clone(), |inside| root.join(inside));
        Self { other_fleet: self.other_fleet.as_ref().map(moved), state: moved(&self.state), root, ..self.clone() }
    }
}

/// Settings.
impl Project {
    /// Each setting in force, and where it comes from, sorted by key.
    pub fn config(&self) -> Result<Vec<Origin>, Error> {
        Ok(self.settings(false, Overrides::from_environment()?)?.origins())
    }

    /// The agent that gets a task which names none. Settings that cannot be read have no entry.
    pub fn entry(&self) -> Option<String> {
        if self.has_embedded_state() { None } else { self.quiet_settings()?.entry() }
    }

    /// The fleet file in force, if there is one.
    fn fleet_file(&self, ignore_own: bool) -> Option<PathBuf> {
        let own = self.root.join(FLEET_FILE);
        match &self.other_fleet {
            Some(other) => Some(other.clone()),
            None if !ignore_own && own.symlink_metadata().is_ok() => Some(own),
            None => None,
        }
    }

    /// What the ledger and the trust pins call the fleet in force.
    pub(crate) fn fleet_name(&self, ignore_own: bool) -> String {
        let name = |path: PathBuf| path.strip_prefix(&self.root).unwrap_or(&path).display().to_string();
        self.fleet_file(ignore_own).map_or("no fleet file".into(), name)
    }

    /// Reads the user's settings and the project's, and tells of their warnings.
    fn settings(&self, ignore_own: bool, overrides: Overrides) -> Result<Settings, Error> {
        let mut warnings = Vec::new();
        let settings = self.read_settings(ignore_own, overrides, &mut warnings)?;
        self.warn_of(&warnings);
        Ok(settings)
    }

    /// The settings, for whatever only shows them and works without.
    pub(crate) fn quiet_settings(&self) -> Option<Settings> {
        self.read_settings(false, Overrides::from_environment().ok()?, &mut Vec::new()).ok()
    }

    fn read_settings(
        &self,
        ignore_own: bool,
        overrides: Overrides,
        warnings: &mut Vec<String>,
    ) -> Result<Settings, Error> {
        let mut read = |path: Option<PathBuf>| path.map(|path| Layer::read(&path, warnings)).transpose();
        let user = read(state::user_config().filter(|path| path.exists()))?;
        let project = read(self.fleet_file(ignore_own))?;
        let own = if ignore_own { None } else { Some(self.root.as_path()) };
        let mut settings = Settings {
            user,
            project,
            markdown: Vec::new(),
            imported: own.map(|root| import::read(root, warnings)).transpose()?.unwrap_or_default(),
            instructions: own.map(|root| read_instructions(root, warnings)),
            additions: Additions::read(own, &self.state)?,
            overrides,
            state: self.state.clone(),
            rhizo_command: self.rhizo_command.clone(),
        };
        if let Some(root) = own {
            settings.add_markdown_agents(root);
        }
        Ok(settings)
    }

    pub(crate) fn warn_of(&self, warnings: &[String]) {
        for warning in warnings {
            self.console().warn(warning);
        }
    }
}

/// What has run.
impl Project {
    /// Whether anything has run in the project.
    pub fn has_ledger(&self) -> bool {
        self.state.join(LEDGER).exists()
    }

    /// The project's ledger, whether or not a mesh is running. It is an error if nothing has run.
    pub fn records(&self) -> Result<Records, Error> {
        if !self.has_ledger() {
            let message = format!("nothing has run in {} yet; start with `rhizo run`", self.root.display());
            return Err(Error::new(ErrorCode::UnknownTask, message));
        }
        Records::open(&self.state)
    }

    /// The project's ledger or, if nothing has run, an empty one.
    pub fn records_or_empty(&self) -> Result<Records, Error> {
        if self.has_ledger() { self.records() } else { Records::empty(&self.state) }
    }

    /// What a task or the whole project has cost, with how much of each limit in the settings that is.
    pub fn cost(&self, task: Option<TaskId>) -> Result<Costs, Error> {
        self.cost_under(task, None)
    }

    /// As [`cost`](Self::cost), under the limits of the process that runs the node, if one does.
    pub(crate) fn cost_under(&self, task: Option<TaskId>, running: Option<&Hello>) -> Result<Costs, Error> {
        let records = self.records_or_empty()?;
        let mut costs = match task {
            Some(task) => records.cost(task)?,
            None => records.total_cost()?,
        };
        costs.limits.extend(self.allowances(&records, running)?);
        Ok(costs)
    }

    /// How much of the mesh's and each agent's limits is used in this period. A running node's are those in force.
    pub(crate) fn allowances(&self, records: &Records, running: Option<&Hello>) -> Result<Vec<Gauge>, Error> {
        let (fleet, allowances) = match running {
            Some(hello) => (hello.terms.fleet.clone(), hello.allowances.clone()),
            None if self.has_embedded_state() => return Ok(Vec::new()),
            None => (self.fleet_name(false), self.quiet_settings().map(|it| it.allowances()).unwrap_or_default()),
        };
        let now = std::time::SystemTime::now().into();
        let mut gauges = Vec::new();
        for (agent, allowance) in allowances {
            gauges.extend(records.reader.allowance(&fleet, agent.as_deref(), allowance, now)?);
        }
        Ok(gauges)
    }
}

impl fmt::Debug for Project {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Project").field("root", &self.root).field("state", &self.state).finish_non_exhaustive()
    }
}

fn real_folder(typed: &Path) -> Result<PathBuf, Error> {
    let invalid = |problem: &str| Error::new(ErrorCode::InvalidConfig, format!("{}: {problem}", typed.display()));
    let folder = typed.canonicalize().map_err(|error| invalid(&error.to_string()))?;
    if folder.is_dir() { Ok(folder) } else { Err(invalid("it is not a folder")) }
}
