//! Tying a project to its state folder, also after either has moved.

use std::{
    fs,
    path::{Path, PathBuf},
};

use rhizo_schemas::{Error, ErrorCode};

use super::{Project, binding};
use crate::{
    disk::real_path,
    state::{self, LEDGER, NODE_KEY, OWNER_KEY},
    workspaces::WorkspaceStore,
};

pub(crate) const SERVICE_LOG: &str = "service.log";

/// What the ledger calls a fleet that has no file, since it is written in Rust.
pub(crate) const EMBEDDED_FLEET: &str = "";

/// How the names start of the files that a state folder can have before its keys.
const FIRST_FILES: [&str; 9] =
    ["lock", "trust.json", "extensions.json", "rules.", "joining-", "port", "lost+found", ".tmp", SERVICE_LOG];

/// The folder of all projects' state folders.
pub(super) fn all_states() -> Result<PathBuf, Error> {
    let none = || Error::new(ErrorCode::InvalidConfig, "there is no home folder to keep state in; set RHIZO_HOME");
    Ok(state::home().ok_or_else(none)?.join("projects"))
}

/// Rhizo clears and hides what is in a state folder, so it takes none that holds somebody else's files.
pub(super) fn named(typed: &Path) -> Result<PathBuf, Error> {
    let invalid =
        |problem: &str| Error::new(ErrorCode::InvalidConfig, format!("--state {}: {problem}", typed.display()));
    let folder = real_path(typed);
    if !folder.exists() {
        return Ok(folder);
    }
    let entries = fs::read_dir(&folder).map_err(|error| invalid(&error.to_string()))?;
    let names: Vec<_> = entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    let is_in_use = names.iter().any(|name| [LEDGER, NODE_KEY, OWNER_KEY].contains(&name.as_str()));
    let is_own = |name: &String| name == binding::FILE || FIRST_FILES.iter().any(|own| name.starts_with(own));
    if is_in_use || names.iter().all(is_own) {
        Ok(folder)
    } else {
        Err(invalid("it holds other files; name a state folder, or one that is new or empty"))
    }
}

/// The state folder.
impl Project {
    /// Has a state folder that exists know where its project is now, so that the two stay together when the project moves.
    ///
    /// [`mesh`](Self::mesh) does this. A failure only warns, since reading needs none of it.
    pub fn claim_state(&self) {
        let claimed = if self.is_state_named {
            WorkspaceStore::new(&self.root, &self.state).relink()
        } else if self.state.exists() && self.root.exists() && !binding::is_current(&self.state, &self.root) {
            self.bind()
        } else {
            Ok(())
        };
        if let Err(error) = claimed {
            self.console().warn(&error.message);
        }
    }

    /// Whether the state folder is Rhizo's choice, and no project has [claimed](Self::claim_state) it yet.
    pub fn is_state_unclaimed(&self) -> bool {
        !self.is_state_named && !self.state.join(binding::FILE).exists()
    }

    fn bind(&self) -> Result<(), Error> {
        // First, so that the next command finishes what a crash cuts off.
        let relinked = WorkspaceStore::new(&self.root, &self.state).relink();
        binding::bind(&self.state, &self.root).and(relinked)
    }

    /// Whether the state folder is that of a program whose fleet is written in Rust. Only that program can run it.
    pub fn has_embedded_state(&self) -> bool {
        let (true, Ok(records)) = (self.is_state_named, self.records()) else { return false };
        let has_agents_of = |fleet: &str| {
            let agents = records.reader.agents(Some(fleet)).unwrap_or_default();
            agents.iter().any(|agent| !agent.name.contains('@'))
        };
        has_agents_of(EMBEDDED_FLEET) && !has_agents_of(&self.fleet_name(false))
    }

    /// Keeps the project's fleet off the state of a program that embeds Rhizo. `what` only that program can do.
    pub(crate) fn refuse_embedded_state(&self, what: &str) -> Result<(), Error> {
        if !self.has_embedded_state() {
            return Ok(());
        }
        let message = format!(
            "{} is the state of a program that embeds Rhizo, and only that program can {what}",
            self.state.display()
        );
        Err(Error::new(ErrorCode::InvalidConfig, message))
    }

    /// The state folders that earlier projects at this path have left.
    pub fn earlier_states(&self) -> Vec<PathBuf> {
        let (false, Ok(states)) = (self.is_state_named, all_states()) else { return Vec::new() };
        let mut folders = binding::left_behind(&states, &self.root);
        folders.retain(|folder| *folder != self.state && folder.join(LEDGER).exists());
        folders
    }

    /// Makes an earlier project's state folder this project's, and returns the project with it.
    pub fn adopt_state(&self, folder: &Path) -> Result<Self, Error> {
        let invalid = |problem: String| Error::new(ErrorCode::InvalidInput, format!("{}: {problem}", folder.display()));
        if self.is_state_named {
            return Err(invalid("leave out --state, since it is the project's own state that changes".into()));
        }
        let states = real_path(&all_states()?);
        let adopted = Self { state: real_path(folder), ..self.clone() };
        if !adopted.state.is_dir() || adopted.state.parent() != Some(&states) {
            return Err(invalid(format!("it is no folder of {}; move it there, or use --state", states.display())));
        }
        if adopted.state == real_path(&self.state) {
            return Ok(adopted);
        }
        if let Some(user) = binding::user_of(&adopted.state) {
            return Err(invalid(format!("it is the state of {}, which is still there", user.display())));
        }
        // No node may be running on either.
        let _adopted = state::lock(&adopted.state)?;
        if self.state.exists() {
            let _own = state::lock(&self.state)?;
            binding::give_up(&self.state, &self.root)?;
        }
        adopted.bind()?;
        Ok(adopted)
    }
}
