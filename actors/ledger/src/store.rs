//! Opening and closing the database.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use rhizo_schemas::{Error, ErrorCode, MIGRATIONS, MeshId, NodeId, Timestamp};
use rusqlite::{Connection, config::DbConfig};
use rusqlite_migration::{M, Migrations};

use crate::tables::{Db, Sql};

/// A larger ledger is not read whole at each start. Damage in it is found when that part is read.
const MAX_CHECKED_BYTES: u64 = 4 << 20;

/// A ledger's database. Clones share one connection, so one in memory outlives the node that uses it.
#[derive(Clone)]
pub struct Store {
    connection: Arc<Mutex<Option<Connection>>>,
    path: Option<PathBuf>,
}

impl Store {
    /// Opens or creates a file. The caller sees to it that nobody else writes there.
    pub fn file(path: &Path) -> Result<Self, Error> {
        Self::open(Connection::open(path), Some(path))
    }

    /// An empty database in memory.
    pub fn memory() -> Result<Self, Error> {
        // Copying an empty ledger costs far less than its migrations, and a simulation needs one for each node of each seed.
        static EMPTY: LazyLock<Result<Store, Error>> =
            LazyLock::new(|| Store::open(Connection::open_in_memory(), None));
        EMPTY.clone()?.copy_to_memory()
    }

