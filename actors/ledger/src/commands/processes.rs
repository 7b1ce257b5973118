//! Background processes. Their rows let a resumed session tell its model which of them a restart has ended.

use rhizo_schemas::{EventKind, TaskId};

use crate::{
    command::{Command, Query},
    job::JobRow,
    tables::{Sql, Tx},
};

/// Records that a session has started a process.
pub struct ProcessStarted {
    pub root: TaskId,
    pub task: TaskId,
    pub handle: String,
}

impl Command for ProcessStarted {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        tx.store_process(self.task, &self.handle)?;
        tx.log(self.root, self.task, EventKind::ProcessStarted { handle: self.handle })
    }
}

/// Records that a process has ended.
pub struct ProcessEnded {
    pub root: TaskId,
    pub task: TaskId,
    pub handle: String,
    pub exit_code: i32,
    /// What the session's model is to be told. A process that the session killed has no note.
    pub note: Option<String>,
}

impl Command for ProcessEnded {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        if !tx.drop_process(self.task, &self.handle)? {
            return Ok(());
        }
        let mut exit_code = None;
        if let Some(note) = &self.note {
            tx.store_notice(self.task, note)?;
            exit_code = Some(self.exit_code);
        }
        tx.log(self.root, self.task, EventKind::ProcessEnded { handle: self.handle, exit_code })
    }
}

/// Whether a restart has ended this process.
pub struct IsProcessLost {
    pub task: TaskId,
    pub handle: String,
}

impl Query for IsProcessLost {
    type Answer = bool;

    fn read(&self, tx: &Tx<'_>) -> Sql<bool> {
        tx.is_lost(self.task, &self.handle)
    }
}

/// A session's processes end with it, so those that were not seen to end died when it was cut off.
pub(super) fn tell_of_lost(tx: &mut Tx<'_>, job: &JobRow) -> Sql<()> {
    let task = job.id.task;
    let mut handles = tx.lose_processes(task)?;
    if handles.is_empty() {
        return Ok(());
    }
    handles.sort();
    let list = handles.join(", ");
    let note = format!("Note from Rhizo: a restart ended your background processes {list}. Their output is gone.");
    tx.store_notice(task, &note)?;
    for handle in handles {
        tx.log(job.root, task, EventKind::ProcessEnded { handle, exit_code: None })?;
    }
    Ok(())
}
