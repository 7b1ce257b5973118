//! What each conversation has last seen of a file.

use rhizo_schemas::TaskId;

use super::{Db, Sql, Tx};

impl Db<'_> {
    pub(crate) fn file_seen(&self, first: TaskId, path: &str) -> Sql<Option<String>> {
        self.first("SELECT versions FROM files_seen WHERE task = ? AND path = ?", &[&first, &path])
    }
}

impl Tx<'_> {
    pub(crate) fn store_file_seen(&self, first: TaskId, path: &str, versions: &str) -> Sql<()> {
        let sql = "INSERT OR REPLACE INTO files_seen (task, path, versions) VALUES (?, ?, ?)";
        self.run(sql, &[&first, &path, &versions]).map(drop)
    }

    /// Forgets what a conversation has seen, once neither its first task nor its keyed session is left.
    pub(super) fn forget_conversations_files(&self, first: TaskId) -> Sql<()> {
        if self.job(first)?.is_some() || self.is_session_id(first)? {
            return Ok(());
        }
        self.run("DELETE FROM files_seen WHERE task = ?", &[&first]).map(drop)
    }

    /// Only a planted defect does this.
    pub(crate) fn forget_files_seen(&self) -> Sql<()> {
        self.run("DELETE FROM files_seen", &[]).map(drop)
    }
}
