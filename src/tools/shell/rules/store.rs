//! A project's saved rules, in its state folder.

use std::path::{Path, PathBuf};

use rhizo_schemas::{Digest, Error};
use serde::{Deserialize, Serialize};

use crate::disk::{FileLock, read_json, write_json};

const FILE: &str = "rules.json";

/// A saved rule: commands that start with these words may run outside the sandbox, unasked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[cfg_attr(not(feature = "cli"), expect(unreachable_pub))]
pub struct Rule {
    /// A hash of the words, so the same rule always has the same id.
    pub id: String,
    /// The words.
    pub prefix: Vec<String>,
}

#[cfg(feature = "cli")]
impl Rule {
    /// Says in words which commands the rule covers.
    pub fn covers(&self) -> String {
        super::check_prefix(&self.prefix).unwrap_or_else(|reason| format!("nothing: {reason}."))
    }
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
        Ok(read_json(&self.0.join(FILE), "mend it or delete it")?.unwrap_or_default())
    }

    /// Adding one that is there changes nothing.
    pub(crate) fn add(&self, prefix: &[String]) -> Result<Rule, Error> {
        let words: Vec<&[u8]> = prefix.iter().map(String::as_bytes).collect();
        let rule = Rule { id: format!("{:.10}", Digest::of(&words)), prefix: prefix.into() };
        self.change(|rules| {
            if !rules.contains(&rule) {
                rules.push(rule.clone());
            }
        })?;
        Ok(rule)
    }

    #[cfg(feature = "cli")]
    pub(crate) fn remove(&self, id: &str) -> Result<(), Error> {
        self.change(|rules| rules.retain(|rule| rule.id != id))
    }

    /// Under a lock, so that writers in several processes lose nothing of each other's.
    fn change(&self, change: impl FnOnce(&mut Vec<Rule>)) -> Result<(), Error> {
        let _held = FileLock::take(&self.0.join("rules.lock"))?;
        let mut rules = self.list()?;
        change(&mut rules);
        write_json(&self.0.join(FILE), &rules)
    }
}
