//! The operator's notes to a model that is at work.

use rhizo_schemas::{Error, ErrorCode, EventKind, Message, TaskId, text::clip};

use super::directory;
use crate::{
    command::{Command, Query},
    effect::Effect,
    rules::transcript::STEERING,
    settings::TemplateKind,
    tables::{Sql, Tx},
};

const MAX_NOTE_BYTES: usize = 64 * 1024;
const MAX_UNREAD: u32 = 100;

/// Gives the model of an open task a note to read before it ends.
pub struct Steer {
    pub task: TaskId,
    /// The note, with secrets masked.
    pub text: String,
}

/// What became of a [`Steer`].
#[derive(Debug, PartialEq, Eq)]
pub enum Steered {
    Taken,
    TaskHasEnded,
    /// The model has given its answer. Ask again once the task has ended or gone on.
    TaskIsEnding,
    Refused(Error),
}

impl Command for Steer {
    type Answer = Steered;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Steered> {
        let Self { task, text } = self;
        let refuse = |code, message: String| Ok(Steered::Refused(Error::new(code, message)));
        let Some(job) = tx.open_job(task)? else { return Ok(Steered::TaskHasEnded) };
        let Some(agent) = directory::principal(tx, job.id.agent)? else {
            return refuse(ErrorCode::InvalidConfig, format!("task {task} was started with another fleet"));
        };
        if agent.kind != TemplateKind::Model {
            let advice = if agent.kind.converses() { "interrupt it" } else { "send the note to the agent" };
            let message = format!("`{}` has no model of Rhizo's to read a note; {advice}", agent.name);
            return refuse(ErrorCode::InvalidInput, message);
        }
        if text.trim().is_empty() {
            return refuse(ErrorCode::InvalidInput, "the note is empty".into());
        }
        if text.len() > MAX_NOTE_BYTES {
            return refuse(ErrorCode::InvalidInput, "a note to a task may be at most 64 KiB".into());
        }
        if tx.unread_notes(task)? >= MAX_UNREAD {
            let message = format!("task {task} has {MAX_UNREAD} notes to read; let it catch up");
            return refuse(ErrorCode::MailboxFull, message);
        }
        let (_, messages) = tx.transcript(job.session)?;
        let has_answered = matches!(messages.last(), Some(Message::Assistant(response)) if response.calls.is_empty());
        if has_answered && !tx.is_held(job.root)? {
            return Ok(Steered::TaskIsEnding);
        }
        tx.insert_notice(task, &format!("{STEERING}{text}"), true)?;
        tx.log(job.root, task, EventKind::Steered { preview: clip(&text, 100).into() })?;
        tx.emit(Effect::WaitsChanged(task));
        Ok(Steered::Taken)
    }
}

/// Whether a task's model has a note from the operator that it has yet to read.
pub struct IsSteered(pub TaskId);

impl Query for IsSteered {
    type Answer = bool;

    fn read(&self, tx: &Tx<'_>) -> Sql<bool> {
        tx.has_notice(self.0, STEERING)
    }
}
