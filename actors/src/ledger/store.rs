//! Opening the database, and committing to it.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use rhizo_schemas::{Error, ErrorCode, MIGRATIONS, MeshId, NodeId, Timestamp};
use rusqlite::{Connection, config::DbConfig};
use rusqlite_migration::{M, Migrations};

use super::{Db, Sql, Tx};
use crate::env::{Env, lock};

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
        Self::open(Connection::open_in_memory(), None)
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
        let closed = lock(&self.connection).take().map_or(Ok(()), Connection::close);
        closed.map_err(|(_, error)| self.error(&error))
    }

    /// Replaces all that it holds with what another holds, as a backup or a restore does. No node may be running on it.
    pub fn copy_from(&self, source: &Self) -> Result<(), Error> {
        let mut connection = lock(&self.connection);
        let connection = connection.as_mut().ok_or_else(|| self.error(&"it is closed"))?;
        source.with(|db| rusqlite::backup::Backup::new(db.0, connection)?.step(-1).map(drop))
    }

    /// Whether a commit waits for a disk, and so should stay off the runtime's threads.
    pub(crate) fn blocks(&self) -> bool {
        self.path.is_some()
    }

    /// Ties a new ledger to its node, or checks that an old one is this node's. Returns its latest time.
    pub(crate) fn claim(&self, mesh: MeshId, node: NodeId) -> Result<Timestamp, Error> {
        let stored = self.with(|db| {
            db.run("INSERT INTO node SELECT ?, ?, 0 WHERE NOT EXISTS (SELECT 1 FROM node)", &[&mesh, &node])?;
            db.first::<(MeshId, NodeId, Timestamp)>("SELECT mesh, id, clock FROM node", &[])
        })?;
        match stored {
            Some((its_mesh, its_node, clock)) if (its_mesh, its_node) == (mesh, node) => Ok(clock),
            _ => Err(self.error(&"it was made with other keys; restore the key files that belong to it")),
        }
    }

    /// Runs `work` in one transaction. When this returns `Ok`, what it wrote is on disk.
    pub(crate) fn commit<T>(&self, env: &Env, work: impl FnOnce(&mut Tx<'_>) -> Sql<T>) -> Result<T, Error> {
        let injected = |outcome: Option<Result<(), String>>| match outcome {
            Some(Err(reason)) => Err(rusqlite::Error::ToSqlConversionFailure(reason.into())),
            _ => Ok(()),
        };
        self.with(|db| {
            let (transaction, changes) = (Transaction::begin(db)?, db.0.total_changes());
            let mut tx = Tx::new(db, env);
            let value = work(&mut tx)?;
            let probe = env.probe.as_ref().filter(|_| db.0.total_changes() != changes);
            if db.0.total_changes() != changes {
                db.run("UPDATE node SET clock = ?", &[&tx.now])?;
            }
            injected(probe.map(|probe| probe.before_commit()))?;
            transaction.commit()?;
            injected(probe.map(|probe| probe.after_commit()))?;
            Ok(value)
        })
    }

    /// Reads, unless that would have to wait. A failure is left for a transaction to meet and report.
    pub(crate) fn try_read<T>(&self, env: &Env, work: impl FnOnce(&mut Tx<'_>) -> Sql<T>) -> Option<T> {
        let connection = self.connection.try_lock().ok().filter(|_| !env.halted.is_cancelled())?;
        let db = Db(connection.as_ref()?);
        let _snapshot = Transaction::begin(db).ok()?;
        work(&mut Tx::new(db, env)).ok()
    }

    pub(super) fn with<T>(&self, work: impl FnOnce(Db<'_>) -> Sql<T>) -> Result<T, Error> {
        let connection = lock(&self.connection);
        let connection = connection.as_ref().ok_or_else(|| self.error(&"it is closed"))?;
        work(Db(connection)).map_err(|error| self.error(&error))
    }

    /// Opens a file for reading, beside whichever process owns it.
    pub(super) fn reader(path: &Path) -> Result<Self, Error> {
        let flags = rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY;
        let connection = Connection::open_with_flags(path, flags).map_err(|error| storage_error(Some(path), &error))?;
        check_version(&connection, Some(path))?;
        Ok(Self { connection: Arc::new(Mutex::new(Some(connection))), path: Some(path.to_owned()) })
    }

    pub(super) fn error(&self, cause: &dyn Display) -> Error {
        storage_error(self.path.as_deref(), cause)
    }
}

/// Like rusqlite's, which parses `BEGIN` and `COMMIT` afresh each time.
struct Transaction<'a>(Db<'a>);

impl<'a> Transaction<'a> {
    fn begin(db: Db<'a>) -> Sql<Self> {
        db.run("BEGIN", &[]).map(|_| Self(db))
    }

    fn commit(self) -> Sql<()> {
        self.0.run("COMMIT", &[]).map(drop)
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        if !self.0.0.is_autocommit() {
            let _ = self.0.run("ROLLBACK", &[]);
        }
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

impl Db<'_> {
    /// Reads every page, and returns the first fault.
    pub(super) fn damage(&self) -> Sql<Option<String>> {
        let found = self.first::<String>("PRAGMA main.quick_check(1)", &[])?.filter(|finding| finding != "ok");
        Ok(found.map(|finding| format!("it is malformed ({})", finding.lines().last().unwrap_or_default())))
    }
}

pub(crate) fn storage_error(path: Option<&Path>, cause: &dyn Display) -> Error {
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
