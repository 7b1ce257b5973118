//! Keyed sessions, and their state.

use rhizo_schemas::{Identity, PublicKey, SessionId, TaskId};

use super::{Db, Sql, Tx, select_jobs};
use crate::job::JobRow;

impl Db<'_> {
    /// The id of a keyed session, and the latest task that it was sent.
    pub(crate) fn keyed_session(&self, agent: PublicKey, sender: Identity, key: &str) -> Sql<Option<(TaskId, TaskId)>> {
        let sql =
            "SELECT id, latest_task FROM keyed_sessions WHERE agent = ? AND key = ? AND sender = ? AND sender_node = ?";
        self.first(sql, &[&agent, &key, &sender.key, &sender.node])
    }

    /// The open job whose turn it is or, if none has the turn, the first in line.
    pub(crate) fn front_of_session(&self, session: TaskId) -> Sql<Option<JobRow>> {
        self.first(select_jobs!("WHERE open AND keyed_session = ? ORDER BY rest, mail LIMIT 1"), &[&session])
    }

    /// The task and the root of each of a session's open jobs.
    pub(crate) fn open_jobs_in_session(&self, session: TaskId) -> Sql<Vec<(TaskId, TaskId)>> {
        self.all("SELECT task, root FROM jobs WHERE open AND keyed_session = ? ORDER BY rest, mail", &[&session])
    }

    /// The session whose transcript ends a keyed session's conversation.
    pub(crate) fn transcript_of_session(&self, session: TaskId) -> Sql<Option<SessionId>> {
        Ok(self.first("SELECT transcript FROM keyed_sessions WHERE id = ?", &[&session])?.flatten())
    }

    pub(crate) fn sessions_of(&self, agent: PublicKey) -> Sql<Vec<TaskId>> {
        self.all("SELECT id FROM keyed_sessions WHERE agent = ? ORDER BY key, sender, sender_node", &[&agent])
    }

    /// A value of a session's state, as JSON text.
    pub(crate) fn session_value(&self, session: TaskId, key: &str) -> Sql<Option<String>> {
        self.first("SELECT value FROM session_state WHERE keyed_session = ? AND key = ?", &[&session, &key])
    }

    pub(crate) fn session_keys(&self, session: TaskId) -> Sql<Vec<String>> {
        self.all("SELECT key FROM session_state WHERE keyed_session = ? ORDER BY key", &[&session])
    }

    /// How many values a session has under other keys than this one, and their bytes.
    pub(crate) fn session_size_without(&self, session: TaskId, key: &str) -> Sql<(u32, u32)> {
        let sql = "SELECT count(*), coalesce(sum(octet_length(value)), 0) FROM session_state
                   WHERE keyed_session = ? AND key != ?";
        Ok(self.first(sql, &[&session, &key])?.unwrap_or_default())
    }
}

impl Tx<'_> {
    /// Makes a task the latest of its session. The session's first task gives it its id.
    pub(crate) fn join_session(&self, task: TaskId, agent: PublicKey, sender: Identity, key: &str) -> Sql<()> {
        let sql = "INSERT INTO keyed_sessions (id, agent, sender_node, sender, key, latest_task, used_at)
                   VALUES (?1, ?2, ?3, ?4, ?5, ?1, ?6)
                   ON CONFLICT (agent, key, sender, sender_node) DO UPDATE SET latest_task = ?1, used_at = ?6";
        self.run(sql, &[&task, &agent, &sender.node, &sender.key, &key, &self.now]).map(drop)
    }

    /// Whether a session has this id. Its first task may have been pruned.
    pub(crate) fn is_session_id(&self, id: TaskId) -> Sql<bool> {
        Ok(self.first::<bool>("SELECT 1 FROM keyed_sessions WHERE id = ?", &[&id])?.is_some())
    }

    pub(crate) fn set_transcript_of_session(&self, session: TaskId, transcript: SessionId) -> Sql<()> {
        self.run("UPDATE keyed_sessions SET transcript = ? WHERE id = ?", &[&transcript, &session]).map(drop)
    }

    /// Stores JSON text under a key, or with `None` deletes the key.
    pub(crate) fn store_session_value(&self, session: TaskId, key: &str, value: Option<&str>) -> Sql<()> {
        let Some(value) = value else {
            return self
                .run("DELETE FROM session_state WHERE keyed_session = ? AND key = ?", &[&session, &key])
                .map(drop);
        };
        let sql = "INSERT OR REPLACE INTO session_state (keyed_session, key, value) VALUES (?, ?, ?)";
        self.run(sql, &[&session, &key, &value]).map(drop)
    }

    /// Deletes a session, its state, and as much of its conversation as no task still has.
    pub(crate) fn delete_session(&self, session: TaskId) -> Sql<()> {
        let transcript = self.transcript_of_session(session)?;
        self.run("DELETE FROM keyed_sessions WHERE id = ?", &[&session])?;
        self.run("DELETE FROM session_state WHERE keyed_session = ?", &[&session])?;
        self.forget_conversations_files(session)?;
        self.free_kept_transcripts(transcript)
    }

    /// Only a planted defect does this.
    pub(crate) fn forget_session_state(&self) -> Sql<()> {
        self.run("DELETE FROM session_state", &[]).map(drop)
    }
}
