//! The journals from which passes and handlers resume. Their entries are JSON text, which the ledger does not read.

use rhizo_schemas::{EventKind, Identity, TaskId, Timestamp};
use serde_json::Value;

use super::end;
use crate::{
    command::{Command, Query},
    rules::admission,
    tables::{Sql, Tx},
};

/// The name of a handler's record among its task's journals.
const HANDLER_JOURNAL: &str = "handler";

/// Adds entries to a pass's journal.
pub struct AppendJournal {
    pub task: TaskId,
    pub pass: String,
    pub first_step: u32,
    pub entries: Vec<String>,
}

impl Command for AppendJournal {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        for (step, entry) in (self.first_step..).zip(&self.entries) {
            tx.append_journal(self.task, &self.pass, step, entry)?;
        }
        Ok(())
    }
}

/// The entries of a pass's journal.
pub struct ReadJournal {
    pub task: TaskId,
    pub pass: String,
}

impl Query for ReadJournal {
    type Answer = Vec<String>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Vec<String>> {
        tx.journal(self.task, &self.pass)
    }
}

/// Replaces a pass's journal with its result.
pub struct FinishPass {
    pub root: TaskId,
    pub task: TaskId,
    pub agent: Identity,
    pub pass: String,
    /// JSON text.
    pub result: String,
    /// The keys of the calls that were still waiting for replies. Their tasks are cancelled.
    pub abandoned: Vec<String>,
    pub events: Vec<EventKind>,
}

impl Command for FinishPass {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        for key in &self.abandoned {
            if let Some((_, sent)) = tx.request(Some(self.task), key)? {
                // A key may name a note, which cannot be cancelled.
                let _ = end::cancel(tx, self.agent, sent)?;
            }
        }
        tx.drop_journal(self.task, &self.pass)?;
        tx.finish_call(self.task, &self.pass, &self.result)?;
        for event in self.events {
            tx.log(self.root, self.task, event)?;
        }
        Ok(())
    }
}

/// Adds a step to a handler's record.
pub struct AppendHandlerStep {
    pub task: TaskId,
    pub step: String,
    /// The key and the JSON text of what the step told the handler.
    pub answer: Option<(String, String)>,
}

impl Command for AppendHandlerStep {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        if let Some((key, answer)) = &self.answer {
            tx.finish_call(self.task, key, answer)?;
        }
        tx.extend_journal(self.task, HANDLER_JOURNAL, &self.step)
    }
}

/// The steps of a handler's record, and the key of every effect that the handler has had.
pub struct ReadHandlerRecord(pub TaskId);

/// What [`ReadHandlerRecord`] finds.
pub struct HandlerRecord {
    pub steps: Vec<String>,
    /// The calls of tools, and then the tasks in the order sent. A task has the number of its mail.
    pub effects: Vec<(String, Option<i64>)>,
}

impl Query for ReadHandlerRecord {
    type Answer = HandlerRecord;

    fn read(&self, tx: &Tx<'_>) -> Sql<HandlerRecord> {
        Ok(HandlerRecord { steps: tx.journal(self.0, HANDLER_JOURNAL)?, effects: tx.handler_keys(self.0)? })
    }
}

/// What was asked for in the stored mail of this number, unless that is damaged.
pub struct ReadSentTask(pub i64);

/// What [`ReadSentTask`] finds.
pub struct SentTask {
    pub to: String,
    pub input: Value,
    pub continues: Option<TaskId>,
}

impl Query for ReadSentTask {
    type Answer = Option<SentTask>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Option<SentTask>> {
        let Ok(mail) = tx.mail(self.0)? else { return Ok(None) };
        Ok(Some(SentTask {
            to: tx.label(mail.recipient.member)?,
            input: serde_json::from_str(&mail.body).unwrap_or_default(),
            continues: admission::options(&mail).unwrap_or_default().continues,
        }))
    }
}

/// Whether the log has a refused call of a task, and when the task's last call began.
pub struct CallsLogged {
    pub root: TaskId,
    pub task: TaskId,
}

impl Query for CallsLogged {
    type Answer = (bool, Timestamp);

    fn read(&self, tx: &Tx<'_>) -> Sql<(bool, Timestamp)> {
        tx.calls_logged(self.root, self.task)
    }
}
