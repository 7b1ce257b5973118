//! Finding the project, its fleet file and its state.

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use rhizo_actors::{Records, Store};
use rhizo_schemas::{Error, ErrorCode, TaskId};

use super::{args::Global, binding, output, service::background::LOG};
use crate::{
    disk::real_path,
    settings::{Layer, Overrides, Settings, additions::Additions, import, read_instructions},
    state::{self, LEDGER, NODE_KEY},
    workspaces::Places,
};

pub(super) const FLEET_FILE: &str = "rhizo.toml";

#[derive(Clone)]
pub(super) struct Project {
    /// Real and absolute. It is the agents' workspace.
    pub(super) root: PathBuf,
    /// The file that `--fleet` named.
    pub(super) other_fleet: Option<PathBuf>,
    /// Its state folder, which need not exist yet.
    pub(super) state: PathBuf,
    /// Whether `--state` has named that. Otherwise it is under Rhizo's home.
    pub(super) is_state_named: bool,
}

/// The folder of all projects' state folders.
pub(super) fn states() -> Result<PathBuf, Error> {
    let none = || Error::new(ErrorCode::InvalidConfig, "there is no home folder to keep state in; set RHIZO_HOME");
    Ok(state::home().ok_or_else(none)?.join("projects"))
}

/// Rhizo clears and hides what is in a state folder, so it takes none that holds somebody else's files.
fn named_state(typed: &Path) -> Result<PathBuf, Error> {
    let invalid =
        |problem: &str| Error::new(ErrorCode::InvalidConfig, format!("--state {}: {problem}", typed.display()));
    let folder = real_path(typed);
    if !folder.exists() {
        return Ok(folder);
    }
    let entries = fs::read_dir(&folder).map_err(|error| invalid(&error.to_string()))?;
    let names: Vec<_> = entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    let has = |name: &str| names.iter().any(|found| found == name);
    let first_files =
        ["lock", "trust.json", "extensions.json", "rules.", "joining-", "port", "lost+found", ".tmp", LOG];
    let is_own = |name: &String| name == binding::FILE || first_files.iter().any(|own| name.starts_with(own));
    if has(LEDGER) || has(NODE_KEY) || has(state::OWNER_KEY) || names.iter().all(is_own) {
        Ok(folder)
    } else {
        Err(invalid("it holds other files; name a state folder, or one that is new or empty"))
    }
}

impl Project {
    pub(super) fn find(global: &Global, look_upward: bool) -> Result<Self, Error> {
        let invalid = |message: String| Error::new(ErrorCode::InvalidConfig, message);
        let start = global.project.clone().map_or_else(env::current_dir, Ok).and_then(|start| start.canonicalize());
        let named =
            global.project.as_ref().map_or("the current folder".into(), |folder| format!("-C {}", folder.display()));
        let start = start.map_err(|error| invalid(format!("{named}: {error}")))?;
        if !start.is_dir() {
            return Err(invalid(format!("{named}: it is not a folder")));
        }
        let found = start
            .ancestors()
            .find(|folder| folder.join(FLEET_FILE).is_file())
            .filter(|_| look_upward && global.project.is_none());
        let root = found.unwrap_or(&start).to_owned();
        let state = match &global.state {
            Some(typed) => named_state(typed)?,
            None => binding::state_of(&states()?, &root),
        };
        let other_fleet = global.fleet.as_deref().map(real_path);
        Ok(Self { root, other_fleet, state, is_state_named: global.state.is_some() })
    }

    /// The same project, after its folder has moved. What was inside that has moved with it.
    pub(super) fn moved_to(&self, root: PathBuf) -> Self {
        let moved = |path: &PathBuf| path.strip_prefix(&self.root).map_or(path.clone(), |inside| root.join(inside));
        let other_fleet = self.other_fleet.as_ref().map(moved);
        Self { other_fleet, state: moved(&self.state), is_state_named: self.is_state_named, root }
    }

    /// Has a state folder that exists know where its project is. A failure only warns, since reading needs none of this.
    pub(super) fn claim_state(&self) {
        let claimed = if self.is_state_named {
            Places::new(&self.root, &self.state).relink()
        } else if self.state.exists() && self.root.exists() && !binding::is_current(&self.state, &self.root) {
            self.bind()
        } else {
            Ok(())
        };
        if let Err(error) = claimed {
            output::warn(&error.message);
        }
    }

    pub(super) fn bind(&self) -> Result<(), Error> {
        // First, so that the next command finishes what a crash cuts off.
        let relinked = Places::new(&self.root, &self.state).relink();
        binding::bind(&self.state, &self.root).and(relinked)
    }

