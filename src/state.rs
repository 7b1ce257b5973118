//! Rhizo's own files: where they live, the keys, and the lock that gives a ledger one owner.

use std::{
    env,
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use rhizo_actors::ports::Entropy;
use rhizo_ledger::Store;
use rhizo_schemas::{Error, ErrorCode, Greeting, MeshId, Roster, SecretKey, Signed};

use crate::{
    disk::{create_private, unusable, write_private},
    system::SystemEntropy,
};

pub(crate) const LEDGER: &str = "ledger.db";
pub(crate) const OWNER_KEY: &str = "owner.key";
pub(crate) const NODE_KEY: &str = "node.key";

/// In place of the owner's key: the answer that let this node into another's mesh.
pub(crate) const JOINED: &str = "joined";

/// `$RHIZO_HOME`, if it is set.
pub(crate) fn home_override() -> Option<PathBuf> {
    env::var_os("RHIZO_HOME").filter(|home| !home.is_empty()).and_then(|home| std::path::absolute(home).ok())
}

/// Where projects' state is kept.
pub(crate) fn home() -> Option<PathBuf> {
    home_override().or_else(|| Some(dirs::state_dir()?.join("rhizo"))).or_else(home_on_macos)
}

/// Not under `Application Support`, since many builds break on the space in a worktree's path. State that is there stays.
fn home_on_macos() -> Option<PathBuf> {
    let usual = dirs::data_local_dir()?.join("rhizo");
    let has_state = ["projects", "extensions"].iter().any(|part| usual.join(part).exists());
    if has_state { Some(usual) } else { Some(dirs::home_dir()?.join(".local/state/rhizo")) }
}

pub(crate) fn user_config() -> Option<PathBuf> {
    Some(home_override().or_else(|| Some(dirs::config_dir()?.join("rhizo")))?.join("config.toml"))
}

/// Where the compiled JavaScript engine is kept.
pub(crate) fn cache() -> Option<PathBuf> {
    home_override().map(|home| home.join("cache")).or_else(|| Some(dirs::cache_dir()?.join("rhizo")))
}

/// The real folder in which a state folder keeps worktrees and fresh folders.
#[cfg(feature = "shell")]
pub(crate) fn workspaces_in(state: &Path) -> PathBuf {
    crate::disk::real_path(&state.join("workspaces"))
}

/// One node's keys and ledger.
pub(crate) struct State {
    pub(crate) mesh: MeshId,
    /// The node has this or a roster, as it began its mesh or joined one.
    pub(crate) owner: Option<SecretKey>,
    pub(crate) roster: Option<Signed<Roster>>,
    pub(crate) node: SecretKey,
    pub(crate) store: Store,
    /// The kernel releases it when the process ends, however that happens.
    pub(crate) lock: Option<File>,
}

impl State {
    pub(crate) fn in_memory() -> Result<Self, Error> {
        let [owner, node] = [(); 2].map(|()| SecretKey::from_seed(seed()));
        Ok(Self { mesh: owner.public(), owner: Some(owner), roster: None, node, store: Store::memory()?, lock: None })
    }

    /// Takes ownership of a folder, unless its lock is `held` already, and creates what it lacks.
    pub(crate) fn open(folder: &Path, held: Option<File>) -> Result<Self, Error> {
        let lock = held.map_or_else(|| lock(folder), Ok)?;
        let ledger = folder.join(LEDGER);
        // New keys for an old ledger would orphan all that it holds.
        let key = |name| if ledger.exists() { read_key(&folder.join(name)) } else { key_or_new(&folder.join(name)) };
        let roster = joined(folder)?;
        let owner = roster.is_none().then(|| key(OWNER_KEY)).transpose()?;
        let mesh = mesh_id(folder)?;
        let node = key(NODE_KEY)?;
        let store = Store::file(&ledger)?;
        count_opening(folder, &node, &store)?;
        Ok(Self { mesh, owner, roster, node, store, lock: Some(lock) })
    }
}

/// Lets the ledger find out whether it was restored from a backup.
///
/// A backup that replaces the folder is a new file. One that is copied over it keeps the file, but not the count of
/// openings. That count is also in the name of an empty file, which no older copy overwrites.
fn count_opening(folder: &Path, node: &SecretKey, store: &Store) -> Result<(), Error> {
    let ledger = folder.join(LEDGER);
    let metadata = ledger.metadata().map_err(|error| unusable(&ledger, error))?;
    let file = match metadata.created().ok().and_then(|born| born.duration_since(UNIX_EPOCH).ok()) {
        Some(born) if !born.is_zero() => format!("born {}", born.as_nanos()),
        _ => format!("inode {}", metadata.ino()),
    };
    let prefix = format!("opened-{:.8}-", node.public());
    let mut witnesses = Vec::new();
    for entry in fs::read_dir(folder).map_err(|error| unusable(folder, error))?.flatten() {
        let count = entry.file_name().to_str().and_then(|name| name.strip_prefix(&prefix)?.parse::<u32>().ok());
        witnesses.extend(count.map(|count| (count, entry.path())));
    }
    witnesses.sort();
    let latest = witnesses.pop();
    let count = store.count_opening(&file, latest.as_ref().map_or(0, |(count, _)| (*count).into()))?;

    // After the commit, so that a crash leaves the ledger ahead and not behind.
    let path = folder.join(format!("{prefix}{count}"));
    let noted = match latest {
        Some((_, old)) => fs::rename(old, &path),
        None => File::create(&path).map(drop),
    };
    noted
        .and_then(|()| witnesses.iter().try_for_each(|(_, old)| fs::remove_file(old)))
        .map_err(|error| unusable(&path, error))
}

fn joined(folder: &Path) -> Result<Option<Signed<Roster>>, Error> {
    let path = folder.join(JOINED);
    match fs::read(&path).map(|bytes| Greeting::decode(&bytes)) {
        Ok(Ok(Greeting::Welcome(roster))) => Ok(Some(roster)),
        Ok(_) => Err(unusable(&path, "it is damaged; restore it from a backup")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(unusable(&path, error)),
    }
}

/// From beside the ledger, since whoever has edited that could have edited its copy.
pub(crate) fn mesh_id(folder: &Path) -> Result<MeshId, Error> {
    match joined(folder)? {
        Some(roster) => {
            roster.claim().map(|roster| roster.mesh).map_err(|refusal| unusable(&folder.join(JOINED), refusal))
        }
        None => read_key(&folder.join(OWNER_KEY)).map(|key| key.public()),
    }
}

pub(crate) fn key_or_new(path: &Path) -> Result<SecretKey, Error> {
    if !path.exists() {
        write_private(path, |file| writeln!(file, "{}", hex::encode(seed()))).map_err(|error| unusable(path, error))?;
    }
    read_key(path)
}

fn seed() -> [u8; 32] {
    let mut seed = [0; 32];
    SystemEntropy.fill(&mut seed);
    seed
}

pub(crate) fn lock(folder: &Path) -> Result<File, Error> {
    create_private(folder).map_err(|error| unusable(folder, error))?;
    let path = folder.join("lock");
    let mut file =
        File::options().create(true).truncate(false).write(true).open(&path).map_err(|error| unusable(&path, error))?;
    match take_lock(&file) {
        Ok(()) => {
            // Only a hint for the message below, so a full disk may lose it.
            // It is padded, since truncating a file can wait for the disk.
            let _ = file.write_all(format!("{:10}", std::process::id()).as_bytes());
            Ok(file)
        }
        Err(TryLockError::WouldBlock) => {
            let owner = pid_in(&path).map_or("another process".into(), |pid| format!("process {pid}"));
            Err(Error::new(
                ErrorCode::LedgerBusy,
                format!("{owner} is using the ledger in {}; wait for it to end, or stop it", folder.display()),
            ))
        }
        Err(TryLockError::Error(error)) => Err(unusable(&path, error)),
    }
}

/// Whoever only looks at the lock shares it for a moment, and is waited for.
fn take_lock(file: &File) -> Result<(), TryLockError> {
    for _ in 0..100 {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => file.try_lock_shared()?,
            taken => return taken,
        }
        file.unlock().map_err(TryLockError::Error)?;
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    file.try_lock()
}

/// The process that has a state folder's lock, and when it took that.
#[cfg(feature = "cli")]
pub(crate) fn lock_holder(folder: &Path) -> Option<(u32, std::time::SystemTime)> {
    let path = folder.join("lock");
    let file = File::open(&path).ok()?;
    if file.try_lock_shared().is_ok() {
        let _ = file.unlock();
        return None;
    }
    Some((pid_in(&path)?, file.metadata().and_then(|metadata| metadata.modified()).ok()?))
}

fn pid_in(lock: &Path) -> Option<u32> {
    fs::read_to_string(lock).ok()?.trim().parse().ok()
}

fn read_key(path: &Path) -> Result<SecretKey, Error> {
    let (text, metadata) = fs::read_to_string(path)
        .and_then(|text| Ok((text, fs::metadata(path)?)))
        .map_err(|error| unusable(path, error))?;
    if metadata.permissions().mode() & 0o077 != 0 {
        return Err(unusable(path, "other users can read this key; run `chmod 600` on it"));
    }
    let mut seed = [0; 32];
    hex::decode_to_slice(text.trim(), &mut seed)
        .map_err(|_| unusable(path, "it is not a key; restore it from a backup"))?;
    Ok(SecretKey::from_seed(seed))
}
