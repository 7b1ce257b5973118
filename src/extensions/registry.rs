//! The user's installed extensions: a folder for each revision, which never changes, and a file that names the latest of each.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use rhizo_actors::ports::Clock;
use rhizo_schemas::{Digest, Error, ErrorCode, text::suggest};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::package::Package;
use crate::{
    disk::{FileLock, unusable, write_json, write_private},
    state,
    system::SystemClock,
};

const FORMAT: u64 = 1;

/// A revision of an extension that the user has installed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Installed {
    /// The extension's name.
    pub name: String,
    /// The hash of its files.
    pub revision: Digest,
    /// The folder or git URL that it came from.
    pub source: String,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u64,
    installed: BTreeMap<String, Installed>,
}

/// Locked for as long as it is open.
pub(crate) struct Registry {
    path: PathBuf,
    pub(crate) installed: BTreeMap<String, Installed>,
    /// What to tell the user, if an unreadable one has just been set aside.
    pub(crate) lost: Option<String>,
    _lock: FileLock,
}

fn folder() -> PathBuf {
    state::home().unwrap_or_default().join("extensions")
}

pub(crate) fn folder_of(revision: Digest) -> PathBuf {
    folder().join("revisions").join(revision.to_string())
}

/// Reads a revision, and fails if its files are not those that were installed.
pub(crate) fn load(revision: Digest) -> Result<Package, String> {
    let folder = folder_of(revision);
    match Package::read(&folder) {
        Ok(package) if package.revision == revision => Ok(package),
        _ if !folder.exists() => Err(format!("its revision {revision:.12} is not installed")),
        _ => Err(format!("the files of its revision {revision:.12} have been changed")),
    }
}

pub(crate) fn has_revision_of(name: &str) -> bool {
    all_revisions().iter().any(|it| it.name == name)
}

fn all_revisions() -> Vec<Installed> {
    let notes = fs::read_dir(folder().join("revisions")).into_iter().flatten().flatten();
    let mut all: Vec<Installed> =
        notes.filter_map(|note| serde_json::from_slice(&fs::read(note.path()).ok()?).ok()).collect();
    all.sort_by(|a, b| (&a.name, &a.source).cmp(&(&b.name, &b.source)));
    all
}

impl Registry {
    pub(crate) fn open() -> Result<Self, Error> {
        let lock = FileLock::take(&folder().join("lock"))?;
        let path = folder().join("registry.json");
        let mut registry = Self { _lock: lock, path: path.clone(), installed: BTreeMap::new(), lost: None };
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(registry),
            read => read.unwrap_or_default(),
        };
        if serde_json::from_slice::<Value>(&bytes).is_ok_and(|stored| stored["format"].as_u64() > Some(FORMAT)) {
            return Err(unusable(&path, "a newer Rhizo wrote it; upgrade Rhizo"));
        }
        match serde_json::from_slice::<Stored>(&bytes) {
            Ok(stored) => registry.installed = stored.installed,
            Err(_) => registry.lost = Some(set_aside(&path).map_err(|error| unusable(&path, error))?),
        }
        Ok(registry)
    }

    pub(crate) fn get(&self, name: &str) -> Result<&Installed, Error> {
        let advice = || suggest(name, self.installed.keys().map(String::as_str));
        self.installed.get(name).ok_or_else(|| {
            Error::new(ErrorCode::InvalidInput, format!("no extension `{name}` is installed; {}", advice()))
        })
    }

    /// Makes this the latest revision. Projects keep the one that they have enabled.
    pub(crate) fn add(&mut self, package: &Package, source: &str) -> Result<Installed, Error> {
        let installed =
            Installed { name: package.manifest.name.to_string(), revision: package.revision, source: source.into() };
        let target = folder_of(package.revision);
        let store = || {
            // From this note, a lost registry can be told of.
            write_private(&target.with_extension("json"), |file| Ok(serde_json::to_writer(file, &installed)?))?;
            if load(package.revision).is_err() {
                let draft = tempfile::tempdir_in(folder())?;
                package.files.iter().try_for_each(|(name, bytes)| {
                    write_private(&draft.path().join(name), |file| file.write_all(bytes))
                })?;
                let _ = fs::remove_dir_all(&target);
                fs::rename(draft.path(), &target)?;
            }
            File::open(folder().join("revisions"))?.sync_all()
        };
        store().map_err(|error| unusable(&target, error))?;
        self.installed.insert(installed.name.clone(), installed.clone());
        self.save().map(|()| installed)
    }

    /// Deletes all of its revisions.
    pub(crate) fn remove(&mut self, name: &str) -> Result<(), Error> {
        self.get(name)?;
        self.installed.remove(name);
        self.save()?;
        for folder in all_revisions().into_iter().filter(|it| it.name == name).map(|it| folder_of(it.revision)) {
            let _ = (fs::remove_dir_all(&folder), fs::remove_file(folder.with_extension("json")));
        }
        Ok(())
    }

    fn save(&self) -> Result<(), Error> {
        write_json(&self.path, &Stored { format: FORMAT, installed: self.installed.clone() })
    }
}

fn set_aside(path: &Path) -> io::Result<String> {
    let aside = path.with_extension(format!("unreadable-{}", SystemClock.now().millis()));
    fs::rename(path, &aside)?;
    let line = |it: Installed| {
        format!("\n  {}: rhizo extension add {}", it.name, shlex::try_quote(&it.source).unwrap_or_default())
    };
    let mut held: Vec<String> = all_revisions().into_iter().map(line).collect();
    held.dedup();
    Ok(format!(
        "the registry of extensions could not be read, and is kept as {}. What projects have enabled still works. It held these; add them again with:{}",
        aside.display(),
        held.concat()
    ))
}
