//! The event log.

use rhizo_schemas::{Event, EventKind, TaskId, Timestamp};

use super::{
    Db, Sql, Tx,
    sql::{Json, Param},
};

/// Keeps one read short, however far its reader has fallen behind.
const PAGE: u32 = 512;

/// Selects what [`Db::read_events`] takes, given the rest of the statement.
macro_rules! select_events {
    ($rest:literal) => {
        concat!("SELECT seq, at, root, task, kind FROM events ", $rest)
    };
}
pub(crate) use select_events;

impl Db<'_> {
    /// The next page of events: of one tree, or of the whole node.
    pub(crate) fn events(&self, root: Option<TaskId>, after: u64) -> Sql<Vec<Event>> {
        let after = after.cast_signed();
        match root {
            Some(root) => self.read_events(
                select_events!("WHERE root = ? AND seq > ? ORDER BY seq LIMIT ?"),
                &[&root, &after, &PAGE],
            ),
            None => self.read_events(select_events!("WHERE seq > ? ORDER BY seq LIMIT ?"), &[&after, &PAGE]),
        }
    }

    /// All events of one tree.
    pub(crate) fn all_events(&self, root: TaskId) -> Sql<Vec<Event>> {
        self.read_events(select_events!("WHERE root = ? ORDER BY seq"), &[&root])
    }

    /// What of a task's work its release could not put on its branch.
    pub(crate) fn unsaved_work(&self, root: TaskId, task: TaskId) -> Sql<Option<String>> {
        let sql = "SELECT kind ->> 'problem' FROM events WHERE root = ? AND task = ?
                   AND kind ->> 'event' = 'workspace_released' ORDER BY seq DESC LIMIT 1";
        Ok(self.first(sql, &[&root, &task])?.flatten())
    }

    pub(crate) fn rootless_events(&self, after: u64, last: u64) -> Sql<Vec<Event>> {
        let sql = select_events!("WHERE seq > ? AND seq <= ? AND root IS NULL ORDER BY seq");
        self.read_events(sql, &[&after.cast_signed(), &last.cast_signed()])
    }

    pub(crate) fn read_events(&self, sql: &str, params: &[&dyn Param]) -> Sql<Vec<Event>> {
        let rows: Vec<(i64, Timestamp, _, _, Json<EventKind>)> = self.all(sql, params)?;
        Ok(rows
            .into_iter()
            .map(|(seq, at, root, task, kind)| Event::new(seq.cast_unsigned(), at, root, task, kind.0))
            .collect())
    }
}

impl Tx<'_> {
    /// Logs something that happened to a task or note.
    pub(crate) fn log(&mut self, root: TaskId, task: TaskId, kind: EventKind) -> Sql<()> {
        self.log_about(Some((root, task)), kind)
    }

    /// Logs something that may belong to no tree.
    pub(crate) fn log_about(&mut self, root_and_task: Option<(TaskId, TaskId)>, kind: EventKind) -> Sql<()> {
        let (root, task) = root_and_task.unzip();
        self.pending.has_logged = true;
        self.run(
            "INSERT INTO events (at, root, task, kind) VALUES (?, ?, ?, ?)",
            &[&self.now, &root, &task, &Json(kind)],
        )
        .map(drop)
    }
}
