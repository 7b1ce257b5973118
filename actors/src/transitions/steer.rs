//! The operator's notes to a model that is at work.

use rhizo_schemas::{Error, ErrorCode, EventKind, TaskId, text::clip};

use super::directory;
use crate::{
    fleet::Executor,
    ledger::{Sql, Tx},
    ports::Message,
};

const MAX_NOTE_BYTES: usize = 64 * 1024;
const MAX_UNREAD: u32 = 100;

/// Returns whether the task took the note, which one that has ended cannot. `None` means that it is just ending.
pub(crate) fn steer(tx: &mut Tx<'_>, task: TaskId, text: &str) -> Sql<Option<Result<bool, Error>>> {
    let refuse = |code, message: String| Ok(Some(Err(Error::new(code, message))));
    let Some(job) = tx.open_job(task)? else { return Ok(Some(Ok(false))) };
    let Some(agent) = directory::profile(tx, job.id.agent)? else {
        return refuse(ErrorCode::InvalidConfig, format!("task {task} was started with another fleet"));
    };
    if !matches!(agent.template.executor, Executor::Model(_)) {
        let advice = if agent.template.converses() { "interrupt it" } else { "send the note to the agent" };
        return refuse(
            ErrorCode::InvalidInput,
            format!("`{}` has no model of Rhizo's to read a note; {advice}", agent.name),
        );
    }
    if text.len() > MAX_NOTE_BYTES {
        return refuse(ErrorCode::InvalidInput, "a note to a task may be at most 64 KiB".into());
    }
    if tx.unread_notes(task)? >= MAX_UNREAD {
        return refuse(ErrorCode::MailboxFull, format!("task {task} has {MAX_UNREAD} notes to read; let it catch up"));
    }
    let has_answered =
        matches!(tx.transcript(job.session)?.1.last(), Some(Message::Assistant(response)) if response.calls.is_empty());
    if has_answered && !tx.is_held(job.root)? {
        return Ok(None);
    }
    let text = tx.env.redactor().text(text.into());
    tx.insert_notice(task, &format!("Note from operator:\n{text}"), true)?;
    tx.log(job.root, task, EventKind::Steered { preview: clip(&text, 100).into() }).map(|()| Some(Ok(true)))
}
