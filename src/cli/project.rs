//! Finding the project, its fleet file and its state.

use std::{
    env,
    path::PathBuf,
    time::{Duration, Instant},
};

use rhizo_actors::{Records, Store};
use rhizo_schemas::{Digest, Error, ErrorCode, TaskId};

use super::{args::Global, output};
use crate::{
    disk::real_path,
    settings::{Layer, Overrides, Settings, additions::Additions, import, read_instructions},
    state::{self, LEDGER},
};

pub(super) const FLEET_FILE: &str = "rhizo.toml";

#[derive(Clone)]
pub(super) struct Project {
    /// Real and absolute. It is the agents' workspace.
    pub(super) root: PathBuf,
    /// The file that `--fleet` named.
    pub(super) other_fleet: Option<PathBuf>,
    /// Its folder under Rhizo's home, which need not exist yet.
    pub(super) state: PathBuf,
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
        let home =
            state::home().ok_or_else(|| invalid("there is no home folder to keep state in; set RHIZO_HOME".into()))?;
        let name: String = root
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .chars()
            .filter(char::is_ascii_alphanumeric)
            .take(32)
            .collect();
        let state =
            home.join("projects").join(format!("{name}-{:.16}", Digest::of(&[root.as_os_str().as_encoded_bytes()])));
        Ok(Self { root, other_fleet: global.fleet.as_deref().map(real_path), state })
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
