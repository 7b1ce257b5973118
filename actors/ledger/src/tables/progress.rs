//! What lets a session resume: its calls and steps, and its passes' journals and images.

use rhizo_schemas::{Image, TaskId, Timestamp};
use serde::{Serialize, de::DeserializeOwned};

use super::{Sql, Tx, sql::Json};

/// Where a call stands, with its result once it has one.
pub(crate) enum CallState<T> {
    New,
    Started,
    Finished(T),
}

impl Tx<'_> {
    pub(crate) fn call_state<T: DeserializeOwned>(&self, task: TaskId, key: &str) -> Sql<CallState<T>> {
        Ok(match self.first("SELECT result FROM calls WHERE task = ? AND key = ?", &[&task, &key])? {
            None => CallState::New,
            Some(None) => CallState::Started,
            Some(Some(Json(result))) => CallState::Finished(result),
        })
    }

    pub(crate) fn start_call(&self, task: TaskId, key: &str, operation: &str) -> Sql<()> {
        self.run(
            "INSERT OR IGNORE INTO calls (task, key, result, operation, since)
                   VALUES (?, ?, NULL, ?, ?)",
            &[&task, &key, &operation, &self.now],
        )
        .map(drop)
    }

    /// Records a result, which is JSON text, unless the job has ended and nothing will ask for it.
    pub(crate) fn finish_call(&self, task: TaskId, key: &str, result: &str) -> Sql<()> {
        let sql = "INSERT OR REPLACE INTO calls (task, key, result, operation, since)
                   SELECT task, ?, ?, NULL, NULL FROM jobs WHERE task = ? AND open";
        self.run(sql, &[&key, &result, &task]).map(drop)
    }

    pub(crate) fn step<T: DeserializeOwned>(&self, task: TaskId, name: &str) -> Sql<Option<T>> {
        let row = self.first("SELECT state FROM steps WHERE task = ? AND name = ?", &[&task, &name])?;
        Ok(row.map(|Json(step)| step))
    }

    pub(crate) fn store_step(&self, task: TaskId, name: &str, step: &impl Serialize) -> Sql<()> {
        self.run("INSERT OR REPLACE INTO steps (task, name, state) VALUES (?, ?, ?)", &[&task, &name, &Json(step)])
            .map(drop)
    }

    /// Forgets the try that was made under a key, so that the key can be used for the next.
    pub(crate) fn forget_try(&self, task: TaskId, key: &str) -> Sql<()> {
        self.run("DELETE FROM calls WHERE task = ? AND key = ?", &[&task, &key])?;
        self.run("DELETE FROM requests WHERE scope = ? AND key = ?", &[&task, &key]).map(drop)
    }

    pub(crate) fn journal(&self, task: TaskId, pass: &str) -> Sql<Vec<String>> {
        self.all("SELECT entry FROM journal WHERE task = ? AND pass = ? ORDER BY step", &[&task, &pass])
    }

    pub(crate) fn append_journal(&self, task: TaskId, pass: &str, step: u32, entry: &str) -> Sql<()> {
        let sql = "INSERT INTO journal (task, pass, step, entry)
                   SELECT task, ?, ?, ? FROM jobs WHERE task = ? AND open";
        self.run(sql, &[&pass, &step, &entry, &task]).map(drop)
    }

    /// Adds an entry after a journal's last.
    pub(crate) fn extend_journal(&self, task: TaskId, pass: &str, entry: &str) -> Sql<()> {
        let sql = "SELECT step + 1 FROM journal WHERE task = ? AND pass = ? ORDER BY step DESC LIMIT 1";
        let step = self.first(sql, &[&task, &pass])?.unwrap_or(0);
        self.append_journal(task, pass, step, entry)
    }

    /// The keys that were made up for a handler's effects: its calls of tools, then its tasks with their mail, in order.
    pub(crate) fn handler_keys(&self, task: TaskId) -> Sql<Vec<(String, Option<i64>)>> {
        let sql = "SELECT key, NULL FROM calls WHERE task = ?1 AND key GLOB 'call:*'
                   UNION ALL SELECT key, mail FROM requests JOIN delegations USING (task)
                   WHERE scope = ?1 AND key GLOB 'call:*' ORDER BY 2, 1";
        self.all(sql, &[&task])
    }

    /// Whether the log has a refused call of this task, and when its last call began.
    pub(crate) fn calls_logged(&self, root: TaskId, task: TaskId) -> Sql<(bool, Timestamp)> {
        let sql = "SELECT coalesce(max(kind ->> 'verdict' = 'deny'), 0),
                          coalesce(max(at) FILTER (WHERE kind ->> 'event' = 'call_started'), 0)
                   FROM events WHERE root = ? AND task = ?";
        Ok(self.first(sql, &[&root, &task])?.unwrap_or_default())
    }

    pub(crate) fn drop_journal(&self, task: TaskId, pass: &str) -> Sql<()> {
        self.run("DELETE FROM journal WHERE task = ? AND pass = ?", &[&task, &pass]).map(drop)
    }

    /// Returns the image's place, unless all are taken. A call that runs again gets the place that it had.
    pub(crate) fn store_image(
        &self,
        task: TaskId,
        execution: &str,
        origin: &str,
        image: &Image,
        places: u32,
    ) -> Sql<Option<u32>> {
        let sql = "SELECT coalesce(max(place) FILTER (WHERE origin = ?), count(*)) FROM images WHERE task = ? AND execution = ?";
        let place = self.first(sql, &[&origin, &task, &execution])?.filter(|place| *place < places);
        if let Some(place) = &place {
            let sql = "INSERT OR REPLACE INTO images (task, execution, place, origin, image)
                   SELECT task, ?, ?, ?, ? FROM jobs WHERE task = ? AND open";
            self.run(sql, &[&execution, place, &origin, &Json(image), &task])?;
        }
        Ok(place)
    }

    pub(crate) fn images(&self, task: TaskId, execution: &str) -> Sql<Vec<Image>> {
        let rows =
            self.all("SELECT image FROM images WHERE task = ? AND execution = ? ORDER BY place", &[&task, &execution]);
        Ok(rows?.into_iter().map(|Json(image)| image).collect())
    }
}
