//! A project's saved rules, in its state folder.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use rhizo_schemas::{Digest, Error};
use serde::{Deserialize, Serialize};

use crate::state::{create_private, unusable, write_private};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Rule {
    /// A hash of its words, so the same rule always has the same id.
    pub(crate) id: String,
    pub(crate) prefix: Vec<String>,
}

pub(crate) struct Rules(PathBuf);

impl Rules {
    pub(crate) fn in_folder(state: &Path) -> Self {
        Self(state.into())
    }

    /// A file that exists once a command could have written the workspace's `.git`.
    pub(in super::super) fn exposure_mark(&self) -> PathBuf {
        self.0.join("git-was-exposed")
    }

    pub(crate) fn list(&self) -> Result<Vec<Rule>, Error> {
        let path = self.0.join("rules.json");
        match fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes)
                .map_err(|error| unusable(&path, format!("{error}; mend it or delete it"))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) => Err(unusable(&path, error)),
        }
    }

    /// Adding one that is there changes nothing.
    pub(crate) fn add(&self, prefix: &[String]) -> Result<Rule, Error> {
        let words: Vec<&[u8]> = prefix.iter().map(String::as_bytes).collect();
        let rule = Rule { id: format!("{:.10}", Digest::of(&words)), prefix: prefix.into() };
        self.change(|rules| rules.extend(Some(rule.clone()).filter(|rule| !rules.contains(rule))))?;
        Ok(rule)
    }

    #[cfg(feature = "cli")]
    pub(crate) fn remove(&self, id: &str) -> Result<(), Error> {
        self.change(|rules| rules.retain(|rule| rule.id != id))
    }

    /// Under a lock, so that writers in several processes lose nothing of each other's.
    fn change(&self, change: impl FnOnce(&mut Vec<Rule>)) -> Result<(), Error> {
        let (path, lock_path) = (self.0.join("rules.json"), self.0.join("rules.lock"));
        let locking =
            create_private(&self.0).and_then(|()| File::create(&lock_path)).and_then(|file| file.lock().map(|()| file));
        let lock = locking.map_err(|error| unusable(&lock_path, error))?;
        let changed = self.list().and_then(|mut rules| {
            change(&mut rules);
            write_private(&path, |file| Ok(serde_json::to_writer_pretty(file, &rules)?))
                .map_err(|error| unusable(&path, error))
        });
        // A child process that is just being started holds a copy, so closing would not be enough.
        let _ = lock.unlock();
        changed
    }
}