    /// The ledgers' folders that earlier projects at this path have left.
    pub(super) fn left_behind(&self) -> Vec<PathBuf> {
        let Ok(states) = states() else { return Vec::new() };
        let mut folders = binding::left_behind(&states, &self.root);
        folders.retain(|folder| !self.is_state_named && *folder != self.state && folder.join(LEDGER).exists());
        folders
    }

    pub(super) fn tell_of_earlier_state(&self) {
        for folder in self.left_behind() {
            let folder = folder.display();
            output::warn(&format!(
                "an earlier project has left its state in {folder}. This one starts afresh, and runs none of that. \
                 If it is the same project, run `rhizo state adopt {folder}`"
            ));
        }
    }

    /// The fleet file in force, if there is one.
    pub(super) fn fleet_file(&self, ignore_own: bool) -> Option<PathBuf> {
        self.other_fleet
            .clone()
            .or_else(|| Some(self.root.join(FLEET_FILE)).filter(|own| !ignore_own && own.symlink_metadata().is_ok()))
    }

    /// What the ledger and the trust pins call the fleet in force.
    pub(super) fn fleet_name(&self, ignore_own: bool) -> String {
        let name = |path: PathBuf| path.strip_prefix(&self.root).unwrap_or(&path).display().to_string();
        self.fleet_file(ignore_own).map_or("no fleet file".into(), name)
    }

    /// Reads the user's settings and the project's, and prints their warnings.
    pub(super) fn settings(&self, ignore_own: bool, overrides: Overrides) -> Result<Settings, Error> {
        let mut warnings = Vec::new();
        self.read_settings(ignore_own, overrides, &mut warnings)
            .inspect(|_| warnings.iter().for_each(|warning| output::warn(warning)))
    }

    /// For a command that only shows them, and works without.
    pub(super) fn quiet_settings(&self) -> Option<Settings> {
        self.read_settings(false, Overrides::from_environment().ok()?, &mut Vec::new()).ok()
    }

    fn read_settings(
        &self,
        ignore_own: bool,
        overrides: Overrides,
        warnings: &mut Vec<String>,
    ) -> Result<Settings, Error> {
        let mut read = |path: Option<PathBuf>| path.map(|path| Layer::read(&path, warnings)).transpose();
        let (user, project) =
            (read(state::user_config().filter(|path| path.exists()))?, read(self.fleet_file(ignore_own))?);
        let imported = if ignore_own { Default::default() } else { import::read(&self.root, warnings)? };
        let instructions = if ignore_own { None } else { Some(read_instructions(&self.root, warnings)) };
        let additions = Additions::read((!ignore_own).then_some(&self.root), &self.state)?;
        Ok(Settings { user, project, imported, instructions, additions, overrides, state: self.state.clone() })
    }

    pub(super) fn has_ledger(&self) -> bool {
        self.state.join(LEDGER).exists()
    }

    pub(super) fn records_or_empty(&self) -> Result<Records, Error> {
        if self.has_ledger() { self.records() } else { Store::memory().map(|store| Records::of(&store)) }
    }

    /// A task and its root.
    pub(super) fn task_or_latest(&self, records: &Records, typed: Option<&str>) -> Result<(TaskId, TaskId), Error> {
        let none = || Error::new(ErrorCode::UnknownTask, "no task has been sent yet; start with `rhizo run`");
        typed.map_or_else(
            || records.latest(false)?.map(|root| (root, root)).ok_or_else(none),
            |typed| records.find(typed),
        )
    }

    /// The ledger, for reading. It may be in use.
    pub(super) fn records(&self) -> Result<Records, Error> {
        if !self.has_ledger() {
            return Err(Error::new(
                ErrorCode::UnknownTask,
                format!("nothing has run in {} yet; start with `rhizo run`", self.root.display()),
            ));
        }
        let records = Records::open(&self.state.join(LEDGER))?;
        let give_up = Instant::now() + Duration::from_secs(5);
        while records.is_outdated()? {
            match state::lock(&self.state) {
                Ok(_held) => Store::file(&self.state.join(LEDGER))?.close()?,
                Err(error) if error.code != ErrorCode::LedgerBusy => return Err(error),
                // An owner of this release is about to bring it up to date.
                Err(_) if Instant::now() < give_up => std::thread::sleep(Duration::from_millis(20)),
                Err(_) => {
                    let message = "an earlier release of Rhizo is running this project; stop it with `rhizo down`";
                    return Err(Error::new(ErrorCode::LedgerBusy, message));
                }
            }
        }
        Ok(records)
    }
}