    /// A ledger in memory that holds what this one does now.
    pub fn copy_to_memory(&self) -> Result<Self, Error> {
        let copy = |source: Db<'_>| {
            let mut connection = Connection::open_in_memory()?;
            rusqlite::backup::Backup::new(source.0, &mut connection)?.step(-1)?;
            Ok(connection)
        };
        Self::open(Ok(self.with(copy)?), None)
    }

    fn open(connection: Sql<Connection>, path: Option<&Path>) -> Result<Self, Error> {
        let failed = |error: &dyn Display| storage_error(path, error);
        let mut connection = connection.map_err(|error| failed(&error))?;
        // Until it has passed its checks, not even closing it may write to it.
        let hold = |on| {
            connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, on).map_err(|error| failed(&error))
        };
        hold(true)?;
        check_version(&connection, path)?;
        if path.and_then(|path| path.metadata().ok()).is_some_and(|file| (1..=MAX_CHECKED_BYTES).contains(&file.len()))
        {
            Db(&connection).damage().map_err(|error| failed(&error))?.map_or(Ok(()), |found| Err(failed(&found)))?;
        }
        hold(false)?;
        connection.set_prepared_statement_cache_capacity(256);
        // Otherwise a query that could use a partial index is planned again whenever its parameters change.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true).map_err(|error| failed(&error))?;
        let settings = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
                        PRAGMA temp_store = MEMORY; PRAGMA cache_size = -16000;
                        CREATE TEMP TABLE held (root BLOB PRIMARY KEY) WITHOUT ROWID;";
        connection.execute_batch(settings).map_err(|error| failed(&error))?;
        let migrations = Migrations::new(MIGRATIONS.iter().map(|sql| M::up(sql)).collect());
        migrations.to_latest(&mut connection).map_err(|error| match error {
            // The whole error would quote the migration.
            rusqlite_migration::Error::RusqliteError { err, .. } => failed(&err),
            other => failed(&other),
        })?;
        Ok(Self { connection: Arc::new(Mutex::new(Some(connection))), path: path.map(Path::to_owned) })
    }

    /// Waits for a commit under way, then closes the database.
    pub fn close(&self) -> Result<(), Error> {
        let closed = self.lock().take().map_or(Ok(()), Connection::close);
        closed.map_err(|(_, error)| self.error(&error))
    }

    /// Replaces all that it holds with what another holds, as a backup or a restore does. No node may be running on it.
    pub fn copy_from(&self, source: &Self) -> Result<(), Error> {
        let mut connection = self.lock();
        let connection = connection.as_mut().ok_or_else(|| self.error(&"it is closed"))?;
        source.with(|db| rusqlite::backup::Backup::new(db.0, connection)?.step(-1).map(drop))
    }

    /// Whether a commit waits for a disk, and so should stay off the runtime's threads.
    pub fn blocks(&self) -> bool {
        self.path.is_some()
    }

    /// Ties a new ledger to its node, or checks that an old one is this node's. Returns its latest time.
    pub(crate) fn claim(&self, mesh: MeshId, node: NodeId) -> Result<Timestamp, Error> {
        let stored = self.with(|db| {
            db.run(
                "INSERT INTO node (mesh, id, clock) SELECT ?, ?, 0 WHERE NOT EXISTS (SELECT 1 FROM node)",
                &[&mesh, &node],
            )?;
            db.first::<(MeshId, NodeId, Timestamp)>("SELECT mesh, id, clock FROM node", &[])
        })?;
        match stored {
            Some((its_mesh, its_node, clock)) if (its_mesh, its_node) == (mesh, node) => Ok(clock),
            _ => Err(self.error(&"it was made with other keys; restore the key files that belong to it")),
        }
    }

    /// Counts one more opening of the ledger, and returns the count.
    ///
    /// `file` tells the ledger's file from any copy of it, and `witnessed` is the highest count that is known outside it.
    /// If either shows that this is a copy, the node that starts next treats it as restored from a backup.
    pub fn count_opening(&self, file: &str, witnessed: i64) -> Result<i64, Error> {
        self.with(|db| db.count_opening(file, witnessed))
    }

    /// Sets whether commits wait for the disk. The log is written in order, so one sync covers all commits before it.
    pub(crate) fn sync_commits(&self, on: bool) -> Result<(), Error> {
        self.with(|db| db.0.pragma_update(None, "synchronous", if on { "FULL" } else { "NORMAL" }))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Option<Connection>> {
        // A batch that panics is undone, so the connection is still sound.
        self.connection.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A way to read the ledger that never waits for its writer. One in memory has only the writer's connection.
    pub(crate) fn for_reading(&self) -> Result<Self, Error> {
        self.path.as_deref().map_or_else(|| Ok(self.clone()), Self::reader)
    }

    pub(crate) fn with<T>(&self, work: impl FnOnce(Db<'_>) -> Sql<T>) -> Result<T, Error> {
        let connection = self.lock();
        let connection = connection.as_ref().ok_or_else(|| self.error(&"it is closed"))?;
        work(Db(connection)).map_err(|error| self.error(&error))
    }

    /// Opens a file for reading, beside whichever process owns it.
    pub(crate) fn reader(path: &Path) -> Result<Self, Error> {
        let flags = rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY;
        let connection = Connection::open_with_flags(path, flags).map_err(|error| storage_error(Some(path), &error))?;
        check_version(&connection, Some(path))?;
        Ok(Self { connection: Arc::new(Mutex::new(Some(connection))), path: Some(path.to_owned()) })
    }

    pub(crate) fn error(&self, cause: &dyn Display) -> Error {
        storage_error(self.path.as_deref(), cause)
    }
}

/// Refuses a newer or unreadable ledger before anything is written to it.
fn check_version(connection: &Connection, path: Option<&Path>) -> Result<(), Error> {
    let version =
        connection.busy_timeout(Duration::from_secs(5)).and_then(|()| Db(connection).first("PRAGMA user_version", &[]));
    match version.map_err(|error| storage_error(path, &error))? {
        Some::<u32>(version) if version as usize > MIGRATIONS.len() => {
            Err(storage_error(path, &format!("a newer Rhizo wrote it (format {version}); upgrade Rhizo")))
        }
        Some(0) if Db(connection).first::<bool>("SELECT 1 FROM sqlite_schema", &[]).is_ok_and(|row| row.is_some()) => {
            Err(storage_error(path, &"it is a database of some other program; move it away"))
        }
        _ => Ok(()),
    }
}

/// Explains a failure of the ledger, with advice for the usual causes.
pub fn storage_error(path: Option<&Path>, cause: &dyn Display) -> Error {
    let ledger = path.map_or("the ledger".into(), |path| format!("the ledger {}", path.display()));
    let cause = cause.to_string();
    let advice = if cause.contains("disk is full") || cause.contains("I/O error") {
        ". Nothing unsaved was acknowledged: check that the disk has free space, then run again to go on"
    } else if cause.contains("malformed") || cause.contains("not a database") {
        ". It is damaged, and is left as it is: restore it from a backup, or move its folder away to start afresh"
    } else {
        ""
    };
    Error::new(ErrorCode::StorageFailed, format!("cannot use {ledger}: {cause}{advice}"))
}
